"""Decides what becomes of each weight, before anything is changed."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import torch

from ..._formats import Scheme
from ..._quant import Packing
from ..._quant.scheme_arguments import completed
from ..._tensor import QuantizedTensor
from .._layers.kinds import Kind, Unsuitable, packing_for
from . import shards
from .patterns import Label, Rules, layer_name
from .safe_schemes import check_suits_inputs, check_suits_weight


class Candidate(NamedTuple):
    """A weight that may be converted.

    Attributes:
        labels: its names. A tied weight has several.
        outline: a tensor with its shape and dtype, which may be on the meta device.
        kind: its kind, or None if it is not the weight of a known layer.
        obstacle: why it cannot be converted, or None.
        parts: how many equal parts its layer may split its rows into.
    """

    labels: Sequence[Label]
    outline: torch.Tensor
    kind: Kind | None
    obstacle: str | None
    parts: int = 1


@dataclasses.dataclass
class Decision:
    """What becomes of a weight.

    Attributes:
        scheme, packing: how it is quantized, or None if it is left as it is.
        reason: why it is left.
        inputs: the scheme of each of its layers' inputs, by the name of the layer's weight.
    """

    scheme: Scheme | None = None
    packing: Packing | None = None
    reason: str | None = None
    inputs: dict[str, Scheme] = dataclasses.field(default_factory=dict)


def decide(
    candidates: Sequence[Candidate], weights: Rules, activations: Rules, skip: Rules
) -> list[Decision]:
    """Returns a decision for each candidate, or raises if an argument would harm the model."""
    labels = [label for candidate in candidates for label in candidate.labels]
    by_weights, by_activations, skipped = (r.match(labels) for r in (weights, activations, skip))
    weight_schemes, input_schemes = completed_schemes(weights, activations)
    decisions = []
    for candidate in candidates:
        names = [label.name for label in candidate.labels]
        first = min((by_weights[name] for name in names if name in by_weights), default=None)
        scheme = None if first is None else weight_schemes[first]
        if left_out := [layer_name(name) for name in names if name in skipped]:
            reason = "skipped" if len(left_out) == len(names) else f"skipped with {left_out[0]}"
            decision = Decision(reason=reason)
        elif candidate.obstacle:
            decision = Decision(reason=candidate.obstacle)
        else:
            decision = _for_weight(candidate, scheme)
            is_quantized = decision.packing or isinstance(candidate.outline, QuantizedTensor)
            for name in names if is_quantized or not weights.patterns else ():
                if name in by_activations and (own := input_schemes[by_activations[name]]):
                    decision.inputs[name] = own
        decisions.append(decision)
    return decisions


def completed_schemes(
    weights: Rules, activations: Rules
) -> tuple[list[Scheme | None], list[Scheme | None]]:
    """Returns the schemes with the scales that they lack, or raises if one suits no model."""
    weight_schemes, input_schemes = (
        [scheme and completed(scheme, rules.argument) for scheme in rules.schemes]
        for rules in (weights, activations)
    )
    for each in filter(None, input_schemes):
        check_suits_inputs(each, activations.argument)
    return weight_schemes, input_schemes


def _for_weight(candidate: Candidate, scheme: Scheme | None) -> Decision:
    assert candidate.kind is not None
    if isinstance(candidate.outline, QuantizedTensor):
        return Decision(reason="quantized already")
    if scheme is None:
        return Decision(reason="given no scheme")
    try:
        packing = packing_for(candidate.kind, candidate.outline, scheme)
        shards.check_blocks(candidate.outline, packing)
    except Unsuitable as reason:
        return Decision(reason=str(reason))
    if packing.shape[0] // candidate.parts % (packing.extents[0] or 1) and candidate.parts > 1:
        return Decision(reason="its layer splits the rows inside a block")
    check_suits_weight(scheme, candidate.outline, layer_name(candidate.labels[0].name))
    return Decision(scheme, packing)
