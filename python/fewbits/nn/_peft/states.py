"""Keeps an adapter's file in floats, though peft saves the embeddings that it adapts with it."""

from collections.abc import Mapping
from typing import Any

import peft
import torch
from torch import nn

from ..._tensor import QuantizedTensor
from .._conversion.repacking import floats_of
from .._layers import kinds
from .wrapping import Function, wrap_function


def _get_state(get: Function, *args: Any, **kwargs: Any) -> dict[str, torch.Tensor]:
    state = get(*args, **kwargs)
    return {k: floats_of(x) if isinstance(x, QuantizedTensor) else x for k, x in state.items()}


def _set_state(
    put: Function,
    model: nn.Module,
    peft_model_state_dict: Mapping[str, torch.Tensor],
    *args: Any,
    **kwargs: Any,
) -> Any:
    own = dict(model.named_parameters(remove_duplicate=False))
    state = dict(peft_model_state_dict)
    for name, values in peft_model_state_dict.items():
        weight = own.get(name)
        is_plain = not isinstance(values, QuantizedTensor)
        if isinstance(weight, QuantizedTensor) and is_plain and values.shape == weight.shape:
            state[name] = _packed_like(weight, values)
    return put(model, state, *args, **kwargs)


def _packed_like(weight: QuantizedTensor, values: torch.Tensor) -> QuantizedTensor:
    """Values that were saved from this very weight leave its codes as they are."""
    values = values.to(weight.device)
    if torch.equal(floats_of(weight, values.dtype), values):
        return weight
    return kinds.packed(values, weight._packing)


wrap_function(peft.get_peft_model_state_dict, _get_state)
wrap_function(peft.set_peft_model_state_dict, _set_state)
