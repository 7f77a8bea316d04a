"""Weight-only `linear` on the CPU, beside torch's float and packed kernels."""

import copy
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F

from .._formats import Table
from .._quantize import quantize
from .._schemes import Scheme
from ..gemm._functional import linear
from .harness import Result, Side, cold_copies, compare, geometric_mean

DEVICES = ("cpu",)
SHAPES = ((4096, 4096), (6144, 4096), (28672, 4096), (4096, 14336))
GROUP = 128


def _formats() -> tuple[dict[str, Any], dict[str, Any]]:
    table = Scheme(Table(torch.randn(16).tolist()), 64)
    narrow = {name: name for name in ("int4:128", "mxfp4", "nvfp4", "nf4")} | {"Table:64": table}
    return narrow, {name: name for name in ("int8:row", "e4m3:row", "hif8")}


def run(device: str) -> Iterator[Result]:
    narrow, wide = _formats()
    found: dict[tuple[str, float], list[Result]] = {}
    for shape in SHAPES:
        for label, target, result in _rows(torch.randn(shape), narrow, wide):
            found.setdefault((label, target), []).append(result)
            yield result
    for (label, target), results in found.items():
        yield geometric_mean(label, results, target)


def _rows(
    weight: torch.Tensor, narrow: dict[str, Any], wide: dict[str, Any]
) -> Iterator[tuple[str, float, Result]]:
    n, k = weight.shape
    token, batch = torch.randn(1, k, dtype=torch.bfloat16), torch.randn(512, k)
    copies = cold_copies(n * k // 2)
    in_bfloat16 = _peer("bfloat16 F.linear", weight.bfloat16(), lambda w: F.linear(token, w))
    int4pack, int8pack = _packed_peers(token, n)
    in_float32 = Side("float32 F.linear", lambda _: F.linear(batch, weight))
    for name, scheme in (narrow | wide).items():
        packed = quantize(weight, scheme)
        one = _peer("fewbits", packed, lambda w: linear(token, w))
        if name in narrow:
            rows = [("bfloat16", in_bfloat16, 2.5), ("int4pack", int4pack, 1.0)]
        else:
            rows = [("int8pack", int8pack, 0.6 if name == "hif8" else 1.0)]
        for against, peer, target in rows:
            result = _row(f"{name}, 1 x {n} x {k}", token, packed, one, peer, target, copies)
            yield f"{name}, M = 1, over {against}", target, result
        many = Side("fewbits", lambda _, packed=packed: linear(batch, packed))  # type: ignore[misc]
        result = _row(f"{name}, 512 x {n} x {k}", batch, packed, many, in_float32, 0.8, 1)
        yield f"{name}, M = 512, over float32", 0.8, result


def _peer(name: str, weight: torch.Tensor, call: Callable[[torch.Tensor], Any]) -> Side:
    weights = [copy.deepcopy(weight) for _ in range(cold_copies(weight.nbytes))]
    return Side(name, lambda i: call(weights[i % len(weights)]))


def _packed_peers(token: torch.Tensor, n: int) -> tuple[Side, Side]:
    k, aten = token.shape[1], torch.ops.aten
    codes = torch.randint(0, 16, (n, k), dtype=torch.int32)
    groups, scales = torch.rand(k // GROUP, n, 2).bfloat16(), torch.rand(n).bfloat16()
    return _peer(
        "torch int4pack",
        aten._convert_weight_to_int4pack_for_cpu(codes, 1),
        lambda w: aten._weight_int4pack_mm_for_cpu(token, w, GROUP, groups),
    ), _peer(
        "torch int8pack",
        torch.randint(-128, 128, (n, k), dtype=torch.int8),
        lambda w: aten._weight_int8pack_mm(token, w, scales),
    )


def _row(
    work: str, x: torch.Tensor, weight: Any, ours: Side, peer: Side, target: float, copies: int
) -> Result:
    def check() -> bool:
        """Some rows and columns against float64, within the rounding of the sum and the result."""
        a, b = x[::97].double(), weight.dequantize(torch.float32)[::13].double()
        expected, result = a @ b.T, torch.as_tensor(ours.call(0))[::97, ::13]
        bound = a.abs() @ b.abs().T * x.shape[1] * 2.0**-24
        bound += expected.abs() * torch.finfo(x.dtype).eps
        return bool(((result - expected).abs() <= bound).all())

    # No one shape may fall under three quarters of the target.
    floor = 0.75 * target
    return compare(work, ours, [peer], device="cpu", check=check, target=floor, copies=copies)
