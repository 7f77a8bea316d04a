"""Posits and logarithmic formats, which are tables that a few numbers define."""

import dataclasses
import math
import re

from .._runtime import integer
from .elements import Table

_POSIT = re.compile(r"posit([0-9]{1,12})(?:(?:es|e|_)([0-9]{1,12}))?")
_LOGARITHMIC = re.compile(r"lns([0-9]{1,12})(?:\.([0-9]{1,12}))?")
_MOST_BITS = 8
# The posit standard of 2022 gives every width this many exponent bits.
_STANDARD_EXPONENT_BITS = 2
# With more, the ends of an 8-bit posit would not fit in float32.
_MOST_EXPONENT_BITS = 4


@dataclasses.dataclass(frozen=True, init=False, eq=False, repr=False)
class NamedTable(Table):
    """A table that is known by its name. It does not equal a plain table of the same values."""

    __match_args__ = ("name",)

    name: str

    def __init__(self, name: str) -> None:
        if found := _POSIT.fullmatch(name):
            self._set_posit(name, *found.groups())
        elif found := _LOGARITHMIC.fullmatch(name):
            self._set_logarithmic(name, *found.groups())
        self._set(_identity=self.name)

    def _set_posit(self, name: str, width: str, exponent: str | None) -> None:
        bits = integer(int(width), f"{name}: the width", 2, _MOST_BITS)
        asked = _STANDARD_EXPONENT_BITS if exponent is None else int(exponent)
        es = integer(asked, f"{name}: the count of exponent bits", 0, _MOST_EXPONENT_BITS)
        super().__init__(_posit_value(code, bits, es) for code in range(1 << bits))
        suffix = "" if es == _STANDARD_EXPONENT_BITS else f"es{es}"
        # A posit is most precise below 2^(2^es), where its regime grows by a bit.
        precise = max(value for value in self.values if value < 2**2**es)
        self._set(name=f"posit{bits}{suffix}", _target=precise)

    def _set_logarithmic(self, name: str, width: str, fraction: str | None) -> None:
        bits = integer(int(width), f"{name}: the width", 2, _MOST_BITS)
        # By default the whole part of the logarithm has four bits, as the exponent of e4m3 does.
        usual = max(bits - 5, 0)
        asked = usual if fraction is None else int(fraction)
        frac = integer(asked, f"{name}: the count of fraction bits", 0, bits - 1)
        count = 1 << (bits - 1)
        sizes = [2.0 ** ((code - count // 2) / 2**frac) for code in range(1, count)]
        super().__init__([0, *sizes, math.nan, *(-size for size in sizes)])
        self._set(name=f"lns{bits}{'' if frac == usual else f'.{frac}'}")

    def _spelt_out(self) -> str:
        return self.name

    def __repr__(self) -> str:
        return f"fewbits.scheme({self.name!r}).element"


def named_table(name: str) -> NamedTable | None:
    return NamedTable(name) if _POSIT.fullmatch(name) or _LOGARITHMIC.fullmatch(name) else None


def _posit_value(code: int, bits: int, es: int) -> float:
    """After its sign, a posit has a run of equal bits, then an exponent, and then a fraction."""
    sign_bit = 1 << (bits - 1)
    if code % sign_bit == 0:
        return math.nan if code else 0.0
    if code > sign_bit:
        return -_posit_value(2 * sign_bit - code, bits, es)
    text = f"{code:0{bits - 1}b}"
    run = len(text) - len(text.lstrip(text[0]))
    rest = text[run + 1 :]
    # Exponent bits that the width cuts off count as zeros.
    exponent, fraction = int("0" + rest[:es].ljust(es, "0"), 2), rest[es:]
    regime = run - 1 if text[0] == "1" else -run
    return math.ldexp(int("1" + fraction, 2), (regime << es) + exponent - len(fraction))
