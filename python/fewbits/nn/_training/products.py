"""Runs a layer's three products: the forward one, and the gradients of its input and weight.

Inputs are (samples, inputs, ...), weights (outputs, inputs, ...) and results (samples, outputs,
...). So each operand is summed along axis 1 in one product, and along axis 0 in another.
"""

import contextlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.grad import conv2d_input, conv2d_weight

from ..._ops import Call, front_end, plain_values
from ..._quant import saturates
from ..._runtime import define_composite
from ..._tensor import QuantizedTensor, flatten, unflatten
from ...conv._convolution import CONV2D
from ...conv._geometry import Geometry, geometry_of, output_shape
from ...gemm._matmul import LINEAR, MATMUL
from .precision import Precision, precision_of

_OPERATORS = ("fprop", "dgrad", "wgrad")


class Matrices(NamedTuple):
    """The products of a Linear. They take (x, w), (gradient, w) and (gradient, x)."""

    def in_torch(
        self, operator: str, a: Tensor, b: Tensor, bias: Tensor | None, shape: Sequence[int]
    ) -> Tensor:
        if operator == "fprop":
            return F.linear(a, b, bias)
        return (a if operator == "dgrad" else a.t()) @ b

    def on_kernels(
        self,
        operator: str,
        a: Tensor,
        b: Tensor,
        bias: Tensor | None,
        shape: Sequence[int],
        fields: dict[str, object],
        seed: Tensor | None,
    ) -> Tensor:
        call = Call(a.t() if operator == "wgrad" else a, b, bias=bias, seed=seed)
        return front_end.multiply(LINEAR if operator == "fprop" else MATMUL, call, fields)

    def result_shape(self, x: Tensor, w: Tensor) -> Sequence[int]:
        return x.shape[0], w.shape[0]


class Images(NamedTuple):
    """The products of a Conv2d, with the operands of `Matrices`. `shape` is the result's."""

    geometry: Geometry

    def in_torch(
        self, operator: str, a: Tensor, b: Tensor, bias: Tensor | None, shape: Sequence[int]
    ) -> Tensor:
        stride, padding, _, dilation, groups, _ = self.geometry
        if operator == "fprop":
            return F.conv2d(a, b, bias, stride, padding, dilation, groups)
        if operator == "dgrad":
            return conv2d_input(shape, b, a, stride, padding, dilation, groups)
        return conv2d_weight(b, shape, a, stride, padding, dilation, groups)

    def on_kernels(
        self,
        operator: str,
        a: Tensor,
        b: Tensor,
        bias: Tensor | None,
        shape: Sequence[int],
        fields: dict[str, object],
        seed: Tensor | None,
    ) -> Tensor:
        geometry = self.geometry
        steps = {
            "stride": geometry.stride,
            "padding": geometry.before,
            "dilation": geometry.dilation,
        }
        fields = (
            fields
            | steps
            | {"groups": geometry.groups, "operator": operator, "format_follows": None}
        )
        return front_end.multiply(
            CONV2D, Call(a, b, bias=bias, seed=seed, shape=tuple(shape)), fields
        )

    def result_shape(self, x: Tensor, w: Tensor) -> Sequence[int]:
        return output_shape("Conv2d", self.geometry, x.shape, w.shape)


class _Multiplier(NamedTuple):
    """Runs one product: on our kernels if it needs them, and otherwise on torch's."""

    kind: Matrices | Images
    precision: Precision
    seed: Tensor | None  # The accumulator rounds stochastically with this.

    def __call__(
        self,
        operator: str,
        a: Tensor,
        b: Tensor,
        dtype: torch.dtype,
        shape: Sequence[int],
        bias: Tensor | None = None,
    ) -> Tensor:
        accumulator = self.precision.accumulator
        if accumulator or isinstance(a, QuantizedTensor) or isinstance(b, QuantizedTensor):
            fast_accum = self.precision.fast_accum and operator == "fprop"
            fields = {"out_dtype": dtype, "fast_accum": fast_accum, "accumulator": accumulator}
            seed = None if self.seed is None else self.seed + _OPERATORS.index(operator)
            y = self.kind.on_kernels(operator, a, b, bias, shape, fields, seed)
            if not accumulator or not saturates(accumulator):
                return y
            # The sums make an infinite operand finite, and a loss scaler must see it.
            is_finite = plain_values(a).isfinite().all() & plain_values(b).isfinite().all()
            return torch.where(is_finite, y, torch.nan)
        common = torch.promote_types(a.dtype, b.dtype)
        a, b, bias = a.to(common), b.to(common), None if bias is None else bias.to(common)
        with _without_autocast(a.device.type):
            return self.kind.in_torch(operator, a, b, bias, shape).to(dtype)


