"""Opens the states of models that were converted with format version 1.

That conversion left transposed convolutions and weights with a weight norm in floats. Such a layer
remembers its float form, and takes it again when it is given a state that has it.
"""

import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from ..._tensor import QuantizedTensor, simulated
from .._layers import converted, inputs
from .._layers.kinds import Kind
from .._layers.weight_tensor import give_policy
from . import weight_norms
from .repacking import floats_of
from .weights import Weight

# Under this attribute, a layer has the float form of each such weight: whether it was trainable,
# and its weight norm's axis and parts, if it had one.
_FORMS = "_float_forms"
# Layers that shared a packed weight get the same floats.
_floats = WeakIdKeyDictionary()


def remember(weight: Weight) -> None:
    """Notes the form of a weight that is about to be converted, if version 1 left it alone."""
    if not any(site.norm or site.kind is Kind.TRANSPOSED_CONVOLUTION for site in weight.sites):
        return
    for site in weight.sites:
        if _FORMS not in vars(site.holder):
            site.holder.register_load_state_dict_pre_hook(_before_loading)
        form = site.tensor.requires_grad, site.norm and (site.norm.axis, site.norm.parts)
        vars(site.holder)[_FORMS] = vars(site.holder).get(_FORMS, {}) | {site.attribute: form}


def restore(
    layer: nn.Module, prefix: str, state: Mapping[str, torch.Tensor], schemes: Mapping[str, str]
) -> None:
    """Gives the layer its float form, if `state` has that. `schemes` names its simulated keys."""
    if prefix + inputs.STATE_SUFFIX in state or not converted.can_change_class(layer):
        return
    for attribute, (is_trained, norm) in vars(layer).get(_FORMS, {}).items():
        key, weight = prefix + attribute, layer._parameters.get(attribute)
        if norm is not None:
            if weight is not None and all(prefix + part in state for part in norm[1]):
                _unconvert(layer, attribute, weight, is_trained)
                weight_norms.unfold(layer, attribute, *norm)
        elif weight is not None and key in state and key not in schemes:
            policy = converted.policies_of(layer).get(attribute)
            if isinstance(state[key], QuantizedTensor):
                continue
            if policy is not None and policy.simulation is not None:
                warnings.warn(
                    f"the state does not say that {key!r} was simulated, so it no longer is: to "
                    "simulate it, call fewbits.nn.convert after loading",
                    stacklevel=2,
                )
            _unconvert(layer, attribute, weight, is_trained)


def forget(layer: nn.Module) -> None:
    """Undoes `remember`, for a layer that has floats again."""
    vars(layer).pop(_FORMS, None)
    hooks = layer._load_state_dict_pre_hooks
    for key in [k for k, hook in hooks.items() if getattr(hook, "hook", None) is _before_loading]:
        del hooks[key]


def _before_loading(
    layer: nn.Module, state: dict[str, torch.Tensor], prefix: str, metadata: Any, *_: object
) -> None:
    """Pickles of converted models name this function."""
    for attribute, (_trained, norm) in vars(layer)[_FORMS].items():
        # Torch's parametrization also takes its parts under the names that the older hook has.
        old = [f"{prefix}{attribute}_{letter}" for letter in "gv"]
        if norm is not None and all(key in state for key in old):
            for key, part in zip(old, norm[1], strict=True):
                state[prefix + part] = state.pop(key)
    schemes = {prefix + key: each for key, each in simulated.of_layer(metadata).items()}
    restore(layer, prefix, state, schemes)


def _unconvert(layer: nn.Module, attribute: str, weight: nn.Parameter, is_trained: bool) -> None:
    policies = dict(converted.policies_of(layer))
    policy = policies.pop(attribute, None)
    if isinstance(weight, QuantizedTensor):
        if weight not in _floats:
            with torch.inference_mode(weight.is_inference()):
                _floats[weight] = nn.Parameter(floats_of(weight, policy=policy), is_trained)
        layer._parameters[attribute] = _floats[weight]
    else:
        give_policy(weight, None)
    layer._modules.pop(inputs.CHILD, None)
    converted.adopt(layer, policies)
