"""Returns a converted model to floats."""

from typing import TypeVar

import torch
from torch import nn

from .._runtime import DTypeLike, float_dtype
from .._tensor import QuantizedTensor, is_dtensor
from ._checkpoints import unapplied
from ._checkpoints.layouts.native import Native
from ._conversion import installing, old_states, weight_norms
from ._conversion.convert import check_model
from ._conversion.repacking import floats_of
from ._conversion.weights import Weight, is_of_transformers, offloading_hook, weights_of
from ._layers import converted
from ._layers.inputs import InputQuantizer
from ._layers.training_weights import stop_following
from ._layers.weight_tensor import give_policy
from ._training.layers import TrainingLayer

Model = TypeVar("Model", bound=nn.Module)


def dequantize(model: Model, dtype: DTypeLike | None = None) -> Model:
    """Turns every converted layer back into a float layer of its old class, in place.

    A packed weight becomes a parameter that holds its values, with its ties and any weight norm
    that it had. A simulated weight stays the same parameter, and is no longer rounded. Input
    quantizers go, and so does transformers' quantization config.

    The new parameters need gradients, unless the model has adapters or is frozen otherwise.

    Args:
        model: any module, or a single layer.
        dtype: a float dtype for the whole model. By default each weight keeps its own.

    Returns:
        The same model.

    Example:
        >>> layer = torch.nn.Linear(64, 8)
        >>> _ = fb.nn.convert(layer, weights="int4:32", activations="int8:row")
        >>> fb.nn.dequantize(layer)
        Linear(in_features=64, out_features=8, bias=True)
    """
    check_model(model, "dequantize")
    dtype = None if dtype is None else float_dtype(dtype, "dequantize: dtype")
    layers = {name: layer for name, layer in model.named_modules() if is_quantized(layer)}
    for name, layer in layers.items():
        _check_layer(name, layer)
    is_trained = _is_trained(model)
    # Parameters that are made in inference mode could never be trained.
    with torch.inference_mode(False), torch.no_grad():
        packed = [w for w in weights_of(model) if isinstance(w.tensor, QuantizedTensor)]
        for weight in packed:
            _unpack(weight, dtype, is_trained)
        for layer in layers.values():
            _restore_class(layer)
        for weight in packed:
            _restore_weight_norm(weight)
        unapplied.keep(model, {})
        for module in filter(is_of_transformers, model.modules()):
            _forget_quantizer(module)
        return model if dtype is None else model.to(dtype)


def is_quantized(layer: nn.Module) -> bool:
    """Says whether `dequantize` has anything to do to the layer itself."""
    is_ours = isinstance(layer, converted.ConvertedLayer | TrainingLayer)
    return is_ours or installing.is_converted(layer)


def _check_layer(name: str, layer: nn.Module) -> None:
    start = f"dequantize: the layer {name!r} of model" if name else "dequantize: model"
    if offloading_hook(layer) is not None:
        raise ValueError(f"{start} is offloaded: load the model with no 'cpu' or 'disk' offloading")
    if any(map(is_dtensor, layer._parameters.values())):
        raise ValueError(f"{start} is sharded: dequantize the model before you shard it")
    if not converted.can_change_class(layer):
        raise ValueError(
            f"{start} was parametrized or wrapped by FSDP after its conversion: undo that first"
        )


def _is_trained(model: nn.Module) -> bool:
    """Says whether a weight that was packed should now need a gradient."""
    if any(hasattr(m, "peft_config") or hasattr(m, "adapter_layer_names") for m in model.modules()):
        return False
    floats = [p for p in model.parameters() if not isinstance(p, QuantizedTensor)]
    return not floats or any(p.requires_grad for p in floats)


def _unpack(weight: Weight, dtype: torch.dtype | None, is_trained: bool) -> None:
    site, packed = weight.sites[0], weight.tensor
    assert isinstance(packed, QuantizedTensor)
    policy = converted.policies_of(site.holder).get(site.attribute)
    weight.replace(floats_of(packed, dtype, policy), is_trained)


def _restore_weight_norm(weight: Weight) -> None:
    """The model's own code expects the norm's parts in a checkpoint."""
    site = weight.sites[0]
    if (form := weight_norms.folded_forms(site.holder).get(site.attribute)) is not None:
        weight_norms.unfold(site.holder, site.attribute, *form)


def _restore_class(layer: nn.Module) -> None:
    if isinstance(layer, TrainingLayer):
        stop_following(layer)
    for name, child in list(layer._modules.items()):
        if isinstance(child, InputQuantizer):
            del layer._modules[name]
    for parameter in layer.parameters(recurse=False):
        give_policy(parameter, None)
    converted.adopt(layer, {})
    if isinstance(layer, TrainingLayer):
        _stop_rounding(layer)
    old_states.forget(layer)


def _stop_rounding(layer: TrainingLayer) -> None:
    """A user's subclass of a training layer keeps its class, with no settings."""
    layer._configure({weight: {} for weight in layer._settings})
    installing.retire(layer)


def _forget_quantizer(model: nn.Module) -> None:
    """Removes what transformers has noted of our quantizer, but not of another library's."""
    notes, config = vars(model), vars(model)["config"]
    for part in (config, config.get_text_config()):
        if _is_our_config(vars(part).get("quantization_config")):
            del part.quantization_config
    if has_our_quantizer(model):
        for name in ("hf_quantizer", "quantization_method", "is_quantized", "_weight_conversions"):
            notes.pop(name, None)


def has_our_quantizer(model: nn.Module) -> bool:
    """Says whether transformers has loaded the model through our quantizer."""
    return _is_our_config(getattr(vars(model).get("hf_quantizer"), "quantization_config", None))


def _is_our_config(config: object) -> bool:
    if isinstance(config, dict):
        return config.get("quant_method") == Native.name
    return getattr(config, "quant_method", None) == Native.name
