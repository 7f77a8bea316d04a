"""Keeps NaN and infinity visible through a chain of products that passes codes along.

Integer codes cannot hold NaN, so a layer shows it by the scale of the row or the sample. An
epilogue never sees a whole one. A chain therefore takes the largest magnitude of each row or sample
of the floats that enter it, which is its *peak*. Where floats leave the chain, a peak that is not
finite makes them NaN.
"""

import functools
import math

import torch
from torch.fx import Node

from ..._expressions import Op, lowered
from ..._formats import F32
from ..._quant import PROPAGATE, Packing, has_nan
from .editor import Editor
from .nodes import CAST, SHOWS_NAN, aten, first_argument, value
from .products import OPERATOR, Operand, Packed, ProductNode, readers_of
from .prologues import quantize_input

Peaks = frozenset[Node]
# These can make NaN or infinity of finite numbers, which no peak would show.
_UNBOUNDED = (Op.Sqrt, Op.Log, Op.Log1p, Op.Log2, Op.Power, Op.Exp, Op.Exp2, Op.Expm1)


def _key(x: Operand) -> Node:
    return x if isinstance(x, Node) else x.buffers[0]


class PeakTracker:
    def __init__(self, editor: Editor) -> None:
        self.editor = editor
        # Each of these tensors should be NaN wherever one of its peaks is not finite, but is not.
        self._owed: dict[Node, Peaks] = {}
        # Each of these is finite wherever all its peaks are.
        self._bounds: dict[Node, Peaks] = {}

    def owed_by(self, layer: ProductNode) -> Peaks:
        """Returns the peaks that the layer's results do not show."""
        sources = map(_key, layer.activations.values())
        return frozenset(peak for x in sources for peak in self._owed.get(x, ()))

    def can_bound(self, layer: ProductNode, keeps_nan: bool) -> bool:
        """Says whether peaks can tell of all that is not finite in the layer's result.

        With `keeps_nan`, the result's codes can show NaN, so only infinity could be lost.
        """
        if layer.product.epilogue and not _is_bounded(layer.product.epilogue):
            return False
        packed = [x for x in layer.activations.values() if isinstance(x, Packed)]
        return keeps_nan or all(_key(x) in self._bounds or _marks_rows(x.packing) for x in packed)

    def bound(self, layer: ProductNode, keeps_nan: bool) -> Peaks:
        """Returns the peaks of what the layer reads. It may take its quantizing apart."""
        product, a = layer.product, layer.operands["a"]
        # Quantizing shows infinity as NaN, so its codes or its scales save a pass over the floats.
        shows_input = product.in_overflow == PROPAGATE
        needs_scales = shows_input and not keeps_nan and a not in self._bounds
        if needs_scales and isinstance(a, Node) and _marks_rows(layer.input_quantization.packing):
            layer = self._with_codes_apart(layer, a)
        peaks: set[Node] = set()
        with self.editor.before(layer.node):
            for name, x in layer.activations.items():
                if not (keeps_nan and (isinstance(x, Packed) or (name == "a" and shows_input))):
                    peaks |= self._peaks_of(x, layer)
        return frozenset(peaks)

    def _with_codes_apart(self, layer: ProductNode, a: Node) -> ProductNode:
        twins = [x for x in readers_of(layer, a) if x.input_key == layer.input_key]
        quantize_input(self.editor, twins or [layer], must_be_apart=True)
        layer = ProductNode.of(layer.node)
        if isinstance(packed := layer.operands["a"], Packed):
            self._owed[_key(packed)] = self._owed.get(a, frozenset())
            with self.editor.before(layer.node):
                self._bounds[a] = self._peaks_of(packed, layer)
        return layer

    def _peaks_of(self, x: Operand, layer: ProductNode) -> Peaks:
        if _key(x) not in self._bounds:
            self._bounds[_key(x)] = self._new_peaks(x, layer)
        return self._bounds[_key(x)]

    def _new_peaks(self, x: Operand, layer: ProductNode) -> Peaks:
        call, rank = self.editor.call, value(layer.node)[0].dim()
        if isinstance(x, Packed):
            scales = call(aten.view.dtype, x.buffers[1], torch.float32)
            pairs = zip(x.sizes, x.packing.extents, strict=True)
            grid = [size if extent else 1 for size, extent in pairs]
            return frozenset([call(aten.reshape.default, scales, grid)])
        if not value(x).is_floating_point():
            return frozenset()
        if (source := self._reads_only_codes(x, layer)) is not None:
            return frozenset().union(
                *(self._peaks_of(each, source) for each in source.activations.values())
            )
        for _ in range(rank - value(x).dim()):
            x = call(aten.unsqueeze.default, x, 0)
        axes = list(range(1, rank)) if layer.is_convolution else [-1]
        peak = call(aten.amax.default, call(aten.abs.default, x), axes, True)
        return frozenset([call(CAST, peak, torch.float32)])

    def _reads_only_codes(self, y: Node, reader: ProductNode) -> ProductNode | None:
        """Returns the layer that made y, if its own operands bound y with no pass over floats."""
        if not y.all_input_nodes or first_argument(y).target is not OPERATOR:
            return None
        source = ProductNode.of(first_argument(y))
        is_cheap = all(
            isinstance(x, Packed) or x in self._bounds for x in source.activations.values()
        )
        is_alike = source.is_layer and any(x.node is reader.node for x in readers_of(source, y))
        return source if is_cheap and is_alike and self.can_bound(source, False) else None

    def note_codes(self, codes: Packed, peaks: Peaks, hides_nan: bool) -> None:
        self._owed[_key(codes)] = peaks
        if hides_nan:
            self._bounds[_key(codes)] = frozenset()

    def note_floats(self, y: Node, peaks: Peaks) -> None:
        self._bounds[y] = peaks

    def settle(self, layer: ProductNode, y: Node, owed: Peaks) -> None:
        """Makes a result show what it owes, unless only layers read it, which then owe it too."""
        readers, call = list(y.users), self.editor.call
        if not owed or len(readers_of(layer, y)) == len(readers):
            self._owed[y] = owed
            return
        with self.editor.before(min(readers)):
            peak = functools.reduce(functools.partial(call, aten.maximum.default), sorted(owed))
            like = {"dtype": value(y).dtype, "device": value(y).device}
            one, nan = (call(aten.full.default, [], x, **like) for x in (1.0, math.nan))
            factor = call(aten.where.self, call(aten.lt.Scalar, peak, math.inf), one, nan)
            shown = call(aten.mul.Tensor, y, factor)
        shown.meta[SHOWS_NAN] = True
        for each in readers:
            each.replace_input_with(y, shown)


def _marks_rows(packing: Packing) -> bool:
    """Says whether it shows NaN only by a float32 scale for each row or sample, or for all."""
    scheme = packing.scheme
    return (
        not has_nan(scheme.element)
        and scheme._is_simple
        and [each.format for each in scheme.levels] == [F32]
        and (
            scheme.block in ("axis0", "tensor") or (scheme.block == "row" and packing.has_free_rows)
        )
    )


def _is_bounded(text: str) -> bool:
    steps = lowered(text).instructions
    divisors = [steps[each.operands[1]] for each in steps if each.op is Op.Divide]
    return not any(each.op in _UNBOUNDED for each in steps) and all(
        each.op is Op.Constant and each.constant for each in divisors
    )
