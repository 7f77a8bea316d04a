"""Turns a kernel's source into an image for the driver, from the disk store if it is there."""

import collections
import dataclasses
import functools
import os
import re
import threading
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from typing import NamedTuple, cast

from .. import _native
from . import store
from .nvrtc import nvrtc
from .progress import progress_bar
from .version import __version__

TARGETS = ("sm_80", "sm_90a", "sm_100", "sm_120")
OLDEST_CAPABILITY = 80
# Each compile takes some hundreds of megabytes.
_MOST_THREADS = 16

# Without --fmad=false a multiply and an add could fuse, and give other bits than the CPU.
# Without -default-device some versions of NVRTC take a generic lambda for a host function.
_OPTIONS = ("--std=c++17", "--fmad=false", "-default-device", "--minimal", "--ptxas-options=-v")
_INCLUDE = re.compile(r'^#include "(.+)"', re.MULTILINE)


class StoreCounts(NamedTuple):
    hits: int
    misses: int
    compiles: int


counts = collections.Counter(dict.fromkeys(StoreCounts._fields, 0))
_locks: dict[bytes, threading.Lock] = {}
os.register_at_fork(after_in_child=_locks.clear)


def kernel_store_counts() -> StoreCounts:
    """Counts what this process has asked of the disk store of GPU kernels.

    Returns:
        The store's `hits` and `misses`, and the number of `compiles`. A kernel that is in memory
        already counts as none of them.

    >>> fb.kernel_store_counts()._fields
    ('hits', 'misses', 'compiles')
    """
    return StoreCounts(**counts)


kernel_store_counts.__module__ = "fewbits"


@dataclasses.dataclass(frozen=True)
class Binary:
    """A compiled kernel. The image is a cubin, or PTX if the chip is newer than NVRTC."""

    image: bytes = dataclasses.field(repr=False)
    log: str
    _loaded: dict[int, _native.runtime.Kernel] = dataclasses.field(
        default_factory=dict, compare=False, repr=False
    )

    def loaded(self, device_index: int) -> _native.runtime.Kernel:
        if device_index not in self._loaded:
            self._loaded[device_index] = _native.runtime.Kernel(self.image, self.name, device_index)
        return self._loaded[device_index]

    @property
    def is_ptx(self) -> bool:
        return not self.image.startswith(b"\x7fELF")

    @property
    def name(self) -> str:
        if self.is_ptx:
            return self._find(r"\.entry (\w+)", self.image.decode())
        return self._find(r"Compiling entry function '(\w+)'", self.log)

    @property
    def registers(self) -> int:
        if self.is_ptx:
            raise RuntimeError(
                f"{nvrtc()} is older than this chip, so the driver compiles the kernel and picks "
                "its registers: to count them, `pip install --upgrade nvidia-cuda-nvrtc` and set "
                "FEWBITS_NVRTC to its libnvrtc.so"
            )
        return int(self._find(r"Used (\d+) registers", self.log))

    @property
    def spilled_bytes(self) -> int:
        return sum(int(count) for count in re.findall(r"(\d+) bytes spill stores", self.log))

    @property
    def static_shared_bytes(self) -> int:
        return sum(int(count) for count in re.findall(r"(\d+) bytes smem", self.log))

    @property
    def stack_bytes(self) -> int:
        return sum(int(count) for count in re.findall(r"(\d+) bytes stack frame", self.log))

    @property
    def slowdowns(self) -> list[str]:
        """Returns ptxas's notes on lost speed, such as serialised wgmma or ignored setmaxnreg."""
        return [line for line in self.log.splitlines() if re.search(r"Performance Loss|C75", line)]

    def _find(self, pattern: str, text: str) -> str:
        found = re.search(pattern, text)
        if found is None:
            raise RuntimeError(f"the source defines no kernel; the compiler said:\n{self.log}")
        return found[1]


def target_of(capability: int) -> str:
    if capability < OLDEST_CAPABILITY:
        raise RuntimeError(
            f"this GPU has compute capability {capability / 10}, and fewbits needs 8.0 (Ampere) "
            "or later: keep the tensors on the CPU"
        )
    return "sm_90a" if capability == 90 else f"sm_{capability}"


