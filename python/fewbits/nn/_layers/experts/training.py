"""The forward of stacked experts that train in low precision."""

from typing import Any

import torch

from . import interface
from .forward import Stage, composed
from .layer import check_shapes, parts_of
from .projection import Projection
from .routing import Routing


def forward(
    layer: Any, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor
) -> torch.Tensor:
    name = layer.config._experts_implementation
    # Torch's own implementations differ only in how they call the products that we replace.
    if name not in (None, "auto", *interface.INTERCEPTED):
        raise ValueError(
            f"the experts implementation {name!r} has kernels of its own, which would not quantize "
            "these experts: call model.set_experts_implementation('grouped_mm')"
        )
    layer._note_own_call()
    check_shapes(hidden_states, top_k_index, top_k_weights)
    first, second = interface.weight_names(layer)
    parts = parts_of(layer, _stage(layer, first), _stage(layer, second))
    return composed(parts, hidden_states, Routing.of(top_k_index), top_k_weights)


def _stage(layer: Any, name: str) -> Stage:
    bias = getattr(layer, f"{name}_bias") if layer.has_bias else None
    projection = Projection(getattr(layer, name), bias, layer.is_transposed, None)
    return Stage(projection, None, layer._settings.get(name))
