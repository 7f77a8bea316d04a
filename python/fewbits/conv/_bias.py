"""An int32 bias, which counts in the units of the integer sums, as in ONNX's QLinearConv."""

import torch

from .._ops import Call
from .._tensor import QuantizedTensor


def scaled_bias(function: str, call: Call, is_transposed: bool) -> torch.Tensor:
    """Returns the bias times the input's scale and each output channel's, rounded once."""
    assert call.bias is not None
    of_input = _scale_of(call.a) if call.in_scale is None else call.in_scale
    of_input = None if of_input is None else torch.as_tensor(of_input, dtype=torch.float32)
    of_weight, (first, second) = _scale_of(call.b), call.b.shape[:2]
    blocks = [None, "tensor", "axis1" if is_transposed else "axis0"]
    # In a depthwise one, each output channel has one input channel, and may take its scale.
    blocks += ["axis0"] * (is_transposed and call.bias.numel() == first * second)
    block = call.b.scheme.block if isinstance(call.b, QuantizedTensor) else "none"
    if of_input is None or of_input.numel() != 1 or of_weight is None or block not in blocks:
        raise TypeError(
            f"{function}: bias is int32, which counts in units of the input's scale times the "
            "weight's, so it needs a quantized input (or in_scale) with one scale, and a quantized "
            "weight with one for each output channel at most"
        )
    units = of_input.double().reshape(()) * of_weight.double().flatten()
    if block == "axis1":
        # The groups of a transposed convolution share the scales of their channels.
        return (call.bias.view(-1, second) * units).flatten().float()
    return (call.bias.view(len(units), -1) * units[:, None]).flatten().float()


def _scale_of(x: torch.Tensor) -> torch.Tensor | None:
    if not isinstance(x, QuantizedTensor):
        return None
    scale = torch.ones((), device=x.device) if x.scale is None else x.scale
    return scale if x.global_scale is None else scale * x.global_scale
