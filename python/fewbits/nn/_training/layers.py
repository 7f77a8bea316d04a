"""Defines Linear and Conv2d, whose three products run on quantized operands."""

import json
from typing import TYPE_CHECKING, Literal, TypeVar

import torch
from torch.nn.common_types import _size_2_t
from torch.types import Device

from ..._formats import SchemeLike
from ..._quant import Accumulator, SimulatedSum, TensorCore, seed_of
from ..._runtime import float_tensor, is_compiling
from ..._tensor import QuantizedTensor
from ...conv._geometry import is_channels_last
from . import products
from .precision import ROLES, SEEDS, Keywords, checked_options

if TYPE_CHECKING:
    from typing_extensions import Unpack

Layer = TypeVar("Layer", bound="TrainingLayer")

_CONVOLUTION_FIELDS = (
    *("in_channels", "out_channels", "kernel_size", "stride"),
    *("padding", "dilation", "groups", "padding_mode"),
)


def _setting(name: str) -> property:
    """Returns the property for one of a layer's keywords. Assigning to it checks the value."""

    def get(layer: "TrainingLayer") -> object:
        return layer._accumulator if name == "accumulator" else layer._options[name]

    def put(layer: "TrainingLayer", value: object) -> None:
        kind = "Linear" if isinstance(layer, torch.nn.Linear) else "Conv2d"
        is_packed = isinstance(layer._parameters.get("weight"), QuantizedTensor)
        if is_packed and name.startswith("weight") and value is not None:
            raise ValueError(f"{kind}: {name} would have no effect, since the weight is packed")
        layer._configure(kind, **layer._options | {"accumulator": layer._accumulator, name: value})

    return property(get, put)


def _keep_forward(layer: torch.nn.Module, arguments: tuple[torch.Tensor, ...]) -> None:
    """Does nothing. Unless a layer has a hook, torch's encoder reads its weight past it."""


# Pickles name the hook, and they should outlast a move of this file.
_keep_forward.__module__ = "fewbits.nn"


class TrainingLayer(torch.nn.Module):
    """What Linear and Conv2d share. Each of their keywords is also an attribute."""

    weight: torch.Tensor
    bias: torch.Tensor | None

    weights = _setting("weights")
    activations = _setting("activations")
    gradients = _setting("gradients")
    weight_rounding = _setting("weight_rounding")
    activation_rounding = _setting("activation_rounding")
    gradient_rounding = _setting("gradient_rounding")
    gradient_overflow = _setting("gradient_overflow")
    random_bits = _setting("random_bits")
    accumulator = _setting("accumulator")
    fast_accum = _setting("fast_accum")
    simulate = _setting("simulate")

    def _configure(self, layer: str, **given: object) -> None:
        self._options = checked_options(layer, **given)
        self._text = json.dumps(self._options)
        # Any other value has been refused by now.
        accumulator = given["accumulator"]
        self._accumulator = (
            accumulator if isinstance(accumulator, (Accumulator, TensorCore)) else None
        )
        self._is_stochastic = any(
            self._options[role] and self._options[f"{role[:-1]}_rounding"] == "stochastic"
            for role in ROLES
        )
        if layer == "Linear" and _keep_forward not in self._forward_pre_hooks.values():
            self.register_forward_pre_hook(_keep_forward)

    def __setstate__(self, state: dict[str, object]) -> None:
        super().__setstate__(state)
        # This checks the settings again, which gives an older pickle what it lacks.
        self.simulate = self.simulate

    def _plain_class(self) -> type[torch.nn.Module] | None:
        """Returns torch's class, if a converted layer of that class would give the same results."""
        kind = getattr(self, "_blueprint", (type(self),))[0]
        is_directed = self.activations and self.activation_rounding not in (None, "stochastic")
        if self.accumulator is not None or is_directed:
            return None
        return {Linear: torch.nn.Linear, Conv2d: torch.nn.Conv2d}.get(kind)

    def _become(self, kind: type[torch.nn.Module]) -> None:
        """Turns the layer into one of torch's own class, in place."""
        for key in [key for key, hook in self._forward_pre_hooks.items() if hook is _keep_forward]:
            del self._forward_pre_hooks[key]
        del self._options, self._text, self._accumulator, self._is_stochastic
        self.__class__ = kind  # type: ignore[assignment]

    def _multiply(self, x: torch.Tensor, w: torch.Tensor, steps: list[int]) -> torch.Tensor:
        dtype = x.dtype
        narrow = products.autocast_dtype(x.device.type)
        if narrow is not None and dtype != torch.float64:
            # An operand that is quantized skips the cast, so that it is rounded only once.
            x = x if self._options["activations"] else x.to(narrow)
            w = w if self._options["weights"] else w.to(narrow)
            dtype = narrow
        # All seeds are drawn even with gradients off, so that a recomputation gets the same bits.
        seeds = torch.randint(2**62, (SEEDS,), device=x.device) if self._is_stochastic else None
        run = products.traced if is_compiling() else products.run
        return run(x, w, self.bias, seeds, seed_of(self._accumulator, x), self._text, dtype, steps)

    def _adopt(self: Layer, layer: torch.nn.Linear | torch.nn.Conv2d) -> Layer:
        self.weight, self.bias = layer.weight, layer.bias
        return self.train(layer.training)

    def extra_repr(self) -> str:
        options = self._options | {"accumulator": self._accumulator}
        chosen = [f"{name}={value!r}" for name, value in options.items() if value]
        return ", ".join([super().extra_repr(), *chosen])


