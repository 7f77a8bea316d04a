"""What the layers have in common."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..._checks import require
from ..base.QTensor import quant_dequant_float, quant_func
from ..base.QType import QType


class Transferable(torch.nn.Module):
    weight: Any
    bias: Any

    def transfer(self, layer: Any) -> None:
        """Takes the weight, bias, device and dtype of `layer`."""
        self.to(layer.weight.device, layer.weight.dtype)
        self.weight.data.copy_(layer.weight.data.view_as(self.weight))
        if self.bias is not None:
            self.bias.data.copy_(layer.bias.data)


class Rounded(Transferable):
    """A layer whose input, weight and output gradient are rounded."""

    qparams: QType | None = None
    in_qparams: QType | None = None
    _quant_grad = True
    # The original chooses by it whether to round again in the backward pass. No value changes.
    _fast_forward = False

    def assign_qparams(self, Q: QType | str) -> None:
        self.qparams = QType(Q) if isinstance(Q, str) else Q.copy()

    def assign_input_qparams(self, Q: QType | str) -> None:
        self.in_qparams = QType(Q) if isinstance(Q, str) else Q.copy()

    def set_quant_grad(self, value: bool) -> None:
        self._quant_grad = value

    def _types(self) -> tuple[QType, QType]:
        """Those of the input and the weight."""
        require(self.qparams is not None, f"{type(self).__name__}: call assign_qparams first")
        assert self.qparams is not None
        return self.in_qparams or self.qparams, self.qparams

    def _apply_rounded(self, operation: Callable[..., Tensor], x: Tensor, channels: int) -> Tensor:
        """operation(x, weight, bias), whose output has its channels on that axis from the end."""
        input_type, weight_type = self._types()
        x = quant_func(x, input_type, force_fp32=True)
        weight = quant_func(self.weight, weight_type, force_fp32=True)
        if not self._quant_grad or not torch.is_grad_enabled():
            return operation(x, weight, self.bias)
        y = operation(x, weight, None if self.bias is None else self.bias.detach())
        return _RoundGradient.apply(y, self.bias, input_type, channels)


class _RoundGradient(torch.autograd.Function):
    """y has its bias already. The bias gets the gradient as it is, and y the rounded one."""

    @staticmethod
    def forward(ctx: Any, y: Tensor, bias: Tensor | None, Q: QType, channels: int) -> Tensor:
        ctx.Q, ctx.channels = Q, channels
        return y.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        of_bias = None
        if ctx.needs_input_grad[1]:
            of_bias = (
                gradient.movedim(ctx.channels, -1).reshape(-1, gradient.shape[ctx.channels]).sum(0)
            )
        return quant_dequant_float(gradient, ctx.Q, force_fp32=True), of_bias, None, None


def sparsified(x: Tensor, ratio: float) -> Tensor:
    """Zero where x is no larger in magnitude than its row's k-th smallest. The gradient passes."""
    count = int(x.shape[-1] * ratio)
    if count == 0:
        return x
    sizes = x.detach().abs()
    is_small = sizes <= sizes.kthvalue(count, dim=-1, keepdim=True).values
    return torch.where(is_small, x - x.detach(), x)
