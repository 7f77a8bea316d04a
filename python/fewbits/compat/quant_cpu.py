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
    """Rounds to nearest in fixed point.

    Args:
        a: The float tensor to round.
        wl: The width in bits.
        fl: The number of fraction bits.
        use_clamp: Whether to clamp to the format's range.
        symmetric: Whether to drop the lowest value.

    >>> x = torch.tensor([0.3, 9.0])
    >>> fb.compat.quant_cpu.fixed_point_quantize_nearest(x, 4, 2, True, False)
    tensor([0.2500, 1.7500])
    """
    return _extension.fixed_point(a, wl, fl, use_clamp, symmetric, "nearest_even")


def fixed_point_quantize_nearest_mask(
    a: Tensor, wl: int, fl: int, symmetric: bool
) -> tuple[Tensor, Tensor]:
    """Rounds to nearest in fixed point, and also returns a mask of what was clamped.

    Args:
        a: The float tensor to round.
        wl: The width in bits.
        fl: The number of fraction bits.
        symmetric: Whether to drop the lowest value.

    >>> x = torch.tensor([0.3, 9.0])
    >>> fb.compat.quant_cpu.fixed_point_quantize_nearest_mask(x, 4, 2, False)
    (tensor([0.2500, 1.7500]), tensor([0, 1], dtype=torch.uint8))
    """
    return _extension.fixed_point_with_mask(a, wl, fl, symmetric, "nearest_even")
