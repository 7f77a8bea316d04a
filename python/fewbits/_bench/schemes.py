"""Scaled schemes from bfloat16: bandwidth, counting the bytes that must move, and torchao."""

import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch

from .._tensor.quantize import fake_quantize, quantize
from .harness import Result, Side, cold_copies, compare, copy_sides
from .portable_check import matches_portable

DEVICES = ("cpu", "cuda")
SCHEMES = ("int8:row", "int4:128:zp", "e4m3:128", "e4m3:128x128", "mxfp8", "mxfp4", "nvfp4")
GLOBAL_SCALE = 6 / 2688


def run(device: str) -> Iterator[Result]:
    side = 16384 if device == "cuda" else 4096
    copies = cold_copies(2 * side * side)
    inputs = [torch.randn(side, side, dtype=torch.bfloat16, device=device) for _ in range(copies)]
    outputs = [torch.empty_like(x) for x in inputs]
    peers = _torchao(device)
    for name in SCHEMES:
        yield from _rows(name, inputs, outputs, peers.get(name))


def _rows(
    name: str, xs: list[torch.Tensor], ys: list[torch.Tensor], peer: Callable[..., Any] | None
) -> Iterator[Result]:
    device, float_bytes = xs[0].device.type, xs[0].nbytes
    given = GLOBAL_SCALE if name == "nvfp4" else None
    qs = [quantize(x, name, global_scale=given) for x in xs]

    def pack(i: int) -> Any:
        return quantize(xs[i], name, global_scale=given, out=qs[i])

    def unpack(i: int) -> Any:
        return qs[i].dequantize(out=ys[i])

    def simulate(i: int) -> Any:
        return fake_quantize(xs[i], name, global_scale=given, out=ys[i])

    def row(ours: Side, theirs: list[Side], target: float) -> Result:
        def check() -> bool:
            ys[0].zero_()
            y = ours.call(0) if ours.call is not pack else pack(0).dequantize()
            assert isinstance(y, torch.Tensor)
            return matches_portable(y, xs[0], name, global_scale=given)

        work = f"{ours.name} {name}"
        return compare(
            work, ours, theirs, device=device, check=check, target=target, copies=len(xs)
        )

    copy = copy_sides(xs, ys, 2 * float_bytes)
    share = 0.80 if device == "cuda" else 0.25
    yield row(Side("quantize", pack, float_bytes + qs[0].nbytes), copy, share)
    yield row(Side("dequantize", unpack, float_bytes + qs[0].nbytes), copy, share)
    yield row(Side("fake_quantize", simulate, 2 * float_bytes), copy, share)
    if peer is not None and device == "cuda":
        lead = 4 if name.endswith("fp4") else 1
        yield row(Side("quantize", pack), [Side("torchao compiled", lambda i: peer(xs[i]))], lead)
    elif peer is not None:
        yield row(Side("quantize", pack), [Side("torchao eager", lambda i: peer(xs[i]))], 50)


def _torchao(device: str) -> dict[str, Callable[..., Any]]:
    try:
        from torchao.prototype.mx_formats.mx_tensor import to_mx
        from torchao.prototype.mx_formats.nvfp4_tensor import nvfp4_quantize
    except ImportError:
        print("torchao's rows are left out: `pip install torchao` adds them", file=sys.stderr)
        return {}
    global_scale = torch.tensor(GLOBAL_SCALE, device=device)
    peers: dict[str, Callable[..., Any]] = {
        "mxfp8": lambda x: to_mx(x, torch.float8_e4m3fn, 32),
        "mxfp4": lambda x: to_mx(x, torch.float4_e2m1fn_x2, 32),
        "nvfp4": lambda x: nvfp4_quantize(x, 16, global_scale),
    }
    return {name: torch.compile(f) for name, f in peers.items()} if device == "cuda" else peers
