"""The method of every suite: check the result first, then time the sides in turn on cold data."""

import copy
import dataclasses
import itertools
import math
import statistics
from collections.abc import Callable, Sequence
from typing import TypeVar

import torch

from .._runtime.timing import Side, time_sides

# This is three times the largest last-level cache that we expect, on either kind of device.
COLD_BYTES = 192 << 20
Copy = TypeVar("Copy")


@dataclasses.dataclass(frozen=True)
class Result:
    """One row of the table.

    Attributes:
        work: what was measured.
        ratio: our speed over the peer's, so that more than 1 is a lead. None if there is no peer.
        peer: the name of what we are compared with.
        seconds, peer_seconds: the time of one call on each side.
    """

    work: str
    ratio: float | None = None
    peer: str = ""
    seconds: float | None = None
    peer_seconds: float | None = None


class WrongResult(RuntimeError):
    """A kernel gave a wrong result, so its speed means nothing."""


def cold_copies(nbytes: int) -> int:
    """Returns how many copies of an input to rotate through, so that none is found in cache."""
    return math.ceil(COLD_BYTES / max(nbytes, 1))


def cold_clones(weight: torch.Tensor) -> list[torch.Tensor]:
    return [copy.deepcopy(weight) for _ in range(cold_copies(weight.nbytes))]


def in_turn(call: Callable[[Copy], object], copies: Sequence[Copy]) -> Callable[[int], object]:
    """Gives each call the next copy, since on a CPU a turn through them all outlasts a round."""
    turns = itertools.cycle(copies)
    return lambda _: call(next(turns))


def copy_sides(
    xs: Sequence[torch.Tensor], ys: Sequence[torch.Tensor], amount: float = 1.0
) -> list[Side]:
    """Returns the peers that measure the bandwidth of a copy.

    In a CUDA graph a large `copy_` goes to the GPU's DMA engine, which moves two thirds of what a
    kernel does. So a kernel that negates is timed too.
    """
    return [
        Side("copy_", lambda i: ys[i].copy_(xs[i]), amount),
        Side("neg", lambda i: torch.neg(xs[i], out=ys[i]), amount),
    ]


def step_side(name: str, step: Callable[[], object], device: str) -> Side:
    """The wall clock times a step, since a training loop replays no CUDA graph."""

    def call(_: int) -> None:
        step()
        if device == "cuda":
            torch.cuda.synchronize()

    return Side(name, call)


def require(is_right: bool, work: str) -> None:
    if not is_right:
        raise WrongResult(f"{work} gave a wrong result, so it was not timed")


def compare(
    work: str,
    ours: Side,
    peers: Sequence[Side],
    *,
    device: str,
    check: Callable[[], bool],
    copies: int = 1,
) -> Result:
    """Times our side against the fastest of the peers, once `check` says that it is right."""
    require(check(), work)
    own, *theirs = time_sides([ours, *peers], device, copies)
    peer, seconds = min(zip(peers, theirs, strict=True), key=lambda pair: pair[1] / pair[0].amount)
    ratio = (ours.amount / own) / (peer.amount / seconds)
    return Result(work, ratio, peer.name, own, seconds)


def against(work: str, seconds: float, peer: str, peer_seconds: float) -> Result:
    """Returns the row for two sides that do the same work."""
    return Result(work, peer_seconds / seconds, peer, seconds, peer_seconds)


def geometric_mean(work: str, results: Sequence[Result]) -> Result:
    ratios = [result.ratio for result in results if result.ratio is not None]
    return Result(work, statistics.geometric_mean(ratios), "geometric mean")
