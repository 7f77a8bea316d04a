"""The kernels that decode B in registers: cpp/gemm/cuda/decoding_*.cuh."""

import functools
import math
from collections.abc import Iterable

from ..._ops.problem import A_BUFFER, Matrix, Operand, Problem
from . import gathering
from .decoder import LONGEST_SPAN, Decoder, choose_decoder, decoder_constants
from .family import Chip, Config, Constraints, Staging, TensorMap, Tile, ceil_div, round_up
from .source import wgmma_function
from .staging import as_bfloat16, widening
from .tensor_cores import Chunk, TensorCoreFamily
from .warp_mma import WarpMma
from .wgmma import Cycles, Shape, Wgmma, tensor_map

_PANEL_BYTES = 128


class _Decoding(TensorCoreFamily):
    """What the two share."""

    reads_across_k = False
    gives_way = True

    def __init__(self, problem: Problem, chip: Chip, constraints: Constraints) -> None:
        self._verdict = choose_decoder(problem)
        super().__init__(problem, chip, constraints)

    @property
    def decoder(self) -> Decoder:
        assert isinstance(self._verdict, Decoder)
        return self._verdict

    @functools.cached_property
    def _decoder_constants(self) -> dict[str, int | str]:
        return decoder_constants(self.decoder, self.problem.b)

    def format_refusal(self) -> str | None:
        if isinstance(self._verdict, str):
            return self._verdict
        b, gather = self.given.b, self.given.gather
        if gather and (self._verdict.planes or not gather.is_a):
            return f"patches are neither widened nor decoded, as {self.given.a.label} would need"
        if b.values.element.bits % 8 and b.values.column.stride != b.values.element.bits:
            return f"the codes of {b.label} are not packed along K"
        if any(axis.stride % 8 for axis in b.values.axes[:-1]):
            return f"the rows of {b.label} do not start at whole bytes"
        return None

    def settle_types(self) -> None:
        decoder = self.decoder
        self.types = [decoder.activation_type, decoder.weight_type]
        self.block_scaled = []
        self.is_promoted = decoder.scaling == "Sums" or (
            decoder.weight_type == "e4m3" and not self.constraints.fast_accum
        )

    def readable_a(self) -> Operand:
        planes = self.decoder.planes
        return as_bfloat16(self.given.a, planes) if planes else super().readable_a()

    def stagings(self) -> list[Staging]:
        planes = self.decoder.planes
        first = [widening(A_BUFFER, self.given.a, self.problem.a, planes)] if planes else []
        return first + super().stagings()

    def restaged(self) -> list[int]:
        return super().restaged()[bool(self.decoder.planes) :]

    def notes(self, config: Config) -> list[str]:
        decoder, notes = self.decoder, super().notes(config)
        if decoder.planes:
            parts = "bfloat16" if decoder.planes == 1 else "three bfloat16 parts, each multiplied"
            notes.append(f"a first kernel writes a, exactly, as {parts}")
        rounded = "rounded" if decoder.rounds_weights else "exactly"
        return [f"b is decoded in registers, {rounded}, to {decoder.weight_type}", *notes]

    def tile_depth(self) -> int:
        return LONGEST_SPAN

    def depth_objection(self, depth: int) -> str | None:
        bits = self.given.b.values.element.bits
        # Where sums are promoted, every tile must do it at the same places.
        is_short = self.element_bytes == 2 and bits % 2 == 0 and not self.is_promoted
        depths = [64] * is_short + [128] + [256] * (bits <= 4)
        return None if depth in depths else f"k must be {' or '.join(map(str, depths))}"

    def span(self, tile: Tile) -> int:
        return min(self.decoder.span, tile[2])

    def scale_lines(self, tile: Tile) -> list[int]:
        return [0, 0]

    def stage_bytes(self, tile: Tile) -> tuple[int, int]:
        m, n, k = tile
        return m * k * self.element_bytes * max(
            self.decoder.planes, 1
        ), n * k * self.given.b.values.element.bits // 8

    def terms_bytes(self, config: Config) -> int:
        _, n, k = config.tile
        kinds = (self.decoder.scaling != "None") + (self.given.b.zero_points is not None)
        blocks = round_up(4 * max(kinds * n, 1) * (k // self.span(config.tile)), 16)
        terms = (
            round_up(super().terms_bytes(config._replace(stages=0)), 16) + config.stages * blocks
        )
        return terms + int(self._decoder_constants["TableBytes"])

    def term_flags(self) -> dict[str, bool]:
        return super().term_flags() | {"ZeroPointsB": False}

    def constants(self, config: Config, chunk: Chunk) -> dict[str, int | str]:
        b, span = self.given.b, self.span(config.tile)
        scale_bits = b.scales.element.bits if b.scales else 8
        # A step of a large tile outlasts a load, and its helpers have few registers.
        line_bits = config.tile[2] // span * scale_bits
        at_once = max(min(4, 256 // line_bits), 1) if config.tile[0] <= 64 else 1
        entries = at_once * config.tile[2] // span
        return {
            **super().constants(config, chunk),
            **self._decoder_constants,
            "Shares": self.shares(config),
            "Swapped": True,
            "Span": span,
            "Scales": "BlockTerms<Config>",
            "ScalesAtOnce": at_once,
            "ScaleBits": scale_bits,
            "ScaleUnit": self._unit(b.scales, span, entries),
            "ZeroPointUnit": self._unit(b.zero_points, span, entries),
            "PieceTurns": self.piece_turns(config),
        }

    def shares(self, config: Config) -> int:
        """The consumers that take the same rows, and a part of each stage's K."""
        return 1

    def piece_turns(self, config: Config) -> int:
        """Half of a share at most, and less where the sums of its blocks would not fit."""
        columns, depth = config.tile[0], config.tile[2] // self.shares(config)
        turns = min(depth, LONGEST_SPAN) * self.element_bytes // 64
        while turns > 1 and self._blocks_in(turns) > 1 and self._blocks_in(turns) * columns > 128:
            turns //= 2
        return turns

    def registers_for(self, config: Config) -> int:
        """Of sums and totals, for 16 rows."""
        blocks = self._blocks_in(self.piece_turns(config))
        return (1 + self.is_promoted * blocks) * config.tile[0] // 2

    def _blocks_in(self, turns: int) -> int:
        return (
            ceil_div(turns * 32 // self.element_bytes, self.decoder.span) if self.is_promoted else 1
        )

    def _unit(self, matrix: Matrix | None, span: int, most: int) -> int:
        """The entries of a line that one aligned load can take."""
        if (
            not matrix
            or not self.given.b.is_aligned
            or matrix.column[:2] != (matrix.element.bits, span)
        ):
            return 1
        bits = matrix.element.bits
        unit = math.gcd(most, ceil_div(self.given.k, span))
        while unit > 1 and (
            unit * bits not in (8, 16, 32, 64, 128)
            or any(axis.stride % (unit * bits) for axis in matrix.axes[:-1])
        ):
            unit //= 2
        return unit


class DecodingWgmma(_Decoding, Wgmma):
    name = "decoding wgmma"
    header = "decoding_wgmma.cuh"
    runner = "Pipeline<Config, DecodingLoader<Config>, DecodingMath<Config>>"
    clusters = ((1, 1), (1, 2))
    fewest_rows = 8
    most_stages = 8

    def tiles(self) -> Iterable[Tile]:
        # Gatherers leave no registers for the tallest tiles.
        rows = min(self.likely_rows(), 80) if self.has_gatherers else self.likely_rows()
        sizes = [
            m
            for m in (16, 32, 48, 64, 96, 128, 192, 208, 256)
            if min(rows / 2, 64) <= m < 2 * rows + 16
        ]
        if rows <= self.fewest_rows and not self.has_gatherers:
            sizes = [self.fewest_rows]
        return [
            (m, n, k)
            for m in sizes
            for n in ((64, 128) if m > 16 else (64,))
            for k in ((128, 64) if m >= 128 else (128, 256))
        ]

    def objection(self, config: Config) -> str | None:
        if config.tile[1] not in (64, 128):
            return "n must be 64 or 128"
        return super().objection(config)

    def shape(self, config: Config) -> Shape:
        m, n, _ = config.tile
        registers = self.registers_for(config) + 8 * self.piece_turns(config)
        return Shape(True, n, m, n // 64 * self.shares(config), m, registers)

    def shares(self, config: Config) -> int:
        m, n, k = config.tile
        # A lone consumer leaves two fifths of the instruction slots idle.
        is_lone = n == 64 and m <= 32 and k >= 128
        return 2 if is_lone and not self.constraints.batch_invariant else 1

    def channels_in_box(self) -> int:
        return _PANEL_BYTES // self.element_bytes

    def enough_stages(self, config: Config) -> int:
        return 4 if self.steps(config) <= 16 or config.tile[0] == self.fewest_rows else 7

    def step_cycles(self, config: Config, busy_share: float) -> Cycles:
        """Fitted to an H100."""
        (m, n, k), decoder, consumers = config.tile, self.decoder, self.shape(config).consumers
        k //= self.shares(config)
        for_each_code = 2.0 if self.given.b.values.element.bits > 4 else 1.2
        for_each_block = 7 if decoder.scaling == "Weights" else 0.23 * m * self.is_promoted
        decoding = k * (for_each_code + for_each_block / decoder.span)
        math = k * self.element_bytes / 32 * max(m / 2, 16) * max(decoder.planes, 1)
        traffic = self._stage_bytes(config) / (
            108 if config.cluster == (1, 1) else 112 if m >= 128 else 90
        )
        busy = 38 + consumers * (1.2 * decoding + 0.56 * math) + traffic * busy_share
        is_crowded = self.tile_count(m, n) * config.split_k > self.chip.multiprocessors
        # A second block fills idle instruction slots, and a third stage hides a late copy.
        busy = max(busy, consumers * math) * (0.89 if config.residents > 1 and is_crowded else 1)
        busy *= 1.2 if config.stages == 2 else 1
        latency = max(190 + decoding + 0.79 * math, 1400 / (config.stages - 1))
        if self.has_gatherers:
            latency = max(latency, gathering.step_cycles(self.given, config.tile))
        return Cycles(busy, latency)

    def instruction(self, shape: Shape) -> str:
        return wgmma_function(shape.columns, self.instruction_type, self.types[::-1], [True])

    def operand_map(self, name: str, config: Config, rank: int) -> TensorMap:
        (m, n, _), (cluster_m, cluster_n) = config.tile, config.cluster
        box = [_PANEL_BYTES // self.element_bytes, m // cluster_n]
        if name == "b":
            box = [self.stage_bytes(config.tile)[1] // n, n // cluster_m]
        elif self.problem.gather:
            return gathering.tensor_map(self.problem, box)
        return tensor_map(name, self.problem, rank, -1, box)


class DecodingWarpMma(_Decoding, WarpMma):
    name = "decoding mma.sync"
    header = "decoding_warp_mma.cuh"
    loader_of_a = "LinesOfA<Config, Config::kPlanes>"
    b_and_math = "LinesOfCodes<Config>, DecodingWarpMath<Config>"
    swapped = True

    def tiles(self) -> Iterable[Tile]:
        sizes = [(16, 64), (32, 64), (32, 128), (64, 128), (128, 128), (64, 256)]
        return [(m, n, self.tile_depth()) for m, n in sizes]

    def warps(self, tile: Tile) -> tuple[int, int]:
        return 1, 4 if tile[1] < 128 or tile[0] * tile[1] <= 64 * 128 // (
            1 + self.is_promoted
        ) else 8

    def sum_registers(self, config: Config) -> int:
        return self.registers_for(config) * config.tile[1] // (16 * self.warps(config.tile)[1])

    def step_cycles(self, config: Config) -> float:
        m, n, k = config.tile
        return k * (
            max(m * n * max(self.decoder.planes, 1) * self.element_bytes / 2048, n / 24)
            + (m + n) / 64
        )
