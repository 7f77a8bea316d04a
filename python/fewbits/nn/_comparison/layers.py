"""Finds the layers to compare, and gives the size and the error of each under a scheme."""

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

import torch

from ..._formats import Scheme
from ..._quant import Packing
from ..._tensor import QuantizedTensor
from .._checkpoints.reading import Checkpoint
from .._checkpoints.survey import known_model, survey, without_embeddings
from .._conversion.convert import candidate_of
from .._conversion.patterns import Rules, layer_name
from .._conversion.plan import Candidate, decide
from .._conversion.siblings import global_scales
from .._conversion.weights import Weight, weights_of
from .._layers import kinds

if TYPE_CHECKING:
    from transformers import PreTrainedModel


class Choice(NamedTuple):
    """How one layer is rounded."""

    scheme: Scheme
    global_scale: torch.Tensor | None  # This is set if the layer shares it with its siblings.


class Layer(NamedTuple):
    """One weight to compare.

    Attributes:
        outline: a tensor with its shape, and with the dtype that the checkpoint has.
        read: returns its values.
        weight: its place in the model, or None if no model was loaded.
    """

    name: str
    kind: kinds.Kind
    outline: torch.Tensor
    read: Callable[[], torch.Tensor]
    weight: Weight | None

    def packing(self, scheme: Scheme) -> Packing | None:
        """Returns the packing, or None if the scheme does not suit the layer."""
        try:
            return kinds.packing_for(self.kind, self.outline, scheme)
        except kinds.Unsuitable:
            return None

    def rounded(
        self, values: torch.Tensor, scheme: Scheme, global_scale: torch.Tensor | None = None
    ) -> torch.Tensor:
        packing = self.packing(scheme)
        if packing is None:
            return values
        return kinds.packed(values, packing, global_scale=global_scale)

    def nbytes(self, scheme: Scheme) -> int:
        packing = self.packing(scheme)
        return (kinds.empty(packing, torch.float32, "meta") if packing else self.outline).nbytes

    def squared_errors(self, values: torch.Tensor, choice: Choice) -> torch.Tensor:
        q = self.rounded(values, *choice)
        if not isinstance(q, QuantizedTensor):
            return torch.zeros_like(values)
        return q.dequantize().sub_(values).square_()


def choices(layers: Sequence[Layer], plans: Sequence[Sequence[Scheme]]) -> list[list[Choice]]:
    """Returns each plan's schemes, with the global scales that `fewbits quantize` would give."""
    by_name = {layer.name: layer for layer in layers}
    ends_of = functools.cache(lambda name: kinds.ends_of(by_name[name].read()).cpu())
    found = []
    for plan in plans:
        pairs = list(zip(layers, plan, strict=True))
        scale_of = global_scales({k.name: s for k, s in pairs if k.packing(s)}, ends_of)
        found.append([Choice(scheme, scale_of(layer.name)) for layer, scheme in pairs])
    return found


def of_checkpoint(checkpoint: Checkpoint, skip: Rules, with_embeddings: bool) -> list[Layer]:
    # A file with no layers' weights in it is taken for a collection of matrices.
    has_weights = any(
        name.rpartition(".")[2] == "weight" and item.outline.dim() > 1
        for name, item in checkpoint.unread.items()
    )
    matrices = {name for name, item in checkpoint.unread.items() if item.outline.dim() == 2}
    model = known_model(checkpoint)
    found = survey(checkpoint, model, with_embeddings, () if has_weights else matrices)
    return [
        Layer(
            layer_name(name), kind, outline, functools.partial(checkpoint.__getitem__, name), None
        )
        for index, kind in _chosen([each.candidate for each in found], skip, checkpoint)
        for name, outline in [(found[index].names[0], found[index].candidate.outline)]
    ]


def of_model(
    model: "PreTrainedModel", checkpoint: Checkpoint, skip: Rules, with_embeddings: bool
) -> list[Layer]:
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
