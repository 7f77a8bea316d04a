"""Runs a compiled graph's product again with no Python around its launches, where it needs none.

The second call of a kind is recorded. If its launches read only the operator's tensors and each
other's results, and those are the operator's results, then no step lay between them.
"""

from collections.abc import Callable, Hashable
from typing import Any

import torch

from .._native.gemm_call import Replay
from .._runtime import allocator
from . import cache
from .call import IN_SCALES, OUT_SCALES, Call

Tensors = list[torch.Tensor]
Operator = Callable[..., Tensors]
_BLANK = Call(None, None)  # type: ignore[arg-type]


def replaying(real: Operator) -> Operator:
    """Returns what `call_directly` takes, for the function that runs `fewbits::_product`."""

    def run(key: Hashable, *arguments: Any) -> Tensors:
        return (cache.plans.get(key) or first(key, arguments)).run(arguments[2])

    def first(key: Hashable, arguments: tuple[Any, ...]) -> cache.Entry:
        text, forms, _, *numbers = arguments

        def as_it_is(tensors: Tensors) -> Tensors:
            return real(text, forms, tensors, *numbers)

        def record(tensors: Tensors) -> Tensors:
            results, launches = Replay.launches_of(lambda: as_it_is(tensors))
            replay = _replay_of(launches, tensors, results)
            cache.keep(key, replay.run if replay else as_it_is, ())
            return results

        cache.keep(key, record, ())
        return cache.Entry(as_it_is, ())

    return run


def _replay_of(launches: list[Any], inputs: Tensors, results: Tensors) -> Replay | None:
    written = [y for _, _, d in launches for y in (d if isinstance(d, tuple) else (d,))]
    places = {id(y): place for place, y in enumerate(written, len(inputs))}
    # Python checks offsets and given scales, and may clear a result that is grouped or quantized.
    has_steps = any(type(y) is not torch.Tensor for y in written) or any(
        getattr(call, name) is not None
        for _, call, _ in launches
        for name in ("offsets", *IN_SCALES, *OUT_SCALES)
    )
    # A GPU's host is spared by CUDA graphs, and no replay has been tried there.
    if has_steps or not all(id(y) in places and y.is_cpu for y in results):
        return None
    allocators = [allocator(y.shape, y.stride(), y.dtype, y.device) for y in written]
    outputs = [places[id(y)] for y in results]
    return Replay.of(launches, [*inputs, *written], allocators, outputs, _BLANK)
