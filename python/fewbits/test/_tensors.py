"""Functions that fill, read and compare tensors of any element type and layout."""

import math
import numbers
from collections.abc import Callable
from typing import TypeAlias

import numpy as np
import numpy.typing as npt
import torch
from torch._subclasses import FakeTensor

from .. import _native
from .._formats import Int, Scheme
from .._layout import Scalar, TensorView, as_dtype, on_host, require_memory
from .._native import dtype, element
from .._tensor import QuantizedTensor
from ._staging import Staged, element_type_of, packed_view

Values: TypeAlias = torch.Tensor | TensorView | npt.ArrayLike


def to_tensor(view: torch.Tensor | TensorView) -> torch.Tensor:
    """Returns a copy on the CPU of a tensor's or a view's values, indexed by coordinate.

    The dtype is float64, complex128 or int64, or uint64 for u64. Complex integers get a last axis
    of 2, for the real and imaginary parts.

    Args:
        view: a plain or quantized tensor on any device, or a view of host memory.

    Example:
        >>> ref = fb.get_tensor_ref(torch.arange(4.0), fb.float32, fb.ColumnMajor(2))
        >>> fb.test.to_tensor(ref.view((2, 2))).tolist()
        [[0.0, 2.0], [1.0, 3.0]]
    """
    return _widened(view, "to_tensor: view")


def fill(view: torch.Tensor | TensorView, values: Values | Scalar) -> None:
    """Stores values in a tensor or a view, and leaves its padding alone.

    They are rounded to nearest with ties to even. Integers saturate, and a float that is too large
    turns infinite, or NaN in a float8 with no infinity. A quantized tensor gets the codes and the
    new scales that `quantize` gives under its scheme.

    Args:
        view: a plain or quantized tensor on any device, or a view of host memory.
        values: a number, anything that broadcasts to the extent, or a view of that extent. Complex
            integers also take what `to_tensor` gives: integers with a last axis of 2.

    Example:
        >>> memory = torch.zeros(3, dtype=torch.int8)
        >>> view = fb.get_tensor_ref(memory, fb.int8, fb.RowMajor(3)).view((1, 3))
        >>> fb.test.fill(view, [2.5, -1, 300])
        >>> memory.tolist()
        [2, -1, 127]
    """
    _store(view, values, "fill")


def fill_random(
    view: torch.Tensor | TensorView,
    seed: int = 0,
    low: float | None = None,
    high: float | None = None,
) -> None:
    """Stores uniform random values as `fill` does. They do not depend on the layout or device.

    Args:
        view: a plain or quantized tensor on any device, or a view of host memory.
        seed: the same seed gives the same values.
        low, high: the ends of the range, both included. The defaults are -1 and 1 for floats, and
            the type's own ends for integers with no scale. No default is below the type's range.

    Example:
        >>> memory = torch.zeros(100, dtype=torch.int8)
        >>> view = fb.get_tensor_ref(memory, fb.int8, fb.RowMajor(10)).view((10, 10))
        >>> fb.test.fill_random(view, seed=1, low=-1, high=1)
        >>> memory.unique().tolist()
        [-1, 0, 1]
    """
    kind = element_type_of(view, "fill_random: view")
    if isinstance(kind, Scheme):
        lowest, highest = _usual_range(kind)
        low, high = lowest if low is None else low, highest if high is None else high
        kind = dtype.f64
    _store(view, random_values(kind, _shape_of(view), seed, low, high), "fill_random")


def equals(first: torch.Tensor | TensorView, second: torch.Tensor | TensorView) -> bool:
    """Returns whether the two have the same shape and equal elements. A NaN equals nothing.

    Args:
        first, second: tensors on any devices, or views of host memory, with the same element type.
            A quantized tensor stands for its values, and may be compared with any type.

    Example:
        >>> rows = fb.TensorRefS8RowMajor(bytes([1, 2, 3, 4]), fb.RowMajor(2))
        >>> columns = fb.TensorRefS8ColumnMajor(bytes([1, 3, 2, 4]), fb.ColumnMajor(2))
        >>> fb.test.equals(rows.view((2, 2)), columns.view((2, 2)))
        True
    """
    named = {"equals: first": first, "equals: second": second}
    one, other = (element_type_of(x, name) for name, x in named.items())
    if one != other and not any(isinstance(x, QuantizedTensor) for x in named.values()):
        held = " and ".join(str(kind).removeprefix("dtype.") for kind in (one, other))
        raise TypeError(f"equals: first and second hold {held}; they must be of one type")
    found, wanted = (_widened(x, name).numpy() for name, x in named.items())
    return np.array_equal(found, wanted)


def assert_within(
    actual: torch.Tensor | TensorView,
    expected: torch.Tensor | TensorView,
    bound: torch.Tensor | float = 0,
) -> None:
    """Raises AssertionError unless each element is within its own bound of the expected one.

    An infinity matches only the same infinity, whatever the bound, and a NaN only a NaN. The
    message names the first element that is wrong.

    Args:
        actual: the result to judge: a plain or quantized tensor on any device, or a host view.
        expected: the right values, in the same shape.
        bound: the largest absolute error allowed, as a number or a tensor that broadcasts.

    Example:
        >>> expected = torch.tensor([100.0, 1.0])
        >>> fb.test.assert_within(torch.tensor([100.5, 1.0]), expected, 0.01 * expected.abs())
    """
    got = _as_array(actual, "assert_within: actual")
    wanted = _as_array(expected, "assert_within: expected")
    _require_same_shape(got, wanted)
    allowed = np.broadcast_to(_as_array(bound, "assert_within: bound"), wanted.shape)
    # A relative bound is infinite beside an infinity, and would then excuse any value.
    are_finite = np.isfinite(got) & np.isfinite(wanted)
    if got.dtype.kind in "iu" and wanted.dtype.kind in "iu":
        # Neither int64 nor float64 holds every difference, but Python's integers do.
        got, wanted = got.astype(object), wanted.astype(object)
    elif got.dtype.kind in "iu" or wanted.dtype.kind in "iu":
        # In float64, an integer beyond 2**53 would equal its neighbours.
        got, wanted = (each.astype(np.result_type(each, np.longdouble)) for each in (got, wanted))
    with np.errstate(invalid="ignore", over="ignore"):
        is_near = (got == wanted) | (are_finite & (abs(got - wanted) <= allowed))
    is_right = is_near | ((got != got) & (wanted != wanted))
    _report(got, is_right, lambda at: f"{wanted[at]} is expected, to within {allowed[at]:.3g}")


