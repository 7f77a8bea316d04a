"""The kernel that takes everything: cpp/gemm/cuda/general.cuh."""

from collections.abc import Iterable

from ..._native import OpClass
from ..._ops.problem import Problem, Sum
from .family import SUM_TYPES, Chip, Config, Constraints, Family, Launch, Tile, ceil_div
from .source import kernel_source

_THREADS = 256


class General(Family):
    name = "general"
    op_classes = (OpClass.Simt,)

    def __init__(self, problem: Problem, chip: Chip, constraints: Constraints) -> None:
        super().__init__(problem, chip, constraints)
        self.is_unscaled = problem.sum is Sum.Integer
        self.partial_type = self.term_type = SUM_TYPES[problem.sum]
        if self.is_unscaled and max(x.values.element.bits for x in (problem.a, problem.b)) <= 24:
            self.term_type = "int32_t"
        self.planes = 2 if problem.is_complex else 1

    def tiles(self) -> Iterable[Tile]:
        return [(16, 64, 32), (64, 64, 16), (128, 128, 16)]

    def default_stages(self, config: Config) -> int:
        return 1

    def objection(self, config: Config) -> str | None:
        m, n, k = config.tile
        if m % 16 or n % 16 or k not in (8, 16, 32, 64) or m * k % _THREADS or n * k % _THREADS:
            return (
                "m and n must be multiples of 16 (of 32 where k is 8), and k one of 8, 16, 32, 64"
            )
        words = self.planes * (1 if self.problem.sum is Sum.Float32 else 2)
        if m * n * words > 64 * _THREADS:
            return f"its sums need {m * n * words // _THREADS} registers a thread, and 64 fit"
        return "the general kernel has one stage" if config.stages > 1 else None

    def shared_bytes(self, config: Config) -> int:
        m, n, k = config.tile
        return self.planes * k * (m + n + 8) * (4 if self.term_type in ("float", "int32_t") else 8)

    def microseconds(self, config: Config) -> float:
        m, n, k = config.tile
        blocks = self.likely_tile_count(m, n) * config.split_k
        cycles = k * (m * n / 80 + (m + n) / 4)
        # A lone block on a multiprocessor cannot hide its loads.
        step = max(ceil_div(blocks, self.chip.multiprocessors) * cycles, cycles + 1500)
        return self.steps(config) * step / 1700 + self.reduction_microseconds(config)

    def launch(self, config: Config) -> Launch:
        problem = self.problem
        source = kernel_source(
            problem,
            name="fewbits_gemm_general",
            header="general.cuh",
            runner="General<Config>",
            threads=_THREADS,
            resident_blocks=2,
            constants={
                **self.schedule_constants(config),
                "AlongKA": lies_along_k(problem, "a"),
                "AlongKB": lies_along_k(problem, "b"),
                "Complex": problem.is_complex,
                "SharedBytes": self.shared_bytes(config),
                "Term": self.term_type,
                "Sum": self.partial_type,
            },
        )
        blocks = self.tile_count(*config.tile[:2]) * config.split_k
        return Launch(source, blocks, _THREADS, self.shared_bytes(config))


def lies_along_k(problem: Problem, name: str) -> bool:
    if problem.gather and problem.gather.is_a == (name == "a"):
        return problem.gather.is_a
    operand = getattr(problem, name)
    row, column = operand.values.row, operand.values.column
    return (column.step or column.stride) <= (row.step or row.stride) or not row.stride
