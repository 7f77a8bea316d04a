"""Wraps codes that were made elsewhere."""

from collections.abc import Sequence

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
    check_learnable,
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
    constant_when_traced,
    define_composite,
    is_compiling,
    needs_dispatcher,
    record_call,
    strided_tensor,
)
from .given_levels import with_levels
from .gradients import has_gradient, refuse_under_transforms, straight_through
from .tensor import LEVEL_DTYPES, QuantizedTensor, followed
from .torch_dtypes import holds_codes
from .torch_quantized import parts_of

_INTEGER_DTYPES = (
    *(torch.uint8, torch.uint16, torch.uint32),
    *(torch.int8, torch.int16, torch.int32, torch.int64),
)


def from_codes(
    codes: torch.Tensor,
    scheme: SchemeLike | None = None,
    *,
    scale: NumbersLike = None,
    zero_point: NumbersLike = None,
    global_scale: NumbersLike = None,
    bias: NumbersLike = None,
) -> QuantizedTensor:
    """Makes a QuantizedTensor of ready-made codes.

    The result stands for float32 values, and `.to(dtype)` changes that.

    Args:
        codes: One integer for each element, as `QuantizedTensor.codes` gives. It may also be a
            tensor of torch's own dtype for the format, such as float8_e4m3fn or float4_e2m1fn_x2.
            Dense 8-bit tensors and 4-bit pairs are shared with the result, and not copied. One of
            torch's own quantized tensors brings its scheme, scales and zero points along.
        scheme: The scheme that the codes belong to.
        scale, zero_point, global_scale: These are as for `quantize`, but each one that the scheme
            has must be given. A uint8 tensor is taken as the bytes of 8-bit scales. `scale`
            may also be a tuple with an entry for each level, as `QuantizedTensor.scales` gives.
        bias: The biases of a scheme that has them. Several levels come as such a tuple.

    >>> fb.from_codes(torch.tensor([-8, 3]), "int4", scale=0.5).dequantize()
    tensor([-4.0000,  1.5000])
    """
    if isinstance(codes, torch.Tensor) and codes.is_quantized:
        if not scale is zero_point is global_scale is bias is None:
            raise ValueError(
                f"from_codes: codes is {codes.dtype}, which has its own scales and zero points: "
                "pass .int_repr() to give it others"
            )
        codes, scheme, scale, zero_point = parts_of(codes, scheme)
    if scheme is None:
        raise TypeError("from_codes: scheme is missing. Only torch's quantized tensors need none")
    if isinstance(codes, Proxy):
        given = {
            "scale": scale,
            "zero_point": zero_point,
            "global_scale": global_scale,
            "bias": bias,
        }
        return record_call(from_codes, codes, str(parse(scheme)), **given)
    if not isinstance(codes, torch.Tensor):
        raise TypeError(f"from_codes: codes must be a torch.Tensor, not {type(codes).__name__}")
    device = strided_tensor(codes, "from_codes: codes").device
    text = traced_text(scheme) if is_compiling() else str(parse(scheme))
    levels, has_global, bias_levels = _level_counts(text)
    scales, biases = _for_each_level(scale, levels), _for_each_level(bias, bias_levels)
    if has_global and len(scales) == levels:
        if global_scale is not None:
            raise ValueError(
                "from_codes: the global scale is given twice, since scale ends with it"
            )
        scales, global_scale = scales[:-1], scales[-1]

    def checked(value: NumbersLike, name: str) -> Numbers:
        check_not_fake("from_codes", codes, **{name: value})
        return as_numbers(value, f"from_codes: {name}", device, keeps_graph=True)

    numbers = (
        [checked(each, "scale") for each in scales],
        [checked(each, "bias") for each in biases],
    )
    zero, top = checked(zero_point, "zero_point"), checked(global_scale, "global_scale")
    if not is_compiling():
        return _wrap(codes, text, *numbers, zero, top)
    tensors = [
        [operators.as_tensor(each, device) for each in chain] for chain in (*numbers, [zero, top])
    ]
    return _from_codes(codes, text, tensors[0], tensors[1], *tensors[2])


@constant_when_traced
def _level_counts(text: str) -> tuple[int, bool, int]:
    scheme = parse(text)
    return len(scheme.levels), scheme.global_scale, len(scheme.bias_levels)


def _for_each_level(given: NumbersLike, levels: int) -> list[NumbersLike]:
    """A tuple of plain numbers stands for one level's blocks, unless it has one for each level."""
    if not isinstance(given, tuple) and not (isinstance(given, list) and levels > 1):
        return [] if given is None else [given]
    holds_levels = any([isinstance(each, torch.Tensor) and each.dim() > 0 for each in given])  # noqa: C419
    return (
        list(given)
        if holds_levels or (isinstance(given, tuple) and len(given) == levels)
        else [given]
    )


def _as_level(numbers: Numbers, format: Format) -> Numbers:
    """Reads the bytes of an 8-bit level as its numbers."""
    if not (
        isinstance(numbers, torch.Tensor) and numbers.dtype == torch.uint8 and format.bits == 8
    ):
        return numbers
    if format in LEVEL_DTYPES:
        return numbers.view(LEVEL_DTYPES[format])
    cast = packing_of(Scheme(format), (numbers.numel(),), (0,))
    return operators.dequantize(cast, Buffers(numbers.reshape(-1).contiguous()), torch.float32)


def _wrap(
    codes: torch.Tensor,
    name: str,
    scales: Sequence[Numbers],
    biases: Sequence[Numbers],
    zero_point: Numbers,
    global_scale: Numbers,
) -> QuantizedTensor:
    codes, scale = materialized(codes, "from_codes: codes"), scales[0] if scales else None
    scheme = implied_scheme("from_codes", parse(name), scale, zero_point, global_scale)
    element = scheme.element
    if scale is None and isinstance(element, Int) and scheme == parse(element):
        scales = [1.0]
    levels = scheme._block_levels
    for argument, given, needed in (
        ("scale", len(scales), len(levels)),
        ("bias", len(biases), len(scheme.bias_levels)),
        ("zero_point", zero_point is not None, bool(scheme.zero_point)),
    ):
        if given != needed:
            several = f" as a tuple of {needed} levels, and not {given}" * (needed > 1 or given > 1)
            raise ValueError(
                f"from_codes: {scheme} {'needs' if needed else 'has no'} {argument}{several}"
            )
    pairs = zip((*scales, *biases), (*levels, *scheme.bias_levels), strict=True)
    numbers = [_as_level(each, level.format) for each, level in pairs]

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
    buffers = with_levels(packing, stream, numbers, zero_point, global_scale)
    is_enough = scheme.block is not None or holds_cast(torch.float32, element)
    dtype = torch.float32 if is_enough else torch.float64
    q = followed(QuantizedTensor(packing, buffers, dtype))
    numbers += [zero_point, global_scale]
    refuse_under_transforms("from_codes", *numbers)
    if not any(isinstance(each, torch.Tensor) and has_gradient(each) for each in numbers):
        return q
    check_learnable(scheme)
    values = _values_from(q, Given(numbers[0], zero_point, global_scale))
    return straight_through(values, lambda: QuantizedTensor(packing, buffers, dtype))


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
    elements = QuantizedTensor(unscaled, Buffers(q._codes), torch.float64).dequantize()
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
    "from_codes(Tensor(a) codes, str scheme, Tensor[] scales, Tensor[] biases, "
    "Tensor? zero_point, Tensor? global_scale) -> Tensor(a)",
    _wrap,
)
