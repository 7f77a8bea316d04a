"""Quantizes a DTensor so that its shards get the bits that the whole tensor would.

torch.distributed.tensor is slow to import, so only the functions that are given a DTensor do so.
"""

import functools
import math
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, TypeGuard

import torch

from .._formats import Scheme, SchemeLike, changed, scheme as parse
from .._quant import Options, is_stochastic, operators, packing_of
from .._runtime import DTypeLike, float_dtype, is_compiling
from .tensor import QuantizedTensor

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor

# Pickles of a QuantizedDTensor look for its class under this name.
_PICKLED_MODULE = "fewbits._sharded.tensor"
sys.modules[_PICKLED_MODULE] = sys.modules[__name__]


@functools.cache
def _quantized_dtensor() -> type:
    from torch.distributed.tensor import DTensor

    class QuantizedDTensor(DTensor):
        """A DTensor whose `to_local()` is a QuantizedTensor. `quantize` makes one of a DTensor."""

        __module__ = _PICKLED_MODULE
        __qualname__ = "QuantizedDTensor"

        def dequantize(self, dtype: DTypeLike | None = None) -> torch.Tensor:
            """Returns the values in `dtype`, as a DTensor with the same placements."""
            return dequantized(
                self, None if dtype is None else float_dtype(dtype, "dequantize: dtype")
            )

    return QuantizedDTensor


def __getattr__(name: str) -> type:
    if name != "QuantizedDTensor":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return _quantized_dtensor()


def is_dtensor(x: object) -> "TypeGuard[DTensor]":
    # Nobody can have a DTensor without having imported its module.
    name = type(x).__name__
    return name in ("DTensor", "QuantizedDTensor") and "torch.distributed.tensor" in sys.modules


def is_packed(x: object) -> bool:
    """Returns whether x is a QuantizedTensor, or a DTensor whose shards are."""
    return isinstance(x._local_tensor if is_dtensor(x) else x, QuantizedTensor)


def dequantized(x: torch.Tensor, dtype: torch.dtype | None = None) -> torch.Tensor:
    """Returns the values of a tensor that `is_packed`, and any other tensor as it is."""
    shard = x._local_tensor if is_dtensor(x) else x
    if not isinstance(shard, QuantizedTensor):
        return x
    return like(x, shard.dequantize(dtype)) if is_dtensor(x) else shard.dequantize(dtype)


def unsharded(x: torch.Tensor) -> torch.Tensor:
    """Returns all of a tensor, detached. Every rank must call this for a DTensor."""
    detached = x.detach()
    return detached.full_tensor() if is_dtensor(detached) else detached


def like(x: "DTensor", shard: torch.Tensor) -> "DTensor":
    """Returns the DTensor that is laid out as x is, and of which this rank holds `shard`."""
    from torch.distributed.tensor import DTensor

    return DTensor.from_local(shard, x.device_mesh, x.placements, shape=x.shape, stride=x.stride())


def packed_like(x: "DTensor", shard: QuantizedTensor) -> QuantizedTensor:
    """Does what `like` does for a packed shard."""
    return _quantized_dtensor()(shard, x._spec, requires_grad=False)


def placed_like(x: "DTensor", y: "DTensor") -> "DTensor":
    """Returns y with x's placements, except that a partial sum stays replicated."""
    from torch.distributed.tensor import Replicate

    placements = [Replicate() if each.is_partial() else each for each in x.placements]
    return y.redistribute(x.device_mesh, placements)


def localised(
    quantize: Callable[..., QuantizedTensor], x: "DTensor", scheme: SchemeLike, options: Options
) -> tuple["DTensor", Options]:
    """Returns x, gathered if it must be, and the options that give its shard the whole's bits."""
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

    mesh, options = x.device_mesh, options.copy()
    if options["seed"] is None and is_stochastic(options["rounding"]):
        drawn = torch.randint(2**48, (), dtype=torch.int64, device=x.device)
        options["seed"] = DTensor.from_local(drawn, mesh, [Partial()] * mesh.ndim).full_tensor()
    given = (options["scale"], options["zero_point"], options["global_scale"])
    if not is_compiling() and all(each is None for each in given):
        parsed = parse(scheme)
        if (first := first_element(x, parsed)) is not None:
            options["offset"] += first
            if spans_rows(parsed, tuple(x.shape)):
                shard, group = x.to_local().detach(), mesh.get_group(x.placements.index(Shard(0)))
                options.update(shared_scales(quantize, shard, group, parsed, options["overflow"]))
            return x, options
    return x.redistribute(mesh, [Replicate()] * mesh.ndim), options


def first_element(x: "DTensor", scheme: Scheme) -> int | None:
    """Returns where this rank's shard starts in x, if the shards can be quantized apart."""
    from torch.distributed.tensor import Shard

    split = [axis for axis, each in enumerate(x.placements) if not each.is_replicate()]
    if len(split) != 1 or x.placements[split[0]] != Shard(0):
        return None
    rows = -(-x.shape[0] // x.device_mesh.size(split[0]))
    if not keeps_to_rows(scheme, tuple(x.shape), rows):
        return None
    return x.device_mesh.get_local_rank(split[0]) * rows * math.prod(x.shape[1:])


def keeps_to_rows(scheme: Scheme, shape: tuple[int, ...], rows: int) -> bool:
    """Returns whether shards of that many rows need nothing from each other but their ranges."""
    if scheme.block is None:
        return True
    packing = packing_of(scheme, shape, range(len(shape)))
    extents = [grid.extents[0] for grid in packing.grids]
    if (None in extents or scheme.global_scale) and (scheme.rotation or not scheme._is_simple):
        return False
    if None in extents:
        return scheme.rule != "mse" and not scheme.global_scale
    extents += [scheme.rotation] * (packing.rotated_axis == 0)
    return all(extent is not None and rows % extent == 0 for extent in extents)


def spans_rows(scheme: Scheme, shape: tuple[int, ...]) -> bool:
    """Returns whether some scale spans the first axis."""
    grids = packing_of(scheme, shape, range(len(shape))).grids
    return scheme.global_scale or any(grid.extents[0] is None for grid in grids)


def shared_scales(
    quantize: Callable[..., QuantizedTensor],
    shard: torch.Tensor,
    group: "torch.distributed.ProcessGroup",
    scheme: Scheme,
    overflow: str | None,
) -> Options:
    """Returns the scales that span the group's shards, which follow from their ranges."""
    if scheme.global_scale:
        scheme = changed(scheme, block="tensor", along=-1)
    extents = packing_of(scheme, shard.shape, range(shard.dim())).extents
    spanned = [axis for axis, extent in enumerate(extents) if extent is None]
    shape = [2, *(size if x else 1 for size, x in zip(shard.shape[1:], extents[1:], strict=True))]
    if not shard.numel():
        # A range always includes zero.
        ends = shard.new_zeros(shape)
    elif len(spanned) == shard.dim():
        ends = operators.min_max(shard).view(shape)
    else:
        ends = torch.cat([shard.amin(spanned, keepdim=True), shard.amax(spanned, keepdim=True)])
    gathered = ends.new_empty(2 * group.size(), *shape[1:])
    torch.distributed.all_gather(list(gathered.split(2)), ends, group)
    q = quantize(gathered, scheme, overflow=overflow)
    if scheme.global_scale:
        return {"global_scale": q.global_scale}
    assert q.scale is not None
    return {"scale": q.scale.float(), "zero_point": q.zero_point, "overflow": "saturate"}
