"""A recipe holds everything about a quantization that does not depend on the tensor."""

import dataclasses
import functools
import math
import weakref
from typing import NamedTuple

import numpy as np
import torch

from .. import _native
from .._formats import Scheme, changed, least_scale, room_of, unrotated
from .._native.quant import Infinities, Rule, ZeroPoint
from .codecs import (
    KEEP_INFINITY,
    NO_CODE,
    PROPAGATE,
    RANDOM_BITS,
    REPORT,
    Codec,
    codec_of,
    native_codec,
    own_rounding,
)

_ZERO_POINTS: dict[bool | str, ZeroPoint] = {
    False: ZeroPoint.none,
    True: ZeroPoint.before_rounding,
    "after": ZeroPoint.after_rounding,
}


class Given(NamedTuple):
    """The numbers that the caller supplies.

    In the form that kernels take, a scale or zero point is a float, or a float32 tensor with one
    entry or with one for each block.
    """

    scale: float | torch.Tensor | None = None
    zero_point: float | torch.Tensor | None = None
    global_scale: float | torch.Tensor | None = None
    seed: int | torch.Tensor = 0
    offset: int = 0


class Scaling(NamedTuple):
    """The fields of quant::Scaling, which explains them."""

    is_scaled: bool
    has_global: bool
    searches: bool
    rule: Rule
    zero_point: ZeroPoint
    target: float
    target_exponent: int
    global_target: float
    floor: float
    infinities: Infinities
    reports_overflow: bool


@dataclasses.dataclass(frozen=True, eq=False)
class Recipe:
    """A scheme with its rounding. `recipe_of` makes equal ones one object, so they hash quickly."""

    scheme: Scheme
    rounding: str
    overflow: str  # `codec_of` takes the same values.
    is_portable: bool = False  # If so, torch's own operators run even on the CPU and CUDA.
    random_bits: int = RANDOM_BITS

    @functools.cached_property
    def element(self) -> Codec:
        return codec_of(
            self.scheme.element, self.rounding, self._element_overflow, self.random_bits
        )

    @property
    def _element_overflow(self) -> str:
        # A derived scale may clip a block's largest values, which is no overflow.
        is_clipping = self.overflow == REPORT and self.scheme.block is not None
        return "saturate" if is_clipping else self.overflow

    @property
    def infinities(self) -> str:
        """Names the member of numeric::Infinities that says what an infinite input becomes."""
        if self.overflow == KEEP_INFINITY and self.element.infinity_code != NO_CODE:
            return "kept"
        return "propagate" if self.overflow == PROPAGATE else "overflow"

    @property
    def reports_overflow(self) -> bool:
        """Says whether a derived scale that its format cannot reach becomes NaN."""
        levels = self.scheme.levels
        return self.overflow == REPORT and bool(levels) and room_of(levels[-1].format) != 1

    @property
    def needs_row_major(self) -> bool:
        """Random bits and sums of errors follow the order in memory, so that must be fixed."""
        scheme = self.scheme
        # A run's own elements keep their order, however the axes lie.
        is_ordered = not (scheme._is_simple or scheme._follows_an_axis)
        searches = scheme.rule == "mse" and scheme._is_simple
        return self.rounding == "stochastic" or searches or is_ordered

    @property
    def rule(self) -> str:
        """Says how a scale is rounded. The mse rule starts from the default rule."""
        rule = self.scheme.rule
        return self.scheme._default_rule if rule in (None, "mse") else str(rule)

    @property
    def scale_rounding(self) -> str:
        return "up" if self.rule == "rceil" else "nearest_even"

    @property
    def target(self) -> float:
        is_scaled = self.scheme.block is not None
        return float(np.float32(self.scheme._scale_target)) if is_scaled else 1.0

    @property
    def target_exponent(self) -> int:
        return math.frexp(self.scheme._scale_target)[1] - 1

    @property
    def global_target(self) -> float:
        room = room_of(self.scheme.scale_format)
        reach = float(np.float32(self.scheme._global_reach)) if self.scheme.block else 1.0
        return float(np.float32(min(reach * room, np.finfo(np.float32).max.item())))

    @property
    def floor(self) -> float:
        return least_scale(self.scheme.scale_format)

    @functools.cached_property
    def unrotated(self) -> "Recipe":
        """Gives the recipe for values that are rotated already."""
        fields = self.rounding, self.overflow, self.is_portable, self.random_bits
        return recipe_of(unrotated(self.scheme), *fields)

    @functools.cached_property
    def native(self) -> _native.quant.Recipe:
        with _native.runtime.DefaultFloats():
            return self._native_recipe()

    def _native_recipe(self) -> _native.quant.Recipe:
        scheme = self.scheme
        return _native.quant.Recipe(
            native_codec(scheme.element, self.rounding, self._element_overflow, self.random_bits),
            native_codec(scheme.element),
            native_codec(scheme.scale_format, self.scale_rounding),
            Scaling(
                is_scaled=scheme.block is not None,
                has_global=scheme.global_scale,
                searches=scheme.rule == "mse",
                rule=Rule[self.rule],
                zero_point=_ZERO_POINTS[scheme.zero_point],
                target=self.target,
                target_exponent=self.target_exponent,
                global_target=self.global_target,
                floor=self.floor,
                infinities=Infinities[self.infinities],
                reports_overflow=self.reports_overflow,
            ),
        )


def scheme_rounding(scheme: Scheme) -> str:
    """Returns the rounding that a scheme's elements get by default, which is its makers'."""
    if scheme.rule == "ggml" and scheme.element.min != -scheme.element.max:
        return "nearest_up"
    return "nearest_away" if scheme.rule in ("ggml", "hif") else own_rounding(scheme.element)


@functools.lru_cache(maxsize=1024)
def as_stored(scheme: Scheme) -> Scheme:
    """Returns the scheme without the rule and the target, which decoding has no use for."""
    return changed(scheme, rule=None, target=None)


_recipes: weakref.WeakValueDictionary[tuple[Scheme, str, str, bool, int], Recipe]
_recipes = weakref.WeakValueDictionary()


@functools.lru_cache(maxsize=1024)
def recipe_of(
    scheme: Scheme,
    rounding: str | None = None,
    overflow: str = "saturate",
    is_portable: bool = False,
    random_bits: int = RANDOM_BITS,
) -> Recipe:
    fields = scheme, rounding or scheme_rounding(scheme), overflow, is_portable, random_bits
    return _recipes.setdefault(fields, Recipe(*fields))
