"""Rearranges a quantized tensor's elements without changing any of their values."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence

import torch

from .._formats import Scheme, changed, has_signed_codes
from .._quant import Buffers, Packing, Shape, ceil_div, codes, inverse, memory_order, packing_of
from .tensor import NeedsValues, QuantizedTensor, codes_of, scale_of, zero_point_of

Change = Callable[[torch.Tensor], torch.Tensor]

# Few of torch's operators take the 8-bit floats, and moving bits keeps every NaN as it is.
_SCALE_BITS = {8: torch.uint8, 16: torch.int16, 32: torch.int32}


def alias(q: QuantizedTensor, packing: Packing, buffers: Buffers | None = None) -> QuantizedTensor:
    view = QuantizedTensor(packing, buffers or q._buffers, q.dtype)
    view._is_excerpt, view._global_divisor = q._is_excerpt, q._global_divisor
    view._contents.join(q._contents)
    return view


def weight_alias(q: QuantizedTensor) -> QuantizedTensor:
    """Returns a view that still decodes when asked, without the cost of torch's dispatcher."""
    view = alias(q, q._packing)
    view._is_from_weight, view._layer_name = True, q._layer_name
    return view


def each_buffer(q: QuantizedTensor, change: Change) -> Buffers:
    scales, zero_points = (None if found is None else change(found) for found in q._buffers[1:])
    return Buffers(change(q._codes), scales, zero_points)


def permute(q: QuantizedTensor, axes: Sequence[int]) -> QuantizedTensor:
    old, rank = q._packing, q.dim()
    shape = tuple(_outline(q).permute(tuple(axes)).shape)
    new_place = inverse([axis % rank for axis in axes])
    scheme = old.scheme
    if isinstance(scheme.block, tuple):
        if sorted(new_place[-2:]) != [rank - 2, rank - 1]:
            raise _cuts_blocks(q, f"permuting to {tuple(axes)}")
        if new_place[-1] != rank - 1:
            scheme = changed(scheme, block=scheme.block[::-1])
    elif (channels := scheme._channel_axis) is not None:
        scheme = changed(scheme, block=f"axis{new_place[channels]}")
    elif scheme._follows_an_axis and rank:
        scheme = _along(scheme, new_place[scheme.along], rank)
    order = [new_place[axis] for axis in old.order]
    return alias(q, packing_of(scheme, shape, order, old.float_zero_points))


def reshape(q: QuantizedTensor, change: Change) -> QuantizedTensor:
    """`change` is the view that a plain tensor would take."""
    old, outline = q._packing, change(_outline(q))
    shape, order = tuple(outline.shape), memory_order(outline)
    if shape == old.shape:
        return alias(q, old)
    candidates = (
        packing_of(scheme, shape, order, old.float_zero_points)
        for scheme in _schemes_with_like_blocks(old, len(shape))
    )
    new = next((found for found in candidates if _has_same_blocks(found, old)), None)
    if new is None:
        raise _cuts_blocks(q, f"reshaping to {shape}")
    if new.row_length == old.row_length or not (new.pads_rows or old.pads_rows):
        return alias(q, new, q._buffers._replace(codes=q._codes.view(new.codes_shape)))
    stream = _pack(new, codes_of(q).reshape(shape))
    scales = (None if buffer is None else buffer.clone() for buffer in q._buffers[1:])
    return _excerpt(QuantizedTensor(new, Buffers(stream, *scales), q.dtype))


def repacked(q: QuantizedTensor, order: Sequence[int]) -> QuantizedTensor:
    """Returns a copy that lies in another order."""
    new = q._packing.in_order(order)
    if not new.suits_kernels:
        raise _cuts_blocks(q, f"laying the axes out as {order}")
    stream = _pack(new, codes_of(q))
    return _assemble(q, new, stream.clone() if q.scheme.element.bits == 8 else stream, _grids(q))


