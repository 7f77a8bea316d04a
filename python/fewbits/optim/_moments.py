"""Keeps rounded state from making a step explode.

An adaptive optimizer divides by its second moment. If that rounds to zero, or if the first moment
rounds far up while the second does not, one step can undo the whole run.
"""

import math
from collections.abc import Hashable, Mapping
from typing import Any, TypedDict

import torch

from .._formats import Scheme
from .._tensor import fake_quantize, is_dtensor
from .._tensor.quantize import quantize

Tensor = torch.Tensor

# These are the names that torch's optimizers give their state.
SECOND_MOMENTS = frozenset(
    (
        *("exp_avg_sq", "max_exp_avg_sq", "exp_inf", "square_avg", "sum"),
        *("row_var", "col_var", "variance"),
    )
)
SIGNED = frozenset(("exp_avg", "momentum_buffer", "grad_avg", "prev", "ax", "d", "prev_flat_grad"))
KNOWN = SECOND_MOMENTS | SIGNED | {"acc_delta", "step_size"}

# A quotient by a scale must not fall just short of the value that it came from.
_NUDGE = 1 + 2.0**-20
# Centred RMSprop divides by the root of a difference, which must keep this share of square_avg.
_LEAST_VARIANCE = 0.01


class Scales(TypedDict, total=False):
    scale: Tensor | None
    zero_point: Tensor | None
    global_scale: Tensor | None


def above_zero(x: Tensor, scheme: Scheme, name: Hashable) -> tuple[Tensor, Scales]:
    """Raises each element that could round down to zero, or below, to the least positive value.

    Returns the result, and the scales to quantize it with. Under a name that is not torch's, `x`
    counts as a second moment if none of it is negative.
    """
    if name in KNOWN - SECOND_MOMENTS or not x.numel():
        return x, {}
    scales: Scales = {}
    if scheme.rule == "mse" and not is_dtensor(x):
        # The search would choose other scales for the raised values.
        q = quantize(x, scheme)
        scales = {"scale": q.scale, "zero_point": q.zero_point, "global_scale": q.global_scale}
    may_vanish = fake_quantize(x, scheme, rounding="down", **scales) <= 0
    if name not in SECOND_MOMENTS:
        may_vanish &= x.min() >= 0
    least = fake_quantize(x, scheme, rounding="up", **scales).mul_(_NUDGE)
    return torch.where(may_vanish, least, x), scales


def limit_first_moment(
    optimizer: torch.optim.Optimizer, group: Mapping[str, Any], state: Mapping[str, Tensor]
) -> None:
    """Clamps the first moment to what the second allows. Exact state never needs it."""
    if isinstance(optimizer, torch.optim.RMSprop) and "grad_avg" in state:
        first, bound = state["grad_avg"], (state["square_avg"] * (1 - _LEAST_VARIANCE)).sqrt_()
    elif isinstance(optimizer, _ADAMS) and "exp_avg" in state:
        beta1, beta2 = group["betas"]
        if isinstance(beta1, Tensor) or isinstance(beta2, Tensor):
            # Reading them would wait for the device, so they count as the usual ones.
            beta1, beta2 = 0.9, 0.999
        first = state["exp_avg"]
        if "exp_inf" in state and beta1 < beta2:
            bound = state["exp_inf"] * ((1 - beta1) / (1 - beta1 / beta2))
        elif "exp_avg_sq" in state and (ratio := first_moment_ratio(beta1, beta2)):
            bound = state["exp_avg_sq"].sqrt().mul_(ratio)
        else:
            return
    else:
        return
    first.clamp_(-bound, bound)


def first_moment_ratio(beta1: float, beta2: float) -> float | None:
    """Returns the most that Adam's first moment can be over the root of its second, if any."""
    if beta1**2 >= beta2:
        return None
    # The Cauchy-Schwarz inequality gives this, over all the gradients so far.
    return (1 - beta1) / math.sqrt((1 - beta2) * (1 - beta1**2 / beta2))


_ADAMS = (
    *(torch.optim.Adam, torch.optim.AdamW, torch.optim.NAdam, torch.optim.RAdam),
    *(torch.optim.Adamax, torch.optim.SparseAdam),
)
