"""Plans a kernel for traced sizes, and finds the range of sizes in which those formulas hold.

The planner is the judge of that range. At each size that is tried, it must write the same kernels
for the same choices, and launch them with the numbers that the formulas give.
"""

import random
from collections.abc import Iterable
from typing import NamedTuple

from ..._ops import LARGEST_EXTENT, Constraints, Planned, Problem, planned
from ..._quant import round_up
from .._gpu.choice import CHIPS, Choice, search
from .._gpu.family import Chip, Kernels
from .._gpu.ranges import to_end_of_range
from .._gpu.sizes import Limits, Size, is_below, value_of
from .launches import launches_text
from .sizing import Sizes, Sizing

# A size is tried this many units above its own, to meet any condition that comes round in turn.
_OFFSETS = (1, 2, 3, 5, 9, 17, 33, 65, 129, 257)
_JOINT_TRIALS = 16


class Range(NamedTuple):
    least: int
    most: int
    multiple: int = 1


class Launches(NamedTuple):
    problem: Problem  # This has the caller's operands, where that of `kernels` has their copies.
    kernels: Kernels

    @property
    def sources(self) -> list[str]:
        stagings = [each.launch for each in self.kernels.stagings]
        return [each.source for each in (*stagings, *self.kernels.launches)]


class Traced:
    """`constraints` fix every choice of the kernel, and `source` is what they must give.

    Attributes:
        sizes: the traced arguments of the launcher.
        launches: what it launches, in terms of those.
        sources: the kernels' sources.
        limits, ranges: what the arguments must keep to, together and each alone.
    """

    def __init__(self, sizing: Sizing, chip: Chip, constraints: Constraints, source: str) -> None:
        self._sizing, self._chip, self._constraints = sizing, chip, constraints
        self._own = own = sizing.sizes
        problem = self._problem_at(own)
        # The plan's kernel serves a range of M, and so every M below that range too.
        has_free_rows = problem.has_free_rows and own.get("m") == problem.m
        if has_free_rows:
            own["m"] = to_end_of_range(problem).m
        self.limits: Limits = []
        self.sizes = {name: Size.named(name, value, self.limits) for name, value in own.items()}
        problem = sizing.problem_at(problem, self.sizes)
        for extent in problem[:3]:
            is_below(extent, LARGEST_EXTENT + 1)
        self.launches = self._launches_of(problem)
        self.sources = self._launches_of(self._problem_at(own)).sources
        if source not in self.sources or not self._holds(own):
            raise ValueError(
                "export: the launcher takes packed tensors that start at multiples of 16 bytes, "
                "and this kernel is for others: ask for the kernel of a size, or of packed tensors"
            )
        self.ranges = {name: self._range_of(name) for name in own}
        self._hold_together()
        if has_free_rows:
            self.ranges["m"] = Range(1, self.ranges["m"].most)

    def _problem_at(self, sizes: Sizes) -> Problem:
        # Stand-ins are planned for a common card. Only their problem is kept.
        arch = self._chip.capability if self._chip.capability in CHIPS else min(CHIPS)
        choices = self._constraints._replace(arch=arch, stream_blocks=None)
        request = self._sizing.product, self._sizing.call_at(sizes), {"choices": choices}
        found, _ = planned(request, has_stand_ins=True)
        if not isinstance(found, Planned):
            raise ValueError("export: each weight has a launch of its own: export them one by one")
        if steps := found.steps_around():
            raise ValueError(
                f"export: only the product's own kernels can be exported, but {steps[0]}: export "
                "a product that has no such step"
            )
        assert found.lowering.problem is not None
        return found.lowering.problem

    def _launches_of(self, problem: Problem) -> Launches:
        found = search(problem, self._chip, self._constraints)
        if not isinstance(found, Choice):
            raise ValueError(f"export: {found}")
        found.family.keep_m_and_n_whole()
        return Launches(problem, found.family.kernels(found.configs[0]))

    def _holds(self, sizes: Sizes) -> bool:
        try:
            real = self._launches_of(self._problem_at(sizes))
        except (ValueError, RuntimeError):
            return False
        return real.sources == self.sources and launches_text(*real) == launches_text(
            *self.launches, lambda size: str(value_of(size, sizes))
        )

    def _range_of(self, name: str) -> Range:
        own = most = least = self._own[name]

        def holds(values: Iterable[int]) -> bool:
            return all(self._holds(self._own | {name: each}) for each in values)

        while 2 * most <= LARGEST_EXTENT and holds([2 * most]):
            most *= 2
        units = [1 << power for power in range(own.bit_length()) if own % (1 << power) == 0]
        for unit in units if most > own else ():
            if holds(x for offset in _OFFSETS if (x := own + unit * offset) <= most):
                break
        else:
            return Range(own, own)
        below = {round_up(own >> power, unit) for power in range(own.bit_length())}
        below |= {x for each in _OFFSETS for x in (own - unit * each, unit * each) if 0 < x < own}
        for each in sorted(below, reverse=True):
            if not holds([each]):
                break
            least = each
        return Range(least, most, unit)

    def _hold_together(self) -> None:
        """Fixes one size after another, until random sizes within the ranges all pass."""
        generator = random.Random(0)

        def drawn(name: str) -> int:
            least, most, unit = self.ranges[name]
            return generator.randrange(least, min(most, 2 * self._own[name]) + 1, unit)

        for name in reversed(self._own):
            trials = [{each: drawn(each) for each in self._own} for _ in range(_JOINT_TRIALS)]
            if all(self._holds(each) for each in trials if self._is_within_limits(each)):
                return
            self.ranges[name] = Range(self._own[name], self._own[name])

    def _is_within_limits(self, sizes: Sizes) -> bool:
        return all(value_of(size, sizes) < limit for size, limit in self.limits)
