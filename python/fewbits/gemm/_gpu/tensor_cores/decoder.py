"""Works out, from the formats alone, how cpp/gemm/cuda/decode.cuh feeds them to tensor cores."""

import functools
import math
from typing import NamedTuple

import torch

from ...._formats import Fixed, Float, Format, Scheme, Table
from ...._ops import (
    CONSTANT,
    Axis,
    Constraints,
    Element,
    Matrix,
    Operand,
    Problem,
    Storage,
    Sum,
)
from ...._tensor.from_codes import from_codes
from ..constants import DecoderConstants, Decoding, Scaling
from ..family import Unsupported

LONGEST_SPAN = 128
_MICRO_AXES = (Axis(1, 2), Axis(1, 4), Axis(1, 8))
# The products of levels are listed only if their codes have this many bits in all, or fewer.
_MOST_LISTED_BITS = 20
_DTYPES = {
    "bf16": torch.bfloat16,
    "f16": torch.float16,
    "s8": torch.int8,
    "e4m3": torch.float8_e4m3fn,
}
_MANTISSAS, _BIASES = {"bf16": 7, "f16": 10}, {"bf16": 127, "f16": 15}
# Beside each type of 8-bit activation, 4-bit weights are decoded to this type.
_BYTE_TYPES = {"s8": "s8", "u8": "s8", "e4m3": "e4m3", "e5m2": "e4m3"}


class Decoder(NamedTuple):
    """Says how a product's operands reach the tensor cores, which have the two types."""

    weight_type: str
    activation_type: str
    planes: int  # A is first written as this many bfloat16 parts. With 0, it is read as it is.
    span: int  # This many elements of K share a scale and a zero point.
    rounds_weights: bool = False
    rounds_scales: bool = False


def micro_levels(b: Operand) -> tuple[Matrix, ...]:
    """Returns the finest levels, if they have one bit for fewer codes than an MMA step takes."""
    found: list[Matrix] = []
    for level in (b.scales, *b.upper_scales)[:-1]:
        if not (level and level.element.bits == 1 and level.column in _MICRO_AXES):
            break
        found.append(level)
    return tuple(found)


def coarse_levels(b: Operand) -> tuple[Matrix, ...]:
    """Returns the other levels of scales, where they are not left to the epilogue."""
    levels = (b.scales, *b.upper_scales) if b.scales and b.scales_change_along_k else ()
    return levels[len(micro_levels(b)) :]


