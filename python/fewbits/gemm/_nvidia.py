"""Runs a problem on an NVIDIA GPU, with the configuration that was chosen or tuned for it."""

import functools

import torch

from .._layout import swizzles
from .._native.gemm import GemmCoord
from .._native.gemm_call import Launcher
from .._ops import (
    Call,
    Constraints,
    Implementation,
    Kernel,
    Problem,
    Quantization,
    Refusal,
    Results,
    Runner,
)
from . import _ahead
from ._cpu import Program
from ._gpu import tuning
from ._gpu.choice import Choice, choose
from ._gpu.family import Chip, Config, Kernels
from ._gpu.ranges import to_end_of_range
from ._gpu.source import Launch

# A kernel is known by these of its fields, which are keywords of a plan too.
_IDENTITY = ("tile", "stages", "cluster", "swizzle", "split_k")
_TUNED_CANDIDATES = 16


class OnNvidia(Implementation):
    launcher, is_native, clears_rest = Launcher, True, True

    def __init__(self, problem: Problem, chip: Chip, constraints: Constraints, index: int) -> None:
        self.problem, self.index = problem, index
        planned = to_end_of_range(problem)
        asked_for = _asked_for(planned, chip, constraints)
        self.choice = asked_for or choose(planned, chip, constraints)
        self.family, self._constraints = self.choice.family, constraints
        self.quantizes_input = self.family.quantizes_input
        # Keywords that spell out a kernel may name one that only some M can have.
        self.takes_any_rows = None in (getattr(constraints, name) for name in _IDENTITY)

    @property
    def config(self) -> Config:
        return tuning.best(self.choice)

    def launches(self) -> list[Launch]:
        kernels = self.family.kernels(self.config)
        every = [*(each.launch for each in kernels.stagings), *kernels.launches]
        return [every[index] for index in dict.fromkeys(step.kernel for step in kernels.steps)]

    def kernel(self) -> Kernel:
        family, config = self.family, self.config
        reasons = [f"no faster kernel: {reason}" for reason in self.choice.passed_over]
        tuned = ["tune() chose this configuration"] if tuning.winner(family) else []
        return Kernel(
            name=family.name,
            notes=(*reasons, *family.notes(config), *tuned),
            launches=tuple(f"{each.name}: {each.purpose}" for each in self.launches()),
            arch=family.chip.capability,
            tile=GemmCoord(config.tile),
            stages=config.stages,
            cluster=config.cluster,
            swizzle=getattr(swizzles, config.swizzle)(),
            split_k=config.split_k,
            stream_k=config.streams > 0,
            shared_bytes=family.shared_bytes(config),
            source=family.launch(config).source,
        )

    def runner(
        self, input: Quantization | None, result: Quantization | None, config: Config | None = None
    ) -> Runner:
        if config is None and not self.problem.gather:
            chip = self.family.chip
            load = functools.partial(_loaded, self.launcher, self.index)
            self._layer = _ahead.layer_of(self.problem, chip, self._constraints, self.index, load)
            if input:
                self._layer.compile_quantizers(input)
        whole = _loaded(self.launcher, self.index, self.family.kernels(config or self.config))
        return whole.for_rows(self.problem.m, input, result, False).run

    def runner_for_rows(
        self, rows: int, input: Quantization | None, result: Quantization | None
    ) -> Runner:
        return self._layer.launcher(rows).for_rows(rows, input, result, True).run

    def tune(self, call: Call, d: Results) -> None:
        if self.quantizes_input:
            # The call has codes by now, and the same record serves both kinds.
            problem = self.problem._replace(input_floats=None)
            OnNvidia(problem, self.family.chip, self._constraints, self.index).tune(call, d)
        elif self.index >= 0 and not self.problem.accumulator:
            tuning.tune(
                self.choice,
                torch.device("cuda", self.index),
                lambda config: functools.partial(self.runner(None, None, config), call, d),
                _TUNED_CANDIDATES,
            )
            _ahead.planned_ahead.clear()


def _loaded(launcher: type[Launcher], index: int, kernels: Kernels) -> Launcher:
    return launcher(Program(cuda_index=index, **kernels._asdict()))


def _asked_for(problem: Problem, chip: Chip, constraints: Constraints) -> Choice | None:
    """Returns the free choice if the constraints spell it out. Some are made in no other way."""
    asked = [getattr(constraints, name) for name in _IDENTITY]
    if None in asked:
        return None
    try:
        free = choose(
            problem,
            chip,
            constraints._replace(tile=None, stages=None, cluster=None, swizzle=None, split_k=None),
        )
    except Refusal:
        return None
    best = tuning.best(free)
    return free._replace(configs=[best]) if asked == [getattr(best, x) for x in _IDENTITY] else None
