"""Tensor refs and views. A ref says how to read a buffer, and a view adds an extent."""

import operator
from typing import ClassVar

import torch

from .. import _native
from .layouts import Entries, StridedLayout, packed
from .memory import BufferLike, Memory, storage_type
from .scalars import ElementLike
from .values import Reduction, as_dtype, public

_Signature = tuple[_native.dtype, _native.layout]


class TensorRef:
    """A buffer with an element type and a layout. It keeps the buffer alive, and has no extent.

    Refs are equal when they read the same memory in the same way. A pickle holds a copy of the
    memory. A write through a ref is an in-place operation for autograd, so it is refused while the
    tensor requires a gradient and grad mode is on.

    Args:
        buffer: a tensor, a NumPy array or a Python buffer of the class's element type, with no gaps
            between its elements. It is read in the order of its memory.
        layout: a layout of the class's kind, with its strides.

    Example:
        >>> ref = fb.TensorRefF32RowMajor(torch.arange(6.0), fb.RowMajor(3))
        >>> ref.dtype, ref.layout()
        (dtype.f32, RowMajor(3))
    """

    _signature: ClassVar[_Signature]

    def __init__(self, buffer: BufferLike, layout: StridedLayout) -> None:
        element_type, kind = self._signature
        self._hold(buffer, element_type, layout, type(self).__name__)
        if layout.kind is not kind:
            raise TypeError(f"{type(self).__name__}: layout is {layout}; it must be a {kind.name}")

    def _hold(
        self, buffer: BufferLike, element_type: _native.dtype, layout: StridedLayout, name: str
    ) -> None:
        if not isinstance(layout, StridedLayout):
            raise TypeError(
                f"{name}: layout is {layout!r}; it must have strides, like RowMajor.packed(extent)"
            )
        self._dtype, self._layout = element_type, layout
        self._memory = Memory(buffer, element_type, name)

    @property
    def dtype(self) -> _native.dtype:
        """The type of the elements."""
        return self._dtype

    def data(self) -> int:
        """Returns the address of the first element."""
        return self._memory.tensor.data_ptr()

    def layout(self) -> StridedLayout:
        """Returns the layout, with its strides."""
        return self._layout

    def view(self, extent: Entries) -> "TensorView":
        """Returns a view of that `extent`, which has a named class if there is one for it."""
        return _VIEWS.get((self._dtype, self._layout.kind), TensorView)(self, extent)

    def __eq__(self, other: object) -> bool:
        return self._key() == other._key() if isinstance(other, TensorRef) else NotImplemented

    def __hash__(self) -> int:
        # The address is left out, because it changes if the tensor is resized.
        return hash((self._dtype, self._layout))

    def __repr__(self) -> str:
        place = f"{self.data():#x} on {self._memory.tensor.device}"
        return f"<{type(self).__name__} of {self._dtype} at {place}, {self._layout}>"

    def __copy__(self) -> "TensorRef":
        # A ref never changes, and this one knows the tensor whose writes autograd tracks.
        return self

    def __reduce__(self) -> Reduction:
        buffer = self._memory.to_pickle(type(self).__name__)
        return get_tensor_ref, (buffer, self._dtype, self._layout)

    def _key(self) -> tuple[torch.device, int, _native.dtype, StridedLayout]:
        return self._memory.tensor.device, self.data(), self._dtype, self._layout


class TensorView:
    """A tensor ref together with an extent.

    Args:
        ref: a ref of the class's element type and layout. Its buffer must be long enough.
        extent: the size of each axis, as a coordinate or a tuple.

    Example:
        >>> ref = fb.TensorRefF32RowMajor(torch.arange(6.0), fb.RowMajor(3))
        >>> fb.test.to_tensor(fb.TensorViewF32RowMajor(ref, (2, 2))).tolist()
        [[0.0, 1.0], [3.0, 4.0]]
    """

    _signature: ClassVar[_Signature | None] = None

    def __init__(self, ref: TensorRef, extent: Entries) -> None:
        name = type(self).__name__
        expected = _REFS[self._signature] if self._signature else TensorRef
        if not isinstance(ref, expected):
            raise TypeError(f"{name}: ref is {ref!r}; it must be a {expected.__name__}")
        self._ref, self._extent = ref, _as_extent(extent, name)
        _require_fit(ref, self._extent, name)

    @property
    def dtype(self) -> _native.dtype:
        """The type of the elements."""
        return self._ref.dtype

    def ref(self) -> TensorRef:
        """Returns the ref that the view reads through."""
        return self._ref

    def extent(self) -> tuple[int, ...]:
        """Returns the size of each axis."""
        return self._extent

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, TensorView):
            return NotImplemented
        return (self._ref, self._extent) == (other._ref, other._extent)

    def __hash__(self) -> int:
        return hash((self._ref, self._extent))

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._ref}, {self._extent})"

    def __reduce__(self) -> Reduction:
        return operator.methodcaller("view", self._extent), (self._ref,)


