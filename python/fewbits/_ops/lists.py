"""Runs a list of products. On a GPU, those that can take the same kernel share a launch.

One entry of a middling size chooses that kernel, as if it had only its share of the GPU. The
others are then planned with its choices.
"""

import copy
import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import TypeVar

import torch
from torch._C import DisableTorchFunction

from .._native.gemm_call import signature
from .._runtime import is_compiling, is_intercepted
from . import cache
from .apart import plan
from .arguments import checked, is_lazy
from .call import Call, Results
from .constraints import Refusal
from .front_end import multiply
from .kernel import Kernel
from .planning import Listed, Planned
from .product import ListLaunch, Product, Request
from .results import outlines_of

Found = TypeVar("Found")
PreparedList = Callable[[Sequence[Call]], list[Results]]

# The copies of operands that one launch waits for take at most this much memory.
_SCRATCH_BYTES = 64 << 20
# So long a K is better cut into slices, which a list has no room for.
_DEEP, _DEEPER_BY = 8192, 16


def multiply_list(requests: Sequence[Request]) -> list[Results]:
    """The requests differ only in their calls, and no call writes what another reads."""
    if len(requests) > 1 and not (is_compiling() or is_intercepted()):
        product = requests[0][0].configured(**requests[0][2])
        calls = [call for _, call, _ in requests]
        if key := _key(product, calls):
            if (entry := cache.plans.get(key)) is None:
                run = PlannedList(product, calls).prepared()
                entry = cache.keep(key, run, (product, *map(cache.packings, calls)))
            return entry.run(calls)
    return [_for_entry(index, multiply, *each) for index, each in enumerate(requests)]


def _for_entry(index: int, function: Callable[..., Found], *arguments: object) -> Found:
    """Calls the function, and has any error say which entry of the list is at fault."""
    try:
        return function(*arguments)
    except (TypeError, ValueError) as error:
        error.args = (f"{getattr(error, 'cause', error)} (in entry {index} of the list)",)
        if isinstance(error, Refusal):
            (error.cause,) = error.args
        raise


def _key(product: Product, calls: Sequence[Call]) -> bytes | None:
    """Returns None if a call needs more than its kernels, as one with a gradient does."""
    with DisableTorchFunction():
        keys = [signature(product, each) for each in calls]
    return None if None in keys else b"list" + b"".join(filter(None, keys))


