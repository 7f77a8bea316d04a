"""The epilogue of both main loops: its operands, and the path by which results are stored."""

import math
from collections.abc import Iterable

from ...._expressions import Op
from ...._formats import Float, Format, Int
from ...._ops import CONSTANT, Axis, Operand, Problem, Storage
from ..constants import (
    FLOAT,
    INT32,
    INT64,
    EpilogueOperandConstants,
    Requantization,
    StoreConstants,
    StorePath,
    TileEpilogueConstants,
)
from ..family import FIRST_WITH_FP8, VECTOR_BITS, Chip, Finish
from .operands import Operands, has_dense_rows

_FAST_FORMATS: dict[Format | None, Requantization] = {
    Int(8): Requantization.INT8,
    Int(8, signed=False): Requantization.UINT8,
    Float(4, 3, "fn"): Requantization.E4M3,
}
# An operation takes about this many instructions for each element. Any other takes one or none.
_INSTRUCTIONS = {
    **dict.fromkeys((Op.Argument, Op.Constant, Op.Negate, Op.Magnitude), 0),
    **dict.fromkeys((Op.Divide, Op.Sqrt), 10),
    **dict.fromkeys((Op.Exp, Op.Exp2, Op.Expm1, Op.Sigmoid, Op.Tanh, Op.FakeQuantize), 21),
    **dict.fromkeys((Op.Log, Op.Log2, Op.NormalCdf, Op.Sin, Op.Cos, Op.Atan), 33),
    **dict.fromkeys((Op.Log1p, Op.Erf, Op.Power), 50),
}
# The consumers run an epilogue of up to this many instructions as quickly as they store its result.
_SHORT = 9
_PLAIN_RESULTS = (Storage.Float32, Storage.Float16, Storage.Bfloat16)


def expression_instructions(problem: Problem) -> int:
    steps = problem.expression.program.instructions if problem.expression else ()
    return sum(_INSTRUCTIONS.get(each.op, 1) for each in steps if not each.is_uniform)


def element_instructions(operands: Operands, chip: Chip, finish: Finish) -> float:
    """Estimates what one element's epilogue takes, beyond scaling and storing a 16-bit float."""
    problem, count = operands.problem, expression_instructions(operands.problem)
    read = [each for each in (problem.c, *problem.inputs) if each]
    coded = sum(bool(each.values.element.codec) for each in (*read, *problem.results))
    if finish != Finish.IN_FRAGMENTS:
        return count + 2 * len(read) + 2 * len(problem.results) + 14 * coded + 6
    # Long code over fragments runs from a rolled loop, with few elements in flight.
    count *= 2 if count > _SHORT else 1
    if _store_path(operands) == StorePath.GENERAL:
        return count + 50 * len(read) + 25 * (len(problem.results) + coded)
    is_fast = requantization_of(problem, chip) != Requantization.GENERAL
    is_dense = _has_dense_c(problem)
    count += 2 * is_dense + 2 * len(problem.more_results)
    return count + 12 * (len(read) - is_dense) + 20 * (coded - is_fast - _has_whole_c(problem))


def is_short(operands: Operands, chip: Chip) -> bool:
    """Says whether the consumers can finish the products about as quickly as they store them."""
    count = element_instructions(operands, chip, Finish.IN_FRAGMENTS)
    return count <= _SHORT and not needs_stash(operands.problem)


def _has_dense_c(problem: Problem) -> bool:
    c = problem.c
    if c is None or c.values.element.bits not in (8, 16) or c.values.element.is_complex:
        return False
    return _has_spans(c) and all(each.n % 8 == 0 for each in (problem, *problem.siblings))


def _has_whole_c(problem: Problem) -> bool:
    """Says whether C is dense and has codes of integers, which take one conversion."""
    element = problem.c and problem.c.values.element
    return bool(element and element.codec and element.is_integer and _has_dense_c(problem))


def needs_stash(problem: Problem) -> bool:
    return problem.combines or problem.derives_scales


def may_stash(problem: Problem) -> bool:
    """Says whether tile_epilogue.cuh takes the problem's types, and has enough to do."""
    elements = [each.values.element for each in problem.results]
    read = [each for each in (problem.c, *problem.inputs) if each]
    is_long = read or problem.more_results or expression_instructions(problem) > _SHORT
    return (
        bool(is_long or needs_stash(problem))
        and all(x.codec or x.storage in _PLAIN_RESULTS for x in elements)
        and all(x.values.element.bits <= 32 for x in read)
        and not any(x.needs_double or x.is_complex for x in elements)
    )


def tile_epilogue_constants(problem: Problem) -> TileEpilogueConstants:
    def bits(flags: Iterable[bool]) -> int:
        return sum(flag << index for index, flag in enumerate(flags))

    def is_read_in_vectors(x: Operand | None) -> bool:
        return x is not None and x.values.element.bits in (2, 4, 8, 16, 32) and _has_spans(x)

    own = [problem.d, *(each.d for each in problem.siblings)]
    return TileEpilogueConstants(
        scales_a=_lacks_scale(problem.a),
        scales_b=_lacks_scale(problem.b),
        derives_global=any(x.derived and x.has_global_scale for x in problem.results),
        vector_c=is_read_in_vectors(problem.c) and all(x.shape[-1] % 8 == 0 for x in own),
        vector_inputs=bits(map(is_read_in_vectors, problem.inputs)),
        vector_results=bits([all(map(_has_spans, own)), *map(_has_spans, problem.more_results)]),
        shared_inputs=bits(
            x is None or all(each.row == CONSTANT for each in x.matrices) for x in problem.inputs
        ),
    )


