import torch
import torch.nn.functional as F

from ..base.QTensor import quant_func
from ._shared import Rounded


class QLinear(Rounded, torch.nn.Linear):
    """nn.Linear on a rounded input and weight. Call assign_qparams before using it."""

    _quant_output = False

    def set_quant_output(self, value: bool) -> None:
        self._quant_output = value

    def compute_err(self, *_: object, **__: object) -> None:
        raise NotImplementedError(
            "compute_err is left out: compare fewbits.fake_quantize(x, 'hif8') with x"
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        y = self._apply_rounded(F.linear, x, channels=-1)
        return quant_func(y, self._types()[0], force_fp32=True) if self._quant_output else y
