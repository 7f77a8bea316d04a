"""Times `linear` on the layers of public models, at every size of input, beside bfloat16."""

import collections
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F

from .._runtime.timing import Side, time_sides
from .._tensor.quantize import quantize
from ..gemm._functional import linear
from ..gemm._plan import Gemm
from .gemm import is_product
from .harness import Result, against, cold_copies, geometric_mean, require

DEVICES = ("cuda",)
# Each is the (N, K) of a weight.
LAYERS = {
    "Qwen2.5-0.5B up": (4864, 896),
    "Qwen2.5-0.5B down": (896, 4864),
    "Gemma-2-2B up": (9216, 2304),
    "Gemma-2-2B down": (2304, 9216),
    "Qwen2.5-7B up": (18944, 3584),
    "Llama-3-8B k": (1024, 4096),
    "Llama-3-8B q": (4096, 4096),
    "Llama-3-8B down": (4096, 14336),
    "gpt-oss q": (4096, 2880),
    "DeepSeek-V3 q_a": (1536, 7168),
    "DeepSeek-V3 shared down": (7168, 2048),
    "Llama-3-70B q": (8192, 8192),
    "Llama-3-70B up": (28672, 8192),
}
_EVERY_M = (1, 8, 32, 64, 256, 1024, 4096, 8192)
_BF16 = torch.bfloat16


class Work(NamedTuple):
    """An input scheme is quantized to in the call that is timed."""

    weights: str
    inputs: str | None = None
    arch: int | None = None

    def __str__(self) -> str:
        name = f"{self.inputs} by {self.weights}" if self.inputs else self.weights
        return f"{name}, arch={self.arch}" if self.arch else name

    def function(self) -> Callable[[torch.Tensor, torch.Tensor], torch.Tensor]:
        if self.arch is None:
            return lambda x, w: linear(x, w, in_scheme=self.inputs)
        plan = Gemm(_BF16, self.weights, _BF16, arch=self.arch)
        return lambda x, w: plan(x, w.t())


WORKS = (
    Work("int4:128:zp"),
    Work("nvfp4"),
    Work("e4m3:row", "e4m3:row"),
    Work("int8:row", "int8:row"),
    Work("int4:128", "int8:row"),
    Work("int4:128:zp", arch=80),
)


def run(device: str) -> Iterator[Result]:
    found: dict[tuple[Work, int], list[Result]] = collections.defaultdict(list)
    for name, shape in LAYERS.items():
        for work, m, ours, peer in _timed(torch.randn(shape, dtype=_BF16, device="cuda")):
            found[work, m].append(against(name, ours, "bfloat16", peer))
    for work in WORKS:
        for m in _EVERY_M:
            yield geometric_mean(f"{work}, M = {m}", found[work, m])
            worst = min(found[work, m], key=lambda each: each.ratio or 0)
            yield Result(
                f"  worst: {worst.work}", worst.ratio, worst.peer, worst.seconds, worst.peer_seconds
            )


def _timed(weight: torch.Tensor) -> Iterator[tuple[Work, int, float, float]]:
    copies = cold_copies(weight.numel() // 2)
    plain = [weight.clone() for _ in range(copies)]
    packed = {x.weights: [quantize(weight, x.weights) for _ in range(copies)] for x in WORKS}
    for m in _EVERY_M:
        x = torch.randn(m, weight.shape[1], dtype=_BF16, device="cuda")
        sides = [_side(F.linear, x, plain)]
        for work in WORKS:
            sides.append(_side(work.function(), x, packed[work.weights]))
            read = quantize(x, work.inputs) if work.inputs else x
            y = sides[-1].call(0)
            assert isinstance(y, torch.Tensor)
            require(is_product(y, read, packed[work.weights][0], 2.0**-5), str(work))
        # Many rows push the weights out of the cache by themselves.
        peer, *ours = time_sides(sides, "cuda", copies if m <= 256 else min(copies, 8))
        yield from ((work, m, seconds, peer) for work, seconds in zip(WORKS, ours, strict=True))


def _side(
    function: Callable[[torch.Tensor, torch.Tensor], torch.Tensor],
    x: torch.Tensor,
    weights: Sequence[torch.Tensor],
) -> Side:
    return Side("", lambda index: function(x, weights[index]))
