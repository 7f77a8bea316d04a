"""Quantizes a matrix and its transpose from one read, on a GPU (cpp/quant/forms.h).

These are the matrix's two forms. Each has the bits of `quantize`, with its codes row by row. Every
pair here has the straight form's entry first, and None for a form that is not wanted. In a stack of
matrices, each has the scales that it would have alone, but for a global one.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from .. import _native
from .._formats import Block, Int, Scheme, with_blocks
from .._native.quant import FORM_SPAN, FORM_TILE, FormBlock
from .._runtime import needs_dispatcher, strided_tensor
from . import native
from .codecs import joined_rounding
from .custom_ops import define_named, recipe_named
from .memory import is_readable, with_storage
from .packing import Buffers, Packing, can_guard, packing_of, round_up
from .recipe import Recipe
from .rotation import native_rotation
from .tallies import drop_padding, new_tallies, tallies_of, unclipped
from .widening import widened

Tensor = torch.Tensor
Recipes = tuple[Recipe | None, Recipe | None]
Seeds = Sequence[Tensor | None]
_DTYPES = (torch.bfloat16, torch.float16, torch.float32)


class Form(NamedTuple):
    """The fields of quant::Form that do not depend on a call."""

    recipe: _native.quant.Recipe
    blocking: _native.quant.Blocking
    block: FormBlock
    run: int
    rotation: _native.quant.Rotation
    unclipped: tuple[float, float]
    is_widened: bool


class Quantized(NamedTuple):
    packings: list[Packing | None]
    buffers: list[Buffers | None]
    new_tallies: Tensor | None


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


def has_kernel(x: Tensor) -> bool:
    return x.is_cuda and not torch.version.hip


def reads(x: Tensor) -> bool:
    return has_kernel(x) and x.dtype in _DTYPES


class FormPair:
    """Quantizes matrices to two recipes, each of which has a form. `form_pair` makes it.

    With `pads`, each line of the transpose goes on in zeros, up to a whole tile. The matrix may
    then have any number of rows, and the lines still start aligned. The other codes stay as they
    would be, so a padded form with a rotation suits only a product with another such form.

    A matrix's form that `widens` gets the same values in the scheme that `widened` finds.
    """

    def __init__(self, recipes: Recipes, pads: bool, widens: tuple[bool, ...]) -> None:
        self.recipes, self.pads, self.widens = recipes, pads, widens
        self._schemes = [
            None if recipe is None else widened(recipe.scheme) if is_wide else recipe.scheme
            for recipe, is_wide in zip(recipes, widens, strict=True)
        ]
        of_columns, of_rows = (max(FORM_SPAN, (x and x.scheme.rotation) or 1) for x in recipes)
        # The sides of a matrix must be multiples of these.
        self.units = 1 if pads or recipes[1] is None else of_rows, of_columns
        self._takes_stacks = not any(
            each and each.scheme.block == "tensor" and each.scheme.global_scale for each in recipes
        )

    def fits(self, shape: Sequence[int]) -> bool:
        is_stack = len(shape) == 3 and self._takes_stacks
        if len(shape) != 2 and not is_stack:
            return False
        pairs = zip(shape, (1,) * is_stack + self.units, strict=True)
        return all(can_guard(size) and size > 0 and size % unit == 0 for size, unit in pairs)

    def padded_rows(self, rows: int) -> int:
        return round_up(rows, FORM_TILE) if self.pads else rows

    def packings(self, shape: Sequence[int]) -> list[Packing | None]:
        """Describes both forms on the axes of the matrix or the stack itself."""
        *stack, rows, columns = shape
        orders = ((0, 1, 2), (0, 2, 1)) if stack else ((0, 1), (1, 0))
        shapes = shape, (*stack, self.padded_rows(rows), columns)
        return [
            None
            if own is None
            else packing_of(_placed(own, bool(stack), side), shapes[side], orders[side])
            for side, own in enumerate(self._schemes)
        ]

    def quantize(
        self, x: Tensor, seeds: Seeds, meter: Tensor | None, slots: Sequence[int] | None
    ) -> Quantized:
        """Each form counts in its slot, unless that is negative. `reads` and `fits` must hold.

        Slots with no meter are those of new tallies.
        """
        if not needs_dispatcher(x):
            return self.run(x, seeds, meter, slots)
        first = next(filter(None, self.recipes))
        schemes = ["" if recipe is None else str(recipe.scheme) for recipe in self.recipes]
        rounding, largest = joined_rounding(first.rounding, first.random_bits), self._largest(x)
        shared = (
            x,
            *schemes,
            rounding,
            first.overflow,
            self.pads,
            self.widens,
            *seeds,
            slots,
            largest,
        )
        tensors = iter(_plain(*shared) if meter is None else _metered(*shared, meter))
        packings = self.packings(x.shape)
        buffers = [each.buffers_from(tensors) if each else None for each in packings]
        return Quantized(packings, buffers, next(tensors, None))

    def _largest(self, x: Tensor) -> Tensor | None:
        """Has a compiler measure the tensor, if that spares the kernel its measuring pass.

        It can then do so in the kernel that writes x, and only once for both passes of a weight.
        """
        schemes = [recipe.scheme for recipe in self.recipes if recipe]
        spans_tensor = any(each.block == "tensor" or each.global_scale for each in schemes)
        # A compiler may compute x twice, a last bit apart, and integers are not always clamped.
        needs_own = any(
            each.block == "row" or each.rotation or isinstance(each.element, Int)
            for each in schemes
        )
        is_traced = torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY) is not None
        if not (is_traced and spans_tensor and x.dim() == 2) or needs_own:
            return None
        # A reduction of rows fuses with a norm too.
        return x.abs().amax(1).amax()

    def run(
        self,
        x: Tensor,
        seeds: Seeds,
        meter: Tensor | None,
        slots: Sequence[int] | None,
        largest: Tensor | None = None,
    ) -> Quantized:
        """Does what `quantize` does, for plain tensors."""
        new, rows = _new_tallies(x, meter, slots), list[Tensor | None]([None, None])
        if slots and (tallies := tallies_of(meter, x.device) if new is None else new) is not None:
            pairs = zip(self.recipes, slots, strict=True)
            rows = [tallies[slot] if recipe and slot >= 0 else None for recipe, slot in pairs]
            for tally in rows:
                if tally is not None and meter is not None:
                    drop_padding(tally, meter, x.numel())
        plan = _plan(self, x.shape, x.device)
        if not x.is_contiguous() and x.mT.is_contiguous() and self._is_reversible(x.shape[-2]):
            reverse = form_pair(self.recipes[::-1], False, self.widens[::-1])
            turned = _plan(reverse, x.mT.shape, x.device)
            buffers = turned.run(x.mT, largest, seeds[::-1], rows[::-1])[::-1]
        else:
            buffers = plan.run(x, largest, seeds, rows)
        return Quantized(plan.packings, buffers, new)

    def _is_reversible(self, rows: int) -> bool:
        """Says whether the kernel can read the transpose of such a matrix instead."""
        return rows % FORM_SPAN == 0 and self.padded_rows(rows) == rows


form_pair = functools.lru_cache(maxsize=1024)(FormPair)


@functools.lru_cache(maxsize=256)
def _placed(scheme: Scheme, is_stack: bool, side: int) -> Scheme:
    """Returns a form's scheme on the axes of the matrix or the stack itself."""

    def own(block: Block) -> Block:
        return "axis0" if is_stack and block == "tensor" else block

    return with_blocks(scheme, own, int(is_stack) if side else -1)


