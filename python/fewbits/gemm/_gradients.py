"""The gradients of linear and matmul, on the same kernels."""

from collections.abc import Sequence
from typing import Any

import torch

from .._ops.activations import ACTIVATIONS
from .._ops.problem import Shape
from .._tensor import QuantizedTensor
from ._operator import (
    PARTS,
    Options,
    operator,
    plain_values,
    product,
    split,
    whole,
)


def save_inputs(ctx: Any, inputs: Sequence[Any], output: torch.Tensor) -> None:
    ctx.others = [None if isinstance(each, torch.Tensor) else each for each in inputs]
    ctx.save_for_backward(*(each if isinstance(each, torch.Tensor) else None for each in inputs))


def saved_inputs(ctx: Any) -> list[Any]:
    pairs = zip(ctx.saved_tensors, ctx.others, strict=True)
    return [other if saved is None else saved for saved, other in pairs]


def _gradients(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    inputs = saved_inputs(ctx)
    operands, bias, options = split(inputs)
    a, b, c = map(whole, operands[:3])
    linear = options._replace(activation=None)
    if options.activation:
        # Worked out again, so that the forward pass writes one tensor and keeps none.
        wide = linear._replace(dtype=torch.promote_types(gradient.dtype, torch.float32))
        before = product(wide, a, b, bias, c, seed=inputs[-1])
        _, pull_back = torch.func.vjp(ACTIVATIONS[options.activation.lower()], before)[:2]
        gradient = pull_back(gradient.to(before.dtype))[0].to(gradient.dtype)

    results: list[torch.Tensor | None] = [None] * len(inputs)
    for index in (2 * PARTS, 4 * PARTS):
        if ctx.needs_input_grad[index]:
            results[index] = gradient.sum_to_size(inputs[index].shape).to(inputs[index].dtype)
    wanted = ctx.needs_input_grad[0], ctx.needs_input_grad[PARTS]
    # The gradient passes straight through an accumulator's roundings.
    linear = linear._replace(accumulator=None)
    results[0], results[PARTS] = _operand_gradients(linear, a, b, gradient, *wanted)
    return tuple(results)


def _operand_gradients(
    options: Options, a: Any, b: Any, gradient: torch.Tensor, of_a: bool, of_b: bool
) -> tuple[torch.Tensor | None, torch.Tensor | None]:
    """A quantized operand is used as it is: only the gradient is ever transposed."""
    a_shape, b_shape, is_linear = a.shape, b.shape, options.function == "linear"
    if b.dim() == 1:
        b, gradient, is_linear = plain_values(b).unsqueeze(0), gradient.unsqueeze(-1), True
    if a.dim() == 1:
        a, gradient = plain_values(a).unsqueeze(0), gradient.unsqueeze(-2)
    a_gradient = b_gradient = None
    if of_a:
        flipped = options._replace(function="matmul" if is_linear else "linear")
        a_gradient = _summed(flipped, gradient, b, a.shape, a.dtype).view(a_shape)
    if of_b:
        if b.dim() == 2 and not isinstance(a, QuantizedTensor):
            a, gradient = a.flatten(0, -2), gradient.flatten(0, -2)
        as_weight = b if is_linear else b.mT
        plain = options._replace(function="matmul")
        b_gradient = _summed(plain, gradient.mT, a, as_weight.shape, b.dtype)
        b_gradient = (b_gradient if is_linear else b_gradient.mT).reshape(b_shape)
    return a_gradient, b_gradient


def _summed(options: Options, x: Any, y: Any, shape: Shape, dtype: torch.dtype) -> torch.Tensor:
    """A product, added up over the batch axes that `shape` was broadcast along."""
    is_whole = x.shape[:-2] == shape[:-2] and dtype.itemsize > 1
    wide = dtype if is_whole or dtype is torch.float64 else torch.float32
    return product(options._replace(dtype=wide), x, y).sum_to_size(shape).to(dtype)


torch.library.register_autograd(operator, _gradients, setup_context=save_inputs)
