"""`fewbits formats` describes number formats."""

import argparse
import math
import textwrap
from pathlib import Path
from typing import TypedDict

import torch

from .._formats import (
    Fixed,
    Float,
    Format,
    Int,
    Scheme,
    Table,
    has_signed_codes,
    scheme as parse,
)
from .._quant.codecs import NO_CODE, codec_of
from .._tensor import fake_quantize
from .._tensor.quantize import quantize
from .._tensor.snr import normal_sample, snr
from . import model_options, options, output

HELP = "Show the range, the precision and the values of formats."
_USUAL = (
    *("f32", "tf32", "f16", "bf16", "int8", "e4m3", "e5m2", "hif8", "e8m0", "e3m2", "e2m3"),
    *("int4", "e2m1", "nf4", "mxint8", "mxfp8", "mxfp6", "mxfp4", "nvfp4"),
    *("hif4", "mx6", "q4_k"),
)
_MOST_BITS_COUNTED = 16
_MOST_BITS_LISTED = 8


class Row(TypedDict, total=False):
    """One scheme. Only narrow formats have their values counted or listed."""

    name: str
    element: str
    bits: float
    min: float
    max: float
    smallest: float
    precision: int
    snr_db: float
    nan: bool
    infinity: bool
    count: int
    values: list[float]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "names",
        nargs="*",
        metavar="NAME",
        help="Show these formats or schemes, instead of the usual ones.",
    )
    parser.add_argument(
        "--plot",
        type=model_options.path,
        nargs="?",
        const=Path("formats.png"),
        metavar="FILE",
        help="Draw each one's values and spacing. The default file is formats.png.",
    )
    options.add_json(parser)


def run(arguments: argparse.Namespace) -> int:
    schemes = list(dict.fromkeys(map(parse, arguments.names or _USUAL)))
    output.check_plot(arguments.plot)
    rows = [_described(scheme) for scheme in schemes]
    if arguments.json:
        output.print_json({"version": 1, "formats": rows})
    else:
        _print(rows, with_values=bool(arguments.names))
    if arguments.plot:
        _plot(list(dict.fromkeys(scheme.element for scheme in schemes)), arguments.plot)
    return 0


def _described(scheme: Scheme) -> Row:
    element, codec = scheme.element, codec_of(scheme.element)
    sample = normal_sample()
    q = quantize(sample, scheme)
    row: Row = {
        "name": str(scheme),
        "element": str(element),
        "bits": 8 * q.nbytes / q.numel(),
        "min": float(element.min),
        "max": float(element.max),
        "smallest": _smallest(element),
        "precision": _precision(element),
        "snr_db": snr(scheme, sample),
        "nan": codec.nan_code != NO_CODE,
        "infinity": codec.infinity_code != NO_CODE
        or (isinstance(element, Table) and any(map(math.isinf, element.values))),
    }
    if element.bits > _MOST_BITS_COUNTED:
        return row
    finite = _finite_values(element)
    listed: Row = {"values": finite.tolist()} if element.bits <= _MOST_BITS_LISTED else {}
    return row | {"count": len(finite)} | listed


def _finite_values(element: Format) -> torch.Tensor:
    values = torch.tensor(element.values, dtype=torch.float64)
    return (values[values.isfinite()] + 0.0).unique()


def _smallest(element: Format) -> float:
    """Returns the least magnitude above zero."""
    if element.bits <= _MOST_BITS_COUNTED:
        values = _finite_values(element)
        return float(values[values != 0].abs().min())
    sign, rounding = (1, "up") if element.max > 0 else (-1, "down")
    tiny = torch.tensor(sign * 2.0**-1000, dtype=torch.float64)
    return abs(float(fake_quantize(tiny, Scheme(element), rounding=rounding)))


def _precision(element: Format) -> int:
    """Returns the most significant bits of any value: 1 plus log2 of the value over its step."""
    if isinstance(element, Float):
        return element.man + 1
    if isinstance(element, Int | Fixed):
        return element.bits - has_signed_codes(element)
    values = _finite_values(element)
    lesser = torch.minimum(values[:-1].abs(), values[1:].abs())
    return max(math.frexp(float((lesser / values.diff()).max()))[1], 1)


def _print(rows: list[Row], with_values: bool) -> None:
    output.print_table(
        [
            "name",
            "element",
            "bits",
            "min",
            "max",
            "smallest",
            "precision",
            "values",
            "SNR",
            "specials",
        ],
        [
            [
                *map(output.shortened, (row["name"], row["element"])),
                f"{row['bits']:.2f}",
                *(f"{value:.7g}" for value in (row["min"], row["max"], row["smallest"])),
                *(str(row.get(key, "")) for key in ("precision", "count")),
                f"{row['snr_db']:.1f} dB",
                " ".join(["NaN"] * row["nan"] + ["inf"] * row["infinity"]),
            ]
            for row in rows
        ],
        (0, 1, 9),
    )
    print(
        "\nBits include scales. Precision is in significant bits. SNR is on standard normal data."
    )
    listed = {row["element"]: row["values"] for row in rows if with_values and "values" in row}
    for name, values in listed.items():
        is_mirrored = values == [-value for value in reversed(values)]
        shown = " ".join(f"{value:.7g}" for value in values if value >= 0 or not is_mirrored)
        heading = f"{output.shortened(name)}{', with both signs' * is_mirrored}:"
        print(f"\n{heading}\n{textwrap.fill(shown, 100, break_on_hyphens=False)}")


def _plot(elements: list[Format], path: Path) -> None:
    with output.plotting(path) as axes:
        for element in elements:
            values, steps = _spacing(element)
            axes.plot(
                values,
                steps / values,
                linewidth=0.8,
                label=output.shortened(str(element)),
                marker="." if element.bits <= _MOST_BITS_LISTED else "",
                markersize=4,
            )
        axes.set_xscale("log", base=2)
        axes.set_yscale("log", base=2)
        axes.set_xlabel("magnitude")
        axes.set_ylabel("step from the value below, over the value")
        axes.legend(loc="center left", bbox_to_anchor=(1, 0.5))


def _spacing(element: Format) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns all or a sample of the format's magnitudes, and the step below each."""
    if element.bits <= _MOST_BITS_LISTED:
        values = _finite_values(element)
        values = (values if element.max > 0 else -values).clamp_min(0).unique()
        return values[1:], values.diff()
    sign, cast = 1 if element.max > 0 else -1, Scheme(element)
    ends = math.log2(_smallest(element)), math.log2(element.max if sign > 0 else -element.min)
    values = fake_quantize(
        sign * torch.logspace(*ends, 4000, base=2, dtype=torch.float64), cast
    ).unique()
    below = fake_quantize(values * (1 - 2.0**-45), cast, rounding="toward_zero")
    return values.abs(), (values - below).abs()
