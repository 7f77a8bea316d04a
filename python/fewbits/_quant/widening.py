"""Finds the 16-bit floats that hold a scheme's values exactly, where tensor cores need them."""

import functools
import math
from collections.abc import Iterable

from .._formats import Fixed, Int, Scheme, changed

# Tensor cores take 8-bit codes as they are under a block of this length or more.
_SHORTEST_READ_BLOCK = 64


@functools.lru_cache(maxsize=256)
def widened(scheme: Scheme) -> Scheme | None:
    """Multiplies the scales of runs or squares into the values.

    A tensor's scale or a global one stays apart, and needs the narrow range of float16 for the sums
    that it comes after. It returns None if the codes are as good for a product, or nothing fits.
    """
    element, block = scheme.element, scheme.block
    if not scheme._is_simple or scheme.zero_point or element.bits > 8:
        return None
    if block == "tensor":
        if isinstance(element, Int | Fixed) or str(element) in ("e4m3", "e5m2"):
            return None
        scales = [1.0]
    else:
        run = block[0] if isinstance(block, tuple) else block
        if not isinstance(run, int) or run >= _SHORTEST_READ_BLOCK or scheme.scale_format.bits > 8:
            return None
        scales = _sizes(scheme.scale_format.values)
    values = {size * scale for size in _sizes(element.values) for scale in scales}
    bits = max(map(_significant_bits, values))
    if block == "tensor" or scheme.global_scale:
        is_in_range = max(values) < 2**16 and all((each * 2**24).is_integer() for each in values)
        wide, fits = Scheme("f16", "tensor"), bits <= 11 and is_in_range
    else:
        wide, fits = Scheme("bf16"), bits <= 8
    rotated = changed(wide, rotation=scheme.rotation, rotation_seed=scheme.rotation_seed)
    return rotated if fits else None


def _sizes(values: Iterable[float]) -> list[float]:
    return [abs(float(each)) for each in values if each and math.isfinite(each)]


def _significant_bits(size: float) -> int:
    numerator, _ = size.as_integer_ratio()
    return (numerator // (numerator & -numerator)).bit_length()
