"""load_checkpoint."""

import os
from collections.abc import Mapping, Sequence

import torch
from torch import nn

from ..._tensor import QuantizedTensor
from .._conversion import inputs, installing
from .._conversion.convert import check_model
from .._conversion.weights import Weight, memory_of, weights_of
from .reading import Checkpoint, read_checkpoint


def load_checkpoint(
    model: nn.Module,
    checkpoint: str | os.PathLike[str] | Mapping[str, torch.Tensor],
    device: str | int | torch.device | None = None,
) -> None:
    """Gives a model the weights of a checkpoint, packed as they are there, and their activations.

    The model need not be converted. Build it under `torch.device("meta")`, and its float weights
    never exist. It keeps its dtypes and ties.

    Args:
        checkpoint: whatever `read_checkpoint` takes, or a dict of tensors.
        device: by default each weight's own, or the CPU for those on the meta device.
    """
    check_model(model, "load_checkpoint")
    tensors = checkpoint if isinstance(checkpoint, Mapping) else read_checkpoint(checkpoint)
    own = {k: v for k, v in model.state_dict().items() if not k.endswith(inputs.STATE_SUFFIX)}
    weights = weights_of(model)
    states = _input_states(model, tensors)
    _check_fit(model, own, weights, tensors, states)

    def placed(name: str) -> torch.Tensor:
        like, tensor = own[name], tensors[name]
        place = device if device is not None else "cpu" if like.is_meta else like.device
        return tensor.to(place, like.dtype if tensor.is_floating_point() else tensor.dtype)

    # Everything is read before anything is changed.
    loaded = {name: placed(name) for name in own if name in tensors}
    for weight in weights:
        _keep_ties(weight, loaded)
    model.load_state_dict(loaded, strict=False, assign=True)
    for layer, state in states.values():
        attach_input(layer, state)
    settle(model)


def attach_input(layer: nn.Module, state: torch.Tensor) -> None:
    scheme, static = inputs.parse_state(state)
    installing.attach_input(layer, scheme).configure(scheme, static)


def settle(model: nn.Module) -> None:
    installing.settle(model)


def _input_states(
    model: nn.Module, tensors: Mapping[str, torch.Tensor]
) -> dict[str, tuple[nn.Module, torch.Tensor]]:
    layers = dict(model.named_modules(remove_duplicate=False))
    states = {}
    for name in (name for name in tensors if name.endswith(inputs.STATE_SUFFIX)):
        layer = layers.get(name.removesuffix(inputs.STATE_SUFFIX).removesuffix("."))
        if layer is not None and "weight" in layer._parameters:
            inputs.parse_state(state := tensors[name])
            states[name] = layer, state
    return states


def _check_fit(
    model: nn.Module,
    own: Mapping[str, torch.Tensor],
    weights: Sequence[Weight],
    tensors: Mapping[str, torch.Tensor],
    states: Mapping[str, object],
) -> None:
    groups = [[site.label.name for site in weight.sites] for weight in weights]
    given = {name for names in groups if any(name in tensors for name in names) for name in names}
    faults = {
        "the checkpoint lacks": [name for name in own if name not in tensors and name not in given],
        "the model lacks": [name for name in tensors if name not in own and name not in states],
        "no checkpoint holds these buffers, so make them off the meta device:": [
            name for name, buffer in model.named_buffers() if buffer.is_meta and name not in own
        ],
    }
    for fault, names in faults.items():
        if names:
            more = f" and {len(names) - 3} more" * (len(names) > 3)
            raise ValueError(f"load_checkpoint: {fault} {', '.join(map(repr, names[:3]))}{more}")
    for name, _ in (*model.named_parameters(), *model.named_buffers()):
        if name in own and name in tensors:
            found = (
                tensors.unread[name].outline if isinstance(tensors, Checkpoint) else tensors[name]
            )
            if found.shape != own[name].shape:
                raise ValueError(
                    f"load_checkpoint: {name!r} has the shape {list(found.shape)} in the "
                    f"checkpoint, but {list(own[name].shape)} in the model"
                )


def _keep_ties(weight: Weight, loaded: dict[str, torch.Tensor]) -> None:
    """Names that the model ties share one parameter, unless the checkpoint has them differ."""
    given = [site for site in weight.sites if site.label.name in loaded]
    if not given:
        return
    first = loaded[given[0].label.name]
    shared = nn.Parameter(first, requires_grad=False)
    for site in weight.sites:
        is_alike = weight.lies_like_the_first(site) == weight.lies_like_the_first(given[0])
        found = loaded.get(site.label.name)
        if found is None or _are_same(found if is_alike else found.t(), first):
            loaded[site.label.name] = shared if is_alike else first.t()


def _are_same(a: torch.Tensor, b: torch.Tensor) -> bool:
    if memory_of(a) == memory_of(b):
        return True
    if isinstance(a, QuantizedTensor) and isinstance(b, QuantizedTensor):
        pairs = zip(a._buffers, b._buffers, strict=True)
        return a._packing == b._packing and all(x is None or x.equal(y) for x, y in pairs)  # type: ignore[arg-type]
    return not isinstance(a, QuantizedTensor) and not isinstance(b, QuantizedTensor) and a.equal(b)
