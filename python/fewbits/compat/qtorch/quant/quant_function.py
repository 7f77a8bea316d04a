"""QPyTorch's rounding functions. The tensor's device picks the extension, and so the tie rule."""

import warnings
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Protocol

import torch
from torch import Tensor

from ...._runtime import whole_or_eager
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
    """Rounds a tensor to fixed point. The result has no gradient.

    Args:
        x: The float tensor to round.
        wl: The width in bits.
        fl: The number of fraction bits.
        clamp: Whether to clamp to the format's range.
        symmetric: Whether to drop the lowest value.
        rounding: Either "nearest" or "stochastic".

    >>> x = torch.tensor([0.3, 9.0])
    >>> fb.compat.qtorch.quant.fixed_point_quantize(x, 4, 2, rounding="nearest")
    tensor([0.2500, 1.7500])
    """
    extension = _extension_for(x, rounding)
    if rounding == "nearest":
        return extension.fixed_point_quantize_nearest(x, wl, fl, clamp, symmetric)
    return extension.fixed_point_quantize_stochastic(x, wl, fl, clamp, symmetric)


def block_quantize(x: Tensor, wl: int, dim: int = -1, rounding: str = "stochastic") -> Tensor:
    """Rounds a tensor to block floating point. The result has no gradient.

    Args:
        x: The float tensor to round.
        wl: The width of each element in bits.
        dim: The axis that has one exponent for each index, or -1 for one exponent in all.
        rounding: Either "nearest" or "stochastic".

    >>> x = torch.tensor([0.3, 3.0])
    >>> fb.compat.qtorch.quant.block_quantize(x, 4, rounding="nearest")
    tensor([0.5000, 3.0000])
    """
    extension = _extension_for(x, rounding)
    if rounding == "nearest":
        return extension.block_quantize_nearest(x, wl, dim)
    return extension.block_quantize_stochastic(x, wl, dim)


def float_quantize(x: Tensor, exp: int, man: int, rounding: str = "stochastic") -> Tensor:
    """Rounds a tensor to a float format. The result has no gradient.

    Args:
        x: The float tensor to round.
        exp: The number of exponent bits.
        man: The number of mantissa bits.
        rounding: Either "nearest" or "stochastic".

    >>> x = torch.tensor([0.3, 3.0])
    >>> fb.compat.qtorch.quant.float_quantize(x, 5, 2, rounding="nearest")
    tensor([0.3125, 3.0000])
    """
    extension = _extension_for(x, rounding)
    if rounding == "nearest":
        return extension.float_quantize_nearest(x, man, exp)
    return extension.float_quantize_stochastic(x, man, exp)


def quantizer(
    forward_number: Number | None = None,
    backward_number: Number | None = None,
    forward_rounding: str = "stochastic",
    backward_rounding: str = "stochastic",
    clamping_grad_zero: bool = False,
    backward_hooks: Sequence[Callable[[Tensor], Tensor]] = (),
) -> Callable[[Tensor], Tensor]:
    """Returns a function that rounds a tensor to one format, and its gradient to another.

    Args:
        forward_number: The format of the values, or None to leave them as they are.
        backward_number: The format of the gradient, or None to leave it as it is.
        forward_rounding, backward_rounding: Each is either "nearest" or "stochastic".
        clamping_grad_zero: Whether the gradient ends as zero where the tensor was clamped.
        backward_hooks: Functions that the gradient first passes through, if `clamping_grad_zero` is
            set.

    >>> from fewbits.compat import qtorch
    >>> rounded = qtorch.quant.quantizer(qtorch.FixedPoint(4, 2), forward_rounding="nearest")
    >>> rounded(torch.tensor([0.3]))
    tensor([0.2500])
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
    if rounding not in ("nearest", "stochastic"):
        raise AssertionError(f"rounding is {rounding!r}, but must be 'nearest' or 'stochastic'")


def _extension_for(x: Tensor, rounding: str) -> ModuleType:
    if not isinstance(x, Tensor):
        raise AssertionError(f"x must be a torch.Tensor, not {type(x).__name__}")
    _check_rounding(rounding)
    return quant_cuda if x.is_cuda else quant_cpu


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
    """This is an object rather than a closure, so that it can be pickled."""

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


class _Context(Protocol):
    saved_tensors: tuple[Tensor | None]
    options: _Quantize

    def save_for_backward(self, mask: Tensor | None) -> None: ...


class _Rounding(torch.autograd.Function):
    @staticmethod
    def forward(ctx: _Context, x: Tensor, options: _Quantize) -> Tensor:
        (number, rounding), ctx.options, mask = options.forward, options, None
        if options.masks and isinstance(number, FixedPoint):
            with_mask = getattr(
                _extension_for(x, rounding), f"fixed_point_quantize_{rounding}_mask"
            )
            y, mask = with_mask(x, number.wl, number.fl, number.symmetric)
        else:
            # It is a copy, because autograd forbids writing to an input that a Function returns.
            y = x.clone() if number is None else _round(x, number, rounding)
        ctx.save_for_backward(mask)
        return y

    @staticmethod
    @whole_or_eager
    def backward(ctx: _Context, gradient: Tensor) -> tuple[Tensor, None]:
        for hook in ctx.options.hooks if ctx.options.masks else ():
            gradient = hook(gradient)
        gradient, (mask,) = _round(gradient, *ctx.options.backward), ctx.saved_tensors
        return gradient if mask is None else gradient.masked_fill(mask.bool(), 0), None
