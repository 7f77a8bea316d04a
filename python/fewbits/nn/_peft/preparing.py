"""Gives floats to the parts of a packed model that peft trains whole, and prepares such a model."""

import copy
from typing import Any

import peft
from peft.utils.other import ModulesToSaveWrapper
from torch import nn

from ..._tensor import QuantizedTensor
from .._conversion.installing import is_converted
from .._conversion.repacking import floats_of
from .._conversion.rewriting import substituted
from .._dequantize import dequantize
from .wrapping import Function, Tuner, wrap_function, wrap_method

_IS_KBIT = "is_loaded_in_4bit"


def _copy_module(
    update: Function, wrapper: Tuner, adapter_name: str, *args: Any, **kwargs: Any
) -> Any:
    """peft keeps a copy that it finds in `modules_to_save`, and makes it trainable."""
    is_new = adapter_name not in wrapper.modules_to_save and not kwargs.get("tied_module")
    original = wrapper.original_module
    if is_new and any(isinstance(p, QuantizedTensor) for p in original.parameters()):
        floats = dequantize(copy.deepcopy(original))
        wrapper.modules_to_save[adapter_name] = floats.requires_grad_(False)
    return update(wrapper, adapter_name, *args, **kwargs)


def _copy_tokens(update: Function, tuner: Tuner, *args: Any, **kwargs: Any) -> Any:
    """The trainable tokens start as rows of the weight, which would be packed too."""
    layer = tuner.get_base_layer()
    if not isinstance(weight := layer._parameters.get("weight"), QuantizedTensor):
        return update(tuner, *args, **kwargs)
    with substituted(layer, {"weight": floats_of(weight)}):
        return update(tuner, *args, **kwargs)


def _prepare(prepare: Function, model: nn.Module, *args: Any, **kwargs: Any) -> nn.Module:
    """peft turns gradient checkpointing on only for the quantized models that it knows."""
    can_checkpoint = getattr(model, "supports_gradient_checkpointing", False)
    if not can_checkpoint or _IS_KBIT in vars(model) or not any(map(is_converted, model.modules())):
        return prepare(model, *args, **kwargs)
    # If the mark stayed, peft would take the layers for those of bitsandbytes.
    vars(model)[_IS_KBIT] = True
    try:
        return prepare(model, *args, **kwargs)
    finally:
        del vars(model)[_IS_KBIT]


wrap_method(ModulesToSaveWrapper, "update", _copy_module)
if hasattr(peft.tuners, "trainable_tokens"):
    wrap_method(peft.tuners.trainable_tokens.TrainableTokensLayer, "update_layer", _copy_tokens)
wrap_function(peft.prepare_model_for_kbit_training, _prepare)
