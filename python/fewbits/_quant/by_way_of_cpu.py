"""This back end runs the CPU's kernels on copies of the tensors.

It serves a device whose own arithmetic would give other bits.
"""

from typing import TypeVar

import torch

from .._formats import Scheme
from . import native
from .packing import Buffers, Packing, compacted
from .recipe import Given, Recipe

Tensor = torch.Tensor
_Plain = TypeVar("_Plain")


def fake_quantize(
    recipe: Recipe, packing: Packing, x: Tensor, out: Tensor, mask: Tensor | None, given: Given
) -> None:
    y = torch.empty_like(out, device="cpu")
    clamped = None if mask is None else torch.empty_like(mask, device="cpu")
    native.fake_quantize(recipe, packing, x.detach().cpu(), y, clamped, _fetched(given))
    _send((y, clamped), (out, mask))


def quantize(recipe: Recipe, packing: Packing, x: Tensor, out: Buffers, given: Given) -> None:
    buffers = packing.allocate(torch.device("cpu"))
    native.quantize(recipe, packing, x.detach().cpu(), buffers, _fetched(given))
    _send(buffers, out)


def dequantize(recipe: Recipe, packing: Packing, buffers: Buffers, out: Tensor) -> None:
    y = torch.empty_like(out, device="cpu")
    native.dequantize(recipe, packing, compacted(packing, buffers).mapped(Tensor.cpu), y)
    _send((y,), (out,))


def rotate(scheme: Scheme, is_inverse: bool, x: Tensor, out: Tensor) -> None:
    y = torch.empty_like(out, device="cpu")
    native.rotate(scheme, is_inverse, x.cpu(), y)
    _send((y,), (out,))


def min_max(x: Tensor) -> Tensor:
    return native.min_max(x.detach().cpu()).to(x.device)


def _fetched(given: Given) -> Given:
    return given._replace(
        scale=_on_cpu(given.scale),
        zero_point=_on_cpu(given.zero_point),
        global_scale=_on_cpu(given.global_scale),
        seed=_on_cpu(given.seed),
    )


def _on_cpu(value: Tensor | _Plain) -> Tensor | _Plain:
    return value.cpu() if isinstance(value, Tensor) else value


def _send(results: tuple[Tensor | None, ...], targets: tuple[Tensor | None, ...]) -> None:
    for result, target in zip(results, targets, strict=True):
        if result is not None and target is not None:
            target.detach().copy_(result)
