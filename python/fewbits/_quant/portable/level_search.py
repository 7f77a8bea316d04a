"""Searches nested levels with plain torch operations, as cpp/quant/level_search.h does."""

import math
from typing import NamedTuple

import torch

from ..._formats import F32
from ..codecs import codec_of
from ..nesting import CANDIDATES, LevelScaling, Nesting
from ..recipe import Recipe
from . import elements, strict
from .powers import exponent_of, times_power_of_two
from .scales import derive_zero, divide, tiered_sum

Tensor = torch.Tensor


class Blocks(NamedTuple):
    """The first two have a row for each finest block, and the rest an entry."""

    values: Tensor
    exists: Tensor
    low: Tensor
    high: Tensor

    @staticmethod
    def of(values: Tensor, exists: Tensor) -> "Blocks":
        low = torch.where(exists, values, math.inf).amin(1)
        high = torch.where(exists, values, -math.inf).amax(1)
        return Blocks(values, exists, strict.unsigned_zero(low), strict.unsigned_zero(high))

    @property
    def is_finite(self) -> Tensor:
        return self.low.isfinite() & self.high.isfinite()

    @property
    def count(self) -> Tensor:  # type: ignore[override]
        return self.exists.sum(1).float()

    def widened(self, nesting: Nesting) -> tuple[Tensor, Tensor]:
        holds_zero = nesting.has_zero_point or nesting.includes_zero
        low = self.low.clamp(max=0) if holds_zero else self.low
        return low, self.high.clamp(min=0) if nesting.has_zero_point else self.high

    def sums(self, terms: Tensor) -> Tensor:
        return tiered_sum(terms, self.exists)[:, 0]


class Ideal(NamedTuple):
    reach: Tensor
    bias: Tensor


def under(above: Tensor, value: Tensor) -> Tensor:
    return (above * value).clamp(-F32.max, F32.max)


def _unit_for(size: Tensor) -> Tensor:
    exponent = exponent_of(size).clamp(-126, 126)
    return times_power_of_two(torch.ones_like(size), 1 - exponent)


def _rounded(recipe: Recipe, t: Tensor) -> Tensor:
    codec = codec_of(recipe.scheme.element)
    return elements.limit(codec, elements.round_to_grid(codec, t, None), t)


def best_ideal(recipe: Recipe, nesting: Nesting, blocks: Blocks, start: Ideal) -> Ideal:
    element, target = recipe.scheme.element, blocks.low.new_full((), nesting.scales[0].target)
    unit = _unit_for(torch.maximum(blocks.low.abs(), blocks.high.abs()))
    low, high = (end * unit for end in blocks.widened(nesting))
    x, (to_low, to_high) = blocks.values * unit[:, None], nesting.inverse_ends
    zeros = torch.zeros_like(low)
    best_scale, best_bias, least = zeros, zeros, torch.full_like(low, math.inf)
    for candidate in range(nesting.tries):
        is_second = candidate >= CANDIDATES
        if recipe.scheme._has_offsets:
            fitting = (high - low) / target
        elif is_second:
            fitting = torch.maximum(high * -to_low, low * -to_high) * -1.0
        else:
            fitting = torch.maximum(low * to_low, high * to_high)
        scale, bias, zero = fitting * nesting.factors[candidate % CANDIDATES], zeros, zeros
        if nesting.biases:
            bias = high - scale * element.max if is_second else low - scale * element.min
            bias = bias.clamp(max=0) if nesting.includes_zero else bias
        if nesting.has_zero_point:
            zero = derive_zero(element, low, scale, blocks.is_finite)
        scale, bias, error = _refit(recipe, nesting, blocks, x, scale, bias, zero)
        is_better = error < least
        best_scale, best_bias, least = (
            torch.where(is_better, new, old)
            for new, old in ((scale, best_scale), (bias, best_bias), (error, least))
        )
    found = Ideal(best_scale * target / unit, best_bias / unit)
    is_usable = least.isfinite() & found.reach.isfinite() & found.bias.isfinite() & blocks.is_finite
    return Ideal._make(torch.where(is_usable, *pair) for pair in zip(found, start, strict=True))


