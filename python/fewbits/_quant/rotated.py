"""Puts a scheme's rotation around any back end."""

import dataclasses

import torch

from .._formats import Scheme
from . import native
from .backend import Backend
from .packing import Buffers, Packing, permuted
from .recipe import Given, Recipe

Tensor = torch.Tensor


@dataclasses.dataclass(frozen=True)
class Rotated:
    """Runs the inner back end on a float32 copy, unless the kernels can rotate as they convert."""

    inner: Backend

    def fake_quantize(
        self,
        recipe: Recipe,
        packing: Packing,
        x: Tensor,
        out: Tensor,
        mask: Tensor | None,
        given: Given,
    ) -> None:
        if self._fuses(recipe, packing, given):
            return native.convert_levels(recipe, packing, x, None, out, mask, given)
        values = self._forward(packing, x)
        self.inner.fake_quantize(recipe.unrotated, packing.unrotated, values, values, mask, given)
        rotate_into(self.inner, packing.scheme, True, packing.rotated_axis, values, out)

    def quantize(
        self, recipe: Recipe, packing: Packing, x: Tensor, out: Buffers, given: Given
    ) -> None:
        if self._fuses(recipe, packing, given):
            return native.convert_levels(recipe, packing, x, out, None, None, given)
        values = self._forward(packing, x)
        self.inner.quantize(recipe.unrotated, packing.unrotated, values, out, given)

    def dequantize(self, recipe: Recipe, packing: Packing, buffers: Buffers, out: Tensor) -> None:
        if self._fuses(recipe, packing, Given()):
            return native.convert_levels(recipe, packing, None, buffers, out, None, Given())
        values = torch.empty_like(out, dtype=torch.float32)
        self.inner.dequantize(recipe.unrotated, packing.unrotated, buffers, values)
        rotate_into(self.inner, packing.scheme, True, packing.rotated_axis, values, out)

    def _fuses(self, recipe: Recipe, packing: Packing, given: Given) -> bool:
        scheme, axis = recipe.scheme, packing.rotated_axis
        if self.inner is not native or axis is None or packing.shape[axis] % (scheme.rotation or 1):
            return False
        # The procedure for levels needs one at least, and a plain cast has none.
        if scheme.block is None:
            return False
        later = permuted(packing.shape, packing.order[packing.order.index(axis) + 1 :])
        # The procedure for levels gives a simple scheme's bits too, except in these cases.
        is_special = scheme.rule == "mse" or scheme.zero_point or recipe.element.needs_double
        has_same_bits = not (scheme._is_simple and is_special) and given.scale is None
        return has_same_bits and all(size == 1 for size in later)

    def _forward(self, packing: Packing, x: Tensor) -> Tensor:
        values = torch.empty_strided(
            packing.shape, packing.strides, dtype=torch.float32, device=x.device
        )
        rotate_into(self.inner, packing.scheme, False, packing.rotated_axis, x, values)
        return values


def rotate_into(
    backend: Backend, scheme: Scheme, is_inverse: bool, axis: int | None, x: Tensor, out: Tensor
) -> None:
    """Rotates x along that axis. Any strides will do, and a tensor with no axes has None."""
    x, out = (torch.atleast_1d(each.detach()).movedim(axis or 0, -1) for each in (x, out))
    # Rows may lie in any order, as long as both tensors agree.
    order = sorted(range(x.dim() - 1), key=out.stride().__getitem__, reverse=True)
    x, out = x.permute(*order, -1).contiguous(), out.permute(*order, -1)
    rows = out if out.is_contiguous() else torch.empty_like(x, dtype=out.dtype)
    backend.rotate(scheme, is_inverse, x, rows)
    if rows is not out:
        out.copy_(rows)
