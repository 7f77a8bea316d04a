"""Times the kernels that could run a call, and keeps the winner."""

import math
from collections.abc import Sequence

import torch

from .._native import runtime
from .._ops import Call, Kernel, Planned, PlannedList, buffers_of, role_of, spare_copy
from .._runtime import compile_all, target_of
from .._runtime.timing import Side, time_sides
from . import _ahead
from ._nvidia import OnNvidia

# The calls rotate through this many times the size of L2, unless that takes too many copies.
_CACHES, _MOST_COPIES = 3, 64


def tune(
    plan: Planned | PlannedList, calls: Sequence[Call], most: int, progress: bool | None
) -> None:
    """Times whole calls, since a kernel may spare one its pass over the input."""
    own = plan.implementation
    if not isinstance(own, OnNvidia) or own.index < 0:
        return
    rivals: list[tuple[Planned | PlannedList, OnNvidia]] = []
    seen = set[Kernel]()
    for each in plan.rivals():
        found = each.implementation
        if len(rivals) < most and isinstance(found, OnNvidia) and own.may_become(found):
            # Some choices make no difference at some sizes.
            if (kernel := found.kernel()) not in seen:
                rivals.append((each, found))
            seen.add(kernel)
    sources = [source for each, _ in rivals for source in each.sources()]
    target = target_of(runtime.gpu(own.index).capability)
    compile_all(sources, target, own.cache, progress)
    with torch.cuda.device(own.index):
        copies = _cold_copies(calls, torch.cuda.get_device_properties(own.index).L2_cache_size)
        sides = [_side(each, copies) for each, _ in rivals]
        seconds = time_sides(sides, "cuda", len(copies), progress)
    own.remember([(found, time) for (_, found), time in zip(rivals, seconds, strict=True)])
    _ahead.forget_plans()


def _side(plan: Planned | PlannedList, copies: list[list[Call]]) -> Side:
    if isinstance(plan, PlannedList):
        run_list = plan.prepared()
        return Side("", lambda index: run_list(copies[index]))
    run = plan.prepared()
    return Side("", lambda index: run(copies[index][0]))


def _cold_copies(calls: Sequence[Call], cache_bytes: int) -> list[list[Call]]:
    """Returns the calls with several copies of A and B. None writes the caller's `out`."""
    calls = [x if x.out is None else x._replace(out=spare_copy(x.out)) for x in calls]
    buffers = [buffers_of(x).present() for call in calls for x in _factors(call).values()]
    size = sum(each.nbytes for present in buffers for each in present)
    count = min(math.ceil(_CACHES * cache_bytes / max(size, 1)), _MOST_COPIES)

    def copied(call: Call) -> Call:
        return call.changed({name: spare_copy(x) for name, x in _factors(call).items()})

    return [calls, *([copied(each) for each in calls] for _ in range(count - 1))]


def _factors(call: Call) -> dict[str, torch.Tensor]:
    return {name: x for name, x in call.tensors() if role_of(name) in ("a", "b")}
