"""Reads the nodes of a graph of ATen operators."""

import operator
import re
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

aten, prims = torch.ops.aten, torch.ops.prims
CAST, CLONE = prims.convert_element_type.default, aten.clone.default
VIEWS = (aten.view.default, aten._unsafe_view.default, aten.reshape.default)
# Kernels evaluate expressions in float32, which holds all of these.
FLOATS = (torch.float32, torch.float16, torch.bfloat16)
# A copy has this in its `meta` if we added it only to give a result its old strides.
RESTORES_STRIDES = "fewbits_restores_strides"
# A step has this if we added it to show the NaN that a chain's codes could not hold.
SHOWS_NAN = "fewbits_shows_nan"


def value(node: Any) -> Any:
    """Returns the fake tensor or the size that a node stands for. A constant stands for itself."""
    return node.meta.get("val") if isinstance(node, Node) else node


def is_tensor(node: object) -> bool:
    return isinstance(node, Node) and isinstance(value(node), torch.Tensor)


def first_argument(node: Node) -> Node:
    found = node.args[0]
    assert isinstance(found, Node)
    return found


def are_equal(first: Sequence[Any], second: Sequence[Any]) -> bool:
    """Says whether two shapes are equal for every input, and adds no guard."""
    return len(first) == len(second) and all(
        statically_known_true(a == b) for a, b in zip(first, second, strict=True)
    )


def unrestored(node: Node) -> Node:
    """Returns the result itself, if the node only gives it other strides."""
    while node.meta.get(RESTORES_STRIDES):
        node = first_argument(node)
    return node


def is_alias(node: Node) -> bool:
    """Says whether the node only views or copies its argument."""
    return getattr(node.target, "is_view", False) or node.target in (CLONE, *VIEWS)


def name_of(node: Node) -> str:
    """Returns what a report calls the step that a node takes."""
    if node.op != "call_function":
        return "the graph's output" if node.op == "output" else "the graph's input"
    if node.target is operator.getitem or node.meta.get(RESTORES_STRIDES):
        return name_of(first_argument(node))
    if node.target is torch.ops.fewbits._product.default:
        return "another product"
    if node.target is torch.ops.fewbits._prologue.default:
        return "another prologue's result"
    target: Any = node.target
    name = getattr(target, "overloadpacket", target).__name__
    return "a cast" if node.target is CAST else name.strip("_").removeprefix("low_memory_")


def layer_of(node: Node) -> str:
    """Returns the name of the module in whose forward the step is taken, if it has one."""
    stack = node.meta.get("nn_module_stack") or node.meta.get("fwd_nn_module_stack")
    if not stack:
        return ""
    path = [*stack.values()][-1][0]
    parts = re.findall(r"\w+", re.sub(r"slice\(.*?\)|^L\['fn'\]|^L\['args'\]\[\d+\]", "", path))
    return ".".join(x for x in parts if x not in ("L", "G", "self", "_modules", "getattr"))
