"""The swizzles of a strided data gradient: tiles of their own, taken in a GEMM swizzle's order."""

from typing import ClassVar

from .. import _native
from .._native import dim3
from . import swizzles
from .layouts import Entries
from .values import Recipe, by_recipe, public

GemmCoord = _native.gemm.GemmCoord


@by_recipe
class _StridedDgrad:
    _order: ClassVar[_native.gemm.Swizzle]

    def get_tiled_shape(
        self,
        conv_operator: _native.conv.Operator,
        problem_size: _native.conv.ProblemSize,
        tile_size: GemmCoord,
        split_k_slices: int,
    ) -> GemmCoord:
        """The count of tiles along M and N, and of slices. Each phase has whole rows of tiles."""
        return _native.conv.strided_dgrad_tiled_shape(
            conv_operator, problem_size, tile_size, split_k_slices
        )

    def get_grid_shape(self, tiled_shape: GemmCoord) -> dim3:
        """The launch grid."""
        return self._order.get_grid_shape(tiled_shape)

    def get_tile(self, tiled_shape: GemmCoord, block: Entries) -> GemmCoord | None:
        """The (row, column, slice) that a block of the grid computes; None if it is idle."""
        return self._order.get_tile(tiled_shape, block)

    def get_tile_at(self, tiled_shape: GemmCoord, index: int) -> GemmCoord:
        """The tile that a persistent kernel takes in that turn."""
        return self._order.get_tile_at(tiled_shape, index)

    def tag(self) -> str:
        """The C++ type that stands for it in generated source."""
        return self._order.tag().replace("gemm::", "conv::StridedDgrad")

    def __reduce__(self) -> Recipe:
        return type(self), ()


@public
class StridedDgradIdentitySwizzle1(_StridedDgrad):
    """IdentitySwizzle1 over the tiles of a strided data gradient."""

    _order = swizzles.IdentitySwizzle1()


@public
class StridedDgradIdentitySwizzle4(_StridedDgrad):
    """IdentitySwizzle4 over the tiles of a strided data gradient."""

    _order = swizzles.IdentitySwizzle4()


@public
class StridedDgradHorizontalSwizzle(_StridedDgrad):
    """HorizontalSwizzle over the tiles of a strided data gradient."""

    _order = swizzles.HorizontalSwizzle()
