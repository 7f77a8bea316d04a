"""Gives the native enums and coordinates their equality, their repr and their pickles."""

from collections.abc import Callable
from typing import TypeVar

import torch

from .. import _native
from .._native import dtype

_Class = TypeVar("_Class", bound=type)
# This is what __reduce__ returns: a function that rebuilds the value, and its arguments.
Reduction = tuple[Callable[..., object], tuple[object, ...]]

# Torch has these element types too.
TORCH_DTYPES = {
    dtype.u8: torch.uint8,
    dtype.u16: torch.uint16,
    dtype.u32: torch.uint32,
    dtype.u64: torch.uint64,
    dtype.s8: torch.int8,
    dtype.s16: torch.int16,
    dtype.s32: torch.int32,
    dtype.s64: torch.int64,
    dtype.f16: torch.float16,
    dtype.bf16: torch.bfloat16,
    dtype.f32: torch.float32,
    dtype.f64: torch.float64,
    dtype.cf16: torch.complex32,
    dtype.cf32: torch.complex64,
    dtype.cf64: torch.complex128,
}
_DTYPES_OF_TORCH = {theirs: ours for ours, theirs in TORCH_DTYPES.items()}


def as_dtype(label: object, name: str) -> dtype:
    """Returns the type that a fewbits.dtype, a scalar, a scalar class or a torch dtype names."""
    found: object
    if isinstance(label, torch.dtype):
        found = _DTYPES_OF_TORCH.get(label)
    else:
        found = getattr(label, "dtype", label)
    if not isinstance(found, dtype) or found is dtype.invalid:
        raise TypeError(
            f"{name} is {label!r}; it must be an element type, such as fewbits.dtype.s8, "
            "fewbits.int8 or torch.int8"
        )
    return found


def as_gemm_coord(sizes: object, name: str) -> _native.gemm.GemmCoord:
    if isinstance(sizes, tuple | list | _native.gemm.GemmCoord):
        return _native.gemm.GemmCoord(tuple(sizes))
    raise TypeError(f"{name} is {sizes!r}; it must be a GemmCoord or (m, n, k)")


def public(cls: _Class, module: str = "fewbits") -> _Class:
    """Makes pickles and messages use the path that users import the class by."""
    cls.__module__ = module
    return cls


def by_value(cls: _Class) -> _Class:
    """Derives ==, hash and repr from __reduce__: equal values are those built the same way."""

    def equal(self: object, other: object) -> bool:
        return self.__reduce__() == other.__reduce__() if isinstance(other, cls) else NotImplemented

    def show(self: object) -> str:
        reduction = self.__reduce__()
        build, arguments = reduction[0], reduction[1]
        return f"{getattr(build, '__name__', build)}({', '.join(map(repr, arguments))})"

    extend(cls, __eq__=equal, __hash__=lambda self: hash(self.__reduce__()), __repr__=show)
    return cls


def extend(cls: type, **members: object) -> None:
    for name, member in members.items():
        setattr(cls, name, member)


for _coord in (
    _native.MatrixCoord,
    _native.Tensor3DCoord,
    _native.Tensor4DCoord,
    _native.dim3,
    _native.gemm.GemmCoord,
):
    extend(by_value(_coord), __reduce__=lambda self: (type(self), tuple(self)))
    public(_coord)

for _enum in (dtype, _native.layout, _native.complex_transform, _native.OpClass, _native.gemm.Mode):
    extend(public(_enum), __repr__=_enum.__str__)

public(_native.gemm.GemmCoord, "fewbits.gemm")
public(_native.gemm.Mode, "fewbits.gemm")
extend(
    dtype, bits=property(_native.element.bits_of, doc="The width in memory, both parts together.")
)
