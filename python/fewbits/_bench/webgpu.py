"""Times `fake_quantize` on buffers that stay on the default WebGPU adapter, beside a copy shader.

Times are the host's, over a queue of calls, so they include whatever launching does not overlap.
"""

import sys
from collections.abc import Callable, Iterator

import torch

from .. import webgpu
from .._runtime.timing import Side
from .._tensor import quantize as _quantize
from ..webgpu._commands import Commands
from ..webgpu._memory import VECTOR_BYTES, Memory
from .harness import Result, compare

# The tensors start on the CPU, whichever adapter then works on them.
DEVICES = ("cpu",)
SCHEMES = ("e4m3", "int8:row", "mxfp4", "nvfp4", "int4:128:zp")

COPY = """
@group(0) @binding(1) var<storage, read> input: array<vec4u>;
@group(0) @binding(2) var<storage, read_write> output: array<vec4u>;

@compute @workgroup_size(THREADS)
fn copy(@builtin(global_invocation_id) id: vec3u, @builtin(num_workgroups) groups: vec3u) {
  let index = id.y * groups.x * THREADS + id.x;
  if index < arrayLength(&input) { output[index] = input[index]; }
}
"""


def run(_: str) -> Iterator[Result]:
    try:
        is_software = webgpu.upload(torch.empty(0)).adapter.kind == "software"
    except (ImportError, RuntimeError) as error:
        print(f"The webgpu suite is left out. {error}", file=sys.stderr)
        return
    side, calls = (2048, 1) if is_software else (16384, 16)
    values = torch.randn(side, side)
    x, y = webgpu.upload(values), webgpu.upload(torch.empty_like(values))
    assert isinstance(x, webgpu.Buffer) and isinstance(y, webgpu.Buffer)
    for name in SCHEMES:
        yield _row(name, values, x, y, calls)


def _row(name: str, values: torch.Tensor, x: webgpu.Buffer, y: webgpu.Buffer, calls: int) -> Result:
    flag = Memory(x._device, 4)

    def queued(label: str, launch: Callable[[], object]) -> Side:
        def call(index: int) -> None:
            launch()
            if index == calls - 1:
                flag.read((1,), torch.int32)

        return Side(label, call)

    def simulate() -> webgpu.Buffer:
        webgpu.fake_quantize(x, name, out=y)
        return y

    peer = f"copy shader on {x.adapter}"
    return compare(
        f"fake_quantize {name}, float32",
        queued("fewbits", simulate),
        [queued(peer, lambda: copy(x, y, 256)), queued(peer, lambda: copy(x, y, 128))],
        device="cpu",
        check=lambda: torch.equal(simulate().download(), _quantize.fake_quantize(values, name)),
        copies=calls,
    )


def copy(x: webgpu.Buffer, y: webgpu.Buffer, threads: int) -> None:
    device = x._device
    pipeline, commands = (
        device.pipeline(COPY.replace("THREADS", f"{threads}u"), "copy"),
        Commands(device),
    )
    step = 1 << (device.binding_bytes.bit_length() - 1)
    for source, target in zip(x._memory.pages, y._memory.pages, strict=True):
        for offset in range(0, source.size, step):
            part = {"offset": offset, "size": min(step, source.size - offset)}
            resources = {1: {"buffer": source, **part}, 2: {"buffer": target, **part}}
            commands.dispatch(pipeline, resources, part["size"] // VECTOR_BYTES // threads)
    commands.submit()
