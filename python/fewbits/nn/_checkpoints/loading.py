"""Loads a checkpoint into a model that exists already."""

import functools
import os
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence

import torch
from torch import nn

from ..._tensor import QuantizedTensor
from .._conversion import installing, old_states
from .._conversion.convert import check_model
from .._conversion.weights import Site, Weight, memory_of, offloading_hook, weights_of
from .._folding.snapshot import Snapshot
from .._layers import inputs
from .._layers.experts.layer import ExpertsLayer, forget_inputs
from . import folded, names, unapplied
from .reading import Checkpoint, read_checkpoint
from .state import Settings, simulated_in


def load_checkpoint(
    model: nn.Module,
    checkpoint: str | os.PathLike[str] | Mapping[str, torch.Tensor],
    device: str | int | torch.device | None = None,
) -> None:
    """Gives a model the weights of a checkpoint, packed or simulated as they are there.

    The model need not be converted. Build it under `torch.device("meta")`, and its float weights
    never exist. It keeps its dtypes and ties. A float parameter that gets floats stays the same
    object, so an optimizer goes on training it, and the model shares no memory with a dict. Norms
    that the checkpoint has folded are folded in the model too.

    Args:
        model: the model to change in place.
        checkpoint: whatever `read_checkpoint` takes, or a dict of tensors.
        device: where the weights go. By default each stays where it is, and those on the meta
            device go to the CPU.

    Example:
        >>> source = torch.nn.Linear(32, 8)
        >>> _ = fb.nn.convert(source, weights="mxfp4")
        >>> model = torch.nn.Linear(32, 8, device="meta")
        >>> fb.nn.load_checkpoint(model, source.state_dict())
        >>> print(model.weight.scheme, model.weight.device)
        mxfp4 cpu
    """
    check_model(model, "load_checkpoint")
    if any(offloading_hook(module) for module in model.modules()):
        raise ValueError("load_checkpoint: model is offloaded: load before accelerate places it")
    tensors = checkpoint if isinstance(checkpoint, Mapping) else read_checkpoint(checkpoint)
    plain = {k: names.name_without_wrappers(model, k).replace("_orig_mod.", "") for k in tensors}
    # If the checkpoint does not fit, the model must have its norms again.
    with Snapshot(model.modules(), keeps_success=True):
        _restore_float_forms(model, tensors, plain)
        folded.fold_like(model, tensors, plain)
        fill = _prepared(model, tensors, device)
    fill()


def _restore_float_forms(
    model: nn.Module, tensors: Mapping[str, torch.Tensor], plain: Mapping[str, str]
) -> None:
    state = {
        own: tensors.unread[name].outline if isinstance(tensors, Checkpoint) else tensors[name]
        for name, own in plain.items()
    }
    schemes = {plain[name]: each for name, each in simulated_in(tensors).items()}
    for name, layer in list(model.named_modules()):
        prefix = names.name_without_wrappers(model, f"{name}.".lstrip("."))
        old_states.restore(layer, prefix, state, schemes)


def _prepared(
    model: nn.Module, tensors: Mapping[str, torch.Tensor], device: str | int | torch.device | None
) -> Callable[[], None]:
    """Checks and reads everything, and returns the function that then changes the model."""
    own = {k: v for k, v in model.state_dict().items() if not k.endswith(inputs.STATE_SUFFIX)}
    weights, settings = weights_of(model), Settings.of(tensors)
    kept = unapplied.among(tensors, model)
    stored = [k for k in tensors if k not in kept and not k.endswith(inputs.STATE_SUFFIX)]
    own_names = _own_names(model, own, [*stored, *settings.names])
    stored_as, settings = {own_names[name]: name for name in stored}, settings.renamed(own_names)
    _check_fit(model, own, weights, tensors, stored_as, settings)

    def read(name: str) -> torch.Tensor:
        like, tensor = own[name], tensors[stored_as[name]].data
        place = device if device is not None else "cpu" if like.is_meta else like.device
        dtype = like.dtype if tensor.is_floating_point() else tensor.dtype
        # A tensor from a file needs no copy, unless the file gives it under another name too.
        is_shared = not isinstance(tensors, Checkpoint) or stored_as[name] in aliased
        return tensor.to(place, dtype, copy=is_shared)

    aliased = _aliased(tensors) if isinstance(tensors, Checkpoint) else set()
    loaded = {name: read(name) for name in stored_as}
    return functools.partial(_fill_model, model, own, weights, loaded, settings, kept)


def _fill_model(
    model: nn.Module,
    own: Mapping[str, torch.Tensor],
    weights: Sequence[Weight],
    loaded: dict[str, torch.Tensor],
    settings: Settings,
    kept: Mapping[str, torch.Tensor],
) -> None:
    for weight in weights:
        for index, (part, tensor) in enumerate(list(_tied_parts(weight, loaded))):
            _fill(part, tensor, is_untied=index > 0)
        for site in weight.sites:
            loaded.pop(site.label.name, None)
    # What is left is the buffers, and any state that a module keeps under other names.
    replaced = {
        name: loaded.pop(name)
        for name, tensor in list(loaded.items())
        if tensor.device != own[name].device or _is_packed(tensor) or _is_packed(own[name])
    }
    model.load_state_dict(replaced, strict=False, assign=True)
    model.load_state_dict(loaded, strict=False)
    if settings.inputs:
        # A checkpoint that has other input quantizers may be from before experts had any.
        for site in (site for weight in weights for site in weight.sites):
            if isinstance(site.holder, ExpertsLayer) and site.label.name not in settings.inputs:
                forget_inputs(site.holder, [site.attribute])
    settings.apply(model)
    unapplied.keep(model, kept)


