"""Gives an expression's program the codecs that its fake quantizations need."""

import dataclasses
import functools

from .. import _native
from .._expressions import Program, lowered, source_of
from .._formats import scheme as parse
from .codecs import RANDOM_BITS
from .options import checked_recipe


@dataclasses.dataclass(frozen=True, eq=False)
class Compiled:
    """Holds all that kernels need of an expression. cpp/bindings/expression.cpp reads it."""

    text: str
    program: Program
    recipes: tuple[_native.quant.Recipe, ...]

    @functools.cached_property
    def source(self) -> str:
        return source_of(self.program, [each.source for each in self.recipes])


@functools.lru_cache(maxsize=1024)
def compiled(text: str) -> Compiled:
    """Takes the text of a graph. Equal texts give one object."""
    program, recipes = lowered(text), []
    for scheme, rounding, overflow in program.roundings:
        recipe = checked_recipe(
            "fake_quantize", parse(scheme), rounding, overflow, RANDOM_BITS, has_scale=True
        )
        if recipe.element.needs_double:
            raise ValueError(f"fake_quantize cannot be fused for {scheme}, which needs float64")
        recipes.append(recipe.native)
    return Compiled(text, program, tuple(recipes))
