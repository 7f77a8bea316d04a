import torch

from ..base.QType import PLAIN_DTYPES
from ._shared import Rounded


class QConv2d(Rounded, torch.nn.Conv2d):
    """An nn.Conv2d that rounds its input and its weight.

    It takes the arguments of nn.Conv2d. Call `assign_qparams` before using it.

    >>> layer = fb.compat.quant_cy.layers.QConv.QConv2d(1, 2, 3)
    >>> layer.assign_qparams("hif8")
    >>> layer(torch.ones(1, 3, 3)).shape
    torch.Size([2, 1, 1])
    """

    _channel_axis = -3
    _q_dim = 1

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self._apply_rounded(self._convolve, x)

    def _convolve(
        self, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None
    ) -> torch.Tensor:
        input_dtype, weight_dtype = (PLAIN_DTYPES.get(Q.desc) for Q in self._types())
        dtype = weight_dtype or input_dtype
        if dtype is not None:
            x, weight = x.to(input_dtype or dtype).to(dtype), weight.to(dtype)
            bias = None if bias is None else bias.to(dtype)
        return self._conv_forward(x, weight, bias)
