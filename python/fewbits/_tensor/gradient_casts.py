"""Quantizes gradients so that a loss scaler sees an overflow."""

from typing import Any

import torch

from .._formats.elements import Fixed, Int
from .._formats.schemes import Scheme, changed
from .._quant.codecs import PROPAGATE, REPORT, has_nan
from . import QuantizedTensor
from .quantize import fake_quantize, quantize


def gradient_overflow(scheme: Scheme, chosen: str | None) -> str:
    """Returns the `overflow` to quantize with, for the user's None, "saturate" or "special"."""
    if chosen == "saturate":
        return chosen
    # Training in fixed point counts on finite values saturating, as that arithmetic does.
    is_fixed_point = scheme.block is None and isinstance(scheme.element, (Int, Fixed))
    return PROPAGATE if is_fixed_point and chosen is None else REPORT


def packed_scheme(scheme: Scheme) -> Scheme:
    """Returns the result's scheme. A cast to a format with no NaN needs a scale to show one."""
    lacks_nan = scheme.block is None and not has_nan(scheme.element)
    return changed(scheme, block="tensor") if lacks_nan else scheme


def quantize_reporting(
    x: torch.Tensor,
    scheme: Scheme,
    overflow: str,
    out: QuantizedTensor | None = None,
    **rounding: Any,
) -> QuantizedTensor:
    """Does what `quantize` does, and takes REPORT for a format with no NaN too."""
    if overflow != REPORT or packed_scheme(scheme) == scheme:
        return quantize(x, scheme, overflow=overflow, out=out, **rounding)
    # What overflows becomes infinite first. Packing the others then leaves them as they are.
    wide = torch.float64 if scheme.element.bits > 24 else torch.float32
    wide = torch.promote_types(x.dtype, wide)
    y = fake_quantize(x.detach(), scheme, overflow=REPORT, out_dtype=wide, **rounding)
    return quantize(y, scheme, overflow=PROPAGATE, out=out)
