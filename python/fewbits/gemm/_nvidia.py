"""Runs a problem on an NVIDIA GPU, with the configuration that was chosen or tuned for it."""

import copy
from collections.abc import Sequence

from .._native import CompileCache
from .._native.gemm_call import Launcher
from .._ops import (
    Constraints,
    Implementation,
    Kernel,
    ListLaunch,
    Problem,
    Quantization,
    Runner,
    Shared,
)
from . import _ahead
from ._gpu import records
from ._gpu.choice import constraints_for, keeps_order, rivals
from ._gpu.family import Chip, Config, Family
from ._gpu.keywords import fixed_by, keywords_of
from ._gpu.ranges import to_end_of_range
from ._gpu.source import Launch
from ._gpu.tensor_cores.operands import lies_in_taps

# The cost model ranks only within a family. Among the likeliest, the chosen family has this many
# kernels for each one of another, and the general and float64 ones come after them all.
_OWN_FOR_EACH_OTHER = 8
# A Kernel has these choices as attributes too.
_ATTRIBUTES = ("tile", "stages", "cluster", "swizzle", "split_k", "stream_k")


class OnNvidia(Implementation):
    """`index` is the GPU's, or -1 for a plan that is only inspected."""

    launcher, is_native, clears_rest, takes_any_rows = Launcher, True, True, True

    def __init__(
        self,
        problem: Problem,
        chip: Chip,
        constraints: Constraints,
        index: int,
        cache: CompileCache | None = None,
    ) -> None:
        self.problem, self.chip, self.index, self.cache = problem, chip, index, cache
        self._constraints, self._planned = constraints, to_end_of_range(problem)
        choice, notes, self._timings = records.chosen(self._planned, chip, constraints, index)
        self._reasons = tuple(f"no faster kernel: {each}" for each in choice.passed_over)
        # A rival is only inspected or timed, so it plans no other M.
        self._notes, self._is_rival = notes, False
        self._take(choice.family, choice.configs[0])
        # This holds whatever the kernel, so that all the candidates have the same problem.
        self.reads_taps = chip.is_hopper and lies_in_taps(problem)

    def _take(self, family: Family, config: Config) -> None:
        self.family, self.config = family, config
        self.quantizes_input = family.quantizes_input

    @property
    def choices(self) -> Constraints:
        """Returns what fixes this kernel, with nothing that describes the product."""
        return Constraints(**fixed_by(constraints_for(self.family, self.config)))

    @property
    def seconds(self) -> float | None:
        return dict(self._timings).get(self.choices)

    def rivals(self) -> list[Implementation]:
        ranked = []
        for family, configs, _ in rivals(self._planned, self.chip, self._constraints):
            is_own = family.name == self.family.name
            for rank, config in enumerate(configs, 1):
                if not (is_own and config == self.config):
                    twin = self._with_kernel(family, config)
                    place = rank * (1 if is_own else _OWN_FOR_EACH_OTHER)
                    is_slow = not is_own and family.name in ("general", "float64 mma.sync")
                    ranked.append(((twin.seconds is None, twin.seconds, is_slow, place), twin))
        own = copy.copy(self)
        own._is_rival = True
        return [own, *(twin for _, twin in sorted(ranked, key=lambda each: each[0]))]

    def _with_kernel(self, family: Family, config: Config) -> "OnNvidia":
        twin = copy.copy(self)
        twin._reasons, twin._notes, twin._is_rival = (), (), True
        twin._take(family, config)
        return twin

    def may_become(self, other: "OnNvidia") -> bool:
        """Says whether tuning may choose a rival. Each family adds floats in its own order."""
        return other.family.name == self.family.name or not keeps_order(self.family)

    def remember(self, timed: Sequence[tuple["OnNvidia", float]]) -> None:
        timings = [records.Timing(each.choices, seconds) for each, seconds in timed]
        records.remember(self._planned, self.chip, self._constraints, self.index, timings)

    def launches(self) -> list[Launch]:
        kernels = self.family.kernels(self.config)
        every = [*(each.launch for each in kernels.stagings), *kernels.launches]
        return [every[index] for index in dict.fromkeys(step.kernel for step in kernels.steps)]

    def sources(self) -> list[str]:
        return [each.source for each in self.launches()]

    @property
    def list_choices(self) -> Constraints | None:
        kernels = self.family.kernels(self.config)
        is_whole = len(kernels.steps) == 1 + len(kernels.stagings) and not kernels.workspace_bytes
        if not (self.problem.list_length and is_whole):
            return None
        return self.choices._replace(op_class=self._constraints.op_class)

    def shared(self, input: Quantization | None, result: Quantization | None) -> Shared:
        kernels = self.family.kernels(self.config)
        whole = _ahead.Load(self.launcher, self.index, self.cache)(kernels)
        launcher = whole.for_rows(self.problem.m, input, result, False)
        *earlier, last = self.launches()
        launches = [
            ListLaunch(f"{each.name}: {each.purpose}", each.source, capacity, each is last)
            for each, capacity in zip((*earlier, last), launcher.list_capacities(), strict=True)
        ]
        return Shared(launcher, tuple(launches), sum(each.bytes for each in kernels.stagings))

    def kernel(self) -> Kernel:
        family, config, launches = self.family, self.config, self.launches()
        main, choices = family.launch(config), keywords_of(self.choices)
        return Kernel(
            name=family.name,
            notes=(*self._reasons, *family.notes(config), *self._notes),
            launches=tuple(f"{each.name}: {each.purpose}" for each in launches),
            arch=family.chip.capability,
            **{name: choices[name] for name in _ATTRIBUTES},
            shared_bytes=main.shared_bytes,
            grid=(main.blocks, 1, 1),
            threads=main.threads,
            seconds=self.seconds,
            choices=choices,
            source=main.source,
            cache=self.cache,
        )

    def runner(self, input: Quantization | None, result: Quantization | None) -> Runner:
        load = _ahead.Load(self.launcher, self.index, self.cache)
        if not (self._is_rival or self.problem.gather):
            self._layer = _ahead.layer_of(self.problem, self.chip, self._constraints, load)
            if input:
                self._layer.compile_quantizers(input)
        whole = load(self.family.kernels(self.config))
        return whole.for_rows(self.problem.m, input, result, False).run

    def runner_for_rows(
        self, rows: int, input: Quantization | None, result: Quantization | None
    ) -> Runner:
        return self._layer.launcher(rows).for_rows(rows, input, result, True).run
