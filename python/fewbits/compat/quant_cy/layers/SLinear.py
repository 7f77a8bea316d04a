import torch
import torch.nn.functional as F

from ._shared import Transferable, sparsified


class SLinear(Transferable, torch.nn.Linear):
    """An nn.Linear that sets the smallest elements of each row of its input to zero.

    Args:
        in_features, out_features, bias, device, dtype: These are the arguments of nn.Linear.
        sparse_ratio: The share of each row to set to zero, from 0 to 1.

    >>> layer = fb.compat.quant_cy.layers.SLinear.SLinear(4, 2, sparse_ratio=0.5)
    >>> layer(torch.ones(4)).shape
    torch.Size([2])
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        sparse_ratio: float = 0,
        *,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        if not 0 <= sparse_ratio <= 1:
            raise ValueError(f"sparse_ratio is {sparse_ratio}, but must be from 0 to 1")
        super().__init__(in_features, out_features, bias, device=device, dtype=dtype)
        self.sparse_ratio = sparse_ratio

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self._multiply(x, self.weight, self.bias)

    def _multiply(
        self, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None
    ) -> torch.Tensor:
        return F.linear(sparsified(x, self.sparse_ratio), weight, bias)
