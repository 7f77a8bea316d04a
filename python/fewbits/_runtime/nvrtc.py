"""Finds and loads NVIDIA's run-time compiler when it is first needed."""

import contextlib
import ctypes
import functools
import os
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TypeAlias

# Earlier versions lack instructions that the kernels use, such as mma.sync on fp8.
_OLDEST_VERSION = (12, 4)
_LONGEST_LOG = 2000
_ADVICE = (
    "install a CUDA build of torch, or `pip install nvidia-cuda-nvrtc` (for CUDA 12: "
    "nvidia-cuda-nvrtc-cu12), or set FEWBITS_NVRTC to the path of libnvrtc.so"
)
_Argument: TypeAlias = "int | bytes | ctypes._CData | ctypes._CArgObject"


class _ForkGate:
    """Makes a fork wait for other threads' compiles, or its child would find locks held."""

    def __init__(self) -> None:
        self._entrance, self._left, self._inside = threading.Lock(), threading.Condition(), 0
        reopen = self._entrance.release
        os.register_at_fork(before=self._close, after_in_parent=reopen, after_in_child=reopen)

    @contextlib.contextmanager
    def passage(self) -> Iterator[None]:
        with self._entrance, self._left:
            self._inside += 1
        try:
            yield
        finally:
            with self._left:
                self._inside -= 1
                self._left.notify_all()

    def _close(self) -> None:
        self._entrance.acquire()
        with self._left:
            self._left.wait_for(lambda: self._inside == 0)


_gate = _ForkGate()


def _strings(texts: Iterable[str]) -> ctypes.Array[ctypes.c_char_p]:
    encoded = [text.encode() for text in texts]
    return (ctypes.c_char_p * len(encoded))(*encoded)


class Nvrtc:
    def __init__(self, path: Path) -> None:
        self.path, self._library = path, ctypes.CDLL(str(path))
        self._library.nvrtcGetErrorString.restype = ctypes.c_char_p
        major, minor = ctypes.c_int(), ctypes.c_int()
        self._call("nvrtcVersion", ctypes.byref(major), ctypes.byref(minor))
        self.version = (major.value, minor.value)
        if self.version < _OLDEST_VERSION:
            oldest = ".".join(map(str, _OLDEST_VERSION))
            raise OSError(f"{path} is {self}, and {oldest} or later is needed")
        # NVRTC opens its built-ins by bare name, which fails for a wheel's folder.
        for builtins in path.parent.glob(f"libnvrtc-builtins.so.{major.value}.{minor.value}"):
            ctypes.CDLL(str(builtins))
        # NVRTC reports no patch level. The file's size tells those apart, wherever it lies.
        self.identity = f"nvrtc {major.value}.{minor.value} {path.stat().st_size}"
        count = ctypes.c_int()
        self._call("nvrtcGetNumSupportedArchs", ctypes.byref(count))
        capabilities = (ctypes.c_int * count.value)()
        self._call("nvrtcGetSupportedArchs", capabilities)
        self.capabilities = tuple(capabilities)

    def __str__(self) -> str:
        return f"NVRTC {self.version[0]}.{self.version[1]}"

    @_gate.passage()
    def compile(
        self, source: str, headers: Mapping[str, str], options: Sequence[str]
    ) -> tuple[bytes, str]:
        """Returns the cubin, or PTX for a `compute_` architecture, and the compiler's log."""
        program = ctypes.c_void_p()
        self._call(
            "nvrtcCreateProgram",
            ctypes.byref(program),
            source.encode(),
            b"kernel.cu",
            len(headers),
            _strings(headers.values()),
            _strings(headers),
        )
        try:
            failed = self._library.nvrtcCompileProgram(program, len(options), _strings(options))
            log = self._fetch(program, "ProgramLog").rstrip(b"\0").decode(errors="replace")
            if failed:
                raise RuntimeError(f"{self} could not compile a kernel:\n{log[:_LONGEST_LOG]}")
            is_virtual = any(each.startswith("--gpu-architecture=compute_") for each in options)
            return self._fetch(program, "PTX" if is_virtual else "CUBIN"), log
        finally:
            self._library.nvrtcDestroyProgram(ctypes.byref(program))

    def _fetch(self, program: ctypes.c_void_p, what: str) -> bytes:
        size = ctypes.c_size_t()
        self._call(f"nvrtcGet{what}Size", program, ctypes.byref(size))
        buffer = ctypes.create_string_buffer(size.value)
        self._call(f"nvrtcGet{what}", program, buffer)
        return buffer.raw

    def _call(self, name: str, *arguments: _Argument) -> None:
        if status := getattr(self._library, name)(*arguments):
            raise RuntimeError(f"{name}: {self._library.nvrtcGetErrorString(status).decode()}")


def _find() -> Path:
    if chosen := os.environ.get("FEWBITS_NVRTC"):
        return Path(chosen)
    # It prefers a copy that is loaded already, which is torch's where torch has one.
    from cuda.pathfinder import load_nvidia_dynamic_lib

    return Path(str(load_nvidia_dynamic_lib("nvrtc").abs_path))


@functools.cache
def nvrtc() -> Nvrtc:
    try:
        return Nvrtc(_find())
    except (ImportError, OSError, RuntimeError, AttributeError) as error:
        cause = str(error).partition("\n")[0]
        raise RuntimeError(
            f"GPU kernels need NVRTC, which did not load ({cause}): {_ADVICE}"
        ) from error
