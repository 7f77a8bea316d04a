"""Rearranges a quantized tensor's elements without changing any of their values."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence

import torch

from .._formats import (
    Block,
    Scheme,
    changed,
    channel_axis,
    for_whole_tensor,
    has_signed_codes,
    with_blocks,
    with_finest_block,
)
from .._quant import (
    Buffers,
    Grid,
    Packing,
    Shape,
    ceil_div,
    codes,
    inverse,
    memory_order,
    packing_of,
    strides_of,
)
from .._quant.activations import is_activation
from .._runtime import needs_dispatcher
from .tensor import NeedsValues, QuantizedTensor, codes_of, on_grid

Change = Callable[[torch.Tensor], torch.Tensor]

# Few of torch's operators take the 8-bit floats, and moving bits keeps every NaN as it is.
_WHOLE_BYTES = {8: torch.uint8, 16: torch.int16, 32: torch.int32}
# Among the buffers that a slice shares, this stands for the end of its scales.
GLOBAL_SCALE = "global_scale"


def alias(q: QuantizedTensor, packing: Packing, buffers: Buffers | None = None) -> QuantizedTensor:
    view = QuantizedTensor(packing, buffers or q._buffers, q.dtype)
    view._is_excerpt, view._global_divisor = q._is_excerpt, q._global_divisor
    view._contents.join(q._contents)
    view._contents.shared = q._contents.shared
    return view


def weight_alias(q: QuantizedTensor) -> QuantizedTensor:
    """Returns a view that still decodes when asked, without the cost of torch's dispatcher."""
    view = alias(q, q._packing)
    view._is_from_weight, view._layer_name = True, q._layer_name
    return view


def permute(q: QuantizedTensor, axes: Sequence[int]) -> QuantizedTensor:
    old, rank = q._packing, q.dim()
    shape = tuple(_outline(q).permute(tuple(axes)).shape)
    new_place = inverse([axis % rank for axis in axes])

    def moved(block: Block) -> Block:
        if isinstance(block, tuple):
            if sorted(new_place[-2:]) != [rank - 2, rank - 1]:
                raise _cuts_blocks(q, f"permuting to {tuple(axes)}")
            return block if new_place[-1] == rank - 1 else block[::-1]
        channels = channel_axis(block)
        return block if channels is None else f"axis{new_place[channels]}"

    scheme = old.scheme
    has_axis = rank and (scheme._follows_an_axis or scheme.rotation)
    along = _from_the_end(new_place[scheme.along], rank) if has_axis else scheme.along
    order = [new_place[axis] for axis in old.order]
    return alias(
        q, packing_of(with_blocks(scheme, moved, along), shape, order, old.float_zero_points)
    )


def transposed(q: QuantizedTensor) -> QuantizedTensor:
    """Does what `q.t()` does for a real matrix, in a tenth of the host's time."""
    return alias(q, _transposed_packing(q._packing))


@functools.lru_cache(maxsize=4096)
def _transposed_packing(packing: Packing) -> Packing:
    outline = QuantizedTensor(packing, packing.allocate(torch.device("meta")), torch.float32)
    return permute(outline, (1, 0))._packing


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
        return _with_repeated_scales(q, shape, order)
    if new.row_length == old.row_length or not (new.pads_rows or old.pads_rows):
        return alias(q, new, q._buffers._replace(codes=q._codes.view(new.codes_shape)))
    stream = _pack(new, codes_of(q).reshape(shape))
    streams = {grid.buffer: grid.stream_in(q._buffers).clone() for grid in old.grids}
    return _excerpt(_assemble(q, new, stream, streams))


def _with_repeated_scales(q: QuantizedTensor, shape: Shape, order: Shape) -> QuantizedTensor:
    """Reshapes an activation whose channels merge into a longer axis, which then has the scales."""
    old = q._packing
    if is_activation(old.scheme) and not q._is_weight and 1 in old.extents and old.blocks:
        period, count = old.strides[old.extents.index(1)], old.blocks
        for axis, (size, stride) in enumerate(zip(shape, strides_of(shape, order), strict=True)):
            if period % stride == 0 and size * stride % (period * count) == 0:
                scheme = changed(old.scheme, block=f"axis{axis}")
                new = packing_of(scheme, shape, order, old.float_zero_points)
                channels = torch.arange(size, device=q.device) // (period // stride) % count
                return _excerpt(_by_channel(q, new, channels, q._codes.clone()))
    raise _cuts_blocks(q, f"reshaping to {shape}")


