"""Works out, from the formats alone, how cpp/gemm/cuda/decode.cuh feeds them to tensor cores."""

import functools
import math
from typing import NamedTuple

import torch

from ...._formats import Fixed, Float, Format, Scheme, Table
from ...._ops import Element, Operand, Problem, Storage, Sum
from ...._tensor.from_codes import from_codes
from ..constants import DecoderConstants, Decoding, Scaling
from ..family import Unsupported

LONGEST_SPAN = 128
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


def choose_decoder(problem: Problem) -> Decoder:
    """Returns the fastest decoder for B, or raises `Unsupported` if there is none."""
    a, b, d = problem.a, problem.b, problem.d.values.element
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
    run = b.scales.column.run if b.scales and b.scales_change_along_k else LONGEST_SPAN
    span = math.gcd(run, LONGEST_SPAN)
    if span < 16:
        raise Unsupported(f"the blocks of {b.label} along K are no multiple of 16")
    if not math.isfinite(_values(_kind(b))[0]):
        raise Unsupported(f"code 0 of {b.label}, which pads K, is not finite")
    is_bare = not a.scales_change_along_k and not a.zero_points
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
        is_exact = kind in _MANTISSAS and holds_products(kind, b)
        scaling = Scaling.WEIGHTS if is_exact else Scaling.SUMS
    # An entry of the table holds two codes where they fit in a byte.
    index_bits = element.bits * (2 if element.bits <= 4 else 1)
    has_byte_scales = b.scales is not None and b.scales.element.bits == 8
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
        has_scale_table=has_byte_scales and scaling != Scaling.NONE,
        block_zero_points=b.zero_points is not None,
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


def holds_products(name: str, operand: Operand) -> bool:
    """Returns whether a type holds every value times every scale that changes along K."""
    if operand.values.element.bits > 8 or (
        operand.zero_points and not operand.zero_points.element.is_integer
    ):
        return False
    if not (operand.scales and operand.scales_change_along_k):
        return _holds(name, _kind(operand))
    return operand.scales.element.bits <= 8 and _holds_scaled(
        name, _kind(operand), operand.scales.element
    )


@functools.lru_cache(maxsize=1024)
def _holds_scaled(name: str, kind: _Kind, scale: Element) -> bool:
    values, scales = _values(kind), _values(_Kind(scale))
    products = torch.outer(values, scales)
    if name == "bf16":
        # bfloat16 has float32's range. Past its ends, float32 would be at most 2^-134 closer.
        products = products.where((products.abs() >= 2.0**-126) & (products.abs() < 2.0**128), 0)
    return all(_holds_exactly(name, each) for each in (values, scales, products))
