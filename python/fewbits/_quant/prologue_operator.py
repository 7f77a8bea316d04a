"""Defines the operator for a quantization that has a prologue, and its derivatives.

It returns the prologue's results, and then the mask of clamped values or the packed buffers. Packed
codes cannot carry a gradient, so beside them the first result is a stand-in that has no values.

The derivatives are those of the prologue, which torch's own operators run again. Nothing is saved
but the arguments and the mask.
"""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, ClassVar

import torch
from torch.autograd import forward_ad
from torch.autograd.function import _SingleLevelFunction

from .._expressions import lowered
from .._runtime import allocator, call_directly, library, whole_or_eager
from . import custom_ops, derivatives, eager
from .custom_ops import Argument, Call, Results
from .given import is_float
from .operators import call_of
from .packing import Buffers, Packing, Shape, packing_of
from .prologues import Arguments, outline_of_values, prologue_of, replayed
from .recipe import Given, Recipe

Tensor = torch.Tensor


@dataclasses.dataclass
class PrologueCall(Call):
    prologue: str
    inputs: Sequence[Tensor]
    dtype: torch.dtype | None  # It is None for a packed result.
    clip_grad: bool

    @property
    def packing(self) -> Packing:
        shape = self.x.shape
        return packing_of(self.recipe.scheme, shape, range(len(shape)), is_float(self.zero_point))

    @property
    def result_count(self) -> int:
        return len(lowered(self.prologue).results)


_named: Callable[..., PrologueCall] = PrologueCall


def _run(call: PrologueCall, is_real: bool) -> list[Tensor]:
    if is_real:
        return _prepared(call)((call.x, *call.inputs), call.given)
    x, dtype = call.x, call.dtype
    others = [x.new_empty(x.shape) for _ in range(call.result_count - 1)]
    if dtype is None:
        first = x.new_empty_strided(x.shape, [0] * x.dim(), dtype=torch.float32)
        return [first, *others, *call.packing.allocate(x.device).present()]
    masks = [x.new_empty(x.shape, dtype=torch.uint8)] if call.clip_grad else []
    return [x.new_empty(x.shape, dtype=dtype), *others, *masks]


def _prepared(call: PrologueCall) -> Callable[[Arguments, Given], list[Tensor]]:
    """Returns the function that runs any call of this kind. It keeps none of the call's tensors."""
    x, dtype, clip_grad, prologue = call.x, call.dtype, call.clip_grad, prologue_of(call.prologue)
    options = call.scheme, call.rounding, call.overflow, call.portable
    plan = _plan(x.shape, dtype or x.dtype, is_float(call.zero_point), *options)

    def fake_quantize(arguments: Arguments, given: Given) -> list[Tensor]:
        y, mask, others = prologue.fake_quantize(plan, arguments, given, clip_grad)
        return [y, *others, *([] if mask is None else [mask])]

    if dtype is not None:
        return fake_quantize
    stand_in = allocator(x.shape, (0,) * x.dim(), torch.float32, x.device)
    allocate = plan.allocator(x.device)

    def quantize(arguments: Arguments, given: Given) -> list[Tensor]:
        buffers = allocate()
        return [stand_in(), *prologue.quantize(plan, arguments, given, buffers), *buffers.present()]

    return quantize


_MOST_KINDS = 4096
_kinds: dict[Hashable, Callable[[Arguments, Given], list[Tensor]]] = {}


def _run_directly(key: Hashable, *arguments: Any) -> list[Tensor]:
    call = PrologueCall(*arguments)
    if (run := _kinds.get(key)) is None:
        if len(_kinds) == _MOST_KINDS:
            _kinds.clear()
        run = _kinds[key] = _prepared(call)
    return run((call.x, *call.inputs), call.given)


@functools.lru_cache(maxsize=4096)
def _plan(shape: Shape, dtype: torch.dtype, has_floats: bool, *options: Any) -> eager.Plan:
    recipe, given = custom_ops.recipe_named(*options), Given(zero_point=0.0 if has_floats else None)
    return eager.plan_of_recipe(outline_of_values(shape), recipe, given, dtype)


_operator = custom_ops.define_named(
    f"_prologue({custom_ops.CALL}, str prologue, Tensor[] inputs, ScalarType? dtype, "
    "bool clip_grad) -> Tensor[]",
    PrologueCall,
    _run,
)


