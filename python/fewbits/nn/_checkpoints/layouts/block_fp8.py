"""The layout of fp8 with a scale for each tile, as DeepSeek stores it.

In spite of its name, `weight_scale_inv` multiplies the codes.

Files with one scale for each weight are read too. They are not written, because transformers and
vLLM give that scale different names.
"""

import functools
from collections.abc import Mapping

import torch

from ...._formats import BF16, E4M3, E8M0, F16, F32, Format, Scheme
from ...._quant import Packing, packing_of
from ...._runtime import JsonObject
from ...._tensor import QuantizedTensor
from ..._layers.kinds import Kind, empty
from ..entries import Entries
from . import vllm
from .base import (
    Item,
    Layout,
    assembled,
    expect,
    has_plain_scales,
    in_order,
    input_item,
    is_embedding,
    tile_in,
    unapplied_item,
)

_SCALE = "_scale_inv"
_SCALE_FORMATS = {
    **{torch.float32: F32, torch.bfloat16: BF16, torch.float16: F16},
    **{torch.float8_e8m0fnu: E8M0, torch.uint8: E8M0},
}
_STATIC = Scheme(E4M3, "tensor")


class BlockFp8(Layout):
    name = "fp8"
    kinds = (Kind.LINEAR,)

    def __init__(self, has_config: bool, aliases: Mapping[str, list[str]] | None = None) -> None:
        super().__init__(has_config, aliases)
        self._tile: tuple[int, int] | None = None
        self._scale_formats: set[Format | None] = set()
        self._inputs: dict[str, Scheme] = {}
        # The config has one scheme for all inputs, so the first layer's decides.
        self._first_input: Scheme | None = None
        self._unapplied: JsonObject = {}

    @staticmethod
    def read(entries: Entries, config: JsonObject, dtype: torch.dtype) -> dict[str, Item]:
        for key, known in (
            ("expert_dtype", (None, "fp8")),
            ("store_dtype", (None, "fp8")),
            ("fmt", (None, "e4m3")),
            ("scale_fmt", (None, "float", "ue8m0")),
            ("activation_scheme", (None, "dynamic", "static")),
        ):
            if config.get(key) not in known:
                raise ValueError(f"its {key} is {config[key]!r:.40}, which fewbits does not know")
        has_tiles, items = config.get("weight_block_size") is not None, dict[str, Item]()
        tile = tile_in(config, "weight_block_size") if has_tiles else None
        for scale in (name for name in entries if name.endswith((_SCALE, ".weight_scale"))):
            name = scale.removesuffix("_inv").removesuffix("_scale")
            if name in items:
                raise ValueError(f"{name!r} has both a weight_scale and a weight{_SCALE}")
            items[name] = _weight_item(entries, name, scale, tile, dtype)
            # transformers stores an embedding with one scale, and never in tiles.
            if _has_input(name) and (tile or not is_embedding(name.removesuffix(".weight"))):
                items |= _input_item(entries, name.removesuffix(".weight"), config, tile)
        if kv_cache := config.get("kv_cache_scheme"):
            items |= unapplied_item(BlockFp8.name, "", {"kv_cache_scheme": kv_cache})
        return items

    def check(self, name: str, q: QuantizedTensor) -> None:
        scheme = q.scheme
        is_plain = scheme.element == E4M3 and has_plain_scales(scheme) and not scheme.global_scale
        if not is_plain or not isinstance(scheme.block, tuple):
            instead = "it takes e4m3 in tiles, such as e4m3:128x128. Try compressed-tensors"
            raise self.refusal(name, scheme, instead)
        if self._tile not in (None, scheme.block):
            raise self.refusal(name, scheme, "all its weights have one size of tile")
        self._tile = scheme.block
        if self.has_config:
            self._check_partial_tiles(name, q)

    def _check_partial_tiles(self, name: str, q: QuantizedTensor) -> None:
        """Warns of partial tiles, or refuses them if transformers would misread them.

        Without its GPU kernels, transformers assumes that all of a weight's tiles have one size.
        """
        axes = list(zip(q.shape, q._packing.block_shape, q._packing.grid, strict=True))
        if any(size % max(count, 1) for size, _, count in axes):
            self.note("transformers can decode weights with partial tiles only in its GPU kernels")
        elif any(size % side and count > 1 for size, side, count in axes):
            raise self.refusal(
                name,
                q.scheme,
                f"transformers would misread the partial tiles of the shape {list(q.shape)}. Skip "
                "that layer, or choose a tile that divides it",
            )

    def implied_input(self, name: str, weights: Scheme) -> Scheme | None:
        assert isinstance(weights.block, tuple)
        return _dynamic(weights.block, weights.scale_format == E8M0) if _has_input(name) else None

    def store_weight(self, name: str, q: QuantizedTensor) -> dict[str, torch.Tensor]:
        q = in_order(q)
        assert q.scale is not None
        self._scale_formats.add(q.scheme.scale_format)
        scale = q.scale if q.scheme.scale_format in (BF16, F16) else q.scale.float()
        if _has_input(name):
            self._check_input(name, q.scheme, scale)
        return {name: q._codes.view(torch.float8_e4m3fn), name + _SCALE: scale}

    def _check_input(self, name: str, weights: Scheme, scale: torch.Tensor) -> None:
        layer = name.removesuffix(".weight")
        given, fitting = self._inputs.pop(layer, None), [_STATIC, _dynamic(self._tile, False)]
        # One key of the config says that the scales of both inputs and weights are powers of two.
        if bool((torch.frexp(scale.float()).mantissa == 0.5).all()):
            fitting.append(_dynamic(self._tile, True))
        if given not in fitting:
            raise self.refusal(
                f"{layer}'s input",
                given or "floats",
                "its readers always quantize inputs, to e4m3 in runs as wide as a tile or with a "
                f"calibrated scale, so give activations='{self.implied_input(name, weights)}'",
            )
        self._first_input = self._first_input or given
        if given != self._first_input:
            instead = f"all its inputs have one scheme, and the first has {self._first_input}"
            raise self.refusal(f"{layer}'s input", given, instead)

    def store_input(
        self, layer: str, scheme: Scheme, static: dict[str, float]
    ) -> dict[str, torch.Tensor]:
        if scheme.element == E4M3 and scheme.block == "tensor" and not scheme.global_scale:
            if "scale" not in static:
                raise self.refusal(f"{layer}'s input", scheme, "calibrate it first")
            self._inputs[layer] = _STATIC
            return {f"{layer}.activation_scale": torch.tensor(static["scale"], dtype=torch.float32)}
        self._inputs[layer] = scheme
        return {}

    def store_unapplied(self, layer: str, config: JsonObject) -> None:
        self._unapplied |= config

    def config(self) -> JsonObject | None:
        for layer in self._inputs:
            raise self.refusal(layer, "floats with a quantized input", "convert its weight")
        if self._tile is None or not self._scale_formats:
            return None
        is_static = self._first_input == _STATIC
        if is_static:
            self.note("vLLM refuses static input scales beside tiles")
        if partly := vllm.partly_quantized(self._layers):
            self.note(partly)
        has_power_scales = self._first_input == _dynamic(self._tile, True) or (
            self._first_input in (None, _STATIC) and self._scale_formats == {E8M0}
        )
        return (
            self._unapplied
            | {
                "quant_method": self.name,
                "fmt": "e4m3",
                "activation_scheme": "static" if is_static else "dynamic",
                "weight_block_size": list(self._tile),
                "modules_to_not_convert": self.plain_names(),
            }
            | ({"scale_fmt": "ue8m0"} if has_power_scales else {})
        )