class Linear(TrainingLayer, torch.nn.Linear):  # type: ignore[misc]
    """A torch.nn.Linear whose forward product and both gradients run on quantized operands.

    The parameters stay floats. Rows and blocks follow the axis that each product sums along. Each
    keyword-only argument is also an attribute, which may be assigned at any time.

    Args:
        in_features, out_features, bias, device, dtype: as in torch.nn.Linear.
        weights, activations, gradients: the scheme of each, or None to leave it as floats.
        weight_rounding, activation_rounding, gradient_rounding: as `rounding` in `quantize`.
        gradient_overflow: as `backward_overflow` in `Quantizer`.
        random_bits: as in `quantize`, for each rounding that is stochastic. None means 32.
        accumulator: simulates the running sums of all three products.
        fast_accum: as in `linear`, for the forward product.
        simulate: runs torch's own kernels on the same quantized values, held as float32.

    Example:
        >>> layer = fb.nn.Linear(32, 8, weights="e4m3:row", activations="e4m3:row")
        >>> layer.gradients = "e5m2:row"
        >>> layer(torch.randn(4, 32)).sum().backward()
        >>> layer.weight.grad.shape
        torch.Size([8, 32])
    """

    __module__ = "fewbits.nn"

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: Device = None,
        dtype: torch.dtype | None = None,
        *,
        weights: SchemeLike | None = None,
        activations: SchemeLike | None = None,
        gradients: SchemeLike | None = None,
        weight_rounding: str | None = None,
        activation_rounding: str | None = None,
        gradient_rounding: str | None = None,
        gradient_overflow: str | None = None,
        random_bits: int | None = None,
        accumulator: SimulatedSum | None = None,
        fast_accum: bool = False,
        simulate: bool = False,
    ) -> None:
        super().__init__(in_features, out_features, bias, device, dtype)
        self._configure(
            "Linear",
            weights=weights,
            activations=activations,
            gradients=gradients,
            weight_rounding=weight_rounding,
            activation_rounding=activation_rounding,
            gradient_rounding=gradient_rounding,
            gradient_overflow=gradient_overflow,
            random_bits=random_bits,
            accumulator=accumulator,
            fast_accum=fast_accum,
            simulate=simulate,
        )

    @classmethod
    def from_float(cls, layer: torch.nn.Linear, **options: "Unpack[Keywords]") -> "Linear":
        """Returns a layer that shares the parameters of a float one.

        Args:
            layer: the torch.nn.Linear to stand in for.
            options: any of the keyword-only arguments of `Linear`.

        Example:
            >>> plain = torch.nn.Linear(32, 8)
            >>> fb.nn.Linear.from_float(plain, weights="mxfp4").weight is plain.weight
            True
        """
        _require_type(layer, torch.nn.Linear)
        return cls(layer.in_features, layer.out_features, device="meta", **options)._adopt(layer)

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        if isinstance(input, torch.Tensor) and not is_compiling() and input.is_nested:
            # torch's encoder packs a padded batch like this.
            parts = input.unbind()
            y = Linear.forward(self, torch.cat(parts))
            return torch.nested.as_nested_tensor(y.split([len(part) for part in parts]))
        shape = float_tensor(input, "Linear: input").shape
        if not shape or shape[-1] != self.weight.shape[1]:
            raise ValueError(
                f"Linear: input has the shape {tuple(shape)}, but its last axis must have "
                f"{self.weight.shape[1]} features"
            )
        rows = input.flatten(0, -2) if len(shape) > 1 else input.unsqueeze(0)
        y = self._multiply(rows, self.weight, [])
        return y if len(shape) == 2 else y.view(*shape[:-1], y.shape[1])


