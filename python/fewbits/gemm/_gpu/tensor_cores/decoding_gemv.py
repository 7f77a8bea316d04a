"""The GEMV for weights of 4 or 8 bits, on tensor cores (cpp/gemm/cuda/decoding_gemv.cuh)."""

from ...._ops import Constraints, InputFloats, Problem
from ...._quant import ceil_div, round_up
from ..constants import (
    FLOAT,
    CppType,
    DecodingGemvConstants,
    DependentLaunchConstants,
    ScheduleConstants,
)
from ..family import Chip, Config, Family, Tile, Unsupported, require_float32
from ..gemv import is_free
from ..reader import Runs, reader_constants, runs_of
from ..shared_memory import Field, Struct, decoding_tables, of_readers
from ..sizes import lesser
from ..source import Launch, make_launch
from .decoder import choose_gemv_decoder, decoder_constants
from .epilogue import may_stash
from .instructions import mma_function
from .operands import has_dense_rows
from .values import may_be_infinite
from .weight_scales import scale_constants, stage_of

_MOST_ROWS = 8
# With more rows in all, an H200 is quicker on experts with wgmma.
_MOST_GROUPED_ROWS = 32
# It is quicker with wgmma too where A has more elements, or has 8 bits and more rows than this.
_MOST_ELEMENTS, _MOST_BYTE_ROWS = 2**16, 4
_COLUMNS, _MOST_TILES, _WARPS = 16, 16, 16
_INPUT = """\
namespace input {{
using namespace fewbits::quant;
{recipe}
struct Recipe {{
  static constexpr FloatType kType = FloatType::k{floats};
  static constexpr bool kIgnoresTinyQuotients = {ignores};
  static FB_INLINE Codec element() {{ return input::element(); }}
  static FB_INLINE Scaling scaling() {{ return input::scaling(); }}
}};
}}
"""


