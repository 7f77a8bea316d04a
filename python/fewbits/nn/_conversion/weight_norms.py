"""Finds a layer's weight norms, of both of torch's kinds, and replaces one with its weight."""

from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.utils import parametrize
from torch.nn.utils.parametrizations import _WeightNorm as Parametrization
from torch.nn.utils.weight_norm import WeightNorm as Hook

# A layer with this attribute no longer has the parameters that its model's code gives it.
# It holds the axis and the parts of each norm that was folded, by the name of its weight.
_MARK = "_had_weight_norm"


class WeightNorm(NamedTuple):
    """Computes `attribute` of a layer from a magnitude and a direction.

    Attributes:
        hook: the key of its forward pre-hook, or None if it is a parametrization.
    """

    layer: nn.Module
    attribute: str
    hook: int | None

    @property
    def parts(self) -> tuple[str, str]:
        """Returns the names of the magnitude and the direction, within the layer."""
        if self.hook is not None:
            return f"{self.attribute}_g", f"{self.attribute}_v"
        holder = f"parametrizations.{self.attribute}"
        return f"{holder}.original0", f"{holder}.original1"

    @property
    def direction(self) -> nn.Parameter:
        """Returns the parameter that has the weight's shape."""
        return self.layer.get_parameter(self.parts[1])

    @property
    def axis(self) -> int:
        """Returns the axis whose indices each have a magnitude, or -1 if there is only one."""
        if self.hook is None:
            norm: Any = self.layer.get_submodule(f"parametrizations.{self.attribute}.0")
        else:
            norm = self.layer._forward_pre_hooks[self.hook]
        return norm.dim

    def weight(self) -> torch.Tensor:
        with torch.no_grad():
            if self.hook is None:
                return self.layer.get_submodule(f"parametrizations.{self.attribute}")()
            # The layer's own attribute is stale from a load or a step until the next call.
            hook = self.layer._forward_pre_hooks[self.hook]
            assert isinstance(hook, Hook)
            return hook.compute_weight(self.layer)

    def fold(self) -> None:
        """Gives the layer a plain parameter in place of the two parts."""
        layer, form = self.layer, (self.axis, self.parts)
        is_trained = any(layer.get_parameter(name).requires_grad for name in self.parts)
        with torch.inference_mode(self.direction.is_inference()):
            weight = nn.Parameter(self.weight(), is_trained)
        if self.hook is None:
            _remove_parametrization(layer, self.attribute)
        else:
            del layer._forward_pre_hooks[self.hook]
            vars(layer).pop(self.attribute, None)
            for name in self.parts:
                del layer._parameters[name]
        setattr(layer, self.attribute, weight)
        vars(layer)[_MARK] = folded_forms(layer) | {self.attribute: form}


def weight_norms_of(layer: nn.Module) -> list[WeightNorm]:
    """Returns the layer's own. One that is pruned, or has another parametrization, is left out."""
    found = [
        WeightNorm(layer, hook.name, key)
        for key, hook in layer._forward_pre_hooks.items()
        if isinstance(hook, Hook)
    ]
    if parametrize.is_parametrized(layer):
        found += [
            WeightNorm(layer, attribute, None)
            for attribute, steps in layer.get_submodule("parametrizations").named_children()
            if [type(step) for step in steps.children()] == [Parametrization]
        ]
    held = dict(layer.named_parameters(remove_duplicate=False)) if found else {}
    return [norm for norm in found if all(name in held for name in norm.parts)]


def unfold(layer: nn.Module, attribute: str, axis: int, parts: tuple[str, str]) -> None:
    """Gives a plain parameter a weight norm again, of the kind whose parts have these names."""
    vars(layer).pop(_MARK, None)
    norm = Parametrization(axis)
    if parts[0].startswith("parametrizations."):
        # Torch's own function adds a hook for loading, which it cannot do during a load.
        parametrize.register_parametrization(layer, attribute, norm, unsafe=True)
        return
    weight, hook = layer.get_parameter(attribute), Hook(attribute, axis)
    del layer._parameters[attribute]
    for name, values in zip(parts, norm.right_inverse(weight.detach()), strict=True):
        layer.register_parameter(name, nn.Parameter(values, weight.requires_grad))
    setattr(layer, attribute, weight.detach())
    layer.register_forward_pre_hook(hook)


def folded_forms(layer: nn.Module) -> dict[str, tuple[int, tuple[str, str]]]:
    """Returns what `unfold` needs for each weight. An older pickle has only the mark."""
    forms = vars(layer).get(_MARK)
    return forms if isinstance(forms, dict) else {}


def had_weight_norm(layer: nn.Module) -> bool:
    return _MARK in vars(layer)


def _remove_parametrization(layer: nn.Module, attribute: str) -> None:
    """torch's own function edits the layer's class, which breaks every deep copy of the layer."""
    kind, lists = type(layer), layer.get_submodule("parametrizations")._modules
    del lists[attribute]
    if lists:
        members = {name: value for name, value in vars(kind).items() if name != attribute}
        layer.__class__ = type(kind.__name__, kind.__bases__, members)
        return
    del layer._modules["parametrizations"]
    layer.__class__ = kind.__bases__[0]
    # This hook renames the parts in old files, and would stop the layer from being pickled.
    hooks = layer._load_state_dict_pre_hooks
    for key, wrapper in list(hooks.items()):
        if getattr(getattr(wrapper, "hook", None), "__name__", "") == "_weight_norm_compat_hook":
            del hooks[key]
