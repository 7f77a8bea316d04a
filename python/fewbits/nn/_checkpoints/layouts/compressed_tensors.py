"""The layouts of compressed-tensors: packed integers, int8, fp8, NVFP4 and MXFP4."""

import functools
import json
import re
from typing import Any

import torch
import torch.nn.functional as F

from ...._formats import BF16, E4M3, F16, F32, Int
from ...._quant import codes
from ...._quant.packing import Packing, ceil_div, packing_of
from ...._schemes import Scheme, changed
from ...._tensor import QuantizedTensor
from ..._conversion.kinds import Kind, empty
from ..entries import Entries
from .base import Item, Layout, as_stored, assembled, expect, in_order, input_item
from .compressed_arguments import MXFP4, NVFP4, TAKES, arguments_of, scheme_of

PACKED, INTEGERS, FLOATS = "pack-quantized", "int-quantized", "float-quantized"
_FOUR_BIT_FORMATS = {NVFP4: "nvfp4-pack-quantized", MXFP4: "mxfp4-pack-quantized"}
_FORMATS = (PACKED, INTEGERS, FLOATS, *_FOUR_BIT_FORMATS.values())
_MIXED = "mixed-precision"
_SCALE_FORMATS = {torch.float32: F32, torch.bfloat16: BF16, torch.float16: F16}


class CompressedTensors(Layout):
    name = "compressed-tensors"
    kinds = (Kind.LINEAR,)

    def __init__(self, has_config: bool) -> None:
        super().__init__(has_config)
        self._groups: dict[str, dict[str, Any]] = {}  # by layer

    @staticmethod
    def read(entries: Entries, config: dict[str, Any], dtype: torch.dtype) -> dict[str, Item]:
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

    def check(self, name: str, q: QuantizedTensor) -> None:
        if q.dim() != 2 or not name.endswith(".weight") or not q.numel():
            raise self.refusal(name, f"{q.scheme} {list(q.shape)}", "it takes layers' matrices")
        if arguments_of(q.scheme, False) is None or q._packing.float_zero_points:
            raise self.refusal(name, q.scheme, TAKES)
        if isinstance(run := q.scheme.block, int) and q.shape[1] % run:
            instead = f"its readers need whole blocks, and a row has {q.shape[1]} elements"
            raise self.refusal(name, q.scheme, instead)

    def store_weight(self, name: str, q: QuantizedTensor) -> dict[str, torch.Tensor]:
        group = self._groups.setdefault(name.removesuffix(".weight"), {})
        group["weights"] = arguments_of(q.scheme, False)
        scheme = as_stored(q.scheme)
        if scheme in _FOUR_BIT_FORMATS:
            group["format"] = _FOUR_BIT_FORMATS[scheme]
        elif scheme.element == E4M3:
            group["format"] = FLOATS
        else:
            has_inputs = "input_activations" in group
            group["format"] = INTEGERS if scheme.element.bits == 8 and has_inputs else PACKED
        return {name + suffix: part for suffix, part in _parts(q, group["format"]).items()}

    def store_input(
        self, layer: str, scheme: Scheme, static: dict[str, float]
    ) -> dict[str, torch.Tensor]:
        arguments, what = arguments_of(scheme, True), f"{layer}'s input"
        if arguments is None or isinstance(scheme.block, tuple):
            raise self.refusal(what, scheme, TAKES)
        if scheme.global_scale and not static:
            raise self.refusal(what, scheme, "its global scale must be static: calibrate first")
        static = {"scale": 1.0} if scheme.block is None else static
        arguments["dynamic"] = "local" if scheme.global_scale else not static
        self._groups.setdefault(layer, {})["input_activations"] = arguments
        stored = {}
        if "scale" in static:
            stored["input_scale"] = torch.tensor([static["scale"]], dtype=torch.float32)
        if "zero_point" in static:
            signed = static["zero_point"] - _unsigned_offset(scheme)
            stored["input_zero_point"] = torch.tensor([signed], dtype=torch.int8)
        if "global_scale" in static:
            divisor = 1 / torch.tensor([static["global_scale"]], dtype=torch.float64)
            stored["input_global_scale"] = divisor.float()
        return {f"{layer}.{name}": tensor for name, tensor in stored.items()}

    def config(self) -> dict[str, Any] | None:
        groups: dict[str, dict[str, Any]] = {}
        for layer, group in self._groups.items():
            if "weights" not in group:
                raise self.refusal(layer, "floats with a quantized input", "convert its weight")
            whole = {"targets": [], "input_activations": None, "output_activations": None, **group}
            groups.setdefault(json.dumps(whole, sort_keys=True), whole)["targets"].append(layer)
        if not groups:
            return None
        formats = {group["format"] for group in groups.values()}
        return {
            "quant_method": self.name,
            "format": formats.pop() if len(formats) == 1 else _MIXED,
            "quantization_status": "compressed",
            "config_groups": {f"group_{n}": group for n, group in enumerate(groups.values())},
            "ignore": self.plain_layers,
        }


# The config.


