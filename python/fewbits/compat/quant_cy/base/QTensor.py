from collections.abc import Sequence

import torch
from torch import Tensor

from ...._quant import TextRecipe, round_as
from ...._runtime import float_tensor
from .._blocks import block_format, round_blocks
from .QType import QType


def quant_func(x: Tensor, Q: QType, force_py: bool = False, force_fp32: bool = False) -> Tensor:
    """Rounds a tensor to a format, with a straight-through gradient.

    Args:
        x: The float tensor to round.
        Q: The format.
        force_py: Whether to take the portable path, which gives the same bits.
        force_fp32: Whether float64 values pass through float32 first. In block types, they
            always do.

    >>> from fewbits.compat import quant_cy
    >>> quant_cy.quant_func(torch.tensor([1.1]), quant_cy.QType("hif8"))
    tensor([1.1250])
    """
    if not isinstance(Q, QType):
        raise TypeError(f"Q must be a QType, such as QType('hif8'), not {Q!r}")
    return round_along(x, Q.desc, Q.q_dim, force_py, force_fp32)


def round_along(
    x: Tensor, desc: str, dim: int, force_py: bool = False, force_fp32: bool = True
) -> Tensor:
    """Does the work of `quant_func`. The layers call it, because they choose their own axis."""
    float_tensor(x, "x")
    if desc != "hif8":
        format = block_format(desc)
        return x if format is None else round_blocks(x, format, dim)
    if force_fp32 and x.dtype == torch.float64:
        # The values pass through float32, but not the gradient.
        x = x.clone()
        x.detach().copy_(x.detach().float())
    y, _ = round_as(x, _hif8, bool(force_py))
    return y


def _hif8(is_portable: bool) -> TextRecipe:
    return TextRecipe("hif8", "nearest_away", "special", is_portable)


def quant_dequant_float(
    x: Tensor, Q: QType, force_py: bool = False, force_fp32: bool = False, **kwargs: object
) -> Tensor:
    """Rounds a tensor to a format. The result has no gradient.

    Args:
        x: The float tensor to round.
        Q: The format.
        force_py: Whether to take the portable path, which gives the same bits.
        force_fp32: Whether float64 values pass through float32 first. In block types, they
            always do.
        kwargs: These are accepted and not used, as in the original.

    >>> from fewbits.compat import quant_cy
    >>> quant_cy.quant_dequant_float(torch.tensor([1.1]), quant_cy.QType("hif8"))
    tensor([1.1250])
    """
    return quant_func(float_tensor(x, "x").detach(), Q, force_py, force_fp32)


def quant_slide_window(
    x: Tensor,
    Q: QType,
    force_py: bool = False,
    force_fp32: bool = False,
    qdim: int = -2,
    win_size: int | Sequence[int] = 128,
) -> Tensor:
    """Rounds a tensor in place, except for a window at its end. The gradient passes through.

    Args:
        x: The float tensor to round.
        Q: The format.
        force_py: Whether to take the portable path, which gives the same bits.
        force_fp32: Whether float64 values pass through float32 first. In block types, they
            always do.
        qdim: The axis that the window lies along, which is one of the last two.
        win_size: How many of the last indices stay as they are. A pair gives a window on each of
            the last two axes.

    >>> from fewbits.compat import quant_cy
    >>> quant_cy.quant_slide_window(torch.full((2, 1), 1.1), quant_cy.QType("hif8"), win_size=1)
    tensor([[1.1250],
            [1.1000]])
    """
    older = float_tensor(x, "x").data
    axis = qdim - x.dim() if qdim >= 0 else qdim
    windows = (
        zip((-2, -1), win_size, strict=True)
        if isinstance(win_size, Sequence)
        else [(axis, win_size)]
    )
    for axis, size in windows:
        if axis not in (-2, -1):
            raise NotImplementedError(f"qdim is {qdim}, but must be one of the last two axes")
        older = older.narrow(axis, 0, max(older.shape[axis] - size, 0))
    older.copy_(quant_dequant_float(older, Q, force_py, force_fp32))
    return x
