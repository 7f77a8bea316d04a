"""The main loop for chips without wgmma: cp.async and mma.sync (cpp/gemm/cuda/mma_sync.cuh)."""

from collections.abc import Callable, Iterable
from typing import TypeVar

from ...._ops import Problem
from ...._quant import ceil_div
from .. import shared_memory
from ..constants import MmaSyncConstants
from ..family import PRODUCT_PURPOSE, Chip, Config, Constraints, Launch, Tile, make_launch
from ..shared_memory import Struct
from .epilogue import Chunk
from .instructions import mma_function
from .main_loop import MainLoop
from .mma_sync_math import Math
from .operands import FIRST_WITH_FP8, Loads, Operands

_LOADS = Loads(reads_across_k=False, reads_whole_vectors=True)
_SUM_REGISTERS = 128

_Read = TypeVar("_Read", bound=Operands)


def compose(
    read: Callable[[Problem, Loads, Constraints], _Read], math: Callable[[_Read], Math]
) -> Callable[[str, Problem, Chip, Constraints], "MmaSync"]:
    """Returns the builder of a family that runs `math` on what `read` gives, in this main loop."""

    def build(name: str, problem: Problem, chip: Chip, constraints: Constraints) -> MmaSync:
        operands = read(problem, _LOADS, constraints)
        return MmaSync(name, operands, math(operands), chip, constraints)

    return build


class MmaSync(MainLoop):
    def __init__(
        self, name: str, operands: Operands, math: Math, chip: Chip, constraints: Constraints
    ) -> None:
        super().__init__(name, operands, chip, constraints, has_tma=False)
        self.math = math
        self._widens_fp8 = operands.kind == "fp8" and chip.capability < FIRST_WITH_FP8

    def tiles(self) -> Iterable[Tile]:
        return self.math.tiles()

    def objection(self, config: Config) -> str | None:
        m, n, k = config.tile
        warps_m, warps_n = self.math.warps(config.tile)
        if objection := self.operands.depth_objection(k):
            return objection
        if m % (16 * warps_m) or n % (16 * warps_n):
            return f"m must be a multiple of {16 * warps_m}, and n of {16 * warps_n}"
        if (registers := self.math.sum_registers(config.tile)) > _SUM_REGISTERS:
            return f"its sums need {registers} registers a thread; {_SUM_REGISTERS} fit"
        return "the pipeline needs 2 stages at least" if config.stages == 1 else None

    def default_stages(self, config: Config) -> int:
        fitting = [
            stages
            for stages in range(3, 5 if config.tile[0] < 64 else 4)
            if self.shared_bytes(config._replace(stages=stages)) <= self.chip.shared_bytes
        ]
        return max(fitting, default=2)

    def shared_memory(self, config: Config) -> Struct:
        warps_m, warps_n = self.math.warps(config.tile)
        tile, slot_bytes = self.tile_memory(config.tile), self._chunk(config).slot_bytes
        return shared_memory.of_mma_sync(tile, config.stages, warps_m * warps_n, slot_bytes)

    def microseconds(self, config: Config) -> float:
        m, n, _ = config.tile
        cycles = self.math.step_cycles(config.tile) * (1.2 if config.stages == 2 else 1)
        blocks = self.likely_tile_count(m, n) * config.split_k
        # A block that is alone on its SM waits for memory.
        step = max(ceil_div(blocks, self.chip.multiprocessors) * cycles, 1200 / (config.stages - 1))
        busy = self.steps(config) * step / 1500
        return max(busy, self.operands.memory_microseconds()) + self.reduction_microseconds(config)

    def notes(self, config: Config) -> list[str]:
        widened = ["fp8 is widened to float16, since this chip's tensor cores lack it"]
        return widened * self._widens_fp8 + self.operands.notes(config.tile)

    def launch(self, config: Config) -> Launch:
        operands, math = self.operands, self.math
        warps_m, warps_n = math.warps(config.tile)
        warps = warps_m * warps_n
        types = operands.types[::-1] if math.swapped else operands.types
        a_loader = f"Patches<Config, {warps}>" if operands.patches else math.a_loader
        return make_launch(
            self.problem,
            name="fewbits_gemm_mma_sync",
            purpose=PRODUCT_PURPOSE,
            header=math.header,
            template=f"MmaSync<Config, {a_loader}, {math.b_loader}, {math.template}>",
            constants=[
                *self.common_constants(config),
                self.epilogue.store_constants(self._chunk(config), slots=1),
                *math.constants(config.tile),
                MmaSyncConstants(
                    stages=config.stages,
                    swapped=math.swapped,
                    threads=32 * warps,
                    column_warps=warps_m if math.swapped else warps_n,
                    widened_fp8=self._widens_fp8,
                    e4m3_a=types[0] == "e4m3",
                    e4m3_b=types[1] == "e4m3",
                ),
            ],
            blocks=self.tile_count(*config.tile[:2]) * config.split_k,
            threads=32 * warps,
            shared_memory=self.shared_memory(config),
            instruction=mma_function(
                operands.instruction_type, ("f16", "f16") if self._widens_fp8 else types
            ),
        )

    def _chunk(self, config: Config) -> Chunk:
        side = 0 if self.math.swapped else 1
        columns = config.tile[side] // self.math.warps(config.tile)[side]
        return self.epilogue.chunk(config, columns, self.math.swapped)
