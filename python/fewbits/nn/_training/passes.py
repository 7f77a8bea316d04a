"""Runs a training layer's forward and backward passes, and says what is kept between them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..._quant import seed_of
from ..._quant.tallies import with_padding
from ..._runtime import define_composite, is_compiling, is_intercepted, whole_or_eager
from ..._tensor import flatten, is_dtensor, unflatten
from .functions import QuantizerFunction, autocast_dtype
from .gathered import SETTINGS_CHANGED, GatheredWeight
from .linear_plans import plan_for
from .matrix_forms import pads_tokens
from .operands import Operands
from .precision import ACTIVATIONS, GRADIENTS, IMAGES, MATRICES, SEEDS, WEIGHTS
from .products import Multiplier
from .settings import Settings


def multiply(
    settings: Settings,
    kind: str,
    x: Tensor,
    w: Tensor,
    bias: Tensor | None,
    steps: Sequence[int] = (),
    offsets: Tensor | None = None,
    rows: int | None = None,
) -> Tensor:
    """Runs a layer's forward product, and records the other two for the backward pass.

    If x is padded with zeros, `rows` counts its other rows.
    """
    if is_dtensor(w):
        raise TypeError("the weight is a DTensor, which only a linear training layer takes")
    if isinstance(w, GatheredWeight) and not isinstance(settings.keywords["weights"], str):
        raise RuntimeError(SETTINGS_CHANGED)
    dtype = x.dtype
    narrow = autocast_dtype(x.device.type)
    if narrow is not None and dtype != torch.float64:
        # An operand that is quantized skips the cast, so that it is rounded only once.
        x = x if settings.rounds_input else x.to(narrow)
        w = w if settings.rounds_weight else w.to(narrow)
        dtype = narrow
    # All seeds are drawn even with gradients off, so that a recomputation gets the same bits.
    seeds = torch.randint(2**62, (SEEDS,), device=x.device) if settings.is_stochastic else None
    meter = settings.meter
    is_bare = kind == MATRICES and meter is None and not is_intercepted()
    if is_bare and (plan := plan_for(settings.text, x, w, bias, dtype)):
        return plan.run(x, w, bias, seeds)
    if meter is not None and rows is not None:
        meter = with_padding(meter, rows, x.shape[0])
    tensors = x, w, bias, offsets, seeds, seed_of(settings.accumulator, x), meter
    # Dynamo must read a user's function, to learn what it depends on. It need read nothing else.
    if is_compiling() and not settings.has_functions:
        return _traced_run(*tensors, settings.text, kind, steps, dtype)
    return _run(*tensors, settings.text, kind, steps, dtype, settings.functions)


def _run(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None,
    offsets: Tensor | None,
    seeds: Tensor | None,
    accumulator_seed: Tensor | None,
    meter: Tensor | None,
    text: str,
    kind: str,
    steps: Sequence[int],
    dtype: torch.dtype,
    functions: tuple[QuantizerFunction | None, ...] = (None, None, None),
) -> Tensor:
    pads = kind != IMAGES and pads_tokens(text, x, w)
    operands = Operands(text, kind, functions, seeds, meter, pads)
    multiplier = Multiplier(text, kind, steps, offsets, accumulator_seed)
    if torch.is_grad_enabled():
        return _ThreeProducts.apply(x, w, bias, operands, multiplier, dtype)
    (a,), (b,) = operands.forms(ACTIVATIONS, x, [1]), operands.forms(WEIGHTS, w, [1])
    return multiplier.product("fprop", a, b, dtype, bias=bias)


class _ThreeProducts(torch.autograd.Function):
    """A scheme's input is kept as codes. Its weight is there anyway, and is rounded again.

    A user's function may draw random numbers. So the forward pass calls it once, just as it does
    with gradients off, and the backward pass never asks it for the same form again.
    """

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        w: Tensor,
        bias: Tensor | None,
        operands: Operands,
        multiplier: Multiplier,
        dtype: torch.dtype,
    ) -> Tensor:
        # With plain gradients, the backward pass is that of the forward pass's own operands.
        ctx.summed_axis = axis = 1 if operands.is_plain(GRADIENTS) else 0
        needs_input = ctx.needs_input_grad[1]
        is_later = axis == 0 and operands.functions[ACTIVATIONS] is not None
        has_two_forms = needs_input and axis == 0 and not is_later
        forms = operands.input_forms(x, w, [1, 0] if has_two_forms else [1])
        (b,) = operands.forms(WEIGHTS, w, [1])
        y = multiplier.product("fprop", forms[0], b, dtype, bias=bias)
        kept = {"seeds": operands.seeds, "seed": multiplier.seed, "offsets": multiplier.offsets}
        if needs_input:
            kept |= {"x": x} if is_later else {"a": forms[-1]}
        kept |= {"b": b} if axis and operands.functions[WEIGHTS] is not None else {"w": w}
        _keep(ctx, {name: each for name, each in kept.items() if each is not None})
        ctx.operands = operands._replace(seeds=None)
        ctx.multiplier = multiplier._replace(seed=None, offsets=None)
        ctx.results = (x.dtype, x.shape), (w.dtype, w.shape)
        return y

    @staticmethod
    @torch.autograd.function.once_differentiable
    @whole_or_eager
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        kept, axis = _kept(ctx), ctx.summed_axis
        operands = ctx.operands._replace(seeds=kept.get("seeds"))
        multiplier = ctx.multiplier._replace(seed=kept.get("seed"), offsets=kept.get("offsets"))
        for_x, for_w, for_bias = ctx.needs_input_grad[:3]
        forms = operands.forms(GRADIENTS, gradient, [1] * for_x + [0] * for_w)
        of_x = of_w = of_bias = None
        if for_x:
            b = kept["b"] if "b" in kept else operands.again(kept["w"], axis)
            of_x = multiplier.product("dgrad", forms[0], b, *ctx.results[0])
        if for_w:
            a = kept["a"] if "a" in kept else operands.forms(ACTIVATIONS, kept["x"], [axis])[0]
            of_w = multiplier.product("wgrad", forms[-1], a, *ctx.results[1])
        if for_bias:
            wide = torch.promote_types(gradient.dtype, torch.float32)
            of_bias = gradient.sum((0, *range(2, gradient.dim())), dtype=wide)
        return of_x, of_w, of_bias, None, None, None


def _keep(ctx: Any, tensors: dict[str, Tensor]) -> None:
    """Saves plain buffers, which hooks can offload. A compiler takes tensors apart by itself."""
    if is_compiling():
        ctx.names, ctx.flat = tuple(tensors), None
        ctx.save_for_backward(*tensors.values())
    else:
        flat = flatten(tensors.items())
        ctx.flat = flat._replace(tensors=())
        ctx.save_for_backward(*flat.tensors)


def _kept(ctx: Any) -> dict[str, Tensor]:
    if ctx.flat is None:
        return dict(zip(ctx.names, ctx.saved_tensors, strict=True))
    return unflatten(ctx.flat._replace(tensors=ctx.saved_tensors))


_traced_run = define_composite(
    "_layer(Tensor x, Tensor w, Tensor? bias, Tensor? offsets, Tensor? seeds, "
    "Tensor? accumulator_seed, Tensor? meter, str text, str kind, int[] steps, ScalarType dtype) "
    "-> Tensor",
    _run,
)
