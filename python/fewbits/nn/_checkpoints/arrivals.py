"""Packs the weights of an empty model of transformers as their floats arrive."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import torch

from ..._tensor import QuantizedTensor
from .._conversion import installing, old_states
from .._conversion.convert import candidate_of, convert
from .._conversion.patterns import Rules
from .._conversion.plan import Decision, decide
from .._conversion.siblings import sharing_global_scales, sibling_groups
from .._conversion.weights import Weight, weights_of
from .._layers import kinds
from . import heap, packing
from .load_config import FewbitsConfig
from .survey import is_embedding_or_head

if TYPE_CHECKING:
    from transformers import PreTrainedModel

# Trimming walks the whole heap, so it waits until this many bytes of floats have passed.
_BYTES_PER_TRIM = 1 << 23


class Arrivals:
    """Makes the model that `convert` would, from weights that come one at a time.

    A weight whose values or ties are known only once the model is whole stays in floats until
    `finish`. Until then, the model shows an empty float tensor for each weight that was packed.

    Attributes:
        sizes: the packed bytes of each weight that `take` waits for.
    """

    def __init__(self, model: "PreTrainedModel", config: FewbitsConfig) -> None:
        self._model, self._config = model, config
        found = weights_of(model, through_norms=True)
        weights, activations, skip = config._rules()
        if config.skip is None:
            skip = Rules.of_patterns(self._skipped_by_default(found), skip.argument)
        decisions = decide([candidate_of(weight) for weight in found], weights, activations, skip)
        _check_any_effect(found, decisions)
        late = _known_late(model, found)
        self._weights = {weight.sites[0].label.name: weight for weight in found}
        self._wanted = {
            name: (weight.kind, decision.scheme)
            for (name, weight), decision in zip(self._weights.items(), decisions, strict=True)
            if weight.kind and decision.scheme and name not in late
        }
        self.sizes = {
            name: kinds.empty(decision.packing, weight.tensor.dtype, "meta").nbytes
            for (name, weight), decision in zip(self._weights.items(), decisions, strict=True)
            if decision.packing and name in self._wanted
        }
        self._group_of = sharing_global_scales({k: each for k, (_, each) in self._wanted.items()})
        self._waiting: dict[str, torch.Tensor] = {}
        self._packed: dict[str, torch.Tensor] = {}
        self._untrimmed_bytes = 0

    def take(self, name: str, floats: torch.Tensor) -> bool:
        """Packs a weight once its siblings are here. Returns False if it has no use for it."""
        if name not in self._wanted or floats.shape != self._weights[name].tensor.shape:
            return False
        self._untrimmed_bytes += floats.nbytes
        if self._untrimmed_bytes >= _BYTES_PER_TRIM:
            self._untrimmed_bytes = 0
            heap.trim()
        # If a sibling never comes, `finish` finds these floats in the model.
        self._weights[name].replace(floats, requires_grad=True)
        self._waiting[name] = floats
        group = self._group_of.get(name, [name])
        if all(each in self._waiting for each in group):
            tensors = [([each], self._waiting.pop(each).detach) for each in group]
            for (each,), make in packing.packed(tensors, {k: self._wanted[k] for k in group}):
                self._packed[each], weight = make(), self._weights[each]
                weight.replace(weight.tensor.detach().to("meta"), requires_grad=True)
        return True

    def finish(self, device_of: Callable[[str], torch.device | str | int]) -> None:
        """Puts the packed weights into the model, which is now whole, and converts the rest."""
        self._waiting.clear()
        found, config = weights_of(self._model, through_norms=True), self._config
        skip = self._skipped_by_default(found) if config.skip is None else config.skip
        has_packed = bool(self._packed)
        for weight in found:
            if (name := weight.sites[0].label.name) in self._packed:
                packed = self._packed.pop(name).to(device_of(name))
                assert isinstance(packed, QuantizedTensor)
                old_states.remember(weight)
                installing.install(weight, packed)
        summary = convert(self._model, config.weights, config.activations, skip)
        heap.trim()
        if not (has_packed or summary.converted or summary.activations):
            raise _no_effect(list(summary.left.values()))

    def _skipped_by_default(self, found: Sequence[Weight]) -> list[str]:
        """Returns the embeddings and the head, unless a pattern that matches only those asks."""
        layers = [weight for weight in found if weight.kind is not None]
        ends = _embeddings_and_head(self._model, layers)
        others = _names(layers) - _names(ends)
        labels = [site.label for weight in found for site in weight.sites]
        weights, activations, _ = self._config._rules()
        rules = weights if weights.patterns else activations
        aimed = {
            index
            for index, (pattern, scheme) in enumerate(
                zip(rules.patterns, rules.schemes, strict=True)
            )
            if scheme
            and others.isdisjoint(Rules.of_patterns(pattern, rules.argument).match(labels))
        }
        asked = {name for name, index in rules.match(labels).items() if index in aimed}
        return [each.sites[0].label.name for each in ends if asked.isdisjoint(_names([each]))]


def _names(weights: Sequence[Weight]) -> set[str]:
    return {site.label.name for weight in weights for site in weight.sites}


def _embeddings_and_head(model: "PreTrainedModel", layers: Sequence[Weight]) -> list[Weight]:
    found = [each for each in layers if is_embedding_or_head(candidate_of(each), model, each)]
    if model.get_output_embeddings() is not None:
        return found
    # The head of any other task, such as a classifier's, is the last layer.
    body = set(model.base_model.modules())
    return found + [last for last in layers[-1:] if last.sites[0].holder not in body]


def _known_late(model: "PreTrainedModel", found: Sequence[Weight]) -> set[str]:
    """Returns the names of the weights that are tied or have a weight norm, and their siblings.

    transformers ties two weights only after it has seen that the checkpoint does not tell them
    apart, and a tie changes which pattern applies.
    """
    ties = model.all_tied_weights_keys
    late = _names([each for each in found if len(each.sites) > 1 or each.sites[0].norm])
    late |= {*ties, *ties.values()}
    groups = sibling_groups(_names(found))
    return late.union(*(group for group in groups if late.intersection(group)))


def _check_any_effect(found: Sequence[Weight], decisions: Sequence[Decision]) -> None:
    if not any(decision.scheme or decision.inputs for decision in decisions):
        pairs = zip(found, decisions, strict=True)
        raise _no_effect([str(each.reason) for weight, each in pairs if weight.tensor.dim() > 1])


def _no_effect(reasons: Sequence[str]) -> ValueError:
    return ValueError(
        "FewbitsConfig: weights, activations and skip leave nothing to quantize: "
        + ("; ".join(dict.fromkeys(reasons)) or "the model has no matrices")
    )
