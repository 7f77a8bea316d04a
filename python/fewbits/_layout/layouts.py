"""Layouts with strides. Every member of fewbits.layout makes one; seven have a class as well."""

from collections.abc import Iterable
from typing import Any, ClassVar, SupportsIndex

from .. import _native
from .._native import layout
from .values import Recipe, by_recipe, extend, public

Entries = Iterable[SupportsIndex]


@by_recipe
class StridedLayout(_native.StridedLayout):
    """A member of fewbits.layout together with its strides, which count elements."""

    def __init__(self, kind: layout, stride: SupportsIndex | Entries) -> None:
        super().__init__(kind, stride if isinstance(stride, Iterable) else (stride,))

    def __reduce__(self) -> Recipe:
        return _NAMED.get(self.kind) or self.kind, (self.stride(),)


_NAMED: dict[layout, type["_Named"]] = {}


class _Named(StridedLayout):
    _kind: ClassVar[layout]

    def __init_subclass__(cls) -> None:
        if cls.__base__ is _Named:
            cls._kind = layout[cls.__name__]
            _NAMED[cls._kind] = public(cls)

    def __init__(self, stride: SupportsIndex | Entries) -> None:
        super().__init__(self._kind, stride)

    @classmethod
    def packed(cls, extent: Entries) -> StridedLayout:
        """The layout with the least strides for that extent."""
        return packed(cls._kind, extent)


class RowMajor(_Named):
    """Element (r, c) is at r * stride + c."""


class ColumnMajor(_Named):
    """Element (r, c) is at c * stride + r."""


class RowMajorInterleaved32(_Named):
    """Element (r, c) is at r // 32 * stride + c * 32 + r % 32."""


class ColumnMajorInterleaved32(_Named):
    """Element (r, c) is at c // 32 * stride + r * 32 + c % 32."""


class TensorNHWC(_Named):
    """Element (n, h, w, c) is at c + w * s0 + h * s1 + n * s2."""


class TensorNC32HW32(_Named):
    """Element (n, h, w, c) is at c % 32 + w * 32 + h * s0 + c // 32 * s1 + n * s2."""


class TensorC32RSK32(_Named):
    """A filter's element (k, r, s, c) is at c % 32 + k * 32 + s * s0 + r * s1 + c // 32 * s2."""


def with_stride(kind: layout, stride: SupportsIndex | Entries) -> StridedLayout:
    """The layout with that leading dimension, or those strides."""
    return _NAMED[kind](stride) if kind in _NAMED else StridedLayout(kind, stride)


def packed(kind: layout, extent: Entries) -> StridedLayout:
    """The layout with the least strides for that extent."""
    return with_stride(kind, _native.StridedLayout.packed_strides(kind, extent))


def as_layout(label: Any, name: str) -> layout:
    """From a member of fewbits.layout, a layout class or an instance of one."""
    found = label.kind if isinstance(label, StridedLayout) else getattr(label, "_kind", label)
    if not isinstance(found, layout):
        raise TypeError(
            f"{name} is {label!r}; it must be a layout, such as fewbits.layout.RowMajor"
        )
    return found


extend(layout, __call__=with_stride, packed=packed)
