"""Folds a model's norms in place."""

import collections
from collections.abc import Iterator, Mapping

import torch
from torch import nn

from .._calibration.batches import Batch
from .._conversion.convert import check_model
from .._conversion.summary import Summary
from .._conversion.weights import (
    CONVOLUTIONS,
    TRANSPOSED_CONVOLUTIONS,
    bytes_of,
    memory_of,
    weights_of,
)
from .._layers.converted import ConvertedLayer
from .._layers.kinds import Unsuitable
from .._training.layers import TrainingLayer
from . import batch_norms
from .flow import INPUT, PRODUCT, Flow, Port
from .snapshot import Snapshot
from .tracing import flow_of, zero_bias

LAYERS = (nn.Linear, *CONVOLUTIONS, *TRANSPOSED_CONVOLUTIONS)


def fold(model: nn.Module, example: Batch | None = None) -> Summary:
    """Folds weight norms and batch norms into their convolutions and linear layers, in place.

    The model computes what it did in evaluation mode, but for rounding. A batch norm is folded only
    if all its inputs come straight from layers whose results nothing else reads. That is found by
    following each module's `forward` along all its paths, which needs no input.

    Args:
        model: any module. Call `eval()` on it first, and `convert` afterwards.
        example: an input, as a tensor, a tuple of arguments or a dict of keywords. The model is run
            on it once, which shows what any `forward` that cannot be followed does.

    Returns:
        A summary of the norms that were folded, those that were left, and why.

    Example:
        >>> model = torch.nn.Sequential(torch.nn.Conv2d(3, 8, 3), torch.nn.BatchNorm2d(8)).eval()
        >>> fb.nn.fold(model).folded
        {'1': 'batch norm'}
    """
    check_model(model, "fold")
    if not isinstance(example, torch.Tensor | tuple | list | Mapping | None):
        raise TypeError(
            "fold: example must be a tensor, a tuple of arguments or a dict of keywords, not "
            f"{type(example).__name__}"
        )
    summary = Summary(bytes_before=bytes_of(model))
    # The example may fail, and the model must then be as it was.
    with Snapshot(model.modules(), keeps_success=True):
        _fold_weight_norms(model, summary)
        chosen = list(_choose(model, example, summary))
    for norm, found, layers in chosen:
        for layer in layers:
            if layer._parameters["bias"] is None:
                layer.bias = zero_bias(layer)
            # New memory leaves alone a state dict that the caller has kept.
            for name, values in _absorbed(layer, found).items():
                layer.get_parameter(name).data = values
        batch_norms.hollow(norm, found, layers[0].get_parameter("weight").device)
    summary.bytes_after = bytes_of(model)
    return summary


def _fold_weight_norms(model: nn.Module, summary: Summary) -> None:
    for weight in weights_of(model, through_norms=True):
        site = weight.sites[0]
        if site.norm is not None and site.norm_obstacle is None:
            site.norm.fold()
            summary.folded |= {each.name: "weight norm" for each in weight.sites}
        elif site.norm is not None:
            summary.left |= {each.name: str(site.norm_obstacle) for each in weight.sites}
        elif isinstance(site.holder, nn.utils.parametrize.ParametrizationList):
            layer = site.name.rpartition("parametrizations.")[0].rstrip(".")
            summary.left[layer or "weight"] = "its parametrization is not a weight norm alone"


def _choose(
    model: nn.Module, example: Batch | None, summary: Summary
) -> Iterator[tuple[nn.Module, batch_norms.Split, list[nn.Module]]]:
    """Yields each batch norm that can be folded, with what it does and the layers to take that."""
    names = {module: name for name, module in model.named_modules()}
    norms = [module for module in names if batch_norms.is_batch_norm(module)]
    if not norms:
        return
    in_training = {each for module in names if module.training for each in module.modules()}
    obstacles = _obstacles(model)
    layers = [each for each in names if isinstance(each, LAYERS) and each not in obstacles]
    flow = flow_of(model, layers, [*norms, *obstacles], example)
    for norm in norms:
        try:
            if norm in in_training:
                raise Unsuitable("in training mode: call model.eval() first")
            if _is_hooked(norm):
                raise Unsuitable("it has hooks")
            producers = _producers(norm, flow, obstacles)
            found = _split(norm, producers, flow)
        except Unsuitable as reason:
            summary.left[names[norm]] = str(reason)
        else:
            summary.folded[names[norm]] = "batch norm"
            yield norm, found, producers