def architecture_for(target: str) -> str:
    """Returns the target if NVRTC knows it. Otherwise it returns the latest generation before it
    as a virtual architecture, whose PTX the driver can compile for any later chip."""
    if target.startswith("compute_"):
        return target
    capability, known = int(target.removeprefix("sm_").removesuffix("a")), nvrtc().capabilities
    if capability in known:
        return target
    return f"compute_{max(each for each in known if each < capability and each % 10 == 0)}"


def compile_kernel(source: str, target: str, *, reuse: bool = True) -> Binary:
    """Compiles a kernel for `target`, which needs no GPU.

    `source` holds one extern "C" kernel, and may include any shipped header.
    """
    headers = headers_of(source)
    options = [f"--gpu-architecture={architecture_for(target)}", *_OPTIONS]
    if nvrtc().version >= (12, 9):
        # NVRTC's own cache would answer without the ptxas log.
        options.append("--no-cache")
    key = store.key_of(
        "cubin", __version__, nvrtc().identity, *options, source, *headers, *headers.values()
    )
    # A thread that needs a kernel which another is compiling waits for it, and finds it stored.
    with _locks.setdefault(key, threading.Lock()):
        if reuse and (stored := store.read(key)) is not None:
            counts["hits"] += 1
            log, _, image = stored.partition(b"\0")
            return Binary(image, log.decode())
        counts["misses"] += 1
        binary = Binary(*nvrtc().compile(source, headers, options))
        counts["compiles"] += 1
        store.write(key, binary.log.encode() + b"\0" + binary.image)
        return binary


def ptx_of(source: str, target: str) -> str:
    virtual = architecture_for(target).replace("sm_", "compute_")
    return compile_kernel(source, virtual).image.rstrip(b"\0").decode()


def binary_of(source: str, target: str, cache: _native.CompileCache | None) -> Binary:
    """Returns the kernel from that cache or else from the library's, and adds it if it is new."""
    held, key = cache or _native.runtime.kernel_cache(), f"{target} {source}"
    if held.at(key) is None:
        held.insert(key, compile_kernel(source, target))
    return cast(Binary, held.at(key))


def compile_all(
    sources: Iterable[str],
    target: str,
    cache: _native.CompileCache | None = None,
    progress: bool | None = None,
) -> None:
    """Compiles kernels side by side, on every core that the process may use."""
    distinct = list(dict.fromkeys(sources))
    pool = ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), _MOST_THREADS))
    try:
        jobs = [pool.submit(binary_of, each, target, cache) for each in distinct]
        with progress_bar(len(jobs), "kernels", "compiling", progress) as bar:
            for job in as_completed(jobs):
                job.result()
                bar.update()
    finally:
        # After an error or an interrupt, only the compiles that have begun are waited for.
        pool.shutdown(cancel_futures=True)


def load_kernel(
    source: str, device_index: int, cache: _native.CompileCache | None = None
) -> _native.runtime.Kernel:
    """Compiles and loads a kernel. The native module calls this for one that it does not hold."""
    target = target_of(_native.runtime.gpu(device_index).capability)
    binary = binary_of(source, target, cache)
    try:
        return binary.loaded(device_index)
    except RuntimeError:
        # The driver may have refused a stored image, so it is replaced, but only once.
        fresh = compile_kernel(source, target, reuse=False)
        return binary._loaded.setdefault(device_index, fresh.loaded(device_index))


def headers_of(source: str) -> dict[str, str]:
    """Returns the text of every shipped header that a source needs, by its path."""
    headers: dict[str, str] = {}
    _collect_headers(source, headers)
    return headers


@functools.cache
def _header(name: str) -> str:
    return (Path(_native.__file__).parent / "include" / name).read_text(encoding="utf-8")


def _collect_headers(text: str, headers: dict[str, str]) -> None:
    for name in _INCLUDE.findall(text):
        if name not in headers:
            headers[name] = _header(name)
            _collect_headers(headers[name], headers)
