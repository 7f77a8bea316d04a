"""Layouts with strides. Every member of fewbits.layout makes one, and seven also have a class."""

from collections.abc import Iterable
from typing import ClassVar, SupportsIndex

from .. import _native
from .._native import layout
from .values import Reduction, by_value, extend, public

Entries = Iterable[SupportsIndex]


@by_value
class StridedLayout(_native.StridedLayout):
    """A member of fewbits.layout together with its strides, which count elements."""

    def __init__(self, kind: layout, stride: SupportsIndex | Entries) -> None:
        super().__init__(kind, stride if isinstance(stride, Iterable) else (stride,))

    def __reduce__(self) -> Reduction:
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
        """Returns the layout with the least strides for a tensor of that `extent`."""
        return packed(cls._kind, extent)


class RowMajor(_Named):
    """Element (r, c) is at r * stride + c.

    Args:
        stride: the leading dimension, in elements.

    Example:
        >>> fb.RowMajor.packed((4, 8)).offset((1, 2))
        10
    """


class ColumnMajor(_Named):
    """Element (r, c) is at c * stride + r.

    Args:
        stride: the leading dimension, in elements.

    Example:
        >>> fb.ColumnMajor.packed((4, 8)).offset((1, 2))
        9
    """


class RowMajorInterleaved32(_Named):
    """Element (r, c) is at r // 32 * stride + c * 32 + r % 32.

    Args:
        stride: the leading dimension, in elements.

    Example:
        >>> fb.RowMajorInterleaved32.packed((64, 8)).offset((1, 2))
        65
    """


class ColumnMajorInterleaved32(_Named):
    """Element (r, c) is at c // 32 * stride + r * 32 + c % 32.

    Args:
        stride: the leading dimension, in elements.

    Example:
        >>> fb.ColumnMajorInterleaved32.packed((4, 64)).offset((1, 2))
        34
    """


class TensorNHWC(_Named):
    """Element (n, h, w, c) is at c + w * s0 + h * s1 + n * s2.

    Args:
        stride: the strides (s0, s1, s2), in elements.

    Example:
        >>> fb.TensorNHWC.packed((2, 4, 4, 8)).offset((0, 1, 0, 2))
        34
    """


class TensorNC32HW32(_Named):
    """Element (n, h, w, c) is at c % 32 + w * 32 + h * s0 + c // 32 * s1 + n * s2.

    Args:
        stride: the strides (s0, s1, s2), in elements.

    Example:
        >>> fb.TensorNC32HW32.packed((2, 4, 4, 64)).offset((0, 1, 0, 2))
        130
    """


class TensorC32RSK32(_Named):
    """Element (k, r, s, c) is at c % 32 + k * 32 + s * s0 + r * s1 + c // 32 * s2.

    Args:
        stride: the strides (s0, s1, s2), in elements.

    Example:
        >>> fb.TensorC32RSK32.packed((8, 3, 3, 64)).offset((1, 0, 0, 2))
        34
    """


def with_stride(kind: layout, stride: SupportsIndex | Entries) -> StridedLayout:
    """Returns the layout with that leading dimension, or with those strides."""
    return _NAMED[kind](stride) if kind in _NAMED else StridedLayout(kind, stride)


def packed(kind: layout, extent: Entries) -> StridedLayout:
    """Returns the layout with the least strides for a tensor of that `extent`."""
    return with_stride(kind, _native.StridedLayout.packed_strides(kind, extent))


def as_layout(label: object, name: str) -> layout:
    """Returns the kind that a member of fewbits.layout, a layout class or its instance names."""
    found = label.kind if isinstance(label, StridedLayout) else getattr(label, "_kind", label)
    if not isinstance(found, layout):
        raise TypeError(
            f"{name} is {label!r}; it must be a layout, such as fewbits.layout.RowMajor"
        )
    return found


extend(layout, __call__=with_stride, packed=packed)
