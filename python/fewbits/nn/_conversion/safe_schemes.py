"""Refuses a scheme that would wipe a layer out."""

import torch

from ..._formats import Scheme, changed
from ..._tensor import fake_quantize

# An unscaled format must keep numbers of this size apart from zero to suit a layer's input.
_SMALL_INPUT = 2.0**-4
# A cast may lose this share of a weight's norm, or half as much again as a scale would.
_TOLERATED_ERROR, _TOLERATED_RATIO = 0.25, 1.5
_SAMPLE_ELEMENTS = 1 << 20


def check_suits_inputs(scheme: Scheme, argument: str) -> None:
    """Refuses a plain cast whose range misses the numbers near 1 that layers are called with."""
    if scheme.block is not None:
        return
    small = torch.full((1,), _SMALL_INPUT, dtype=torch.float64, device="cpu")
    if scheme.element.max < 1 or not fake_quantize(small, scheme).item():
        raise ValueError(
            f"{argument} has {scheme}, which has no scale and too narrow a range for a layer's "
            f"input: add a scale, as in '{scheme}:row'"
        )


def check_suits_weight(scheme: Scheme, weight: torch.Tensor, name: str) -> None:
    """Refuses a plain cast whose range misses the values of this weight."""
    if scheme.block is not None or weight.is_meta or not weight.numel():
        return
    rows = weight.detach()[:: max(weight.numel() // _SAMPLE_ELEMENTS, 1)].flatten(1).double()

    def error(tried: Scheme) -> float:
        return ((fake_quantize(rows, tried) - rows).norm() / rows.norm()).item()

    lost = error(scheme)
    if lost > _TOLERATED_ERROR and lost > _TOLERATED_RATIO * error(changed(scheme, block="row")):
        raise ValueError(
            f"{scheme} has no scale, so it would change the weight of {name!r} by {lost:.0%}: add "
            f"a scale, as in '{scheme}:row', or skip that layer"
        )
