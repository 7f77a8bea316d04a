"""The kernel for chips without wgmma: cpp/gemm/cuda/warp_mma.cuh."""

from collections.abc import Iterable

from ..._native import OpClass
from .family import Config, Launch, Tile, ceil_div
from .source import kernel_source, mma_function
from .tensor_cores import FIRST_WITH_FP8, Chunk, TensorCoreFamily

_SUM_REGISTERS = 128


class WarpMma(TensorCoreFamily):
    name = "mma.sync"
    op_classes = (OpClass.TensorOp, OpClass.WmmaTensorOp)
    header = "warp_mma.cuh"
    loader_of_a = "LinesOfA<Config>"
    b_and_math = "LinesOfB<Config>, WarpMath<Config>"
    swapped = False
    reads_whole_pieces = True

    def warps(self, tile: Tile) -> tuple[int, int]:
        """Along M and along N: eight for a large tile, else four."""
        m, n, _ = tile
        if m * n >= 64 * 128:
            return (2, 4) if n >= m else (4, 2)
        return (1, 4) if m <= 32 else (2, 2)

    def sum_registers(self, config: Config) -> int:
        tile = config.tile
        (m, n, _), (warps_m, warps_n) = tile, self.warps(tile)
        registers = m * n // (32 * warps_m * warps_n) * (2 if self.is_promoted else 1)
        return registers + (n // warps_n // 4 if self.scale_lines(tile)[1] == 1 else 0)

    def step_cycles(self, config: Config) -> float:
        m, n, k = config.tile
        return k * self.element_bytes * (m * n / 2048 + (m + n) / 64)

    def tiles(self) -> Iterable[Tile]:
        sizes = [(16, 64), (32, 64), (64, 64), (64, 128), (128, 128), (128, 256)]
        return [(m, n, self.tile_depth()) for m, n in sizes]

    def objection(self, config: Config) -> str | None:
        m, n, k = config.tile
        warps_m, warps_n = self.warps(config.tile)
        if objection := self.depth_objection(k):
            return objection
        if m % (16 * warps_m) or n % (16 * warps_n):
            return f"m must be a multiple of {16 * warps_m}, and n of {16 * warps_n}"
        if (registers := self.sum_registers(config)) > _SUM_REGISTERS:
            return f"its sums need {registers} registers a thread; {_SUM_REGISTERS} fit"
        return "the pipeline needs 2 stages at least" if config.stages == 1 else None

    def default_stages(self, config: Config) -> int:
        fitting = [
            stages
            for stages in range(3, 5 if config.tile[0] < 64 else 4)
            if self.shared_bytes(config._replace(stages=stages)) <= self.chip.shared_bytes
        ]
        return max(fitting, default=2)

    def shared_bytes(self, config: Config) -> int:
        warps_m, warps_n = self.warps(config.tile)
        stages = config.stages * sum(self.stage_bytes(config.tile))
        return max(stages, warps_m * warps_n * self._chunk(config).slot_bytes) + self.terms_bytes(
            config
        )

    def microseconds(self, config: Config) -> float:
        m, n, _ = config.tile
        cycles = self.step_cycles(config) * (1.2 if config.stages == 2 else 1)
        blocks = self.likely_tile_count(m, n) * config.split_k
        # A lone block on a multiprocessor waits for memory.
        step = max(ceil_div(blocks, self.chip.multiprocessors) * cycles, 1200 / (config.stages - 1))
        busy = self.steps(config) * step / 1500
        return max(busy, self.memory_microseconds()) + self.reduction_microseconds(config)

    def launch(self, config: Config) -> Launch:
        warps_m, warps_n = self.warps(config.tile)
        chunk = self._chunk(config)
        types = self.types[:: -1 if self.swapped else 1]
        threads = 32 * warps_m * warps_n
        a = f"Patches<Config, {threads // 32}>" if self.problem.gather else self.loader_of_a
        source = kernel_source(
            self.problem,
            name="fewbits_gemm_mma_sync",
            header=self.header,
            runner=f"WarpMma<Config, {a}, {self.b_and_math}>",
            threads=threads,
            constants={
                **self.constants(config, chunk),
                "Swapped": self.swapped,
                "Slots": 1,
                "Threads": threads,
                "ColumnWarps": warps_m if self.swapped else warps_n,
                "WidenedFp8": self._widens(),
                "E4m3A": types[0] == "e4m3",
                "E4m3B": types[1] == "e4m3",
            },
            functions=mma_function(
                self.instruction_type, ["f16", "f16"] if self._widens() else types
            ),
        )
        blocks = self.tile_count(*config.tile[:2]) * config.split_k
        return Launch(source, blocks, threads, self.shared_bytes(config))

    def notes(self, config: Config) -> list[str]:
        widened = ["fp8 is widened to float16, since this chip's tensor cores lack it"]
        return widened * self._widens() + super().notes(config)

    def _chunk(self, config: Config) -> Chunk:
        side = 0 if self.swapped else 1
        columns = config.tile[side] // self.warps(config.tile)[side]
        return self.chunk(config, columns, self.swapped, has_copy_engine=False)

    def _widens(self) -> bool:
        return self.kind == "fp8" and self.chip.capability < FIRST_WITH_FP8
