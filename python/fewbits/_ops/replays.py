"""Runs a compiled graph's product again with no Python around its launches, where it needs none.

The second call of a kind is recorded. If its launches read only the operator's tensors and each
other's results, and those are the operator's results, then no step lay between them. A step that
writes into a launch's result says so itself.
"""

import functools
from collections.abc import Callable, Hashable
from typing import Any

import torch

from .._native.gemm_call import Replay
from .._runtime import allocator
from . import cache
from .call import IN_SCALES, OUT_SCALES, Call, buffers_of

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
            cache.keep(key, replay or as_it_is, ())
            return results

        cache.keep(key, record, ())
        return cache.Entry(as_it_is, ())

    return run


def _replay_of(launches: list[Any], inputs: Tensors, results: Tensors) -> Operator | None:
    # Python checks the offsets.
    if any(each is None or each[1].offsets is not None for each in launches):
        return None
    ds = [y for _, _, d in launches for y in (d if isinstance(d, tuple) else (d,))]
    written = [each for y in ds for each in buffers_of(y).present()]
    places = {id(y): place for place, y in enumerate(written, len(inputs))}
    scales = _places_of_scales([call for _, call, _ in launches], inputs)
    if scales is None or not all(id(y) in places for y in results):
        return None
    allocators = [allocator(y.shape, y.stride(), y.dtype, y.device) for y in written]
    outputs = [places[id(y)] for y in results]
    if (replay := Replay.of(launches, [*inputs, *written], allocators, outputs)) is None:
        return None
    if not scales:
        return functools.partial(replay.run, _BLANK)
    return lambda own: replay.run(_BLANK._replace(**{k: own[i] for k, i in scales}), own)


def _places_of_scales(calls: list[Call], inputs: Tensors) -> list[tuple[str, int]] | None:
    """Finds each given scale among the inputs. Returns None if Python has read or changed one."""
    given = [
        (name, scale)
        for call in calls
        for name in (*IN_SCALES, *OUT_SCALES)
        if (scale := getattr(call, name)) is not None
    ]
    if given and len(calls) > 1:
        return None
    places = {x.data_ptr(): i for i, x in enumerate(inputs) if x.is_cuda and x.numel() == 1}
    if not all(isinstance(x, torch.Tensor) and x.data_ptr() in places for _, x in given):
        return None
    return [(name, places[x.data_ptr()]) for name, x in given]
