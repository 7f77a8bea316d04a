"""The base classes and functions that the layers share."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx

from ..._checks import require
from ..base.QTensor import quant_dequant_float, quant_func
from ..base.QType import QType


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
    # In the original, this decides whether the backward pass rounds again. It changes no value.
    _fast_forward = False

    def assign_qparams(self, Q: QType | str) -> None:
        self.qparams = QType(Q) if isinstance(Q, str) else Q.copy()

    def assign_input_qparams(self, Q: QType | str) -> None:
        self.in_qparams = QType(Q) if isinstance(Q, str) else Q.copy()

    def set_quant_grad(self, value: bool) -> None:
        self._quant_grad = value

    def _types(self) -> tuple[QType, QType]:
        """Returns the formats of the input and of the weight."""
        require(self.qparams is not None, f"{type(self).__name__}: call assign_qparams first")
        assert self.qparams is not None
        return self.in_qparams or self.qparams, self.qparams

    def _apply_rounded(self, operation: Callable[..., Tensor], x: Tensor, channels: int) -> Tensor:
        """Calls operation(x, weight, bias). `channels` is the channel axis, from the end."""
        input_type, weight_type = self._types()
        x = quant_func(x, input_type, force_fp32=True)
        weight = quant_func(self.weight, weight_type, force_fp32=True)
        if not self._quant_grad or not torch.is_grad_enabled():
            return operation(x, weight, self._bias)
        y = operation(x, weight, None if self._bias is None else self._bias.detach())
        return _RoundGradient.apply(y, self.bias, input_type, channels)


class _Context(FunctionCtx):
    needs_input_grad: tuple[bool, ...]
    Q: QType
    channels: int


class _RoundGradient(torch.autograd.Function):
    """Rounds the gradient of y, which already includes the bias. The bias's is not rounded."""

    @staticmethod
    def forward(ctx: _Context, y: Tensor, bias: Tensor | None, Q: QType, channels: int) -> Tensor:
        ctx.Q, ctx.channels = Q, channels
        return y.clone()

    @staticmethod
    def backward(ctx: _Context, gradient: Tensor) -> tuple[Tensor | None, ...]:
        of_bias = None
        if ctx.needs_input_grad[1]:
            of_bias = (
                gradient.movedim(ctx.channels, -1).reshape(-1, gradient.shape[ctx.channels]).sum(0)
            )
        return quant_dequant_float(gradient, ctx.Q, force_fp32=True), of_bias, None, None


def sparsified(x: Tensor, ratio: float) -> Tensor:
    """Zeroes the given share of each row, smallest magnitudes first. The gradient passes."""
    count = int(x.shape[-1] * ratio)
    if count == 0:
        return x
    sizes = x.detach().abs()
    is_small = sizes <= sizes.kthvalue(count, dim=-1, keepdim=True).values
    return torch.where(is_small, x - x.detach(), x)
