"""The columns that describe a workload. Flags and CSV files give them, and results repeat them."""

import dataclasses
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

import torch

from .._formats import Scheme, scheme as parse
from .._layout import swizzles
from .._native import OpClass
from .._native.gemm import GemmCoord, Swizzle
from .._ops import LARGEST_EXTENT
from .._quant import Shape
from .._quant.scheme_arguments import completed
from ..conv._geometry import per_axis
from ..gemm._gpu.choice import CHIPS
from ..nn._layers.kinds import Kind
from ..nn._layers.products import Window
from .workload import Workload

# This maps a column to its parsed value, whose type is the column's own. Blank ones are left out.
Cells = dict[str, Any]
Value = TypeVar("Value")

_COUNT = re.compile(r"([0-9]{1,3}(?:[, '\u2019\xa0\u202f][0-9]{3}){1,5}|[0-9]{1,18})(?:\.0{1,2})?")
_DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}
_SHORT_DTYPES = {"bf16": torch.bfloat16, "f16": torch.float16, "f32": torch.float32}
_SWITCHES = {"yes": True, "no": False, "true": True, "false": False, "1": True, "0": False}


def count(text: str, least: int = 1) -> int:
    """Reads a whole number, also as a spreadsheet shows it: 4096, 4,096 or 4096.0."""
    found = _COUNT.fullmatch(text.strip())
    number = int(re.sub("[^0-9]", "", found[1])) if found else -1
    if not least <= number <= LARGEST_EXTENT:
        raise ValueError(f"it must be a whole number from {least} to {LARGEST_EXTENT}, in digits")
    return number


def rows(text: str) -> range:
    first, dash, last = text.replace("\u2013", "-").partition("-")
    try:
        found = range(count(first), count(last if dash else first) + 1)
    except ValueError as error:
        raise ValueError(f"{error}, or a range such as 1-512") from None
    if not found:
        raise ValueError("a range must start with its smaller end")
    return found


def sizes(example: str, *lengths: int, least: int = 1) -> Callable[[str], Shape]:
    """Returns a parser of that many numbers with an x between them."""

    def parser(text: str) -> Shape:
        parts = re.split("[xX\xd7]", text)
        if len(parts) not in lengths:
            raise ValueError(f"it must be like {example}")
        return tuple(count(part, least) for part in parts)

    return parser


def _one_of(values: Mapping[str, Value]) -> Callable[[str], Value]:
    lowered = {name.lower(): value for name, value in values.items()}

    def parser(text: str) -> Value:
        if text.lower() not in lowered:
            raise ValueError(f"it must be one of {', '.join(values)}")
        return lowered[text.lower()]

    return parser


def scheme(text: str) -> Scheme | None:
    return None if text.lower() == "none" else completed(parse(text), "it")


def _padding(text: str) -> Shape | str:
    is_word = text.lower() in ("same", "valid")
    return text.lower() if is_word else sizes("1, 1x2, same or valid", 1, 2, 3, least=0)(text)


def _arch(text: str) -> int:
    found = re.fullmatch(r"(?:sm_?)?([0-9]{1,2})\.?([0-9])a?(?:\.0)?", text.lower())
    if not found or int(found[1] + found[2]) not in CHIPS:
        raise ValueError(f"it must be one of {', '.join(map(str, CHIPS))}")
    return int(found[1] + found[2])


_switch, _steps = _one_of(_SWITCHES), sizes("2 or 2x1", 1, 2, 3)
Parsers = dict[str, Callable[[str], object]]

MATRIX: Parsers = {"m": rows, "n": count, "k": count, "experts": count}
CONVOLUTION: Parsers = {
    "image": sizes("8x64x56x56", 3, 4, 5),
    "filters": sizes("128x3x3", 2, 3, 4),
    "stride": _steps,
    "padding": _padding,
    "dilation": _steps,
    "groups": count,
    "transposed": _switch,
    "output_padding": sizes("1 or 1x0", 1, 2, 3, least=0),
}
TYPES: Parsers = {
    "weights": scheme,
    "input": scheme,
    "dtype": _one_of(_DTYPES | _SHORT_DTYPES),
    "bias": _switch,
    "prequantized": _switch,
}
# These are keywords of a plan.
CHOICES: Parsers = {
    "op_class": _one_of({each.name: each for each in OpClass}),
    "family": str.lower,
    "tile": sizes("128x128x64", 3),
    "stages": count,
    "cluster": sizes("2x1", 2),
    "swizzle": _one_of(swizzles._NAMED),
    "split_k": count,
    "stream_k": _switch,
    "stream_blocks": count,
    "parallel_split_k": _switch,
    "blocks_per_sm": count,
    "finish": str.lower,
    "arch": _arch,
    "fast_accum": _switch,
}
COLUMNS: Parsers = {"name": str, **MATRIX, **CONVOLUTION, **TYPES, **CHOICES}
# `fewbits profile` writes these after the others. They are passed over when its file is read.
RESULTS = (
    *("device", "kernel", "is_right", "error", "microseconds", "torch_microseconds", "speedup"),
    *("tflops", "gb_per_s", "math", "limit", "roofline", "is_cold", "is_noisy", "written_by"),
)


def parsed(column: str, text: str) -> object:
    try:
        return COLUMNS[column](text)
    except ValueError as error:
        raise ValueError(f"{column} is {text!r:.60}: {error}") from None


def convolution(text: str) -> Cells:
    """Reads a convolution such as 8x64x56x56:128x3x3:stride=2:padding=1."""
    parts = text.split(":")
    if len(parts) < 2:
        raise ValueError("it must be like 8x64x56x56:128x3x3, or that and :stride=2:padding=1")
    cells = {"image": parsed("image", parts[0]), "filters": parsed("filters", parts[1])}
    for name, _, value in (part.lower().partition("=") for part in parts[2:]):
        if name in cells:
            raise ValueError(f"it has {name} twice")
        if name not in CONVOLUTION:
            raise ValueError(f"{name!r:.40} is none of {', '.join([*CONVOLUTION][2:])}")
        cells[name] = parsed(name, value)
    return cells


