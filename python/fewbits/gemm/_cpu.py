"""The CPU's side of a plan. cpp/gemm/cpu/choice.cpp picks the kernel, at each call."""

import enum
import functools
from collections.abc import Callable
from typing import Any

from .. import _native
from ._problem import Problem


class _Policy(enum.IntEnum):
    """Which kernels may run, as in cpp/gemm/run_cpu.h."""

    General = 0
    BatchInvariant = 1
    Fastest = 2


class CpuKernel:
    def __init__(self, problem: Problem, *, general_only: bool, batch_invariant: bool) -> None:
        self._call = _native.gemm_call.Call(problem)
        self._is_grouped = problem.grouped
        self._policy = _Policy.BatchInvariant if batch_invariant else _Policy.Fastest
        if general_only:
            self._policy = _Policy.General

    @property
    def run(self) -> Callable[[tuple[Any, ...], complex, complex], None]:
        """Takes the buffers of cpp/gemm/call.h, alpha and beta."""
        return functools.partial(self._call.run_cpu, int(self._policy))

    def describe(self) -> tuple[str, tuple[str, ...]]:
        """The kernel's name, and explain's notes."""
        name, reason, dot_rows = self._call.describe_cpu(int(self._policy))
        notes = [f"no faster kernel: {reason}"] if reason else []
        if self._is_grouped and dot_rows and not name.endswith("dot"):
            notes.append(f"a group of up to {dot_rows} rows takes the dot kernel")
        return name, tuple(notes)
