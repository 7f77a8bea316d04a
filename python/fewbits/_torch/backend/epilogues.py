"""Joins the products that share an input, and moves what reads their results into epilogues."""

import collections
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from ..._expressions import replay
from ..._native.gemm_call import MOST_ARGUMENTS, MOST_RESULTS
from . import expressions
from .editor import Editor
from .expressions import keeps_values, may_skip_rounding, why_not_elementwise
from .nodes import FLOATS, SHOWS_NAN, are_equal, aten, name_of, unrestored, value
from .products import OPERATOR, Operand, Packed, ProductNode, scheme_of

_MOST_STEPS = 64
# Combining products saves a launch, but costs an H100 more than that on a Llama's long prompt.
_MOST_COMBINED_ROWS = 256


def join_siblings(editor: Editor) -> None:
    groups = collections.defaultdict(list)
    for layer in editor.layers():
        if layer.is_bare and not layer.is_convolution:
            b = layer.operands["b"]
            kind = scheme_of(b), b.form.order if isinstance(b, Packed) else value(b).dtype
            key = layer.input_key, layer.product.text, kind, layer.node.args[4:]
            groups[key].append(layer.node)
    for nodes in groups.values():
        while nodes:
            # The others move up to the first, so what they read must be there by then.
            first, *rest = nodes
            others = [x for x in rest if all(map(first.__gt__, _weights_of(x)))][: MOST_RESULTS - 1]
            nodes = [x for x in rest if x not in others]
            if others:
                _join(editor, [ProductNode.of(x) for x in (first, *others)])


def _weights_of(node: Node) -> list[Node]:
    return [x for x in node.all_input_nodes if x.op != "get_attr"]


def _join(editor: Editor, layers: Sequence[ProductNode]) -> None:
    first, *others = layers
    operands: dict[str, Operand | None] = {}
    for index, each in enumerate(others):
        operands[f"more_b.{index}"] = each.operands["b"]
        operands[f"more_biases.{index}"] = each.operands.get("bias")
        first.notes.layers += each.notes.layers
        for constant in each.node.all_input_nodes:
            if constant.op == "get_attr" and constant > first.node:
                first.node.prepend(constant)
    first.notes.fused.append(f"{len(layers)} products share their input and one call")
    results = [each.outputs[0] for each in layers]
    with editor.before(first.node):
        for old, new in zip(results, editor.add(first.changed(operands)), strict=True):
            editor.replace(old, new)
    editor.erase(results)


def fuse_consumers(editor: Editor) -> None:
    for layer in editor.layers():
        seeds = [y for _, y in sorted(layer.outputs.items())]
        if layer.product.quantizes or len(seeds) < len(value(layer.node)):
            continue
        if seeds[1:] and layer.product.epilogue:
            layer.notes.after = "its epilogue has several results"
        elif not all(are_equal(value(y).shape, value(seeds[0]).shape) for y in seeds):
            layer.notes.after = "an epilogue needs products of one shape"
        elif seeds[1:] and _has_many_rows_on_a_gpu(value(seeds[0])):
            layer.notes.after = "with many rows, the products are quicker side by side"
        else:
            regions, reason = _regions_after(seeds, layer.is_convolution)
            layer.notes.after = layer.notes.after or reason
            for region in reversed(regions):
                if _fuse(editor, layer, seeds, region):
                    break
                layer.notes.after = f"{name_of(region[-1])} does not fit an expression"


def _has_many_rows_on_a_gpu(y: torch.Tensor) -> bool:
    is_few = statically_known_true(math.prod(y.shape[:-1]) <= _MOST_COMBINED_ROWS)
    return not (y.is_cpu or is_few)


