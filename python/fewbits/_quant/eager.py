"""Runs a checked call on real tensors: lays them out for the kernels, and picks the back end."""

from typing import Any

import torch

from .._formats.schemes import changed
from . import by_way_of_cpu, native, portable
from .given import for_kernels, is_float
from .memory import about_to_fill, aligned, apart_from, is_aligned, overlaps_any, repeats_elements
from .packing import Buffers, Packing, memory_order, packing_of
from .portable.arithmetic import is_exact
from .recipe import Given, Recipe, recipe_of


def backend_for(tensor: torch.Tensor, is_portable: bool = False) -> Any:
    if not is_portable and (tensor.is_cpu or (tensor.is_cuda and not torch.version.hip)):
        return native
    return portable if is_exact(tensor.device) else by_way_of_cpu


def packing_for(x: torch.Tensor, recipe: Recipe, given: Given) -> Packing:
    """In x's own memory order where that can be, so that neither x nor the result is copied."""
    floats = is_float(given.zero_point)
    if not recipe.needs_row_major:
        order = memory_order(x)
        if x.dim() > 2 and x.shape[order[-1]] == 1 and recipe.scheme.element.bits % 8:
            # Each element of a 1 x 1 filter would be a row, padded to a byte.
            order = (*(i for i in order if x.shape[i] == 1), *(i for i in order if x.shape[i] != 1))
        packing = packing_of(recipe.scheme, x.shape, order, floats)
        if packing.suits_kernels:
            return packing
    return packing_of(recipe.scheme, x.shape, range(x.dim()), floats)


def empty_dense(packing: Packing, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    return torch.empty_strided(packing.shape, packing.strides, dtype=dtype, device=device)


def fake_quantize(
    x: torch.Tensor,
    recipe: Recipe,
    given: Given,
    dtype: torch.dtype,
    with_mask: bool = False,
    out: torch.Tensor | None = None,
) -> tuple[torch.Tensor, torch.Tensor | None]:
    packing = packing_for(x, recipe, given)
    given = for_kernels("fake_quantize", packing, given)
    x = _dense(x, packing)
    is_direct = out is not None and _is_dense(out, packing) and not _disturbs(out, x, given)
    y = out if out is not None and is_direct else _fresh(packing, dtype, x.device)
    mask = _fresh(packing, torch.uint8, x.device) if with_mask else None
    if packing.blocks and x.numel():
        backend_for(x, recipe.is_portable).fake_quantize(recipe, packing, x, y, mask, given)
    return _delivered("fake_quantize", y, out), mask


def quantize(
    x: torch.Tensor,
    recipe: Recipe,
    given: Given,
    packing: Packing,
    out: Buffers,
    is_fresh: bool = True,
) -> None:
    """Unless `out` is fresh, the inputs may be views of it: quantize(x, scale=q.scale, out=q)."""
    x, given = _dense(x, packing), for_kernels("quantize", packing, given)
    if is_fresh:
        about_to_fill(out.codes)
    else:
        x, given = apart_from(out, x), Given(*(apart_from(out, value) for value in given))
    if x.numel():
        backend_for(x, recipe.is_portable).quantize(recipe, packing, x, out, given)
    elif out.scales is not None:
        scale, global_scale = (1.0 if s is None else s for s in (given.scale, given.global_scale))
        store_scales(packing, given._replace(scale=scale, global_scale=global_scale), out)


def store_scales(packing: Packing, given: Given, out: Buffers) -> None:
    """Fills the scales and zero points from `given`, in the kernels' form, with no data to see."""
    assert out.scales is not None
    scheme = changed(packing.scheme, block=1, along=-1)
    if not scheme.global_scale:
        given = given._replace(global_scale=None)
    if scheme.zero_point and given.zero_point is None:
        given = given._replace(zero_point=0.0)
    if packing.blocks == 0:
        out.scales.view(torch.uint8).zero_()
        return
    # A tensor with one element for each block has the same scales.
    stand_in = packing_of(scheme, (packing.blocks,), (0,), packing.float_zero_points)
    zeros = torch.zeros(packing.blocks, dtype=torch.float32, device=out.scales.device)
    buffers = out._replace(codes=out.scales.new_empty(stand_in.codes_shape))
    backend_for(zeros).quantize(recipe_of(scheme), stand_in, zeros, buffers, given)


def dequantize(
    packing: Packing, buffers: Buffers, dtype: torch.dtype, out: torch.Tensor | None = None
) -> torch.Tensor:
    is_direct = out is not None and _is_dense(out, packing) and not overlaps_any(out, buffers)
    y = out if out is not None and is_direct else _fresh(packing, dtype, buffers.codes.device)
    if y.numel():
        backend_for(y).dequantize(recipe_of(packing.scheme), packing, buffers, y)
    return _delivered("dequantize", y, out)


def min_max(x: torch.Tensor) -> torch.Tensor:
    """Both ends, in one tensor."""
    # The kernels compare 32-bit keys.
    backend = portable if x.dtype == torch.float64 else backend_for(x)
    return backend.min_max(aligned(x.resolve_neg().permute(memory_order(x)).contiguous()))


def _fresh(packing: Packing, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    return about_to_fill(empty_dense(packing, dtype, device))


def _is_dense(x: torch.Tensor, packing: Packing) -> bool:
    is_in_order = x.stride() == packing.strides or x.permute(packing.order).is_contiguous()
    return is_in_order and not x.is_neg() and is_aligned(x)


def _dense(x: torch.Tensor, packing: Packing) -> torch.Tensor:
    return x if _is_dense(x, packing) else _fresh(packing, x.dtype, x.device).copy_(x)


def _disturbs(out: torch.Tensor, x: torch.Tensor, given: Given) -> bool:
    """Kernels may write an element where they have just read it, and nowhere else among inputs."""
    is_in_place = (out.data_ptr(), out.nbytes) == (x.data_ptr(), x.nbytes)
    return overlaps_any(out, given if is_in_place else (x, *given))


def _delivered(function: str, y: torch.Tensor, out: torch.Tensor | None) -> torch.Tensor:
    if out is None:
        return y
    if y is not out:
        if repeats_elements(out):
            raise ValueError(
                f"{function}: the elements of out overlap, with strides {out.stride()}"
            )
        return out.copy_(y)
    # So that autograd notices, if it saved the old values.
    torch.autograd.graph.increment_version(out)
    return out
