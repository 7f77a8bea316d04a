"""Folds the steps that scale and shift each channel, as a batch norm's do, into a product.

The new scales and bias are computed at each call, so they follow any change to the norm.
"""

import itertools
from typing import Any

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import is_concrete_int

from ..._formats import F32, changed
from .editor import Editor
from .expressions import keeps_values, why_not_elementwise
from .nodes import CAST, are_equal, aten, value
from .products import Packed, ProductNode

_ADD, _SUBTRACT = aten.add.Tensor, aten.sub.Tensor
_MULTIPLY, _DIVIDE = aten.mul.Tensor, aten.div.Tensor
# So many products keep a GPU busy, while the host prepares the launch that folds the rest.
_HEAD_START = 4
_VIEWS = (aten.view.dtype, aten.view.default, aten.reshape.default, aten.unsqueeze.default)


def fold_channel_steps(editor: Editor) -> None:
    vectors: list[Node] = []
    for layer in editor.layers():
        if layer.is_bare and (chain := _chain_after(layer)):
            vectors += _fold(editor, layer, chain)
    _compute_together(editor, vectors)


def _compute_together(editor: Editor, vectors: list[Node]) -> None:
    """Has one launch work out those that need only the graph's inputs. Each would take its own."""
    if not (products := editor.products()[_HEAD_START:]):
        return
    first, early = products[0], []
    for vector in dict.fromkeys(vectors):
        steps = _steps_from_inputs(vector, first) if vector > first else None
        if steps is not None and all(map(is_concrete_int, value(vector).shape)):
            early.append(vector)
            for step in sorted(steps):
                first.prepend(step)
    if early[2:]:
        readers = [list(vector.users) for vector in early]
        with editor.before(first):
            copies = editor.call_for_list(aten._foreach_mul.Scalar, early, 1)
        for vector, copy, own in zip(early, copies, readers, strict=True):
            for reader in own:
                reader.replace_input_with(vector, copy)


def _steps_from_inputs(vector: Node, first: Node) -> set[Node] | None:
    """Returns the steps after `first` that make the vector, or None unless all may come sooner."""
    steps, pending = set[Node](), [vector]
    while pending:
        if (node := pending.pop()) in steps or node < first:
            continue
        if node.op != "get_attr" and node.target not in _VIEWS and why_not_elementwise(node):
            return None
        steps.add(node)
        pending += node.all_input_nodes
    return steps


def _channel_axis(layer: ProductNode) -> int:
    """It counts from the end."""
    return 1 - value(layer.result).dim() if layer.is_convolution else -1


def _chain_after(layer: ProductNode) -> list[Node]:
    """Returns the result, and then the steps that are worth folding."""
    y, bias = layer.result, layer.operands.get("bias")
    assert y is not None
    axis, chain = _channel_axis(layer), [y]
    if isinstance(bias, Packed) or (bias is not None and not _is_row(bias, y, axis)):
        return []
    while len(chain[-1].users) == 1:
        (node,) = chain[-1].users
        if why_not_elementwise(node) or not are_equal(value(node).shape, value(y).shape):
            break
        other = _other_operand(node, chain[-1])
        if not (keeps_values(node) or (other and _is_by_channel(other, y, axis))):
            break
        chain.append(node)
    while value(chain[-1]).dtype != value(y).dtype:
        chain.pop()
    # One step is as quick in the epilogue, and then needs no kernel to prepare it.
    steps = [x for x in chain[1:] if not keeps_values(x)]
    least = 2 if _has_channel_scales(layer) else 3
    return chain if len(steps) >= least else []


def _is_row(bias: Node, y: Node, axis: int) -> bool:
    return are_equal(value(bias).shape, [value(y).shape[axis]])


def _other_operand(node: Node, x: Node) -> Node | None:
    if node.target not in (_ADD, _SUBTRACT, _MULTIPLY, _DIVIDE) or node.kwargs:
        return None
    first, second = node.args
    other = second if first is x else first if node.target in (_ADD, _MULTIPLY) else None
    return other if isinstance(other, Node) and other is not x else None


