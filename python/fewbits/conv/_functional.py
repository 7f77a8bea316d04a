"""conv1d, conv2d and conv3d."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch

from .._ops.accumulator import Accumulator, as_text, seed_of
from .._ops.sum_type import names_float32
from .._runtime.dispatch import define_composite, is_compiling
from ..gemm._functional import OPTIONS_SCHEMA, traced_options
from . import _forward
from ._forward import Forward

Sizes = int | Sequence[int]


def conv1d(
    input: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
    *,
    activation: str | None = None,
    residual: torch.Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    out_scheme: object = None,
    out_scale: Any = None,
    out_zero_point: Any = None,
    fast_accum: bool = False,
    batch_invariant: bool = False,
    accumulator: Accumulator | None = None,
) -> torch.Tensor:
    """`conv2d` for an input of (N, C, L) or (C, L), and a weight of (K, C / groups, S)."""
    return _convolve(
        "conv1d",
        (input, weight, bias, stride, padding, dilation, groups),
        (activation, residual, out_dtype, out_scheme, out_scale, out_zero_point),
        (fast_accum, batch_invariant, accumulator),
    )


def conv2d(
    input: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
    *,
    activation: str | None = None,
    residual: torch.Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    out_scheme: object = None,
    out_scale: Any = None,
    out_zero_point: Any = None,
    fast_accum: bool = False,
    batch_invariant: bool = False,
    accumulator: Accumulator | None = None,
) -> torch.Tensor:
    """activation(F.conv2d(input, weight, bias, ...) + residual), each operand plain or quantized.

    Padding is the real zero, whatever the zero point. Kernels work on channels-last tensors, and
    others are copied at each call. The result is channels-last if the input or the weight is.
    Gradients reach the plain operands.

    Args:
        input: (N, C, H, W) or (C, H, W).
        weight: (K, C / groups, R, S).
        bias: (K,).
        stride, padding, dilation, groups: as in torch. Padding may be "same" or "valid".
        activation, residual, out_dtype, out_scheme, out_scale, out_zero_point, fast_accum,
            batch_invariant, accumulator: as in `linear`. A sum takes the taps in order, and within
            each tap the channels.
    """
    return _convolve(
        "conv2d",
        (input, weight, bias, stride, padding, dilation, groups),
        (activation, residual, out_dtype, out_scheme, out_scale, out_zero_point),
        (fast_accum, batch_invariant, accumulator),
    )


def conv3d(
    input: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
    *,
    activation: str | None = None,
    residual: torch.Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    out_scheme: object = None,
    out_scale: Any = None,
    out_zero_point: Any = None,
    fast_accum: bool = False,
    batch_invariant: bool = False,
    accumulator: Accumulator | None = None,
) -> torch.Tensor:
    """`conv2d` for an input of (N, C, D, H, W) or (C, D, H, W), and a weight with five axes."""
    return _convolve(
        "conv3d",
        (input, weight, bias, stride, padding, dilation, groups),
        (activation, residual, out_dtype, out_scheme, out_scale, out_zero_point),
        (fast_accum, batch_invariant, accumulator),
    )


def _convolve(
    function: str, torchs: tuple[Any, ...], options: tuple[Any, ...], sums: tuple[Any, ...]
) -> torch.Tensor:
    input, accumulator = torchs[0], sums[2]
    if names_float32(accumulator):
        sums = (*sums[:2], None)
    elif accumulator is not None:
        sums = (*sums[:2], as_text(accumulator, function), seed_of(accumulator, input))
    if not is_compiling():
        return _forward.run(Forward(function, *torchs, *options, *sums))
    stride, padding, dilation, groups = torchs[3:]
    padding, word = (0, padding) if isinstance(padding, str) else (padding, None)
    lists = [[each] if isinstance(each, int) else each for each in (stride, padding, dilation)]
    traced = traced_options(input, *options)
    return _conv(function, word, *torchs[:3], *lists, groups, *traced, *sums)


def _composite(function: str, padding: str | None, *arguments: Any) -> Any:
    call = Forward(function, *arguments)
    return _forward.run(call if padding is None else call._replace(padding=padding))


def _explainer(function: Callable[..., Any]) -> Callable[..., Any]:
    def explain(*arguments: Any, **keywords: Any) -> Any:
        name, given = function.__name__, inspect.signature(function).bind(*arguments, **keywords)
        call = Forward(name, **given.arguments)
        accumulator = None if names_float32(call.accumulator) else call.accumulator
        return _forward.kernel(call._replace(accumulator=as_text(accumulator, name)))

    return explain


for _function in (conv1d, conv2d, conv3d):
    vars(_function)["_explain"] = _explainer(_function)

_conv = define_composite(
    "conv(str function, str? named_padding, Tensor input, Tensor weight, Tensor? bias, "
    f"int[] stride, int[] padding, int[] dilation, int groups, {OPTIONS_SCHEMA}) -> Tensor",
    _composite,
)
