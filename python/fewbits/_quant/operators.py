"""Quantization as torch operators on plain tensors, and calls that use them only when they must."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from .._formats.grammar import scheme as parse
from .._runtime.dispatch import define, is_compiling, needs_dispatcher
from . import eager
from .codecs import joined_rounding, split_rounding
from .given import Numbers, checked_seed, for_kernels, is_float
from .packing import Buffers, Packing, packing_of
from .recipe import Given, Recipe, recipe_of

_RECIPE = "str scheme, str rounding, str overflow, bool portable"
_SCALES = "Tensor? scale, Tensor? zero_point, Tensor? global_scale"
_GIVEN = f"{_SCALES}, Tensor? seed, SymInt offset"
_PACKING = "str scheme, SymInt[] shape, int[] order"


def fake_quantize(
    x: torch.Tensor,
    recipe: Recipe,
    given: Given,
    dtype: torch.dtype,
    with_mask: bool = False,
    clip_grad: bool = False,
) -> tuple[torch.Tensor, torch.Tensor | None]:
    if not needs_dispatcher(x, *given):
        return eager.fake_quantize(x, recipe, given, dtype, with_mask)
    arguments = _flattened(x, recipe, given)
    y, mask = _differentiable()(x, *arguments, dtype, with_mask or clip_grad, clip_grad)
    return y, mask if with_mask else None


def round_unchecked(
    x: torch.Tensor,
    scheme: str,
    rounding: str,
    overflow: str,
    *,
    is_portable: bool = False,
    with_mask: bool = False,
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Fake quantization with the private options, narrowed to x's dtype. Dynamo can read it."""
    seed = checked_seed("", None, x.device) if rounding == "stochastic" else None
    if needs_dispatcher(x):
        recipe, given = (scheme, rounding, overflow, is_portable), (None, None, None, seed, 0)
        y, mask = _differentiable()(x, *recipe, *given, x.dtype, with_mask, False)
        return y, mask if with_mask else None
    parsed = recipe_of(parse(scheme), rounding, overflow, is_portable)
    return eager.fake_quantize(
        x, parsed, Given(seed=0 if seed is None else seed), x.dtype, with_mask
    )


def quantize(x: torch.Tensor, recipe: Recipe, given: Given) -> tuple[Packing, Buffers]:
    packing = eager.packing_for(x, recipe, given)
    if needs_dispatcher(x, *given):
        arguments = _flattened(x, recipe, given)
        return packing, _as_buffers(packing, _quantize(x.detach(), *arguments, packing.order))
    buffers = packing.allocate(x.device)
    eager.quantize(x, recipe, given, packing, buffers)
    return packing, buffers


def dequantize(packing: Packing, buffers: Buffers, dtype: torch.dtype) -> torch.Tensor:
    if not needs_dispatcher(buffers.codes):
        return eager.dequantize(packing, buffers, dtype)
    return _dequantize(*buffers, str(packing.scheme), packing.shape, packing.order, dtype)


def with_scales(packing: Packing, codes: torch.Tensor, given: Given) -> Buffers:
    if packing.scheme.block is None:
        return Buffers(codes, None, None)
    scales = [as_tensor(value, codes.device) for value in given[:3]]
    stored = _store_scales(codes, *scales, str(packing.scheme), packing.shape, packing.order)
    return _as_buffers(packing, (codes, *stored))


def min_max(x: torch.Tensor) -> torch.Tensor:
    return _min_max(x.detach()) if needs_dispatcher(x) else eager.min_max(x)


def as_tensor(value: Numbers, device: torch.device) -> torch.Tensor | None:
    """Filled on the device, since a copy from the host cannot be captured in a CUDA graph."""
    if value is None or isinstance(value, torch.Tensor):
        return value
    dtype = torch.float32 if isinstance(value, float) else torch.int64
    return torch.full((), value, dtype=dtype, device=device)


def seed_tensor(seed: int | torch.Tensor, device: torch.device) -> torch.Tensor | None:
    return as_tensor(
        seed if isinstance(seed, torch.Tensor) or seed < 2**63 else seed - 2**64, device
    )


def _flattened(x: torch.Tensor, recipe: Recipe, given: Given) -> tuple[Any, ...]:
    seed = seed_tensor(given.seed, x.device) if recipe.rounding == "stochastic" else None
    rounding = joined_rounding(recipe.rounding, recipe.random_bits)
    return (
        *(str(recipe.scheme), rounding, recipe.overflow, recipe.is_portable),
        *(as_tensor(value, x.device) for value in given[:3]),
        *(seed, given.offset),
    )


def _unflattened(arguments: Sequence[Any]) -> tuple[Recipe, Given]:
    scheme, rounding, overflow, is_portable, *scales, seed, offset = arguments
    given = Given(*scales)._replace(seed=0 if seed is None else seed, offset=offset)
    rounding, random_bits = split_rounding(rounding)
    return recipe_of(parse(scheme), rounding, overflow, is_portable, random_bits), given


# An operator cannot return None, so an empty tensor stands for a buffer that there is not.
def _as_outputs(buffers: Buffers) -> tuple[torch.Tensor, ...]:
    return tuple(buffers.codes.new_empty(0) if found is None else found for found in buffers)


