"""The few classes of layer that conversion changes."""

import torch
from torch import nn

from ..._tensor import QuantizedTensor
from ...gemm._functional import weight_only_linear
from .._training.layers import Conv2d, Linear

_TRAINING_LAYERS: dict[type, type[nn.Module]] = {Linear: nn.Linear, Conv2d: nn.Conv2d}


class PackedLinear(nn.Linear):
    """What a torch.nn.Linear becomes when its weight is packed. It is only quicker to call."""

    __module__ = "fewbits.nn"

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        # Module.__getattr__ and F.linear's way to the kernel take as long as a small product.
        weight, bias = self._parameters.get("weight"), self._parameters.get("bias")
        if type(weight) is not QuantizedTensor or (bias is None and "bias" not in self._parameters):
            return super().forward(input)
        return weight_only_linear(input, weight, bias)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, weights={getattr(self.weight, 'scheme', None)}"


def specialise(layer: nn.Module) -> None:
    """For one whose weight has been packed."""
    retire(layer)
    if type(layer) is nn.Linear:
        layer.__class__ = PackedLinear


def retire(layer: nn.Module) -> None:
    """A training layer rounds its own floats, so it becomes torch's before conversion does that."""
    if type(layer) in _TRAINING_LAYERS:
        layer.__class__ = _TRAINING_LAYERS[type(layer)]
