"""Says what was fused in a graph, why no more was, and which weights it decodes whole."""

import collections
import re
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch.fx import Graph, Node

from .expressions import steps_in
from .nodes import is_alias, layer_of, name_of
from .products import OPERATOR, ProductNode

_WHOLE_WEIGHTS = {
    torch.ops.fewbits._dequantize.default: "decoded",
    torch.ops.fewbits._fake_quantize.default: "rounded",
}


def text_of(graph: Graph, weight_indices: Collection[int], is_backward: bool) -> str:
    """`weight_indices` says which of the graph's inputs are a model's own tensors."""
    inputs = graph.find_nodes(op="placeholder")
    weights = {inputs[index] for index in weight_indices if index < len(inputs)}
    # Layers whose names differ only in their numbers share an entry, if their lines are the same.
    entries = collections.defaultdict(list)
    products = calls = 0
    for node in graph.nodes:
        if node.target is OPERATOR:
            layer = ProductNode.of(node)
            products, calls = products + 1 + len(layer.entries("more_b")), calls + 1
            name, lines = _joined(layer.notes.layers) or layer.product.function, _lines_of(layer)
        elif node.target in _WHOLE_WEIGHTS and _source_of(node) in weights:
            name, verb = layer_of(node) or "the compiled function", _WHOLE_WEIGHTS[node.target]
            readers = ", ".join(dict.fromkeys(map(name_of, _readers_of(node))))
            lines = (f"a whole weight is {verb} at each call, for {readers}",)
        else:
            continue
        entries[re.sub(r"\b\d+\b", "*", name), lines].append(name)
    title = "a backward graph" if is_backward else "a graph"
    text = [f"{title} with {_counted(products, 'product')} in {_counted(calls, 'call')}"]
    for (_, lines), names in entries.items():
        text.append(f"  {_starred(names)}, {len(names)} times" if names[1:] else f"  {names[0]}")
        text += [f"    {line}" for line in lines or ["it has no step beside it to fuse"]]
    return "\n".join(text)


def _starred(names: Sequence[str]) -> str:
    """Writes a star for each number in which the names differ."""
    columns = zip(*(re.split(r"\b(\d+)\b", name) for name in names), strict=True)
    return "".join(each[0] if len({*each}) == 1 else "*" for each in columns)


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def _lines_of(layer: ProductNode) -> tuple[str, ...]:
    notes = layer.notes
    if not layer.is_layer:
        kind = "grouped" if "offsets" in layer.operands else "not a layer's kind of product"
        return (f"not fused: it is {kind}, so it runs as it was called",)
    product, fused = layer.product, [*notes.fused]
    steps = ["a residual" * ("c" in layer.operands), product.activation]
    if steps := [x for x in (*steps, product.epilogue and steps_in(product.epilogue)) if x]:
        fused.append(f"the epilogue has {', '.join(steps)}")
    if schemes := product.out_scheme:
        names = [
            each or "floats" for each in (schemes if isinstance(schemes, tuple) else [schemes])
        ]
        fused.append(f"it writes {' and '.join(names)}")
    return (
        *(f"fused: {line}" for line in fused),
        *[f"not fused before it: {notes.before}"] * bool(notes.before),
        *[f"not fused after it: {notes.after}"] * bool(notes.after),
    )


def _joined(names: Sequence[str]) -> str:
    """Writes the parent that the layers share only once."""
    parents = {name.rpartition(".")[0] for name in names}
    if len(names) == 1 or len(parents) > 1 or "" in parents:
        return ", ".join(filter(None, names))
    return f"{parents.pop()}.{{{', '.join(name.rpartition('.')[2] for name in names)}}}"


def _source_of(node: Node) -> Node:
    found: Any = node.args[0]
    found = found[0] if isinstance(found, list) else found
    return _source_of(found) if is_alias(found) else found


def _readers_of(node: Node) -> list[Node]:
    passes_on = [x for x in node.users if is_alias(x) or name_of(x) == name_of(node)]
    direct = [x for x in node.users if x not in passes_on]
    return direct + [reader for x in passes_on for reader in _readers_of(x)]
