"""Says which types of the tensor cores hold an operand's values, from its formats alone."""

import functools
from typing import NamedTuple

import torch

from ...._formats import Fixed, Float, Scheme, Table
from ...._ops import Element, Operand, Storage
from ...._tensor.from_codes import from_codes

DTYPES = {
    "bf16": torch.bfloat16,
    "f16": torch.float16,
    "s8": torch.int8,
    "e4m3": torch.float8_e4m3fn,
}
# The products of levels are listed only if their codes have this many bits in all, or fewer.
_MOST_LISTED_BITS = 20


class ValueSet(NamedTuple):
    """Names the set of values that an operand's codes stand for, before scaling."""

    element: Element
    is_centred: bool = False  # If it is True, a zero point is subtracted.


def value_set(operand: Operand) -> ValueSet:
    return ValueSet(operand.values.element, operand.zero_points is not None)


@functools.lru_cache(maxsize=1024)
def values_of(kind: ValueSet) -> torch.Tensor:
    """Returns the values of up to 8 bits in float64, in the order of their codes unless centred."""
    element, count = kind.element, 1 << kind.element.bits
    codes = torch.arange(count, device="cpu")
    if kind.is_centred:
        return torch.cat([codes, -codes]).double()
    if element.storage == Storage.Signed or isinstance(element.format, Fixed):
        codes = codes - count * (codes >= count // 2)
    if element.is_integer or element.format is None:
        return codes.double()
    if isinstance(element.format, Table):
        values = element.format.values
        return torch.tensor(values, dtype=torch.float64, device="cpu")[codes % len(values)]
    return from_codes(codes, Scheme(element.format)).dequantize(torch.float64)


def _holds_exactly(name: str, values: torch.Tensor) -> bool:
    return bool(torch.isclose(values.to(DTYPES[name]).double(), values, 0, 0, equal_nan=True).all())


@functools.lru_cache(maxsize=1024)
def holds(name: str, kind: ValueSet) -> bool:
    return _holds_exactly(name, values_of(kind)) and not (kind.is_centred and name == "e4m3")


@functools.lru_cache(maxsize=1024)
def holds_range(name: str, kind: ValueSet) -> bool:
    sizes, limits = values_of(kind).abs().nan_to_num(0, 0), torch.finfo(DTYPES[name])
    return bool(((sizes == 0) | (sizes >= limits.tiny) & (sizes <= limits.max)).all())


def holds_products(name: str, operand: Operand, with_global: bool = True) -> bool:
    """Returns whether a type holds every value times every scale that changes along K.

    A copy of an operand with nested levels has its global scale too, unless that is left out.
    """
    if operand.values.element.bits > 8 or (
        operand.zero_points and not operand.zero_points.element.is_integer
    ):
        return False
    if not (operand.scales and operand.scales_change_along_k):
        return holds(name, value_set(operand))
    levels = tuple(each.element for each in (operand.scales, *operand.upper_scales))
    widths = [each.bits for each in levels]
    if operand.biases or (with_global and operand.is_nested and operand.has_global_scale):
        return False
    is_listed = max(widths) <= 8 and sum(widths) + operand.values.element.bits <= _MOST_LISTED_BITS
    return is_listed and _holds_scaled(name, value_set(operand), levels)


@functools.lru_cache(maxsize=1024)
def _holds_scaled(name: str, kind: ValueSet, levels: tuple[Element, ...]) -> bool:
    """The levels multiply from the coarsest on, and the type must hold each step."""
    products = torch.ones(1, dtype=torch.float64, device="cpu")
    for factors in (*(values_of(ValueSet(level)) for level in reversed(levels)), values_of(kind)):
        products = torch.outer(products, factors).flatten()
        if name == "bf16":
            # bfloat16 has float32's range. Past its ends, float32 would be at most 2^-134 closer.
            products = products.where(
                (products.abs() >= 2.0**-126) & (products.abs() < 2.0**128), 0
            )
        if not (_holds_exactly(name, factors) and _holds_exactly(name, products)):
            return False
    return True


def is_moderate(operand: Operand) -> bool:
    """Says whether sums of the operand's codes, before they are scaled, stay in float32's range."""
    element = operand.widened_from or operand.values.element.format
    return element is None or 2.0**-32 <= max(element.max, -element.min) <= 2.0**32


@functools.lru_cache(maxsize=1024)
def may_be_infinite(element: Element) -> bool:
    if element.bits <= 8:
        return bool(values_of(ValueSet(element)).isinf().any())
    if isinstance(element.format, Float):
        return element.format.specials in ("ieee", "p3109") or element.needs_double
    return not element.is_whole
