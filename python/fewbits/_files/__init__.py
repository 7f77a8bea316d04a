"""save and load. docs/files.md describes the layout."""

import json
import os
from collections.abc import Hashable, Mapping
from pathlib import Path
from typing import Any

import torch

from .._arguments import MAX_RANK, is_list_of_sizes
from .._quant.packing import Buffers, inverse
from .._tensor import QuantizedTensor
from .._tensor.pickling import checked_tensor
from . import container

VERSION = 1


def save(tensors: Mapping[str, torch.Tensor], path: str | os.PathLike[str]) -> None:
    """Writes plain and quantized tensors to one safetensors file, whole or not at all.

    Tied tensors, and transposes of one, are stored once and come back tied.
    """
    if not isinstance(tensors, Mapping):
        raise TypeError(
            f"save: tensors must be a dict of tensors, such as a state_dict(), not "
            f"{type(tensors).__name__}"
        )
    for name, tensor in tensors.items():
        _check_saveable(name, tensor)
    entries = _Entries(reserved={"__metadata__", *tensors})
    manifest = {name: entries.add_tensor(name, tensor) for name, tensor in tensors.items()}
    described = json.dumps({"version": VERSION, "tensors": manifest}, separators=(",", ":"))
    container.write(_path(path, "save"), entries.stored, {"format": "pt", "fewbits": described})


def load(
    path: str | os.PathLike[str], device: str | int | torch.device = "cpu"
) -> dict[str, torch.Tensor]:
    """The tensors of a file that `save` wrote, or of any safetensors file.

    On the CPU they are mapped: pages are read when first used, and a write never reaches the file.
    """
    device = torch.device(device)
    try:
        entries, metadata = container.read(_path(path, "load"))
        manifest = {name: {"entry": name} for name in entries}
        if "fewbits" in metadata:
            manifest = _manifest(metadata["fewbits"])
        tensors = _built(manifest, entries)
    except ValueError as error:
        raise ValueError(f"load: {os.fspath(path)!r} cannot be read: {error}") from error
    if device.type == "cpu":
        return tensors
    return _built(manifest, {name: entry.to(device) for name, entry in entries.items()})


def _path(path: Any, function: str) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"{function}: path must be a string or a Path, not {type(path).__name__}")
    return Path(os.path.expanduser(path))


def _check_saveable(name: object, tensor: object) -> None:
    if not isinstance(name, str):
        raise TypeError(f"save: the key {name!r} is not a string")
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"save: {name!r} is {type(tensor).__name__}, not a tensor")
    is_wrapper = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    if tensor.is_meta or tensor.layout != torch.strided or tensor.is_nested:
        raise ValueError(f"save: {name!r} is a meta, sparse or nested tensor, with no dense data")
    if is_wrapper and not isinstance(tensor, QuantizedTensor):
        raise TypeError(f"save: {name!r} is a {type(tensor).__name__}: make it a plain tensor")
    if not is_list_of_sizes(list(tensor.shape)):
        raise ValueError(f"save: {name!r} is past the limits of {MAX_RANK} axes and 2^56 elements")
    if tensor.dtype not in container.CODES:
        raise TypeError(f"save: {name!r} is {tensor.dtype}, which safetensors cannot hold")


class _Entries:
    """The entries of the file, each piece of memory once."""

    def __init__(self, reserved: set[str]) -> None:
        self.stored: dict[str, torch.Tensor] = {}
        self._reserved = reserved
        self._entry_of: dict[Hashable, tuple[str, list[int]]] = {}

    def add_tensor(self, name: str, tensor: torch.Tensor) -> dict[str, Any]:
        if not isinstance(tensor, QuantizedTensor):
            return self._add(self._free_name(name) if name == "__metadata__" else name, tensor)
        buffers = {
            part: self._add(self._free_name(f"{name}.{part}"), buffer)
            for part, buffer in tensor._buffers._asdict().items()
            if buffer is not None
        }
        packing = tensor._packing
        fields = {"scheme": str(packing.scheme), "shape": packing.shape, "order": packing.order}
        return {**fields, "dtype": container.CODES[tensor.dtype], **buffers}

    def _add(self, name: str, tensor: torch.Tensor) -> dict[str, Any]:
        steps = [
            (n, stride * (n > 1)) for n, stride in zip(tensor.shape, tensor.stride(), strict=True)
        ]
        axes = sorted(range(tensor.dim()), key=steps.__getitem__)
        place = (tensor.device, tensor.data_ptr()) if tensor.numel() else name
        memory = (place, tensor.dtype, tensor.is_conj(), tensor.is_neg(), *sorted(steps))
        entry, entry_axes = self._entry_of.setdefault(memory, (name, axes))
        self.stored.setdefault(entry, tensor)
        if axes == entry_axes:
            return {"entry": entry}
        return {"entry": entry, "axes": [entry_axes[rank] for rank in inverse(axes)]}

    def _free_name(self, name: str) -> str:
        while name in self._reserved or name in self.stored:
            name += "_"
        return name


def _manifest(text: Any) -> dict[str, Any]:
    described = container.parse_object(text, "its fewbits metadata")
    version, tensors = described.get("version"), described.get("tensors")
    if version != VERSION or type(version) is not int:
        names = (
            f", which {next(iter(tensors))!r} and the rest are in"
            if isinstance(tensors, dict) and tensors
            else ""
        )
        raise ValueError(
            f"its layout has version {version!r:.20}{names}, and this fewbits reads version "
            f"{VERSION}: upgrade fewbits"
        )
    if not isinstance(tensors, dict):
        raise ValueError("its fewbits metadata lists no tensors")
    return tensors


def _built(manifest: dict[str, Any], entries: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    tensors: dict[str, torch.Tensor] = {}
    # Equal descriptions give one object.
    made: dict[str, torch.Tensor] = {}
    unused = dict(entries)

    def entry_at(reference: Any) -> torch.Tensor:
        name = reference.get("entry") if isinstance(reference, dict) else None
        if not isinstance(name, str) or name not in entries:
            raise ValueError(f"it needs the entry {name!r:.80}, which the file lacks")
        unused.pop(name, None)
        axes, entry = reference.get("axes"), entries[name]
        if axes is None:
            return entry
        if not is_list_of_sizes(axes) or sorted(axes) != list(range(entry.dim())):
            raise ValueError(f"its axes {axes!r:.80} are not those of the entry {name!r}")
        return entry.permute(axes)

    def build(fields: Any) -> torch.Tensor:
        if not isinstance(fields, dict) or "scheme" not in fields:
            return entry_at(fields)
        buffers = [entry_at(fields[part]) if part in fields else None for part in Buffers._fields]
        dtype = container.DTYPES.get(str(fields.get("dtype")))
        return checked_tensor(
            fields["scheme"], fields.get("shape"), fields.get("order"), dtype, buffers
        )

    for name, fields in manifest.items():
        try:
            if (key := repr(fields)) not in made:
                made[key] = build(fields)
        except (TypeError, ValueError, RecursionError) as error:
            raise ValueError(f"tensor {name!r}: {error}") from error
        tensors[name] = made[key]
    # Entries that another tool added.
    return tensors | {name: entry for name, entry in unused.items() if name not in tensors}
