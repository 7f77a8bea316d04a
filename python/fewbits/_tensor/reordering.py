"""Copies a tensor into another order of its axes in memory."""

import torch

from .. import _native
from .._quant import Shape, inverse
from .._runtime import needs_dispatcher
from . import structure
from .tensor import QuantizedTensor

_MEMORY_FORMATS = {
    **{tuple(range(rank)): torch.contiguous_format for rank in range(6)},
    (0, 2, 3, 1): torch.channels_last,
    (0, 2, 3, 4, 1): torch.channels_last_3d,
}


def in_order(x: torch.Tensor, order: Shape) -> torch.Tensor:
    """Returns x with its axes lying in that order, the outermost first. It keeps every value."""
    if not isinstance(x, QuantizedTensor):
        # On a GPU the host's time counts, and torch has one call for each of the usual orders.
        if not x.is_cpu and order in _MEMORY_FORMATS:
            return x.contiguous(memory_format=_MEMORY_FORMATS[order])
        return _contiguous(x.permute(order)).permute(inverse(order))
    old = x._packing
    if old.order == order:
        return x
    scales_lie_alike = sum(extent is not None for extent in old.extents) <= 1
    if old.scheme.element.bits != 8 or not scales_lie_alike:
        return structure.repacked(x, order)
    codes = _contiguous(x._codes.permute([old.order.index(axis) for axis in order]))
    return QuantizedTensor(old.in_order(order), x._buffers._replace(codes=codes), x.dtype)


def can_lie(x: torch.Tensor, order: Shape) -> bool:
    return not isinstance(x, QuantizedTensor) or x._packing.in_order(order).suits_kernels


def _contiguous(x: torch.Tensor) -> torch.Tensor:
    if x.is_cpu and not (needs_dispatcher(x) or x.is_contiguous() or x.is_neg()):
        copy = x.new_empty(x.shape)
        if _native.conv.transpose_into(copy, x):
            return copy
    return x.contiguous()