class Conv2d(TrainingLayer, torch.nn.Conv2d):
    """A torch.nn.Conv2d whose forward product and both gradients run on quantized operands.

    In a scheme, a row is a whole sample or filter, and blocks follow the channels.

    Args:
        in_channels, out_channels, kernel_size, stride, padding, dilation, groups, bias,
            padding_mode, device, dtype: as in torch.nn.Conv2d.
        weights, activations, gradients: the scheme of each, or None to leave it as floats.
        weight_rounding, activation_rounding, gradient_rounding, gradient_overflow, random_bits,
            accumulator, fast_accum, simulate: as in `Linear`.

    Example:
        >>> layer = fb.nn.Conv2d(8, 4, 3, weights="int8:row", activations="int8:row")
        >>> layer(torch.randn(2, 8, 6, 6)).shape
        torch.Size([2, 4, 4, 4])
    """

    __module__ = "fewbits.nn"

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: _size_2_t,
        stride: _size_2_t = 1,
        padding: str | _size_2_t = 0,
        dilation: _size_2_t = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: Literal["zeros", "reflect", "replicate", "circular"] = "zeros",
        device: Device = None,
        dtype: torch.dtype | None = None,
        *,
        weights: SchemeLike | None = None,
        activations: SchemeLike | None = None,
        gradients: SchemeLike | None = None,
        weight_rounding: str | None = None,
        activation_rounding: str | None = None,
        gradient_rounding: str | None = None,
        gradient_overflow: str | None = None,
        random_bits: int | None = None,
        accumulator: SimulatedSum | None = None,
        fast_accum: bool = False,
        simulate: bool = False,
    ) -> None:
        shape = in_channels, out_channels, kernel_size, stride, padding, dilation, groups
        super().__init__(*shape, bias, padding_mode, device, dtype)
        self._configure(
            "Conv2d",
            weights=weights,
            activations=activations,
            gradients=gradients,
            weight_rounding=weight_rounding,
            activation_rounding=activation_rounding,
            gradient_rounding=gradient_rounding,
            gradient_overflow=gradient_overflow,
            random_bits=random_bits,
            accumulator=accumulator,
            fast_accum=fast_accum,
            simulate=simulate,
        )

    @classmethod
    def from_float(cls, layer: torch.nn.Conv2d, **options: "Unpack[Keywords]") -> "Conv2d":
        """Returns a layer that shares the parameters of a float one.

        Args:
            layer: the torch.nn.Conv2d to stand in for.
            options: any of the keyword-only arguments of `Conv2d`.

        Example:
            >>> plain = torch.nn.Conv2d(8, 4, 3)
            >>> fb.nn.Conv2d.from_float(plain, weights="int8:row").weight is plain.weight
            True
        """
        _require_type(layer, torch.nn.Conv2d)
        shape = {name: getattr(layer, name) for name in _CONVOLUTION_FIELDS}
        return cls(**shape, device="meta", **options)._adopt(layer)

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        if float_tensor(input, "Conv2d: input").dim() not in (3, 4):
            raise ValueError(
                f"Conv2d: input has the shape {tuple(input.shape)}, but must have 3 or 4 axes"
            )
        x = input if input.dim() == 4 else input.unsqueeze(0)
        left, right, top, bottom = sides = self._reversed_padding_repeated_twice
        if self.padding_mode != "zeros" or left != right or top != bottom:
            mode = "constant" if self.padding_mode == "zeros" else self.padding_mode
            x, top, left = torch.nn.functional.pad(x, sides, mode), 0, 0
        y = self._multiply(x, self.weight, [*self.stride, top, left, *self.dilation, self.groups])
        if not (is_channels_last(x.stride()) or is_channels_last(self.weight.stride())):
            y = y.contiguous()
        return y if input.dim() == 4 else y.squeeze(0)


def _require_type(layer: torch.nn.Module, kind: type[torch.nn.Module]) -> None:
    if not isinstance(layer, kind):
        raise TypeError(
            f"from_float: layer is a {type(layer).__name__}; it must be a torch.nn.{kind.__name__}"
        )
