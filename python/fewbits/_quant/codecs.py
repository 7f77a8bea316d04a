"""A codec describes a format and its rounding as data, which every back end's kernels read."""

import functools
import math
from typing import NamedTuple, TypeVar

import numpy as np

from .. import _native
from .._formats import Fixed, Float, Format, HiFloat8, Int, Table, needs_double, storable_range
from .._native.quant import Kind, Overflow, Rounding
from .._runtime import choice
from . import tables

_Entry = TypeVar("_Entry", int, float)

KINDS = tuple(Kind.__members__)
ROUNDINGS = tuple(Rounding.__members__)
NO_CODE = -1
# Stochastic rounding has this many bits by default, and cannot have more.
RANDOM_BITS = 32
OVERFLOWS = ("saturate", "special", "wrap")

# `overflow` has three private values besides those.
# By default finite values saturate, and infinity stays where the format has one.
KEEP_INFINITY = "_keep_infinity"
# In the operands of a layer, finite values saturate, but NaN and infinity never become finite.
# Where no code can say so, `quantize` gives their block a NaN scale, even in place of a given one.
# A plain cast to such a format gets a scale of 1 for that.
PROPAGATE = "_propagate"
# In gradients, a value that overflows a plain cast or a scale's format is not finite either.
REPORT = "_report"


class Codec(NamedTuple):
    """The fields of numeric::Codec, which explains them. An enum's member is held by its name."""

    kind: str
    rounding: str
    bits: int
    is_signed: bool
    lowest: float
    highest: float
    overflow: str = "saturate"
    random_bits: int = RANDOM_BITS
    needs_double: bool = False
    nan_code: int = NO_CODE
    infinity_code: int = NO_CODE
    negative_infinity_code: int = NO_CODE
    mantissa: int = 0
    min_exponent: int = 0
    max_exponent: int = 0
    has_subnormals: bool = True
    has_zero: bool = True
    has_negative_zero: bool = False
    fraction: int = 0
    least_input: float = 0.0
    most_input: float = 0.0
    value_of_code: tuple[float, ...] = ()
    code_of_rank: tuple[int, ...] = ()
    value_of_rank: tuple[float, ...] = ()
    float_thresholds: tuple[float, ...] = ()
    double_thresholds: tuple[float, ...] = ()


def joined_rounding(rounding: str, random_bits: int) -> str:
    """Returns both as one text, such as "stochastic/16", which is how operators take them."""
    return rounding if random_bits == RANDOM_BITS else f"{rounding}/{random_bits}"


def split_rounding(text: str) -> tuple[str, int]:
    rounding, _, random_bits = text.partition("/")
    return rounding, int(random_bits or RANDOM_BITS)


def own_rounding(element: Format) -> str:
    return "nearest_away" if isinstance(element, HiFloat8) else "nearest_even"


@functools.lru_cache(maxsize=1024)
def codec_of(
    element: Format,
    rounding: str | None = None,
    overflow: str = "saturate",
    random_bits: int = RANDOM_BITS,
) -> Codec:
    """Describes a format. `overflow` is a public value, a private one, or "unbounded"."""
    rounding = rounding or own_rounding(element)
    if isinstance(element, Float):
        codec = _minifloat(element, rounding)
    elif isinstance(element, Int | Fixed):
        codec = _integer(element, rounding)
    elif isinstance(element, Table):
        with _native.runtime.DefaultFloats():
            codec = _table(element, rounding)
    else:
        codec = _hifloat8(element, rounding)
    if overflow in (KEEP_INFINITY, PROPAGATE):
        overflow = "saturate"
    elif overflow in ("special", REPORT):
        # A value can be infinite even if no code can.
        finite = "infinity" if overflow == REPORT else "saturate"
        no_infinity = finite if codec.nan_code == NO_CODE else "nan"
        overflow = no_infinity if codec.infinity_code == NO_CODE else "infinity"
    return codec._replace(overflow=overflow, random_bits=random_bits)


