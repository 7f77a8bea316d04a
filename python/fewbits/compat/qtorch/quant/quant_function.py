"""QPyTorch's rounding functions. The tensor's device picks the extension, and so the tie rule."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ... import quant_cpu, quant_cuda
from ..._checks import require
from ..number import BlockFloatingPoint, FixedPoint, FloatingPoint, Number

__all__ = ["block_quantize", "fixed_point_quantize", "float_quantize", "quantizer"]


def fixed_point_quantize(
    x: Tensor,
    wl: int,
    fl: int,
    clamp: bool = True,
    symmetric: bool = False,
    rounding: str = "stochastic",
) -> Tensor:
    return _function(x, "fixed_point_quantize_{}", rounding)(x, wl, fl, clamp, symmetric)


def block_quantize(x: Tensor, wl: int, dim: int = -1, rounding: str = "stochastic") -> Tensor:
    return _function(x, "block_quantize_{}", rounding)(x, wl, dim)


def float_quantize(x: Tensor, exp: int, man: int, rounding: str = "stochastic") -> Tensor:
    return _function(x, "float_quantize_{}", rounding)(x, man, exp)


def quantizer(
    forward_number: Number | None = None,
    backward_number: Number | None = None,
    forward_rounding: str = "stochastic",
    backward_rounding: str = "stochastic",
    clamping_grad_zero: bool = False,
    backward_hooks: Sequence[Callable[[Tensor], Tensor]] = (),
) -> Callable[[Tensor], Tensor]:
    """A function that rounds a tensor to `forward_number`, and its gradient to `backward_number`.

    With `clamping_grad_zero`, the gradient first passes through `backward_hooks`, and ends as zero
    where the tensor was clamped.
    """
    for number, rounding in (
        (forward_number, forward_rounding),
        (backward_number, backward_rounding),
    ):
        _check_rounding(rounding)
        is_known = isinstance(number, FixedPoint | FloatingPoint | BlockFloatingPoint | None)
        require(is_known, f"quantizer: {number!r} is not one of qtorch's number formats")
    if clamping_grad_zero and forward_number is not None:
        if not isinstance(forward_number, FixedPoint):
            raise ValueError(f"clamping_grad_zero needs a FixedPoint, not {forward_number}")
        require(forward_number.clamp, "clamping_grad_zero needs a FixedPoint with clamp=True")
    # QPyTorch ignores these too, and results depend on it.
    if backward_hooks and not clamping_grad_zero:
        warnings.warn("backward_hooks are ignored without clamping_grad_zero", stacklevel=2)
    if clamping_grad_zero and backward_number is None:
        message = "clamping_grad_zero and backward_hooks are ignored without a backward_number"
        warnings.warn(message, stacklevel=2)
    masks = clamping_grad_zero and backward_number is not None
    return _Quantize(
        (forward_number, forward_rounding),
        (backward_number, backward_rounding),
        masks,
        backward_hooks,
    )


def _check_rounding(rounding: str) -> None:
    is_known = rounding in ("nearest", "stochastic")
    require(is_known, f"rounding is {rounding!r}, but must be 'nearest' or 'stochastic'")


def _function(x: Tensor, name: str, rounding: str) -> Callable[..., Any]:
    require(isinstance(x, Tensor), f"x must be a torch.Tensor, not {type(x).__name__}")
    _check_rounding(rounding)
    return getattr(quant_cuda if x.is_cuda else quant_cpu, name.format(rounding))


def _round(x: Tensor, number: Number | None, rounding: str) -> Tensor:
    if isinstance(number, FixedPoint):
        return fixed_point_quantize(
            x, number.wl, number.fl, number.clamp, number.symmetric, rounding
        )
    if isinstance(number, FloatingPoint):
        return float_quantize(x, number.exp, number.man, rounding)
    if isinstance(number, BlockFloatingPoint):
        return block_quantize(x, number.wl, number.dim, rounding)
    return x


class _Quantize:
    """An object rather than a closure, so that it can be pickled."""

    def __init__(
        self,
        forward: tuple[Number | None, str],
        backward: tuple[Number | None, str],
        masks: bool,
        hooks: Sequence[Callable[[Tensor], Tensor]],
    ) -> None:
        self.forward, self.backward, self.masks, self.hooks = forward, backward, masks, hooks

    def __call__(self, x: Tensor) -> Tensor:
        return _Rounding.apply(x, self)


class _Rounding(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, options: _Quantize) -> Tensor:
        (number, rounding), ctx.options, mask = options.forward, options, None
        if options.masks and isinstance(number, FixedPoint):
            with_mask = _function(x, "fixed_point_quantize_{}_mask", rounding)
            y, mask = with_mask(x, number.wl, number.fl, number.symmetric)
        else:
            # A copy, because autograd forbids writing to an input that a Function returns.
            y = x.clone() if number is None else _round(x, number, rounding)
        ctx.save_for_backward(mask)
        return y

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        for hook in ctx.options.hooks if ctx.options.masks else ():
            gradient = hook(gradient)
        gradient, (mask,) = _round(gradient, *ctx.options.backward), ctx.saved_tensors
        return gradient if mask is None else gradient.masked_fill(mask.bool(), 0), None