def _refit(
    recipe: Recipe,
    nesting: Nesting,
    blocks: Blocks,
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    zero: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the scale and bias that best fit the codes which these give, and the error left."""
    shifted, inverse = x - bias[:, None], divide(torch.ones_like(scale), scale)
    value = _rounded(recipe, shifted * inverse[:, None] + zero[:, None]) - zero[:, None]
    error = shifted - value * scale[:, None]
    terms = value, value * value, error, value * error, error * error
    v, vv, e, ve, ee = map(blocks.sums, terms)
    by_scale, by_bias = divide(ve, vv), torch.zeros_like(ve)
    if nesting.biases:
        spread = vv * blocks.count - v * v
        slope = (ve * blocks.count - v * e) / spread
        shift, is_allowed = (e - v * slope) / blocks.count, spread > 0
        if nesting.includes_zero:
            is_allowed &= bias + shift <= 0
        by_scale, by_bias = (
            torch.where(is_allowed, slope, by_scale),
            torch.where(is_allowed, shift, 0),
        )
    return scale + by_scale, bias + by_bias, ee - (by_scale * ve + by_bias * e)


def _moved(
    level: LevelScaling, code: Tensor, move: Tensor | int, above: Tensor
) -> tuple[Tensor, Tensor]:
    """Returns the code that lies so far away, and its product with the levels above."""
    codec, code = codec_of(level.format), (code + move) & ((1 << level.format.bits) - 1)
    value = elements.decode(codec, code, torch.float32)
    return code, under(above, torch.where(elements.is_out_of_range(codec, value), math.nan, value))


def best_codes(
    recipe: Recipe,
    nesting: Nesting,
    blocks: Blocks,
    ideal: Ideal,
    above: tuple[Tensor, Tensor | None],
    start: tuple[Tensor, Tensor | None],
    codes: dict[str, Tensor],
    second: Tensor | None,
) -> tuple[Tensor, Tensor | None]:
    """Replaces the finest codes by the best, and returns their scales and biases.

    `second` has the codes of the one other candidate that the rule fouroversix tries.
    """
    unit = _unit_for(torch.maximum(ideal.reach.abs(), ideal.bias.abs()))[:, None]
    zeros, first = torch.zeros_like(ideal.reach), dict(codes)
    best = {"scales": start[0], "biases": zeros if start[1] is None else start[1]}
    # No candidate is less than this in a block that is NaN.
    least = torch.where(best["scales"].isnan() | best["biases"].isnan(), -math.inf, math.inf)
    for scale_move, bias_move in list(zip(nesting.scale_moves, nesting.bias_moves, strict=True))[
        : nesting.moves
    ]:
        move = second - first["scales"] if second is not None and scale_move else scale_move
        tried = {"scales": _moved(nesting.scales[0], first["scales"], move, above[0])}
        if above[1] is not None:
            tried["biases"] = _moved(nesting.biases[0], first["biases"], bias_move, above[1])
        scale, bias, zero = tried["scales"][1], tried.get("biases", (None, zeros))[1], zeros
        if nesting.has_zero_point:
            zero = derive_zero(
                recipe.scheme.element, blocks.low.clamp(max=0), scale, blocks.is_finite
            )
        scale, bias, zero = scale[:, None], bias[:, None], zero[:, None]
        value = _rounded(recipe, divide(blocks.values - bias, scale) + zero)
        error = blocks.sums((((value - zero) * scale + bias - blocks.values) * unit).square())
        is_better = error < least
        least = torch.where(is_better, error, least)
        for name, (code, product) in tried.items():
            codes[name] = torch.where(is_better, code, codes[name])
            best[name] = torch.where(is_better, product, best[name])
    return best["scales"], None if start[1] is None else best["biases"]
