from __future__ import annotations
import fewbits._native
import typing
import fewbits._native

__all__: list[str] = ["gemm"]

def gemm(
    a: fewbits._native.HostView,
    b: fewbits._native.HostView,
    c: fewbits._native.HostView | None,
    d: fewbits._native.HostView,
    alpha: complex | typing.SupportsComplex | typing.SupportsFloat | typing.SupportsIndex,
    beta: complex | typing.SupportsComplex | typing.SupportsFloat | typing.SupportsIndex,
    initial_sum: complex | typing.SupportsComplex | typing.SupportsFloat | typing.SupportsIndex,
    accumulator: fewbits._native.dtype,
    transform_a: fewbits._native.complex_transform,
    transform_b: fewbits._native.complex_transform,
    saturate: bool,
) -> None: ...
