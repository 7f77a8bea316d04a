"""fp8 with a scale for each tile, as DeepSeek stores it. `weight_scale_inv` multiplies."""

import functools
from typing import Any

import torch

from ...._formats import BF16, E4M3, E8M0, F16, F32
from ...._quant.packing import Packing, packing_of
from ...._schemes import Scheme
from ...._tensor import QuantizedTensor
from ..._conversion.kinds import Kind, empty
from ..entries import Entries
from .base import Item, Layout, assembled, expect, in_order, input_item, size_in

_SCALE = "_scale_inv"
_INPUTS = "it takes e4m3 in runs as wide as a tile, or with a calibrated scale"
_SCALE_FORMATS = {
    **{torch.float32: F32, torch.bfloat16: BF16, torch.float16: F16},
    **{torch.float8_e8m0fnu: E8M0, torch.uint8: E8M0},
}


class BlockFp8(Layout):
    name = "fp8"
    kinds = (Kind.LINEAR,)

    def __init__(self, has_config: bool) -> None:
        super().__init__(has_config)
        self._tile: Any = None
        self._scale_formats: set[object] = set()
        self._weights = 0
        self._inputs: dict[str, Scheme] = {}

    @staticmethod
    def read(entries: Entries, config: dict[str, Any], dtype: torch.dtype) -> dict[str, Item]:
        for key, known in (
            ("expert_dtype", (None, "fp8")),
            ("fmt", (None, "e4m3")),
            ("scale_fmt", (None, "float", "ue8m0")),
            ("activation_scheme", (None, "dynamic", "static")),
        ):
            if config.get(key) not in known:
                raise ValueError(f"its {key} is {config[key]!r:.40}, which fewbits does not know")
        tile, items = size_in(config, "weight_block_size", 2), {}
        for name in (name.removesuffix(_SCALE) for name in entries if name.endswith(_SCALE)):
            shape = expect(entries, name, [torch.float8_e4m3fn]).shape
            stored = expect(entries, name + _SCALE, list(_SCALE_FORMATS)).dtype
            scheme = Scheme(E4M3, tile, scale_format=_SCALE_FORMATS[stored])
            packing = packing_of(scheme, shape, range(len(shape)))
            expect(entries, name + _SCALE, [stored], packing.grid)
            read = functools.partial(_read, entries, name, packing, dtype)
            items[name] = Item(empty(packing, dtype, "meta"), read, (name, name + _SCALE))
            if name.endswith(".weight"):
                items |= _input(entries, name.removesuffix(".weight"), config, tile[1])
        return items

    def check(self, name: str, q: QuantizedTensor) -> None:
        scheme = q.scheme
        if scheme.element != E4M3 or not isinstance(scheme.block, tuple) or scheme.global_scale:
            raise self.refusal(name, scheme, "it takes e4m3 in tiles, such as e4m3:128x128")
        if self._tile not in (None, scheme.block):
            raise self.refusal(name, scheme, "all its weights have one size of tile")
        self._tile = scheme.block

    def store_weight(self, name: str, q: QuantizedTensor) -> dict[str, torch.Tensor]:
        q = in_order(q)
        assert q.scale is not None
        self._weights += 1
        self._scale_formats.add(q.scheme.scale_format)
        scale = q.scale if q.scheme.scale_format in (BF16, F16) else q.scale.float()
        return {name: q._codes.view(torch.float8_e4m3fn), name + _SCALE: scale}

    def store_input(
        self, layer: str, scheme: Scheme, static: dict[str, float]
    ) -> dict[str, torch.Tensor]:
        is_static = scheme.block == "tensor" and "scale" in static
        if (
            scheme.element != E4M3
            or scheme.global_scale
            or not (is_static or isinstance(scheme.block, int))
        ):
            raise self.refusal(f"{layer}'s input", scheme, _INPUTS)
        self._inputs[layer] = scheme
        scale = torch.tensor(static.get("scale", 1), dtype=torch.float32)
        return {f"{layer}.activation_scale": scale} if is_static else {}

    def config(self) -> dict[str, Any] | None:
        if not self._weights:
            return None
        static = sum(scheme.block == "tensor" for scheme in self._inputs.values())
        if static not in (0, self._weights):
            raise ValueError(f"the layout {self.name} needs every input static, or none")
        for layer, scheme in self._inputs.items():
            if scheme.block not in ("tensor", self._tile[1]):
                raise self.refusal(f"{layer}'s input", scheme, _INPUTS)
        is_powers = self._scale_formats == {E8M0}
        return {
            "quant_method": self.name,
            "fmt": "e4m3",
            "activation_scheme": "static" if static else "dynamic",
            "weight_block_size": list(self._tile),
            "modules_to_not_convert": self.plain_layers,
        } | ({"scale_fmt": "ue8m0"} if is_powers else {})


def _read(entries: Entries, name: str, packing: Packing, dtype: torch.dtype) -> torch.Tensor:
    scale = entries[name + _SCALE]
    scale = scale.view(torch.float8_e8m0fnu) if scale.dtype == torch.uint8 else scale
    return assembled(packing, entries[name], dtype, scale)


def _input(entries: Entries, layer: str, config: dict[str, Any], run: int) -> dict[str, Item]:
    if config.get("activation_scheme") != "static":
        powers = (
            {"scale_format": E8M0, "rule": "rceil"} if config.get("scale_fmt") == "ue8m0" else {}
        )
        return input_item(layer, Scheme(E4M3, run, **powers), {})  # type: ignore[arg-type]
    name = f"{layer}.{'input_scale' if f'{layer}.input_scale' in entries else 'activation_scale'}"
    expect(entries, name, (torch.float32, torch.bfloat16, torch.float16), (1,))
    return input_item(layer, Scheme(E4M3, "tensor"), {"scale": entries[name].item()}, name)
