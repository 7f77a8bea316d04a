"""A packing says where a quantized tensor's codes, scales and zero points lie in their buffers.

codes        uint8 [outer axes in `order`..., bytes of a row]. A row is a little-endian bit stream,
             padded with zeros to a whole byte.
each level   uint8. One stream at the level's own width, with a number for each block, row-major
             over its grid in `order`.
scales       the finest level of scales. The float32 global scale is its last four bytes, which
             start at a multiple of 4.
zero points  in the scales' order: float32, or a stream at the element's width padded to 4 bytes.

A slice along the outermost axis is a range of every stream, so it views the same memory. Its zero
points then have no padding, and its scales run on to the global scale that it shares.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

import torch

from .. import _native
from .._formats import F32, Block, Format, Int, Level, Scheme, channel_axis, unrotated
from .._runtime import MAX_RANK, allocator

Shape = tuple[int, ...]
# A block's extent on each axis is None where it takes the whole axis.
Extents = tuple[int | None, ...]
# These are (size, block extent) pairs in memory order.
Axes = tuple[tuple[int, int], ...]


class Buffers(NamedTuple):
    codes: torch.Tensor
    scales: torch.Tensor | None = None
    zero_points: torch.Tensor | None = None
    scales_2: torch.Tensor | None = None
    scales_3: torch.Tensor | None = None
    biases: torch.Tensor | None = None
    biases_2: torch.Tensor | None = None
    biases_3: torch.Tensor | None = None

    def present(self) -> list[torch.Tensor]:
        return [buffer for buffer in self if buffer is not None]

    def mapped(self, change: Callable[[torch.Tensor], torch.Tensor]) -> "Buffers":
        return Buffers._make(None if buffer is None else change(buffer) for buffer in self)


SCALE_BUFFERS = ("scales", "scales_2", "scales_3")
BIAS_BUFFERS = ("biases", "biases_2", "biases_3")


class Grid(NamedTuple):
    """Describes a buffer with one number for each block: a level, or the zero points."""

    buffer: str  # This is its field of `Buffers`.
    format: Format
    extents: Extents
    shape: Shape  # This counts the blocks on each axis of the tensor.

    @property
    def blocks(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return ceil_div(self.blocks * self.format.bits, 8)

    def stream_in(self, buffers: Buffers) -> torch.Tensor:
        """Views its own bytes, without any that follow them."""
        buffer = getattr(buffers, self.buffer)
        return (buffer if buffer.dtype == torch.uint8 else buffer.view(torch.uint8))[: self.nbytes]


class BufferType(NamedTuple):
    shape: Shape
    dtype: torch.dtype

    def allocate(self, device: torch.device) -> torch.Tensor:
        return torch.empty(self.shape, dtype=self.dtype, device=device)

    def allocator(self, device: torch.device) -> Callable[[], torch.Tensor]:
        strides = strides_of(self.shape, range(len(self.shape)))
        return allocator(self.shape, strides, self.dtype, device)


def global_scale_in(scales: torch.Tensor) -> torch.Tensor:
    """Views the global scale in a buffer of scales."""
    return scales[-4:].view(torch.float32)[0]


def compacted(packing: "Packing", buffers: Buffers) -> Buffers:
    """Returns a slice's buffers as a whole tensor would have them. Some may still be views."""
    streams = {grid.buffer: grid.stream_in(buffers) for grid in packing.grids}
    scales = buffers.scales if packing.scheme.global_scale else None
    return packing.assemble(buffers.codes, streams, None if scales is None else scales[-4:])


def ceil_div(count: int, size: int) -> int:
    return (count + size - 1) // size


def round_up(count: int, multiple: int) -> int:
    return ceil_div(count, multiple) * multiple


def permuted(sizes: Sequence[int], order: Sequence[int]) -> Shape:
    return tuple(sizes[axis] for axis in order)


def strides_of(shape: Sequence[int], order: Sequence[int]) -> Shape:
    """Returns those of a dense tensor whose axes lie in that order. Sizes may be symbolic."""
    strides, step = [0] * len(shape), 1
    for axis in reversed(order):
        strides[axis], step = step, step * torch.sym_max(shape[axis], 1)
    return tuple(strides)


