"""Times the kernels that could run a call, and keeps the winner."""

import math

import torch

from .._native import runtime
from .._ops import Call, Planned, buffers_of, spare_copy
from .._runtime import compile_all, target_of
from .._runtime.timing import Side, time_sides
from . import _ahead
from ._nvidia import OnNvidia

# The calls rotate through this many times the size of L2, unless that takes too many copies.
_CACHES, _MOST_COPIES = 3, 64


def tune(plan: Planned, call: Call, most: int, progress: bool | None) -> None:
    """Times whole calls, since a kernel may spare one its pass over the input."""
    own = plan.implementation
    if not isinstance(own, OnNvidia) or own.index < 0:
        return
    rivals = [
        (each, found)
        for each in plan.rivals()
        if isinstance(found := each.implementation, OnNvidia) and own.may_become(found)
    ][:most]
    sources = [launch.source for _, found in rivals for launch in found.launches()]
    target = target_of(runtime.gpu(own.index).capability)
    compile_all(sources, target, own.cache, progress)
    with torch.cuda.device(own.index):
        calls = _cold_calls(call, torch.cuda.get_device_properties(own.index).L2_cache_size)
        sides = [_side(each, calls) for each, _ in rivals]
        seconds = time_sides(sides, "cuda", len(calls), progress)
    own.remember([(found, time) for (_, found), time in zip(rivals, seconds, strict=True)])
    _ahead.forget_plans()


def _side(plan: Planned, calls: list[Call]) -> Side:
    run = plan.prepared()
    return Side("", lambda index: run(calls[index]))


def _cold_calls(call: Call, cache_bytes: int) -> list[Call]:
    """Returns the call with several copies of A and B. None of them writes the caller's `out`."""
    if call.out is not None:
        call = call._replace(out=spare_copy(call.out))
    read = {name: x for name, x in call.tensors() if name in ("a", "b") or "more_b." in name}
    size = sum(each.nbytes for x in read.values() for each in buffers_of(x).present())
    count = min(math.ceil(_CACHES * cache_bytes / max(size, 1)), _MOST_COPIES)
    return [call, *(call.changed({x: spare_copy(read[x]) for x in read}) for _ in range(count - 1))]
