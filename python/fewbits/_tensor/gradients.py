"""Lets a gradient pass through a quantized tensor, from its values to what they were made from."""

from collections.abc import Callable, Sequence
from typing import TypeVar

import torch
from torch.autograd.function import FunctionCtx

from .._runtime import active_transforms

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


def refuse_under_transforms(function: str) -> None:
    """Refuses to give a quantized tensor a gradient where torch.func would hide its class."""
    if any(kind.name in ("Grad", "Jvp") for kind in active_transforms()):
        raise NotImplementedError(
            f"{function}: torch.func cannot take a derivative through a quantized tensor; round a "
            "plain one with fewbits.fake_quantize, or call backward()"
        )


def has_gradient(x: torch.Tensor) -> bool:
    with torch._C.DisableTorchFunctionSubclass():
        return x.requires_grad and torch.is_grad_enabled()
