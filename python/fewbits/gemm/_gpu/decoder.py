"""Works out, from the formats alone, how cpp/gemm/cuda/decode.cuh feeds them to tensor cores."""

import functools
import math
from typing import NamedTuple

import torch

from ..._formats.elements import Float, Format
from ..._formats.schemes import Scheme
from ..._ops.problem import Element, Operand, Problem, Storage, Sum
from ..._tensor.from_codes import from_codes
from .source import Raw

LONGEST_SPAN = 128
_DTYPES = {
    "bf16": torch.bfloat16,
    "f16": torch.float16,
    "s8": torch.int8,
    "e4m3": torch.float8_e4m3fn,
}
_MANTISSAS, _BIASES = {"bf16": 7, "f16": 10}, {"bf16": 127, "f16": 15}
# The type that 4-bit weights take beside each 8-bit activation.
_BYTE_TYPES = {"s8": "s8", "u8": "s8", "e4m3": "e4m3", "e5m2": "e4m3"}


class Decoder(NamedTuple):
    weight_type: str  # as the tensor cores have it
    activation_type: str
    planes: int  # of bfloat16, that a first kernel writes A as; 0 where A is read as it is
    scaling: str
    span: int  # the elements of K that share a scale and a zero point
    rounds_weights: bool


def choose_decoder(problem: Problem) -> Decoder | str:
    """The fastest, or why there is none."""
    a, b, d = problem.a, problem.b, problem.d.values.element
    element, given = b.values.element, a.values.element.name
    if element.bits > 8:
        return f"weights are decoded from 8 bits at most, and b is {b.label}"
    for operand in (a, b):
        if operand.scales and not _is_moderate(
            operand.widened_from or operand.values.element.format
        ):
            return f"sums of the unscaled codes of {operand.label} could leave float32's range"
    if b.zero_points and not b.zero_points.element.is_integer:
        return "the zero points of b are not integers"
    run = b.scales.column.run if b.scales and b.scales_change_along_k else LONGEST_SPAN
    span = math.gcd(run, LONGEST_SPAN)
    if span < 16:
        return f"the blocks of {b.label} along K are no multiple of 16"
    if not math.isfinite(_values(_kind(b))[0]):
        return f"code 0 of {b.label}, which pads K, is not finite"

    def decoder(
        weight_type: str, activation_type: str, planes: int, rounds: bool = False
    ) -> Decoder:
        scaling = "Sums" if b.scales_change_along_k else "None"
        if scaling == "Sums" and weight_type in _MANTISSAS and holds_products(weight_type, b):
            scaling = "Weights"
        return Decoder(weight_type, activation_type, planes, scaling, span, rounds)

    is_bare = not a.scales_change_along_k and not a.zero_points
    byte_type = _BYTE_TYPES.get(given)
    if byte_type and is_bare and element.bits == 4 and span >= 32 and _holds(byte_type, _kind(b)):
        return decoder(byte_type, given, 0)
    if problem.sum is Sum.Integer:
        return f"{a.label} by {b.label} is summed exactly, which 16-bit tensor cores do not do"
    if given in _MANTISSAS and is_bare:
        if _holds(given, _kind(b)):
            return decoder(given, given, 0)
        # The error is then no larger than that of the result's own rounding.
        if d.name in (given, "bf16") and not d.codec and _holds_range(given, _kind(b)):
            return decoder(given, given, 0, rounds=True)
    if not _holds("bf16", _kind(b)):
        return f"bfloat16 lacks values of {b.label}, and the result is too wide to round them"
    return decoder("bf16", "bf16", 1 if holds_products("bf16", a) else 3)


