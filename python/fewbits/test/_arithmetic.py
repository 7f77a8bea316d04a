"""The scalars and the accumulator, as every host reference takes them."""

import numbers

from .._layout.scalars import Scalar
from .._layout.values import as_dtype
from .._native import dtype, element


def as_number(value: object, name: str) -> complex:
    number = value.value() if isinstance(value, Scalar) else value
    if not isinstance(number, numbers.Complex):
        raise TypeError(f"{name} is {value!r}; it must be a number or a fewbits scalar")
    if isinstance(number, numbers.Integral) and abs(int(number)) > 1 << 53:
        raise ValueError(f"{name} is an integer beyond 2**53, which would be rounded")
    return complex(number)


def as_accumulator(label: object, name: str, *inputs: dtype) -> dtype:
    """The real type that `label` names, or for None the usual one for those inputs."""
    if label is not None:
        return element.part_of(as_dtype(label, name))
    parts = {element.part_of(each) for each in inputs}
    if all(map(element.is_integer, parts)):
        return dtype.s64
    return dtype.f64 if dtype.f64 in parts else dtype.f32
