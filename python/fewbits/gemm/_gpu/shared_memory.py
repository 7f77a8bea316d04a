"""Declares the layout of every kernel's shared memory.

A layout is a `Struct`. The planner takes its size, which needs no compiler, and source.py writes
the same struct into the kernel's `Config` as `Config::SharedMemory`. The headers declare no shared
memory of their own. The source also asserts that the compiler finds the size that the planner did.
"""

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

from .constants import (
    FLOAT,
    INT32,
    UINT8,
    UINT32,
    CppType,
    DecoderConstants,
    EpilogueOperandConstants,
)

_BARRIER = CppType("ptx::Barrier", 8)


class Field(NamedTuple):
    name: str
    type: "CppType | Struct"
    shape: tuple[int, ...] = ()
    alignment: int = 1  # This counts bytes, where it needs more than its type does.


class Struct:
    """Describes a C++ struct or union, whose size follows C++'s rules of alignment."""

    def __init__(self, name: str, *fields: Field, is_union: bool = False) -> None:
        self.name, self.fields, self.is_union = name, fields, is_union
        self.alignment: int = 1
        end = 0
        for _, kind, shape, wanted in fields:
            alignment = max(kind.alignment if isinstance(kind, Struct) else kind.size, wanted)
            start = 0 if is_union else end + -end % alignment
            end = max(end, start + kind.size * math.prod(shape))
            self.alignment = max(self.alignment, alignment)
        self.size: int = end + -end % self.alignment

    def declarations(self) -> Iterator[str]:
        """Yields the lines of C++ that declare it, after those of the structs within it."""
        for field in self.fields:
            if isinstance(field.type, Struct):
                yield from field.type.declarations()
        yield f"{'union' if self.is_union else 'struct'} {self.name} {{"
        for name, kind, shape, alignment in self.fields:
            aligned = f"alignas({alignment}) " if alignment > 1 else ""
            yield f"  {aligned}{kind.name} {name}{''.join(f'[{size}]' for size in shape)};"
        yield "};"


# The planner asks for the same layouts many times while it ranks configurations.
_cached = functools.lru_cache(maxsize=1024)


@_cached
def of_wgmma(
    *,
    stages: int,
    stage: Struct,
    scales: Struct,
    tables: tuple[Field, ...],
    operands: Struct,
    warps: int,
    slot_bytes: int,
    stashed_sums: int,
) -> Struct:
    """Returns the layout of pipeline.cuh. Each consumer warp has `slot_bytes` for its results."""
    return Struct(
        "SharedMemory",
        Field("stages", stage, (stages,)),
        Field("slots", UINT8, (warps, slot_bytes)),
        Field("stash", UINT32, (max(stashed_sums, 1),), 16),
        Field("tiles", UINT32, (32,), 16),
        Field("stash_full", _BARRIER),
        Field("stash_empty", _BARRIER),
        Field("slices_full", _BARRIER),
        Field("full", _BARRIER, (stages,)),
        Field("empty", _BARRIER, (stages,)),
        Field("operands_full", _BARRIER, (2,)),
        Field("operands_empty", _BARRIER, (2,)),
        Field("operands", operands, (2,)),
        Field("scales", scales, (stages,)),
        *tables,
    )


@_cached
def of_mma_sync(
    *,
    stages: int,
    stage: Struct,
    scales: Struct,
    tables: tuple[Field, ...],
    operands: Struct,
    warps: int,
    slot_bytes: int,
    stashed_sums: int,
) -> Struct:
    """Returns the layout of mma_sync.cuh, whose epilogue reuses the memory of the stages."""
    reused = Struct(
        "StagesOrSlots",
        Field("stages", stage, (stages,)),
        Field("slots", UINT8, (warps * slot_bytes,)),
        Field("stash", UINT32, (max(stashed_sums, 1),), 16),
        is_union=True,
    )
    return Struct(
        "SharedMemory",
        Field("reused", reused),
        Field("operands", operands),
        Field("scales", scales, (stages,)),
        *tables,
    )


@_cached
def stage(a_bytes: int, b_bytes: int) -> Struct:
    return Struct("Stage", Field("a", UINT8, (a_bytes,)), Field("b", UINT8, (b_bytes,)))


@_cached
def block_scales(of_a: int, of_b: int) -> Struct:
    """Returns one step's scales, for operands that are not decoded (block_scales.cuh)."""
    return Struct("StageScales", _optional("a", FLOAT, of_a), _optional("b", FLOAT, of_b))


