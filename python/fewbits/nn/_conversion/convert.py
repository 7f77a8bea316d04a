"""convert."""

from torch import nn

from ..._arguments import flag
from ..._schemes import Scheme
from ..._tensor import QuantizedTensor
from . import inputs, kinds, layers, simulation
from .patterns import Rules
from .plan import Candidate, Decision, decide
from .summary import Summary
from .weights import Site, Weight, bytes_of, is_of_transformers, weights_of


def convert(
    model: nn.Module,
    weights: object = None,
    activations: object = None,
    skip: object = (),
    simulate: bool = False,
) -> Summary:
    """Quantizes a model's linear, convolution and embedding layers and its experts, in place.

    Layers stay the same objects, and tied weights stay tied. Rows and blocks follow each layer's
    reduction axis. A pattern is a layer's name or any run of its dotted parts, with `*` for
    anything; a compiled regular expression; or a class.

    Args:
        weights: a scheme, or a dict from patterns to schemes or None. The first match decides.
        activations: the same, for the inputs of those layers. Their scales come from each input,
            until `calibrate` fixes them.
        skip: patterns of layers to leave. Skipping one of a tied pair skips both.
        simulate: keeps the weights as trainable floats, and rounds them at each call. Convert
            again without it to pack them.
    """
    check_model(model, "convert")
    if weights is None and activations is None:
        raise TypeError("convert: give weights, activations or both, such as weights='nvfp4'")
    simulate = flag(simulate, "convert: simulate")
    found = weights_of(model)
    decisions = decide(
        [candidate_of(weight) for weight in found],
        Rules.of_schemes(weights, "convert: weights"),
        Rules.of_schemes(activations, "convert: activations"),
        Rules.of_patterns(skip, "convert: skip"),
    )
    summary = Summary(bytes_before=bytes_of(model))
    for weight, decision in zip(found, decisions, strict=True):
        if decision.scheme and simulate:
            simulate_weight(weight, decision.scheme)
        elif decision.packing:
            install(weight, kinds.packed(weight.tensor, decision.packing))
        _attach_inputs(weight, decision, summary)
    summary.bytes_after = bytes_of(model)
    make_saveable(model)
    return summary


def check_model(model: object, function: str) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"{function}: model must be a torch.nn.Module, not {type(model).__name__}")


def candidate_of(weight: Weight) -> Candidate:
    labels = [site.label for site in weight.sites]
    parts = 3 if weight.sites[0].attribute == "in_proj_weight" else 1
    return Candidate(labels, weight.tensor, weight.kind, weight.obstacle, parts)


def install(weight: Weight, packed: QuantizedTensor) -> None:
    weight.replace(packed)
    for site in weight.sites:
        mark_packed(site)


def mark_packed(site: Site) -> None:
    simulation.stop(site)
    layers.specialise(site.holder)


def make_saveable(model: nn.Module) -> None:
    """Teaches `save_pretrained` to store packed weights, in any model of transformers within."""
    for module in model.modules():
        if is_of_transformers(module) and any(
            isinstance(parameter, QuantizedTensor) for parameter in module.parameters()
        ):
            from .._checkpoints import transformers_plugin

            transformers_plugin.adopt(module)


def simulate_weight(weight: Weight, asked: Scheme) -> None:
    assert weight.kind is not None
    packing = kinds.packing_for(weight.kind, weight.tensor, asked)
    outline = kinds.empty(packing, weight.tensor.dtype, "meta")
    for site in weight.sites:
        layers.retire(site.holder)
        turned = outline if weight.lies_like_the_first(site) else outline.t()
        simulation.start(site, asked, turned.scheme)  # type: ignore[attr-defined]


def _attach_inputs(weight: Weight, decision: Decision, summary: Summary) -> None:
    for site in weight.sites:
        if decision.reason is None:
            summary.converted[site.name] = str(decision.scheme)
        elif nn.parameter.is_lazy(site.tensor) or site.tensor.dim() > 1:
            summary.left[site.name] = decision.reason
        if (scheme := decision.inputs.get(site.label.name)) is None:
            continue
        if site.shows_its_input:
            inputs.attach(site.holder, scheme)
            summary.activations[site.name] = str(scheme)
        elif site.kind is not kinds.Kind.EMBEDDING:
            summary.left.setdefault(site.name, "only its input, which no module is called with")
