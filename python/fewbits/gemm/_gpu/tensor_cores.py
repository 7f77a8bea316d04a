"""What the two tensor-core families share: the operands they take, and their epilogue."""

import math
from typing import NamedTuple

from ..._formats.elements import Float, Int
from ..._ops.problem import (
    A_BUFFER,
    B_BUFFER,
    CONSTANT,
    Activation,
    Axis,
    Matrix,
    Operand,
    Problem,
    Storage,
    Sum,
)
from . import gathering
from .family import Chip, Config, Constraints, Family, Staging, Tile, ceil_div, round_up
from .source import Raw
from .staging import transposition

_KINDS = {"s8": "int8", "u8": "int8", "e4m3": "fp8", "e5m2": "fp8", "bf16": "bf16", "f16": "f16"}
_ALIGNMENT_BITS = 128
_FIXED_TERMS = 6  # words: a requantizer, and the tile's place
FIRST_WITH_FP8 = 89
_QUICK_CODES = {Int(8): "Signed", Int(8, signed=False): "Unsigned", Float(4, 3, "fn"): "E4m3"}


class Chunk(NamedTuple):
    """How results leave the registers: cpp/gemm/cuda/store.cuh."""

    drain: str
    element_bytes: int
    columns: int
    rolled: bool  # one copy of the code serves all chunks

    @property
    def slot_bytes(self) -> int:
        return 1024 if self.columns <= 16 else 2048


def is_in_lines(operand: Operand, inner: int) -> bool:
    """Whether it is dense along axis `inner` (-1 or -2), in lines at multiples of 16 bytes."""
    axes, shape = operand.values.axes, operand.shape
    outer = -3 - inner
    others = [axes[i] for i in (0, 1, 2, outer) if shape[i] > 1]
    return (
        operand.is_aligned
        and (axes[inner] == Axis(operand.values.element.bits) or shape[inner] == 1)
        and (axes[outer] != CONSTANT or shape[outer] == 1)
        and all(a.run == 1 and a.stride % _ALIGNMENT_BITS == 0 and a.stride < 2**42 for a in others)
    )


def _lies_across_k_in_bytes(operand: Operand) -> bool:
    return (
        operand.values.element.bits == 8
        and operand.shape[-2] % 16 == 0
        and is_in_lines(operand, -2)
    )


def in_padded_lines(operand: Operand) -> Operand:
    """The layout of a K-major copy. A batch axis that is broadcast stays so."""
    values, shape = operand.values, operand.shape
    axes = [Axis(values.element.bits)]
    stride = round_up(shape[-1] * values.element.bits, _ALIGNMENT_BITS)
    for index in (3, 2, 1, 0):
        is_broadcast = index < 3 and values.axes[index] == CONSTANT
        axes.insert(0, CONSTANT if is_broadcast else Axis(stride))
        stride *= 1 if is_broadcast else shape[index]
    return operand._replace(values=Matrix(values.element, tuple(axes)), is_aligned=True)