def _has_spans(operand: Operand) -> bool:
    """Says whether each 8 neighbours in a row are one aligned access."""
    *outer, column = operand.values.axes
    bits = operand.values.element.bits
    alignment = min(8 * bits & -8 * bits, VECTOR_BITS)
    return (
        operand.is_aligned
        and column == Axis(bits)
        and operand.shape[-1] % 8 == 0
        and all(
            size == 1 or axis.stride % alignment == axis.step % alignment == 0
            for axis, size in zip(outer, operand.shape, strict=False)
        )
    )


def _lacks_scale(x: Operand) -> bool:
    return not x.scales_change_along_k and (x.scales is not None or x.has_global_scale)


def store_constants(
    operands: Operands, chip: Chip, parallel: bool, stashes: bool, columns: int, swapped: bool
) -> StoreConstants:
    """Returns how a warp stores fragments that are `columns` wide, through one slot."""
    problem, d = operands.problem, operands.problem.d.values
    path = (
        StorePath.WORKSPACE if parallel else StorePath.STASH if stashes else _store_path(operands)
    )
    size = 4 if parallel or stashes or path == StorePath.GENERAL else d.element.bits // 8
    is_rolled = not parallel and (path == StorePath.GENERAL or _has_long_code(problem, chip))
    # A second result goes through the same slot.
    widest = min(
        128 // max(size, 2 * bool(problem.more_results)),
        32 if is_rolled else 64 if swapped else 128,
    )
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
    is_fast = requantization_of(problem, chip) != Requantization.GENERAL
    coded = [problem.c] * (not _has_whole_c(problem)) + [problem.d] * (not is_fast)
    has_codec = any(each and each.values.element.codec for each in coded)
    return has_codec or expression_instructions(problem) > _SHORT


def operand_constants(operands: Operands, chip: Chip, stashes: bool) -> EpilogueOperandConstants:
    """The epilogue of a stash needs only the zero points."""
    problem = operands.problem
    of_a = (_lacks_scale(problem.a) or problem.has_stored_alpha) and not stashes
    of_b = _lacks_scale(problem.b) and not stashes
    is_folded = of_a and of_b and (not problem.a.scales or problem.a.scales.row == CONSTANT)
    return EpilogueOperandConstants(
        factors_a=of_a and not is_folded,
        factors_b=of_b,
        folded_factors=is_folded,
        bias=problem.bias is not None and not stashes,
        zero_points_a=problem.a.zero_points is not None,
        # A decoder subtracts B's zero points itself.
        zero_points_b=problem.b.zero_points is not None and not operands.is_decoded,
        dense_c=_has_dense_c(problem) and not stashes,
        requantization=Requantization.GENERAL if stashes else requantization_of(problem, chip),
    )


def requantization_of(problem: Problem, chip: Chip) -> Requantization:
    d = problem.d
    has_one_scale = all(each.row == each.column == CONSTANT for each in d.matrices[1:])
    has_float_zero_point = d.zero_points and not d.zero_points.element.is_integer
    if d.derived or not has_one_scale or d.zero_point_after or has_float_zero_point:
        return Requantization.GENERAL
    found = _FAST_FORMATS.get(d.values.element.format, Requantization.GENERAL)
    lacks_instruction = found == Requantization.E4M3 and chip.capability < FIRST_WITH_FP8
    return Requantization.GENERAL if lacks_instruction else found


def _has_halves(d: Operand) -> bool:
    return d.values.element.storage in (Storage.Float16, Storage.Bfloat16) and _has_spans(d)


def _store_path(operands: Operands) -> StorePath:
    problem = operands.problem
    element = problem.d.values.element
    second, *others = problem.more_results or (None,)
    if problem.inputs or others or (second and not (_has_halves(second) and element.bits <= 16)):
        return StorePath.GENERAL
    if element.is_integer and not element.codec:
        extras = (problem.a.scales, problem.b.scales, problem.c, problem.bias)
        is_the_sum = problem.unit_alpha and not problem.expression and not any(extras)
        if not (is_the_sum and element.name == "s32" and operands.kind == "int8"):
            return StorePath.GENERAL
    if element.is_complex or element.bits not in (8, 16, 32) or element.needs_double:
        return StorePath.GENERAL
    if any(
        x.n * element.bits % VECTOR_BITS or not has_dense_rows(x.d, -1)
        for x in (problem, *problem.siblings)
    ):
        return StorePath.ELEMENTS
    # A TMA box would run past the end of a group, into the rows of the next.
    # A list has no room for the maps of its results, and the rows of a phase lie apart.
    is_phased = problem.gather and problem.gather.is_phased
    has_map = operands.has_tma and not (problem.grouped or problem.list_length or is_phased)
    return StorePath.TMA if has_map else StorePath.VECTORS
