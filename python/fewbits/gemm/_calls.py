"""Runs a GEMM. The first call of a kind checks it and chooses its kernel; the others look it up."""

import copy
import dataclasses
import math
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch._C import DisableTorchFunctionSubclass

from .._native import OpClass, dtype, gemm_call
from .._ops.kernel import Kernel, gpu_kernel
from .._ops.operands import ABSENT, describe, handle, require_distinct_elements
from .._ops.problem import (
    Activation,
    Names,
    Operand,
    Problem,
    RunningSum,
    Shape,
    assemble,
    result_shape,
)
from .._ops.refusal import Refusal
from .._ops.results import Result, ResultKind, plan_result
from .._ops.sum_type import require_sum_type
from .._quant.memory import is_aligned
from . import _cpu, _portable
from ._gpu import running, tuning
from ._gpu.choice import Choice, chip_of, choose
from ._gpu.family import Constraints

_MOST_PREPARED = 4096
signature = gemm_call.signature
_NO_C_OR_D = (None,) * 6


@dataclasses.dataclass(frozen=True, eq=False)
class Recipe:
    """All of a call but its tensors. It is hashed by identity, so keep and reuse it."""

    names: Names
    b_is_weight: bool  # b comes as (N, K)
    result: ResultKind
    activation: Activation
    constraints: Constraints
    # Given an argument's name, its value and its description, it may refuse or change the last.
    admit: Callable[[str, Any, Operand], Operand]
    accumulator: RunningSum | None = None
    sum_type: dtype | None = None  # sums must be at least as exact as this type's


class Arguments(NamedTuple):
    a: Any
    b: Any
    c: Any = None
    bias: Any = None
    offsets: Any = None
    out: Any = None


class Analysis(NamedTuple):
    device: torch.device
    result: Result | None  # None where the caller gave one
    problem: Problem | None  # None for an empty result


class _Prepared(NamedTuple):
    allocate: Any
    run: Any
    packings: list[Any]  # kept alive, since the key holds their ids


_prepared: dict[Hashable, _Prepared] = {}


def multiply(
    recipe: Recipe,
    a: Any,
    b: Any,
    c: Any = None,
    bias: Any = None,
    offsets: Any = None,
    out: Any = None,
    alpha: complex = 1,
    beta: complex = 1,
    seed: torch.Tensor | None = None,
) -> Any:
    a_key, a_buffers = handle(a)
    b_key, b_buffers = handle(b)
    c_key, c_buffers = ABSENT if c is None else handle(c)
    bias_key, (bias_values, _, _) = ABSENT if bias is None else handle(bias)
    out_key, out_buffers = ABSENT if out is None else handle(out)
    inputs = a_buffers + b_buffers + c_buffers
    buffers = (*inputs, *out_buffers, bias_values, offsets)
    a_dtype = None
    if a_key is not None:
        # The result follows a's dtype, which its codes do not tell.
        with DisableTorchFunctionSubclass():
            a_dtype = getattr(a, "dtype", None)
    key = (recipe, a_key, b_key, c_key, bias_key, out_key, a_dtype, alpha == 1, signature(buffers))
    prepared = _prepared.get(key)
    if prepared is None:
        prepared = _prepare(recipe, Arguments(a, b, c, bias, offsets, out), alpha == 1)
        if len(_prepared) >= _MOST_PREPARED:
            _prepared.clear()
        _prepared[key] = prepared
    allocate, run, _ = prepared
    if out is None:
        out = allocate()
        values = out if type(out) is torch.Tensor else handle(out)[1][0]
        buffers = (*inputs, values, None, None, bias_values, offsets)
    run(buffers if seed is None else (*buffers, seed), alpha, beta)
    return out


