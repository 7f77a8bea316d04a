"""Filling, reading and comparing tensors of any element type and layout."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from .. import _native
from .._layout.refs import TensorView, get_tensor_ref, on_host
from .._layout.scalars import Scalar
from .._layout.values import as_dtype
from .._native import dtype, element, layout

# For each rank, the layout of a contiguous torch tensor.
_ROW_MAJOR = {2: layout.RowMajor, 4: layout.TensorNHWC, 5: layout.TensorNDHWC}


def to_tensor(view: TensorView) -> torch.Tensor:
    """A copy of the values, indexed by coordinate: float64, complex128, int64, or uint64 for u64.

    Complex integers get a last axis of 2, for the real and imaginary parts.
    """
    source = on_host(view, "to_tensor: view")
    values, wide = _wide_tensor(view.dtype, view.extent())
    _native.test.copy(_host_view(values, wide, view.extent()), source)
    return values


def fill(view: TensorView, values: Any) -> None:
    """Store a number, anything that broadcasts to the extent, or another view's values.

    They are rounded to nearest with ties to even, and integers saturate. Padding is left alone.
    Complex integers take what `to_tensor` gives too: integers with a last axis of 2.
    """
    dest = on_host(view, "fill: view", written=True)
    if isinstance(values, TensorView):
        source = on_host(values, "fill: values", view.extent())
    else:
        source = _view_of_values(values.value() if isinstance(values, Scalar) else values, view)
    _native.test.copy(dest, source)


def fill_random(
    view: TensorView, seed: int = 0, low: float | None = None, high: float | None = None
) -> None:
    """Store uniform values from `low` to `high`, both included. The layout does not change them.

    The defaults are -1 and 1 for floats, and the type's ends for integers.
    """
    on_host(view, "fill_random: view", written=True)
    fill(view, random_values(view.dtype, view.extent(), seed, low, high))


def equals(first: TensorView, second: TensorView) -> bool:
    """Whether the extents match and every element is equal. A NaN equals nothing."""
    return _native.test.equals(on_host(first, "equals: first"), on_host(second, "equals: second"))


def assert_within(
    actual: torch.Tensor | TensorView,
    expected: torch.Tensor | TensorView,
    bound: torch.Tensor | float = 0,
) -> None:
    """Raise AssertionError unless each element is within its own bound of the expected one.

    Equal infinities match, and so do two NaNs. The message names the first element that is off.
    """
    got, wanted = _as_array(actual), _as_array(expected)
    _require_same_shape(got, wanted)
    allowed = np.broadcast_to(_as_array(bound), wanted.shape)
    if got.dtype.kind in "iu" and wanted.dtype.kind in "iu":
        # As Python integers: neither int64 nor float64 holds every difference.
        got, wanted = got.astype(object), wanted.astype(object)
    with np.errstate(invalid="ignore", over="ignore"):
        is_near = (got == wanted) | (abs(got - wanted) <= allowed)
    is_right = is_near | ((got != got) & (wanted != wanted))
    _report(got, is_right, lambda at: f"{wanted[at]} is expected, to within {allowed[at]:.3g}")


def assert_between(actual: torch.Tensor, lowest: torch.Tensor, highest: torch.Tensor) -> None:
    got, low, high = map(_as_array, (actual, lowest, highest))
    _require_same_shape(got, low)
    _report(got, (low <= got) & (got <= high), lambda at: f"{low[at]} to {high[at]} is expected")


def _require_same_shape(got: np.ndarray, wanted: np.ndarray) -> None:
    if got.shape != wanted.shape:
        raise AssertionError(f"the shape is {got.shape}, not {wanted.shape}")


def _report(got: np.ndarray, is_right: np.ndarray, wish: Callable[[tuple[int, ...]], str]) -> None:
    wrong = np.argwhere(np.logical_not(is_right))
    if len(wrong):
        at = tuple(wrong[0].tolist())
        raise AssertionError(
            f"{len(wrong)} of {got.size} elements are wrong. The first, at {at}, is {got[at]} "
            f"where {wish(at)}"
        )


def ends_of(integer_type: dtype) -> tuple[int, int]:
    """The least and greatest value of an integer type, or of each part of a complex one."""
    count = 1 << element.part_of(integer_type).bits
    return (-count // 2, count // 2 - 1) if element.is_signed(integer_type) else (0, count - 1)


def random_values(
    element_type: dtype,
    shape: tuple[int, ...],
    seed: int,
    low: float | None = None,
    high: float | None = None,
) -> torch.Tensor:
    """In the form that to_tensor gives, but floats are not yet rounded to the type."""
    values, _ = _wide_tensor(element_type, shape)
    parts = (torch.view_as_real(values) if values.is_complex() else values).numpy()
    is_integer = element.is_integer(element_type)
    lowest, highest = ends_of(element_type) if is_integer else (-1, 1)
    low, high = lowest if low is None else low, highest if high is None else high
    asked = f"from {low} to {high}"
    if not (math.isfinite(low) and math.isfinite(high)):
        raise ValueError(f"fill_random: the range {asked} must be finite")
    if is_integer:
        low, high = max(math.ceil(low), lowest), min(math.floor(high), highest)
    if low > high:
        raise ValueError(f"fill_random: {element_type} has no value {asked}")
    generator = np.random.default_rng(seed)
    if is_integer:
        parts[...] = generator.integers(
            int(low), int(high), parts.shape, parts.dtype, endpoint=True
        )
    else:
        parts[...] = generator.uniform(low, high, parts.shape)
    return values


def _wide_tensor(element_type: dtype, shape: tuple[int, ...]) -> tuple[torch.Tensor, dtype]:
    """An empty tensor that can hold that type's values exactly, and its own element type."""
    part = element.part_of(element_type)
    is_complex = part is not element_type
    if not element.is_integer(part):
        values = torch.empty(
            shape, dtype=torch.complex128 if is_complex else torch.float64, device="cpu"
        )
        return values, as_dtype(values.dtype, "values")
    wide = torch.uint64 if part is dtype.u64 else torch.int64
    values = torch.empty((*shape, 2) if is_complex else shape, dtype=wide, device="cpu")
    return values, _paired(wide) if is_complex else as_dtype(wide, "values")


