"""Times what a kernel tuner uses: tf32 and float64, lists of products, `tune` and `export`."""

import ctypes
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

import torch

from .._native import CompileCache, OpClass, dtype
from .._ops import buffers_of
from .._runtime.timing import Side
from .._tensor.quantize import quantize
from ..gemm import Gemm, _ahead
from ..gemm._gpu import records
from .gemm import is_product
from .harness import Result, cold_copies, compare

DEVICES = ("cuda",)
_SIDE, _LIST_LENGTH, _CANDIDATES = 4096, 64, 32
_BF16, _FP8 = torch.bfloat16, "e4m3:row"


def run(device: str) -> Iterator[Result]:
    for kind in (dtype.tf32, dtype.f64):
        yield from (wide_row(kind, _SIDE, is_k_major, device) for is_k_major in (True, False))
    yield from (list_row(unit, _LIST_LENGTH, device) for unit in (128, 8, 1))
    yield _tuning_row(device)
    if not (shutil.which("nvcc") and shutil.which("cmake")):
        print("The exported kernels are left out: they need nvcc and cmake", file=sys.stderr)
        return
    yield from (_exported_row(m, device) for m in (16, _SIDE))


def wide_row(kind: dtype, side: int, is_k_major: bool, device: str) -> Result:
    plain = torch.float64 if kind is dtype.f64 else torch.float32
    count = cold_copies(2 * side * side * plain.itemsize)
    pairs = [torch.randn(2, side, side, dtype=plain, device=device).unbind() for _ in range(count)]
    pairs = [(a, b.t() if is_k_major else b) for a, b in pairs]
    plan = Gemm(kind, kind, op_class=OpClass.TensorOp)

    def cublas(index: int) -> torch.Tensor:
        before = torch.get_float32_matmul_precision()
        torch.set_float32_matmul_precision("high")
        try:
            return torch.matmul(*pairs[index])
        finally:
            torch.set_float32_matmul_precision(before)

    def check() -> bool:
        a, b = pairs[0]
        if kind is dtype.tf32:
            a, b = ((x.view(torch.int32) & ~0x1FFF).view(plain) for x in (a, b))
        expected = a.double() @ b.double()
        error = (plan(*pairs[0]) - expected).abs().max() / expected.std()
        return bool(error <= side * torch.finfo(plain).eps)

    work = f"{kind.name}, {side}^3, {'column' if is_k_major else 'row'}-major b"
    ours = Side("fewbits", lambda index: plan(*pairs[index]))
    return compare(work, ours, [Side("cuBLAS", cublas)], device=device, check=check, copies=count)


def list_row(unit: int, length: int, device: str) -> Result:
    """Every side is a multiple of `unit` from 128 to 1024."""
    generator = random.Random(0)
    sizes = [[generator.randrange(128, 1025, unit) for _ in range(3)] for _ in range(length)]
    count = cold_copies(sum(2 * (m + n) * k for m, n, k in sizes))

    def matrices(rows: int, columns: int) -> list[torch.Tensor]:
        return [torch.randn(x[rows], x[columns], dtype=_BF16, device=device) for x in sizes]

    lists, plan = [(matrices(0, 2), matrices(2, 1)) for _ in range(count)], Gemm(_BF16, _BF16)

    def check() -> bool:
        triples = zip(plan(*lists[0]), *lists[0], strict=True)
        return all(is_product(d, a, b.t(), 2.0**-8) for d, a, b in triples)

    work = f"a list of {length}, sides in steps of {unit}"
    ours = Side("fewbits", lambda index: plan(*lists[index]))
    loop = Side("a loop of torch.mm", lambda index: list(map(torch.mm, *lists[index])))
    return compare(work, ours, [loop], device=device, check=check, copies=count)


def _fp8_pair(m: int, device: str) -> tuple[torch.Tensor, torch.Tensor]:
    x, w = (quantize(torch.randn(rows, _SIDE, device=device), _FP8) for rows in (m, _SIDE))
    return x, w.t()


def _tuning_row(device: str) -> Result:
    pair, plan = _fp8_pair(_SIDE, device), Gemm(_FP8, _FP8, _BF16, cache=CompileCache())
    with (
        tempfile.TemporaryDirectory() as empty,
        mock.patch.dict(os.environ, FEWBITS_CACHE_DIR=empty),
        records.set_aside(),
    ):
        start = time.perf_counter()
        plan.tune(*pair, candidates=_CANDIDATES, progress=False)
        seconds = time.perf_counter() - start
    _ahead.forget_plans()
    return Result(f"tune, {_CANDIDATES} candidates, from an empty store", seconds=seconds)


def _exported_row(m: int, device: str) -> Result:
    count = cold_copies((m + _SIDE) * _SIDE)
    pairs, plan = [_fp8_pair(m, device) for _ in range(count)], Gemm(_FP8, _FP8, _BF16)
    with tempfile.TemporaryDirectory() as parent:
        folder = plan.kernel(*pairs[0]).export(Path(parent, "fp8_gemm"))
        for step in (["-B", "build", "-DBUILD_SHARED_LIBS=ON"], ["--build", "build"]):
            subprocess.run(["cmake", *step], cwd=folder, check=True, stdout=subprocess.DEVNULL)
        library = ctypes.CDLL(str(folder / "build" / "libfp8_gemm.so"))
    sizes = [ctypes.c_int64(each) for each in (m, _SIDE, _SIDE)]
    library.fp8_gemm_workspace_bytes.restype = ctypes.c_size_t
    room = torch.empty(library.fp8_gemm_workspace_bytes(*sizes), dtype=torch.uint8, device=device)

    def exported(index: int) -> torch.Tensor:
        d = torch.empty(m, _SIDE, dtype=_BF16, device=device)
        tensors = [*(each for x in pairs[index] for each in buffers_of(x).present()), d, room]
        addresses = [*(x.data_ptr() for x in tensors), torch.cuda.current_stream().cuda_stream]
        if error := library.fp8_gemm(*sizes, *map(ctypes.c_void_p, addresses)):
            raise RuntimeError(f"the exported kernel returned CUDA's error {error}")
        return d

    return compare(
        f"exported fp8, {m} x {_SIDE} x {_SIDE}",
        Side("exported", exported),
        [Side("its plan", lambda index: plan(*pairs[index]))],
        device=device,
        check=lambda: torch.equal(exported(0), plan(*pairs[0])),
        copies=count,
    )
