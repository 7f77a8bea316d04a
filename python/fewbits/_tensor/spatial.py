"""Pools, pads and upsamples 8-bit activations. Each result keeps the memory format."""

from collections.abc import Callable, Sequence

import torch

from .._quant import Packing, Shape, inverse, packing_of
from .._quant.activations import Windows, pool as pool_codes, pooler_of
from .recoding import activation_of, with_codes
from .reordering import in_order
from .tensor import QuantizedTensor, zero_point_of

Tensor = torch.Tensor


def has_scales_along(packing: Packing, axes: Sequence[int]) -> bool:
    return any(packing.extents[axis] is not None for axis in axes)


def _format_of(order: Shape, spatial: int) -> Shape:
    """Returns the order of a channels-last tensor if the channels lie innermost, else row-major."""
    axes = tuple(range(len(order)))
    channels = len(axes) - spatial - 1
    is_last = order[-1] == channels
    return (*axes[:channels], *axes[channels + 1 :], channels) if is_last else axes


def _order_for_growing(packing: Packing) -> Shape:
    """An axis of size 1 may lie anywhere, until it grows."""
    rank = len(packing.shape)
    return _format_of(packing.order, rank - 2) if rank > 2 and 1 in packing.shape else packing.order


def pool(q: QuantizedTensor, windows: Windows) -> Tensor:
    """Returns packed maxima, or plain averages."""
    order = _format_of(q._packing.order, len(windows.taps))
    source = in_order(q, order)
    assert isinstance(source, QuantizedTensor)
    return _pooled(q, windows, *pool_codes(activation_of(source), windows))


def planned_pooling(
    packing: Packing, windows: Windows, device: torch.device
) -> Callable[[QuantizedTensor], Tensor] | None:
    """Returns `pool` for real tensors of this packing, if the kernel reads them as they lie."""
    count = len(windows.taps)
    if has_scales_along(packing, range(-count, 0)) or packing.order != _format_of(
        packing.order, count
    ):
        return None
    pooler = pooler_of(packing, windows, device)
    return lambda q: _pooled(q, windows, pooler.packing, pooler(q._buffers))


def _pooled(q: QuantizedTensor, windows: Windows, packing: Packing, y: Tensor) -> Tensor:
    return with_codes(q, packing, y) if windows.dtype is None else y.permute(packing.places)


def _bytes_of(q: QuantizedTensor) -> Tensor:
    return q._codes.permute(inverse(q._packing.order))


def _with_bytes(q: QuantizedTensor, codes: Tensor, order: Shape) -> QuantizedTensor:
    old = q._packing
    packing = packing_of(old.scheme, codes.shape, order, old.float_zero_points)
    return with_codes(q, packing, codes.permute(order).contiguous())


def moved(q: QuantizedTensor, move: Callable[[Tensor], Tensor]) -> QuantizedTensor:
    """Applies one of torch's functions that only copies elements, none to another channel."""
    return _with_bytes(q, move(_bytes_of(q)), _order_for_growing(q._packing))


def padded_with_zero(q: QuantizedTensor, pad: Sequence[int], shape: Shape) -> QuantizedTensor:
    """Writes each byte of the result, which has that shape, about once."""
    order, codes = _order_for_growing(q._packing), _bytes_of(q)
    zero = zero_point_of(q).view(torch.uint8) if q._packing.scheme.zero_point else None
    result = codes.new_empty([shape[axis] for axis in order]).permute(inverse(order))
    inside = result
    for axis, before, after in zip(range(-1, -len(pad), -1), pad[::2], pad[1::2], strict=False):
        size, start = shape[axis], min(max(before, 0), shape[axis])
        kept = max(size - start - max(after, 0), 0)
        for border in (
            inside.narrow(axis, 0, start),
            inside.narrow(axis, start + kept, size - start - kept),
        ):
            border.zero_() if zero is None else border.copy_(zero)
        inside = inside.narrow(axis, start, kept)
        codes = codes.narrow(axis, min(max(-before, 0), codes.shape[axis]), kept)
    inside.copy_(codes)
    return _with_bytes(q, result, order)
