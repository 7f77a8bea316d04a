"""The epilogue of both main loops: its operands, and the path by which results are stored."""

import math
from typing import NamedTuple

from ...._formats import Float, Format, Int
from ...._ops import CONSTANT, Activation, Problem
from .. import shared_memory
from ..constants import (
    FLOAT,
    INT32,
    INT64,
    EpilogueOperandConstants,
    Requantization,
    StoreConstants,
    StorePath,
)
from ..family import Chip, Config, Tile
from ..shared_memory import Struct
from .operands import FIRST_WITH_FP8, VECTOR_BITS, Operands, has_dense_rows

_FAST_FORMATS: dict[Format | None, Requantization] = {
    Int(8): Requantization.INT8,
    Int(8, signed=False): Requantization.UINT8,
    Float(4, 3, "fn"): Requantization.E4M3,
}
_SHORT_ACTIVATIONS = (Activation.none, Activation.relu, Activation.relu6)


class Chunk(NamedTuple):
    """The part of a warp's fragment that goes through a slot of shared memory at once."""

    path: StorePath
    element_bytes: int
    columns: int
    is_rolled: bool  # whether one copy of the code serves all chunks

    @property
    def slot_bytes(self) -> int:
        return 1024 if self.columns <= 16 else 2048


class Epilogue:
    """Plans cpp/gemm/cuda/epilogue_operands.cuh and store.cuh, for a loop with or without TMA."""

    def __init__(self, operands: Operands, chip: Chip, has_tma: bool) -> None:
        self._problem = problem = operands.problem
        self._wide_sum = INT64 if operands.total_type == INT32 else FLOAT
        self.operand_constants = _operand_constants(operands, chip)
        self._path = _store_path(operands, has_tma)
        is_fast = self.operand_constants.requantization != Requantization.GENERAL
        coded = (problem.c,) if is_fast else (problem.c, problem.d)
        self._is_long = (
            self._path == StorePath.GENERAL
            or any(each and each.values.element.codec for each in coded)
            or problem.activation not in _SHORT_ACTIVATIONS
        )

    def operands_layout(self, tile: Tile) -> Struct:
        return shared_memory.epilogue_operands(self.operand_constants, tile[0], tile[1])

    def chunk(self, config: Config, columns: int, swapped: bool) -> Chunk:
        """Returns the chunk for a warp whose fragments are `columns` wide."""
        path = StorePath.WORKSPACE if config.parallel else self._path
        holds_sums = path in (StorePath.WORKSPACE, StorePath.GENERAL)
        size = 4 if holds_sums else self._problem.d.values.element.bits // 8
        is_rolled = self._is_long and not config.parallel
        widest = min(128 // size, 32 if is_rolled else 64 if swapped else 128)
        return Chunk(path, size, math.gcd(columns, widest), is_rolled)

    def store_constants(self, chunk: Chunk, slots: int) -> StoreConstants:
        d = self._problem.d.values
        has_any_strides = chunk.path in (StorePath.ELEMENTS, StorePath.GENERAL)
        return StoreConstants(
            store_path=chunk.path,
            chunk_columns=chunk.columns,
            rolled_chunks=chunk.is_rolled,
            slots=slots,
            slot_bytes=chunk.slot_bytes,
            slot_element_bytes=chunk.element_bytes,
            column_major_d=has_any_strides and d.row < d.column,
            wide_sum=self._wide_sum,
        )


def _operand_constants(operands: Operands, chip: Chip) -> EpilogueOperandConstants:
    problem = operands.problem
    of_a, of_b = (
        not x.scales_change_along_k and (x.scales is not None or x.global_scale_at is not None)
        for x in (problem.a, problem.b)
    )
    is_folded = of_a and of_b and (not problem.a.scales or problem.a.scales.row == CONSTANT)
    zero_points_a, zero_points_b = operands.epilogue_zero_points()
    return EpilogueOperandConstants(
        factors_a=of_a and not is_folded,
        factors_b=of_b,
        folded_factors=is_folded,
        bias=problem.bias is not None,
        zero_points_a=zero_points_a,
        zero_points_b=zero_points_b,
        requantization=_requantization(problem, chip),
    )


def _requantization(problem: Problem, chip: Chip) -> Requantization:
    d = problem.d
    has_one_scale = all(each.row == each.column == CONSTANT for each in d.matrices[1:])
    has_float_zero_point = d.zero_points and not d.zero_points.element.is_integer
    if not has_one_scale or d.zero_point_after or has_float_zero_point:
        return Requantization.GENERAL
    found = _FAST_FORMATS.get(d.values.element.format, Requantization.GENERAL)
    lacks_instruction = found == Requantization.E4M3 and chip.capability < FIRST_WITH_FP8
    return Requantization.GENERAL if lacks_instruction else found


def _store_path(operands: Operands, has_tma: bool) -> StorePath:
    problem = operands.problem
    element = problem.d.values.element
    if element.is_integer and not element.codec:
        extras = (problem.a.scales, problem.b.scales, problem.c, problem.bias)
        has_activation = problem.activation != Activation.none
        is_the_sum = problem.unit_alpha and not has_activation and not any(extras)
        if not (is_the_sum and element.name == "s32" and operands.kind == "int8"):
            return StorePath.GENERAL
    if element.is_complex or element.bits not in (8, 16, 32) or element.needs_double:
        return StorePath.GENERAL
    if problem.n * element.bits % VECTOR_BITS or not has_dense_rows(problem.d, -1):
        return StorePath.ELEMENTS
    # A TMA box would run past the end of a group, into the rows of the next.
    return StorePath.TMA if has_tma and not problem.grouped else StorePath.VECTORS
