"""What QPyTorch's two extensions compute, as schemes. The result has no gradient."""

import torch

from .._formats.elements import MAX_FRACTION
from .._quant.operators import round_unchecked
from .._runtime.arguments import MAX_RANK, float_tensor, integer

Tensor = torch.Tensor


def fixed_point(
    a: Tensor, wl: int, fl: int, clamps: bool, symmetric: bool, rounding: str
) -> Tensor:
    return _fixed_point(a, wl, fl, clamps, symmetric, rounding, False)[0]


def fixed_point_with_mask(
    a: Tensor, wl: int, fl: int, symmetric: bool, rounding: str
) -> tuple[Tensor, Tensor]:
    y, mask = _fixed_point(a, wl, fl, True, symmetric, rounding, True)
    assert mask is not None
    return y, mask


def floating_point(a: Tensor, man_bits: int, exp_bits: int, rounding: str) -> Tensor:
    man = integer(man_bits, "float_quantize: man_bits", 0, 23)
    exp = integer(exp_bits, "float_quantize: exp_bits", 1, 8)
    # With eight exponent bits the top binade is beyond float32, so nothing saturates.
    specials, overflow = ("ieee", "special") if exp == 8 else ("none", "saturate")
    return round_unchecked(_input(a), f"e{exp}m{man}{specials}", rounding, overflow)[0]


def block(a: Tensor, wl: int, dim: int, rounding: str, clamps: bool = True) -> Tensor:
    a, wl = _input(a), integer(wl, "block_quantize: wl", 2, 24)
    dim, most = integer(dim, "block_quantize: dim", -MAX_RANK, MAX_RANK - 1), 2 ** (wl - 1) - 1
    scheme = f"int{wl}[{-most},{most}]:{'tensor' if dim == -1 else f'axis{dim}'}:e8m0"
    return round_unchecked(a, scheme, rounding, "saturate" if clamps else "unbounded")[0]


def _input(a: object) -> Tensor:
    return float_tensor(a, "the input").detach()


def _fixed_point(
    a: Tensor, wl: int, fl: int, clamps: bool, symmetric: bool, rounding: str, with_mask: bool
) -> tuple[Tensor, Tensor | None]:
    a, wl = _input(a), integer(wl, "fixed_point_quantize: wl", 1, 128)
    fl = integer(fl, "fixed_point_quantize: fl", -MAX_FRACTION, MAX_FRACTION)
    if clamps and 1 + bool(symmetric) <= wl <= 32:
        scheme = f"fixed{wl}.{fl}{'narrow' if symmetric else ''}"
        return round_unchecked(a, scheme, rounding, "saturate", with_mask=with_mask)
    y = round_unchecked(a, f"fixed2.{fl}", rounding, "unbounded")[0]
    if not clamps:
        return y, None
    # No format has this width, so the clamp is a pass of its own.
    wide, step = y.double(), 2.0**-fl
    clamped = wide.clamp((bool(symmetric) - 2 ** (wl - 1)) * step, (2 ** (wl - 1) - 1) * step)
    return clamped.to(y.dtype), ((clamped != wide) & ~wide.isnan()).to(torch.uint8)
