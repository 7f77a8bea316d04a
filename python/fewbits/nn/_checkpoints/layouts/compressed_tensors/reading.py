"""Makes tensors from the package's config and entries. It refuses a file where they disagree."""

import functools
import math
from collections.abc import Sequence

import torch

from ....._formats import E4M3, E8M0, F32, Format, Int, Scheme, storable_range
from ....._quant import Packing, ceil_div, codes, packing_of
from ....._runtime import JsonObject
from ...._layers.kinds import empty
from ...entries import Entries
from ..base import Item, assembled, expect, input_item, unapplied_item
from .arguments import (
    DENSE,
    FLOATS,
    INTEGERS,
    MIXED,
    MXFP4,
    MXFP8,
    NAIVE,
    NAME,
    NAMED_FORMATS,
    NVFP4,
    PACKED,
    SCALE_FORMATS,
    input_scheme_of,
    packs_zero_points,
    scheme_of,
    unsigned_offset,
)
from .targets import Matcher
from .words import from_words

_FORMATS = (PACKED, INTEGERS, FLOATS, NAIVE, *NAMED_FORMATS.values())

Group = JsonObject


def read_items(entries: Entries, config: JsonObject, dtype: torch.dtype) -> dict[str, Item]:
    groups, items = _groups_of(config), {}
    layers = [
        name.removesuffix(".weight_scale") for name in entries if name.endswith(".weight_scale")
    ]
    # Of two groups with the same target, the package takes the later.
    group_of = {target: group for group in groups for target in group["targets"]}
    targets = Matcher(group_of, len(entries))
    ignored = Matcher(_names(config.get("ignore") or [], "ignore"), len(entries))
    for layer in layers:
        if target := ignored.by_name(layer):
            raise ValueError(f"{layer!r} is quantized, but its config ignores {target!r:.60}")
        group = _group_for(layer, targets, group_of)
        items[f"{layer}.weight"] = _weight_item(entries, layer, group, dtype)
        if group.get("input_activations"):
            items |= _input_item(entries, layer, group["input_activations"])
        if outputs := group.get("output_activations"):
            items |= unapplied_item(NAME, layer, {"output_activations": outputs})
    # A group without weights quantizes the queries, keys and values of attention.
    others = [group for group in groups if not group.get("weights")]
    for name in entries if others else ():
        layer = name.removesuffix(".weight")
        if name in items or layer == name or entries.outline(name).dim() != 2:
            continue
        target = None if ignored.by_name(layer) else targets.by_name(layer) or "Linear"
        if target in group_of and group_of[target] in others:
            raise ValueError(f"it quantizes only the activations of {layer!r}, and not its weight")
    kept = {"kv_cache_scheme": config.get("kv_cache_scheme"), "config_groups": others}
    kept = {key: value for key, value in kept.items() if value}
    return items | (unapplied_item(NAME, "", kept) if kept else {})


def _groups_of(config: JsonObject) -> list[Group]:
    sparsity = config.get("sparsity_config")
    # A dense one only says that many weights happen to be zero.
    if sparsity and not (isinstance(sparsity, dict) and sparsity.get("format") == DENSE):
        raise ValueError("it has a sparsity_config that is not dense, which fewbits does not know")
    if config.get("transform_config"):
        raise ValueError("it has a transform_config, which fewbits does not know")
    listed = config.get("config_groups") or {}
    if not isinstance(listed, dict) or not all(isinstance(g, dict) for g in listed.values()):
        raise ValueError("its config_groups is not an object of objects")
    groups = [
        group | {"format": group.get("format") or config.get("format")}
        if group.get("weights")
        else group
        for group in listed.values()
    ]
    top = [] if config.get("format") in (None, MIXED, DENSE) else [config]
    for found in (*top, *(group for group in groups if group.get("weights"))):
        if found["format"] not in _FORMATS:
            raise ValueError(
                f"its format is {found['format']!r:.40}, and fewbits knows {', '.join(_FORMATS)}"
            )
    for group in groups:
        _names(group.get("targets"), "targets")
    return groups


def _names(value: object, key: str) -> list[str]:
    if not isinstance(value, list) or not all(isinstance(name, str) for name in value):
        raise ValueError(f"its key {key} has {value!r:.60}, which is no list of names")
    return value


