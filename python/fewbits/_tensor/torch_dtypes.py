"""The dtypes of torch that hold a format's codes as they are."""

import torch

from .._formats import Format, Int
from .._formats.grammar import element_format

_NAMES = (
    *("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "float8_e8m0fnu"),
    *("float4_e2m1fn_x2", "int8", "uint8"),
)
FORMAT_OF_DTYPE: dict[torch.dtype, Format] = {
    getattr(torch, name): element_format(name) for name in _NAMES
}


def holds_codes(dtype: torch.dtype, element: Format) -> bool:
    if dtype == torch.bits4x2:
        return element.bits == 4
    held = FORMAT_OF_DTYPE.get(dtype)
    if isinstance(held, Int) and isinstance(element, Int):
        return (held.bits, held.signed) == (element.bits, element.signed)
    return held == element
