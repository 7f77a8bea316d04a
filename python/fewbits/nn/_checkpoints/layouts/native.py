"""Our own layout, that of `fewbits.save`, over one file or several."""

import functools
from collections.abc import Callable, Mapping

import torch

from ...._formats import Scheme, scheme as parse
from ...._runtime import JsonObject
from ...._tensor import QuantizedTensor, manifest
from ..._layers import inputs
from ..._layers.kinds import Kind
from .. import unapplied
from ..entries import Entries
from .base import Item, Layout

CONFIG_VERSION = 1


class Native(Layout):
    name = "fewbits"
    kinds = tuple(Kind)

    def __init__(self, has_config: bool, aliases: Mapping[str, list[str]] | None = None) -> None:
        super().__init__(has_config, aliases)
        self._fields: dict[str, JsonObject] = {}
        self._unlisted: list[str] = []
        self.needs_fewbits = False

    @staticmethod
    def read(entries: Entries, config: JsonObject, dtype: torch.dtype) -> dict[str, Item]:
        if (version := config.get("version", CONFIG_VERSION)) != CONFIG_VERSION:
            raise ValueError(
                f"its quantization_config has version {version!r:.20}, and this fewbits reads "
                f"version {CONFIG_VERSION}: upgrade fewbits"
            )
        described: JsonObject = {}
        # save_pretrained repeats the whole of the metadata in every shard.
        for metadata in {str(each.get(manifest.KEY)): each for each in entries.metadata}.values():
            described |= manifest.from_metadata(metadata)
        items = {}
        for name, fields in described.items():
            used = [entry for entry in _entries_in(fields) if entry in entries]
            outline = _build(name, fields, used, entries.outline)
            read = functools.partial(_build, name, fields, used, entries.__getitem__)
            items[name] = Item(
                outline, read, used, manifest.tie_of(fields), _simulated(name, fields)
            )
        return items

    def check(self, name: str, q: QuantizedTensor) -> None:
        pass

    def store(self, name: str, tensor: torch.Tensor) -> dict[str, torch.Tensor]:
        self._fields[name] = {"entry": name}
        self._unlisted.append(name)
        if unapplied.is_settings(name):
            self.needs_fewbits = True
            return {name: tensor}
        return super().store(name, tensor)

    def simulate(self, name: str, scheme: str) -> None:
        """Records that a model rounds a float tensor at every call. Its aliases share the record.

        The tensor stays as it is under its own name, so transformers alone loads the float model.
        """
        self._fields[name] = self._fields.get(name, {"entry": name}) | {manifest.SIMULATE: scheme}
        self._unlisted.append(name)
        self.needs_fewbits = True

    def store_weight(self, name: str, q: QuantizedTensor) -> dict[str, torch.Tensor]:
        made = manifest.Builder(reserved={name})
        self._fields[name], self.needs_fewbits = made.add_tensor(name, q), True
        if not self.has_config:
            return made.stored
        # A small stand-in takes the weight's name, for transformers to rename. Without fewbits its
        # wrong shape stops the load, whereas a missing weight would be filled with random numbers.
        shape = (*q.shape[:1], *[1] * (q.dim() - 1))
        return {name: torch.zeros(shape, dtype=torch.uint8, device="cpu"), **made.stored}

    def store_input(
        self, layer: str, scheme: Scheme, static: dict[str, float]
    ) -> dict[str, torch.Tensor]:
        self.needs_fewbits = True
        return {f"{layer}.{inputs.STATE_SUFFIX}".removeprefix("."): inputs.state_of(scheme, static)}

    def store_input_of_experts(self, name: str, state: torch.Tensor) -> dict[str, torch.Tensor]:
        self.needs_fewbits = True
        return {name: inputs.state_of(*inputs.parse_state(state))}

    def tie(self, name: str, first: str) -> bool:
        self._fields[name] = self._fields[first]
        self._unlisted.append(name)
        return True

    def metadata(self) -> dict[str, str]:
        tensors = {name: self._fields[name] for name in self._unlisted}
        self._unlisted = []
        return manifest.as_metadata(tensors)

    def config(self) -> JsonObject | None:
        return (
            {"quant_method": self.name, "version": CONFIG_VERSION} if self.needs_fewbits else None
        )


def _simulated(name: str, fields: JsonObject) -> str | None:
    if (text := fields.get(manifest.SIMULATE)) is None:
        return None
    if not isinstance(text, str) or "scheme" in fields:
        raise ValueError(f"tensor {name!r} cannot be simulated as {text!r:.40}")
    try:
        parse(text)
    except ValueError as error:
        raise ValueError(f"tensor {name!r}: {error}") from error
    return text


def _entries_in(fields: object) -> list[str]:
    references = [fields, *fields.values()] if isinstance(fields, dict) else []
    names = (found.get("entry") for found in references if isinstance(found, dict))
    return [name for name in names if isinstance(name, str)]


def _build(
    name: str, fields: object, used: list[str], get: Callable[[str], torch.Tensor]
) -> torch.Tensor:
    return manifest.tensors_of({name: fields}, {entry: get(entry) for entry in used})[name]
