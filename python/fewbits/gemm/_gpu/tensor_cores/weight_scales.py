"""Works out how cpp/gemm/cuda/weight_scales.cuh moves the scales of a decoded B to a stage."""

import math

from ...._ops import Axis, Matrix, Operand
from ...._quant import ceil_div
from ..constants import DecoderConstants, WeightScaleConstants
from ..shared_memory import Struct, weight_scales
from .decoder import coarse_levels, micro_levels

_MOST_BITS = 256


def stage_of(decoding: DecoderConstants, span: int, columns: int, depth: int) -> Struct:
    """Returns the entries of that many columns of B, for `depth` elements of K."""
    kinds = decoding.scale_levels, decoding.block_zero_points, decoding.bias_levels
    return weight_scales(
        sum(map(bool, (*kinds, decoding.micro_levels))) * columns, ceil_div(depth, span)
    )


def scale_constants(
    b: Operand, span: int, depth: int, most_steps: int, loads_ahead: bool
) -> WeightScaleConstants:
    """A thread has the registers for the entries of `most_steps`, or twice if it `loads_ahead`."""
    span = min(span, depth)
    blocks = depth // span
    scales, biases = ((*levels, None)[0] for levels in (coarse_levels(b), b.biases))
    # The bits that a micro level has for one span are read as one entry.
    micro = [_by_span(level, span) for level in micro_levels(b)]
    bits = sum(each.element.bits for each in (scales, biases, *micro) if each) or 8
    steps = max(min(most_steps, _MOST_BITS // (blocks * bits)), 1)

    def unit(level: Matrix | None) -> int:
        return _entries_in_load(b, level, span, steps * blocks)

    levels = (*coarse_levels(b), *b.biases, *filter(None, [b.zero_points]))
    odd = [each for each in levels if each.element.bits & each.element.bits - 1]
    return WeightScaleConstants(
        scale_span=span,
        scales_at_once=steps,
        loads_scales_ahead=loads_ahead,
        scale_unit=unit(scales),
        zero_point_unit=unit(b.zero_points),
        bias_unit=unit(biases),
        micro_unit=min(map(unit, micro), default=1),
        level_alignment=min((_alignment(b, each) for each in odd), default=8),
    )


def _alignment(b: Operand, level: Matrix) -> int:
    """Returns the bits of the widest load that stays within a row."""
    row_bits = ceil_div(b.shape[-1], level.column.run) * level.column.stride
    starts = (each for axis in level.axes[:-1] for each in (axis.stride, axis.step))
    return max(math.gcd(32, row_bits, *starts), 8) if b.is_aligned and row_bits else 8


def _entries_in_load(b: Operand, level: Matrix | None, span: int, most: int) -> int:
    """Returns how many scales or zero points of a column one aligned load can take."""
    if not level or not b.is_aligned:
        return 1
    bits = level.element.bits
    if (level.column.stride, level.column.run) != (bits, span):
        return 1
    unit = math.gcd(most, ceil_div(b.shape[-1], span))

    def can_load(width: int) -> bool:
        if width > 64 and width % 32 == 0 and bits & (bits - 1):
            # These are read a word at a time.
            return not any(axis.stride % 32 for axis in level.axes[:-1])
        # Other widths are read from any bit.
        if width not in (8, 16, 32, 64, 128):
            return width < 32 and bits & (bits - 1) != 0
        return not any(axis.stride % width for axis in level.axes[:-1])

    while unit > 1 and not can_load(unit * bits):
        unit //= 2
    return unit


def _by_span(level: Matrix, span: int) -> Matrix:
    bits = span // level.column.run
    return Matrix(level.element._replace(bits=bits), (*level.axes[:-1], Axis(bits, span)))
