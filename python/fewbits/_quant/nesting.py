"""Works out the constants of the procedure for levels, which every back end reads.

docs/levels.md defines that procedure, and cpp/quant/levels.h explains the fields.
"""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from .. import _native
from .._formats import (
    E8M0,
    F32,
    Float,
    Format,
    Level,
    Scheme,
    Table,
    has_only_powers_of_two,
    least_scale,
    room_of,
    second_largest,
)
from .._native.quant import Division, Fit, Rule
from .codecs import native_codec
from .recipe import Recipe, recipe_of, scheme_rounding

CANDIDATES = 16
# The stored codes that the last step of the search tries are this far from the rounded ones.
SCALE_MOVES = (0, -1, 1, -2, 2, -3, 3, -4, 4, -5, 5, -6, 6, -7, 7, -8)
MOVES_WITH_BIASES = tuple((scale, bias) for scale in (0, -1, 1, -2) for bias in (0, -1, 1, -2))


class LevelScaling(NamedTuple):
    """The fields of quant::Level. Its codec is made from `format` and `rounding`."""

    format: Format
    rule: Rule
    target: float
    target_exponent: int
    floor: float
    sign: float
    reports_overflow: bool

    @property
    def rounding(self) -> str:
        return "up" if self.rule is Rule.rceil else "nearest_even"

    @property
    def is_e8m0(self) -> bool:
        return self.format == E8M0

    @property
    def codec(self) -> _native.quant.Codec:
        return native_codec(self.format, self.rounding)


class Nesting(NamedTuple):
    """The fields of quant::Nesting."""

    scales: tuple[LevelScaling, ...]
    biases: tuple[LevelScaling, ...]
    fit: Fit
    division: Division
    has_global: bool
    global_target: float
    has_zero_point: bool
    includes_zero: bool
    long_end_sign: float
    nudge: float
    blank: float
    tries: int
    inverse_ends: tuple[float, float]
    factors: tuple[float, ...]
    moves: int
    scale_moves: tuple[int, ...]
    bias_moves: tuple[int, ...]
    second_target: float


def _single(value: float) -> float:
    return float(np.float32(min(value, F32.max)))


@functools.lru_cache(maxsize=1024)
def nesting_of(recipe: Recipe) -> Nesting:
    with _native.runtime.DefaultFloats():
        return _nesting(recipe)


def _nesting(recipe: Recipe) -> Nesting:
    scheme, element, rule = recipe.scheme, recipe.scheme.element, recipe.scheme.rule
    fit = _fit(scheme)
    target = element.max - element.min if scheme._has_offsets else scheme._scale_target
    if fit is Fit.signed_largest:
        target = scheme.target or max(element.max, -element.min)
    levels = scheme._block_levels
    rooms = [room_of(level.format) for level in levels]
    second = second_largest(element) * target / element.max if rule == "fouroversix" else 0
    if second:
        # The larger of the two scales must fit too.
        rooms[0] = 2.0 ** (math.frexp(rooms[0] * second / target)[1] - 1)
    # The makers' shortcuts go with their own rounding. Any other gets true quotients.
    is_theirs = rule in ("ggml", "hif") and recipe.rounding == scheme_rounding(scheme)
    is_ggml = is_theirs and rule == "ggml"
    moves = MOVES_WITH_BIASES if scheme.bias_levels else [(each, 0) for each in SCALE_MOVES]
    scale_moves, bias_moves = zip(*moves, strict=True)
    return Nesting(
        scales=_scales(recipe, levels, target, rooms),
        biases=_biases(scheme.bias_levels),
        fit=fit,
        division=Division[str(rule)] if is_theirs else Division.exact,
        has_global=scheme.global_scale,
        global_target=_single(scheme._global_reach * math.prod(rooms)),
        has_zero_point=bool(scheme.zero_point),
        includes_zero=bool(scheme.bias_levels) and scheme.bias_levels[0].format.min >= 0,
        long_end_sign=-1.0 if -element.min > element.max else 1.0,
        nudge=0.5 - element.min if is_ggml and recipe.rounding == "nearest_up" else 0.0,
        blank=_blank(element),
        tries=_tries(scheme),
        inverse_ends=_inverse_ends(scheme),
        factors=_factors(element),
        moves=CANDIDATES if rule in ("mse", "lstsq") else 2 if second else 0,
        scale_moves=scale_moves,
        bias_moves=bias_moves,
        second_target=_single(second),
    )


