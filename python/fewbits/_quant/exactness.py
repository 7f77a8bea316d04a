"""Decides whether a dtype can hold the results of a plain cast, which must round only once."""

import functools
import math
from fractions import Fraction

import torch

from .._formats import BF16, F16, F32, Fixed, Float, Format, Int, Table, scheme as parse
from .._runtime import constant_when_traced
from .codecs import KEEP_INFINITY, NO_CODE, PROPAGATE, codec_of

_FORMAT_OF = {torch.float32: F32, torch.float16: F16, torch.bfloat16: BF16}


@functools.lru_cache(maxsize=1024)
def holds_cast(
    result: torch.dtype,
    element: Format,
    source: torch.dtype = torch.float64,
    rounding: str | None = None,
    overflow: str = "saturate",
) -> bool:
    """Returns whether `result` holds everything that a value of `source` can be rounded to."""
    if result == torch.float64:
        return True
    holder = _FORMAT_OF[result]
    if all(_holds(holder, value) for value in _extreme_values(element)):
        return True
    if (
        isinstance(element, Table)
        or overflow == "wrap"
        or source not in (result, *_narrower(result))
    ):
        return False

    # Rounding a number only ever clears its low bits, so the ends are all that can go wrong.
    codec = codec_of(element, rounding, overflow)
    top = _FORMAT_OF[source].max
    keeps_infinity = overflow == PROPAGATE or (
        overflow == KEEP_INFINITY and codec.infinity_code != NO_CODE
    )
    reaches_top = codec.overflow == "saturate" and not keeps_infinity
    if not reaches_top and isinstance(element, Float) and element.max > top:
        return element.man >= _FORMAT_OF[source].man and (element._has_zero or element.min < 2**-24)
    if codec.overflow == "saturate" or codec.rounding in ("toward_zero", "up", "down", "odd"):
        return _holds(holder, element.min) and _holds(holder, element.max)
    return element.max <= holder.max


@constant_when_traced
def narrowing_scale(text: str, dtype: torch.dtype, overflow: str = KEEP_INFINITY) -> float | None:
    """Returns 1 for a plain cast whose values the dtype lacks, and otherwise None.

    A layer's result must have the model's dtype, and a scheme with a scale is narrowed to it.
    """
    scheme = parse(text)
    is_exact = scheme.block is not None or dtype not in _FORMAT_OF
    return None if is_exact or holds_cast(dtype, scheme.element, dtype, None, overflow) else 1.0


def check_cast(
    function: str,
    argument: str,
    result: torch.dtype,
    element: Format,
    source: torch.dtype,
    rounding: str | None = None,
    overflow: str = "saturate",
) -> None:
    if not holds_cast(result, element, source, rounding, overflow):
        enough = holds_cast(torch.float32, element, source, rounding, overflow)
        raise ValueError(
            f"{function}: {result} cannot hold every result of rounding {source} to {element}; "
            f"pass {argument}=torch.{'float32' if enough else 'float64'}"
        )


def _narrower(dtype: torch.dtype) -> tuple[torch.dtype, ...]:
    return (torch.float16, torch.bfloat16) if dtype == torch.float32 else ()


def _extreme_values(element: Format) -> list[float]:
    """Returns the format's ends, its finest step and its value with the most digits.

    A dtype that holds these holds all of its values.
    """
    if isinstance(element, Table):
        return [value for value in element.values if math.isfinite(value)]
    if isinstance(element, Float):
        lowest_binade = 2.0**element._min_exponent
        least = min(lowest_binade * (1 + 2.0**-element.man), element.max)
        return [element.max, lowest_binade * (element.man == 0), least * (element.man > 0)]
    if isinstance(element, Int | Fixed):
        step = 2.0**-element.frac if isinstance(element, Fixed) else 1
        return [element.min, element.min + step, element.max - step, element.max]
    return [element.max, 15, 2.0**-22]


def _holds(holder: Float, value: float) -> bool:
    exponent = max(math.frexp(value)[1] - 1, holder._min_exponent)
    steps = Fraction(value) / Fraction(2) ** (exponent - holder.man)
    return abs(value) <= holder.max and steps.denominator == 1
