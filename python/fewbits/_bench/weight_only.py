"""The GPU's GEMM on formats that its tensor cores lack, beside bfloat16, int4pack and Humming."""

import copy
import importlib.util
import itertools
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F

from .._formats.elements import Table
from .._formats.schemes import Scheme
from .._tensor.quantize import quantize
from ..gemm._functional import linear
from .gemm import SHAPES, is_product
from .harness import Result, Side, cold_copies, compare, geometric_mean, require, time_sides

DEVICES = ("cuda",)
_BF16 = torch.bfloat16
_GROUP = 128
_FOUR_BITS = ("int4:128", "mxfp4", "nvfp4")
_OVER_BFLOAT16 = {1: 2.1, 16: 1.8, 128: 1.05, 1024: 0.90}
_OVER_INT4 = {"nf4": 0.85, "Table:64": 0.85, "mxfp6": 0.65}
_EIGHT_BITS = ("hif8", "e4m3:row")
_HUMMING = {
    "int4:128": {"dtype": "int4", "group_size": 128},
    "mxfp4": {"dtype": "float4e2m1", "group_size": 32, "scale_dtype": "float8e8m0"},
    "nvfp4": {"dtype": "float4e2m1", "group_size": 16, "scale_dtype": "float8e4m3"},
}


def run(device: str) -> Iterator[Result]:
    found: dict[tuple[str, float], list[Result]] = {}
    for n, k in SHAPES:
        for label, target, result in _rows(torch.randn(n, k, dtype=_BF16, device="cuda")):
            found.setdefault((label, target), []).append(result)
            yield result
    for (label, target), results in found.items():
        yield geometric_mean(label, results, target)
    yield from (_both_quantized(name, 8192) for name in ("hif8", "nvfp4"))


def _comparisons(m: int) -> Iterator[tuple[str, str, float]]:
    """Our format, its peer, and the ratio to reach."""
    for name in _FOUR_BITS:
        yield name, "bfloat16", _OVER_BFLOAT16[m]
        if m == 1:
            yield from ((name, peer, 1.0) for peer in ("int4pack", f"Humming {name}"))
    yield from ((name, "int4:128", target) for name, target in _OVER_INT4.items())
    yield from ((name, "bfloat16", 1.45) for name in _EIGHT_BITS if m <= 16)


def _rows(weight: torch.Tensor) -> Iterator[tuple[str, float, Result]]:
    n, k = weight.shape
    copies = cold_copies(n * k // 2)
    schemes: dict[str, Any] = {name: name for name in (*_FOUR_BITS, *_OVER_INT4, *_EIGHT_BITS)}
    schemes["Table:64"] = Scheme(Table(torch.randn(16).tolist()), 64)
    layers = {name: [_ours(weight, each) for _ in range(copies)] for name, each in schemes.items()}
    layers["bfloat16"] = [_plain(weight.clone()) for _ in range(copies)]
    layers["int4pack"] = [_int4pack(n, k) for _ in range(copies)]
    if importlib.util.find_spec("humming"):
        for name, config in _HUMMING.items():
            layer = _humming(weight, config)
            layers[f"Humming {name}"] = [copy.deepcopy(layer) for _ in range(copies)]

    for m in _OVER_BFLOAT16:
        x = torch.randn(m, k, dtype=_BF16, device="cuda")
        wanted = [each for each in _comparisons(m) if each[1] in layers]
        names = list(dict.fromkeys(itertools.chain(*(each[:2] for each in wanted))))
        for name in schemes.keys() & names:
            require(
                is_product(layers[name][0](x), x, quantize(weight, schemes[name]), 2.0**-6), name
            )
        sides = [_side(name, layers[name], x) for name in names]
        seconds = dict(zip(names, time_sides(sides, "cuda", copies), strict=True))
        for name, peer, target in wanted:
            ours, theirs = seconds[name], seconds[peer]
            # No one shape may fall under three quarters of the target.
            result = Result(
                f"{name}, {m} x {n} x {k}", theirs / ours, 0.75 * target, peer, ours, theirs
            )
            yield f"{name}, M = {m}, over {peer}", target, result


def _side(name: str, layers: list[Any], x: torch.Tensor) -> Side:
    return Side(name, lambda index: layers[index](x))


def _ours(weight: torch.Tensor, scheme: Any) -> Any:
    packed = quantize(weight, scheme)
    return lambda x: linear(x, packed)


def _plain(weight: torch.Tensor) -> Any:
    return lambda x: F.linear(x, weight)


def _int4pack(n: int, k: int) -> Any:
    codes = torch.randint(256, (n, k // 2), dtype=torch.uint8, device="cuda")
    packed = torch._convert_weight_to_int4pack(codes, 8)
    scales = torch.rand(k // _GROUP, n, 2, dtype=_BF16, device="cuda")
    return lambda x: torch._weight_int4pack_mm(x, packed, _GROUP, scales)


def _humming(weight: torch.Tensor, config: dict[str, Any]) -> Any:
    from humming.layer import HummingLayer

    n, k = weight.shape
    layer = HummingLayer(shape_n=n, shape_k=k, weight_config=dict(config), torch_dtype=_BF16).cuda()
    layer.load_from_unquantized(weight)
    layer.transform()
    return layer


def _both_quantized(name: str, side: int) -> Result:
    x, w = (torch.randn(side, side, dtype=_BF16, device="cuda") for _ in range(2))
    packed = quantize(x, name), quantize(w, name)
    return compare(
        f"{name} by {name}, {side}^3",
        Side("fewbits", lambda _: linear(*packed)),
        [Side("bfloat16", lambda _: F.linear(x, w))],
        device="cuda",
        check=lambda: is_product(linear(*packed), *packed, 2.0**-8),
        target=0.80,
    )
