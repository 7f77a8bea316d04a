"""From the package's config and entries to tensors."""

import functools
import re
from typing import Any

import torch

from ....._formats import BF16, E4M3, F16, F32, Int
from ....._quant import codes
from ....._quant.packing import Packing, ceil_div, packing_of
from ....._schemes import changed
from ...._conversion.kinds import empty
from ...entries import Entries
from ..base import Item, assembled, expect, input_item
from .arguments import (
    FLOATS,
    FOUR_BIT_FORMATS,
    INTEGERS,
    MIXED,
    MXFP4,
    NVFP4,
    PACKED,
    packs_zero_points,
    scheme_of,
)
from .words import from_words

_FORMATS = (PACKED, INTEGERS, FLOATS, *FOUR_BIT_FORMATS.values())
_SCALE_FORMATS = {torch.float32: F32, torch.bfloat16: BF16, torch.float16: F16}


def read_items(entries: Entries, config: dict[str, Any], dtype: torch.dtype) -> dict[str, Item]:
    groups, items = _groups_of(config), {}
    named = {target: group for group in groups for target in group["targets"]}
    for name in entries:
        if name.endswith(".weight_scale"):
            layer = name.removesuffix(".weight_scale")
            group = named.get(layer) or _group_for(layer, groups)
            items[f"{layer}.weight"] = _weight_item(entries, layer, group, dtype)
            if group.get("input_activations"):
                items |= _input_item(entries, layer, group["input_activations"])
    return items


def _groups_of(config: dict[str, Any]) -> list[dict[str, Any]]:
    for key in ("sparsity_config", "transform_config"):
        if config.get(key):
            raise ValueError(f"it has a {key}, which fewbits does not know")
    listed = config.get("config_groups")
    if not isinstance(listed, dict) or not all(isinstance(g, dict) for g in listed.values()):
        raise ValueError("its config_groups is not an object of objects")
    groups = [g | {"format": g.get("format") or config.get("format")} for g in listed.values()]
    top = [] if config.get("format") in (None, MIXED) else [config]
    for found in (*top, *groups):
        if found["format"] not in _FORMATS:
            raise ValueError(
                f"its format is {found['format']!r:.40}, and fewbits knows {', '.join(_FORMATS)}"
            )
    for group in groups:
        targets = group.get("targets")
        if not isinstance(targets, list) or not all(isinstance(t, str) for t in targets):
            raise ValueError(f"its targets are {targets!r:.60}, not a list of names")
    return groups


def _group_for(layer: str, groups: list[dict[str, Any]]) -> dict[str, Any]:
    """By a regular expression, or else by the layer's class, which only its name hints at."""
    pairs = [(target, group) for group in groups for target in group["targets"]]
    for target, group in pairs:
        try:
            if target.startswith("re:") and re.match(target[3:], layer):
                return group
        except re.error as error:
            raise ValueError(f"its target {target!r:.60} is no regular expression") from error
    is_embedding = "embed" in layer.rpartition(".")[2]
    classes = [(t, group) for t, group in pairs if t.isidentifier() and t[0].isupper()]
    if not classes:
        raise ValueError(f"{layer!r} is quantized, but no config group targets it")
    return min(classes, key=lambda pair: ("Embedding" in pair[0]) != is_embedding)[1]


