"""Says which of ATen's operators an expression can hold, and evaluates them while one is traced."""

import math
import operator
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch._inductor import config
from torch.fx import Node, map_arg

from ..._expressions import DEFINITIONS, graph_of, traced
from .nodes import (
    CAST,
    CLONE,
    FLOATS,
    RESTORES_STRIDES,
    aten,
    first_argument,
    is_tensor,
    name_of,
    value,
)

_REDUCTIONS = (aten.mean.dim, aten.sum.dim_IntList, aten.amax.default, aten.amin.default)
_VARIANCES = (aten.var.correction, aten.var_mean.correction)
_FILLS = {aten.full.default: 1, aten.scalar_tensor.default: 0}


def may_skip_rounding(node: Node) -> bool:
    """Under this option of Inductor's, a 16-bit value must be rounded as it is in eager code."""
    return not config.emulate_precision_casts or value(node).dtype.itemsize != 2


def keeps_values(node: Node) -> bool:
    """Says whether the node only copies or casts floats, which an expression need not do."""
    return node.target in (CAST, CLONE) and all(
        value(each).dtype in FLOATS for each in (node, first_argument(node))
    )


def why_not_elementwise(node: Node) -> str | None:
    """Returns None for a node that an epilogue can hold."""
    target, name = node.target, name_of(node)
    is_pointwise = torch.Tag.pointwise in getattr(target, "tags", ())
    if not (is_pointwise or target in (CAST, CLONE)) or not is_tensor(node):
        return f"{name} is not elementwise"
    if target not in (CAST, CLONE) and not (name in DEFINITIONS and hasattr(torch, name)):
        return f"an expression has no {name}"
    return _why_not_operands(node) or _why_not_typed(node)


def _why_not_operands(node: Node) -> str | None:
    device = value(node.all_input_nodes[0] if node.target in _VARIANCES else node).device
    for each in node.all_input_nodes:
        if not is_tensor(each):
            return f"{name_of(node)} reads a size or a number that varies"
        if value(each).device != device:
            return f"{name_of(node)} reads a tensor on another device"
        if (reason := _why_not_typed(each, node)) is not None:
            return reason
    return None


def _why_not_typed(node: Node, reader: Node | None = None) -> str | None:
    name, dtype = name_of(reader or node), value(node).dtype
    if dtype not in (*FLOATS, torch.bool):
        return f"{name} works in {dtype}"
    if dtype is torch.bool and name in ("add", "sub", "mul", "maximum", "minimum", "neg"):
        is_all_truths = value(reader or node).dtype is torch.bool
        return f"{name} works in {dtype}" if is_all_truths else None
    return None if may_skip_rounding(node) else "emulate_precision_casts keeps its rounding"


def reduces_rows(node: Node) -> bool:
    """Says whether the node reduces the last axis of floats and keeps it, as a prologue can."""
    if node.target is operator.getitem:
        return first_argument(node).target is aten.var_mean.correction
    if node.target not in (*_REDUCTIONS, *_VARIANCES) or len(node.args) < 2:
        return False
    x, axes = value(node.args[0]), node.args[1]
    keeps = node.kwargs.get("keepdim") or node.args[2:3] == (True,)
    return bool(
        keeps
        and axes in ([-1], [x.dim() - 1])
        and x.dtype in FLOATS
        and node.kwargs.get("dtype") in (None, *FLOATS)
        and may_skip_rounding(first_argument(node))
    )


def _number_in(node: Node, reader: Node) -> float | None:
    """ATen's `where` takes its numbers as tensors."""
    if reader.target is aten.where.self and node.target in _FILLS and node is not reader.args[0]:
        number = node.args[_FILLS[node.target]]
        if isinstance(number, int | float):
            return torch.tensor(number, dtype=value(node).dtype, device="cpu").item()
    return None


def narrowest(node: Node) -> Node:
    """Returns the tensor from which a cast to float32 or a copy was made, since kernels read it."""
    while keeps_values(node):
        source = first_argument(node)
        is_exact = value(node).dtype in (torch.float32, value(source).dtype)
        has_strides = node.target is CAST or node.meta.get(RESTORES_STRIDES)
        if not (is_exact and has_strides):
            break
        node = source
    return node


def inputs_of(region: Sequence[Node], known: Collection[Node] = ()) -> dict[Node, Node]:
    """Maps each tensor that the region reads from outside to the one that a kernel should read."""
    inside = {*region, *known}
    return {
        each: narrowest(each)
        for node in region
        for each in node.all_input_nodes
        if each not in inside and _number_in(each, node) is None
    }


def steps_in(text: str) -> str:
    """Lists an expression's steps for a report."""
    return ", ".join(dict.fromkeys(step.name for step in graph_of(text).steps))


def text_of(function: Any, count: int) -> str | None:
    """Returns None for a function that is too long, or calls a step as no kernel takes it."""
    try:
        return traced(function, count)
    except ValueError:
        return None


def evaluate(result: Node, known: Mapping[Node, Any]) -> Any:
    """Computes a node by torch's functions, from the values that are known."""
    values = dict(known)

    def of(node: Node, reader: Node | None = None) -> Any:
        if reader and node not in values and (number := _number_in(node, reader)) is not None:
            return number
        if node not in values:
            values[node] = _step(node, lambda x: of(x, node), values)
        return values[node]

    return of(result)


def _step(node: Any, of: Any, known: Collection[Node]) -> Any:
    target = node.target
    if keeps_values(node) or target is CLONE:
        return of(node.args[0])
    if target is CAST:
        return of(node.args[0]).to(torch.bool if node.args[1] is torch.bool else torch.float32)
    if target is operator.getitem:
        return of(node.args[0])[node.args[1]]
    if target in _REDUCTIONS:
        return getattr(torch, name_of(node))(of(node.args[0]), -1, True)
    if target in _VARIANCES:
        x, correction = of(node.args[0]), node.kwargs.get("correction")
        variance = torch.var(x, -1, correction=correction, keepdim=True)
        return variance if target is aten.var.correction else (variance, torch.mean(x, -1, True))
    # Inductor has taken these apart, and a kernel has quicker ways to each as a whole.
    for function, pattern in _WHOLE_FUNCTIONS:
        found: list[Node] = []
        if _matches(node, pattern, found, known) and len({*found}) == 1:
            return function(of(found[0]))
    args, kwargs = map_arg((node.args, node.kwargs), of)
    return getattr(torch, name_of(node))(*args, **kwargs)


# A pattern is the name of a step and its arguments. None stands for the function's argument.
_WHOLE_FUNCTIONS = (
    (F.silu, ("div", None, ("add", ("exp", ("neg", None)), 1))),
    (F.silu, ("mul", None, ("sigmoid", None))),
    (F.gelu, ("mul", ("mul", None, 0.5), ("add", ("erf", ("mul", None, math.sqrt(0.5))), 1))),
)


def _matches(node: Any, pattern: Any, found: list[Node], known: Collection[Node]) -> bool:
    if not isinstance(node, Node):
        return isinstance(pattern, int | float) and math.isclose(node, pattern)
    if pattern is None:
        found.append(node)
        return True
    if not isinstance(pattern, tuple) or node in known or node.kwargs:
        return False
    name, *arguments = pattern
    pairs = zip(node.args, arguments, strict=False)
    is_alike = name_of(node) == name and len(node.args) == len(arguments)
    return is_alike and all(_matches(x, own, found, known) for x, own in pairs)
