"""The main loop for chips without wgmma, and its maths (cpp/gemm/cuda/mma_sync.cuh).

A math says how the warps multiply one stage. `warps` gives their count along M and along N,
`sum_registers` what a thread's sums and their scales take, and `step_cycles` the time of one step.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

from ...._ops import Constraints, Problem
from ...._quant import ceil_div
from ..constants import DependentLaunchConstants, MmaSyncConstants, StoreConstants
from ..family import FIRST_WITH_FP8, Chip, Config, Tile
from ..shared_memory import Struct
from ..source import Launch, make_launch
from .decoding import DecodedOperands
from .instructions import mma_function
from .main_loop import NO_REGISTERS_TO_STREAM, MainLoop, Read
from .plain import PlainOperands

_SUM_REGISTERS = 128


@dataclass
class PlainMath:
    """Both operands come from shared memory by ldmatrix."""

    operands: PlainOperands
    header = "mma_sync.cuh"
    template = "PlainWarpMath<Config>"
    sizes = ((16, 64), (32, 64), (64, 64), (64, 128), (128, 128), (128, 256))

    def warps(self, tile: Tile) -> tuple[int, int]:
        m, n, _ = tile
        operands = self.operands
        a, b = operands.problem.a, operands.problem.b
        gathers_a = operands.patches and not operands.is_across_k
        needs_more = operands.is_promoted or gathers_a or a.zero_points or b.zero_points
        # Two such blocks share an SM, and one multiplies while the other waits at its barrier.
        if m == n == 128 and not needs_more:
            return 2, 2
        if m * n >= 64 * 128:
            return (2, 4) if n >= m else (4, 2)
        return (1, 4) if m <= 32 else (2, 2)

    def sum_registers(self, tile: Tile) -> int:
        (m, n, _), (warps_m, warps_n) = tile, self.warps(tile)
        registers = m * n // (32 * warps_m * warps_n) * (2 if self.operands.is_promoted else 1)
        has_column_scales = self.operands.scale_rows(tile)[1] == 1
        return registers + (n // warps_n // 4 if has_column_scales else 0)

    def step_cycles(self, tile: Tile) -> float:
        m, n, k = tile
        return k * self.operands.element_bytes * (m * n / 5000 + (m + n) / 200)


@dataclass
class DecodingMath:
    """Each warp decodes its own columns of B, which take the instruction's 16-row side."""

    operands: DecodedOperands
    header = "decoding_mma_sync.cuh"
    template = "DecodingWarpMath<Config>"
    sizes = ((16, 64), (32, 64), (32, 128), (64, 64), (64, 128))

    def warps(self, tile: Tile) -> tuple[int, int]:
        m, n, _ = tile
        is_small = n < 128 or m * n <= 64 * 128 // (1 + self.operands.is_promoted)
        return 1, 4 if is_small else 8

    def sum_registers(self, tile: Tile) -> int:
        return self.operands.sum_registers(tile) * tile[1] // (16 * self.warps(tile)[1])

    def step_cycles(self, tile: Tile) -> float:
        m, n, k = tile
        row_bytes = self.operands.planes * self.operands.element_bytes
        return k * (n / 62 + m * row_bytes * (n / 5700 + 1 / 80))


