"""Defines the torch operators on plain tensors that tracers and autograd see.

Each has a real implementation, and a fake one that only allocates the results.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import torch
from torch._functorch.autograd_function import VmapInfo
from torch.utils._pytree import tree_map

from .._formats import scheme as parse
from .._runtime import define, library
from . import eager
from .codecs import split_rounding
from .given import is_float
from .memory import with_storage
from .packing import Packing, packing_of
from .recipe import Given, Recipe, recipe_of

Tensor = torch.Tensor
Argument = Tensor | str | int | list[int] | list[Tensor] | torch.dtype | None
Results = Tensor | Sequence[Tensor]
_Arguments = TypeVar("_Arguments")
_Result = TypeVar("_Result")

_SCALES = "Tensor? scale, Tensor? zero_point, Tensor? global_scale"
CALL = (
    f"Tensor x, str scheme, str rounding, str overflow, bool portable, {_SCALES}, Tensor? seed, "
    "SymInt offset"
)
# AOTInductor passes None for an empty list, such as the shape of a tensor with no axes.
_ORDER = "int[]? order"
_PACKING = f"str scheme, SymInt[]? shape, {_ORDER}"


@functools.lru_cache(maxsize=1024)
def recipe_named(scheme: str, rounding: str, overflow: str, is_portable: bool) -> Recipe:
    """Returns the recipe that an operator's arguments name."""
    rounding, random_bits = split_rounding(rounding)
    return recipe_of(parse(scheme), rounding, overflow, is_portable, random_bits)


@dataclasses.dataclass
class Call:
    """The arguments that `_quantize` and `_fake_quantize` start with, in the schema's order."""

    x: Tensor
    scheme: str
    rounding: str
    overflow: str
    portable: bool
    scale: Tensor | None
    zero_point: Tensor | None
    global_scale: Tensor | None
    seed: Tensor | None
    offset: int

    @property
    def recipe(self) -> Recipe:
        return recipe_named(self.scheme, self.rounding, self.overflow, self.portable)

    @property
    def given(self) -> Given:
        seed = 0 if self.seed is None else self.seed
        return Given(self.scale, self.zero_point, self.global_scale, seed, self.offset)


@dataclasses.dataclass
class FakeQuantizeCall(Call):
    dtype: torch.dtype
    with_mask: bool
    clip_grad: bool


@dataclasses.dataclass
class QuantizeCall(Call):
    order: Sequence[int] | None

    @property
    def packing(self) -> Packing:
        has_floats = is_float(self.zero_point)
        return packing_of(self.recipe.scheme, self.x.shape, self.order or (), has_floats)


class DequantizeCall(NamedTuple):
    buffers: Sequence[Tensor]
    scheme: str
    shape: Sequence[int] | None
    order: Sequence[int] | None
    dtype: torch.dtype

    @property
    def packing(self) -> Packing:
        has_floats = any(map(is_float, self.buffers))
        return packing_of(parse(self.scheme), self.shape or (), self.order or (), has_floats)


class _StoreScalesCall(NamedTuple):
    codes: Tensor
    scale: Tensor | None
    zero_point: Tensor | None
    global_scale: Tensor | None
    scheme: str
    shape: Sequence[int] | None
    order: Sequence[int] | None


def define_named(
    schema: str,
    named: Callable[..., _Arguments],
    function: Callable[[_Arguments, bool], _Result],
    *tags: torch.Tag,
) -> Callable[..., _Result]:
    """Defines an operator by a function of its named arguments and of whether they are real."""
    operator = define(
        schema,
        lambda *arguments: function(named(*arguments), True),
        lambda *arguments: function(named(*arguments), False),
        *tags,
    )
    torch.library.register_vmap(operator, functools.partial(_each_sample, operator), lib=library)
    return operator


def _each_sample(
    operator: Callable[..., Results], info: VmapInfo, axes: Sequence[object], *arguments: Argument
) -> tuple[Results, int]:
    """Runs an operator under vmap. Samples share no scale, so each gets a call of its own."""
    if info.batch_size == 0:
        raise ValueError(f"{operator} cannot be mapped over an axis of size 0")

    def sample(x: object, axis: object, index: int) -> object:
        if isinstance(x, list) and isinstance(axis, list):
            return [sample(each, its, index) for each, its in zip(x, axis, strict=True)]
        return x.select(axis, index) if isinstance(x, Tensor) and isinstance(axis, int) else x

    results = [
        operator(*(sample(*pair, index) for pair in zip(arguments, axes, strict=True)))
        for index in range(info.batch_size)
    ]
    return tree_map(lambda *samples: torch.stack(samples), *results), 0


def or_empty(buffer: Tensor | None, like: Tensor) -> Tensor:
    """An operator cannot return None, so an empty tensor stands for a missing one."""
    return like.new_empty(0, dtype=torch.uint8) if buffer is None else buffer


def _fake_quantize(call: FakeQuantizeCall, is_real: bool) -> tuple[Tensor, Tensor]:
    x, recipe, given = call.x, call.recipe, call.given
    if is_real:
        y, mask = eager.fake_quantize(x, recipe, given, call.dtype, call.with_mask)
    else:
        y = eager.empty_dense(eager.packing_for(x, recipe, given), call.dtype, x.device)
        mask = torch.empty_like(y, dtype=torch.uint8) if call.with_mask else None
    return y, or_empty(mask, x)


def _quantize(call: QuantizeCall, is_real: bool) -> list[Tensor]:
    x, recipe, packing = call.x, call.recipe, call.packing
    buffers = packing.allocate(x.device)
    if is_real:
        eager.quantize(x, recipe, call.given, packing, buffers)
    return buffers.present()


def _dequantize(call: DequantizeCall, is_real: bool) -> Tensor:
    packing, codes = call.packing, call.buffers[0]
    if not is_real:
        return eager.empty_dense(packing, call.dtype, codes.device)
    if codes.shape != packing.codes_shape:
        raise ValueError(
            f"dequantize: the codes are not those of the shape {packing.shape}, which was fixed "
            "when this call was traced: trace it again for the new shape"
        )
    dense = (with_storage(each, "dequantize: a buffer").contiguous() for each in call.buffers)
    return eager.dequantize(packing, packing.buffers_from(dense), call.dtype)


def _store_scales(call: _StoreScalesCall, is_real: bool) -> list[Tensor]:
    packing = packing_of(
        parse(call.scheme), call.shape or (), call.order or (), is_float(call.zero_point)
    )
    if is_real:
        given = Given(call.scale, call.zero_point, call.global_scale)
        buffers = eager.with_scales(packing, call.codes, given)
    else:
        buffers = packing.allocate(call.codes.device, call.codes)
    return buffers.present()[1:]


def _min_max(x: Tensor, is_real: bool) -> Tensor:
    return eager.min_max(x) if is_real else x.new_empty(2)


fake_quantize = define_named(
    f"_fake_quantize({CALL}, ScalarType dtype, bool with_mask, bool clip_grad) -> (Tensor, Tensor)",
    FakeQuantizeCall,
    _fake_quantize,
)
quantize = define_named(f"_quantize({CALL}, {_ORDER}) -> Tensor[]", QuantizeCall, _quantize)
dequantize = define_named(
    f"_dequantize(Tensor[] buffers, {_PACKING}, ScalarType dtype) -> Tensor",
    DequantizeCall,
    _dequantize,
)
store_scales = define_named(
    f"_store_scales(Tensor codes, {_SCALES}, {_PACKING}) -> Tensor[]",
    _StoreScalesCall,
    _store_scales,
)
min_max = define_named("_min_max(Tensor x) -> Tensor", lambda x: x, _min_max)
