"""Times fp8 with DeepSeek's block scales beside DeepGEMM, before and after `tune`."""

import collections
import importlib.util
import itertools
from collections.abc import Iterator

import torch

from .._runtime.timing import Side, time_sides
from .._tensor import QuantizedTensor
from .._tensor.quantize import quantize
from ..gemm import _ahead
from ..gemm._gpu import records
from ..gemm._plan import Gemm
from .gemm import SHAPES, is_product
from .harness import Result, against, cold_copies, geometric_mean, require

DEVICES = ("cuda",)
EVERY_M = (1, 64, 256, 1024, 4096)
SCHEMES = ("e4m3:128", "e4m3:128x128")
_BF16 = torch.bfloat16


def run(device: str) -> Iterator[Result]:
    if not importlib.util.find_spec("deep_gemm") or torch.cuda.get_device_capability() != (9, 0):
        yield Result("this needs Hopper, and `pip install sgl-deep-gemm`")
        return
    found: dict[str, list[Result]] = collections.defaultdict(list)
    for m, (n, k) in itertools.product(EVERY_M, SHAPES):
        for how, result in _rows(m, n, k):
            found[f"{how}, M = {m}"].append(result)
            yield result
    yield from itertools.starmap(geometric_mean, found.items())


def _rows(m: int, n: int, k: int) -> Iterator[tuple[str, Result]]:
    x, w = (torch.randn(rows, k, dtype=_BF16, device="cuda") for rows in (m, n))
    copies = cold_copies((m + n) * k)
    pairs = [(quantize(x, SCHEMES[0]), quantize(w, SCHEMES[1]).t()) for _ in range(copies)]
    plan = Gemm(*SCHEMES, _BF16)
    sides = [Side("fewbits", lambda index: plan(*pairs[index])), deep_gemm_side(pairs)]
    # The user's own tuning records are neither used nor changed.
    with records.set_aside():
        for how in ("as it comes", "tuned"):
            if how == "tuned":
                plan.tune(*pairs[0])
            else:
                _ahead.forget_plans()
            for side in sides:
                y = side.call(0)
                assert isinstance(y, torch.Tensor)
                require(is_product(y, pairs[0][0], pairs[0][1].t(), 2.0**-8), side.name)
            ours, peer = time_sides(sides, "cuda", copies)
            yield how, against(f"{how}, {m} x {n} x {k}", ours, "DeepGEMM", peer)
    _ahead.forget_plans()


def deep_gemm_side(pairs: list[tuple[QuantizedTensor, torch.Tensor]]) -> Side:
    """It gets the same codes and scales, with those of A laid out beforehand as it wants them."""
    import deep_gemm

    def parts(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        assert isinstance(x, QuantizedTensor) and x.scale is not None
        return x.view(torch.float8_e4m3fn), x.scale

    operands = []
    for x, w in pairs:
        codes, scales = parts(x)
        scales = deep_gemm.utils.get_mn_major_tma_aligned_tensor(scales)
        operands.append(((codes, scales), parts(w.t())))

    def call(index: int) -> torch.Tensor:
        a, b = operands[index]
        d = torch.empty(len(a[0]), len(b[0]), dtype=_BF16, device="cuda")
        deep_gemm.fp8_gemm_nt(a, b, d, compiled_dims="nk")
        return d

    return Side("DeepGEMM", call)