def _fit(scheme: Scheme) -> Fit:
    element = scheme.element
    if scheme._has_offsets:
        return Fit.range
    if scheme.rule == "signed" or (scheme.rule == "ggml" and element.min != -element.max):
        return Fit.signed_largest
    return Fit.mean if scheme.rule == "mean" else Fit.largest


def _blank(element: Format) -> float:
    first = element.values[0] if isinstance(element, Table) else 0.0
    return first if math.isfinite(first) else 0.0


def _finest_rule(scheme: Scheme) -> str:
    if scheme.rule == "hif":
        return "floor"
    # A search has nothing to refine among powers of two, so it starts from the default rule.
    is_coarse = scheme.rule in ("mse", "lstsq") and has_only_powers_of_two(scheme.scale_format)
    if scheme.rule in (None, "signed") or is_coarse:
        return scheme._default_rule
    return scheme.rule if scheme.rule in Rule.__members__ else "nearest"


def _scales(
    recipe: Recipe, levels: Sequence[Level], target: float, rooms: Sequence[float]
) -> tuple[LevelScaling, ...]:
    found = []
    for index, level in enumerate(levels):
        rule = (level.rule or "rceil") if index else _finest_rule(recipe.scheme)
        reach = _single(target * math.prod(rooms[:index]))
        found.append(
            LevelScaling(
                format=level.format,
                rule=Rule[rule],
                target=reach,
                target_exponent=math.frexp(reach)[1] - 1,
                floor=0.0 if recipe.scheme.rule == "ggml" else least_scale(level.format),
                sign=1.0,
                reports_overflow=recipe.reports_overflow and index == len(levels) - 1,
            )
        )
    return tuple(found)


def _biases(levels: Sequence[Level]) -> tuple[LevelScaling, ...]:
    """Above unsigned levels, the first signed one is negative, as the biases then are."""
    first_signed = next((i for i, level in enumerate(levels) if level.format.min < 0), 0)
    return tuple(
        LevelScaling(
            format=level.format,
            rule=Rule[level.rule or ("rceil" if index else "nearest")],
            target=_single(math.prod(room_of(each.format) for each in levels[:index])),
            target_exponent=0,
            floor=least_scale(level.format) if index else 0.0,
            sign=-1.0 if index and index == first_signed else 1.0,
            reports_overflow=False,
        )
        for index, level in enumerate(levels)
    )


def _tries(scheme: Scheme) -> int:
    """Counts the least-squares candidates: 16 for each sign, or for each end of a block's range."""
    if scheme.rule not in ("mse", "lstsq") or has_only_powers_of_two(scheme.scale_format):
        return 0
    element = scheme.element
    gains_by_sign = element.min != -element.max and scheme.scale_format.min < 0
    has_two_ways = bool(scheme.bias_levels) or (gains_by_sign and not scheme.zero_point)
    return CANDIDATES * (1 + has_two_ways)


def _inverse_ends(scheme: Scheme) -> tuple[float, float]:
    """Returns the reciprocals of where a block's two ends may go, or 0 for an empty side."""
    element = scheme.element
    by_magnitude = isinstance(element, Table) or element.max <= 0
    share = scheme._scale_target / (max(element.max, -element.min) if by_magnitude else element.max)
    low, high = min(element.min, 0) * share, max(element.max, 0) * share
    return _single(1 / low) if low else 0.0, _single(1 / high) if high else 0.0


def _factors(element: Format) -> tuple[float, ...]:
    """Returns the multiples of the scale that just avoids clipping, which the search tries."""
    # These were chosen on normal and Student's t data. Few values gain by clipping, and floats,
    # whose steps are largest at the top, by leaving it unused.
    is_float = isinstance(element, Float) and element.exp > 1
    low, high = (0.6, 1.1) if element.bits <= 2 else (0.8, 1.6) if is_float else (0.85, 1.15)
    return tuple(_single(each) for each in np.linspace(low, high, CANDIDATES).tolist())


@functools.lru_cache(maxsize=1024)
def cast_of(recipe: Recipe) -> Recipe:
    """Returns the recipe that rounds the quotients to the elements."""
    element = Scheme(recipe.scheme.element)
    return recipe_of(element, recipe.rounding, "saturate", False, recipe.random_bits)


@functools.lru_cache(maxsize=1024)
def native_recipe(recipe: Recipe) -> _native.quant.LevelRecipe:
    with _native.runtime.DefaultFloats():
        return _native.quant.LevelRecipe(cast_of(recipe).native, nesting_of(recipe))
