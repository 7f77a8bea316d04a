"""The forward of stacked experts that train in low precision."""

from typing import Any

import torch

from ...._ops import multiply
from ..._training import passes
from ..._training.precision import GROUPS
from . import interface
from .forward import biased, within_groups
from .layer import check_shapes
from .projection import Projection
from .routing import Routing
from .training_rows import TrainingRows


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
    x, routing, count = hidden_states, Routing.of(top_k_index), layer.num_experts
    # A weight's gradient may have blocks along the rows, which must not mix experts.
    multiples = [own.alignment if (own := layer._settings.get(k)) else 1 for k in (first, second)]
    plain = TrainingRows.of(routing, count)
    up = plain.padded(routing, multiples[0])
    down = up if multiples[1] == multiples[0] else plain.padded(routing, multiples[1])

    # The model's own code gets no padding, since it may count rows or look across them.
    def finished(name: str, rows: TrainingRows, y: torch.Tensor) -> torch.Tensor:
        y = plain.taken_from(rows, y)
        return biased(y, getattr(layer, f"{name}_bias"), routing.experts) if layer.has_bias else y

    y = _product(layer, first, up.gathered(x), up)
    hidden = interface.activation(layer)(finished(first, up, y))
    y = _product(layer, second, down.taken_from(plain, hidden), down)
    if layer.has_bias or interface.has_norm(layer):
        y, down = finished(second, down, y), plain
    if interface.has_norm(layer):
        y = within_groups(layer._apply_post_expert_norm, y, routing.experts, count)
    return down.summed(y, top_k_weights).to(x.dtype)


def _product(layer: Any, name: str, x: torch.Tensor, rows: TrainingRows) -> torch.Tensor:
    weight, settings = getattr(layer, name), layer._settings.get(name)
    if settings is None:
        return multiply(*Projection(weight, None, layer.is_transposed, None).whole(x, rows.offsets))
    weight = weight.transpose(1, 2) if layer.is_transposed else weight
    own_rows = rows.own_rows if rows.multiple > 1 else None
    return passes.multiply(settings, GROUPS, x, weight, None, (), rows.offsets, own_rows)