def multiply_by_weight(recipe: Recipe, x: torch.Tensor, weight: Any, bias: Any) -> Any:
    """`multiply` for a plain x and bias and a QuantizedTensor, in a third of the host's time."""
    codes, scales, zeros = weight._codes, weight._scales, weight._zero_points
    key = signature((x, None, None, codes, scales, zeros, *_NO_C_OR_D, bias, None))
    prepared = _prepared.get((recipe, None, id(weight._packing), None, None, None, None, True, key))
    if prepared is None:
        return multiply(recipe, x, weight, None, bias)
    y = prepared[0]()
    prepared[1](
        (x, None, None, codes, scales, zeros, None, None, None, y, None, None, bias, None), 1, 1
    )
    return y


def analyse(recipe: Recipe, arguments: Arguments, unit_alpha: bool = True) -> Analysis:
    names = recipe.names
    labels = {"a": names.a, "b": names.b, "c": names.c, "bias": "bias", "out": "out"}
    operands = {
        role: recipe.admit(role, x, describe(x, f"{names.function}: {label}"))
        for role, label in labels.items()
        if (x := getattr(arguments, role)) is not None or role in ("a", "b")
    }
    device = common_device(names.function, {**labels, "offsets": "offsets"}, arguments)
    a, b, grouped = operands["a"], _as_weight(recipe, operands["b"]), arguments.offsets is not None
    shape = result_shape(names, a.shape, b.shape, grouped)
    if grouped:
        _check_offsets(names.function, arguments.offsets, b.shape[0])
    result, d = None, operands.get("out")
    if d is None:
        result = plan_result(recipe.result, arguments.a, shape, device, cleared=grouped)
        d = result.operand
    elif d.shape != shape:
        raise ValueError(f"{names.function}: out has shape {d.shape}, but the result has {shape}")
    require_distinct_elements(d, f"{names.function}: out")
    if "bias" in operands and operands["bias"].scales:
        raise TypeError(f"{names.function}: bias is quantized; pass bias.dequantize()")
    problem = assemble(
        names,
        *(a, b, operands.get("c"), operands.get("bias"), d),
        activation=recipe.activation,
        grouped=grouped,
        unit_alpha=unit_alpha,
        accumulator=recipe.accumulator,
    )
    require_sum_type(recipe.sum_type, problem, names.function)
    return Analysis(device, result, problem if math.prod(shape) and problem.parts else None)


def kernel_for(recipe: Recipe, problem: Problem | None, device: torch.device | None) -> Kernel:
    """With no device, for the chip that the recipe names."""
    if problem is None:
        return Kernel("no", ("the result is empty",))
    if device is None or is_nvidia(device):
        return gpu_kernel(_choose_for_gpu(recipe, problem, device))
    kernel = _choose_for_cpu(recipe, problem)
    return Kernel(*kernel.describe()) if _portable.has_kernels(device) else _portable.KERNEL


def is_nvidia(device: torch.device) -> bool:
    return device.type == "cuda" and _portable.has_kernels(device)


def shape_and_device(recipe: Recipe, arguments: Arguments) -> tuple[Shape, torch.device]:
    """Of the result."""
    names, grouped = recipe.names, arguments.offsets is not None
    a, b = (
        describe(x, f"{names.function}: {name}")
        for x, name in zip(arguments, names[1:3], strict=False)
    )
    shape = result_shape(names, a.shape, _as_weight(recipe, b).shape, grouped)
    return shape, handle(arguments.a)[1][0].device


def tune(recipe: Recipe, arguments: Arguments, unit_alpha: bool, most: int) -> Kernel:
    device, result, problem = analyse(recipe, arguments, unit_alpha)
    if problem is not None and is_nvidia(device) and not problem.accumulator:
        # The caller's result is left as it is.
        out = copy.deepcopy(arguments.out) if result is None else result.allocate()
        problem = (
            analyse(recipe, arguments._replace(out=out), unit_alpha).problem
            if result is None
            else problem
        )
        assert problem is not None
        a, b, c, bias, offsets, d = (handle(x)[1] for x in arguments._replace(out=out))
        tune_problem(recipe, problem, device, (*a, *b, *c, *d, bias[0], offsets[0]), most)
    return kernel_for(recipe, problem, device)