def _by_channel(
    q: QuantizedTensor, new: Packing, blocks: torch.Tensor, stream: torch.Tensor
) -> QuantizedTensor:
    """Gives each channel of an activation the scale and the zero point of that block of q."""
    streams = {
        grid.buffer: _entries(q, grid).reshape(-1).index_select(0, blocks).view(torch.uint8)
        for grid in q._packing.grids
    }
    return _assemble(q, new, stream.view(new.codes_shape), streams)


def repacked(q: QuantizedTensor, order: Sequence[int]) -> QuantizedTensor:
    """Returns a copy that lies in another order."""
    new = q._packing.in_order(order)
    if not new.suits_kernels:
        raise _cuts_blocks(q, f"laying the axes out as {order}")
    stream = _pack(new, codes_of(q))
    streams = {grid.buffer: _stream_of(_entries(q, grid), grid, new) for grid in new.grids}
    return _assemble(q, new, stream.clone() if q.scheme.element.bits == 8 else stream, streams)


def take_range(q: QuantizedTensor, axis: int, start: int, stop: int, step: int) -> QuantizedTensor:
    old, count = q._packing, max(ceil_div(stop - start, step), 0)
    if count == old.shape[axis]:
        return alias(q, old)
    doing = f"taking {start}:{stop}:{step} of axis {axis}"
    run = count and _rotation_along(old, axis)
    if run and (step > 1 or start % run or (count % run and stop < old.shape[axis])):
        raise _cuts_blocks(q, doing)

    def blocks_of(grid: Grid) -> slice:
        extent = grid.extents[axis]
        if extent is None or extent == 1:
            return slice(0, 1) if extent is None else slice(start, stop, step)
        first, last = start // extent, (start + (count - 1) * step) // extent
        if count and last != first and (start % extent or step > 1):
            raise _cuts_blocks(q, doing)
        return slice(first, first + ceil_div(count, extent))

    new, blocks = _resized(old, axis, count), {grid.buffer: blocks_of(grid) for grid in old.grids}
    if count and step == 1 and (view := _view_of_range(q, new, axis, start, blocks)) is not None:
        return view

    def cut(tensor: torch.Tensor, where: int, part: slice) -> torch.Tensor:
        return tensor[(slice(None),) * where + (part,)]

    elements, bits = slice(start, stop, step), old.scheme.element.bits
    if axis != old.order[-1]:
        stream = cut(q._codes, old.order.index(axis), elements)
    elif step == 1 and start * bits % 8 == 0 and not new.pads_rows:
        stream = q._codes[..., start * bits // 8 : (start + count) * bits // 8]
    else:
        stream = _pack(new, cut(codes_of(q), axis, elements))
    streams = {
        grid.buffer: _stream_of(cut(_entries(q, grid), axis, blocks[grid.buffer]), grid, new)
        for grid in old.grids
    }
    # Its scales are copies, so shared codes would go wrong when the whole is overwritten.
    stream = stream.clone(memory_format=torch.contiguous_format)
    return _excerpt(_assemble(q, new, stream, streams))


def _view_of_range(
    q: QuantizedTensor, new: Packing, axis: int, start: int, blocks: Mapping[str, slice]
) -> QuantizedTensor | None:
    """Returns the slice as a view, if it is a range of whole bytes in every buffer."""
    old, place = q._packing, q._packing.order.index(axis)
    size, count = old.shape[axis], new.shape[axis]
    if any(old.shape[outer] != 1 for outer in old.order[:place]):
        return None

    def bytes_of(first: int, end: int, total: int, bits: int) -> slice | None:
        is_whole = first * bits % 8 == 0 and (end == total or end * bits % 8 == 0)
        return slice(first * bits // 8, ceil_div(end * bits, 8)) if is_whole else None

    rows: slice | None = slice(start, start + count)
    if axis == old.order[-1]:
        rows = bytes_of(start, start + count, size, old.scheme.element.bits)
    if rows is None:
        return None
    buffers = {"codes": q._codes[(slice(None),) * place + (rows,)]}
    shared = {*(q._contents.shared or ()), *[GLOBAL_SCALE] * old.scheme.global_scale}
    for grid in old.grids:
        taken, total, extent = blocks[grid.buffer], grid.shape[axis], grid.extents[axis] or size
        part = bytes_of(
            taken.start, taken.stop, total, grid.blocks // max(total, 1) * grid.format.bits
        )
        if part is None:
            return None
        if start % extent or (count % extent and start + count < size):
            shared.add(grid.buffer)
        buffer = getattr(q._buffers, grid.buffer)
        end = (
            None
            if grid.buffer == "scales" and old.scheme.global_scale
            else part.stop // buffer.itemsize
        )
        buffers[grid.buffer] = buffer[part.start // buffer.itemsize : end]
    view = alias(q, new, Buffers(**buffers))
    view._contents.shared = tuple(sorted(shared))
    return view


def take_indices(q: QuantizedTensor, axis: int, indices: torch.Tensor) -> QuantizedTensor:
    old, indices = q._packing, indices.reshape(-1)
    if _rotation_along(old, axis):
        raise _cuts_blocks(q, f"taking indices of axis {axis}")
    new = _with_own_scales(_resized(old, axis, indices.shape[0]), axis)
    if axis != old.order[-1]:
        stream = q._codes.index_select(old.order.index(axis), indices)
    else:
        stream = _pack(new, codes_of(q).index_select(axis, indices))

    def taken(grid: Grid) -> torch.Tensor:
        extent, count = grid.extents[axis], grid.shape[axis]
        if extent is None:
            return grid.stream_in(q._buffers).clone()
        blocks = indices if extent == 1 else indices // extent
        bits = grid.blocks // max(count, 1) * grid.format.bits
        if axis != old.order[0] or bits % 8:
            return _stream_of(_entries(q, grid).index_select(axis, blocks), grid, new)
        # An embedding's look-up must not unpack the levels of the whole table.
        return grid.stream_in(q._buffers).view(count, bits // 8).index_select(0, blocks).view(-1)

    return _assemble(q, new, stream, {grid.buffer: taken(grid) for grid in old.grids})


def join(tensors: Sequence[QuantizedTensor], axis: int) -> QuantizedTensor:
    first = tensors[0]
    if not all(isinstance(q, QuantizedTensor) for q in tensors):
        raise NeedsValues("cat: quantized and plain tensors cannot be joined: call .dequantize()")
    shape = torch.cat([_outline(q) for q in tensors], axis).shape
    axis %= len(shape)
    if like := next((q._packing for q in tensors if q.scheme.zero_point), None):
        first, *_ = tensors = [_with_zero_points(q, like) for q in tensors]
    if _joins_by_channel(tensors, axis):
        first, *_ = tensors = [_with_scales_along(q, axis) for q in tensors]
    old = first._packing
    for q in tensors:
        if _kind_of(q._packing) != _kind_of(old) or q.dtype != first.dtype:
            raise NeedsValues(
                f"cat: {first!r} and {q!r} differ in scheme or dtype: give them one scheme with "
                "fewbits.quantize, or call .dequantize()"
            )
    new, runs = _resized(old, axis, shape[axis]), [grid.extents[axis] for grid in old.grids]
    for extent in filter(None, [*runs, _rotation_along(old, axis)]):
        if any(q.shape[axis] % extent for q in tensors[:-1]):
            raise _cuts_blocks(first, f"joining after a short block on axis {axis}")

    entries = {
        grid: [_entries(q, q._packing.grids[i]) for q in tensors]
        for i, grid in enumerate(new.grids)
    }
    shared = [parts for grid, parts in entries.items() if grid.extents[axis] is None]
    if old.scheme.global_scale:
        shared.append([q._scales[-4:] for q in tensors])
    is_settled = all(map(_has_one_scale, tensors))
    if not (is_settled or all(torch.equal(parts[0], x) for parts in shared for x in parts[1:])):
        raise _cuts_blocks(first, f"joining tensors with different scales on axis {axis}")
    lie_alike = all(q._packing.order == old.order for q in tensors)
    if lie_alike and (axis != old.order[-1] or not any(q._packing.pads_rows for q in tensors[:-1])):
        stream = torch.cat([q._codes for q in tensors], old.order.index(axis))
    else:
        stream = _pack(new, torch.cat([codes_of(q) for q in tensors], axis))
    streams = {
        grid.buffer: _stream_of(
            parts[0] if grid.extents[axis] is None else torch.cat(parts, axis), grid, new
        )
        for grid, parts in entries.items()
    }
    return _assemble(first, new, stream, streams)


def _with_zero_points(q: QuantizedTensor, like: Packing) -> QuantizedTensor:
    """Gives an activation that has no zero points some that are 0, as the other has them."""
    old = q._packing
    if old.scheme.zero_point or not _has_one_scale(q) or old.scheme.element != like.scheme.element:
        return q
    scheme = changed(old.scheme, zero_point=like.scheme.zero_point)
    new = packing_of(scheme, old.shape, old.order, like.float_zero_points)
    zeros = new.buffer_types["zero_points"]
    zero_points = q._codes.new_zeros(zeros.shape, dtype=zeros.dtype)
    return QuantizedTensor(new, q._own_buffers._replace(zero_points=zero_points), q.dtype)


def _has_one_scale(q: QuantizedTensor) -> bool:
    return q.scheme.block == "tensor" and is_activation(q.scheme) and not q._is_weight


def _joins_by_channel(tensors: Sequence[QuantizedTensor], axis: int) -> bool:
    """Says whether activations need scales along the joined axis, to keep all their values."""
    first, wholes = tensors[0], [q for q in tensors if _has_one_scale(q)]
    if len(wholes) < len(tensors):
        others = [q for q in tensors if not _has_one_scale(q)]
        return bool(wholes) and all(q.scheme._channel_axis == axis for q in others)
    if any(_kind_of(q._packing) != _kind_of(first._packing) for q in tensors):
        return False
    pairs = [
        (grid, q._buffers)
        for q in tensors
        for grid in q._packing.grids
        if q._scales is not first._scales
    ]
    # Neither a tracer nor a CUDA graph can look at the scales.
    if needs_dispatcher(first._codes) or (
        first.is_cuda and torch.cuda.is_current_stream_capturing()
    ):
        return bool(pairs)
    return not all(
        torch.equal(grid.stream_in(own), grid.stream_in(first._buffers)) for grid, own in pairs
    )


def _with_scales_along(q: QuantizedTensor, axis: int) -> QuantizedTensor:
    if not _has_one_scale(q):
        return q
    old = q._packing
    scheme = changed(old.scheme, block=f"axis{axis}")
    new = packing_of(scheme, old.shape, old.order, old.float_zero_points)
    return _by_channel(q, new, q._codes.new_zeros(old.shape[axis], dtype=torch.int64), q._codes)


def _kind_of(packing: Packing) -> tuple[object, ...]:
    """Returns what tensors must agree in to be joined. Schemes may name one block two ways."""
    grids = [(grid.format, grid.extents) for grid in packing.grids]
    return grids, for_whole_tensor(packing.scheme), packing.rotated_axis


def _outline(q: QuantizedTensor) -> torch.Tensor:
    """Returns a tensor with no data, on which torch works out shapes and raises its errors."""
    return torch.empty_strided(q._packing.shape, q._packing.strides, device="meta")


def _cuts_blocks(q: QuantizedTensor, doing: str) -> NeedsValues:
    return NeedsValues(
        f"{doing} does not respect the blocks of {q!r}: call .dequantize() first, and "
        "fewbits.quantize on the result"
    )


def _rotation_along(packing: Packing, axis: int) -> int | None:
    return packing.scheme.rotation if axis == packing.rotated_axis else None


def _from_the_end(axis: int, rank: int) -> int:
    return -1 if axis == rank - 1 else axis


def _schemes_with_like_blocks(old: Packing, rank: int) -> Iterator[Scheme]:
    """Lists the schemes that might name the same blocks in another shape, the likeliest first."""
    scheme, axes = old.scheme, [_from_the_end(axis, rank) for axis in reversed(range(rank))]
    if scheme._is_nested or scheme.rotation:
        # Its levels and its rotation keep their lengths, and only find their axes again.
        for along in axes if scheme._follows_an_axis or scheme.rotation else [-1]:
            for channels in range(rank if scheme._channel_axis is not None else 1):
                block = scheme.block if scheme._channel_axis is None else f"axis{channels}"
                yield with_finest_block(scheme, block, along)
        return
    if scheme.block in (None, "tensor"):
        yield scheme
        return
    bare = for_whole_tensor(scheme)
    if isinstance(scheme.block, tuple) and rank >= 2:
        yield scheme
    by_channel = [changed(bare, block=f"axis{axis}") for axis in range(rank)]
    if scheme._channel_axis is not None:
        yield from by_channel
    lengths = [scheme.block] * isinstance(scheme.block, int)
    for block in (*lengths, "row"):
        yield from (changed(bare, block=block, along=along) for along in axes)
    # Only a row spans a whole axis, such as a batch. Trying runs would fix its size for a tracer.
    if not any(extent == size for size, extent in old.merged_axes):
        for block in (max(int(extent), 1) for _, extent in old.merged_axes):
            yield from (changed(bare, block=block, along=along) for along in axes)
    yield from (*by_channel, bare)


def _has_same_blocks(new: Packing, old: Packing) -> bool:
    def blocks(packing: Packing) -> list[object]:
        if 0 in old.shape:
            return [grid.blocks for grid in packing.grids]
        found: list[object] = [packing.merged_axes_of(grid.extents) for grid in packing.grids]
        if (axis := packing.rotated_axis) is not None:
            size, run = packing.shape[axis], packing.scheme.rotation or 1
            found.append((packing.strides[axis] if size > 1 else 0, size if size % run else run))
        return found

    try:
        return blocks(new) == blocks(old)
    except ValueError:
        # The new shape lacks an axis that the scheme needs.
        return False


def _with_own_scales(new: Packing, axis: int) -> Packing:
    """Returns the packing whose blocks are one element long on `axis`, or else take all of it."""
    scheme, rank = new.scheme, len(new.shape)

    def shortened(block: Block) -> Block:
        if isinstance(block, tuple) and axis >= rank - 2:
            return (1, block[1]) if axis == rank - 2 else (block[0], 1)
        return 1 if isinstance(block, int) and axis == scheme.along % rank else block

    if all((grid.extents[axis] or 1) == 1 for grid in new.grids):
        return new
    return dataclasses.replace(new, scheme=with_blocks(scheme, shortened, scheme.along))


def _resized(old: Packing, axis: int, size: int) -> Packing:
    shape = (*old.shape[:axis], size, *old.shape[axis + 1 :])
    return packing_of(old.scheme, shape, old.order, old.float_zero_points)


def _pack(packing: Packing, integers: torch.Tensor) -> torch.Tensor:
    element = packing.scheme.element
    return codes.pack(integers, packing.order, element.bits, has_signed_codes(element))


def _entries(q: QuantizedTensor, grid: Grid) -> torch.Tensor:
    """Returns the bits of each block's number as an integer, on the tensor's own axes."""
    stream, bits = grid.stream_in(q._buffers), grid.format.bits
    if bits in _WHOLE_BYTES:
        return on_grid(stream.view(_WHOLE_BYTES[bits]), grid, q._packing.order)
    return on_grid(codes.unpack(stream, (grid.blocks,), (0,), bits, False), grid, q._packing.order)


def _stream_of(entries: torch.Tensor, grid: Grid, packing: Packing) -> torch.Tensor:
    """Undoes `_entries`, into new memory that lies in the packing's order."""
    flat = entries.permute(packing.order).reshape(math.prod(entries.shape))
    if grid.format.bits in _WHOLE_BYTES:
        return flat.clone(memory_format=torch.contiguous_format).view(torch.uint8)
    return codes.pack(flat, (0,), grid.format.bits, False)


def _assemble(
    like: QuantizedTensor,
    packing: Packing,
    stream: torch.Tensor,
    streams: Mapping[str, torch.Tensor],
) -> QuantizedTensor:
    global_bytes = like._scales[-4:] if packing.scheme.global_scale else None
    return QuantizedTensor(packing, packing.assemble(stream, streams, global_bytes), like.dtype)


def _excerpt(q: QuantizedTensor) -> QuantizedTensor:
    q._is_excerpt = True
    return q
