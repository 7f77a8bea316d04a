import torch
import torch.nn.functional as F

from ..base.QTensor import round_along
from ._shared import Rounded


class QLinear(Rounded, torch.nn.Linear):
    """An nn.Linear that rounds its input and its weight.

    It takes the arguments of nn.Linear. Call `assign_qparams` before using it.

    >>> layer = fb.compat.quant_cy.layers.QLinear.QLinear(4, 2)
    >>> layer.assign_qparams("hif8")
    >>> layer(torch.ones(4)).shape
    torch.Size([2])
    """

    _quant_output = False

    def set_quant_output(self, value: bool) -> None:
        self._quant_output = value

    def compute_err(self, *_: object, **__: object) -> None:
        raise NotImplementedError(
            "compute_err is left out: compare fewbits.fake_quantize(x, 'hif8') with x"
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        y = self._apply_rounded(F.linear, x)
        return round_along(y, self._types()[0].desc, -1) if self._quant_output else y
