"""Checks a converted model before it is timed."""

import copy

import torch

from ..._tensor import QuantizedTensor, fake_quantize


def are_close(found: torch.Tensor, expected: torch.Tensor, share: float) -> bool:
    return bool((found - expected).float().norm() <= share * expected.float().norm())


def decoded(model: torch.nn.Module) -> torch.nn.Module:
    """Returns a copy of the model with its packed weights dequantized."""
    twin = copy.deepcopy(model)
    for layer in twin.modules():
        if isinstance(weight := getattr(layer, "weight", None), QuantizedTensor):
            layer.weight = torch.nn.Parameter(weight.dequantize())
    return twin


def has_right_layers(block: torch.nn.Module, activations: str | None) -> bool:
    """Checks each layer against float64. A whole model would amplify its inputs' rounding."""
    return all(_is_right(x, activations) for x in block.modules() if isinstance(x, torch.nn.Linear))


def _is_right(layer: torch.nn.Linear, activations: str | None) -> bool:
    weight = layer.weight
    if not isinstance(weight, QuantizedTensor):
        return False
    x = torch.randn(1, 1, layer.in_features, dtype=weight.dtype, device=weight.device)
    rounded = fake_quantize(x, activations, out_dtype=torch.float32) if activations else x
    return are_close(
        layer(x), rounded.double() @ weight.dequantize(torch.float32).double().t(), 0.01
    )


def keeps_results(found: torch.Tensor, eager: torch.Tensor, floats: torch.Tensor) -> bool:
    """Says whether compiling left a converted model as near to the float one as it was."""
    return bool((found - floats).float().norm() <= 1.25 * (eager - floats).float().norm())
