"""The family that takes every problem, with scalar arithmetic (cpp/gemm/cuda/general.cuh)."""

from collections.abc import Iterable

from ..._ops import Problem, Sum
from ..._quant import ceil_div
from . import shared_memory
from .constants import INT32, CppType, GeneralConstants
from .family import (
    PRODUCT_PURPOSE,
    SUM_TYPES,
    Chip,
    Config,
    Constraints,
    Family,
    Launch,
    Tile,
    make_launch,
    schedule_constants,
)
from .shared_memory import Struct

_THREADS = 256


class General(Family):
    def __init__(self, name: str, problem: Problem, chip: Chip, constraints: Constraints) -> None:
        super().__init__(name, problem, chip, constraints)
        self.partial_type, self.is_unscaled = SUM_TYPES[problem.sum], problem.sum == Sum.Integer
        self._value_type = value_type(problem)
        self._planes = 2 if problem.is_complex else 1

    def tiles(self) -> Iterable[Tile]:
        return [(16, 64, 32), (64, 64, 16), (128, 128, 16)]

    def objection(self, config: Config) -> str | None:
        m, n, k = config.tile
        if m % 16 or n % 16 or k not in (8, 16, 32, 64) or m * k % _THREADS or n * k % _THREADS:
            return (
                "m and n must be multiples of 16 (of 32 where k is 8), and k one of 8, 16, 32, 64"
            )
        words = self._planes * self.partial_type.size // 4
        if m * n * words > 64 * _THREADS:
            return f"its sums need {m * n * words // _THREADS} registers a thread, and 64 fit"
        return "the general kernel has one stage" if config.stages > 1 else None

    def shared_memory(self, config: Config) -> Struct:
        return shared_memory.of_scalar_tiles(self._value_type, self._planes, config.tile)

    def microseconds(self, config: Config) -> float:
        m, n, k = config.tile
        blocks = self.likely_tile_count(m, n) * config.split_k
        cycles = k * (m * n / 80 + (m + n) / 4)
        # A block that is alone on its SM cannot hide its loads.
        step = max(ceil_div(blocks, self.chip.multiprocessors) * cycles, cycles + 1500)
        return self.steps(config) * step / 1700 + self.reduction_microseconds(config)

    def launch(self, config: Config) -> Launch:
        problem = self.problem
        return make_launch(
            problem,
            name="fewbits_gemm_general",
            purpose=PRODUCT_PURPOSE,
            header="general.cuh",
            template="General<Config>",
            constants=[
                schedule_constants(config, problem.grouped),
                GeneralConstants(
                    along_k_a=lies_along_k(problem, is_a=True),
                    along_k_b=lies_along_k(problem, is_a=False),
                    complex=problem.is_complex,
                    value=self._value_type,
                    sum=self.partial_type,
                ),
            ],
            blocks=self.tile_count(*config.tile[:2]) * config.split_k,
            threads=_THREADS,
            shared_memory=self.shared_memory(config),
            blocks_per_sm=2,
        )


def value_type(problem: Problem) -> CppType:
    """Returns the type that a scalar kernel decodes the elements of A and B to."""
    is_narrow = max(each.values.element.bits for each in (problem.a, problem.b)) <= 24
    return INT32 if problem.sum == Sum.Integer and is_narrow else SUM_TYPES[problem.sum]


def lies_along_k(problem: Problem, *, is_a: bool) -> bool:
    """Returns whether an operand's neighbours in memory are neighbours along K."""
    if problem.gather and problem.gather.is_a == is_a:
        return is_a
    values = (problem.a if is_a else problem.b).values
    row, column = values.row, values.column
    return (column.step or column.stride) <= (row.step or row.stride) or not row.stride