def _weight_item(entries: Entries, layer: str, group: dict[str, Any], dtype: torch.dtype) -> Item:
    name, layout = f"{layer}.weight", group["format"]
    stored = entries.outline(f"{name}_scale").dtype
    scheme = scheme_of(group.get("weights"), _SCALE_FORMATS.get(stored, F32))
    element = scheme.element
    fits = {
        PACKED: isinstance(element, Int),
        INTEGERS: isinstance(element, Int),
        FLOATS: element == E4M3,
    }
    if not fits.get(layout, FOUR_BIT_FORMATS.get(scheme) == layout):
        raise ValueError(f"its format {layout} does not hold {scheme}")

    values = name if layout in (INTEGERS, FLOATS) else f"{name}_packed"
    kinds = {PACKED: torch.int32, INTEGERS: torch.int8, FLOATS: torch.float8_e4m3fn}
    outline = expect(entries, values, [kinds.get(layout, torch.uint8)])
    if outline.dim() != 2:
        raise ValueError(f"{values!r} has {outline.dim()} axes, but its layout needs 2")
    rows, columns = outline.shape
    if layout == PACKED:
        expect(entries, f"{name}_shape", (torch.int64, torch.int32), (2,))
        rows, columns = entries[f"{name}_shape"].tolist()
        expect(entries, values, [torch.int32], (rows, ceil_div(columns * element.bits, 32)))
        columns = max(columns, 0)
    elif scheme in FOUR_BIT_FORMATS:
        columns *= 2
    packing = packing_of(scheme, (rows, columns), (0, 1))

    scale_dtypes = {NVFP4: [torch.float8_e4m3fn], MXFP4: [torch.uint8]}
    expect(entries, f"{name}_scale", scale_dtypes.get(scheme, list(_SCALE_FORMATS)), packing.grid)
    if scheme.global_scale:
        expect(entries, f"{name}_global_scale", [torch.float32], (1,))
    if scheme.zero_point and packs_zero_points(scheme, layout):
        words = ceil_div(packing.grid[0] * element.bits, 32)
        expect(entries, f"{name}_zero_point", [torch.int32], (words, packing.grid[1]))
    elif scheme.zero_point:
        expect(entries, f"{name}_zero_point", (torch.int8, torch.int32), packing.grid)
    suffixes = ("", "_packed", "_shape", "_scale", "_zero_point", "_global_scale")
    read = functools.partial(_read_weight, entries, name, layout, packing, dtype)
    return Item(empty(packing, dtype, "meta"), read, [name + suffix for suffix in suffixes])


def _read_weight(
    entries: Entries, name: str, layout: str, packing: Packing, dtype: torch.dtype
) -> torch.Tensor:
    scheme, bits = packing.scheme, packing.scheme.element.bits
    stream = entries[name if layout in (INTEGERS, FLOATS) else f"{name}_packed"]
    if layout == PACKED:
        stream = from_words(stream, packing.shape[1], bits)
    elif layout == INTEGERS and bits < 8:
        stream = codes.pack(stream, (0, 1), bits, True)
    scale = entries[f"{name}_scale"]
    scale = scale.view(torch.float8_e8m0fnu) if scheme == MXFP4 else scale
    zero_point = entries[f"{name}_zero_point"] if scheme.zero_point else None
    if zero_point is not None and packs_zero_points(scheme, layout):
        rows, runs = packing.grid
        packed = from_words(zero_point.t(), rows, bits)
        zero_point = codes.unpack(packed, (runs, rows), (0, 1), bits, True).t()
    divisor = entries[f"{name}_global_scale"] if scheme.global_scale else None
    q = assembled(
        packing, stream, dtype, scale, zero_point, None if divisor is None else 1 / divisor
    )
    q._global_divisor = None if divisor is None else divisor.item()
    return q


def _input_item(entries: Entries, layer: str, arguments: Any) -> dict[str, Item]:
    scheme = scheme_of(arguments)
    names = {part: f"{layer}.input_{part}" for part in ("scale", "zero_point", "global_scale")}

    def number(part: str, *dtypes: torch.dtype) -> Any:
        expect(entries, names[part], dtypes, (1,))
        return entries[names[part]].item()

    static = {}
    if scheme.global_scale and arguments.get("dynamic") is not True:
        # In float64, so that writing it back gives the file's own number.
        divisor = number("global_scale", torch.float32)
        static["global_scale"] = 1 / divisor if divisor else float("inf")
    elif not arguments.get("dynamic"):
        if scheme.block != "tensor":
            raise ValueError(f"{layer!r} has static input scales by {arguments.get('strategy')}")
        static["scale"] = number("scale", *_SCALE_FORMATS)
        if scheme.zero_point:
            static["zero_point"] = number("zero_point", torch.int8, torch.int32)
    scheme = changed(scheme, rule="even") if scheme == MXFP4 else scheme
    return input_item(layer, scheme, static, *names.values())
