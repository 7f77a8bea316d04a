"""Scales a product's int32 bias to floats, since ONNX's Conv and MatMul take no other."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node

from .._formats import F32, from_text
from .._ops import Call
from ..gemm._bias import scaled_bias
from . import weights
from .constants import Constants
from .elements import Inexpressible
from .graphs import arguments_of, is_quantized, name_of
from .nodes import Nodes

# These operators choose their result's scale, and take it as this argument.
_SCALE_ARGUMENTS = {
    **dict.fromkeys(("_quantize", "quantize", "quantize_after"), "scale"),
    **dict.fromkeys(("multiply", "multiply_fused"), "out_scale"),
}


def float_bias(
    node: Node, b: Node, bias: Node | None, nodes: Nodes, constants: Constants, key: str
) -> Node | None:
    """Returns the bias of one of a product's weights. An int32 one gets a node that scales it."""
    named = arguments_of(node)
    product = from_text(named["product"])
    if bias is None or bias.meta["val"].dtype is not torch.int32 or product.kinds:
        return bias
    if b not in constants:
        raise Inexpressible("an int32 bias needs a weight that is not computed from the input")
    # With these ones, the result is the weight's scale for each output channel.
    weight = constants.value(b)
    ones = torch.ones(bias.meta["val"].shape, dtype=torch.int32, device=weight.device)
    call = Call(weight, weight, None, ones, in_scale=1.0)
    units = scaled_bias(product.function, call, product.channel_axes(weight.shape))
    of_weight = weights.plain(nodes, f"{key}.bias_units", units)
    of_input = named["in_scale"] or _scale_of(named["a"])
    with node.graph.inserting_before(node):
        scaled = node.graph.call_function(_scaling(of_weight), (bias, of_input))
    scaled.meta = node.meta | {"val": None}
    return scaled


def _scaling(of_weight: weights.Tracer) -> Callable[..., torch.Tensor]:
    def scaled(bias: torch.Tensor, of_input: torch.Tensor | None) -> torch.Tensor:
        units = of_weight().double()
        if of_input is not None:
            units = units * of_input.float().double().reshape(())
        return (bias.double() * units).float()

    return scaled


def _scale_of(x: Node) -> Node | None:
    """Returns the scale that a quantized tensor was given, or None if its scheme has none."""
    scheme = x.meta["val"].scheme
    if scheme.block is None:
        return None
    source: Any = x
    while scheme.scale_format == F32 and not scheme.global_scale and isinstance(source, Node):
        name = name_of(source)
        if name in _SCALE_ARGUMENTS:
            if (scale := arguments_of(source)[_SCALE_ARGUMENTS[name]]) is not None:
                return scale
            break
        if name == "_assemble":
            source = source.all_input_nodes[0]
        elif source.args and (is_quantized(source) or source.target is operator.getitem):
            # ReLU, pooling, padding and views keep the scale of their first argument.
            source = source.args[0]
        else:
            break
    raise Inexpressible(
        "an int32 bias needs an input whose float32 scale was given, as scale, in_scale or "
        "out_scale, and that has not been joined to another since"
    )
