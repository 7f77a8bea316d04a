"""The gradients of each operator of a convolution, which are the other two operators."""

from typing import Any

import torch

from .._ops.activations import ACTIVATIONS
from ..gemm._gradients import save_inputs, saved_inputs
from ..gemm._operator import PARTS, split, whole
from ._geometry import Task
from ._operator import TASK_FIELDS, convolution, operator, task_of

# For a and for b: the operator that gives its gradient, and whether that takes the result's
# gradient as its first operand. Its other operand is the one of a and b that is left.
_RULES = {
    "fprop": (("dgrad", True), ("wgrad", True)),
    "dgrad": (("fprop", True), ("wgrad", False)),
    "wgrad": (("fprop", False), ("dgrad", False)),
}


def _gradients(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    inputs = saved_inputs(ctx)
    operands, bias, options = split(inputs[:-TASK_FIELDS])
    a, b, c = map(whole, operands[:3])
    task, linear = task_of(inputs), options._replace(activation=None)
    if options.activation:
        # Worked out again, so that the forward pass writes one tensor and keeps none.
        wide = linear._replace(dtype=torch.promote_types(gradient.dtype, torch.float32))
        before = convolution(wide, task, a, b, bias, c, seed=inputs[-TASK_FIELDS - 1])
        _, pull_back = torch.func.vjp(ACTIVATIONS[options.activation.lower()], before)[:2]
        gradient = pull_back(gradient.to(before.dtype))[0].to(gradient.dtype)

    results: list[torch.Tensor | None] = [None] * len(inputs)
    if ctx.needs_input_grad[2 * PARTS]:
        results[2 * PARTS] = gradient.sum_to_size(c.shape).to(c.dtype)
    if ctx.needs_input_grad[4 * PARTS]:
        wide_type = torch.promote_types(gradient.dtype, torch.float32)
        sums = gradient.sum((0, *range(2, gradient.dim())), dtype=wide_type)
        results[4 * PARTS] = sums.to(bias.dtype)
    rules = zip((0, PARTS), (a, b), (b, a), _RULES[task.operator], strict=True)
    for index, own, other, (name, is_first) in rules:
        if not ctx.needs_input_grad[index]:
            continue
        # The gradient passes straight through an accumulator's roundings.
        dtype = own.dtype if own.dtype.itemsize > 1 else torch.float32
        plain = linear._replace(dtype=dtype, accumulator=None)
        pair = (gradient, other) if is_first else (other, gradient)
        found = convolution(plain, Task(name, task.geometry, tuple(own.shape)), *pair)
        results[index] = found.to(own.dtype)
    return tuple(results)


torch.library.register_autograd(operator, _gradients, setup_context=save_inputs)
