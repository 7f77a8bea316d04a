import warnings
from collections.abc import Callable, Iterator
from typing import Any, TypeVar, overload

import torch
from torch import Tensor
from torch.optim import SGD, Adam, Optimizer
from torch.optim.optimizer import StateDict

from ..._checks import require

__all__ = ["OptimLP"]

_Loss = TypeVar("_Loss")
Rounding = Callable[[Tensor], Tensor] | None
_OWN_FIELDS = (
    *("optim", "weight_acc", "grad_scaling"),
    *("weight_quant", "grad_quant", "momentum_quant", "acc_quant"),
)


class OptimLP(Optimizer):
    """Wraps SGD or Adam, and rounds its weights, gradients, momentum and accumulators.

    Args:
        optim: The optimizer to wrap.
        weight_quant: A function that rounds each weight after a step.
        grad_scaling: A factor for each gradient before `grad_quant`. It is never divided out.
        grad_quant: A function that rounds each gradient before a step.
        momentum_quant: A function that rounds the optimizer's state after a step.
        acc_quant: A function that rounds the accumulators. With it, updates go to a copy of each
            weight, which is kept in `weight_acc`.

    >>> weight = torch.nn.Parameter(torch.tensor([2.0]))
    >>> weight.grad = torch.tensor([0.8])
    >>> sgd = torch.optim.SGD([weight], lr=1.0)
    >>> fb.compat.qtorch.optim.OptimLP(sgd, weight_quant=torch.round).step()
    >>> weight.item()
    1.0
    """

    def __init__(
        self,
        optim: Optimizer,
        weight_quant: Rounding = None,
        grad_scaling: float = 1.0,
        grad_quant: Rounding = None,
        momentum_quant: Rounding = None,
        acc_quant: Rounding = None,
    ) -> None:
        require(isinstance(optim, SGD | Adam), f"optim is {type(optim).__name__}, not SGD or Adam")
        require(grad_scaling > 0, f"grad_scaling is {grad_scaling}, but must be positive")
        if grad_scaling != 1 and grad_quant is None:
            warnings.warn("grad_scaling is ignored without grad_quant", stacklevel=2)
        self.optim, self.grad_scaling = optim, grad_scaling
        self.weight_quant, self.grad_quant = weight_quant, grad_quant
        self.momentum_quant, self.acc_quant = momentum_quant, acc_quant
        self.weight_acc: dict[Tensor, Tensor] = {}
        super().__init__(optim.param_groups, optim.defaults)
        self._share_with_inner()

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        if self.acc_quant is not None:
            self.weight_acc.update({p: p.detach().clone() for p in param_group["params"]})

    @overload
    def step(self, closure: None = None) -> None: ...

    @overload
    def step(self, closure: Callable[[], _Loss]) -> _Loss: ...

    def step(self, closure: Callable[[], _Loss] | None = None) -> _Loss | None:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        with torch.no_grad():
            self._before_update()
            self.optim.step()
            self._after_update()
        return loss

    def state_dict(self) -> StateDict:
        accumulators = [self.weight_acc[p] for p in self._weights() if p in self.weight_acc]
        return {**self.optim.state_dict(), "weight_acc": accumulators}

    def load_state_dict(self, state_dict: StateDict) -> None:
        self.optim.load_state_dict({k: v for k, v in state_dict.items() if k != "weight_acc"})
        self._share_with_inner()
        if self.acc_quant is not None:
            # QPyTorch's own checkpoints have none, and then the weights are the best there is.
            saved = state_dict.get("weight_acc") or self._weights()
            for weight, accumulator in zip(self._weights(), saved, strict=True):
                self.weight_acc[weight] = accumulator.detach().to(weight, copy=True)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), **{name: getattr(self, name) for name in _OWN_FIELDS}}

    def _share_with_inner(self) -> None:
        self.param_groups, self.state = self.optim.param_groups, self.optim.state

    def _weights(self) -> Iterator[Tensor]:
        return (weight for group in self.param_groups for weight in group["params"])

    def _before_update(self) -> None:
        for weight in self._weights():
            if self.grad_quant is not None and weight.grad is not None:
                weight.grad.copy_(self.grad_quant(weight.grad * self.grad_scaling))
            if self.acc_quant is not None:
                # As in QPyTorch, writing to .data keeps a graph that saved the weight usable.
                weight.data.copy_(self.weight_acc[weight])

    def _after_update(self) -> None:
        is_sgd = isinstance(self.optim, SGD)
        for weight in self._weights():
            if self.acc_quant is not None:
                self.weight_acc[weight] = self.acc_quant(weight.data).clone()
                weight.data.copy_(self.weight_acc[weight])
            if self.weight_quant is not None:
                weight.data.copy_(self.weight_quant(weight.data))
            if self.momentum_quant is not None and weight.grad is not None:
                state = self.state.get(weight, {})
                for key in ("momentum_buffer",) if is_sgd else ("exp_avg", "exp_avg_sq"):
                    if state.get(key) is not None:
                        state[key] = self.momentum_quant(state[key])
