"""The reference convolution, in plain loops over host memory, and a store for its results."""

from ... import _native
from ..._layout import ElementLike, Scalar
from ..._native import element, layout
from ..._runtime import flag
from ...conv import Conv2dProblemSize, Operator
from .._arithmetic import SumOptions, as_accumulator, as_number
from .._tensors import equals
from ._cached import (
    CRC32,
    CachedTestKey,
    CachedTestResult,
    CachedTestResultListing,
    CreateCachedConv2dTestKey,
    TensorHash,
)
from ._operands import Given, Operand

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
    A: Given,
    B: Given,
    C: Given | None,
    D: Given,
    alpha: complex | Scalar = 1,
    beta: complex | Scalar = 0,
    *,
    accumulator: ElementLike | None = None,
    saturate: bool | None = None,
) -> None:
    """Computes D = alpha * operator(A, B) + beta * C, for any element types and tensor layouts.

    D is rounded once, to nearest with ties to even.

    Args:
        operator: fprop, dgrad or wgrad.
        problem: the convolution's sizes.
        A, B: the operands. Each of the four is a ref or view of host memory, or a plain or
            quantized tensor on any device, with torch's axes (N, C, H, W) or (K, C, R, S).
        C: the addend. It is not read if `beta` is 0.
        D: where to write the result. It may share memory with the others.
        alpha, beta: numbers or fewbits scalars.
        accumulator: the type that each product and each sum is rounded to. The default is s64 for
            integers, f64 if A or B is f64 or quantized, and f32 otherwise.
        saturate: whether to clamp a result outside D's range, which otherwise wraps or turns
            infinite. The default is to clamp only integers in an interleaved layout.

    Example:
        >>> def ref(values, extent):
        ...     return fb.get_tensor_ref(values, fb.float32, fb.TensorNHWC.packed(extent))
        >>> problem = fb.conv.Conv2dProblemSize((1, 1, 3, 1), (1, 1, 2, 1))
        >>> x, w = ref(torch.arange(3.0), (1, 1, 3, 1)), ref(torch.ones(2), (1, 1, 2, 1))
        >>> y, fprop = torch.empty(2), fb.conv.Operator.fprop
        >>> fb.test.conv.host.conv2d(fprop, problem, x, w, None, ref(y, (1, 1, 2, 1)))
        >>> y.tolist()
        [1.0, 3.0]
    """
    alpha, beta = as_number(alpha, "conv2d: alpha"), as_number(beta, "conv2d: beta")
    a, b, d = (
        Operand("conv2d", operator, problem, letter, given)
        for letter, given in (("A", A), ("B", B), ("D", D))
    )
    if saturate is None:
        saturate = d.kind in _INTERLEAVED and element.is_integer(d.dtype)
    options = SumOptions(
        alpha,
        beta,
        as_accumulator(accumulator, "conv2d: accumulator", a.dtype, b.dtype),
        flag(saturate, "conv2d: saturate"),
    )
    result = d.in_four_axes()
    _native.test.conv2d(
        operator,
        problem,
        a.in_four_axes(),
        b.in_four_axes(),
        Operand("conv2d", operator, problem, "C", C).in_four_axes() if beta else None,
        result,
        options,
    )
    d.store(result, options.saturate)