def _has_input(name: str) -> bool:
    return name.endswith(".weight")


def _dynamic(tile: tuple[int, int] | None, has_power_scales: bool) -> Scheme:
    """Returns the scheme that readers give an input whose scales are not static."""
    run = tile[1] if tile else "row"
    return (
        Scheme(E4M3, run, scale_format=E8M0, rule="rceil")
        if has_power_scales
        else Scheme(E4M3, run)
    )


def _weight_item(
    entries: Entries, name: str, scale: str, tile: tuple[int, int] | None, dtype: torch.dtype
) -> Item:
    stored = expect(entries, scale, list(_SCALE_FORMATS))
    if tile is None and stored.numel() != 1:
        raise ValueError(
            f"{scale!r} has {stored.numel()} scales, but there is no weight_block_size"
        )
    shape = expect(entries, name, [torch.float8_e4m3fn]).shape
    scheme = Scheme(E4M3, tile or "tensor", scale_format=_SCALE_FORMATS[stored.dtype])
    packing = packing_of(scheme, shape, range(len(shape)))
    expect(entries, scale, [stored.dtype], packing.grid)
    read = functools.partial(_read, entries, name, scale, packing, dtype)
    return Item(empty(packing, dtype, "meta"), read, (name, scale))


def _read(
    entries: Entries, name: str, scale_name: str, packing: Packing, dtype: torch.dtype
) -> torch.Tensor:
    scale = entries[scale_name]
    scale = scale.view(torch.float8_e8m0fnu) if scale.dtype == torch.uint8 else scale
    return assembled(packing, entries[name], dtype, scale)


def _input_item(
    entries: Entries, layer: str, config: JsonObject, tile: tuple[int, int] | None
) -> dict[str, Item]:
    if config.get("activation_scheme") != "static":
        return input_item(layer, _dynamic(tile, config.get("scale_fmt") == "ue8m0"), {})
    name = f"{layer}.{'input_scale' if f'{layer}.input_scale' in entries else 'activation_scale'}"
    expect(entries, name, (torch.float32, torch.bfloat16, torch.float16), (1,))
    return input_item(layer, _STATIC, {"scale": entries[name].item()}, name)
