"""Our own layout, that of `fewbits.save`, over one file or several."""

import functools
import json
from collections.abc import Callable
from typing import Any

import torch

from .... import _files
from ...._schemes import Scheme
from ...._tensor import QuantizedTensor
from ..._conversion import inputs
from ..._conversion.kinds import Kind
from ..entries import Entries
from .base import Item, Layout

CONFIG_VERSION = 1


class Native(Layout):
    name = "fewbits"
    kinds = tuple(Kind)

    def __init__(self, has_config: bool) -> None:
        super().__init__(has_config)
        self._fields: dict[str, dict[str, Any]] = {}
        self._unlisted: list[str] = []
        self._is_quantized = False

    @staticmethod
    def read(entries: Entries, config: dict[str, Any], dtype: torch.dtype) -> dict[str, Item]:
        if (version := config.get("version", CONFIG_VERSION)) != CONFIG_VERSION:
            raise ValueError(
                f"its quantization_config has version {version!r:.20}, and this fewbits reads "
                f"version {CONFIG_VERSION}: upgrade fewbits"
            )
        manifest: dict[str, Any] = {}
        for metadata in entries.metadata:
            if "fewbits" in metadata:
                manifest |= _files._manifest(metadata["fewbits"])
        items = {}
        for name, fields in manifest.items():
            used = [entry for entry in _entries_in(fields) if entry in entries]
            outline = _build(name, fields, used, entries.outline)
            read = functools.partial(_build, name, fields, used, entries.__getitem__)
            items[name] = Item(outline, read, used, repr(fields))
        return items

    def check(self, name: str, q: QuantizedTensor) -> None:
        pass

    def store(self, name: str, tensor: torch.Tensor) -> dict[str, torch.Tensor]:
        self._fields[name] = {"entry": name}
        self._unlisted.append(name)
        return super().store(name, tensor)

    def store_weight(self, name: str, q: QuantizedTensor) -> dict[str, torch.Tensor]:
        made = _files._Entries(reserved={name})
        self._fields[name], self._is_quantized = made.add_tensor(name, q), True
        if not self.has_config:
            return made.stored
        # transformers follows this through its renamings. Without fewbits it stops at the wrong
        # shape, where a missing weight would be filled with random numbers.
        shape = (*q.shape[:1], *[1] * (q.dim() - 1))
        return {name: torch.zeros(shape, dtype=torch.uint8, device="cpu"), **made.stored}

    def store_input(
        self, layer: str, scheme: Scheme, static: dict[str, float]
    ) -> dict[str, torch.Tensor]:
        self._is_quantized = True
        return {f"{layer}.{inputs.STATE_SUFFIX}".removeprefix("."): inputs.state_of(scheme, static)}

    def tie(self, name: str, first: str) -> bool:
        self._fields[name] = self._fields[first]
        self._unlisted.append(name)
        return True

    def metadata(self) -> dict[str, str]:
        tensors = {name: self._fields[name] for name in self._unlisted}
        self._unlisted = []
        described = {"version": _files.VERSION, "tensors": tensors}
        return {"format": "pt", "fewbits": json.dumps(described, separators=(",", ":"))}

    def config(self) -> dict[str, Any] | None:
        return (
            {"quant_method": self.name, "version": CONFIG_VERSION} if self._is_quantized else None
        )


def _entries_in(fields: Any) -> list[str]:
    references = [fields, *fields.values()] if isinstance(fields, dict) else []
    names = (found.get("entry") for found in references if isinstance(found, dict))
    return [name for name in names if isinstance(name, str)]


def _build(
    name: str, fields: Any, used: list[str], get: Callable[[str], torch.Tensor]
) -> torch.Tensor:
    return _files._built({name: fields}, {entry: get(entry) for entry in used})[name]