def inverse(order: Sequence[int]) -> Shape:
    return tuple(order.index(axis) for axis in range(len(order)))


@dataclasses.dataclass(frozen=True)
class Packing:
    scheme: Scheme
    shape: Shape
    order: Shape  # The axes lie in memory in this order, the outermost first.
    float_zero_points: bool = False

    def __post_init__(self) -> None:
        if len(self.shape) > MAX_RANK:
            raise ValueError(f"the tensor has {len(self.shape)} axes, and the limit is {MAX_RANK}")

    @functools.cached_property
    def extents(self) -> Extents:
        """Gives the extents of the finest block."""
        return self._extents_of(self.scheme.block)

    def _extents_of(self, block: Block) -> Extents:
        rank, follows_axis = len(self.shape), block == "row" or isinstance(block, int)
        if block is None or block == "tensor" or (rank == 0 and follows_axis):
            return (None,) * rank
        if isinstance(block, tuple):
            if rank < 2:
                raise ValueError(f"the tiles of {self.scheme} need two axes, not {self.shape}")
            return (1,) * (rank - 2) + block
        if (channels := channel_axis(block)) is not None:
            channels = self._axis(channels)
            return tuple(1 if axis == channels else None for axis in range(rank))
        along, run = self._axis(self.scheme.along), block if isinstance(block, int) else None
        return tuple(run if axis == along else 1 for axis in range(rank))

    def _axis(self, axis: int) -> int:
        if not -len(self.shape) <= axis < len(self.shape):
            raise ValueError(f"{self.scheme} names axis {axis}, which the shape {self.shape} lacks")
        return axis % len(self.shape)

    @functools.cached_property
    def block_shape(self) -> Shape:
        pairs = zip(self.shape, self.extents, strict=True)
        return tuple(max(size, 1) if extent is None else extent for size, extent in pairs)

    @functools.cached_property
    def grid(self) -> Shape:
        """Counts the finest blocks on each axis."""
        return self._counts(self.extents)

    def _counts(self, extents: Extents) -> Shape:
        pairs = zip(self.shape, extents, strict=True)
        return tuple(1 if extent is None else ceil_div(size, extent) for size, extent in pairs)

    @functools.cached_property
    def scale_grids(self) -> tuple[Grid, ...]:
        """Lists the levels of scales from the finest on, but for the global scale."""
        levels = self.scheme.levels
        return self._grids(SCALE_BUFFERS, levels[:-1] if self.scheme.global_scale else levels)

    @functools.cached_property
    def bias_grids(self) -> tuple[Grid, ...]:
        return self._grids(BIAS_BUFFERS, self.scheme.bias_levels)

    @functools.cached_property
    def zero_point_grid(self) -> Grid | None:
        element = self.scheme.element
        if not (self.scheme.zero_point and isinstance(element, Int)):
            return None
        # A given zero point may lie outside a narrow element's range.
        format = F32 if self.float_zero_points else Int(element.bits, signed=element.signed)
        return Grid("zero_points", format, self.extents, self.grid)

    @functools.cached_property
    def grids(self) -> tuple[Grid, ...]:
        """Describes every buffer but the codes."""
        return (*self.scale_grids, *self.bias_grids, *filter(None, [self.zero_point_grid]))

    def _grids(self, buffers: Sequence[str], levels: Sequence[Level]) -> tuple[Grid, ...]:
        extents = [self._extents_of(level.block) for level in levels]
        for fine, coarse in pairwise(extents):
            if any(b and (not a or b % a) for a, b in zip(fine, coarse, strict=True)):
                raise ValueError(
                    f"the tiles of {self.scheme} do not hold whole runs of the shape {self.shape}"
                )
        return tuple(
            Grid(buffer, level.format, each, self._counts(each))
            for buffer, level, each in zip(buffers, levels, extents, strict=False)
        )

    @functools.cached_property
    def rotated_axis(self) -> int | None:
        return self._axis(self.scheme.along) if self.scheme.rotation and self.shape else None

    @functools.cached_property
    def blocks(self) -> int:
        return math.prod(self.grid)

    @property
    def row_length(self) -> int:
        return self.shape[self.order[-1]] if self.shape else 1

    @property
    def pads_rows(self) -> bool:
        return self.row_length * self.scheme.element.bits % 8 != 0

    @functools.cached_property
    def merged_axes(self) -> Axes:
        """Gives the fewest axes that have the same blocks, with the finest block's extents."""
        return self.merged_axes_of(self.extents)

    def merged_axes_of(self, extents: Extents) -> Axes:
        """Gives the same axes with the extents of any level."""
        return tuple((size, blocks[extents]) for size, blocks in self._merged)

    @functools.cached_property
    def _merged(self) -> list[tuple[int, dict[Extents, int]]]:
        levels = {self.extents, *(grid.extents for grid in self.grids)}
        axes: list[tuple[int, dict[Extents, int]]] = []
        for axis in self.order:
            size = self.shape[axis]
            if size == 1:
                continue
            blocks = {each: min(each[axis] or size, size) for each in levels}
            while axes and all(
                extent == size or (axes[-1][1][each] == 1 and size % extent == 0)
                for each, extent in blocks.items()
            ):
                outer_size, outer = axes.pop()
                size, blocks = outer_size * size, {x: outer[x] * blocks[x] for x in levels}
            axes.append((size, blocks))
        return axes

    @property
    def suits_kernels(self) -> bool:
        """It is False only if other axes lie in memory between the two axes of a tile."""
        return not self.scheme._has_tiles or len(self._merged) <= 3

    @functools.cached_property
    def codes_shape(self) -> Shape:
        row_bytes = ceil_div(self.row_length * self.scheme.element.bits, 8)
        return (*permuted(self.shape, self.order[:-1]), row_bytes)

    @functools.cached_property
    def blocking(self) -> _native.quant.Blocking:
        return self._blocking(self.merged_axes, self.pads_rows)

    @functools.cached_property
    def blocking_without_codes(self) -> _native.quant.Blocking:
        return self._blocking(self.merged_axes, False)

    @functools.cached_property
    def level_blockings(self) -> list[_native.quant.Blocking]:
        """Gives that of each level of scales, and then of each level of biases."""
        grids = (*self.scale_grids, *self.bias_grids)
        return [self._blocking(self.merged_axes_of(grid.extents), False) for grid in grids]

    def _blocking(self, axes: Axes, pads_rows: bool) -> _native.quant.Blocking:
        sizes, block = zip(*((1, 1), (1, 1), (1, 1), *axes)[-3:], strict=True)
        row_length = self.row_length if pads_rows else math.prod(self.shape)
        return _native.quant.Blocking(sizes, block, row_length)

    @functools.cached_property
    def strides(self) -> Shape:
        """Gives the strides of a dense tensor whose axes lie in this order."""
        return strides_of(self.shape, self.order)

    @functools.cached_property
    def places(self) -> Shape:
        """Gives each axis's place in `order`."""
        return inverse(self.order)

    @functools.cached_property
    def unrotated(self) -> "Packing":
        """Describes the same buffers as numbers in the rotated basis."""
        return packing_of(unrotated(self.scheme), self.shape, self.order, self.float_zero_points)

    @functools.cached_property
    def of_any_rows(self) -> "Packing":
        """Stands for all the packings that differ from it only in their leading sizes."""
        return self.with_rows((0,) * (len(self.shape) - 1))

    @property
    def has_free_rows(self) -> bool:
        """Says whether the leading axes lie as one, whose strides do not depend on their sizes."""
        return self.order == tuple(range(len(self.shape))) and all(
            {*grid.extents[:-1]} in ({1}, {None}) for grid in self.grids
        )

    def with_rows(self, leading: Shape) -> "Packing":
        return packing_of(
            self.scheme, (*leading, *self.shape[-1:]), self.order, self.float_zero_points
        )

    def in_order(self, order: Sequence[int]) -> "Packing":
        return packing_of(self.scheme, self.shape, order, self.float_zero_points)

    @functools.cached_property
    def buffer_types(self) -> dict[str, BufferType]:
        """Gives the shape and dtype of each field of `Buffers` that it has, in their order."""
        types = {grid.buffer: self._buffer_type(grid) for grid in self.grids}
        types["codes"] = BufferType(self.codes_shape, torch.uint8)
        return {name: types[name] for name in Buffers._fields if name in types}

    @functools.cached_property
    def buffer_places(self) -> tuple[int, ...]:
        """Gives the index in `Buffers` of each field that it has."""
        return tuple(map(Buffers._fields.index, self.buffer_types))

    @functools.cached_property
    def buffer_shapes(self) -> list[Shape]:
        return [kind.shape for kind in self.buffer_types.values()]

    def _buffer_type(self, grid: Grid) -> BufferType:
        if grid.buffer == "zero_points" and self.float_zero_points:
            return BufferType((grid.blocks,), torch.float32)
        if grid.buffer == "zero_points":
            return BufferType((round_up(grid.nbytes, 4),), torch.uint8)
        has_global = grid.buffer == "scales" and self.scheme.global_scale
        return BufferType(
            (round_up(grid.nbytes, 4) + 4 if has_global else grid.nbytes,), torch.uint8
        )

    @property
    def nbytes(self) -> int:
        return sum(math.prod(shape) * dtype.itemsize for shape, dtype in self.buffer_types.values())

    def buffers_from(self, tensors: Iterable[torch.Tensor]) -> Buffers:
        """Undoes `Buffers.present`. It takes only as many tensors as it needs."""
        return Buffers(**dict(zip(self.buffer_types, tensors, strict=False)))

    def allocate(self, device: torch.device, codes: torch.Tensor | None = None) -> Buffers:
        buffers = {} if codes is None else {"codes": codes}
        for name, kind in self.buffer_types.items():
            if name not in buffers:
                buffers[name] = kind.allocate(device)
        return Buffers(**buffers)

    def assemble(
        self,
        codes: torch.Tensor,
        streams: Mapping[str, torch.Tensor],
        global_bytes: torch.Tensor | None,
    ) -> Buffers:
        """Makes buffers of the bytes of each grid, by adding their padding and the global scale."""
        buffers = {"codes": codes}
        for grid in self.grids:
            stream, kind = streams[grid.buffer], self.buffer_types[grid.buffer]
            tail = [global_bytes] if grid.buffer == "scales" and global_bytes is not None else []
            if tail or (grid.buffer == "zero_points" and not self.float_zero_points):
                stream = torch.cat([stream, stream.new_zeros(-grid.nbytes % 4), *tail])
            buffers[grid.buffer] = stream if kind.dtype == stream.dtype else stream.view(kind.dtype)
        return Buffers(**buffers)

    def allocator(self, device: torch.device) -> Callable[[], Buffers]:
        """Returns a function that does what `allocate` does, in less of the host's time."""
        types = self.buffer_types
        makers = [name in types and types[name].allocator(device) for name in Buffers._fields]
        return lambda: tuple.__new__(Buffers, [make() if make else None for make in makers])


