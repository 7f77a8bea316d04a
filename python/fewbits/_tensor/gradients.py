"""Lets a gradient pass through a quantized tensor, from its values to what they were made from."""

from collections.abc import Callable, Sequence
from typing import TypeVar

import torch
from torch._C._functorch import get_unwrapped, is_functorch_wrapped_tensor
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
        # A compiler that traces a packed result takes its gradient to be packed too.
        return (gradient.dequantize() if hasattr(gradient, "_contents") else gradient), None


def straight_through(source: torch.Tensor, make: Callable[[], Made]) -> Made:
    """Returns the new tensor that `make` gives, and hands its gradient to `source` unchanged."""
    return _StraightThrough.apply(source, make) if has_gradient(source) else make()


def refuse_under_transforms(function: str, *sources: object) -> None:
    """Refuses to make a quantized tensor whose gradient torch.func could not hand to `sources`."""
    if active_transforms() and any(_has_gradient_at_any_level(x) for x in sources):
        raise lost_gradient(function, "torch.func")


def lost_gradient(function: str, where: str) -> NotImplementedError:
    return NotImplementedError(
        f"{function}: {where} cannot pass a gradient through a quantized tensor; round a plain one "
        "with fewbits.fake_quantize, or use torch.no_grad()"
    )


def _has_gradient_at_any_level(x: object) -> bool:
    """A transform's wrapper hides whether the tensor inside it needs a gradient."""
    if not isinstance(x, torch.Tensor):
        return False
    is_wrapper = is_functorch_wrapped_tensor(x)
    return has_gradient(x) or (is_wrapper and _has_gradient_at_any_level(get_unwrapped(x)))


def has_gradient(x: torch.Tensor) -> bool:
    with torch._C.DisableTorchFunctionSubclass():
        return x.requires_grad and torch.is_grad_enabled()
