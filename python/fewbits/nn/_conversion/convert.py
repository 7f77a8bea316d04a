"""Converts a model in place."""

import functools
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, cast

from torch import nn

from ..._formats import Scheme
from ..._runtime import flag
from ..._tensor import QuantizedTensor
from .._extras import require
from .._layers import kinds
from .._training.settings import OtherKeywords
from . import installing, old_pickles, old_states, shards, simulation
from .patterns import Patterns, Rules, Schemes
from .plan import Candidate, Decision, decide
from .safe_schemes import check_suits_weight
from .siblings import free_to_share, global_scales
from .summary import Summary
from .training import Quantizers, convert_for_training, has_function, leave_training
from .weights import IS_SHARDED, Weight, bytes_of, is_of_transformers, weights_of

if TYPE_CHECKING:
    from typing_extensions import Unpack


def convert(
    model: nn.Module,
    weights: Quantizers | None = None,
    activations: Quantizers | None = None,
    skip: Patterns | None = (),
    simulate: bool = False,
    *,
    gradients: Quantizers | None = None,
    **keywords: "Unpack[OtherKeywords]",
) -> Summary:
    """Quantizes a model's linear, convolution and embedding layers and its experts, in place.

    Layers stay the same objects, and tied weights stay tied. Rows and blocks follow each layer's
    reduction axis. A weight norm is folded into a weight that is packed.

    With `gradients`, or with a function in the place of a scheme, it makes training layers instead.
    Their parameters stay the same floats, and all three of their products are quantized.

    A pattern is a layer's name or any run of its dotted parts, with `*` for anything; a compiled
    regular expression; or a class.

    Integers get the scale and the zero point that they lack. A pattern that matches nothing, or a
    scheme that would wipe a layer out, raises before anything is changed.

    Args:
        model: any module, or a single layer.
        weights: a scheme, or a dict from patterns to schemes or None. The first match decides.
        activations: the same, for the inputs of those layers. Their scales come from each input,
            until `calibrate` fixes them.
        skip: the patterns of layers to leave as they are. Skipping one of a tied pair skips both.
        simulate: keeps the weights as trainable floats, which every product reads rounded. Convert
            again without it to pack them. For training layers, it is as in `Linear`.
        gradients: as `activations`, for the gradients of those layers' results.
        keywords: any other keywords of `Linear`, for the training layers.

    Returns:
        A summary of what was converted, what was left, and why.

    Example:
        >>> model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.Linear(64, 10))
        >>> fb.nn.convert(model, weights="nvfp4", skip=["1"]).converted
        {'0': 'nvfp4'}
        >>> model(torch.randn(2, 64)).shape
        torch.Size([2, 10])
        >>> model = torch.nn.Sequential(torch.nn.Linear(64, 10))
        >>> fb.nn.convert(model, "e4m3:row", "e4m3:row", gradients="e5m2:row").gradients
        {'0': 'e5m2:row'}
    """
    check_model(model, "convert")
    is_training = gradients is not None or has_function(weights) or has_function(activations)
    others = _checked_keywords(keywords, is_training)
    if weights is None and activations is None and gradients is None:
        raise TypeError("convert: give weights, activations or both, such as weights='nvfp4'")
    simulate = flag(simulate, "convert: simulate")
    shards.resharded(model)
    found = weights_of(model, through_norms=True)
    shards.admit(found, is_training)
    for site in (site for weight in found for site in weight.sites if site.norm is not None):
        if simulate or is_training or weights is None:
            site.obstacle = site.obstacle or "it has a weight norm: call fewbits.nn.fold first"
    summary, skipped = (
        Summary(bytes_before=bytes_of(model)),
        Rules.of_patterns(skip, "convert: skip"),
    )
    if is_training:
        given = {"weights": weights, "activations": activations, "gradients": gradients}
        convert_for_training(model, found, given, skipped, others | {"simulate": simulate}, summary)
        summary.bytes_after = summary.bytes_before
        return summary
    decisions = decide(
        [candidate_of(weight) for weight in found],
        Rules.of_schemes(cast(Schemes | None, weights), "convert: weights"),
        Rules.of_schemes(cast(Schemes | None, activations), "convert: activations"),
        skipped,
    )
    chosen = [(w, d.scheme) for w, d in zip(found, decisions, strict=True) if d.scheme]
    is_idle = not any(each.scheme or each.inputs for each in decisions)
    if is_idle and any(each.reason == IS_SHARDED for each in decisions):
        raise ValueError(f"convert: no layer would be converted ({IS_SHARDED})")
    _check_weight_norms(chosen)
    leave_training(found, decisions)
    for weight, decision in zip(found, decisions, strict=True):
        if decision.scheme or (decision.inputs and not isinstance(weight.tensor, QuantizedTensor)):
            old_states.remember(weight)
    _fold_weight_norms(chosen, summary)
    if simulate:
        simulation.simulate(chosen)
    else:
        _pack(chosen)
    for weight, decision in zip(found, decisions, strict=True):
        _attach_inputs(weight, decision)
        _report(weight, decision, summary)
    installing.forbid_nested_tensors(model)
    summary.bytes_after = bytes_of(model)
    return summary