def _groups_of(config: dict[str, Any]) -> list[dict[str, Any]]:
    for key in ("sparsity_config", "transform_config"):
        if config.get(key):
            raise ValueError(f"it has a {key}, which fewbits does not know")
    listed = config.get("config_groups")
    if not isinstance(listed, dict) or not all(isinstance(g, dict) for g in listed.values()):
        raise ValueError("its config_groups is not an object of objects")
    groups = [g | {"format": g.get("format") or config.get("format")} for g in listed.values()]
    top = [] if config.get("format") in (None, _MIXED) else [config]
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


# Reading.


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
    if not fits.get(layout, _FOUR_BIT_FORMATS.get(scheme) == layout):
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
    elif scheme in _FOUR_BIT_FORMATS:
        columns *= 2
    packing = packing_of(scheme, (rows, columns), (0, 1))

    scale_dtypes = {NVFP4: [torch.float8_e4m3fn], MXFP4: [torch.uint8]}
    expect(entries, f"{name}_scale", scale_dtypes.get(scheme, list(_SCALE_FORMATS)), packing.grid)
    if scheme.global_scale:
        expect(entries, f"{name}_global_scale", [torch.float32], (1,))
    if scheme.zero_point and _packs_zero_points(scheme, layout):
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
        stream = _from_words(stream, packing.shape[1], bits)
    elif layout == INTEGERS and bits < 8:
        stream = codes.pack(stream, (0, 1), bits, True)
    scale = entries[f"{name}_scale"]
    scale = scale.view(torch.float8_e8m0fnu) if scheme == MXFP4 else scale
    zero_point = entries[f"{name}_zero_point"] if scheme.zero_point else None
    if zero_point is not None and _packs_zero_points(scheme, layout):
        rows, runs = packing.grid
        packed = _from_words(zero_point.t(), rows, bits)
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


# Writing.


def _parts(q: QuantizedTensor, layout: str) -> dict[str, torch.Tensor]:
    """By what follows "weight" in their names."""
    divisor, q = q._global_divisor, in_order(q)
    scheme, bits = q.scheme, q.scheme.element.bits
    scale = torch.ones(1, dtype=q.dtype) if q.scale is None else q.scale
    parts = {"_scale": scale.flatten() if scheme.block == "tensor" else scale}
    if layout == FLOATS:
        return parts | {"": q._codes.view(torch.float8_e4m3fn)}
    if q.global_scale is not None:
        global_divisor = _divisor_for(q.global_scale.cpu(), divisor)
        return parts | {"_packed": q._codes, "_global_scale": global_divisor}
    if not isinstance(scheme.element, Int):
        return {"_packed": q._codes, "_scale": scale.view(torch.uint8)}

    offset, stream = _unsigned_offset(scheme), q._codes
    if offset:
        stream = stream ^ _in_every_code(offset, q.shape[1], bits).to(stream.device)
    if layout == INTEGERS:
        parts[""] = stream.view(torch.int8)
    else:
        parts |= {"_packed": _to_words(stream, q.shape[1], bits), "_shape": torch.tensor(q.shape)}
    if q.zero_point is not None:
        signed = (q.zero_point.short() - offset).to(torch.int8)
        parts["_zero_point"] = signed.view(parts["_scale"].shape)
        if _packs_zero_points(scheme, layout):
            packed = codes.pack(signed.t(), (0, 1), bits, True)
            parts["_zero_point"] = _to_words(packed, len(signed), bits).t()
    return parts


def _divisor_for(scale: torch.Tensor, known: float | None) -> torch.Tensor:
    """The file's own if there was one, or else one whose reciprocal is `scale`, if any is."""
    near = 1 / scale.reshape(1)
    candidates = [near, torch.nextafter(near, near * 2), torch.nextafter(near, near / 2)]
    if known is not None:
        candidates.insert(0, torch.tensor([known], dtype=torch.float32))
    return next((each for each in candidates if 1 / each == scale), near)


def _unsigned_offset(scheme: Scheme) -> int:
    element = scheme.element
    return 0 if not isinstance(element, Int) or element.signed else 1 << (element.bits - 1)


def _packs_zero_points(scheme: Scheme, layout: str) -> bool:
    return layout == PACKED and scheme.block != "tensor" and not isinstance(scheme.block, tuple)


# Packed integers are q + 2^(bits - 1), which is two's complement with the top bit flipped, in rows
# padded to 32 bits.


def _in_every_code(pattern: int, length: int, bits: int) -> torch.Tensor:
    row = torch.full((length,), pattern, dtype=torch.uint8, device="cpu")
    return codes.pack(row, (0,), bits, False)


def _from_words(words: torch.Tensor, length: int, bits: int) -> torch.Tensor:
    top_bits = _in_every_code(1 << (bits - 1), length, bits)
    stream = words.flatten().view(torch.uint8).view(len(words), 4 * words.shape[1])
    return (stream[:, : len(top_bits)] ^ top_bits) & _in_every_code((1 << bits) - 1, length, bits)


def _to_words(stream: torch.Tensor, length: int, bits: int) -> torch.Tensor:
    flipped = stream ^ _in_every_code(1 << (bits - 1), length, bits).to(stream.device)
    return F.pad(flipped, (0, -flipped.shape[1] % 4)).contiguous().view(torch.int32)
