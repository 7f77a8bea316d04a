"""Wraps codes that were made elsewhere."""

from typing import Any

import torch

from .._formats.elements import Format, Int, Table, has_signed_codes, storable_range
from .._formats.grammar import scheme as parse
from .._formats.grammar import traced_text
from .._quant import operators
from .._quant.codes import pack
from .._quant.exactness import holds_cast
from .._quant.given import as_numbers, implied_scheme, is_float
from .._quant.packing import memory_order, packing_of
from .._quant.recipe import Given
from .._runtime.dispatch import define_composite, is_compiling, needs_dispatcher
from . import QuantizedTensor
from .tensor import SCALE_DTYPES
from .torch_dtypes import holds_codes

_INTEGER_DTYPES = (
    *(torch.uint8, torch.uint16, torch.uint32),
    *(torch.int8, torch.int16, torch.int32, torch.int64),
)


def from_codes(
    codes: torch.Tensor,
    scheme: object,
    *,
    scale: Any = None,
    zero_point: Any = None,
    global_scale: Any = None,
) -> QuantizedTensor:
    """A float32 QuantizedTensor with these codes; `.to(dtype)` changes what it stands for.

    Args:
        codes: one integer an element, as `QuantizedTensor.codes` gives; or a tensor of torch's own
            dtype for the format, such as float8_e4m3fn or float4_e2m1fn_x2. Dense 8-bit tensors and
            4-bit pairs are shared, not copied.
        scale, zero_point, global_scale: as for `quantize`, but each that the scheme has is needed.
            A uint8 tensor is the bytes of 8-bit scales.
    """
    if not isinstance(codes, torch.Tensor):
        raise TypeError(f"from_codes: codes must be a torch.Tensor, not {type(codes).__name__}")
    scales = [
        as_numbers(scale, "from_codes: scale", codes.device),
        as_numbers(zero_point, "from_codes: zero_point", codes.device),
        as_numbers(global_scale, "from_codes: global_scale", codes.device),
    ]
    if is_compiling():
        tensors = [operators.as_tensor(value, codes.device) for value in scales]
        return _from_codes(codes, traced_text(scheme), *tensors)
    return _wrap(codes, scheme, *scales)


def _wrap(
    codes: torch.Tensor, name: object, scale: Any, zero_point: Any, global_scale: Any
) -> QuantizedTensor:
    scheme = implied_scheme("from_codes", parse(name), scale, zero_point, global_scale)
    element = scheme.element
    if scale is None and isinstance(element, Int) and scheme == parse(element):
        scale = 1.0
    for argument, value, is_needed in (
        ("scale", scale, scheme.block is not None),
        ("zero_point", zero_point, scheme.zero_point),
    ):
        if is_needed and value is None:
            raise ValueError(f"from_codes: {scheme} needs {argument}")
    if getattr(scale, "dtype", None) == torch.uint8 and scheme.scale_format.bits == 8:
        scale = scale.view(SCALE_DTYPES[scheme.scale_format])

    shape, order, has_floats = list(codes.shape), memory_order(codes), is_float(zero_point)
    holds_pairs = element.bits == 4 and holds_codes(codes.dtype, element)
    if holds_pairs:
        shape = shape or [1]
        order = order or (0,)
        shape[order[-1]] *= 2
    packing = packing_of(scheme, shape, order, has_floats)
    if not packing.suits_kernels and not holds_pairs:
        packing = packing_of(scheme, shape, range(len(shape)), has_floats)
    if holds_pairs:
        stream = torch.atleast_1d(codes.view(torch.uint8)).permute(order).contiguous()
    else:
        integers = _checked_integers(codes, element)
        stream = pack(integers, packing.order, element.bits, has_signed_codes(element))
    buffers = operators.with_scales(packing, stream, Given(scale, zero_point, global_scale))
    is_enough = scheme.block is not None or holds_cast(torch.float32, element)
    return QuantizedTensor(packing, buffers, torch.float32 if is_enough else torch.float64)


def _checked_integers(codes: torch.Tensor, element: Format) -> torch.Tensor:
    if codes.dtype not in _INTEGER_DTYPES:
        if not holds_codes(codes.dtype, element):
            raise TypeError(
                f"from_codes: codes is {codes.dtype}, which does not hold codes of {element}: pass "
                "integers, or call fewbits.quantize on values"
            )
        return codes.detach().view(torch.uint8)
    if codes.dtype in (torch.uint16, torch.uint32):
        codes = codes.long()
    least, most = storable_range(element.bits, has_signed_codes(element))
    if isinstance(element, Int):
        least, most = element.range
    elif isinstance(element, Table):
        most = len(element.values) - 1
    limits = torch.iinfo(codes.dtype)
    # Traced codes have no values to look at.
    if (limits.min < least or limits.max > most) and codes.numel() and not needs_dispatcher(codes):
        lowest, highest = (int(end) for end in torch.aminmax(codes))
        if lowest < least or highest > most:
            raise ValueError(
                f"from_codes: codes run from {lowest} to {highest}, but those of {element} run "
                f"from {least} to {most}"
            )
    return codes


_from_codes = define_composite(
    "from_codes(Tensor(a) codes, str scheme, Tensor? scale, Tensor? zero_point, "
    "Tensor? global_scale) -> Tensor(a)",
    _wrap,
)
