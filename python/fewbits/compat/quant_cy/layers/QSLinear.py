import torch

from ._shared import Rounded
from .SLinear import SLinear


class QSLinear(Rounded, SLinear):
    """An SLinear that rounds its input and its weight.

    It takes the arguments of SLinear. Call `assign_qparams` before using it.

    >>> layer = fb.compat.quant_cy.layers.QSLinear.QSLinear(4, 2, sparse_ratio=0.5)
    >>> layer.assign_qparams("hif8")
    >>> layer(torch.ones(4)).shape
    torch.Size([2])
    """

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self._apply_rounded(self._multiply, x)
