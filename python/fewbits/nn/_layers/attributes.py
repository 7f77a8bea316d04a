"""Puts a property in the place of a layer's weight, so that reading it may give a stand-in."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from ..._runtime import whole_or_eager


def stored(layer: nn.Module, attribute: str) -> torch.Tensor | None:
    """Returns the parameter, or the tensor that pruning or a parametrization has put there."""
    if attribute in layer._parameters:
        return layer._parameters[attribute]
    if attribute in layer.__dict__:
        return layer.__dict__[attribute]
    if attribute in layer._buffers:
        return layer._buffers[attribute]
    if nn.utils.parametrize.is_parametrized(layer, attribute):
        return getattr(layer, attribute)
    raise AttributeError(attribute)


def weight_property(attribute: str, shown: Callable[[Any, str], torch.Tensor | None]) -> property:
    """A property comes before the instance's own attributes, among which pruning puts a weight."""

    @whole_or_eager
    def get(layer: nn.Module) -> torch.Tensor | None:
        return shown(layer, attribute)

    def put(layer: nn.Module, value: torch.Tensor) -> None:
        layer.__dict__[attribute] = value

    def remove(layer: nn.Module) -> None:
        del layer.__dict__[attribute]

    return property(get, put, remove)
