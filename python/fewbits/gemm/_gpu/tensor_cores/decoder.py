"""Works out, from the formats alone, how cpp/gemm/cuda/decode.cuh feeds them to tensor cores."""

import functools
import math
from typing import NamedTuple

import torch

from ...._formats import Float, Format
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
from ..constants import DecoderConstants, Decoding, Scaling
from ..family import Unsupported
from ..staging import Form
from .forms import float_form, may_round
from .values import (
    DTYPES,
    ValueSet,
    holds,
    holds_products,
    holds_range,
    is_moderate,
    may_be_infinite,
    value_set,
    values_of,
)

LONGEST_SPAN = 128
# Up to this many rows, scaling a block's sums takes fewer instructions than scaling its weights.
_MOST_ROWS_FOR_SUMS = 32
_MICRO_AXES = (Axis(1, 2), Axis(1, 4), Axis(1, 8))
_MANTISSAS, _BIASES = {"bf16": 7, "f16": 10}, {"bf16": 127, "f16": 15}
_TWICE = 0x10001
# Beside each type of 8-bit activation, 4-bit weights are decoded to this type.
_BYTE_TYPES = {"s8": "s8", "u8": "s8", "e4m3": "e4m3", "e5m2": "e4m3"}


class Decoder(NamedTuple):
    """Says how a product's operands reach the tensor cores, which have the two types."""

    weight_type: str
    activation_type: str
    form_of_a: Form | None  # A is staged as this, or else read as it is.
    span: int  # This many elements of K share a scale and a zero point.
    rounds_weights: bool = False
    rounds_scales: bool = False

    def note(self, b: Operand) -> str:
        how = "rounded" if self.rounds_weights else "exactly"
        how += f" with its scales{' and biases' * bool(b.biases)}" * self.rounds_scales
        return f"b is decoded in registers, {how}, to {self.weight_type}"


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
    a, b = problem.a, problem.b
    element, given = b.values.element, a.values.element.name
    span = _checked_span(problem)
    is_bare = not a.scales_change_along_k and not a.zero_points
    byte_type = _BYTE_TYPES.get(given) if is_bare and not _scales_weights(b) else None
    if byte_type and element.bits == 4 and span >= 32 and holds(byte_type, value_set(b)):
        return Decoder(byte_type, given, None, span)
    if problem.sum == Sum.Integer:
        raise Unsupported(
            f"{a.label} by {b.label} is summed exactly, which 16-bit tensor cores do not do"
        )
    is_read = given in _MANTISSAS and is_bare
    gains = b.scales_change_along_k and problem.likely_rows > _MOST_ROWS_FOR_SUMS
    if is_read and (
        found := _to_floats(problem, constraints, Decoder(given, given, None, span), gains)
    ):
        return found
    form = float_form(problem, constraints, "bf16", a)
    assert form is not None
    if form.parts > 1 and may_be_infinite(element):
        raise Unsupported(f"{b.label} has infinities, which the parts of {a.label} must not meet")
    if found := _to_floats(problem, constraints, Decoder("bf16", "bf16", form, span), gains):
        return found
    raise Unsupported(
        f"bfloat16 lacks values of {b.label}, and only a product with a result of that type may "
        "round them, unless it is batch_invariant"
    )


def choose_gemv_decoder(problem: Problem, constraints: Constraints, summed_k: int) -> Decoder:
    """Returns a decoder for a kernel that converts A itself, and can scale sums of `summed_k`."""
    a, b, span = problem.a, problem.b, _checked_span(problem)
    given = a.values.element.name
    kind = given if given in _MANTISSAS else "bf16"
    is_read = (given == kind and not a.scales_change_along_k) or holds_products(kind, a)
    if is_read and not a.is_nested:
        is_short = b.scales_change_along_k and span < summed_k
        found = _to_floats(problem, constraints, Decoder(kind, kind, None, span), is_short)
        if found and not (is_short and decoder_constants(found, b).scaling == Scaling.SUMS):
            return found
    raise Unsupported(f"{kind} lacks values of {a.label} or of {b.label}")


def _checked_span(problem: Problem) -> int:
    a, b = problem.a, problem.b
    if b.values.element.bits > 8:
        raise Unsupported(f"weights are decoded from 8 bits at most, and b is {b.label}")
    for operand in (a, b):
        if operand.scales and not is_moderate(operand):
            raise Unsupported(
                f"sums of the unscaled codes of {operand.label} could leave float32's range"
            )
    if b.zero_points and not b.zero_points.element.is_integer:
        raise Unsupported("the zero points of b are not integers")
    span = _span(b, problem.k)
    if not math.isfinite(values_of(value_set(b))[0]):
        raise Unsupported(f"code 0 of {b.label}, which pads K, is not finite")
    return span


