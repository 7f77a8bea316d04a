"""Quantizes a linear layer's operand in one kernel, which lays each form out for its product."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from ..._formats import Scheme, with_blocks
from ..._quant import RANDOM_BITS, Recipe, checked_recipe, packing_of
from ..._quant.forms import Recipes, can_pad, has_form, padded_shape, quantize_forms, takes
from ..._tensor import QuantizedTensor, is_dtensor
from .precision import ACTIVATIONS, GRADIENTS, MATRICES, WEIGHTS, precision_of


def matrix_forms(
    x: Tensor,
    seeds: Tensor | None,
    meter: Tensor | None,
    text: str,
    role: int,
    summed_axes: Sequence[int],
    with_tallies: bool = False,
) -> list[Tensor]:
    """Does what `Operands.forms` does, or returns nothing if the general path should.

    The form for a sum over the tokens may end in zeros, and so have more of them than x has.
    With no meter, `with_tallies` has it count in new tallies, which end the list.
    """
    if (found := _recipes_of(text, role, 1 in summed_axes, 0 in summed_axes)) is None:
        return []
    (recipes, slots), counts = found, with_tallies or meter is not None
    # For one straight form, `quantize` reads a row only once, and an input may get a prologue.
    straight, transposed = recipes
    is_quicker = role == WEIGHTS and straight is not None and straight.scheme.block != "row"
    is_needed = transposed is not None or counts or is_quicker
    pads = role != WEIGHTS and _pads_tokens(text)
    if not (is_needed and takes(x, recipes, pads)) or is_dtensor(x) or _is_exported():
        return []
    own_seeds = [
        seeds[2 * role + side] if seeds is not None and _is_stochastic(recipe) else None
        for side, recipe in enumerate(recipes)
    ]
    made: dict[int, Tensor] = {}
    forms, tallies = quantize_forms(x, recipes, own_seeds, meter, slots if counts else None, pads)
    for side, buffers in enumerate(forms):
        if (recipe := recipes[side]) is not None:
            scheme = _turned(recipe.scheme) if side else recipe.scheme
            packing = packing_of(
                scheme, padded_shape(x.shape, pads and side == 1), (side, 1 - side)
            )
            made[1 - side] = QuantizedTensor(packing, buffers, x.dtype)
    return [made[axis] for axis in summed_axes] + ([] if tallies is None else [tallies])


@functools.lru_cache(maxsize=256)
def _pads_tokens(text: str) -> bool:
    """Says whether both operands of the weight's gradient can be padded without changing it."""
    found = (_recipes_of(text, role, False, True) for role in (ACTIVATIONS, GRADIENTS))
    transposes = [each and each[0][1] for each in found]
    is_simulated = precision_of(text, MATRICES).accumulator is not None
    return not is_simulated and all(each and can_pad(each) for each in transposes)


def _is_exported() -> bool:
    return torch.compiler.is_exporting() or torch._C._is_tracing()


def _is_stochastic(recipe: Recipe | None) -> bool:
    return recipe is not None and recipe.rounding == "stochastic"


@functools.lru_cache(maxsize=256)
def _turned(scheme: Scheme) -> Scheme:
    """Returns the transpose's scheme on the axes of the matrix itself."""
    return with_blocks(scheme, lambda block: block, 0)


@functools.lru_cache(maxsize=1024)
def _recipes_of(
    text: str, role: int, is_straight: bool, is_transposed: bool
) -> tuple[Recipes, tuple[int, int]] | None:
    """Returns the recipe of each wanted form and its slot in a meter, if the kernel takes them."""
    precision = precision_of(text, MATRICES)
    own = precision.roles[role]
    is_symmetric, is_stochastic = own.of_transpose is None, own.rounding == "stochastic"
    # The two forms of a symmetric scheme must have the same random bits, and here they would not.
    if precision.simulate or (is_symmetric and is_stochastic and is_transposed):
        return None
    bits = own.random_bits if is_stochastic else RANDOM_BITS
    first, second = (
        checked_recipe("quantize", scheme, own.rounding, own.overflow, bits, False)
        if scheme is not None and is_wanted
        else None
        for scheme, is_wanted in (
            (own.scheme, is_straight),
            (own.of_transpose or own.scheme, is_transposed),
        )
    )
    if not (first or second) or not all(map(has_form, filter(None, (first, second)))):
        return None
    if not is_symmetric:
        return (first, second), (2 * role, 2 * role + 1)
    return (first, second), (2 * role, -1 if is_straight else 2 * role)
