"""What every layout does, and the steps that they share."""

import abc
import re
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import torch

from ...._formats.schemes import Scheme, changed
from ...._quant.operators import with_scales
from ...._quant.packing import Packing
from ...._quant.recipe import Given
from ...._tensor import QuantizedTensor
from ..._layers import inputs
from ..._layers.kinds import Kind
from .. import unapplied
from ..entries import Entries


class Item(NamedTuple):
    """A tensor that has not been read yet."""

    outline: torch.Tensor  # on the meta device
    read: Callable[[], torch.Tensor]
    entries: Sequence[str]  # those that it is made of
    tie: Hashable = None  # equal for items that are one tensor
    simulated: str | None = None  # the scheme to which its model rounds it


class Layout(abc.ABC):
    """An instance writes one checkpoint."""

    name: ClassVar[str]
    kinds: ClassVar[tuple[Kind, ...]]  # of the layers that its readers can take quantized

    def __init__(self, has_config: bool, aliases: Mapping[str, list[str]] | None = None) -> None:
        """`aliases` are the other names by which readers know each layer."""
        self.has_config, self.aliases = has_config, aliases or {}
        self.notes: list[str] = []  # They tell the user what other readers cannot load.
        self._dtypes: set[torch.dtype] = set()
        # Whether each is quantized. A tied head has no tensor, yet readers must be told of it.
        self._layers = {"lm_head": False}

    @property
    def plain_layers(self) -> list[str]:
        return [layer for layer, is_quantized in self._layers.items() if not is_quantized]

    def plain_names(self) -> list[str]:
        """Returns the plain layers under all their names, for readers that match a name's end."""
        names = [
            name
            for layer, is_quantized in self._layers.items()
            if is_quantized
            for name in (layer, *self.aliases.get(layer, ()))
        ]
        ends = {name[at:] for name in names for at in range(len(name))}
        others = (name for layer in self.plain_layers for name in self.aliases.get(layer, ()))
        return [
            *dict.fromkeys([*self.plain_layers, *(name for name in others if name not in ends)])
        ]

    @staticmethod
    @abc.abstractmethod
    def read(entries: Entries, config: dict[str, Any], dtype: torch.dtype) -> dict[str, Item]:
        """Entries that no item is made of are plain tensors."""

    @abc.abstractmethod
    def check(self, name: str, q: QuantizedTensor) -> None:
        """Raises if this cannot be stored. It reads no data."""

    @abc.abstractmethod
    def store_weight(self, name: str, q: QuantizedTensor) -> dict[str, torch.Tensor]: ...

    @abc.abstractmethod
    def store_input(
        self, layer: str, scheme: Scheme, static: dict[str, float]
    ) -> dict[str, torch.Tensor]: ...

    @abc.abstractmethod
    def config(self) -> dict[str, Any] | None:
        """The quantization_config for all that was stored, or None if nothing was quantized."""

    def whole_config(self, config: dict[str, Any]) -> dict[str, Any]:
        """Returns a model's config with the quantization_config in it."""
        if not (quantization := self.config()):
            return config
        # Codes and scales do not say what dtype they stand for.
        if not (config.get("dtype") or config.get("torch_dtype")) and len(self._dtypes) == 1:
            config = config | {"dtype": str(*self._dtypes).removeprefix("torch.")}
        return config | {"quantization_config": quantization}

    def implied_input(self, name: str, weights: Scheme) -> Scheme | None:
        """Returns the scheme that readers give to the input of this weight, even if not asked."""
        return None

    def store_unapplied(self, layer: str, config: dict[str, Any]) -> None:
        """Takes keys of this layout's config, of a layer or of the model, to write them back."""
        raise ValueError(f"the layout {self.name} has no place for {', '.join(config)}")

    def store(self, name: str, tensor: torch.Tensor) -> dict[str, torch.Tensor]:
        owner, _, attribute = name.rpartition(".")
        if (attribute == "weight" and tensor.dim() > 1) or (
            owner.endswith("experts") and tensor.dim() == 3
        ):
            self._layers[owner] = isinstance(tensor, QuantizedTensor)
        if isinstance(tensor, QuantizedTensor):
            self.check(name, tensor)
            self._dtypes.add(tensor.dtype)
            return self.store_weight(name, tensor)
        if name.endswith(inputs.STATE_SUFFIX):
            layer = name.removesuffix(inputs.STATE_SUFFIX).removesuffix(".")
            return self.store_input(layer, *inputs.parse_state(tensor))
        if unapplied.is_settings(name):
            layout, config = unapplied.parse_settings(name, tensor)
            if layout != self.name:
                raise ValueError(
                    f"the layout {self.name} has no place for the {' and '.join(config)} that came "
                    f"with these weights: use the layout {layout!r:.40} or 'fewbits'"
                )
            self.store_unapplied(owner, config)
            return {}
        return {name: tensor}

    def tie(self, name: str, first: str) -> bool:
        """Makes `name` another name of a stored tensor, if the layout can."""
        return False

    def metadata(self) -> dict[str, str]:
        """Of a file with what was stored since the last call."""
        return {"format": "pt"}

    def refusal(self, name: str, what: object, instead: str) -> ValueError:
        return ValueError(f"the layout {self.name} cannot hold {name!r} as {what}: {instead}")

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)


