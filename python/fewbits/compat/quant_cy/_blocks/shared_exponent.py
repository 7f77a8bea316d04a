"""The `eEmMkKbB` types, in which each group of values shares a power of two.

Several groups make a block, and no group's exponent lies far below the largest in its block.
"""

import dataclasses
import math

import torch
from torch import Tensor

from . import float32

# The types' definition adds this in float32 before each logarithm, so it shapes the results.
_LOG_GUARD = 9.6e-7


@dataclasses.dataclass(frozen=True)
class SharedExponent:
    """The fields of `e{E}m{M}K{K}k{k}B{B}b{b}[C][off{n}]`, in that order."""

    exponent_bits: int
    mantissa_bits: int
    block_scale_bits: int
    group_scale_bits: int
    groups: int
    group_size: int
    carries: bool
    offset: int | None

    @property
    def block_size(self) -> int:
        return self.groups * self.group_size

    @property
    def max_exponent(self) -> int:
        """The exponent of the largest element."""
        if self.exponent_bits == 0:
            return self.mantissa_bits - 1
        is_e5m2 = (self.exponent_bits, self.mantissa_bits) == (5, 2)
        return 15 if is_e5m2 else 1 << (self.exponent_bits - 1)

    @property
    def half_range(self) -> int:
        """How far a shared exponent may lie from the middle of its range."""
        return (1 << (self.block_scale_bits + self.group_scale_bits - 1)) - 1

    @property
    def exponent_offset(self) -> int:
        """How far the middle of the shared exponents' range lies below zero."""
        if self.offset is None:
            return self.max_exponent
        return self.offset - self.half_range - 1 + self.max_exponent

    @property
    def shared_range(self) -> tuple[int, int]:
        """The lowest and highest shared exponents."""
        return -self.half_range - self.exponent_offset, self.half_range - self.exponent_offset

    def round(self, x: Tensor) -> Tensor:
        """Rounds float32 values whose last axis is one block."""
        x = x.unflatten(-1, (self.groups, self.group_size))
        is_nan = x.isnan()
        size = x.abs().masked_fill(is_nan, 0)
        shared = self._shared_exponents(size.amax(-1, keepdim=True))
        if self.exponent_bits == 0:
            y = self._round_to_integers(x, size, shared)
        else:
            y = self._round_to_floats(x, size, shared)
        return y.masked_fill(is_nan.any(-1, keepdim=True), math.nan).flatten(-2)

    def _shared_exponents(self, largest: Tensor) -> Tensor:
        lowest, highest = self.shared_range
        is_float = self.exponent_bits > 0
        log2 = float32.nearest_log2 if self.carries and is_float else float32.floor_log2
        shared = (log2(largest + _LOG_GUARD) - self.max_exponent).clamp(lowest, highest)
        shared = shared.masked_fill(largest.isinf(), highest)
        if self.carries and not is_float:
            steps = float32.times_power_of_two(largest, -shared)
            shared = shared + (steps >= 2**self.mantissa_bits - 0.5)
        least = shared.amax(-2, keepdim=True) - (2**self.group_scale_bits - 1)
        return torch.maximum(shared, least).clamp(lowest, highest)

    def _round_to_integers(self, x: Tensor, size: Tensor, shared: Tensor) -> Tensor:
        bits, (lowest, highest) = self.mantissa_bits, self.shared_range
        steps = float32.times_power_of_two(size, -shared).clamp(max=2**bits - 1).round()
        y = float32.with_sign_of(x, float32.times_power_of_two(steps, shared))
        y = y.masked_fill(~float32.reaches_all_ones(size, bits, lowest + 1), 0)
        largest = size.amax((-2, -1), keepdim=True)
        overflows = float32.reaches_all_ones(largest, bits, highest + self.max_exponent)
        return y.masked_fill(overflows, math.nan)

    def _round_to_floats(self, x: Tensor, size: Tensor, shared: Tensor) -> Tensor:
        bits, top = self.mantissa_bits, self.max_exponent
        own = float32.floor_log2(float32.times_power_of_two(size, -shared) + _LOG_GUARD)
        own = own.clamp(2 - 2 ** (self.exponent_bits - 1), top)
        # Counting steps from the input keeps E8 elements, which reach 2^129, within float32.
        step_exponent = shared + own - bits
        steps = float32.times_power_of_two(size, -step_exponent)
        # E4M3 keeps its last code for NaN, so it ends at 14 * 32 = 448.
        most = 14 if (self.exponent_bits, bits) == (4, 3) else 2 ** (bits + 1) - 1
        steps = float32.round_ties_away(torch.where(own == top, steps.clamp(max=most), steps))
        return float32.with_sign_of(x, float32.times_power_of_two(steps, step_exponent))
