"""One number of an element type. The classes also serve as labels for their types."""

import math
import numbers
import operator
from typing import Any, ClassVar

from .. import _native
from .._native import element
from .values import Recipe, public

_DOUBLE_DIGITS = 53


class Scalar:
    """Equal scalars have the same type and the same value; here a NaN equals a NaN."""

    dtype: ClassVar[_native.dtype]
    _number: Any

    def __init_subclass__(cls) -> None:
        if cls.__module__ == __name__ and "dtype" in vars(cls):
            public(cls)

    @classmethod
    def __fx_create_arg__(cls, tracer: object) -> _native.dtype:
        """Lets torch.compile record the class as its dtype, as in `q.dequantize(bfloat16)`."""
        return cls.dtype

    def __init__(self, value: "float | Scalar") -> None:
        self._number = self._convert(value)

    def value(self) -> Any:
        """The number, as a Python int or float."""
        return self._number

    @property
    def storage(self) -> Any:
        """The number; for float16, bfloat16 and tfloat32, its bits."""
        return self._number

    @storage.setter
    def storage(self, value: Any) -> None:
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

    def __reduce__(self) -> Recipe:
        return type(self), (self.value(),)

    def _key(self) -> tuple[Any, ...]:
        return self.dtype, "nan" if math.isnan(self.value()) else self.value()

    def _convert(self, value: Any) -> float:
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


def _round_to_odd(number: int) -> float:
    """A float that any narrower type rounds as it would the integer itself."""
    dropped = max(number.bit_length() - _DOUBLE_DIGITS, 0)
    kept, rest = divmod(abs(number), 1 << dropped)
    return math.ldexp(kept | (rest != 0), dropped) * (-1 if number < 0 else 1)


class _Pattern(Scalar):
    """A type that Python lacks, whose storage is its bits."""

    def __init__(self, value: "float | Scalar") -> None:
        self._bits = self._bits_of(self._convert(value))

    def value(self) -> float:
        return element.decode(self.dtype, self._bits)

    @property
    def storage(self) -> int:
        return self._bits

    @storage.setter
    def storage(self, value: int) -> None:
        bits, width = operator.index(value), self.dtype.bits
        if not 0 <= bits < 1 << width:
            raise ValueError(
                f"{type(self).__name__}: storage is {bits}; it must be a {width}-bit pattern"
            )
        self._bits = bits

    def __reduce__(self) -> Any:
        return type(self), (0,), {"_bits": self._bits}


class int8(Scalar):
    """An 8-bit integer. A float loses its fraction."""

    dtype = _native.dtype.s8


class int32(Scalar):
    """A 32-bit integer. A float loses its fraction."""

    dtype = _native.dtype.s32


class float32(Scalar):
    """An IEEE single, rounded to nearest with ties to even."""

    dtype = _native.dtype.f32


class float64(Scalar):
    """An IEEE double."""

    dtype = _native.dtype.f64


class float16(_Pattern):
    """An IEEE half, rounded to nearest with ties to even."""

    dtype = _native.dtype.f16


class bfloat16(_Pattern):
    """8 exponent and 7 fraction bits, rounded to nearest with ties to even."""

    dtype = _native.dtype.bf16


class tfloat32(_Pattern):
    """8 exponent and 10 fraction bits atop 32, rounded to nearest with ties away from zero."""

    dtype = _native.dtype.tf32
