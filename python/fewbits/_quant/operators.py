"""Quantizes plain tensors, through torch's dispatcher only when a tracer or autograd needs it."""

from collections.abc import Callable, Hashable
from typing import NamedTuple

import torch

from .._runtime import float_tensor, is_intercepted, needs_dispatcher
from . import custom_ops, derivatives, eager, fused
from .codecs import joined_rounding
from .custom_ops import Call, recipe_named
from .given import Numbers, checked_seed, draw_seed
from .packing import Buffers, Packing
from .recipe import Given, Recipe

Tensor = torch.Tensor

derivatives.register()
fused.register()


def fake_quantize(
    x: Tensor,
    recipe: Recipe,
    given: Given,
    dtype: torch.dtype,
    with_mask: bool = False,
    clip_grad: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """Returns the values, and if `with_mask` asks for it, a mask of those that were clamped."""
    if not _needs_dispatcher(x, given):
        return eager.fake_quantize(x, recipe, given, dtype, with_mask)
    y, mask = custom_ops.fake_quantize(
        **vars(call_of(x, recipe, given)),
        dtype=dtype,
        with_mask=with_mask or clip_grad,
        clip_grad=clip_grad,
    )
    return y, mask if with_mask else None


class TextRecipe(NamedTuple):
    """A recipe as text, which Dynamo can read. It may use the private options."""

    scheme: str
    rounding: str
    overflow: str
    is_portable: bool = False


def round_as(
    x: Tensor,
    describe: Callable[..., TextRecipe],
    *options: Hashable,
    with_mask: bool = False,
    detaches: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """Fake-quantizes x as `describe(*options)` says, and narrows the result to x's dtype."""
    if isinstance(x, Tensor) and not needs_dispatcher(x):
        plan = eager.plan_for(x, "the input", _described, describe, *options)
        given = Given(None, None, None, draw_seed(x) if plan.is_stochastic else 0)
        return plan.fake_quantize(x, given, with_mask)
    x, how = float_tensor(x, "the input"), describe(*options)
    y, mask = custom_ops.fake_quantize(
        x.detach() if detaches else x,
        scheme=how.scheme,
        rounding=how.rounding,
        overflow=how.overflow,
        portable=how.is_portable,
        scale=None,
        zero_point=None,
        global_scale=None,
        seed=checked_seed("", None, x.device) if how.rounding == "stochastic" else None,
        offset=0,
        dtype=x.dtype,
        with_mask=with_mask,
        clip_grad=False,
    )
    return y, mask if with_mask else None


def _described(
    dtype: torch.dtype, describe: Callable[..., TextRecipe], *options: Hashable
) -> eager.Description:
    how = describe(*options)
    return eager.Description(
        recipe_named(how.scheme, how.rounding, how.overflow, how.is_portable), dtype
    )


def quantize(x: Tensor, recipe: Recipe, given: Given) -> tuple[Packing, Buffers]:
    """Returns new buffers, which record no gradient. An argument with a tangent is refused."""
    if x.requires_grad and not is_intercepted():
        x = x.detach()
    if not _needs_dispatcher(x, given):
        plan = eager.plan_of_recipe(x, recipe, given, x.dtype)
        return plan.packing, plan.quantize(x, given)
    packing = eager.packing_for(x, recipe, given)
    buffers = custom_ops.quantize(**vars(call_of(x, recipe, given)), order=packing.order)
    return packing, packing.buffers_from(buffers)


def dequantize(packing: Packing, buffers: Buffers, dtype: torch.dtype) -> Tensor:
    if not needs_dispatcher(buffers.codes):
        return eager.dequantize(packing, buffers, dtype)
    return custom_ops.dequantize(
        buffers=buffers.present(),
        scheme=str(packing.scheme),
        shape=packing.shape,
        order=packing.order,
        dtype=dtype,
    )


def with_scales(packing: Packing, codes: Tensor, given: Given) -> Buffers:
    """Returns `codes` together with new buffers that hold the given scales and zero points."""
    if packing.scheme.block is None:
        return Buffers(codes)
    scale = as_tensor(given.scale, codes.device)
    zero_point = as_tensor(given.zero_point, codes.device)
    global_scale = as_tensor(given.global_scale, codes.device)
    if not needs_dispatcher(codes, scale, zero_point, global_scale):
        return eager.with_scales(packing, codes, Given(scale, zero_point, global_scale))
    stored = custom_ops.store_scales(
        codes=codes,
        scale=scale,
        zero_point=zero_point,
        global_scale=global_scale,
        scheme=str(packing.scheme),
        shape=packing.shape,
        order=packing.order,
    )
    return packing.buffers_from([codes, *stored])


def min_max(x: Tensor) -> Tensor:
    return custom_ops.min_max(x) if needs_dispatcher(x) else eager.min_max(x)


def as_tensor(value: Numbers, device: torch.device) -> Tensor | None:
    """Fills a number in on the device, since a CUDA graph cannot capture a copy from the host."""
    if value is None or isinstance(value, Tensor):
        return value
    dtype = torch.float32 if isinstance(value, float) else torch.int64
    return torch.full((), value, dtype=dtype, device=device)


def seed_tensor(seed: int | Tensor, device: torch.device) -> Tensor | None:
    return as_tensor(seed if isinstance(seed, Tensor) or seed < 2**63 else seed - 2**64, device)


def _needs_dispatcher(x: Tensor, given: Given) -> bool:
    return needs_dispatcher(x, given.scale, given.zero_point, given.global_scale, given.seed)


def call_of(x: Tensor, recipe: Recipe, given: Given) -> Call:
    device = x.device
    return Call(
        x,
        scheme=str(recipe.scheme),
        rounding=joined_rounding(recipe.rounding, recipe.random_bits),
        overflow=recipe.overflow,
        portable=recipe.is_portable,
        scale=as_tensor(given.scale, device),
        zero_point=as_tensor(given.zero_point, device),
        global_scale=as_tensor(given.global_scale, device),
        seed=seed_tensor(given.seed, device) if recipe.rounding == "stochastic" else None,
        offset=given.offset,
    )
