"""The CPU's side of a plan. cpp/gemm/cpu/choice.cpp picks the kernel, at each call."""

import enum
import functools
from collections.abc import Callable
from typing import Any

import torch

from .. import _native
from .._ops.problem import D_BUFFER, OFFSETS_BUFFER, Problem
from ._offsets import checked_ends


class _Policy(enum.IntEnum):
    """Which kernels may run, as in cpp/gemm/run_cpu.h."""

    General = 0
    BatchInvariant = 1
    Fastest = 2


class CpuKernel:
    def __init__(
        self, function: str, problem: Problem, *, general_only: bool, batch_invariant: bool
    ) -> None:
        self._function, self._rows = function, problem.m
        self._call = _native.gemm_call.Call(problem)
        self._is_grouped = problem.grouped
        self._policy = _Policy.BatchInvariant if batch_invariant else _Policy.Fastest
        if general_only:
            self._policy = _Policy.General

    @property
    def run(self) -> Callable[[tuple[Any, ...], complex, complex], None]:
        """Takes the buffers of cpp/gemm/call.h, alpha and beta."""
        run = functools.partial(self._call.run_cpu, int(self._policy))

        def check_and_run(buffers: tuple[Any, ...], alpha: complex, beta: complex) -> None:
            checked_ends(buffers[OFFSETS_BUFFER], self._rows, self._function)
            run(buffers, alpha, beta)

        return check_and_run if self._is_grouped else run

    def describe(self) -> tuple[str, tuple[str, ...]]:
        """The kernel's name, and explain's notes."""
        name, reason, dot_rows = self._call.describe_cpu(int(self._policy))
        notes = [f"no faster kernel: {reason}"] if reason else []
        if self._is_grouped and dot_rows and not name.endswith("dot"):
            notes.append(f"a group of up to {dot_rows} rows takes the dot kernel")
        return name, tuple(notes)


def by_way_of_copies(run: Callable[..., None]) -> Callable[..., None]:
    """A CPU kernel's `run`, for buffers that are misaligned or on another device."""

    def copy_and_run(buffers: tuple[Any, ...], alpha: complex, beta: complex) -> None:
        spans = [None if each is None else _span(each) for each in buffers]
        copies = [None if each is None else each.to("cpu", copy=True) for each in spans]
        run(tuple(copies), alpha, beta)
        _span(buffers[D_BUFFER]).copy_(copies[D_BUFFER])  # type: ignore[arg-type]

    return copy_and_run


def _span(tensor: torch.Tensor) -> torch.Tensor:
    """Its memory from the first element to the last, gaps included."""
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.detach().as_strided((last + 1 if tensor.numel() else 0,), (1,))
