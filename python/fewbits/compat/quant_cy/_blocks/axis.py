"""Cuts one axis of a tensor into blocks, and rounds them."""

import torch.nn.functional as F
from torch import Tensor

from ...._runtime import is_compiling, takes_autograd_functions
from .names import BlockFormat


def round_blocks(x: Tensor, format: BlockFormat, dim: int) -> Tensor:
    """Rounds blocks along `dim` in float32. The gradient passes straight through."""
    rank = max(x.dim(), 1)
    if not -rank <= dim < rank:
        raise ValueError(
            f"Q's dim is {dim}, but must be from {-rank} to {rank - 1} for a tensor of shape "
            f"{tuple(x.shape)}"
        )
    values = x.detach().float()
    rows = (values if x.dim() else values[None]).movedim(dim, -1)
    length, size = rows.shape[-1], format.block_size
    count = (length + size - 1) // size
    blocks = F.pad(rows, (0, count * size - length)).unflatten(-1, (count, size))
    rounded = format.round(blocks).flatten(-2)[..., :length].movedim(-1, dim)
    return _straight_through(x, rounded.reshape(x.shape))


def _straight_through(x: Tensor, rounded: Tensor) -> Tensor:
    if not is_compiling() and not takes_autograd_functions():
        # torch.func.functionalize would cut the gradient at the write below. Subtracting +0
        # changes no bit, but it passes a gradient only to finite values.
        finite = x.nan_to_num(0, 0, 0)
        return rounded.to(x.dtype) - (finite.detach() - finite)
    # A copy of x has its dtype, layout and derivatives, and only the values are replaced. The
    # usual x + (rounded - x).detach() would change bits, and turn infinity into NaN.
    y = x.clone()
    y.detach().copy_(rounded)
    return y