def assert_between(actual: torch.Tensor, lowest: torch.Tensor, highest: torch.Tensor) -> None:
    got, low, high = (_as_array(each, "assert_between") for each in (actual, lowest, highest))
    _require_same_shape(got, low)

    def wish(at: tuple[int, ...]) -> str:
        return f"{low[at]}{f' to {high[at]}' if high[at] != low[at] else ''} is expected"

    _report(got, (low <= got) & (got <= high), wish)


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
    """Returns the least and greatest value of an integer type, or of each part of a complex one."""
    count = 1 << element.part_of(integer_type).bits
    return (-count // 2, count // 2 - 1) if element.is_signed(integer_type) else (0, count - 1)


def random_values(
    element_type: dtype,
    shape: tuple[int, ...],
    seed: int,
    low: float | None = None,
    high: float | None = None,
) -> torch.Tensor:
    """Returns values in the form that to_tensor gives. Floats are not yet rounded to the type."""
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


def _usual_range(scheme: Scheme) -> tuple[float, float]:
    if scheme.block is None and isinstance(scheme.element, Int):
        return scheme.element.min, scheme.element.max
    if scheme.block is None:
        return max(scheme.element.min, -1), 1
    return -1 if scheme.element.min < 0 or scheme._has_offsets else 0, 1


def _shape_of(x: torch.Tensor | TensorView) -> tuple[int, ...]:
    return x.extent() if isinstance(x, TensorView) else tuple(x.shape)


def _widened(x: torch.Tensor | TensorView, name: str) -> torch.Tensor:
    view = x if isinstance(x, TensorView) else Staged(x, name).view
    source = on_host(view, name)
    values, wide = _wide_tensor(view.dtype, _shape_of(x))
    _native.test.copy(_host_view(values, wide, view.extent()), source)
    return values


def _store(target: torch.Tensor | TensorView, values: Values | Scalar, function: str) -> None:
    name, staged = f"{function}: view", None
    if isinstance(target, TensorView):
        view = target
    else:
        staged = Staged(target, name, written=True)
        view = staged.view
    dest, shape = on_host(view, name, written=True), _shape_of(target)
    if isinstance(values, TensorView):
        source = on_host(values, "fill: values", shape)
    else:
        given = values.value() if isinstance(values, Scalar) else values
        source = _view_of_values(given, view, shape)
    _native.test.copy(dest, source)
    if staged:
        staged.store()


def _wide_tensor(element_type: dtype, shape: tuple[int, ...]) -> tuple[torch.Tensor, dtype]:
    """Returns an empty tensor that can hold that type's values exactly, and its element type."""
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
    return on_host(packed_view(values, element_type, extent), "values")


def _view_of_values(values: Values, view: TensorView, extent: tuple[int, ...]) -> _native.HostView:
    """Broadcasts the values to `extent`, and returns them in the view's own extent."""
    array = _as_array(values, "fill: values")
    if array.dtype.kind == "f" and isinstance(values, list | tuple):
        array = _with_exact_integers(values, array, view.dtype)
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
        whole, _paired(whole.dtype) if has_pairs else as_dtype(whole.dtype, "values"), view.extent()
    )


def _with_exact_integers(values: npt.ArrayLike, floats: np.ndarray, kind: dtype) -> np.ndarray:
    """Redoes NumPy's conversion of a list such as [2**64 - 1, -1], which it makes float64."""
    if kind not in (dtype.s64, dtype.u64):
        return floats
    lowest, highest = ends_of(kind)

    def rounded(value: float) -> int:
        number = int(value) if isinstance(value, numbers.Integral) else float(value)
        return 0 if math.isnan(number) else round(min(max(number, lowest), highest))

    integers = [rounded(value) for value in np.asarray(values, dtype=object).flat]
    return np.array(integers, np.uint64 if kind is dtype.u64 else np.int64).reshape(floats.shape)


def _as_array(values: Values, name: str) -> np.ndarray:
    """Widens the values, without loss, to int64, uint64, float64 or complex128."""
    if isinstance(values, TensorView | QuantizedTensor):
        values = _widened(values, name)
    if isinstance(values, torch.Tensor):
        if values.dtype is not torch.bool:
            element_type_of(values, name)
        # Other subclasses produce their values themselves.
        if type(values) in (torch.Tensor, torch.nn.Parameter, FakeTensor):
            require_memory(values, name)
        if values.is_floating_point() or values.is_complex():
            values = values.to("cpu").to(torch.complex128 if values.is_complex() else torch.float64)
        values = values.numpy(force=True)
    array = np.asarray(values)
    unsigned = np.uint64 if array.itemsize == 8 else np.int64
    wide = {"b": np.int64, "i": np.int64, "u": unsigned, "f": np.float64, "c": np.complex128}
    kind = wide.get(array.dtype.kind, array.dtype)
    # NumPy has two equal names for each 64-bit integer type, and torch knows only the view's.
    return array.astype(kind, copy=False).view(kind)
