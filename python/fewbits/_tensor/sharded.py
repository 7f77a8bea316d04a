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
    split = [axis for axis, each in enumerate(x.placements) if not each.is_replicate()]
    if not is_compiling() and len(split) == 1 and x.placements[split[0]] == Shard(0):
        rows, parsed = -(-x.shape[0] // mesh.size(split[0])), parse(scheme)
        given = (options["scale"], options["zero_point"], options["global_scale"])
        if all(each is None for each in given) and _keeps_to_rows(parsed, tuple(x.shape), rows):
            options["offset"] += mesh.get_local_rank(split[0]) * rows * math.prod(x.shape[1:])
            if parsed.block == "tensor" or parsed.global_scale:
                options.update(_shared_scales(quantize, x, parsed, options["overflow"]))
            return x, options
    return x.redistribute(mesh, [Replicate()] * mesh.ndim), options


def _keeps_to_rows(scheme: Scheme, shape: tuple[int, ...], rows: int) -> bool:
    """Returns whether shards of that many rows need nothing from each other but their ranges."""
    if scheme.block is None:
        return True
    if scheme.global_scale and (scheme.rotation or not scheme._is_simple):
        return False
    if scheme.block == "tensor":
        return (
            scheme._is_simple
            and scheme.rule != "mse"
            and not (scheme.global_scale or scheme.rotation)
        )
    packing = packing_of(scheme, shape, range(len(shape)))
    extents = [grid.extents[0] for grid in packing.grids]
    extents += [scheme.rotation] * (packing.rotated_axis == 0)
    return all(extent is not None and rows % extent == 0 for extent in extents)


def _shared_scales(
    quantize: Callable[..., QuantizedTensor], x: "DTensor", scheme: Scheme, overflow: str | None
) -> Options:
    """Returns the whole tensor's scales, which follow from the range of every shard."""
    from torch.distributed.tensor import DTensor

    local = x.to_local().detach()
    # A range always includes zero.
    ends = operators.min_max(local) if local.numel() else local.new_zeros(2)
    ends = DTensor.from_local(ends, x.device_mesh, x.placements).full_tensor()
    q = quantize(ends, changed(scheme, block="tensor", along=-1), overflow=overflow)
    if scheme.global_scale:
        return {"global_scale": q.global_scale}
    assert q.scale is not None
    return {"scale": q.scale.float(), "zero_point": q.zero_point, "overflow": "saturate"}
