"""The main loop for chips without wgmma, and its maths (cpp/gemm/cuda/mma_sync.cuh).

A math says how the warps multiply one stage. `warps` gives their count along M and along N,
`sum_registers` what a thread's sums and their scales take, and `step_cycles` the time of one step.
"""

from collections.abc import Callable
from dataclasses import dataclass

from ...._ops import Constraints, Problem
from ..constants import MmaSyncConstants, StoreConstants
from ..family import FIRST_WITH_FP8, Chip, Config, Tile
from ..shared_memory import Struct
from ..source import Launch, make_launch
from .decoding import DecodedOperands
from .instructions import mma_function
from .main_loop import MainLoop, Read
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
        return k * self.operands.element_bytes * (m * n / 2048 + (m + n) / 64)


@dataclass
class DecodingMath:
    """Each warp decodes its own columns of B, which take the instruction's 16-row side."""

    operands: DecodedOperands
    header = "decoding_mma_sync.cuh"
    template = "DecodingWarpMath<Config>"
    sizes = ((16, 64), (32, 64), (64, 64), (64, 128), (128, 128), (64, 256))

    def warps(self, tile: Tile) -> tuple[int, int]:
        m, n, _ = tile
        is_small = n < 128 or m * n <= 64 * 128 // (1 + self.operands.is_promoted)
        return 1, 4 if is_small else 8

    def sum_registers(self, tile: Tile) -> int:
        return self.operands.sum_registers(tile) * tile[1] // (16 * self.warps(tile)[1])

    def step_cycles(self, tile: Tile) -> float:
        m, n, k = tile
        # The figures are fitted to an H200. Its warps decode and multiply in turn.
        return k * n * (1 / 40 + m * self.operands.planes * self.operands.element_bytes / 2400)


class MmaSync(MainLoop):
    """Loads what `read` describes with cp.async, not TMA, and runs `math` on each stage."""

    def __init__(
        self,
        read: Callable[[Problem, Constraints, bool], Read],
        math: Callable[[Read], PlainMath | DecodingMath],
        name: str,
        problem: Problem,
        chip: Chip,
        constraints: Constraints,
    ) -> None:
        self.math = math(read(problem, constraints, False))
        super().__init__(name, self.math.operands, chip, constraints)
        self._widens_fp8 = self.operands.kind == "fp8" and chip.capability < FIRST_WITH_FP8

    def tiles(self) -> list[Tile]:
        return [(m, n, self.operands.default_depth()) for m, n in self.math.sizes]

    def objection(self, config: Config) -> str | None:
        m, n, k = config.tile
        warps_m, warps_n = self.math.warps(config.tile)
        if objection := self.operands.depth_objection(k) or self.finish_objection(config):
            return objection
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
        cycles = self.math.step_cycles(config.tile) * (1.2 if config.stages == 2 else 1)
        # A block that is alone on its SM waits for memory.
        step = max(self.waves(config) * cycles + 250, 1200 / (config.stages - 1))
        epilogue = config.tile[0] * config.tile[1] * self.instructions(config.finish) / 100
        busy = (self.steps(config) * step + self.waves(config) * epilogue) / 1500
        return max(busy, self.memory_microseconds) + 0.6 * self.reduction_microseconds(config)

    def notes(self, config: Config) -> list[str]:
        widened = ["fp8 is widened to float16, since this chip's tensor cores lack it"]
        return widened * self._widens_fp8 + super().notes(config)

    def launch(self, config: Config) -> Launch:
        operands = self.operands
        warps_m, warps_n = self.math.warps(config.tile)
        warps = warps_m * warps_n
        types = operands.types[::-1] if operands.is_decoded else operands.types
        a_loader = f"Patches<Config, {warps}>" if operands.patches else "LoaderOfA<Config>"
        return make_launch(
            self.problem,
            name="fewbits_gemm_mma_sync",
            purpose="computes the product",
            header=self.math.header,
            template=f"MmaSync<Config, {a_loader}, {self.math.template}>",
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
            ],
            blocks=self.tile_count(*config.tile[:2], self.extents(config)) * config.split_k,
            threads=32 * warps,
            shared_memory=self.shared_memory(config),
            instruction=mma_function(("f16", "f16") if self._widens_fp8 else types),
        )

    def _store(self, config: Config) -> StoreConstants:
        side = 0 if self.operands.is_decoded else 1
        columns = config.tile[side] // self.math.warps(config.tile)[side]
        return self.store(config.parallel, bool(config.finish), columns, self.operands.is_decoded)