def after_prologue(
    text: str,
    x: Tensor,
    inputs: Sequence[Tensor | float],
    recipe: Recipe,
    given: Given,
    dtype: torch.dtype | None,
    clip_grad: bool,
) -> tuple[list[Tensor], tuple[Packing, Buffers] | None]:
    """Returns a prologue's results, the first of which is fake-quantized to `dtype`.

    With no dtype it is packed instead, and the first tensor only carries its gradient.
    """
    call = PrologueCall(
        **vars(call_of(x, recipe, given)),
        prologue=text,
        inputs=[
            v if isinstance(v, Tensor) else x.new_full((), v, dtype=torch.float32) for v in inputs
        ],
        dtype=dtype,
        clip_grad=clip_grad,
    )
    results, count = _operator(**vars(call)), call.result_count
    if dtype is not None:
        return results[:count], None
    return results[:count], (call.packing, call.packing.buffers_from(results[count:]))


def _pull_back(text: str, arguments: Sequence[Tensor], varying: Sequence[int]) -> Any:
    """Returns the function that takes the results' gradients to those of these arguments."""

    def results(*values: Tensor) -> tuple[Tensor, ...]:
        changed = dict(zip(varying, values, strict=True))
        x, *inputs = (changed.get(index, each) for index, each in enumerate(arguments))
        return replayed(text, (x, *inputs))

    return torch.func.vjp(results, *(arguments[index] for index in varying))[1]


class _Prologue(_SingleLevelFunction):
    apply: ClassVar[Callable[..., tuple[Tensor, ...]]]
    _compiled_autograd_key = staticmethod(torch.autograd.Function._compiled_autograd_key)

    @staticmethod
    def forward(
        ctx: Any, call: PrologueCall, compute: Callable[[], Results], *arguments: Tensor
    ) -> tuple[Tensor, ...]:
        results, count = tuple(compute()), call.result_count
        ctx.mark_non_differentiable(*results[count:])
        saved = (results[-1] if call.clip_grad else None, *arguments)
        ctx.save_for_backward(*saved)
        ctx.save_for_forward(*saved)
        ctx.set_materialize_grads(False)
        ctx.text, ctx.is_packed, ctx.extras = (
            call.prologue,
            call.dtype is None,
            len(results) - count,
        )
        ctx.dtypes = [each.dtype for each in results[:count]]
        return results

    @staticmethod
    @whole_or_eager
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        clamped, *arguments = ctx.saved_tensors
        zeros = arguments[0].new_zeros((), dtype=torch.float32).expand(arguments[0].shape)
        first, *others = (zeros if x is None else x.float() for x in gradients[: len(ctx.dtypes)])
        varying = [i for i, is_wanted in enumerate(ctx.needs_input_grad[2:]) if is_wanted]
        found = _pull_back(ctx.text, arguments, varying)(
            (derivatives.passed(first, clamped), *others)
        )
        return None, None, *map(dict(zip(varying, found, strict=True)).get, range(len(arguments)))

    @staticmethod
    def jvp(ctx: Any, _: None, __: None, *tangents: Tensor | None) -> tuple[Tensor | None, ...]:
        if ctx.is_packed:
            raise NotImplementedError(derivatives.REFUSALS["_quantize"])
        clamped, *arguments = ctx.saved_tensors
        # Autograd has switched forward mode off. Here it takes the tangents through the replay.
        with forward_ad._set_fwd_grad_enabled(True):
            primals = (forward_ad.unpack_dual(x, level=0).primal for x in arguments)
            duals = tuple(
                x if tangent is None else forward_ad.make_dual(x, tangent, level=0)
                for x, tangent in zip(primals, tangents, strict=True)
            )
            found = (forward_ad.unpack_dual(y, level=0) for y in replayed(ctx.text, duals))
            first, *others = (torch.zeros_like(y) if dy is None else dy for y, dy in found)
            pairs = zip((derivatives.passed(first, clamped), *others), ctx.dtypes, strict=True)
            return *(x.to(dtype, copy=True) for x, dtype in pairs), *[None] * ctx.extras


def _with_derivatives(keys: torch.DispatchKeySet, *arguments: Argument) -> Results:
    call = _named(*arguments)

    def apply(compute: Callable[[], Results]) -> Results:
        return list(_Prologue.apply(call, compute, call.x, *call.inputs))

    return derivatives.differentiable("_prologue", apply, keys, arguments)


library.impl("_prologue", _with_derivatives, "Autograd", with_keyset=True)
call_directly(_operator, _run_directly)
