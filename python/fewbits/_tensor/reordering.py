"""Copies a tensor into another order of its axes in memory."""

import functools
from collections.abc import Callable

import torch

from .. import _native
from .._quant import Shape, inverse, is_aligned, strides_of
from .._runtime import allocator, needs_dispatcher
from . import structure
from .tensor import QuantizedTensor


def lies_densely(x: torch.Tensor, order: Shape) -> bool:
    """Says whether a kernel can read a plain tensor in that order without a copy."""
    return x.permute(order).is_contiguous() and is_aligned(x)


def reorderer(like: torch.Tensor, order: Shape) -> Callable[[torch.Tensor], torch.Tensor]:
    """Returns `in_order` for real tensors that lie as this one does, and that need no gradient.

    It takes less of the host's time, and its plain results are aligned for the kernels.
    """
    if isinstance(like, QuantizedTensor):
        return functools.partial(in_order, order=order)
    if lies_densely(like, order):
        return lambda x: x
    make = allocator(like.shape, strides_of(like.shape, order), like.dtype, like.device)

    def transposed(x: torch.Tensor) -> torch.Tensor:
        copy = make()
        is_done = _native.conv.transpose_into(copy.permute(order), x.permute(order))
        return copy if is_done else copy.copy_(x)

    return transposed if like.is_cpu else lambda x: make().copy_(x)


def in_order(x: torch.Tensor, order: Shape) -> torch.Tensor:
    """Returns x with its axes lying in that order, the outermost first. It keeps every value."""
    if not isinstance(x, QuantizedTensor):
        return _contiguous(x.permute(order)).permute(inverse(order))
    old = x._packing
    if old.order == order:
        return x
    # The upper levels have no axis that the finest lacks.
    scales_lie_alike = sum(extent is not None for extent in old.extents) <= 1
    if old.scheme.element.bits != 8 or not scales_lie_alike:
        return structure.repacked(x, order)
    codes = _contiguous(x._codes.permute([old.order.index(axis) for axis in order]))
    return QuantizedTensor(old.in_order(order), x._own_buffers._replace(codes=codes), x.dtype)


def can_lie(x: torch.Tensor, order: Shape) -> bool:
    return not isinstance(x, QuantizedTensor) or x._packing.in_order(order).suits_kernels


def _contiguous(x: torch.Tensor) -> torch.Tensor:
    if x.is_cpu and not (needs_dispatcher(x) or x.is_contiguous() or x.is_neg()):
        copy = x.new_empty(x.shape)
        if _native.conv.transpose_into(copy, x):
            return copy
    return x.contiguous()
