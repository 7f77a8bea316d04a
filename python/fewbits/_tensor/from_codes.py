"""Wraps codes that were made elsewhere."""

import torch
from torch.fx import Proxy

from .._formats import (
    Format,
    Int,
    Scheme,
    SchemeLike,
    Table,
    has_signed_codes,
    scheme as parse,
    storable_range,
    traced_text,
)
from .._quant import (
    Buffers,
    Given,
    Numbers,
    NumbersLike,
    as_numbers,
    holds_cast,
    implied_scheme,
    is_float,
    materialized,
    memory_order,
    operators,
    pack,
    packing_of,
)
from .._runtime import (
    check_not_fake,
    define_composite,
    is_compiling,
    needs_dispatcher,
    record_call,
    strided_tensor,
)
from .gradients import has_gradient, refuse_under_transforms, straight_through
from .tensor import SCALE_DTYPES, QuantizedTensor, followed
from .torch_dtypes import holds_codes

_INTEGER_DTYPES = (
    *(torch.uint8, torch.uint16, torch.uint32),
    *(torch.int8, torch.int16, torch.int32, torch.int64),
)


def from_codes(
    codes: torch.Tensor,
    scheme: SchemeLike,
    *,
    scale: NumbersLike = None,
    zero_point: NumbersLike = None,
    global_scale: NumbersLike = None,
) -> QuantizedTensor:
    """Makes a QuantizedTensor of ready-made codes.

    The result stands for float32 values, and `.to(dtype)` changes that.

    Args:
        codes: One integer for each element, as `QuantizedTensor.codes` gives. It may also be a
            tensor of torch's own dtype for the format, such as float8_e4m3fn or float4_e2m1fn_x2.
            Dense 8-bit tensors and 4-bit pairs are shared with the result, and not copied.
        scheme: The scheme that the codes belong to.
        scale, zero_point, global_scale: These are as for `quantize`, but each one that the scheme
            has must be given. A uint8 tensor is taken as the bytes of 8-bit scales.

    >>> fb.from_codes(torch.tensor([-8, 3]), "int4", scale=0.5).dequantize()
    tensor([-4.0000,  1.5000])
    """
    if isinstance(codes, Proxy):
        given = {"scale": scale, "zero_point": zero_point, "global_scale": global_scale}
        return record_call(from_codes, codes, str(parse(scheme)), **given)
    if not isinstance(codes, torch.Tensor):
        raise TypeError(f"from_codes: codes must be a torch.Tensor, not {type(codes).__name__}")
    device = strided_tensor(codes, "from_codes: codes").device
    check_not_fake(
        "from_codes", codes, scale=scale, zero_point=zero_point, global_scale=global_scale
    )
    scale = as_numbers(scale, "from_codes: scale", device, keeps_graph=True)
    zero_point = as_numbers(zero_point, "from_codes: zero_point", device, keeps_graph=True)
    global_scale = as_numbers(global_scale, "from_codes: global_scale", device, keeps_graph=True)
    if not is_compiling():
        return _wrap(codes, scheme, scale, zero_point, global_scale)
    return _from_codes(
        codes,
        traced_text(scheme),
        scale=operators.as_tensor(scale, device),
        zero_point=operators.as_tensor(zero_point, device),
        global_scale=operators.as_tensor(global_scale, device),
    )


def _wrap(
    codes: torch.Tensor,
    name: SchemeLike,
    scale: Numbers,
    zero_point: Numbers,
    global_scale: Numbers,
) -> QuantizedTensor:
    codes = materialized(codes, "from_codes: codes")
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
    if (
        isinstance(scale, torch.Tensor)
        and scale.dtype == torch.uint8
        and scheme.scale_format.bits == 8
    ):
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
    dtype = torch.float32 if is_enough else torch.float64
    q = followed(QuantizedTensor(packing, buffers, dtype))
    given = Given(scale, zero_point, global_scale)
    refuse_under_transforms("from_codes", *given)
    if not any(isinstance(each, torch.Tensor) and has_gradient(each) for each in given):
        return q
    return straight_through(
        _values_from(q, given), lambda: QuantizedTensor(packing, buffers, dtype)
    )


def _values_from(q: QuantizedTensor, given: Given) -> torch.Tensor:
    """Works q's values out from its given scales, so that their gradient can reach those."""
    packing = q._packing

    def spread(per_block: Numbers, default: float) -> torch.Tensor | float:
        if not isinstance(per_block, torch.Tensor):
            return default if per_block is None else per_block
        if per_block.numel() == 1:
            return per_block.float().reshape(())
        values = per_block.float().reshape(packing.grid)
        for axis, (size, extent) in enumerate(zip(packing.shape, packing.block_shape, strict=True)):
            values = values.repeat_interleave(extent, axis).narrow(axis, 0, size)
        return values

    unscaled = packing_of(Scheme(packing.scheme.element), packing.shape, packing.order)
    elements = QuantizedTensor(unscaled, Buffers(q._codes, None, None), torch.float64).dequantize()
    scales = spread(given.scale, 1) * spread(given.global_scale, 1)
    return (elements - spread(given.zero_point, 0)) * scales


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
