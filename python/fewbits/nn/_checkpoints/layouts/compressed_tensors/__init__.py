"""The layouts of compressed-tensors: packed integers, int8, fp8, NVFP4 and MXFP4."""

import json
from typing import Any

import torch

from ....._formats import E4M3
from ....._schemes import Scheme
from ....._tensor import QuantizedTensor
from ...._conversion.kinds import Kind
from ...entries import Entries
from ..base import Item, Layout, as_stored
from .arguments import (
    FLOATS,
    FOUR_BIT_FORMATS,
    INTEGERS,
    MIXED,
    PACKED,
    TAKES,
    arguments_of,
    unsigned_offset,
)
from .reading import read_items
from .writing import parts_of


class CompressedTensors(Layout):
    name = "compressed-tensors"
    kinds = (Kind.LINEAR,)

    def __init__(self, has_config: bool) -> None:
        super().__init__(has_config)
        self._groups: dict[str, dict[str, Any]] = {}  # by layer

    @staticmethod
    def read(entries: Entries, config: dict[str, Any], dtype: torch.dtype) -> dict[str, Item]:
        return read_items(entries, config, dtype)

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
        if scheme in FOUR_BIT_FORMATS:
            group["format"] = FOUR_BIT_FORMATS[scheme]
        elif scheme.element == E4M3:
            group["format"] = FLOATS
        else:
            has_inputs = "input_activations" in group
            group["format"] = INTEGERS if scheme.element.bits == 8 and has_inputs else PACKED
        return {name + suffix: part for suffix, part in parts_of(q, group["format"]).items()}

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
            signed = static["zero_point"] - unsigned_offset(scheme)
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
            "format": formats.pop() if len(formats) == 1 else MIXED,
            "quantization_status": "compressed",
            "config_groups": {f"group_{n}": group for n, group in enumerate(groups.values())},
            "ignore": self.plain_layers,
        }
