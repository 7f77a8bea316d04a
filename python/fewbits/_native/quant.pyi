from __future__ import annotations
import collections.abc
import enum
import fewbits._native.runtime
import typing
import fewbits._native

__all__: list[str] = [
    "Blocking",
    "Codec",
    "Division",
    "FORM_SPAN",
    "FORM_TILE",
    "Fit",
    "FormBlock",
    "FormsQuantizer",
    "Infinities",
    "Kind",
    "LONGEST_REDUCED_ROW",
    "LONGEST_UPDATED_RUN",
    "LevelRecipe",
    "MOST_PROLOGUE_ARGUMENTS",
    "MOST_PROLOGUE_AXES",
    "MOST_PROLOGUE_RESULTS",
    "MOST_RECODED_ARGUMENTS",
    "Overflow",
    "Pooling",
    "Prologue",
    "Recipe",
    "Recoding",
    "Rotation",
    "Rounding",
    "Rule",
    "SHORTEST_UPDATED_RUN",
    "STREAM_LENGTH",
    "Update",
    "ZeroPoint",
    "convert_levels",
    "count_up",
    "dequantize",
    "fake_quantize",
    "has_entry_outside",
    "min_max",
    "pool",
    "quantize",
    "rotate",
    "tally_codes",
    "tally_values",
]

class Kind(enum.Enum):
    hifloat8 = ...
    integer = ...
    minifloat = ...
    table = ...

class Rounding(enum.Enum):
    down = ...
    nearest_away = ...
    nearest_even = ...
    nearest_up = ...
    odd = ...
    stochastic = ...
    toward_zero = ...
    up = ...

class Overflow(enum.Enum):
    infinity = ...
    nan = ...
    saturate = ...
    unbounded = ...
    wrap = ...

class Infinities(enum.Enum):
    kept = ...
    overflow = ...
    propagate = ...

class Rule(enum.Enum):
    ceil = ...
    even = ...
    floor = ...
    nearest = ...
    rceil = ...

class ZeroPoint(enum.Enum):
    after_rounding = ...
    before_rounding = ...
    none = ...

class Codec:
    def __init__(
        self, description: typing.Any, kind: Kind, rounding: Rounding, overflow: Overflow
    ) -> None: ...
    def __reduce_ex__(self, protocol: typing.SupportsInt | typing.SupportsIndex) -> typing.Any: ...
    def constant(self, name: str) -> str: ...
    def source(self, name: str) -> str: ...

class Recipe:
    def __init__(
        self, element: Codec, own_element: Codec, scale_format: Codec, scaling: typing.Any
    ) -> None: ...
    def __reduce_ex__(self, protocol: typing.SupportsInt | typing.SupportsIndex) -> typing.Any: ...
    @property
    def ignores_tiny_quotients(self) -> bool: ...
    @property
    def source(self) -> str: ...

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

class Fit(enum.Enum):
    largest = ...
    mean = ...
    range = ...
    signed_largest = ...

class Division(enum.Enum):
    exact = ...
    ggml = ...
    hif = ...

class LevelRecipe:
    def __init__(self, cast: Recipe, nesting: typing.Any) -> None: ...
    def __reduce_ex__(self, protocol: typing.SupportsInt | typing.SupportsIndex) -> typing.Any: ...

class Rotation:
    def __init__(self, negated: collections.abc.Sequence[bool]) -> None: ...
    def __reduce_ex__(self, protocol: typing.SupportsInt | typing.SupportsIndex) -> typing.Any: ...

class FormBlock(enum.Enum):
    line = ...
    run = ...
    square = ...
    tensor = ...

class FormsQuantizer:
    def __init__(
        self,
        matrices: typing.SupportsInt | typing.SupportsIndex,
        rows: typing.SupportsInt | typing.SupportsIndex,
        columns: typing.SupportsInt | typing.SupportsIndex,
        padded_rows: typing.SupportsInt | typing.SupportsIndex,
        described: typing.Annotated[collections.abc.Sequence[typing.Any], "FixedSize(2)"],
    ) -> None: ...
    def __reduce_ex__(self, protocol: typing.SupportsInt | typing.SupportsIndex) -> typing.Any: ...
    def run(
        self,
        x: typing.Any,
        largest: typing.Any,
        buffers: typing.Annotated[collections.abc.Sequence[typing.Any], "FixedSize(2)"],
        seeds: typing.Annotated[collections.abc.Sequence[typing.Any], "FixedSize(2)"],
        tallies: typing.Annotated[collections.abc.Sequence[typing.Any], "FixedSize(2)"],
        recording: fewbits._native.runtime.Stream | None,
    ) -> None: ...

class Prologue:
    def __init__(self, compiled: typing.Any) -> None: ...
    def __reduce_ex__(self, protocol: typing.SupportsInt | typing.SupportsIndex) -> typing.Any: ...
    def evaluate(
        self, arguments: tuple, results: list, recording: fewbits._native.runtime.Stream | None
    ) -> None: ...
    def fake_quantize(
        self,
        recipe: Recipe,
        blocking: Blocking,
        arguments: tuple,
        others: list,
        out: typing.Any,
        mask: typing.Any,
        given: typing.Any,
        float_zero_points: bool,
        is_fresh: bool,
        recording: fewbits._native.runtime.Stream | None,
    ) -> bool: ...
    def quantize(
        self,
        recipe: Recipe,
        blocking: Blocking,
        arguments: tuple,
        others: list,
        buffers: tuple,
        given: typing.Any,
        is_fresh: bool,
        recording: fewbits._native.runtime.Stream | None,
    ) -> bool: ...

