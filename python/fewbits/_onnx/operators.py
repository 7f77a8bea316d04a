"""Translates each of our operators, where its arguments are known only at run time.

A quantized tensor is replaced by its float32 values. Each function takes the operator's arguments
by name, and returns what the operator does, which the caller then narrows to the right dtypes.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from .._formats import from_text
from .._ops import Call
from .._quant import Given
from .._quant.custom_ops import recipe_named
from .._quant.prologues import replayed
from .._torch.activations import plain_pooling
from .graphs import Arguments
from .nodes import Nodes
from .products import multiplied, pads, rounded_as
from .rounding import rounded


def given_in(named: Arguments) -> Given:
    seed = 0 if named["seed"] is None else named["seed"]
    return Given(named["scale"], named["zero_point"], named["global_scale"], seed, named["offset"])


def _multiply_fused(nodes: Nodes, named: Arguments) -> list[torch.Tensor]:
    fields = {name: named[name] for name in Call._fields if name in named}
    if named.get("stored_alpha") is not None:
        fields["alpha"] = named["stored_alpha"].float().reshape(())
    fields |= {name: tuple(x) for name, x in fields.items() if isinstance(x, list)}
    return multiplied(nodes, from_text(named["product"]), Call(**fields))


def _by_recipe(nodes: Nodes, named: Arguments) -> torch.Tensor:
    recipe = recipe_named(named["scheme"], named["rounding"], named["overflow"], False)
    return rounded(nodes, named["x"], recipe, given_in(named))


def _by_options(nodes: Nodes, named: Arguments) -> torch.Tensor:
    options = named["rounding"], named["overflow"]
    return rounded_as(nodes, named["x"], named["scheme"], given_in(named), *options)


def _after_prologue(nodes: Nodes, named: Arguments) -> list[torch.Tensor]:
    first, *others = replayed(named["prologue"], (named["x"], *named["inputs"]))
    return [_by_options(nodes, named | {"x": first}), *others]


def _min_max(_: Nodes, named: Arguments) -> torch.Tensor:
    return torch.stack([named["x"].min(), named["x"].max()])


def _pool(_: Nodes, named: Arguments) -> torch.Tensor:
    function, x, divisor = named["function"], named["q"], named["divisor"]
    count = int(function[-2])
    # Torch's exporter does not repeat a list of one size for each axis.
    kernel, stride, padding, dilation = (
        [*named[name]] * (count // len(named[name]))
        for name in ("kernel", "stride", "padding", "dilation")
    )
    options = named["ceil_mode"], named["count_include_pad"], None
    y = plain_pooling(function, [kernel, stride, padding, dilation, *options], x)
    if divisor is None:
        return y
    # ONNX has no divisor. With zeros around x, every window has the same count of elements.
    axes = zip(y.shape[-count:], stride, kernel, padding, x.shape[-count:], strict=True)
    after = [(n - 1) * step + taps - before - size for n, step, taps, before, size in axes]
    y = getattr(F, function)(F.pad(x, pads(padding, after)), kernel, stride)
    return y * (math.prod(kernel) / divisor)


def _interpolate(_: Nodes, named: Arguments) -> torch.Tensor:
    return F.interpolate(named["q"], **{name: x for name, x in named.items() if name != "q"})


TRANSLATIONS: dict[str, Callable[[Nodes, Arguments], Any]] = {
    "multiply": lambda nodes, named: _multiply_fused(nodes, named)[0],
    "multiply_fused": _multiply_fused,
    "_fake_quantize": lambda nodes, named: [_by_recipe(nodes, named)],
    # Its result stands in for the buffers, which only `_assemble` may then read.
    "_quantize": _by_recipe,
    "_assemble": lambda _, named: named["buffers"][0],
    "fake_quantize": _by_options,
    "quantize": _by_options,
    "quantize_after": _after_prologue,
    # A copy keeps its values when the quantized tensor is then written in place.
    "dequantize": lambda _, named: named["q"].clone(),
    "_min_max": _min_max,
    "pool": _pool,
    "pad": lambda _, named: F.pad(named["q"], named["pad"], named["mode"], named["value"]),
    "interpolate": _interpolate,
}
