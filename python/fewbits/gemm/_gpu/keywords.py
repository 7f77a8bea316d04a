"""Checks the keywords that configure a kernel, and writes constraints as those keywords."""

from collections.abc import Iterable, Mapping, Sized
from typing import Any

from ..._layout import as_gemm_coord, swizzles
from ..._native.gemm import GemmCoord, Swizzle
from ..._ops import Constraints
from ..._runtime import choice, flag, integer
from .choice import CHIPS, FAMILY_NAMES
from .family import Finish

KEYWORDS = tuple(
    name
    for name in Constraints._fields
    if name not in ("op_class", "fast_accum", "batch_invariant")
)
_MOST = 2**16


def constraints_of(keywords: Mapping[str, Any], function: str) -> Constraints:
    """Takes some of `KEYWORDS`, with the swizzle as its name. A None leaves that choice open."""
    found = Constraints(
        **{
            name: _checked(name, value, f"{function}: {name}", function)
            for name, value in keywords.items()
            if value is not None
        }
    )
    if found.stream_blocks and found.stream_k is False:
        raise ValueError(f"{function}: stream_blocks cannot go with stream_k=False")
    found = found._replace(stream_k=True) if found.stream_blocks else found
    if found.stream_k and (found.parallel_split_k or (found.split_k or 1) > 1):
        other = "parallel_split_k" if found.parallel_split_k else f"split_k={found.split_k}"
        raise ValueError(
            f"{function}: stream_k cuts K by the size of D, so it cannot go with {other}"
        )
    return found


def _checked(name: str, value: Any, label: str, function: str) -> Any:
    if name in ("parallel_split_k", "stream_k"):
        return flag(value, label)
    if name == "family":
        return choice(value, label, FAMILY_NAMES)
    if name == "finish":
        return choice(value, label, tuple(each.keyword for each in Finish))
    if name == "swizzle":
        return _swizzle_name(value, label)
    if name == "tile":
        if isinstance(value, Sized) and len(value) != 3:
            raise ValueError(f"{label} is {value!r}; it must be like (128, 128, 64)")
        sides = as_gemm_coord(value, label)
        return tuple(integer(side, f"{function}: a side of tile", 1, _MOST) for side in sides)
    if name == "cluster":
        sizes = tuple(value) if isinstance(value, Iterable) else ()
        if len(sizes) < 2 or sizes[2:] not in ((), (1,)):
            raise ValueError(f"{label} is {value!r}; it must be like (2, 1)")
        return tuple(integer(side, f"{function}: a side of cluster", 1, 16) for side in sizes[:2])
    if name == "arch" and integer(value, label, 0, _MOST) not in CHIPS:
        raise ValueError(f"{label} is {value}; it must be one of {list(CHIPS)}")
    return integer(value, label, 1, _MOST)


def _swizzle_name(value: object, label: str) -> str:
    kind = getattr(swizzles, value, None) if isinstance(value, str) else None
    if not (isinstance(kind, type) and issubclass(kind, Swizzle)) or kind is Swizzle:
        raise ValueError(f"{label} is {value!r}; it must be like 'IdentitySwizzle8'")
    return str(value)


def fixed_by(constraints: Constraints) -> dict[str, Any]:
    """Returns the choices that are fixed, as `constraints_of` takes them and JSON holds them."""
    values = {name: getattr(constraints, name) for name in KEYWORDS}
    return {name: value for name, value in values.items() if value is not None}


def keywords_of(constraints: Constraints) -> dict[str, Any]:
    """Returns the choices that are fixed, as a plan takes them."""
    found = fixed_by(constraints)
    if constraints.tile:
        found["tile"] = GemmCoord(constraints.tile)
    if constraints.swizzle:
        found["swizzle"] = getattr(swizzles, constraints.swizzle)()
    return found
