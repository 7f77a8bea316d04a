"""Copies an operand into a wider type that keeps every value."""

import torch

from .._formats import BF16, Int, Scheme, changed
from .._quant import Buffers, as_stored, holds_cast, packing_of
from .from_codes import from_codes
from .tensor import QuantizedTensor


def as_floats(x: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return x.dequantize(dtype) if isinstance(x, QuantizedTensor) else x.to(dtype)


def whole_bytes_for(x: torch.Tensor) -> Int | None:
    """Returns the format of 8 or 16 bits that holds x's codes, if they are other integers."""
    element = x.scheme.element if isinstance(x, QuantizedTensor) else None
    if not isinstance(element, Int) or element.bits % 8 == 0 or element.bits > 16:
        return None
    return Int(8 if element.bits < 8 else 16, signed=element.signed)


def as_integers(q: QuantizedTensor, element: Int) -> QuantizedTensor:
    scales = {"scale": q.scale, "zero_point": q.zero_point, "global_scale": q.global_scale}
    return from_codes(q.codes(), changed(q.scheme, element=element), **scales)


def fits_bfloat16(x: torch.Tensor) -> bool:
    """Says whether it has narrower codes, with no zero point, whose values bfloat16 holds."""
    if not isinstance(x, QuantizedTensor) or x.scheme.zero_point or x.scheme._is_nested:
        return False
    return x.scheme.element.bits <= 8 and holds_cast(torch.bfloat16, x.scheme.element)


def as_bfloat16(q: QuantizedTensor) -> QuantizedTensor:
    """Widens the codes, and keeps the scales."""
    shape, order = q._packing.shape, q._packing.order
    unscaled = packing_of(Scheme(q.scheme.element), shape, order)
    values = QuantizedTensor(unscaled, Buffers(q._codes), torch.bfloat16).dequantize()
    codes = values.permute(order).flatten().view(torch.uint8)
    wide = packing_of(changed(as_stored(q.scheme), element=BF16), shape, order)
    return QuantizedTensor(wide, q._buffers._replace(codes=codes.view(wide.codes_shape)), q.dtype)
