"""This back end serves any device that has no kernels.

It computes every scheme with plain torch operations, and gives the native back end's bits.
"""

import math

import torch
import torch.nn.functional as F

from ..._formats import Format, Int
from ..blocks import as_blocks, spread
from ..codecs import NO_CODE, codec_of
from ..packing import Buffers, Packing, inverse, permuted
from ..recipe import Given, Recipe
from . import bits, elements, scales

Tensor = torch.Tensor


def fake_quantize(
    recipe: Recipe, packing: Packing, x: Tensor, out: Tensor, mask: Tensor | None, given: Given
) -> None:
    x = _flat(x, packing)
    scale = zero = None
    if recipe.scheme.block is not None:
        scale, zero = _per_element(recipe, packing, *_choose(recipe, packing, x, given))
    elif out.dtype == torch.float64:
        x = x.double() if recipe.element.needs_double else x
    threshold = _thresholds(recipe, x, given)
    value, clamped = scales.simulate(
        recipe.element, recipe.scheme.zero_point, x, scale, zero, threshold
    )
    value = elements.restore_infinity(recipe.element, recipe.infinities, value, x)
    _write(out, scales.decoded(value, scale, zero, out.dtype), packing)
    if mask is not None:
        _write(mask, clamped, packing)


def quantize(recipe: Recipe, packing: Packing, x: Tensor, out: Buffers, given: Given) -> None:
    codec, x = recipe.element, _flat(x, packing)
    threshold = _thresholds(recipe, x, given)

    def encode(t: Tensor) -> Tensor:
        codes = elements.encode(codec, t, threshold)
        return elements.restore_infinity_code(codec, recipe.infinities, codes, x)

    if out.scales is None:
        codes = encode(x)
    else:
        stored, zero, global_scale = _choose(recipe, packing, x, given)
        if recipe.infinities == "propagate" and codec.nan_code == NO_CODE:
            is_finite = as_blocks(x.float(), packing).isfinite().all(1, keepdim=True)
            stored = torch.where(is_finite, stored, math.nan)
        _store(recipe, packing, out, stored, zero, global_scale)
        scale, zero = _per_element(recipe, packing, stored, zero, global_scale)
        t = scales.divide(x, scale)
        t = t if zero is None else torch.where(t.isnan(), 0, t)
        t = scales.quotient(codec, recipe.scheme.zero_point, t, zero, threshold)
        codes = torch.where(scale.isnan(), 0, encode(t))
    out.codes.copy_(bits.pack(codes.view(-1, packing.row_length), codec.bits).view(out.codes.shape))


def dequantize(recipe: Recipe, packing: Packing, buffers: Buffers, out: Tensor) -> None:
    codec = recipe.element
    codes = bits.unpack(buffers.codes, packing.row_length, codec.bits).flatten()
    values = elements.decode(codec, codes, torch.promote_types(out.dtype, torch.float32))
    if buffers.scales is not None:
        scale, zero = _per_element(recipe, packing, *_load(recipe, packing, buffers))
        values = scales.decoded(values, scale, zero, out.dtype)
    _write(out, values, packing)


def min_max(x: Tensor) -> Tensor:
    low, high = x.amin(), x.amax()
    is_zero, is_negative = x == 0, x.signbit()
    low = torch.where(low == 0, torch.where((is_zero & is_negative).any(), -0.0, 0.0), low)
    high = torch.where(high == 0, torch.where((is_zero & ~is_negative).any(), 0.0, -0.0), high)
    return torch.stack([low, high]).to(x.dtype)


def _flat(x: Tensor, packing: Packing) -> Tensor:
    return (
        x.detach().permute(packing.order).flatten().to(torch.promote_types(x.dtype, torch.float32))
    )


def _write(out: Tensor, flat: Tensor, packing: Packing) -> None:
    out.detach().copy_(
        flat.view(permuted(packing.shape, packing.order)).permute(inverse(packing.order))
    )


def _thresholds(recipe: Recipe, x: Tensor, given: Given) -> Tensor | None:
    if recipe.rounding != "stochastic":
        return None
    return bits.thresholds(given.seed, given.offset, x.numel(), recipe.random_bits, x.device)


def _choose(
    recipe: Recipe, packing: Packing, x: Tensor, given: Given
) -> tuple[Tensor, Tensor | None, Tensor]:
    blocks = as_blocks(x.float(), packing)
    exists = as_blocks(torch.ones_like(x, dtype=torch.bool), packing)
    return scales.choose(recipe, blocks, exists, given, packing.float_zero_points)


def _per_element(
    recipe: Recipe, packing: Packing, scale: Tensor, zero: Tensor | None, global_scale: Tensor
) -> tuple[Tensor, Tensor | None]:
    scale = scales.full_scale(recipe, global_scale, scale)
    return spread(scale, packing), None if zero is None else spread(zero, packing)


def _zero_point_format(recipe: Recipe) -> Int:
    """Returns the element's full width, since a given zero point may lie outside its range."""
    element = recipe.scheme.element
    assert isinstance(element, Int)
    return Int(element.bits, signed=element.signed)


def _store(
    recipe: Recipe,
    packing: Packing,
    out: Buffers,
    scale: Tensor,
    zero: Tensor | None,
    global_scale: Tensor,
) -> None:
    def write(buffer: Tensor, values: Tensor, element: Format) -> None:
        codec = codec_of(element)
        stream = bits.pack(elements.encode(codec, values.flatten(), None), codec.bits)
        buffer.copy_(F.pad(stream, (0, len(buffer) - len(stream))))

    assert out.scales is not None
    write(out.scales, scale, recipe.scheme.scale_format)
    if recipe.scheme.global_scale:
        pattern = global_scale.reshape(1).view(torch.int32)
        out.scales[-4:] = torch.where(global_scale.isnan(), 0x7FFFFFFF, pattern).view(torch.uint8)
    if out.zero_points is not None and zero is not None:
        if packing.float_zero_points:
            out.zero_points.copy_(zero.flatten())
        else:
            write(out.zero_points, zero, _zero_point_format(recipe))


def _load(
    recipe: Recipe, packing: Packing, buffers: Buffers
) -> tuple[Tensor, Tensor | None, Tensor]:
    def read(buffer: Tensor, element: Format) -> Tensor:
        codec = codec_of(element)
        return elements.decode(
            codec, bits.unpack(buffer, packing.blocks, codec.bits), torch.float32
        )

    assert buffers.scales is not None
    scale, zero = read(buffers.scales, recipe.scheme.scale_format), buffers.zero_points
    if zero is not None and not packing.float_zero_points:
        zero = read(zero, _zero_point_format(recipe))
    has_global = recipe.scheme.global_scale
    return (
        scale,
        zero,
        buffers.scales[-4:].view(torch.float32) if has_global else scale.new_ones(()),
    )
