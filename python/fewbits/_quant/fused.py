"""Shows a compiler the portable path's own operators, so that it fuses them into a few kernels.

Tensors that our kernels serve keep their one opaque operator. So does a scheme that searches for
its scales, since its graph would take minutes to compile.
"""

from collections.abc import Callable, Sequence

import torch
from torch._subclasses.functional_tensor import FunctionalTensorMode
from torch.utils._python_dispatch import _disable_current_modes

from .._runtime import library
from . import custom_ops, eager, portable
from .backend import Converter
from .custom_ops import Argument, DequantizeCall, FakeQuantizeCall, QuantizeCall, Results
from .given import for_kernels
from .packing import Packing
from .portable.strict import settled
from .recipe import Recipe, as_stored, recipe_of
from .rotated import Rotated

Tensor = torch.Tensor
_SEARCHING_RULES = ("mse", "lstsq", "fouroversix", "mean")


def _converter(x: Tensor, recipe: Recipe, packing: Packing) -> Converter | None:
    """Returns None where the operator stays whole."""
    if recipe.scheme.rule in _SEARCHING_RULES:
        return None
    # The first use of a device tries its arithmetic on real tensors.
    with _disable_current_modes():
        is_portable = not x.is_meta and eager.backend_for(x, recipe.is_portable) is portable
    if not is_portable or 0 in packing.shape or not packing.suits_kernels:
        return None
    return Rotated(portable) if recipe.scheme.rotation else portable


def _fake_quantize(call: FakeQuantizeCall) -> Results | None:
    x, recipe = call.x, call.recipe
    packing = eager.packing_for(x, recipe, call.given)
    if not (converter := _converter(x, recipe, packing)):
        return None
    y = eager.empty_dense(packing, call.dtype, x.device)
    mask = torch.empty_like(y, dtype=torch.uint8) if call.with_mask else None
    given = for_kernels("fake_quantize", packing, call.given)
    converter.fake_quantize(recipe, packing, settled(x), y, mask, given)
    return settled(y), custom_ops.or_empty(mask, x)


def _quantize(call: QuantizeCall) -> Results | None:
    x, recipe, packing = call.x, call.recipe, call.packing
    if not (converter := _converter(x, recipe, packing)):
        return None
    buffers, given = packing.allocate(x.device), for_kernels("quantize", packing, call.given)
    converter.quantize(recipe, packing, settled(x), buffers, given)
    return buffers.present()


def _dequantize(call: DequantizeCall) -> Results | None:
    packing, codes = call.packing, call.buffers[0]
    recipe = recipe_of(as_stored(packing.scheme))
    if not (converter := _converter(codes, recipe, packing)):
        return None
    y = eager.empty_dense(packing, call.dtype, codes.device)
    converter.dequantize(recipe, packing, packing.buffers_from(call.buffers), y)
    return settled(y)


def _register(
    name: str, named: Callable[..., object], spelt_out: Callable[..., Results | None]
) -> None:
    def rule(
        mode: FunctionalTensorMode,
        operator: torch._ops.OpOverload,
        types: Sequence[type],
        arguments: tuple[Argument, ...],
        keywords: dict[str, Argument],
    ) -> Results:
        with mode:
            results = spelt_out(named(*arguments, **keywords))
        if results is None:
            return mode.__torch_dispatch__(operator, types, arguments, keywords)
        return results

    torch.library.register_torch_dispatch(
        f"fewbits::{name}", FunctionalTensorMode, rule, lib=library
    )


def register() -> None:
    _register("_fake_quantize", FakeQuantizeCall, _fake_quantize)
    _register("_quantize", QuantizeCall, _quantize)
    _register("_dequantize", DequantizeCall, _dequantize)