class TensorCoreFamily(Family):
    is_unscaled = True
    sets_of_terms = 1
    reads_across_k = False  # whether 16-bit operands may be dense along M or N
    reads_whole_pieces = False  # whether it touches a row's last 16 bytes even where K ends sooner

    def __init__(self, problem: Problem, chip: Chip, constraints: Constraints) -> None:
        super().__init__(problem, chip, constraints)
        self.given = problem
        self.types = [each.values.element.name for each in (problem.a, problem.b)]
        self.block_scaled = [each for each in (problem.a, problem.b) if each.scales_change_along_k]
        if self.refusal():
            return
        self.settle_types()
        self.kind = _KINDS[self.types[0]]
        self.element_bytes = 1 if self.kind in ("int8", "fp8") else 2
        self.sum_type = "int32_t" if self.kind == "int8" else "float"
        self.partial_type = "float" if self.is_promoted else self.sum_type
        self.instruction_type = "s32" if self.kind == "int8" else "f32"
        self.problem = problem._replace(a=self.readable_a(), b=self.readable(problem.b))
        self.along_k = [is_in_lines(each, -1) for each in (self.problem.a, self.problem.b)]
        if problem.gather:
            self.along_k[not problem.gather.is_a] = problem.gather.is_a
        self._drain = self._choose_drain()

    def refusal(self) -> str | None:
        problem = self.given
        if problem.is_complex:
            return "fewbits has no kernel that multiplies complex numbers on tensor cores"
        if problem.k == 0:
            return "K is 0"
        if problem.sum is Sum.Float64:
            return "this needs float64 sums, and fewbits has no kernel for those on tensor cores"
        if any(axis.run > 1 for each in (problem.a, problem.b) for axis in each.values.axes):
            return "fewbits has no kernel that feeds an interleaved layout to tensor cores"
        return self.format_refusal() or gathering.refusal(problem, self.reads_across_k)

    def format_refusal(self) -> str | None:
        problem = self.given
        a, b = problem.a, problem.b
        kind = _KINDS.get(self.types[0])
        if kind is None or kind != _KINDS.get(self.types[1]):
            return (
                f"fewbits has no kernel that feeds {a.label} by {b.label} to tensor cores as they "
                "are, as it has for int8 by int8, fp8 by fp8, bf16 by bf16 and f16 by f16"
            )
        for operand in (a, b):
            if operand.scales and operand.values.element.bits == 16:
                return f"{operand.label} is a 16-bit format with scales"
            if operand.scales_change_along_k and operand.scales.column.run % 64:  # type: ignore[union-attr]
                return (
                    f"the scales of {operand.label} change within 64 elements of K, and fewbits "
                    "feeds only longer blocks to tensor cores as they are"
                )
            if operand.zero_points and problem.sum is not Sum.Integer:
                return "zero points must be integers, with no scale that changes along K"
        return None

    def settle_types(self) -> None:
        """Sets `types`, of A and B as the tensor cores get them, and `is_promoted`."""
        is_fp8 = _KINDS[self.types[0]] == "fp8"
        is_long = self.given.k > min(
            self.constraints.tile[2] if self.constraints.tile else 128, 128
        )
        self.is_promoted = bool(self.block_scaled) or (
            is_fp8 and is_long and not self.constraints.fast_accum
        )

    def readable_a(self) -> Operand:
        return self.readable(self.given.a)

    def stage_bytes(self, tile: Tile) -> tuple[int, int]:
        """Of A and of B."""
        m, n, k = tile
        return m * k * self.element_bytes, n * k * self.element_bytes

    def restaged(self) -> list[int]:
        pairs = ((A_BUFFER, self.given.a, self.problem.a), (B_BUFFER, self.given.b, self.problem.b))
        return [buffer for buffer, given, read in pairs if given is not read]

    def stagings(self) -> list[Staging]:
        pairs = {A_BUFFER: (self.given.a, self.problem.a), B_BUFFER: (self.given.b, self.problem.b)}
        return [
            transposition(buffer, *pairs[buffer])
            for buffer in self.restaged()
            if _lies_across_k_in_bytes(pairs[buffer][0])
        ]

    def notes(self, config: Config) -> list[str]:
        notes = [
            f"the codes of {'a' if buffer == A_BUFFER else 'b'} are copied at each call, since "
            "they do not lie along K in rows that are aligned to 16 bytes"
            for buffer in self.restaged()
        ]
        if self.problem.gather and not gathering.has_vectors(self.given):
            notes.append(
                "patches are read element by element: channels are not in runs of 16 bytes"
            )
        if self.kind == "fp8" and self.is_promoted:
            hint = "" if self.block_scaled else "; fast_accum=True is faster and less exact"
            notes.append(f"sums move to float32 after every {config.tile[2]} of K{hint}")
        if self.fewest_slices(config.tile) > 1:
            notes.append("the sum could pass int32, so slices of K are added in int64")
        return notes

    def fewest_slices(self, tile: Tile) -> int:
        if self.partial_type != "int32_t":
            return 1
        largest_product = math.prod(
            128 if name == "s8" and not operand.zero_points else 255
            for name, operand in zip(self.types, (self.problem.a, self.problem.b), strict=True)
        )
        longest = (2**31 - 1) // largest_product
        if self.problem.k <= longest:
            return 1
        return ceil_div(ceil_div(self.problem.k, tile[2]), max(longest // tile[2], 1))

    def tile_depth(self) -> int:
        whole_lines = all(each.scales.column.run % 128 == 0 for each in self.block_scaled)  # type: ignore[union-attr]
        is_short = self.given.k * self.element_bytes <= 64
        return (128 if whole_lines and not is_short else 64) // self.element_bytes

    def depth_objection(self, depth: int) -> str | None:
        if depth * self.element_bytes not in (64, 128):
            return f"k must be {64 // self.element_bytes} or {128 // self.element_bytes}"
        if any(each.scales.column.run % depth for each in self.block_scaled):  # type: ignore[union-attr]
            return "k must divide the length of the scales' blocks"
        return None

    def scale_lines(self, tile: Tile) -> list[int]:
        """For A and B, how many lines share a stage's scale: 0 without such scales."""
        counts = []
        for operand, extent in zip((self.problem.a, self.problem.b), tile, strict=False):
            if not operand.scales_change_along_k:
                counts.append(0)
                continue
            row = operand.scales.row  # type: ignore[union-attr]
            shared = math.gcd(extent, row.run if row.stride else 0)
            # A group may start anywhere in a block of rows.
            is_ragged = self.problem.grouped and operand is self.problem.a
            counts.append(shared if shared % 8 == 0 and not is_ragged else 1)
        return counts

    def chunk(self, config: Config, columns: int, swapped: bool, has_copy_engine: bool) -> Chunk:
        drain = "Workspace" if config.parallel else self._drain
        size = 4 if drain in ("Workspace", "General") else self.problem.d.values.element.bits // 8
        if drain == "Vectors" and has_copy_engine and not self.problem.grouped:
            drain = "CopyEngine"
        problem = self.problem
        slow = (problem.c, problem.d) if self._quick_codes() == "Other" else (problem.c,)
        is_quantized = any(x and x.values.element.codec for x in slow)
        is_long = drain == "General" or is_quantized or problem.activation > Activation.relu6
        rolled = is_long and drain != "Workspace"
        widest = min(128 // size, 32 if rolled else 64 if swapped else 128)
        return Chunk(drain, size, math.gcd(columns, widest), rolled)

    def terms_bytes(self, config: Config) -> int:
        """Of Terms, and of the StageScales of all stages."""
        m, n, _ = config.tile
        flags = self.term_flags()
        zero_a, zero_b = flags["ZeroPointsA"], flags["ZeroPointsB"]
        counts = [_FIXED_TERMS, m * flags["FactorsA"], n * flags["FactorsB"], n * flags["Bias"]]
        counts += [m * zero_a, n * zero_b, m * zero_b, n * zero_a]
        lines = self.scale_lines(config.tile)
        scales = [extent // each if each else 0 for extent, each in zip((m, n), lines, strict=True)]
        counts = counts * self.sets_of_terms + scales * config.stages
        return sum(round_up(4 * max(count, 1), 8) for count in counts)

    def constants(self, config: Config, chunk: Chunk) -> dict[str, int | str]:
        """What terms.cuh and store.cuh read."""
        problem = self.problem
        lines_a, lines_b = self.scale_lines(config.tile)
        d = problem.d.values
        return {
            **self.schedule_constants(config),
            "Stages": config.stages,
            "SharedBytes": self.shared_bytes(config),
            "ElementBytes": self.element_bytes,
            "StageBytesA": self.stage_bytes(config.tile)[0],
            "StageBytesB": self.stage_bytes(config.tile)[1],
            "TableBytes": 0,
            "Shares": 1,
            "GathersVectors": gathering.has_vectors(self.given),
            "Scales": "StageScales<Config>",
            "SignedA": self.types[0] == "s8",
            "SignedB": self.types[1] == "s8",
            "Promoted": self.is_promoted,
            "ScaleLinesA": lines_a,
            "ScaleLinesB": lines_b,
            "ScalesAtOnce": 4 if self._has_scales_in_fours(config.tile) else 1,
            **self.term_flags(),
            "Drain": Raw(f"Drain::k{chunk.drain}"),
            "QuickCodes": Raw(f"QuickCodes::k{self._quick_codes()}"),
            "SlotElementBytes": chunk.element_bytes,
            "ChunkColumns": chunk.columns,
            "RolledChunks": chunk.rolled,
            "ColumnMajorD": chunk.drain in ("Elements", "General") and d.row < d.column,
            "Sum": self.sum_type,
            "Total": self.partial_type,
            "Widened": "int64_t" if self.partial_type == "int32_t" else "float",
        }

    def memory_microseconds(self) -> float:
        """To move each operand once, at the 3.8 TB/s that an H200 gives these kernels."""
        problem = self.problem
        rows = problem.m * (1 if problem.grouped else problem.parts)
        a_bytes, b_bytes = self.stage_bytes((rows, problem.n * problem.parts, problem.k))
        if gather := problem.gather:
            taps = math.prod(axis.taps for axis in gather.axes)
            a_bytes, b_bytes = (
                (a_bytes // taps, b_bytes) if gather.is_a else (a_bytes, b_bytes // taps)
            )
        read = a_bytes + b_bytes
        return (read + rows * problem.n * problem.d.values.element.bits / 8) / 3.8e6

    def readable(self, operand: Operand) -> Operand:
        if operand is gathering.operand_of(self.given):
            return operand
        across = self.reads_across_k and self.element_bytes == 2 and is_in_lines(operand, -2)
        # A group may start at any row, and a box only at a multiple of 16 bytes.
        across &= not (self.given.grouped and operand is self.given.a)
        along = is_in_lines(operand, -1)
        if self.reads_whole_pieces:
            along &= self.given.k * operand.values.element.bits % _ALIGNMENT_BITS == 0
        return operand if across or along else in_padded_lines(operand)

    def _has_scales_in_fours(self, tile: Tile) -> bool:
        """Whether every four steps' scales are an aligned vector, and few enough for registers."""
        counts = [
            size // lines
            for size, lines in zip(tile, self.scale_lines(tile), strict=False)
            if lines
        ]
        return sum(ceil_div(count, 64) for count in counts) <= 4 and all(
            scales.element.storage is Storage.Float32
            and operand.global_scale_at is None
            and operand.is_aligned
            and scales.column == Axis(32, tile[2])
            and ceil_div(self.problem.k, tile[2]) % 4 == 0
            and all(axis.stride % _ALIGNMENT_BITS == 0 for axis in scales.axes[:-1])
            for operand in self.block_scaled
            if (scales := operand.scales)
        )

    def term_flags(self) -> dict[str, bool]:
        a, b = self.problem.a, self.problem.b
        of_a, of_b = (
            not x.scales_change_along_k and (x.scales is not None or x.global_scale_at is not None)
            for x in (a, b)
        )
        is_folded = of_a and of_b and (not a.scales or a.scales.row == CONSTANT)
        return {
            "FactorsA": of_a and not is_folded,
            "FactorsB": of_b,
            "FoldedFactors": is_folded,
            "Bias": self.problem.bias is not None,
            "ZeroPointsA": a.zero_points is not None,
            "ZeroPointsB": b.zero_points is not None,
        }

    def _quick_codes(self) -> str:
        """How cpp/gemm/cuda/requantize.cuh can encode the result."""
        d = self.problem.d
        has_one_scale = all(each.row == each.column == CONSTANT for each in d.matrices[1:])
        if not has_one_scale or d.zero_point_after:
            return "Other"
        if d.zero_points and not d.zero_points.element.is_integer:
            return "Other"
        name = _QUICK_CODES.get(d.values.element.format, "Other")
        return "Other" if name == "E4m3" and self.chip.capability < FIRST_WITH_FP8 else name

    def _choose_drain(self) -> str:
        problem = self.problem
        element = problem.d.values.element
        if element.is_integer and not element.codec:
            extras = (problem.a.scales, problem.b.scales, problem.c, problem.bias)
            is_the_sum = problem.unit_alpha and not problem.activation and not any(extras)
            if not (is_the_sum and element.name == "s32" and self.kind == "int8"):
                return "General"
        if element.is_complex or element.bits not in (8, 16, 32) or element.needs_double:
            return "General"
        whole_vectors = problem.n * element.bits % _ALIGNMENT_BITS == 0
        return "Vectors" if whole_vectors and is_in_lines(problem.d, -1) else "Elements"
