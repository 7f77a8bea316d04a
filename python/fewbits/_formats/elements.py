"""An element format says which values a code of a few bits can stand for."""

import dataclasses
import functools
import math
from collections.abc import Iterable
from itertools import islice
from typing import TYPE_CHECKING, ClassVar

import numpy as np

from .._native.runtime import DefaultFloats
from .._runtime import choice, flag, integer

MAX_TABLE_VALUES = 256
MAX_LISTED_BITS = 20
# This limit keeps every fixed-point value, and the count of steps in any float32, within float64.
MAX_FRACTION = 800


class Format:
    """The base class of the element formats `Float`, `Int`, `Fixed`, `Table` and `HiFloat8`.

    A format is immutable and hashable, and `str` gives its name in a scheme's text. Every argument
    that takes a scheme takes a format too.

    Attributes:
        bits: The width of a code.
        min: The lowest finite value.
        max: The highest finite value.
        values: The value of each code.

    >>> element = fb.scheme("mxfp4").element
    >>> str(element), element.bits, element.max
    ('e2m1', 4, 6.0)
    """

    __module__ = "fewbits"
    __match_args__: ClassVar[tuple[str, ...]]
    bits: int
    min: float
    max: float

    @functools.cached_property
    def values(self) -> tuple[float, ...]:
        """Lists the value of each bit pattern in turn, with NaN for one that stands for no number.

        >>> fb.scheme("e2m1").element.values[:8]
        (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
        """
        if self.bits > MAX_LISTED_BITS:
            raise ValueError(
                f"{self} has {self.bits} bits, and values lists formats of up to "
                f"{MAX_LISTED_BITS}: decode the codes that you want with fewbits.from_codes"
            )
        with DefaultFloats():
            return tuple(self._decode(np.arange(1 << self.bits)).tolist())

    def _decode(self, codes: np.ndarray) -> np.ndarray:
        raise NotImplementedError

    def __str__(self) -> str:
        return _NAME_OF.get(self) or self._spelt_out()

    def _spelt_out(self) -> str:
        raise TypeError(f"{type(self).__name__} is no format: use Float, Int, Fixed or Table")

    def __init_subclass__(cls) -> None:
        # Messages and documentation then show the path that users import the class by.
        cls.__module__ = "fewbits"

    def _set(self, **fields: float | str | tuple[float, ...]) -> None:
        for name, value in fields.items():
            object.__setattr__(self, name, value)


