"""Shows a meter what a quantizer has made of a tensor. The results keep their bits."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from .._formats import scheme as parse
from .._quant import (
    RANDOM_BITS,
    Numbers,
    checked_seed,
    is_float,
    operators,
    packing_of,
    result_dtype,
)
from .._quant.custom_ops import define_named
from .._quant.tallies import count_codes, count_values, drop_padding, tallies_of
from .._runtime import define_composite, is_compiling, is_intercepted
from .arguments import checked_call
from .gradients import straight_through
from .quantize import fake_quantize
from .sharded import is_dtensor
from .tensor import QuantizedTensor

Tensor = torch.Tensor


class _Count(NamedTuple):
    x: Tensor
    result: Sequence[Tensor]  # These are the values, or the buffers of a packed result.
    clipped: Tensor | None
    is_rotated: bool
    scheme: str | None
    order: Sequence[int] | None
    rounding: str | None
    meter: Tensor
    slot: int


def _add(call: _Count) -> None:
    if call.x.is_meta or (tallies := tallies_of(call.meter, call.x.device)) is None:
        return
    tally = tallies[call.slot]
    drop_padding(tally, call.meter, call.x.numel())
    if call.scheme is None:
        return count_values(tally, call.x, call.result[0], call.clipped, call.is_rotated)
    has_floats = any(map(is_float, call.result))
    packing = packing_of(parse(call.scheme), call.x.shape, call.order or (), has_floats)
    count_codes(tally, call.x, packing, packing.buffers_from(call.result), call.rounding)


def _dispatched(call: _Count, is_real: bool) -> Tensor:
    if is_real:
        _add(call)
    return call.x.new_ones((), dtype=torch.uint8)


_operator = define_named(
    "_count(Tensor x, Tensor[] result, Tensor? clipped, bool is_rotated, str? scheme, "
    "int[]? order, str? rounding, Tensor meter, int slot) -> Tensor",
    _Count,
    _dispatched,
    torch.Tag.cudagraph_unsafe,
)


def _after(call: _Count, result: Tensor) -> Tensor:
    """Counts, and returns the result. Its factor of one keeps a compiler from dropping the call."""
    call = call._replace(x=call.x.detach(), result=[each.detach() for each in call.result])
    if is_intercepted():
        return result * _operator(*call)
    _add(call)
    return result


def counted(x: Tensor, y: Tensor, meter: Tensor, slot: int, rounding: str | None = None) -> Tensor:
    """Returns y, which is what x was rounded to.

    Only a packed y says what was clipped. It hands its gradient straight through to x.
    """
    return (_traced_counted if is_compiling() else _counted)(x, y, meter, slot, rounding)


def _counted(x: Tensor, y: Tensor, meter: Tensor, slot: int, rounding: str | None) -> Tensor:
    if not isinstance(y, QuantizedTensor):
        own_x, own_y = (each.to_local() if is_dtensor(each) else each for each in (x, y))
        return _after(_Count(own_x, [own_y], None, False, None, None, None, meter, slot), y)
    packing, buffers = y._packing, y._buffers.present()
    call = _Count(
        x, buffers, None, False, str(packing.scheme), packing.order, rounding, meter, slot
    )
    y = _with_last(y, _after(call, buffers[-1]))
    return straight_through(x, lambda: y)


def _with_last(q: QuantizedTensor, last: Tensor) -> QuantizedTensor:
    """Replaces its last buffer, which is the smallest."""
    *others, old = q._buffers.present()
    if last is old:
        return q
    return QuantizedTensor(q._packing, q._packing.buffers_from([*others, last]), q.dtype)


def reported(tallies: Tensor, q: Tensor, meter: Tensor) -> Tensor:
    """Adds the tallies of a packed tensor to the meter's first slots, and returns that tensor."""
    assert isinstance(q, QuantizedTensor)
    if is_intercepted():
        return _with_last(q, q._buffers.present()[-1] * _reporting(tallies, meter))
    _report(tallies, meter)
    return q


def _report(tallies: Tensor, meter: Tensor) -> None:
    if (own := tallies_of(meter, tallies.device)) is not None:
        own[: len(tallies)].add_(tallies)


def _report_dispatched(arguments: tuple[Tensor, Tensor], is_real: bool) -> Tensor:
    if is_real:
        _report(*arguments)
    return arguments[0].new_ones((), dtype=torch.uint8)


_reporting = define_named(
    "_report(Tensor tallies, Tensor meter) -> Tensor",
    lambda tallies, meter: (tallies, meter),
    _report_dispatched,
    torch.Tag.cudagraph_unsafe,
)


def fake_quantize_counted(
    x: Tensor,
    scheme: str,
    meter: Tensor | None,
    slot: int,
    *,
    scales: tuple[Numbers, Numbers, Numbers] = (None, None, None),
    rounding: str | None = None,
    overflow: str | None = None,
    seed: Tensor | None = None,
    random_bits: int = RANDOM_BITS,
    out_dtype: torch.dtype | None = None,
    clip_grad: bool = False,
) -> Tensor:
    """Does what `fake_quantize` does. `scales` has its scale, zero point and global scale."""
    if meter is None or is_dtensor(x):
        y = fake_quantize(
            x,
            scheme,
            scale=scales[0],
            zero_point=scales[1],
            global_scale=scales[2],
            rounding=rounding,
            overflow=overflow,
            seed=seed,
            random_bits=random_bits,
            out_dtype=out_dtype,
            clip_grad=clip_grad,
        )
        return y if meter is None else counted(x, y, meter, slot)
    if seed is None and rounding == "stochastic" and is_compiling():
        # A seed is drawn outside the operator, or two calls would be merged.
        seed = operators.seed_tensor(checked_seed("fake_quantize", None, x.device), x.device)
    options = rounding, overflow, seed, random_bits, out_dtype, clip_grad
    if not is_compiling():
        return _fake_quantize(x, scheme, meter, slot, scales[0], scales[1], scales[2], *options)
    tensors = [operators.as_tensor(each, x.device) for each in scales]
    return _traced_fake_quantize(x, scheme, meter, slot, *tensors, *options)


def _fake_quantize(
    x: Tensor,
    scheme: str,
    meter: Tensor,
    slot: int,
    scale: Numbers,
    zero_point: Numbers,
    global_scale: Numbers,
    rounding: str | None,
    overflow: str | None,
    seed: Tensor | None,
    random_bits: int,
    out_dtype: torch.dtype | None,
    clip_grad: bool,
) -> Tensor:
    numbers = scale, zero_point, global_scale
    recipe, given = checked_call(
        "fake_quantize", x, scheme, *numbers, rounding, overflow, seed, 0, random_bits
    )
    dtype = result_dtype(recipe, x.dtype, out_dtype)
    y, mask = operators.fake_quantize(x, recipe, given, dtype, True, clip_grad)
    is_rotated = bool(recipe.scheme.rotation)
    return _after(_Count(x, [y], mask, is_rotated, None, None, None, meter, slot), y)


_traced_counted = define_composite(
    "_counted(Tensor x, Tensor y, Tensor meter, int slot, str? rounding) -> Tensor", _counted
)
_traced_fake_quantize = define_composite(
    "_fake_quantize_counted(Tensor x, str scheme, Tensor meter, int slot, Tensor? scale, "
    "Tensor? zero_point, Tensor? global_scale, str? rounding, str? overflow, Tensor? seed, "
    "int random_bits, ScalarType? out_dtype, bool clip_grad) -> Tensor",
    _fake_quantize,
)
