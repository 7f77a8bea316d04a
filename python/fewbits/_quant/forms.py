"""Quantizes a matrix and its transpose from one read, on a GPU (cpp/quant/forms.h).

These are the matrix's two forms. Each has the bits of `quantize`, with its codes row by row. Every
pair here has the straight form's entry first, and None for a form that is not wanted.

With `pads`, the transpose is that of the matrix with rows of zeros added, up to whole tiles. The
matrix may then have any number of rows, and the lines of its transpose still start aligned.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from .. import _native
from .._formats import Int, Scheme
from .._native.quant import FORM_SPAN, FORM_TILE, FormBlock
from .._runtime import needs_dispatcher
from . import native
from .codecs import joined_rounding
from .custom_ops import define_named, recipe_named
from .memory import is_readable, with_storage
from .packing import Buffers, Packing, packing_of, round_up
from .recipe import Recipe
from .rotation import native_rotation
from .tallies import new_tallies, tallies_of, unclipped

Tensor = torch.Tensor
Recipes = tuple[Recipe | None, Recipe | None]
_DTYPES = (torch.bfloat16, torch.float16, torch.float32)


class Form(NamedTuple):
    """The fields of quant::Form that do not depend on a call."""

    recipe: _native.quant.Recipe
    blocking: _native.quant.Blocking
    block: FormBlock
    run: int
    rotation: _native.quant.Rotation
    unclipped: tuple[float, float]


def _block_of(scheme: Scheme) -> tuple[FormBlock, int] | None:
    block, kind = scheme.block, FormBlock.run
    if block in ("row", "tensor"):
        return FormBlock.line if block == "row" else FormBlock.tensor, FORM_TILE
    if isinstance(block, tuple) and block[0] == block[1] and not scheme.rotation:
        block, kind = block[0], FormBlock.square
    fits = isinstance(block, int) and block >= FORM_SPAN and FORM_TILE % block == 0
    return (kind, block) if fits and isinstance(block, int) else None


def has_form(recipe: Recipe) -> bool:
    """Says whether the kernel takes this recipe."""
    scheme = recipe.scheme
    return (
        scheme._is_simple
        and _block_of(scheme) is not None
        and scheme.along == -1
        and scheme.element.bits in (4, 8)
        and (scheme.rotation or 1) <= FORM_TILE
        and not (scheme.zero_point or scheme.rule == "mse" or recipe.element.needs_double)
    )


def can_pad(recipe: Recipe) -> bool:
    """Says whether zeros at the end of a line stay zeros, and change none of its other codes."""
    scheme = recipe.scheme
    return not (recipe.rounding == "stochastic" or scheme.rotation) and 0 in scheme.element.values


def has_kernel(x: Tensor) -> bool:
    return x.is_cuda and not torch.version.hip


def takes(x: Tensor, recipes: Recipes, pads: bool = False) -> bool:
    """Says whether the kernel takes this matrix, under recipes that each have a form."""
    if not has_kernel(x) or x.dtype not in _DTYPES:
        return False
    of_columns, of_rows = (max(FORM_SPAN, (each and each.scheme.rotation) or 1) for each in recipes)
    for length, unit in zip(x.shape, (1 if pads else of_rows, of_columns), strict=True):
        fits = (length > 0) & (length % unit == 0)
        # A size that depends on data has no value for a compiler to guard.
        if not ((isinstance(fits, bool) or fits.node.has_hint()) and fits):
            return False
    return True


def padded_shape(shape: Sequence[int], pads: bool) -> tuple[int, int]:
    """Returns the shape of the matrix whose transpose is the second form."""
    return round_up(shape[0], FORM_TILE) if pads else shape[0], shape[1]


def _packings(recipes: Recipes, shape: Sequence[int], pads: bool) -> list[Packing | None]:
    pairs = zip(recipes, (shape, padded_shape(shape, pads)[::-1]), strict=True)
    return [packing_of(recipe.scheme, sides, (0, 1)) if recipe else None for recipe, sides in pairs]


class _Plan(NamedTuple):
    quantizer: _native.quant.FormsQuantizer
    allocators: list[Callable[[], Buffers] | None]


@functools.lru_cache(maxsize=4096)
def _plan(recipes: Recipes, shape: tuple[int, int], pads: bool, device: torch.device) -> _Plan:
    packings = _packings(recipes, shape, pads)
    forms = [_form_of(r, p) if r and p else None for r, p in zip(recipes, packings, strict=True)]
    allocators = [packing.allocator(device) if packing else None for packing in packings]
    return _Plan(
        _native.quant.FormsQuantizer(*shape, padded_shape(shape, pads)[0], forms), allocators
    )


def _form_of(recipe: Recipe, packing: Packing) -> Form:
    scheme, found = recipe.scheme, _block_of(recipe.scheme)
    assert found is not None
    rotation = native_rotation(scheme.rotation, scheme.rotation_seed)
    limits = unclipped(scheme.element, recipe.rounding)
    return Form(recipe.unrotated.native, packing.blocking, *found, rotation, limits)


def _run(
    x: Tensor,
    recipes: Recipes,
    seeds: Sequence[Tensor | None],
    tallies: Sequence[Tensor | None],
    largest: Tensor | None = None,
    pads: bool = False,
) -> list[Buffers | None]:
    is_padded = pads and len(x) % FORM_TILE
    if not (x.is_contiguous() or is_padded) and x.t().is_contiguous():
        return _run(x.t(), recipes[::-1], seeds[::-1], tallies[::-1], largest)[::-1]
    if not (x.is_contiguous() and is_readable(x) and x.data_ptr() % 16 == 0):
        x = with_storage(x, "quantize: x").clone(memory_format=torch.contiguous_format)
    quantizer, allocators = _plan(recipes, x.shape, pads, x.device)
    buffers = [allocate() if allocate else None for allocate in allocators]
    quantizer.run(x, largest, buffers, seeds, tallies, native.recording)
    return buffers


def quantize_forms(
    x: Tensor,
    recipes: Recipes,
    seeds: Sequence[Tensor | None],
    meter: Tensor | None,
    slots: Sequence[int] | None,
    pads: bool,
) -> tuple[list[Buffers | None], Tensor | None]:
    """Returns the buffers of each form, and any new tallies. `takes` must hold.

    Each form counts in its slot, unless that is negative. Slots with no meter are of new tallies.
    """
    if not needs_dispatcher(x):
        return _counted(x, recipes, seeds, meter, slots, pads, True)
    first = next(filter(None, recipes))
    schemes = ["" if recipe is None else str(recipe.scheme) for recipe in recipes]
    rounding = joined_rounding(first.rounding, first.random_bits)
    shared = x, *schemes, rounding, first.overflow, *seeds, slots, pads, _traced_largest(x, recipes)
    tensors = iter(_plain(*shared) if meter is None else _metered(*shared, meter))
    found = [p.buffers_from(tensors) if p else None for p in _packings(recipes, x.shape, pads)]
    return found, next(tensors, None)


def _traced_largest(x: Tensor, recipes: Recipes) -> Tensor | None:
    """Has a compiler measure the tensor, if that spares the kernel its measuring pass.

    It can then do so in the kernel that writes x, and only once for both passes of a weight.
    """
    schemes = [recipe.scheme for recipe in recipes if recipe]
    spans_tensor = any(each.block == "tensor" or each.global_scale for each in schemes)
    # A compiler may compute x twice, a last bit apart, and integers are not always clamped.
    needs_own = any(
        each.block == "row" or each.rotation or isinstance(each.element, Int) for each in schemes
    )
    is_traced = torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY) is not None
    if not (is_traced and spans_tensor) or needs_own:
        return None
    # A reduction of rows fuses with a norm too.
    return x.abs().amax(1).amax()


def _counted(
    x: Tensor,
    recipes: Recipes,
    seeds: Sequence[Tensor | None],
    meter: Tensor | None,
    slots: Sequence[int] | None,
    pads: bool,
    is_real: bool,
    largest: Tensor | None = None,
) -> tuple[list[Buffers | None], Tensor | None]:
    new = new_tallies(max(slots) + 1, x.device) if slots and meter is None else None
    if not is_real:
        packings = _packings(recipes, x.shape, pads)
        return [p.allocate(x.device) if p else None for p in packings], new
    rows: list[Tensor | None] = [None, None]
    if slots and (tallies := tallies_of(meter, x.device) if new is None else new) is not None:
        pairs = zip(recipes, slots, strict=True)
        rows = [tallies[slot] if recipe and slot >= 0 else None for recipe, slot in pairs]
    return _run(x, recipes, seeds, rows, largest, pads), new


class _Call(NamedTuple):
    x: Tensor
    scheme: str
    transposed_scheme: str
    rounding: str
    overflow: str
    seed: Tensor | None
    transposed_seed: Tensor | None
    slots: Sequence[int] | None
    pads: bool
    largest: Tensor | None
    meter: Tensor | None = None


def _dispatched(call: _Call, is_real: bool) -> list[Tensor]:
    def recipe(scheme: str) -> Recipe | None:
        return recipe_named(scheme, call.rounding, call.overflow, False) if scheme else None

    recipes = recipe(call.scheme), recipe(call.transposed_scheme)
    seeds = call.seed, call.transposed_seed
    found, new = _counted(
        call.x, recipes, seeds, call.meter, call.slots, call.pads, is_real, call.largest
    )
    tensors = [each for buffers in found if buffers for each in buffers.present()]
    return tensors if new is None else [*tensors, new]


_SHARED = (
    "Tensor x, str scheme, str transposed_scheme, str rounding, str overflow, Tensor? seed, "
    "Tensor? transposed_seed, int[]? slots, bool pads, Tensor? largest"
)
_plain = define_named(f"_quantize_forms({_SHARED}) -> Tensor[]", _Call, _dispatched)
_metered = define_named(
    f"_quantize_forms_metered({_SHARED}, Tensor meter) -> Tensor[]",
    _Call,
    _dispatched,
    torch.Tag.cudagraph_unsafe,
)
OPERATORS = _plain, _metered