def _as_buffers(packing: Packing, outputs: Sequence[torch.Tensor]) -> Buffers:
    codes, scales, zero_points = outputs
    scheme = packing.scheme
    return Buffers(
        codes, None if scheme.block is None else scales, zero_points if scheme.zero_point else None
    )


def _fake_quantize_real(x: torch.Tensor, *arguments: Any) -> tuple[torch.Tensor, torch.Tensor]:
    *flattened, dtype, with_mask, _ = arguments
    y, mask = eager.fake_quantize(x, *_unflattened(flattened), dtype, with_mask)
    return y, x.new_empty(0, dtype=torch.uint8) if mask is None else mask


def _fake_quantize_fake(x: torch.Tensor, *arguments: Any) -> tuple[torch.Tensor, torch.Tensor]:
    *flattened, dtype, with_mask, _ = arguments
    y = eager.empty_dense(eager.packing_for(x, *_unflattened(flattened)), dtype, x.device)
    return y, torch.empty_like(y, dtype=torch.uint8) if with_mask else x.new_empty(0).byte()


def _save_mask(ctx: Any, inputs: Sequence[Any], output: Sequence[torch.Tensor]) -> None:
    ctx.input_count, ctx.input_dtype = len(inputs), inputs[0].dtype
    ctx.save_for_backward(output[1] if inputs[-1] else None)


def _pass_gradient(ctx: Any, gradient: torch.Tensor, _: object) -> tuple[torch.Tensor | None, ...]:
    (clamped,) = ctx.saved_tensors
    if clamped is not None:
        gradient = gradient.masked_fill(clamped.bool(), 0)
    return gradient.to(ctx.input_dtype), *[None] * (ctx.input_count - 1)


_fake_quantize = define(
    f"_fake_quantize(Tensor x, {_RECIPE}, {_GIVEN}, ScalarType dtype, bool with_mask, "
    "bool clip_grad) -> (Tensor, Tensor)",
    _fake_quantize_real,
    _fake_quantize_fake,
)
torch.library.register_autograd(_fake_quantize, _pass_gradient, setup_context=_save_mask)


class _UnderTransforms(torch.autograd.Function):
    """The same operator for torch.func, which cannot use the gradient registered above."""

    generate_vmap_rule = True
    setup_context = staticmethod(_save_mask)
    backward = staticmethod(_pass_gradient)

    @staticmethod
    def forward(*arguments: Any) -> Any:
        return _fake_quantize(*arguments)


def _differentiable() -> Callable[..., Any]:
    is_transformed = not is_compiling() and torch._C._are_functorch_transforms_active()
    return _UnderTransforms.apply if is_transformed else _fake_quantize


def _quantize_either(is_real: bool, x: torch.Tensor, *arguments: Any) -> tuple[torch.Tensor, ...]:
    recipe, given = _unflattened(arguments[:-1])
    packing = packing_of(recipe.scheme, x.shape, arguments[-1], is_float(given.zero_point))
    buffers = packing.allocate(x.device)
    if is_real:
        eager.quantize(x, recipe, given, packing, buffers)
    return _as_outputs(buffers)


_quantize = define(
    f"_quantize(Tensor x, {_RECIPE}, {_GIVEN}, int[] order) -> (Tensor, Tensor, Tensor)",
    lambda *arguments: _quantize_either(True, *arguments),
    lambda *arguments: _quantize_either(False, *arguments),
)


def _dequantize_either(is_real: bool, *arguments: Any) -> torch.Tensor:
    codes, scales, zero_points, scheme, shape, order, dtype = arguments
    packing = packing_of(parse(scheme), shape, order, is_float(zero_points))
    if not is_real:
        return eager.empty_dense(packing, dtype, codes.device)
    return eager.dequantize(packing, Buffers(codes.contiguous(), scales, zero_points), dtype)


_dequantize = define(
    f"_dequantize(Tensor codes, Tensor? scales, Tensor? zero_points, {_PACKING}, ScalarType dtype)"
    " -> Tensor",
    lambda *arguments: _dequantize_either(True, *arguments),
    lambda *arguments: _dequantize_either(False, *arguments),
)


def _store_scales_either(is_real: bool, *arguments: Any) -> tuple[torch.Tensor, ...]:
    codes, scale, zero_point, global_scale, scheme, shape, order = arguments
    packing = packing_of(parse(scheme), shape, order, is_float(zero_point))
    buffers = packing.allocate(codes.device, codes)
    if is_real:
        given = for_kernels("from_codes", packing, Given(scale, zero_point, global_scale))
        eager.store_scales(packing, given, buffers)
    return _as_outputs(buffers)[1:]


_store_scales = define(
    f"_store_scales(Tensor codes, {_SCALES}, {_PACKING}) -> (Tensor, Tensor)",
    lambda *arguments: _store_scales_either(True, *arguments),
    lambda *arguments: _store_scales_either(False, *arguments),
)

_min_max = define("_min_max(Tensor x) -> Tensor", eager.min_max, lambda x: x.new_empty(2))
