"""Keeps float32 arithmetic to IEEE 754's results when a compiler gets to see it.

A compiler may divide approximately, fuse a product into a sum, drop an added zero, negate by
subtracting from zero, and skip the rounding of a 16-bit tensor. Torch's eager operators do none of
that, so there these cost nothing.
"""

import math

import torch
from torch._subclasses.functional_tensor import FunctionalTensor

Tensor = torch.Tensor
_LEAST_EXPONENT, _INFINITY = -149, 0x7F800000


def is_traced(x: Tensor) -> bool:
    return isinstance(x, FunctionalTensor)


def named(x: Tensor) -> Tensor:
    """Makes Inductor work x out once, and not copy its whole expression into each use."""
    return x.as_strided(x.shape, x.stride()) if is_traced(x) else x


def product(a: Tensor, b: Tensor | float) -> Tensor:
    """Returns a * b, rounded before anything is added to it."""
    y = a * b
    return torch.where(y.isnan(), math.nan, y) if is_traced(y) else y


def unsigned_zero(x: Tensor) -> Tensor:
    return torch.where(x == 0, 0, x) if is_traced(x) else x + 0.0


def minus(x: Tensor) -> Tensor:
    """Returns -x, which is -0 for 0."""
    return x * -1.0


def settled(x: Tensor) -> Tensor:
    """Returns x, whose values are then those that its dtype can hold."""
    return (x.view(torch.int16) | 0).view(x.dtype) if is_traced(x) and x.itemsize == 2 else x


def quotient(a: Tensor, b: Tensor | float) -> Tensor:
    """Returns a / b, correctly rounded."""
    # Torch would multiply by the reciprocal of a Python number.
    b = b if isinstance(b, Tensor) else a.new_full((), b)
    if not is_traced(a) or a.dtype != torch.float32:
        return a / b
    a, b = named(a), named(b)
    (top, a_exponent), (bottom, b_exponent) = _parts(a), _parts(b)
    # The significands' quotient has 26 or 27 bits, and the last says whether more would follow.
    whole = (top << 26).div(bottom, rounding_mode="trunc")
    whole = named(whole | (whole * bottom != top << 26))
    exponent = a_exponent - b_exponent - 26 - _LEAST_EXPONENT
    dropped = named(torch.maximum(2 + (whole >> 26), -exponent).clamp(max=29))
    kept = (whole + (1 << dropped - 1) - 1 + (whole >> dropped & 1)) >> dropped
    pattern = ((exponent + dropped).clamp(min=0) << 23) + kept
    size = pattern.clamp(max=_INFINITY).int().view(torch.float32)
    # With a zero, an infinity or a NaN, any division will do that keeps to the operands' kinds.
    special = named(_kind(a) / _kind(b))
    return named(torch.where((special.abs() - 1).abs() < 0.5, size.copysign(special), special))


def _parts(x: Tensor) -> tuple[Tensor, Tensor]:
    """Returns a significand of 24 bits, and its exponent plus a constant, both as int64."""
    is_tiny = x.abs() < 2.0**-126
    bits = named(x.abs() * torch.where(is_tiny, 2.0**64, 1.0)).view(torch.int32).long()
    return bits & 0x7FFFFF | 0x800000, (bits >> 23) - 64 * is_tiny


def _kind(x: Tensor) -> Tensor:
    """Returns 1 or -1 for an ordinary number, and any other as it is."""
    return torch.where((x == 0) | ~(x.abs() < math.inf), x, x.sign())
