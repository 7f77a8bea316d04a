"""conv_transpose1d, conv_transpose2d and conv_transpose3d."""

import functools
from typing import Any

import torch

from .._expressions import Function
from .._formats import SchemeLike
from .._ops import Biases, Inputs, OutSchemes, Weights, multiply, request_of
from .._quant import NumbersLike, SimulatedSum
from .._runtime import DTypeLike
from ._convolution import TRANSPOSED1D, TRANSPOSED2D, TRANSPOSED3D
from ._geometry import Padding, Sizes


def conv_transpose1d(
    input: torch.Tensor,
    weight: Weights,
    bias: Biases = None,
    stride: Sizes = 1,
    padding: Padding = 0,
    output_padding: Sizes = 0,
    groups: int = 1,
    dilation: Sizes = 1,
    *,
    activation: str | None = None,
    epilogue: Function | None = None,
    inputs: Inputs = (),
    residual: torch.Tensor | None = None,
    in_scheme: SchemeLike | None = None,
    in_scale: NumbersLike = None,
    in_zero_point: NumbersLike = None,
    in_global_scale: NumbersLike = None,
    out_dtype: DTypeLike | None = None,
    out_scheme: OutSchemes = None,
    out_scale: NumbersLike = None,
    out_zero_point: NumbersLike = None,
    out_global_scale: NumbersLike = None,
    fast_accum: bool = False,
    batch_invariant: bool = False,
    accumulator: SimulatedSum | DTypeLike | None = None,
) -> Any:
    """Does what `conv_transpose2d` does, in one dimension.

    Args:
        input: a tensor of the shape (N, C, L) or (C, L).
        weight: a tensor of the shape (C, K / groups, S).
        bias, stride, padding, output_padding, groups, dilation: as in `conv_transpose2d`.
        activation, epilogue, inputs, residual, in_scheme, in_scale, in_zero_point, in_global_scale,
            out_dtype, out_scheme, out_scale, out_zero_point, out_global_scale, fast_accum,
            batch_invariant, accumulator: as in `linear`.

    >>> weight = fb.quantize(torch.randn(4, 8, 4), "int8:axis1")
    >>> fb.conv_transpose1d(torch.randn(2, 4, 10), weight, stride=2).shape
    torch.Size([2, 8, 22])
    """
    return multiply(
        *request_of(
            TRANSPOSED1D,
            input,
            weight,
            bias,
            activation=activation,
            epilogue=epilogue,
            inputs=inputs,
            residual=residual,
            in_scheme=in_scheme,
            in_scale=in_scale,
            in_zero_point=in_zero_point,
            in_global_scale=in_global_scale,
            out_dtype=out_dtype,
            out_scheme=out_scheme,
            out_scale=out_scale,
            out_zero_point=out_zero_point,
            out_global_scale=out_global_scale,
            fast_accum=fast_accum,
            batch_invariant=batch_invariant,
            accumulator=accumulator,
            stride=stride,
            padding=padding,
            output_padding=output_padding,
            dilation=dilation,
            groups=groups,
        )
    )


