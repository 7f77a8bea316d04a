"""What a GPU kernel costs before it runs: the host's time, a compile, and a load from disk."""

import statistics
import time
from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F

from .. import _native
from .._quant import native
from .._runtime import compiler, store
from .._runtime.timing import ROUNDS
from .._tensor.quantize import fake_quantize, quantize
from ..gemm import Gemm
from ..gemm._functional import linear
from .harness import Result, require

DEVICES = ("cuda",)
# Fewer than the launch queue holds, so that the host never waits for the GPU.
_CALLS = 200


def run(device: str) -> Iterator[Result]:
    x, w = (torch.randn(rows, 256, dtype=torch.bfloat16, device=device) for rows in (16, 256))
    yield _host_time("bfloat16", x, w)
    yield _host_time("int8:row", x, w)

    with native.record_kernels() as sources:
        fake_quantize(x.cpu(), "e3m2")
    yield from _start_up("fake_quantize", sources[0])
    large = quantize(x.new_ones(4096, 4096), "e4m3:row")
    kernel = Gemm("e4m3:row", "e4m3:row", torch.bfloat16).kernel(large, large.t())
    yield from _start_up("an fp8 GEMM", str(kernel.source))


def _host_time(scheme: str, x: torch.Tensor, w: torch.Tensor) -> Result:
    work, bias = f"host time of linear, {scheme}", w[:, 0].contiguous()
    a, b = (each if scheme == "bfloat16" else quantize(each, scheme) for each in (x, w))
    expected = F.linear(x, w, bias).float()
    require(bool((linear(a, b, bias) - expected).norm() < 0.03 * expected.norm()), work)

    def each_call(function: Callable[..., object], *arguments: torch.Tensor) -> float:
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(_CALLS):
            function(*arguments)
        return (time.perf_counter() - start) / _CALLS

    rounds = [
        (each_call(linear, a, b, bias), each_call(F.linear, x, w, bias)) for _ in range(ROUNDS)
    ]
    own, peer = map(statistics.median, zip(*rounds, strict=True))
    return Result(work, peer / own, "F.linear", own, peer)


def _start_up(name: str, source: str) -> Iterator[Result]:
    index = torch.cuda.current_device()
    target = compiler.target_of(_native.runtime.gpu(index).capability)
    compiling = _seconds(lambda: compiler.compile_kernel(source, target, reuse=False))
    yield Result(f"a cold compile of {name}", seconds=compiling)
    if store.directory() is not None:
        loading = _seconds(lambda: compiler.load_kernel(source, index))
        yield Result(f"a load from disk of {name}", seconds=loading)


def _seconds(action: Callable[[], object]) -> float:
    times = []
    for _ in range(3):
        start = time.perf_counter()
        action()
        times.append(time.perf_counter() - start)
    return statistics.median(times)
