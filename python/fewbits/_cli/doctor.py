"""`fewbits doctor` tries each back end."""

import argparse
import json
import platform
from collections.abc import Callable, Iterator
from functools import partial
from typing import Literal, NamedTuple

import torch

from .. import _native, webgpu
from .._runtime.nvrtc import nvrtc
from .._runtime.version import __version__
from .._tensor import fake_quantize
from ..webgpu._devices import find_adapter
from . import cache, options

HELP = "Say which back ends work here, and why the others do not."

_PROBE = 'extern "C" __global__ void probe(int* x) { *x = 1; }'


class Finding(NamedTuple):
    """The state of one part. It is "broken" if it is there but fails."""

    part: str
    state: Literal["works", "absent", "broken"]
    detail: str


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_json(parser)


def run(arguments: argparse.Namespace) -> int:
    versions = {
        "fewbits": __version__,
        "torch": str(torch.__version__),
        "python": platform.python_version(),
        "system": f"{platform.system()} {platform.machine()}",
    }
    findings = [_tried("cpu", _cpu), *_cuda(), _nvrtc(), *_webgpu(), _store()]
    if arguments.json:
        rows = [finding._asdict() for finding in findings]
        print(json.dumps({"versions": versions, "findings": rows}, indent=2))
    else:
        print(", ".join(f"{name} {version}" for name, version in versions.items()))
        for part, state, detail in findings:
            print(f"{part:<10}{state:<8}{detail}")
    return int(any(finding.state == "broken" for finding in findings))


def _tried(part: str, probe: Callable[[], str]) -> Finding:
    try:
        return Finding(part, "works", probe())
    except Exception as error:  # One broken part must not hide the others.
        return Finding(part, "broken", " ".join(str(error).split()) or type(error).__name__)


def _check_cast(cast: Callable[[torch.Tensor, str], torch.Tensor], device: str = "cpu") -> None:
    rounded = cast(torch.tensor([1.1, -1e6], device=device), "e5m2").tolist()
    if rounded != [1, -57344]:
        raise RuntimeError(f"1.1 and -1e6 became {rounded} in e5m2, not 1 and -57344")


def _cpu() -> str:
    _check_cast(fake_quantize)
    runtime = _native.runtime
    supported = ", ".join(runtime.supported_isas())
    return f"{runtime.active_isa()} (of {supported}), {torch.get_num_threads()} threads"


def _cuda() -> Iterator[Finding]:
    if torch.version.hip:
        yield Finding("cuda", "absent", "torch is built for ROCm, which takes the portable path")
    elif not torch.version.cuda:
        yield Finding("cuda", "absent", "this torch is built without CUDA: install a CUDA build")
    elif not torch.cuda.is_available():
        try:
            _native.runtime.gpu(0)
            cause = f"the driver may be too old for torch's CUDA {torch.version.cuda}"
        except RuntimeError as error:
            cause = str(error)
        yield Finding("cuda", "absent", f"torch finds no GPU: {cause}")
    else:
        yield from (_tried(f"cuda:{i}", partial(_gpu, i)) for i in range(torch.cuda.device_count()))


def _gpu(index: int) -> str:
    _check_cast(fake_quantize, f"cuda:{index}")
    return f"{torch.cuda.get_device_name(index)}, sm_{_native.runtime.gpu(index).capability}"


def _nvrtc() -> Finding:
    try:
        compiler = nvrtc()
    except RuntimeError as error:
        return Finding("nvrtc", "absent", str(error))

    def probe() -> str:
        compiler.compile(_PROBE, {}, ["--gpu-architecture=sm_80"])
        return f"{'.'.join(map(str, compiler.version))}, {compiler.path}"

    return _tried("nvrtc", probe)


def _webgpu() -> Iterator[Finding]:
    def probe(adapter: webgpu.Adapter) -> str:
        _check_cast(
            lambda x, scheme: torch.as_tensor(webgpu.fake_quantize(x, scheme, adapter=adapter))
        )
        return f"{adapter}, {adapter.kind}"

    try:
        find_adapter(0, "fewbits.webgpu")
    except (ImportError, OSError, RuntimeError) as error:
        yield Finding("webgpu", "absent", str(error))
    else:
        yield from (
            _tried(f"webgpu:{each.index}", partial(probe, each)) for each in webgpu.adapters()
        )


def _store() -> Finding:
    found = cache.summary()
    return Finding(
        "store", "absent" if found["fault"] else "works", "; ".join(cache.described(found))
    )
