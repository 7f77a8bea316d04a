"""Takes a packed weight to floats, and packs floats that have changed in its place."""

import functools
from typing import NamedTuple

import torch

from ..._quant import narrowing_scale, packing_of
from ..._tensor import QuantizedTensor, values_of
from ..._tensor.quantize import quantize
from .._layers import kinds
from .._layers.policy import Policy

# Rounding to nearest has the least error, and serves if it keeps this share of a change.
_ENOUGH_KEPT = 0.9
# Old scales give way to new ones only if those shrink the error by this factor.
_WORTH_NEW_SCALES = 0.95


class _Scales(NamedTuple):
    """Those that are None come from the values."""

    scale: torch.Tensor | None = None
    zero_point: torch.Tensor | None = None
    global_scale: torch.Tensor | None = None


def floats_of(
    weight: QuantizedTensor, dtype: torch.dtype | None = None, policy: Policy | None = None
) -> torch.Tensor:
    """Returns a packed weight's values, in the memory format that its layer's floats had."""
    dtype = dtype or weight.dtype
    is_narrowed = narrowing_scale(str(weight.scheme), dtype) is not None
    values = values_of(weight, torch.float64 if is_narrowed else dtype).to(dtype)
    axis = 1 if policy is not None and policy.channels_last else -1
    return values.movedim(axis, -1).contiguous().movedim(-1, axis)


def repacked(old: QuantizedTensor, values: torch.Tensor) -> QuantizedTensor:
    """Packs values that come from changing those of `old`, and keeps that change.

    The old values lie on the format's grid, so rounding to nearest undoes any change of under half
    a step. Stochastic rounding keeps it on average, and adds noise.
    """
    pack = functools.partial(_packed, old, values)
    best: tuple[float, _Scales, QuantizedTensor] | None = None
    for scales in _choices_of_scales(old):
        nearest = pack(scales)
        error = float(floats_of(nearest, values.dtype).sub_(values).norm())
        if best is None or error < _WORTH_NEW_SCALES * best[0]:
            best = error, scales, nearest
    assert best is not None
    _, scales, nearest = best
    before = floats_of(old, values.dtype)
    change = values - before
    kept = floats_of(nearest, values.dtype).sub_(before).mul_(change).sum()
    if kept >= _ENOUGH_KEPT * change.square_().sum():
        return nearest
    # Each weight gets its own random bits, and the same ones in every run.
    return pack(scales, checksum(old))


def checksum(weight: torch.Tensor) -> int:
    """Returns a number that almost any write to the weight changes."""
    if weight.is_meta:
        return 0
    buffers = weight._own_buffers.present() if isinstance(weight, QuantizedTensor) else [weight]
    return sum(int(each.detach().reshape(-1).view(torch.uint8).sum()) for each in buffers)


def _choices_of_scales(old: QuantizedTensor) -> list[_Scales]:
    """The old scales come first, since GPTQ may have chosen them, and siblings share the global."""
    choices, scheme = [], old.scheme
    if scheme.block is not None and scheme._is_simple:
        choices.append(_Scales(old.scale, old.zero_point, old.global_scale))
    if scheme.global_scale:
        choices.append(_Scales(global_scale=old.global_scale))
    return [*choices, _Scales()]


def _packed(
    old: QuantizedTensor, values: torch.Tensor, scales: _Scales, seed: int | None = None
) -> QuantizedTensor:
    packing = old._packing
    if scales.zero_point is None and packing.float_zero_points:
        packing = packing_of(packing.scheme, packing.shape, packing.order)
    new = quantize(
        values,
        packing.scheme,
        scale=scales.scale,
        zero_point=scales.zero_point,
        global_scale=scales.global_scale,
        rounding=None if seed is None else "stochastic",
        seed=seed,
        out=kinds.empty(packing, old.dtype, old.device),
    )
    new._global_divisor = None if scales.global_scale is None else old._global_divisor
    return new
