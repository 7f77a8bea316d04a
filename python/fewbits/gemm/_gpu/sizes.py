"""Sizes that remember how they were computed, so that an exported launcher can do the same in C.

The planner takes them for the integers that they are. Where it picks one of two sizes, or holds
one to a limit, it uses the functions here.
"""

import operator
from collections.abc import Callable, Mapping
from typing import NamedTuple

from ..._quant import ceil_div

Arguments = Mapping[str, int]
# Each is a size, and a number that it must stay below.
Limits = list[tuple["Size", int]]


class Term(NamedTuple):
    text: str  # This is C that needs no parentheses as a factor.
    formula: Callable[[Arguments], int]
    limits: Limits
    addends: tuple[int, ...] = ()  # A sum of two sizes has them here.


class Size(int):
    """Stands for factor * term + offset. Folding constants so keeps its C expression short."""

    term: Term
    factor: int
    offset: int

    @staticmethod
    def named(name: str, value: int, limits: Limits) -> "Size":
        return _size(value, Term(name, operator.itemgetter(name), limits))

    @property
    def text(self) -> str:
        scaled = self.term.text if self.factor == 1 else f"{self.factor} * {self.term.text}"
        return f"{scaled} {'+-'[self.offset < 0]} {abs(self.offset)}" if self.offset else scaled

    def __add__(self, other: int) -> int:
        if isinstance(other, Size):
            total = _applied(operator.add, self, other, f"({self.text} + {other.text})")
            return _size(total, total.term._replace(addends=(self, other)))
        if not isinstance(other, int):
            return NotImplemented
        return _size(int(self) + other, self.term, self.factor, self.offset + other)

    def __mul__(self, other: int) -> int:
        if isinstance(other, Size):
            (x, first), (y, second) = self._factored(), other._factored()
            return (
                _applied(operator.mul, first, second, f"{_tight(first)} * {_tight(second)}") * x * y
            )
        if not isinstance(other, int):
            return NotImplemented
        return other and _size(
            int(self) * other, self.term, self.factor * other, self.offset * other
        )

    def __floordiv__(self, other: int) -> int:
        if not isinstance(other, int):
            return NotImplemented
        if isinstance(other, Size):
            addends = self.term.addends if (self.factor, self.offset) == (1, -1) else ()
            if addends and text_of(addends[1]) == other.text:
                return _called("ceil_div", ceil_div, addends[0], other)
        elif self.factor % other == 0:
            return _size(int(self) // other, self.term, self.factor // other, self.offset // other)
        elif self.offset == other - 1:
            return _called("ceil_div", ceil_div, self - self.offset, other)
        return _quotient(self, other)

    def __rfloordiv__(self, other: int) -> int:
        return _quotient(other, self) if isinstance(other, int) else NotImplemented

    def __sub__(self, other: int) -> int:
        return self + other * -1

    def __rsub__(self, other: int) -> int:
        return self * -1 + other

    __radd__, __rmul__ = __add__, __mul__

    def _factored(self) -> tuple[int, "Size"]:
        return (
            (1, self) if self.offset else (self.factor, _size(int(self) // self.factor, self.term))
        )


def text_of(size: int) -> str:
    return size.text if isinstance(size, Size) else str(int(size))


def value_of(size: int, arguments: Arguments) -> int:
    if isinstance(size, Size):
        return size.factor * size.term.formula(arguments) + size.offset
    return int(size)


def lesser(first: int, second: int) -> int:
    return _picked("at_most", min, first, second)


def greater(first: int, second: int) -> int:
    return _picked("at_least", max, first, second)


def is_below(size: int, limit: int) -> bool:
    if isinstance(size, Size):
        size.term.limits.append((size, limit))
    return size < limit


def _size(value: int, term: Term, factor: int = 1, offset: int = 0) -> Size:
    size = Size(value)
    size.term, size.factor, size.offset = term, factor, offset
    return size


def _tight(size: int) -> str:
    return f"({size.text})" if isinstance(size, Size) and size.offset else text_of(size)


def _applied(function: Callable[[int, int], int], first: int, second: int, text: str) -> Size:
    limits = next(each.term.limits for each in (first, second) if isinstance(each, Size))

    def formula(arguments: Arguments) -> int:
        return function(value_of(first, arguments), value_of(second, arguments))

    return _size(function(int(first), int(second)), Term(text, formula, limits))


def _called(name: str, function: Callable[[int, int], int], first: int, second: int) -> Size:
    return _applied(function, first, second, f"{name}({text_of(first)}, {text_of(second)})")


def _quotient(first: int, second: int) -> Size:
    return _called("floor_div", operator.floordiv, first, second)


def _picked(name: str, function: Callable[[int, int], int], first: int, second: int) -> int:
    is_traced = isinstance(first, Size) or isinstance(second, Size)
    if not is_traced or text_of(first) == text_of(second):
        return function(first, second)
    return _called(name, function, first, second)