def _is_hooked(module: nn.Module) -> bool:
    hooks = (module._forward_pre_hooks, module._forward_hooks)
    return any(hooks) or "forward" in vars(module)


def _obstacles(model: nn.Module) -> dict[nn.Module, str]:
    """Returns why a layer cannot take a batch norm, for each that cannot."""
    holders = collections.Counter(
        memory_of(tensor)
        for module in model.modules()
        for tensor in (*module._parameters.values(), *module._buffers.values())
        if tensor is not None
    )
    found: dict[nn.Module, str] = {}
    for layer in (each for each in model.modules() if isinstance(each, LAYERS)):
        held = layer._parameters
        tensors = [x for name in ("weight", "bias") if (x := held.get(name)) is not None]
        if isinstance(layer, ConvertedLayer | TrainingLayer):
            found[layer] = "its layer is quantized: fold before converting"
        elif held.get("weight") is None or "bias" not in held:
            found[layer] = "its layer's weight or bias is computed, as by pruning"
        elif any(type(x) is not nn.Parameter or not x.is_floating_point() for x in tensors):
            found[layer] = "its layer's weight is not an ordinary parameter"
        elif any(x.is_meta for x in tensors):
            found[layer] = "its layer is offloaded or on the meta device"
        elif any(holders[memory_of(x)] > 1 for x in tensors):
            found[layer] = "its layer's weight or bias is tied to another"
        elif _is_hooked(layer):
            found[layer] = "its layer has hooks"
    return found


def _producers(norm: nn.Module, flow: Flow, obstacles: Mapping[nn.Module, str]) -> list[nn.Module]:
    """Returns the layers that give the norm all its inputs and feed nothing else, or raises."""
    own = Port(norm, INPUT)
    sources = flow.sources(own)
    layers = [port.module for port in sources if port.module is not None and port.role == PRODUCT]
    readers = [port for layer in layers for port in flow.readers(Port(layer, PRODUCT))]
    for port in sources:
        if port.module is not None and port.module in obstacles:
            raise Unsuitable(obstacles[port.module])
    for port in (*sources, *readers):
        if port.module is None and port.role:
            raise Unsuitable(port.role)
    if not sources:
        raise Unsuitable("the model was not seen to call it")
    if len(layers) < len(sources):
        raise Unsuitable("its input does not come straight from a convolution or a linear layer")
    if any(port != own for port in readers):
        raise Unsuitable("its layer's result is also used elsewhere")
    if not flow.exposed.isdisjoint([norm, *layers]):
        raise Unsuitable("other code reads its tensors or those of its layer")
    return layers


def _split(norm: nn.Module, layers: list[nn.Module], flow: Flow) -> batch_norms.Split:
    """Returns what the norm does, or raises if any of its layers cannot take that."""
    ranks = {layer.get_parameter("weight").dim() for layer in layers} | flow.ranks[norm]
    other_axis = "it normalizes another axis than its layer's outputs"
    if len(ranks) > 1:
        raise Unsuitable(other_axis)
    if any(x.is_meta for x in (*norm.parameters(), *norm.buffers())):
        raise Unsuitable("it is offloaded or on the meta device")
    found = batch_norms.split(norm, ranks.pop())
    for layer in layers:
        if len(zero_bias(layer)) != len(found.scale):
            raise Unsuitable(other_axis)
        if not all(x.isfinite().all() for x in _absorbed(layer, found).values()):
            raise Unsuitable("its layer's weight would overflow its dtype")
    return found


def _absorbed(layer: nn.Module, found: batch_norms.Split) -> dict[str, torch.Tensor]:
    """Returns the layer's new weight and bias. Each is computed in float64 and rounded once."""
    weight, own = layer.get_parameter("weight").detach(), layer._parameters["bias"]
    bias = (zero_bias(layer) if own is None else own).detach()
    scale, shift = found.scale.to(weight.device), found.shift.to(weight.device)
    factors = scale[:, None]
    if isinstance(layer, TRANSPOSED_CONVOLUTIONS):
        factors = scale.view(layer.groups, -1).repeat_interleave(len(weight) // layer.groups, 0)
    factors = factors.reshape(*factors.shape, *[1] * (weight.dim() - 2))
    return {
        "weight": torch.empty_like(weight).copy_(weight * factors),
        "bias": (bias * scale + shift).to(bias.dtype),
    }
