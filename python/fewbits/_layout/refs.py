"""Tensor refs and views: a buffer, how to read it, and how much of it."""

import operator
from typing import Any, ClassVar

import torch

from .. import _native
from .layouts import Entries, StridedLayout, packed
from .memory import Memory, storage_type
from .values import Recipe, as_dtype, public

_Signature = tuple[_native.dtype, _native.layout]


class TensorRef:
    """A buffer with an element type and a layout. It keeps the buffer alive, and has no extent.

    Refs are equal when they read the same memory in the same way. A pickle holds a copy of it.
    """

    _signature: ClassVar[_Signature]

    def __init__(self, buffer: Any, layout: StridedLayout) -> None:
        element_type, kind = self._signature
        self._hold(buffer, element_type, layout, type(self).__name__)
        if layout.kind is not kind:
            raise TypeError(f"{type(self).__name__}: layout is {layout}; it must be a {kind.name}")

    def _hold(
        self, buffer: Any, element_type: _native.dtype, layout: StridedLayout, name: str
    ) -> None:
        if not isinstance(layout, StridedLayout):
            raise TypeError(
                f"{name}: layout is {layout!r}; it must have strides, like RowMajor.packed(extent)"
            )
        self._buffer, self._dtype, self._layout = buffer, element_type, layout
        self._memory = Memory(buffer, element_type, name)

    @property
    def dtype(self) -> _native.dtype:
        return self._dtype

    def data(self) -> int:
        """The address of the first element."""
        return self._memory.tensor.data_ptr()

    def layout(self) -> StridedLayout:
        return self._layout

    def view(self, extent: Entries) -> "TensorView":
        """The view of that extent, of the named class if there is one."""
        return _VIEWS.get((self._dtype, self._layout.kind), TensorView)(self, extent)

    def __eq__(self, other: object) -> bool:
        return self._key() == other._key() if isinstance(other, TensorRef) else NotImplemented

    def __hash__(self) -> int:
        # Not the address, which changes if the tensor is resized.
        return hash((self._dtype, self._layout))

    def __repr__(self) -> str:
        place = f"{self.data():#x} on {self._memory.tensor.device}"
        return f"<{type(self).__name__} of {self._dtype} at {place}, {self._layout}>"

    def __reduce__(self) -> Recipe:
        return get_tensor_ref, (self._buffer, self._dtype, self._layout)

    def _key(self) -> tuple[Any, ...]:
        return self._memory.tensor.device, self.data(), self._dtype, self._layout


class TensorView:
    """A ref with an extent, which its buffer is known to be long enough for."""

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
        return self._ref.dtype

    def ref(self) -> TensorRef:
        return self._ref

    def extent(self) -> tuple[int, ...]:
        return self._extent

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, TensorView):
            return NotImplemented
        return (self._ref, self._extent) == (other._ref, other._extent)

    def __hash__(self) -> int:
        return hash((self._ref, self._extent))

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._ref}, {self._extent})"

    def __reduce__(self) -> Recipe:
        return operator.methodcaller("view", self._extent), (self._ref,)


_REFS: dict[_Signature, type[TensorRef]] = {}
_VIEWS: dict[_Signature, type[TensorView]] = {}


def named_classes(element: str, layout: str) -> tuple[type[TensorRef], type[TensorView]]:
    signature = _native.dtype[element], _native.layout[layout]
    suffix = element.upper() + layout.removeprefix("Tensor")
    for base, made in ((TensorRef, _REFS), (TensorView, _VIEWS)):
        members = {"_signature": signature, "__doc__": base.__doc__}
        made[signature] = public(type(base.__name__ + suffix, (base,), members))
    return _REFS[signature], _VIEWS[signature]


def get_tensor_ref(buffer: Any, sample: object, layout: StridedLayout) -> TensorRef:
    """A ref to a tensor, array or buffer, of the named class if there is one.

    `sample` gives the element type: a scalar, its class, a fewbits.dtype or a torch dtype.
    """
    element_type = as_dtype(sample, "get_tensor_ref: sample")
    kind: Any = getattr(layout, "kind", None)
    ref = object.__new__(_REFS.get((element_type, kind), TensorRef))
    ref._hold(buffer, element_type, layout, "get_tensor_ref")
    return ref


get_tensor_ref.__module__ = "fewbits"


def zeroed_view(
    element_type: _native.dtype,
    kind: _native.layout,
    extent: tuple[int, ...],
    device: torch.device | str,
) -> TensorView:
    """A packed view of new memory."""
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
    """What a native host function takes, good for one call: a view, or a ref with `extent`."""
    if isinstance(operand, TensorView):
        own = operand.extent()
        if extent is not None and tuple(extent) != own:
            raise ValueError(f"{name} has extent {own}, but {tuple(extent)} is needed")
        operand, extent = operand.ref(), own
    if extent is None or not isinstance(operand, TensorRef):
        raise TypeError(
            f"{name} is {operand!r}; it must be a tensor {'view' if extent is None else 'ref'}"
        )
    operand._memory.require_host(name, written=written)
    _require_fit(operand, extent, name)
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