def _group_for(layer: str, targets: Matcher, group_of: dict[str, Group]) -> Group:
    named = targets.by_name(layer)
    classes = [name for name in targets.classes if group_of[name].get("weights")]
    found = [named] if named else [c for c in classes if c in targets.by_class(layer)] or classes
    if not found or not group_of[found[0]].get("weights"):
        raise ValueError(f"{layer!r} is quantized, but no config group targets its weight")
    settings = [group_of[target] | {"targets": None} for target in found]
    if any(each != settings[0] for each in settings):
        raise ValueError(f"its targets {found!r:.80} differ, and {layer!r} may be of any of them")
    return group_of[found[0]]


def _weight_item(entries: Entries, layer: str, group: Group, dtype: torch.dtype) -> Item:
    name, layout = f"{layer}.weight", group["format"]
    stored = entries.outline(f"{name}_scale").dtype
    scheme = scheme_of(group["weights"], SCALE_FORMATS.get(stored, F32))
    if layout == NAMED_FORMATS[MXFP8] and scheme == Scheme(E4M3, 32):
        scheme = MXFP8
    is_integer = isinstance(scheme.element, Int)
    layout = (INTEGERS if is_integer else FLOATS) if layout == NAIVE else layout
    fits = {PACKED: is_integer, INTEGERS: is_integer, FLOATS: scheme.element == E4M3}
    if not fits.get(layout, NAMED_FORMATS.get(scheme) == layout):
        raise ValueError(f"its format {group['format']} does not hold {scheme}")

    is_packed = layout == PACKED or scheme in (NVFP4, MXFP4)
    values = f"{name}_packed" if is_packed else name
    if is_packed and name in entries:
        raise ValueError(f"it holds {name!r}, but its format {layout} has {values!r} instead")
    packing = packing_of(scheme, _shape(entries, name, values, layout, scheme), (0, 1))
    scale_dtypes: dict[Format, list[torch.dtype]] = {
        E4M3: [torch.float8_e4m3fn],
        E8M0: [torch.uint8],
    }
    dtypes = scale_dtypes.get(scheme.scale_format, list(SCALE_FORMATS))
    expect(entries, f"{name}_scale", dtypes, packing.grid)
    used = [values, *(f"{name}_{part}" for part in ("scale", "shape", "zero_point"))]
    if scheme.global_scale:
        used.append(f"{name}_global_scale")
        expect(entries, used[-1], [torch.float32], (1,))
    _check_zero_points(entries, f"{name}_zero_point", layout, packing)
    read = functools.partial(_read_weight, entries, name, values, layout, packing, dtype)
    return Item(empty(packing, dtype, "meta"), read, used)


def _shape(entries: Entries, name: str, values: str, layout: str, scheme: Scheme) -> Sequence[int]:
    dtypes = {PACKED: torch.int32, INTEGERS: torch.int8}
    floats = torch.float8_e4m3fn if scheme.element == E4M3 else torch.uint8
    outline = expect(entries, values, [dtypes.get(layout, floats)])
    if outline.dim() != 2:
        raise ValueError(f"{values!r} has {outline.dim()} axes, but its layout needs 2")
    rows, columns = outline.shape
    if layout == PACKED:
        expect(entries, f"{name}_shape", (torch.int64, torch.int32), (2,))
        rows, columns = entries[f"{name}_shape"].tolist()
        expect(entries, values, [torch.int32], (rows, ceil_div(columns * scheme.element.bits, 32)))
        columns = max(columns, 0)
    elif outline.dtype == torch.uint8:
        columns *= 2
    # The package makes no short last group, so such a file has another group_size than it says.
    if isinstance(run := scheme.block, int) and columns > run and columns % run:
        raise ValueError(f"its group_size {run} does not divide the {columns} inputs of {name!r}")
    return rows, columns


def _check_zero_points(entries: Entries, name: str, layout: str, packing: Packing) -> None:
    scheme = packing.scheme
    if not scheme.zero_point:
        if name not in entries:
            return
        # Older versions of the package stored zeros, and did not always pack them.
        zero_points = entries[name]
        if zero_points.dtype == torch.int32 and packs_zero_points(scheme, layout):
            expect(entries, name, [torch.int32], _words_shape(packing))
            zero_points = _unpacked(zero_points, packing)
        _check_zeros(name, zero_points)
    elif packs_zero_points(scheme, layout):
        expect(entries, name, [torch.int32], _words_shape(packing))
    else:
        expect(entries, name, (torch.int8, torch.int32), packing.grid)


