"""Refuses a scheme that would wipe a layer out."""

import math

import torch

from ..._formats import F32, WIDE_RANGE, Level, Scheme, changed
from ..._tensor import fake_quantize, unsharded

# A scheme must keep numbers of this size apart from zero to suit a layer's input.
_SMALL_INPUT, _INPUT_AXES = 2.0**-4, 5
# A scheme may lose this share of a weight's norm, or half as much again as with a wide scale.
_TOLERATED_ERROR, _TOLERATED_RATIO = 0.25, 1.5
_SAMPLE_ELEMENTS = 1 << 20


def _with_range(scheme: Scheme) -> Scheme | None:
    """Returns the scheme with a scale of any size on top, or None if it has one already."""
    if scheme.block is None:
        return changed(scheme, block="row")
    top = scheme.levels[-1]
    if top.format.max >= WIDE_RANGE:
        return None
    if scheme.upper_levels:
        return changed(scheme, upper_levels=(*scheme.upper_levels[:-1], Level(top.block, F32)))
    return changed(scheme, scale_format=F32, rule=scheme.rule if scheme.rule == "mean" else None)


def _lack(scheme: Scheme) -> str:
    return "no scale" if scheme.block is None else f"only {scheme.levels[-1].format} scales on top"


def _remedy(scheme: Scheme, wider: Scheme) -> str:
    return f"{'add a' if scheme.block is None else 'use a wider'} scale, as in '{wider}'"


def check_suits_inputs(scheme: Scheme, argument: str) -> None:
    """Refuses a scheme whose range misses the numbers near 1 that layers are called with."""
    if (wider := _with_range(scheme)) is None:
        return
    # Any axis that the scheme names must exist.
    small = torch.full((1,) * _INPUT_AXES, _SMALL_INPUT, dtype=torch.float64, device="cpu")
    largest = scheme.element.max * math.prod(level.format.max for level in scheme.levels)
    rounded = fake_quantize(small, scheme).item()
    # Under a scale that is too large, a table with no zero rounds up.
    is_lost = not rounded or (scheme.block is not None and rounded > 2 * _SMALL_INPUT)
    if largest < 1 or is_lost:
        raise ValueError(
            f"{argument} has {scheme}, which has {_lack(scheme)} and too narrow a range for a "
            f"layer's input: {_remedy(scheme, wider)}"
        )


def check_suits_weight(scheme: Scheme, weight: torch.Tensor, name: str) -> None:
    """Refuses a scheme whose range misses the values of this weight."""
    wider = _with_range(scheme)
    if wider is None or weight.is_meta or not weight.numel():
        return
    # Choosing scales may take a search, so it gets a smaller sample.
    sample = _SAMPLE_ELEMENTS >> (0 if scheme.block is None else 4)
    rows = unsharded(weight)[:: max(weight.numel() // sample, 1)].flatten(1).double()

    def error(tried: Scheme) -> float:
        return ((fake_quantize(rows, tried) - rows).norm() / rows.norm()).item()

    lost = error(scheme)
    if lost > _TOLERATED_ERROR and lost > _TOLERATED_RATIO * error(wider):
        raise ValueError(
            f"{scheme} has {_lack(scheme)}, so it would change the weight of {name!r} by "
            f"{lost:.0%}: {_remedy(scheme, wider)}, or skip that layer"
        )