def _new_tallies(x: Tensor, meter: Tensor | None, slots: Sequence[int] | None) -> Tensor | None:
    return new_tallies(max(slots) + 1, x.device) if slots and meter is None else None


class _Plan(NamedTuple):
    packings: list[Packing | None]
    allocators: list[Callable[[], Buffers] | None]
    quantizer: _native.quant.FormsQuantizer

    def run(
        self, x: Tensor, largest: Tensor | None, seeds: Seeds, tallies: Sequence[Tensor | None]
    ) -> list[Buffers | None]:
        if not (x.is_contiguous() and is_readable(x) and x.data_ptr() % 16 == 0):
            name = "quantize: x"
            x = with_storage(strided_tensor(x, name), name).clone(
                memory_format=torch.contiguous_format
            )
        buffers = [allocate() if allocate else None for allocate in self.allocators]
        self.quantizer.run(x, largest, buffers, seeds, tallies, native.recording)
        return buffers


@functools.lru_cache(maxsize=4096)
def _plan(pair: FormPair, shape: tuple[int, ...], device: torch.device) -> _Plan:
    packings = pair.packings(shape)
    of_codes = form_pair(pair.recipes, pair.pads, (False, False)).packings(shape)
    sides = zip(pair.recipes, of_codes, pair.widens, strict=True)
    forms = [recipe and own and _form_of(recipe, own, is_wide) for recipe, own, is_wide in sides]
    *stack, rows, columns = shape
    sizes = math.prod(stack), rows, columns, pair.padded_rows(rows)
    quantizer = _native.quant.FormsQuantizer(*sizes, forms)
    return _Plan(packings, [x.allocator(device) if x else None for x in packings], quantizer)


def _form_of(recipe: Recipe, packing: Packing, is_widened: bool) -> Form:
    scheme, found = recipe.scheme, _block_of(recipe.scheme)
    assert found is not None
    rotation = native_rotation(scheme.rotation, scheme.rotation_seed)
    limits = unclipped(scheme.element, recipe.rounding)
    return Form(recipe.unrotated.native, packing.blocking, *found, rotation, limits, is_widened)


class _Call(NamedTuple):
    x: Tensor
    scheme: str
    transposed_scheme: str
    rounding: str
    overflow: str
    pads: bool
    widens: Sequence[bool]
    seed: Tensor | None
    transposed_seed: Tensor | None
    slots: Sequence[int] | None
    largest: Tensor | None
    meter: Tensor | None = None


@functools.lru_cache(maxsize=1024)
def _pair_named(
    scheme: str, transposed: str, rounding: str, overflow: str, pads: bool, *widens: bool
) -> FormPair:
    first, second = (
        recipe_named(each, rounding, overflow, False) if each else None
        for each in (scheme, transposed)
    )
    return form_pair((first, second), pads, widens)


def _dispatched(call: _Call, is_real: bool) -> list[Tensor]:
    x, seeds = call.x, (call.seed, call.transposed_seed)
    pair = _pair_named(*call[1:6], *call.widens)
    if is_real:
        _, found, new = pair.run(x, seeds, call.meter, call.slots, call.largest)
    else:
        found = [each.allocate(x.device) if each else None for each in pair.packings(x.shape)]
        new = _new_tallies(x, call.meter, call.slots)
    tensors = [each for buffers in found if buffers for each in buffers.present()]
    return tensors if new is None else [*tensors, new]


_SHARED = (
    "Tensor x, str scheme, str transposed_scheme, str rounding, str overflow, bool pads, "
    "bool[] widens, Tensor? seed, Tensor? transposed_seed, int[]? slots, Tensor? largest"
)
_plain = define_named(f"_quantize_forms({_SHARED}) -> Tensor[]", _Call, _dispatched)
_metered = define_named(
    f"_quantize_forms_metered({_SHARED}, Tensor meter) -> Tensor[]",
    _Call,
    _dispatched,
    torch.Tag.cudagraph_unsafe,
)
OPERATORS = _plain, _metered
