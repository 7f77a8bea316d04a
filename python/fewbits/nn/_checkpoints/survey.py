"""Tells which of a checkpoint's tensors are layers' weights, and of what kind. It reads none.

Where transformers knows the model, an empty one says so. Otherwise names and shapes do.
"""

import re
from collections.abc import Container
from typing import TYPE_CHECKING, NamedTuple

import torch

from ..._runtime import FLOAT_DTYPES
from ..._tensor import QuantizedTensor
from .._conversion.convert import candidate_of
from .._conversion.patterns import Label, Pattern
from .._conversion.plan import Candidate
from .._conversion.weights import Weight, weights_of
from .._layers.kinds import Kind
from .names import names_in_model
from .pretrained import empty_like
from .reading import Checkpoint, grouped

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_EMBEDDING = re.compile(r"(^|\.)(\w*embed\w*|wte|wpe|shared)\.weight$")
_HEAD = re.compile(r"(^|\.)(lm_head|embed_out)\.weight$")
_ROUTER = re.compile(r"\.(gate|router)\.weight$")
# These models store their matrices as (inputs, outputs).
_WITH_CONV1D = ("gpt2", "openai-gpt", "imagegpt")
_WITH_TRANSPOSED_EXPERTS = ("gpt_oss", "llama4", "llama4_text")


class Found(NamedTuple):
    """One tensor of a checkpoint.

    Attributes:
        names: its names in the checkpoint.
        candidate: what `decide` needs to know of it.
        with_inputs: the labels whose layers can quantize their input.
    """

    names: list[str]
    candidate: Candidate
    with_inputs: list[str]


def survey(
    checkpoint: Checkpoint,
    model: "PreTrainedModel | None",
    with_embeddings: bool,
    named: Container[Pattern] = (),
) -> list[Found]:
    """Returns what each tensor is.

    Args:
        model: what `known_model` gave.
        named: the tensors that count as weights though their names do not end in "weight".
    """
    own = names_in_model(model, checkpoint) if model else {}
    weights = weights_of(model) if model else []
    weight_of = {site.label.name: weight for weight in weights for site in weight.sites}
    found = []
    for names, _ in grouped(checkpoint):
        outline = checkpoint.unread[names[0]].outline
        weight = weight_of.get(own.get(names[0], ""))
        if weight is None or weight.tensor.shape != outline.shape:
            is_named = any(name in named or name in checkpoint.simulated for name in names)
            each = _guessed(names, outline, checkpoint, is_named)
        else:
            each = _known(names, outline, weight, own)
        if not with_embeddings:
            each = each._replace(candidate=without_embeddings(each.candidate, model, weight))
        found.append(each)
    return found


def without_embeddings(
    candidate: Candidate, model: "PreTrainedModel | None", weight: Weight | None
) -> Candidate:
    """Returns the candidate with an obstacle, if it is an embedding or the output head."""
    if is_embedding_or_head(candidate, model, weight):
        return candidate._replace(obstacle="an embedding or the output head; see --embeddings")
    return candidate


def is_embedding_or_head(
    candidate: Candidate, model: "PreTrainedModel | None", weight: Weight | None
) -> bool:
    head = model.get_output_embeddings() if model and weight else None
    is_head = any(_HEAD.search(label.name) for label in candidate.labels) or (
        weight is not None and any(site.holder is head for site in weight.sites)
    )
    return candidate.kind is not None and (is_head or candidate.kind is Kind.EMBEDDING)


def known_model(checkpoint: Checkpoint) -> "PreTrainedModel | None":
    """Returns an empty model of transformers, or None if that cannot build one."""
    try:
        return empty_like(checkpoint)
    except (ImportError, ValueError):
        return None


def _known(names: list[str], outline: torch.Tensor, weight: Weight, own: dict[str, str]) -> Found:
    """Describes a tensor by the weight that it is in the empty model."""
    stored_as = {own[name]: name for name in names if name in own}
    labels, with_inputs = [], []
    for site in weight.sites:
        name = stored_as.get(site.label.name, site.label.name)
        labels += list(dict.fromkeys([site.label._replace(name=name), site.label]))
        with_inputs += [name] * site.shows_its_input
    obstacle = weight.obstacle if outline.dtype in FLOAT_DTYPES else "not floats"
    candidate = candidate_of(weight)._replace(labels=labels, outline=outline, obstacle=obstacle)
    return Found(names, candidate, with_inputs)


def _guessed(
    names: list[str], outline: torch.Tensor, checkpoint: Checkpoint, is_named: bool
) -> Found:
    """Describes a tensor by its name and its shape alone."""
    config = checkpoint.source.config
    name, rank, model_type = names[0], outline.dim(), config.get("model_type")
    is_weight = name.rpartition(".")[2] == "weight"
    # Any other matrix may be a mask or a table of positions, which rounding would ruin.
    if not (is_weight or is_named or isinstance(outline, QuantizedTensor)):
        kind = None
    elif rank == 3 and ".experts." in f".{name}":
        is_transposed = model_type in _WITH_TRANSPOSED_EXPERTS
        kind = Kind.TRANSPOSED_EXPERTS if is_transposed else Kind.EXPERTS
    elif 3 <= rank <= 5:
        # Only a bias can show that the first axis does not count the outputs.
        bias = checkpoint.unread.get(f"{name.removesuffix('weight')}bias")
        outputs = len(outline) if bias is None else bias.outline.numel()
        is_transposed = outputs != len(outline) and outputs % max(outline.shape[1], 1) == 0
        kind = Kind.TRANSPOSED_CONVOLUTION if is_transposed else Kind.CONVOLUTION
    elif rank == 2 and any(_EMBEDDING.search(each) for each in names):
        kind = Kind.EMBEDDING
    elif rank == 2 and not _ROUTER.search(name):
        is_transposed = model_type in _WITH_CONV1D and ".c_" in name
        kind = Kind.TRANSPOSED if is_transposed else Kind.LINEAR
    else:
        kind = None
    obstacle = None if kind else "not a layer's weight, by its name and shape"
    if outline.dtype not in FLOAT_DTYPES:
        obstacle = "not floats"
    labels = [Label(each) for each in names]
    if kind is Kind.EMBEDDING and config.get("tie_word_embeddings") and "position" not in name:
        labels.append(Label("lm_head.weight"))
    shows_input = is_weight and kind is not None and kind.takes_an_input
    return Found(names, Candidate(labels, outline, kind, obstacle), names * shows_input)
