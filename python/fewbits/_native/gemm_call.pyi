from __future__ import annotations
import collections.abc
import typing
import fewbits._native

__all__: list[str] = ["Call", "GpuGemm", "signature"]

class Call:
    def __init__(
        self, problem: typing.Any, cuda_index: typing.SupportsInt | typing.SupportsIndex = -1
    ) -> None: ...
    def __reduce_ex__(self, protocol: typing.SupportsInt | typing.SupportsIndex) -> typing.Any: ...
    def bound(self, tensors: tuple, alpha: typing.Any, beta: typing.Any) -> bytes: ...
    def describe_cpu(self, policy: typing.SupportsInt | typing.SupportsIndex) -> tuple: ...
    def run_cpu(
        self,
        policy: typing.SupportsInt | typing.SupportsIndex,
        tensors: tuple,
        alpha: typing.Any,
        beta: typing.Any,
    ) -> None: ...

class GpuGemm:
    def __init__(
        self,
        call: Call,
        launches: collections.abc.Iterable,
        workspace_bytes: typing.SupportsInt | typing.SupportsIndex,
    ) -> None: ...
    def __reduce_ex__(self, protocol: typing.SupportsInt | typing.SupportsIndex) -> typing.Any: ...
    def run(self, tensors: tuple, alpha: typing.Any, beta: typing.Any) -> None: ...

def signature(tensors: tuple) -> typing.Any: ...
