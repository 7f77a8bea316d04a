import torch

from ..number import Number
from .quant_function import quantizer

__all__ = ["Quantizer"]


class Quantizer(torch.nn.Module):
    """`quantizer` as a module with no state."""

    def __init__(
        self,
        forward_number: Number | None = None,
        backward_number: Number | None = None,
        forward_rounding: str = "stochastic",
        backward_rounding: str = "stochastic",
    ) -> None:
        super().__init__()
        self.quantize = quantizer(
            forward_number, backward_number, forward_rounding, backward_rounding
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.quantize(x)
