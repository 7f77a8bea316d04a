"""The scalars and the accumulator that every host reference takes."""

import numbers
from typing import NamedTuple

from .._layout import ElementLike, Scalar, as_dtype
from .._native import complex_transform, dtype, element


class SumOptions(NamedTuple):
    """The arithmetic of a host reference, as cpp/test/products.h describes it."""

    alpha: complex
    beta: complex
    accumulator: dtype
    saturate: bool
    initial_sum: complex = 0
    transform_a: complex_transform = complex_transform.none
    transform_b: complex_transform = complex_transform.none


def as_number(value: object, name: str) -> complex:
    number = value.value() if isinstance(value, Scalar) else value
    if not isinstance(number, numbers.Complex):
        raise TypeError(f"{name} is {value!r}; it must be a number or a fewbits scalar")
    if isinstance(number, numbers.Integral) and abs(int(number)) > 1 << 53:
        raise ValueError(f"{name} is an integer beyond 2**53, which would be rounded")
    return complex(number)


def as_accumulator(label: ElementLike | None, name: str, *inputs: dtype) -> dtype:
    """Returns the real type that `label` names, or for None the default for those inputs."""
    if label is not None:
        return element.part_of(as_dtype(label, name))
    parts = {element.part_of(each) for each in inputs}
    if all(map(element.is_integer, parts)):
        return dtype.s64
    return dtype.f64 if dtype.f64 in parts else dtype.f32
