"""What a converted layer of experts adds to its class: it picks the way that a call takes."""

import warnings
import weakref
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch import nn

from ...._runtime import is_compiling, needs_dispatcher
from ...._tensor import QuantizedTensor, is_dtensor
from .. import inputs
from ..attributes import stored
from ..compiled import packed_weight, parts_property
from ..policy import Policy
from ..weight_tensor import unwrapped
from . import interface
from .forward import Parts, Stage, Update, composed, fused
from .gates import Gate, gate_of
from .projection import Projection
from .routing import Routing

# A call may bring the updates of adapters, by the names of their weights.
Updates = Mapping[str, Sequence[Update]]

# These are kept outside the layers, which a call must not change.
_gates: weakref.WeakKeyDictionary[nn.Module, Gate | None] = weakref.WeakKeyDictionary()


class ExpertsLayer(nn.Module):
    """It comes before `ConvertedLayer` among the bases of a class."""

    # This runs transformers' forward, under which the weights still follow their policies.
    _chosen_forward: ClassVar[Callable[..., torch.Tensor]]
    _default_names: ClassVar[tuple[str | None, ...]]
    _policies: dict[str, Policy]
    _parts_of_gate_up_proj = parts_property("gate_up_proj")
    _parts_of_up_proj = parts_property("up_proj")
    _parts_of_down_proj = parts_property("down_proj")

    def forward(
        self: Any, *args: torch.Tensor, updates: Updates | None = None, **kwargs: torch.Tensor
    ) -> torch.Tensor:
        name = self.config._experts_implementation
        if name in self._default_names or updates:
            return _forward(self, updates, *args, **kwargs)
        policies = self._policies.values()
        if any(policy.observer is not None for policy in policies):
            return _forward(self, None, *args, **kwargs)
        if name not in interface.INTERCEPTED and any(policy.inputs for policy in policies):
            raise ValueError(
                f"the experts implementation {name!r} would not quantize the inputs of these "
                f"experts: call model.set_experts_implementation({self._default_names[1]!r})"
            )
        return self._chosen_forward(*args, **kwargs)

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        # The gate may have read this attribute when it was traced.
        _gates.pop(self, None)

    def _load_from_state_dict(self: Any, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        names = [name for name in interface.weight_names(self) if prefix + name in state]
        forget_inputs(self, [k for k in names if inputs.state_name(prefix + k) not in state])
        super()._load_from_state_dict(state, prefix, *rest)


def members_of_class(chosen_forward: Callable[..., torch.Tensor]) -> dict[str, object]:
    """Returns what a class that derives from `ExpertsLayer` must define."""
    return {"_chosen_forward": chosen_forward, "_default_names": interface.default_names()}


def is_packed_experts(layer: nn.Module, base: type[nn.Module]) -> bool:
    """Says whether a layer of that class needs `ExpertsLayer`, even if it has no policy."""
    weights = layer._parameters.values()
    return interface.is_followed_by(base) and any(isinstance(w, QuantizedTensor) for w in weights)


def forget_inputs(layer: nn.Module, attributes: Collection[str]) -> None:
    """Removes these weights' input quantizers, as a state from before experts had any asks."""
    for attribute in attributes:
        if inputs.quantizer_of(layer, attribute) is not None:
            delattr(layer, inputs.child_of(attribute))
            warnings.warn(
                "the state has no input quantizers for experts, so their inputs are floats again: "
                "to quantize them, call fewbits.nn.convert with activations= after loading",
                stacklevel=2,
            )


def _forward(
    layer: Any,
    updates: Updates | None,
    hidden_states: torch.Tensor,
    top_k_index: torch.Tensor,
    top_k_weights: torch.Tensor,
) -> torch.Tensor:
    x, weights = hidden_states, top_k_weights
    check_shapes(x, top_k_index, weights)
    first, second = interface.weight_names(layer)
    up, down = _stage(layer, first), _stage(layer, second)
    if up is None or down is None:
        return layer._chosen_forward(x, top_k_index, weights)
    if updates:
        up = up._replace(updates=updates.get(first, ()))
        down = down._replace(updates=updates.get(second, ()))
    parts, routing = _parts(layer, up, down), Routing.of(top_k_index)
    if updates or needs_dispatcher(x, weights, *_floats(up.projection), *_floats(down.projection)):
        return composed(parts, x, routing, weights)
    return fused(parts, _gate(layer), x, routing, weights)


def check_shapes(x: torch.Tensor, top_k_index: torch.Tensor, weights: torch.Tensor) -> None:
    if x.dim() != 2 or top_k_index.shape != weights.shape or weights.shape[:-1] != x.shape[:1]:
        raise ValueError(
            f"experts: hidden_states has the shape {tuple(x.shape)}, top_k_index has "
            f"{tuple(top_k_index.shape)} and top_k_weights has {tuple(weights.shape)}, but they "
            "must be (tokens, features), and twice (tokens, experts of each)"
        )


def _parts(layer: Any, up: Stage, down: Stage) -> Parts:
    return Parts(
        layer.num_experts,
        up,
        down,
        interface.activation(layer),
        layer._apply_post_expert_norm if interface.has_norm(layer) else None,
    )


def _stage(layer: Any, name: str) -> Stage | None:
    """Returns None for a sharded weight, whose product only torch can split."""
    weight: Any = packed_weight(layer, name) if is_compiling() else None
    policy, weight = layer._policies.get(name), stored(layer, name) if weight is None else weight
    bias = getattr(layer, f"{name}_bias") if layer.has_bias else None
    is_packed = type(weight) is QuantizedTensor
    if not is_packed:
        if is_dtensor(weight):
            return None
        weight = weight if policy is None else policy.operand(unwrapped(weight))
    if policy is not None and is_packed and policy.observer is None:
        return Stage(Projection(weight, bias, layer.is_transposed, policy.inputs), None)
    return Stage(Projection(weight, bias, layer.is_transposed, None), policy)


def _floats(projection: Projection) -> tuple[torch.Tensor | None, ...]:
    weight, bias = projection.weight, projection.bias
    return (bias,) if type(weight) is QuantizedTensor else (weight, bias)


def _gate(layer: Any) -> Gate | None:
    """Returns None if the layer's own function must run, as it must for a child with hooks."""
    for child in layer._modules.values():
        if child is not None and (child._forward_hooks or child._forward_pre_hooks):
            return None
    if layer not in _gates:
        _gates[layer] = gate_of(layer)
    return _gates[layer]