class MmaSync(MainLoop):
    """Loads what `read` describes with cp.async, not TMA, and runs `math` on each stage."""

    def __init__(
        self,
        read: Callable[[Problem, Constraints, bool], Read],
        math_of: Callable[[Read], PlainMath | DecodingMath],
        name: str,
        problem: Problem,
        chip: Chip,
        constraints: Constraints,
    ) -> None:
        self.math = math_of(read(problem, constraints, False))
        super().__init__(name, self.math.operands, chip, constraints)
        self._widens_fp8 = self.operands.kind == "fp8" and chip.capability < FIRST_WITH_FP8

    def tiles(self) -> list[Tile]:
        depth = self.operands.default_depth()
        return [(m, n, self._depth_of((m, n, depth))) for m, n in self.math.sizes]

    def _depth_of(self, tile: Tile) -> int:
        """A large tile of only four warps needs a second block beside it, on any chip."""
        is_large = self.math.warps(tile) == (2, 2) and tile[0] == 128
        is_cramped = 6 * sum(self.operands.stage_bytes(tile)) > self.chip.shared_bytes
        may_halve = self.phases == 1 and not self.operands.depth_objection(tile[2] // 2)
        return tile[2] // 2 if is_large and is_cramped and may_halve else tile[2]

    def objection(self, config: Config) -> str | None:
        m, n, k = config.tile
        warps_m, warps_n = self.math.warps(config.tile)
        if objection := self.operands.depth_objection(k) or self.finish_objection(config):
            return objection
        if objection := self.phase_objection(config):
            return objection
        if self.operands.is_across_k and (m.bit_count() > 1 or n.bit_count() > 1):
            return "m and n must be powers of two, as the operands are not K-major"
        if m % (16 * warps_m) or n % (16 * warps_n):
            return f"m must be a multiple of {16 * warps_m}, and n of {16 * warps_n}"
        if (registers := self.math.sum_registers(config.tile)) > _SUM_REGISTERS:
            return f"its sums need {registers} registers a thread; {_SUM_REGISTERS} fit"
        return "the pipeline needs 2 stages at least" if config.stages == 1 else None

    def default_stages(self, config: Config) -> int:
        fitting = [
            stages
            for stages in range(3, 5 if config.tile[0] < 64 and not self.operands.is_decoded else 4)
            if self.shared_bytes(config._replace(stages=stages)) <= self.chip.shared_bytes
        ]
        return max(fitting, default=2)

    def shared_memory(self, config: Config) -> Struct:
        warps_m, warps_n = self.math.warps(config.tile)
        return self.layout(
            config.tile,
            config.stages,
            warps_m * warps_n,
            self._store(config).slot_bytes,
            bool(config.finish),
        )

    def microseconds(self, config: Config) -> float:
        """The figures are fitted to an H200."""
        m, n, _ = config.tile
        steps, blocks, sums = self.steps(config), self.waves(config), m * n / 16384
        tiles, extra = 1.0, config.parallel * (1.25 + 0.37 * self.reduction_microseconds(config))
        if config.streams:
            each, others = self.streamed_steps(config)
            tiles = max(each / steps + bool(config.streams % self.tile_count(m, n)), 1)
            steps, blocks = each, ceil_div(config.streams, self.chip.multiprocessors)
            extra = 2.4 + 0.8 * sums * (1 + others)
        cycles = self.math.step_cycles(config.tile) * (1.2 if config.stages == 2 else 1)
        # The blocks that share an SM wait for their barriers at the same time.
        step = blocks * cycles + ceil_div(blocks, self._occupancy(config)) * (320 + cycles / 6)
        epilogue = sums * (0.8 + 0.11 * self.instructions(config.finish))
        busy, memory = steps * step / 1500 + tiles * blocks * epilogue, self.memory_microseconds
        return max(busy, memory) + 0.15 * min(busy, memory) + extra

    def stream_objection(self, config: Config) -> str | None:
        is_full = self.math.sum_registers(config.tile) == _SUM_REGISTERS
        return super().stream_objection(config) or (NO_REGISTERS_TO_STREAM if is_full else None)

    def stream_counts(self, config: Config) -> list[int]:
        sms, tiles = self.chip.multiprocessors, self.tile_count(*config.tile[:2])
        counts = {sms * (each + 1) for each in range(self._occupancy(config))}
        # Equal slices of each tile spare a block a second one.
        return sorted(counts | {each // tiles * tiles for each in counts if each >= 2 * tiles})

    def _occupancy(self, config: Config) -> int:
        """Estimates the blocks that an SM holds at once."""
        (m, n, _), threads = config.tile, 32 * math.prod(self.math.warps(config.tile))
        registers = 3 * self.math.sum_registers(config.tile) // 2 + (144 if m * n > 2048 else 112)
        by_registers = 2**16 // (threads * min(max(registers, 160), 256))
        return max(min(by_registers, self.chip.shared_bytes // self.shared_bytes(config)), 1)

    def notes(self, config: Config) -> list[str]:
        widened = ["fp8 is widened to float16, since this chip's tensor cores lack it"]
        return widened * self._widens_fp8 + super().notes(config)

    def launch(self, config: Config) -> Launch:
        operands = self.operands
        warps_m, warps_n = self.math.warps(config.tile)
        warps = warps_m * warps_n
        types = operands.types[::-1] if operands.is_decoded else operands.types
        loaders = ["LoaderOfA<Config>", f"LoaderOfB<Config, {self.math.template}::RowsOfB>"]
        if operands.is_across_k:
            loaders = ["AcrossK<Config, true>", "AcrossK<Config, false>"]
        if operands.patches:
            loaders[operands.patches.side] = f"Patches<Config, {warps}>"
        return make_launch(
            self.problem,
            name="fewbits_gemm_mma_sync",
            purpose="computes the product",
            header=self.math.header,
            template=f"MmaSync<Config, {', '.join(loaders)}, {self.math.template}>",
            constants=[
                *self.constants(config, swapped=operands.is_decoded),
                self._store(config),
                MmaSyncConstants(
                    threads=32 * warps,
                    column_warps=warps_m if operands.is_decoded else warps_n,
                    widened_fp8=self._widens_fp8,
                    e4m3_a=types[0] == "e4m3",
                    e4m3_b=types[1] == "e4m3",
                ),
                # It lets the next kernel start early, but does not itself: its blocks would then
                # crowd onto the SMs that come free first.
                DependentLaunchConstants(self.chip.is_hopper),
            ],
            blocks=config.streams
            or self.tile_count(*config.tile[:2], self.extents(config)) * config.split_k,
            threads=32 * warps,
            shared_memory=self.shared_memory(config),
            instruction=mma_function(("f16", "f16") if self._widens_fp8 else types),
        )

    def _store(self, config: Config) -> StoreConstants:
        side = 0 if self.operands.is_decoded else 1
        columns = config.tile[side] // self.math.warps(config.tile)[side]
        return self.store(config.parallel, bool(config.finish), columns, self.operands.is_decoded)
