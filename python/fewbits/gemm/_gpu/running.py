"""From a chosen configuration to something that can be called."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from ... import _native
from ..._ops.problem import A_BUFFER, B_BUFFER, CONSTANT, Operand, Problem
from .family import Config, Family, Staging, ceil_div

# Takes the buffers of cpp/gemm/call.h, alpha and beta.
Runner = Callable[[tuple[Any, ...], complex, complex], None]
# Takes an operand's values, scales and zero points, and gives new values.
_Step = Callable[[tuple[Any, ...]], torch.Tensor]


def runner(
    given: Problem,
    family: Family,
    config: Config,
    cuda_index: int,
    launcher: Callable[..., Any] = _native.gemm_call.GpuGemm,
) -> Runner:
    call = _native.gemm_call.Call(family.problem, cuda_index)
    launches = family.launches(config)
    run = launcher(call, launches, family.workspace_bytes(config)).run
    steps: dict[int, _Step] = {}
    for buffer in family.restaged():
        pair = (given.a, family.problem.a) if buffer == A_BUFFER else (given.b, family.problem.b)
        steps[buffer] = functools.partial(_copy, *pair)
    for staging in family.stagings():
        kernel = launcher(_native.gemm_call.Call(staging.problem, cuda_index), [staging.launch], 0)
        steps[staging.buffer] = functools.partial(_stage, staging, kernel.run)
    if not steps:
        return run

    def stage_and_run(buffers: tuple[Any, ...], alpha: complex, beta: complex) -> None:
        staged = list(buffers)
        for buffer, step in steps.items():
            staged[buffer] = step(buffers[buffer : buffer + B_BUFFER])
        run(tuple(staged), alpha, beta)

    return stage_and_run


def _stage(staging: Staging, run: Runner, operand: tuple[Any, ...]) -> torch.Tensor:
    values, absent = operand[0], (None,) * 2
    result = torch.empty(staging.problem.d.shape, dtype=staging.dtype, device=values.device)
    run((*operand, values, *absent, None, *absent, result, *absent, *absent), 1, 0)
    return result


def _copy(source: Operand, target: Operand, operand: tuple[Any, ...]) -> torch.Tensor:
    bits = source.values.element.bits
    sizes = [
        1 if axis == CONSTANT else size
        for axis, size in zip(target.values.axes, source.shape, strict=True)
    ]
    unit = max(bits, 8)
    strides = [
        [ceil_div(axis.stride, unit) for axis in each.values.axes] for each in (source, target)
    ]
    # Narrower codes lie along K already, and move as bytes.
    sizes[-1] = ceil_div(sizes[-1] * bits, unit)
    codes = operand[0].detach().view(torch.uint8 if unit == 8 else torch.int16)
    # The last row gets its padding too, since kernels address it in whole pieces of 16 bytes.
    room = max(size * stride for size, stride in zip(sizes, strides[1], strict=True))
    copy = codes.new_empty(room + -room % 16).as_strided(sizes, strides[1])
    return copy.copy_(codes.as_strided(sizes, strides[0]))