_cached_packing = functools.lru_cache(maxsize=4096)(Packing)


def packing_of(
    scheme: Scheme, shape: Sequence[int], order: Sequence[int], float_zero_points: bool = False
) -> Packing:
    """Returns one object for equal packings, so that their properties are worked out once."""
    if torch._C._get_tracing_state() is not None:
        # Under torch.jit.trace, sizes are tensors.
        shape = [int(size) for size in shape]
    try:
        return _cached_packing(scheme, tuple(shape), tuple(order), float_zero_points)
    except TypeError:
        # The symbolic sizes of torch.compile have no hash.
        return Packing(scheme, tuple(shape), tuple(order), float_zero_points)


def can_guard(size: int | torch.SymInt) -> bool:
    """A size that depends on data has no value for a compiler to guard."""
    # Under torch.jit.trace, sizes are tensors.
    return isinstance(size, (int, torch.Tensor)) or size.node.has_hint()


def memory_order(x: torch.Tensor) -> Shape:
    """Returns the order in which x's axes lie if it is dense, and otherwise their own order."""
    own = tuple(range(x.dim()))
    if not all(map(can_guard, x.shape)) or x.is_contiguous():
        return own
    strides = x.stride()
    # Axes of size 1 go outermost, because as rows they would each be padded to a byte.
    order = tuple(sorted(own, key=lambda axis: (bool(x.shape[axis] != 1), -strides[axis])))
    return order if x.permute(order).is_contiguous() else own
