"""QPyTorch's CUDA extension, for tensors on any device. Fixed-point ties go away from zero."""

from torch import Tensor

from . import _extension


def fixed_point_quantize_nearest(
    a: Tensor, wl: int, fl: int, use_clamp: bool, symmetric: bool
) -> Tensor:
    return _extension.fixed_point(a, wl, fl, use_clamp, symmetric, "nearest_away")


def fixed_point_quantize_stochastic(
    a: Tensor, wl: int, fl: int, use_clamp: bool, symmetric: bool
) -> Tensor:
    return _extension.fixed_point(a, wl, fl, use_clamp, symmetric, "stochastic")


def fixed_point_quantize_nearest_mask(
    a: Tensor, wl: int, fl: int, symmetric: bool
) -> tuple[Tensor, Tensor]:
    return _extension.fixed_point_with_mask(a, wl, fl, symmetric, "nearest_away")


def fixed_point_quantize_stochastic_mask(
    a: Tensor, wl: int, fl: int, symmetric: bool
) -> tuple[Tensor, Tensor]:
    return _extension.fixed_point_with_mask(a, wl, fl, symmetric, "stochastic")


def block_quantize_nearest(a: Tensor, wl: int, dim: int) -> Tensor:
    return _extension.block(a, wl, dim, "nearest_up")


def block_quantize_stochastic(a: Tensor, wl: int, dim: int) -> Tensor:
    return _extension.block(a, wl, dim, "stochastic")


def block_quantize_sim_nearest(a: Tensor, wl: int) -> Tensor:
    return _extension.block(a, wl, -1, "nearest_away", clamps=False)


def block_quantize_sim_stochastic(a: Tensor, wl: int) -> Tensor:
    return _extension.block(a, wl, -1, "stochastic", clamps=False)


def float_quantize_nearest(a: Tensor, man_bits: int, exp_bits: int) -> Tensor:
    return _extension.floating_point(a, man_bits, exp_bits, "nearest_away")


def float_quantize_stochastic(a: Tensor, man_bits: int, exp_bits: int) -> Tensor:
    return _extension.floating_point(a, man_bits, exp_bits, "stochastic")
