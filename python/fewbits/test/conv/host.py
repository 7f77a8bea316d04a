"""The reference convolution, in plain loops over host memory, and a store for its results."""

from ... import _native
from ..._layout.refs import TensorRef, TensorView
from ..._layout.scalars import Scalar
from ..._native import element, layout
from ..._runtime.arguments import flag
from ...conv import Conv2dProblemSize, Operator
from .._arithmetic import as_accumulator, as_number
from .._tensors import equals
from ._cached import (
    CRC32,
    CachedTestKey,
    CachedTestResult,
    CachedTestResultListing,
    CreateCachedConv2dTestKey,
    TensorHash,
)
from ._operands import Operand

__all__ = [
    "CRC32",
    "CachedTestKey",
    "CachedTestResult",
    "CachedTestResultListing",
    "CreateCachedConv2dTestKey",
    "TensorHash",
    "conv2d",
    "equals",
]

_INTERLEAVED = (
    layout.TensorNC32HW32,
    layout.TensorNC64HW64,
    layout.TensorC32RSK32,
    layout.TensorC64RSK64,
)


def conv2d(
    operator: Operator,
    problem: Conv2dProblemSize,
    A: TensorRef | TensorView,
    B: TensorRef | TensorView,
    C: TensorRef | TensorView | None,
    D: TensorRef | TensorView,
    alpha: complex | Scalar = 1,
    beta: complex | Scalar = 0,
    *,
    accumulator: object = None,
    saturate: bool | None = None,
) -> None:
    """D = alpha * operator(A, B) + beta * C, for any element types and tensor layouts.

    Each product and each sum is rounded to `accumulator`: by default s64 for integers, f64 if A or
    B is f64, and f32 otherwise. D is rounded once, to nearest with ties to even. Past its ends it
    is clamped with `saturate`, and otherwise wraps or turns infinite; the default is to clamp only
    integers in an interleaved layout. C is not read where beta is 0.
    """
    alpha, beta = as_number(alpha, "conv2d: alpha"), as_number(beta, "conv2d: beta")
    a, b, d = (
        Operand("conv2d", operator, problem, letter, given)
        for letter, given in (("A", A), ("B", B), ("D", D))
    )
    if saturate is None:
        saturate = d.kind in _INTERLEAVED and element.is_integer(d.dtype)
    result = d.in_four_axes()
    _native.test.conv2d(
        operator,
        problem,
        a.in_four_axes(),
        b.in_four_axes(),
        Operand("conv2d", operator, problem, "C", C).in_four_axes() if beta else None,
        result,
        alpha,
        beta,
        as_accumulator(accumulator, "conv2d: accumulator", a.dtype, b.dtype),
        flag(saturate, "conv2d: saturate"),
    )
    if result is not d.memory:
        _native.conv.convert_layout(d.memory, result)
