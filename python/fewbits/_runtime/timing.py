"""Times several ways to do one piece of work, for tuning and for the commands."""

import contextlib
import dataclasses
import functools
import math
import statistics
import time
from collections.abc import Callable, Iterator, Sequence

import torch

from .progress import progress_bar

ROUNDS = 7
# A round is repeated up to this length, so that the clock's own cost does not show.
ROUND_SECONDS = {"cuda": 2e-3, "cpu": 20e-3}


@dataclasses.dataclass(frozen=True)
class Side:
    """One way to do the work. `call(i)` does it on the i-th copy of the inputs."""

    name: str
    call: Callable[[int], object]
    # Sides that do unequal work give its amount here, such as the bytes that must move.
    amount: float = 1.0


def time_sides(
    sides: Sequence[Side], device: str, copies: int = 1, progress: bool | None = False
) -> list[float]:
    """Returns each side's median seconds for a call."""
    return [statistics.median(times) for times in time_rounds(sides, device, copies, progress)]


def time_rounds(
    sides: Sequence[Side], device: str, copies: int = 1, progress: bool | None = False
) -> list[tuple[float, ...]]:
    """Returns each side's seconds for a call, in each round.

    The sides take turns, since clock rates drift under load. With the device "cuda" a graph
    replays the calls, which leaves the host's time out. With "cpu" the wall clock times them.
    """
    # The graphs never run at once, so their results can take the same memory.
    pool = torch.cuda.graph_pool_handle() if device == "cuda" else None
    timers, rounds = [], []
    with progress_bar(len(sides) * (1 + ROUNDS), "runs", "timing", progress) as bar:
        for side in sides:
            timers.append(_timer(side, copies, pool))
            bar.update()
        for _ in range(ROUNDS):
            rounds.append([timer() for timer in timers])
            bar.update(len(sides))
    return list(zip(*rounds, strict=True))


def _timer(side: Side, copies: int, pool: "torch.cuda._POOL_HANDLE | None") -> Callable[[], float]:
    """Warms a side up, and returns a function that times one round of it. A GPU has a pool."""

    def rotate() -> None:
        for index in range(copies):
            side.call(index)

    rotate()
    step, clock = rotate, _wall_seconds
    if pool is not None:
        # A graph leaves the host's launch time out. Each replay is long enough to hide its own.
        graph, turns = torch.cuda.CUDAGraph(), math.ceil(4 / copies)
        with _capturing(graph, pool):
            for _ in range(turns):
                rotate()
        step, clock, copies = graph.replay, _gpu_seconds, copies * turns
        step()
    repeats = math.ceil(ROUND_SECONDS["cpu" if pool is None else "cuda"] / clock(step, 1))
    return lambda: clock(step, repeats) / (repeats * copies)


@contextlib.contextmanager
def _capturing(graph: torch.cuda.CUDAGraph, pool: "torch.cuda._POOL_HANDLE") -> Iterator[None]:
    """Unlike torch.cuda.graph it collects no garbage, which takes longer than the timing does."""
    torch.cuda.synchronize()
    with torch.cuda.stream(_capture_stream(torch.cuda.current_device())):
        graph.capture_begin(pool)
        try:
            yield
        finally:
            graph.capture_end()


# Graphs share the memory of a pool only if one stream has captured them.
_capture_stream = functools.cache(torch.cuda.Stream)


def _wall_seconds(step: Callable[[], object], repeats: int) -> float:
    start = time.perf_counter()
    for _ in range(repeats):
        step()
    return time.perf_counter() - start


def _gpu_seconds(step: Callable[[], object], repeats: int) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    # This step is not timed. It is there so that the GPU is busy at the first event.
    step()
    start.record()
    for _ in range(repeats):
        step()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) / 1e3
