"""How Hopper's consumers multiply a stage, for each way of reading the operands.

A math has the same members whichever way that is, and `PlainMath` documents them.
"""

from typing import NamedTuple

from ...._ops import Constraints
from ..constants import Scaling
from ..family import Config, Rung, Tile
from .decoding import DecodedOperands
from .operands import Operands
from .plain import PlainOperands

# A tile's side can take the instruction's 64 rows if it has one of these lengths.
ROW_COUNTS = (64, 128, 256)
_WIDEST_OF_FOUR_CONSUMERS = 96
_PANEL_BYTES = 128


class Shape(NamedTuple):
    """Describes a tile as the tensor cores see it."""

    swapped: bool  # If it is True, B takes the 64-row side.
    rows: int
    columns: int
    consumers: int  # Each is a warpgroup.
    consumers_along_k: int  # This many take the same rows, and a part of each stage's K.
    instruction_columns: int
    sum_registers: int  # Each thread has this many.


def sum_room(consumers: int, has_gather_warps: bool, has_epilogue_warps: bool) -> int:
    """Returns how many of a consumer's registers its sums may take.

    A consumer has 232 in all. Beside gather warps, one consumer has 168, and two have 200 each.
    Beside epilogue warps, two have 184 each.
    """
    if has_epilogue_warps:
        return {1: 112, 2: 144}[consumers]
    return {1: 112, 2: 160}[consumers] if has_gather_warps else 192


def _narrowest(operands: Operands) -> tuple[int, ...]:
    """Returns the n of the shortest tiles. A block whose scale is derived must lie within one."""
    return (64, 128) if operands.problem.derives_scales else (64,)


