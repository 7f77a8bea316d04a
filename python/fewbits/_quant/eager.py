"""Runs a call on real tensors.

A `Plan` holds all that follows from a call's options and from its tensor's dtype, shape and
strides. Plans are cached, so a repeated call checks none of those again. It only allocates its
result and launches.
"""

import functools
import math
from collections.abc import Callable, Hashable
from typing import NamedTuple

import torch

from .._formats import Scheme, changed, unrotated
from .._runtime import float_tensor
from . import by_way_of_cpu, native, portable
from .backend import Backend, Converter
from .given import for_kernels, is_float
from .memory import (
    ALWAYS_MAPPED_BYTES,
    about_to_fill,
    apart_from,
    is_readable,
    overlaps_any,
    readable,
    with_storage,
)
from .packing import Buffers, Packing, Shape, memory_order, packing_of
from .portable.arithmetic import is_exact
from .recipe import Given, Recipe, as_stored, recipe_of
from .rotated import Rotated, rotate_into

Tensor = torch.Tensor


def has_kernels(tensor: Tensor) -> bool:
    return tensor.is_cpu or (tensor.is_cuda and not torch.version.hip)


def backend_for(tensor: Tensor, is_portable: bool = False) -> Backend:
    if not is_portable and has_kernels(tensor):
        return native
    return portable if is_exact(tensor.device) else by_way_of_cpu


def _converter_for(tensor: Tensor, recipe: Recipe) -> Converter:
    backend = backend_for(tensor, recipe.is_portable)
    return Rotated(backend) if recipe.scheme.rotation else backend


class Description(NamedTuple):
    """What a call's options come to, once they are checked."""

    recipe: Recipe
    # This is the dtype of the values that fake_quantize or dequantize gives.
    dtype: torch.dtype
    float_zero_points: bool = False


class Plan:
    def __init__(
        self, recipe: Recipe, packing: Packing, dtype: torch.dtype, x: Tensor | None
    ) -> None:
        """`x` has the input's dtype and strides. It is None where the input is packed."""
        self.recipe, self.packing, self.dtype = recipe, packing, dtype
        self.is_stochastic = recipe.rounding == "stochastic"
        self._is_scaled = recipe.scheme.block is not None
        self._elements = math.prod(packing.shape)
        self._has_strides = x is not None and x.stride() == packing.strides
        is_small = self._elements * dtype.itemsize < ALWAYS_MAPPED_BYTES
        # empty_like is torch's quickest way to allocate.
        self._is_like_x = x is not None and self._has_strides and x.dtype == dtype and is_small
        self._allocators: dict[torch.device, Callable[[], Buffers]] = {}

    def allocator(self, device: torch.device) -> Callable[[], Buffers]:
        if device not in self._allocators:
            self._allocators[device] = self.packing.allocator(device)
        return self._allocators[device]

    def fake_quantize(
        self, x: Tensor, given: Given, with_mask: bool = False, out: Tensor | None = None
    ) -> tuple[Tensor, Tensor | None]:
        """Returns the values, and if `with_mask` asks for it, a mask of those that were clamped."""
        recipe, packing = self.recipe, self.packing
        if self._is_scaled:
            given = for_kernels("fake_quantize", packing, given)
        if not (self._has_strides and is_readable(x)):
            x = _dense("fake_quantize", x, packing)
        if out is not None and is_dense(out, packing) and not _disturbs(out, x, given):
            y = out
        else:
            y = torch.empty_like(x) if self._is_like_x else _fresh(packing, self.dtype, x.device)
        mask = _fresh(packing, torch.uint8, x.device) if with_mask else None
        if self._elements:
            backend = _converter_for(x, recipe)
            if backend is native:
                native.fake_quantize(recipe, packing, x, y, mask, given, y is not out)
            else:
                _check_storage("fake_quantize", x=x, out=y)
                backend.fake_quantize(recipe, packing, x, y, mask, given)
        return y if out is None else delivered("fake_quantize", y, out), mask

    def quantize(self, x: Tensor, given: Given) -> Buffers:
        buffers = self.allocator(x.device)()
        quantize(x, self.recipe, given, self.packing, buffers)
        return buffers

    def dequantize(self, buffers: Buffers, out: Tensor | None = None) -> Tensor:
        packing = self.packing
        if out is not None and is_dense(out, packing) and not overlaps_any(out, buffers):
            y = out
        else:
            y = _fresh(packing, self.dtype, buffers.codes.device)
        if self._elements:
            backend = _converter_for(y, self.recipe)
            if backend is native:
                native.dequantize(self.recipe, packing, buffers, y, y is not out)
            else:
                _check_storage("dequantize", **buffers._asdict(), out=y)
                backend.dequantize(self.recipe, packing, buffers, y)
        return y if out is None else delivered("dequantize", y, out)


