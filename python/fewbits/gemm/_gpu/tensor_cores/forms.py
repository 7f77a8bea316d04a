"""Works out the 16-bit parts, or the 8-bit digits, that an operand's values are staged as."""

from ...._formats import Float
from ...._ops import Constraints, Element, Operand, Problem, Storage
from ...._quant import ceil_div
from ..constants import StagedAs
from ..staging import Form
from .values import holds_products, is_moderate, may_be_infinite

_STAGED_AS = {"bf16": StagedAs.BFLOAT16, "f16": StagedAs.FLOAT16}
_SIGNIFICANDS = {"bf16": 8, "f16": 11, "tf32": 11}
_FLOAT32_BITS = 24


def may_round(problem: Problem, constraints: Constraints, kind: str, operand: Operand) -> bool:
    """Says whether an operand's scales and values may be rounded to the 16-bit type `kind`.

    It must be quantized, and that must be the result's type. float16 lacks the range for any other
    than a float16 tensor.
    """
    results = [each.values.element for each in problem.results]
    return (
        all(each.name == kind and not each.codec for each in results)
        and not constraints.batch_invariant
        and operand.values.element.codec is not None
        and (kind == "bf16" or operand.is_float16)
    )


def float_form(
    problem: Problem, constraints: Constraints, kind: str, operand: Operand
) -> Form | None:
    """Returns the form with the fewest parts. Only bfloat16 has one for every operand."""
    element, along_k = operand.values.element, operand.scales_change_along_k
    form = Form(_STAGED_AS[kind], may_be_infinite=may_be_infinite(element))
    whole = form._replace(has_scales=True, has_global_scale=True)
    # The epilogue applies the other scales, unless sums without them could leave float32's range.
    defers = along_k or not operand.scales or is_moderate(operand)
    exact = form._replace(has_scales=along_k, has_global_scale=operand.is_nested)
    if defers and ((element.name == kind and not along_k) or holds_products(kind, operand)):
        return exact
    parts = ceil_div(_significand(operand), 8) if defers else 3
    if parts == 1 and kind == "bf16":
        return exact
    if may_round(problem, constraints, kind, operand):
        return whole._replace(is_rounded=True)
    if kind != "bf16":
        return None
    return (whole if (along_k and parts == 3) or not defers else exact)._replace(parts=parts)


def digit_form(operand: Operand) -> Form:
    element = operand.values.element
    bits = element.bits + (element.storage == Storage.Unsigned or operand.zero_points is not None)
    return Form(StagedAs.DIGITS, parts=1 + ceil_div(max(bits - 8, 0), 7))


def _significand(operand: Operand) -> int:
    """Counts the bits of a value times its scales that change along K, up to float32's."""
    zeros, is_nested = operand.zero_points, operand.is_nested
    if operand.biases or (zeros and not zeros.element.is_integer):
        return _FLOAT32_BITS
    if is_nested and operand.has_global_scale:
        return _FLOAT32_BITS
    levels = (operand.scales, *operand.upper_scales) if operand.scales_change_along_k else ()
    # A power of two adds no bit.
    widths = [_significand_of(each.element) for each in levels if each]
    total = _significand_of(operand.values.element) + sum(each for each in widths if each > 1)
    return min(total, _FLOAT32_BITS)


def _significand_of(element: Element) -> int:
    if element.name in _SIGNIFICANDS:
        return _SIGNIFICANDS[element.name]
    if isinstance(element.format, Float):
        return element.format.man + 1
    return element.bits if element.is_whole else _FLOAT32_BITS