def _paired(wide: torch.dtype) -> dtype:
    return dtype.cu64 if wide == torch.uint64 else dtype.cs64


def _host_view(
    values: torch.Tensor, element_type: dtype, extent: tuple[int, ...]
) -> _native.HostView:
    ref = get_tensor_ref(values, element_type, _ROW_MAJOR[len(extent)].packed(extent))
    return on_host(ref, "values", extent)


def _view_of_values(values: Any, view: TensorView) -> _native.HostView:
    array, extent = _as_array(values), view.extent()
    if array.dtype.kind not in "iufc":
        raise TypeError(f"fill: values is {values!r}; it must hold numbers of at most 64 bits")
    is_complex = element.part_of(view.dtype) is not view.dtype
    has_pairs = is_complex and array.dtype.kind in "iu" and array.shape == (*extent, 2)
    try:
        whole = torch.from_numpy((array if has_pairs else np.broadcast_to(array, extent)).copy())
    except ValueError:
        raise ValueError(
            f"fill: values has shape {array.shape}, which does not broadcast to {extent}"
        ) from None
    return _host_view(
        whole, _paired(whole.dtype) if has_pairs else as_dtype(whole.dtype, "values"), extent
    )


def _as_array(values: Any) -> np.ndarray:
    """Widened without loss to int64, uint64, float64 or complex128."""
    if isinstance(values, TensorView):
        values = to_tensor(values)
    if isinstance(values, torch.Tensor):
        if values.is_floating_point() or values.is_complex():
            values = values.to("cpu").to(torch.complex128 if values.is_complex() else torch.float64)
        values = values.numpy(force=True)
    array = np.asarray(values)
    unsigned = np.uint64 if array.itemsize == 8 else np.int64
    wide = {"b": np.int64, "i": np.int64, "u": unsigned, "f": np.float64, "c": np.complex128}
    return array.astype(wide.get(array.dtype.kind, array.dtype), copy=False)
