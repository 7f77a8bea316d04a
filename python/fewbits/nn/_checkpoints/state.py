"""Saves and restores what a model has besides its weights: input quantizers and simulations."""

import functools
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import nn

from ..._formats import Scheme, scheme as parse
from .._conversion import installing, old_pickles, simulation
from .._conversion.weights import Weight, offloading_hook, weights_of
from .._layers import inputs
from . import names, unapplied
from .reading import Checkpoint


def simulated_in(tensors: Mapping[str, torch.Tensor]) -> dict[str, str]:
    """Returns the scheme of each simulated weight, by its name."""
    if isinstance(tensors, Checkpoint):
        return tensors.simulated
    return simulation.simulated_schemes(tensors)


class Settings(NamedTuple):
    """A checkpoint's input quantizers and simulated schemes, each by the name of its weight."""

    inputs: dict[str, tuple[Scheme, dict[str, float]]]
    simulated: dict[str, Scheme]

    @classmethod
    def of(cls, tensors: Mapping[str, torch.Tensor]) -> "Settings":
        return cls(
            {
                inputs.weight_name(name): inputs.parse_state(tensors[name])
                for name in tensors
                if name.endswith(inputs.STATE_SUFFIX)
            },
            {name: parse(scheme) for name, scheme in simulated_in(tensors).items()},
        )

    @property
    def names(self) -> list[str]:
        return [*self.inputs, *self.simulated]

    def renamed(self, own_names: Mapping[str, str]) -> "Settings":
        """Returns those that have a name in `own_names`, under that name."""
        return Settings(
            {own_names[k]: v for k, v in self.inputs.items() if k in own_names},
            {own_names[k]: v for k, v in self.simulated.items() if k in own_names},
        )

    def without_a_place(self, model: nn.Module) -> list[str]:
        """Returns the names of the settings that no layer of the model can take."""
        sites = {s.label.name: s for weight in weights_of(model) for s in weight.sites}
        layers = dict(model.named_modules(remove_duplicate=False))
        # A layer that was pruned after its conversion has its settings, but no such parameter.
        has_inputs = {
            f"{k}.weight".removeprefix(".") for k, v in layers.items() if inputs.quantizer_of(v)
        }
        has_inputs |= {name for name, site in sites.items() if site.shows_its_input}
        already = simulation.simulated_schemes(model)
        return [name for name in self.inputs if name not in has_inputs] + [
            name
            for name, scheme in self.simulated.items()
            if already.get(name) != str(scheme) and (name not in sites or sites[name].kind is None)
        ]

    def apply(self, model: nn.Module) -> None:
        """Gives the model's layers these settings, and the classes that their weights call for."""
        chosen: list[tuple[Weight, Scheme]] = []
        for weight in weights_of(model):
            found = (self.simulated.get(site.label.name) for site in weight.sites)
            if weight.kind is not None and (scheme := next(filter(None, found), None)):
                chosen.append((weight, scheme))
        simulation.simulate(chosen)
        for name, (scheme, static) in self.inputs.items():
            layer, _, attribute = name.rpartition(".")
            installing.attach_input(model.get_submodule(layer), scheme, attribute).configure(
                scheme, static
            )
        installing.settle(model)


def state_of(
    model: nn.Module, state: Mapping[str, torch.Tensor] | None = None
) -> tuple[dict[str, torch.Tensor], dict[str, str]]:
    """Returns the tensors to save and the simulated schemes, named as if nothing were wrapped.

    Args:
        state: stands in for the model's own state dict.
    """
    old_pickles.migrate(model)
    tensors = {**(model.state_dict() if state is None else state), **unapplied.kept_by(model)}
    fetched: dict[int, torch.Tensor] = {}
    for layer, module in model.named_modules(remove_duplicate=False):
        if (hook := offloading_hook(module)) is None:
            continue
        for attribute, held in (module._parameters | module._buffers).items():
            name = f"{layer}.{attribute}".removeprefix(".")
            if name in tensors and tensors[name].is_meta:
                tensors[name] = fetched.setdefault(id(held), hook.weights_map[attribute]).data
    plain = functools.partial(names.name_without_wrappers, model)
    simulated = simulation.simulated_schemes(model)
    return (
        {plain(name): tensor for name, tensor in tensors.items()},
        {plain(name): scheme for name, scheme in simulated.items() if name in tensors},
    )
