"""Defines what every layout does, and the steps that the layouts share."""

import abc
import re
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import ClassVar, NamedTuple

import torch

from ...._formats import Scheme, changed
from ...._quant import Given, Packing, with_scales
from ...._runtime import JsonObject
from ...._tensor import QuantizedTensor, repacked
from ..._layers import inputs
from ..._layers.kinds import Kind
from .. import unapplied
from ..entries import Entries

# These give a scale the sign that puts a block's largest value at the longer end of the format.
_SIGNED_RULES = ("ggml", "lstsq", "mse")


class Item(NamedTuple):
    """A tensor that has not been read yet.

    Attributes:
        outline: the tensor on the meta device.
        read: reads the tensor.
        entries: the names of the entries that it is made of.
        tie: a key that is equal for items that are one tensor.
        simulated: the scheme to which its model rounds it, if any.
    """

    outline: torch.Tensor
    read: Callable[[], torch.Tensor]
    entries: Sequence[str]
    tie: Hashable = None
    simulated: str | None = None


class Layout(abc.ABC):
    """One way to store quantized weights. An instance writes one checkpoint.

    Attributes:
        name: the layout's quant_method in config.json.
        kinds: the kinds of layer that its readers can take quantized.
    """

    name: ClassVar[str]
    kinds: ClassVar[tuple[Kind, ...]]

    def __init__(self, has_config: bool, aliases: Mapping[str, list[str]] | None = None) -> None:
        """`aliases` are the other names by which readers know each layer."""
        self.has_config, self.aliases = has_config, aliases or {}
        self.notes: list[str] = []  # They tell the user what other readers cannot load.
        self._dtypes: set[torch.dtype] = set()
        # This says whether each layer is quantized. A tied head has no tensor, but must be listed.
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
    def read(entries: Entries, config: JsonObject, dtype: torch.dtype) -> dict[str, Item]:
        """Returns the items that need this layout. Any entry that none uses is a plain tensor."""

    @abc.abstractmethod
    def check(self, name: str, q: QuantizedTensor) -> None:
        """Raises if this cannot be stored. It reads no data."""

    @abc.abstractmethod
    def store_weight(self, name: str, q: QuantizedTensor) -> dict[str, torch.Tensor]:
        """Returns the entries that hold a packed weight."""

    @abc.abstractmethod
    def store_input(
        self, layer: str, scheme: Scheme, static: dict[str, float]
    ) -> dict[str, torch.Tensor]:
        """Notes the scheme of a layer's input, and returns the entries for its static scales."""

    @abc.abstractmethod
    def config(self) -> JsonObject | None:
        """Returns the quantization_config for what was stored, or None if nothing is quantized."""

    def whole_config(self, config: JsonObject) -> JsonObject:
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

    def store_input_of_experts(self, name: str, state: torch.Tensor) -> dict[str, torch.Tensor]:
        """Returns the entries that hold the input quantizer of a stacked weight."""
        what, scheme = f"{inputs.weight_name(name)}'s input", inputs.parse_state(state)[0]
        raise self.refusal(what, scheme, "it has no quantized activations for stacked experts")

    def store_unapplied(self, layer: str, config: JsonObject) -> None:
        """Takes keys of this layout's config, of a layer or of the model, to write them back."""
        raise ValueError(f"the layout {self.name} has no place for {', '.join(config)}")

    def store(self, name: str, tensor: torch.Tensor) -> dict[str, torch.Tensor]:
        """Returns the entries that hold any tensor of a state dict."""
        owner, _, attribute = name.rpartition(".")
        if (attribute == "weight" and tensor.dim() > 1) or (
            owner.endswith("experts") and tensor.dim() == 3
        ):
            self._layers[owner] = isinstance(tensor, QuantizedTensor)
        if isinstance(tensor, QuantizedTensor):
            self.check(name, tensor)
            self._dtypes.add(tensor.dtype)
            return self.store_weight(name, tensor)
        if name.endswith(f"_{inputs.STATE_SUFFIX}"):
            return self.store_input_of_experts(name, tensor)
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
        """Returns the metadata of a file that holds what was stored since the last call."""
        return {"format": "pt"}

    def refusal(self, name: str, what: Scheme | str | None, instead: str) -> ValueError:
        """Returns the error for something that the layout cannot hold."""
        return ValueError(f"the layout {self.name} cannot hold {name!r} as {what}: {instead}")

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)


