"""Element formats: which values a code of a few bits can stand for."""

import dataclasses
import math
from collections.abc import Iterable
from itertools import islice
from typing import ClassVar

import numpy as np

from .._native.runtime import DefaultFloats
from .._runtime.arguments import choice, flag, integer

MAX_TABLE_VALUES = 256
# Keeps every fixed-point value, and the count of steps in any float32, within float64.
MAX_FRACTION = 800


class Format:
    """What every format has. `min` and `max` are its finite ends."""

    __match_args__: ClassVar[tuple[str, ...]]
    bits: int
    min: float
    max: float

    def __str__(self) -> str:
        from .grammar import format_text

        return format_text(self)

    def __init_subclass__(cls) -> None:
        # Pickles then name the public path, which lasts.
        cls.__module__ = "fewbits"

    def _set(self, **fields: object) -> None:
        for name, value in fields.items():
            object.__setattr__(self, name, value)

    def __reduce__(self) -> tuple[object, ...]:
        from .grammar import scheme

        return getattr, (scheme(self), "element")


@dataclasses.dataclass(frozen=True, init=False)
class Float(Format):
    """A minifloat with `exp` exponent bits and `man` mantissa bits that fits in float32.

    `specials` is "ieee" (the top exponent holds infinity and NaN), "fn" (only the all-ones code is
    NaN), "fnuz" (the code of -0 is NaN) or "none". `bias` defaults to 2^(exp-1) - 1, or one more
    for "fnuz". Without `subnormals` there is nothing between zero and the smallest normal number;
    an unsigned format with no mantissa then has no zero either, like OCP's E8M0.
    """

    exp: int
    man: int
    specials: str
    bias: int
    subnormals: bool
    signed: bool

    def __init__(
        self,
        exp: int,
        man: int,
        specials: str = "ieee",
        *,
        bias: int | None = None,
        subnormals: bool = True,
        signed: bool = True,
    ) -> None:
        exp, man = integer(exp, "Float: exp", 1, 8), integer(man, "Float: man", 0, 23)
        specials = choice(specials, "Float: specials", ("ieee", "fn", "fnuz", "none"))
        signed = flag(signed, "Float: signed")
        if specials == "fnuz" and not signed:
            raise ValueError("Float: specials='fnuz' uses the code of -0, so it needs signed=True")
        self._set(
            exp=exp,
            man=man,
            specials=specials,
            bias=usual_bias(exp, specials)
            if bias is None
            else integer(bias, "Float: bias", -512, 512),
            subnormals=flag(subnormals, "Float: subnormals") or (man == 0 and signed),
            signed=signed,
            bits=exp + man + signed,
        )
        self._set_ends()

    def _set_ends(self) -> None:
        reserved = {"ieee": 1 << self.man, "fn": 1}.get(self.specials, 0)
        field, mantissa = divmod((1 << (self.exp + self.man)) - 1 - reserved, 1 << self.man)
        if field or not self._has_zero:
            largest = math.ldexp((1 << self.man) + mantissa, field - self.bias - self.man)
        else:
            largest = math.ldexp(mantissa * self.subnormals, self._min_exponent - self.man)
        least_positive = 0.0 if self._has_zero else 2.0**self._min_exponent
        if largest == least_positive:
            raise ValueError(f"{self!r} has only one finite value: add a bit, or drop specials")
        if largest >= 2.0**128 or self._min_exponent - self.man < -149:
            raise ValueError(
                f"{self!r} does not fit in float32: its steps start at "
                f"2^{self._min_exponent - self.man} and its values reach {largest:.3g}. Change "
                "bias, or use fewer bits"
            )
        self._set(max=largest, min=-largest if self.signed else least_positive)

    @property
    def _has_zero(self) -> bool:
        return self.subnormals or self.man > 0

    @property
    def _min_exponent(self) -> int:
        return self._has_zero - self.bias


def usual_bias(exp: int, specials: str) -> int:
    return (1 << (exp - 1)) - (specials != "fnuz")


def storable_range(bits: int, signed: bool) -> tuple[int, int]:
    return (-(1 << (bits - 1)), (1 << (bits - 1)) - 1) if signed else (0, (1 << bits) - 1)


