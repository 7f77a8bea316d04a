"""Follows the procedure for levels with plain torch operations.

A tensor here is flat, with an entry for each block of one level, unless it is said to hold blocks.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from ..._formats import F32
from ..._native.quant import Division, Fit, Rule
from ..blocks import as_blocks, over, spread
from ..codecs import NO_CODE, codec_of
from ..nesting import LevelScaling, Nesting
from ..packing import Axes, Grid, Packing
from ..recipe import Given, Recipe
from . import elements, level_search, strict
from .level_search import Blocks, Ideal, under
from .scales import derive_global, derive_zero, divide, power_of_two, tiered_sum

Tensor = torch.Tensor


class Factors(NamedTuple):
    """The numbers of the finest blocks. Those that the scheme has no use for are None."""

    scale: Tensor
    bias: Tensor | None = None
    zero: Tensor | None = None
    shift: Tensor | None = None
    inverse: Tensor | None = None

    def for_each_element(self, axes: Axes) -> "Factors":
        return Factors._make(None if each is None else spread(each, axes) for each in self)


class Chosen(NamedTuple):
    factors: Factors
    codes: dict[str, Tensor]  # These are the levels' codes, by the names of their buffers.
    global_scale: Tensor


def choose(recipe: Recipe, nesting: Nesting, packing: Packing, x: Tensor, given: Given) -> Chosen:
    axes = packing.merged_axes
    blocks = Blocks.of(as_blocks(x, axes), as_blocks(torch.ones_like(x, dtype=torch.bool), axes))
    top = x.new_ones(())
    if nesting.has_global:
        top = derive_global(x.abs().amax(), nesting.global_target, given.global_scale)
    ideal = _fit(recipe, nesting, blocks)
    if nesting.tries:
        ideal = level_search.best_ideal(recipe, nesting, blocks, ideal)

    codes: dict[str, Tensor] = {}

    def choose_chain(
        levels: Sequence[LevelScaling], grids: Sequence[Grid], wanted: Tensor, top: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Returns the product of the upper levels for each finest block, and that of all."""
        product, coarser = top, None
        for level, grid in reversed(list(zip(levels, grids, strict=True))):
            own = packing.merged_axes_of(grid.extents)
            above = spread(product, over(own, coarser)) if coarser is not None else product
            is_upper = grid is not grids[0]
            reach = as_blocks(wanted.abs(), over(axes, own)).amax(1) if is_upper else wanted
            codes[grid.buffer], product = _choose_level(
                recipe, nesting, level, is_upper, reach, above
            )
            coarser = own
        return above.expand_as(product), product

    scale_above, scale = choose_chain(nesting.scales, packing.scale_grids, ideal.reach, top)
    bias_above = bias = None
    if nesting.biases:
        one = x.new_ones(())
        bias_above, bias = choose_chain(nesting.biases, packing.bias_grids, ideal.bias, one)
    if nesting.moves:
        second = None
        if nesting.second_target:
            level = nesting.scales[0]._replace(target=nesting.second_target, reports_overflow=False)
            second, _ = _choose_level(recipe, nesting, level, False, ideal.reach, scale_above)
        scale, bias = level_search.best_codes(
            recipe, nesting, blocks, ideal, (scale_above, bias_above), (scale, bias), codes, second
        )
    zero = None
    if nesting.has_zero_point:
        zero = derive_zero(recipe.scheme.element, blocks.low.clamp(max=0), scale, blocks.is_finite)
    return Chosen(_with_reciprocal(nesting, Factors(scale, bias, zero), ideal), codes, top)


def _fit(recipe: Recipe, nesting: Nesting, blocks: Blocks) -> Ideal:
    sizes, bias = blocks.values.abs(), torch.zeros_like(blocks.low)
    if nesting.fit is Fit.mean:
        unit = 2.0 ** -sizes.shape[1].bit_length()
        return Ideal(tiered_sum(sizes * unit, blocks.exists)[:, 0] / (blocks.count * unit), bias)
    reach = sizes.amax(1)
    if nesting.fit is Fit.signed_largest:
        # Among equal magnitudes, the first counts.
        places = torch.arange(sizes.shape[1], device=sizes.device)
        first = torch.where(sizes == reach[:, None], places, places[-1]).amin(1, keepdim=True)
        reach = strict.unsigned_zero(blocks.values.gather(1, first)[:, 0]) * nesting.long_end_sign
    elif nesting.fit is Fit.range:
        low, high = blocks.widened(nesting)
        reach, bias = (high - low).clamp(max=F32.max), low
        if lowest := recipe.scheme.element.min:
            bias = low - strict.product(strict.quotient(reach, nesting.scales[0].target), lowest)
    return Ideal._make(torch.where(blocks.is_finite, each, math.nan) for each in (reach, bias))


