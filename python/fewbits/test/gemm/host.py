"""The reference GEMM: plain loops over host memory that share no arithmetic with any kernel."""

import torch

from ... import _native
from ..._layout import ElementLike, Scalar, TensorRef, TensorView, as_gemm_coord, on_host
from ..._native import complex_transform
from .._arithmetic import SumOptions, as_accumulator, as_number
from .._staging import Staged, require_shape
from .._tensors import equals

__all__ = ["equals", "gemm", "gemm_saturate"]

_Matrix = torch.Tensor | TensorRef | TensorView


def gemm(
    problem_size: _native.gemm.GemmCoord,
    alpha: complex | Scalar,
    A: _Matrix,
    B: _Matrix,
    beta: complex | Scalar,
    C: _Matrix | None,
    D: _Matrix,
    initial_accum: complex | Scalar = 0,
    *,
    accumulator: ElementLike | None = None,
    transform_a: complex_transform = complex_transform.none,
    transform_b: complex_transform = complex_transform.none,
) -> None:
    """Computes D = alpha * (initial_accum + A B) + beta * C, for any types and matrix layouts.

    D is rounded once, to nearest with ties to even. Outside D's range, an integer wraps around and
    a float turns infinite, or NaN in a float8 with no infinity. A quantized D gets new scales.

    Args:
        problem_size: the product's (m, n, k).
        alpha, beta: numbers or fewbits scalars.
        A, B: the (m, k) and (k, n) operands. Each matrix is a plain or quantized tensor on any
            device, or a ref or view of host memory.
        C: the (m, n) addend. It is not read if `beta` is 0.
        D: where to write the (m, n) result. It may share memory with the others.
        initial_accum: the value that each sum starts from.
        accumulator: the type that each product, and each sum in rising k, is rounded to. The
            default is the type of `initial_accum` if that is a fewbits scalar. Otherwise it is s64
            for integers, f64 if A or B is f64 or quantized, and f32 for the rest.
        transform_a, transform_b: `complex_transform.conj` conjugates that operand.

    Example:
        >>> a, b, d = (torch.tensor([value], dtype=torch.int8) for value in (100, 3, 0))
        >>> A, B, D = (fb.TensorRefS8RowMajor(x, fb.RowMajor(1)) for x in (a, b, d))
        >>> fb.test.gemm.host.gemm((1, 1, 1), 1, A, B, 0, None, D)
        >>> d.item()
        44
    """
    _run(
        "gemm",
        problem_size,
        alpha,
        A,
        B,
        beta,
        C,
        D,
        initial_accum,
        accumulator,
        transform_a,
        transform_b,
        saturate=False,
    )


def gemm_saturate(
    problem_size: _native.gemm.GemmCoord,
    alpha: complex | Scalar,
    A: _Matrix,
    B: _Matrix,
    beta: complex | Scalar,
    C: _Matrix | None,
    D: _Matrix,
    initial_accum: complex | Scalar = 0,
    *,
    accumulator: ElementLike | None = None,
    transform_a: complex_transform = complex_transform.none,
    transform_b: complex_transform = complex_transform.none,
) -> None:
    """Computes what `gemm` does, but clamps a result that is outside D's range.

    Args:
        problem_size, alpha, A, B, beta, C, D, initial_accum, accumulator, transform_a,
            transform_b: as for `gemm`.

    Example:
        >>> a, b, d = (torch.tensor([value], dtype=torch.int8) for value in (100, 3, 0))
        >>> A, B, D = (fb.TensorRefS8RowMajor(x, fb.RowMajor(1)) for x in (a, b, d))
        >>> fb.test.gemm.host.gemm_saturate((1, 1, 1), 1, A, B, 0, None, D)
        >>> d.item()
        127
    """
    _run(
        "gemm_saturate",
        problem_size,
        alpha,
        A,
        B,
        beta,
        C,
        D,
        initial_accum,
        accumulator,
        transform_a,
        transform_b,
        saturate=True,
    )


def _run(
    name: str,
    problem_size: _native.gemm.GemmCoord,
    alpha: complex | Scalar,
    A: _Matrix,
    B: _Matrix,
    beta: complex | Scalar,
    C: _Matrix | None,
    D: _Matrix,
    initial_accum: complex | Scalar,
    accumulator: ElementLike | None,
    transform_a: complex_transform,
    transform_b: complex_transform,
    *,
    saturate: bool,
) -> None:
    size = as_gemm_coord(problem_size, f"{name}: problem_size")
    alpha, beta = as_number(alpha, f"{name}: alpha"), as_number(beta, f"{name}: beta")
    a, a_type, _ = _matrix(A, f"{name}: A", size.mk())
    b, b_type, _ = _matrix(B, f"{name}: B", size.kn())
    c = _matrix(C, f"{name}: C", size.mn())[0] if beta else None
    if accumulator is None and isinstance(initial_accum, Scalar):
        accumulator = initial_accum
    for letter, transform in (("a", transform_a), ("b", transform_b)):
        if not isinstance(transform, complex_transform):
            raise TypeError(
                f"{name}: transform_{letter} is {transform!r}; it must be a complex_transform"
            )
    options = SumOptions(
        alpha,
        beta,
        as_accumulator(accumulator, f"{name}: accumulator", a_type, b_type),
        saturate,
        as_number(initial_accum, f"{name}: initial_accum"),
        transform_a,
        transform_b,
    )
    d, _, staged = _matrix(D, f"{name}: D", size.mn(), written=True)
    _native.test.gemm(a, b, c, d, options)
    if staged:
        staged.store(saturate)


def _matrix(
    given: _Matrix | None, name: str, extent: _native.MatrixCoord, *, written: bool = False
) -> tuple[_native.HostView, _native.dtype, Staged | None]:
    """Returns the matrix's memory and the type of that, and its copy if it is a tensor."""
    staged = None
    if isinstance(given, torch.Tensor):
        require_shape(given, tuple(extent), name)
        staged = Staged(given, name, written=written)
        given = staged.view
    if not isinstance(given, TensorRef | TensorView):
        raise TypeError(f"{name} is {given!r}; it must be a tensor, a tensor ref or a view")
    return on_host(given, name, extent, written=written), given.dtype, staged
