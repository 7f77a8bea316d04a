"""Lets a gradient pass through a quantized tensor, from its values to what they were made from."""

from collections.abc import Callable, Sequence
from typing import TypeVar

import torch
from torch.autograd.function import FunctionCtx

Made = TypeVar("Made", bound=torch.Tensor)


class _StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(source: torch.Tensor, make: Callable[[], torch.Tensor]) -> torch.Tensor:
        return make()

    @staticmethod
    def setup_context(ctx: FunctionCtx, inputs: Sequence[object], output: torch.Tensor) -> None:
        pass

    @staticmethod
    def backward(ctx: FunctionCtx, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        return gradient, None


def straight_through(source: torch.Tensor, make: Callable[[], Made]) -> Made:
    """Returns the new tensor that `make` gives, and hands its gradient to `source` unchanged."""
    return _StraightThrough.apply(source, make) if has_gradient(source) else make()


def has_gradient(x: torch.Tensor) -> bool:
    with torch._C.DisableTorchFunctionSubclass():
        return x.requires_grad and torch.is_grad_enabled()
