"""Operands that the tensor cores cannot read, which are first written in a type that they can.

This is the floor under every product. A float becomes up to three bfloat16 parts, and an integer
up to four int8 digits. The product is then a sum of terms, each of one plane by another.
"""

import itertools

from ...._ops import Constraints, Operand, Problem, Sum
from ..family import Unsupported, require_float32
from ..pieces import scratch_room
from ..staging import Form
from .decoder import LONGEST_SPAN, Decoder, choose_decoder
from .forms import digit_form, float_form
from .operands import Term
from .plain import PlainOperands

# With fewer rows, writing B costs more than decoding it for every tile along M.
_FEWEST_ROWS = 2048
# Hopper decodes 4 bits to 16 nearly for free, so that writing B pays only from this many rows on.
_FEWEST_ROWS_FOR_NIBBLES = 8192
# If scratch memory holds fewer rows, an H100 loses a third of its speed to rewriting small pieces.
_FEWEST_STAGED_ROWS = 5000
# Parts are 2^8 apart, so a term of a higher rank is below float32's last bit.
_HIGHEST_RANK = 2


def read_widened(problem: Problem, constraints: Constraints, has_tma: bool) -> PlainOperands:
    require_float32(problem)
    if problem.gather:
        raise Unsupported("patches are not widened")
    if problem.sum == Sum.Integer:
        return _as_digits(problem, constraints, has_tma)
    options = []
    for kind in ("bf16", "f16"):
        a, b = (float_form(problem, constraints, kind, each) for each in (problem.a, problem.b))
        if a and b:
            options.append((a.parts * b.parts, a.is_rounded + b.is_rounded, kind, a, b))
    *_, kind, a, b = min(options, key=lambda each: each[:3])
    # An infinity must not meet the other operand's lesser parts.
    a, b = (
        own._replace(has_finite_plane=own.may_be_infinite and other.parts > 1, part_gain=256)
        for own, other in ((a, b), (b, a))
    )
    ranks = itertools.product(range(a.parts), range(b.parts))
    terms = [
        Term(_plane(a, i, j), _plane(b, j, i), i + j)
        for i, j in sorted(ranks, key=sum, reverse=True)
        if i + j <= _HIGHEST_RANK
    ]
    forms = (_if_needed(problem.a, kind, a), _if_needed(problem.b, kind, b))
    # Tensor cores cut their sums short, which would cost a float32 product its last bits.
    return PlainOperands(problem, constraints, (kind, kind), forms, len(terms) > 1, has_tma, terms)


def read_widened_if_large(
    problem: Problem, constraints: Constraints, has_tma: bool
) -> PlainOperands:
    """Raises `Unsupported` unless widening is quicker than decoding B in registers."""
    is_free = not (constraints.tile or constraints.stages or constraints.batch_invariant)
    if problem.m >= _FEWEST_ROWS and is_free and not problem.grouped and problem.sum != Sum.Integer:
        require_float32(problem)
        decoder = choose_decoder(problem, constraints)
        is_slow = not has_tma or _beats_hoppers_decoder(problem, decoder)
        if is_slow and len((found := read_widened(problem, constraints, has_tma)).terms) == 1:
            return found
    raise Unsupported("b is better decoded in registers")


def _beats_hoppers_decoder(problem: Problem, decoder: Decoder) -> bool:
    if scratch_room(problem) < _FEWEST_STAGED_ROWS * problem.k * 2:
        return False
    if decoder.weight_type not in ("bf16", "f16"):
        promotes_often = decoder.span < LONGEST_SPAN
        return bool(decoder.form_of_a) or promotes_often
    if problem.b.values.element.bits <= 4:
        return bool(decoder.form_of_a) and problem.m >= _FEWEST_ROWS_FOR_NIBBLES
    return bool(decoder.form_of_a or problem.a.values.element.codec)


def _as_digits(problem: Problem, constraints: Constraints, has_tma: bool) -> PlainOperands:
    names = [each.values.element.name for each in (problem.a, problem.b)]
    a, b = (
        None
        if name in ("s8", "u8") and not (x.zero_points and problem.grouped_along_k)
        else digit_form(x)
        for name, x in zip(names, (problem.a, problem.b), strict=True)
    )
    digits = itertools.product(range(a.parts if a else 1), range(b.parts if b else 1))
    types = ("s8" if a else names[0], "s8" if b else names[1])
    terms = [Term(i, j, i + j) for i, j in digits]
    return PlainOperands(problem, constraints, types, (a, b), False, has_tma, terms)


def _plane(form: Form, rank: int, other_rank: int) -> int:
    is_finite = form.has_finite_plane and rank == 0 and other_rank > 0
    return form.parts if is_finite else form.parts - 1 - rank


def _if_needed(operand: Operand, kind: str, form: Form) -> Form | None:
    has_scales = operand.scales and (form.has_scales or operand.is_nested)
    is_ready = operand.values.element.name == kind and not has_scales and form.planes == 1
    return None if is_ready else form
