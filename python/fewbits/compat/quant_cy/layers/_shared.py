"""The base classes and functions that the layers share."""

import warnings
from collections.abc import Callable

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx

from ...._runtime import whole_or_eager
from ..._checks import require
from .._blocks import block_format
from ..base.QTensor import round_along
from ..base.QType import QType, as_qtype


class Transferable(torch.nn.Module):
    # Linear and Conv2d declare the bias with different types, so it is not declared here.
    weight: Tensor

    @property
    def _bias(self) -> Tensor | None:
        return self.bias if isinstance(self.bias, Tensor) else None

    def transfer(self, layer: torch.nn.Linear | torch.nn.Conv2d) -> None:
        """Takes the weight, bias, device and dtype of `layer`."""
        self.to(layer.weight.device, layer.weight.dtype)
        self.weight.data.copy_(layer.weight.data.view_as(self.weight))
        if (bias := self._bias) is not None:
            if layer.bias is None:
                raise ValueError("transfer: this layer has a bias, but the other has none")
            bias.data.copy_(layer.bias.data)


class Rounded(Transferable):
    """A layer whose input, weight and output gradient are rounded."""

    qparams: QType | None = None
    in_qparams: QType | None = None
    _quant_grad = True
    # The original's flag for keeping rounded operands has no effect here, where they are kept.
    _fast_forward = False
    # Blocks lie along this axis of the input, the weight and the output. It counts from the end,
    # so that it also fits an input without a batch axis.
    _channel_axis = -1
    # This is the original's number for that axis, which `qparams.q_dim` shows.
    _q_dim = -1

    def assign_qparams(self, Q: QType | str) -> None:
        self.qparams = self._along_channels(Q)

    def assign_input_qparams(self, Q: QType | str) -> None:
        self.in_qparams = self._along_channels(Q)

    def set_quant_grad(self, value: bool) -> None:
        self._quant_grad = value

    def _along_channels(self, Q: QType | str) -> QType:
        Q = as_qtype(Q)
        if Q.q_dim not in (-1, self._q_dim, self._channel_axis) and block_format(Q.desc):
            warnings.warn(
                f"{type(self).__name__}: the dim {Q.q_dim} of {Q.desc!r} has no effect, because "
                f"this layer's blocks always lie along dim {self._q_dim}",
                stacklevel=3,
            )
        return Q.dim_(self._q_dim)

    def _types(self) -> tuple[QType, QType]:
        """Returns the formats of the input and of the weight."""
        require(self.qparams is not None, f"{type(self).__name__}: call assign_qparams first")
        assert self.qparams is not None
        return self.in_qparams or self.qparams, self.qparams

    def _apply_rounded(self, operation: Callable[..., Tensor], x: Tensor) -> Tensor:
        """Calls operation(x, weight, bias) with the input and the weight rounded."""
        input_type, weight_type = self._types()
        x = round_along(x, input_type.desc, self._channel_axis)
        weight = round_along(self.weight, weight_type.desc, self._channel_axis)
        if not self._quant_grad or not torch.is_grad_enabled():
            return operation(x, weight, self._bias)
        y = operation(x, weight, None if self._bias is None else self._bias.detach())
        return _RoundGradient.apply(y, self.bias, input_type.desc, self._channel_axis)


class _Context(FunctionCtx):
    needs_input_grad: tuple[bool, ...]
    desc: str
    channels: int


class _RoundGradient(torch.autograd.Function):
    """Rounds the gradient of y, which already includes the bias. The bias's is not rounded."""

    @staticmethod
    def forward(ctx: _Context, y: Tensor, bias: Tensor | None, desc: str, channels: int) -> Tensor:
        ctx.desc, ctx.channels = desc, channels
        return y.clone()

    @staticmethod
    @whole_or_eager
    def backward(ctx: _Context, gradient: Tensor) -> tuple[Tensor | None, ...]:
        of_bias = None
        if ctx.needs_input_grad[1]:
            of_bias = (
                gradient.movedim(ctx.channels, -1).reshape(-1, gradient.shape[ctx.channels]).sum(0)
            )
        return round_along(gradient.detach(), ctx.desc, ctx.channels), of_bias, None, None


def sparsified(x: Tensor, ratio: float) -> Tensor:
    """Zeroes the given share of each row, smallest magnitudes first. The gradient passes."""
    count = int(x.shape[-1] * ratio)
    if count == 0:
        return x
    sizes = x.detach().abs()
    is_small = sizes <= sizes.kthvalue(count, dim=-1, keepdim=True).values
    return torch.where(is_small, x - x.detach(), x)