def conv_transpose2d(
    input: torch.Tensor,
    weight: Weights,
    bias: Biases = None,
    stride: Sizes = 1,
    padding: Padding = 0,
    output_padding: Sizes = 0,
    groups: int = 1,
    dilation: Sizes = 1,
    *,
    activation: str | None = None,
    epilogue: Function | None = None,
    inputs: Inputs = (),
    residual: torch.Tensor | None = None,
    in_scheme: SchemeLike | None = None,
    in_scale: NumbersLike = None,
    in_zero_point: NumbersLike = None,
    in_global_scale: NumbersLike = None,
    out_dtype: DTypeLike | None = None,
    out_scheme: OutSchemes = None,
    out_scale: NumbersLike = None,
    out_zero_point: NumbersLike = None,
    out_global_scale: NumbersLike = None,
    fast_accum: bool = False,
    batch_invariant: bool = False,
    accumulator: SimulatedSum | DTypeLike | None = None,
) -> Any:
    """Returns activation(transposed convolution + residual + bias). Any operand may be quantized.

    The weight's output channels are its axis 1, so its usual scheme is `int8:axis1`. Kernels read
    it with axis 0 last in memory, and copy any other at each call.

    Args:
        input: a tensor of the shape (N, C, H, W) or (C, H, W).
        weight: a tensor of the shape (C, K / groups, R, S).
        bias: a tensor of the shape (K,), as in `conv2d`.
        stride, padding, output_padding, groups, dilation: as in torch. An axis of the padding may
            have a pair (before, after).
        activation, epilogue, inputs, residual, in_scheme, in_scale, in_zero_point, in_global_scale,
            out_dtype, out_scheme, out_scale, out_zero_point, out_global_scale, fast_accum,
            batch_invariant, accumulator: as in `linear`.

    >>> weight = fb.quantize(torch.randn(4, 8, 3, 3), "int8:axis1")
    >>> fb.conv_transpose2d(torch.randn(2, 4, 5, 5), weight, None, 2, 1, output_padding=1).shape
    torch.Size([2, 8, 10, 10])
    """
    return multiply(
        *request_of(
            TRANSPOSED2D,
            input,
            weight,
            bias,
            activation=activation,
            epilogue=epilogue,
            inputs=inputs,
            residual=residual,
            in_scheme=in_scheme,
            in_scale=in_scale,
            in_zero_point=in_zero_point,
            in_global_scale=in_global_scale,
            out_dtype=out_dtype,
            out_scheme=out_scheme,
            out_scale=out_scale,
            out_zero_point=out_zero_point,
            out_global_scale=out_global_scale,
            fast_accum=fast_accum,
            batch_invariant=batch_invariant,
            accumulator=accumulator,
            stride=stride,
            padding=padding,
            output_padding=output_padding,
            dilation=dilation,
            groups=groups,
        )
    )


def conv_transpose3d(
    input: torch.Tensor,
    weight: Weights,
    bias: Biases = None,
    stride: Sizes = 1,
    padding: Padding = 0,
    output_padding: Sizes = 0,
    groups: int = 1,
    dilation: Sizes = 1,
    *,
    activation: str | None = None,
    epilogue: Function | None = None,
    inputs: Inputs = (),
    residual: torch.Tensor | None = None,
    in_scheme: SchemeLike | None = None,
    in_scale: NumbersLike = None,
    in_zero_point: NumbersLike = None,
    in_global_scale: NumbersLike = None,
    out_dtype: DTypeLike | None = None,
    out_scheme: OutSchemes = None,
    out_scale: NumbersLike = None,
    out_zero_point: NumbersLike = None,
    out_global_scale: NumbersLike = None,
    fast_accum: bool = False,
    batch_invariant: bool = False,
    accumulator: SimulatedSum | DTypeLike | None = None,
) -> Any:
    """Does what `conv_transpose2d` does, in three dimensions.

    Args:
        input: a tensor of the shape (N, C, D, H, W) or (C, D, H, W).
        weight: a tensor of the shape (C, K / groups, T, R, S).
        bias, stride, padding, output_padding, groups, dilation: as in `conv_transpose2d`.
        activation, epilogue, inputs, residual, in_scheme, in_scale, in_zero_point, in_global_scale,
            out_dtype, out_scheme, out_scale, out_zero_point, out_global_scale, fast_accum,
            batch_invariant, accumulator: as in `linear`.

    >>> weight = fb.quantize(torch.randn(4, 8, 2, 2, 2), "int8:axis1")
    >>> fb.conv_transpose3d(torch.randn(4, 3, 3, 3), weight, stride=2).shape
    torch.Size([8, 6, 6, 6])
    """
    return multiply(
        *request_of(
            TRANSPOSED3D,
            input,
            weight,
            bias,
            activation=activation,
            epilogue=epilogue,
            inputs=inputs,
            residual=residual,
            in_scheme=in_scheme,
            in_scale=in_scale,
            in_zero_point=in_zero_point,
            in_global_scale=in_global_scale,
            out_dtype=out_dtype,
            out_scheme=out_scheme,
            out_scale=out_scale,
            out_zero_point=out_zero_point,
            out_global_scale=out_global_scale,
            fast_accum=fast_accum,
            batch_invariant=batch_invariant,
            accumulator=accumulator,
            stride=stride,
            padding=padding,
            output_padding=output_padding,
            dilation=dilation,
            groups=groups,
        )
    )


for _function, _product in (
    (conv_transpose1d, TRANSPOSED1D),
    (conv_transpose2d, TRANSPOSED2D),
    (conv_transpose3d, TRANSPOSED3D),
):
    vars(_function)["_describe"] = functools.partial(request_of, _product)
