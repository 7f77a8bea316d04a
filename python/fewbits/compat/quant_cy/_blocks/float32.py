"""Exact operations on float32 tensors.

They work on the bits, because log2, exp2 and pow differ between devices, and because a compiler
may drop a cast to bfloat16 and back.
"""

import torch
from torch import Tensor

MANTISSA_BITS = 23
MIN_EXPONENT, MAX_EXPONENT = -126, 127
_BIAS = 127
_MANTISSA_MASK = 2**MANTISSA_BITS - 1
# This is the mantissa of the last float32 under the square root of two.
_ROOT_TWO_MANTISSA = 0x3504F3


def floor_log2(size: Tensor) -> Tensor:
    """Returns floor(log2(size)) for positive normal numbers, and 128 for infinity."""
    return (size.view(torch.int32) >> MANTISSA_BITS) - _BIAS


def nearest_log2(size: Tensor) -> Tensor:
    """Returns floor(log2(size) + 0.5) for positive normal numbers, and 128 for infinity."""
    return floor_log2(size) + ((size.view(torch.int32) & _MANTISSA_MASK) > _ROOT_TWO_MANTISSA)


def times_power_of_two(x: Tensor, exponent: Tensor) -> Tensor:
    """Returns x * 2^exponent, where the exponent is held within -252 to 254."""
    # The power may lie outside float32's range, so it is applied as two normal factors.
    exponent = exponent.clamp(2 * MIN_EXPONENT, 2 * MAX_EXPONENT)
    half = exponent >> 1
    return x * _power_of_two(half) * _power_of_two(exponent - half)


def _power_of_two(exponent: Tensor) -> Tensor:
    return ((exponent + _BIAS) << MANTISSA_BITS).view(torch.float32)


def round_mantissa(size: Tensor, kept_bits: int) -> Tensor:
    """Rounds positive normal numbers to fewer mantissa bits, with ties to even."""
    bits, dropped = size.view(torch.int32), MANTISSA_BITS - kept_bits
    is_odd = (bits >> dropped) & 1
    return ((bits + is_odd + (2 ** (dropped - 1) - 1)) & -(2**dropped)).view(torch.float32)


def round_ties_away(size: Tensor) -> Tensor:
    """Rounds finite magnitudes to whole numbers, with ties away from zero."""
    # This equals floor(size + 0.5), whose sum would round the float just under a half upward.
    return (size * 2).floor() - size.floor()


def reaches_all_ones(size: Tensor, mantissa_bits: int, exponent: int) -> Tensor:
    """Says where a magnitude is at least (2 - 2^-mantissa_bits) * 2^exponent."""
    # The bound may not be a float32, so the bits are compared with those of the next one up.
    significand = (2 ** (mantissa_bits + 1) - 1) << (MANTISSA_BITS - mantissa_bits)
    if exponent > MAX_EXPONENT:
        bound = (MAX_EXPONENT + 1 + _BIAS) << MANTISSA_BITS
    elif exponent >= MIN_EXPONENT:
        bound = ((exponent + _BIAS) << MANTISSA_BITS) | (significand & _MANTISSA_MASK)
    else:
        bound = -(-significand >> (MIN_EXPONENT - exponent))
    return size.view(torch.int32) >= bound


def with_sign_of(x: Tensor, size: Tensor) -> Tensor:
    """Negates the magnitudes where x is below zero, which -0 is not."""
    # The bits show a negative subnormal even on a device that flushes it to zero.
    bits = x.view(torch.int32)
    return torch.where((bits < 0) & (bits != -(2**31)), -size, size)