def unapplied_item(layout: str, layer: str, config: dict[str, Any]) -> dict[str, Item]:
    """`layer` is empty for keys of the whole model."""
    settings = unapplied.settings_of(layout, config)
    name = f"{layer}.{unapplied.SETTINGS}".removeprefix(".")
    return {name: Item(settings.to("meta"), settings.clone, ())}


def input_item(layer: str, scheme: Scheme, static: dict[str, float], *used: str) -> dict[str, Item]:
    state = inputs.state_of(scheme, static)
    inputs.parse_state(state)
    return {f"{layer}.{inputs.STATE_SUFFIX}": Item(state.to("meta"), state.clone, used)}


def expect(
    entries: Entries, name: str, dtypes: Sequence[torch.dtype], shape: Sequence[int] | None = None
) -> torch.Tensor:
    """The outline of an entry. One number may have any shape."""
    found = entries.outline(name)
    fits = shape is None or tuple(found.shape) == tuple(shape)
    if found.dtype not in dtypes or not (fits or {*found.shape, *(shape or ())} <= {1}):
        kinds = " or ".join(str(dtype).removeprefix("torch.") for dtype in dtypes)
        raise ValueError(
            f"{name!r} is {str(found.dtype).removeprefix('torch.')} {list(found.shape)}, but its "
            f"layout needs {kinds}{'' if shape is None else f' {list(shape)}'}"
        )
    return found


def assembled(
    packing: Packing, stream: torch.Tensor, dtype: torch.dtype, *scales: Any
) -> QuantizedTensor:
    """From rows of codes that lie as ours do; then the scale, zero point and global scale."""
    stream = stream.view(torch.uint8).reshape(packing.codes_shape).contiguous()
    return QuantizedTensor(packing, with_scales(packing, stream, Given(*scales)), dtype)


def as_stored(scheme: Scheme) -> Scheme:
    """Without what only mattered while rounding."""
    return changed(scheme, rule=None, zero_point=bool(scheme.zero_point))


def is_embedding(layer: str) -> bool:
    """A file does not give a layer's class, so only its name can tell."""
    return bool(re.search(r"(^|\.)(embed_\w+s|\w*embed(dings?)?|embed_in|wte|wpe|shared)$", layer))


def in_order(q: QuantizedTensor) -> QuantizedTensor:
    own = tuple(range(q.dim()))
    return q if q._packing.order == own else q._repacked(own)


def size_in(config: dict[str, Any], key: str, count: int = 0) -> Any:
    """A positive integer, or with a count a tuple of them."""
    value = config.get(key)
    sizes = value if count and isinstance(value, list) else [value]
    if len(sizes) != max(count, 1) or not all(type(n) is int and 0 < n < 2**31 for n in sizes):
        wanted = f"a list of {count} positive integers" if count else "a positive integer"
        raise ValueError(f"its {key} is {value!r:.40}, but must be {wanted}")
    return tuple(sizes) if count else value
