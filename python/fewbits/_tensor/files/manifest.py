"""The metadata that says which entries of a file make which tensor. See docs/files.md."""

import json
from collections.abc import Hashable, Mapping

import torch

from ..._formats import LATEST_VERSION, scheme as parse, version_of
from ..._quant import Buffers, inverse
from ..._runtime import MAX_RANK, JsonObject, is_list_of_sizes, parse_object
from ..pickling import checked_tensor, stored_buffers
from ..read_only import ReadOnlyTensor
from ..tensor import QuantizedTensor
from .shards import CODES, DTYPES

KEY = "fewbits"
# This optional field of a plain tensor holds the scheme to which its model rounds it.
SIMULATE = "simulate"


def check_saveable(function: str, name: object, tensor: object) -> None:
    """Raises unless a safetensors file can hold this tensor under this name."""
    if not isinstance(name, str):
        raise TypeError(f"{function}: the key {name!r} is not a string")
    if any("\ud800" <= character <= "\udfff" for character in name):
        raise ValueError(f"{function}: the key {name!r} is not valid Unicode")
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"{function}: {name!r} is {type(tensor).__name__}, not a tensor")
    is_wrapper = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    if tensor.is_meta or tensor.layout != torch.strided or tensor.is_nested:
        raise ValueError(
            f"{function}: {name!r} is a meta, sparse or nested tensor, with no dense data"
        )
    if is_wrapper and not isinstance(tensor, QuantizedTensor | ReadOnlyTensor):
        raise TypeError(
            f"{function}: {name!r} is a {type(tensor).__name__}: make it a plain tensor"
        )
    if not is_list_of_sizes(list(tensor.shape)):
        raise ValueError(
            f"{function}: {name!r} is past the limits of {MAX_RANK} axes and 2^56 elements"
        )
    if tensor.dtype not in CODES:
        raise TypeError(f"{function}: {name!r} is {tensor.dtype}, which safetensors cannot hold")


class Builder:
    """Describes tensors, and collects their entries so that each piece of memory is stored once."""

    def __init__(self, reserved: set[str]) -> None:
        self.stored: dict[str, torch.Tensor] = {}
        self._reserved = reserved
        self._entry_of: dict[Hashable, tuple[str, list[int]]] = {}

    def add_tensor(self, name: str, tensor: torch.Tensor) -> JsonObject:
        """Collects the entries of a tensor, and returns its description."""
        if not isinstance(tensor, QuantizedTensor):
            return self._add(self._free_name(name) if name == "__metadata__" else name, tensor)
        buffers = {
            part: self._add(self._free_name(f"{name}.{part}"), buffer)
            for part, buffer in stored_buffers(tensor)._asdict().items()
            if buffer is not None
        }
        packing = tensor._packing
        fields = {"scheme": str(packing.scheme), "shape": packing.shape, "order": packing.order}
        return {**fields, "dtype": CODES[tensor.dtype], **buffers}

    def _add(self, name: str, tensor: torch.Tensor) -> JsonObject:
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


def as_metadata(manifest: Mapping[str, object]) -> dict[str, str]:
    """Returns the safetensors metadata for the descriptions of a file's tensors."""
    schemes = {
        fields[key]
        for fields in manifest.values()
        for key in ("scheme", SIMULATE)
        if isinstance(fields, dict) and key in fields
    }
    version = max((version_of(parse(text)) for text in schemes), default=1)
    described = {"version": version, "tensors": manifest}
    return {"format": "pt", KEY: json.dumps(described, separators=(",", ":"))}


def from_metadata(metadata: Mapping[str, str]) -> JsonObject:
    """Returns the description of each tensor. A file of another writer has none."""
    if KEY not in metadata:
        return {}
    described = parse_object(metadata[KEY], "its fewbits metadata")
    version, tensors = described.get("version"), described.get("tensors")
    if version not in (1, LATEST_VERSION) or type(version) is not int:
        names = (
            f", which {next(iter(tensors))!r} and the rest are in"
            if isinstance(tensors, dict) and tensors
            else ""
        )
        raise ValueError(
            f"its layout has version {version!r:.20}{names}, and this fewbits reads up to version "
            f"{LATEST_VERSION}: upgrade fewbits"
        )
    if not isinstance(tensors, dict):
        raise ValueError("its fewbits metadata lists no tensors")
    return tensors


def tie_of(fields: object) -> str:
    """Returns a key that is equal for the descriptions of one tensor."""
    if isinstance(fields, dict):
        fields = {key: value for key, value in fields.items() if key != SIMULATE}
    return repr(fields)


def tensors_of(
    manifest: Mapping[str, object], entries: Mapping[str, torch.Tensor]
) -> dict[str, torch.Tensor]:
    """Returns the tensors that are described, and then the entries that none of them uses."""
    tensors: dict[str, torch.Tensor] = {}
    # Equal descriptions give one object.
    made: dict[str, torch.Tensor] = {}
    unused = dict(entries)

    def entry_at(reference: object) -> torch.Tensor:
        fields = reference if isinstance(reference, dict) else {}
        name = fields.get("entry")
        if not isinstance(name, str) or name not in entries:
            raise ValueError(f"it needs the entry {name!r:.80}, which the file lacks")
        unused.pop(name, None)
        axes, entry = fields.get("axes"), entries[name]
        if axes is None:
            return entry
        if not is_list_of_sizes(axes) or sorted(axes) != list(range(entry.dim())):
            raise ValueError(f"its axes {axes!r:.80} are not those of the entry {name!r}")
        return entry.permute(axes)

    def build(fields: object) -> torch.Tensor:
        if not isinstance(fields, dict) or "scheme" not in fields:
            return entry_at(fields)
        buffers = [entry_at(fields[part]) if part in fields else None for part in Buffers._fields]
        dtype = DTYPES.get(str(fields.get("dtype")))
        return checked_tensor(
            fields["scheme"], fields.get("shape"), fields.get("order"), dtype, buffers
        )

    for name, fields in manifest.items():
        try:
            if (key := tie_of(fields)) not in made:
                made[key] = build(fields)
        except (TypeError, ValueError, RecursionError) as error:
            raise ValueError(f"tensor {name!r}: {error}") from error
        tensors[name] = made[key]
    return tensors | {name: entry for name, entry in unused.items() if name not in tensors}
