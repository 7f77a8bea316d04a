"""Times weight-only `linear` on weights with nested levels, beside the same call on int4:32."""

import copy
from collections.abc import Iterator

import torch

from .._runtime.timing import Side, time_sides
from .._tensor.quantize import quantize
from ..gemm._functional import linear
from .gemm import SHAPES, is_product
from .harness import Result, against, cold_copies, geometric_mean, require

DEVICES = ("cpu", "cuda")
SCHEMES = ("q4_k", "iq4_xs", "hif4")
PEER = "int4:32"
_EVERY_M = (1, 4096)


def run(device: str) -> Iterator[Result]:
    found: dict[str, list[Result]] = {}
    # On a CPU the largest batch takes seconds, so there is one shape.
    for n, k in SHAPES if device == "cuda" else [(4096, 4096)]:
        for label, result in _rows(torch.randn(n, k, dtype=torch.bfloat16, device=device)):
            found.setdefault(label, []).append(result)
            yield result
    if device == "cuda":
        yield from (geometric_mean(label, results) for label, results in found.items())


def _rows(weight: torch.Tensor) -> Iterator[tuple[str, Result]]:
    n, k = weight.shape
    packed = {name: quantize(weight, name) for name in (*SCHEMES, PEER)}
    for m in _EVERY_M:
        x = torch.randn(m, k, dtype=weight.dtype, device=weight.device)
        copies = cold_copies(n * k // 2) if m == 1 or weight.is_cuda else 1
        sides = []
        for name, each in packed.items():
            # Biases are rounded to bfloat16 beside scales of their own size, which then cancel.
            sum_error = 2.0**-4 if each.biases else 2.0**-6
            require(is_product(linear(x, each), x, each, sum_error), name)
            sides.append(_side(name, x, [copy.deepcopy(each) for _ in range(copies)]))
        *ours, peer = time_sides(sides, weight.device.type, copies)
        for name, seconds in zip(SCHEMES, ours, strict=True):
            yield f"{name}, M = {m}", against(f"{name}, {m} x {n} x {k}", seconds, PEER, peer)


def _side(name: str, x: torch.Tensor, weights: list[torch.Tensor]) -> Side:
    return Side(name, lambda index: linear(x, weights[index]))
