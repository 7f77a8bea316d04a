"""An int32 bias, which counts in the units of the integer sums, as in ONNX's QLinearConv."""

import functools
from collections.abc import Sequence
from typing import TypeGuard

import torch

from .._ops import Call
from .._tensor import QuantizedTensor


def is_integer(bias: torch.Tensor | None) -> TypeGuard[torch.Tensor]:
    return bias is not None and not (bias.dtype.is_floating_point or bias.dtype.is_complex)


def scaled_bias(function: str, call: Call, axes: Sequence[int]) -> torch.Tensor:
    """Returns the bias times the input's scale and each output channel's, rounded once.

    The weight's scales may vary along one of `axes`. If that has fewer entries than there are
    channels, then on axis 0 each serves a run of channels, and on another all groups share them.
    """
    bias = call.bias
    assert bias is not None
    if bias.is_quantized:
        raise TypeError(
            f"{function}: bias is {bias.dtype}, but must hold floats or be torch.int32: pass "
            "bias.dequantize()"
        )
    if bias.dtype is not torch.int32:
        raise TypeError(
            f"{function}: bias is {bias.dtype}, but must hold floats or be torch.int32: pass "
            "bias.float() to add its values, or bias.int() if it counts in units of the input's "
            "scale times the weight's"
        )
    of_input = _scale_of(call.a, ()) if call.in_scale is None else call.in_scale
    of_input = None if of_input is None else torch.as_tensor(of_input, dtype=torch.float32)
    of_weight = _scale_of(call.b, axes)
    if of_input is None or of_input.numel() != 1 or of_weight is None:
        raise TypeError(
            f"{function}: bias is int32, which counts in units of the input's scale times the "
            "weight's, so it needs a quantized input (or in_scale) with one scale, and a quantized "
            "weight with one for each output channel at most: requantize the input with "
            "fewbits.quantize, or pass a float bias"
        )
    units = of_input.double().reshape(()) * of_weight.double().flatten()
    if bias.dim() and 1 < len(units) < bias.shape[-1]:
        times = bias.shape[-1] // len(units)
        units = units.repeat_interleave(times) if len(of_weight) > 1 else units.repeat(times)
    return (bias * units).float()


def _scale_of(x: torch.Tensor, axes: Sequence[int]) -> torch.Tensor | None:
    """Returns the product of its levels, unless they vary along more than one of `axes`."""
    if not isinstance(x, QuantizedTensor):
        return None
    packing = x._packing
    pairs = enumerate(zip(packing.grid, packing.extents, strict=True))
    cuts = [(axis, extent) for axis, (count, extent) in pairs if count > 1]
    if cuts and cuts not in [[(axis, 1)] for axis in axes]:
        return None
    levels = [level.float() for level in x.scales]
    return functools.reduce(torch.mul, levels) if levels else torch.ones((), device=x.device)
