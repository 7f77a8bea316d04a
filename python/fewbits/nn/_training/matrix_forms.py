"""Quantizes a matrix, or a stack of them, in one kernel that lays each form out for its product."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..._quant import RANDOM_BITS, checked_recipe
from ..._quant.forms import FormPair, Seeds, form_pair, has_form, reads
from ..._quant.widening import widened
from ..._runtime import constant_when_traced, is_compiling
from ..._tensor import QuantizedTensor, is_dtensor
from .precision import ACTIVATIONS, GRADIENTS, MATRICES, WEIGHTS, precision_of


def matrix_forms(
    x: Tensor,
    seeds: Tensor | None,
    meter: Tensor | None,
    text: str,
    role: int,
    summed_axes: Sequence[int],
    pads: bool,
    with_tallies: bool = False,
) -> list[Tensor]:
    """Does what `Operands.forms` does, or returns nothing if the general path should.

    With no meter, `with_tallies` has it count in new tallies, which end the list.
    """
    request = form_request(text, role, 1 in summed_axes, 0 in summed_axes, pads, x.dim() == 3)
    counts = with_tallies or meter is not None
    # `quantize` would keep a transposed weight's order, which the product would then have to copy.
    is_turned = role == WEIGHTS and not x.is_contiguous()
    if request is None or not (counts or request.is_quicker or is_turned):
        return []
    if not (_is_readable(x) and request.pair.fits(x.shape)):
        return []
    packings, buffers, tallies = request.pair.quantize(
        x, request.own_seeds(seeds), meter, request.slots if counts else None
    )
    made: list[Tensor] = [
        QuantizedTensor(packings[1 - axis], buffers[1 - axis], x.dtype) for axis in summed_axes
    ]
    return made if tallies is None else [*made, tallies]


def pads_tokens(text: str, x: Tensor, w: Tensor) -> bool:
    """Says whether the kernel can take both operands of the weight's gradient, at any tokens.

    If it does take them, it then adds the same zero tokens to both.
    """
    return not isinstance(x, QuantizedTensor) and _is_readable(x) and can_pad(text, w.shape[-2:])


def _is_readable(x: Tensor) -> bool:
    is_exported = not is_compiling() and (torch.compiler.is_exporting() or torch._C._is_tracing())
    return reads(x) and not (is_exported or is_dtensor(x))


def can_pad(text: str, weight_shape: Sequence[int]) -> bool:
    (outputs, inputs), (of_inputs, of_outputs) = weight_shape, _feature_units(text)
    return (
        inputs * outputs * of_inputs > 0 and inputs % of_inputs == 0 and outputs % of_outputs == 0
    )


@constant_when_traced
def _feature_units(text: str) -> tuple[int, int]:
    return _cached_feature_units(text)


@functools.lru_cache(maxsize=256)
def _cached_feature_units(text: str) -> tuple[int, int]:
    """Returns what the inputs and the outputs must be multiples of, or zeros if none will do."""
    x, gradient = (form_request(text, role, True, True, True) for role in (ACTIVATIONS, GRADIENTS))
    precision = precision_of(text, MATRICES)
    # A simulated accumulator would count the zeros among its terms.
    if not (x and gradient) or precision.accumulator:
        return 0, 0
    if not all(precision.roles[role].holds_zero for role in (ACTIVATIONS, GRADIENTS)):
        return 0, 0
    # A product could not undo the rotation of a padded form, so the two must cancel.
    if not precision.rotations_cancel:
        return 0, 0
    return x.pair.units[1], gradient.pair.units[1]


class FormRequest(NamedTuple):
    pair: FormPair
    slots: tuple[int, int]  # Each form counts in this slot of a meter.
    first_seed: int | None  # A stochastic rounding takes this one of the layer's, and the next.
    is_quicker: bool  # If it is False, `quantize` is the better way to the only form.

    def own_seeds(self, seeds: Tensor | None) -> Seeds:
        if seeds is None or self.first_seed is None:
            return None, None
        return seeds[self.first_seed], seeds[self.first_seed + 1]


@functools.lru_cache(maxsize=1024)
def form_request(
    text: str, role: int, is_straight: bool, is_transposed: bool, pads: bool, is_stack: bool = False
) -> FormRequest | None:
    """Returns None unless the kernel takes the wanted forms."""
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
    slot = 2 * role
    slots = (slot, -1 if is_straight else slot) if is_symmetric else (slot, slot + 1)
    # For one straight form, `quantize` reads a row only once, and an input may get a prologue.
    is_by_row = first is not None and first.scheme.block == "row"
    is_wide = is_widened(text) and not is_stack
    is_quicker = second is not None or is_wide or (role == WEIGHTS and not is_by_row)
    # The input's transpose is kept for the backward pass, and so stays codes.
    widens = is_wide and first is not None, is_wide and second is not None and role != ACTIVATIONS
    pair = form_pair((first, second), pads and role != WEIGHTS and is_transposed, widens)
    return FormRequest(pair, slots, slot if is_stochastic else None, is_quicker)


@functools.lru_cache(maxsize=256)
def is_widened(text: str) -> bool:
    """Says whether each product would first write its operands as one type of 16-bit float."""
    precision = precision_of(text, MATRICES)
    found = {role.scheme and widened(role.scheme) for role in precision.roles}
    types = {each and each.element for each in found}
    return len(types) == 1 and None not in types and not precision.accumulator
