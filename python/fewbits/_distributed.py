"""Fake quantization of a DTensor, with the bits that the whole tensor would get."""

import math
import sys
from collections.abc import Callable
from typing import Any

import torch

from ._dispatch import is_compiling
from ._grammar import scheme as parse
from ._quant.packing import packing_of


def is_dtensor(x: object) -> bool:
    # Importing it is slow, and nobody has a DTensor without having done so.
    return type(x).__name__ == "DTensor" and "torch.distributed.tensor" in sys.modules


def on_shards(
    fake_quantize: Callable[..., torch.Tensor],
    x: Any,
    scheme: object,
    options: tuple[Any, ...],
    out_dtype: torch.dtype | None,
    clip_grad: bool,
) -> torch.Tensor:
    """Each rank does its own rows where no block crosses between ranks, and otherwise all of x."""
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

    scale, zero_point, global_scale, rounding, overflow, seed, offset = options
    mesh, placements = x.device_mesh, x.placements
    if seed is None and isinstance(rounding, str) and rounding.lower() == "stochastic":
        drawn = torch.randint(2**48, (), dtype=torch.int64, device=x.device)
        seed = DTensor.from_local(drawn, mesh, [Partial()] * mesh.ndim).full_tensor()
    is_given = scale is not None or zero_point is not None or global_scale is not None
    if not is_given and not is_compiling() and placements == (Shard(0),):
        rows = -(-x.shape[0] // mesh.size())
        if _keeps_to_rows(scheme, tuple(x.shape), rows):
            offset += mesh.get_local_rank() * rows * math.prod(x.shape[1:])
        else:
            x = x.redistribute(mesh, [Replicate()])
    else:
        x = x.redistribute(mesh, [Replicate()] * mesh.ndim)
    y = fake_quantize(
        x.to_local(),
        scheme,
        scale=scale,
        zero_point=zero_point,
        global_scale=global_scale,
        rounding=rounding,
        overflow=overflow,
        seed=seed,
        offset=offset,
        out_dtype=out_dtype,
        clip_grad=clip_grad,
    )
    whole = DTensor.from_local(y, mesh, x.placements, shape=x.shape, stride=x.stride())
    return whole.redistribute(mesh, [Replicate() if p.is_partial() else p for p in placements])


def _keeps_to_rows(name: object, shape: tuple[int, ...], rows: int) -> bool:
    scheme = parse(name)
    extent = packing_of(scheme, shape, range(len(shape))).extents[0]
    is_local = extent is not None and rows % extent == 0 and not scheme.global_scale
    return scheme.block is None or is_local
