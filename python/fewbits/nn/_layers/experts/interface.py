"""Says what transformers' interface for experts promises of a layer. It imports no transformers."""

import sys
from collections.abc import Callable
from typing import Protocol

import torch
from torch import nn

_MODULE = "transformers.integrations.moe"
# These multiply by torch's own functions, which quantize the input as the weight's policy says.
INTERCEPTED = ("eager", "batched_mm", "grouped_mm")
WEIGHTS = ("gate_up_proj", "up_proj", "down_proj")


class Config(Protocol):
    _experts_implementation: str | None


class Experts(Protocol):
    """The members of a layer that the fused path reads. The last two need not exist."""

    config: Config
    has_gate: bool
    has_bias: bool
    is_transposed: bool
    _apply_gate: Callable[[torch.Tensor], torch.Tensor]
    act_fn: Callable[[torch.Tensor], torch.Tensor]
    _apply_post_expert_norm: Callable[[torch.Tensor, torch.Tensor], torch.Tensor]


def is_followed_by(kind: type[nn.Module]) -> bool:
    """Says whether the class has the interface's own forward, which a subclass may replace."""
    return getattr(kind.forward, "__globals__", {}).get("__name__") == _MODULE


def weight_names(layer: Experts) -> tuple[str, str]:
    """Returns the names of the weights of the first and the second product."""
    return "gate_up_proj" if layer.has_gate else "up_proj", "down_proj"


def activation(layer: Experts) -> Callable[[torch.Tensor], torch.Tensor]:
    """Returns the function between the two products, which takes the whole of the first."""
    return layer._apply_gate if layer.has_gate else layer.act_fn


def has_norm(layer: Experts) -> bool:
    """Says whether a norm follows the second product. Earlier releases have no such flag."""
    return getattr(layer, "has_post_expert_norm", False)


def default_names() -> tuple[str | None, ...]:
    """Returns the implementations that a config names when its user has chosen none."""
    if "auto" in sys.modules[_MODULE].ALL_EXPERTS_FUNCTIONS:
        return None, "auto"
    # A release with no "auto" starts from the first, and `generate` switches to the second.
    return None, "grouped_mm", "batched_mm"
