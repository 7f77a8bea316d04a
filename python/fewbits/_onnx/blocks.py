"""Maps our blocks to ONNX's, which are a whole tensor, the indices of an axis, or runs along one.

A grid is a tensor with one entry for each block, on the axes of the quantized tensor.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F

from .._quant import Extents, Shape, ceil_div
from .elements import BLOCKS_OPSET


class Blocks(NamedTuple):
    shape: Shape  # Sizes may be symbolic.
    extents: Extents

    @staticmethod
    def of(shape: Shape, extents: Extents) -> "Blocks":
        """A block that covers an axis of a fixed size counts as taking the whole axis."""
        pairs = zip(shape, extents, strict=True)
        whole = [isinstance(size, int) and size <= (extent or size) for size, extent in pairs]
        return Blocks(shape, tuple(None if w else e for w, e in zip(whole, extents, strict=True)))

    @property
    def grid(self) -> Shape:
        pairs = zip(self.shape, self.extents, strict=True)
        return tuple(1 if extent is None else ceil_div(size, extent) for size, extent in pairs)

    @property
    def attributes(self) -> dict[str, int]:
        """Gives those of QuantizeLinear and DequantizeLinear."""
        divided = {axis: extent for axis, extent in enumerate(self.extents) if extent}
        if not divided:
            return {}
        if list(divided.values()) == [1]:
            return {"axis": min(divided)}
        runs = {
            axis: extent or size
            for axis, (size, extent) in enumerate(zip(self.shape, self.extents, strict=True))
            if extent or isinstance(size, int)
        }
        axis = max(runs, key=lambda each: (runs[each], each))
        return {"axis": axis, "block_size": runs[axis]}

    @property
    def opset(self) -> int:
        return BLOCKS_OPSET if "block_size" in self.attributes else 0

    def for_onnx(self, grid: torch.Tensor) -> torch.Tensor:
        """Returns the grid as a node takes it. A tile's entry is repeated for each of its runs."""
        attributes = self.attributes
        if "block_size" not in attributes:
            return grid.reshape((-1,) if attributes else ())
        axis = attributes["axis"]
        sizes = [grid.shape[axis] if each == axis else n for each, n in enumerate(self.shape)]
        return self.spread(grid, but=axis).expand(sizes)

    def spread(self, grid: torch.Tensor, but: int | None = None) -> torch.Tensor:
        """Repeats the grid's entries, so that it broadcasts to the tensor."""
        for axis, (size, extent) in enumerate(zip(self.shape, self.extents, strict=True)):
            if axis != but and extent not in (None, 1):
                block = torch.arange(size, device=grid.device) // extent
                grid = grid.index_select(axis, block)
        return grid

    def reduced(self, x: torch.Tensor, reduce: Callable[..., torch.Tensor]) -> torch.Tensor:
        """Returns each block's least or greatest. A short block is filled with zeros."""
        if whole := [axis for axis, extent in enumerate(self.extents) if extent is None]:
            x = reduce(x, whole, keepdim=True)
        for axis, (count, extent) in enumerate(zip(self.grid, self.extents, strict=True)):
            if extent is None or extent == 1:
                continue
            missing = count * extent - self.shape[axis]
            if not isinstance(missing, int) or missing:
                x = F.pad(x, [0, 0] * (x.dim() - 1 - axis) + [0, missing])
            x = reduce(x.unflatten(axis, (count, extent)), axis + 1)
        return x
