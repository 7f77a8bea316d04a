"""Works out how cpp/gemm/cuda/reader.cuh reads an operand of any format and layout."""

import math
from typing import NamedTuple

from ..._ops import CONSTANT, Axis, Matrix, Operand
from ..._quant import ceil_div
from .constants import ReaderConstants

_UPPER_LEVELS, _BIAS_LEVELS = 2, 3


class Runs(NamedTuple):
    """Says how a thread reads a run of neighbours. `ReaderConstants` describes the fields."""

    along_k: bool = True
    load_bytes: int = 0
    sharing: bytes = bytes(8)


def lies_along_k(operand: Operand) -> bool:
    """Returns False only where the codes are dense along the rows, and not along K."""
    dense = Axis(operand.values.element.bits)
    return operand.values.column == dense or operand.values.row != dense or operand.shape[-2] == 1


def runs_of(operand: Operand, length: int, along_k: bool) -> Runs:
    """Describes runs of `length` elements, which is a power of two."""
    inner = -1 if along_k else -2

    def sharing(level: Matrix | None) -> int:
        if level is None:
            return 0
        axis = level.axes[inner]
        return length if axis == CONSTANT else 1 if axis.step else math.gcd(length, axis.run)

    levels = [operand.scales, operand.zero_points]
    for found, most in ((operand.upper_scales, _UPPER_LEVELS), (operand.biases, _BIAS_LEVELS)):
        levels += [*found, *[None] * (most - len(found))]
    return Runs(along_k, _load_bytes(operand, length, inner), bytes([*map(sharing, levels), 0]))


def reader_constants(a: Runs, b: Runs) -> ReaderConstants:
    return ReaderConstants(*a, *b)


def _load_bytes(operand: Operand, length: int, inner: int) -> int:
    axes, bits = operand.values.axes, operand.values.element.bits
    others = [axes[i] for i in (0, 1, 2, -3 - inner) if operand.shape[i] > 1]
    starts = [each for axis in others for each in (axis.stride, axis.step)]
    if axes[inner] != Axis(bits) or any(each % 8 for each in (length * bits, *starts)):
        return 0
    alignment = 16 if operand.is_aligned else bits // 8 if bits in (16, 32) else 1
    # No load reaches past the end of a row.
    row_bytes = ceil_div(operand.shape[inner] * bits, 8)
    return math.gcd(alignment, length * bits // 8, row_bytes, *(each // 8 for each in starts))
