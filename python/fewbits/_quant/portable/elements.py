"""Computes the element formats with plain torch operations.

It uses no float8, and no float64 unless the input is. It works by other means than cpp/numeric on
purpose, so that each checks the other. Every product here is by a power of two, and so is exact.
"""

import math

import numpy as np
import torch

from ..._formats import HiFloat8
from ..codecs import NO_CODE, Codec
from .bits import reaches
from .powers import exponent_within, is_negative, times_power_of_two
from .strict import minus, named, quotient, unsigned_zero

_HIF8_MIN_EXPONENT, _HIF8_MAX_EXPONENT = -22, 15


def round_to_grid(codec: Codec, x: torch.Tensor, threshold: torch.Tensor | None) -> torch.Tensor:
    """Rounds x to the format's grid, which continues past its ends."""
    x = named(x)
    if codec.kind == "table":
        value = _table(codec.value_of_rank, x)[_rank_of(codec, x, threshold)]
        return torch.where((x >= codec.least_input) & (x <= codec.most_input), value, x)
    steps, exponent = _whole_steps(codec, x, threshold)
    size = times_power_of_two(steps, exponent, _step_reach(codec))
    if _has_small_steps(codec):
        size = torch.where(steps < math.inf, size, x.abs())
    rounded = size.copysign(x)
    return named(rounded if codec.has_negative_zero else unsigned_zero(rounded))


def _has_small_steps(codec: Codec) -> bool:
    """Says whether the count of steps in a large number could overflow."""
    if codec.kind == "integer":
        return codec.fraction > 0
    return codec.kind != "hifloat8" and codec.max_exponent < codec.mantissa


def _whole_steps(
    codec: Codec, x: torch.Tensor, threshold: torch.Tensor | None
) -> tuple[torch.Tensor, torch.Tensor | int]:
    """Returns the rounded magnitude as a count of steps, and the exponent of a step."""
    exponent: torch.Tensor | int = -codec.fraction
    lower_is_even = None
    if codec.kind != "integer":
        binade, mantissa = _binade_and_mantissa(codec, x)
        exponent = binade - mantissa
        if codec.kind == "hifloat8" or codec.mantissa == 0:
            # The code of a power of two counts binades.
            lowest = _HIF8_MIN_EXPONENT if codec.kind == "hifloat8" else codec.min_exponent
            lower_is_even = (mantissa == 0) & ((binade - lowest + codec.has_zero) % 2 == 0)
    steps = times_power_of_two(x.abs(), -exponent, _step_reach(codec))
    whole = steps.floor()
    away = _moves_away(codec.rounding, x, steps - whole, whole, lower_is_even, threshold)
    return named(whole + away), exponent


def is_out_of_range(codec: Codec, rounded: torch.Tensor) -> torch.Tensor:
    lowest, highest = _ends(codec, rounded)
    # An end that the dtype cannot hold was rounded outward, so reaching it is passing it.
    below = rounded <= lowest if lowest < codec.lowest else rounded < lowest
    above = rounded >= highest if highest > codec.highest else rounded > highest
    return below | above


