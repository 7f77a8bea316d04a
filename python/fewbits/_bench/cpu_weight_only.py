"""Times weight-only `linear` on the CPU, beside torch's float and packed kernels."""

import functools
from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F

from .._formats import Scheme, SchemeLike, Table
from .._runtime.timing import Side, time_sides
from .._tensor import QuantizedTensor
from .._tensor.quantize import quantize
from ..gemm._functional import linear
from .gemm import SHAPES, is_product
from .harness import Result, against, cold_clones, cold_copies, geometric_mean, in_turn, require

DEVICES = ("cpu",)
GROUP = 128
# These are each format's peers at M = 1.
PEERS = {
    **dict.fromkeys(("int4:128", "mxfp4", "nvfp4", "nf4", "Table:64"), ("bfloat16", "int4pack")),
    **dict.fromkeys(("int8:row", "e4m3:row", "hif8"), ("int8pack",)),
    **dict.fromkeys(("int3:128", "int2:128"), ("int4:128",)),
}


# These take more rows of bfloat16 too, with the first shape.
BATCHED, EVERY_M = ("int4:128", "nvfp4"), (16, 128, 1024)


def run(device: str) -> Iterator[Result]:
    schemes: dict[str, SchemeLike] = {name: name for name in PEERS}
    schemes["Table:64"] = Scheme(Table(torch.randn(16).tolist()), 64)
    found: dict[str, list[Result]] = {}
    for n, k in SHAPES:
        for label, seconds, peer, peer_seconds in _rows(torch.randn(n, k), schemes):
            result = against(f"{label}, ({n}, {k})", seconds, peer, peer_seconds)
            found.setdefault(f"{label}, over {peer}", []).append(result)
            yield result
    for label, results in found.items():
        yield geometric_mean(label, results)
    yield from _batches(torch.randn(SHAPES[0], dtype=torch.bfloat16))


def _batches(weight: torch.Tensor) -> Iterator[Result]:
    packed = {name: quantize(weight, name) for name in BATCHED}
    for m in EVERY_M:
        x = torch.randn(m, weight.shape[1], dtype=weight.dtype)
        for name, each in packed.items():
            require(is_product(linear(x, each), x, each, 2.0**-6), name)
        sides = [_cold(name, each, functools.partial(linear, x)) for name, each in packed.items()]
        seconds = _time([*sides, _cold("bfloat16", weight, functools.partial(F.linear, x))], 1)
        for name in packed:
            yield against(f"{name}, M = {m}", seconds[name], "bfloat16", seconds["bfloat16"])


def _rows(
    weight: torch.Tensor, schemes: dict[str, SchemeLike]
) -> Iterator[tuple[str, float, str, float]]:
    """Yields each label with our seconds, the peer's name and the peer's seconds."""
    n, k = weight.shape
    token, batch = torch.randn(1, k, dtype=torch.bfloat16), torch.randn(512, k)
    packed = {name: quantize(weight, scheme) for name, scheme in schemes.items()}
    for name, each in packed.items():
        require(_is_right(token, each) and _is_right(batch, each), name)

    sides = [_cold(name, each, functools.partial(linear, token)) for name, each in packed.items()]
    sides.append(_cold("bfloat16", weight.bfloat16(), functools.partial(F.linear, token)))
    seconds = _time([*sides, *_packed_peers(token, n)], cold_copies(n * k // 2))
    for name, peers in PEERS.items():
        for peer in peers:
            yield f"{name}, M = 1", seconds[name], peer, seconds[peer]

    sides = [_cold(name, each, functools.partial(linear, batch)) for name, each in packed.items()]
    seconds = _time([*sides, _cold("float32", weight, functools.partial(F.linear, batch))], 1)
    for name in packed:
        yield f"{name}, M = 512", seconds[name], "float32", seconds["float32"]


def _time(sides: list[Side], calls: int) -> dict[str, float]:
    return dict(zip((side.name for side in sides), time_sides(sides, "cpu", calls), strict=True))


def _cold(name: str, weight: torch.Tensor, call: Callable[[torch.Tensor], torch.Tensor]) -> Side:
    return Side(name, in_turn(call, cold_clones(weight)))


def _packed_peers(token: torch.Tensor, n: int) -> tuple[Side, Side]:
    k, aten = token.shape[1], torch.ops.aten
    codes = torch.randint(0, 16, (n, k), dtype=torch.int32)
    groups, scales = torch.rand(k // GROUP, n, 2).bfloat16(), torch.rand(n).bfloat16()
    return _cold(
        "int4pack",
        aten._convert_weight_to_int4pack_for_cpu(codes, 1),
        lambda w: aten._weight_int4pack_mm_for_cpu(token, w, GROUP, groups),
    ), _cold(
        "int8pack",
        torch.randint(-128, 128, (n, k), dtype=torch.int8),
        lambda w: aten._weight_int8pack_mm(token, w, scales),
    )


def _is_right(x: torch.Tensor, weight: QuantizedTensor) -> bool:
    """Checks some rows and columns against float64, with a bound for their rounding."""
    a, b = x[::97].double(), weight.dequantize(torch.float32)[::13].double()
    expected, result = a @ b.T, linear(x, weight)[::97, ::13]
    bound = a.abs() @ b.abs().T * x.shape[1] * 2.0**-24 + expected.abs() * torch.finfo(x.dtype).eps
    return bool(((result - expected).abs() <= bound).all())