class DecodingGemv(Family):
    has_siblings = True
    blocks_to_fill = 0  # K is never split among blocks.

    def __init__(self, name: str, problem: Problem, chip: Chip, constraints: Constraints) -> None:
        super().__init__(name, problem, chip, constraints)
        require_float32(problem)
        bits = problem.b.values.element.bits
        if not is_free(problem, constraints) or problem.likely_rows > _MOST_ROWS:
            raise Unsupported("a has many rows")
        if chip.is_hopper and _suits_wgmma(problem) and not constraints.family:
            raise Unsupported("wgmma is quicker for so many rows")
        if bits not in (4, 8) or problem.k * bits % 128 or not has_dense_rows(problem.b, -1):
            raise Unsupported("the codes of b do not lie along K, in runs of 16 bytes")
        if problem.combines and not may_stash(problem):
            raise Unsupported("products are combined only in float32")
        self._most_tiles = _MOST_TILES // self.in_turn
        self._lane_codes = 128 // bits
        self._decoder = choose_gemv_decoder(problem, constraints, 4 * self._lane_codes)
        self._decoding = decoder_constants(self._decoder, problem.b)
        self.is_unscaled = True
        self.quantizes_input = problem.input_floats is not None

    def tiles(self) -> list[Tile]:
        """They are the narrowest that give each SM one block, or each the same count of them."""
        sms = self.chip.multiprocessors
        waves = ceil_div(self.likely_tile_count(_MOST_ROWS, _COLUMNS * self._most_tiles), sms)
        count = ceil_div(self.likely_tile_count(_MOST_ROWS, _COLUMNS), sms * waves)
        counts = range(count, min(count + 2, self._most_tiles) + 1)
        return [(_MOST_ROWS, _COLUMNS * each, 8 * self._lane_codes) for each in counts]

    def objection(self, config: Config) -> str | None:
        (m, n, k), depth = config.tile, 8 * self._lane_codes
        if (m, k) != (_MOST_ROWS, depth) or n % _COLUMNS or n > _COLUMNS * self._most_tiles:
            widths = f"a multiple of {_COLUMNS} up to {_COLUMNS * self._most_tiles}"
            return f"m must be {_MOST_ROWS}, k {depth}, and n {widths}"
        if config.split_k > 1:
            return "it does not split K"
        return "it has one stage" if config.stages > 1 else None

    def stretch(self, config: Config) -> int:
        return config.tile[1] // _COLUMNS

    def schedule(self, config: Config) -> ScheduleConstants:
        return super().schedule(config)._replace(tile_n=_COLUMNS, stretches=True)

    def microseconds(self, config: Config) -> float:
        return self.waves(config) * (2 + 0.05 * self.stretch(config) * self.steps(config))

    def shared_memory(self, config: Config) -> Struct:
        sums = (_MOST_TILES + _WARPS, _MOST_ROWS, _COLUMNS)
        stage = stage_of(self._decoding, self._decoder.span, 2 * _COLUMNS, 4 * self._lane_codes)
        more = (
            Field("magnitudes", FLOAT, (_WARPS,), 16),
            Field("scales", stage, (_WARPS,)),
            *decoding_tables(self._decoding),
        )
        return of_readers(self.partial_type, sums, more)

    def shared_bytes(self, config: Config) -> int:
        """The rows of A follow the struct, as shared_rows.cuh lays them out."""
        row_bytes = 2 * round_up(self.problem.k, config.tile[2]) + 64
        return super().shared_bytes(config) + lesser(self.problem.m, _MOST_ROWS) * row_bytes

    def notes(self, config: Config) -> list[str]:
        siblings = len(self.problem.siblings)
        return [
            self._decoder.note(self.problem.b),
            *[f"{1 + siblings} weights share the launch"] * bool(siblings),
        ]

    def launch(self, config: Config) -> Launch:
        a, b = self.problem.a, self.problem.b
        # The epilogue applies a scale that is constant along K.
        of_a = runs_of(a if a.scales_change_along_k else a._replace(scales=None), 8, along_k=True)
        kind, floats = self._decoder.weight_type, self.problem.input_floats
        found = make_launch(
            self.problem,
            name="fewbits_gemm_gemv",
            purpose=f"quantizes a to {self.problem.a.label}, and " * bool(floats)
            + "computes the product",
            header="decoding_gemv.cuh",
            template="DecodingGemv<Config>",
            constants=[
                self.schedule(config),
                reader_constants(of_a, Runs()),
                self._decoding,
                scale_constants(b, self._decoder.span, 4 * self._lane_codes, 1, loads_ahead=False),
                DecodingGemvConstants(
                    warps=_WARPS,
                    has_infinities=may_be_infinite(b.values.element),
                    quantizes_input=bool(floats),
                    input_recipe=CppType("::input::Recipe" if floats else "void"),
                    swapped=True,
                    sum=FLOAT,
                    total=self.partial_type,
                ),
                DependentLaunchConstants(self.chip.is_hopper),
            ],
            blocks=self.tile_count(*config.tile[:2]),
            threads=32 * _WARPS,
            shared_memory=self.shared_memory(config),
            instruction=mma_function((kind, kind)),
            definitions=_definitions(floats) if floats else "",
            programmatic_launch=self.chip.is_hopper,
        )
        return found._replace(shared_bytes=self.shared_bytes(config))


def _suits_wgmma(problem: Problem) -> bool:
    is_bytes = problem.a.values.element.bits == 8 and problem.b.values.element.bits == 4
    return (
        problem.m > _MOST_GROUPED_ROWS
        or (is_bytes and problem.likely_rows > _MOST_BYTE_ROWS)
        or problem.likely_rows * problem.k > _MOST_ELEMENTS
    )


def _definitions(floats: InputFloats) -> str:
    recipe = floats.recipe.native
    return _INPUT.format(
        recipe=recipe.source,
        floats=floats.storage.name,
        ignores=str(recipe.ignores_tiny_quotients).lower(),
    )
