"""Runs a converted model on sample inputs, to fix its input scales and to round by GPTQ."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import nn

from ..._formats import Scheme
from ..._runtime import choice
from ..._tensor import QuantizedTensor, is_dtensor, is_packed
from .._conversion import installing, simulation
from .._conversion.convert import check_model
from .._conversion.patterns import layer_name
from .._conversion.summary import Summary
from .._conversion.weights import Site, Weight, bytes_of, weights_of
from .._layers import converted, kinds
from .._layers.policy import Policy
from .._layers.products import Window
from . import gptq
from .batches import Batch, arguments_of, device_of, evaluating
from .padding import Padding, is_sequence_to_sequence

# The moments of one pass over the batches may take this many bytes, or half the model's if more.
_LEAST_BYTES_A_PASS = 1 << 30


def calibrate(
    model: nn.Module,
    batches: Iterable[Batch] | torch.Tensor | Mapping[str, object],
    method: str = "minmax",
) -> Summary:
    """Runs a converted model on sample inputs, and fixes the scales of its activations.

    A scale for a whole tensor, or a global scale, becomes static. The scales of rows and blocks
    still come from each input.

    Args:
        model: a model that `convert` has converted.
        batches: the sample inputs. Each is a tensor, a tuple of arguments or a dict of keywords.
        method: "minmax" takes each scale from the range of the inputs. "gptq" first rounds the
            weights so that their errors cancel on these inputs, and packs them. It needs the float
            weights, so call `convert` with `simulate=True`.

    Returns:
        A summary of the weights that were rounded and the inputs that were calibrated.

    Example:
        >>> model = torch.nn.Sequential(torch.nn.Linear(32, 8))
        >>> _ = fb.nn.convert(model, weights="e4m3:row", activations="e4m3:tensor")
        >>> fb.nn.calibrate(model, [torch.randn(4, 32) for _ in range(3)]).activations
        {'0': 'e4m3:tensor'}
    """
    check_model(model, "calibrate")
    if any(is_dtensor(each) and is_packed(each) for each in model.parameters()):
        raise ValueError(
            "calibrate: the model's packed weights are sharded, so each rank would find scales of "
            "its own: calibrate the model before you shard it"
        )
    method = choice(method, "calibrate: method", ("minmax", "gptq"))
    if isinstance(batches, torch.Tensor | Mapping):
        batches = [batches]
    if not isinstance(batches, Iterable) or isinstance(batches, str):
        raise TypeError(f"calibrate: batches must be an iterable, not {type(batches).__name__}")
    summary = Summary(bytes_before=bytes_of(model))
    with evaluating(model):
        if method == "gptq":
            batches = list(batches)
            _round_weights(model, batches, summary)
        _fix_input_scales(model, batches, summary)
    if not (summary.converted or summary.activations or summary.left):
        raise ValueError(
            "calibrate: no layer quantizes its input, so there are no scales to set: call convert "
            "with activations= first, or pass method='gptq' to round the weights"
        )
    summary.bytes_after = bytes_of(model)
    return summary


def _fix_input_scales(model: nn.Module, batches: Iterable[Batch], summary: Summary) -> None:
    quantizers = {
        layer_name(f"{name}.{attribute}".removeprefix(".")): (policy, policy.inputs)
        for name, layer in model.named_modules(remove_duplicate=False)
        for attribute, policy in converted.policies_of(layer).items()
        if policy.inputs is not None
    }
    ends: dict[Policy, torch.Tensor] = {}

    def observe(policy: Policy, x: torch.Tensor, _: Window | None) -> None:
        seen = kinds.ends_of(x)
        ends[policy] = kinds.ends_of(torch.cat([seen, ends.get(policy, seen)]))

    if watched := [policy for policy, quantizer in quantizers.values() if quantizer.can_be_static]:
        _run(model, batches, watched, observe)
    _require_finite({name: ends[p] for name, (p, _) in quantizers.items() if p in ends})
    for name, (policy, quantizer) in quantizers.items():
        if not quantizer.can_be_static:
            summary.left.setdefault(name, "its input's scales are always dynamic")
        elif policy not in ends:
            summary.left[name] = "no batch reached it"
        elif not ends[policy].any():
            quantizer.configure(quantizer.scheme, {})
            summary.left[name] = "its inputs were all zero, so its scales stay dynamic"
        else:
            quantizer.calibrate(ends[policy])
            summary.activations[name] = str(quantizer.scheme)


class _Pending(NamedTuple):
    """A simulated weight that waits to be packed."""

    weight: Weight
    scheme: Scheme
    policies: list[Policy]
    global_scale: torch.Tensor | None


def _round_weights(model: nn.Module, batches: list[Batch], summary: Summary) -> None:
    weights = weights_of(model)
    pending = [
        _Pending(w, found.asked, installing.policies_for(w), found.global_scale(w.tensor.data))
        for w in weights
        if (found := simulation.simulation_of(w))
    ]
    if not pending and any(isinstance(weight.tensor, QuantizedTensor) for weight in weights):
        raise ValueError(
            "calibrate: method='gptq' needs the float weights, and packed layers have none: call "
            "convert with simulate=True first"
        )
    if not pending:
        raise ValueError(
            "calibrate: method='gptq' rounds simulated weights, and this model has none: either it "
            "was not converted, or convert left every layer, and its summary says why"
        )
    for weight, *_ in pending:
        if weight.tensor.is_meta:
            raise ValueError(
                f"calibrate: method='gptq' needs the weight of {weight.name!r}, which is "
                "offloaded or on the meta device"
            )
    # Layers run as floats until their turn, and packed after it.
    simulations = {policy: policy.simulation for each in pending for policy in each.policies}
    try:
        for policy in simulations:
            policy.simulation = None
        for group in _passes(pending, max(_LEAST_BYTES_A_PASS, summary.bytes_before // 2)):
            _round_group(model, group, batches, summary)
    finally:
        for weight, _, policies, _ in pending:
            for policy in policies:
                policy.simulation = simulations[policy]
            installing.commit(weight, policies)


def _is_compensated(weight: Weight, scheme: Scheme) -> bool:
    """Says whether GPTQ applies. It would harm the rows of a weight that is also looked up."""
    # Each expert has inputs of its own.
    if weight.kind is not None and weight.kind.is_stacked:
        return False
    # A rotation of such a filter mixes its groups, whose moments are kept apart.
    if scheme.rotation and _groups_among_inputs(weight.sites[0]) > 1:
        return False
    return all(
        site.shows_its_input and site.kind is weight.kind and weight.lies_like_the_first(site)
        for site in weight.sites
    )


def _groups_among_inputs(site: Site) -> int:
    """Counts the groups on the weight's axis of inputs. Only a transposed filter has several."""
    is_transposed = site.kind is kinds.Kind.TRANSPOSED_CONVOLUTION
    return getattr(site.holder, "groups", 1) if is_transposed else 1


