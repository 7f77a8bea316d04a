"""Times the 4-bit kernels that cards without wgmma get, through `arch=80` on this card."""

import collections
import copy
import functools
import importlib.util
import itertools
from collections.abc import Iterator

import torch
import torch.nn.functional as F

from .._runtime.timing import time_sides
from .._tensor.quantize import quantize
from ..gemm._plan import Gemm
from .gemm import SHAPES, is_product
from .harness import Result, against, cold_copies, geometric_mean, require
from .weight_only import HUMMING, Layer, humming_layer, layer_side

DEVICES = ("cuda",)
EVERY_M = (1, 16, 32, 256, 4096)
_BF16, _SCHEME = torch.bfloat16, "int4:128"


def run(device: str) -> Iterator[Result]:
    found: dict[str, list[Result]] = collections.defaultdict(list)
    for n, k in SHAPES:
        for m, result in _rows(torch.randn(n, k, dtype=_BF16, device="cuda")):
            found[f"M = {m}, over {result.peer}"].append(result)
            yield result
    yield from itertools.starmap(geometric_mean, found.items())


def _rows(weight: torch.Tensor) -> Iterator[tuple[int, Result]]:
    (n, k), copies = weight.shape, cold_copies(weight.numel() // 2)
    packed = [quantize(weight, _SCHEME).t() for _ in range(copies)]
    ours, usual = (Gemm(_BF16, _SCHEME, _BF16, arch=arch) for arch in (80, None))
    layers: dict[str, list[Layer]] = {
        "arch=80": [functools.partial(ours, b=each) for each in packed],
        "our usual kernel": [functools.partial(usual, b=each) for each in packed],
        "bfloat16": [functools.partial(F.linear, weight=weight.clone()) for _ in range(copies)],
    }
    if importlib.util.find_spec("humming"):
        layer = humming_layer(weight, HUMMING[_SCHEME])
        layers["Humming's mma.sync"] = [for_sm80(copy.deepcopy(layer)) for _ in range(copies)]
    for m in EVERY_M:
        x = torch.randn(m, k, dtype=_BF16, device="cuda")
        require(is_product(ours(x, packed[0]), x, packed[0].t(), 2.0**-5), "arch=80")
        sides = [layer_side(name, each, x) for name, each in layers.items()]
        own, *others = time_sides(sides, "cuda", copies)
        for side, seconds in zip(sides[1:], others, strict=True):
            yield m, against(f"arch=80, {m} x {n} x {k}", own, side.name, seconds)


def for_sm80(layer: torch.nn.Module) -> Layer:
    """Has a layer of Humming's use the kernels that it would choose for an A100."""
    from humming.tune.sm8x import Sm80Heuristics

    def call(x: torch.Tensor) -> torch.Tensor:
        chosen = Sm80Heuristics.get_config(layer.humming_config, len(x)) | {"mma_type": "mma"}
        y: torch.Tensor = layer(x, tuning_config=chosen)
        return y

    return call