class Recoding:
    def __init__(self, compiled: typing.Any) -> None: ...
    def __reduce_ex__(self, protocol: typing.SupportsInt | typing.SupportsIndex) -> typing.Any: ...
    def to_codes(
        self,
        arguments: list,
        result: typing.Any,
        given: typing.Any,
        recording: fewbits._native.runtime.Stream | None,
    ) -> None: ...
    def to_floats(
        self, arguments: list, out: typing.Any, recording: fewbits._native.runtime.Stream | None
    ) -> None: ...

class Pooling:
    def __init__(
        self,
        outer: typing.SupportsInt | typing.SupportsIndex,
        inner: typing.SupportsInt | typing.SupportsIndex,
        sizes: typing.Annotated[
            collections.abc.Sequence[typing.SupportsInt | typing.SupportsIndex], "FixedSize(3)"
        ],
        pooled_sizes: typing.Annotated[
            collections.abc.Sequence[typing.SupportsInt | typing.SupportsIndex], "FixedSize(3)"
        ],
        taps: typing.Annotated[
            collections.abc.Sequence[typing.SupportsInt | typing.SupportsIndex], "FixedSize(3)"
        ],
        strides: typing.Annotated[
            collections.abc.Sequence[typing.SupportsInt | typing.SupportsIndex], "FixedSize(3)"
        ],
        paddings: typing.Annotated[
            collections.abc.Sequence[typing.SupportsInt | typing.SupportsIndex], "FixedSize(3)"
        ],
        dilations: typing.Annotated[
            collections.abc.Sequence[typing.SupportsInt | typing.SupportsIndex], "FixedSize(3)"
        ],
        averages: bool,
        counts_padding: bool,
        divisor: typing.SupportsFloat | typing.SupportsIndex,
    ) -> None: ...
    def __reduce_ex__(self, protocol: typing.SupportsInt | typing.SupportsIndex) -> typing.Any: ...

class Update:
    def __init__(
        self, program: typing.Any, coefficients: typing.Any, arguments: tuple, results: tuple
    ) -> None: ...
    def __reduce_ex__(self, protocol: typing.SupportsInt | typing.SupportsIndex) -> typing.Any: ...
    def run(
        self,
        entries: list,
        numbers: tuple,
        seed: typing.Any,
        recording: fewbits._native.runtime.Stream | None,
    ) -> None: ...

def convert_levels(
    recipe: LevelRecipe,
    blocking: Blocking,
    levels: collections.abc.Sequence[Blocking],
    rotation: Rotation,
    x: typing.Any,
    buffers: typing.Any,
    out: typing.Any,
    mask: typing.Any,
    given: typing.Any,
    recording: fewbits._native.runtime.Stream | None,
) -> None: ...
def count_up(counts: list) -> list: ...
def dequantize(
    recipe: Recipe,
    blocking: Blocking,
    buffers: typing.Any,
    out: typing.Any,
    is_fresh: bool,
    recording: fewbits._native.runtime.Stream | None,
) -> None: ...
def fake_quantize(
    recipe: Recipe,
    blocking: Blocking,
    x: typing.Any,
    out: typing.Any,
    mask: typing.Any,
    given: typing.Any,
    float_zero_points: bool,
    is_fresh: bool,
    recording: fewbits._native.runtime.Stream | None,
) -> None: ...
def has_entry_outside(
    numbers: typing.Any,
    least: typing.SupportsFloat | typing.SupportsIndex,
    most: typing.SupportsFloat | typing.SupportsIndex,
) -> bool: ...
def min_max(
    x: typing.Any, out: typing.Any, recording: fewbits._native.runtime.Stream | None
) -> None: ...
def pool(
    pooling: Pooling,
    x: typing.Any,
    blocking: Blocking,
    out: typing.Any,
    recording: fewbits._native.runtime.Stream | None,
) -> None: ...
def quantize(
    recipe: Recipe,
    blocking: Blocking,
    x: typing.Any,
    buffers: typing.Any,
    given: typing.Any,
    is_fresh: bool,
    recording: fewbits._native.runtime.Stream | None,
) -> None: ...
def rotate(
    rotation: Rotation,
    is_inverse: bool,
    length: typing.SupportsInt | typing.SupportsIndex,
    x: typing.Any,
    out: typing.Any,
    recording: fewbits._native.runtime.Stream | None,
) -> None: ...
def tally_codes(
    recipe: Recipe,
    blocking: Blocking,
    x: typing.Any,
    buffers: typing.Any,
    unclipped: tuple[
        typing.SupportsFloat | typing.SupportsIndex, typing.SupportsFloat | typing.SupportsIndex
    ],
) -> typing.Annotated[list[float], "FixedSize(5)"]: ...
def tally_values(x: typing.Any, y: typing.Any) -> typing.Annotated[list[float], "FixedSize(5)"]: ...

FORM_SPAN: int = 16
FORM_TILE: int = 128
LONGEST_REDUCED_ROW: int = 1048576
LONGEST_UPDATED_RUN: int = 512
MOST_PROLOGUE_ARGUMENTS: int = 16
MOST_PROLOGUE_AXES: int = 5
MOST_PROLOGUE_RESULTS: int = 8
MOST_RECODED_ARGUMENTS: int = 4
SHORTEST_UPDATED_RUN: int = 16
STREAM_LENGTH: int = 274877906944
