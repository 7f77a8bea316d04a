"""Quantizes gradients so that a loss scaler sees an overflow."""

import torch

from .._formats import Fixed, Int, Scheme, changed
from .._quant import PROPAGATE, RANDOM_BITS, REPORT, Options, has_nan
from .quantize import fake_quantize, quantize
from .tensor import QuantizedTensor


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
    *,
    rounding: str | None = None,
    seed: int | torch.Tensor | None = None,
    offset: int = 0,
    random_bits: int = RANDOM_BITS,
) -> QuantizedTensor:
    """Does what `quantize` does, and takes REPORT for a format with no NaN too."""
    options: Options = {
        "rounding": rounding,
        "seed": seed,
        "offset": offset,
        "random_bits": random_bits,
        "overflow": overflow,
    }
    if overflow != REPORT or packed_scheme(scheme) == scheme:
        return quantize(x, scheme, out=out, **options)
    # What overflows becomes infinite first. Packing the others then leaves them as they are.
    wide = torch.float64 if scheme.element.bits > 24 else torch.float32
    wide = torch.promote_types(x.dtype, wide)
    y = fake_quantize(x.detach(), scheme, out_dtype=wide, **options)
    return quantize(y, scheme, overflow=PROPAGATE, out=out)