def checked_overflow(overflow: object, element: Format, name: str) -> str:
    """Checks a public value of `overflow`. An error calls it `name`."""
    overflow = choice(overflow, name, OVERFLOWS)
    uses_every_code = (isinstance(element, Fixed) and not element.narrow) or (
        isinstance(element, Int) and element.range == storable_range(element.bits, element.signed)
    )
    if overflow == "wrap" and not uses_every_code:
        raise ValueError(
            f"{name} is 'wrap', which needs an integer or fixed-point format that uses every "
            f"code, but the format is {element}"
        )
    return overflow


def has_nan(element: Format) -> bool:
    return codec_of(element).nan_code != NO_CODE


@functools.lru_cache(maxsize=1024)
def native_codec(
    element: Format,
    rounding: str | None = None,
    overflow: str = "saturate",
    random_bits: int = RANDOM_BITS,
) -> _native.quant.Codec:
    codec = codec_of(element, rounding, overflow, random_bits)
    with _native.runtime.DefaultFloats():
        return _native.quant.Codec(
            codec, Kind[codec.kind], Rounding[codec.rounding], Overflow[codec.overflow]
        )


def _minifloat(element: Float, rounding: str) -> Codec:
    sign_bit = 1 << (element.exp + element.man)
    has_infinity = element.specials in ("ieee", "p3109")
    infinity = sign_bit - element._reserved_codes if has_infinity else NO_CODE
    quiet_nan = infinity | (1 << element.man >> 1) if element.man else NO_CODE
    only_nan = sign_bit if element._has_one_zero else sign_bit - 1
    min_exponent = element._min_exponent
    max_exponent = max(math.frexp(element.max)[1] - 1, min_exponent)
    has_negative_infinity = infinity != NO_CODE and element.signed
    return Codec(
        "minifloat",
        rounding,
        element.bits,
        element.signed,
        element.min,
        element.max,
        needs_double=needs_double(element),
        nan_code={"ieee": quiet_nan, "none": NO_CODE}.get(element.specials, only_nan),
        infinity_code=infinity,
        negative_infinity_code=_as_int32(infinity | sign_bit) if has_negative_infinity else NO_CODE,
        mantissa=element.man,
        min_exponent=min_exponent,
        max_exponent=max_exponent,
        has_subnormals=element.subnormals,
        has_zero=element._has_zero,
        has_negative_zero=element.signed and not element._has_one_zero,
    )


def _as_int32(code: int) -> int:
    return code - (code >> 31 << 32)


def _integer(element: Int | Fixed, rounding: str) -> Codec:
    fraction = element.frac if isinstance(element, Fixed) else 0
    return Codec(
        "integer",
        rounding,
        element.bits,
        isinstance(element, Fixed) or element.signed,
        float(element.min),
        float(element.max),
        needs_double=needs_double(element),
        fraction=fraction,
    )


def _hifloat8(element: Format, rounding: str) -> Codec:
    return Codec(
        "hifloat8",
        rounding,
        element.bits,
        True,
        element.min,
        element.max,
        nan_code=0x80,
        infinity_code=0x6F,
        negative_infinity_code=0xEF,
    )


def _table(element: Table, rounding: str) -> Codec:
    def padded(entries: list[_Entry], filler: _Entry) -> tuple[_Entry, ...]:
        return tuple(entries + [filler] * ((1 << element.bits) - len(entries)))

    def code_of(text: str) -> int:
        texts = [repr(value) for value in element.values]
        return texts.index(text) if text in texts else NO_CODE

    codes = tables.ranked_codes(element)
    values = [element.values[code] for code in codes]
    least_input, most_input = tables.reach(element, rounding)
    has_infinities = NO_CODE not in (code_of("inf"), code_of("-inf"))
    return Codec(
        "table",
        rounding,
        element.bits,
        True,
        values[0],
        values[-1],
        nan_code=code_of("nan"),
        infinity_code=code_of("inf") if has_infinities else NO_CODE,
        negative_infinity_code=code_of("-inf") if has_infinities else NO_CODE,
        least_input=least_input,
        most_input=most_input,
        value_of_code=padded(list(element.values), math.nan),
        code_of_rank=padded(codes, codes[-1]),
        value_of_rank=padded(values, values[-1]),
        float_thresholds=padded(tables.thresholds(element, rounding, np.float32), math.nan),
        double_thresholds=padded(tables.thresholds(element, rounding, np.float64), math.nan),
    )
