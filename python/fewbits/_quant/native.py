"""This is the back end for CPU and CUDA tensors, which must be dense in the packing's order.

`is_fresh` says that `out` was allocated for this call, so its storage needs no check.
"""

import contextlib
from collections.abc import Iterator

import torch

from .. import _native
from .._formats import Scheme
from .nesting import native_recipe
from .packing import Buffers, Packing
from .recipe import Given, Recipe
from .rotation import native_rotation

recording: _native.runtime.Stream | None = None


def fake_quantize(
    recipe: Recipe,
    packing: Packing,
    x: torch.Tensor,
    out: torch.Tensor,
    mask: torch.Tensor | None,
    given: Given,
    is_fresh: bool = False,
) -> None:
    if not recipe.scheme._is_simple:
        return convert_levels(recipe, packing, x, None, out, mask, given)
    blocking, floats = packing.blocking_without_codes, packing.float_zero_points
    _native.quant.fake_quantize(
        recipe.native, blocking, x, out, mask, given, floats, is_fresh, recording
    )


def quantize(
    recipe: Recipe,
    packing: Packing,
    x: torch.Tensor,
    out: Buffers,
    given: Given,
    is_fresh: bool = False,
) -> None:
    if not recipe.scheme._is_simple:
        return convert_levels(recipe, packing, x, out, None, None, given)
    _native.quant.quantize(recipe.native, packing.blocking, x, out, given, is_fresh, recording)


def dequantize(
    recipe: Recipe, packing: Packing, buffers: Buffers, out: torch.Tensor, is_fresh: bool = False
) -> None:
    if not recipe.scheme._is_simple:
        return convert_levels(recipe, packing, None, buffers, out, None, Given())
    _native.quant.dequantize(recipe.native, packing.blocking, buffers, out, is_fresh, recording)


def convert_levels(
    recipe: Recipe,
    packing: Packing,
    x: torch.Tensor | None,
    buffers: Buffers | None,
    out: torch.Tensor | None,
    mask: torch.Tensor | None,
    given: Given,
) -> None:
    """Runs the procedure for levels on x, buffers and out, two of which are given.

    A rotation's runs must be whole, and consecutive in memory.
    """
    scheme = recipe.scheme
    _native.quant.convert_levels(
        native_recipe(recipe),
        packing.blocking_without_codes if buffers is None else packing.blocking,
        packing.level_blockings,
        native_rotation(scheme.rotation, scheme.rotation_seed),
        x,
        buffers,
        out,
        mask,
        given,
        recording,
    )


def rotate(scheme: Scheme, is_inverse: bool, x: torch.Tensor, out: torch.Tensor) -> None:
    rotation = native_rotation(scheme.rotation, scheme.rotation_seed)
    _native.quant.rotate(rotation, is_inverse, x.shape[-1], x, out, recording)


def min_max(x: torch.Tensor) -> torch.Tensor:
    ends = x.new_empty(2)
    _native.quant.min_max(x, ends, recording)
    return ends


@contextlib.contextmanager
def record_kernels() -> Iterator[list[str]]:
    """Makes calls on any thread compute nothing.

    Afterwards the list has the sources of the kernels that the calls would have run on a GPU.
    """
    global recording
    sources: list[str] = []
    recording = stream = _native.runtime.RecordingStream()
    try:
        yield sources
    finally:
        recording = None
        sources += dict.fromkeys(stream.sources)