def plan_for(
    x: Tensor, name: str, describe: Callable[..., Description], *options: Hashable
) -> Plan:
    """Returns the plan of a call on x, which errors call `name`.

    Only the first such call checks x, and has `describe(x.dtype, *options)` check the options.
    """
    try:
        return _plan(name, describe, x.layout, x.dtype, x.shape, x.stride(), *options)
    except (TypeError, RuntimeError):
        # A nested tensor has no shape, and a wrong option may have no hash. The checks say more.
        pass
    float_tensor(x, name)
    return _plan.__wrapped__(name, describe, x.layout, x.dtype, x.shape, x.stride(), *options)


@functools.lru_cache(maxsize=4096, typed=True)
def _plan(
    name: str,
    describe: Callable[..., Description],
    layout: torch.layout,
    dtype: torch.dtype,
    shape: Shape,
    strides: Shape,
    *options: Hashable,
) -> Plan:
    if layout is not torch.strided:
        raise TypeError(f"{name} is {layout}, but must be an ordinary dense tensor")
    x = float_tensor(torch.empty_strided(shape, strides, dtype=dtype, device="meta"), name)
    described = describe(dtype, *options)
    packing = _packing_for(x, described.recipe, described.float_zero_points)
    return Plan(described.recipe, packing, described.dtype, x)


def plan_of_recipe(x: Tensor, recipe: Recipe, given: Given, dtype: torch.dtype) -> Plan:
    """Returns the plan of a call whose options are checked already."""
    return plan_for(x, "x", _described, recipe, dtype, is_float(given.zero_point))


def _described(_: torch.dtype, recipe: Recipe, dtype: torch.dtype, has_floats: bool) -> Description:
    return Description(recipe, dtype, has_floats)


@functools.lru_cache(maxsize=4096)
def _plan_of_packing(packing: Packing, dtype: torch.dtype) -> Plan:
    return Plan(recipe_of(as_stored(packing.scheme)), packing, dtype, None)


def packing_for(x: Tensor, recipe: Recipe, given: Given) -> Packing:
    """Returns the packing of x's result. The shape may be symbolic."""
    return _packing_for(x, recipe, is_float(given.zero_point))


def _packing_for(x: Tensor, recipe: Recipe, float_zero_points: bool) -> Packing:
    """Keeps x's own memory order where it can, so that neither x nor the result is copied."""
    if not recipe.needs_row_major:
        order = memory_order(x)
        if x.dim() > 2 and x.shape[order[-1]] == 1 and recipe.scheme.element.bits % 8:
            # Each element of a 1 x 1 filter would be a row, padded to a byte.
            order = (*(i for i in order if x.shape[i] == 1), *(i for i in order if x.shape[i] != 1))
        packing = packing_of(recipe.scheme, x.shape, order, float_zero_points)
        if packing.suits_kernels:
            return packing
    return packing_of(recipe.scheme, x.shape, range(x.dim()), float_zero_points)


