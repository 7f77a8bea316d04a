"""HiF4 and its siblings, the types `hifx2` to `hifx5`.

A block of 64 values has an E6M2 scale. Each 8 values have a bit that doubles it, and each 4 have
another. An element is a sign and a magnitude below 2, with `bits - 2` bits after the point.
"""

import dataclasses
import math

import torch
from torch import Tensor

from . import float32

# This is 1/7 in bfloat16. With both doublings, the largest HiF4 element is 7 times the scale.
_ONE_SEVENTH = 0.142578125
_MIN_SCALE, _MAX_SCALE = 2.0**-48, 49152.0
_BFLOAT16_MANTISSA_BITS, _SCALE_MANTISSA_BITS = 7, 2


@dataclasses.dataclass(frozen=True)
class HiFx:
    bits: int

    @property
    def block_size(self) -> int:
        return 64

    @property
    def exponent_offset(self) -> int:
        """The original prints this number, but it takes no part in the rounding."""
        return 20 + self.bits

    def round(self, x: Tensor) -> Tensor:
        """Rounds float32 values whose last axis is one block."""
        is_nan = x.isnan()
        size = x.abs().masked_fill(is_nan, 0).unflatten(-1, (8, 2, 4))
        wanted = size.amax((-3, -2, -1), keepdim=True) * _ONE_SEVENTH
        # Both limits are bfloat16 values, so clamping first equals clamping after the rounding.
        scale = float32.round_mantissa(
            wanted.clamp(_MIN_SCALE, _MAX_SCALE), _BFLOAT16_MANTISSA_BITS
        )
        scale = float32.round_mantissa(scale, _SCALE_MANTISSA_BITS)
        # No reciprocal of an E6M2 value is near a tie, so an approximate division does no harm.
        element = size * float32.round_mantissa(scale.reciprocal(), _BFLOAT16_MANTISSA_BITS)

        for axes, limit in (((-2, -1), 4), ((-1,), 2)):
            doubles = element.amax(axes, keepdim=True) >= limit
            element = torch.where(doubles, element * 0.5, element)
            scale = torch.where(doubles, scale * 2, scale)

        steps = (element * 2.0 ** (self.bits - 2)).clamp(max=2 ** (self.bits - 1) - 1)
        rounded = float32.round_ties_away(steps) * 2.0 ** (2 - self.bits) * scale
        y = float32.with_sign_of(x, rounded.flatten(-3))
        return y.masked_fill(is_nan.any(-1, keepdim=True), math.nan)
