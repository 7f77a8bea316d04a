"""Times what a device with no kernels runs under torch.compile, by forcing that path."""

from collections.abc import Iterator

import torch

from .._runtime.timing import Side
from .._tensor import fake_quantize
from ..compat.quant_cy import QType, quant_dequant_float
from .harness import Result, compare

DEVICES = ("cpu", "cuda")


def run(device: str) -> Iterator[Result]:
    on_gpu = device == "cuda"
    for dtype in (torch.float32, torch.bfloat16) if on_gpu else (torch.float32,):
        yield _row(torch.randn(2**28 if on_gpu else 2**24, dtype=dtype, device=device))


def _row(x: torch.Tensor) -> Result:
    kind = QType("hif8")
    compiled = torch.compile(lambda x: quant_dequant_float(x, kind, force_py=True), fullgraph=True)
    return compare(
        f"hif8, portable and compiled, {str(x.dtype).removeprefix('torch.')}",
        Side("fewbits", lambda _: compiled(x)),
        # The compiled function makes a new tensor, so its peer does too.
        [Side("neg", lambda _: torch.neg(x))],
        device=x.device.type,
        check=lambda: torch.equal(compiled(x), fake_quantize(x, "hif8")),
    )
