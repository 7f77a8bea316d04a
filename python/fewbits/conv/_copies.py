"""Copies that keep every value: in another order, or in a wider type."""

from typing import Any

import torch

from .. import _native
from .._formats.elements import BF16, Int
from .._formats.schemes import Scheme, changed
from .._ops.problem import Shape
from .._quant.exactness import holds_cast
from .._quant.packing import Buffers, inverse, packing_of
from .._runtime.dispatch import needs_dispatcher
from .._tensor import QuantizedTensor
from .._tensor.from_codes import from_codes


def in_order(x: Any, order: Shape) -> Any:
    """With its axes lying in that order, outermost first."""
    if not isinstance(x, QuantizedTensor):
        return _contiguous(x.permute(order)).permute(inverse(order))
    old = x._packing
    if old.order == order:
        return x
    scales_lie_alike = sum(extent is not None for extent in old.extents) <= 1
    if old.scheme.element.bits != 8 or not scales_lie_alike:
        return x._repacked(order)
    codes = _contiguous(x._codes.permute([old.order.index(axis) for axis in order]))
    new = packing_of(old.scheme, old.shape, order, old.float_zero_points)
    return QuantizedTensor(new, x._buffers._replace(codes=codes), x.dtype)


def _contiguous(x: torch.Tensor) -> torch.Tensor:
    if x.is_cpu and not (needs_dispatcher(x) or x.is_contiguous() or x.is_neg()):
        copy = x.new_empty(x.shape)
        if _native.conv.transpose_into(copy, x):
            return copy
    return x.contiguous()


def can_lie(x: Any, order: Shape) -> bool:
    return not isinstance(x, QuantizedTensor) or packing_of(x.scheme, x.shape, order).suits_kernels


def as_floats(x: Any, dtype: torch.dtype) -> torch.Tensor:
    return x.dequantize(dtype) if isinstance(x, QuantizedTensor) else x.to(dtype)


def whole_bytes_for(x: Any) -> Int | None:
    """The format of 8 or 16 bits that holds x's codes, if they are integers of another width."""
    element = x.scheme.element if isinstance(x, QuantizedTensor) else None
    if not isinstance(element, Int) or element.bits % 8 == 0 or element.bits > 16:
        return None
    return Int(8 if element.bits < 8 else 16, signed=element.signed)


def as_integers(q: QuantizedTensor, element: Int) -> QuantizedTensor:
    scales = {"scale": q.scale, "zero_point": q.zero_point, "global_scale": q.global_scale}
    return from_codes(q.codes(), changed(q.scheme, element=element), **scales)


def fits_bfloat16(x: Any) -> bool:
    """Whether it has narrower codes, with no zero point, whose values bfloat16 holds."""
    if not isinstance(x, QuantizedTensor) or x.scheme.zero_point:
        return False
    return x.scheme.element.bits <= 8 and holds_cast(torch.bfloat16, x.scheme.element)


def as_bfloat16(q: QuantizedTensor) -> QuantizedTensor:
    """Under the same scales."""
    shape, order = q._packing.shape, q._packing.order
    unscaled = packing_of(Scheme(q.scheme.element), shape, order)
    values = QuantizedTensor(unscaled, Buffers(q._codes, None, None), torch.bfloat16).dequantize()
    codes = values.permute(order).flatten().view(torch.uint8)
    wide = packing_of(changed(q.scheme, element=BF16), shape, order)
    return QuantizedTensor(wide, q._buffers._replace(codes=codes.view(wide.codes_shape)), q.dtype)
