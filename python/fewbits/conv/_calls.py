"""Runs a convolution. The first call of a kind analyses it; the others look that up."""

import dataclasses
import functools
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, cast

import torch

from .._ops.kernel import Kernel
from .._ops.operands import ABSENT, handle
from .._ops.problem import A_BUFFER, B_BUFFER, D_BUFFER, Problem
from ..gemm import _calls as gemm_calls
from ..gemm import _portable as gemm_portable
from ..gemm._calls import Arguments, Recipe, signature
from ..gemm._gpu.running import Runner
from . import _portable
from ._analysis import Analysis, analyse, result_strides
from ._geometry import Task
from ._unfolded import unfold, without_gather

_MOST_PREPARED = 4096


class Prepared(NamedTuple):
    """A kind of call, checked and with its kernel chosen."""

    allocate: Callable[[], torch.Tensor]
    launch: Runner
    copying: Analysis | None  # None where the kernel takes the operands as they are
    packings: list[Any]  # kept alive, since keys hold their ids

    def run(
        self,
        operands: tuple[Any, Any, Any],
        buffers: tuple[Any, ...],
        alpha: float = 1,
        beta: float = 1,
        seed: torch.Tensor | None = None,
    ) -> None:
        """`operands` are a, b and c. `buffers` are theirs, the result's and the bias."""
        if self.copying:
            buffers = _copied_buffers(self.copying, operands) + buffers[D_BUFFER:]
        self.launch((*buffers, None) if seed is None else (*buffers, None, seed), alpha, beta)


# What was worked out for each kind of call.
_prepared: dict[Hashable, Any] = {}


def recall(key: Hashable) -> Any:
    return _prepared.get(key)


def remember(key: Hashable, value: Any) -> Any:
    if len(_prepared) >= _MOST_PREPARED:
        _prepared.clear()
    _prepared[key] = value
    return value


def convolve(
    recipe: Recipe,
    task: Task,
    a: Any,
    b: Any,
    c: Any = None,
    bias: Any = None,
    out: Any = None,
    alpha: float = 1,
    beta: float = 1,
    seed: torch.Tensor | None = None,
) -> Any:
    """A new result has its channels last. The recipe must name a torch dtype for it."""
    a_key, a_buffers = handle(a)
    b_key, b_buffers = handle(b)
    c_key, c_buffers = ABSENT if c is None else handle(c)
    bias_key, (bias_values, _, _) = ABSENT if bias is None else handle(bias)
    out_key, out_buffers = ABSENT if out is None else handle(out)
    inputs = a_buffers + b_buffers + c_buffers
    layouts = signature((*inputs, *out_buffers, bias_values))
    key = (recipe, task, a_key, b_key, c_key, bias_key, out_key, alpha == 1, layouts)
    prepared = _prepared.get(key)
    if prepared is None:
        prepared = prepare(recipe, task, Arguments(a, b, c, bias, None, out), alpha == 1)
        remember(key, prepared)
    if out is None:
        out = prepared.allocate()
        out_buffers = (out, None, None)
    prepared.run((a, b, c), (*inputs, *out_buffers, bias_values), alpha, beta, seed)
    return out


def kernel_for(
    recipe: Recipe,
    task: Task,
    arguments: Arguments,
    unit_alpha: bool = True,
    *,
    is_stand_in: bool = False,
) -> Kernel:
    """Stand-ins have no memory, and are for the chip that the recipe names."""
    device = None if is_stand_in else device_of(recipe, arguments)
    analysis = analyse(recipe, task, arguments, device, unit_alpha)
    kernel = gemm_calls.kernel_for(recipe, _as_run(analysis), device)
    if (problem := analysis.problem) is None or kernel is gemm_portable.KERNEL:
        return kernel
    each = f"each of {problem.parts} groups" if problem.parts > 1 else task.operator
    notes = [f"{each} is a product with M = {problem.m}, N = {problem.n} and K = {problem.k}"]
    if analysis.unfolds:
        notes.append(
            "torch's operators copy every patch into a matrix at each call, since no kernel "
            "gathers them with these choices"
        )
    return dataclasses.replace(kernel, notes=(*notes, *analysis.notes, *kernel.notes))


def tune(recipe: Recipe, task: Task, arguments: Arguments, unit_alpha: bool, most: int) -> Kernel:
    device = device_of(recipe, arguments)
    analysis = analyse(recipe, task, arguments, device, unit_alpha)
    if (
        (problem := _as_run(analysis)) is not None
        and gemm_calls.is_nvidia(device)
        and not recipe.accumulator
    ):
        out = _allocator(recipe, task, device)() if arguments.out is None else arguments.out
        bias = ABSENT if arguments.bias is None else handle(arguments.bias)
        inputs = _copied_buffers(analysis, arguments[:3])
        buffers = (*inputs, *handle(out)[1], bias[1][0], None)
        gemm_calls.tune_problem(recipe, problem, device, buffers, most)
        _prepared.clear()
    return kernel_for(recipe, task, arguments, unit_alpha)


def device_of(recipe: Recipe, arguments: Arguments) -> torch.device:
    labels = {role: getattr(recipe.names, role, role) for role in Arguments._fields}
    return gemm_calls.common_device(recipe.names.function, labels, arguments)


def _as_run(analysis: Analysis) -> Problem | None:
    problem = analysis.problem
    return without_gather(problem) if problem and analysis.unfolds else problem


def _allocator(recipe: Recipe, task: Task, device: torch.device) -> Any:
    strides, dtype = result_strides(task.shape), cast(torch.dtype, recipe.result.type)
    return functools.partial(torch.empty_strided, task.shape, strides, dtype=dtype, device=device)


def prepare(
    recipe: Recipe,
    task: Task,
    arguments: Arguments,
    unit_alpha: bool = True,
    inline_terms: tuple[int, int] | None = None,
) -> Prepared:
    device = device_of(recipe, arguments)
    analysis = analyse(recipe, task, arguments, device, unit_alpha)
    problem = _as_run(analysis)
    problem = problem and problem._replace(inline_terms=inline_terms)
    product = functools.partial(_portable.product, task)
    launch = gemm_calls.runner_for(recipe, problem, device, arguments, product)
    if inline_terms and not gemm_portable.has_kernels(device):
        launch = _portable.storing_terms(launch, inline_terms)
    is_portable = problem is not None and gemm_portable.applies(recipe, problem, device, arguments)
    return Prepared(
        _allocator(recipe, task, device),
        launch,
        analysis if (any(analysis.steps) or analysis.unfolds) and not is_portable else None,
        [getattr(x, "_packing", None) for x in arguments],
    )


def _copied_buffers(analysis: Analysis, operands: tuple[Any, ...]) -> tuple[Any, ...]:
    problem = analysis.problem
    with torch.no_grad():
        staged = [step(x) if step else x for step, x in zip(analysis.steps, operands, strict=True)]
        buffers = [each for x in staged for each in (ABSENT if x is None else handle(x))[1]]
        if analysis.unfolds and problem and problem.gather:
            is_a = problem.gather.is_a
            buffers[A_BUFFER if is_a else B_BUFFER] = unfold(problem, staged[0 if is_a else 1])
    return tuple(buffers)