def _check_zeros(name: str, zero_points: torch.Tensor) -> None:
    if zero_points.flatten().view(torch.uint8).any():
        raise ValueError(f"{name!r} is not all zeros, but its config says that it is symmetric")


def _words_shape(packing: Packing) -> tuple[int, int]:
    return ceil_div(packing.grid[0] * packing.scheme.element.bits, 32), packing.grid[1]


def _unpacked(words: torch.Tensor, packing: Packing) -> torch.Tensor:
    (rows, runs), bits = packing.grid, packing.scheme.element.bits
    return codes.unpack(from_words(words.t(), rows, bits), (runs, rows), (0, 1), bits, True).t()


def _read_weight(
    entries: Entries, name: str, values: str, layout: str, packing: Packing, dtype: torch.dtype
) -> torch.Tensor:
    scheme, bits = packing.scheme, packing.scheme.element.bits
    stream = entries[values]
    if layout == PACKED:
        stream = from_words(stream, packing.shape[1], bits)
    elif layout == INTEGERS and bits < 8:
        _check_range(values, stream, bits)
        stream = codes.pack(stream, (0, 1), bits, True)
    scale = entries[f"{name}_scale"]
    scale = scale.view(torch.float8_e8m0fnu) if scheme.scale_format == E8M0 else scale
    zero_point = entries[f"{name}_zero_point"] if scheme.zero_point else None
    if zero_point is not None and packs_zero_points(scheme, layout):
        zero_point = _unpacked(zero_point, packing)
    elif zero_point is not None:
        _check_range(f"{name}_zero_point", zero_point, bits)
    divisor = _divisor(entries, f"{name}_global_scale") if scheme.global_scale else None
    global_scale = (
        None if divisor is None else 1 / torch.tensor(divisor, dtype=torch.float32, device="cpu")
    )
    q = assembled(packing, stream, dtype, scale, zero_point, global_scale)
    q._global_divisor = divisor
    return q


def _check_range(name: str, integers: torch.Tensor, bits: int) -> None:
    least, most = storable_range(bits, True)
    if integers.numel() and not least <= int(integers.min()) <= int(integers.max()) <= most:
        raise ValueError(
            f"{name!r} has values that do not fit the {bits} bits that its config says"
        )


def _divisor(entries: Entries, name: str) -> float:
    """Returns a global scale as the package stores it, which is the reciprocal of ours."""
    expect(entries, name, [torch.float32], (1,))
    divisor = float(entries[name].item())
    if divisor <= 0 or math.isinf(divisor):
        raise ValueError(f"{name!r} is {divisor}, but must be positive and finite")
    return divisor


def _input_item(entries: Entries, layer: str, arguments: JsonObject) -> dict[str, Item]:
    scheme, static = input_scheme_of(arguments), dict[str, float]()
    names = {part: f"{layer}.input_{part}" for part in ("scale", "zero_point", "global_scale")}
    if scheme.global_scale and arguments.get("dynamic") is not True:
        # This is in float64, so that writing it back gives the file's own number.
        static["global_scale"] = 1 / _divisor(entries, names["global_scale"])
    elif not arguments.get("dynamic"):
        if scheme.block != "tensor":
            raise ValueError(f"{layer!r} has static input scales by {arguments.get('strategy')}")
        expect(entries, names["scale"], list(SCALE_FORMATS), (1,))
        static["scale"] = entries[names["scale"]].item()
        if scheme.zero_point:
            expect(entries, names["zero_point"], (torch.int8, torch.int32), (1,))
            _check_range(
                names["zero_point"], zero := entries[names["zero_point"]], scheme.element.bits
            )
            static["zero_point"] = zero.item() + unsigned_offset(scheme)
    if "zero_point" not in static and names["zero_point"] in entries:
        _check_zeros(names["zero_point"], entries[names["zero_point"]])
    return input_item(layer, scheme, static, *(names[part] for part in (*static, "zero_point")))
