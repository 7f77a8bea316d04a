"""Turns a traced graph into a program."""

import functools
from collections.abc import Collection, Sequence

import torch

from . import reductions
from .definitions import DEFINITIONS
from .graph import Graph, Ref, Step, graph_of, resolved
from .program import Builder, Instruction, Op, Program, Value

# The names of the steps that need truth values start with one of these.
BITWISE = ("and_", "or_", "xor", "invert", "bitwise_")


@functools.lru_cache(maxsize=1024)
def lowered(text: str) -> Program:
    """Takes a graph's text. A ValueError names any operation that cannot be fused."""
    graph, builder = graph_of(text), Builder()
    values = _values(graph, builder)
    results = [values[each.value] for each in graph.results]
    tensors = [each for each in results if isinstance(each, Value)]
    if len(tensors) < len(results):
        raise ValueError("it returns something that is no tensor")
    return builder.program(graph.argument_count, tensors)


def _values(graph: Graph, builder: Builder, truths: Collection[int] = ()) -> list[object]:
    values: list[object] = []
    for index in range(graph.argument_count):
        argument = builder.append(Instruction(Op.Argument, which=index))
        values.append(argument.as_truth() if index in truths else argument)
    for step in graph.steps:
        values.append(_lowered_step(step, values, builder))
    return values


def check_types(text: str, inputs: Sequence[object], name: str) -> None:
    """Refuses a function that would mean something else in torch, with these last arguments.

    A program takes every argument as a float32, whatever its dtype.
    """
    dtypes = [x.dtype if isinstance(x, torch.Tensor) else torch.float32 for x in inputs]
    if fault := _fault_with(text, tuple(dtypes)):
        raise ValueError(f"{name}: {fault}")


@functools.lru_cache(maxsize=1024)
def _fault_with(text: str, dtypes: tuple[torch.dtype, ...]) -> str | None:
    graph = graph_of(text)
    of_argument = dict(enumerate(dtypes, graph.argument_count - len(dtypes)))
    truths = [index for index, dtype in of_argument.items() if dtype is torch.bool]
    typed, plain = _values(graph, Builder(), truths), _values(graph, Builder())
    for index, step in enumerate(graph.steps, graph.argument_count):
        read = [x.value for x in step.arguments if isinstance(x, Ref)]
        if step.name.startswith(BITWISE) and not all(_is_truth(typed[i]) for i in read):
            return f"{step.name.strip('_')} works only on truth values, and not on numbers' bits"
        if step.name == "add" and _is_truth(typed[index]) != _is_truth(plain[index]):
            return "add cannot take inputs that are truth values; write `|`, or cast them to float"
        typing = read[-1:] if step.name in ("type_as", "to") and len(read) > 1 else []
        typing = read if step.arguments[1:] == ("dtype",) else typing
        if any(not of_argument.get(i, torch.float32).is_floating_point for i in typing):
            return "it takes the dtype of an input that holds no floats; name a dtype"
    return None


def _is_truth(x: object) -> bool:
    return isinstance(x, Value) and x.is_truth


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
