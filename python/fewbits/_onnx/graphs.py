"""Reads the nodes of an exported graph."""

import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch.fx import GraphModule, Node

from .._formats import from_text
from .._tensor import QuantizedTensor

# These are an operator's arguments by name, so they can have any type.
Arguments = dict[str, Any]


def nodes_of(module: GraphModule) -> Iterator[Node]:
    """Yields the nodes in the order in which they run, with those of subgraphs."""
    for node in module.graph.nodes:
        if node.op == "get_attr":
            inner = operator.attrgetter(node.target)(module)
            yield from nodes_of(inner) if isinstance(inner, GraphModule) else ()
        yield node


def name_of(node: Node) -> str | None:
    """Returns the name of the node's operator, if that is ours."""
    if isinstance(node.target, torch._ops.OpOverload) and node.target.namespace == "fewbits":
        return node.target._opname
    return None


def is_quantized(node: Node) -> bool:
    return isinstance(node.meta.get("val"), QuantizedTensor)


def arguments_of(node: Any) -> Arguments:
    defaults = {each.name: each.default_value for each in node.target._schema.arguments}
    return defaults | dict(zip(defaults, node.args, strict=False)) | node.kwargs


def layer_of(node: Node) -> str:
    stack = list((node.meta.get("nn_module_stack") or {}).values())
    return stack[-1][0] if stack else ""


def is_linear_weight(x: Node) -> bool:
    """Says whether the graph only ever multiplies by the transpose of x."""

    def takes_it_so(user: Node) -> bool:
        if user.target is operator.getitem:
            return is_linear_weight(user)
        if user.target is torch.ops.aten.linear.default:
            return user.args[1] is x
        if name_of(user) not in ("multiply", "multiply_fused"):
            return False
        named = arguments_of(user)
        is_linear = getattr(from_text(named["product"]), "b_is_weight", False)
        return is_linear and x in (named["b"], *named.get("more_b", ()))

    return all(map(takes_it_so, x.users))