def decoder_constants(decoder: Decoder, b: Operand) -> dict[str, int | str]:
    element, kind = b.values.element, decoder.weight_type
    method, constant, shift, offset, table = "Table", 0, 0, 0, b""
    if kind not in _MANTISSAS:
        method, offset = "ByteTable", 64
        values = _values(_kind(b)._replace(is_centred=False)) + offset * bool(b.zero_points)
        table = bytes(values.to(_DTYPES[kind]).view(torch.uint8).tolist())
    elif element.is_integer:
        method, (constant, offset) = "Integer", _integer_constants(element, kind)
    elif _is_plain_float(element.format, kind) and element.bits > 4:
        method, shift = "Float", _MANTISSAS[kind] - element.format.man
        constant = 2 * _BIASES[kind] - element.format.bias << _MANTISSAS[kind]
    entries = (method == "Table") << element.bits * (2 if element.bits <= 4 else 1)
    has_byte_scales = (
        decoder.scaling != "None" and b.scales is not None and b.scales.element.bits == 8
    )
    return {
        "Decoding": Raw(f"Decoding::k{method}"),
        "Scaling": Raw(f"Scaling::k{decoder.scaling}"),
        "Planes": max(decoder.planes, 1),
        "Half": kind == "f16",
        "CodeBits": element.bits,
        "CodeConstant": Raw(f"{constant * 0x10001:#x}u"),
        "CodeShift": shift,
        "Offset": offset,
        "LowBytes": Raw(f"{int.from_bytes(table[:8], 'little'):#x}ull"),
        "HighBytes": Raw(f"{int.from_bytes(table[8:], 'little'):#x}ull"),
        "TableEntries": entries,
        "TableBytes": 128 * entries + 1024 * has_byte_scales,
        "BlockZeroPoints": b.zero_points is not None,
    }


def _is_moderate(element: Format | None) -> bool:
    return element is None or 2.0**-32 <= max(element.max, -element.min) <= 2.0**32


def _integer_constants(element: Element, kind: str) -> tuple[int, int]:
    """What the code is XORed with, and what must then be added to give its value."""
    is_signed, mantissa = element.storage is Storage.Signed, _MANTISSAS[kind]
    if element.bits > mantissa:
        return (0xC300, 0) if is_signed else (0xC380, 128)
    half = is_signed << element.bits - 1
    return _BIASES[kind] + mantissa << mantissa | half, -(1 << mantissa) - half


def _is_plain_float(element: Format | None, kind: str) -> bool:
    """Whether it is the 16-bit type with shorter fields, but for a factor that the type holds."""
    return (
        isinstance(element, Float)
        and (element.specials, element.signed, element.subnormals) == ("none", True, True)
        and element.man <= _MANTISSAS[kind]
        and 0 < element.exp < 15 - _MANTISSAS[kind]
        and 0 <= element.bias < 2 * _BIASES[kind]
    )


class _Kind(NamedTuple):
    element: Element
    is_centred: bool = False  # less any zero point


def _kind(operand: Operand) -> _Kind:
    return _Kind(operand.values.element, operand.zero_points is not None)


@functools.lru_cache(maxsize=1024)
def _values(kind: _Kind) -> torch.Tensor:
    """Of 8 bits at most, in float64. They are in the order of their codes, unless centred."""
    element, count = kind.element, 1 << kind.element.bits
    codes = torch.arange(count, device="cpu")
    if kind.is_centred:
        return torch.cat([codes, -codes]).double()
    if element.is_integer:
        return (
            codes - count * (codes >= count // 2) * (element.storage is Storage.Signed)
        ).double()
    values = getattr(element.format, "values", None)
    if values is not None:
        return torch.tensor(values, dtype=torch.float64, device="cpu")[codes % len(values)]
    if getattr(element.format, "frac", None) is not None:
        codes = codes - count * (codes >= count // 2)
    return from_codes(codes, Scheme(element.format)).dequantize(torch.float64)


def _survive(name: str, values: torch.Tensor) -> bool:
    return bool(
        torch.isclose(values.to(_DTYPES[name]).double(), values, 0, 0, equal_nan=True).all()
    )


@functools.lru_cache(maxsize=1024)
def _holds(name: str, kind: _Kind) -> bool:
    return _survive(name, _values(kind)) and not (kind.is_centred and name == "e4m3")


@functools.lru_cache(maxsize=1024)
def _holds_range(name: str, kind: _Kind) -> bool:
    sizes, limits = _values(kind).abs().nan_to_num(0, 0), torch.finfo(_DTYPES[name])
    return bool(((sizes == 0) | (sizes >= limits.tiny) & (sizes <= limits.max)).all())


def holds_products(name: str, operand: Operand) -> bool:
    """Of its values and any scales that change along K."""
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
        # Its range is float32's: past the ends, float32 would fare no better than 2^-134 away.
        products = products.where((products.abs() >= 2.0**-126) & (products.abs() < 2.0**128), 0)
    return all(_survive(name, each) for each in (values, scales, products))
