"""QPyTorch's CUDA extension, for tensors on any device. Fixed-point ties go away from zero."""

from torch import Tensor

from . import _extension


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
    >>> fb.compat.quant_cuda.fixed_point_quantize_nearest(x, 4, 2, True, False)
    tensor([0.2500, 1.7500])
    """
    return _extension.fixed_point(a, wl, fl, use_clamp, symmetric, "nearest_away")


def fixed_point_quantize_stochastic(
    a: Tensor, wl: int, fl: int, use_clamp: bool, symmetric: bool
) -> Tensor:
    """Rounds stochastically in fixed point.

    Args:
        a: The float tensor to round.
        wl: The width in bits.
        fl: The number of fraction bits.
        use_clamp: Whether to clamp to the format's range.
        symmetric: Whether to drop the lowest value.

    >>> x = torch.tensor([0.25, 9.0])
    >>> fb.compat.quant_cuda.fixed_point_quantize_stochastic(x, 4, 2, True, False)
    tensor([0.2500, 1.7500])
    """
    return _extension.fixed_point(a, wl, fl, use_clamp, symmetric, "stochastic")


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
    >>> fb.compat.quant_cuda.fixed_point_quantize_nearest_mask(x, 4, 2, False)
    (tensor([0.2500, 1.7500]), tensor([0, 1], dtype=torch.uint8))
    """
    return _extension.fixed_point_with_mask(a, wl, fl, symmetric, "nearest_away")


def fixed_point_quantize_stochastic_mask(
    a: Tensor, wl: int, fl: int, symmetric: bool
) -> tuple[Tensor, Tensor]:
    """Rounds stochastically in fixed point, and also returns a mask of what was clamped.

    Args:
        a: The float tensor to round.
        wl: The width in bits.
        fl: The number of fraction bits.
        symmetric: Whether to drop the lowest value.

    >>> x = torch.tensor([0.25, 9.0])
    >>> fb.compat.quant_cuda.fixed_point_quantize_stochastic_mask(x, 4, 2, False)
    (tensor([0.2500, 1.7500]), tensor([0, 1], dtype=torch.uint8))
    """
    return _extension.fixed_point_with_mask(a, wl, fl, symmetric, "stochastic")


def block_quantize_nearest(a: Tensor, wl: int, dim: int) -> Tensor:
    """Rounds to nearest in block floating point.

    Args:
        a: The float tensor to round.
        wl: The width of each element in bits.
        dim: The axis that has one exponent for each index, or -1 for one exponent in all.

    >>> x = torch.tensor([0.3, 3.0])
    >>> fb.compat.quant_cuda.block_quantize_nearest(x, 4, -1)
    tensor([0.5000, 3.0000])
    """
    return _extension.block(a, wl, dim, "nearest_up")


def block_quantize_stochastic(a: Tensor, wl: int, dim: int) -> Tensor:
    """Rounds stochastically in block floating point.

    Args:
        a: The float tensor to round.
        wl: The width of each element in bits.
        dim: The axis that has one exponent for each index, or -1 for one exponent in all.

    >>> x = torch.tensor([0.5, 3.0])
    >>> fb.compat.quant_cuda.block_quantize_stochastic(x, 4, -1)
    tensor([0.5000, 3.0000])
    """
    return _extension.block(a, wl, dim, "stochastic")


def block_quantize_sim_nearest(a: Tensor, wl: int) -> Tensor:
    """Rounds to nearest with one exponent for the whole tensor, and does not clamp.

    Args:
        a: The float tensor to round.
        wl: The width of each element in bits.

    >>> x = torch.tensor([0.3, 3.0])
    >>> fb.compat.quant_cuda.block_quantize_sim_nearest(x, 4)
    tensor([0.5000, 3.0000])
    """
    return _extension.block(a, wl, -1, "nearest_away", clamps=False)


def block_quantize_sim_stochastic(a: Tensor, wl: int) -> Tensor:
    """Rounds stochastically with one exponent for the whole tensor, and does not clamp.

    Args:
        a: The float tensor to round.
        wl: The width of each element in bits.

    >>> x = torch.tensor([0.5, 3.0])
    >>> fb.compat.quant_cuda.block_quantize_sim_stochastic(x, 4)
    tensor([0.5000, 3.0000])
    """
    return _extension.block(a, wl, -1, "stochastic", clamps=False)


def float_quantize_nearest(a: Tensor, man_bits: int, exp_bits: int) -> Tensor:
    """Rounds to nearest in floating point.

    Args:
        a: The float tensor to round.
        man_bits: The number of mantissa bits.
        exp_bits: The number of exponent bits.

    >>> x = torch.tensor([0.3, 3.0])
    >>> fb.compat.quant_cuda.float_quantize_nearest(x, 2, 5)
    tensor([0.3125, 3.0000])
    """
    return _extension.floating_point(a, man_bits, exp_bits, "nearest_away")


def float_quantize_stochastic(a: Tensor, man_bits: int, exp_bits: int) -> Tensor:
    """Rounds stochastically in floating point.

    Args:
        a: The float tensor to round.
        man_bits: The number of mantissa bits.
        exp_bits: The number of exponent bits.

    >>> x = torch.tensor([0.5, 3.0])
    >>> fb.compat.quant_cuda.float_quantize_stochastic(x, 2, 5)
    tensor([0.5000, 3.0000])
    """
    return _extension.floating_point(a, man_bits, exp_bits, "stochastic")
