"""Runs the GEMM's GPU kernels on the CPU, by interpreting the PTX that NVRTC makes of them.

It finds wrong indices, accesses outside a tensor, missing waits and proxy fences, and hangs. It
says nothing of speed, the rest of memory order, the driver or ptxas, so a GPU is still needed.
"""

import contextlib
import ctypes
import functools
import hashlib
import os
import struct
import subprocess
from pathlib import Path

import numpy as np
import pytest

from emulator.ptx import Program, aligned
from fewbits._ops.problem import D_BUFFER
from fewbits._runtime import compiler, nvrtc
from fewbits.gemm import _calls
from fewbits.gemm._gpu import choice, running

_FOLDER = Path(__file__).parent
# Few, so that small problems give each block several tiles.
_MULTIPROCESSORS = 4


@functools.cache
def _library():
    sources = sorted([*_FOLDER.glob("*.h"), *_FOLDER.glob("*.cpp")])
    digest = hashlib.sha256(b"".join(each.read_bytes() for each in sources)).hexdigest()
    path = Path(os.environ["FEWBITS_CACHE_DIR"], f"emulator-{digest}")
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = f"{path}.{os.getpid()}"
        flags = ["-std=c++17", "-O1", "-shared", "-fPIC", "-ffp-contract=off", "-o", partial]
        subprocess.run([os.environ.get("CXX", "c++"), *flags, _FOLDER / "run.cpp"], check=True)
        os.replace(partial, path)
    library = ctypes.CDLL(str(path))
    library.run.restype = ctypes.c_char_p
    return library


@functools.cache
def _program(source, capability):
    headers = {}
    compiler._collect_headers(source, headers)
    target = compiler.target_of(capability).replace("sm_", "compute_")
    options = [f"--gpu-architecture={target}", *compiler._OPTIONS]
    return Program(nvrtc.nvrtc().compile(source, headers, options)[0].decode())


def _tensor_map(shape, buffers):
    """It makes the driver's checks too."""
    spare, size = 5 - len(shape.sizes), shape.element_bytes
    address, line_bytes = buffers[shape.buffer].data_ptr(), shape.box[0] * size
    assert not any(each % 16 for each in (address, line_bytes, *shape.byte_strides))
    assert max(shape.box) <= 256 and min(shape.sizes) > 0
    assert shape.swizzle_bytes in (0, line_bytes) and shape.swizzle_bytes in (0, 32, 64, 128)
    strides = [size, *shape.byte_strides, *[0] * spare]
    extents = [*shape.sizes, *[1] * spare, *shape.box, *[1] * spare]
    assert all(
        -16 <= min(corners) <= max(corners) < 16 and 0 < step <= 8 for *corners, step in shape.walk
    )
    walk = [number for axis in shape.walk for number in axis] or [0] * 9
    return struct.pack("6Q12I9b23x", address, *strides, *extents, size, shape.swizzle_bytes, *walk)


def _region(tensor, is_writable):
    """All of its storage, as a GPU's allocator would see it. Packed codes are written by words."""
    storage = tensor.untyped_storage()
    return storage.data_ptr(), storage.nbytes() + -storage.nbytes() % 4 * is_writable, is_writable


class _Gemm:
    """Stands in for the native GpuGemm."""

    def __init__(self, call, launches, workspace_bytes, capability):
        self._call, self._launches, self._capability = call, launches, capability
        self._workspace_bytes = workspace_bytes

    def run(self, buffers, alpha, beta):
        workspace = aligned(b"\xff" * self._workspace_bytes)
        problem = self._call.bound(buffers, alpha, beta)
        for launch in self._launches:
            program = _program(launch.source, self._capability)
            maps = [_tensor_map(each, buffers) for each in launch.maps]
            address = struct.pack("Q", workspace.ctypes.data)
            arguments = [aligned(x) for x in (problem, address, *maps, *[bytes(128)] * 3)]
            regions = [_region(x, i == D_BUFFER) for i, x in enumerate(buffers) if x is not None]
            for array in (workspace, *arguments, *program.variables.values()):
                regions.append((array.ctypes.data, array.size, array is workspace))
            assert launch.shared_bytes <= choice.CHIPS[self._capability].shared_bytes
            shape = launch.blocks, launch.threads, launch.cluster, launch.shared_bytes
            lists = (np.array(each, np.uint64).tobytes() for each in (shape, regions))
            if fault := _library().run(program.text(arguments), *lists, len(regions)):
                raise RuntimeError(fault.decode())


class _Kernel:
    """Stands in for the CPU's kernel."""

    def __init__(self, recipe, problem):
        chip = choice.CHIPS[recipe.constraints.arch or 90]._replace(
            multiprocessors=_MULTIPROCESSORS
        )
        self._choice = family, configs, _ = choice.choose(problem, chip, recipe.constraints)
        launcher = functools.partial(_Gemm, capability=chip.capability)
        self.run = running.runner(problem, family, configs[0], -1, launcher)

    def describe(self):
        kernel = _calls.gpu_kernel(self._choice)
        return kernel.name, kernel.notes


@contextlib.contextmanager
def emulated():
    """Inside it, products of CPU tensors run the GPU's kernels."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_calls, "_choose_for_cpu", _Kernel)
        patch.setattr(_calls, "_prepared", {})
        yield
