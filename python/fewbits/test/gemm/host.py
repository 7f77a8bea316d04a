"""The reference GEMM: plain loops over host memory that share no arithmetic with any kernel."""

from typing import Any

from ... import _native
from ..._layout.refs import TensorRef, on_host
from ..._layout.scalars import Scalar
from ..._layout.values import as_gemm_coord
from ..._native import complex_transform
from .._arithmetic import as_accumulator, as_number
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
        alpha, beta = as_number(alpha, f"{name}: alpha"), as_number(beta, f"{name}: beta")
        views = (
            on_host(A, f"{name}: A", size.mk()),
            on_host(B, f"{name}: B", size.kn()),
            on_host(C, f"{name}: C", size.mn()) if beta else None,
            on_host(D, f"{name}: D", size.mn(), written=True),
        )
        if accumulator is None and isinstance(initial_accum, Scalar):
            accumulator = initial_accum
        _native.test.gemm.gemm(
            *views,
            alpha,
            beta,
            as_number(initial_accum, f"{name}: initial_accum"),
            as_accumulator(accumulator, f"{name}: accumulator", A.dtype, B.dtype),
            transform_a,
            transform_b,
            saturate,
        )

    reference.__name__ = reference.__qualname__ = name
    return reference


gemm = _reference("gemm", saturate=False)
gemm_saturate = _reference("gemm_saturate", saturate=True)
