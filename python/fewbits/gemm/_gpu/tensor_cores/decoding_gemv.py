"""The GEMV for weights of 4 or 8 bits, on tensor cores (cpp/gemm/cuda/decoding_gemv.cuh)."""

from ...._ops import Constraints, Problem
from ...._quant import ceil_div
from ..constants import DecodingDotsConstants
from ..family import Chip, Config, Rung, Tile, Unsupported, require_float32
from ..gemv import GemvFamily, is_free
from ..reader import Runs, reader_constants, runs_of
from ..shared_memory import Struct, decoding_tables, of_readers
from ..source import Launch
from .decoder import choose_gemv_decoder, decoder_constants
from .instructions import mma_function
from .operands import has_dense_rows

_MOST_ROWS = 8
# With more rows in all, an H200 is quicker on experts with wgmma.
_MOST_GROUPED_ROWS = 32
_COLUMNS_AND_WARPS = ((32, 4), (16, 8), (16, 16))


class DecodingGemv(GemvFamily):
    has_siblings = True

    def __init__(self, name: str, problem: Problem, chip: Chip, constraints: Constraints) -> None:
        super().__init__(name, problem, chip, constraints)
        require_float32(problem)
        bits = problem.b.values.element.bits
        if not is_free(problem, constraints) or problem.likely_rows > _MOST_ROWS:
            raise Unsupported("a has many rows")
        if chip.is_hopper and problem.m > _MOST_GROUPED_ROWS:
            raise Unsupported("the groups have many rows")
        if bits not in (4, 8) or problem.k * bits % 128 or not has_dense_rows(problem.b, -1):
            raise Unsupported("the codes of b do not lie along K, in runs of 16 bytes")
        self._lane_codes = 128 // bits
        self._decoder = choose_gemv_decoder(problem, constraints, 4 * self._lane_codes)
        self._decoding = decoder_constants(self._decoder, problem.b)._replace(has_scale_table=False)
        self.is_unscaled = True

    def tiles(self) -> list[Tile]:
        return [(_MOST_ROWS, n, warps * 8 * self._lane_codes) for n, warps in _COLUMNS_AND_WARPS]

    def ladder(self) -> list[Rung]:
        return [Rung(tile) for tile in self.tiles()]

    def _warps(self, config: Config) -> int:
        return config.tile[2] // (8 * self._lane_codes)

    def blocks_per_sm(self, config: Config) -> int:
        return max((16 if config.tile[1] == 16 else 12) // self._warps(config), 1)

    def microseconds(self, config: Config) -> float:
        rounds = ceil_div(self.waves(config), self.blocks_per_sm(config))
        step = 1.3 if config.tile[1] == 32 else 1.0
        return 2 * rounds * (0.2 + step * self.steps(config)) + self.reduction_microseconds(config)

    def shared_memory(self, config: Config) -> Struct:
        sums = (2, self._warps(config), *config.tile[:2])
        return of_readers(self.partial_type, sums, decoding_tables(self._decoding))

    def notes(self, config: Config) -> list[str]:
        siblings = len(self.problem.siblings)
        return [
            self._decoder.note(self.problem.b),
            *[f"{1 + siblings} weights share the launch"] * bool(siblings),
        ]

    def launch(self, config: Config) -> Launch:
        def runs(name: str) -> Runs:
            # The epilogue applies a scale that is constant along K.
            x = getattr(self.problem, name)
            x = x if x.scales_change_along_k else x._replace(scales=None)
            return runs_of(x, self._lane_codes, along_k=True)

        kind = self._decoder.weight_type
        return self.launch_of(
            config,
            dots="DecodingDots",
            header="decoding_gemv.cuh",
            constants=[
                reader_constants(runs("a"), runs("b")),
                self._decoding,
                DecodingDotsConstants(self._decoder.span >= 4 * self._lane_codes),
            ],
            threads=32 * self._warps(config),
            instruction=mma_function((kind, kind)),
        )
