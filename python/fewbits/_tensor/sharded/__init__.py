"""Quantization of a DTensor, with the bits that the whole tensor would get."""

import math
import sys
from collections.abc import Callable
from typing import Any

import torch

from ..._formats.grammar import scheme as parse
from ..._formats.schemes import Scheme, changed
from ..._quant import operators
from ..._quant.packing import packing_of
from ..._runtime.dispatch import is_compiling
from .. import QuantizedTensor

_SCALES = ("scale", "zero_point", "global_scale")
_OPTIONS = (*_SCALES, "rounding", "overflow", "seed", "offset", "random_bits")


def is_dtensor(x: object) -> bool:
    # Importing it is slow, and nobody has a DTensor without having done so.
    name = type(x).__name__
    return name in ("DTensor", "QuantizedDTensor") and "torch.distributed.tensor" in sys.modules


def is_packed(x: Any) -> bool:
    return isinstance(x._local_tensor if is_dtensor(x) else x, QuantizedTensor)


def dequantized(x: Any, dtype: torch.dtype | None = None) -> Any:
    """The values of what `is_packed`, and anything else as it is."""
    if not is_packed(x):
        return x
    return _like(x, x._local_tensor.dequantize(dtype)) if is_dtensor(x) else x.dequantize(dtype)


def fake_quantize_shards(
    functions: tuple[Callable[..., Any], Callable[..., Any]],
    x: Any,
    scheme: object,
    options: tuple[Any, ...],
    **last: Any,
) -> torch.Tensor:
    """`functions` are quantize and fake_quantize."""
    from torch.distributed.tensor import Replicate

    placements = [Replicate() if each.is_partial() else each for each in x.placements]
    x, keywords = _localised(functions[0], x, scheme, options)
    y = _like(x, functions[1](x.to_local(), scheme, **keywords, **last))
    return y.redistribute(x.device_mesh, placements)


def quantize_shards(
    quantize: Callable[..., Any], x: Any, scheme: object, options: tuple[Any, ...]
) -> Any:
    from .tensor import QuantizedDTensor

    x, keywords = _localised(quantize, x.detach(), scheme, options)
    return QuantizedDTensor(
        quantize(x.to_local(), scheme, **keywords), x._spec, requires_grad=False
    )


def _like(x: Any, local: torch.Tensor) -> Any:
    from torch.distributed.tensor import DTensor

    return DTensor.from_local(local, x.device_mesh, x.placements, shape=x.shape, stride=x.stride())


def _localised(
    quantize: Callable[..., Any], x: Any, scheme: object, options: tuple[Any, ...]
) -> tuple[Any, dict[str, Any]]:
    """x, gathered if it must be, and the keywords that give this rank's part the whole's bits."""
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

    mesh, keywords = x.device_mesh, dict(zip(_OPTIONS, options, strict=True))
    rounding = keywords["rounding"]
    if keywords["seed"] is None and isinstance(rounding, str) and rounding.lower() == "stochastic":
        drawn = torch.randint(2**48, (), dtype=torch.int64, device=x.device)
        keywords["seed"] = DTensor.from_local(drawn, mesh, [Partial()] * mesh.ndim).full_tensor()
    split = [axis for axis, each in enumerate(x.placements) if not each.is_replicate()]
    if not is_compiling() and len(split) == 1 and x.placements[split[0]] == Shard(0):
        rows, parsed = -(-x.shape[0] // mesh.size(split[0])), parse(scheme)
        is_given = any(keywords[name] is not None for name in _SCALES)
        if not is_given and _keeps_to_rows(parsed, tuple(x.shape), rows):
            keywords["offset"] += mesh.get_local_rank(split[0]) * rows * math.prod(x.shape[1:])
            if parsed.block == "tensor" or parsed.global_scale:
                keywords |= _shared_scales(quantize, x, parsed, keywords["overflow"])
            return x, keywords
    return x.redistribute(mesh, [Replicate()] * mesh.ndim), keywords


def _keeps_to_rows(scheme: Scheme, shape: tuple[int, ...], rows: int) -> bool:
    """Whether shards of that many rows need nothing of each other but their ranges."""
    if scheme.block is None:
        return True
    if scheme.block == "tensor":
        return scheme.rule != "mse" and not scheme.global_scale
    extent = packing_of(scheme, shape, range(len(shape))).extents[0]
    return extent is not None and rows % extent == 0


def _shared_scales(
    quantize: Callable[..., Any], x: Any, scheme: Scheme, overflow: str | None
) -> dict[str, Any]:
    """Those of the whole tensor, which follow from every shard's least and greatest element."""
    from torch.distributed.tensor import DTensor

    local = x.to_local().detach()
    # A range always includes zero.
    ends = operators.min_max(local) if local.numel() else local.new_zeros(2)
    ends = DTensor.from_local(ends, x.device_mesh, x.placements).full_tensor()
    q = quantize(ends, changed(scheme, block="tensor", along=-1), overflow=overflow)
    if scheme.global_scale:
        return {"global_scale": q.global_scale}
    return {"scale": q.scale.float(), "zero_point": q.zero_point, "overflow": "saturate"}
