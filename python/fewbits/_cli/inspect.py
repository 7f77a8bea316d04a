"""`fewbits inspect` lists what a checkpoint holds."""

import argparse
import collections
import math
from typing import TypedDict

import torch

from .._runtime import JsonObject, format_size, progress_bar
from .._tensor import QuantizedTensor
from ..nn._checkpoints import unapplied
from ..nn._checkpoints.reading import Checkpoint, grouped
from ..nn._layers import inputs
from . import model_options, options, output

HELP = "List a checkpoint's tensors, with their schemes, sizes and ranges."


class Row(TypedDict, total=False):
    """One tensor. The last four keys need its values."""

    name: str
    tied: list[str]
    shape: list[int]
    dtype: str
    scheme: str | None
    bytes: int
    bits: float | None
    min: float
    max: float
    rms: float
    not_finite: int


class Listing(TypedDict):
    version: int
    layout: str | None
    files: list[str]
    bytes: int
    tensors: list[Row]
    activations: dict[str, dict[str, str | float]]
    simulated: dict[str, str]
    unapplied: dict[str, JsonObject]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    model_options.add_model(parser)
    parser.add_argument(
        "--no-values", action="store_true", help="Read no weights, and give no ranges."
    )
    options.add_json(parser)


def run(arguments: argparse.Namespace) -> int:
    tensors: list[Row] = []
    activations: dict[str, dict[str, str | float]] = {}
    settings: dict[str, JsonObject] = {}
    with (
        model_options.opened(arguments) as checkpoint,
        progress_bar(len(checkpoint), "tensors") as bar,
    ):
        for names, read in grouped(checkpoint):
            if names[0].endswith(inputs.STATE_SUFFIX):
                scheme, static = inputs.parse_state(read())
                layer = names[0].removesuffix(inputs.STATE_SUFFIX)[:-1]
                activations[layer] = {"scheme": str(scheme), **static}
            elif unapplied.is_settings(names[0]):
                _, config = unapplied.parse_settings(names[0], read())
                settings[names[0].rpartition(".")[0]] = config
            else:
                ranges: Row = {} if arguments.no_values else _ranges(read())
                tensors.append(_described(checkpoint, names) | ranges)
            bar.update(len(names))
    is_quantized = any(tensor["scheme"] for tensor in tensors) or checkpoint.simulated
    found: Listing = {
        "version": 1,
        "layout": checkpoint.layout if is_quantized else None,
        "files": [file.name for file in checkpoint.source.files],
        "bytes": sum(tensor["bytes"] for tensor in tensors),
        "tensors": tensors,
        "activations": activations,
        "simulated": checkpoint.simulated,
        "unapplied": settings,
    }
    if arguments.json:
        output.print_json(found)
    else:
        _print(found, not arguments.no_values)
    return 0


def _described(checkpoint: Checkpoint, names: list[str]) -> Row:
    outline = checkpoint.unread[names[0]].outline
    return {
        "name": names[0],
        "tied": names[1:],
        "shape": list(outline.shape),
        "dtype": str(outline.dtype).removeprefix("torch."),
        "scheme": str(outline.scheme) if isinstance(outline, QuantizedTensor) else None,
        "bytes": outline.nbytes,
        "bits": 8 * outline.nbytes / outline.numel() if outline.numel() else None,
    }


def _ranges(tensor: torch.Tensor) -> Row:
    """Returns the range and the root mean square of the finite values, and counts the others."""
    if isinstance(tensor, QuantizedTensor):
        tensor = tensor.dequantize(torch.promote_types(tensor.dtype, torch.float32))
    if tensor.is_complex() or "x2" in str(tensor.dtype):
        return {}
    least, most, squares, count = math.inf, -math.inf, 0.0, 0
    for piece in tensor.flatten().split(1 << 18):
        values = piece.double()
        if not values.sum().isfinite():
            values = values[values.isfinite()]
        if len(values):
            low, high = torch.aminmax(values)
            least, most = min(least, float(low)), max(most, float(high))
            squares, count = squares + float(values.dot(values)), count + len(values)
    ranges: Row = {"min": least, "max": most, "rms": math.sqrt(squares / count)} if count else {}
    return ranges | {"not_finite": tensor.numel() - count}


def _print(found: Listing, has_values: bool) -> None:
    ranges = ["min", "max", "rms"] * has_values
    rows, sizes = [], collections.Counter[str]()
    for tensor in found["tensors"]:
        kind = output.shortened(tensor["scheme"] or tensor["dtype"])
        sizes[kind] += tensor["bytes"]
        notes = [f"tied to {name}" for name in tensor["tied"]]
        if scheme := found["simulated"].get(tensor["name"]):
            notes.append(f"simulated as {output.shortened(scheme)}")
        if tensor.get("not_finite"):
            notes.append(f"{tensor['not_finite']} NaN or infinite")
        if layer_input := found["activations"].get(tensor["name"].removesuffix(".weight")):
            notes.append(f"input {layer_input['scheme']}{', static' * (len(layer_input) > 1)}")
        bits = "" if tensor["bits"] is None else f"{tensor['bits']:.2f}"
        cells = [tensor["name"], str(tensor["shape"]), kind, bits, format_size(tensor["bytes"])]
        numbers = [f"{tensor.get(key):.4g}" if key in tensor else "" for key in ranges]
        rows.append([*cells, *numbers, "; ".join(notes)])
    heading = ["tensor", "shape", "format", "bits", "size", *ranges, ""]
    output.print_table(heading, rows, (0, 1, 2, len(heading) - 1))
    shares = ", ".join(f"{format_size(size)} of {kind}" for kind, size in sizes.most_common())
    layout = f" The layout is {found['layout']}." if found["layout"] else ""
    total = f"{len(rows)} tensors, {format_size(found['bytes'])}: {shares or 'nothing'}.{layout}"
    print(f"\n{output.printable(total)}")
    if keys := sorted({key for config in found["unapplied"].values() for key in config}):
        print(output.printable(f"Kept for other readers, and not applied: {', '.join(keys)}."))
