"""Parses the names of the block types."""

import dataclasses
import functools
import re

from ...._runtime import constant_when_traced
from . import float32
from .hifx import HiFx
from .shared_exponent import SharedExponent

BlockFormat = HiFx | SharedExponent
_Fields = tuple[int, int, int, int, int, int, bool, int | None]

_ALIASES = {
    "mxfp4": "e2m1k8b32",
    # The original gives this name E2M3 elements, and results depend on that.
    "mxfp6e3m2": "e2m3k8b32",
    "mxfp8e4m3": "e4m3k8b32",
    "mxfp8e5m2": "e5m2k8b32",
}
_FORMS = "e{E}m{M}k{k}b{b}[C] or e{E}m{M}K{K}k{k}B{B}b{b}[C][off{n}]"
NAMES = f"hifx2 to hifx5, {', '.join(_ALIASES)}, {_FORMS}"

_PATTERN = re.compile(
    r"e(?P<E>\d+)m(?P<M>\d+)(K(?P<K>\d+))?k(?P<k>\d+)(B(?P<B>\d+))?b(?P<b>\d+)"
    r"(?P<carry>[Cc]?)(off(?P<n>\d+))?",
    re.ASCII,
)
# Elements are no wider than float32, in which they are computed. The other limits are far past
# any use, and keep exponents and sizes within 32 bits.
_MAX_EXPONENT_BITS, _MAX_SCALE_BITS, _MAX_BLOCK_SIZE = 8, 16, 2**24


def block_format(desc: str) -> BlockFormat | None:
    """Returns the type that `desc` names, or None if it does not resemble a block type."""
    fields = _constant_fields(desc)
    if fields is None:
        return None
    return HiFx(fields) if isinstance(fields, int) else SharedExponent(*fields)


@constant_when_traced
def _constant_fields(desc: str) -> int | _Fields | None:
    # Dynamo takes plain numbers and tuples as constants, and so it never traces the parser.
    return _fields(desc)


@functools.lru_cache(maxsize=256)
def _fields(desc: str) -> int | _Fields | None:
    name = desc.lower()
    if name.startswith("hifx"):
        if name[4:] not in ("2", "3", "4", "5"):
            raise _refusal(desc, "hifx must be followed by 2, 3, 4 or 5")
        return int(name[4:])
    if name in _ALIASES or re.match(r"e\d", name):
        return dataclasses.astuple(_shared_exponent(_ALIASES.get(name, desc)))
    return None


def _shared_exponent(desc: str) -> SharedExponent:
    found = _PATTERN.fullmatch(desc)
    if found is None:
        raise _refusal(desc, f"it must have the form {_FORMS}, with letters in that case")
    if (found["K"] is None) != (found["B"] is None):
        raise _refusal(desc, "K and B must be given together")
    if found["n"] is not None and found["K"] is None:
        raise _refusal(desc, "off needs the form with K and B, which may be K0 and B1")
    format = SharedExponent(
        exponent_bits=int(found["E"]),
        mantissa_bits=int(found["M"]),
        block_scale_bits=int(found["K"] or 0),
        group_scale_bits=int(found["k"]),
        groups=int(found["B"] or 1),
        group_size=int(found["b"]),
        carries=found["carry"] == "C",
        offset=None if found["n"] is None else int(found["n"]),
    )
    _check_fields(desc, format)
    return format


def _check_fields(desc: str, format: SharedExponent) -> None:
    def check(field: str, value: int, lowest: int, highest: int) -> None:
        if not lowest <= value <= highest:
            raise _refusal(desc, f"{field} is {value}, but must be from {lowest} to {highest}")

    if format.exponent_bits == 1:
        integer = f"e0m{format.mantissa_bits + 1}"
        raise _refusal(desc, f"E must not be 1: such elements are integers, so write {integer}")
    check("E", format.exponent_bits, 0, _MAX_EXPONENT_BITS)
    check("M", format.mantissa_bits, 1, float32.MANTISSA_BITS)
    check("K + k", format.block_scale_bits + format.group_scale_bits, 1, _MAX_SCALE_BITS)
    check("b", format.group_size, 1, _MAX_BLOCK_SIZE)
    check("B", format.groups, 1, _MAX_BLOCK_SIZE // format.group_size)
    if format.offset is not None:
        # With a larger offset, the type's largest value would be under float32's normal range.
        check("off", format.offset, 0, 2 * format.half_range + 1 - float32.MIN_EXPONENT)


def _refusal(desc: str, cause: str) -> ValueError:
    return ValueError(f"QType: {desc!r} is not a type: {cause}")
