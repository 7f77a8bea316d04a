"""Carries an interval through an epilogue, step by step, by torch's operators in float64."""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from ..._expressions import BITWISE, Graph, Ref, Step, run_step

# A function of ours is off by at most this share of its result, and as much of a small argument.
_STEP_ERROR, _POWER_ERROR = 2.0**-20, 2.0**-16
_FLOAT32_MAX = torch.finfo(torch.float32).max


class Interval(NamedTuple):
    lowest: torch.Tensor
    highest: torch.Tensor


def random_inputs(graph: Graph, shape: torch.Size, seed: int) -> list[torch.Tensor]:
    """Returns a whole tensor, a row, a column and a scalar in turn, for the arguments after y.

    They are positive, so that each may be a scale or a divisor.
    """
    shapes = itertools.cycle([shape, shape[-1:], (*shape[:-1], 1), ()])
    rng, masks = torch.Generator().manual_seed(seed), set(_masks(graph))
    drawn = {i: torch.rand(next(shapes), generator=rng) for i in range(1, graph.argument_count)}
    return [x < 0.5 if Ref(index) in masks else 0.5 + 1.5 * x for index, x in drawn.items()]


def _masks(graph: Graph) -> Iterator[object]:
    for step in graph.steps:
        if step.name.startswith(BITWISE):
            yield from step.arguments
        elif step.name in ("where", "masked_fill"):
            yield from step.arguments[step.owner == "method" or step.name != "where" :][:1]
        yield from (x for name, x in step.keywords if name in ("condition", "mask"))


def through(graph: Graph, y: Interval, inputs: list[torch.Tensor]) -> list[Interval]:
    """Returns an interval for each result. It is NaN where anything may come, as near a pole."""
    exact = [x.double() if x.is_floating_point() else x for x in inputs]
    values: list[Any] = [y, *(Interval(x, x) for x in exact)]
    for step in graph.steps:
        values.append(_after(step, values))
    ends = [values[each.value] for each in graph.results]
    return [Interval(*(x.double().expand_as(y.lowest) for x in each)) for each in ends]


def _after(step: Step, values: list[Any]) -> object:
    given = (*step.arguments, *(x for _, x in step.keywords))
    read = {x.value for x in given if isinstance(x, Ref) and isinstance(values[x.value], Interval)}
    points = {index: _points(values[index]) for index in sorted(read)}
    found = []
    for chosen in itertools.product(*points.values()):
        at = dict(zip(points, chosen, strict=True))
        found.append(run_step(step, [at.get(i, x) for i, x in enumerate(values)]))
    if not isinstance(found[0], torch.Tensor):
        return found[0]
    every = torch.stack(found)
    if every.dtype is torch.bool:
        is_open = sum(x[0].isnan() for x in points.values()) > 0
        return Interval(every.all(0) & ~is_open, every.any(0) | is_open)
    every = every.double()
    lowest, highest = every.amin(0), every.amax(0)
    # Between its samples, a function that bends can pass them all, by less than their spread.
    middle = every[len(every) // 2]
    bend = (lowest + highest - 2 * middle).abs()
    size = every.abs().amax(0) + sum(x[1].double().abs().clamp(max=1) for x in points.values())
    error = bend + size * (_POWER_ERROR if "pow" in step.name else _STEP_ERROR)
    error = error.where(size < _FLOAT32_MAX, torch.nan)
    return Interval(lowest - error, highest + error)


def _points(x: Interval) -> list[torch.Tensor]:
    """Returns the ends, and between them the middle, or else 0, where poles and kinks are."""
    lowest, highest = x
    if lowest.dtype is torch.bool:
        return [lowest, lowest, highest]
    has_zero = (lowest < 0) & (highest > 0)
    return [lowest, ((lowest + highest) / 2).masked_fill(has_zero, 0), highest]
