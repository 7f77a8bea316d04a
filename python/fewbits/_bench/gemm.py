"""Times the GPU's GEMM beside cuBLAS, as torch calls it."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F

from .._runtime.timing import Side
from .._tensor import QuantizedTensor
from .._tensor.quantize import quantize
from ..gemm._functional import linear
from .harness import Result, cold_copies, compare, geometric_mean

DEVICES = ("cuda",)
# These are the (N, K) of the layers of a language model with 8 billion weights.
SHAPES = ((4096, 4096), (6144, 4096), (28672, 4096), (4096, 14336))
_EVERY_M = (16, 128, 1024, 8192)
_BF16 = torch.bfloat16


class Work(NamedTuple):
    name: str
    schemes: tuple[str, str] | None  # None means plain bfloat16.
    fast_accum: bool = False


FP8 = Work("fp8", ("e4m3:row", "e4m3:row"))
FAST_FP8 = Work("fp8, fast_accum", FP8.schemes, fast_accum=True)
INT8 = Work("int8", ("int8:row", "int8:row"))
BLOCKS = Work("block-scaled fp8", ("e4m3:128", "e4m3:128x128"))
PLAIN = Work("bfloat16", None)


def run(device: str) -> Iterator[Result]:
    # Before sm_89 torch has no fp8 product to compare with, and block scales need Hopper.
    capability = torch.cuda.get_device_capability()
    tables: list[tuple[Work, tuple[int, ...]]] = [(PLAIN, _EVERY_M[2:])]
    if capability >= (8, 9):
        yield from (_row(work, side, side, side) for work in (FP8, INT8) for side in (4096, 8192))
        tables += [(work, _EVERY_M) for work in (FP8, FAST_FP8, INT8)]
    if capability == (9, 0):
        tables.append((BLOCKS, _EVERY_M))
    for work, counts in tables:
        for m in counts:
            rows = [_row(work, m, n, k) for n, k in SHAPES]
            yield from rows
            yield geometric_mean(f"{work.name}, M = {m}", rows)


def _row(work: Work, m: int, n: int, k: int) -> Result:
    plain = [torch.randn(rows, k, dtype=_BF16, device="cuda") for rows in (m, n)]
    copies = cold_copies((m + n) * k * (1 if work.schemes else 2))
    pairs = _copies(plain, work.schemes, copies)

    def call(index: int) -> torch.Tensor:
        return linear(*pairs[index], fast_accum=work.fast_accum)

    if work is PLAIN:
        peer = Side("F.linear", lambda index: F.linear(*pairs[index]))
    else:
        schemes = BLOCKS.schemes if work is BLOCKS else ("e4m3:tensor", "e4m3:tensor")
        calls = [_scaled_mm(x, w, work) for x, w in _copies(plain, schemes, copies)]
        peer = Side("torch._scaled_mm", lambda index: calls[index]())
    return compare(
        f"{work.name}, {m} x {n} x {k}",
        Side("fewbits", call),
        [peer],
        device="cuda",
        check=lambda: is_product(
            call(0), pairs[0][0], pairs[0][1], 2.0 ** (-4 if work.fast_accum else -8)
        ),
        copies=copies,
    )


def _copies(
    plain: list[torch.Tensor], schemes: tuple[str, str] | None, count: int
) -> list[tuple[torch.Tensor, torch.Tensor]]:
    x, w = plain
    if schemes is None:
        return [(x.clone(), w.clone()) for _ in range(count)]
    return [(quantize(x, schemes[0]), quantize(w, schemes[1])) for _ in range(count)]


def _scaled_mm(x: torch.Tensor, w: torch.Tensor, work: Work) -> Callable[[], torch.Tensor]:
    assert isinstance(x, QuantizedTensor) and isinstance(w, QuantizedTensor)
    assert x.scale is not None and w.scale is not None
    a, b = x.view(torch.float8_e4m3fn), w.view(torch.float8_e4m3fn).t()
    # torch wants the block scales of x in column-major order.
    scales = (x.scale.t().contiguous().t(), w.scale.t()) if work is BLOCKS else (x.scale, w.scale)
    return lambda: torch._scaled_mm(a, b, *scales, out_dtype=_BF16, use_fast_accum=work.fast_accum)


def is_product(y: torch.Tensor, x: torch.Tensor, w: torch.Tensor, sum_error: float) -> bool:
    """Checks about 64 rows, which fall at every place in a tile, against float64."""
    step = len(y) // 64 | 1
    a, b = (t.dequantize(torch.float32) if isinstance(t, QuantizedTensor) else t for t in (x, w))
    expected = a[::step].double() @ b.double().t()
    # This allows for rounding to bfloat16, and for the sum's error on a typical result.
    bound = expected.abs() * 2.0**-8 + expected.std() * sum_error
    return bool(((y[::step] - expected).abs() <= bound).all())
