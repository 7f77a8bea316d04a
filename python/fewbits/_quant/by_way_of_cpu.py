"""The back end of a device whose own arithmetic would give other bits: the CPU's kernels, on
copies. Its functions are those of .native."""

import torch

from . import native
from .packing import Buffers, Packing
from .recipe import Given, Recipe

Tensor = torch.Tensor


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
    codes, scales, zero_points = buffers
    others = (None if each is None else each.cpu() for each in (scales, zero_points))
    y = torch.empty_like(out, device="cpu")
    native.dequantize(recipe, packing, Buffers(codes.cpu(), *others), y)
    _send((y,), (out,))


def min_max(x: Tensor) -> Tensor:
    return native.min_max(x.detach().cpu()).to(x.device)


def _fetched(given: Given) -> Given:
    tensors = {name: x.cpu() for name, x in given._asdict().items() if isinstance(x, Tensor)}
    return given._replace(**tensors)  # type: ignore[arg-type]


def _send(results: tuple[Tensor | None, ...], targets: tuple[Tensor | None, ...]) -> None:
    for result, target in zip(results, targets, strict=True):
        if result is not None and target is not None:
            target.detach().copy_(result)