def _regions_after(seeds: Sequence[Node], is_convolution: bool) -> tuple[list[list[Node]], str]:
    """Returns the runs of steps that end in one tensor, the longest last, and why that ends."""
    like, region, regions, inside = value(seeds[0]), list[Node](), [], {*seeds}
    while True:
        readers = {reader for node in inside for reader in node.users} - inside
        # Steps are taken in the graph's order, so no input from outside can depend on the region.
        node = min(readers)
        reason = why_not_elementwise(node)
        if not reason and not are_equal(value(node).shape, like.shape):
            reason = f"{name_of(node)} has a larger shape"
        if (
            not reason
            and is_convolution
            and not all(_is_in_place(x, like) for x in node.all_input_nodes)
        ):
            reason = f"{name_of(node)} reads a tensor that a convolution would have to spread out"
        if reason or len(region) == _MOST_STEPS:
            break
        region.append(node)
        is_all_read = all(each.users.keys() <= {*inside, node} for each in inside)
        inside.add(node)
        # Kernels are slower with a wider result, since they then round no operand.
        dtype = value(node).dtype
        is_narrow = dtype in FLOATS and dtype.itemsize <= like.dtype.itemsize
        if is_all_read and is_narrow and not all(map(keeps_values, region)):
            regions.append([*region])
    taken = len(regions[-1]) if regions else 0
    if left := [x for x in region[taken:] if not keeps_values(x)]:
        if value(left[0]).dtype.itemsize > like.dtype.itemsize and len(left) == 1:
            return regions, f"{name_of(left[0])} has a wider type than the product"
        return regions, f"{name_of(left[0])} and other steps read the result, so it must be stored"
    if node.meta.get(SHOWS_NAN):
        return regions, "the chain ends here, with a pass that shows any NaN that entered it"
    is_end = node.op == "output" or node.target is OPERATOR
    return regions, "" if is_end else reason or "an epilogue holds no more steps"


def _is_in_place(x: Node, result: torch.Tensor) -> bool:
    """A convolution reads a tensor as it is if it has each pixel, or is the same for all."""
    shape = (*[1] * (result.dim() - value(x).dim()), *value(x).shape)
    pixels = shape[:1] + shape[2:]
    return are_equal(shape, result.shape) or are_equal(pixels, [1] * len(pixels))


def _fuse(editor: Editor, layer: ProductNode, seeds: Sequence[Node], region: list[Node]) -> bool:
    last = region[-1]
    changes: dict[str, Operand | None] = {}
    if layer.is_bare and layer.node.args[6] == 1 and (found := _residual_in(seeds[0], region)):
        # Kernels have a quicker way to add C than to read an epilogue's input.
        add, changes["c"] = found
        seeds, region = [add], region[region.index(add) + 1 :]
    text = own_text = layer.product.epilogue
    if not all(map(keeps_values, region)):
        sources = expressions.inputs_of(region, seeds)
        inputs = list(dict.fromkeys(sources.values()))
        known = layer.argument_count

        def epilogue(*arguments: Any) -> Any:
            results = replay(own_text, arguments[:known]) if own_text else arguments[:known]
            values = {x: arguments[known + inputs.index(source)] for x, source in sources.items()}
            return expressions.evaluate(last, values | dict(zip(seeds, results, strict=True)))

        count = known + len(inputs)
        if count > MOST_ARGUMENTS or not (text := expressions.text_of(epilogue, count)):
            return False
        first = len(layer.entries("inputs"))
        changes |= {f"inputs.{index}": x for index, x in enumerate(inputs, first)}
    fused = layer.changed(changes, epilogue=text, out_dtype=value(last).dtype)
    if layer.is_convolution:
        fused = fused.changed(format_follows=None)
    with editor.before(last):
        editor.replace(last, editor.add(fused)[0])
    editor.erase([last])
    return True


def _residual_in(y: Node, region: Sequence[Node]) -> tuple[Node, Node] | None:
    """Returns the step that first adds a tensor to the result, if it is one, and that tensor."""
    for node in region:
        if [*y.users] != [node] or not may_skip_rounding(y):
            return None
        if not keeps_values(node):
            others = [x for x in node.all_input_nodes if x is not y]
            if node.target is not aten.add.Tensor or node.kwargs or len(others) != 1:
                return None
            c = unrestored(expressions.narrowest(others[0]))
            return (node, c) if value(c).dtype in FLOATS else None
        y = node
    return None