@_cached
def weight_scales(rows: int, blocks: int) -> Struct:
    """Returns one step's scales and zero points of decoded weights (weight_scales.cuh).

    Each column of B has one of the `rows` for its scales, and another for its zero points. Up to
    four entries of a row move in one access, and neighbouring rows meet no bank twice.
    """
    together = min(blocks, 4)
    entries = Struct("ScaleEntries", Field("at", UINT32, (together,), 4 * together))
    return Struct("StageScales", Field("rows", entries, (blocks // together, max(rows, 1)), 16))


def decoding_tables(decoder: DecoderConstants) -> tuple[Field, ...]:
    """Returns the tables of decode.cuh. Each of 32 lanes has its own copy of a code's entry."""
    scales = Field("scale_table", UINT32, (256,))
    codes = Field("code_table", UINT32, (decoder.table_entries, 32), 16)
    return (scales,) * decoder.has_scale_table + (codes,) * bool(decoder.table_entries)


_REQUANTIZER = Struct(
    "RequantizerState",
    Field("shift", FLOAT, alignment=8),
    *(Field(name, FLOAT) for name in ("divisor", "inverse", "zero_point")),
)


@_cached
def epilogue_operands(
    has: EpilogueOperandConstants, tile_m: int, tile_n: int, is_phased: bool
) -> Struct:
    """Returns what the epilogue of one tile needs besides its sums (epilogue_operands.cuh)."""
    return Struct(
        "EpilogueOperands",
        # These three take divisions to work out, which would hold up the consumers of a short tile.
        Field("requantizer", _REQUANTIZER),
        Field("first_m", INT32),
        Field("first_n", INT32),
        _optional("rows", INT32, tile_m * is_phased),
        _optional("a_factors", FLOAT, tile_m * has.factors_a),
        _optional("b_factors", FLOAT, tile_n * has.factors_b),
        _optional("biases", FLOAT, tile_n * has.bias),
        _optional("a_zero_points", INT32, tile_m * has.zero_points_a),
        _optional("b_zero_points", INT32, tile_n * has.zero_points_b),
        # The sum of each row's codes is multiplied by the other operand's zero point.
        _optional("a_sums", INT32, tile_m * has.zero_points_b),
        _optional("b_sums", INT32, tile_n * has.zero_points_a),
    )


@_cached
def of_scalar_tiles(value: CppType, planes: int, tile: tuple[int, int, int]) -> Struct:
    """Returns the decoded tiles of a simulated sum. A term with two parts takes two planes."""
    m, n, k = tile
    # The padding spreads threads that walk along K over the banks.
    return Struct(
        "SharedMemory",
        Field("a", value, (planes, k, m + 4), 16),
        Field("b", value, (planes, k, n + 4), 16),
    )


def of_halos(stages: int, halo_bytes: int) -> Struct:
    """Returns the layout of grouped_conv.cuh, which keeps its requantizer's state in registers."""
    halos = Field("halos", UINT8, (stages, halo_bytes), 16)
    return Struct("SharedMemory", halos, Field("requantizer", _REQUANTIZER))


def of_general(value: CppType, stages: int, a: tuple[int, ...], b: tuple[int, ...]) -> Struct:
    """Returns the stages of general.cuh, given the planes, rows and columns of each tile."""
    # The padding spreads threads that walk down a column over the banks.
    a, b = ((*shape[:-1], shape[-1] + 4) for shape in (a, b))
    stage = Struct("Stage", Field("a", value, a, 16), Field("b", value, b, 16))
    return Struct("SharedMemory", Field("stages", stage, (stages,)))


@_cached
def of_readers(
    sum: CppType = FLOAT, sums: tuple[int, ...] = (1,), tables: tuple[Field, ...] = ()
) -> Struct:
    """Returns the layout of a kernel that uses reader.cuh, with any sums that its warps share.

    A and B each have a table of their codes' values, and one of their scales'.
    """
    values = Field("values", FLOAT, (2, 2, 256))
    return Struct("SharedMemory", values, Field("sums", sum, sums), *tables)


def _optional(name: str, kind: CppType, count: int) -> Field:
    """Returns an array that a kernel may not need. C++ has no empty arrays, so it keeps one entry.

    It is aligned so that a lane can read the entries of its two columns in one load.
    """
    return Field(name, kind, (max(count, 1),), 8)
