"""Times unscaled fake quantization, as a share of a copy's bandwidth."""

from collections.abc import Iterator

import torch

from .._runtime.timing import Side
from .._tensor import fake_quantize
from .harness import Result, compare, copy_sides
from .portable_check import matches_portable

DEVICES = ("cpu", "cuda")
FORMATS = ("e4m3", "e3m2", "hif8", "fixed8.4")


def run(device: str) -> Iterator[Result]:
    on_gpu = device == "cuda"
    for dtype in (torch.float32, torch.bfloat16) if on_gpu else (torch.float32,):
        x = torch.randn(2**28 if on_gpu else 2**24, dtype=dtype, device=device)
        out = torch.empty_like(x)
        for rounding in (None, "stochastic"):
            for name in FORMATS:
                yield _row(x, out, name, rounding)


def _row(x: torch.Tensor, out: torch.Tensor, name: str, rounding: str | None) -> Result:
    def call(_: int) -> torch.Tensor:
        return fake_quantize(x, name, rounding=rounding, seed=1, out=out)

    return compare(
        f"{name} {rounding or 'nearest'}, {str(x.dtype).removeprefix('torch.')}",
        Side("fewbits", call),
        copy_sides([x], [out]),
        device=x.device.type,
        check=lambda: matches_portable(call(0), x, name, rounding, seed=1),
    )
