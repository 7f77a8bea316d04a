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
    What a launch's batch count counts.
    """

    Array = ...
    Batched = ...
    Gemm = ...
    GemmSplitKParallel = ...
    Invalid = ...
    def __int__(self) -> int: ...

class GemmCoord:
    """
    The sizes of a product: A is (m, k), B is (k, n), C and D are (m, n).
    """
    @typing.overload
    def __init__(self, m: typing.Any, n: typing.Any, k: typing.Any) -> None: ...
    @typing.overload
    def __init__(self, sizes: tuple) -> None: ...
    def __iter__(self) -> collections.abc.Iterator: ...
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
    def get_grid_shape(self, tiled_shape: GemmCoord) -> fewbits._native.dim3:
        """
        The launch grid.
        """
    def get_tile(self, tiled_shape: GemmCoord, block: typing.Any) -> GemmCoord | None:
        """
        The (row, column, slice) that a block of the grid computes; None if it is idle.
        """
    def get_tile_at(
        self, tiled_shape: GemmCoord, index: typing.SupportsInt | typing.SupportsIndex
    ) -> GemmCoord:
        """
        The tile that a persistent kernel takes in that turn.
        """
    @typing.overload
    def get_tiled_shape(
        self,
        problem_size: GemmCoord,
        tile_size: GemmCoord,
        split_k_slices: typing.SupportsInt | typing.SupportsIndex,
    ) -> GemmCoord:
        """
        The count of tiles along M and N, and of slices.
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
        The same for a convolution's implicit GEMM.
        """
    def tag(self) -> str:
        """
        The C++ type that stands for it in generated source.
        """
    @property
    def _name(self) -> str: ...

def reorder_column(dest: fewbits._native.HostView, src: fewbits._native.HostView) -> None: ...
