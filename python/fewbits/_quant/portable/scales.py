"""Chooses scales and zero points. Tensors here are [blocks, elements of a block] or [blocks, 1]."""

import math

import torch
import torch.nn.functional as F

from ..._formats import E8M0, F32, Format, Int, Scheme, storable_range
from ..codecs import Codec, codec_of
from ..recipe import Given, Recipe
from . import elements, strict
from .powers import exponent_of, times_power_of_two

Tensor = torch.Tensor
# The mse rule tries these multiples of the default scale, as in cpp/quant/search.h.
FACTORS = (*(n / 16 for n in range(16, 7, -1)), 17 / 16, *(n / 8 for n in range(9, 15)))


def divide(x: Tensor, scale: Tensor) -> Tensor:
    return strict.quotient(x, torch.where(scale == 0, math.inf, scale).to(x.dtype))


def full_scale(scheme: Scheme, global_scale: Tensor, stored: Tensor) -> Tensor:
    return (global_scale * stored).clamp(max=F32.max) if scheme.global_scale else stored


def derive_global(largest: Tensor, target: float, given: float | Tensor | None) -> Tensor:
    if given is not None:
        wanted = given.reshape(()) if isinstance(given, Tensor) else largest.new_full((), given)
        return torch.where((wanted >= 0) & wanted.isfinite(), wanted.abs(), math.nan)
    wanted = strict.quotient(largest, target).clamp(2.0**-126, F32.max)
    return torch.where(largest.isfinite(), wanted, math.nan)


def derive_zero(element: Format, low: Tensor, scale: Tensor, is_finite: Tensor) -> Tensor:
    zero = (element.min - divide(low, scale)).round().clamp(element.min, element.max)
    return torch.where(zero.isnan() | ~is_finite | (zero == 0), 0, zero)


def choose(
    recipe: Recipe, blocks: Tensor, exists: Tensor, given: Given, float_zero_points: bool
) -> tuple[Tensor, Tensor | None, Tensor]:
    """Returns the stored scales, the zero points and the global scale of zero-padded `blocks`."""
    scheme = recipe.scheme

    def column(value: float | Tensor) -> Tensor:
        entries = value if isinstance(value, Tensor) else blocks.new_full((), value)
        return entries.reshape(-1, 1).expand(len(blocks), 1)

    size = blocks.abs().amax(1, keepdim=True)
    low = blocks.amin(1, keepdim=True).clamp(max=0)
    global_scale = blocks.new_ones(())
    if scheme.global_scale:
        global_scale = derive_global(size.amax(), recipe.global_target, given.global_scale)

    if given.scale is None:
        scale = _derive(recipe, blocks, size, low, global_scale)
    else:
        wanted = column(given.scale)
        scale = torch.where(wanted >= 0, _stored(recipe, recipe.rule, wanted.abs()), math.nan)

    def zero_for(scale: Tensor) -> Tensor | None:
        if not scheme.zero_point or given.zero_point is not None:
            return given_zero
        full = full_scale(recipe.scheme, global_scale, scale)
        return derive_zero(scheme.element, low, full, size.isfinite())

    given_zero = None
    if given.zero_point is not None and isinstance(scheme.element, Int):
        given_zero = column(given.zero_point)
        least, most = storable_range(scheme.element.bits, scheme.element.signed)
        fits = (
            given_zero.isfinite()
            if float_zero_points
            else given_zero.clamp(least, most) == given_zero
        )
        scale, given_zero = torch.where(fits, scale, math.nan), torch.where(fits, given_zero, 0)

    if scheme.rule == "mse" and given.scale is None:
        start, least_error = scale, None
        binade = exponent_of(full_scale(recipe.scheme, global_scale, start) * recipe.target).clamp(
            -126, 127
        )
        unit = times_power_of_two(torch.ones_like(start), 1 - binade)
        for factor in FACTORS:
            tried = _stored(recipe, "rceil", (start * factor).clamp(min=recipe.floor))
            affine = full_scale(recipe.scheme, global_scale, tried), zero_for(tried)
            value, _ = simulate(codec_of(scheme.element), scheme.zero_point, blocks, *affine, None)
            error = tiered_sum(((rescaled(value, *affine) - blocks) * unit).square(), exists)
            is_better = error < least_error if least_error is not None else error == error
            least_error = (
                error if least_error is None else torch.where(is_better, error, least_error)
            )
            scale = torch.where(is_better & (start == start), tried, scale)
    return scale, zero_for(scale), global_scale


