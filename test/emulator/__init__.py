"""Runs GPU kernels on the CPU, by interpreting the PTX that NVRTC makes of them.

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
import torch

from emulator.ptx import Program, aligned
from fewbits import _native
from fewbits._native.gemm_call import Role, bound_problem
from fewbits._ops import front_end
from fewbits._ops.call import Call, Raw, buffers_of
from fewbits._runtime import compiler, nvrtc
from fewbits.gemm import _devices
from fewbits.gemm._gpu import choice
from fewbits.gemm._nvidia import OnNvidia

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


def _tensor_map(shape, operand):
    """It makes the driver's checks too."""
    spare, size = 5 - len(shape.sizes), shape.element_bytes
    address, line_bytes = buffers_of(operand).codes.data_ptr(), shape.box[0] * size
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


def _run(program, arguments, shape, regions):
    constants = (*arguments, *program.variables.values())
    regions = [*regions, *((array.ctypes.data, array.size, False) for array in constants)]
    lists = (np.array(each, np.uint64).tobytes() for each in (shape, regions))
    if fault := _library().run(program.text(arguments), *lists, len(regions)):
        raise RuntimeError(fault.decode())


class _Launcher:
    """Stands in for the native Launcher, but for its quantizing."""

    def __init__(self, program, capability):
        self._program, self._capability = program, capability

    def run(self, call, d):
        for staging in self._program.stagings:
            name = staging.role.name.lower()
            source = buffers_of(getattr(call, name))
            staged = torch.empty(staging.problem.d.shape, dtype=staging.dtype)
            self._launch(
                staging.problem, [staging.launch], Call(Raw.of(source), source.codes), staged
            )
            call = call._replace(**{name: Raw.of(source._replace(codes=staged))})
        program = self._program
        self._launch(program.problem, program.launches, call, d, program.workspace_bytes)

    def _launch(self, problem, launches, call, d, workspace_bytes=0):
        workspace = aligned(b"\xff" * workspace_bytes)
        results = d if isinstance(d, tuple) else (d,)
        bound, extras = bound_problem(problem, call, d)
        tensors = [x for name, x in call.tensors() if name != "out"]
        buffers = [each for x in (*tensors, *results) for each in buffers_of(x).present()]
        weights = (call.b, *call.more_b)
        written = [
            each
            for x in results
            for each in buffers_of(x).present()[: None if problem.derives_scales else 1]
        ]
        for launch in launches:
            program = _program(launch.source, self._capability)
            operands = {Role.A: [call.a], Role.B: weights, Role.D: results}
            maps = [
                b"".join(
                    _tensor_map(x, operands[role][x.sibling]) for x in launch.maps if x.role == role
                )
                for role in operands
            ]
            maps = [each.ljust(128 * len(weights), b"\0") for each in maps]
            address = struct.pack("Q", workspace.ctypes.data)
            arguments = [aligned(x) for x in (bound, address, *[extras] * bool(extras), *maps)]
            regions = [_region(x, False) for x in buffers] + [_region(x, True) for x in written]
            regions.append((workspace.ctypes.data, workspace.size, True))
            assert launch.shared_bytes <= choice.CHIPS[self._capability].shared_bytes
            shape = launch.blocks, launch.threads, launch.cluster, launch.shared_bytes
            _run(program, arguments, shape, regions)


def _on_emulator(product, problem):
    """Stands in for the choice of the CPU's kernel."""
    chip = choice.CHIPS[product.choices.arch or 90]._replace(multiprocessors=_MULTIPROCESSORS)
    found = OnNvidia(problem, chip, product.constraints, -1)
    found.launcher = functools.partial(_Launcher, capability=chip.capability)
    found.is_native = False
    return found


@contextlib.contextmanager
def _choosing_by(on_cpu):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_devices, "on_cpu", on_cpu)
        patch.setattr(front_end, "plans", {})
        yield


# Inside the first, products of CPU tensors run the GPU's kernels. The second undoes that.
emulated = functools.partial(_choosing_by, _on_emulator)
not_emulated = functools.partial(_choosing_by, _devices.on_cpu)


class _Stream:
    """Stands in for the GPU's stream during one quantization."""

    def __init__(self, arguments):
        flat = [
            x for each in arguments for x in (each if isinstance(each, tuple | list) else [each])
        ]
        self._regions = [_region(x, True) for x in flat if isinstance(x, torch.Tensor)]
        self._scratch = []

    def scratch(self, size):
        self._scratch.append(room := aligned(b"\xff" * max(size, 1)))
        self._regions.append((room.ctypes.data, size, True))
        return room.ctypes.data

    def launch(self, source, blocks, threads, address):
        program = _program(source, 90)
        arguments = [aligned(ctypes.string_at(address, program.parameter_bytes[0]))]
        _run(program, arguments, (blocks, threads, 1, program.static_shared_bytes), self._regions)


def _emulating(function):
    return lambda *given: function(*given[:-1], _native.test.EmulatedStream(_Stream(given)))


@contextlib.contextmanager
def emulated_prologues():
    """Inside it, CPU tensors take the GPU's kernel for prologues."""
    native = _native.quant.Prologue
    with pytest.MonkeyPatch.context() as patch:
        for name in ("evaluate", "quantize", "fake_quantize"):
            patch.setattr(native, name, _emulating(getattr(native, name)))
        yield


@contextlib.contextmanager
def emulated_levels():
    """Inside it, CPU tensors take the GPU's kernels for levels and rotations."""
    with pytest.MonkeyPatch.context() as patch:
        for name in ("convert_levels", "rotate"):
            patch.setattr(_native.quant, name, _emulating(getattr(_native.quant, name)))
        yield
