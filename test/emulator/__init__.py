"""Runs GPU kernels on the CPU, by interpreting the PTX that NVRTC makes of them.

It finds wrong indices, accesses outside a tensor, missing waits and proxy fences, and hangs. It
says nothing of speed, the rest of memory order, the driver or ptxas, so a GPU is still needed.
"""

import contextlib
import copy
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
from fewbits._native.gemm_call import Launcher
from fewbits._ops import cache
from fewbits._ops.call import buffers_of
from fewbits._quant import forms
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
    headers = compiler.headers_of(source)
    target = compiler.target_of(capability).replace("sm_", "compute_")
    options = [f"--gpu-architecture={target}", *compiler._OPTIONS]
    return Program(nvrtc.nvrtc().compile(source, headers, options)[0].decode())


def _region(tensor, is_writable):
    """All of its storage, as a GPU's allocator would see it. Packed codes are written by words."""
    storage = tensor.untyped_storage()
    return storage.data_ptr(), storage.nbytes() + -storage.nbytes() % 4 * is_writable, is_writable


def _run(program, arguments, shape, regions, row):
    constants = (*arguments, *program.variables.values())
    regions = [*regions, *((array.ctypes.data, array.size, False) for array in constants)]
    lists = (np.array(each, np.uint64).tobytes() for each in (shape, regions))
    if fault := _library().run(program.text(arguments, row), *lists, len(regions)):
        raise RuntimeError(fault.decode())


class _Stream:
    """Stands in for the GPU's stream during one call."""

    def __init__(self, read, written, capability=90):
        self._regions = [_region(x, False) for x in read] + [_region(x, True) for x in written]
        self._capability, self._scratch = capability, []

    def scratch(self, size):
        self._scratch.append(room := aligned(b"\xff" * max(size, 1)))
        self._regions.append((room.ctypes.data, size, True))
        return room.ctypes.data

    def encode(self, address, size, sizes, byte_strides, box, swizzle_bytes, walk):
        """Returns a tensor map. It makes the driver's checks too."""
        spare, line_bytes = 5 - len(sizes), box[0] * size
        assert not any(each % 16 for each in (address, line_bytes, *byte_strides))
        assert max(box) <= 256 and min(sizes) > 0
        assert swizzle_bytes in (0, line_bytes) and swizzle_bytes in (0, 32, 64, 128)
        assert all(-16 <= min(ends) <= max(ends) < 16 and 0 < step <= 8 for *ends, step in walk)
        strides = [size, *byte_strides, *[0] * spare]
        extents = [*sizes, *[1] * spare, *box, *[1] * spare]
        steps = [number for axis in walk for number in axis] or [0] * 9
        return struct.pack("6Q12I9b23x", address, *strides, *extents, size, swizzle_bytes, *steps)

    def launch(self, source, blocks, rows, threads, cluster, shared_bytes, addresses):
        program = _program(source, self._capability)
        shared_bytes += program.static_shared_bytes
        assert shared_bytes <= choice.CHIPS[self._capability].shared_bytes
        sizes = program.parameter_bytes
        pointers = (ctypes.c_void_p * len(sizes)).from_address(addresses)
        arguments = [aligned(ctypes.string_at(*each)) for each in zip(pointers, sizes, strict=True)]
        assert sum(sizes) <= 32764
        for row in range(rows):
            _run(program, arguments, (blocks, threads, cluster, shared_bytes), self._regions, row)


class _Launcher:
    """Has the native Launcher send its kernels to the emulator."""

    def __init__(self, program, capability):
        self._native, self._capability = Launcher(program), capability
        self._written = None if program.problem.derives_scales else 1

    def for_rows(self, *arguments):
        found = copy.copy(self)
        found._native = self._native.for_rows(*arguments)
        return found

    def list_capacities(self):
        return self._native.list_capacities()

    def run(self, call, d):
        self._native.run_on(call, d, self._stream([call], d if isinstance(d, tuple) else (d,)))

    def run_list(self, launchers, calls, results):
        native = [each._native for each in launchers]
        Launcher.run_list_on(native, calls, results, self._stream(calls, results))

    def _stream(self, calls, results):
        tensors = [x for call in calls for name, x in call.tensors() if name != "out"]
        read = [each for x in (*tensors, *results) for each in buffers_of(x).present()]
        written = [each for x in results for each in buffers_of(x).present()[: self._written]]
        return _native.test.EmulatedStream(_Stream(read, written, self._capability))


def _on_emulator(product, problem):
    """Stands in for the choice of the CPU's kernel."""
    chip = choice.CHIPS[product.choices.arch or 90]._replace(multiprocessors=_MULTIPROCESSORS)
    found = OnNvidia(problem, chip, product.constraints, -1)
    found.launcher = functools.partial(_Launcher, capability=chip.capability)
    found.is_native = False
    found.takes_any_rows &= problem.input_floats is None
    return found


@contextlib.contextmanager
def _choosing_by(on_cpu):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_devices, "on_cpu", on_cpu)
        patch.setattr(cache, "plans", {})
        yield


# Inside the first, products of CPU tensors run the GPU's kernels. The second undoes that.
emulated = functools.partial(_choosing_by, _on_emulator)
not_emulated = functools.partial(_choosing_by, _devices.on_cpu)


def _tensors_in(given):
    if isinstance(given, tuple | list):
        return [x for each in given for x in _tensors_in(each)]
    return [given] if isinstance(given, torch.Tensor) else []


def _emulating(function):
    def run(*given):
        stream = _Stream([], _tensors_in(given))
        return function(*given[:-1], _native.test.EmulatedStream(stream))

    return run


@contextlib.contextmanager
def emulated_prologues():
    """Inside it, CPU tensors take the GPU's kernel for prologues."""
    native = _native.quant.Prologue
    with pytest.MonkeyPatch.context() as patch:
        for name in ("evaluate", "quantize", "fake_quantize"):
            patch.setattr(native, name, _emulating(getattr(native, name)))
        yield


@contextlib.contextmanager
def emulated_updates():
    """Inside it, CPU tensors take the GPU's kernel for an optimizer's step."""
    native = _native.quant.Update
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(native, "run", _emulating(native.run))
        yield


@contextlib.contextmanager
def emulated_activations():
    """Inside it, CPU tensors take the GPU's kernels for pooling and recoding."""
    quant = _native.quant
    with pytest.MonkeyPatch.context() as patch:
        for owner, name in (
            (quant, "pool"),
            (quant.Recoding, "to_codes"),
            (quant.Recoding, "to_floats"),
        ):
            patch.setattr(owner, name, _emulating(getattr(owner, name)))
        yield


@contextlib.contextmanager
def emulated_schemes():
    """Inside it, CPU tensors are quantized by the GPU's kernels for simple schemes."""
    with pytest.MonkeyPatch.context() as patch:
        for name in ("quantize", "fake_quantize"):
            patch.setattr(_native.quant, name, _emulating(getattr(_native.quant, name)))
        yield


@contextlib.contextmanager
def emulated_forms():
    """Inside it, a training layer's CPU tensors take the GPU's kernel for their two forms."""
    native = _native.quant.FormsQuantizer
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(native, "run", _emulating(native.run))
        patch.setattr(forms, "has_kernel", lambda x: True)
        yield


@contextlib.contextmanager
def emulated_levels():
    """Inside it, CPU tensors take the GPU's kernels for levels and rotations."""
    with pytest.MonkeyPatch.context() as patch:
        for name in ("convert_levels", "rotate"):
            patch.setattr(_native.quant, name, _emulating(getattr(_native.quant, name)))
        yield
