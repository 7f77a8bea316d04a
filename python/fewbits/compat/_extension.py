"""Computes what QPyTorch's two extensions do, as schemes. The results have no gradient."""

import torch

from .._formats import MAX_FRACTION
from .._quant import TextRecipe, round_as
from .._runtime import MAX_RANK, integer

Tensor = torch.Tensor


def fixed_point(
    a: Tensor, wl: int, fl: int, clamps: bool, symmetric: bool, rounding: str
) -> Tensor:
    y, _ = round_as(a, _fixed_point, wl, fl, bool(clamps), bool(symmetric), rounding, detaches=True)
    if clamps and not _has_format(wl, symmetric):
        y, _ = _clamped(y, wl, fl, symmetric)
    return y


def fixed_point_with_mask(
    a: Tensor, wl: int, fl: int, symmetric: bool, rounding: str
) -> tuple[Tensor, Tensor]:
    options = wl, fl, True, bool(symmetric), rounding
    y, mask = round_as(a, _fixed_point, *options, with_mask=True, detaches=True)
    assert mask is not None
    return (y, mask) if _has_format(wl, symmetric) else _clamped(y, wl, fl, symmetric)


def floating_point(a: Tensor, man_bits: int, exp_bits: int, rounding: str) -> Tensor:
    y, _ = round_as(a, _floating_point, man_bits, exp_bits, rounding, detaches=True)
    return y


def block(a: Tensor, wl: int, dim: int, rounding: str, clamps: bool = True) -> Tensor:
    y, _ = round_as(a, _block, wl, dim, rounding, clamps, detaches=True)
    return y


def _fixed_point(wl: int, fl: int, clamps: bool, symmetric: bool, rounding: str) -> TextRecipe:
    wl = integer(wl, "fixed_point_quantize: wl", 1, 128)
    fl = integer(fl, "fixed_point_quantize: fl", -MAX_FRACTION, MAX_FRACTION)
    if clamps and _has_format(wl, symmetric):
        return TextRecipe(f"fixed{wl}.{fl}{'narrow' if symmetric else ''}", rounding, "saturate")
    return TextRecipe(f"fixed2.{fl}", rounding, "unbounded")


def _has_format(wl: int, symmetric: bool) -> bool:
    return (2 if symmetric else 1) <= wl <= 32


def _clamped(y: Tensor, wl: int, fl: int, symmetric: bool) -> tuple[Tensor, Tensor]:
    """Clamps in a pass of its own, for a width that no format has."""
    wide, step, half = y.double(), 2.0 ** -int(fl), 2 ** (int(wl) - 1)
    clamped = wide.clamp((bool(symmetric) - half) * step, (half - 1) * step)
    return clamped.to(y.dtype), ((clamped != wide) & ~wide.isnan()).to(torch.uint8)


def _floating_point(man_bits: int, exp_bits: int, rounding: str) -> TextRecipe:
    man = integer(man_bits, "float_quantize: man_bits", 0, 23)
    exp = integer(exp_bits, "float_quantize: exp_bits", 1, 8)
    # With eight exponent bits the top binade is beyond float32, so nothing saturates.
    specials, overflow = ("ieee", "special") if exp == 8 else ("none", "saturate")
    return TextRecipe(f"e{exp}m{man}{specials}", rounding, overflow)


def _block(wl: int, dim: int, rounding: str, clamps: bool) -> TextRecipe:
    wl = integer(wl, "block_quantize: wl", 2, 24)
    dim, most = integer(dim, "block_quantize: dim", -MAX_RANK, MAX_RANK - 1), 2 ** (wl - 1) - 1
    scheme = f"int{wl}[{-most},{most}]:{'tensor' if dim == -1 else f'axis{dim}'}:e8m0"
    return TextRecipe(scheme, rounding, "saturate" if clamps else "unbounded")