def unapplied_item(layout: str, layer: str, config: JsonObject) -> dict[str, Item]:
    """Returns an item that keeps some keys of a config. `layer` is empty for the model's own."""
    settings = unapplied.settings_of(layout, config)
    name = f"{layer}.{unapplied.SETTINGS}".removeprefix(".")
    return {name: Item(settings.to("meta"), settings.clone, ())}


def input_item(layer: str, scheme: Scheme, static: dict[str, float], *used: str) -> dict[str, Item]:
    """Returns the item for a layer's input quantizer, which is made of the entries in `used`."""
    state = inputs.state_of(scheme, static)
    inputs.parse_state(state)
    return {f"{layer}.{inputs.STATE_SUFFIX}": Item(state.to("meta"), state.clone, used)}


def expect(
    entries: Entries, name: str, dtypes: Sequence[torch.dtype], shape: Sequence[int] | None = None
) -> torch.Tensor:
    """Checks an entry's dtype and shape, and returns its outline. A scalar may have any rank."""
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
    packing: Packing,
    stream: torch.Tensor,
    dtype: torch.dtype,
    scale: torch.Tensor,
    zero_point: torch.Tensor | None = None,
    global_scale: torch.Tensor | None = None,
) -> QuantizedTensor:
    """Returns a packed tensor from its scales and from rows of codes in our own bit order."""
    stream = stream.view(torch.uint8).reshape(packing.codes_shape).contiguous()
    return QuantizedTensor(
        packing, with_scales(packing, stream, Given(scale, zero_point, global_scale)), dtype
    )


def as_stored(scheme: Scheme) -> Scheme:
    """Returns the scheme without the options that matter only while rounding."""
    if not has_plain_scales(scheme):
        return scheme
    return changed(scheme, rule=None, target=None, zero_point=bool(scheme.zero_point))


def has_plain_scales(scheme: Scheme) -> bool:
    """Says whether a value is a code times one positive scale, which is all that others read."""
    if scheme._is_nested or scheme.rotation:
        return False
    is_lopsided = scheme.element.min != -scheme.element.max and not scheme.zero_point
    picks_signs = scheme.rule == "signed" or (is_lopsided and scheme.rule in _SIGNED_RULES)
    return scheme._is_simple or not picks_signs


def is_embedding(layer: str) -> bool:
    """Guesses from its name whether a layer is an embedding, since a file gives no classes."""
    return bool(re.search(r"(^|\.)(embed_\w+s|\w*embed(dings?)?|embed_in|wte|wpe|shared)$", layer))


def in_order(q: QuantizedTensor) -> QuantizedTensor:
    """Returns the tensor with its codes in row-major order."""
    own = tuple(range(q.dim()))
    return q if q._packing.order == own else repacked(q, own)


def size_in(config: JsonObject, key: str) -> int:
    """Returns the positive integer under a key of a config."""
    if not _is_size(value := config.get(key)):
        raise ValueError(f"its {key} is {value!r:.40}, but must be a positive integer")
    return config[key]


def tile_in(config: JsonObject, key: str) -> tuple[int, int]:
    """Returns the two positive integers under a key of a config."""
    match value := config.get(key):
        case [rows, columns] if _is_size(rows) and _is_size(columns):
            return rows, columns
    raise ValueError(f"its {key} is {value!r:.40}, but must be a list of 2 positive integers")


def _is_size(value: object) -> bool:
    return type(value) is int and 0 < value < 2**31
