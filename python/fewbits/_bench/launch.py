"""Measures what a kernel costs before it runs: the host's time, a compile and a load from disk."""

import copy
import functools
import statistics
import time
from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F
from torch import nn

from .. import _native
from .._quant import native
from .._runtime import compiler, store
from .._runtime.timing import ROUNDS
from .._tensor import fake_quantize
from .._tensor.quantize import quantize
from ..conv._functional import conv2d
from ..gemm import Gemm
from ..gemm._functional import linear
from ..nn import calibrate, convert
from .harness import Result, against, require
from .models.eager import host_rows
from .quantize_launch import fake_quantize_host_time

DEVICES = ("cpu", "cuda")
# This is fewer than the launch queue holds, so that the host never waits for the GPU.
_CALLS = 100

Run = Callable[[], torch.Tensor]


def run(device: str) -> Iterator[Result]:
    yield from fake_quantize_host_time()
    if device == "cpu":
        return
    with torch.no_grad():
        yield from host_times(device)
    yield from host_rows(device)

    with native.record_kernels() as sources:
        fake_quantize(torch.ones(16, 256, dtype=torch.bfloat16), "e3m2")
    yield from start_up("fake_quantize", sources[0])
    kernel = Gemm("e4m3:row", "e4m3:row", torch.bfloat16).kernel((4096, 4096, 4096))
    yield from start_up("an fp8 GEMM", str(kernel.source))


def host_times(device: str) -> Iterator[Result]:
    """Times calls that are so small that the host is the limit."""
    random = functools.partial(torch.randn, dtype=torch.bfloat16, device=device)
    rows, images = random(16, 256), random(1, 128, 8, 8)
    last = images.contiguous(memory_format=torch.channels_last)
    layer = nn.Linear(256, 256).to(rows)
    plain = functools.partial(F.linear, rows, layer.weight, layer.bias)
    yield host_time(
        "linear, bfloat16", lambda: linear(rows, layer.weight, layer.bias), plain, "F.linear"
    )
    convolution = nn.Conv2d(128, 128, 3, padding=1).to(images)
    yield from _layers("Linear", layer, rows)
    yield from _layers("Linear with no bias", nn.Linear(256, 256, bias=False).to(rows), rows)
    yield from _layers("Conv2d", convolution, images)
    convolution = copy.deepcopy(convolution).to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    yield from _layers("Conv2d, channels last", convolution, last)

    result = {"out_scheme": "int8", "out_scale": 1 / 40}
    codes, weight = quantize(rows, "int8"), quantize(layer.weight, "int8:row")
    ours = functools.partial(linear, codes, weight, layer.bias, **result)  # type: ignore[arg-type]
    yield host_time("linear, requantized", ours, lambda: layer(rows), "nn.Linear")
    codes, weight = quantize(last, "int8"), quantize(convolution.weight, "int8:axis0")
    ours = functools.partial(conv2d, codes, weight, convolution.bias, padding=1, **result)  # type: ignore[arg-type]
    yield host_time("conv2d, requantized", ours, lambda: convolution(last), "nn.Conv2d")


def _layers(name: str, plain: nn.Module, x: torch.Tensor) -> Iterator[Result]:
    for kind, weights, inputs in (
        ("packed", "int4:32" if x.dim() == 2 else "int8:row", None),
        ("inputs by row", "int8:row", "int8:row"),
        ("calibrated inputs", "int8:row", "int8"),
    ):
        layer = copy.deepcopy(plain)
        convert(layer, weights, inputs)
        if inputs == "int8":
            calibrate(layer, [x])
        ours, theirs = functools.partial(layer, x), functools.partial(plain, x)
        yield host_time(f"{name}, {kind}", ours, theirs, f"nn.{type(plain).__name__}")


def host_time(name: str, ours: Run, theirs: Run, peer: str) -> Result:
    work, found, expected = f"host time of {name}", ours(), theirs().float()
    values = found.dequantize() if hasattr(found, "scheme") else found
    require(bool((values - expected).norm() < 0.15 * expected.norm()), work)

    def each_call(function: Run) -> float:
        if expected.is_cuda:
            torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(_CALLS):
            function()
        return (time.perf_counter() - start) / _CALLS

    rounds = [(each_call(ours), each_call(theirs)) for _ in range(3 * ROUNDS)]
    own, other = map(statistics.median, zip(*rounds, strict=True))
    return against(work, own, peer, other)


def start_up(name: str, source: str) -> Iterator[Result]:
    index = torch.cuda.current_device()
    target = compiler.target_of(_native.runtime.gpu(index).capability)
    compiling = _seconds(lambda: compiler.compile_kernel(source, target, reuse=False))
    yield Result(f"a cold compile of {name}", seconds=compiling)
    if store.directory() is not None:
        # A new cache holds no kernel, so each load reads the store.
        loading = _seconds(lambda: compiler.load_kernel(source, index, _native.CompileCache()))
        yield Result(f"a load from disk of {name}", seconds=loading)


def _seconds(action: Callable[[], object]) -> float:
    times = []
    for _ in range(3):
        start = time.perf_counter()
        action()
        times.append(time.perf_counter() - start)
    return statistics.median(times)
