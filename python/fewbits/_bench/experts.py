"""Times the GPU's grouped products on a mixture of experts, beside torch's in bfloat16."""

import copy
import itertools
from collections.abc import Iterator

import torch

from .._runtime.timing import Side
from .._tensor.quantize import quantize
from ..gemm._plan import Gemm
from .gemm import is_product
from .harness import Result, compare

DEVICES = ("cuda",)
_BF16 = torch.bfloat16
# These are Qwen3-30B-A3B's: its experts, how many a token takes, and their (N, K).
_EXPERTS, _CHOSEN, _SHAPES = 128, 8, ((1536, 2048), (2048, 768))
_WORKS = ((None, "mxfp4", 8), (None, "mxfp4", 256), ("e4m3:row", "e4m3:row", 32768))
# The calls rotate through this many routings, so that few rows too find their experts cold.
_ROUTINGS = 32


def run(device: str) -> Iterator[Result]:
    for work, shape in itertools.product(_WORKS, _SHAPES):
        yield _row(*work, *shape)


def _row(inputs: str | None, weights: str, m: int, n: int, k: int) -> Result:
    x = torch.randn(m, k, dtype=_BF16, device="cuda")
    w = torch.randn(_EXPERTS, n, k, dtype=_BF16, device="cuda")
    a, packed = quantize(x, inputs) if inputs else x, quantize(w, weights)
    plan, offsets = Gemm(inputs or _BF16, weights, _BF16), [_routing(m) for _ in range(_ROUTINGS)]
    stacks = [copy.deepcopy(packed).transpose(1, 2) for _ in range(2)]

    def call(index: int) -> torch.Tensor:
        return plan(a, stacks[index % 2], offsets=offsets[index])

    def check() -> bool:
        y, spans = call(0), enumerate(itertools.pairwise([0, *offsets[0].tolist()]))
        return all(
            is_product(y[i:j], a[i:j], packed[each], 2.0**-6) for each, (i, j) in spans if i < j
        )

    return compare(
        f"{inputs or 'bfloat16'} by {weights}, {m} x {n} x {k}",
        Side("fewbits", call),
        [Side("torch._grouped_mm", lambda index: torch._grouped_mm(x, w.mT, offsets[index]))],
        device="cuda",
        check=check,
        copies=_ROUTINGS,
    )


def _routing(rows: int) -> torch.Tensor:
    chosen = torch.rand(rows // _CHOSEN, _EXPERTS, device="cuda").topk(_CHOSEN).indices
    return chosen.flatten().bincount(minlength=_EXPERTS).cumsum(0).int()
