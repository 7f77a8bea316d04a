"""calibrate."""

import contextlib
import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from ..._arguments import choice
from ..._quantize import min_max
from ..._schemes import Scheme
from ..._tensor import QuantizedTensor
from . import gptq, inputs, kinds, simulation
from .convert import check_model, install, make_saveable, simulate_weight
from .summary import Summary
from .weights import Site, Weight, bytes_of, weights_of

# The moments of one pass over the batches may take this, or half the model if that is more.
_LEAST_BYTES_A_PASS = 1 << 30


def calibrate(model: nn.Module, batches: Iterable[Any], method: str = "minmax") -> Summary:
    """Runs a converted model on sample inputs, and fixes the scales of its activations.

    A scale for a whole tensor, or a global one, becomes static. Those of rows and blocks go on
    coming from each input.

    Args:
        batches: each is a tensor, a tuple of arguments or a dict of keywords for the model.
        method: "gptq" first rounds the weights so that their errors cancel on these inputs, and
            packs them. It needs their floats: call `convert` with `simulate=True`.
    """
    check_model(model, "calibrate")
    method = choice(method, "calibrate: method", ("minmax", "gptq"))
    if isinstance(batches, torch.Tensor | Mapping):
        batches = [batches]
    if not isinstance(batches, Iterable) or isinstance(batches, str):
        raise TypeError(f"calibrate: batches must be an iterable, not {type(batches).__name__}")
    weights = weights_of(model)
    summary = Summary(bytes_before=bytes_of(model))
    with _evaluating(model):
        if method == "gptq":
            batches = list(batches)
            _round_weights(model, weights, batches, summary)
        _fix_input_scales(model, weights, batches, summary)
    if not (summary.converted or summary.activations or summary.left):
        raise ValueError(
            "calibrate: no layer quantizes its input, so there are no scales to set: call convert "
            "with activations= first, or pass method='gptq' to round the weights"
        )
    summary.bytes_after = bytes_of(model)
    return summary


def _fix_input_scales(
    model: nn.Module, weights: Sequence[Weight], batches: Iterable[Any], summary: Summary
) -> None:
    sites = [site for weight in weights for site in weight.sites if site.shows_its_input]
    quantizers = {site.holder: q for site in sites if (q := inputs.quantizer_of(site.holder))}
    ends: dict[nn.Module, torch.Tensor] = {}

    def observe(layer: nn.Module, x: torch.Tensor) -> None:
        seen = torch.stack(min_max(x.dequantize() if isinstance(x, QuantizedTensor) else x))
        ends[layer] = torch.stack(min_max(torch.cat([seen, ends.get(layer, seen)])))

    if layers := [layer for layer, quantizer in quantizers.items() if quantizer.can_be_static]:
        _run(model, batches, layers, observe)
    _require_finite(sites, ends)
    for site in sites:
        if (quantizer := quantizers.get(site.holder)) is None:
            continue
        if site.holder in ends:
            quantizer.calibrate(ends[site.holder])
            summary.activations[site.name] = str(quantizer.scheme)
        elif quantizer.can_be_static:
            summary.left[site.name] = "no batch reached it"
        else:
            summary.left.setdefault(site.name, "its input's scales are always dynamic")


