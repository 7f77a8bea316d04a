"""Times a problem's configurations on the GPU, and keeps the winner in the disk store."""

import concurrent.futures
import json
import os
import statistics
from collections.abc import Callable, Sequence

import torch

from ... import _native
from ..._runtime import store
from ..._runtime.compiler import compile_kernel, target_of
from ..._runtime.version import __version__
from .choice import Choice
from .family import Config, Family
from .source import formats_text

_RECORD_VERSION = "tuned gemm 1"
_ROUNDS = 9

_winners: dict[bytes, bytes] = {}


def winner(choice: Choice) -> Config | None:
    """What tuning chose. A record counts only if it is among today's candidates."""
    key = _key(choice.family)
    record = _winners.get(key) or store.read(key)
    return next((each for each in choice.configs if record and _record(each) == record), None)


def tune(
    choice: Choice,
    device: torch.device,
    runner_of: Callable[[Config], Callable[[], None]],
    most: int,
) -> None:
    configs = choice.configs[:most]
    family = choice.family
    target = target_of(_native.runtime.gpu(device.index).capability)
    sources = {launch.source for config in configs for launch in family.launches(config)}
    with concurrent.futures.ThreadPoolExecutor(min(os.cpu_count() or 1, 8)) as pool:
        # This only fills the disk store, from which the launches then load.
        list(pool.map(lambda source: compile_kernel(source, target), sources))
    with torch.cuda.device(device):
        times = _milliseconds([runner_of(config) for config in configs], device)
    key = _key(family)
    _winners[key] = _record(configs[times.index(min(times))])
    store.write(key, _winners[key])


def _milliseconds(runners: Sequence[Callable[[], None]], device: torch.device) -> list[float]:
    """Medians, in interleaved rounds since a card slows down under load, and with a cold L2."""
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
    """Without fields that have their defaults, so that a new field outdates no record."""
    fields = config._asdict().items() - Config._field_defaults.items()
    return json.dumps(dict(item for item in config._asdict().items() if item in fields)).encode()


def _key(family: Family) -> bytes:
    problem = family.problem
    constraints = family.constraints._replace(
        op_class=None, parallel=bool(family.constraints.parallel)
    )
    sizes = (problem.m, problem.n, problem.k, problem.batch_shape)
    described = (family.name, family.chip, constraints, sizes)
    return store.key_of(_RECORD_VERSION, __version__, repr(described), formats_text(problem))
