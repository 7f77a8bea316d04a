"""Times the GPU's products that no tuned kernel reads as they are, beside torch's own."""

import copy
from collections.abc import Iterator
from typing import NamedTuple

import torch

from .._runtime.timing import Side
from .._tensor.quantize import quantize
from ..gemm._functional import matmul
from .gemm import is_product
from .harness import Result, cold_copies, compare

DEVICES = ("cuda",)
_BF16, _F32 = torch.bfloat16, torch.float32
_SIDE = 4096

Kind = str | torch.dtype


class Work(NamedTuple):
    a: Kind
    b: Kind
    m: int = _SIDE
    is_backward: bool = False  # If it is True, the sum runs over the weight's rows, as in `g @ w`.
    dtype: torch.dtype = _BF16  # The result has it, and so do the peer's operands.

    def __str__(self) -> str:
        a, b = (str(each).removeprefix("torch.") for each in (self.a, self.b))
        return f"{'g @ w, ' + b if self.is_backward else f'{a} by {b}'}, M = {self.m}"


_WEIGHTS = ("int4:128:zp", "nf4", "nvfp4", "e4m3:row", "q4_k")
_PAIRS = (
    *(("int4:row", "int4:row"), ("e4m3:row", "mxfp4"), ("mxfp4", "mxfp4"), ("int8:32", "int4:32")),
    *((_BF16, "int4:8"), (_BF16, "fixed12.8"), ("int12:row", "int8:row")),
    *((_F32, "int4:128"), (_F32, "nf4")),
)
WORKS = (
    *(Work(_BF16, each, m, is_backward=True) for m in (_SIDE, 1) for each in _WEIGHTS),
    *(Work(*each) for each in _PAIRS),
    *(Work(_BF16, each, 1) for each in ("int4:8", "int3:8:f16", "e3m2:8", "int8:8", "hif8:row")),
    *(Work(_F32, _F32, m, dtype=_F32) for m in (_SIDE, 256, 1)),
)


def run(device: str) -> Iterator[Result]:
    yield from map(_row, WORKS)


def _row(work: Work) -> Result:
    x, w = (torch.randn(rows, _SIDE, dtype=work.dtype, device="cuda") for rows in (work.m, _SIDE))
    a, b = _as(x, work.a), _as(w, work.b)
    copies = cold_copies(x.nbytes + b.nbytes)
    ours, theirs = (
        [(copy.deepcopy(p), copy.deepcopy(q if work.is_backward else q.t())) for _ in range(copies)]
        for p, q in ((a, b), (x, w))
    )

    def call(index: int) -> torch.Tensor:
        return matmul(*ours[index], out_dtype=work.dtype)

    return compare(
        str(work),
        Side("fewbits", call),
        [Side(str(work.dtype).removeprefix("torch."), lambda index: torch.matmul(*theirs[index]))],
        device="cuda",
        check=lambda: is_product(call(0), a, ours[0][1].t(), 2.0**-5),
        copies=copies,
    )


def _as(x: torch.Tensor, kind: Kind) -> torch.Tensor:
    return x.to(kind) if isinstance(kind, torch.dtype) else quantize(x, kind)
