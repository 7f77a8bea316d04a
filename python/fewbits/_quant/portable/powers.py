"""Reads and changes the exponents of floats exactly."""

import torch

from .strict import named

_BITS = {torch.float32: (torch.int32, 23, 127), torch.float64: (torch.int64, 52, 1023)}


def times_power_of_two(
    x: torch.Tensor, exponent: torch.Tensor | int, reach: int | None = None
) -> torch.Tensor:
    """Multiplies by up to three normal numbers, because torch.ldexp overflows on the way.

    If it is known, `reach` bounds the exponent's magnitude, and one number may then be enough.
    """
    integers, mantissa, bias = _BITS[x.dtype]
    if isinstance(exponent, int):
        if abs(exponent) < bias:
            return x * 2.0**exponent
        exponent, reach = torch.full((), exponent, device=x.device), None
    exponent = named(exponent.to(integers))
    if reach is not None and reach < bias:
        return named(x * ((exponent + bias) << mantissa).view(x.dtype))
    for _ in range(3):
        step = exponent.clamp(1 - bias, bias)
        x, exponent = x * ((step + bias) << mantissa).view(x.dtype), exponent - step
    return named(x)


def exponent_of(x: torch.Tensor) -> torch.Tensor:
    """Returns floor(log2 |x|). For zero, it is less than that of any subnormal."""
    integers, mantissa, bias = _BITS[x.dtype]
    is_tiny = x.abs() < 2.0 ** (1 - bias)
    lifted = torch.where(is_tiny, x.abs() * 2.0**64, x.abs())
    return named(((lifted.view(integers) >> mantissa) & (2 * bias + 1)) - bias - 64 * is_tiny)


def exponent_within(x: torch.Tensor, least: int, most: int) -> torch.Tensor:
    """Returns `exponent_of(x)`, clamped to that range."""
    integers, mantissa, bias = _BITS[x.dtype]
    if least <= -bias:
        return exponent_of(x).clamp(least, most).to(integers)
    return named((((x.view(integers) >> mantissa) & (2 * bias + 1)) - bias).clamp(least, most))


def is_negative(x: torch.Tensor) -> torch.Tensor:
    """Tests the sign bit, so -0 counts as negative."""
    return x.view(_BITS[x.dtype][0]) < 0
