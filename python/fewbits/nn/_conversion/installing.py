"""Puts packed weights, input quantizers and policies into a model's layers."""

from collections.abc import Sequence

import torch
from torch import nn

from ..._formats import Scheme, scheme as parse
from ..._tensor import QuantizedTensor, is_packed
from .._layers import converted, inputs
from .._layers.policy import Policy
from .._layers.training_weights import stop_following
from .._layers.weight_tensor import give_policy
from .._training.layers import TrainingLayer
from .weights import Weight, weights_of


def policies_for(weight: Weight) -> list[Policy]:
    """Returns each site's policy. A new one takes effect only when `commit` is given it."""
    found: dict[tuple[nn.Module, str], Policy] = {}
    for site in weight.sites:
        assert site.kind is not None
        own = converted.policies_of(site.holder).get(site.attribute)
        found.setdefault((site.holder, site.attribute), own or Policy(site.kind, site.tensor))
    return [found[site.holder, site.attribute] for site in weight.sites]


def commit(weight: Weight, policies: Sequence[Policy]) -> None:
    """Gives the layers of a weight their policies, or takes them away if none has work to do."""
    for site, policy in zip(weight.sites, policies, strict=True):
        if isinstance(site.tensor, QuantizedTensor):
            site.tensor._layer_name = site.name
        if is_packed(site.tensor):
            policy.simulation = None
        policy.inputs = site.quantizer
        give_policy(site.tensor, None)
    # A tied layer with nothing to do still needs a policy, or it would follow the other's.
    is_needed = any(policy.is_active for policy in policies)
    for site, policy in zip(weight.sites, policies, strict=True):
        others = {
            k: v for k, v in converted.policies_of(site.holder).items() if k != site.attribute
        }
        converted.adopt(site.holder, others | ({site.attribute: policy} if is_needed else {}))


def install(weight: Weight, packed: torch.Tensor) -> None:
    """Replaces a weight with a packed one, under all its names."""
    policies = policies_for(weight)
    for site in weight.sites:
        give_policy(site.tensor, None)
        retire(site.holder)
    weight.replace(packed)
    commit(weight, policies)


def attach_input(
    layer: nn.Module, scheme: Scheme, attribute: str = "weight"
) -> inputs.InputQuantizer:
    """Gives a weight an input quantizer. One that has this scheme already keeps its scales."""
    if isinstance(layer, TrainingLayer):
        layer._forget("activations")
    quantizer = inputs.quantizer_of(layer, attribute)
    if quantizer is None:
        quantizer = inputs.InputQuantizer(scheme).train(layer.training)
        layer.add_module(inputs.child_of(attribute), quantizer)
    elif quantizer.scheme != scheme:
        quantizer.configure(scheme, {})
    return quantizer


def retire(layer: nn.Module) -> None:
    """Stops a training layer from rounding its own weight, since conversion does that now."""
    if not isinstance(layer, TrainingLayer):
        return
    check_can_retire(layer, f"a {type(layer).__name__}")
    stop_following(layer)
    layer._forget("weights")
    if (plain_class := layer._plain_class()) is None:
        return
    schemes = {name: each.keywords["activations"] for name, each in layer._settings.items()}
    layer._become(plain_class)
    for attribute, scheme in schemes.items():
        if isinstance(scheme, str):
            attach_input(layer, parse(scheme), attribute)


def check_can_retire(layer: TrainingLayer, name: str, keeps_inputs: bool = True) -> None:
    """Only our Linear and Conv2d can stay training layers once they are converted for inference."""
    if layer._float_class is not None and (setting := layer._lasting_setting(keeps_inputs)):
        raise ValueError(
            f"{name} trains with a value of {setting} that it could not keep for inference: set "
            f"the layer's {setting} to None first"
        )


def settle(model: nn.Module) -> None:
    """Finishes a model whose weights or input quantizers were put in by other means."""
    for weight in weights_of(model):
        if any(site.kind is None for site in weight.sites):
            continue
        has_codes = isinstance(weight.tensor, QuantizedTensor)
        for site in weight.sites if has_codes else ():
            retire(site.holder)
        if has_codes or any(converted.policies_of(s.holder) or s.quantizer for s in weight.sites):
            commit(weight, policies_for(weight))
    forbid_nested_tensors(model)


def forbid_nested_tensors(model: nn.Module) -> None:
    """Stops torch's encoders from giving converted layers a nested tensor.

    An encoder looks only at its first layer before it decides to use one.
    """
    for encoder in model.modules():
        if isinstance(encoder, nn.TransformerEncoder) and any(map(is_converted, encoder.modules())):
            encoder.use_nested_tensor = False


def is_converted(layer: nn.Module) -> bool:
    """Says whether the layer itself has a packed weight, a simulated one or an input quantizer."""
    return any(isinstance(p, QuantizedTensor) for p in layer._parameters.values()) or any(
        policy.simulation or policy.inputs for policy in converted.policies_of(layer).values()
    )
