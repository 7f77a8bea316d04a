"""Where a product's result goes: a new tensor, a tensor view, or codes under given scales."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from .._formats.schemes import Scheme
from .._layout.layouts import packed
from .._layout.refs import zeroed_view
from .._layout.values import TORCH_DTYPES
from .._native import dtype, layout
from .._quant.given import as_numbers, implied_scheme, is_float
from .._quant.operators import with_scales
from .._quant.packing import Buffers, Packing, packing_of
from .._quant.recipe import Given
from .._runtime.arguments import FLOAT_DTYPES
from .operands import describe_layout, describe_strided, element_of
from .problem import Operand, Shape


class ResultKind(NamedTuple):
    type: dtype | torch.dtype | None = None  # None follows a
    order: layout = layout.RowMajor


class Result(NamedTuple):
    operand: Operand
    allocate: Callable[[], Any]


def default_dtype(a: Any) -> torch.dtype:
    return a.dtype if getattr(a, "dtype", None) in FLOAT_DTYPES else torch.float32


def plan_result(
    kind: ResultKind, a: Any, shape: Shape, device: torch.device, *, cleared: bool
) -> Result:
    """A tensor where torch has the type and the layout, and otherwise a tensor view."""
    wanted = default_dtype(a) if kind.type is None else kind.type
    torch_type = wanted if isinstance(wanted, torch.dtype) else TORCH_DTYPES.get(wanted)
    if torch_type is None or kind.order not in (layout.RowMajor, layout.ColumnMajor):
        return _plan_view(wanted, kind.order, shape, device)
    strides = torch.empty(shape, device="meta").stride()
    if kind.order is layout.ColumnMajor and len(shape) > 1:
        strides = (*strides[:-2], 1, max(shape[-2], 1))
    # Of the ways to allocate, this one takes the least time to parse its arguments.
    allocate = functools.partial(
        torch.empty_strided, shape, strides, dtype=torch_type, device=device
    )
    operand = describe_strided(element_of(torch_type, "the result"), shape, strides)
    return Result(operand, (lambda: allocate().zero_()) if cleared else allocate)


def _plan_view(kind: Any, order: layout, shape: Shape, device: torch.device) -> Result:
    if len(shape) != 2 or not isinstance(kind, dtype):
        raise ValueError(
            f"a result of {kind} in {order.name} is a tensor view, which holds one matrix of a "
            f"fewbits.dtype, but its shape is {shape}"
        )
    operand = describe_layout(kind, packed(order, shape), shape, "the result")
    return Result(operand, functools.partial(zeroed_view, kind, order, shape, device))


def quantized_result(
    function: str,
    scheme: Scheme,
    scale: Any,
    zero_point: Any,
    shape: Shape,
    device: torch.device,
    order: Shape | None = None,
) -> tuple[Packing, Buffers] | None:
    """Buffers for the kernel to write codes into; None where scales must come from the result."""
    scale = as_numbers(scale, f"{function}: out_scale", device)
    zero_point = as_numbers(zero_point, f"{function}: out_zero_point", device)
    scheme = implied_scheme(function, scheme, scale, zero_point, None)
    lacks_zero_point = scheme.zero_point and zero_point is None
    if scheme.block is not None and (scale is None or lacks_zero_point):
        return None
    packing = packing_of(scheme, shape, order or range(len(shape)), is_float(zero_point))
    try:
        return packing, with_scales(packing, new_codes(packing, device), Given(scale, zero_point))
    except ValueError as error:
        raise ValueError(str(error).replace("from_codes: ", f"{function}: out_")) from None


def new_codes(packing: Packing, device: torch.device) -> torch.Tensor:
    # A kernel leaves the bits that pad a row as they are.
    make = torch.zeros if packing.scheme.element.bits % 8 else torch.empty
    return make(packing.codes_shape, dtype=torch.uint8, device=device)