def take_range(q: QuantizedTensor, axis: int, start: int, stop: int, step: int) -> QuantizedTensor:
    old, extent = q._packing, q._packing.extents[axis]
    count = max(ceil_div(stop - start, step), 0)
    if count == old.shape[axis]:
        return alias(q, old)
    blocks = slice(start, stop, step)
    if extent is not None and extent > 1:
        first = start // extent
        if (
            count
            and (start + (count - 1) * step) // extent != first
            and (start % extent or step > 1)
        ):
            raise _cuts_blocks(q, f"taking {start}:{stop}:{step} of axis {axis}")
        blocks = slice(first, first + ceil_div(count, extent))

    def cut(tensor: torch.Tensor, where: int, part: slice) -> torch.Tensor:
        return tensor[(slice(None),) * where + (part,)]

    new, elements = _resized(old, axis, count), slice(start, stop, step)
    bits = old.scheme.element.bits
    if axis != old.order[-1]:
        stream = cut(q._codes, old.order.index(axis), elements)
    elif step == 1 and start * bits % 8 == 0 and not new.pads_rows:
        stream = q._codes[..., start * bits // 8 : (start + count) * bits // 8]
    else:
        stream = _pack(new, cut(codes_of(q), axis, elements))
    grids = [grid if extent is None else cut(grid, axis, blocks) for grid in _grids(q)]
    # Its scales are copies, so shared codes would go wrong when the whole is overwritten.
    stream = stream.clone(memory_format=torch.contiguous_format)
    return _excerpt(_assemble(q, new, stream, grids))


def take_indices(q: QuantizedTensor, axis: int, indices: torch.Tensor) -> QuantizedTensor:
    old, extent = q._packing, q._packing.extents[axis]
    indices = indices.reshape(-1)
    new = _resized(old, axis, indices.shape[0])
    blocks = None if extent is None else indices
    if extent is not None and extent > 1:
        new, blocks = _with_own_scales(q, new, axis), indices // extent
    if axis != old.order[-1]:
        stream = q._codes.index_select(old.order.index(axis), indices)
    else:
        stream = _pack(new, codes_of(q).index_select(axis, indices))
    if blocks is not None and (lines := _zero_point_lines(q, axis)) is not None:
        # An embedding's look-up would otherwise unpack the zero points of the whole table.
        scales = _scale_bits(q).index_select(axis, blocks)
        return _assemble(q, new, stream, [scales], lines.index_select(0, blocks).view(-1))
    grids = [grid if blocks is None else grid.index_select(axis, blocks) for grid in _grids(q)]
    return _assemble(q, new, stream, grids)


def join(tensors: Sequence[QuantizedTensor], axis: int) -> QuantizedTensor:
    first = tensors[0]
    if not all(isinstance(q, QuantizedTensor) for q in tensors):
        raise NeedsValues("cat: quantized and plain tensors cannot be joined: call .dequantize()")
    shape = torch.cat([_outline(q) for q in tensors], axis).shape
    old, axis = first._packing, axis % len(shape)
    for q in tensors:
        kinds = [
            (part._packing.extents, _unblocked(part.scheme), part._packing.float_zero_points)
            for part in (first, q)
        ]
        if kinds[0] != kinds[1] or q.dtype != first.dtype:
            raise NeedsValues(f"cat: {first!r} and {q!r} differ in scheme or dtype")
    extent, new = old.extents[axis], _resized(old, axis, shape[axis])
    if extent is not None and any(q.shape[axis] % extent for q in tensors[:-1]):
        raise _cuts_blocks(first, f"joining after a short block on axis {axis}")

    grids = list(zip(*(_grids(q) for q in tensors), strict=True))
    shared = grids if extent is None else []
    if old.scheme.global_scale:
        shared = [*shared, tuple(_global_bytes(q) for q in tensors)]
    if not all(torch.equal(parts[0], part) for parts in shared for part in parts[1:]):
        raise _cuts_blocks(first, f"joining tensors with different scales on axis {axis}")
    lie_alike = all(q._packing.order == old.order for q in tensors)
    if lie_alike and (axis != old.order[-1] or not any(q._packing.pads_rows for q in tensors[:-1])):
        stream = torch.cat([q._codes for q in tensors], old.order.index(axis))
    else:
        stream = _pack(new, torch.cat([codes_of(q) for q in tensors], axis))
    joined = [parts[0] if extent is None else torch.cat(parts, axis) for parts in grids]
    return _assemble(first, new, stream, joined)


def _outline(q: QuantizedTensor) -> torch.Tensor:
    """Returns a tensor with no data, on which torch works out shapes and raises its errors."""
    return torch.empty_strided(q._packing.shape, q._packing.strides, device="meta")


def _cuts_blocks(q: QuantizedTensor, doing: str) -> NeedsValues:
    return NeedsValues(
        f"{doing} does not respect the blocks of {q!r}: call .dequantize() first, and "
        "fewbits.quantize on the result"
    )


def _along(scheme: Scheme, axis: int, rank: int) -> Scheme:
    return changed(scheme, along=-1 if axis == rank - 1 else axis)


def _unblocked(scheme: Scheme) -> Scheme:
    return scheme if scheme.block is None else changed(scheme, block="tensor", along=-1)


def _schemes_with_like_blocks(old: Packing, rank: int) -> Iterator[Scheme]:
    """Lists the schemes that might name the same blocks in another shape, the likeliest first."""
    scheme = old.scheme
    if scheme.block in (None, "tensor"):
        yield scheme
        return
    bare = _unblocked(scheme)
    if isinstance(scheme.block, tuple) and rank >= 2:
        yield scheme
    channels = [changed(bare, block=f"axis{axis}") for axis in range(rank)]
    if scheme._channel_axis is not None:
        yield from channels
    lengths = [scheme.block] * isinstance(scheme.block, int)
    for block in (*lengths, "row", *(max(int(extent), 1) for _, extent in old.merged_axes)):
        for axis in reversed(range(rank)):
            yield _along(changed(bare, block=block), axis, rank)
    yield from (*channels, bare)


def _has_same_blocks(new: Packing, old: Packing) -> bool:
    if 0 in old.shape:
        return new.blocks == old.blocks
    return new.merged_axes == old.merged_axes


def _with_own_scales(q: QuantizedTensor, new: Packing, axis: int) -> Packing:
    """Returns the packing whose blocks are one element long on `axis`."""
    block = new.scheme.block
    if isinstance(block, tuple):
        block = (1, block[1]) if axis == q.dim() - 2 else (block[0], 1)
    scheme = changed(new.scheme, block=block if isinstance(block, tuple) else 1)
    return dataclasses.replace(new, scheme=scheme)


def _resized(old: Packing, axis: int, size: int) -> Packing:
    shape = (*old.shape[:axis], size, *old.shape[axis + 1 :])
    return packing_of(old.scheme, shape, old.order, old.float_zero_points)


def _pack(packing: Packing, integers: torch.Tensor, order: Shape | None = None) -> torch.Tensor:
    element = packing.scheme.element
    order = packing.order if order is None else order
    return codes.pack(integers, order, element.bits, has_signed_codes(element))


def _grids(q: QuantizedTensor) -> list[torch.Tensor]:
    """Returns the scales' bits and the zero points, where it has them, with an entry a block."""
    grids = []
    if q._scales is not None:
        grids.append(_scale_bits(q))
    if q._zero_points is not None:
        grids.append(zero_point_of(q))
    return grids


def _scale_bits(q: QuantizedTensor) -> torch.Tensor:
    return scale_of(q).view(_SCALE_BITS[q.scheme.scale_format.bits])


def _zero_point_lines(q: QuantizedTensor, axis: int) -> torch.Tensor | None:
    """Returns the packed zero points with a row for each block of the axis, if rows fill bytes."""
    packing = q._packing
    if q._zero_points is None or packing.float_zero_points or axis != packing.order[0]:
        return None
    count = packing.grid[axis]
    bits = packing.blocks // max(count, 1) * packing.scheme.element.bits
    return None if bits % 8 else q._zero_points[: count * (bits // 8)].view(count, bits // 8)


def _global_bytes(q: QuantizedTensor) -> torch.Tensor:
    assert q._scales is not None
    return q._scales[-4:]


def _assemble(
    like: QuantizedTensor,
    packing: Packing,
    stream: torch.Tensor,
    grids: Sequence[torch.Tensor],
    packed_zero_points: torch.Tensor | None = None,
) -> QuantizedTensor:
    def padded(data: torch.Tensor) -> torch.Tensor:
        return torch.cat([data, data.new_zeros(-data.shape[0] % 4)])

    flat = [
        grid.permute(packing.order).reshape(-1).clone(memory_format=torch.contiguous_format)
        for grid in grids
    ]
    scales = flat[0].view(torch.uint8) if flat else None
    if scales is not None and packing.scheme.global_scale:
        scales = torch.cat([padded(scales), _global_bytes(like)])
    zero_points = flat[1] if len(flat) > 1 else None
    if zero_points is not None and not packing.float_zero_points:
        packed_zero_points = _pack(packing, zero_points, (0,))
    if packed_zero_points is not None:
        zero_points = padded(packed_zero_points)
    return QuantizedTensor(packing, Buffers(stream, scales, zero_points), like.dtype)


def _excerpt(q: QuantizedTensor) -> QuantizedTensor:
    q._is_excerpt = True
    return q
