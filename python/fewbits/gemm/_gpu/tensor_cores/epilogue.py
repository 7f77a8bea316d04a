"""The epilogue of both main loops: its operands, and the path by which results are stored."""

import math

from ...._formats import Float, Format, Int
from ...._ops import CONSTANT, Activation, Problem
from ..constants import (
    FLOAT,
    INT32,
    INT64,
    EpilogueOperandConstants,
    Requantization,
    StoreConstants,
    StorePath,
)
from ..family import FIRST_WITH_FP8, VECTOR_BITS, Chip
from .operands import Operands, has_dense_rows

_FAST_FORMATS: dict[Format | None, Requantization] = {
    Int(8): Requantization.INT8,
    Int(8, signed=False): Requantization.UINT8,
    Float(4, 3, "fn"): Requantization.E4M3,
}
_SHORT_ACTIVATIONS = (Activation.none, Activation.relu, Activation.relu6)


def store_constants(
    operands: Operands, chip: Chip, parallel: bool, columns: int, swapped: bool
) -> StoreConstants:
    """Returns how a warp stores fragments that are `columns` wide, through one slot."""
    problem, d = operands.problem, operands.problem.d.values
    path = StorePath.WORKSPACE if parallel else _store_path(operands)
    size = 4 if path in (StorePath.WORKSPACE, StorePath.GENERAL) else d.element.bits // 8
    is_rolled = not parallel and (path == StorePath.GENERAL or _has_long_code(problem, chip))
    widest = min(128 // size, 32 if is_rolled else 64 if swapped else 128)
    chunk_columns = math.gcd(columns, widest)
    return StoreConstants(
        store_path=path,
        chunk_columns=chunk_columns,
        rolled_chunks=is_rolled,
        slots=1,
        slot_bytes=1024 if chunk_columns <= 16 else 2048,
        slot_element_bytes=size,
        column_major_d=path in (StorePath.ELEMENTS, StorePath.GENERAL) and d.row < d.column,
        wide_sum=INT64 if operands.total_type == INT32 else FLOAT,
    )


def _has_long_code(problem: Problem, chip: Chip) -> bool:
    is_fast = _requantization(problem, chip) != Requantization.GENERAL
    coded = (problem.c,) if is_fast else (problem.c, problem.d)
    has_codec = any(each and each.values.element.codec for each in coded)
    return has_codec or problem.activation not in _SHORT_ACTIVATIONS


def operand_constants(operands: Operands, chip: Chip) -> EpilogueOperandConstants:
    problem = operands.problem
    of_a, of_b = (
        not x.scales_change_along_k and (x.scales is not None or x.has_global_scale)
        for x in (problem.a, problem.b)
    )
    is_folded = of_a and of_b and (not problem.a.scales or problem.a.scales.row == CONSTANT)
    return EpilogueOperandConstants(
        factors_a=of_a and not is_folded,
        factors_b=of_b,
        folded_factors=is_folded,
        bias=problem.bias is not None,
        zero_points_a=problem.a.zero_points is not None,
        # A decoder subtracts B's zero points itself.
        zero_points_b=problem.b.zero_points is not None and not operands.is_decoded,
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


def _store_path(operands: Operands) -> StorePath:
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
    return StorePath.TMA if operands.has_tma and not problem.grouped else StorePath.VECTORS