def workload_of(cells: Cells, default_rows: Iterable[range], origin: str) -> Workload:
    """Returns the workload, or raises a ValueError if the cells describe none."""
    matrix, window = ([name for name in each if name in cells] for each in (MATRIX, CONVOLUTION))
    if matrix and window:
        raise ValueError(f"{matrix[0]} is for a matrix product, but {window[0]} for a convolution")
    for name in ("image", "filters") if window else ("n", "k"):
        if name not in cells:
            raise ValueError(f"{name} is missing: give n and k, or else image and filters")
    if cells.get("prequantized") and not cells.get("input"):
        raise ValueError("prequantized needs a scheme as input")
    found = Workload(
        **_convolution_fields(cells) if window else _matrix_fields(cells, default_rows),
        dtype=cells.get("dtype", torch.bfloat16),
        weights=cells.get("weights"),
        input=cells.get("input"),
        has_bias=cells.get("bias", False),
        name=cells.get("name", ""),
        origin=origin,
    )
    found = with_fixed(found, cells)
    found.check()
    return found


def with_fixed(workload: Workload, cells: Cells) -> Workload:
    """Returns the workload with the cells that say how its kernel is chosen and called."""
    return dataclasses.replace(
        workload,
        is_prequantized=cells.get("prequantized", False) and workload.input is not None,
        choices=tuple((name, cells[name]) for name in CHOICES if name in cells),
    )


def _matrix_fields(cells: Cells, default_rows: Iterable[range]) -> Cells:
    stack = (cells["experts"],) if "experts" in cells else ()
    return {
        "kind": Kind.EXPERTS if stack else Kind.LINEAR,
        "shape": (*stack, cells["n"], cells["k"]),
        "rows": (cells["m"],) if "m" in cells else tuple(default_rows),
    }


def _convolution_fields(cells: Cells) -> Cells:
    image, (outputs, *taps), groups = cells["image"], cells["filters"], cells.get("groups", 1)
    if len(taps) != len(image) - 2:
        raise ValueError(f"image has {len(image) - 2} spatial axes, but filters has {len(taps)}")
    if image[1] % groups:
        raise ValueError(f"groups is {groups}, which does not divide the {image[1]} channels")
    padding = cells.get("padding", 0)
    window = Window(
        tuple(taps),
        per_axis(cells.get("stride", 1), "stride", len(taps), 1),
        padding if isinstance(padding, str) else per_axis(padding, "padding", len(taps), 0),
        per_axis(cells.get("dilation", 1), "dilation", len(taps), 1),
        groups,
    )
    kind, shape = Kind.CONVOLUTION, (outputs, image[1] // groups, *taps)
    if cells.get("transposed"):
        if outputs % groups:
            raise ValueError(f"groups is {groups}, which does not divide the {outputs} filters")
        if isinstance(padding, str):
            raise ValueError(f"padding is {padding!r}, but a transposed convolution takes numbers")
        extra = per_axis(cells.get("output_padding", 0), "output_padding", len(taps), 0)
        kind, shape = Kind.TRANSPOSED_CONVOLUTION, (image[1], outputs // groups, *taps)
        window = window._replace(output_padding=extra)
    elif "output_padding" in cells:
        raise ValueError("output_padding is for a transposed convolution: set transposed to yes")
    return {"kind": kind, "shape": shape, "image": image, "window": window}


def cells_of(workload: Workload, rows: int) -> dict[str, str | int | bool]:
    """Returns the cells that give this workload again, with that count of rows."""
    cells: Cells = {"name": workload.name or None}
    if workload.window:
        filters = (workload.outputs, *workload.shape[2:])
        cells |= {"image": workload.image, "filters": filters, **workload.steps}
        cells["transposed"] = workload.is_transposed_convolution or None
    else:
        cells |= {"m": rows, "n": workload.outputs, "k": workload.depth}
    cells |= {
        "experts": workload.experts,
        "weights": workload.weights,
        "input": workload.input,
        "dtype": workload.dtype,
        "bias": workload.has_bias,
        "prequantized": workload.is_prequantized,
        **dict(workload.choices),
    }
    return {name: _plain(cells[name]) for name in COLUMNS if cells.get(name) is not None}


def _plain(value: object) -> str | int | bool:
    if isinstance(value, OpClass):
        return value.name
    if isinstance(value, Swizzle):
        return type(value).__name__
    if isinstance(value, type):
        return value.__name__
    if isinstance(value, tuple | GemmCoord):
        return "x".join(map(str, value))
    return value if isinstance(value, int) else str(value).removeprefix("torch.")


def size_text(workload: Workload, rows: int) -> str:
    """Returns MxNxK, or a convolution as --conv takes it."""
    cells = cells_of(workload, rows)
    if not workload.window:
        experts = f", {workload.experts} experts" if workload.experts else ""
        return f"{rows}x{workload.outputs}x{workload.depth}{experts}"
    usual = {"stride": "1", "padding": "0", "dilation": "1", "groups": "1", "output_padding": "0"}
    steps = {name: str(cells[name]).split("x") for name in usual if name in cells}
    unusual = [
        f"{name}={sides[0] if len({*sides}) == 1 else cells[name]}"
        for name, sides in steps.items()
        if {*sides} != {usual[name]}
    ]
    unusual += ["transposed=yes"] * workload.is_transposed_convolution
    return ":".join(map(str, (cells["image"], cells["filters"], *unusual)))
