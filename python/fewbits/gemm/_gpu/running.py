"""From a chosen configuration to something that can be called."""

from collections.abc import Callable
from typing import Any

import torch

from ... import _native
from .._problem import A_BUFFER, B_BUFFER, CONSTANT, D_BUFFER, Operand, Problem, Shape
from .family import Config, Family, ceil_div

# Takes the buffers of cpp/gemm/call.h, alpha and beta.
Runner = Callable[[tuple[Any, ...], complex, complex], None]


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
    copies = [
        (
            buffer,
            *((given.a, family.problem.a) if buffer == A_BUFFER else (given.b, family.problem.b)),
        )
        for buffer in family.restaged()
    ]
    if widening := family.widening():
        widen = launcher(_native.gemm_call.Call(widening.problem, cuda_index), [widening.launch], 0)
        run = _after_widening(widen.run, widening.problem.d.shape, run)
    if not copies:
        return run

    def copy_and_run(buffers: tuple[Any, ...], alpha: complex, beta: complex) -> None:
        staged = list(buffers)
        for buffer, source, target in copies:
            staged[buffer] = _copy(buffers[buffer], source, target)
        run(tuple(staged), alpha, beta)

    return copy_and_run


def _after_widening(widen: Runner, shape: Shape, run: Runner) -> Runner:
    def widen_and_run(buffers: tuple[Any, ...], alpha: complex, beta: complex) -> None:
        values = buffers[A_BUFFER]
        wide = torch.empty(shape, dtype=torch.bfloat16, device=values.device)
        own = [*buffers[:B_BUFFER], *[None] * (len(buffers) - B_BUFFER)]
        own[B_BUFFER], own[D_BUFFER] = values, wide
        widen(tuple(own), 1, 0)
        run((wide, *buffers[1:]), alpha, beta)

    return widen_and_run


def _copy(tensor: torch.Tensor, source: Operand, target: Operand) -> torch.Tensor:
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
    codes = tensor.detach().view(torch.uint8 if unit == 8 else torch.int16)
    # The last row gets its padding too, since kernels address it in whole pieces of 16 bytes.
    room = max(size * stride for size, stride in zip(sizes, strides[1], strict=True))
    copy = codes.new_empty(room + -room % 16).as_strided(sizes, strides[1])
    return copy.copy_(codes.as_strided(sizes, strides[0]))