class PlainMath:
    """wgmma reads both operands from shared memory (wgmma.cuh)."""

    header = "wgmma.cuh"
    template = "Pipeline<Config, TmaLoader<Config>, PlainMath<Config>>"
    clusters = ((1, 1), (2, 1), (1, 2))  # These are worth trying.
    fewest_rows = 16  # A tile has at least this many rows of A.
    most_stages = 12

    def __init__(self, operands: PlainOperands, constraints: Constraints) -> None:
        self.operands, self.has_gather_warps = operands, False
        if patches := operands.patches:
            depth = constraints.tile[2] if constraints.tile else operands.default_depth()
            self.has_gather_warps = not patches.suits_tma(depth if patches.is_a else 64)

    def tiles(self, rows: int) -> list[Tile]:
        """Returns the tiles that are worth trying for a matrix or group of that many rows."""
        sizes = [(m, n) for m in (16, 32) if rows <= 2 * m for n in _narrowest(self.operands)]
        sizes += [(64, n) for n in ((32, 48, 64, 112, 128, 256) if rows > 32 else (64,))]
        if rows > 64:
            sizes += [(128, n) for n in (32, 48, 64, 96, 112, 128, 160, 192, 224, 256)]
        if rows > 128 and self.operands.patches:
            sizes.append((256, 64))
        return [(m, n, self.operands.default_depth()) for m, n in sizes]

    def ladder(self, rows: int) -> list[Rung]:
        """Returns the rungs for that many rows.

        On an H200 they reach 0.96 of the best of 20 tiles, on the layers of `fewbits bench layers`.
        """
        k = self.operands.default_depth()
        # A group has few tiles along M to share B among.
        pair = (1, 2) if self.operands.problem.grouped else (2, 1)
        if rows <= 32:
            return [Rung((16, 64, k)), Rung((32, 64, k), blocks_per_sm=2)][: 1 + (rows > 16)]
        rungs = [Rung((64, 64, k), blocks_per_sm=2)]
        if rows > 64:
            rungs += [Rung((128, 64, k)), Rung((128, 128, k))]
            rungs += [Rung((128, n, k), pair) for n in (160, 192, 256)]
        return rungs

    def objection(self, tile: Tile) -> str | None:
        # A swizzled tile starts at a multiple of 1024 bytes.
        is_short = tile[2] * self.operands.element_bytes == 32 and (tile[0] % 32 or tile[1] % 32)
        return f"where k is {tile[2]}, m and n must be multiples of 32" if is_short else None

    def shape(self, tile: Tile, blocks_per_sm: int, has_epilogue_warps: bool) -> Shape:
        """Divides a tile among the consumers and their instructions."""
        operands, swapped = self.operands, tile[0] not in ROW_COUNTS
        rows, columns = (tile[1], tile[0]) if swapped else tile[:2]
        is_large = self.has_gather_warps or columns > _WIDEST_OF_FOUR_CONSUMERS
        consumers = 1 if blocks_per_sm > 1 and is_large else min(rows // 64, 2)
        totals = rows * columns // (128 * consumers)
        if not operands.is_promoted:
            return Shape(swapped, rows, columns, consumers, 1, columns, totals)
        # An instruction's sums, and any scales of its columns, need registers beside the totals.
        has_column_scales = operands.scale_rows(tile)[0 if swapped else 1] == 1
        room = sum_room(consumers, self.has_gather_warps, has_epilogue_warps)
        for width in range(columns, 0, -16 if operands.kind == "int8" else -8):
            registers = totals + width // 2 + has_column_scales * width // 2
            if columns % width == 0 and (registers <= room or width <= 64):
                break
        return Shape(swapped, rows, columns, consumers, 1, width, registers)

    def enough_stages(self, tile: Tile) -> int:
        """Returns the stages that a block needs before it leaves room for the next kernel's."""
        return 8

    def step_cycles(
        self, config: Config, shape: Shape, steps: int, busy_share: float, is_crowded: bool
    ) -> tuple[float, float]:
        """Estimates the cycles for which one step along K needs the SM, and its latency.

        Another block can work during the latency. The figures are for 1.78 GHz, fitted to an H200
        and an H100 on the benchmarks' shapes.

        Args:
            config: the configuration to cost.
            shape: how its tile is divided.
            steps: the steps of one tile.
            busy_share: the share of the SMs that an average wave keeps busy.
            is_crowded: whether there are more blocks than SMs.
        """
        (m, n, k), (cluster_m, cluster_n) = config.tile, config.cluster
        operands, patches = self.operands, self.operands.patches
        depth = k * operands.element_bytes / 128  # Its unit is 128 bytes.
        width = shape.instruction_columns
        math = m * n // (16 * width) * depth * max(width / 2, 16 + width / 4)
        # Moving data draws power, and a busy chip then lowers its clock.
        traffic = (0.5 * (m + n) + 0.05 * (m / cluster_n + n / cluster_m)) * depth
        math += traffic * busy_share
        if operands.scale_rows(config.tile) == (1, 1):
            # Each sum has a scale of its own. Narrow instructions leave no time to hide that work.
            math *= 1.75 if width == shape.columns else 2.3
        # However small the tile, a step waits for its own instructions, and for memory.
        latency = 220 + (2.6 if operands.is_promoted else 1.6) * shape.columns
        latency *= 1 if config.cluster == (1, 1) else 1.1
        if patches and self.has_gather_warps:
            math += 0.56 * config.tile[patches.side] * depth
            math += 0 if config.cluster == (1, 1) else 29
        elif patches:
            # TMA is slower in im2col mode, and so is a cluster that waits for two sets of patches.
            latency = max(latency, 450)
            math *= 1.1 if config.cluster[patches.side] > 1 else 1
        loading = 2.5 * n * depth
        # A cluster's blocks share one path to L2, which long slices of transposed operands fill.
        if config.cluster_slices > 1 and steps > 40 and not all(operands.along_k):
            loading = max(loading, 0.024 * sum(operands.stage_bytes(config.tile)))
        busy = max(math * (1.25 if config.blocks_per_sm > 1 else 1), loading)
        return busy, max(latency, 1800 / (config.stages - 0.5))

    def box(self, config: Config, side: int) -> list[int]:
        """Returns the TMA box of A (side 0) or of B, with the inner axis first."""
        rows, k, sharers = config.tile[side], config.tile[2], config.cluster[1 - side]
        return [k, rows // sharers] if self.operands.along_k[side] else [64, k // sharers]


class DecodingMath:
    """B is decoded into the registers of wgmma's 64-row operand (decoding_wgmma.cuh)."""

    header = "decoding_wgmma.cuh"
    template = "Pipeline<Config, DecodingLoader<Config>, DecodingMath<Config>>"
    clusters = ((1, 1), (1, 2))
    fewest_rows = 8
    most_stages = 8

    def __init__(self, operands: DecodedOperands, constraints: Constraints) -> None:
        self.operands, self._is_batch_invariant = operands, constraints.batch_invariant
        self._panel_k = _PANEL_BYTES // operands.element_bytes
        patches = operands.patches
        self.has_gather_warps = patches is not None and not patches.suits_tma(self._panel_k)

    def tiles(self, rows: int) -> list[Tile]:
        # Gather warps leave no registers for the tallest tiles.
        rows = min(rows, 80) if self.has_gather_warps else rows
        sizes = [
            m
            for m in (16, 32, 48, 64, 96, 128, 192, 208, 256)
            if min(rows / 2, 64) <= m < 2 * rows + 16
        ]
        if rows <= self.fewest_rows and not self.has_gather_warps:
            sizes = [self.fewest_rows]
        return [
            (m, n, k)
            for m in sizes
            for n in ((64, 128) if m > 16 else _narrowest(self.operands))
            for k in ((128, 64) if m >= 128 else (128, 256))
        ]

    def ladder(self, rows: int) -> list[Rung]:
        operands = self.operands
        if operands.planes > 1:
            return []
        deep = 128 if operands.depth_objection(256) else 256
        if rows <= self.fewest_rows and operands.problem.grouped:
            return [Rung((self.fewest_rows, 64, deep), blocks_per_sm=2)]
        if rows <= 32:
            rungs = [Rung((16, 64, deep), blocks_per_sm=2)]
            blocks = 2 if operands.element_bytes == 1 else 1
            rungs.append(Rung((32, 64, deep), blocks_per_sm=blocks))
            return rungs[: 1 + (rows > 16)]
        rungs = [Rung((64, 64, 128), blocks_per_sm=2), *[Rung((64, 64, 256))] * (deep == 256)]
        if operands.is_promoted:
            rungs.append(Rung((128, 64, 128), blocks_per_sm=2))
            return [*rungs, *(Rung((m, 128, 128), (1, 2)) for m in (128, 176))]
        shallow = 128 if operands.depth_objection(64) else 64
        rungs += [Rung((m, 128, 128)) for m in (96, 128)]
        return [*rungs, Rung((256, 128, shallow), (1, 2))]

    def objection(self, tile: Tile) -> str | None:
        return None if tile[1] in (64, 128) else "n must be 64 or 128"

    def shape(self, tile: Tile, blocks_per_sm: int, has_epilogue_warps: bool) -> Shape:
        m, n, k = tile
        # A lone consumer leaves two fifths of the instruction slots idle.
        is_lone = n == 64 and m <= 64 and k >= max(4 * m, 128)
        along_k = 2 if is_lone and not self._is_batch_invariant else 1
        # Two pieces of decoded weights, of four registers an instruction, lie beside the sums.
        weights = 8 * self.operands.piece_mma_steps(tile, along_k)
        registers = self.operands.sum_registers(tile, along_k) + weights
        return Shape(True, n, m, n // 64 * along_k, along_k, m, registers)

    def enough_stages(self, tile: Tile) -> int:
        return 4 if tile[0] == self.fewest_rows else 7

    def step_cycles(
        self, config: Config, shape: Shape, steps: int, busy_share: float, is_crowded: bool
    ) -> tuple[float, float]:
        # The figures are fitted to an H200.
        operands = self.operands
        m, k = config.tile[0], config.tile[2] // shape.consumers_along_k
        for_each_code = 2.0 if operands.decoding.code_bits > 4 else 1.2
        scales_weights = operands.decoding.scaling == Scaling.WEIGHTS
        for_each_block = 16 if scales_weights else 1.1 * m * operands.is_promoted
        decoding = k * (for_each_code + for_each_block / operands.decoder.span)
        math = k * operands.element_bytes / 32 * max(m / 2, 16) * operands.planes
        traffic = sum(operands.stage_bytes(config.tile)) / 128
        busy = 32 + shape.consumers * (0.94 * decoding + 0.68 * math) + traffic * busy_share
        busy = max(busy, shape.consumers * math)
        # A second block fills idle instruction slots, and a third stage hides a late copy.
        busy *= 0.86 if config.blocks_per_sm > 1 and is_crowded else 1
        busy *= 1.2 if config.stages == 2 else 1
        return busy, max(235 + 0.76 * decoding + 0.27 * math, 1400 / (config.stages - 1))

    def box(self, config: Config, side: int) -> list[int]:
        code_bytes = config.tile[2] * self.operands.decoding.code_bits // 8
        rows = config.tile[side] // config.cluster[1 - side]
        return [self._panel_k if side == 0 else code_bytes, rows]
