"""What `quantize` makes of a DTensor."""

import torch
from torch.distributed.tensor import DTensor

from . import dequantized


class QuantizedDTensor(DTensor):
    """A DTensor whose `to_local()` is a QuantizedTensor."""

    def dequantize(self, dtype: torch.dtype | None = None) -> DTensor:
        """The values, with the same placements."""
        return dequantized(self, dtype)
