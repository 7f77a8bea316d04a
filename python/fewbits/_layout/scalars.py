"""Scalars, which hold one number of an element type. Their classes also name those types."""

import math
import numbers
import operator
from typing import ClassVar, SupportsIndex, TypeAlias

import torch

from .. import _native
from .._native import element
from .values import public

_DOUBLE_DIGITS = 53


class Scalar:
    """The base of the scalars. Equal scalars have the same type and value, and NaN equals NaN."""

    dtype: ClassVar[_native.dtype]
    _number: float

    def __init_subclass__(cls) -> None:
        if cls.__module__ == __name__ and "dtype" in vars(cls):
            public(cls)

    @classmethod
    def __fx_create_arg__(cls, tracer: object) -> _native.dtype:
        """Lets torch.compile record the class as its dtype, as in `q.dequantize(bfloat16)`."""
        return cls.dtype

    def __init__(self, value: "float | Scalar") -> None:
        self._number = self._convert(value)

    def value(self) -> float:
        """Returns the number, as a Python int or float."""
        return self._number

    @property
    def storage(self) -> float:
        """The number itself, or its bits for float16, bfloat16 and tfloat32."""
        return self._number

    @storage.setter
    def storage(self, value: float) -> None:
        self._number = self._convert(value)

    def __float__(self) -> float:
        return float(self.value())

    def __int__(self) -> int:
        return int(self.value())

    def __eq__(self, other: object) -> bool:
        return self._key() == other._key() if isinstance(other, Scalar) else NotImplemented

    def __hash__(self) -> int:
        return hash(self._key())

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.value()!r})"

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self.value(),)

    def _key(self) -> tuple[_native.dtype, float | str]:
        return self.dtype, "nan" if math.isnan(self.value()) else self.value()

    def _convert(self, value: object) -> float:
        number = value.value() if isinstance(value, Scalar) else value
        if isinstance(number, numbers.Integral):
            number = int(number)
        elif isinstance(number, numbers.Real):
            number = float(number)
        else:
            raise TypeError(
                f"{type(self).__name__}: value is {value!r}; it must be an int or a float"
            )
        try:
            return self._round(number)
        except OverflowError:
            shown = "the value" if isinstance(number, int) and abs(number) >> 128 else number
            raise ValueError(f"{type(self).__name__}: {shown} does not fit in the type") from None

    def _round(self, number: float) -> float:
        """Raises OverflowError where the type has no value near the number."""
        if element.is_integer(self.dtype):
            limit = 1 << self.dtype.bits - 1
            if number != number or not -limit <= int(number) < limit:
                raise OverflowError
            return int(number)
        if self.dtype is _native.dtype.f64:
            return float(number)
        rounded = element.decode(self.dtype, self._bits_of(number))
        if math.isinf(rounded) and not math.isinf(number):
            raise OverflowError
        return rounded

    def _bits_of(self, number: float) -> int:
        exact = _round_to_odd(number) if isinstance(number, int) else number
        return element.encode(self.dtype, exact, ties_away=self.dtype is _native.dtype.tf32)


# Any of these can name an element type.
ElementLike: TypeAlias = _native.dtype | torch.dtype | Scalar | type[Scalar]


def _round_to_odd(number: int) -> float:
    """Returns a float that any narrower type rounds as it would the integer itself."""
    dropped = max(number.bit_length() - _DOUBLE_DIGITS, 0)
    kept, rest = divmod(abs(number), 1 << dropped)
    return math.ldexp(kept | (rest != 0), dropped) * (-1 if number < 0 else 1)


class _Pattern(Scalar):
    """A scalar of a type that Python lacks, which is stored as its bits."""

    def __init__(self, value: "float | Scalar") -> None:
        self._bits = self._bits_of(self._convert(value))

    def value(self) -> float:
        return element.decode(self.dtype, self._bits)

    @property
    def storage(self) -> int:
        return self._bits

    @storage.setter
    def storage(self, value: float) -> None:
        if not isinstance(value, SupportsIndex):
            raise TypeError(f"{type(self).__name__}: storage is {value!r}; it must be an integer")
        bits, width = operator.index(value), self.dtype.bits
        if not 0 <= bits < 1 << width:
            raise ValueError(
                f"{type(self).__name__}: storage is {bits}; it must be a {width}-bit pattern"
            )
        self._bits = bits

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (0,), {"_bits": self._bits}


class int8(Scalar):
    """An 8-bit integer.

    Args:
        value: a number in the type's range, or another scalar. A float loses its fraction.

    Example:
        >>> fb.int8(-2.7).value()
        -2
    """

    dtype = _native.dtype.s8


class int32(Scalar):
    """A 32-bit integer.

    Args:
        value: a number in the type's range, or another scalar. A float loses its fraction.

    Example:
        >>> fb.int32(100000).value()
        100000
    """

    dtype = _native.dtype.s32


class float32(Scalar):
    """An IEEE float32.

    Args:
        value: a number in the type's range, or another scalar. It is rounded to nearest, with ties
            to even.

    Example:
        >>> fb.float32(0.1).value()
        0.10000000149011612
    """

    dtype = _native.dtype.f32


class float64(Scalar):
    """An IEEE float64.

    Args:
        value: a number in the type's range, or another scalar. It is rounded to nearest, with ties
            to even.

    Example:
        >>> fb.float64(0.1).value()
        0.1
    """

    dtype = _native.dtype.f64


class float16(_Pattern):
    """An IEEE float16.

    Args:
        value: a number in the type's range, or another scalar. It is rounded to nearest, with ties
            to even.

    Example:
        >>> fb.float16(0.1).value()
        0.0999755859375
    """

    dtype = _native.dtype.f16


class bfloat16(_Pattern):
    """A float with 8 exponent bits and 7 fraction bits.

    Args:
        value: a number in the type's range, or another scalar. It is rounded to nearest, with ties
            to even.

    Example:
        >>> fb.bfloat16(0.1).value()
        0.10009765625
    """

    dtype = _native.dtype.bf16


class tfloat32(_Pattern):
    """A float with 8 exponent bits and 10 fraction bits, kept in the top of 32 bits.

    Args:
        value: a number in the type's range, or another scalar. It is rounded to nearest, with ties
            away from zero.

    Example:
        >>> fb.tfloat32(0.1).value()
        0.0999755859375
    """

    dtype = _native.dtype.tf32