def _is_packed(tensor: torch.Tensor) -> bool:
    return isinstance(tensor, QuantizedTensor)


def _own_names(model: nn.Module, own: Collection[str], stored: Sequence[str]) -> dict[str, str]:
    """Returns the model's name for each stored one. Either may have passed through a wrapper."""
    by_plain = {names.name_without_wrappers(model, name): name for name in own}
    return {
        name: name if name in own else by_plain.get(name.replace("_orig_mod.", ""), name)
        for name in stored
    }


def _aliased(checkpoint: Checkpoint) -> set[str]:
    """Returns the names that are only another name of an earlier tensor."""
    first = {checkpoint.tie_of(name): name for name in reversed(list(checkpoint))}
    return set(checkpoint) - set(first.values())


def _check_fit(
    model: nn.Module,
    own: Mapping[str, torch.Tensor],
    weights: Sequence[Weight],
    tensors: Mapping[str, torch.Tensor],
    stored_as: Mapping[str, str],
    settings: Settings,
) -> None:
    """Raises unless the checkpoint and the model have the same tensors, in the same shapes."""
    groups = [[site.label.name for site in weight.sites] for weight in weights]
    given = {name for group in groups if stored_as.keys() & group for name in group}
    faults = {
        "the checkpoint lacks": [k for k in own if k not in stored_as and k not in given],
        "the model lacks": [name for name in stored_as if name not in own],
        "the model has no layer that can be quantized as the checkpoint has": (
            settings.without_a_place(model)
        ),
        "no checkpoint holds these buffers, so make them off the meta device:": [
            name for name, buffer in model.named_buffers() if buffer.is_meta and name not in own
        ],
    }
    for fault, found in faults.items():
        if found:
            more = f" and {len(found) - 3} more" * (len(found) > 3)
            raise ValueError(f"load_checkpoint: {fault} {', '.join(map(repr, found[:3]))}{more}")
    for name, stored in stored_as.items():
        outline = (
            tensors.unread[stored].outline if isinstance(tensors, Checkpoint) else tensors[stored]
        )
        is_sized = not nn.parameter.is_lazy(own[name]) and not name.endswith("_extra_state")
        if is_sized and outline.shape != own[name].shape:
            raise ValueError(
                f"load_checkpoint: {name!r} has the shape {list(outline.shape)} in the "
                f"checkpoint, but {list(own[name].shape)} in the model"
            )


def _tied_parts(
    weight: Weight, loaded: Mapping[str, torch.Tensor]
) -> Iterator[tuple[Weight, torch.Tensor]]:
    """Yields the names that stay tied, with their values. The checkpoint may have them differ."""
    given = [site for site in weight.sites if site.label.name in loaded]
    if not given:
        return

    def upright(site: Site) -> torch.Tensor:
        source = site if site.label.name in loaded else given[0]
        tensor = loaded[source.label.name]
        return tensor if weight.lies_like_the_first(source) else tensor.t()

    remaining = weight.sites
    while remaining:
        first = upright(remaining[0])
        same = [site is remaining[0] or _are_same(upright(site), first) for site in remaining]
        part = [site for site, is_same in zip(remaining, same, strict=True) if is_same]
        yield Weight(part), first if weight.lies_like_the_first(part[0]) else first.t()
        remaining = [site for site, is_same in zip(remaining, same, strict=True) if not is_same]


def _fill(weight: Weight, tensor: torch.Tensor, is_untied: bool) -> None:
    """Gives a weight its new values, in the parameter that it has if that can hold them."""
    old, is_packed = weight.tensor, _is_packed(tensor)
    if isinstance(tensor, QuantizedTensor) and all(site.kind is not None for site in weight.sites):
        installing.install(weight, tensor)
    elif is_packed or is_untied or old.is_meta or _is_packed(old):
        weight.replace(tensor, old.requires_grad and not is_packed)
    elif nn.parameter.is_lazy(old):
        old.materialize(tensor.shape, tensor.device)
        old.data.copy_(tensor)
    elif old.device == tensor.device:
        with torch.no_grad():
            old.copy_(tensor)
    else:
        for site in weight.sites:
            site.tensor.data = tensor if weight.lies_like_the_first(site) else tensor.t()


def _are_same(a: torch.Tensor, b: torch.Tensor) -> bool:
    if memory_of(a) == memory_of(b):
        return True
    if isinstance(a, QuantizedTensor) and isinstance(b, QuantizedTensor):
        pairs = zip(a._own_buffers, b._own_buffers, strict=True)
        return a._packing == b._packing and all(
            x is y or (x is not None and y is not None and x.equal(y)) for x, y in pairs
        )
    return not _is_packed(a) and not _is_packed(b) and a.equal(b)
