"""This back end serves any device that has no kernels.

It computes every scheme with plain torch operations, and gives the native back end's bits.
"""

import math

import torch
import torch.nn.functional as F

from ..._formats import F32, Scheme
from ..blocks import as_blocks, spread
from ..codecs import NO_CODE, codec_of
from ..nesting import cast_of, nesting_of
from ..packing import Buffers, Grid, Packing, global_scale_in, inverse, permuted
from ..recipe import Given, Recipe
from . import bits, elements, levels, scales
from .hadamard import rotate_rows

Tensor = torch.Tensor


def fake_quantize(
    recipe: Recipe, packing: Packing, x: Tensor, out: Tensor, mask: Tensor | None, given: Given
) -> None:
    x = _flat(x, packing)
    if not recipe.scheme._is_simple:
        t, chosen = _quotients(recipe, packing, x, given)
        cast = cast_of(recipe).element
        value, clamped = scales.simulate(cast, False, t, None, None, _thresholds(recipe, t, given))
        factors = chosen.factors.for_each_element(packing.merged_axes)
        _write(out, levels.from_elements(value, factors, out.dtype), packing)
        return None if mask is None else _write(mask, clamped, packing)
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
    elif not recipe.scheme._is_simple:
        t, chosen = _quotients(recipe, packing, x, given)
        _store(packing, out, chosen.codes, chosen.factors.zero, chosen.global_scale)
        codes = elements.encode(cast_of(recipe).element, t, threshold)
    else:
        stored, zero, global_scale = _choose(recipe, packing, x, given)
        if recipe.infinities == "propagate" and codec.nan_code == NO_CODE:
            is_finite = as_blocks(x.float(), packing.merged_axes).isfinite().all(1, keepdim=True)
            stored = torch.where(is_finite, stored, math.nan)
        _store(packing, out, {"scales": _codes_of(packing.grids[0], stored)}, zero, global_scale)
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
        factors = _load(packing, buffers).for_each_element(packing.merged_axes)
        values = levels.from_elements(values.float(), factors, out.dtype)
    _write(out, values, packing)


def rotate(scheme: Scheme, is_inverse: bool, x: Tensor, out: Tensor) -> None:
    assert scheme.rotation is not None
    y = rotate_rows(x.detach().float(), scheme.rotation, scheme.rotation_seed, is_inverse)
    largest = min(torch.finfo(out.dtype).max, F32.max)
    out.copy_(torch.where(y.isfinite(), y.clamp(-largest, largest), y))


def _quotients(
    recipe: Recipe, packing: Packing, x: Tensor, given: Given
) -> tuple[Tensor, levels.Chosen]:
    """Chooses the levels, and returns the numbers that the element format is to round."""
    nesting, x = nesting_of(recipe), x.float()
    chosen = levels.choose(recipe, nesting, packing, x, given)
    factors = chosen.factors.for_each_element(packing.merged_axes)
    return levels.to_elements(nesting, x, factors), chosen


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
    blocks = as_blocks(x.float(), packing.merged_axes)
    exists = as_blocks(torch.ones_like(x, dtype=torch.bool), packing.merged_axes)
    return scales.choose(recipe, blocks, exists, given, packing.float_zero_points)


def _per_element(
    recipe: Recipe, packing: Packing, scale: Tensor, zero: Tensor | None, global_scale: Tensor
) -> tuple[Tensor, Tensor | None]:
    scale = scales.full_scale(recipe.scheme, global_scale, scale)
    return spread(scale, packing.merged_axes), None if zero is None else spread(
        zero, packing.merged_axes
    )


def _codes_of(grid: Grid, values: Tensor) -> Tensor:
    return elements.encode(codec_of(grid.format), values.flatten(), None)


def _store(
    packing: Packing,
    out: Buffers,
    codes: dict[str, Tensor],
    zero: Tensor | None,
    global_scale: Tensor,
) -> None:
    """Fills every buffer but the elements', from the codes of each level."""
    if (grid := packing.zero_point_grid) and zero is not None:
        codes = codes | {grid.buffer: _codes_of(grid, zero)}
    for grid in packing.grids:
        buffer = getattr(out, grid.buffer).view(torch.uint8)
        stream = bits.pack(codes[grid.buffer], grid.format.bits)
        buffer.copy_(F.pad(stream, (0, len(buffer) - len(stream))))
    if packing.scheme.global_scale and out.scales is not None:
        pattern = global_scale.reshape(1).view(torch.int32)
        out.scales[-4:] = torch.where(global_scale.isnan(), 0x7FFFFFFF, pattern).view(torch.uint8)


def factors_of(packing: Packing, buffers: Buffers) -> list[Tensor | None]:
    """Returns each finest block's scale, bias and zero point in float32, shaped as the grid."""
    grid, back = permuted(packing.grid, packing.order), inverse(packing.order)
    factors = _load(packing, buffers)
    found = factors.scale, factors.bias, factors.zero
    return [None if each is None else each.view(grid).permute(back) for each in found]


def _load(packing: Packing, buffers: Buffers) -> levels.Factors:
    """Returns the scale, the bias and the zero point of each finest block."""
    codes = {
        grid.buffer: bits.unpack(grid.stream_in(buffers), grid.blocks, grid.format.bits)
        for grid in packing.grids
    }
    assert buffers.scales is not None
    one = buffers.scales.new_ones((), dtype=torch.float32)
    top = global_scale_in(buffers.scales) if packing.scheme.global_scale else one
    if packing.scheme._is_simple:
        stored = elements.decode(
            codec_of(packing.scheme.scale_format), codes["scales"], torch.float32
        )
        scale = scales.full_scale(packing.scheme, top, stored)
    else:
        scale = levels.product_of(packing, packing.scale_grids, codes, top)
    bias = (
        levels.product_of(packing, packing.bias_grids, codes, one) if packing.bias_grids else None
    )
    grid = packing.zero_point_grid
    zero = grid and elements.decode(codec_of(grid.format), codes[grid.buffer], torch.float32)
    return levels.Factors(scale, bias, zero)
