"""conv1d, conv2d and conv3d."""

import functools
from typing import Any

import torch

from .._expressions import Function
from .._formats import SchemeLike
from .._ops import Biases, Inputs, OutSchemes, Weights, multiply, request_of
from .._quant import NumbersLike, SimulatedSum
from .._runtime import DTypeLike
from ._convolution import CONV1D, CONV2D, CONV3D
from ._geometry import Padding, Sizes


def conv1d(
    input: torch.Tensor,
    weight: Weights,
    bias: Biases = None,
    stride: Sizes = 1,
    padding: Padding | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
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
    """Does what `conv2d` does, in one dimension.

    Args:
        input: a tensor of the shape (N, C, L) or (C, L).
        weight: a tensor of the shape (K, C / groups, S).
        bias, stride, padding, dilation, groups, activation, epilogue, inputs, residual, in_scheme,
            in_scale, in_zero_point, in_global_scale, out_dtype, out_scheme, out_scale,
            out_zero_point, out_global_scale, fast_accum, batch_invariant, accumulator: as in
            `conv2d`.

    >>> weight = fb.quantize(torch.randn(8, 4, 3), "int8:axis0")
    >>> fb.conv1d(torch.randn(2, 4, 10), weight, padding="same").shape
    torch.Size([2, 8, 10])
    """
    return multiply(
        *request_of(
            CONV1D,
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
            dilation=dilation,
            groups=groups,
        )
    )


def conv2d(
    input: torch.Tensor,
    weight: Weights,
    bias: Biases = None,
    stride: Sizes = 1,
    padding: Padding | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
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
    """Returns activation(convolution + residual + bias). Any operand may be quantized.

    Padding is the real zero, whatever the zero point. Kernels work on channels-last tensors, and
    others are copied at each call. The result is channels-last if the input or the weight is.
    A sum takes the taps in order, and within each tap the channels.

    Args:
        input: a tensor of the shape (N, C, H, W) or (C, H, W).
        weight: a tensor of the shape (K, C / groups, R, S).
        bias: a tensor of the shape (K,). One of int32 counts in units of the input's scale times
            the weight's.
        stride, padding, dilation, groups: as in torch. Padding may be "same" or "valid", and an
            axis may have a pair (before, after), as in ((0, 1), (0, 1)).
        activation, epilogue, inputs, residual, in_scheme, in_scale, in_zero_point, in_global_scale,
            out_dtype, out_scheme, out_scale, out_zero_point, out_global_scale, fast_accum,
            batch_invariant, accumulator: as in `linear`.

    >>> weight = fb.quantize(torch.randn(8, 4, 3, 3), "int8:axis0")
    >>> fb.conv2d(torch.randn(2, 4, 9, 9), weight, stride=2, in_scheme="uint8:zp").shape
    torch.Size([2, 8, 4, 4])
    """
    return multiply(
        *request_of(
            CONV2D,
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
            dilation=dilation,
            groups=groups,
        )
    )


def conv3d(
    input: torch.Tensor,
    weight: Weights,
    bias: Biases = None,
    stride: Sizes = 1,
    padding: Padding | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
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
    """Does what `conv2d` does, in three dimensions.

    Args:
        input: a tensor of the shape (N, C, D, H, W) or (C, D, H, W).
        weight: a tensor of the shape (K, C / groups, T, R, S).
        bias, stride, padding, dilation, groups, activation, epilogue, inputs, residual, in_scheme,
            in_scale, in_zero_point, in_global_scale, out_dtype, out_scheme, out_scale,
            out_zero_point, out_global_scale, fast_accum, batch_invariant, accumulator: as in
            `conv2d`.

    >>> weight = fb.quantize(torch.randn(8, 4, 2, 2, 2), "int8:axis0")
    >>> fb.conv3d(torch.randn(4, 5, 5, 5), weight).shape
    torch.Size([8, 4, 4, 4])
    """
    return multiply(
        *request_of(
            CONV3D,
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
            dilation=dilation,
            groups=groups,
        )
    )


for _function, _product in ((conv1d, CONV1D), (conv2d, CONV2D), (conv3d, CONV3D)):
    vars(_function)["_describe"] = functools.partial(request_of, _product)
