"""The reference GEMM: plain loops over host memory that share no arithmetic with any kernel."""

import numbers
from typing import Any

from ... import _native
from ..._layout.refs import TensorRef, on_host
from ..._layout.scalars import Scalar
from ..._layout.values import as_dtype, as_gemm_coord
from ..._native import complex_transform, dtype, element
from .._tensors import equals

__all__ = ["equals", "gemm", "gemm_saturate"]


def _reference(name: str, *, saturate: bool) -> Any:
    def reference(
        problem_size: _native.gemm.GemmCoord,
        alpha: complex | Scalar,
        A: TensorRef,
        B: TensorRef,
        beta: complex | Scalar,
        C: TensorRef | None,
        D: TensorRef,
        initial_accum: complex | Scalar = 0,
        *,
        accumulator: object = None,
        transform_a: complex_transform = complex_transform.none,
        transform_b: complex_transform = complex_transform.none,
    ) -> None:
        """D = alpha * (initial_accum + A B) + beta * C, for any element types and matrix layouts.

        Each product, and each sum in rising k, is rounded to `accumulator`. Left out, that is the
        type of `initial_accum` if it is a fewbits scalar; else s64 for integers, f64 if A or B is
        f64, and f32 otherwise. D is rounded once, to nearest with ties to even. Past its ends,
        `gemm` wraps or gives infinity, and `gemm_saturate` clamps. C is not read where beta is 0.
        """
        size = as_gemm_coord(problem_size, f"{name}: problem_size")
        alpha, beta = _number(alpha, f"{name}: alpha"), _number(beta, f"{name}: beta")
        views = (
            on_host(A, f"{name}: A", size.mk()),
            on_host(B, f"{name}: B", size.kn()),
            on_host(C, f"{name}: C", size.mn()) if beta else None,
            on_host(D, f"{name}: D", size.mn(), written=True),
        )
        if accumulator is None:
            is_typed = isinstance(initial_accum, Scalar)
            accumulator = initial_accum if is_typed else _default_accumulator(A.dtype, B.dtype)
        _native.test.gemm.gemm(
            *views,
            alpha,
            beta,
            _number(initial_accum, f"{name}: initial_accum"),
            element.part_of(as_dtype(accumulator, f"{name}: accumulator")),
            transform_a,
            transform_b,
            saturate,
        )

    reference.__name__ = reference.__qualname__ = name
    return reference


def _number(value: object, name: str) -> complex:
    number = value.value() if isinstance(value, Scalar) else value
    if not isinstance(number, numbers.Complex):
        raise TypeError(f"{name} is {value!r}; it must be a number or a fewbits scalar")
    if isinstance(number, numbers.Integral) and abs(int(number)) > 1 << 53:
        raise ValueError(f"{name} is an integer beyond 2**53, which would be rounded")
    return complex(number)


def _default_accumulator(*inputs: dtype) -> dtype:
    parts = {element.part_of(each) for each in inputs}
    if all(map(element.is_integer, parts)):
        return dtype.s64
    return dtype.f64 if dtype.f64 in parts else dtype.f32


gemm = _reference("gemm", saturate=False)
gemm_saturate = _reference("gemm_saturate", saturate=True)
