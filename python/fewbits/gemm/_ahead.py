"""Keeps a layer's launches for each range of M, so that a new size of input stalls nothing."""

import collections
import contextlib
from collections.abc import Callable
from typing import NamedTuple

from .._native import CompileCache
from .._native.gemm_call import Launcher, quantizing_sources
from .._ops import Constraints, Problem, Quantization, Refusal, cache
from .._runtime import compile_in_background, target_of
from ._cpu import Program
from ._gpu import records
from ._gpu.family import Chip, Kernels
from ._gpu.ranges import USUAL_ENDS, end_of_range
from ._gpu.source import formats_text

# A smaller product is likelier to be a test or a one-off than a layer.
_FEWEST_WEIGHTS = 2**19
# A model has few shapes for one pair of formats. More come from an N or a K that keeps changing.
_MOST_SHAPES = 12


class Load(NamedTuple):
    """Makes the launcher of some kernels. The index is the GPU's, or -1 where there is none."""

    launcher: Callable[[Program], Launcher]
    cuda_index: int
    cache: CompileCache | None = None

    def __call__(self, kernels: Kernels) -> Launcher:
        return self.launcher(
            Program(cuda_index=self.cuda_index, cache=self.cache, **kernels._asdict())
        )


class Layer:
    """Stands for the problems that differ only in M. It plans each range of M once."""

    def __init__(self, problem: Problem, chip: Chip, constraints: Constraints, load: Load) -> None:
        self._problem, self._chip, self._constraints, self._load = problem, chip, constraints, load
        self._launchers: dict[int, Launcher] = {}
        self._is_planned_ahead = False

    def launcher(self, rows: int) -> Launcher:
        if (end := end_of_range(rows)) not in self._launchers:
            self._plan(end)
        return self._launchers[end]

    def plan_usual_ranges(self) -> list[str]:
        """Returns the sources of their kernels, with those for the fewest rows first."""
        launches, self._is_planned_ahead = [], True
        for end in USUAL_ENDS:
            with contextlib.suppress(Refusal):
                kernels = self._plan(end)
                launches += [*(each.launch for each in kernels.stagings), *kernels.launches]
        return list(dict.fromkeys(each.source for each in launches))

    def compile_quantizers(self, input: Quantization) -> None:
        """Has the kernels that quantize its input compiled too. One, few and many rows differ."""
        if self._is_planned_ahead and input.packing.has_free_rows:
            ones = (1,) * (len(input.packing.shape) - 2)
            sized = (input.with_rows((*ones, rows)) for rows in (1, 2, USUAL_ENDS[-1]))
            sources = [source for each in sized for source in quantizing_sources(each, False)]
            compile_in_background(sources, target_of(self._chip.capability))

    def _plan(self, end: int) -> Kernels:
        problem, index = self._problem.with_rows(end), self._load.cuda_index
        choice = records.chosen(problem, self._chip, self._constraints, index).choice
        kernels = choice.family.kernels(choice.configs[0])
        self._launchers[end] = self._load(kernels)
        return kernels


# The outer key names the formats and the GPU, and the inner one has the sizes and strides too.
planned_ahead: dict[tuple[object, ...], dict[Problem, Layer]] = collections.defaultdict(dict)


def forget_plans() -> None:
    """Has every call planned again, as it must be once the tuning records have changed."""
    cache.plans.clear()
    planned_ahead.clear()


def is_planned_ahead(problem: Problem, constraints: Constraints) -> bool:
    is_large = problem.n * problem.k >= _FEWEST_WEIGHTS and problem.b.values.element.codec
    is_special = problem.accumulator or constraints.tile
    return bool(is_large and problem.with_rows(2).has_free_rows and not is_special)


def layer_of(problem: Problem, chip: Chip, constraints: Constraints, load: Load) -> Layer:
    """On a real GPU, a large quantized weight has its usual kernels compiled side by side."""
    problem = problem.with_rows(2)
    layer = Layer(problem, chip, constraints, load)
    if load.cuda_index < 0 or not is_planned_ahead(problem, constraints):
        return layer
    shapes = planned_ahead[load, chip, constraints, formats_text(problem)]
    if problem not in shapes and len(shapes) < _MOST_SHAPES:
        shapes[problem] = layer
        compile_in_background(layer.plan_usual_ranges(), target_of(chip.capability))
    return shapes.get(problem, layer)
