"""Runs a quantization that has a prologue, on real tensors.

The kernels convert the prologue's values in the same pass where they can. Otherwise those values
are stored as float32, and take the ordinary path.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from .._expressions import replay
from .._formats import F32, Scheme
from .._native import quant
from . import eager, native
from .codecs import KEEP_INFINITY
from .expressions import compiled
from .given import for_kernels
from .memory import about_to_fill, is_readable, overlaps_any, with_storage
from .packing import Buffers, Shape
from .recipe import Given, recipe_of

Tensor = torch.Tensor
# This is x, and then the inputs. Each is a float, or a tensor of floats or truth values that
# broadcasts to x.
Arguments = tuple[Any, ...]

# Fake quantization to float32 by this recipe gives the prologue's own values.
UNROUNDED = recipe_of(Scheme(F32), None, KEEP_INFINITY)


class Prologue:
    """Its methods return the function's other results, which are row-major and of x's dtype."""

    def __init__(self, text: str) -> None:
        self._text, self._native = text, quant.Prologue(compiled(text))
        self._others = range(len(compiled(text).program.results) - 1)

    def quantize(
        self,
        plan: eager.Plan,
        arguments: Arguments,
        given: Given,
        out: Buffers,
        is_fresh: bool = True,
    ) -> list[Tensor]:
        """Fills `out`, which has the plan's packing."""
        recipe, packing = plan.recipe, plan.packing
        arguments, others = _readable(arguments), self._new_others(arguments[0])
        if _may_fuse(plan, arguments[0]) and (is_fresh or not _holds_any(out, given)):
            if is_fresh:
                about_to_fill(out.codes)
            if self._native.quantize(
                recipe.native,
                packing.blocking,
                arguments,
                others,
                out,
                for_kernels("quantize", packing, given),
                is_fresh,
                native.recording,
            ):
                return others
        eager.quantize(self._values(arguments, others), recipe, given, packing, out, is_fresh)
        return others

    def fake_quantize(
        self,
        plan: eager.Plan,
        arguments: Arguments,
        given: Given,
        with_mask: bool = False,
        out: Tensor | None = None,
    ) -> tuple[Tensor, Tensor | None, list[Tensor]]:
        """Returns what `Plan.fake_quantize` does, and then the other results."""
        recipe, packing, x = plan.recipe, plan.packing, arguments[0]
        arguments, others = _readable(arguments), self._new_others(x)
        if recipe is UNROUNDED and plan.dtype is torch.float32 and out is None and not with_mask:
            return self._values(arguments, others), None, others
        if _may_fuse(plan, x):
            if out is not None and eager.is_dense(out, packing) and not _holds_any([out], given):
                y = out
            else:
                y = new_result(x, plan.dtype)
            mask = new_result(x, torch.uint8) if with_mask else None
            if self._native.fake_quantize(
                recipe.native,
                packing.blocking_without_codes,
                arguments,
                others,
                y,
                mask,
                for_kernels("fake_quantize", packing, given),
                packing.float_zero_points,
                y is not out,
                native.recording,
            ):
                return y if out is None else eager.delivered("fake_quantize", y, out), mask, others
        return *plan.fake_quantize(self._values(arguments, others), given, with_mask, out), others

    def _new_others(self, x: Tensor) -> list[Tensor]:
        return [new_result(x, x.dtype) for _ in self._others] if self._others else []

    def _values(self, arguments: Arguments, others: list[Tensor]) -> Tensor:
        """Returns the first result in float32, and fills the others."""
        x = arguments[0]
        results = [new_result(x, torch.float32), *others]
        if x.numel() and eager.has_kernels(x):
            self._native.evaluate(arguments, results, native.recording)
        elif x.numel():
            for result, values in zip(results, replayed(self._text, arguments), strict=True):
                result.copy_(values)
        return results[0]


prologue_of = functools.lru_cache(maxsize=1024)(Prologue)


def replayed(text: str, arguments: Arguments) -> tuple[Tensor, ...]:
    """Evaluates a prologue by torch's operators. Each result is float32, and has x's shape."""
    x = arguments[0]

    def as_rows(each: Tensor | float) -> Tensor:
        if not isinstance(each, Tensor):
            each = x.new_full((), each, dtype=torch.float32)
        # Only the last axis matters to a reduction, so the others broadcast as they are needed.
        each = each if each.dtype is torch.bool else each.float()
        return each.expand(*each.shape[:-1], x.shape[-1] if x.dim() else 1)

    results = [y.float() for y in replay(text, [as_rows(each) for each in arguments])]
    return tuple(y.expand(x.shape) if x.dim() else y.squeeze(0) for y in results)


@functools.lru_cache(maxsize=4096)
def outline_of_values(shape: Shape) -> Tensor:
    """Returns a tensor with no memory that is like a prologue's values, to plan a call by."""
    return torch.empty(shape, dtype=torch.float32, device="meta")


def new_result(x: Tensor, dtype: torch.dtype) -> Tensor:
    # This is torch's quickest way to allocate.
    if dtype is x.dtype and x.is_contiguous():
        return about_to_fill(torch.empty_like(x))
    return about_to_fill(torch.empty_like(x, dtype=dtype, memory_format=torch.contiguous_format))


def _may_fuse(plan: eager.Plan, x: Tensor) -> bool:
    return (
        plan.recipe.scheme._is_elementwise and eager.has_kernels(x) and 0 not in plan.packing.shape
    )


def _holds_any(written: Sequence[Tensor | None], given: Given) -> bool:
    return any(isinstance(each, Tensor) and overlaps_any(each, written) for each in given)


def _readable(arguments: Arguments) -> Arguments:
    """Copies the tensors that kernels cannot read as they lie."""
    x = arguments[0]
    has_many_axes = x.dim() > quant.MOST_PROLOGUE_AXES
    for each in arguments:
        if has_many_axes or (isinstance(each, Tensor) and not is_readable(each)):
            break
    else:
        return arguments

    def readable(each: Tensor) -> Tensor:
        each = with_storage(each, "x or one of the inputs")
        if has_many_axes and each.dim() > 1:
            each = each.expand(x.shape).contiguous()
        return each if is_readable(each) else each.clone()

    return readable(x), *(readable(v) if isinstance(v, Tensor) else v for v in arguments[1:])