class PlannedList:
    """Has the methods of `Planned`, for a list of calls. It keeps them, unlike what it prepares."""

    def __init__(self, product: Product, calls: Sequence[Call]) -> None:
        self.product = product
        self.calls = [_for_entry(i, _checked, product, each) for i, each in enumerate(calls)]
        self.model: Planned | None = None
        # The kernels get each call as it was given, so its checks must have changed nothing.
        is_ready = (key := _key(product, calls)) and key == _key(product, self.calls)
        sharing = sorted(filter(_may_share, self.calls), key=_work)
        if is_ready and len({each.a.device for each in self.calls}) == 1 < len(sharing):
            shared = product.configured(list_length=1 << (len(sharing) - 1).bit_length())
            self.model = _planned_in_list(shared, sharing[len(sharing) // 2])
        self.implementation = self.model.implementation if self.model else None

    @functools.cached_property
    def _entries(self) -> list[Listed | None]:
        """Has None for each call that runs alone."""
        if self.implementation is None:
            return [None] * len(self.calls)
        product = self.product.configured(list_length=1, choices=self.implementation.list_choices)
        return [_listed(product, each) if _may_share(each) else None for each in self.calls]

    def _runs(self) -> list[list[tuple[int, Listed]]]:
        """Returns the calls that share launches. The deepest go first, so that none ends late."""
        pairs = [(index, each) for index, each in enumerate(self._entries) if each]
        runs: list[list[tuple[int, Listed]]] = []
        room = -1
        for index, each in sorted(pairs, key=lambda pair: -self.calls[pair[0]].a.shape[-1]):
            if each.shared.scratch_bytes > room:
                runs.append([])
                room = _SCRATCH_BYTES
            runs[-1].append((index, each))
            room -= each.shared.scratch_bytes
        return runs

    def kernel(self) -> Kernel:
        """Describes the kernel that the first of the shared launches runs."""
        alone = [
            plan(self.product, call, call.a.device).kernel()
            for call, entry in zip(self.calls, self._entries, strict=True)
            if entry is None
        ]
        steps = [step for each in alone for step in each.launches]
        if not (self.model and (runs := self._runs())):
            return dataclasses.replace(alone[0], launches=tuple(steps))
        for run in runs:
            steps += _launches([each for _, each in run])
        first, chosen = runs[0][0][1].planned.kernel(), self.model.kernel()
        assert first.grid is not None
        kernels = [each.planned.kernel() for _, each in runs[0]]
        widths = [each.grid[0] for each in kernels if each.grid and each.source == first.source]
        widths = widths[: runs[0][0][1].shared.launches[-1].capacity]
        return dataclasses.replace(
            first,
            notes=chosen.notes,
            launches=tuple(steps),
            grid=(max(widths), len(widths), 1),
            seconds=chosen.seconds,
            exporter=_refuse_export,
        )

    def rivals(self) -> list["PlannedList"]:
        twins = []
        for model in self.model.rivals() if self.model else ():
            twins.append(twin := copy.copy(self))
            twin.model, twin.implementation = model, model.implementation
            vars(twin).pop("_entries", None)
        return twins or [self]

    def sources(self) -> list[str]:
        entries = filter(None, self._entries)
        return [launch.source for each in entries for launch in each.shared.launches]

    def alone(self) -> list[Call]:
        return [call for call, entry in zip(self.calls, self._entries, strict=True) if not entry]

    def prepared(self) -> PreparedList:
        product, runs = self.product, self._runs()
        alone = [index for index, each in enumerate(self._entries) if each is None]

        def run(calls: Sequence[Call]) -> list[Results]:
            results = {i: _for_entry(i, multiply, product, calls[i]) for i in alone}
            for pairs in runs:
                ready = [each.ready(calls[index]) for index, each in pairs]
                written = [each.start(calls[index]) for index, each in pairs]
                launchers = [each.shared.launcher for _, each in pairs]
                launchers[0].run_list(launchers, ready, written)
                for (index, each), d in zip(pairs, written, strict=True):
                    results[index] = each.finish(d, calls[index]) if each.finish else d
            return [results[index] for index in range(len(calls))]

        return run


def _checked(product: Product, call: Call) -> Call:
    """Checks the operands' shapes too, which planning would do for no entry in particular."""
    outlines_of(product, call := checked(product, call))
    return call


def _may_share(call: Call) -> bool:
    a, b = call.a.shape, call.b.shape
    is_deep = a[-1] >= max(_DEEP, _DEEPER_BY * max(math.prod(a[:-1]), b[-1]))
    return bool(_work(call)) and len(b) == 2 and not (is_deep or is_lazy(call.out))


def _work(call: Call) -> int:
    return math.prod(call.a.shape) * call.b.shape[-1]


def _planned_in_list(product: Product, call: Call) -> Planned | None:
    try:
        with torch.no_grad():
            found = plan(product, call, call.a.device)
    except Refusal:
        return None
    if isinstance(found, Planned) and found.implementation and found.implementation.list_choices:
        return found
    return None


def _listed(product: Product, call: Call) -> Listed | None:
    """Entries are kept one by one, so that a new list of known sizes is planned quickly."""
    with DisableTorchFunction():
        key = signature(product, call)
    if key is None:
        return None
    if (entry := cache.plans.get(key)) is None:
        found = _planned_in_list(product, call)
        listed = found and found.listed()
        entry = cache.keep(key, lambda: listed, (product, cache.packings(call)))
    return entry.run()


def _launches(entries: Sequence[Listed]) -> list[str]:
    """Lists what one run launches, as gemm::List orders it."""
    before, after = [], []
    counts: dict[ListLaunch, int] = {}
    for each in entries:
        before += each.planned.launches_before(on_gpu=True)
        after += each.planned.launches_after(on_gpu=True)
        for launch in each.shared.launches:
            counts[launch] = counts.get(launch, 0) + 1
    shared = [
        f"{launch.text}, for {min(launch.capacity, count - first)} of the list's entries"
        for launch, count in sorted(counts.items(), key=lambda pair: pair[0].is_last)
        for first in range(0, count, launch.capacity)
    ]
    return [*before, *shared, *after]


def _refuse_export(*_: object) -> None:
    raise ValueError("export: a list's kernel cannot be exported: ask for that of one entry")
