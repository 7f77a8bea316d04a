"""A traced function as plain data: the calls that it made, in order."""

import functools
from typing import NamedTuple

import torch

from .._formats import from_text, has_text


@has_text
class Ref(NamedTuple):
    """Names a value. The arguments are counted first, and then the results of the steps."""

    value: int


# A step's argument is a Ref, a constant, a slice as a Span, or a tuple of these.
Argument = Ref | bool | int | float | str | torch.dtype | tuple["Argument", ...] | None


@has_text
class Span(NamedTuple):
    start: int | None
    stop: int | None


@has_text
class Step(NamedTuple):
    owner: str  # This is where torch has the function: "torch", "functional", "method" and so on.
    name: str
    arguments: tuple[Argument, ...]
    keywords: tuple[tuple[str, Argument], ...] = ()


@has_text
class Graph(NamedTuple):
    argument_count: int
    steps: tuple[Step, ...]
    results: tuple[Ref, ...]
    returns_tuple: bool = False

    def __str__(self) -> str:
        def shown(x: object) -> str:
            return f"v{x.value}" if isinstance(x, Ref) else repr(x)

        lines = [
            f"v{index} = {step.name}("
            + ", ".join(
                [*map(shown, step.arguments), *(f"{k}={shown(x)}" for k, x in step.keywords)]
            )
            + ")"
            for index, step in enumerate(self.steps, self.argument_count)
        ]
        arguments = ", ".join(f"v{index}" for index in range(self.argument_count))
        return f"{arguments} -> {'; '.join([*lines, ', '.join(map(shown, self.results))])}"


@functools.lru_cache(maxsize=1024)
def graph_of(text: str) -> Graph:
    graph = from_text(text)
    if not isinstance(graph, Graph):
        raise ValueError(f"{text!r:.80} does not describe an expression")
    return graph


def resolved(argument: Argument, values: list[object]) -> object:
    """Puts the value of each Ref in its place."""
    if isinstance(argument, Ref):
        return values[argument.value]
    if isinstance(argument, Span):
        return slice(*argument)
    if isinstance(argument, tuple):
        return tuple(resolved(each, values) for each in argument)
    return argument
