"""A packing says where a quantized tensor's codes, scales and zero points lie in their buffers.

codes        uint8 [outer axes in `order`..., bytes of a row]. A row is a little-endian bit stream,
             padded with zeros to a whole byte.
scales       uint8. One scale for each block, row-major over the grid in `order`; then, at the next
             multiple of 4 bytes, the float32 global scale.
zero points  in the scales' order: float32, or a stream at the element's width padded to 4 bytes.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from .. import _native
from .._formats import Scheme
from .._runtime import MAX_RANK, allocator

Shape = tuple[int, ...]


class Buffers(NamedTuple):
    codes: torch.Tensor
    scales: torch.Tensor | None
    zero_points: torch.Tensor | None


class BufferType(NamedTuple):
    shape: Shape
    dtype: torch.dtype

    def allocate(self, device: torch.device) -> torch.Tensor:
        return torch.empty(self.shape, dtype=self.dtype, device=device)

    def allocator(self, device: torch.device) -> Callable[[], torch.Tensor]:
        strides = strides_of(self.shape, range(len(self.shape)))
        return allocator(self.shape, strides, self.dtype, device)


class BufferTypes(NamedTuple):
    codes: BufferType
    scales: BufferType | None
    zero_points: BufferType | None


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
    def extents(self) -> tuple[int | None, ...]:
        """Gives a block's extent on each axis, or None where it takes the whole axis."""
        block, rank = self.scheme.block, len(self.shape)
        if block is None or block == "tensor" or (rank == 0 and self.scheme._follows_an_axis):
            return (None,) * rank
        if isinstance(block, tuple):
            if rank < 2:
                raise ValueError(f"the tiles of {self.scheme} need two axes, not {self.shape}")
            return (1,) * (rank - 2) + block
        if (channels := self.scheme._channel_axis) is not None:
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
        """Counts the blocks on each axis."""
        pairs = zip(self.shape, self.extents, strict=True)
        return tuple(1 if extent is None else ceil_div(size, extent) for size, extent in pairs)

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
    def merged_axes(self) -> tuple[tuple[int, int], ...]:
        """Gives the fewest (size, block extent) axes, in memory order, with the same blocks."""
        axes: list[tuple[int, int]] = []
        for axis in self.order:
            size = self.shape[axis]
            extent = min(self.block_shape[axis], size)
            if size == 1:
                continue
            while axes and (extent == size or (axes[-1][1] == 1 and size % extent == 0)):
                outer_size, outer_extent = axes.pop()
                size, extent = outer_size * size, outer_extent * extent
            axes.append((size, extent))
        return tuple(axes)

    @property
    def suits_kernels(self) -> bool:
        """It is False only if other axes lie in memory between the two axes of a tile."""
        return not isinstance(self.scheme.block, tuple) or len(self.merged_axes) <= 3

    @functools.cached_property
    def codes_shape(self) -> Shape:
        row_bytes = ceil_div(self.row_length * self.scheme.element.bits, 8)
        return (*permuted(self.shape, self.order[:-1]), row_bytes)

    @functools.cached_property
    def inner_scale_bytes(self) -> int:
        return self.blocks * (self.scheme.scale_format.bits // 8)

    @functools.cached_property
    def scale_bytes(self) -> int:
        inner = self.inner_scale_bytes
        return 4 * ceil_div(inner, 4) + 4 if self.scheme.global_scale else inner

    @functools.cached_property
    def blocking(self) -> _native.quant.Blocking:
        return self._blocking(self.pads_rows)

    @functools.cached_property
    def blocking_without_codes(self) -> _native.quant.Blocking:
        return self._blocking(False)

    def _blocking(self, pads_rows: bool) -> _native.quant.Blocking:
        sizes, block = zip(*((1, 1), (1, 1), (1, 1), *self.merged_axes)[-3:], strict=True)
        row_length = self.row_length if pads_rows else math.prod(self.shape)
        return _native.quant.Blocking(sizes, block, row_length)

    @functools.cached_property
    def strides(self) -> Shape:
        """Gives the strides of a dense tensor whose axes lie in this order."""
        return strides_of(self.shape, self.order)

    def in_order(self, order: Sequence[int]) -> "Packing":
        return packing_of(self.scheme, self.shape, order, self.float_zero_points)

    @functools.cached_property
    def buffer_types(self) -> BufferTypes:
        """Gives the shape and dtype of each field of `Buffers`, or None where it has no buffer."""
        scales = zero_points = None
        if self.scheme.block is not None:
            scales = BufferType((self.scale_bytes,), torch.uint8)
        if self.float_zero_points:
            zero_points = BufferType((self.blocks,), torch.float32)
        elif self.scheme.zero_point:
            words = ceil_div(self.blocks * self.scheme.element.bits, 32)
            zero_points = BufferType((4 * words,), torch.uint8)
        return BufferTypes(BufferType(self.codes_shape, torch.uint8), scales, zero_points)

    def allocate(self, device: torch.device, codes: torch.Tensor | None = None) -> Buffers:
        types = self.buffer_types
        return Buffers(
            types.codes.allocate(device) if codes is None else codes,
            None if types.scales is None else types.scales.allocate(device),
            None if types.zero_points is None else types.zero_points.allocate(device),
        )

    def allocator(self, device: torch.device) -> Callable[[], Buffers]:
        """Returns a function that does what `allocate` does, in less of the host's time."""
        types = self.buffer_types
        codes = types.codes.allocator(device)
        scales = types.scales.allocator(device) if types.scales else None
        zero_points = types.zero_points.allocator(device) if types.zero_points else None
        return lambda: Buffers(
            codes(), scales() if scales else None, zero_points() if zero_points else None
        )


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


def memory_order(x: torch.Tensor) -> Shape:
    """Returns the order in which x's axes lie if it is dense, and otherwise their own order."""
    own = tuple(range(x.dim()))
    if x.is_contiguous():
        return own
    strides = x.stride()
    # Axes of size 1 go outermost, because as rows they would each be padded to a byte.
    order = tuple(sorted(own, key=lambda axis: (bool(x.shape[axis] != 1), -strides[axis])))
    return order if x.permute(order).is_contiguous() else own
