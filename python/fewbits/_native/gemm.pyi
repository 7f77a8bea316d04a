from __future__ import annotations
import collections.abc
import enum
import fewbits._native
import fewbits._native.conv
import typing
import fewbits._native

__all__: list[str] = ["GemmCoord", "Mode", "Swizzle", "reorder_column"]

class Mode(enum.Enum):
    """
    How a plan treats a batch, or the slices of a split K.

    Under `Gemm` the slices of K add to the result in turn, and under `GemmSplitKParallel` a second
    kernel adds them up. `Batched` takes tensors with a batch axis, and `Array` lists of matrices.

    Example:
        >>> fb.gemm.Gemm(torch.float32, torch.float32, mode=fb.gemm.Mode.Batched).mode
        Mode.Batched
    """

    Array = ...
    Batched = ...
    Gemm = ...
    GemmSplitKParallel = ...
    Invalid = ...
    def __int__(self) -> int: ...

class GemmCoord:
    """
    The sizes of a matrix product, or of a tile.

    Args:
        m: the rows of A, C and D.
        n: the columns of B, C and D.
        k: the columns of A, and the rows of B.
        sizes: the tuple (m, n, k), in place of the three.

    Example:
        >>> size = fb.gemm.GemmCoord(128, 64, 32)
        >>> size.k(), size.mk()
        (32, MatrixCoord(128, 32))
    """
    @typing.overload
    def __init__(self, m: typing.Any, n: typing.Any, k: typing.Any) -> None: ...
    @typing.overload
    def __init__(self, sizes: tuple) -> None: ...
    def __iter__(self) -> collections.abc.Iterator: ...
    def __reduce_ex__(self, protocol: typing.SupportsInt | typing.SupportsIndex) -> typing.Any: ...
    def k(self) -> int: ...
    def kn(self) -> typing.Any:
        """
        The extent of B.
        """
    def m(self) -> int: ...
    def mk(self) -> typing.Any:
        """
        The extent of A.
        """
    def mn(self) -> typing.Any:
        """
        The extent of C and D.
        """
    def n(self) -> int: ...

class Swizzle:
    """
    Decides which thread block computes which output tile.
    """
    def __init__(self, name: str) -> None: ...
    def __reduce_ex__(self, protocol: typing.SupportsInt | typing.SupportsIndex) -> typing.Any: ...
    def get_grid_shape(self, tiled_shape: GemmCoord) -> fewbits._native.dim3:
        """
        Returns the launch grid.

        Args:
            tiled_shape: the result of `get_tiled_shape`.
        """
    def get_tile(self, tiled_shape: GemmCoord, block: typing.Any) -> GemmCoord | None:
        """
        Returns the (row, column, slice) that a block computes, or None if it is idle.

        Args:
            tiled_shape: the result of `get_tiled_shape`.
            block: the block's (x, y, z) in the grid.
        """
    def get_tile_at(
        self, tiled_shape: GemmCoord, index: typing.SupportsInt | typing.SupportsIndex
    ) -> GemmCoord:
        """
        Returns the (row, column, slice) that a persistent kernel computes at one step.

        Args:
            tiled_shape: the result of `get_tiled_shape`.
            index: the tile's number, in the order of the grid's blocks that are not idle.
        """
    @typing.overload
    def get_tiled_shape(
        self,
        problem_size: GemmCoord,
        tile_size: GemmCoord,
        split_k_slices: typing.SupportsInt | typing.SupportsIndex,
    ) -> GemmCoord:
        """
        Returns the number of tiles along M and N, and the number of slices.

        Args:
            problem_size: the product's (m, n, k).
            tile_size: the (m, n, k) that one thread block computes at a time.
            split_k_slices: how many slices K is split into.
        """
    @typing.overload
    def get_tiled_shape(
        self,
        conv_operator: fewbits._native.conv.Operator,
        problem_size: fewbits._native.conv.ProblemSize,
        tile_size: GemmCoord,
        split_k_slices: typing.SupportsInt | typing.SupportsIndex,
    ) -> GemmCoord:
        """
        Returns the same for the implicit GEMM of a convolution's operator and problem.
        """
    def tag(self) -> str:
        """
        Returns the C++ type that stands for the swizzle in generated source.
        """
    @property
    def _name(self) -> str: ...

def reorder_column(dest: fewbits._native.HostView, src: fewbits._native.HostView) -> None: ...
