"""Runs a problem on an NVIDIA GPU, with the configuration that was chosen or tuned for it."""

import functools

import torch

from .._layout import swizzles
from .._native.gemm import GemmCoord
from .._native.gemm_call import Launcher
from .._ops import (
    CONSTANT,
    Call,
    Constraints,
    Implementation,
    Kernel,
    Operand,
    Problem,
    Quantization,
    Raw,
    Refusal,
    Results,
    Role,
    Runner,
    buffers_of,
)
from .._quant import ceil_div
from ._cpu import Program
from ._gpu import tuning
from ._gpu.choice import Choice, choose
from ._gpu.family import Chip, Config, Launch

# A kernel is known by these of its fields, which are keywords of a plan too.
_IDENTITY = ("tile", "stages", "cluster", "swizzle", "split_k")
_TUNED_CANDIDATES = 16


class OnNvidia(Implementation):
    launcher = Launcher

    def __init__(self, problem: Problem, chip: Chip, constraints: Constraints, index: int) -> None:
        self.problem, self.index = problem, index
        self.choice = _asked_for(problem, chip, constraints) or choose(problem, chip, constraints)
        self.family = self.choice.family
        self.is_native = Role.A not in self.family.restaged()

    @property
    def config(self) -> Config:
        return _best(self.choice)

    def launches(self) -> list[Launch]:
        stagings = [each.launch for each in self.family.stagings()]
        return [*stagings, *self.family.launches(self.config)]

    def kernel(self) -> Kernel:
        family, config = self.family, self.config
        reasons = [f"no faster kernel: {reason}" for reason in self.choice.passed_over]
        tuned = ["tune() chose this configuration"] if tuning.winner(self.choice) else []
        copies = [f"torch copies the codes of {role.name.lower()}" for role in family.restaged()]
        return Kernel(
            name=family.name,
            notes=(*reasons, *family.notes(config), *tuned),
            launches=(*copies, *(f"{each.name}: {each.purpose}" for each in self.launches())),
            arch=family.chip.capability,
            tile=GemmCoord(config.tile),
            stages=config.stages,
            cluster=config.cluster,
            swizzle=getattr(swizzles, config.swizzle)(),
            split_k=config.split_k,
            shared_bytes=family.shared_bytes(config),
            source=family.launch(config).source,
        )

    def runner(
        self, input: Quantization | None, result: Quantization | None, config: Config | None = None
    ) -> Runner:
        family, config = self.family, config or self.config
        program = Program(
            family.problem,
            input,
            result,
            cuda_index=self.index,
            stagings=family.stagings(),
            launches=family.launches(config),
            workspace_bytes=family.workspace_bytes(config),
        )
        run = self.launcher(program).run
        copies = {
            name: functools.partial(
                _copy, getattr(self.problem, name), getattr(family.problem, name)
            )
            for name in (role.name.lower() for role in family.restaged())
        }

        def copy_and_run(call: Call, d: Results) -> None:
            run(call.changed({name: copy(getattr(call, name)) for name, copy in copies.items()}), d)

        return copy_and_run if copies else run

    def tune(self, call: Call, d: Results) -> None:
        if self.index >= 0 and not self.problem.accumulator:
            tuning.tune(
                self.choice,
                torch.device("cuda", self.index),
                lambda config: functools.partial(self.runner(None, None, config), call, d),
                _TUNED_CANDIDATES,
            )


def _best(choice: Choice) -> Config:
    return tuning.winner(choice) or choice.configs[0]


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
    best = _best(free)
    return free._replace(configs=[best]) if asked == [getattr(best, x) for x in _IDENTITY] else None


def _copy(source: Operand, target: Operand, x: torch.Tensor) -> Raw:
    """Copies an operand's values into the layout of `target`, by torch's operators."""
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
    codes = buffers_of(x).codes.detach().view(torch.uint8 if unit == 8 else torch.int16)
    # The last row gets its padding too, since kernels address it in whole pieces of 16 bytes.
    room = max(size * stride for size, stride in zip(sizes, strides[1], strict=True))
    copy = codes.new_empty(room + -room % 16).as_strided(sizes, strides[1])
    return Raw.of(buffers_of(x)._replace(codes=copy.copy_(codes.as_strided(sizes, strides[0]))))