@dataclasses.dataclass(frozen=True, init=False)
class Float(Format):
    """A floating-point format whose values all fit in float32.

    Args:
        exp: The number of exponent bits, from 1 to 8.
        man: The number of mantissa bits, from 0 to 23.
        specials: With "ieee", the top exponent holds infinity and NaN. With "fn", only the all-ones
            code is NaN. With "fnuz", the code of -0 is NaN. With "none", every code is finite.
            "p3109" is the extended domain of IEEE P3109, which has one zero, one NaN and infinity.
        bias: The exponent's bias. The default is 2^(exp-1) - 1, or one more for "fnuz" and "p3109".
        subnormals: Whether there are values between zero and the smallest normal number. Without
            them, an unsigned format with no mantissa has no zero either, like OCP's E8M0.
        signed: Whether there is a sign bit.

    >>> fb.Float(4, 3, "fn").max
    448.0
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
        specials = choice(specials, "Float: specials", ("ieee", "fn", "fnuz", "none", "p3109"))
        signed = flag(signed, "Float: signed")
        if specials == "fnuz" and not signed:
            raise ValueError("Float: specials='fnuz' uses the code of -0, so it needs signed=True")
        self._set(
            exp=exp,
            man=man,
            specials=specials,
            bias=_default_bias(exp, specials)
            if bias is None
            else integer(bias, "Float: bias", -512, 512),
            subnormals=flag(subnormals, "Float: subnormals") or (man == 0 and signed),
            signed=signed,
            bits=exp + man + signed,
        )
        self._set_ends()

    def _set_ends(self) -> None:
        last_code = max((1 << (self.exp + self.man)) - 1 - self._reserved_codes, 0)
        field, mantissa = divmod(last_code, 1 << self.man)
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

    def _spelt_out(self) -> str:
        has_default_bias = self.bias == _default_bias(self.exp, self.specials)
        if self.specials == "p3109" and self.subnormals and has_default_bias:
            return f"binary{self.bits}p{self.man + 1}{'s' if self.signed else 'u'}e"
        name = f"e{self.exp}m{self.man}"
        is_implied = self.specials == "ieee" and name not in NAMED
        return "".join(
            [
                "" if self.signed else "u",
                name,
                "" if has_default_bias else f"b{self.bias}",
                "" if is_implied else self.specials,
                "" if self.subnormals else "ftz",
            ]
        )

    def _decode(self, codes: np.ndarray) -> np.ndarray:
        is_negative, size_codes = np.divmod(codes, 1 << (self.exp + self.man))
        field, mantissa = np.divmod(size_codes, 1 << self.man)
        is_normal = (field > 0) | (not self._has_zero)
        steps = np.where(is_normal, mantissa + 2.0**self.man, mantissa * self.subnormals)
        sizes = np.ldexp(steps, np.where(is_normal, field, 1) - self.bias - self.man)
        first_special = (1 << (self.exp + self.man)) - self._reserved_codes
        sizes[size_codes >= first_special] = np.nan
        if self.specials in ("ieee", "p3109"):
            sizes[size_codes == first_special] = np.inf
        if self._has_one_zero:
            sizes[codes == 1 << (self.bits - 1)] = np.nan
        return np.where(is_negative, -sizes, sizes)

    @property
    def _reserved_codes(self) -> int:
        """Counts the highest codes of a magnitude, which stand for infinity or NaN."""
        return {"ieee": 1 << self.man, "fn": 1, "p3109": 2 - self.signed}.get(self.specials, 0)

    @property
    def _has_one_zero(self) -> bool:
        """Says whether the code of -0 is NaN."""
        return self.signed and self.specials in ("fnuz", "p3109")

    @property
    def _has_zero(self) -> bool:
        return self.subnormals or self.man > 0

    @property
    def _min_exponent(self) -> int:
        return self._has_zero - self.bias


def _default_bias(exp: int, specials: str) -> int:
    return (1 << (exp - 1)) - (specials not in ("fnuz", "p3109"))


def storable_range(bits: int, signed: bool) -> tuple[int, int]:
    return (-(1 << (bits - 1)), (1 << (bits - 1)) - 1) if signed else (0, (1 << bits) - 1)


@dataclasses.dataclass(frozen=True, init=False)
class Int(Format):
    """An integer format.

    Args:
        bits: The width, from 1 to 24.
        signed: Whether the codes are in two's complement.
        narrow: Whether to drop the lowest code, which makes a signed range symmetric.
        range: The lowest and the highest value, if the format is not to use every code.

    >>> fb.Int(8, narrow=True).range
    (-127, 127)
    """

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

    def _spelt_out(self) -> str:
        is_full = self.range == storable_range(self.bits, self.signed)
        ends = "" if is_full else f"[{self.min},{self.max}]"
        return f"{'' if self.signed else 'u'}int{self.bits}{ends}"

    def _decode(self, codes: np.ndarray) -> np.ndarray:
        return _decode_steps(self, codes, self.signed, 1)


def _decode_steps(element: Format, codes: np.ndarray, signed: bool, step: float) -> np.ndarray:
    values = (codes - signed * (codes >> (element.bits - 1) << element.bits)) * float(step)
    return np.where((values >= element.min) & (values <= element.max), values, np.nan)


@dataclasses.dataclass(frozen=True, init=False)
class Fixed(Format):
    """A signed fixed-point format.

    Args:
        bits: The width, from 1 to 32.
        frac: The number of fraction bits. Values lie in steps of 2^-frac.
        narrow: Whether to drop the lowest code, which makes the range symmetric.

    >>> fb.Fixed(8, 4).max
    7.9375
    """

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

    def _spelt_out(self) -> str:
        return f"fixed{self.bits}.{self.frac}{'narrow' if self.narrow else ''}"

    def _decode(self, codes: np.ndarray) -> np.ndarray:
        return _decode_steps(self, codes, True, 2.0**-self.frac)


@dataclasses.dataclass(frozen=True, init=False, eq=False)
class Table(Format):
    """A format that is a list of values, in which the index of a value is its code.

    Args:
        values: Up to 256 numbers, in any order. They are rounded to float32. NaN and infinite
            entries become the format's special codes.

    >>> fb.fake_quantize(torch.tensor([-0.7, 0.2, 3.0]), fb.Table([-1, 0, 2]))
    tensor([-1.,  0.,  2.])
    """

    values: tuple[float, ...]
    if TYPE_CHECKING:
        _identity: str = dataclasses.field(init=False)
    # A table whose values thin out toward its ends has a better target for scales than its end.
    _target: ClassVar[float | None] = None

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
        self._set(_identity=repr(self.values))

    def _spelt_out(self) -> str:
        return f"table[{','.join(shortest(value) for value in self.values)}]"

    # Tables are compared as text, so that NaN equals NaN and -0 differs from 0.
    def __eq__(self, other: object) -> bool:
        return isinstance(other, Table) and self._identity == other._identity

    def __hash__(self) -> int:
        return hash(self._identity)


def shortest(value: float) -> str:
    """Returns the fewest digits that read back as this float32."""
    with np.errstate(over="ignore"), DefaultFloats():
        texts = (repr(float(f"{value:.{digits}g}")) for digits in range(1, 10))
        exact = (text for text in texts if float(np.float32(float(text))) == value)
        return next(exact, "nan").removesuffix(".0")


@dataclasses.dataclass(frozen=True)
class HiFloat8(Format):
    """The 8-bit tapered float that the string "hif8" names. It takes no arguments.

    >>> fb.HiFloat8().max
    32768.0
    """

    def __post_init__(self) -> None:
        self._set(bits=8, min=-32768.0, max=32768.0)

    def _decode(self, codes: np.ndarray) -> np.ndarray:
        return np.array([_hifloat8_value(code) for code in codes.tolist()])


def _hifloat8_value(code: int) -> float:
    """A code is a sign, a prefix that gives the exponent's width, an exponent and a mantissa."""
    sign, text = -1 if code & 0x80 else 1, f"{code & 0x7F:07b}"
    if text.startswith("0000"):
        return sign * 2.0 ** (int(text, 2) - 23) if code & 0x7F else math.nan if code else 0.0
    prefixes = ("0001", "001", "01", "10", "11")
    width, prefix = next(pair for pair in enumerate(prefixes) if text.startswith(pair[1]))
    field, mantissa = text[len(prefix) :][:width], text[len(prefix) + width :]
    exponent = (-1 if field[0] == "1" else 1) * int("1" + field[1:], 2) if width else 0
    size = 2.0**exponent * (1 + int(mantissa, 2) / 2 ** len(mantissa))
    return sign * (math.inf if size > 32768 else size)


