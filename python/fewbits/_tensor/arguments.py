"""Checks the tensors that `quantize` and `fake_quantize` read and write."""

from collections.abc import Mapping

import torch

from .._formats import SchemeLike
from .._quant import (
    Given,
    NumbersLike,
    Recipe,
    checked_numbers,
    checked_offset,
    checked_recipe,
    checked_seed,
    is_float,
)
from .._runtime import check_not_fake, float_tensor
from .tensor import QuantizedTensor, check_writable

# This is how the schemas of our public operators begin.
OPTIONS_SCHEMA = (
    "Tensor x, str scheme, Tensor? scale=None, Tensor? zero_point=None, Tensor? global_scale=None, "
    "str? rounding=None, str? overflow=None, Tensor? seed=None, SymInt offset=0, "
    "int random_bits=32"
)


def checked_call(
    function: str,
    x: torch.Tensor,
    scheme: SchemeLike,
    scale: NumbersLike,
    zero_point: NumbersLike,
    global_scale: NumbersLike,
    rounding: str | None,
    overflow: str | None,
    seed: int | torch.Tensor | None,
    offset: int,
    random_bits: int,
    *,
    keeps_graph: bool = False,
) -> tuple[Recipe, Given]:
    """Checks the arguments of `function`, which is "quantize" or "fake_quantize".

    The call may be traced. The given tensors are detached, unless `keeps_graph` is set.
    """
    device = plain(x, function).device
    check_not_fake(
        function, x, scale=scale, zero_point=zero_point, global_scale=global_scale, seed=seed
    )
    scheme, given = checked_numbers(
        function, scheme, scale, zero_point, global_scale, overflow, device, keeps_graph
    )
    recipe = checked_recipe(
        function, scheme, rounding, overflow, random_bits, given.scale is not None
    )
    offset = checked_offset(function, offset)
    seed = checked_seed(function, seed, device) if recipe.rounding == "stochastic" else 0
    return recipe, Given(given.scale, given.zero_point, given.global_scale, seed, offset)


def plain(x: torch.Tensor, function: str) -> torch.Tensor:
    if isinstance(x, QuantizedTensor):
        raise TypeError(f"{function}: x is quantized already: call .dequantize() first")
    return float_tensor(x, f"{function}: x")


def check_packed_out(x: torch.Tensor, recipe: Recipe, given: Given, out: object) -> QuantizedTensor:
    """Checks that quantize may write its result to `out`, and returns that."""
    if not isinstance(out, QuantizedTensor):
        raise TypeError(f"quantize: out must be a QuantizedTensor, not {type(out).__name__}")
    packing, shape, has_floats = out._packing, tuple(x.shape), is_float(given.zero_point)
    wanted = (recipe.scheme, shape, x.device, has_floats)
    if (packing.scheme, packing.shape, out._codes.device, packing.float_zero_points) != wanted:
        raise ValueError(
            f"quantize: out is {out!r}, but the result is {recipe.scheme} with the shape "
            f"{shape} on {x.device}{', with float zero points' * has_floats}"
        )
    check_not_fake("quantize", x, out=out._codes)
    check_writable(out, "quantize")
    return out


def refuse_gradients(function: str, arguments: Mapping[str, object]) -> None:
    """Refuses those arguments of a call with `out` that need a gradient."""
    for name, each in arguments.items():
        if isinstance(each, torch.Tensor) and each.requires_grad and torch.is_grad_enabled():
            raise ValueError(f"{function}: out= records no gradient, but {name} requires one")
