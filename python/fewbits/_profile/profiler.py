"""Checks the kernels of one workload, and times those that are right beside torch."""

import dataclasses
import functools
import statistics
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from .._bench.harness import in_turn
from .._ops import Kernel, planned
from .._runtime import compile_all, target_of
from .._runtime.timing import Side, time_rounds
from .._workloads.workload import Keywords, Workload
from ..conv import Conv
from ..gemm import Gemm
from ..gemm._gpu.choice import CHIPS
from . import operands
from .roofline import Roofline, math_of

# A side's timing is noisy if two of its rounds take this many times as long as its fastest.
_NOISY_RATIO = 1.25

# These are the seconds of a call in each round of timing.
Rounds = Sequence[float]


class Timing(NamedTuple):
    """`limit` names the ceiling that bounds it, and `roofline` is its share of that ceiling."""

    microseconds: float
    torch_microseconds: float
    speedup: float
    tflops: float
    gb_per_s: float
    math: str
    limit: str
    roofline: float
    is_cold: bool
    is_noisy: bool


class Result(NamedTuple):
    """What was found of one kernel.

    Attributes:
        workload: the one that was asked for, with the choices that give this very kernel.
        error: the largest error of an element, as a share of the error allowed.
        timing: None if the kernel is wrong.
        notes: those of the kernel.
    """

    workload: Workload
    rows: int
    kernel: str
    error: float
    timing: Timing | None
    notes: tuple[str, ...]


def counts_of(workload: Workload) -> list[int]:
    """Returns the counts of rows to time. A range gives the last of each part that has a kernel."""
    if workload.window:
        return [1]
    alone = (dataclasses.replace(workload, rows=(rows,)) for rows in workload.rows)
    return list(dict.fromkeys(span[-1] for each in alone for span in each.spans()))


class Profiler:
    """Profiles workloads on one device.

    Args:
        candidates: how many of each workload's likeliest kernels to time.
        tunes: whether each workload is tuned first.
    """

    def __init__(self, device: str, candidates: int, tunes: bool) -> None:
        self.device, self.roofline = device, Roofline(device)
        self._candidates, self._tunes = candidates, tunes
        major, minor = torch.cuda.get_device_capability() if device == "cuda" else (9, 0)
        self._capability = 10 * major + minor

    def check(self, workload: Workload) -> None:
        """Raises if the workload cannot run. It takes no memory, and compiles nothing."""
        counts = counts_of(workload)
        operands.check_memory(workload, max(counts), self.device)
        if not workload.choices:
            return
        nearest = max((each for each in CHIPS if each <= self._capability), default=min(CHIPS))
        arch = dict(workload.choices).get("arch", nearest)
        assert isinstance(arch, int)
        if self.device == "cuda" and arch > self._capability:
            raise ValueError(f"arch is {arch}, but the GPU is sm_{self._capability}")
        plan = workload.plan(arch=arch)
        for rows in counts:
            x = workload.empty(workload.input_shape(rows), "meta")
            planned(workload.request(plan, x), has_stand_ins=True)

    @torch.no_grad()
    def results(self, workload: Workload, rows: int) -> list[Result]:
        """Returns one for each kernel, with the one that a call gets first."""
        given = operands.Operands(workload, rows, self.device)
        kernels, plans = self._kernels(workload, given.arguments)
        error_of = given.judge(may_accumulate_fast=plans[0].fast_accum)
        errors = [error_of(plan(**given.arguments)) for plan in plans]
        del error_of
        right = [index for index, error in enumerate(errors) if error <= 1]
        timings: dict[int, Timing] = {}
        if right:
            cold = given.cold_arguments()
            calls = [[functools.partial(plans[i], **each) for each in cold] for i in right]
            *ours, theirs = self._rounds([*calls, given.cold_torch_calls()])
            del cold, calls
            for index, rounds in zip(right, ours, strict=True):
                timings[index] = self._timing(workload, rows, kernels[index], rounds, theirs)
        return [
            Result(
                _pinned(workload, kernel),
                rows,
                kernel.name,
                errors[i],
                timings.get(i),
                kernel.notes,
            )
            for i, kernel in enumerate(kernels)
        ]

    def _kernels(
        self, workload: Workload, arguments: Keywords
    ) -> tuple[list[Kernel], list[Gemm | Conv]]:
        plan = workload.plan()
        if self._tunes:
            plan.tune(**arguments)
        if self._candidates == 1:
            return [plan.kernel(**arguments)], [plan]
        kernels = plan.candidates(**arguments)[: self._candidates]
        if sources := [each.source for each in kernels if each.source]:
            compile_all(sources, target_of(self._capability))
        return kernels, [plan, *(workload.plan(**each.choices) for each in kernels[1:])]

    def _rounds(self, sides: Sequence[Sequence[Callable[[], object]]]) -> Sequence[Rounds]:
        """Times sides, each of which has a call for each cold copy of the operands."""
        if self.device == "cpu":
            return time_rounds([Side("", in_turn(lambda call: call(), x)) for x in sides], "cpu")
        timed = [Side("", functools.partial(_call_one, calls)) for calls in sides]
        return time_rounds(timed, self.device, len(sides[0]))

    def _timing(
        self, workload: Workload, rows: int, kernel: Kernel, ours: Rounds, theirs: Rounds
    ) -> Timing:
        seconds, torch_seconds = statistics.median(ours), statistics.median(theirs)
        operations, moved = (
            operands.operations(workload, rows),
            operands.moved_bytes(workload, rows),
        )
        math = math_of(kernel)
        least = {
            "memory": moved / self.roofline.bandwidth,
            "compute": operations / self.roofline.peak(math),
        }
        limit = max(least, key=least.__getitem__)
        return Timing(
            microseconds=seconds * 1e6,
            torch_microseconds=torch_seconds * 1e6,
            speedup=torch_seconds / seconds,
            tflops=operations / seconds / 1e12,
            gb_per_s=moved / seconds / 1e9,
            math=math,
            limit=limit,
            roofline=least[limit] / seconds,
            is_cold=operands.is_cold(workload, rows),
            is_noisy=_is_noisy(ours) or _is_noisy(theirs),
        )


def _is_noisy(rounds: Rounds) -> bool:
    """One slow round is forgiven, since it hardly moves the median."""
    return sum(each > _NOISY_RATIO * min(rounds) for each in rounds) > 1


def _call_one(calls: Sequence[Callable[[], object]], index: int) -> object:
    return calls[index]()


def _pinned(workload: Workload, kernel: Kernel) -> Workload:
    choices = dict(workload.choices) | kernel.choices
    return dataclasses.replace(workload, choices=tuple(choices.items()))
