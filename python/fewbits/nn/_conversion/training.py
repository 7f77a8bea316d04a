"""Converts a model for training, in which its weights stay floats."""

from collections.abc import Mapping, Sequence

from torch import nn

from ..._formats import Scheme, scheme as parse
from ..._quant.scheme_arguments import completed
from ..._tensor import QuantizedTensor
from .._layers.converted import ConvertedLayer
from .._layers.kinds import Kind, Unsuitable, packing_for
from .._layers.training import make_trainable
from .._layers.training_weights import follow_reads, stop_following
from .._training.functions import (
    QuantizerFunction,
    SchemeOrFunction,
    description,
    is_function,
    text_or_function,
)
from .._training.layers import TrainingLayer
from .._training.precision import GROUPS, IMAGES, MATRICES, ROLES
from .._training.settings import Keywords, Settings, effective
from .installing import check_can_retire
from .patterns import Label, Pattern, Rules
from .plan import Decision
from .reach import read_by_parents
from .safe_schemes import check_suits_inputs, check_suits_weight
from .summary import Summary
from .weights import Site, Weight

# A dict's key type is invariant, so each usual kind of key is listed.
Quantizers = (
    SchemeOrFunction
    | Mapping[str, SchemeOrFunction | None]
    | Mapping[type, SchemeOrFunction | None]
    | Mapping[Pattern, SchemeOrFunction | None]
)
_Chosen = Scheme | QuantizerFunction | None


def has_function(given: Quantizers | None) -> bool:
    return any(map(is_function, given.values() if isinstance(given, Mapping) else [given]))


class _Choice:
    """Holds what the argument for one role gives to each weight."""

    def __init__(self, given: Quantizers | None, role: str, labels: Sequence[Label]) -> None:
        argument = f"convert: {role}"
        pairs = dict(given.items()) if isinstance(given, Mapping) else {"*": given}
        self._values = [_checked(each, role, argument) for each in pairs.values()]
        self._first = Rules.of_patterns(list(pairs), argument).match(labels)

    def of(self, weight: Weight) -> _Chosen:
        names = [site.label.name for site in weight.sites]
        index = min((self._first[name] for name in names if name in self._first), default=None)
        return None if index is None else self._values[index]


def _checked(given: object, role: str, argument: str) -> _Chosen:
    found = text_or_function(given, argument)
    if not isinstance(found, str):
        return found
    scheme = completed(parse(found), argument)
    if role == "activations":
        check_suits_inputs(scheme, argument)
    return scheme


def convert_for_training(
    model: nn.Module,
    found: Sequence[Weight],
    given: Mapping[str, Quantizers | None],
    skip: Rules,
    keywords: Mapping[str, object],
    summary: Summary,
) -> None:
    """Makes training layers, or raises before anything is changed. `given` is keyed by role."""
    labels = [site.label for weight in found for site in weight.sites]
    choices, skipped = {r: _Choice(given[r], r, labels) for r in ROLES}, skip.match(labels)
    plan: list[tuple[Site, dict[str, object]]] = []
    for weight in found:
        chosen = {role: choice.of(weight) for role, choice in choices.items()}
        deciding = ROLES if given["weights"] is None else ("weights",)
        has_scheme = any(chosen[role] is not None for role in deciding)
        left_out = [site.name for site in weight.sites if site.label.name in skipped]
        for site in weight.sites:
            reason: str | None
            if left_out:
                reason = "skipped" if site.name in left_out else f"skipped with {left_out[0]}"
            else:
                reason = _obstacle(weight, site, chosen) if has_scheme else "given no scheme"
            if reason is None:
                plan.append((site, effective({**keywords, **chosen})))
            elif nn.parameter.is_lazy(site.tensor) or site.tensor.dim() > 1:
                summary.left[site.name] = reason
    _check(plan, keywords, summary)
    reports = summary.activations, summary.converted, summary.gradients
    read = read_by_parents(model)
    for site, own in plan:
        layer = make_trainable(
            site.holder, site.name, _kind_of_product(site), {site.attribute: own}
        )
        if layer in read and site.attribute == "weight":
            follow_reads(layer)
        for role, report in zip(ROLES, reports, strict=True):
            if own[role] is not None:
                report[site.name] = description(own[role])