@dataclasses.dataclass(frozen=True, init=False)
class Int(Format):
    """Integers of 1 to 24 bits. `narrow` drops the lowest code; `range` is (lo, hi)."""

    bits: int
    signed: bool
    range: tuple[int, int]

    def __init__(
        self,
        bits: int,
        *,
        signed: bool = True,
        narrow: bool = False,
        range: tuple[int, int] | None = None,
    ) -> None:
        bits, signed = integer(bits, "Int: bits", 1, 24), flag(signed, "Int: signed")
        lowest, highest = storable_range(bits, signed)
        lowest += flag(narrow, "Int: narrow")
        if range is not None:
            if not isinstance(range, (tuple, list)) or len(range) != 2:
                raise TypeError(f"Int: range must be a pair (lo, hi), not {range!r}")
            lowest, highest = (
                integer(end, "Int: an end of range", lowest, highest) for end in range
            )
        if lowest >= highest:
            raise ValueError(f"Int: the range {lowest} to {highest} has fewer than two values")
        self._set(bits=bits, signed=signed, range=(lowest, highest), min=lowest, max=highest)

    @property
    def narrow(self) -> bool:
        lowest, highest = storable_range(self.bits, self.signed)
        return self.range == (lowest + 1, highest)


@dataclasses.dataclass(frozen=True, init=False)
class Fixed(Format):
    """Signed fixed point of 1 to 32 bits in steps of 2^-frac. `narrow` drops the lowest code."""

    bits: int
    frac: int
    narrow: bool

    def __init__(self, bits: int, frac: int, *, narrow: bool = False) -> None:
        bits, narrow = integer(bits, "Fixed: bits", 1, 32), flag(narrow, "Fixed: narrow")
        frac = integer(frac, "Fixed: frac", -MAX_FRACTION, MAX_FRACTION)
        lowest, highest = storable_range(bits, signed=True)
        if lowest + narrow == highest:
            raise ValueError("Fixed: with bits=1, narrow=True leaves only zero")
        self._set(bits=bits, frac=frac, narrow=narrow)
        self._set(min=math.ldexp(lowest + narrow, -frac), max=math.ldexp(highest, -frac))


@dataclasses.dataclass(frozen=True, init=False, eq=False)
class Table(Format):
    """Any list of up to 256 values, in any order; a value's index is its code.

    Values are rounded to float32. NaN and infinite entries become the format's special codes.
    """

    values: tuple[float, ...]

    def __init__(self, values: Iterable[float]) -> None:
        if isinstance(values, str | bytes):
            raise TypeError("Table: values must be numbers; fewbits.scheme reads 'table[...]' text")
        with DefaultFloats():
            self._set_values(values)

    def _set_values(self, values: Iterable[float]) -> None:
        try:
            entries = islice(values, MAX_TABLE_VALUES + 1)
            given = np.array([float(value) for value in entries], dtype=np.float64)
        except (TypeError, ValueError, RuntimeError, OverflowError) as error:
            raise TypeError(f"Table: values must be a flat list of numbers ({error})") from error
        if len(given) > MAX_TABLE_VALUES:
            raise ValueError(f"Table: values has more than {MAX_TABLE_VALUES} entries")
        with np.errstate(over="ignore"):
            single = np.where(np.isnan(given), np.nan, given).astype(np.float32)
        if (np.isinf(single) != np.isinf(given)).any():
            raise ValueError("Table: values has an entry too large for float32")
        finite = single[np.isfinite(single)]
        if len(set(finite.tolist())) < 2:
            raise ValueError("Table: values needs at least two different finite numbers")
        self._set(values=tuple(single.tolist()), bits=(len(single) - 1).bit_length())
        self._set(min=float(finite.min()), max=float(finite.max()))

    # By text, under which NaN equals NaN and -0 differs from 0.
    def __eq__(self, other: object) -> bool:
        return isinstance(other, Table) and repr(self.values) == repr(other.values)

    def __hash__(self) -> int:
        return hash(repr(self.values))


@dataclasses.dataclass(frozen=True)
class HiFloat8(Format):
    """The 8-bit tapered float that the string "hif8" names."""

    def __post_init__(self) -> None:
        self._set(bits=8, min=-32768.0, max=32768.0)


F32 = Float(8, 23)
F16 = Float(5, 10)
BF16 = Float(8, 7)
E4M3 = Float(4, 3, "fn")
E8M0 = Float(8, 0, "fn", subnormals=False, signed=False)
# The NormalFloat values of QLoRA (Dettmers and others, 2023).
NF4 = Table(
    [
        *(-1, -0.6961928, -0.52507305, -0.3949175, -0.28444138, -0.18477343, -0.091050036, 0),
        *(0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1),
    ]
)


def scale_target(element: Format) -> float:
    """The magnitude that a derived scale sends a block's largest one to."""
    if isinstance(element, HiFloat8):
        # The top of its most precise range: 31.6 dB on normal data, against 19.7 dB at 32768.
        return 15.0
    if isinstance(element, Table) or element.max <= 0:
        return float(max(-element.min, element.max))
    return float(element.max)


def has_signed_codes(element: Format) -> bool:
    return isinstance(element, Fixed) or (isinstance(element, Int) and element.signed)