def _round_weights(
    model: nn.Module, weights: Sequence[Weight], batches: list[Any], summary: Summary
) -> None:
    pending = [(w, scheme) for w in weights if (scheme := simulation.simulated_scheme(w.sites[0]))]
    if not pending:
        raise ValueError(
            "calibrate: method='gptq' needs the float weights, and packed layers have none: call "
            "convert with simulate=True first"
        )
    # Layers run as floats until their turn, and packed after it.
    for site in (site for weight, _ in pending for site in weight.sites):
        simulation.stop(site)
    try:
        for group in _passes(pending, max(_LEAST_BYTES_A_PASS, summary.bytes_before // 2)):
            _round_group(model, group, batches, summary)
    finally:
        for weight, scheme in pending:
            if not isinstance(weight.tensor, QuantizedTensor):
                simulate_weight(weight, scheme)
        make_saveable(model)


def _is_compensated(weight: Weight) -> bool:
    """Not one that is also looked up: what helps its product would harm its rows."""
    return all(site.shows_its_input and weight.lies_like_the_first(site) for site in weight.sites)


def _passes(
    pending: Sequence[tuple[Weight, Scheme]], most_bytes: int
) -> Iterator[list[tuple[Weight, Scheme]]]:
    group: list[tuple[Weight, Scheme]] = []
    used = 0
    for weight, scheme in pending:
        outputs = weight.tensor.shape[weight.kind is kinds.Kind.TRANSPOSED]
        width = weight.tensor.numel() // max(outputs, 1) if _is_compensated(weight) else 0
        if group and used + 4 * width**2 > most_bytes:
            yield group
            group, used = [], 0
        group.append((weight, scheme))
        used += 4 * width**2
    yield group


def _round_group(
    model: nn.Module, group: Sequence[tuple[Weight, Scheme]], batches: list[Any], summary: Summary
) -> None:
    # Tied layers share their weight's moments.
    owners = {
        site.holder: weight.sites[0].holder
        for weight, _ in group
        if _is_compensated(weight) and weight.tensor.numel()
        for site in weight.sites
    }
    moments: dict[nn.Module, gptq.Moments] = {}

    def observe(layer: nn.Module, x: torch.Tensor) -> None:
        rows, owner = gptq.input_rows(layer, x), owners[layer]
        if owner in moments:
            moments[owner].add(rows)
        else:
            moments[owner] = gptq.Moments(rows)

    _run(model, batches, list(owners), observe)
    _require_finite((w.sites[0] for w, _ in group), {k: v.total for k, v in moments.items()})
    for weight, scheme in group:
        assert weight.kind is not None
        packing = kinds.packing_for(weight.kind, weight.tensor, scheme)
        if found := moments.pop(weight.sites[0].holder, None):
            install(weight, gptq.rounded(weight.tensor, weight.kind, packing, found.damped()))
        else:
            install(weight, kinds.packed(weight.tensor, packing))
            why = "no batch reached it" if _is_compensated(weight) else "GPTQ does not apply"
            summary.left |= {site.name: f"rounded to nearest: {why}" for site in weight.sites}
        summary.converted |= {site.name: str(scheme) for site in weight.sites}


def _require_finite(sites: Iterable[Site], seen: Mapping[nn.Module, torch.Tensor]) -> None:
    for site in sites:
        if site.holder in seen and not seen[site.holder].isfinite().all():
            raise ValueError(f"calibrate: batches give {site.name} an input with NaN or infinity")


def _run(
    model: nn.Module,
    batches: Iterable[Any],
    layers: Sequence[nn.Module],
    observe: Callable[[nn.Module, torch.Tensor], None],
) -> None:
    def hook(layer: nn.Module, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        if (x := inputs.first_argument(arguments, keywords)).numel():
            with torch.autocast(x.device.type, enabled=False):
                observe(layer, x)

    device, count = next(model.parameters()).device, 0
    with contextlib.ExitStack() as undo:
        for layer in layers:
            undo.enter_context(layer.register_forward_pre_hook(hook, with_kwargs=True))
        for module in model.modules():
            if isinstance(module, inputs.InputQuantizer):
                # Scales from an earlier calibration would clip what this one sees.
                module.is_paused = True
                undo.callback(setattr, module, "is_paused", False)
        for batch in batches:
            _call(model, batch, device)
            count += 1
    if not count:
        raise ValueError("calibrate: batches is empty")


def _call(model: nn.Module, batch: Any, device: torch.device) -> None:
    def moved(value: Any) -> Any:
        return value.to(device) if isinstance(value, torch.Tensor) else value

    if isinstance(batch, Mapping):
        model(**{name: moved(value) for name, value in batch.items()})
        return
    arguments = list(batch) if isinstance(batch, tuple | list) else [batch]
    try:
        inspect.signature(model.forward).bind(*arguments)
    except TypeError:
        # A DataLoader's inputs and labels.
        arguments = arguments[:1]
    model(*map(moved, arguments))


@contextlib.contextmanager
def _evaluating(model: nn.Module) -> Iterator[None]:
    """Or dropout would skew the inputs, and batch norm would learn from them."""
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        for module, is_training in modes.items():
            module.training = is_training
