"""A convolution's gathered operand, and the limits of the two ways to load its patches.

On Hopper, TMA loads them in its im2col mode where it can. Otherwise threads gather them
(cpp/gemm/cuda/patches.cuh).
"""

import functools
import math

from ...._ops import CONSTANT, Constraints, Gather, GatherAxis, Problem, Role
from ...._quant import ceil_div
from ..family import VECTOR_BITS, Tile, Unsupported
from ..sizes import greater, is_below
from ..source import TensorMap

# A pixel has a bit for each tap in one word.
_MOST_TAPS = 31
# Offsets are signed 32-bit counts of bytes.
_MOST_BITS = 8 * 2**31
# A patch up to this long has code for each element, in a tile with a row for each gather thread.
_LONGEST_UNROLLED, _GATHER_THREADS = 192, 128
_LONGEST_PHASED = 2**15


class Patches:
    def __init__(self, problem: Problem, gather: Gather) -> None:
        """Raises `Unsupported` if a tensor-core kernel cannot gather the operand."""
        self._problem, self._gather = problem, gather
        self._operand = operand = problem.a if gather.is_a else problem.b
        self._bits = operand.values.element.bits
        self._images = gather.images(problem.m if gather.is_a else problem.k)
        if not gather.is_a and operand.zero_points and problem.a.zero_points:
            raise Unsupported("only one operand of a weight's gradient may have a zero point")
        if (zeros := operand.zero_points) and not zeros.row == zeros.column == CONSTANT:
            raise Unsupported("padding needs one zero point for all pixels and channels")
        if sum(axis.taps for axis in gather.axes) > _MOST_TAPS:
            raise Unsupported(f"the filter's three sides add up to more than {_MOST_TAPS}")
        span = self._images * gather.image_stride + 16 * gather.channels
        for axis in gather.axes:
            reach = abs(axis.origin) + axis.positions * axis.step + axis.taps * abs(axis.tap_step)
            span += reach * axis.stride
        if not is_below(span, _MOST_BITS):
            raise Unsupported("the images and their padding span 2 GiB or more")

        self.is_a = gather.is_a
        self.side = 0 if gather.is_a else 1  # This indexes a tile or a cluster.
        self.taps = math.prod(axis.taps for axis in gather.axes)
        strides = [
            gather.channels * self._bits,
            gather.image_stride,
            *(axis.stride for axis in operand.values.axes),
            *(axis.stride for axis in gather.axes if axis.extent > 1),
        ]
        # This says whether every pixel's channels are whole, aligned runs of 16 bytes.
        self.has_vectors = operand.is_aligned and not any(each % VECTOR_BITS for each in strides)

    def suits_tma(self, box_channels: int) -> bool:
        """Returns whether TMA can load the patches. It pads with zero bytes, and skips no tap."""
        return (
            self.has_vectors
            and self._gather.channels % box_channels == 0
            and not self._operand.zero_points
            and self._problem.parts <= 1
            and (self._images <= 1 or self._gather.image_stride != 0)
            and all(map(_suits_im2col, self._gather.axes))
            and (self._gather.is_phased or all(x.divisor == 1 for x in self._gather.axes))
        )

    def tensor_map(self, box: list[int]) -> TensorMap:
        """Returns the im2col map for a box of channels by pixels."""
        gather = self._gather
        size, axes = self._bits // 8, gather.axes[::-1]
        outer = [(axis.extent, axis.stride // 8) for axis in axes]
        outer.append((self._images, gather.image_stride // 8))
        # An axis of one entry may have any stride, but the driver wants a proper one.
        spans = (extent * stride for extent, stride in outer if extent > 1)
        span = functools.reduce(greater, spans, gather.channels * size)
        return TensorMap(
            Role.A if self.is_a else Role.B,
            size,
            [gather.channels, *(extent for extent, _ in outer)],
            [stride if extent > 1 else span for extent, stride in outer],
            [*box, 1, 1, 1],
            box[0] * size,
            [_walk(axis) for axis in axes],
        )

    def gather_cycles(self, tile: Tile) -> float:
        """Returns the time that Hopper's gather warps take for a step, as fitted to an H100."""
        rows = tile[self.side] * tile[2] * self._bits / 1024  # A row has 128 bytes.
        if self.has_vectors:
            return 270 + 2.6 * rows if self.is_a else 680 + 3.1 * rows
        is_short = self._problem.k <= _LONGEST_UNROLLED
        return (24 if self.is_a and tile[0] == _GATHER_THREADS and is_short else 57) * rows


def _suits_im2col(axis: GatherAxis) -> bool:
    return (
        (axis.stride > 0 or axis.extent == 1)
        and axis.step <= 8
        and (axis.taps - 1) * abs(axis.tap_step) < 32
        and all(-16 <= corner < 16 for corner in _walk(axis)[:2])
    )


def _walk(axis: GatherAxis) -> tuple[int, int, int]:
    """Returns the lower corner, the upper corner and the stride of an im2col map on one axis."""
    # It walks over the positions of one phase.
    first = ceil_div(axis.origin + min((axis.taps - 1) * axis.tap_step, 0), axis.divisor)
    last = first + (ceil_div(axis.positions, axis.divisor) - 1) * axis.step
    return first, last - (axis.extent - 1), axis.step


def with_phases(problem: Problem, constraints: Constraints, depth: int) -> Problem:
    """Has tiles that are so deep skip the foreign taps of a strided data gradient, if they can."""
    gather, a, b = problem.gather, problem.a, problem.b
    if gather is None or all(axis.divisor == 1 for axis in gather.axes) or gather.channels % depth:
        return problem
    is_split = (constraints.split_k or 1) > 1 or constraints.finish not in (None, "fragments")
    has_row_scales = any(each.row != CONSTANT for each in a.matrices[1:])
    # A longer sum, or a larger filter, might have to be cut along K.
    is_large = problem.k >= _LONGEST_PHASED or problem.parts * problem.n * problem.k >= 2**24
    if is_split or has_row_scales or is_large or a.scales_change_along_k or b.scales_change_along_k:
        return problem
    return problem._replace(gather=gather._replace(is_phased=True))