def _reciprocal(x: Tensor) -> Tensor:
    return divide(torch.ones_like(x), x)


def _as_bfloat16(x: Tensor) -> Tensor:
    """Rounds by the bits, since a compiler may drop a cast that is undone at once."""
    bits = x.view(torch.int32)
    rounded = ((bits + 0x7FFF + (bits >> 16 & 1)) & -0x10000).view(torch.float32)
    return torch.where(x.isnan(), x, rounded)


def _choose_level(
    recipe: Recipe,
    nesting: Nesting,
    level: LevelScaling,
    is_upper: bool,
    reach: Tensor,
    above: Tensor,
) -> tuple[Tensor, Tensor]:
    """Returns the codes, and the product of this level and those above it."""

    def quotient(x: Tensor, divisor: Tensor) -> Tensor:
        is_hif = nesting.division is Division.hif
        return x * _as_bfloat16(_reciprocal(divisor)) if is_hif else divide(x, divisor)

    is_known = reach.isfinite() & ~above.isnan()
    if level.rule in (Rule.floor, Rule.ceil, Rule.even):
        size = quotient(reach.abs(), above.abs()).clamp(max=F32.max)
        wanted = power_of_two(level.rule.name, size, level.target_exponent, recipe.element.mantissa)
    else:
        wanted = quotient(reach, reach.new_full((), level.target))
        wanted = quotient(wanted, above.abs() if is_upper else above)
        wanted = _as_bfloat16(wanted) if nesting.division is Division.hif else wanted
        if level.reports_overflow:
            is_known &= wanted.abs() <= level.format.max
        wanted = wanted.abs().clamp(min=level.floor).copysign(wanted) * level.sign

    wanted, codec = torch.where(is_known, wanted, 1), codec_of(level.format, level.rounding)
    if level.is_e8m0:
        rule = "even" if level.rule is Rule.nearest else level.rule.name
        wanted = power_of_two(rule, wanted.clamp(0, level.format.max), 0, 0)
    elif level.rule is Rule.rceil and level.format.min < 0:
        size = wanted.abs()
        rounded = elements.limit(codec, elements.round_to_grid(codec, size, None), size)
        wanted = rounded.copysign(wanted)
    code = elements.encode(codec, wanted, None)
    product = under(above, elements.decode(codec, code, torch.float32))
    unknown = 0 if codec.nan_code == NO_CODE else codec.nan_code
    return torch.where(is_known, code, unknown), torch.where(is_known, product, math.nan)


def _with_reciprocal(nesting: Nesting, factors: Factors, ideal: Ideal) -> Factors:
    if nesting.division is Division.exact:
        return factors
    if nesting.division is Division.hif:
        return factors._replace(inverse=_as_bfloat16(_reciprocal(factors.scale)))
    level = nesting.scales[0]
    scale = strict.quotient(ideal.reach, level.target)
    inverse = _reciprocal(torch.where(scale.abs() <= level.format.max, scale, factors.scale))
    if factors.bias is None:
        return factors._replace(inverse=inverse)
    fits = ideal.bias.abs() <= nesting.biases[0].format.max
    return factors._replace(shift=torch.where(fits, ideal.bias, factors.bias), inverse=inverse)


def product_of(
    packing: Packing, grids: Sequence[Grid], codes: dict[str, Tensor], top: Tensor
) -> Tensor:
    """Multiplies a chain's stored levels, for each finest block."""
    product, coarser = top, None
    for grid in reversed(grids):
        own = packing.merged_axes_of(grid.extents)
        above = spread(product, over(own, coarser)) if coarser is not None else product
        value = elements.decode(codec_of(grid.format), codes[grid.buffer], torch.float32)
        product, coarser = under(above, value), own
    return product


def to_elements(nesting: Nesting, x: Tensor, factors: Factors) -> Tensor:
    """Returns the numbers that the element format is to round. There are factors for each."""
    if factors.inverse is None:
        t = divide(x if factors.bias is None else x - factors.bias, factors.scale)
    else:
        x = strict.unsigned_zero(x) if nesting.division is Division.hif else x
        t = strict.product(x if factors.shift is None else x - factors.shift, factors.inverse)
        t = (t + nesting.nudge) - nesting.nudge if nesting.nudge else t
    t = t if factors.zero is None else t + factors.zero
    return torch.where(t.isnan(), nesting.blank, t)


def from_elements(value: Tensor, factors: Factors, dtype: torch.dtype) -> Tensor:
    y = strict.product(value if factors.zero is None else value - factors.zero, factors.scale)
    is_ordinary = value.isfinite() & factors.scale.isfinite()
    if factors.bias is not None:
        y, is_ordinary = y + factors.bias, is_ordinary & factors.bias.isfinite()
    largest = min(torch.finfo(dtype).max, F32.max)
    return torch.where(is_ordinary, y.clamp(-largest, largest), y)
