"""QPyTorch's CPU extension, for tensors on any device. Fixed-point ties go to even."""

from torch import Tensor

from . import _extension
from .quant_cuda import (
    block_quantize_nearest,
    block_quantize_stochastic,
    fixed_point_quantize_stochastic,
    fixed_point_quantize_stochastic_mask,
    float_quantize_nearest,
    float_quantize_stochastic,
)

__all__ = [
    "block_quantize_nearest",
    "block_quantize_stochastic",
    "fixed_point_quantize_nearest",
    "fixed_point_quantize_nearest_mask",
    "fixed_point_quantize_stochastic",
    "fixed_point_quantize_stochastic_mask",
    "float_quantize_nearest",
    "float_quantize_stochastic",
]


def fixed_point_quantize_nearest(
    a: Tensor, wl: int, fl: int, use_clamp: bool, symmetric: bool
) -> Tensor:
    return _extension.fixed_point(a, wl, fl, use_clamp, symmetric, "nearest_even")


def fixed_point_quantize_nearest_mask(
    a: Tensor, wl: int, fl: int, symmetric: bool
) -> tuple[Tensor, Tensor]:
    return _extension.fixed_point_with_mask(a, wl, fl, symmetric, "nearest_even")
