"""How the mma.sync main loop multiplies a stage, for each way of reading the operands."""

from collections.abc import Iterable
from typing import Protocol

from ..constants import Constants
from ..family import Tile
from .decoding import DecodedOperands
from .plain import PlainOperands


class Math(Protocol):
    header: str
    # These name the C++ classes that load A where it is not gathered, load B, and multiply.
    a_loader: str
    b_loader: str
    template: str
    swapped: bool  # whether B takes the instruction's 16-row side

    def tiles(self) -> Iterable[Tile]:
        """Returns the tiles that are worth trying."""

    def warps(self, tile: Tile) -> tuple[int, int]:
        """Returns the count of warps along M and along N."""

    def sum_registers(self, tile: Tile) -> int:
        """Returns the registers that a thread's sums and their scales take."""

    def step_cycles(self, tile: Tile) -> float:
        """Estimates the time of one step along K."""

    def constants(self, tile: Tile) -> list[Constants]:
        """Returns the constants that only this math reads."""


class PlainMath:
    """Both operands come from shared memory by ldmatrix (mma_sync.cuh)."""

    header = "mma_sync.cuh"
    a_loader = "LoaderOfA<Config>"
    b_loader = "LoaderOfB<Config>"
    template = "PlainWarpMath<Config>"
    swapped = False

    def __init__(self, operands: PlainOperands) -> None:
        self._operands = operands

    def tiles(self) -> Iterable[Tile]:
        sizes = [(16, 64), (32, 64), (64, 64), (64, 128), (128, 128), (128, 256)]
        return [(m, n, self._operands.default_depth()) for m, n in sizes]

    def warps(self, tile: Tile) -> tuple[int, int]:
        m, n, _ = tile
        if m * n >= 64 * 128:
            return (2, 4) if n >= m else (4, 2)
        return (1, 4) if m <= 32 else (2, 2)

    def sum_registers(self, tile: Tile) -> int:
        (m, n, _), (warps_m, warps_n) = tile, self.warps(tile)
        registers = m * n // (32 * warps_m * warps_n) * (2 if self._operands.is_promoted else 1)
        has_column_scales = self._operands.scale_rows(tile)[1] == 1
        return registers + (n // warps_n // 4 if has_column_scales else 0)

    def step_cycles(self, tile: Tile) -> float:
        m, n, k = tile
        return k * self._operands.element_bytes * (m * n / 2048 + (m + n) / 64)

    def constants(self, tile: Tile) -> list[Constants]:
        return [self._operands.scale_constants(tile)]


class DecodingMath:
    """Each warp decodes its own columns of B, for all the rows of A (decoding_mma_sync.cuh)."""

    header = "decoding_mma_sync.cuh"
    a_loader = "LoaderOfA<Config, Config::kPlanes>"
    b_loader = "LoaderOfCodes<Config>"
    template = "DecodingWarpMath<Config>"
    swapped = True

    def __init__(self, operands: DecodedOperands) -> None:
        self._operands = operands

    def tiles(self) -> Iterable[Tile]:
        sizes = [(16, 64), (32, 64), (32, 128), (64, 128), (128, 128), (64, 256)]
        return [(m, n, self._operands.default_depth()) for m, n in sizes]

    def warps(self, tile: Tile) -> tuple[int, int]:
        m, n, _ = tile
        is_small = n < 128 or m * n <= 64 * 128 // (1 + self._operands.is_promoted)
        return 1, 4 if is_small else 8

    def sum_registers(self, tile: Tile) -> int:
        return self._operands.sum_registers(tile) * tile[1] // (16 * self.warps(tile)[1])

    def step_cycles(self, tile: Tile) -> float:
        (m, n, k), operands = tile, self._operands
        math = m * n * operands.planes * operands.element_bytes / 2048
        return k * (max(math, n / 24) + (m + n) / 64)

    def constants(self, tile: Tile) -> list[Constants]:
        return [self._operands.decoder_constants, self._operands.tile_constants(tile)]
