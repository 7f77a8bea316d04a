"""Gives the operators their derivatives, in both reverse and forward mode.

The rules are the operators' own autograd kernels. So they hold under torch.func, and in a graph
that a tracer has recorded, as they do in a plain call.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import ClassVar, NamedTuple, Protocol

import torch
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd import forward_ad
from torch.autograd.function import _SingleLevelFunction

from .._formats import Scheme
from .._runtime import library, whole_or_eager
from . import custom_ops
from .blocks import as_blocks, spread
from .custom_ops import Argument, Call, FakeQuantizeCall, Results
from .given import is_float
from .packing import Packing, packing_of

Tensor = torch.Tensor
_named: Callable[..., FakeQuantizeCall] = FakeQuantizeCall


class _Slopes(NamedTuple):
    """The derivative of each element of the result by its block's numbers, in row-major order."""

    packing: Packing
    scale: Tensor
    zero_point: Tensor
    global_scale: Tensor


def check_learnable(scheme: Scheme) -> None:
    if scheme.rotation or not scheme._is_simple:
        raise NotImplementedError(
            f"the given scales of {scheme} get no derivative, since only those of one level of "
            "floats with no rotation do: detach them"
        )


def _slopes(call: Call) -> _Slopes:
    """Differentiates y = (clamp(round(x / S + z)) - z) S, taking the slope of rounding to be 1.

    That gives dy/dS = (y - x) / S and dy/dz = 0 within the format's range, and dy/dS = y / S and
    dy/dz = -S outside it. S is the global scale times the block's scale as it is stored. Whatever
    was derived from the data counts as a constant.
    """
    x, scheme = call.x, call.recipe.scheme
    check_learnable(scheme)
    packing = packing_of(scheme, x.shape, range(x.dim()), is_float(call.zero_point))
    wide = torch.promote_types(x.dtype, torch.float32)
    if x.numel() == 0:
        return _Slopes(packing, *[x.new_zeros(0, dtype=wide)] * 3)
    # The result is computed again, since its own dtype may have been too narrow to subtract in.
    y, mask = custom_ops.fake_quantize(**vars(call), dtype=wide, with_mask=True, clip_grad=False)
    scales = custom_ops.quantize(**vars(call), order=packing.order)[1]
    stored = custom_ops.dequantize(
        buffers=[scales[: packing.grids[0].nbytes]],
        scheme=str(scheme.scale_format),
        shape=[packing.blocks],
        order=[0],
        dtype=torch.float32,
    )
    block_scale = spread(stored, packing.merged_axes)
    global_scale = scales[-4:].view(torch.float32) if scheme.global_scale else 1
    step, is_clamped = block_scale * global_scale, mask.flatten().bool()
    error = torch.where(is_clamped, y.flatten(), (y - x).flatten())
    by_step = error / torch.where(step == 0, math.inf, step)
    return _Slopes(
        packing,
        scale=by_step * global_scale,
        zero_point=torch.where(is_clamped, -step, 0),
        global_scale=by_step * block_scale,
    )


def _gradient_of(given: Tensor, terms: Tensor, packing: Packing) -> Tensor:
    """Sums the elements' terms into a tensor like `given`."""
    if terms.numel() == 0:
        return torch.zeros_like(given)
    sums = terms.sum() if given.numel() == 1 else as_blocks(terms, packing.merged_axes).sum(1)
    return sums.reshape(given.shape).to(given.dtype)


class _Saved(NamedTuple):
    clamped: Tensor | None
    x: Tensor | None = None
    scale: Tensor | None = None
    zero_point: Tensor | None = None
    global_scale: Tensor | None = None
    seed: Tensor | None = None


class _Context(Protocol):
    """Declares what `_FakeQuantize` finds in its context, and what it keeps there."""

    saved_tensors: tuple[Tensor | None, ...]
    # This makes a `Call` of the saved tensors.
    call_with: Callable[..., Call]
    # These say whether the scale, the zero point and the global scale need gradients.
    learns: list[bool]
    input_dtype: torch.dtype
    result_dtype: torch.dtype

    def save_for_backward(self, *tensors: Tensor | None) -> None: ...

    def save_for_forward(self, *tensors: Tensor | None) -> None: ...

    def set_materialize_grads(self, value: bool) -> None: ...


def _saved_slopes(ctx: _Context, saved: _Saved) -> _Slopes:
    tensors = {name: x if x is None else x.detach() for name, x in saved._asdict().items()}
    del tensors["clamped"]
    return _slopes(ctx.call_with(**tensors))


