"""Views the gate's and the up projection's halves of a stacked weight, with no copy.

A packed tensor has views only along its outermost axis. So the E matrices are taken as 2E of half
the height. Without the last, every second one is a gate. Without the first, the same places hold
the up projections. The groups in between get no rows.

    matrices   g0 u0 g1 u1 g2 u2
    gates      g0 u0 g1 u1 g2
    ups        u0 g1 u1 g2 u2
    rows       e0 -- e1 -- e2
"""

import weakref

import torch

from ...._quant import Buffers
from ...._tensor import QuantizedTensor, structure
from ...._tensor.contents import Contents
from ...._tensor.tensor import NeedsValues

Halves = tuple[QuantizedTensor, QuantizedTensor]

# An entry goes when its weight does, so that a moved or an offloaded weight frees its memory.
_kept: weakref.WeakKeyDictionary[Contents, tuple[Buffers, Halves | None]]
_kept = weakref.WeakKeyDictionary()


def of_weight(weight: QuantizedTensor, is_transposed: bool) -> Halves | None:
    """Returns two stacks of outputs by inputs, or None if a block or a byte spans the halves."""
    contents = weight._contents
    found = _kept.get(contents)
    if found is None or found[0] is not contents.buffers:
        found = _kept[contents] = contents.buffers, _views(weight, is_transposed)
    return found[1]


def of_bias(bias: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    rows = bias.reshape(-1, bias.shape[1] // 2)
    return rows[:-1], rows[1:]


def _views(weight: QuantizedTensor, is_transposed: bool) -> Halves | None:
    # A write to a weight looks for its views, and these must not stand in its way.
    whole = QuantizedTensor(weight._packing, weight._own_buffers, weight.dtype)
    whole = structure.permute(whole, (0, 2, 1)) if is_transposed else whole
    count, outputs, inputs = whole._packing.shape
    if outputs % 2 or whole._packing.order != (0, 1, 2) or weight._contents.shared is not None:
        return None
    try:
        cut = structure.reshape(whole, lambda x: x.view(2 * count, outputs // 2, inputs))
        gates, ups = (structure.take_range(cut, 0, at, at + 2 * count - 1, 1) for at in (0, 1))
    except NeedsValues:
        return None
    return None if gates._is_excerpt or ups._is_excerpt else (gates, ups)
