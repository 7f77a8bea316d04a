"""Chooses among the CPU's GEMM kernels."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from .. import _native
from ._problem import Problem


class CpuKernel(NamedTuple):
    name: str
    notes: Sequence[str]  # for explain(): why no faster kernel
    # Takes the buffers of cpp/gemm/call.h, alpha, beta, and b as the caller gave it. It serves
    # every call with this problem, so what it makes of b belongs in b._derived.
    run: Callable[[tuple[Any, ...], complex, complex, Any], None]


def choose(problem: Problem, *, general_only: bool, batch_invariant: bool) -> CpuKernel:
    call = _native.gemm_call.Call(problem)
    return CpuKernel(
        "general", (), lambda buffers, alpha, beta, b: call.run_cpu(buffers, alpha, beta)
    )
