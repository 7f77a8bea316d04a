"""Times a problem's configurations on the GPU, and keeps the winner in the disk store."""

import concurrent.futures
import json
import os
import statistics
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..._native import runtime
from ..._runtime import __version__, compile_kernel, store, target_of
from .choice import Choice, fault_of, rivals
from .family import Config, Family, Finish
from .source import formats_text

_RECORD_VERSION = "tuned gemm 5"
_ROUNDS = 9


class Records:
    """Holds the winners. Those that are stored serve other processes too."""

    def __init__(self, is_stored: bool) -> None:
        self._is_stored = is_stored
        self._own: dict[bytes, bytes] = {}

    def read(self, key: bytes) -> bytes | None:
        return self._own.get(key) or (store.read(key) if self._is_stored else None)

    def write(self, key: bytes, record: bytes) -> None:
        self._own[key] = record
        if self._is_stored:
            store.write(key, record)


records = Records(is_stored=True)


def winner(family: Family) -> Config | None:
    """Returns the configuration that tuning chose, if the family still takes it."""
    if (record := records.read(_key(family))) is None:
        return None
    found = Config(**json.loads(record))
    lists: dict[str, Any] = {name: tuple(getattr(found, name)) for name in ("tile", "cluster")}
    found = found._replace(**lists, finish=Finish(found.finish))
    return None if fault_of(family, found) else found


def best(choice: Choice) -> Config:
    return winner(choice.family) or choice.configs[0]


def tune(
    choice: Choice,
    device: torch.device,
    runner_of: Callable[[Config], Callable[[], None]],
    most: int,
) -> None:
    """Times the `most` likeliest configurations, and records the fastest for `winner`."""
    configs = list(dict.fromkeys([choice.configs[0], *rivals(choice.family)]))[:most]
    target = target_of(runtime.gpu(device.index).capability)
    sources = {
        launch.source for config in configs for launch in choice.family.kernels(config).launches
    }
    with concurrent.futures.ThreadPoolExecutor(min(os.cpu_count() or 1, 8)) as pool:
        # This only fills the disk store, from which the launches then load.
        list(pool.map(lambda source: compile_kernel(source, target), sources))
    with torch.cuda.device(device):
        times = _milliseconds([runner_of(config) for config in configs], device)
    records.write(_key(choice.family), _record(configs[times.index(min(times))]))


def _milliseconds(runners: Sequence[Callable[[], None]], device: torch.device) -> list[float]:
    """Returns each runner's median time with a cold L2.

    The runners alternate, because a card slows down under load.
    """
    cache_bytes = torch.cuda.get_device_properties(device).L2_cache_size
    filler = torch.zeros(cache_bytes, dtype=torch.int32, device=device)
    events: list[list[tuple[torch.cuda.Event, torch.cuda.Event]]] = [[] for _ in runners]
    for _ in range(1 + _ROUNDS):
        for run, pairs in zip(runners, events, strict=True):
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            # Reading leaves L2 clean, and lasts long enough to hide the launch that follows.
            filler.max()
            start.record()
            run()
            end.record()
            pairs.append((start, end))
    torch.cuda.synchronize()
    return [statistics.median(a.elapsed_time(b) for a, b in pairs[1:]) for pairs in events]


def _record(config: Config) -> bytes:
    return json.dumps(config._asdict()).encode()


def _key(family: Family) -> bytes:
    problem = family.problem
    # A plan and a plain function share a record when they have the same family and choices.
    constraints = family.constraints._replace(
        op_class=None, parallel=bool(family.constraints.parallel)
    )
    described = (
        family.name,
        family.chip,
        constraints,
        (problem.m, family.widths, problem.k, problem.batch_shape),
    )
    return store.key_of(_RECORD_VERSION, __version__, repr(described), formats_text(problem))
