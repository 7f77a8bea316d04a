"""The layers that are compared, and the size and error of each under a scheme."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from ..._quant.packing import Packing
from ..._schemes import Scheme
from ..._tensor import QuantizedTensor
from .._checkpoints.reading import Checkpoint
from .._checkpoints.survey import survey, without_embeddings
from .._conversion import kinds
from .._conversion.convert import candidate_of
from .._conversion.patterns import Rules, layer_name
from .._conversion.plan import Candidate, decide
from .._conversion.weights import Weight, weights_of


class Layer(NamedTuple):
    name: str
    kind: kinds.Kind
    outline: torch.Tensor  # with the dtype that the checkpoint has
    read: Callable[[], torch.Tensor]
    weight: Weight | None  # where there is a model

    def packing(self, scheme: Scheme) -> Packing | None:
        """None if the scheme does not suit it, and it stays as it is."""
        try:
            return kinds.packing_for(self.kind, self.outline, scheme)
        except kinds.Unsuitable:
            return None

    def rounded(self, values: torch.Tensor, scheme: Scheme) -> torch.Tensor:
        packing = self.packing(scheme)
        return values if packing is None else kinds.packed(values, packing)

    def nbytes(self, scheme: Scheme) -> int:
        packing = self.packing(scheme)
        return (kinds.empty(packing, torch.float32, "meta") if packing else self.outline).nbytes

    def squared_errors(self, values: torch.Tensor, scheme: Scheme) -> torch.Tensor:
        q = self.rounded(values, scheme)
        if not isinstance(q, QuantizedTensor):
            return torch.zeros_like(values)
        return q.dequantize().sub_(values).square_()


def of_checkpoint(checkpoint: Checkpoint, skip: Rules, with_embeddings: bool) -> list[Layer]:
    found = survey(checkpoint, with_embeddings)
    return [
        Layer(
            layer_name(name), kind, outline, functools.partial(checkpoint.__getitem__, name), None
        )
        for index, kind in _chosen([each.candidate for each in found], skip, checkpoint)
        for name, outline in [(found[index].names[0], found[index].candidate.outline)]
    ]


def of_model(model: Any, checkpoint: Checkpoint, skip: Rules, with_embeddings: bool) -> list[Layer]:
    weights = weights_of(model)
    candidates = [candidate_of(weight) for weight in weights]
    if not with_embeddings:
        pairs = zip(candidates, weights, strict=True)
        candidates = [without_embeddings(candidate, model, weight) for candidate, weight in pairs]
    outlines = [item.outline for item in checkpoint.unread.values()]
    stored = max(outlines, key=torch.numel).dtype
    return [
        Layer(weight.sites[0].name, kind, values.to("meta", stored), values.detach, weight)
        for index, kind in _chosen(candidates, skip, checkpoint)
        for weight, values in [(weights[index], weights[index].tensor.detach())]
    ]


def _chosen(
    candidates: Sequence[Candidate], skip: Rules, checkpoint: Checkpoint
) -> list[tuple[int, kinds.Kind]]:
    # A plain cast suits every layer that any scheme does.
    everything, nothing = Rules.of_schemes("f32", ""), Rules((), "")
    decisions = decide(candidates, everything, nothing, skip)
    chosen = [
        (index, candidate.kind)
        for index, candidate in enumerate(candidates)
        if candidate.kind and decisions[index].packing and candidate.outline.numel()
    ]
    if not chosen:
        pairs = zip(candidates, decisions, strict=True)
        reasons = {str(d.reason or "empty"): 0 for c, d in pairs if c.outline.dim() > 1}
        raise ValueError(
            f"{checkpoint.title} has no float weights to compare: "
            f"{'; '.join(reasons) or 'it has no matrices'}"
        )
    return chosen


def decibels(signal: float, noise: float) -> float:
    if noise == 0:
        return math.inf
    ratio = signal / noise
    return 10 * math.log10(ratio) if ratio > 0 else math.nan
