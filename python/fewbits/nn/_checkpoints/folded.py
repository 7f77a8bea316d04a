"""Gives a fresh model the form that a folded one had when it was saved."""

from collections.abc import Iterator, Mapping

import torch
from torch import nn

from .._conversion.weight_norms import WeightNorm, had_weight_norm, weight_norms_of
from .._folding import batch_norms
from .._folding.fold import LAYERS
from .._folding.tracing import zero_bias
from .._layers.kinds import Unsuitable
from . import names

_RANKS = range(2, 6)


def is_folded(model: nn.Module) -> bool:
    """Says whether folding has changed which tensors the model has."""
    return any(
        isinstance(module, batch_norms.FoldedNorm) or had_weight_norm(module)
        for module in model.modules()
    )


def fold_like(
    model: nn.Module, tensors: Mapping[str, torch.Tensor], own_names: Mapping[str, str]
) -> None:
    """Removes the norms that `tensors` has folded. The model is wrong until they are loaded.

    Args:
        own_names: the model's name for each of the tensors, as if no module were wrapped.
    """
    stored_as = {own: name for name, own in own_names.items()}
    prefixes = [
        (names.name_without_wrappers(model, f"{name}.".lstrip(".")), module)
        for name, module in model.named_modules(remove_duplicate=False)
    ]
    has_batch_norms = any(name.endswith(batch_norms.RANK) for name in stored_as)
    for prefix, module in prefixes:
        for norm in list(_folded_weight_norms(module, prefix, stored_as)):
            norm.fold()
        marker = stored_as.get(prefix + batch_norms.RANK)
        if marker is not None and batch_norms.is_batch_norm(module):
            _hollow(module, marker, tensors[marker])
        lacks_bias = isinstance(module, LAYERS) and module._parameters.get("bias", 0) is None
        if has_batch_norms and lacks_bias and f"{prefix}bias" in stored_as:
            module.bias = zero_bias(module)


def _folded_weight_norms(
    layer: nn.Module, prefix: str, stored: Mapping[str, str]
) -> Iterator[WeightNorm]:
    for norm in weight_norms_of(layer):
        if prefix + norm.attribute in stored and prefix + norm.parts[1] not in stored:
            yield norm


def _hollow(norm: nn.Module, name: str, rank: torch.Tensor) -> None:
    if rank.dtype != torch.uint8 or rank.dim() or int(rank) not in _RANKS:
        raise ValueError(f"the checkpoint's {name!r} is not one byte from 2 to 5")
    try:
        found = batch_norms.split(norm, int(rank))
    except Unsuitable as reason:
        raise ValueError(
            f"the checkpoint's {name!r} says that a batch norm is folded, but the model's cannot "
            f"be: {reason}"
        ) from None
    batch_norms.hollow(norm, found, next(norm.buffers(), rank).device)
