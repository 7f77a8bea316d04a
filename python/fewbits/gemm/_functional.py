"""linear, matmul and explain."""

from collections.abc import Callable
from typing import Any

import torch

from .._formats.grammar import traced_text
from .._ops.accumulator import Accumulator, as_text, seed_of
from .._ops.sum_type import names_float32
from .._quant.given import as_numbers
from .._quant.operators import as_tensor
from .._runtime.dispatch import define_composite, is_compiling, is_intercepted, is_plain
from .._tensor import QuantizedTensor
from . import _product
from ._calls import multiply_by_weight
from ._operator import recipe_for

_NO_KEYWORDS = recipe_for("linear", None, None, False, False)


def linear(
    input: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None = None,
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
    """activation(input @ weight.T + residual + bias), with each operand plain or quantized.

    Quantized operands are decoded inside the kernel, and plain ones are never quantized. Gradients
    reach the plain ones.

    Args:
        input: (..., K).
        weight: (N, K).
        bias: (N,), or anything that broadcasts to the result.
        activation: relu, relu6, gelu, gelu_tanh, silu, sigmoid or tanh.
        residual: added before the activation. It broadcasts to the result, and may be quantized.
        out_dtype: the result's dtype; by default the input's.
        out_scheme: quantizes the result. With no scale, or with `out_scale` (and `out_zero_point`
            where the scheme has one), the same kernel does that. Scales that must come from the
            result take a second pass, over a float32 copy.
        fast_accum: leaves fp8 sums in the tensor cores, which keep about 14 bits of them.
        batch_invariant: makes a row's bits independent of how many rows there are.
        accumulator: simulates a running sum in another format. torch.float32 and dtype.f32 change
            nothing, since every kernel sums at least that exactly.
    """
    options = (activation, residual, out_dtype, out_scheme, out_scale, out_zero_point)
    sums: tuple[Any, ...] = (fast_accum, batch_invariant)
    if accumulator is not None and not names_float32(accumulator):
        sums += (as_text(accumulator, "linear"), seed_of(accumulator, input))
    if is_compiling():
        return _linear(input, weight, bias, *traced_options(input, *options), *sums)
    return _product.run("linear", input, weight, bias, *options, *sums)


def weight_only_linear(x: torch.Tensor, weight: Any, bias: torch.Tensor | None) -> torch.Tensor:
    """`linear` with no keywords. A model makes hundreds of these calls a token, so the usual one
    skips every step that it does not need."""
    if (
        not is_intercepted()
        and type(weight) is QuantizedTensor
        and type(weight._codes) is type(x) is torch.Tensor
        and not (x.is_neg() or (x.requires_grad and torch.is_grad_enabled()) or x.is_meta)
        and (bias is None or (is_plain(bias) and bias.dim() == 1 and not bias.is_neg()))
    ):
        return multiply_by_weight(_NO_KEYWORDS, x, weight, bias)
    return linear(x, weight, bias)


def matmul(
    input: torch.Tensor,
    other: torch.Tensor,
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
    """torch.matmul with each operand plain or quantized, and the keywords of `linear`."""
    options = (activation, residual, out_dtype, out_scheme, out_scale, out_zero_point)
    sums: tuple[Any, ...] = (fast_accum, batch_invariant)
    if accumulator is not None and not names_float32(accumulator):
        sums += (as_text(accumulator, "matmul"), seed_of(accumulator, input))
    if is_compiling():
        return _matmul(input, other, *traced_options(input, *options), *sums)
    return _product.run("matmul", input, other, None, *options, *sums)


def explain(function: Callable[..., Any], *arguments: Any, **keywords: Any) -> str:
    """Which kernel `function(*arguments, **keywords)` runs, and why no faster one. It runs none.

    `function` is `linear`, `matmul`, `conv1d`, `conv2d`, `conv3d`, a `gemm.Gemm` or a `conv.Conv`.
    """
    explainer = getattr(function, "_explain", None)
    if explainer is None:
        raise TypeError(
            f"explain: function is {function!r}; it must be linear, matmul, a convolution or a plan"
        )
    return str(explainer(*arguments, **keywords))


def _explain_linear(input: Any, weight: Any, bias: Any = None, **options: Any) -> Any:
    return _product.kernel("linear", input, weight, bias, **options)


def _explain_matmul(input: Any, other: Any, **options: Any) -> Any:
    return _product.kernel("matmul", input, other, None, **options)


vars(linear)["_explain"] = _explain_linear
vars(matmul)["_explain"] = _explain_matmul


def traced_options(input: torch.Tensor, *options: Any) -> tuple[Any, ...]:
    """The scheme as text and the scales as tensors, which is what an operator can take."""
    *plain, scheme, scale, zero_point = options
    scales = [
        as_tensor(as_numbers(value, name, input.device), input.device)
        for value, name in ((scale, "out_scale"), (zero_point, "out_zero_point"))
    ]
    return *plain, None if scheme is None else traced_text(scheme), *scales


OPTIONS_SCHEMA = (
    "str? activation=None, Tensor? residual=None, ScalarType? out_dtype=None, "
    "str? out_scheme=None, Tensor? out_scale=None, Tensor? out_zero_point=None, "
    "bool fast_accum=False, bool batch_invariant=False, str? accumulator=None, Tensor? seed=None"
)
_linear = define_composite(
    f"linear(Tensor input, Tensor weight, Tensor? bias=None, {OPTIONS_SCHEMA}) -> Tensor",
    lambda *arguments: _product.run("linear", *arguments),
)
_matmul = define_composite(
    f"matmul(Tensor input, Tensor other, {OPTIONS_SCHEMA}) -> Tensor",
    lambda input, other, *options: _product.run("matmul", input, other, None, *options),
)
