from __future__ import annotations
import collections.abc
import fewbits._native.runtime
import typing
import fewbits._native

__all__: list[str] = [
    "Blocking",
    "Codec",
    "Recipe",
    "dequantize",
    "fake_quantize",
    "min_max",
    "quantize",
]

class Codec:
    def __init__(self, fields: dict) -> None: ...
    def __reduce_ex__(self, protocol: typing.SupportsInt | typing.SupportsIndex) -> typing.Any: ...
    def constant(self, name: str) -> str: ...
    def source(self, name: str) -> str: ...

class Recipe:
    def __init__(
        self, element: Codec, own_element: Codec, scale_format: Codec, scaling: dict
    ) -> None: ...
    def __reduce_ex__(self, protocol: typing.SupportsInt | typing.SupportsIndex) -> typing.Any: ...

class Blocking:
    def __init__(
        self,
        sizes: typing.Annotated[
            collections.abc.Sequence[typing.SupportsInt | typing.SupportsIndex], "FixedSize(3)"
        ],
        block: typing.Annotated[
            collections.abc.Sequence[typing.SupportsInt | typing.SupportsIndex], "FixedSize(3)"
        ],
        row_length: typing.SupportsInt | typing.SupportsIndex,
    ) -> None: ...
    def __reduce_ex__(self, protocol: typing.SupportsInt | typing.SupportsIndex) -> typing.Any: ...

def dequantize(
    recipe: Recipe,
    blocking: Blocking,
    codes: typing.Any,
    scales: typing.Any,
    zero_points: typing.Any,
    out: typing.Any,
    recording: fewbits._native.runtime.RecordingStream | None,
) -> None: ...
def fake_quantize(
    recipe: Recipe,
    blocking: Blocking,
    x: typing.Any,
    out: typing.Any,
    mask: typing.Any,
    given: tuple,
    float_zero_points: bool,
    recording: fewbits._native.runtime.RecordingStream | None,
) -> None: ...
def min_max(
    x: typing.Any, out: typing.Any, recording: fewbits._native.runtime.RecordingStream | None
) -> None: ...
def quantize(
    recipe: Recipe,
    blocking: Blocking,
    x: typing.Any,
    codes: typing.Any,
    scales: typing.Any,
    zero_points: typing.Any,
    given: tuple,
    recording: fewbits._native.runtime.RecordingStream | None,
) -> None: ...
