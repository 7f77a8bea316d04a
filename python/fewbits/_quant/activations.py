"""Runs the kernels that read activations, through an operator only when a tracer needs one.

An activation has 8-bit codes, and a float32 scale for the tensor or for each channel, or no scale.
Its codes lie as a plain tensor's elements would, so the kernels decode them as they go.
"""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from .._formats import E4M3, F32, Float, Int, Scheme, scheme as parse
from .._native import quant
from .._runtime import needs_dispatcher
from . import eager, native
from .codecs import KEEP_INFINITY
from .custom_ops import define_named
from .expressions import compiled
from .given import for_kernels, is_float
from .memory import about_to_fill
from .operators import as_tensor
from .packing import Buffers, BufferType, Packing, Shape, inverse, packing_of, permuted
from .recipe import Given, Recipe, as_stored, recipe_of

Tensor = torch.Tensor
_FLOAT8 = (E4M3, Float(5, 2))
_NOTHING_GIVEN = Given()


@functools.lru_cache(maxsize=1024)
def is_activation(scheme: Scheme) -> bool:
    element = scheme.element
    has_bytes = element in _FLOAT8 or (isinstance(element, Int) and element.bits == 8)
    has_channels = scheme.block in (None, "tensor") or scheme._channel_axis is not None
    has_one_level = scheme._is_simple and not (scheme.global_scale or scheme.rotation)
    return has_bytes and has_channels and has_one_level and scheme.scale_format == F32


def writes_activations(recipe: Recipe, has_scale: bool, has_zero_point: bool) -> bool:
    """Says whether `recode` can quantize so. It measures nothing, and rounds in the usual way."""
    scheme = recipe.scheme
    return (
        is_activation(scheme)
        and (recipe.rounding, recipe.is_portable) == ("nearest_even", False)
        and recipe.overflow in (KEEP_INFINITY, "saturate")
        and (scheme.block is None or has_scale)
        and (not scheme.zero_point or has_zero_point)
    )


class Activation(NamedTuple):
    packing: Packing
    buffers: Buffers


class Described(NamedTuple):
    """cpp/bindings/activations.cpp reads an activation in this form."""

    recipe: quant.Recipe
    blocking: quant.Blocking
    buffers: Buffers


def _form_of(
    packing: Packing, overflow: str = KEEP_INFINITY
) -> tuple[quant.Recipe, quant.Blocking]:
    """Returns the fields of a `Described` that do not change from call to call."""
    return recipe_of(as_stored(packing.scheme), None, overflow).native, packing.blocking


def _gathered(buffers: Sequence[Tensor], schemes: str, order: Shape) -> Iterator[Activation]:
    """Takes an operator's tensors apart again. `schemes` has a word for each activation."""
    shape = permuted(buffers[0].shape, inverse(order))
    for scheme in map(parse, schemes.split()):
        count = 1 + (scheme.block is not None) + bool(scheme.zero_point)
        own, buffers = buffers[:count], buffers[count:]
        packing = packing_of(scheme, shape, order, is_float(own[-1]))
        yield Activation(packing, packing.buffers_from(own))


def _on_cpu(x: Activation) -> Activation:
    return Activation(x.packing, x.buffers.mapped(Tensor.cpu))


def is_direct(codes: Tensor, *others: object) -> bool:
    """The operators also serve the devices that have no kernels, by way of the CPU."""
    return not needs_dispatcher(codes, *others) and eager.has_kernels(codes)


# Expressions.


class Target(NamedTuple):
    """Says what an expression's values become. With neither field, they keep x's own scales."""

    dtype: torch.dtype | None = None
    packing: Packing | None = None
    overflow: str = KEEP_INFINITY


