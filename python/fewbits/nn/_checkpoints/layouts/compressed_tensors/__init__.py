"""The layouts of compressed-tensors: packed integers, int8, fp8, NVFP4, MXFP4 and MXFP8."""

import json
import re
from collections.abc import Mapping

import torch

from ....._formats import Scheme
from ....._runtime import JsonObject
from ....._tensor import QuantizedTensor
from ...._layers.kinds import Kind
from ...entries import Entries
from .. import vllm
from ..base import Item, Layout, as_stored
from . import readers
from .arguments import DENSE, MIXED, NAME, TAKES, arguments_of, input_scheme_of, unsigned_offset
from .reading import read_items
from .targets import targets_for
from .writing import parts_of

_EXPERT = re.compile(r"(^|\.)experts\.\d+\.")


class CompressedTensors(Layout):
    name = NAME
    kinds = (Kind.LINEAR,)

    def __init__(self, has_config: bool, aliases: Mapping[str, list[str]] | None = None) -> None:
        super().__init__(has_config, aliases)
        # The next three are keyed by the layer's name.
        self._groups: dict[str, JsonObject] = {}
        self._weights: dict[str, Scheme] = {}
        self._inputs: dict[str, tuple[Scheme, dict[str, torch.Tensor]]] = {}
        self._unapplied: JsonObject = {}
        self._first_expert: JsonObject = {}
        self._joins = vllm.Joins()

    @staticmethod
    def read(entries: Entries, config: JsonObject, dtype: torch.dtype) -> dict[str, Item]:
        return read_items(entries, config, dtype)

    def check(self, name: str, q: QuantizedTensor) -> None:
        if q.dim() != 2 or not name.endswith(".weight") or not q.numel():
            raise self.refusal(name, f"{q.scheme} {list(q.shape)}", "it takes layers' matrices")
        if arguments_of(q.scheme, False) is None or q._packing.float_zero_points:
            raise self.refusal(name, q.scheme, TAKES)
        if isinstance(run := q.scheme.block, int) and q.shape[1] % run:
            instead = f"its readers need whole blocks, and a row has {q.shape[1]} elements"
            raise self.refusal(name, q.scheme, instead)

    def store(self, name: str, tensor: torch.Tensor) -> dict[str, torch.Tensor]:
        if (
            name.endswith(".weight")
            and tensor.dim() == 2
            and not isinstance(tensor, QuantizedTensor)
        ):
            floats = vllm.Stored(None, "floats", {"weight": tensor.shape[1]}, {})
            self._joins.add(name.removesuffix(".weight"), floats)
        return super().store(name, tensor)

    def store_weight(self, name: str, q: QuantizedTensor) -> dict[str, torch.Tensor]:
        layer = name.removesuffix(".weight")
        inputs, input_parts = self._inputs.get(layer, (None, {}))
        is_static = "input_scale" in input_parts
        if other := readers.input_that_vllm_uses(q.scheme, inputs):
            instead = f"vLLM would ignore that beside {q.scheme}, so give activations='{other}'"
            raise self.refusal(f"{layer}'s input", inputs, instead)
        described = _described(q.scheme, inputs, is_static)
        if not readers.vllm_takes(q.scheme, inputs, is_static):
            self.note(f"vLLM has no kernel for {described}, and refuses this checkpoint")
        group = self._groups.setdefault(layer, {})
        group["weights"] = arguments_of(q.scheme, False)
        group["format"] = readers.format_for(q.scheme, inputs, is_static)
        self._weights[layer] = q.scheme
        if _EXPERT.search(layer):
            self._first_expert = self._first_expert or group
            is_alike = group["weights"] == self._first_expert["weights"]
            if not is_alike or not readers.transformers_stacks(q.scheme, group["format"]):
                self.note(
                    "transformers fails on these experts, or gets wrong values from them: load "
                    "this checkpoint with fewbits.nn.from_pretrained or with vLLM"
                )
        parts = {f"weight{end}": part for end, part in parts_of(q, group["format"]).items()}
        self._add_to_joins(layer, parts | input_parts, described)
        return {f"{layer}.{key}": part for key, part in parts.items()}

    def _add_to_joins(self, layer: str, parts: Mapping[str, torch.Tensor], described: str) -> None:
        group = self._groups[layer]
        widths = {key: part.shape[1] if part.dim() == 2 else None for key, part in parts.items()}
        scales = {key: part.item() for key, part in parts.items() if key.endswith("global_scale")}
        self._joins.add(
            layer, vllm.Stored(json.dumps(group, sort_keys=True), described, widths, scales)
        )

    def store_input(
        self, layer: str, scheme: Scheme, static: dict[str, float]
    ) -> dict[str, torch.Tensor]:
        arguments, what = arguments_of(scheme, True), f"{layer}'s input"
        if arguments is None or isinstance(scheme.block, tuple):
            raise self.refusal(what, scheme, TAKES)
        static = {"scale": 1.0} if scheme.block is None else static
        # A rule or a format for scales means nothing once the scale is fixed.
        fitting = input_scheme_of(arguments)
        if scheme.zero_point == "after" or ("scale" not in static and fitting != scheme):
            instead = f"its readers would round otherwise, so give activations='{fitting}'"
            raise self.refusal(what, scheme, instead)
        if scheme.global_scale and not static:
            raise self.refusal(what, scheme, "its global scale must be static: calibrate first")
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
        self._inputs[layer] = scheme, stored
        return {f"{layer}.{name}": tensor for name, tensor in stored.items()}

    def store_unapplied(self, layer: str, config: JsonObject) -> None:
        if outputs := config.get("output_activations"):
            self._groups.setdefault(layer, {})["output_activations"] = outputs
        else:
            self._unapplied |= config

    def config(self) -> JsonObject | None:
        groups = self._config_groups()
        if not groups and not self._unapplied:
            return None
        for note in filter(None, (self._joins.note, vllm.partly_quantized(self._layers))):
            self.note(note)
        formats = {group["format"] for group in groups} or {DENSE}
        groups += self._unapplied.get("config_groups", [])
        return self._unapplied | {
            "quant_method": self.name,
            "format": formats.pop() if len(formats) == 1 else MIXED,
            "quantization_status": "compressed",
            "config_groups": {f"group_{n}": group for n, group in enumerate(groups)},
            "ignore": self.plain_layers,
        }

    def _config_groups(self) -> list[JsonObject]:
        numbers: dict[str, int] = {}
        group_of: dict[str, int | None] = dict.fromkeys(self._layers)
        # transformers takes the scheme of experts from the first group whose targets say "experts".
        for layer in sorted(self._groups, key=lambda layer: not _EXPERT.search(layer)):
            group = {"input_activations": None, "output_activations": None} | self._groups[layer]
            if "weights" not in group:
                raise self.refusal(layer, "floats with quantized activations", "convert its weight")
            group_of[layer] = numbers.setdefault(json.dumps(group, sort_keys=True), len(numbers))
        targets = targets_for(group_of, self.aliases)
        return [{"targets": targets[number]} | json.loads(text) for text, number in numbers.items()]

    def whole_config(self, config: JsonObject) -> JsonObject:
        config = super().whole_config(config)
        if not self._weights:
            return config
        config, notes = readers.for_transformers(config, dict.fromkeys(self._weights.values()))
        self.notes += notes
        return config


def _described(weights: Scheme, inputs: Scheme | None, is_static: bool) -> str:
    return str(as_stored(weights)) + (
        f" with {'static ' * is_static}{inputs} inputs" if inputs else ""
    )
