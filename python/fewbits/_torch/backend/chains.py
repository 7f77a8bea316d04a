"""Has a product write the codes that the next one reads, so that a chain stays quantized."""

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch._inductor import inductor_prims
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import is_concrete_int

from ..._expressions import replay, traced
from ..._formats import Scheme, changed
from ..._ops import IN_SCALES, OUT_SCALES, Outline, Output, Quantization, is_encoded
from ..._quant import PROPAGATE, has_nan, packing_of
from ..._quant.activations import is_activation
from .editor import Editor, has_known_size
from .expressions import may_skip_rounding
from .forms import read_results_directly
from .nodes import RESTORES_STRIDES, first_argument, value
from .peaks import PeakTracker
from .products import Packed, ProductNode, readers_of, scheme_of

_MAX_POOL = inductor_prims._low_memory_max_pool_with_offsets


class _Link(NamedTuple):
    """Says how a layer's result reaches the next layers as codes."""

    tip: Node  # The readers read this, which is the result or its max pooling.
    quantization: Quantization
    scales: dict[str, Any]
    # For each reader, this names the operands that take the codes.
    takers: dict[Node, list[str]]
    keeps_floats: bool
    needs_peaks: bool


def link_products(editor: Editor, quantized_residuals: bool) -> None:
    read_results_directly(editor)
    tracker = PeakTracker(editor)
    for layer in editor.layers():
        owed, results = tracker.owed_by(layer), list(layer.outputs.values())
        if link := _link_from(layer, tracker, quantized_residuals):
            keeps_nan = has_nan(link.quantization.packing.scheme.element)
            peaks = tracker.bound(layer, keeps_nan) if link.needs_peaks else frozenset()
            layer = ProductNode.of(layer.node)
            codes, results = _write_codes(editor, layer, link)
            hides_nan = link.needs_peaks and not keeps_nan
            tracker.note_codes(codes, owed | peaks, hides_nan)
            for y in results if hides_nan else ():
                tracker.note_floats(y, peaks)
        for y in results:
            tracker.settle(layer, y, owed)


def _pooled(y: Node) -> Node | None:
    """Returns the maxima, if only a max pooling reads y. Rounding keeps the order of values."""
    (reader, *others) = y.users
    if others or not reader.users:
        return None
    if reader.meta.get(RESTORES_STRIDES):
        return _pooled(reader)
    (maxima, *others) = reader.users
    windows: Any = reader.args[1:5]
    is_pooling = reader.target is _MAX_POOL and all(
        [type(x) for x in each] == [int] * (value(y).dim() - 2) for each in windows
    )
    is_maxima = maxima.target is operator.getitem and maxima.args[1] == 0
    if others or not (is_pooling and is_maxima):
        return None
    # We work out sizes that vary only where they are rounded down.
    is_fixed = all(map(is_concrete_int, value(maxima).shape[2:]))
    return maxima if is_fixed or not reader.args[5] else None


def _link_from(layer: ProductNode, tracker: PeakTracker, takes_residuals: bool) -> _Link | None:
    y = layer.result
    if y is None or layer.product.returns_tuple:
        return None
    tip = (layer.is_convolution and _pooled(y)) or y
    readers = readers_of(layer, tip)
    linked = [x for x in readers if x.operands["a"] is tip and x.product.in_scheme]
    if not linked:
        return None
    first = linked[0]
    takers: dict[Node, list[str]] = {each.node: [] for each in readers} | {
        each.node: ["a"] for each in linked if each.input_key == first.input_key
    }
    keeps_floats = len(readers) < len(tip.users)
    for each in readers:
        names = [name for name, x in each.operands.items() if x is tip]
        takers[each.node] += [name for name in names if name != "a" and takes_residuals]
        keeps_floats |= len(takers[each.node]) < len(names)
    found = _quantization_for(layer, first)
    if isinstance(found, Quantization):
        scheme = found.packing.scheme
        needs_peaks = first.product.in_overflow == PROPAGATE and not found.reads_values
        if tip is not y and not is_activation(scheme):
            found = f"the pooling between them cannot work on {scheme}"
        elif tip is not y and keeps_floats:
            found = "other steps read the pooled floats"
            found += " (for a residual, see fewbits.quantized_residuals)" * (not takes_residuals)
        elif needs_peaks and not tracker.can_bound(layer, has_nan(scheme.element)):
            found = "NaN or infinity in its result could go unseen"
        else:
            scales = dict(zip(OUT_SCALES, map(first.operands.get, IN_SCALES), strict=True))
            return _Link(tip, found, scales, takers, keeps_floats, needs_peaks)
    for each in linked:
        each.notes.before = f"the product before it writes floats, since {found}"
    return None