class Recoder:
    """Holds all that follows from an expression and its packings, so a call only launches."""

    def __init__(
        self, text: str, packings: Sequence[Packing], target: Target, device: torch.device
    ) -> None:
        self.target, self._kernel = target, quant.Recoding(compiled(text))
        self._arguments = [*map(_form_of, packings)]
        self._result = _form_of(target.packing or packings[0], target.overflow)
        kind = BufferType(packings[0].codes_shape, target.dtype or torch.uint8)
        self._new_tensor = kind.allocator(device)
        self._new_buffers = target.packing and target.packing.allocator(device)

    def to_floats(self, arguments: Sequence[Buffers]) -> Tensor:
        y = about_to_fill(self._new_tensor())
        self._kernel.to_floats(self._described(arguments), y, native.recording)
        return y

    def to_own_codes(self, arguments: Sequence[Buffers], codes: Tensor | None = None) -> Tensor:
        """Writes codes under the first argument's scales, to new memory unless it is given."""
        codes = about_to_fill(self._new_tensor()) if codes is None else codes
        result = Described(*self._result, Buffers(codes, *arguments[0][1:]))
        self._kernel.to_codes(self._described(arguments), result, None, native.recording)
        return codes

    def to_buffers(self, arguments: Sequence[Buffers], given: Given) -> Buffers:
        assert self.target.packing and self._new_buffers
        given = for_kernels("quantize", self.target.packing, given)
        result = Described(*self._result, self._new_buffers())
        about_to_fill(result.buffers.codes)
        self._kernel.to_codes(self._described(arguments), result, given, native.recording)
        return result.buffers

    def _described(self, arguments: Sequence[Buffers]) -> list[Described]:
        return [Described(*form, x) for form, x in zip(self._arguments, arguments, strict=True)]


recoder_of = functools.lru_cache(maxsize=1024)(Recoder)


def recode(
    text: str, arguments: Sequence[Activation], target: Target, given: Given = _NOTHING_GIVEN
) -> list[Tensor]:
    """Evaluates an elementwise expression of activations that have one shape and order.

    Returns the result's new buffers, or its floats with their axes in memory order.
    """
    codes = arguments[0].buffers.codes
    if is_direct(codes, given.scale, given.zero_point, *[x.buffers.codes for x in arguments]):
        return _recode(text, arguments, target, given)
    return _recode_operator(
        [buffer for x in arguments for buffer in x.buffers.present()],
        " ".join(str(x.packing.scheme) for x in arguments),
        arguments[0].packing.order,
        text,
        target.dtype,
        None if target.packing is None else str(target.packing.scheme),
        target.overflow,
        as_tensor(given.scale, codes.device),
        as_tensor(given.zero_point, codes.device),
    )


def recode_in_place(text: str, x: Activation) -> None:
    codes = x.buffers.codes
    if is_direct(codes):
        recoder_of(text, (x.packing,), Target(), codes.device).to_own_codes([x.buffers], codes)
    else:
        codes.copy_(recode(text, [x], Target())[0])


def _recode(
    text: str, arguments: Sequence[Activation], target: Target, given: Given
) -> list[Tensor]:
    packings, buffers = zip(*arguments, strict=True)
    recoder = recoder_of(text, packings, target, buffers[0].codes.device)
    if target.packing is not None:
        return recoder.to_buffers(buffers, given).present()
    return [recoder.to_own_codes(buffers) if target.dtype is None else recoder.to_floats(buffers)]


class _RecodeCall(NamedTuple):
    buffers: Sequence[Tensor]
    schemes: str
    order: Sequence[int]
    expression: str
    dtype: torch.dtype | None
    scheme: str | None
    overflow: str
    scale: Tensor | None
    zero_point: Tensor | None


def _run_recode(call: _RecodeCall, is_real: bool) -> list[Tensor]:
    arguments = [*_gathered(call.buffers, call.schemes, tuple(call.order))]
    numbers, codes, own = [call.scale, call.zero_point], call.buffers[0], arguments[0].packing
    packing = None
    if call.scheme is not None:
        packing = packing_of(parse(call.scheme), own.shape, own.order, is_float(call.zero_point))
    if not is_real:
        first = codes.new_empty(own.codes_shape, dtype=call.dtype or torch.uint8)
        return [first] if packing is None else packing.allocate(first.device, first).present()
    if not eager.has_kernels(codes):
        arguments = [*map(_on_cpu, arguments)]
        numbers = [x if x is None else x.cpu() for x in numbers]
    target, given = Target(call.dtype, packing, call.overflow), Given(numbers[0], numbers[1])
    return [y.to(codes.device) for y in _recode(call.expression, arguments, target, given)]