_REFS: dict[_Signature, type[TensorRef]] = {}
_VIEWS: dict[_Signature, type[TensorView]] = {}


def named_classes(element: str, layout: str) -> tuple[type[TensorRef], type[TensorView]]:
    """Makes the ref class and the view class for one element type and layout."""
    signature = _native.dtype[element], _native.layout[layout]
    suffix = element.upper() + layout.removeprefix("Tensor")
    for base, made in ((TensorRef, _REFS), (TensorView, _VIEWS)):
        members = {"_signature": signature, "__doc__": base.__doc__}
        made[signature] = public(type(base.__name__ + suffix, (base,), members))
    return _REFS[signature], _VIEWS[signature]


def get_tensor_ref(buffer: BufferLike, sample: ElementLike, layout: StridedLayout) -> TensorRef:
    """Returns a ref of any element type and layout, which has a named class if there is one.

    Args:
        buffer: a tensor, a NumPy array or a Python buffer, with no gaps between its elements. Types
            of under 8 bits are packed into uint8.
        sample: the element type, as a scalar, its class, a fewbits.dtype or a torch dtype.
        layout: a layout with its strides.

    Example:
        >>> codes = torch.tensor([0x21, 0xF3], dtype=torch.uint8)
        >>> ref = fb.get_tensor_ref(codes, fb.dtype.s4, fb.RowMajor(2))
        >>> fb.test.to_tensor(ref.view((2, 2))).tolist()
        [[1, 2], [3, -1]]
    """
    element_type = as_dtype(sample, "get_tensor_ref: sample")
    named = _REFS.get((element_type, layout.kind)) if isinstance(layout, StridedLayout) else None
    ref = object.__new__(named or TensorRef)
    ref._hold(buffer, element_type, layout, "get_tensor_ref")
    return ref


get_tensor_ref.__module__ = "fewbits"


def zeroed_view(
    element_type: _native.dtype,
    kind: _native.layout,
    extent: tuple[int, ...],
    device: torch.device | str,
) -> TensorView:
    """Returns a packed view of new memory that is filled with zeros."""
    layout, unit = packed(kind, extent), storage_type(element_type)
    units = -(-layout.capacity(extent) * element_type.bits // (8 * unit.itemsize))
    return get_tensor_ref(torch.zeros(units, dtype=unit, device=device), element_type, layout).view(
        extent
    )


def on_host(
    operand: object,
    name: str,
    extent: Entries | None = None,
    *,
    written: bool = False,
) -> _native.HostView:
    """Checks a view, or a ref with `extent`, and returns it as a native host function takes it.

    The result is valid for one call. A caller that will write to it sets `written`.
    """
    if isinstance(operand, TensorView):
        own = operand.extent()
        if extent is not None and tuple(extent) != own:
            raise ValueError(f"{name} has extent {own}, but {tuple(extent)} is needed")
        operand, extent = operand.ref(), own
    if extent is None or not isinstance(operand, TensorRef):
        raise TypeError(
            f"{name} is {operand!r}; it must be a tensor {'view' if extent is None else 'ref'}"
        )
    operand._memory.require_host(name)
    _require_fit(operand, extent, name)
    if written:
        operand._memory.before_writing(name)
    return _native.HostView(operand._memory.tensor, operand.dtype, operand.layout(), extent)


def _as_extent(extent: Entries, name: str) -> tuple[int, ...]:
    try:
        return tuple(map(operator.index, extent))
    except TypeError:
        raise TypeError(
            f"{name}: extent is {extent!r}; it must be a coordinate or a tuple of integers"
        ) from None


def _require_fit(ref: TensorRef, extent: Entries, name: str) -> None:
    try:
        needed = _native.bytes_reached(ref.dtype, ref.layout(), extent)
    except ValueError as error:
        raise ValueError(f"{name}: {error}") from None
    ref._memory.require_bytes(needed, name)