def quotient(
    codec: Codec, mode: bool | str, t: Tensor, zero: Tensor | None, threshold: Tensor | None
) -> Tensor:
    """Returns the number that the element format is to round."""
    if zero is None:
        return t
    return (elements.round_to_grid(codec, t, threshold) if mode == "after" else t) + zero


def simulate(
    codec: Codec,
    mode: bool | str,
    x: Tensor,
    scale: Tensor | None,
    zero: Tensor | None,
    threshold: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """Returns the format's values before they are scaled back, and where they were clamped."""
    t = x if scale is None else quotient(codec, mode, divide(x, scale), zero, threshold)
    rounded = elements.round_to_grid(codec, t, threshold)
    return elements.limit(codec, rounded, t), elements.is_out_of_range(codec, rounded)


def rescaled(value: Tensor, scale: Tensor | None, zero: Tensor | None) -> Tensor:
    if scale is None:
        return value
    return strict.product(value.float() if zero is None else value.float() - zero, scale)


def decoded(value: Tensor, scale: Tensor | None, zero: Tensor | None, dtype: torch.dtype) -> Tensor:
    """Scales values back. Unless a factor is special, the result stays finite in `dtype`."""
    y = rescaled(value, scale, zero)
    if scale is None:
        return y
    largest = min(torch.finfo(dtype).max, F32.max)
    return torch.where(value.float().isfinite() & scale.isfinite(), y.clamp(-largest, largest), y)


def _derive(
    recipe: Recipe, blocks: Tensor, size: Tensor, low: Tensor, global_scale: Tensor
) -> Tensor:
    element = recipe.scheme.element
    if recipe.rule in ("floor", "ceil", "even"):
        kept, size_in_units = recipe.element.mantissa, divide(size, global_scale)
        scale = power_of_two(recipe.rule, size_in_units, recipe.target_exponent, kept)
    else:
        wanted = strict.quotient(size, recipe.target)
        if recipe.scheme.zero_point:
            high = blocks.amax(1, keepdim=True).clamp(min=0)
            up, down, across = (
                strict.quotient(each, element.max - element.min) for each in (high, low, high - low)
            )
            wanted = torch.where(across.isinf(), up - down, across)
        scale = _stored(recipe, recipe.rule, divide(wanted, global_scale).clamp(min=recipe.floor))
        if recipe.reports_overflow:
            scale = torch.where(wanted > recipe.scheme.scale_format.max, math.nan, scale)
    return torch.where(size.isfinite() & (global_scale == global_scale), scale, math.nan)


def _stored(recipe: Recipe, rule: str, wanted: Tensor) -> Tensor:
    scale_format = recipe.scheme.scale_format
    wanted = wanted.clamp(max=scale_format.max)
    if scale_format == E8M0:
        return power_of_two(rule, wanted, 0, 0)
    return elements.round_to_grid(codec_of(scale_format, recipe.scale_rounding), wanted, None)


def power_of_two(rule: str, size: Tensor, shift: int, kept_mantissa: int) -> Tensor:
    exponent = exponent_of(size)
    significand = times_power_of_two(size, -exponent)
    if rule == "even":
        exponent = exponent + (2 - significand <= 2.0 ** -(kept_mantissa + 1)) * size.isfinite()
    elif rule != "floor":
        exponent = exponent + (significand > 1) * size.isfinite()
    exponent = torch.where(size == 0, -127, exponent - shift).clamp(-127, 127)
    return times_power_of_two(torch.ones_like(size), exponent)


def tiered_sum(terms: Tensor, exists: Tensor) -> Tensor:
    """Sums in runs of 64, then those sums in runs of 64, and so on, as cpp/quant/search.h does."""
    # A short block's own elements go first, so that they fall into the same runs.
    places = torch.where(exists, exists.cumsum(1) - 1, exists.shape[1])
    terms = F.pad(torch.zeros_like(terms), (0, 1)).scatter(1, places, terms)[:, :-1]
    while terms.shape[1] > 1:
        run = min(terms.shape[1], 64)
        runs = F.pad(terms, (0, -terms.shape[1] % run)).unflatten(1, (-1, run))
        terms = runs[..., 0]
        for place in range(1, run):
            terms = terms + runs[..., place]
    return terms