def _scales_weights(b: Operand) -> bool:
    """Biases and micro levels cannot wait for a block's sum, so they go into the weights."""
    return bool(b.biases or micro_levels(b))


def _to_floats(
    problem: Problem, constraints: Constraints, exact: Decoder, gains: bool
) -> Decoder | None:
    """Returns that decoder with the rounding that B needs, or that `gains` says is quicker.

    It returns None where B needs a rounding that is not allowed.
    """
    b, kind = problem.b, exact.weight_type
    if holds_products(kind, b, with_global=False):
        return exact
    values = value_set(b)
    # A table's values are rounded unscaled, so the range of the tensor does not matter.
    rounds = may_round(problem, constraints, kind, b._replace(is_float16=True))
    rounds = rounds and holds_range(kind, values)
    fits = all(holds(kind, ValueSet(level.element)) for level in micro_levels(b))
    if (
        rounds
        and fits
        and (_scales_weights(b) or (gains and may_round(problem, constraints, kind, b)))
    ):
        return exact._replace(rounds_weights=True, rounds_scales=True)
    if _scales_weights(b):
        return None
    return exact if holds(kind, values) else exact._replace(rounds_weights=True) if rounds else None


def decoder_constants(decoder: Decoder, b: Operand) -> DecoderConstants:
    """Picks the fastest method that turns B's codes into the decoder's weight type."""
    element, kind = b.values.element, decoder.weight_type
    method, constant, shift, offset, table = Decoding.TABLE, 0, 0, 0, bytes(16)
    gain = high_nibble_offset = 0
    if kind == "s8" and element.is_integer:
        half = 8 * (element.storage == Storage.Signed)
        method, constant, offset = Decoding.NIBBLES, half * 0x01010101, 128 - half
        # Sixteen times a value is as good, if the sums then become floats.
        gain = 4 if half and b.scales_change_along_k and not b.zero_points else 0
    elif kind not in _MANTISSAS:
        method, offset = Decoding.BYTE_TABLE, 64
        table = _byte_table(kind, element, offset if b.zero_points else 0)
    elif element.is_integer:
        method, (constant, offset) = Decoding.INTEGER, _integer_constants(element, kind)
        if element.bits == 4:
            # decode.cuh reads a high nibble where it is, as part of 1024 or of a subnormal number.
            power, high_nibble_offset, gain = (0x6400, 960, 0) if kind == "f16" else (0, 128, -2)
            constant = constant & 0xFFFF | (power | (constant & 8) << 4) << 16
    elif element.bits > 4 and (small := _as_plain_float(element.format, kind)):
        method, shift = Decoding.FLOAT, _MANTISSAS[kind] - small.man
        constant = _TWICE * (2 * _BIASES[kind] - small.bias << _MANTISSAS[kind])
    scaling = Scaling.NONE
    if b.scales_change_along_k:
        is_exact = kind in _MANTISSAS and holds_products(kind, b, with_global=False)
        scaling = Scaling.WEIGHTS if is_exact or decoder.rounds_scales else Scaling.SUMS
    # An entry of the table holds two codes where they fit in a byte.
    index_bits = element.bits * (2 if element.bits <= 4 else 1)
    coarse, micro = coarse_levels(b), micro_levels(b)
    micro_values = [
        values_of(ValueSet(x.element)).to(DTYPES[kind]).view(torch.uint8) for x in micro
    ]
    return DecoderConstants(
        decoding=method,
        scaling=scaling,
        half=kind == "f16",
        code_bits=element.bits,
        code_constant=constant.to_bytes(4, "little"),
        code_shift=shift,
        gain_exponent=gain,
        offset=offset,
        high_nibble_offset=high_nibble_offset,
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
        planes=decoder.form_of_a.parts if decoder.form_of_a else 1,
    )


@functools.lru_cache(maxsize=1024)
def _byte_table(kind: str, element: Element, offset: int) -> bytes:
    """Returns each code's value plus `offset`, in an 8-bit type of the tensor cores."""
    values = values_of(ValueSet(element)) + offset
    return bytes(values.to(DTYPES[kind]).view(torch.uint8).tolist())


def _integer_constants(element: Element, kind: str) -> tuple[int, int]:
    """Returns what a code is XORed with, and what must then be added to give its value."""
    is_signed, mantissa = element.storage == Storage.Signed, _MANTISSAS[kind]
    if element.bits > mantissa:
        return (_TWICE * 0xC300, 0) if is_signed else (_TWICE * 0xC380, 128)
    half = is_signed << element.bits - 1
    return _TWICE * (_BIASES[kind] + mantissa << mantissa | half), -(1 << mantissa) - half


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
