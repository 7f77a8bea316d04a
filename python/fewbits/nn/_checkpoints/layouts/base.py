"""What every layout does, and the steps that they share."""

import abc
from collections.abc import Callable, Hashable, Sequence
from typing import Any, ClassVar, NamedTuple

import torch

from ...._quant.operators import with_scales
from ...._quant.packing import Packing
from ...._quant.recipe import Given
from ...._schemes import Scheme, changed
from ...._tensor import QuantizedTensor
from ..._conversion import inputs
from ..._conversion.kinds import Kind
from ..entries import Entries


class Item(NamedTuple):
    """A tensor that has not been read yet."""

    outline: torch.Tensor  # on the meta device
    read: Callable[[], torch.Tensor]
    entries: Sequence[str]  # those that it is made of
    tie: Hashable = None  # equal for items that are one tensor


class Layout(abc.ABC):
    """An instance writes one checkpoint."""

    name: ClassVar[str]
    kinds: ClassVar[tuple[Kind, ...]]  # of the layers that its readers can take quantized

    def __init__(self, has_config: bool) -> None:
        self.has_config = has_config
        # Whether each is quantized. A tied head has no tensor, yet readers must be told of it.
        self._layers = {"lm_head": False}

    @property
    def plain_layers(self) -> list[str]:
        return [layer for layer, is_quantized in self._layers.items() if not is_quantized]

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

    def store(self, name: str, tensor: torch.Tensor) -> dict[str, torch.Tensor]:
        owner, _, attribute = name.rpartition(".")
        if (attribute == "weight" and tensor.dim() > 1) or (
            owner.endswith("experts") and tensor.dim() == 3
        ):
            self._layers[owner] = isinstance(tensor, QuantizedTensor)
        if isinstance(tensor, QuantizedTensor):
            self.check(name, tensor)
            return self.store_weight(name, tensor)
        if name.endswith(inputs.STATE_SUFFIX):
            layer = name.removesuffix(inputs.STATE_SUFFIX).removesuffix(".")
            return self.store_input(layer, *inputs.parse_state(tensor))
        return {name: tensor}

    def tie(self, name: str, first: str) -> bool:
        """Makes `name` another name of a stored tensor, if the layout can."""
        return False

    def metadata(self) -> dict[str, str]:
        """Of a file with what was stored since the last call."""
        return {"format": "pt"}

    def refusal(self, name: str, what: object, instead: str) -> ValueError:
        return ValueError(f"the layout {self.name} cannot hold {name!r} as {what}: {instead}")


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


def in_order(q: QuantizedTensor) -> QuantizedTensor:
    own = tuple(range(q.dim()))
    return q if q._packing.order == own else q._repacked(own)


def size_in(config: dict[str, Any], key: str, count: int = 0) -> Any:
    """A positive integer, or with a count a tuple of them."""
    value = config.get(key)
    sizes = value if count and isinstance(value, list) else [value]
    if len(sizes) != max(count, 1) or not all(type(n) is int and 0 < n < 2**31 for n in sizes):
        raise ValueError(f"its {key} is {value!r:.40}, which fewbits does not know")
    return tuple(sizes) if count else value
