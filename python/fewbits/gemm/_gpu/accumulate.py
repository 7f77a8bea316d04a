"""The family for a simulated accumulator (cpp/gemm/cuda/accumulate.cuh)."""

from collections.abc import Iterable

from ..._ops import Problem, Sum
from ..._quant import ceil_div
from . import shared_memory
from .constants import DOUBLE, FLOAT, AccumulateConstants
from .family import (
    Chip,
    Config,
    Constraints,
    Family,
    Launch,
    Tile,
    Unsupported,
    make_launch,
    schedule_constants,
)
from .general import lies_along_k
from .shared_memory import Struct

_THREADS = 256
# Rounding to odd needs two of float32's 24 digits.
_MOST_DIGITS_IN_FLOATS = 22


class Accumulate(Family):
    is_unscaled = False

    def __init__(self, name: str, problem: Problem, chip: Chip, constraints: Constraints) -> None:
        super().__init__(name, problem, chip, constraints)
        accumulator = problem.accumulator
        if accumulator is None:
            raise Unsupported("the product has no simulated accumulator")
        self._is_stochastic = accumulator.is_stochastic
        self._in_floats = (
            accumulator.chunk == 1
            and accumulator.digits <= _MOST_DIGITS_IN_FLOATS
            and problem.sum == Sum.Float32
        )
        self.partial_type = FLOAT if self._in_floats else DOUBLE
        self._most_sums = 64 if self._in_floats else 4 if self._is_stochastic else 16

    def tiles(self) -> Iterable[Tile]:
        return [(16, 64, 32), (64, 64, 16), (128, 128, 16)]

    def objection(self, config: Config) -> str | None:
        m, n, k = config.tile
        if m % 16 or n % 16 or k not in (16, 32, 64):
            return "m and n must be multiples of 16, and k one of 16, 32, 64"
        if m * n > self._most_sums * _THREADS:
            return f"a thread would have {m * n // _THREADS} sums, and {self._most_sums} fit"
        if config.split_k > 1:
            return "an accumulator takes K in order"
        return "it has one stage" if config.stages > 1 else None

    def shared_memory(self, config: Config) -> Struct:
        return shared_memory.of_scalar_tiles(self.partial_type, 1, config.tile)

    def microseconds(self, config: Config) -> float:
        m, n, _ = config.tile
        waves = ceil_div(self.likely_tile_count(m, n), self.chip.multiprocessors)
        return waves * self.problem.k * (m * n / 11 + (m + n) / 4) / 1700

    def notes(self, config: Config) -> list[str]:
        return [] if self._in_floats else ["the sums are worked out in float64"]

    def launch(self, config: Config) -> Launch:
        problem = self.problem
        return make_launch(
            problem,
            name="fewbits_gemm_accumulate",
            purpose="computes the product with the simulated accumulator",
            header="accumulate.cuh",
            template="Accumulate<Config>",
            constants=[
                schedule_constants(config, problem.grouped),
                AccumulateConstants(
                    along_k_a=lies_along_k(problem, is_a=True),
                    along_k_b=lies_along_k(problem, is_a=False),
                    stochastic=self._is_stochastic,
                    real=self.partial_type,
                ),
            ],
            blocks=self.tile_count(*config.tile[:2]),
            threads=_THREADS,
            shared_memory=self.shared_memory(config),
            blocks_per_sm=2 if self._in_floats else 1,
        )
