"""Runs a graph by torch's own operators, for derivatives and for devices that have no kernels."""

from collections.abc import Sequence
from typing import Any

import torch

from .._formats import changed, scheme as parse
from .._runtime import constant_when_traced, record_call
from .graph import Graph, Step, graph_of, resolved
from .lowering import lowered
from .reductions import REPLAYED_NORMS
from .tracing import OWNERS


@constant_when_traced
def fusable_graph(text: str) -> Graph:
    """Refuses any function that an expression may not call."""
    lowered(text)
    return graph_of(text)


def replay(text: str, arguments: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Returns the results. The arguments must be floats of one type, or truth values."""
    graph = fusable_graph(text)
    values: list[Any] = list(arguments)
    for step in graph.steps:
        values.append(run_step(step, values))
    return [values[each.value] for each in graph.results]


def run_step(step: Step, values: list[Any]) -> Any:
    given = [resolved(each, values) for each in step.arguments]
    if step.owner == "method":
        function = getattr(given.pop(0), step.name)
    elif step.owner == "builtin":
        function = getattr if step.name == "getattr" else fake_quantize
    else:
        function = REPLAYED_NORMS.get(step.name) or getattr(OWNERS[step.owner], step.name)
    return function(*given, **{key: resolved(x, values) for key, x in step.keywords})


def fake_quantize(x: Any, scheme: str, **options: Any) -> torch.Tensor:
    """Calls our operator. Unlike in fewbits.fake_quantize, a scale and a zero point broadcast."""
    if isinstance(x, torch.fx.Proxy):
        return record_call(fake_quantize, x, scheme, **options)
    given = {
        name: value if isinstance(value, torch.Tensor) else x.new_full((), value)
        for name in ("scale", "zero_point")
        if (value := options.pop(name, None)) is not None
    }
    if not given:
        return torch.ops.fewbits.fake_quantize(x, scheme, **options)
    x, *spread = torch.broadcast_tensors(x, *given.values())
    each_its_own = str(changed(parse(scheme), block=1, along=-1))
    given = {name: each.flatten().float() for name, each in zip(given, spread, strict=True)}
    return torch.ops.fewbits.fake_quantize(x.flatten(), each_its_own, **given, **options).view(
        x.shape
    )
