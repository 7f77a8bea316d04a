"""The back end for CPU and CUDA tensors. Each tensor is dense, in the packing's order."""

import contextlib
from collections.abc import Iterator

import torch

from .. import _native
from .packing import Buffers, Packing
from .recipe import Given, Recipe

_recording: _native.runtime.RecordingStream | None = None


def fake_quantize(
    recipe: Recipe,
    packing: Packing,
    x: torch.Tensor,
    out: torch.Tensor,
    mask: torch.Tensor | None,
    given: Given,
) -> None:
    blocking, floats = packing.blocking_without_codes, packing.float_zero_points
    _native.quant.fake_quantize(recipe.native, blocking, x, out, mask, given, floats, _recording)


def quantize(recipe: Recipe, packing: Packing, x: torch.Tensor, out: Buffers, given: Given) -> None:
    _native.quant.quantize(recipe.native, packing.blocking, x, *out, given, _recording)


def dequantize(recipe: Recipe, packing: Packing, buffers: Buffers, out: torch.Tensor) -> None:
    _native.quant.dequantize(recipe.native, packing.blocking, *buffers, out, _recording)


def min_max(x: torch.Tensor) -> torch.Tensor:
    ends = x.new_empty(2)
    _native.quant.min_max(x, ends, _recording)
    return ends


@contextlib.contextmanager
def record_kernels() -> Iterator[list[str]]:
    """Inside it, calls on any thread compute nothing. After it, the list has the sources of the
    kernels that they would have run on a GPU."""
    global _recording
    sources: list[str] = []
    _recording = stream = _native.runtime.RecordingStream()
    try:
        yield sources
    finally:
        _recording = None
        sources += dict.fromkeys(stream.sources)
