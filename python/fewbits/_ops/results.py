"""Works out what a product returns, allocates it, and hands it to a caller's `out`."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch

from .._layout import TORCH_DTYPES, packed, zeroed_view
from .._native import dtype, layout
from .._quant import strides_of
from .._runtime import FLOAT_DTYPES, allocator, is_compiling
from .._tensor import QuantizedTensor
from .._tensor.quantize import quantize
from .call import OUT_SCALES, Call, Raw, ViewFormat, plain_values, role_of
from .operands import describe_layout, describe_packing, describe_strided, element_of
from .problem import Operand, Shape, require_broadcast
from .product import Product
from .quantizing import Quantization


class Outline(NamedTuple):
    """Describes a new result. It is quantized or a tensor view if it has one of the last fields."""

    shape: Shape
    order: Shape
    dtype: torch.dtype
    device: torch.device
    quantization: Quantization | None = None
    view: ViewFormat | None = None

    def in_order(self, order: Shape) -> "Outline":
        return self._replace(
            order=order, quantization=self.quantization and self.quantization.in_order(order)
        )

    def with_rows(self, leading: Shape) -> "Outline":
        found = self.quantization and self.quantization.with_rows(leading)
        return Outline((*leading, self.shape[-1]), self.order, self.dtype, self.device, found)

    def describe(self) -> Operand:
        if self.quantization:
            return describe_packing(self.quantization.packing)
        if self.view:
            return describe_layout(*self.view, "the result")
        return describe_strided(
            element_of(self.dtype, "the result"), self.shape, strides_of(self.shape, self.order)
        )

    def from_buffers(self, buffers: Iterator[torch.Tensor]) -> torch.Tensor:
        """Takes as many of an operator's outputs as the result has."""
        if self.quantization is None:
            return next(buffers)
        packing = self.quantization.packing
        return QuantizedTensor(packing, packing.buffers_from(buffers), self.dtype)

    def allocator(self) -> Callable[[], torch.Tensor]:
        """Returns a function that makes the result, and leaves its memory as it finds it."""
        if view := self.view:
            return lambda: Raw.of_view(
                zeroed_view(view.dtype, view.layout.kind, view.shape, self.device)
            )
        if not self.quantization:
            return allocator(
                self.shape, strides_of(self.shape, self.order), self.dtype, self.device
            )
        packing, buffers = (
            self.quantization.packing,
            self.quantization.packing.allocator(self.device),
        )
        return lambda: QuantizedTensor(packing, buffers(), self.dtype)


def result_dtype(product: Product, a: torch.Tensor) -> torch.dtype:
    """Returns the type that the result stands for. That of a tensor view is float32."""
    if isinstance(product.out_dtype, dtype):
        return TORCH_DTYPES.get(product.out_dtype, torch.float32)
    return product.out_dtype or (a.dtype if a.dtype in FLOAT_DTYPES else torch.float32)


def outlines_of(product: Product, call: Call) -> list[Outline]:
    """Checks the shapes of a call, and describes its results. Sizes may be symbolic."""
    function, members, count = product.function, call.members(), product.result_count(call)
    shapes = [product.result_shape(each) for each in members]
    if product.epilogue and any(shape != shapes[0] for shape in shapes):
        raise ValueError(
            f"{function}: an epilogue needs products of one shape, but they have {shapes}"
        )
    for name, x in call.tensors():
        for shape in shapes if role_of(name) == "c" else ():
            require_broadcast(function, product.name_of(name), tuple(x.shape), shape)
    schemes = product.out_scheme
    if isinstance(schemes, tuple) and len(schemes) != count:
        raise ValueError(f"{function}: out_scheme has {len(schemes)} entries, for {count} results")
    if not product.quantizes and any(getattr(call, name) is not None for name in OUT_SCALES):
        raise ValueError(
            f"{function}: out_scale, out_zero_point and out_global_scale need "
            f"{'a scheme as d' if product.kinds else 'an out_scheme'}"
        )
    if count > 1 and call.out is not None:
        raise ValueError(f"{function}: out takes one result, but there are {count}")
    own = [0] * count if product.epilogue else range(count)
    return [_outline(product.of_result(i), members[j], shapes[j]) for i, j in enumerate(own)]


