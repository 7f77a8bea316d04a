"""Moves between a tensor's elements and its blocks with plain torch operations.

Both are flat, and lie in the order of the merged axes that a packing gives.
"""

import math

import torch
import torch.nn.functional as F

from .packing import Axes, ceil_div


def as_blocks(flat: torch.Tensor, axes: Axes, filler: float = 0) -> torch.Tensor:
    """Returns a matrix with one block in each row. Short blocks are padded with the filler."""
    padding = [side for size, extent in reversed(axes) for side in (0, -size % extent)]
    padded = F.pad(flat.view([size for size, _ in axes]), padding, value=filler) if axes else flat
    split = padded.view([n for size, extent in axes for n in (ceil_div(size, extent), extent)])
    outer_first = [*range(0, split.dim(), 2), *range(1, split.dim(), 2)]
    return split.permute(outer_first).reshape(math.prod(split.shape[::2]), -1)


def spread(values: torch.Tensor, axes: Axes) -> torch.Tensor:
    """Repeats each block's value for all of that block's elements."""
    counts = [ceil_div(size, extent) for size, extent in axes]
    split = values.reshape([n for count in counts for n in (count, 1)])
    repeated = split.expand([n for size, extent in axes for n in (ceil_div(size, extent), extent)])
    padded = repeated.reshape([ceil_div(size, extent) * extent for size, extent in axes])
    return padded[tuple(slice(size) for size, _ in axes)].flatten()


def over(fine: Axes, coarse: Axes) -> Axes:
    """Returns the axes of the fine blocks' grid, which the coarse blocks cut."""
    return tuple(
        (ceil_div(size, small), ceil_div(large, small))
        for (size, small), (_, large) in zip(fine, coarse, strict=True)
    )
