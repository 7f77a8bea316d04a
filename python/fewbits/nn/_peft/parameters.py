"""Runs LoRA on `target_parameters`, where peft adds a whole update to the weight at each call."""

from typing import Any

import torch
from peft.tuners import lora

from ..._tensor import QuantizedTensor
from .._conversion.repacking import floats_of
from .._conversion.rewriting import is_rounded, substituted
from .._layers.experts import interface
from .._layers.experts.forward import Update
from .._layers.experts.layer import ExpertsLayer
from .wrapping import Function, Tuner, wrap_method


def _forward(forward: Function, tuner: Tuner, x: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    layer, name = tuner.get_base_layer(), tuner.parameter_name
    if tuner.disable_adapters or tuner.merged or kwargs.get("adapter_names") is not None:
        return forward(tuner, x, *args, **kwargs)
    if _takes_updates(tuner, layer, name):
        adapters = [each for each in tuner.active_adapters if each in tuner.lora_A]
        own = {name: [Update(*tuner.get_delta_factors(each)) for each in adapters]}
        # The wrappers of a layer's two weights are nested, and each adds its own.
        updates = kwargs.pop("updates", {}) | (own if adapters else {})
        kwargs.pop("adapter_names", None)
        return tuner.base_layer(x, *args, updates=updates, **kwargs)
    weight = layer._parameters.get(name)
    if not isinstance(weight, QuantizedTensor):
        return forward(tuner, x, *args, **kwargs)
    # Torch cannot parametrize a packed weight.
    with substituted(layer, {name: floats_of(weight)}):
        return forward(tuner, x, *args, **kwargs)


def _takes_updates(tuner: Tuner, layer: torch.nn.Module, name: str) -> bool:
    """Earlier releases of peft do not give an update's factors."""
    is_fused = isinstance(layer, ExpertsLayer) and name in interface.WEIGHTS
    return is_fused and is_rounded(layer, name) and hasattr(tuner, "get_delta_factors")


if hasattr(lora.layer, "ParamWrapper"):
    wrap_method(lora.layer.ParamWrapper, "forward", _forward)
