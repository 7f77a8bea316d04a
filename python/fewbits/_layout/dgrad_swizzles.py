"""The swizzles of a strided data gradient, which order their own tiles as a GEMM swizzle does."""

from typing import ClassVar

from .. import _native
from .._native import dim3
from . import swizzles
from .layouts import Entries
from .values import Reduction, by_value, public

GemmCoord = _native.gemm.GemmCoord


@by_value
class _StridedDgrad:
    _order: ClassVar[_native.gemm.Swizzle]

    def get_tiled_shape(
        self,
        conv_operator: _native.conv.Operator,
        problem_size: _native.conv.ProblemSize,
        tile_size: GemmCoord,
        split_k_slices: int,
    ) -> GemmCoord:
        """Returns the number of tiles along M and N, and the number of slices.

        The pixels that meet the same filter taps form a phase, which gets whole rows of tiles.

        Args:
            conv_operator: it must be `Operator.dgrad`.
            problem_size: the convolution's sizes.
            tile_size: the (m, n, k) that one thread block computes at a time.
            split_k_slices: how many slices K is split into.
        """
        return _native.conv.strided_dgrad_tiled_shape(
            conv_operator, problem_size, tile_size, split_k_slices
        )

    def get_grid_shape(self, tiled_shape: GemmCoord) -> dim3:
        """Returns the launch grid for `tiled_shape`, which is a result of `get_tiled_shape`."""
        return self._order.get_grid_shape(tiled_shape)

    def get_tile(self, tiled_shape: GemmCoord, block: Entries) -> GemmCoord | None:
        """Returns the (row, column, slice) that `block` computes, or None if it is idle."""
        return self._order.get_tile(tiled_shape, block)

    def get_tile_at(self, tiled_shape: GemmCoord, index: int) -> GemmCoord:
        """Returns the (row, column, slice) that a persistent kernel computes at step `index`."""
        return self._order.get_tile_at(tiled_shape, index)

    def tag(self) -> str:
        """Returns the C++ type that stands for the swizzle in generated source."""
        return self._order.tag().replace("gemm::", "conv::StridedDgrad")

    def __reduce__(self) -> Reduction:
        return type(self), ()


@public
class StridedDgradIdentitySwizzle1(_StridedDgrad):
    """IdentitySwizzle1 over the tiles of a strided data gradient.

    It takes no arguments.

    Example:
        >>> problem = fb.conv.Conv2dProblemSize((1, 8, 8, 64), (16, 3, 3, 64), stride=(2, 2))
        >>> swizzle = fb.StridedDgradIdentitySwizzle1()
        >>> swizzle.get_tiled_shape(fb.conv.Operator.dgrad, problem, (64, 64, 32), 1)
        GemmCoord(4, 1, 1)
    """

    _order = swizzles.IdentitySwizzle1()


@public
class StridedDgradIdentitySwizzle4(_StridedDgrad):
    """IdentitySwizzle4 over the tiles of a strided data gradient.

    It takes no arguments.

    Example:
        >>> problem = fb.conv.Conv2dProblemSize((1, 8, 8, 64), (16, 3, 3, 64), stride=(2, 2))
        >>> swizzle = fb.StridedDgradIdentitySwizzle4()
        >>> swizzle.get_tiled_shape(fb.conv.Operator.dgrad, problem, (64, 64, 32), 1)
        GemmCoord(4, 1, 1)
    """

    _order = swizzles.IdentitySwizzle4()


@public
class StridedDgradHorizontalSwizzle(_StridedDgrad):
    """HorizontalSwizzle over the tiles of a strided data gradient.

    It takes no arguments.

    Example:
        >>> problem = fb.conv.Conv2dProblemSize((1, 8, 8, 64), (16, 3, 3, 64), stride=(2, 2))
        >>> swizzle = fb.StridedDgradHorizontalSwizzle()
        >>> swizzle.get_tiled_shape(fb.conv.Operator.dgrad, problem, (64, 64, 32), 1)
        GemmCoord(4, 1, 1)
    """

    _order = swizzles.HorizontalSwizzle()