def empty_dense(packing: Packing, dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.empty_strided(packing.shape, packing.strides, dtype=dtype, device=device)


def fake_quantize(
    x: Tensor, recipe: Recipe, given: Given, dtype: torch.dtype, with_mask: bool = False
) -> tuple[Tensor, Tensor | None]:
    return plan_of_recipe(x, recipe, given, dtype).fake_quantize(x, given, with_mask)


def quantize(
    x: Tensor, recipe: Recipe, given: Given, packing: Packing, out: Buffers, is_fresh: bool = True
) -> None:
    """Fills `out`, which has that packing.

    Unless `out` is fresh, the inputs may be views of it, as in quantize(x, scale=q.scale, out=q).
    """
    x, given = _dense("quantize", x, packing), for_kernels("quantize", packing, given)
    if is_fresh:
        about_to_fill(out.codes)
    else:
        x = apart_from(out, x)
        given = Given(
            scale=apart_from(out, given.scale),
            zero_point=apart_from(out, given.zero_point),
            global_scale=apart_from(out, given.global_scale),
            seed=apart_from(out, given.seed),
            offset=given.offset,
        )
    if x.numel():
        backend = _converter_for(x, recipe)
        if backend is native:
            native.quantize(recipe, packing, x, out, given, is_fresh)
        else:
            _check_storage("quantize", x=x, **out._asdict())
            backend.quantize(recipe, packing, x, out, given)
    elif out.scales is not None and not recipe.scheme._is_simple:
        for buffer in out.present():
            buffer.zero_()
    elif out.scales is not None:
        scale, global_scale = (1.0 if s is None else s for s in (given.scale, given.global_scale))
        store_scales(packing, given._replace(scale=scale, global_scale=global_scale), out)


def with_scales(packing: Packing, codes: Tensor, given: Given) -> Buffers:
    """Returns `codes` together with new buffers that hold the given scales and zero points."""
    packing = packing_of(packing.scheme, packing.shape, packing.order, is_float(given.zero_point))
    buffers = packing.allocate(codes.device, codes)
    store_scales(packing, for_kernels("from_codes", packing, given), buffers)
    return buffers


def store_scales(packing: Packing, given: Given, out: Buffers) -> None:
    """Fills only the scales and zero points. `given` is in the form that kernels take."""
    assert out.scales is not None
    scheme = changed(unrotated(packing.scheme), block=1, along=-1)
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
    packing: Packing, buffers: Buffers, dtype: torch.dtype, out: Tensor | None = None
) -> Tensor:
    return _plan_of_packing(packing, dtype).dequantize(buffers, out)


def rotated(
    x: Tensor, scheme: Scheme, axis: int, dtype: torch.dtype, is_inverse: bool = False
) -> Tensor:
    """Returns x under the scheme's rotation along that axis, which then lies innermost."""
    moved = readable(x, "rotate: x").movedim(axis, -1)
    out = torch.empty(moved.shape, dtype=dtype, device=x.device)
    if out.numel() and not x.is_meta:
        rotate_into(backend_for(x), scheme, is_inverse, -1, moved, out)
    return out.movedim(-1, axis)


def min_max(x: Tensor) -> Tensor:
    """Returns the least and the greatest element in one tensor."""
    # The kernels compare 32-bit keys.
    backend = portable if x.dtype == torch.float64 else backend_for(x)
    if backend is native and x.is_contiguous() and is_readable(x):
        return native.min_max(x)
    x = readable(x, "min_max: x")
    return backend.min_max(x.permute(memory_order(x)).contiguous())


def _check_storage(function: str, **tensors: Tensor | None) -> None:
    """Makes, for the other back ends, the check that the native module makes itself."""
    for name, x in tensors.items():
        if x is not None:
            with_storage(x, f"{function}: {name}")


def _fresh(packing: Packing, dtype: torch.dtype, device: torch.device) -> Tensor:
    return about_to_fill(empty_dense(packing, dtype, device))


def is_dense(x: Tensor, packing: Packing) -> bool:
    strides = x.stride()
    is_in_order = strides == packing.strides or all(
        size == 1 or found == wanted
        for size, found, wanted in zip(packing.shape, strides, packing.strides, strict=True)
    )
    return is_in_order and is_readable(x)


def _dense(function: str, x: Tensor, packing: Packing) -> Tensor:
    if is_dense(x, packing):
        return x
    return _fresh(packing, x.dtype, x.device).copy_(with_storage(x, f"{function}: x"))


def _disturbs(out: Tensor, x: Tensor, given: Given) -> bool:
    """Kernels may write an element where they have just read it, and nowhere else among inputs."""
    is_in_place = (out.data_ptr(), out.nbytes) == (x.data_ptr(), x.nbytes)
    return overlaps_any(out, given) or (not is_in_place and overlaps_any(out, [x]))


def delivered(function: str, y: Tensor, out: Tensor) -> Tensor:
    if y is not out:
        return with_storage(out, f"{function}: out").copy_(y)
    # Autograd must notice the write, in case it saved the old values.
    torch.autograd.graph.increment_version(out)
    return out