F32 = Float(8, 23)
F16 = Float(5, 10)
BF16 = Float(8, 7)
E4M3 = Float(4, 3, "fn")
E8M0 = Float(8, 0, "fn", subnormals=False, signed=False)
# These are the NormalFloat values of QLoRA (Dettmers and others, 2023).
NF4 = Table(
    [
        *(-1, -0.6961928, -0.52507305, -0.3949175, -0.28444138, -0.18477343, -0.091050036, 0),
        *(0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1),
    ]
)
# These are the values of GGUF's IQ4_NL and IQ4_XS.
IQ4 = Table([-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113])
# This is HiF4's scale. It has no zero and no subnormal numbers, so it is no `Float`.
HIF_E6M2 = Table([*(math.ldexp(4 + code % 4, code // 4 - 50) for code in range(255)), math.nan])

# These formats are printed by name.
NAMED: dict[str, Format] = {
    "e4m3": E4M3,
    "e3m2": Float(3, 2, "none"),
    "e2m3": Float(2, 3, "none"),
    "e2m1": Float(2, 1, "none"),
    "e8m0": E8M0,
    "bf16": BF16,
    "f16": F16,
    "tf32": Float(8, 10),
    "f32": F32,
    "hif8": HiFloat8(),
    "nf4": NF4,
    "iq4": IQ4,
    "hif_e6m2": HIF_E6M2,
}
_NAME_OF = {element: name for name, element in NAMED.items()}


def scale_target(element: Format) -> float:
    """Returns the value that a derived scale maps a block's largest magnitude to."""
    if isinstance(element, HiFloat8):
        # Its most precise range ends here. Normal data gets 31.6 dB, against 19.7 dB at 32768.
        return 15.0
    if isinstance(element, Table) and element._target is not None:
        return element._target
    if isinstance(element, Table) or element.max <= 0:
        return float(max(-element.min, element.max))
    return float(element.max)


def needs_double(element: Format) -> bool:
    """Says whether float32 cannot do the format's arithmetic exactly."""
    if isinstance(element, Float):
        lowest = element._min_exponent
        # Finding a code doubles the value, unless the exponents are float32's own.
        reaches_top = max(math.frexp(element.max)[1] - 1, lowest) >= 127
        return lowest < -126 or (reaches_top if lowest > -126 else not element._has_zero)
    fraction = element.frac if isinstance(element, Fixed) else 0
    is_integer = isinstance(element, Int | Fixed)
    return is_integer and (element.bits > 25 or not element.bits - 127 <= fraction <= 126)


def has_signed_codes(element: Format) -> bool:
    return isinstance(element, Fixed) or (isinstance(element, Int) and element.signed)
