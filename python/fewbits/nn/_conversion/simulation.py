"""Weights that stay trainable floats, and are rounded whenever a product reads them."""

from collections.abc import Mapping, Sequence

import torch
from torch import nn

from ..._schemes import Scheme
from ..._tensor import QuantizedTensor
from . import installing, kinds, layers
from .policy import Sibling, Simulation
from .siblings import sibling_groups
from .weights import Weight


def simulation_of(weight: Weight) -> Simulation | None:
    site = weight.sites[0]
    policy = layers.policies_of(site.holder).get(site.attribute)
    is_packed = isinstance(weight.tensor, QuantizedTensor)
    return None if policy is None or is_packed else policy.simulation


def simulated_schemes(tensors: nn.Module | Mapping[str, torch.Tensor]) -> dict[str, str]:
    """Returns the scheme of each simulated weight, by its key in the state dict.

    A state dict has them in its metadata, which `torch.save` keeps.
    """
    state = tensors.state_dict() if isinstance(tensors, nn.Module) else tensors
    found = {
        f"{layer}.{key}".removeprefix("."): scheme
        for layer, metadata in getattr(state, "_metadata", {}).items()
        for key, scheme in metadata.get(layers.SIMULATED, {}).items()
    }
    return {key: scheme for key, scheme in found.items() if key in state}


def sharing_global_scales(chosen: Sequence[tuple[Weight, Scheme]]) -> list[list[int]]:
    """Returns the groups of indices in `chosen` whose weights get one global scale."""
    groups = []
    for scheme in dict.fromkeys(scheme for _, scheme in chosen if scheme.global_scale):
        index_of = {w.sites[0].label.name: at for at, (w, s) in enumerate(chosen) if s == scheme}
        groups += [[index_of[name] for name in names] for names in sibling_groups(index_of)]
    return groups


def simulate(chosen: Sequence[tuple[Weight, Scheme]]) -> None:
    """Makes each weight's products read it rounded by its scheme."""
    siblings: dict[int, tuple[Sibling, ...]] = {}
    for group in sharing_global_scales(chosen):
        members = {at: _as_sibling(chosen[at][0]) for at in group}
        siblings |= {at: tuple(members[other] for other in group if other != at) for at in group}
    for at, (weight, scheme) in enumerate(chosen):
        assert weight.kind is not None
        outline = kinds.empty(
            kinds.packing_for(weight.kind, weight.tensor, scheme), torch.float32, "meta"
        )
        own = Simulation(scheme, outline.scheme, siblings.get(at, ()))
        policies = installing.policies_for(weight)
        for site, policy in zip(weight.sites, policies, strict=True):
            installing.retire(site.holder)
            policy.simulation = own
            if not weight.lies_like_the_first(site):
                policy.simulation = Simulation(scheme, outline.mT.scheme, own.siblings)
        installing.commit(weight, policies)


def _as_sibling(weight: Weight) -> Sibling:
    least, greatest = (0.0, 0.0) if weight.tensor.is_meta else kinds.ends_of(weight.tensor).tolist()
    site = weight.sites[0]
    return Sibling(site.holder._parameters, site.attribute, (least, greatest))
