"""How every suite measures: check first, then time the sides in turn on cold data."""

import dataclasses
import math
import statistics
import time
from collections.abc import Callable, Sequence

import torch

# Three times the largest last-level cache that we expect, on either kind of device.
COLD_BYTES = 192 << 20
ROUNDS = 7
# A round is repeated up to this length, so that the clock's own cost does not show.
ROUND_SECONDS = {"cuda": 2e-3, "cpu": 20e-3}


@dataclasses.dataclass(frozen=True)
class Side:
    """One way to do the work. `call(i)` does it on the i-th copy of the inputs."""

    name: str
    call: Callable[[int], object]
    # What it gets done, where the sides differ in that: the bytes that must move, say.
    amount: float = 1.0


@dataclasses.dataclass(frozen=True)
class Result:
    work: str
    ratio: float  # our speed over the peer's
    target: float | None = None
    peer: str = ""
    seconds: float | None = None
    peer_seconds: float | None = None


class WrongResult(RuntimeError):
    pass


def cold_copies(nbytes: int) -> int:
    """How many copies of inputs this large to rotate through, so that none is found in cache."""
    return math.ceil(COLD_BYTES / max(nbytes, 1))


def copy_sides(
    xs: Sequence[torch.Tensor], ys: Sequence[torch.Tensor], amount: float = 1.0
) -> list[Side]:
    """A copy's bandwidth. In a CUDA graph a large copy_ goes to the copy engine, at two thirds of
    what a kernel moves, so a kernel that negates stands beside it."""
    return [
        Side("copy_", lambda i: ys[i].copy_(xs[i]), amount),
        Side("neg", lambda i: torch.neg(xs[i], out=ys[i]), amount),
    ]


def require(is_right: object, work: str) -> None:
    if not is_right:
        raise WrongResult(f"{work} gave a wrong result, so it was not timed")


def compare(
    work: str,
    ours: Side,
    peers: Sequence[Side],
    *,
    device: str,
    check: Callable[[], object],
    target: float | None = None,
    copies: int = 1,
) -> Result:
    """Ours against the fastest of the peers. `check` says whether our result is right."""
    require(check(), work)
    own, *theirs = time_sides([ours, *peers], device, copies)
    peer, seconds = min(zip(peers, theirs, strict=True), key=lambda pair: pair[1] / pair[0].amount)
    ratio = (ours.amount / own) / (peer.amount / seconds)
    return Result(work, ratio, target, peer.name, own, seconds)


def geometric_mean(work: str, results: Sequence[Result], target: float | None) -> Result:
    ratio = statistics.geometric_mean(result.ratio for result in results)
    return Result(work, ratio, target, "geometric mean")


def within_limit(work: str, seconds: float, limit: float) -> Result:
    return Result(work, limit / seconds, 1.0, "the limit", seconds, limit)


def time_sides(sides: Sequence[Side], device: str, copies: int = 1) -> list[float]:
    """The median seconds a call of each side. They take turns, since clocks drift under load."""
    timers = [_timer(side, device, copies) for side in sides]
    rounds = [[timer() for timer in timers] for _ in range(ROUNDS)]
    return [statistics.median(times) for times in zip(*rounds, strict=True)]


def _timer(side: Side, device: str, copies: int) -> Callable[[], float]:
    def rotate() -> None:
        for index in range(copies):
            side.call(index)

    rotate()
    step, clock = rotate, _wall_seconds
    if device == "cuda":
        # A graph leaves the host's launch time out. Each replay is long enough to hide its own.
        graph, turns = torch.cuda.CUDAGraph(), math.ceil(4 / copies)
        with torch.cuda.graph(graph):
            for _ in range(turns):
                rotate()
        step, clock, copies = graph.replay, _gpu_seconds, copies * turns
        step()
    repeats = math.ceil(ROUND_SECONDS[device] / clock(step, 1))
    return lambda: clock(step, repeats) / (repeats * copies)


def _wall_seconds(step: Callable[[], object], repeats: int) -> float:
    start = time.perf_counter()
    for _ in range(repeats):
        step()
    return time.perf_counter() - start


def _gpu_seconds(step: Callable[[], object], repeats: int) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    # Untimed, so that the GPU is busy when the first event is recorded.
    step()
    start.record()
    for _ in range(repeats):
        step()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) / 1e3
