"""Runs a linear layer's passes on plain buffers, where the two-form kernel takes every operand.

The host limits eager training on a GPU unless the model is large. A plan launches the kernels that
passes.py would, but has worked out all that the settings and the shapes decide.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._quant import Buffers, Given, eager
from ..._quant.forms import reads
from ..._runtime import needs_dispatcher, whole_or_eager
from ..._tensor import QuantizedTensor
from .matrix_forms import FormRequest, can_pad, form_request
from .precision import ACTIVATIONS, GRADIENTS, WEIGHTS
from .products import matrix_product_on_buffers
from .shared_inputs import shared_forms

_Product = Callable[[list[Tensor]], Tensor]
_NOTHING = Given()


def _forms(request: FormRequest, x: Tensor, seeds: Tensor | None) -> list[list[Tensor]]:
    """Returns the buffers of each form. One that is not wanted has none."""
    found: Sequence[Buffers | None]
    recipe = request.pair.recipes[0]
    suits_quantize = not request.is_quicker and request.first_seed is None
    if suits_quantize and recipe and x.is_contiguous() and not needs_dispatcher(x):
        found = eager.plan_of_recipe(x, recipe, _NOTHING, x.dtype).quantize(x, _NOTHING), None
    else:
        found = request.pair.quantize(x, request.own_seeds(seeds), None, None).buffers
    return [each.present() if each else [] for each in found]


class LinearPlan(NamedTuple):
    x: FormRequest
    w: FormRequest
    transposed_w: FormRequest
    gradient: FormRequest | None
    fprop: _Product
    dgrad: _Product | None
    wgrad: _Product | None

    def run(self, x: Tensor, w: Tensor, bias: Tensor | None, seeds: Tensor | None) -> Tensor:
        y: Tensor = _PlannedProducts.apply(x, w, bias, seeds, self)
        return y


def plan_for(
    text: str, x: Tensor, w: Tensor, bias: Tensor | None, dtype: torch.dtype
) -> LinearPlan | None:
    """Returns None unless a plan serves this call, which nothing may intercept or count."""
    is_plain = type(x) is Tensor and type(w) in (Tensor, torch.nn.Parameter)
    if not (is_plain and reads(x) and reads(w) and x.device == w.device):
        return None
    if not (bias is None or type(bias) in (Tensor, torch.nn.Parameter)):
        return None
    learns = torch.is_grad_enabled()
    wanted = learns and x.requires_grad, learns and w.requires_grad
    return _plan(text, x.shape, w.shape, (x.dtype, w.dtype, dtype), bias is not None, *wanted)


@functools.lru_cache(maxsize=4096)
def _plan(
    text: str,
    x_shape: tuple[int, int],
    w_shape: tuple[int, int],
    dtypes: tuple[torch.dtype, torch.dtype, torch.dtype],
    has_bias: bool,
    for_x: bool,
    for_w: bool,
) -> LinearPlan | None:
    operand = functools.partial(form_request, text, pads=True)

    def outline(of: FormRequest, shape: tuple[int, int], side: int, dtype: torch.dtype) -> Tensor:
        packing = of.pair.packings(shape)[side]
        assert packing is not None
        return QuantizedTensor(packing, packing.allocate(torch.device("meta")), dtype)

    x, gradient = operand(ACTIVATIONS, True, for_w), operand(GRADIENTS, for_x, for_w)
    w, transposed_w = operand(WEIGHTS, True, False), operand(WEIGHTS, False, True)
    if not (x and w and transposed_w and x_shape[0] and can_pad(text, w_shape)):
        return None
    if not (w.pair.fits(w_shape) and transposed_w.pair.fits(w_shape)):
        return None
    (of_x, of_w, of_y), y_shape = dtypes, (x_shape[0], w_shape[0])
    product = functools.partial(matrix_product_on_buffers, text)
    bias = torch.empty(0, device="meta") if has_bias else None
    fprop = product("fprop", outline(x, x_shape, 0, of_x), outline(w, w_shape, 0, of_w), of_y, bias)
    dgrad = wgrad = None
    if gradient and for_x:
        b = outline(transposed_w, w_shape, 1, of_w)
        dgrad = product("dgrad", outline(gradient, y_shape, 0, of_y), b, of_x)
    if gradient and for_w:
        b = outline(x, x_shape, 1, of_x)
        wgrad = product("wgrad", outline(gradient, y_shape, 1, of_y), b, of_w)
    return LinearPlan(x, w, transposed_w, gradient, fprop, dgrad, wgrad)


class _PlannedProducts(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, w: Tensor, bias: Tensor | None, seeds: Tensor | None, plan: LinearPlan
    ) -> Tensor:
        if plan.x.first_seed is None:
            a, transposed = shared_forms(x, w, plan.x.pair, lambda: _forms(plan.x, x, None))
        else:
            a, transposed = _forms(plan.x, x, seeds)
        operands = a + _forms(plan.w, w, seeds)[0]
        ctx.plan = plan
        # This is the order of passes.py, since a checkpoint may recompute on the other path.
        ctx.save_for_backward(seeds, *transposed, w)
        return plan.fprop(operands if bias is None else [*operands, bias])

    @staticmethod
    @torch.autograd.function.once_differentiable
    @whole_or_eager
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        plan, (seeds, *x, w) = ctx.plan, ctx.saved_tensors
        of_x = of_w = of_bias = None
        if plan.gradient:
            straight, transposed = _forms(plan.gradient, gradient, seeds)
        if plan.dgrad:
            of_x = plan.dgrad(straight + _forms(plan.transposed_w, w, seeds)[1])
        if plan.wgrad:
            of_w = plan.wgrad(transposed + x)
        if ctx.needs_input_grad[2]:
            of_bias = gradient.sum(0, dtype=torch.float32)
        return of_x, of_w, of_bias, None, None
