"""read_checkpoint."""

import functools
import os
import weakref
from collections.abc import Hashable, Iterator, Mapping
from typing import Any

import torch

from ..._arguments import FLOAT_DTYPES
from .entries import Entries
from .layouts import LAYOUTS
from .layouts.base import Item
from .source import CONFIG_FILE, Source, locate

# What an entry's name ends in, where it belongs to a layout that we do not read.
_UNKNOWN_ENDINGS = {
    ".weight_scale_2": "ModelOpt's NVFP4",
    ".weight_g_idx": "groups in activation order",
    ".qweight": "GPTQ's or AWQ's packing",
    ".weight.absmax": "bitsandbytes",
    ".SCB": "bitsandbytes",
}
# The same, for those that we read only as a config describes them.
_KNOWN_ENDINGS = (".weight_packed", ".weight_scale", ".weight_scale_inv", "_proj_blocks")


def read_checkpoint(name: str | os.PathLike[str]) -> Mapping[str, torch.Tensor]:
    """The tensors of a safetensors file, a model's folder or a name on the Hugging Face Hub.

    Quantized weights, in our layout, compressed-tensors, block fp8 or MXFP4 experts, come as
    QuantizedTensors with the file's own codes and scales. A tensor is read from the disk each time
    that it is looked up, so a checkpoint of any size can be walked through.
    """
    return Checkpoint(locate(name))


class Checkpoint(Mapping[str, torch.Tensor]):
    def __init__(self, source: Source) -> None:
        self.source = source
        self.title = repr(str(source.folder or source.files[0]))
        entries = Entries(source.files)
        try:
            self.layout, self.unread = _items(entries, source)
        except (TypeError, ValueError) as error:
            raise ValueError(f"{self.title} cannot be read: {error}") from error
        self._alive: weakref.WeakValueDictionary[Hashable, torch.Tensor]
        self._alive = weakref.WeakValueDictionary()

    def tie_of(self, name: str) -> Hashable:
        """Equal for the names of one tensor."""
        return self.unread[name].tie or (name,)

    def __getitem__(self, name: str) -> torch.Tensor:
        item = self.unread[name]
        tensor = self._alive.get(item.tie)
        if tensor is None:
            try:
                tensor = item.read()
            except ValueError as error:
                raise ValueError(f"{self.title} cannot be read: {name!r}: {error}") from error
            if item.tie is not None:
                self._alive[item.tie] = tensor
        return tensor

    def __contains__(self, name: object) -> bool:
        return name in self.unread

    def __iter__(self) -> Iterator[str]:
        return iter(self.unread)

    def __len__(self) -> int:
        return len(self.unread)

    def __repr__(self) -> str:
        return f"<{len(self)} tensors of {self.title}>"


def _items(entries: Entries, source: Source) -> tuple[str, dict[str, Item]]:
    for name, file in source.promised.items():
        if name not in entries:
            raise ValueError(f"its index puts {name!r} in {file!r}, which lacks it")
    config = _quantization_config(source.config)
    method = config.get("quant_method") if config else "fewbits"
    if not isinstance(method, str) or method.lower() not in LAYOUTS:
        raise ValueError(
            f"its quant_method is {method!r:.40}, and fewbits knows {', '.join(LAYOUTS)}"
        )
    is_ours = any("fewbits" in metadata for metadata in entries.metadata)
    for name in () if is_ours else entries:
        for ending, layout in _UNKNOWN_ENDINGS.items():
            if name.endswith(ending):
                raise ValueError(f"{name!r} is of {layout}, a layout that fewbits does not know")
    method = "fewbits" if is_ours else method.lower()
    made = LAYOUTS[method].read(entries, config, _dtype(entries, source.config))
    used = {entry for item in made.values() for entry in item.entries}
    plain = [name for name in entries if name not in used and name not in made]
    for name in plain:
        if name.endswith(_KNOWN_ENDINGS):
            raise ValueError(
                f"{name!r} is part of a quantized weight that no quantization_config describes: "
                f"name the folder that has its {CONFIG_FILE}"
            )
    items = made | {
        name: Item(entries.outline(name), functools.partial(entries.__getitem__, name), (name,))
        for name in plain
    }
    return method, {name: items[name] for name in sorted(items, key=_natural)}


def _quantization_config(config: dict[str, Any]) -> dict[str, Any]:
    for part in (config, config.get("text_config")):
        for key in ("quantization_config", "compression_config"):
            if isinstance(part, dict) and part.get(key):
                if not isinstance(part[key], dict):
                    raise ValueError(f"its {key} is not a JSON object")
                return dict(part[key])
    return {}


def _dtype(entries: Entries, config: dict[str, Any]) -> torch.dtype:
    """The model's, which is what its quantized weights stand for."""
    named = getattr(torch, str(config.get("dtype") or config.get("torch_dtype")), None)
    if named in FLOAT_DTYPES:
        return named
    dtypes = (entries.outline(name).dtype for name in entries if "scale" not in name)
    return next((dtype for dtype in dtypes if dtype in FLOAT_DTYPES), torch.float32)


def _natural(name: str) -> list[str]:
    """Layer 2 before layer 10."""
    return [part.rjust(12, "0") if part.isdigit() else part for part in name.split(".")]
