"""The family for depthwise convolutions, with a thread for each result (direct.cuh)."""

import math
from collections.abc import Iterable

from ..._ops import Problem, Sum
from ..._quant import ceil_div
from .constants import DirectConstants
from .family import (
    SUM_TYPES,
    Chip,
    Config,
    Constraints,
    Family,
    Launch,
    Tile,
    Unsupported,
    make_launch,
)
from .general import value_type

_THREADS = 256
_MOST_FILTERS = 4
_MOST_UNROLLED_TAPS = 9


class Direct(Family):
    def __init__(self, name: str, problem: Problem, chip: Chip, constraints: Constraints) -> None:
        super().__init__(name, problem, chip, constraints)
        gather = problem.gather
        if not (gather and gather.is_a and problem.parts > 1 and problem.n <= _MOST_FILTERS):
            raise Unsupported("this is not a depthwise convolution")
        if problem.is_complex or problem.m * problem.n * problem.parts >= 2**31:
            raise Unsupported("the result is complex, or has 2^31 elements or more")
        if constraints.tile or constraints.split_k or constraints.op_class is not None:
            raise Unsupported("the plan asks for a tiled kernel")
        self.partial_type, self.is_unscaled = SUM_TYPES[problem.sum], problem.sum == Sum.Integer
        self._taps = math.prod(axis.taps for axis in gather.axes)

    def tiles(self) -> Iterable[Tile]:
        return [(1, 1, self.problem.k)]

    def objection(self, config: Config) -> str | None:
        return None

    def shared_memory(self, config: Config) -> None:
        return None

    def microseconds(self, config: Config) -> float:
        """Returns 0, since the family has only one configuration to rank."""
        return 0

    def tile_count(self, tile_m: int, tile_n: int) -> int:
        """Returns the count of blocks, each of which takes a tile for each of its threads."""
        return ceil_div(super().tile_count(tile_m, tile_n), _THREADS)

    def launch(self, config: Config) -> Launch:
        return make_launch(
            self.problem,
            name="fewbits_gemm_direct",
            purpose="computes the convolution",
            header="direct.cuh",
            template="Direct<Config>",
            constants=[
                DirectConstants(
                    unrolled_taps=self._taps if self._taps <= _MOST_UNROLLED_TAPS else 1,
                    value=value_type(self.problem),
                    sum=self.partial_type,
                )
            ],
            blocks=self.tile_count(1, 1),
            threads=_THREADS,
        )
