"""Times scaled schemes from bfloat16, beside a copy of the bytes that must move and torchao."""

import sys
from collections.abc import Callable, Iterator

import torch

from .._runtime.timing import Side
from .._tensor import QuantizedTensor, fake_quantize
from .._tensor.quantize import quantize
from .harness import Result, cold_copies, compare, copy_sides
from .portable_check import matches_portable

DEVICES = ("cpu", "cuda")
SCHEMES = ("int8:row", "int4:128:zp", "e4m3:128", "e4m3:128x128", "mxfp8", "mxfp4", "nvfp4")
WITH_LEVELS = ("hif4", "mx6", "int4:128:had128")
SEARCHED = ("nvfp4:mse", "mxfp4:mse", "int4:128:mse", "int4:128:zp:mse", "int8:row:mse")
GLOBAL_SCALE = 6 / 2688

# A peer quantizes a tensor, and returns its scales and its codes.
Peer = Callable[[torch.Tensor], tuple[torch.Tensor, ...]]


def run(device: str) -> Iterator[Result]:
    side = 16384 if device == "cuda" else 4096
    copies = cold_copies(2 * side * side)
    inputs = [torch.randn(side, side, dtype=torch.bfloat16, device=device) for _ in range(copies)]
    outputs = [torch.empty_like(x) for x in inputs]
    peers = _torchao(device)
    for name in (*SCHEMES, *WITH_LEVELS, *SEARCHED):
        yield from _rows(name, inputs, outputs, peers.get(name))


def _rows(
    name: str, xs: list[torch.Tensor], ys: list[torch.Tensor], peer: Peer | None
) -> Iterator[Result]:
    device, float_bytes = xs[0].device.type, xs[0].nbytes
    given = GLOBAL_SCALE if name.startswith("nvfp4") else None
    qs = [quantize(x, name, global_scale=given) for x in xs]

    def pack(i: int) -> QuantizedTensor:
        return quantize(xs[i], name, global_scale=given, out=qs[i])

    def unpack(i: int) -> torch.Tensor:
        return qs[i].dequantize(out=ys[i])

    def simulate(i: int) -> torch.Tensor:
        return fake_quantize(xs[i], name, global_scale=given, out=ys[i])

    def row(ours: Side, theirs: list[Side]) -> Result:
        def check() -> bool:
            ys[0].zero_()
            y = ours.call(0) if ours.call is not pack else pack(0).dequantize()
            assert isinstance(y, torch.Tensor)
            return matches_portable(y, xs[0], name, global_scale=given)

        work = f"{ours.name} {name}"
        return compare(work, ours, theirs, device=device, check=check, copies=len(xs))

    copy = copy_sides(xs, ys, 2 * float_bytes)
    yield row(Side("quantize", pack, float_bytes + qs[0].nbytes), copy)
    if name in SEARCHED:
        # The rule changes nothing in decoding, and the search is most of fake quantization too.
        return
    yield row(Side("dequantize", unpack, float_bytes + qs[0].nbytes), copy)
    yield row(Side("fake_quantize", simulate, 2 * float_bytes), copy)
    if peer is not None:
        mode = "compiled" if device == "cuda" else "eager"
        yield row(Side("quantize", pack), [Side(f"torchao {mode}", lambda i: peer(xs[i]))])


def _torchao(device: str) -> dict[str, Peer]:
    try:
        from torchao.prototype.mx_formats.mx_tensor import to_mx
        from torchao.prototype.mx_formats.nvfp4_tensor import nvfp4_quantize
    except ImportError:
        print("torchao's rows are left out: `pip install torchao` adds them", file=sys.stderr)
        return {}
    global_scale = torch.tensor(GLOBAL_SCALE, device=device)
    peers: dict[str, Peer] = {
        "mxfp8": lambda x: to_mx(x, torch.float8_e4m3fn, 32),
        "mxfp4": lambda x: to_mx(x, torch.float4_e2m1fn_x2, 32),
        "nvfp4": lambda x: nvfp4_quantize(x, 16, global_scale),
    }
    return {name: torch.compile(f) for name, f in peers.items()} if device == "cuda" else peers
