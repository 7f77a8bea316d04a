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
from .packing import Buffers, Packing, Shape, inverse, packing_of, permuted
from .recipe import Given, Recipe, as_stored, recipe_of

Tensor = torch.Tensor
_FLOAT8 = (E4M3, Float(5, 2))


@functools.lru_cache(maxsize=1024)
def is_activation(scheme: Scheme) -> bool:
    element = scheme.element
    has_bytes = element in _FLOAT8 or (isinstance(element, Int) and element.bits == 8)
    has_channels = scheme.block in (None, "tensor") or scheme._channel_axis is not None
    has_one_level = scheme._is_simple and not (scheme.global_scale or scheme.rotation)
    return has_bytes and has_channels and has_one_level and scheme.scale_format == F32


def writes_activations(recipe: Recipe, given: Given) -> bool:
    """Says whether `recode` can quantize so. It measures nothing, and rounds in the usual way."""
    scheme = recipe.scheme
    return (
        is_activation(scheme)
        and (recipe.rounding, recipe.is_portable) == ("nearest_even", False)
        and recipe.overflow in (KEEP_INFINITY, "saturate")
        and (scheme.block is None or given.scale is not None)
        and (not scheme.zero_point or given.zero_point is not None)
    )


class Activation(NamedTuple):
    packing: Packing
    buffers: Buffers


class Described(NamedTuple):
    """cpp/bindings/activations.cpp reads an activation in this form."""

    recipe: quant.Recipe
    blocking: quant.Blocking
    buffers: Buffers


def _described(x: Activation, overflow: str = KEEP_INFINITY) -> Described:
    recipe = recipe_of(as_stored(x.packing.scheme), None, overflow)
    return Described(recipe.native, x.packing.blocking, x.buffers)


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


def _is_direct(codes: Tensor, *others: object) -> bool:
    """The operators also serve the devices that have no kernels, by way of the CPU."""
    return not needs_dispatcher(codes, *others) and eager.has_kernels(codes)


# Expressions.


class Target(NamedTuple):
    """Says what an expression's values become. With neither field, they keep x's own scales."""

    dtype: torch.dtype | None = None
    scheme: Scheme | None = None
    overflow: str = KEEP_INFINITY
    given: Given = Given()

    def packing(self, x: Packing) -> Packing:
        assert self.scheme is not None
        return packing_of(self.scheme, x.shape, x.order, is_float(self.given.zero_point))


def recode(text: str, arguments: Sequence[Activation], target: Target) -> list[Tensor]:
    """Evaluates an elementwise expression of activations that have one shape and order.

    Returns the result's new buffers, or its floats with their axes in memory order.
    """
    codes, given = arguments[0].buffers.codes, target.given
    if _is_direct(codes, given.scale, given.zero_point, *(x.buffers.codes for x in arguments)):
        return _recode(text, arguments, target, True)
    return _recode_operator(
        [buffer for x in arguments for buffer in x.buffers.present()],
        " ".join(str(x.packing.scheme) for x in arguments),
        arguments[0].packing.order,
        text,
        target.dtype,
        None if target.scheme is None else str(target.scheme),
        target.overflow,
        as_tensor(given.scale, codes.device),
        as_tensor(given.zero_point, codes.device),
    )


def recode_in_place(text: str, x: Activation) -> None:
    if _is_direct(x.buffers.codes):
        _recoding(text).to_codes([_described(x)], _described(x), None, native.recording)
    else:
        x.buffers.codes.copy_(recode(text, [x], Target())[0])


@functools.lru_cache(maxsize=1024)
def _recoding(text: str) -> quant.Recoding:
    return quant.Recoding(compiled(text))


def _recode(
    text: str, arguments: Sequence[Activation], target: Target, is_real: bool
) -> list[Tensor]:
    packing, buffers = arguments[0]
    first = buffers.codes.new_empty(packing.codes_shape, dtype=target.dtype or torch.uint8)
    results, given = [first], None
    if target.scheme is None:
        buffers = buffers._replace(codes=first)
    else:
        packing = target.packing(packing)
        buffers = packing.allocate(first.device, first)
        results = buffers.present()
    if not is_real:
        return results
    about_to_fill(first)
    described = [_described(x) for x in arguments]
    if target.dtype is not None:
        _recoding(text).to_floats(described, first, native.recording)
        return results
    if target.scheme is not None:
        given = for_kernels("quantize", packing, target.given)
    result = _described(Activation(packing, buffers), target.overflow)
    _recoding(text).to_codes(described, result, given, native.recording)
    return results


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
    numbers, codes = [call.scale, call.zero_point], call.buffers[0]
    if is_real and not eager.has_kernels(codes):
        arguments, numbers = (
            [*map(_on_cpu, arguments)],
            [x if x is None else x.cpu() for x in numbers],
        )
    scheme = None if call.scheme is None else parse(call.scheme)
    target = Target(call.dtype, scheme, call.overflow, Given(numbers[0], numbers[1]))
    return [y.to(codes.device) for y in _recode(call.expression, arguments, target, is_real)]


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


def pool(x: Activation, windows: Windows) -> Tensor:
    """Returns the result with its axes in memory order. x is row-major or channels-last."""
    if _is_direct(x.buffers.codes):
        return _pool(x, windows, True)
    return _pool_operator(x.buffers.present(), str(x.packing.scheme), x.packing.order, *windows)


def _pool(x: Activation, windows: Windows, is_real: bool) -> Tensor:
    result = windows.packing(x.packing)
    y = x.buffers.codes.new_empty(result.codes_shape, dtype=windows.dtype or torch.uint8)
    if is_real and y.numel():
        pooling = _pooling(x.packing, windows)
        quant.pool(pooling, _described(x), result.blocking, about_to_fill(y), native.recording)
    return y


@functools.lru_cache(maxsize=1024)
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
    if is_real and not eager.has_kernels(x.buffers.codes):
        return _pool(_on_cpu(x), windows, True).to(x.buffers.codes.device)
    return _pool(x, windows, is_real)


_pool_operator = define_named(
    "_pool(Tensor[] buffers, str scheme, int[] order, SymInt[] pooled_sizes, SymInt[] taps, "
    "SymInt[] strides, SymInt[] paddings, SymInt[] dilations, ScalarType? dtype, "
    "bool counts_padding, int divisor) -> Tensor",
    _pool_call,
    _run_pool,
)
