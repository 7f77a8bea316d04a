"""Moves between a tensor's elements and its blocks with plain torch operations.

Both are flat, and lie in the packing's order.
"""

import torch
import torch.nn.functional as F

from .packing import Packing, ceil_div


def as_blocks(flat: torch.Tensor, packing: Packing) -> torch.Tensor:
    """Returns a matrix with one block in each row. Short blocks are padded with zeros."""
    axes = packing.merged_axes
    padding = [side for size, extent in reversed(axes) for side in (0, -size % extent)]
    padded = F.pad(flat.view([size for size, _ in axes]), padding) if axes else flat
    split = padded.view([n for size, extent in axes for n in (ceil_div(size, extent), extent)])
    outer_first = [*range(0, split.dim(), 2), *range(1, split.dim(), 2)]
    return split.permute(outer_first).reshape(packing.blocks, -1)


def spread(values: torch.Tensor, packing: Packing) -> torch.Tensor:
    """Repeats each block's value for all of that block's elements."""
    values = values.reshape([ceil_div(size, extent) for size, extent in packing.merged_axes])
    for axis, (size, extent) in enumerate(packing.merged_axes):
        values = values.index_select(axis, torch.arange(size, device=values.device) // extent)
    return values.flatten()
