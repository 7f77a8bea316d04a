from __future__ import annotations
import fewbits._native
import fewbits._native.conv
import fewbits._native.runtime
import typing
import fewbits._native

__all__: list[str] = ["EmulatedStream", "conv2d", "copy", "gemm"]

class EmulatedStream(fewbits._native.runtime.Stream):
    def __init__(self, emulator: typing.Any) -> None: ...
    def __reduce_ex__(self, protocol: typing.SupportsInt | typing.SupportsIndex) -> typing.Any: ...

def conv2d(
    operator: fewbits._native.conv.Operator,
    problem: fewbits._native.conv.ProblemSize,
    a: fewbits._native.HostView,
    b: fewbits._native.HostView,
    c: fewbits._native.HostView | None,
    d: fewbits._native.HostView,
    options: typing.Any,
) -> None: ...
def copy(dest: fewbits._native.HostView, src: fewbits._native.HostView) -> None: ...
def gemm(
    a: fewbits._native.HostView,
    b: fewbits._native.HostView,
    c: fewbits._native.HostView | None,
    d: fewbits._native.HostView,
    options: typing.Any,
) -> None: ...
