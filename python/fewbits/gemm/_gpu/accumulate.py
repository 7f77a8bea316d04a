"""The kernel of a simulated accumulator: cpp/gemm/cuda/accumulate.cuh."""

from collections.abc import Iterable

from ..._native import OpClass
from ..._ops.problem import Problem, Sum
from .family import Chip, Config, Constraints, Family, Launch, Tile, ceil_div
from .general import lies_along_k
from .source import kernel_source

_THREADS = 256
# Rounding to odd needs two of float32's 24 digits.
_MOST_DIGITS_IN_FLOATS = 22


class Accumulate(Family):
    name = "accumulator"
    op_classes = (OpClass.Simt,)
    is_unscaled = False

    def __init__(self, problem: Problem, chip: Chip, constraints: Constraints) -> None:
        super().__init__(problem, chip, constraints)
        assert problem.accumulator is not None
        _, chunk, digits, _, self.is_stochastic = problem.accumulator
        self.in_floats = (
            chunk == 1 and digits <= _MOST_DIGITS_IN_FLOATS and problem.sum is Sum.Float32
        )
        self.partial_type = "float" if self.in_floats else "double"
        self.most_sums = 64 if self.in_floats else 4 if self.is_stochastic else 16

    def tiles(self) -> Iterable[Tile]:
        return [(16, 64, 32), (64, 64, 16), (128, 128, 16)]

    def default_stages(self, config: Config) -> int:
        return 1

    def objection(self, config: Config) -> str | None:
        m, n, k = config.tile
        if m % 16 or n % 16 or k not in (16, 32, 64):
            return "m and n must be multiples of 16, and k one of 16, 32, 64"
        if m * n > self.most_sums * _THREADS:
            return f"a thread would have {m * n // _THREADS} sums, and {self.most_sums} fit"
        if config.split_k > 1:
            return "an accumulator takes K in order"
        return "it has one stage" if config.stages > 1 else None

    def shared_bytes(self, config: Config) -> int:
        m, n, k = config.tile
        return k * (m + n + 8) * (4 if self.in_floats else 8)

    def microseconds(self, config: Config) -> float:
        m, n, _ = config.tile
        waves = ceil_div(self.likely_tile_count(m, n), self.chip.multiprocessors)
        return waves * self.problem.k * (m * n / 11 + (m + n) / 4) / 1700

    def notes(self, config: Config) -> list[str]:
        return [] if self.in_floats else ["the sums are worked out in float64"]

    def launch(self, config: Config) -> Launch:
        source = kernel_source(
            self.problem,
            name="fewbits_gemm_accumulate",
            header="accumulate.cuh",
            runner="Accumulate<Config>",
            threads=_THREADS,
            resident_blocks=2 if self.in_floats else 1,
            constants={
                **self.schedule_constants(config),
                "AlongKA": lies_along_k(self.problem, "a"),
                "AlongKB": lies_along_k(self.problem, "b"),
                "SharedBytes": self.shared_bytes(config),
                "Stochastic": self.is_stochastic,
                "Real": self.partial_type,
            },
        )
        blocks = self.tile_count(*config.tile[:2])
        return Launch(source, blocks, _THREADS, self.shared_bytes(config))
