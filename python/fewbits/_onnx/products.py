"""Computes a product by torch's operators that ONNX has, on the float values of its operands."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F

from .._formats import scheme as parse
from .._ops import Call, Product, as_argument, evaluated, gives_view
from .._ops.call import IN_SCALES, OUT_SCALES
from .._quant import RANDOM_BITS, Given, checked_recipe, implied_scheme
from ..conv._convolution import Convolution
from .elements import Inexpressible
from .nodes import Nodes
from .rounding import rounded


def multiplied(nodes: Nodes, product: Product, call: Call) -> list[torch.Tensor]:
    """Returns the results before they are narrowed to their dtype."""
    _check(product, call)
    is_double = torch.float64 in (call.a.dtype, call.b.dtype, product.out_dtype)
    real, a = torch.float64 if is_double else torch.float32, call.a
    if product.in_scheme:
        a = rounded_as(
            nodes, a, product.in_scheme, _given(call, IN_SCALES), None, product.in_overflow
        )
    results = [_sums(product, each._replace(a=a.to(real))) for each in call.members()]
    if product.epilogue:
        expression = product.expression(call)
        assert expression is not None
        inputs = [as_argument(x, results[0]) for x in call.inputs]
        results = list(evaluated(expression.text, [*results, *inputs]))
    elif expression := product.expression(call):
        results = [evaluated(expression.text, [y])[0] for y in results]
    given = _given(call, OUT_SCALES)
    for index, y in enumerate(results):
        if isinstance(scheme := product.of_result(index).out_scheme, str):
            results[index] = rounded_as(nodes, y, scheme, given, None, None)
    return results


def rounded_as(
    nodes: Nodes,
    x: torch.Tensor,
    scheme: str,
    given: Given,
    rounding: str | None,
    overflow: str | None,
) -> torch.Tensor:
    """Takes a scheme and options as a caller wrote them."""
    function = "torch.onnx.export"
    implied = implied_scheme(function, parse(scheme), *given[:3])
    has_scale = given.scale is not None
    recipe = checked_recipe(function, implied, rounding, overflow, RANDOM_BITS, has_scale)
    return rounded(nodes, x, recipe, given)


def _given(call: Call, fields: Sequence[str]) -> Given:
    return Given(*(getattr(call, name) for name in fields))


def _check(product: Product, call: Call) -> None:
    operands = [x for each in call.members() for x in (each.a, each.b, each.bias) if x is not None]
    lacks = {
        "a simulated accumulator": product.accumulator,
        "offsets": call.offsets is not None,
        "an operand or a bias that is neither floats nor quantized": gives_view(product)
        or not all(x.is_floating_point() for x in operands),
        "the gradient of a filter": getattr(product, "operator", None) == "wgrad",
    }
    for option, is_used in lacks.items():
        if is_used:
            raise Inexpressible(f"ONNX lacks {product.function} with {option}")


def _sums(product: Product, call: Call) -> torch.Tensor:
    a, b = call.a, call.b.to(call.a.dtype)
    bias = None if call.bias is None else call.bias.to(a.dtype)
    is_scaled = isinstance(call.alpha, torch.Tensor) or call.alpha != 1
    if isinstance(product, Convolution):
        # Runtimes fuse a bias only if it is the node's own.
        own, bias = (None, bias) if is_scaled else (bias, None)
        y = _convolved(product, call._replace(b=b, bias=own))
    else:
        y = product.in_torch(a, b, call)
    y = y * call.alpha if is_scaled else y
    if bias is not None:
        y = y + bias.reshape(product.bias_shape(bias.shape, a.shape, b.shape))
    return y if call.c is None else y + call.beta * call.c.to(a.dtype)


def _convolved(product: Convolution, call: Call) -> torch.Tensor:
    if call.a.dim() < call.b.dim():
        shape = call.shape and (1, *call.shape)
        return _convolved(product, call._replace(a=call.a[None], shape=shape))[0]
    task, a, bias = product.task(call), call.a, call.bias
    stride, before, after, dilation, groups, mirrored = task.geometry
    b = call.b.flip(list(range(2, a.dim()))) if mirrored else call.b
    zeros = [0] * len(stride)
    if task.operator == "fprop":
        if before != after:
            a, before = F.pad(a, pads(before, after)), tuple(zeros)
        return torch.convolution(a, b, bias, stride, before, dilation, False, zeros, groups)
    extra = [first - last for first, last in zip(before, after, strict=True)]
    if call.shape is None and all(0 <= n < step for n, step in zip(extra, stride, strict=True)):
        return torch.convolution(a, b, bias, stride, before, dilation, True, extra, groups)
    y = torch.convolution(a, b, None, stride, zeros, dilation, True, zeros, groups)
    ends = zip(task.shape[2:], y.shape[2:], before, strict=True)
    y = F.pad(y, pads([-n for n in before], [size - whole + n for size, whole, n in ends]))
    return y if bias is None else y + bias.reshape(product.bias_shape(bias.shape, a.shape, b.shape))


def pads(before: Sequence[int], after: Sequence[int]) -> list[int]:
    """Returns the amounts in the order that F.pad takes."""
    return [side for ends in zip(before[::-1], after[::-1], strict=True) for side in ends]
