"""linear and matmul."""

import functools
from typing import Any

import torch

from .._expressions import Function
from .._formats import SchemeLike
from .._ops import Biases, Inputs, OutSchemes, Weights, multiply, request_of
from .._quant import NumbersLike, SimulatedSum
from .._runtime import DTypeLike
from ._matmul import LINEAR, MATMUL


def linear(
    input: torch.Tensor,
    weight: Weights,
    bias: Biases = None,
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
    """Returns activation(input @ weight.T + residual + bias). Any operand may be quantized.

    Quantized operands are decoded inside the kernel, and plain ones are quantized only on request.
    Gradients reach the plain operands, and pass straight through `in_scheme` and `out_scheme`.

    Args:
        input: a tensor of the shape (..., K).
        weight: a tensor of the shape (N, K), or a tuple of them that share one launch. Without an
            epilogue, the result is then a tuple too.
        bias: a tensor of the shape (N,), or anything that broadcasts to the result. One of int32
            counts in units of the input's scale times the weight's. A tuple of weights takes a
            tuple of biases.
        activation: relu, relu6, gelu, gelu_tanh, silu, sigmoid or tanh.
        epilogue: a torch function or an `Expression`, which the kernel applies last. It takes each
            weight's float32 product, and then `inputs`. It returns the result, or a tuple of them.
        inputs: numbers and tensors for the epilogue, which broadcast to the result.
        residual: a tensor that is added before the activation. It broadcasts to the result.
        in_scheme: quantizes the input within the same call, to the bits that `quantize` gives.
        in_scale, in_zero_point, in_global_scale: calibrated values for `in_scheme`, as `quantize`
            takes them. Those that are not given come from the input.
        out_dtype: the result's dtype. By default it is the input's, or that of autocast.
        out_scheme: quantizes the result. Several results may have a tuple, with None for a plain
            one. `explain` says whether the product's own kernel does it.
        out_scale, out_zero_point, out_global_scale: given values for `out_scheme`.
        fast_accum: leaves fp8 sums in the tensor cores, which keep about 14 bits of them.
        batch_invariant: makes a row's bits independent of how many rows there are.
        accumulator: simulates a running sum in another format. torch.float32 and dtype.f32 change
            nothing, since every kernel sums at least that exactly.

    >>> x, w = torch.randn(4, 64), fb.quantize(torch.randn(32, 64), "int8:row")
    >>> y = fb.linear(x, w, in_scheme="int8:row")
    >>> torch.equal(y, fb.linear(fb.quantize(x, "int8:row"), w))
    True
    >>> fb.linear(x, w, epilogue=lambda y, cap: cap * torch.tanh(y / cap), inputs=(30,)).shape
    torch.Size([4, 32])
    """
    return multiply(
        *request_of(
            LINEAR,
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
        )
    )


def matmul(
    input: torch.Tensor,
    other: Weights,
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
    """Returns activation(input @ other + residual). Any operand may be quantized.

    Args:
        input, other: the operands, whose shapes follow the rules of torch.matmul.
        activation, epilogue, inputs, residual, in_scheme, in_scale, in_zero_point, in_global_scale,
            out_dtype, out_scheme, out_scale, out_zero_point, out_global_scale, fast_accum,
            batch_invariant, accumulator: as in `linear`.

    >>> weight = fb.quantize(torch.ones(32, 64), "nvfp4")
    >>> fb.matmul(torch.ones(2, 4, 64), weight.t()).shape
    torch.Size([2, 4, 32])
    """
    return multiply(
        *request_of(
            MATMUL,
            input,
            other,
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
        )
    )


vars(linear)["_describe"] = functools.partial(request_of, LINEAR)
vars(matmul)["_describe"] = lambda other, **named: request_of(MATMUL, weight=other, **named)