def limit(codec: Codec, rounded: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    if codec.overflow == "unbounded":
        return rounded
    lowest, highest = _ends(codec, rounded)
    goes_inward = codec.rounding in ("toward_zero", "odd", "up", "down")
    is_symmetric = codec.has_zero and lowest == -highest and highest <= codec.highest
    if codec.overflow == "infinity" and is_symmetric and not goes_inward:
        return torch.where(rounded.abs() > highest, rounded * math.inf, rounded)
    value = torch.where(rounded < lowest, lowest, torch.where(rounded > highest, highest, rounded))
    if codec.overflow == "saturate":
        return value
    if codec.overflow == "wrap":
        code = _low_bits(codec, times_power_of_two(rounded, codec.fraction))
        return torch.where(x.isfinite(), decode(codec, code, rounded.dtype), value)
    special = torch.full_like(x, math.nan)
    if codec.overflow == "infinity":
        special = torch.where((x > 0) | codec.is_signed, x.sign() * math.inf, special)
    if goes_inward:
        inward = {"up": x < 0, "down": x > 0}.get(codec.rounding, x == x)
        special = torch.where(inward & x.isfinite(), value, special)
    if not codec.has_zero:
        special = torch.where(x <= 0, math.nan, torch.where(x < value, value, special))
    if not codec.is_signed and codec.nan_code == NO_CODE:
        special = torch.where(x < 0, value, special)
    return torch.where(is_out_of_range(codec, rounded), special, value)


def encode(codec: Codec, x: torch.Tensor, threshold: torch.Tensor | None) -> torch.Tensor:
    """Returns each code in the low bits of an int64."""
    x = named(torch.where(x.isnan(), 0, x) if codec.nan_code == NO_CODE else x)
    if codec.kind == "integer":
        # They are clamped as integers, because float32 cannot hold the widest formats' ends.
        steps = _whole_steps(codec, x, threshold)[0] * x.sign()
        ends = (round(math.ldexp(end, codec.fraction)) for end in (codec.lowest, codec.highest))
        code = steps.clamp(-(2.0**32), 2.0**32).long().clamp(*ends) & ((1 << codec.bits) - 1)
        if codec.overflow != "wrap":
            return code
        return torch.where(x.isfinite(), _low_bits(codec, steps), code)
    value = named(limit(codec, round_to_grid(codec, x, threshold), x))
    if codec.kind == "table":
        code = torch.tensor(codec.code_of_rank, device=x.device)[_rank_of(codec, x, threshold)]
    else:
        code = _float_code(codec, torch.where(value.isfinite(), value, codec.highest))
    code = torch.where(value == math.inf, codec.infinity_code, code)
    code = torch.where(value == -math.inf, codec.negative_infinity_code % 2**32, code)
    return torch.where(value.isnan(), codec.nan_code, code)


def _low_bits(codec: Codec, steps: torch.Tensor) -> torch.Tensor:
    """Returns the code of a whole count of steps. From 2^100 on, no float has any low bits."""
    steps = torch.where(steps.abs() < 2.0**100, steps, 0)
    rest = steps - (steps * 2.0**-32).trunc() * 2.0**32
    return rest.long() & ((1 << codec.bits) - 1)


def restore_infinity(codec: Codec, mode: str, value: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    """Puts x's infinities back in `value`, which is what x or its quotient was rounded to."""
    if mode == "overflow":
        return value
    has_both = codec.is_signed or mode == "propagate"
    return torch.where(x.isinf() if has_both else x == math.inf, x.to(value.dtype), value)


def restore_infinity_code(
    codec: Codec, mode: str, code: torch.Tensor, x: torch.Tensor
) -> torch.Tensor:
    if mode == "overflow":
        return code
    for end, own in ((math.inf, codec.infinity_code), (-math.inf, codec.negative_infinity_code)):
        kept = codec.nan_code if own == NO_CODE and mode == "propagate" else own
        if kept != NO_CODE:
            code = torch.where(x == end, kept % 2**32, code)
    return code


def decode(codec: Codec, code: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    code, like = named(code), torch.empty(0, dtype=dtype, device=code.device)
    if codec.kind == "integer":
        sign_bit = codec.is_signed << (codec.bits - 1)
        return times_power_of_two(((code ^ sign_bit) - sign_bit).to(dtype), -codec.fraction)
    if codec.kind != "minifloat":
        return _table(codec.value_of_code if codec.kind == "table" else _HIF8_VALUES, like)[code]
    body = code & ((1 << (codec.bits - codec.is_signed)) - 1)
    field, mantissa = body >> codec.mantissa, body & ((1 << codec.mantissa) - 1)
    is_normal = (field > 0) | (not codec.has_zero)
    steps = torch.where(
        is_normal, mantissa + (1 << codec.mantissa), mantissa * codec.has_subnormals
    )
    binade = codec.min_exponent + (field - int(codec.has_zero)).clamp(min=0)
    size = times_power_of_two(steps.to(dtype), binade - codec.mantissa)
    size = torch.where(size > codec.highest, math.nan, size)
    size = torch.where(body == codec.infinity_code, math.inf, size)
    return torch.where(
        code == codec.nan_code, math.nan, torch.where(code != body, minus(size), size)
    )


def _ends(codec: Codec, like: torch.Tensor) -> tuple[float, float]:
    if like.dtype == torch.float64:
        return codec.lowest, codec.highest
    with np.errstate(over="ignore"):
        return float(np.float32(codec.lowest)), float(np.float32(codec.highest))


def _binade_and_mantissa(codec: Codec, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    if codec.kind == "hifloat8":
        binade = exponent_within(x, _HIF8_MIN_EXPONENT, _HIF8_MAX_EXPONENT)
        # Each digit is the width of the mantissa in four binades, counted outward from 2^0.
        return binade, torch.full_like(binade, 0x001123) >> (binade.abs() & ~3) & 15
    binade = exponent_within(x, codec.min_exponent, codec.max_exponent)
    if codec.has_subnormals:
        return binade, torch.full_like(binade, codec.mantissa)
    is_normal = exponent_within(x, codec.min_exponent - 1, codec.min_exponent) == codec.min_exponent
    return binade, is_normal.int() * codec.mantissa


def _step_reach(codec: Codec) -> int:
    """Bounds the magnitude of the exponent of a float format's step."""
    if codec.kind == "hifloat8":
        return -_HIF8_MIN_EXPONENT
    return max(abs(codec.min_exponent), abs(codec.max_exponent)) + codec.mantissa


def _moves_away(
    rounding: str,
    x: torch.Tensor,
    rest: torch.Tensor,
    whole: torch.Tensor,
    lower_is_even: torch.Tensor | None,
    threshold: torch.Tensor | None,
) -> torch.Tensor:
    if rounding == "stochastic":
        assert threshold is not None
        return reaches(rest, threshold)
    if rounding in ("up", "down"):
        # `rest` may have underflowed.
        return ((rest > 0) | (whole == 0)) & (x > 0 if rounding == "up" else x < 0)
    if rounding == "toward_zero":
        return torch.zeros_like(x, dtype=torch.bool)
    if rounding == "nearest_away":
        return rest >= 0.5
    on_tie = x > 0
    if rounding in ("nearest_even", "odd"):
        is_odd = whole % 2 == 1 if lower_is_even is None else (whole % 2 == 1) ^ lower_is_even
        if rounding == "odd":
            return ((rest > 0) | ((whole == 0) & (x != 0))) & ~is_odd
        on_tie = is_odd
    return (rest > 0.5) | ((rest == 0.5) & on_tie)


def _float_code(codec: Codec, value: torch.Tensor) -> torch.Tensor:
    binade, mantissa = (each.long() for each in _binade_and_mantissa(codec, value))
    steps = times_power_of_two(value.abs(), mantissa - binade).long()
    if codec.kind == "hifloat8":
        first_codes = torch.tensor(_HIF8_FIRST_CODES, device=value.device)
        code = first_codes[binade - _HIF8_MIN_EXPONENT] + steps - (1 << mantissa)
    else:
        code = ((binade - codec.min_exponent - int(not codec.has_zero)) << codec.mantissa) + steps
    return code | ((is_negative(value) & codec.is_signed).long() << (codec.bits - 1))


def _table(values: tuple[float, ...], like: torch.Tensor) -> torch.Tensor:
    return torch.tensor(values, dtype=like.dtype, device=like.device)


def _rank_of(codec: Codec, x: torch.Tensor, threshold: torch.Tensor | None) -> torch.Tensor:
    is_double = x.dtype == torch.float64
    borders = _table(codec.double_thresholds if is_double else codec.float_thresholds, x)
    rank = torch.zeros_like(x, dtype=torch.int64)
    for bit in reversed(range(codec.bits)):
        rank = named(torch.where(x >= borders[rank + (1 << bit)], rank + (1 << bit), rank))
    if threshold is None:
        return rank
    values, following = _table(codec.value_of_rank, x), (rank + 1).clamp(max=len(borders) - 1)
    unit = torch.where((values[following] - values[rank]).isinf(), 0.5, 1.0).to(x.dtype)
    below, above, x = values[rank] * unit, values[following] * unit, x * unit
    outward = reaches(quotient(torch.where(x < 0, above - x, x - below), above - below), threshold)
    return torch.where(outward != (x < 0), following, rank)


_HIF8_VALUES = HiFloat8().values
_HIF8_FIRST_CODES = tuple(
    _HIF8_VALUES.index(2.0**exponent)
    for exponent in range(_HIF8_MIN_EXPONENT, _HIF8_MAX_EXPONENT + 1)
)
