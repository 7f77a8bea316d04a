"""Brings products to one form before the rewrites, and gives convolutions their layout after."""

import operator
from typing import Any

import torch
from torch.fx import Node

from ..._ops import IN_SCALES
from ..._quant import KEEP_INFINITY, packing_of
from ..._quant.custom_ops import QuantizeCall
from ..._quant.forms import OPERATORS as FORM_OPERATORS
from .editor import Editor
from .nodes import CAST, CLONE, VIEWS, are_equal, aten, first_argument, unrestored, value
from .products import Packed, ProductNode

QUANTIZE = torch.ops.fewbits._quantize.default
# Each of these changes nothing if it keeps the shape.
_SELECTIONS = (*VIEWS, aten.slice.Tensor, aten.expand.default, aten.alias.default)


def normalize(editor: Editor) -> None:
    for step in (
        _take_in_quantizing,
        _take_row_as_bias,
        _skip_views,
        _part_rows,
        _give_channels_last,
    ):
        for each in editor.layers():
            step(editor, each)
    # Each layer may have made its own cast or view of an input that they share.
    known: dict[object, Node] = {}
    for each in editor.layers():
        if isinstance(a := each.operands["a"], Node):
            while a.target in _SELECTIONS and are_equal(value(a).shape, value(a.args[0]).shape):
                a = first_argument(a)
            editor.update(each.changed({"a": known.setdefault(_recipe_of(a), a)}))


def _recipe_of(node: Node) -> object:
    if node.target not in (CAST, CLONE, *VIEWS):
        return node
    return node.target, _recipe_of(first_argument(node)), str((node.args[1:], node.kwargs))


def _take_in_quantizing(editor: Editor, layer: ProductNode) -> None:
    """Turns a `quantize` that only products read into their `in_scheme`."""
    a = layer.operands["a"]
    if not isinstance(a, Packed) or any(x.target is not operator.getitem for x in a.buffers):
        return
    source = first_argument(a.buffers[0])
    if source.target is not QUANTIZE or any(first_argument(x) is not source for x in a.buffers):
        return
    readers = {reader for each in source.users for reader in each.users}
    if not all(reader.target is layer.node.target for reader in readers):
        return
    arguments: Any = source.args
    call = QuantizeCall(*arguments)
    overflow = None if call.overflow == KEEP_INFINITY else call.overflow
    given = dict(zip(IN_SCALES, arguments[5:8], strict=True))
    changed = layer.changed(
        {"a": arguments[0], **given}, in_scheme=call.scheme, in_overflow=overflow
    )
    found = changed.input_quantization
    is_same = a.form.scheme == call.scheme and found.packing.order == a.form.order
    if is_same and found.recipe is call.recipe and are_equal(found.packing.shape, a.packing.shape):
        editor.update(changed)


def _take_row_as_bias(editor: Editor, layer: ProductNode) -> None:
    """torch.addmm gives a layer's bias as C."""
    c, y = layer.operands.get("c"), layer.result
    if layer.is_convolution or "bias" in layer.operands or layer.node.args[6] != 1:
        return
    if isinstance(c, Node) and y and are_equal(value(c).shape, value(y).shape[-1:]):
        editor.update(layer.changed({"c": None, "bias": c}))


def _skip_views(editor: Editor, layer: ProductNode) -> None:
    """Leaves out the views that only join the leading axes for a product, and then part them."""
    a, y = layer.operands["a"], layer.result
    if layer.is_convolution or not (layer.is_bare and isinstance(a, Node) and a.target in VIEWS):
        return
    assert y is not None
    x, (after, *others) = first_argument(a), y.users
    if others or after.target not in VIEWS or value(x).dim() < 2:
        return
    before, bias = value(x).shape, layer.operands.get("bias")
    if not (
        are_equal((*before[:-1], value(y).shape[-1]), value(after).shape)
        and are_equal(before[-1:], value(a).shape[-1:])
        and (bias is None or value(bias).dim() == 1)
        and _takes_any_rows(layer)
    ):
        return
    with editor.before(layer.node):
        editor.replace(after, editor.add(layer.changed({"a": x}))[0])
    editor.erase([after])


def _part_rows(editor: Editor, layer: ProductNode) -> None:
    """Moves the view that parts a training product's rows to its codes, away from its readers."""
    a, y = layer.operands["a"], layer.result
    if not (layer.is_bare and isinstance(a, Packed) and a.buffers[0].target is operator.getitem):
        return
    assert y is not None
    (codes, *scales), (after, *others), old = a.buffers, y.users, a.packing
    if first_argument(codes).target not in FORM_OPERATORS or others or after.target not in VIEWS:
        return
    shape, width = value(after).shape, value(codes).shape[-1]
    if not (
        len(shape) > 2
        and are_equal(shape[-1:], value(y).shape[-1:])
        and isinstance(width, int)
        and old.has_free_rows
    ):
        return
    sizes: Any = after.args[1]
    with editor.before(after):
        parted = editor.call(aten.view.default, codes, [*sizes[:-1], width])
        packing = packing_of(old.scheme, (*shape[:-1], old.shape[-1]), range(len(shape)))
        rows = editor.packed(packing, (parted, *scales), y)
        editor.replace(after, editor.add(layer.changed({"a": rows}))[0])
    editor.erase([after])


def _takes_any_rows(layer: ProductNode) -> bool:
    """Says whether the input's scheme means the same however its leading axes are split."""
    if layer.product.in_scheme is None:
        return True
    scheme = layer.input_quantization.packing.scheme
    given = [layer.operands.get(name) for name in IN_SCALES]
    return (
        scheme.along == -1
        and all(x.block in ("row", "tensor") or isinstance(x.block, int) for x in scheme.levels)
        and not scheme.bias_levels
        and all(value(x).dim() == 0 for x in given if x is not None)
    )


def _give_channels_last(editor: Editor, layer: ProductNode) -> None:
    """A convolution then writes its result as its kernel does, and Inductor reads it so."""
    y = layer.result
    if y is None or getattr(layer.product, "format_follows", None) is None:
        return
    with editor.before(layer.node):
        editor.replace(y, editor.add(layer.changed(format_follows=None))[0])
    editor.erase([y])


def _activations_of(layer: ProductNode) -> dict[str, Node]:
    """Returns the plain tensors of a convolution that may have any strides."""
    if getattr(layer.product, "format_follows", ()) is not None:
        return {}
    return {name: x for name, x in layer.activations.items() if isinstance(x, Node)}


def read_results_directly(editor: Editor) -> None:
    for layer in editor.layers():
        if found := _activations_of(layer):
            editor.update(layer.changed({k: unrestored(x) for k, x in found.items()}))


def put_channels_last(editor: Editor) -> None:
    """Has the kernel that makes a convolution's input, or its residual, write the channels last."""
    for layer in editor.layers():
        shape, moved = value(layer.node)[0].shape, {}
        with editor.before(layer.node):
            for name, x in _activations_of(layer).items():
                if name == "a" or are_equal(value(x).shape, shape):
                    moved[name] = editor.in_order(x, layer.product.kernel_order(len(shape)) or ())
        if moved:
            editor.update(layer.changed(moved))