_recode_operator = define_named(
    "_recode(Tensor[] buffers, str schemes, int[] order, str expression, ScalarType? dtype, "
    "str? scheme, str overflow, Tensor? scale, Tensor? zero_point) -> Tensor[]",
    _RecodeCall,
    _run_recode,
)


# Pooling.


class Windows(NamedTuple):
    """Describes a pooling of the last axes. An axis with no taps is adaptive."""

    pooled_sizes: Sequence[int]
    taps: Sequence[int]
    strides: Sequence[int]
    paddings: Sequence[int]
    dilations: Sequence[int]
    dtype: torch.dtype | None  # It is that of an average. A maximum is a code.
    counts_padding: bool
    divisor: int  # If it is 0, an average divides by the count of its taps.

    def packing(self, x: Packing) -> Packing:
        shape = (*x.shape[: -len(self.taps)], *self.pooled_sizes)
        return packing_of(x.scheme, shape, x.order, x.float_zero_points)


class Pooler:
    """Holds all that follows from a packing and its windows, so a call only launches."""

    def __init__(self, x: Packing, windows: Windows, device: torch.device) -> None:
        self.packing = result = windows.packing(x)
        self._new = BufferType(result.codes_shape, windows.dtype or torch.uint8).allocator(device)
        self._plan = None if 0 in result.shape else (_pooling(x, windows), _form_of(x))

    def __call__(self, buffers: Buffers) -> Tensor:
        y = about_to_fill(self._new())
        if self._plan:
            pooling, form = self._plan
            x = Described(*form, buffers)
            quant.pool(pooling, x, self.packing.blocking, y, native.recording)
        return y


pooler_of = functools.lru_cache(maxsize=1024)(Pooler)


def pool(x: Activation, windows: Windows) -> tuple[Packing, Tensor]:
    """Returns the result with its axes in memory order. x is row-major or channels-last."""
    if is_direct(codes := x.buffers.codes):
        pooler = pooler_of(x.packing, windows, codes.device)
        return pooler.packing, pooler(x.buffers)
    y = _pool_operator(x.buffers.present(), str(x.packing.scheme), x.packing.order, *windows)
    return windows.packing(x.packing), y


def _pooling(x: Packing, windows: Windows) -> quant.Pooling:
    count, rank = len(windows.taps), len(x.shape)
    inner = x.row_length if x.order[-1] < rank - count else 1

    def three(numbers: Sequence[int], filler: int = 1) -> list[int]:
        return [*[filler] * (3 - count), *numbers]

    return quant.Pooling(
        outer=math.prod(x.shape[:-count]) // inner,
        inner=inner,
        sizes=three(x.shape[-count:]),
        pooled_sizes=three(windows.pooled_sizes),
        taps=three(windows.taps),
        strides=three(windows.strides),
        paddings=three(windows.paddings, 0),
        dilations=three(windows.dilations),
        averages=windows.dtype is not None,
        counts_padding=windows.counts_padding,
        divisor=windows.divisor,
    )


def _pool_call(
    buffers: Sequence[Tensor], scheme: str, order: Sequence[int], *fields: object
) -> tuple[Activation, Windows]:
    windows = Windows._make(tuple(each) if isinstance(each, list) else each for each in fields)
    return next(_gathered(buffers, scheme, tuple(order))), windows


def _run_pool(call: tuple[Activation, Windows], is_real: bool) -> Tensor:
    x, windows = call
    codes = x.buffers.codes
    if not is_real:
        shape = windows.packing(x.packing).codes_shape
        return codes.new_empty(shape, dtype=windows.dtype or torch.uint8)
    x = x if eager.has_kernels(codes) else _on_cpu(x)
    return pooler_of(x.packing, windows, x.buffers.codes.device)(x.buffers).to(codes.device)


_pool_operator = define_named(
    "_pool(Tensor[] buffers, str scheme, int[] order, SymInt[] pooled_sizes, SymInt[] taps, "
    "SymInt[] strides, SymInt[] paddings, SymInt[] dilations, ScalarType? dtype, "
    "bool counts_padding, int divisor) -> Tensor",
    _pool_call,
    _run_pool,
)