def tune_problem(
    recipe: Recipe, problem: Problem, device: torch.device, buffers: tuple[Any, ...], most: int
) -> None:
    choice = _choose_for_gpu(recipe, problem, device)

    def runner_of(config: Any) -> Callable[[], None]:
        run = running.runner(problem, choice.family, config, device.index)
        return lambda: run(buffers, 1, 1)

    tuning.tune(choice, device, runner_of, most)
    _prepared.clear()


def _as_weight(recipe: Recipe, b: Operand) -> Operand:
    return b if recipe.b_is_weight or len(b.shape) < 2 else b.transposed()


def _prepare(recipe: Recipe, arguments: Arguments, unit_alpha: bool) -> _Prepared:
    device, result, problem = analyse(recipe, arguments, unit_alpha)
    packings = [getattr(x, "_packing", None) for x in arguments]
    return _Prepared(
        result and result.allocate, runner_for(recipe, problem, device, arguments), packings
    )


def runner_for(
    recipe: Recipe,
    problem: Problem | None,
    device: torch.device,
    arguments: Arguments,
    product: _portable.Product | None = None,
) -> running.Runner:
    """`product` is what a convolution computes on the portable path."""
    if problem is None:
        return lambda buffers, alpha, beta: None
    if is_nvidia(device):
        choice = _choose_for_gpu(recipe, problem, device)
        config = tuning.winner(choice) or choice.configs[0]
        return running.runner(problem, choice.family, config, device.index)
    run = _choose_for_cpu(recipe, problem).run
    if _portable.applies(recipe, problem, device, arguments):
        return _portable.runner(recipe, problem, arguments, product)
    buffers = [each for x in arguments for each in handle(x)[1] if each is not None]
    is_in_reach = _portable.has_kernels(device) and all(map(is_aligned, buffers))
    return run if is_in_reach else _cpu.by_way_of_copies(run)


def _choose_for_gpu(recipe: Recipe, problem: Problem, device: torch.device | None) -> Choice:
    try:
        return choose(
            problem,
            chip_of(None if device is None else device.index, recipe.constraints.arch),
            recipe.constraints,
        )
    except Refusal as refusal:
        raise Refusal(f"{recipe.names.function}: {refusal.cause}", **refusal.changes) from None


def _choose_for_cpu(recipe: Recipe, problem: Problem) -> _cpu.CpuKernel:
    constraints = recipe.constraints
    if constraints != Constraints(
        fast_accum=constraints.fast_accum, batch_invariant=constraints.batch_invariant
    ):
        # The CPU has its own tiles, but a plan that no GPU could run is refused here too.
        _choose_for_gpu(recipe, problem, None)
    return _cpu.CpuKernel(
        recipe.names.function,
        problem,
        general_only=constraints.op_class is OpClass.Simt,
        batch_invariant=constraints.batch_invariant,
    )


def common_device(function: str, labels: dict[str, str], arguments: Arguments) -> torch.device:
    devices = {
        label: handle(x)[1][0].device
        for role, label in labels.items()
        if isinstance(handle(x := getattr(arguments, role))[1][0], torch.Tensor)
    }
    (first, device), *others = devices.items()
    for label, other in others:
        if other != device:
            raise ValueError(
                f"{function}: {first} is on {device} but {label} is on {other}; move one with .to()"
            )
    if device.type == "meta":
        raise ValueError(f"{function}: {first} is on meta, so it has no values to multiply")
    return device


def _check_offsets(function: str, offsets: Any, groups: int) -> None:
    is_vector = type(offsets) is torch.Tensor and offsets.dtype == torch.int32
    if not is_vector or offsets.shape != (groups,) or not offsets.is_contiguous():
        raise ValueError(
            f"{function}: offsets must be a contiguous int32 tensor with the end row of each of "
            f"b's {groups} groups"
        )
