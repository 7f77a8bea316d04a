"""Finds the blocks and bytes that a range of elements touches, in a packing that is not empty."""

import functools
import math

from .._quant import Extents, Packing, ceil_div

# Shaders count elements in a u32, with room to step past the end.
MAX_ELEMENTS = 2**32 - 2**20
# An invocation takes at most this many elements at once.
SPAN = 8


class Geometry:
    """The tensor as three axes cut into equal boxes, like cpp/quant/operands.h's Blocking."""

    def __init__(self, packing: Packing, extents: Extents) -> None:
        """The boxes are the blocks with these extents, which are those of one of the levels."""
        self.packing, self.elements = packing, math.prod(packing.shape)
        axes = ((1, 1),) * 3 + packing.merged_axes_of(extents)
        self.sizes, self.block = zip(*axes[-3:], strict=True)
        self.grid = tuple(map(ceil_div, self.sizes, self.block))
        self.is_cut_in_runs = len(packing.merged_axes) <= 1
        self.parameters: dict[str, int | tuple[int, ...]] = {
            "sizes": self.sizes,
            "block": self.block,
            "grid": self.grid,
            "row_length": packing.row_length,
        }

    def span(self, has_codes: bool) -> int:
        """Returns SPAN if no run that long crosses a block's end or a row's padding, or else 1."""
        row_length = self.packing.row_length if has_codes and self.packing.pads_rows else 0
        return SPAN if math.gcd(self.sizes[2], self.block[2], row_length) % SPAN == 0 else 1

    def blocks_under(self, first: int, end: int) -> tuple[int, int]:
        """Returns a range of blocks that covers these elements."""
        low, high = _unravel(first, self.sizes), _unravel(end - 1, self.sizes)
        # Past the first axis on which the ends differ, the elements between may be anywhere.
        for axis in (1, 2):
            if low[:axis] != high[:axis]:
                low[axis], high[axis] = 0, self.sizes[axis] - 1
        least, most = (
            _ravel([place // size for place, size in zip(cell, self.block, strict=True)], self.grid)
            for cell in (low, high)
        )
        return least, most + 1

    def code_bits(self, first: int, end: int) -> tuple[int, int]:
        """Returns the bits at which the codes of these elements start and stop."""
        bits = self.packing.scheme.element.bits
        padding = -self.packing.row_length * bits % 8
        start, last = (i * bits + i // self.packing.row_length * padding for i in (first, end - 1))
        return start, last + bits


geometry_of = functools.lru_cache(maxsize=1024)(Geometry)


def _unravel(index: int, sizes: tuple[int, ...]) -> list[int]:
    row, column = divmod(index, sizes[2])
    return [*divmod(row, sizes[1]), column]


def _ravel(cell: list[int], sizes: tuple[int, ...]) -> int:
    return (cell[0] * sizes[1] + cell[1]) * sizes[2] + cell[2]
