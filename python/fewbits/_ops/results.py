"""Works out what a product returns, allocates it, and hands it to a caller's `out`."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch

from .._layout.layouts import packed
from .._layout.refs import zeroed_view
from .._layout.values import TORCH_DTYPES
from .._native import dtype, layout
from .._quant.packing import Buffers, Packing, strides_of
from .._runtime.arguments import FLOAT_DTYPES
from .._tensor import QuantizedTensor
from .call import OUT_SCALES, Call, Held, Tensorlike
from .operands import describe_layout, describe_packing, describe_strided, element_of
from .problem import Operand, Shape, require_broadcast
from .product import Product
from .quantizing import Quantization


class Outline(NamedTuple):
    """Describes a new tensor, quantized tensor or tensor view."""

    shape: Shape
    order: Shape
    dtype: torch.dtype | dtype  # Only a view has one of fewbits' own.
    device: torch.device
    view_layout: layout | None = None
    quantization: Quantization | None = None

    def in_order(self, order: Shape) -> "Outline":
        quantization = self.quantization and self.quantization.in_order(order)
        return self._replace(order=order, quantization=quantization)

    def describe(self) -> Operand:
        if self.quantization:
            return describe_packing(self.quantization.packing)
        if isinstance(self.dtype, dtype):
            return describe_layout(self.dtype, packed(self.view_layout, self.shape), self.shape, "")
        strides = strides_of(self.shape, self.order)
        return describe_strided(element_of(self.dtype, "the result"), self.shape, strides)

    def allocator(self, is_cleared: bool = False) -> Callable[[], Tensorlike]:
        if isinstance(self.dtype, dtype):
            return lambda: Held(zeroed_view(self.dtype, self.view_layout, self.shape, self.device))
        if self.quantization:
            return _quantized_allocator(
                self.quantization.packing, self.dtype, self.device, is_cleared
            )
        allocate = _allocator(self.shape, self.order, self.dtype, self.device)
        return (lambda: allocate().zero_()) if is_cleared else allocate


def _allocator(
    shape: Shape, order: Shape | None, kind: torch.dtype, device: torch.device
) -> Callable[[], torch.Tensor]:
    # Of the ways to allocate, this one takes the least time to parse its arguments.
    strides = strides_of(shape, range(len(shape)) if order is None else order)
    return functools.partial(torch.empty_strided, shape, strides, dtype=kind, device=device)


def _quantized_allocator(
    packing: Packing, kind: torch.dtype, device: torch.device, is_cleared: bool
) -> Callable[[], QuantizedTensor]:
    makers = [each and _allocator(each[0], None, each[1], device) for each in packing.buffer_types]
    # A kernel leaves the bits that pad a row as they are.
    is_cleared = is_cleared or packing.scheme.element.bits % 8 != 0

    def allocate() -> QuantizedTensor:
        buffers = Buffers._make([make and make() for make in makers])
        if is_cleared:
            buffers.codes.zero_()
        return QuantizedTensor(packing, buffers, kind)

    return allocate


def default_dtype(a: Tensorlike) -> torch.dtype:
    return a.dtype if a.dtype in FLOAT_DTYPES else torch.float32  # type: ignore[return-value]


def outline_of(product: Product, call: Call) -> Outline:
    """Checks the shapes of a call, and describes its result. Sizes may be symbolic."""
    function, shape, device = product.function, product.result_shape(call), call.a.device
    if call.c is not None:
        require_broadcast(function, product.name_of("c"), tuple(call.c.shape), shape)
    order, kind = product.result_order(call, len(shape)), product.out_dtype or default_dtype(call.a)
    if product.out_scheme is not None:
        floats = torch.empty_strided(
            shape, strides_of(shape, order), dtype=torch.float32, device="meta"
        )
        found = Quantization.of(floats, product.out_scheme, None, function, "out_", call)
        outline = Outline(shape, order, kind, device, quantization=found)
        return outline.in_order(order) if is_encoded(product, outline.in_order(order)) else outline
    if any(getattr(call, name) is not None for name in OUT_SCALES):
        needed = "a scheme as d" if product.kinds else "an out_scheme"
        raise ValueError(
            f"{function}: out_scale, out_zero_point and out_global_scale need {needed}"
        )
    if not gives_view(product):
        return Outline(shape, order, TORCH_DTYPES.get(kind, kind), device)
    if len(shape) != 2 or not isinstance(kind, dtype):
        raise ValueError(
            f"{function}: a result of {kind} in {product.out_layout.name} is a tensor view, which "
            f"holds one matrix of a fewbits.dtype, but its shape is {shape}"
        )
    return Outline(shape, order, kind, device, product.out_layout)


def gives_view(product: Product) -> bool:
    """Says whether torch lacks the type or the layout of the result."""
    lacks_type = isinstance(product.out_dtype, dtype) and product.out_dtype not in TORCH_DTYPES
    return lacks_type or product.out_layout not in (layout.RowMajor, layout.ColumnMajor)


def is_encoded(product: Product, outline: Outline) -> bool:
    """Says whether the product's own kernel writes the codes of a quantized result."""
    found = outline.quantization
    return bool(found and not found.reads_values and product.can_encode(found.packing))


def check_out(function: str, out: Tensorlike, shape: Shape, wanted: str | torch.dtype) -> None:
    """Refuses an `out` that cannot take the result, whose type is a scheme's text or a dtype."""
    if tuple(out.shape) != tuple(shape):
        raise ValueError(
            f"{function}: out has shape {tuple(out.shape)}, but the result has {tuple(shape)}"
        )
    if type_of(out) != wanted:
        raise TypeError(f"{function}: out is {type_of(out)}, but the result is {wanted}")


def type_of(x: Tensorlike) -> str | torch.dtype | dtype:
    return x.scheme._text if isinstance(x, QuantizedTensor) else x.dtype


def deliver(function: str, result: torch.Tensor, call: Call) -> torch.Tensor:
    """Copies a result to the call's `out`, in a way that autograd and tracers can follow."""
    out = call.out
    assert isinstance(out, torch.Tensor)
    check_out(function, out, result.shape, type_of(result))
    if call.offsets is not None and not isinstance(result, QuantizedTensor):
        rows = torch.arange(result.shape[0], device=result.device)
        result = torch.where(rows[:, None] < call.offsets[-1], result, out)
    return out.copy_(result)
