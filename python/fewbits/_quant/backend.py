"""Declares what a back end of quantization provides."""

from typing import Protocol

import torch

from .._formats import Scheme
from .packing import Buffers, Packing
from .recipe import Given, Recipe

Tensor = torch.Tensor


class Converter(Protocol):
    """Every tensor that it gets is dense, in the packing's order."""

    def fake_quantize(
        self,
        recipe: Recipe,
        packing: Packing,
        x: Tensor,
        out: Tensor,
        mask: Tensor | None,
        given: Given,
    ) -> None: ...

    def quantize(
        self, recipe: Recipe, packing: Packing, x: Tensor, out: Buffers, given: Given
    ) -> None: ...

    def dequantize(
        self, recipe: Recipe, packing: Packing, buffers: Buffers, out: Tensor
    ) -> None: ...


class Backend(Converter, Protocol):
    """A module of kernels. It converts only under schemes that have no rotation."""

    def rotate(self, scheme: Scheme, is_inverse: bool, x: Tensor, out: Tensor) -> None:
        """Rotates a contiguous tensor along its last axis."""

    def min_max(self, x: Tensor) -> Tensor: ...
