"""Times the GPU's GEMM on formats that tensor cores lack, beside bfloat16, int4pack and Humming."""

import copy
import importlib.util
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, cast

import torch
import torch.nn.functional as F

from .._formats import Scheme, SchemeLike, Table
from .._runtime.timing import Side, time_sides
from .._tensor.quantize import quantize
from ..gemm._functional import linear
from .gemm import SHAPES, is_product
from .harness import Result, against, cold_copies, compare, geometric_mean, require

DEVICES = ("cuda",)
_BF16 = torch.bfloat16
_GROUP = 128
_FOUR_BITS = ("int4:128", "mxfp4", "nvfp4")
_EVERY_M = (1, 16, 128, 1024)
_OVER_INT4 = ("nf4", "Table:64", "mxfp6")
_EIGHT_BITS = ("hif8", "e4m3:row")
HUMMING: dict[str, dict[str, str | int]] = {
    "int4:128": {"dtype": "int4", "group_size": 128},
    "mxfp4": {"dtype": "float4e2m1", "group_size": 32, "scale_dtype": "float8e8m0"},
    "nvfp4": {"dtype": "float4e2m1", "group_size": 16, "scale_dtype": "float8e4m3"},
}

Layer = Callable[[torch.Tensor], torch.Tensor]


def run(device: str) -> Iterator[Result]:
    found: dict[str, list[Result]] = {}
    for n, k in SHAPES:
        for label, result in _rows(torch.randn(n, k, dtype=_BF16, device="cuda")):
            found.setdefault(label, []).append(result)
            yield result
    for label, results in found.items():
        yield geometric_mean(label, results)
    yield from (_both_quantized(name, 8192) for name in ("hif8", "nvfp4"))


def _comparisons(m: int) -> Iterator[tuple[str, str]]:
    """Yields each of our formats with each of its peers."""
    for name in _FOUR_BITS:
        yield name, "bfloat16"
        if m == 1:
            yield from ((name, peer) for peer in ("int4pack", f"Humming {name}"))
    yield from ((name, "int4:128") for name in _OVER_INT4)
    yield from ((name, "bfloat16") for name in _EIGHT_BITS if m <= 16)


def _rows(weight: torch.Tensor) -> Iterator[tuple[str, Result]]:
    n, k = weight.shape
    copies = cold_copies(n * k // 2)
    schemes: dict[str, SchemeLike] = {
        name: name for name in (*_FOUR_BITS, *_OVER_INT4, *_EIGHT_BITS)
    }
    schemes["Table:64"] = Scheme(Table(torch.randn(16).tolist()), 64)
    layers = {name: [_ours(weight, each) for _ in range(copies)] for name, each in schemes.items()}
    layers["bfloat16"] = [_plain(weight.clone()) for _ in range(copies)]
    layers["int4pack"] = [_int4pack(n, k) for _ in range(copies)]
    if importlib.util.find_spec("humming"):
        for name, config in HUMMING.items():
            layer = humming_layer(weight, config)
            layers[f"Humming {name}"] = [copy.deepcopy(layer) for _ in range(copies)]

    for m in _EVERY_M:
        x = torch.randn(m, k, dtype=_BF16, device="cuda")
        wanted = [each for each in _comparisons(m) if each[1] in layers]
        names = list(dict.fromkeys(itertools.chain(*wanted)))
        for name in schemes.keys() & names:
            require(
                is_product(layers[name][0](x), x, quantize(weight, schemes[name]), 2.0**-6), name
            )
        sides = [layer_side(name, layers[name], x) for name in names]
        seconds = dict(zip(names, time_sides(sides, "cuda", copies), strict=True))
        for name, peer in wanted:
            result = against(f"{name}, {m} x {n} x {k}", seconds[name], peer, seconds[peer])
            yield f"{name}, M = {m}, over {peer}", result


def layer_side(name: str, layers: list[Layer], x: torch.Tensor) -> Side:
    return Side(name, lambda index: layers[index](x))


def _ours(weight: torch.Tensor, scheme: SchemeLike) -> Layer:
    packed = quantize(weight, scheme)
    return lambda x: linear(x, packed)


def _plain(weight: torch.Tensor) -> Layer:
    return lambda x: F.linear(x, weight)


def _int4pack(n: int, k: int) -> Layer:
    codes = torch.randint(256, (n, k // 2), dtype=torch.uint8, device="cuda")
    packed = torch._convert_weight_to_int4pack(codes, 8)
    scales = torch.rand(k // _GROUP, n, 2, dtype=_BF16, device="cuda")
    return lambda x: torch._weight_int4pack_mm(x, packed, _GROUP, scales)


def humming_layer(weight: torch.Tensor, config: Mapping[str, str | int]) -> torch.nn.Module:
    from humming.layer import HummingLayer

    n, k = weight.shape
    layer: Any = HummingLayer(
        shape_n=n, shape_k=k, weight_config=dict(config), torch_dtype=_BF16
    ).cuda()
    layer.load_from_unquantized(weight)
    layer.transform()
    return cast(torch.nn.Module, layer)


def _both_quantized(name: str, side: int) -> Result:
    x, w = (torch.randn(side, side, dtype=_BF16, device="cuda") for _ in range(2))
    packed = quantize(x, name), quantize(w, name)
    return compare(
        f"{name} by {name}, {side}^3",
        Side("fewbits", lambda _: linear(*packed)),
        [Side("bfloat16", lambda _: F.linear(x, w))],
        device="cuda",
        check=lambda: is_product(linear(*packed), *packed, 2.0**-8),
    )
