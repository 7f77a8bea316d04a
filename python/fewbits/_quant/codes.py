"""Converts between a bit stream and one integer for each element, by a cast to plain integers."""

import math
from collections.abc import Sequence

import torch

from .._formats import Fixed, Int, Scheme, changed
from . import operators
from .packing import Buffers, inverse, packing_of
from .recipe import Given, recipe_of

_PLAIN = Scheme(Int(8))


def code_dtype(bits: int, signed: bool) -> torch.dtype:
    """Returns the narrowest dtype that holds such codes and that torch can compute with."""
    if bits <= 8:
        return torch.int8 if signed else torch.uint8
    width = bits + (not signed)
    return torch.int16 if width <= 16 else torch.int32 if width <= 32 else torch.int64


def unpack(
    stream: torch.Tensor, shape: Sequence[int], order: Sequence[int], bits: int, signed: bool
) -> torch.Tensor:
    dtype = code_dtype(bits, signed)
    if bits == 8:
        return stream.view(dtype).permute(inverse(order)) if shape else stream.view(dtype)[0]
    scheme, carrier = _as_integers(bits, signed)
    values = operators.dequantize(packing_of(scheme, shape, order), Buffers(stream), carrier)
    return values.to(dtype) if signed or bits <= 24 else values.to(dtype) & ((1 << bits) - 1)


def pack(codes: torch.Tensor, order: Sequence[int], bits: int, signed: bool) -> torch.Tensor:
    """Returns the bit stream of `codes`, each of which must fit in `bits`."""
    codes = codes.permute(tuple(order)) if codes.dim() else codes.reshape(1)
    if bits == 8:
        return codes.to(code_dtype(bits, signed)).contiguous().view(torch.uint8)
    if bits > 24 and not signed:
        codes = codes.long() - (codes.long() >> (bits - 1) << bits)
    scheme, carrier = _as_integers(bits, signed)
    # The codes go as a matrix, because quantize leaves the axes of one in their order.
    rows = codes.to(carrier).contiguous().view(math.prod(codes.shape[:-1]), codes.shape[-1])
    _, buffers = operators.quantize(rows, recipe_of(scheme), Given())
    return buffers.codes.view(*codes.shape[:-1], buffers.codes.shape[-1])


def _as_integers(bits: int, signed: bool) -> tuple[Scheme, torch.dtype]:
    element = Int(bits, signed=signed) if bits <= 24 else Fixed(bits, 0)
    carrier = torch.float16 if bits <= 11 else torch.float32 if bits <= 24 else torch.float64
    return changed(_PLAIN, element=element), carrier
