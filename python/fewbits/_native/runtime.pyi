from __future__ import annotations
import fewbits._native
import typing
import fewbits._native

__all__: list[str] = [
    "DefaultFloats",
    "Gpu",
    "Kernel",
    "RecordingStream",
    "active_isa",
    "force_isa",
    "gpu",
    "kernel_cache",
    "prefer_huge_pages",
    "supported_isas",
]

class DefaultFloats:
    """
    In its `with` block, subnormals are not flushed.
    """
    def __enter__(self) -> None: ...
    def __exit__(self, arg0: typing.Any, arg1: typing.Any, arg2: typing.Any) -> None: ...
    def __init__(self) -> None: ...

class Kernel:
    def __init__(
        self, image: bytes, name: str, device_index: typing.SupportsInt | typing.SupportsIndex
    ) -> None: ...

class Gpu:
    @property
    def capability(self) -> int: ...
    @property
    def multiprocessors(self) -> int: ...
    @property
    def shared_bytes(self) -> int: ...

class RecordingStream:
    def __init__(self) -> None: ...
    @property
    def sources(self) -> list[str]: ...

def active_isa() -> str: ...
def force_isa(name: str) -> None: ...
def gpu(index: typing.SupportsInt | typing.SupportsIndex) -> Gpu: ...
def kernel_cache() -> fewbits._native.CompileCache: ...
def prefer_huge_pages(tensor: typing.Any) -> None: ...
def supported_isas() -> list[str]: ...