class _FakeQuantize(_SingleLevelFunction):
    """An autograd kernel runs within one level of torch.func, so it needs this kind of Function."""

    apply: ClassVar[Callable[..., tuple[Tensor, Tensor]]]
    _compiled_autograd_key = staticmethod(torch.autograd.Function._compiled_autograd_key)

    @staticmethod
    def forward(
        ctx: _Context,
        x: Tensor,
        scale: Tensor | None,
        zero_point: Tensor | None,
        global_scale: Tensor | None,
        call: FakeQuantizeCall,
        compute: Callable[[], tuple[Tensor, Tensor]],
    ) -> tuple[Tensor, Tensor]:
        y, mask = compute()
        saved = _Saved(
            mask if call.clip_grad else None, x, scale, zero_point, global_scale, call.seed
        )
        given = (scale, zero_point, global_scale)
        ctx.learns = [each is not None and each.requires_grad for each in given]
        if any(ctx.learns):
            check_learnable(call.recipe.scheme)
        if call.clip_grad and call.recipe.scheme.rotation:
            raise ValueError(
                f"fake_quantize: clip_grad is True, but {call.scheme} clamps rotated values, each "
                "of which comes from many elements"
            )
        ctx.save_for_backward(*(saved if any(ctx.learns) else _Saved(saved.clamped)))
        ctx.save_for_forward(*saved)
        ctx.set_materialize_grads(False)
        ctx.input_dtype, ctx.result_dtype = x.dtype, y.dtype
        ctx.call_with = functools.partial(
            Call,
            scheme=call.scheme,
            rounding=call.rounding,
            overflow=call.overflow,
            portable=call.portable,
            offset=call.offset,
        )
        return y, mask

    @staticmethod
    @whole_or_eager
    def backward(ctx: _Context, gradient: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
        saved = _Saved(*ctx.saved_tensors)
        of_x = of_scale = of_zero_point = of_global_scale = None
        if gradient is not None:
            of_x = passed(gradient, saved.clamped).to(ctx.input_dtype)
        if gradient is not None and saved.x is not None:
            slopes, flat = _saved_slopes(ctx, saved), gradient.reshape(-1)
            of_scale, of_zero_point, of_global_scale = (
                _gradient_of(given, flat * slope, slopes.packing)
                if given is not None and is_needed
                else None
                for given, slope, is_needed in zip(
                    (saved.scale, saved.zero_point, saved.global_scale),
                    (slopes.scale, slopes.zero_point, slopes.global_scale),
                    ctx.learns,
                    strict=True,
                )
            )
        return of_x, of_scale, of_zero_point, of_global_scale, None, None

    @staticmethod
    def jvp(
        ctx: _Context,
        of_x: Tensor | None,
        of_scale: Tensor | None,
        of_zero_point: Tensor | None,
        of_global_scale: Tensor | None,
        *_: None,
    ) -> tuple[Tensor, None]:
        saved = _Saved(*ctx.saved_tensors)
        assert saved.x is not None
        # Autograd has switched forward mode off, but an outer torch.func.jvp still needs it.
        with forward_ad._set_fwd_grad_enabled(True):
            tangent = torch.zeros_like(saved.x) if of_x is None else passed(of_x, saved.clamped)
            of_given = (of_scale, of_zero_point, of_global_scale)
            if any(each is not None for each in of_given) and tangent.numel():
                slopes = _saved_slopes(ctx, saved)
                by_given = (slopes.scale, slopes.zero_point, slopes.global_scale)
                for each, slope in zip(of_given, by_given, strict=True):
                    if each is not None:
                        flat = (
                            each.reshape(1)
                            if each.numel() == 1
                            else spread(each, slopes.packing.merged_axes)
                        )
                        tangent = tangent + (slope * flat).view(tangent.shape)
            return tangent.to(ctx.result_dtype, copy=True), None


def passed(derivative: Tensor, clamped: Tensor | None) -> Tensor:
    return derivative if clamped is None else derivative.masked_fill(clamped.bool(), 0)


def may_have_tangents() -> bool:
    # In a compiled torch.func.jvp only the transform shows, and not the level.
    return forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active()


def _below_autograd(name: str, keys: torch.DispatchKeySet, *arguments: Argument) -> Results:
    operator = getattr(torch.ops.fewbits, name).default
    with torch._C._AutoDispatchBelowAutograd():
        return operator.redispatch(keys & torch._C._after_autograd_keyset, *arguments)


def differentiable(
    name: str,
    apply: Callable[[Callable[[], Results]], Results],
    keys: torch.DispatchKeySet,
    arguments: Sequence[Argument],
) -> Results:
    """Runs an operator's autograd kernel. `apply` records what its argument computes."""
    records = torch.is_grad_enabled()
    if not (records and torch._C._any_requires_grad(*arguments)) and not may_have_tangents():
        return _below_autograd(name, keys, *arguments)
    has_forward_mode = torch._C._is_fwd_grad_enabled()

    def compute() -> Results:
        # A Function switches both modes off, but the outer levels of torch.func still need them.
        with torch.set_grad_enabled(records), forward_ad._set_fwd_grad_enabled(has_forward_mode):
            return _below_autograd(name, keys, *arguments)

    with enable_single_level_autograd_function():
        return apply(compute)


def _fake_quantize(keys: torch.DispatchKeySet, *arguments: Argument) -> Results:
    def apply(compute: Callable[[], Results]) -> Results:
        call = _named(*arguments)
        return _FakeQuantize.apply(
            call.x, call.scale, call.zero_point, call.global_scale, call, compute
        )

    return differentiable("_fake_quantize", apply, keys, arguments)


def _without_derivative(
    name: str, refusal: str, keys: torch.DispatchKeySet, *arguments: Argument
) -> Results:
    """Runs an operator whose results record no gradient, and refuses to drop a tangent."""
    for x in arguments if may_have_tangents() else ():
        if isinstance(x, Tensor) and forward_ad.unpack_dual(x, level=0).tangent is not None:
            raise NotImplementedError(refusal)
    return _below_autograd(name, keys, *arguments)


REFUSALS = {
    "_quantize": "quantize: an argument has a tangent, which packed codes cannot carry: call "
    "fake_quantize for a forward derivative, or detach the argument",
    "_store_scales": "from_codes: a scale or zero point has a tangent, which a QuantizedTensor "
    "cannot carry: detach it",
    "_min_max": "min_max: x has a tangent, but the results have no derivative: call torch.aminmax "
    "for one, or detach x",
}


def register() -> None:
    library.impl("_fake_quantize", _fake_quantize, "Autograd", with_keyset=True)
    for name, refusal in REFUSALS.items():
        kernel = functools.partial(_without_derivative, name, refusal)
        library.impl(name, kernel, "Autograd", with_keyset=True)
