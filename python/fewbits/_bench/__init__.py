"""`fewbits bench` times our kernels beside their peers, in one run."""

import dataclasses
import json
import platform
import sys
from collections.abc import Iterator, Sequence

import torch

from .. import _native
from .._runtime.version import __version__
from . import (
    accumulator,
    activations,
    adapters,
    block_scales,
    casts,
    compat,
    conv,
    cpu_dynamic,
    cpu_floor,
    cpu_gguf,
    cpu_int8,
    cpu_weight_only,
    epilogues,
    experts,
    floor,
    gemm,
    launch,
    layers,
    levels,
    mma_sync,
    models,
    optimizers,
    portable,
    prologues,
    schemes,
    stalls,
    training,
    webgpu,
    weight_only,
    workbench,
)
from .harness import Result

# Each suite is a module with DEVICES and `run(device) -> Iterator[Result]`.
SUITES = {
    module.__name__.rpartition(".")[2]: module
    for module in (
        *(casts, schemes, compat, cpu_int8, cpu_weight_only, webgpu, gemm, weight_only, conv),
        *(cpu_gguf, cpu_floor, cpu_dynamic),
        *(layers, block_scales, mma_sync, floor, experts, stalls, workbench),
        *(
            epilogues,
            prologues,
            activations,
            levels,
            portable,
            launch,
            models,
            accumulator,
            training,
            adapters,
            optimizers,
        ),
    )
}


def run(suites: Sequence[str], devices: Sequence[str], as_json: bool) -> None:
    machine = describe_machine(devices)
    if not as_json:
        print("; ".join(f"{name}: {value}" for name, value in machine.items()))
    rows, heading = [], None
    for suite, device, result in _results(suites, devices):
        rows.append({"suite": suite, "device": device, **dataclasses.asdict(result)})
        if as_json:
            continue
        if heading != (heading := (suite, device)):
            print(f"\n{f'{suite} on {device}':48}{'ours':>10}{'peer':>10}{'ratio':>7}")
        print(_line(result), flush=True)
    if as_json:
        json.dump({"machine": machine, "results": rows}, sys.stdout, indent=1)
        print()
    elif not rows:
        needed = "the CPU" if "cuda" in devices else "an NVIDIA GPU"
        print(f"Nothing to run: {', '.join(suites)} has rows only for {needed}.")


def describe_machine(devices: Sequence[str]) -> dict[str, str]:
    threads, isa = torch.get_num_threads(), _native.runtime.active_isa()
    machine = {
        "fewbits": __version__,
        "torch": str(torch.__version__),
        "cpu": f"{platform.machine()}, {isa}, {threads} threads",
    }
    return machine | ({"gpu": torch.cuda.get_device_name()} if "cuda" in devices else {})


def _results(suites: Sequence[str], devices: Sequence[str]) -> Iterator[tuple[str, str, Result]]:
    for suite in suites:
        module = SUITES[suite]
        for device in (device for device in devices if device in module.DEVICES):
            torch.manual_seed(0)
            with torch.no_grad():
                yield from ((suite, device, result) for result in module.run(device))


def _line(result: Result) -> str:
    ratio = "" if result.ratio is None else f"{result.ratio:.2f}"
    return (
        f"{result.work:48}{_duration(result.seconds):>10}{_duration(result.peer_seconds):>10}"
        f"{ratio:>7}  {result.peer}"
    ).rstrip()


def _duration(seconds: float | None) -> str:
    if seconds is None:
        return ""
    if seconds >= 1:
        return f"{seconds:.2f} s"
    return f"{seconds * 1e6:.1f} us" if seconds < 1e-3 else f"{seconds * 1e3:.2f} ms"
