import torch

from ._shared import Rounded
from .SLinear import SLinear


class QSLinear(Rounded, SLinear):
    """SLinear on a rounded input and weight. Call assign_qparams before using it."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self._apply_rounded(self._multiply, x, channels=-1)