def _outline(product: Product, call: Call, shape: Shape) -> Outline:
    function, kind = product.function, product.out_dtype
    order = product.result_order(call, len(shape))
    outline = Outline(shape, order, result_dtype(product, call.a), call.a.device)
    if isinstance(product.out_scheme, str):
        floats = torch.empty_strided(
            shape, strides_of(shape, order), dtype=torch.float32, device="meta"
        )
        found = Quantization.of(floats, product.out_scheme, None, function, "out_", call)
        outline = outline._replace(quantization=found)
        return outline.in_order(order) if is_encoded(product, outline.in_order(order)) else outline
    if not gives_view(product):
        return outline
    if len(shape) != 2 or not isinstance(kind, dtype):
        raise ValueError(
            f"{function}: a result of {kind} in {product.out_layout.name} is a tensor view, which "
            f"holds one matrix of a fewbits.dtype, but its shape is {shape}"
        )
    return outline._replace(view=ViewFormat(kind, packed(product.out_layout, shape), shape))


def gives_view(product: Product) -> bool:
    """Says whether torch lacks the type or the layout of the result."""
    lacks_type = isinstance(product.out_dtype, dtype) and product.out_dtype not in TORCH_DTYPES
    return lacks_type or product.out_layout not in (layout.RowMajor, layout.ColumnMajor)


def is_encoded(product: Product, outline: Outline) -> bool:
    """Says whether the product's own kernel writes the codes of a quantized result."""
    found = outline.quantization
    return bool(found and not found.reads_values and product.can_encode(found.packing))


def _scheme_of(x: torch.Tensor) -> str | None:
    return str(x.scheme) if isinstance(x, QuantizedTensor) else None


def check_out(function: str, out: torch.Tensor, shape: Sequence[int], scheme: str | None) -> None:
    """Refuses an `out` that cannot take a result of that shape and scheme."""
    if tuple(out.shape) != tuple(shape):
        raise ValueError(
            f"{function}: out has shape {tuple(out.shape)}, but the result has {tuple(shape)}"
        )
    if isinstance(out, QuantizedTensor) and scheme is not None and scheme != _scheme_of(out):
        raise TypeError(f"{function}: out is {out.scheme}, but the result is {scheme}")


def deliver(function: str, result: torch.Tensor, call: Call) -> torch.Tensor:
    """Copies a result to the call's `out`, in a way that autograd and tracers can follow."""
    out, is_quantized = call.out, isinstance(result, QuantizedTensor)
    assert out is not None
    # Dynamo cannot read the scheme of a tensor that its graph made. The copy then hands it on.
    check_out(function, out, result.shape, None if is_compiling() else _scheme_of(result))
    if not isinstance(out, (QuantizedTensor, Raw)) and (is_quantized or out.dtype != result.dtype):
        raise TypeError(
            f"{function}: out is {out.dtype}, but the result is "
            f"{_scheme_of(result) or result.dtype}"
        )
    if call.offsets is not None and call.groups_rows(result.dim()):
        result = _with_rest(result, out, call.offsets[-1], call)
    return out.copy_(result)


def _with_rest(
    result: torch.Tensor, out: torch.Tensor, end: torch.Tensor, call: Call
) -> torch.Tensor:
    """Takes the rows after the last group from `out`."""
    rows = torch.arange(result.shape[0], device=result.device)
    is_new = rows[:, None] < end
    if not (isinstance(result, QuantizedTensor) and isinstance(out, QuantizedTensor)):
        return torch.where(is_new, result, out)
    if not out.scheme.global_scale and all(x.extents[0] == 1 for x in out._packing.grids):
        both = torch.cat([result, out.to(result.dtype)])
        return both.index_select(0, torch.where(rows < end, rows, rows + result.shape[0]))
    # All the rows must be rounded again, under scales that suit the old ones too.
    values = torch.where(is_new, plain_values(result), plain_values(out))
    given = {name.removeprefix("out_"): getattr(call, name) for name in OUT_SCALES}
    return quantize(values, out.scheme, **given)
