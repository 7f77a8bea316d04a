import torch

from ..base.QType import PLAIN_DTYPES
from ._shared import Rounded


class QConv2d(Rounded, torch.nn.Conv2d):
    """nn.Conv2d on a rounded input and weight. Call assign_qparams before using it."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self._apply_rounded(self._convolve, x, channels=-3)

    def _convolve(
        self, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None
    ) -> torch.Tensor:
        input_dtype, weight_dtype = (PLAIN_DTYPES.get(Q.desc) for Q in self._types())
        dtype = weight_dtype or input_dtype
        if dtype is not None:
            x, weight = x.to(input_dtype or dtype).to(dtype), weight.to(dtype)
            bias = None if bias is None else bias.to(dtype)
        return self._conv_forward(x, weight, bias)
