"""Reads a checkpoint in any layout as the state dict of a converted model."""

import functools
import os
import weakref
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence

import torch

from ..._runtime import FLOAT_DTYPES, JsonObject
from ..._tensor import manifest
from .._conversion.weights import memory_of
from .entries import Entries
from .layouts import LAYOUTS
from .layouts.base import Item
from .source import CONFIG_FILE, Source, locate

# An entry with one of these endings belongs to a layout that we do not read.
_UNKNOWN_ENDINGS = {
    ".weight_scale_2": "ModelOpt's NVFP4",
    ".weight_g_idx": "groups in activation order",
    ".qweight": "GPTQ's or AWQ's packing",
    ".weight.absmax": "bitsandbytes",
    ".SCB": "bitsandbytes",
}
# An entry with one of these endings can be read only with a config that describes it.
_KNOWN_ENDINGS = (".weight_packed", ".weight_scale", ".weight_scale_inv", "_proj_blocks")
# Beside a quantized weight, these would change its values or those of its input.
_PARTS_OF_LAYERS = (
    *("weight_packed", "weight_scale", "weight_scale_inv", "weight_zero_point"),
    *("weight_global_scale", "activation_scale"),
    *("input_scale", "input_zero_point", "input_global_scale"),
)

# This lists each tensor's names, with a function that reads or makes it.
Tensors = Sequence[tuple[list[str], Callable[[], torch.Tensor]]]


def read_checkpoint(name: str | os.PathLike[str]) -> Mapping[str, torch.Tensor]:
    """Returns the tensors of a checkpoint, as a mapping that reads each when it is looked up.

    Quantized weights, in our layout, compressed-tensors, fp8 or MXFP4 experts, come as
    QuantizedTensors with the file's own codes and scales. The mapping keeps no tensor in memory, so
    it can walk through a checkpoint of any size. A look-up raises if the file has changed.

    Args:
        name: a safetensors file, a model's folder, or a name on the Hugging Face Hub.

    Example:
        >>> import tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     fb.nn.write_checkpoint({"w": fb.quantize(torch.randn(8, 32), "nvfp4")}, folder)
        ...     print(fb.nn.read_checkpoint(folder)["w"].scheme)
        nvfp4
    """
    return Checkpoint(locate(name))


class Checkpoint(Mapping[str, torch.Tensor]):
    """The tensors of a checkpoint in any layout, as a converted model's state_dict has them.

    Attributes:
        unread: what is known of each tensor without reading it.
        simulated: the scheme's text for each float weight that its model rounds at every call.
    """

    def __init__(self, source: Source) -> None:
        self.source = source
        self.title = repr(str(source.folder or source.files[0]))
        entries = Entries(source.files)
        try:
            self.layout, self.unread = _items(entries, source)
        except (TypeError, ValueError) as error:
            raise ValueError(f"{self.title} cannot be read: {error}") from error
        finally:
            entries.close()
        asked = {item.tie: item.simulated for item in self.unread.values() if item.simulated}
        self.simulated = {
            k: asked[item.tie] for k, item in self.unread.items() if item.tie in asked
        }
        self._alive: weakref.WeakValueDictionary[Hashable, torch.Tensor]
        self._alive = weakref.WeakValueDictionary()

    def tie_of(self, name: str) -> Hashable:
        """Returns a key that is equal for all the names of one tensor."""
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


def grouped(tensors: Mapping[str, torch.Tensor]) -> Tensors:
    """Returns each piece of memory once, with all its names."""
    names_of: dict[Hashable, list[str]] = {}
    # Ties are found by address, so the dict keeps the tensors of a lazy mapping alive.
    tensors = tensors if isinstance(tensors, Checkpoint) else dict(tensors)
    for name in tensors:
        if isinstance(tensors, Checkpoint):
            key = tensors.tie_of(name)
        else:
            manifest.check_saveable("write_checkpoint", name, tensor := tensors[name])
            key = memory_of(tensor), tensor.stride(), tensor.is_conj(), tensor.is_neg()
        names_of.setdefault(key, []).append(name)
    get = tensors.__getitem__
    return [(names, functools.partial(get, names[0])) for names in names_of.values()]


def _items(entries: Entries, source: Source) -> tuple[str, dict[str, Item]]:
    """Returns the name of the checkpoint's layout, and its tensors before they are read."""
    for name, file in source.promised.items():
        if name not in entries:
            raise ValueError(f"its index puts {name!r} in {file!r}, which lacks it")
    config = _quantization_config(source.config)
    method = config.get("quant_method") if config else "fewbits"
    if not isinstance(method, str) or method.lower() not in LAYOUTS:
        raise ValueError(
            f"its quant_method is {method!r:.40}, and fewbits knows {', '.join(LAYOUTS)}"
        )
    is_ours = any(manifest.KEY in metadata for metadata in entries.metadata)
    for name in () if is_ours else entries:
        for ending, layout in _UNKNOWN_ENDINGS.items():
            if name.endswith(ending):
                raise ValueError(f"{name!r} is of {layout}, a layout that fewbits does not know")
    method = "fewbits" if is_ours else method.lower()
    made = LAYOUTS[method].read(entries, config, _dtype(entries, source.config))
    used = {entry for item in made.values() for entry in item.entries}
    plain = [name for name in entries if name not in used and name not in made]
    for name in plain:
        if method != "fewbits":
            _check_plain(name, entries.outline(name), made)
        if name.endswith(_KNOWN_ENDINGS):
            raise ValueError(
                f"{name!r} is part of a quantized weight that no quantization_config describes: "
                f"name the folder that has its {CONFIG_FILE}"
            )
    items = made | {
        name: Item(entries.outline(name), functools.partial(entries.__getitem__, name), (name,))
        for name in plain
    }
    return method, {name: items[name] for name in sorted(items, key=_natural_order)}


def _check_plain(name: str, outline: torch.Tensor, made: Mapping[str, Item]) -> None:
    """Refuses an entry that belongs to a quantized layer, but that the config does not use."""
    layer, _, part = name.rpartition(".")
    if part in _PARTS_OF_LAYERS and f"{layer}.weight" in made:
        raise ValueError(f"it holds {name!r}, for which its quantization_config has no use")
    if part == "weight" and outline.dim() > 1 and outline.dtype not in FLOAT_DTYPES:
        raise ValueError(f"{name!r} holds codes of {outline.dtype}, but it has no scale")


def _quantization_config(config: JsonObject) -> JsonObject:
    for part in (config, config.get("text_config")):
        for key in ("quantization_config", "compression_config"):
            if isinstance(part, dict) and part.get(key):
                if not isinstance(part[key], dict):
                    raise ValueError(f"its {key} is not a JSON object")
                return dict(part[key])
    return {}


def _dtype(entries: Entries, config: JsonObject) -> torch.dtype:
    """Returns the model's dtype, which is the one that its quantized weights stand for."""
    named = getattr(torch, str(config.get("dtype") or config.get("torch_dtype")), None)
    if named in FLOAT_DTYPES:
        return named
    dtypes = (entries.outline(name).dtype for name in entries if "scale" not in name)
    return next((dtype for dtype in dtypes if dtype in FLOAT_DTYPES), torch.float32)


def _natural_order(name: str) -> list[str]:
    """Returns a sort key that puts layer 2 before layer 10."""
    return [part.rjust(12, "0") if part.isdigit() else part for part in name.split(".")]