class _ThreeProducts(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        w: Tensor,
        bias: Tensor | None,
        seeds: Tensor | None,
        multiply: _Multiplier,
        dtype: torch.dtype,
    ) -> Tensor:
        activations, weights, gradients = multiply.precision[:3]
        a = activations.rounded(x, seeds)
        shape = multiply.kind.result_shape(x, w)
        y = multiply("fprop", a, weights.rounded(w, seeds), dtype, shape, bias)
        # With plain gradients, the backward pass is that of the forward pass's own operands.
        ctx.summed_axis = 1 if gradients.scheme is None else 0
        needs_input = ctx.needs_input_grad[1]
        if needs_input and ctx.summed_axis == 0 and not activations.serves_both_axes:
            a = activations.rounded(x, seeds, 0)
        # Only the input's codes are kept. The weight is there anyway, and is rounded again.
        kept = {"a": a if needs_input else None, "w": w, "seeds": seeds, "seed": multiply.seed}
        flat = flatten((name, each) for name, each in kept.items() if each is not None)
        ctx.save_for_backward(*flat.tensors)
        ctx.flat, ctx.multiply = flat._replace(tensors=()), multiply._replace(seed=None)
        ctx.results = (x.dtype, x.shape), (w.dtype, w.shape)
        return y

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        kept = unflatten(ctx.flat._replace(tensors=ctx.saved_tensors))
        w, seeds, multiply = (
            kept["w"],
            kept.get("seeds"),
            ctx.multiply._replace(seed=kept.get("seed")),
        )
        _, weights, gradients = multiply.precision[:3]
        of_x = of_w = of_bias = g = None
        if ctx.needs_input_grad[0]:
            g = gradients.rounded(gradient, seeds)
            of_x = multiply("dgrad", g, weights.rounded(w, seeds, ctx.summed_axis), *ctx.results[0])
        if ctx.needs_input_grad[1]:
            if g is None or not gradients.serves_both_axes:
                g = gradients.rounded(gradient, seeds, 0)
            of_w = multiply("wgrad", g, kept["a"], *ctx.results[1])
        if ctx.needs_input_grad[2]:
            wide = torch.promote_types(gradient.dtype, torch.float32)
            of_bias = gradient.sum((0, *range(2, gradient.dim())), dtype=wide)
        return of_x, of_w, of_bias, None, None, None


def run(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None,
    seeds: Tensor | None,
    accumulator_seed: Tensor | None,
    options: str,
    dtype: torch.dtype,
    steps: Sequence[int],
) -> Tensor:
    """Runs a layer's forward product, and records the other two for the backward pass.

    Args:
        options: the JSON of the layer's checked keywords.
        steps: empty for a Linear. For a Conv2d it has the stride, the padding and the dilation of
            both axes, and then the groups.
    """
    kind: Matrices | Images = Matrices()
    if steps:
        kind = Images(geometry_of("Conv2d", w.shape, steps[:2], steps[2:4], steps[4:6], steps[6]))
    multiply = _Multiplier(kind, precision_of(options, bool(steps)), accumulator_seed)
    if torch.is_grad_enabled():
        return _ThreeProducts.apply(x, w, bias, seeds, multiply, dtype)
    activations, weights = multiply.precision[:2]
    a, b = activations.rounded(x, seeds), weights.rounded(w, seeds)
    return multiply("fprop", a, b, dtype, kind.result_shape(x, w), bias)


def autocast_dtype(device_type: str) -> torch.dtype | None:
    """Returns the dtype that autocast gives to products, or None if it is off."""
    is_on = device_type != "meta" and torch.is_autocast_enabled(device_type)
    return torch.get_autocast_dtype(device_type) if is_on else None


def _without_autocast(device_type: str) -> contextlib.AbstractContextManager[object]:
    if autocast_dtype(device_type) is None:
        return contextlib.nullcontext()
    return torch.autocast(device_type, enabled=False)


traced = define_composite(
    "_layer(Tensor x, Tensor w, Tensor? bias, Tensor? seeds, Tensor? accumulator_seed, "
    "str options, ScalarType dtype, int[] steps) -> Tensor",
    run,
)
