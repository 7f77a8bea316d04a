"""Builds an exported kernel and calls it as a C program would, by what its header says."""

import ctypes
import os
import re
import shutil
import subprocess
from pathlib import Path

import torch

import emulator

_C_TYPES = {"int64_t": ctypes.c_int64, "double": ctypes.c_double, "float": ctypes.c_float}
_FUNCTIONS = {
    "ceil_div": lambda a, b: -(-a // b),
    "floor_div": lambda a, b: a // b,
    "at_most": min,
    "at_least": max,
}


class _MapShape(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_int) for name in ("element_bytes", "swizzle_bytes", "rank")),
        ("is_im2col", ctypes.c_bool),
        ("sizes", ctypes.c_uint64 * 5),
        ("byte_strides", ctypes.c_uint64 * 4),
        ("box", ctypes.c_uint32 * 5),
        *(
            (name, ctypes.c_int * count)
            for name, count in (("lower", 3), ("upper", 3), ("steps", 5))
        ),
    )


def build_with_cmake(folder):
    for step in (["-B", "build", "-DBUILD_SHARED_LIBS=ON"], ["--build", "build"]):
        subprocess.run(["cmake", *step], cwd=folder, check=True)
    return folder / "build" / f"lib{folder.name}.so"


def _build_for_the_emulator(folder):
    shutil.copy(Path(__file__).with_name("exported_runtime.h"), folder / "include/export/runtime.h")
    flags = ["-std=c++17", "-shared", "-fPIC", "-Wall", "-Werror", "-Iinclude", "-o", "launcher.so"]
    subprocess.run(
        [os.environ.get("CXX", "c++"), *flags, f"{folder.name}.cpp"], cwd=folder, check=True
    )
    return folder / "launcher.so"


class Exported:
    """On the CPU, its launches go to the emulator."""

    def __init__(self, kernel, folder, device):
        self.folder, self.name, self.device = kernel.export(folder), folder.name, device
        self._arch, self.header = kernel.arch, (folder / f"{self.name}.h").read_text()
        build = build_with_cmake if device == "cuda" else _build_for_the_emulator
        self._library = ctypes.CDLL(str(build(folder)))
        declared = re.search(rf"^int {self.name}\((.*?)\);", self.header, re.S | re.M)[1]
        self._parameters = {x.split()[-1]: x.split()[-2] for x in declared.split(",")}

    def _sized(self, function, result, sizes):
        found = getattr(self._library, f"{self.name}_{function}")
        found.restype = result
        return found(*map(ctypes.c_int64, sizes))

    def refusal(self, *sizes):
        found = self._sized("refusal", ctypes.c_char_p, sizes)
        return found and found.decode()

    def __call__(self, sizes, **given):
        """Takes a tensor or a number for each parameter, and checks each tensor's bytes."""
        given |= dict(zip(self._parameters, sizes, strict=False))
        comments = re.sub(r"\n// {4,}", " ", self.header)
        for name, formula in re.findall(r"//   (\w+): .* It has (.*) bytes\.", comments):
            assert given[name].nbytes == eval(formula, _FUNCTIONS | given), name
        room = self._sized("workspace_bytes", ctypes.c_size_t, sizes)
        memory = torch.full((room + 256,), 255, dtype=torch.uint8, device=self.device)
        given |= {"workspace": memory[-memory.data_ptr() % 256 :], "stream": None}
        assert given.keys() == self._parameters.keys()
        arguments = [
            _C_TYPES.get(kind, ctypes.c_void_p)(x.data_ptr() if torch.is_tensor(x) else x)
            for kind, x in ((kind, given[name]) for name, kind in self._parameters.items())
        ]
        faults = []
        _ = self.device == "cuda" or self._emulate(given, faults)
        status = getattr(self._library, self.name)(*arguments)
        assert not faults
        return status

    def _emulate(self, given, faults):
        tensors = {name: x for name, x in given.items() if torch.is_tensor(x)}
        written = [x for name, x in tensors.items() if name[0] == "d" or name == "workspace"]
        stream = emulator._Stream(tensors.values(), [], self._arch)
        stream._regions[:0] = [emulator._region(x, True) for x in written]

        @ctypes.CFUNCTYPE(None, ctypes.POINTER(_MapShape), ctypes.c_void_p, ctypes.c_void_p)
        def on_map(shape, data, encoded):
            x = shape.contents
            walk = list(zip(x.lower, x.upper, x.steps[1:], strict=False)) * x.is_im2col
            lists = x.sizes[: x.rank], x.byte_strides[: x.rank - 1], x.box[: x.rank]
            ctypes.memmove(
                encoded, stream.encode(data, x.element_bytes, *lists, x.swizzle_bytes, walk), 128
            )

        @ctypes.CFUNCTYPE(
            ctypes.c_int, ctypes.c_long, ctypes.POINTER(ctypes.c_uint), ctypes.c_void_p
        )
        def on_launch(kernel, shape, arguments):
            text = (self.folder / f"{self.name}_{kernel}.cu").read_text()
            source = text[text.index("#include") : text.rindex(f"\nnamespace {self.name}_")]
            blocks, threads, shared_bytes, cluster = shape[:4]
            try:
                stream.launch(source, blocks, 1, threads, cluster, shared_bytes, arguments)
            except Exception as error:
                faults.append(error)
            return len(faults)

        for name, callback in (("on_map", on_map), ("on_launch", on_launch)):
            ctypes.c_void_p.in_dll(self._library, name).value = ctypes.cast(
                callback, ctypes.c_void_p
            ).value
        return on_map, on_launch
