"""The GEMV for any formats and layouts (cpp/gemm/cuda/gemv.cuh)."""

from ..._ops import Constraints, Problem, Role, Sum
from ..._quant import ceil_div
from .constants import (
    FLOAT,
    INT32,
    DependentLaunchConstants,
    GemvConstants,
)
from .family import Chip, Config, Family, Tile, Unsupported, require_float32
from .reader import lies_along_k, reader_constants, runs_of
from .shared_memory import Struct, of_readers
from .source import Launch, make_launch

_MOST_SHORT_ROWS = 8


def is_free(problem: Problem, constraints: Constraints) -> bool:
    """Says whether nothing but the sizes stands in the way of a GEMV.

    Any other choice of a plan is meant for a tiled kernel, unless the plan names a GEMV family.
    """
    choices = constraints._replace(arch=None, fast_accum=False, batch_invariant=False)
    choices = choices._replace(stream_k=choices.stream_k or None)
    is_named = (constraints.family or "").endswith("gemv")
    # Its float sums have another order than those of the kernels for more rows.
    is_ordered = constraints.batch_invariant and problem.sum != Sum.Integer
    is_special = problem.gather or problem.grouped_along_k
    return (is_named or choices == Constraints()) and not (
        is_ordered or is_special or problem.list_length
    )


def long_operand(problem: Problem, constraints: Constraints) -> Role | None:
    """Returns the operand that `Gemv` would read once, or None if it does not suit the problem."""
    if not is_free(problem, constraints) or problem.siblings or problem.derives_scales:
        return None
    if problem.likely_rows <= min(problem.n, _MOST_SHORT_ROWS):
        return Role.B
    return Role.A if problem.n <= _MOST_SHORT_ROWS and not problem.grouped else None


class Gemv(Family):
    blocks_to_fill = 4

    def __init__(self, name: str, problem: Problem, chip: Chip, constraints: Constraints) -> None:
        super().__init__(name, problem, chip, constraints)
        require_float32(problem)
        if (role := long_operand(problem, constraints)) is None:
            raise Unsupported("both operands have many rows")
        self._long_is_a = role == Role.A
        self._long, self._short = (problem.a, problem.b)[:: 1 if self._long_is_a else -1]
        rows = problem.n if self._long_is_a else problem.likely_rows
        self._short_rows = 1 if rows == 1 else 4 if rows <= 4 else _MOST_SHORT_ROWS
        self._blocks_per_sm = 4 if rows == 1 else 3
        self._along_k = lies_along_k(self._long)
        # Narrow codes need longer runs to fill a load, if their sums leave the registers for that.
        self._run = 16 if self._long.values.element.bits <= 8 and self._short_rows == 1 else 8
        if self._along_k:
            self._own_rows, self._own_depth = 4, self._run
            self._k_threads = next((x for x in (8, 32) if 4 * x * self._run >= problem.k), 128)
            self._row_threads = 128 // self._k_threads
        else:
            self._own_rows, self._own_depth = self._run, 64 // self._run
            self._row_threads, self._k_threads = 8, 16

    def tiles(self) -> list[Tile]:
        sides = (self._row_threads * self._own_rows, self._short_rows)
        m, n = sides if self._long_is_a else sides[::-1]
        return [(m, n, self._k_threads * self._own_depth)]

    def objection(self, config: Config) -> str | None:
        if config.tile not in self.tiles():
            return f"its tile for this product is {self.tiles()[0]}"
        return "it has one stage" if config.stages > 1 else None

    def microseconds(self, config: Config) -> float:
        # A step waits for memory, and an SM hides that only with several blocks.
        rounds = ceil_div(self.waves(config), self._blocks_per_sm)
        return 1.2 * rounds * self.steps(config) + self.reduction_microseconds(config)

    def shared_memory(self, config: Config) -> Struct:
        warps = ceil_div(self._k_threads, 32) if self._along_k else 4
        rows = self._row_threads * self._own_rows
        return of_readers(self.partial_type, (2, warps, self._short_rows, rows))

    def launch(self, config: Config) -> Launch:
        runs = (
            runs_of(self._long, self._run, self._along_k),
            runs_of(self._short, self._own_depth, along_k=True),
        )
        value = INT32 if self.problem.sum == Sum.Integer else FLOAT
        tiles = self.tile_count(*config.tile[:2]) * config.split_k
        return make_launch(
            self.problem,
            name="fewbits_gemm_gemv",
            purpose="computes the product",
            header="gemv.cuh",
            template="Gemv<Config>",
            constants=[
                self.schedule(config),
                reader_constants(*runs[:: 1 if self._long_is_a else -1]),
                GemvConstants(
                    self._long_is_a, self._own_rows, self._own_depth, value, self.partial_type
                ),
                DependentLaunchConstants(self.chip.is_hopper),
            ],
            blocks=ceil_div(
                tiles, ceil_div(tiles, self._blocks_per_sm * self.chip.multiprocessors)
            ),
            threads=self._row_threads * self._k_threads,
            shared_memory=self.shared_memory(config),
            blocks_per_sm=self._blocks_per_sm,
            programmatic_launch=self.chip.is_hopper,
        )
