import torch

from ..number import Number
from .quant_function import quantizer

__all__ = ["Quantizer"]


class Quantizer(torch.nn.Module):
    """A module with no state that rounds its input, and that input's gradient.

    Args:
        forward_number: The format of the values, or None to leave them as they are.
        backward_number: The format of the gradient, or None to leave it as it is.
        forward_rounding, backward_rounding: Each is either "nearest" or "stochastic".

    >>> from fewbits.compat import qtorch
    >>> layer = qtorch.quant.Quantizer(qtorch.FixedPoint(4, 2), forward_rounding="nearest")
    >>> layer(torch.tensor([0.3]))
    tensor([0.2500])
    """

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
