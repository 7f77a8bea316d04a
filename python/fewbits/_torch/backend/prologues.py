"""Quantizes each input once, in the kernel that computes it wherever a prologue can."""

import collections
import heapq
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from ..._formats import channel_axis
from ..._native.quant import LONGEST_REDUCED_ROW, MOST_PROLOGUE_ARGUMENTS
from ..._ops import IN_SCALES, Quantization
from ..._quant import packing_of
from . import expressions
from .editor import Editor, has_known_size
from .expressions import keeps_values, reduces_rows, why_not_elementwise
from .forms import QUANTIZE
from .nodes import FLOATS, are_equal, first_argument, is_alias, name_of, value
from .products import Packed, ProductNode

_PROLOGUE = torch.ops.fewbits._prologue.default
_MOST_STEPS = 64


def measures_rows_on_a_gpu(layer: ProductNode) -> bool:
    """Such an input needs a pass of its own anyway, in which the steps before it cost nothing.

    In an epilogue they would leave the tensor cores idle.
    """
    if not layer.product.in_scheme or layer.is_convolution or value(layer.operands["a"]).is_cpu:
        return False
    found = layer.input_quantization
    return found.reads_values and found.packing.scheme.block == "row"


def fuse_producers(editor: Editor, only: Callable[[ProductNode], bool] | None = None) -> None:
    groups = collections.defaultdict(list)
    for layer in filter(only, editor.layers()):
        if layer.product.in_scheme:
            groups[layer.input_key].append(layer.node)
        elif isinstance(layer.operands["a"], Node):
            layer.notes.before = "its input is not quantized, so it has no prologue"
    for nodes in groups.values():
        quantize_input(editor, [ProductNode.of(node) for node in nodes], len(nodes) > 1)


def quantize_input(editor: Editor, layers: Sequence[ProductNode], must_be_apart: bool) -> None:
    """Takes the quantizing out of layers that share it, for a prologue or if it must be apart."""
    first = layers[0]
    x, found = first.operands["a"], first.input_quantization
    assert isinstance(x, Node)
    # A convolution pads quickly only if it knows that all samples have one zero point.
    if not has_known_size(found.packing) or (
        first.is_convolution and "in_zero_point" in first.operands
    ):
        return
    outcome = _why_no_prologue(first, found) or _after_prologue(editor, first, x, found)
    for each in layers:
        each.notes.before = (each.notes.before or outcome) if isinstance(outcome, str) else ""
    if isinstance(outcome, str):
        if not must_be_apart:
            return
        outcome = _quantized(editor, first, x)
    for each in layers:
        if layers[1:]:
            each.notes.fused.append(f"its input is quantized once for {len(layers)} calls")
        editor.update(ProductNode.of(each.node).reading(outcome))


def _options_of(layer: ProductNode, found: Quantization) -> tuple[Any, ...]:
    """Returns the arguments that follow x in each of the quantizing operators."""
    recipe, scales = found.recipe, [layer.operands.get(name) for name in IN_SCALES]
    return str(recipe.scheme), recipe.rounding, recipe.overflow, False, *scales, None, 0


def _quantized(editor: Editor, layer: ProductNode, x: Node) -> Packed:
    with editor.before(layer.node):
        if order := layer.product.kernel_order(value(x).dim()):
            x = editor.in_order(x, order)
        found = layer.changed({"a": x}).input_quantization
        options = *_options_of(layer, found), list(found.packing.order)
        return editor.packed(found.packing, editor.call_for_list(QUANTIZE, x, *options), x)


def _why_no_prologue(layer: ProductNode, found: Quantization) -> str | None:
    scheme, length = found.packing.scheme, found.packing.shape[-1]
    if layer.is_convolution:
        return "no product makes its input, and a convolution has no prologue"
    spans_rows = scheme.block == "tensor" or channel_axis(scheme.block) is not None
    if (
        not scheme._is_elementwise
        or (spans_rows and found.reads_values)
        or (scheme.global_scale and found.given.global_scale is None)
        or scheme._has_tiles
        or scheme.along != -1
    ):
        return f"a prologue would not save {scheme} a pass"
    if not statically_known_true((length % 16 == 0) & (length <= LONGEST_REDUCED_ROW)):
        return "a prologue needs rows of a multiple of 16 elements"
    return None


