"""The kernel for depthwise convolutions: cpp/gemm/cuda/direct.cuh."""

import math
from collections.abc import Iterable

from .family import Config, Launch, Tile, ceil_div
from .general import General
from .source import kernel_source

_THREADS = 256
_MOST_FILTERS = 4


class Direct(General):
    name = "direct"

    def applies(self) -> bool:
        problem = self.problem
        return (
            problem.gather is not None
            and problem.gather.is_a
            and problem.parts > 1
            and problem.n <= _MOST_FILTERS
            and problem.m * problem.n * problem.parts < 2**31
            and not problem.is_complex
            and not (self.constraints.tile or self.constraints.split_k or self.constraints.op_class)
        )

    def tiles(self) -> Iterable[Tile]:
        return [(1, 1, self.problem.k)]

    def objection(self, config: Config) -> str | None:
        return None

    def shared_bytes(self, config: Config) -> int:
        return 0

    def tile_count(self, tile_m: int, tile_n: int) -> int:
        return ceil_div(super().tile_count(tile_m, tile_n), _THREADS)

    def launch(self, config: Config) -> Launch:
        assert self.problem.gather is not None
        taps = math.prod(axis.taps for axis in self.problem.gather.axes)
        source = kernel_source(
            self.problem,
            name="fewbits_gemm_direct",
            header="direct.cuh",
            runner="Direct<Config>",
            threads=_THREADS,
            constants={
                "UnrolledTaps": taps if taps <= 9 else 1,
                "Term": self.term_type,
                "Sum": self.partial_type,
            },
        )
        return Launch(source, self.tile_count(1, 1), _THREADS)