def _kind_of_product(site: Site) -> str:
    assert site.kind is not None
    return GROUPS if site.kind.is_stacked else IMAGES if site.kind.is_convolution else MATRICES


def _obstacle(weight: Weight, site: Site, chosen: Mapping[str, _Chosen]) -> str | None:
    """Returns why the layer cannot train with these schemes, or None if it can."""
    if site.obstacle:
        return site.obstacle
    layer, kind = site.holder, site.kind
    assert kind is not None
    is_converted = any(isinstance(each.holder, ConvertedLayer) for each in weight.sites)
    if is_converted or isinstance(site.tensor, QuantizedTensor):
        return "converted for inference already"
    if kind is Kind.EMBEDDING:
        return "a look-up, which has no product"
    if not site.shows_its_input:
        return "its products are inside a forward that fewbits cannot take over"
    if nn.utils.parametrize.is_parametrized(layer):
        return "it has a parametrization"
    if not isinstance(layer, TrainingLayer):
        for name in (name for name in Keywords.__annotations__ if hasattr(layer, name)):
            return f"it has an attribute {name!r} of its own"
    schemes = [each for each in chosen.values() if isinstance(each, Scheme)]
    if kind.is_convolution and any(each._has_tiles for each in schemes):
        return "tiles are for matrices"
    if isinstance(scheme := chosen["weights"], Scheme):
        try:
            packing_for(kind, site.tensor, scheme)
        except Unsuitable as reason:
            return str(reason)
        check_suits_weight(scheme, site.tensor, site.name)
    return None


def _check(
    plan: Sequence[tuple[Site, Mapping[str, object]]],
    keywords: Mapping[str, object],
    summary: Summary,
) -> None:
    if not plan:
        reasons = "; ".join(dict.fromkeys(summary.left.values())) or "the model has no matrix"
        raise ValueError(f"convert: no layer would become a training layer ({reasons})")
    for site, own in plan:
        Settings(f"convert: {site.name}".removesuffix(": weight"), _kind_of_product(site), own)
    for name, value in keywords.items():
        if not any(name in own for _, own in plan):
            lack = "stochastic rounding" if name == "random_bits" else "scheme for it to act on"
            raise ValueError(f"convert: {name} is {value!r}, but no layer has a {lack}")


def leave_training(found: Sequence[Weight], decisions: Sequence[Decision]) -> None:
    """Readies training layers for these decisions for inference, or raises and changes nothing."""
    changed = [
        (site, decision)
        for weight, decision in zip(found, decisions, strict=True)
        for site in weight.sites
        if isinstance(site.holder, TrainingLayer) and (decision.scheme or decision.inputs)
    ]
    rounded = {(site.holder, site.attribute) for site, decision in changed if decision.scheme}
    replaced = {(site.holder, site.attribute) for site, d in changed if site.label.name in d.inputs}
    giving_way = []
    for site, _ in changed:
        layer = site.holder
        assert isinstance(layer, TrainingLayer)
        own = {(layer, name) for name in layer._settings}
        if layer._float_class is not None:
            if not own <= rounded:
                raise ValueError(
                    f"convert: {site.name!r} is a training layer, so all its weights need a scheme "
                    "for inference: give them one, or pass gradients to go on training"
                )
            check_can_retire(layer, repr(site.name), keeps_inputs=not own <= replaced)
        if own <= replaced and (layer._float_class is not None or is_function(layer.activations)):
            giving_way.append(layer)
    for site, _ in changed:
        assert isinstance(site.holder, TrainingLayer)
        stop_following(site.holder)
    for layer in giving_way:
        layer._forget("activations")