def _after_prologue(
    editor: Editor, layer: ProductNode, root: Node, found: Quantization
) -> Packed | str:
    """Returns the quantized input, or else says why it has no prologue."""
    region = _region_before(root)
    if all(map(keeps_values, region)):
        source = region[0].all_input_nodes[0] if region else root
        while is_alias(source):
            source = first_argument(source)
            if not (is_alias(source) or why_not_elementwise(source)):
                return f"a view lies between it and {name_of(source)}"
        return f"it reads {name_of(source)}, which a prologue cannot hold"
    sources, like = expressions.inputs_of(region), value(root)
    inputs = list(dict.fromkeys(sources.values()))
    # Whatever else reads the input gets it as a second result, which has the dtype of x.
    key = layer.input_key
    is_read = any(
        each.target is not layer.node.target or _reads_floats(ProductNode.of(each), key)
        for each in root.users
    )
    dtypes = [like.dtype] if is_read else FLOATS
    whole = [
        x for x in inputs if are_equal(value(x).shape, like.shape) and value(x).dtype in dtypes
    ]
    if not whole:
        return "none of the tensors that its input is made of has the same shape and type"
    inputs.insert(0, inputs.pop(inputs.index(whole[0])))

    def prologue(*arguments: Any) -> Any:
        values = {x: arguments[inputs.index(source)] for x, source in sources.items()}
        result = expressions.evaluate(root, values)
        return (result, result) if is_read else result

    text = len(inputs) <= MOST_PROLOGUE_ARGUMENTS and expressions.text_of(prologue, len(inputs))
    if not text:
        return "the steps before it do not fit an expression"
    # The scales are there before the first product, but the other readers may come sooner.
    place = min(root.users)
    if any(x > place for name in IN_SCALES if isinstance(x := layer.operands.get(name), Node)):
        return "its input is read before its scales are known"
    layer.notes.fused.append(f"the prologue has {expressions.steps_in(text)}")
    scheme, rank = found.packing.scheme, like.dim()
    packing = packing_of(scheme, like.shape, range(rank), found.packing.float_zero_points)
    with editor.before(place):
        options = *_options_of(layer, found), text, inputs[1:], None, False
        _, *outputs = editor.call_for_list(_PROLOGUE, inputs[0], *options)
        packed = editor.packed(packing, outputs[is_read:], root)
        if is_read:
            editor.replace(root, outputs[0])
    editor.erase([root])
    return packed


def _reads_floats(layer: ProductNode, key: tuple[object, ...]) -> bool:
    others = [x for name, x in layer.operands.items() if name != "a"]
    return not layer.is_layer or layer.input_key != key or any(x is key[0] for x in others)


def _region_before(root: Node) -> list[Node]:
    """Returns the root and the steps that serve only it, in the graph's order."""
    shape, inside = value(root).shape, set[Node]()
    pending = [_Latest(root)]
    while pending and len(inside) < _MOST_STEPS:
        node = heapq.heappop(pending).node
        if node in inside or not (node is root or node.users.keys() <= inside):
            continue
        if _works_on_rows(node, shape):
            inside.add(node)
            for each in node.all_input_nodes:
                heapq.heappush(pending, _Latest(each))
    # One result of var_mean may be read outside, and then neither is computed here.
    parts = [x for x in inside if isinstance(value(x.all_input_nodes[0]), tuple | list)]
    return sorted(inside - {x for x in parts if x.all_input_nodes[0] not in inside})


class _Latest:
    """Puts the later of two nodes first in a heap."""

    def __init__(self, node: Node) -> None:
        self.node = node

    def __lt__(self, other: "_Latest") -> bool:
        return self.node > other.node


def _works_on_rows(node: Node, shape: Sequence[Any]) -> bool:
    if reduces_rows(node):
        x = value(node.args[0])
        return not isinstance(x, torch.Tensor) or are_equal(x.shape, shape)
    if why_not_elementwise(node):
        return False
    # A step on one row, such as 1 + gain, is cheaper again for each row than as a kernel.
    own = value(node).shape
    return any(are_equal(own, each) for each in (shape, (*shape[:-1], 1), shape[-1:]))