def _passes(pending: Sequence[_Pending], most_bytes: int) -> Iterator[list[_Pending]]:
    """Yields groups of weights whose moments fit in `most_bytes` together."""
    group: list[_Pending] = []
    used = 0
    for each in pending:
        width = each.policies[0].width if _is_compensated(each.weight, each.scheme) else 0
        if group and used + 4 * width**2 > most_bytes:
            yield group
            group, used = [], 0
        group.append(each)
        used += 4 * width**2
    yield group


def _round_group(
    model: nn.Module, group: Sequence[_Pending], batches: list[Batch], summary: Summary
) -> None:
    # Tied layers share their weight's moments.
    owners = {
        policy: each.weight.sites[0]
        for each in group
        if _is_compensated(each.weight, each.scheme) and each.weight.tensor.numel()
        for policy in each.policies
    }
    moments: dict[str, gptq.Moments] = {}

    def observe(policy: Policy, x: torch.Tensor, window: Window | None) -> None:
        rows, site = gptq.input_rows(x, window), owners[policy]
        # A product with only a part of the filter says nothing of the whole.
        width = policy.width // _groups_among_inputs(site)
        if (len(rows), rows.shape[2]) != (getattr(site.holder, "groups", 1), width):
            return
        if site.name in moments:
            moments[site.name].add(rows)
        else:
            moments[site.name] = gptq.Moments(rows)

    _run(model, batches, list(owners), observe)
    _require_finite({name: each.total for name, each in moments.items()})
    for weight, scheme, _, shared in group:
        assert weight.kind is not None
        packing = kinds.packing_for(weight.kind, weight.tensor, scheme)
        if found := moments.pop(weight.name, None):
            packed = gptq.rounded(weight.tensor, weight.kind, packing, found.damped(), shared)
        else:
            packed = kinds.packed(weight.tensor, packing, global_scale=shared)
            why = (
                "no batch reached it" if _is_compensated(weight, scheme) else "GPTQ does not apply"
            )
            summary.left |= {site.name: f"rounded to nearest: {why}" for site in weight.sites}
        installing.install(weight, packed)
        summary.converted |= {site.name: str(scheme) for site in weight.sites}


def _require_finite(seen: Mapping[str, torch.Tensor]) -> None:
    for name, values in seen.items():
        if not values.isfinite().all():
            raise ValueError(f"calibrate: batches give {name} an input with NaN or infinity")


def _run(
    model: nn.Module,
    batches: Iterable[Batch],
    watched: Iterable[Policy],
    observe: Callable[[Policy, torch.Tensor, Window | None], None],
) -> None:
    """Calls the model on each batch, and shows `observe` what the watched weights multiply."""
    watched, device, count = set(watched), device_of(model), 0
    is_batch_first = all(getattr(module, "batch_first", True) for module in model.modules())
    is_encoder_decoder = is_sequence_to_sequence(model)
    padding = Padding({}, is_batch_first, is_encoder_decoder)

    def show(name: str, policy: Policy, x: torch.Tensor, window: Window | None) -> None:
        if policy in watched and x.numel():
            x = x.dequantize() if isinstance(x, QuantizedTensor) else x
            with torch.autocast(x.device.type, enabled=False):
                observe(policy, padding.zeroed(name, x, window is not None), window)

    with contextlib.ExitStack() as undo:
        # Every input stays as it is, or an earlier calibration would clip what this one sees.
        for name, layer in model.named_modules():
            for policy in converted.policies_of(layer).values():
                if policy in watched or policy.inputs is not None:
                    undo.callback(setattr, policy, "observer", None)
                    policy.observer = functools.partial(show, name, policy)
        for batch in batches:
            args, kwargs, by_name = arguments_of(model, batch, device)
            padding = Padding(by_name, is_batch_first, is_encoder_decoder)
            model(*args, **kwargs)
            count += 1
    if not count:
        raise ValueError("calibrate: batches is empty")
