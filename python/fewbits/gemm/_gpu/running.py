"""From a chosen configuration to something that can be called."""

from collections.abc import Callable
from typing import Any

import torch

from ... import _native
from .._problem import A_BUFFER, CONSTANT, Operand, Problem
from .family import Config, Family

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
    if not copies:
        return run

    def copy_and_run(buffers: tuple[Any, ...], alpha: complex, beta: complex) -> None:
        staged = list(buffers)
        for buffer, source, target in copies:
            staged[buffer] = _copy(buffers[buffer], source, target)
        run(tuple(staged), alpha, beta)

    return copy_and_run


def _copy(tensor: torch.Tensor, source: Operand, target: Operand) -> torch.Tensor:
    bits = source.values.element.bits
    sizes = [
        1 if axis == CONSTANT else size
        for axis, size in zip(target.values.axes, source.shape, strict=True)
    ]
    strides = [[axis.stride // bits for axis in each.values.axes] for each in (source, target)]
    codes = tensor.detach().view(torch.uint8 if bits == 8 else torch.int16)
    # The last row gets its padding too, since kernels address it in whole pieces of 16 bytes.
    room = max(size * stride for size, stride in zip(sizes, strides[1], strict=True))
    copy = codes.new_empty(room + -room % 16).as_strided(sizes, strides[1])
    return copy.copy_(codes.as_strided(sizes, strides[0]))