def _span(b: Operand, k: int) -> int:
    """Returns how many elements of K share all of their coarse levels."""
    if b.is_nested and b.scales and b.scales.column == CONSTANT:
        raise Unsupported(f"the levels of {b.label} do not lie along K")
    micro, columns = micro_levels(b), [each.column for each in (*coarse_levels(b), *b.biases)]
    # Half a word holds a span's bits of a micro level.
    runs = [axis.run for axis in columns if axis != CONSTANT] + [16 * x.column.run for x in micro]
    # Those bits are read in whole, aligned spans.
    span = math.gcd(LONGEST_SPAN // 2 if micro else LONGEST_SPAN, *runs, k * bool(micro))
    if span < 16:
        raise Unsupported(f"the blocks of {b.label} along K are no multiple of 16")
    strides = [(axis.stride, span // x.column.run) for x in micro for axis in x.axes[:-1]]
    if micro and not (b.is_aligned and all(stride % bits == 0 for stride, bits in strides)):
        raise Unsupported(f"the levels of {b.label} are not aligned")
    return span


def choose_decoder(problem: Problem, constraints: Constraints) -> Decoder:
    """Returns the fastest decoder for B, or raises `Unsupported` if there is none."""
    a, b, d = problem.a, problem.b, _strictest_result(problem)
    element, given = b.values.element, a.values.element.name
    if element.bits > 8:
        raise Unsupported(f"weights are decoded from 8 bits at most, and b is {b.label}")
    for operand in (a, b):
        if operand.scales and not _is_moderate(
            operand.widened_from or operand.values.element.format
        ):
            raise Unsupported(
                f"sums of the unscaled codes of {operand.label} could leave float32's range"
            )
    if b.zero_points and not b.zero_points.element.is_integer:
        raise Unsupported("the zero points of b are not integers")
    span = _span(b, problem.k)
    if not math.isfinite(_values(_kind(b))[0]):
        raise Unsupported(f"code 0 of {b.label}, which pads K, is not finite")
    is_bare = not a.scales_change_along_k and not a.zero_points
    if b.biases or micro_levels(b):
        return _scaling_decoder(problem, constraints, span, is_bare)
    byte_type = _BYTE_TYPES.get(given)
    if byte_type and is_bare and element.bits == 4 and span >= 32 and _holds(byte_type, _kind(b)):
        return Decoder(byte_type, given, 0, span)
    if problem.sum == Sum.Integer:
        raise Unsupported(
            f"{a.label} by {b.label} is summed exactly, which 16-bit tensor cores do not do"
        )
    if given in _MANTISSAS and is_bare:
        if _holds(given, _kind(b)):
            return Decoder(given, given, 0, span)
        # The error is then no larger than that of the result's own rounding.
        if d.name in (given, "bf16") and not d.codec and _holds_range(given, _kind(b)):
            return Decoder(given, given, 0, span, rounds_weights=True)
    if not _holds("bf16", _kind(b)):
        raise Unsupported(
            f"bfloat16 lacks values of {b.label}, and the result is too wide to round them"
        )
    return Decoder("bf16", "bf16", 1 if holds_products("bf16", a) else 3, span)


def _strictest_result(problem: Problem) -> Element:
    """Returns the element that decides how far operands may be rounded. Codes allow nothing."""
    return max((each.values.element for each in problem.results), key=lambda x: bool(x.codec))


def _scaling_decoder(
    problem: Problem, constraints: Constraints, span: int, is_bare: bool
) -> Decoder:
    """Biases and micro levels cannot wait for a block's sum, so they go into the weights."""
    a, b, d = problem.a, problem.b, _strictest_result(problem)
    given = a.values.element.name
    is_read = given in _MANTISSAS and is_bare
    planes = 0 if is_read and given == "bf16" else 1 if holds_products("bf16", a) else 3
    if is_read and holds_products(given, b, with_global=False):
        return Decoder(given, given, 0, span)
    kind = given if is_read else "bf16"
    may_round = d.name == kind and not d.codec and not constraints.batch_invariant
    # float16 lacks the range of the scales that bfloat16 holds exactly.
    if holds_products("bf16", b, with_global=False):
        return Decoder("bf16", "bf16", planes, span)
    fits = [_holds(kind, _Kind(level.element)) for level in micro_levels(b)]
    if not (may_round and all(fits) and _holds_range(kind, _kind(b))):
        raise Unsupported(
            f"{kind} lacks values of {b.label}, and only a product with a result of that type may "
            "round them, unless it is batch_invariant"
        )
    return Decoder(kind, kind, 0 if is_read else planes, span, True, rounds_scales=True)


def decoder_constants(decoder: Decoder, b: Operand) -> DecoderConstants:
    """Picks the fastest method that turns B's codes into the decoder's weight type."""
    element, kind = b.values.element, decoder.weight_type
    method, constant, shift, offset, table = Decoding.TABLE, 0, 0, 0, bytes(16)
    if kind not in _MANTISSAS:
        method, offset = Decoding.BYTE_TABLE, 64
        table = _byte_table(kind, element, offset if b.zero_points else 0)
    elif element.is_integer:
        method, (constant, offset) = Decoding.INTEGER, _integer_constants(element, kind)
    elif element.bits > 4 and (small := _as_plain_float(element.format, kind)):
        method, shift = Decoding.FLOAT, _MANTISSAS[kind] - small.man
        constant = 2 * _BIASES[kind] - small.bias << _MANTISSAS[kind]
    scaling = Scaling.NONE
    if b.scales_change_along_k:
        is_exact = kind in _MANTISSAS and holds_products(kind, b, with_global=False)
        scaling = Scaling.WEIGHTS if is_exact or decoder.rounds_scales else Scaling.SUMS
    # An entry of the table holds two codes where they fit in a byte.
    index_bits = element.bits * (2 if element.bits <= 4 else 1)
    coarse, micro = coarse_levels(b), micro_levels(b)
    micro_values = [_values(_Kind(x.element)).to(_DTYPES[kind]).view(torch.uint8) for x in micro]
    return DecoderConstants(
        decoding=method,
        scaling=scaling,
        half=kind == "f16",
        code_bits=element.bits,
        code_constant=constant.to_bytes(2, "little") * 2,
        code_shift=shift,
        offset=offset,
        low_bytes=table[:8],
        high_bytes=table[8:],
        table_entries=1 << index_bits if method == Decoding.TABLE else 0,
        has_scale_table=bool(coarse)
        and coarse[0].element.bits == 8
        and not coarse[0].element.is_integer,
        block_zero_points=b.zero_points is not None,
        micro_levels=len(micro),
        micro_values=b"".join(bytes(each.tolist()) for each in micro_values).ljust(8, b"\0"),
        scale_levels=len(coarse),
        bias_levels=len(b.biases),
        rounds_scales=decoder.rounds_scales,
        planes=max(decoder.planes, 1),
    )


@functools.lru_cache(maxsize=1024)
def _byte_table(kind: str, element: Element, offset: int) -> bytes:
    """Returns each code's value plus `offset`, in an 8-bit type of the tensor cores."""
    values = _values(_Kind(element)) + offset
    return bytes(values.to(_DTYPES[kind]).view(torch.uint8).tolist())


def _is_moderate(element: Format | None) -> bool:
    return element is None or 2.0**-32 <= max(element.max, -element.min) <= 2.0**32


def _integer_constants(element: Element, kind: str) -> tuple[int, int]:
    """Returns what a code is XORed with, and what must then be added to give its value."""
    is_signed, mantissa = element.storage == Storage.Signed, _MANTISSAS[kind]
    if element.bits > mantissa:
        return (0xC300, 0) if is_signed else (0xC380, 128)
    half = is_signed << element.bits - 1
    return _BIASES[kind] + mantissa << mantissa | half, -(1 << mantissa) - half


def _as_plain_float(element: Format | None, kind: str) -> Float | None:
    """Returns the format if it is the 16-bit type with shorter fields, up to a power of two."""
    if not isinstance(element, Float):
        return None
    is_plain = (
        (element.specials, element.signed, element.subnormals) == ("none", True, True)
        and element.man <= _MANTISSAS[kind]
        and 0 < element.exp < 15 - _MANTISSAS[kind]
        and 0 <= element.bias < 2 * _BIASES[kind]
    )
    return element if is_plain else None


class _Kind(NamedTuple):
    """Names the set of values that an operand's codes stand for, before scaling."""

    element: Element
    is_centred: bool = False  # If it is True, a zero point is subtracted.


def _kind(operand: Operand) -> _Kind:
    return _Kind(operand.values.element, operand.zero_points is not None)


@functools.lru_cache(maxsize=1024)
def _values(kind: _Kind) -> torch.Tensor:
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
    return bool(
        torch.isclose(values.to(_DTYPES[name]).double(), values, 0, 0, equal_nan=True).all()
    )


@functools.lru_cache(maxsize=1024)
def _holds(name: str, kind: _Kind) -> bool:
    return _holds_exactly(name, _values(kind)) and not (kind.is_centred and name == "e4m3")


@functools.lru_cache(maxsize=1024)
def _holds_range(name: str, kind: _Kind) -> bool:
    sizes, limits = _values(kind).abs().nan_to_num(0, 0), torch.finfo(_DTYPES[name])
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
        return _holds(name, _kind(operand))
    levels = tuple(each.element for each in (operand.scales, *operand.upper_scales))
    widths = [each.bits for each in levels]
    if operand.biases or (with_global and operand.is_nested and operand.has_global_scale):
        return False
    is_listed = max(widths) <= 8 and sum(widths) + operand.values.element.bits <= _MOST_LISTED_BITS
    return is_listed and _holds_scaled(name, _kind(operand), levels)


@functools.lru_cache(maxsize=1024)
def _holds_scaled(name: str, kind: _Kind, levels: tuple[Element, ...]) -> bool:
    """The levels multiply from the coarsest on, and the type must hold each step."""
    products = torch.ones(1, dtype=torch.float64, device="cpu")
    for factors in (*(_values(_Kind(level)) for level in reversed(levels)), _values(kind)):
        products = torch.outer(products, factors).flatten()
        if name == "bf16":
            # bfloat16 has float32's range. Past its ends, float32 would be at most 2^-134 closer.
            products = products.where(
                (products.abs() >= 2.0**-126) & (products.abs() < 2.0**128), 0
            )
        if not (_holds_exactly(name, factors) and _holds_exactly(name, products)):
            return False
    return True
