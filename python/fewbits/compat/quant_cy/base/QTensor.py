from collections.abc import Sequence

import torch
from torch import Tensor

from ...._quant.operators import round_unchecked
from ...._runtime.arguments import float_tensor
from .QType import QType


def quant_func(x: Tensor, Q: QType, force_py: bool = False, force_fp32: bool = False) -> Tensor:
    """x rounded to Q, with a straight-through gradient. `force_py` takes the portable path."""
    float_tensor(x, "x")
    if not isinstance(Q, QType):
        raise TypeError(f"Q must be a QType, such as QType('hif8'), not {Q!r}")
    if Q.desc != "hif8":
        return x
    if force_fp32 and x.dtype == torch.float64:
        # The values pass through float32, but not the gradient.
        x = x.clone()
        x.detach().copy_(x.detach().float())
    return round_unchecked(x, "hif8", "nearest_away", "special", is_portable=bool(force_py))[0]


def quant_dequant_float(
    x: Tensor, Q: QType, force_py: bool = False, force_fp32: bool = False, **kwargs: object
) -> Tensor:
    """x rounded to Q, with no gradient."""
    return quant_func(float_tensor(x, "x").detach(), Q, force_py, force_fp32)


def quant_slide_window(
    x: Tensor,
    Q: QType,
    force_py: bool = False,
    force_fp32: bool = False,
    qdim: int = -2,
    win_size: int | Sequence[int] = 128,
) -> Tensor:
    """Rounds x in place, but for the last `win_size` indices of axis `qdim`, or given a pair, of
    both the last axes. The gradient passes straight through."""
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
