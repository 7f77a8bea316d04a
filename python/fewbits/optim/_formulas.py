"""Writes the steps of torch's Adam, AdamW and SGD as expressions.

A formula holds only what changes the code of a step. What may vary from step to step is among its
numbers, so that a schedule compiles nothing.
"""

import dataclasses
import math
from typing import ClassVar

import torch

from .._quant.updates import Number
from ._moments import first_moment_ratio
from ._settings import Group, by_name

Tensor = torch.Tensor
Tensors = tuple[Tensor, ...]

# They are in sorted order, by which the general path gives each its random bits.
_MOMENTS = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")


@dataclasses.dataclass(frozen=True)
class Adam:
    maximize: bool
    adds_decay: bool  # Otherwise the weight is multiplied, as in AdamW.
    amsgrad: bool
    limits_first_moment: bool

    counts_steps: ClassVar[bool] = True

    @property
    def names(self) -> tuple[str, ...]:
        return _MOMENTS[: 2 + self.amsgrad]

    @staticmethod
    def of(group: Group) -> "tuple[Adam, tuple[Number, ...]] | None":
        if _has_tensors(*group["betas"], group["eps"], group["weight_decay"]):
            return None
        beta1, beta2, decay = map(float, (*group["betas"], group["weight_decay"]))
        adds_decay = decay != 0 and not group["decoupled_weight_decay"]
        amsgrad, ratio = bool(group["amsgrad"]), first_moment_ratio(beta1, beta2)
        is_packed = any(by_name(group["state"], name) for name in _MOMENTS[: 2 + amsgrad])
        formula = Adam(bool(group["maximize"]), adds_decay, amsgrad, bool(ratio and is_packed))
        logarithms = [math.log(beta) if beta else -math.inf for beta in (beta1, beta2)]
        passed_on = 1 - beta1, beta2, 1 - beta2, ratio or 0.0
        return formula, (_rate(group), float(group["eps"]), decay, *logarithms, *passed_on)

    def coefficients(self, steps: Tensor, *numbers: Tensor) -> Tensors:
        """Folds both bias corrections into the rate and eps."""
        rate, eps, decay, log_beta1, log_beta2, *passed_on = numbers
        first, second = -torch.expm1(steps * log_beta1), (-torch.expm1(steps * log_beta2)).sqrt()
        decay = decay if self.adds_decay else 1 - rate * decay
        return rate * second / first, eps * second, decay, *passed_on

    def step(self, p: Tensor, mean: Tensor, square: Tensor, *others: Tensor) -> Tensors:
        *peaks, gradient, rate, eps, decay, share1, beta2, share2, ratio = others
        gradient = -gradient if self.maximize else gradient
        if self.adds_decay:
            gradient = gradient + decay * p
        else:
            p = p * decay
        mean = torch.lerp(mean, gradient, share1)
        square = square * beta2 + share2 * gradient * gradient
        if self.limits_first_moment:
            # The new moments obey the same bound as the old, and their root is needed anyway.
            bound = square.sqrt() * ratio
            mean = mean.clamp(-bound, bound)
        peaks = [torch.maximum(peak, square) for peak in peaks]
        root = (peaks[0] if self.amsgrad else square).sqrt()
        return p - rate * (mean / (root + eps)), mean, square, *peaks


@dataclasses.dataclass(frozen=True)
class Sgd:
    maximize: bool
    adds_decay: bool
    has_momentum: bool
    nesterov: bool

    counts_steps: ClassVar[bool] = False

    @property
    def names(self) -> tuple[str, ...]:
        return ("momentum_buffer",) * self.has_momentum

    @staticmethod
    def of(group: Group) -> "tuple[Sgd, tuple[Number, ...]] | None":
        given = group["weight_decay"], group["momentum"], group["dampening"]
        if _has_tensors(*given):
            return None
        decay, momentum, dampening = map(float, given)
        formula = Sgd(bool(group["maximize"]), decay != 0, momentum != 0, bool(group["nesterov"]))
        return formula, (_rate(group), decay, momentum, 1 - dampening)

    def coefficients(self, steps: Tensor, *numbers: Tensor) -> Tensors:
        return numbers

    def step(self, p: Tensor, *others: Tensor) -> Tensors:
        *buffers, gradient, rate, decay, momentum, share = others
        gradient = -gradient if self.maximize else gradient
        if self.adds_decay:
            gradient = gradient + decay * p
        if not self.has_momentum:
            return (p - rate * gradient,)
        buffer = buffers[0] * momentum + share * gradient
        return p - rate * (gradient + momentum * buffer if self.nesterov else buffer), buffer


Formula = Adam | Sgd
# A subclass may take another step, so only these very classes have a formula.
_FORMULAS: dict[type, type[Formula]] = {
    torch.optim.Adam: Adam,
    torch.optim.AdamW: Adam,
    torch.optim.SGD: Sgd,
}


def formula_of(
    optimizer: torch.optim.Optimizer, group: Group
) -> tuple[Formula, tuple[Number, ...]] | None:
    """Returns a group's formula and its numbers, or None if it has none."""
    kind = _FORMULAS.get(type(optimizer))
    return kind.of(group) if kind and not group["differentiable"] else None


def _has_tensors(*numbers: Number) -> bool:
    return any(isinstance(each, Tensor) for each in numbers)


def _rate(group: Group) -> Number:
    """A rate on a GPU stays there, so that nothing waits and a CUDA graph sees it change."""
    rate = group["lr"]
    return rate.detach().float() if isinstance(rate, Tensor) else float(rate)
