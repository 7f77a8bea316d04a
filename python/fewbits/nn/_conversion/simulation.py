"""Keeps weights as trainable floats, which are rounded whenever a product reads them."""

from collections.abc import Mapping, Sequence

import torch
from torch import nn

from ..._formats import Scheme
from ..._tensor import QuantizedTensor, structure
from ..._tensor.files.simulated import schemes_in
from .._layers import converted, kinds
from .._layers.policy import Sibling, Simulation
from . import installing
from .siblings import free_to_share, sharing_global_scales
from .weights import Weight, offloading_hook


def simulation_of(weight: Weight) -> Simulation | None:
    """Returns how a float weight is rounded, or None if it is packed or not simulated."""
    site = weight.sites[0]
    policy = converted.policies_of(site.holder).get(site.attribute)
    is_packed = isinstance(weight.tensor, QuantizedTensor)
    return None if policy is None or is_packed else policy.simulation


def simulated_schemes(tensors: nn.Module | Mapping[str, torch.Tensor]) -> dict[str, str]:
    """Returns the scheme of each simulated weight, by its key in the state dict."""
    return schemes_in(tensors.state_dict() if isinstance(tensors, nn.Module) else tensors)


def simulate(chosen: Sequence[tuple[Weight, Scheme]]) -> None:
    """Makes each weight's products read it rounded by its scheme."""
    group_of = sharing_global_scales(free_to_share(chosen))
    members = {weight.name: _as_sibling(weight) for weight, _ in chosen if weight.name in group_of}
    for weight, scheme in chosen:
        assert weight.kind is not None
        outline = kinds.empty(
            kinds.packing_for(weight.kind, weight.tensor, scheme), torch.float32, "meta"
        )
        others = [name for name in group_of.get(weight.name, ()) if name != weight.name]
        own = Simulation(scheme, outline.scheme, tuple(members[name] for name in others))
        policies = installing.policies_for(weight)
        for site, policy in zip(weight.sites, policies, strict=True):
            installing.retire(site.holder)
            policy.simulation = own
            if not weight.lies_like_the_first(site):
                policy.simulation = Simulation(
                    scheme, structure.permute(outline, (1, 0)).scheme, own.siblings
                )
        installing.commit(weight, policies)


def _as_sibling(weight: Weight) -> Sibling:
    site, values = weight.sites[0], weight.tensor
    if values.is_meta and (hook := offloading_hook(site.holder)) is not None:
        values = hook.weights_map[site.attribute]
    least, greatest = (0.0, 0.0) if values.is_meta else kinds.ends_of(values).tolist()
    return Sibling(site.holder._parameters, site.attribute, (least, greatest))