def _quantization_for(layer: ProductNode, reader: ProductNode) -> Quantization | str:
    """Returns how the layer's kernel would quantize its result for a reader, or why it cannot."""
    y, scheme = value(layer.result), reader.input_quantization.packing.scheme
    given = [x for name in IN_SCALES if isinstance(x := reader.operands.get(name), Node)]
    if any(value(x).dim() or x > layer.node for x in given):
        return "its scales are not single numbers that are known beforehand"
    if "in_scale" in reader.operands and scheme._is_simple and not scheme.global_scale:
        scheme = changed(scheme, block="tensor", along=-1)
    order = layer.product.kernel_order(y.dim()) or tuple(range(y.dim()))
    found = reader.quantization(y, str(scheme), None).in_order(order)
    outline = Outline(tuple(y.shape), order, y.dtype, y.device, found)
    derives = Output.could_derive(layer.product, outline)
    if not ((derives or is_encoded(layer.product, outline)) and has_known_size(found.packing)):
        return f"the scales of {scheme} span more than a tile"
    if derives and y.is_cpu:
        return "only a GPU's kernels derive the scales of blocks"
    if reader.product.in_overflow not in (None, PROPAGATE, "saturate" if derives else None):
        return f"its overflow is {reader.product.in_overflow!r}"
    if not may_skip_rounding(layer.outputs[0]):
        return "emulate_precision_casts keeps the rounding between them"
    if not _is_as_quick_exactly(layer):
        return "it could then not round its operands, and would be slower"
    return found


def _is_as_quick_exactly(layer: ProductNode) -> bool:
    """With a quantized result, a kernel may not round its operands to 16 bits."""

    def run_of(scheme: Scheme) -> int | None:
        run = scheme.block[-1] if isinstance(scheme.block, tuple) else scheme.block
        return run if isinstance(run, int) else None

    weight, a = scheme_of(layer.operands["b"]), layer.operands["a"]
    input = layer.input_quantization.packing.scheme if layer.product.in_scheme else scheme_of(a)
    if weight is None or run_of(weight) is None:
        return True
    return input is not None and (input.element, run_of(input)) == (weight.element, run_of(weight))


def _write_codes(editor: Editor, layer: ProductNode, link: _Link) -> tuple[Packed, list[Node]]:
    """Returns the codes, and the result in floats if anything still reads that."""
    y, scheme = layer.outputs[0], str(link.quantization.packing.scheme)
    writer = layer.changed(link.scales, out_scheme=scheme)
    if link.keeps_floats:
        writer = writer.changed(epilogue=_twice(layer), out_scheme=(scheme, None))
    with editor.before(layer.node):
        outputs = editor.add(writer)
        floats = [outputs.pop()] if link.keeps_floats else []
        codes = editor.packed(link.quantization.packing, outputs, y)
    if link.tip is not y:
        codes = _pool_codes(editor, codes, link.tip)
        layer.notes.fused.append("the max pooling after it works on the codes")
    for node, names in link.takers.items():
        reader = ProductNode.of(node)
        reader = reader.reading(codes) if "a" in names else reader
        editor.update(reader.changed(dict.fromkeys(names, codes)))
        reader.notes.fused += [f"it reads its residual in {scheme}"] * bool({*names} - {"a"})
    if floats:
        editor.replace(y, floats[0])
    editor.erase([y])
    layer.notes.after = ""
    return codes, floats


def _pool_codes(editor: Editor, x: Packed, maxima: Node) -> Packed:
    windows: Any = first_argument(maxima).args[1:5]
    old = x.packing
    packing = packing_of(old.scheme, value(maxima).shape, old.order, old.float_zero_points)
    with editor.before(maxima):
        sizes: list[int | Node] = []
        for size, pooled, taps, stride, padding, dilation in zip(
            x.sizes[2:], packing.shape[2:], *windows, strict=True
        ):
            if is_concrete_int(pooled):
                sizes.append(int(pooled))
            else:
                room = editor.call(operator.add, size, 2 * padding - dilation * (taps - 1) - 1)
                sizes.append(
                    editor.call(operator.add, editor.call(operator.floordiv, room, stride), 1)
                )
        described = list(x.buffers), str(old.scheme), list(old.order), sizes
        codes = editor.call(torch.ops.fewbits._pool.default, *described, *windows, None, False, 0)
        return editor.packed(packing, [codes, *x.buffers[1:]], maxima)


def _twice(layer: ProductNode) -> str:
    """Returns an epilogue that gives the layer's result two times."""
    text = layer.product.epilogue

    def epilogue(*arguments: Any) -> Sequence[Any]:
        return (*(replay(text, arguments) if text else arguments),) * 2

    return traced(epilogue, layer.argument_count)
