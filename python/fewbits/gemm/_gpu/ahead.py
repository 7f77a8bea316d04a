"""Has a layer's kernels for every size of input compiled side by side, at its first call."""

from collections.abc import Iterator

from ..._ops import Constraints, Problem, Refusal
from ..._runtime import compile_in_background, target_of
from .choice import choose
from .family import Chip, Family
from .source import formats_text

# A smaller product is likelier to be a test or a one-off than a layer.
_FEWEST_WEIGHTS = 2**19
_EVERY_M = (1, 8, 32, 64, 128, 512, 4096)

_layers: set[tuple[object, ...]] = set()


def compile_for_other_rows(problem: Problem, family: Family) -> None:
    is_layer = problem.n * problem.k >= _FEWEST_WEIGHTS and problem.b.values.element.codec
    if not is_layer or problem.gather or problem.accumulator or family.constraints.tile:
        return
    key = (problem.n, problem.k, family.chip, family.constraints, formats_text(problem))
    if key not in _layers:
        _layers.add(key)
        sources = sources_for_any_rows(problem, family.chip, family.constraints)
        compile_in_background(sources, target_of(family.chip.capability))


def sources_for_any_rows(problem: Problem, chip: Chip, constraints: Constraints) -> Iterator[str]:
    """Yields the sources of the whole ladder, or of the likeliest kernels where there is none."""
    for m in _EVERY_M:
        try:
            family, configs, _ = choose(_with_rows(problem, m), chip, constraints)
        except Refusal:
            continue
        rungs = {config._replace(split_k=1): config for config in configs}
        for config in rungs.values() if family.ladder() else configs[:1]:
            kernels = family.kernels(config)
            yield from (each.launch.source for each in kernels.stagings)
            yield from (each.source for each in kernels.launches)


def _with_rows(problem: Problem, m: int) -> Problem:
    """The strides stay as they are, since the result only names kernels."""
    a, d = (x._replace(shape=(*x.shape[:3], m, x.shape[-1])) for x in (problem.a, problem.d))
    siblings = tuple(_with_rows(each, m) for each in problem.siblings)
    return problem._replace(m=m, a=a, d=d, siblings=siblings)
