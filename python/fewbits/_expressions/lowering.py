"""Turns a traced graph into a program."""

import functools

from . import reductions
from .definitions import DEFINITIONS
from .graph import Step, graph_of, resolved
from .program import Builder, Instruction, Op, Program, Value


@functools.lru_cache(maxsize=1024)
def lowered(text: str) -> Program:
    """Takes a graph's text. A ValueError names any operation that cannot be fused."""
    graph, builder = graph_of(text), Builder()
    values: list[object] = [
        builder.append(Instruction(Op.Argument, which=index))
        for index in range(graph.argument_count)
    ]
    for step in graph.steps:
        values.append(_lowered_step(step, values, builder))
    results = [values[each.value] for each in graph.results]
    tensors = [each for each in results if isinstance(each, Value)]
    if len(tensors) < len(results):
        raise ValueError("it returns something that is no tensor")
    return builder.program(graph.argument_count, tensors)


def _lowered_step(step: Step, values: list[object], builder: Builder) -> object:
    if step.name not in DEFINITIONS:
        raise ValueError(f"{step.name} cannot be fused")
    arguments = [resolved(each, values) for each in step.arguments]
    keywords = {name: resolved(each, values) for name, each in step.keywords}
    if arguments and isinstance(arguments[0], int | float):
        arguments[0] = builder.value(arguments[0])
    if (step.owner, step.name) == ("method", "where"):
        # The method's tensor is the function's second argument.
        keywords |= zip(("input", "condition", "other"), arguments, strict=False)
        arguments = []
    try:
        if arguments and isinstance(arguments[0], reductions.Shape) and step.name != "getitem":
            raise ValueError("only shape[-1] and shape[-1:] are known")
        result = DEFINITIONS[step.name](*arguments, **keywords)
        is_elementwise = arguments and step.name not in reductions.ALONG_ROWS
        return reductions.widened(result, arguments[0]) if is_elementwise else result
    except (TypeError, ValueError) as error:
        cause = str(error).rpartition("() ")[2]
        raise ValueError(f"{step.name} cannot be fused as it is called: {cause}") from None