def _checked_keywords(keywords: Mapping[str, object], is_training: bool) -> dict[str, object]:
    """Returns the keywords for training layers that do not have their defaults."""
    known = OtherKeywords.__annotations__
    for name in (name for name in keywords if name not in known):
        raise TypeError(
            f"convert: there is no keyword {name!r}; those for training are gradients, "
            + ", ".join(known)
        )
    chosen = {name: x for name, x in keywords.items() if x is not None and x is not False}
    if chosen and not is_training:
        raise TypeError(
            f"convert: {next(iter(chosen))} is for training layers, so give gradients too; "
            "gradients={'*': None} leaves them as floats"
        )
    return chosen


def check_model(model: nn.Module, function: str) -> None:
    """Checks the `model` argument of `function`, and migrates a model from an old pickle."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"{function}: model must be a torch.nn.Module, not {type(model).__name__}")
    if any(map(is_of_transformers, model.modules())):
        require("transformers", function, "models")
    old_pickles.migrate(model)


def candidate_of(weight: Weight) -> Candidate:
    """Returns what `decide` needs to know of a weight."""
    labels = [site.label for site in weight.sites]
    parts = 3 if weight.sites[0].attribute == "in_proj_weight" else 1
    # The direction of a weight norm does not have the weight's values.
    outline = weight.tensor if weight.sites[0].norm is None else weight.tensor.to("meta")
    return Candidate(labels, outline, weight.kind, weight.obstacle, parts)


def _check_weight_norms(chosen: Sequence[tuple[Weight, Scheme]]) -> None:
    for weight, scheme in chosen:
        if (norm := weight.sites[0].norm) is not None:
            check_suits_weight(scheme, norm.weight(), weight.name)


def _fold_weight_norms(chosen: Sequence[tuple[Weight, Scheme]], summary: Summary) -> None:
    for weight, _ in chosen:
        if (norm := weight.sites[0].norm) is not None:
            norm.fold()
            summary.folded |= {site.name: "weight norm" for site in weight.sites}


def _pack(chosen: Sequence[tuple[Weight, Scheme]]) -> None:
    weight_of = {weight.name: weight for weight, _ in chosen}
    scale_of = global_scales(
        free_to_share(chosen), functools.cache(lambda name: kinds.ends_of(weight_of[name].tensor))
    )
    # These need the floats of every sibling, so they come first.
    shared = {name: scale_of(name) for name in weight_of}
    for weight, scheme in chosen:
        assert weight.kind is not None
        packing, scale = kinds.packing_for(weight.kind, weight.tensor, scheme), shared[weight.name]
        scale = None if scale is None else scale.to(weight.tensor.device)
        installing.install(weight, shards.packed(weight.tensor, packing, scale))


def _attach_inputs(weight: Weight, decision: Decision) -> None:
    sites = [s for s in weight.sites if s.shows_its_input and s.label.name in decision.inputs]
    for site in sites:
        installing.attach_input(site.holder, decision.inputs[site.label.name], site.attribute)
    if sites:
        installing.commit(weight, installing.policies_for(weight))


def _report(weight: Weight, decision: Decision, summary: Summary) -> None:
    for site in weight.sites:
        if decision.reason is None:
            summary.converted[site.name] = str(decision.scheme)
        elif nn.parameter.is_lazy(site.tensor) or site.tensor.dim() > 1:
            summary.left[site.name] = decision.reason
        is_asked = site.label.name in decision.inputs
        if (quantizer := site.quantizer) is not None and (is_asked or decision.scheme):
            summary.activations[site.name] = str(quantizer.scheme)
        elif is_asked and site.kind is not kinds.Kind.EMBEDDING:
            summary.left.setdefault(site.name, "only its input, which no module is called with")