def _is_by_channel(vector: Node, y: Node, axis: int) -> bool:
    own = value(vector).shape
    wanted = [value(y).shape[axis] if i == axis else 1 for i in range(-len(own), 0)]
    return len(own) >= -axis and are_equal(own, wanted) and value(vector).is_floating_point()


def _has_channel_scales(layer: ProductNode) -> bool:
    """Says whether a factor for each channel can go into the weight's float32 scales."""
    b, product = layer.operands["b"], layer.product
    if not isinstance(b, Packed):
        return False
    packing, scheme = b.packing, b.packing.scheme
    if not scheme._is_simple or [each.format for each in scheme.levels] != [F32]:
        return False
    if scheme.zero_point == "after":
        return False
    if scheme.block == "tensor":
        return not scheme.zero_point and _output_axis(product) is not None
    axes = range(len(packing.shape))
    return packing.extents == tuple(1 if i == _output_axis(product) else None for i in axes)


def _output_axis(product: Any) -> int | None:
    """Returns the weight's axis that has one index for each channel of the result."""
    if getattr(product, "operator", None) == "dgrad":
        return 1 if product.groups == 1 else None
    return 0 if getattr(product, "b_is_weight", True) else 1


def _fold(editor: Editor, layer: ProductNode, chain: list[Node]) -> list[Node]:
    """Returns the new scales and bias, if the product got any."""
    y, last, call = chain[0], chain[-1], editor.call

    def as_floats(vector: Node) -> Node:
        return call(CAST, call(aten.reshape.default, vector, [-1]), torch.float32)

    with editor.before(last):
        bias = layer.operands.get("bias")
        factor, shift = None, as_floats(bias) if isinstance(bias, Node) else None
        for before, node in itertools.pairwise(chain):
            if (other := _other_operand(node, before)) is None:
                continue
            vector = as_floats(other)
            if node.target in (_ADD, _SUBTRACT):
                vector = vector if node.target is _ADD else call(aten.neg.default, vector)
                shift = call(_ADD, shift, vector) if shift else vector
            else:
                vector = call(aten.reciprocal.default, vector) if node.target is _DIVIDE else vector
                factor = call(_MULTIPLY, factor, vector) if factor else vector
                shift = shift and call(_MULTIPLY, shift, vector)
        made: list[Node | None] = []
        if factor is None or _has_channel_scales(layer):
            b = _scaled(editor, layer, factor) if factor else layer.operands["b"]
            (result,) = editor.add(layer.changed({"b": b, "bias": shift}))
            made = [b.buffers[1] if factor and isinstance(b, Packed) else None, shift]
            layer.notes.fused.append("each channel's factor and shift go into its scale and bias")
        else:
            # The epilogue then takes these two steps.
            (result,) = editor.add(layer.changed({"bias": None}))
            shape = [-1, *[1] * (-1 - _channel_axis(layer))]
            for step, row in ((_MULTIPLY, factor), (_ADD, shift)):
                if row:
                    result = call(step, result, call(aten.reshape.default, row, shape))
            result = call(CAST, result, value(y).dtype)
        editor.replace(last, result)
    editor.erase([last])
    return [x for x in made if x]


def _scaled(editor: Editor, layer: ProductNode, factor: Node) -> Packed:
    b = layer.operands["b"]
    assert isinstance(b, Packed)
    codes, scales, *others = b.buffers
    floats = editor.call(aten.view.dtype, scales, torch.float32)
    scales = editor.call(_MULTIPLY, floats, factor)
    scheme = b.packing.scheme
    if scheme.block == "tensor":
        scheme = changed(scheme, block=f"axis{_output_axis(layer.product)}")
    return Packed(b.form._replace(scheme=str(scheme)), (codes, scales, *others), b.sizes)
