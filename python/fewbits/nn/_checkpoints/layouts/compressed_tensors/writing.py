"""Turns a packed weight into the package's entries."""

import torch

from ....._formats import E4M3, E8M0, Int
from ....._quant import codes
from ....._tensor import QuantizedTensor
from ..base import in_order
from .arguments import INTEGERS, packs_zero_points, unsigned_offset
from .words import in_every_code, to_words


def parts_of(q: QuantizedTensor, layout: str) -> dict[str, torch.Tensor]:
    """Returns a weight's entries, keyed by what follows "weight" in their names."""
    divisor, q = q._global_divisor, in_order(q)
    scheme, bits = q.scheme, q.scheme.element.bits
    scale = torch.ones(1, dtype=torch.float32) if q.scale is None else q.scale
    scale = scale.view(torch.uint8) if scheme.scale_format == E8M0 else scale
    parts = {"_scale": scale.flatten() if scheme.block == "tensor" else scale}
    if scheme.element == E4M3:
        return parts | {"": q._codes.view(torch.float8_e4m3fn)}
    if q.global_scale is not None:
        global_divisor = _divisor_for(q.global_scale.cpu(), divisor)
        return parts | {"_packed": q._codes, "_global_scale": global_divisor}
    if not isinstance(scheme.element, Int):
        return parts | {"_packed": q._codes}

    offset, stream = unsigned_offset(scheme), q._codes
    if offset:
        stream = stream ^ in_every_code(offset, q.shape[1], bits).to(stream.device)
    if layout == INTEGERS:
        parts[""] = stream.view(torch.int8)
    else:
        parts |= {"_packed": to_words(stream, q.shape[1], bits), "_shape": torch.tensor(q.shape)}
    if q.zero_point is not None:
        signed = (q.zero_point.short() - offset).to(torch.int8)
        parts["_zero_point"] = signed.view(parts["_scale"].shape)
        if packs_zero_points(scheme, layout):
            packed = codes.pack(signed.t(), (0, 1), bits, True)
            parts["_zero_point"] = to_words(packed, len(signed), bits).t()
    return parts


def _divisor_for(scale: torch.Tensor, known: float | None) -> torch.Tensor:
    """Returns a float32 whose reciprocal is `scale`, if one is. The file's own comes first."""
    near = 1 / scale.reshape(1)
    candidates = [near, torch.nextafter(near, near * 2), torch.nextafter(near, near / 2)]
    if known is not None:
        candidates.insert(0, torch.tensor([known], dtype=torch.float32))
    return next((each for each in candidates if 1 / each == scale), near)
