from typing import Any

import torch
import torch.nn.functional as F

from ._shared import Transferable, sparsified


class SLinear(Transferable, torch.nn.Linear):
    """nn.Linear with the smallest `sparse_ratio` of each input row set to zero."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        sparse_ratio: float = 0,
        **factory: Any,
    ) -> None:
        if not 0 <= sparse_ratio <= 1:
            raise ValueError(f"sparse_ratio is {sparse_ratio}, but must be from 0 to 1")
        super().__init__(in_features, out_features, bias, **factory)
        self.sparse_ratio = sparse_ratio

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self._multiply(x, self.weight, self.bias)

    def _multiply(
        self, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None
    ) -> torch.Tensor:
        return F.linear(sparsified(x, self.sparse_ratio), weight, bias)
