"""Defines Linear and Conv2d, whose three products run on quantized operands."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NamedTuple, TypeVar

import torch
from torch.nn.common_types import _size_2_t
from torch.types import Device

from ..._quant import SimulatedSum
from ..._runtime import float_tensor, is_compiling
from ..._tensor import QuantizedTensor, is_dtensor
from ...conv._geometry import is_channels_last
from . import passes
from .functions import SchemeOrFunction, description, is_function
from .parallel import on_shards
from .precision import IMAGES, MATRICES, ROLES
from .settings import Keywords, Settings, effective
from .watch import Watch

if TYPE_CHECKING:
    from typing_extensions import Unpack

Layer = TypeVar("Layer", bound="TrainingLayer")

_CONVOLUTION_FIELDS = (
    *("in_channels", "out_channels", "kernel_size", "stride"),
    *("padding", "dilation", "groups", "padding_mode"),
)


class Steps(NamedTuple):
    """A convolution's arguments, with an entry for each axis."""

    stride: Sequence[int]
    sides: Sequence[int]  # This is the padding, in the order that F.pad takes.
    dilation: Sequence[int]
    groups: int
    output_padding: Sequence[int] = ()


def _setting(name: str) -> property:
    """Returns the property for one of a layer's keywords. Assigning to it checks the value."""

    def get(layer: "TrainingLayer") -> object:
        values = {weight: each.keywords[name] for weight, each in layer._settings.items()}
        first = next(iter(values.values()), None)
        return first if all(each == first for each in values.values()) else values

    def put(layer: "TrainingLayer", value: object) -> None:
        if not layer._settings:
            raise ValueError(
                f"{type(layer).__name__}: call fewbits.nn.convert before setting {name}"
            )
        is_packed = isinstance(layer._parameters.get("weight"), QuantizedTensor)
        if is_packed and name.startswith("weight") and value is not None:
            raise ValueError(
                f"{type(layer).__name__}: {name} would have no effect, since the weight is packed"
            )
        layer._configure({k: v.keywords | {name: value} for k, v in layer._settings.items()})

    return property(get, put)


def _keep_forward(layer: torch.nn.Module, arguments: tuple[torch.Tensor, ...]) -> None:
    """Does nothing. Unless a layer has a hook, torch's encoder reads its weight past it."""


# Pickles name the hook, and they should outlast a move of this file.
_keep_forward.__module__ = "fewbits.nn"


class TrainingLayer(torch.nn.Module):
    """What all training layers share. Each of their keywords is also an attribute."""

    _kind_of_product: ClassVar[str]
    # A class that `convert` has made names the one that it was made from.
    _float_class: ClassVar[type[torch.nn.Module] | None] = None
    # Each weight has its settings under its name. Only experts have more than one.
    _settings: dict[str, Settings] = {}  # noqa: RUF012 (it is replaced, and never changed)
    # `convert` gives it this, since the model may not call the layers that it has.
    _watch: Watch | None = None
    # `convert` sets this if the code of a module above may multiply by the weight.
    _is_read = False

    weight: torch.Tensor
    bias: torch.Tensor | None

    weights = _setting("weights")
    activations = _setting("activations")
    gradients = _setting("gradients")
    weight_rounding = _setting("weight_rounding")
    activation_rounding = _setting("activation_rounding")
    gradient_rounding = _setting("gradient_rounding")
    gradient_overflow = _setting("gradient_overflow")
    weight_gradient_rotation = _setting("weight_gradient_rotation")
    random_bits = _setting("random_bits")
    accumulator = _setting("accumulator")
    fast_accum = _setting("fast_accum")
    simulate = _setting("simulate")

    def _configure(self, keywords: Mapping[str, Mapping[str, object]]) -> None:
        """Replaces all the settings. `keywords` has those of each weight."""
        name, kind = type(self).__name__, self._kind_of_product
        settings = {weight: Settings(name, kind, each) for weight, each in keywords.items()}
        for weight, old in self._settings.items():
            if weight in settings:
                settings[weight].meter = old.meter
        self._settings = settings
        hooks = self._forward_pre_hooks.values()
        if isinstance(self, torch.nn.Linear) and _keep_forward not in hooks:
            self.register_forward_pre_hook(_keep_forward)

    def _start_watch(self, name: str) -> None:
        self._watch = self._watch or Watch(name)
        for weight in self._settings:
            self._watch.follow(self._parameters.get(weight))

    def _stop_watch(self) -> None:
        if (watch := vars(self).pop("_watch", None)) is not None:
            watch.close()

    def _own_weight(self) -> torch.Tensor:
        """Returns the weight without the policy that brings other code's products here."""
        held = self._parameters.get("weight")
        weight = self.weight if held is None else held
        policy = None if type(weight) is torch.nn.Parameter else getattr(weight, "_policy", None)
        return policy.operand(weight) if policy is not None and policy.is_trained else weight

    def _note_call(self) -> None:
        if self._watch is not None:
            self._watch.note_call()

    def _note_own_call(self) -> None:
        # An evaluation says nothing of training. A reentrant checkpoint only turns gradients off.
        if self.training or torch.is_grad_enabled():
            self._note_call()

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if self._is_read and not keep_vars and "weight" in self._parameters:
            destination[f"{prefix}weight"] = self._own_weight().detach()

    def register_parameter(self, name: str, param: torch.nn.Parameter | None) -> None:
        is_new = self._parameters.get(name) is not param
        super().register_parameter(name, param)
        if is_new and self._watch is not None and name in self._settings:
            self._watch.follow(param)

    def __setattr__(self, name: str, value: Any) -> None:
        # Torch would take a quantizer that is a module for a child, and pass the property by.
        if name in ROLES:
            object.__setattr__(self, name, value)
        else:
            super().__setattr__(name, value)

    def _forget(self, role: str) -> None:
        """Takes away a role's scheme, together with the keywords that cannot do without it."""
        keywords = {k: v.keywords | {role: None} for k, v in self._settings.items()}
        self._configure({weight: effective(each) for weight, each in keywords.items()})

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        state["_settings"] = {weight: each.keywords for weight, each in self._settings.items()}
        if (watch := state.pop("_watch", None)) is not None and not watch.is_called:
            state["_watched_as"] = watch.name
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = dict(state)
        if "_options" in state:
            # The first release pickled the settings in this form.
            keywords = state.pop("_options") | {"accumulator": state.pop("_accumulator")}
            state = {k: v for k, v in state.items() if k not in ("_text", "_is_stochastic")}
            state["_settings"] = {"weight": keywords}
        name, keywords = state.pop("_watched_as", None), state.pop("_settings")
        super().__setstate__(state)
        self._configure(keywords)
        if name is not None:
            self._start_watch(name)

    def _lasting_setting(self, keeps_inputs: bool = True) -> str | None:
        """Returns the name of a setting that a layer converted for inference could not follow."""
        for settings in self._settings.values():
            inputs = settings.keywords["activations"] if keeps_inputs else None
            if settings.accumulator is not None:
                return "accumulator"
            if is_function(inputs):
                return "activations"
            if inputs and settings.keywords["activation_rounding"] not in (None, "stochastic"):
                return "activation_rounding"
        return None

    def _plain_class(self) -> type[torch.nn.Module] | None:
        """Returns the float class, if a converted layer of it would give the same results."""
        kind = getattr(self, "_blueprint", (type(self),))[0]
        if self._lasting_setting():
            return None
        return {Linear: torch.nn.Linear, Conv2d: torch.nn.Conv2d}.get(kind, self._float_class)

    def _become(self, kind: type[torch.nn.Module]) -> None:
        """Turns the layer into one of its float class, in place."""
        for key in [key for key, hook in self._forward_pre_hooks.items() if hook is _keep_forward]:
            del self._forward_pre_hooks[key]
        vars(self).pop("_settings", None)
        self.__class__ = kind  # type: ignore[assignment]

    def _multiply(
        self, x: torch.Tensor, w: torch.Tensor, bias: torch.Tensor | None, steps: list[int]
    ) -> torch.Tensor:
        return passes.multiply(self._settings["weight"], self._kind_of_product, x, w, bias, steps)

    def _linear(self, x: torch.Tensor, w: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        """Does what F.linear does."""
        if is_dtensor(w) or is_dtensor(x):
            return on_shards(self._linear, x, w, bias)
        if isinstance(x, torch.Tensor) and not is_compiling() and x.is_nested:
            # torch's encoder packs a padded batch like this.
            parts = x.unbind()
            y = self._linear(torch.cat(parts), w, bias)
            return torch.nested.as_nested_tensor(y.split([len(part) for part in parts]))
        shape = float_tensor(x, "Linear: input").shape
        if not shape or shape[-1] != w.shape[1]:
            raise ValueError(
                f"Linear: input has the shape {tuple(shape)}, but its last axis must have "
                f"{w.shape[1]} features"
            )
        y = self._multiply(x.flatten(0, -2) if len(shape) > 1 else x.unsqueeze(0), w, bias, [])
        return y if len(shape) == 2 else y.view(*shape[:-1], y.shape[1])

    def _convolve(
        self,
        input: torch.Tensor,
        w: torch.Tensor,
        bias: torch.Tensor | None,
        given: Steps,
        padding_mode: str = "zeros",
    ) -> torch.Tensor:
        """Does what torch's convolutions do. A transposed one has an output padding."""
        rank = w.dim()
        if float_tensor(input, f"Conv{rank - 2}d: input").dim() not in (rank - 1, rank):
            raise ValueError(
                f"Conv{rank - 2}d: input has the shape {tuple(input.shape)}, but must have "
                f"{rank - 1} or {rank} axes"
            )
        x = input if input.dim() == rank else input.unsqueeze(0)
        stride, sides, dilation, groups, extra = given
        padding = list(sides[-2::-2])
        if padding_mode != "zeros" or padding != list(sides[::-2]):
            mode = "constant" if padding_mode == "zeros" else padding_mode
            x, padding = torch.nn.functional.pad(x, sides, mode), [0] * (rank - 2)
        steps = [*stride, *padding, *dilation, groups, *extra]
        y = self._multiply(x, w.transpose(0, 1) if extra else w, bias, steps)
        if rank == 3 or not (is_channels_last(x.stride()) or is_channels_last(w.stride())):
            y = y.contiguous()
        return y if input.dim() == rank else y.squeeze(0)

    def _adopt(self: Layer, layer: torch.nn.Linear | torch.nn.Conv2d) -> Layer:
        self.weight, self.bias = layer.weight, layer.bias
        return self.train(layer.training)

    def extra_repr(self) -> str:
        names = next((each.keywords for each in self._settings.values()), ())
        chosen = [
            f"{name}={description(value) if is_function(value) else repr(value)}"
            for name in names
            if (value := getattr(self, name)) not in (None, False)
        ]
        return ", ".join(filter(None, [super().extra_repr(), *chosen]))


class Linear(TrainingLayer, torch.nn.Linear):  # type: ignore[misc]
    """A torch.nn.Linear whose forward product and both gradients run on quantized operands.

    The parameters stay floats. Rows and blocks follow the axis that each product sums along. Each
    keyword-only argument is also an attribute, which may be assigned at any time.

    Args:
        in_features, out_features, bias, device, dtype: as in torch.nn.Linear.
        weights, activations, gradients: the scheme of each, or None to leave it as floats. Each may
            also be a function from a matrix to a plain or quantized one, whose rows are summed.
        weight_rounding, activation_rounding, gradient_rounding: as `rounding` in `quantize`.
        gradient_overflow: as `backward_overflow` in `Quantizer`.
        weight_gradient_rotation: rotates both operands of the weight's gradient, in runs of this
            many tokens, before they are rounded.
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
    _kind_of_product = MATRICES

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: Device = None,
        dtype: torch.dtype | None = None,
        *,
        weights: SchemeOrFunction | None = None,
        activations: SchemeOrFunction | None = None,
        gradients: SchemeOrFunction | None = None,
        weight_rounding: str | None = None,
        activation_rounding: str | None = None,
        gradient_rounding: str | None = None,
        gradient_overflow: str | None = None,
        weight_gradient_rotation: int | None = None,
        random_bits: int | None = None,
        accumulator: SimulatedSum | None = None,
        fast_accum: bool = False,
        simulate: bool = False,
    ) -> None:
        super().__init__(in_features, out_features, bias, device, dtype)
        keywords = Keywords(
            weights=weights,
            activations=activations,
            gradients=gradients,
            weight_rounding=weight_rounding,
            activation_rounding=activation_rounding,
            gradient_rounding=gradient_rounding,
            gradient_overflow=gradient_overflow,
            weight_gradient_rotation=weight_gradient_rotation,
            random_bits=random_bits,
            accumulator=accumulator,
            fast_accum=fast_accum,
            simulate=simulate,
        )
        self._configure({"weight": keywords})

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
        self._note_own_call()
        return self._linear(input, self._own_weight(), self.bias)


class Conv2d(TrainingLayer, torch.nn.Conv2d):
    """A torch.nn.Conv2d whose forward product and both gradients run on quantized operands.

    In a scheme, a row is a whole sample or filter, and blocks follow the channels.

    Args:
        in_channels, out_channels, kernel_size, stride, padding, dilation, groups, bias,
            padding_mode, device, dtype: as in torch.nn.Conv2d.
        weights, activations, gradients: the scheme or the function of each, or None for floats.
        weight_rounding, activation_rounding, gradient_rounding, gradient_overflow,
            weight_gradient_rotation, random_bits, accumulator, fast_accum, simulate: as in
            `Linear`.

    Example:
        >>> layer = fb.nn.Conv2d(8, 4, 3, weights="int8:row", activations="int8:row")
        >>> layer(torch.randn(2, 8, 6, 6)).shape
        torch.Size([2, 4, 4, 4])
    """

    __module__ = "fewbits.nn"
    _kind_of_product = IMAGES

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
        weights: SchemeOrFunction | None = None,
        activations: SchemeOrFunction | None = None,
        gradients: SchemeOrFunction | None = None,
        weight_rounding: str | None = None,
        activation_rounding: str | None = None,
        gradient_rounding: str | None = None,
        gradient_overflow: str | None = None,
        weight_gradient_rotation: int | None = None,
        random_bits: int | None = None,
        accumulator: SimulatedSum | None = None,
        fast_accum: bool = False,
        simulate: bool = False,
    ) -> None:
        shape = in_channels, out_channels, kernel_size, stride, padding, dilation, groups
        super().__init__(*shape, bias, padding_mode, device, dtype)
        keywords = Keywords(
            weights=weights,
            activations=activations,
            gradients=gradients,
            weight_rounding=weight_rounding,
            activation_rounding=activation_rounding,
            gradient_rounding=gradient_rounding,
            gradient_overflow=gradient_overflow,
            weight_gradient_rotation=weight_gradient_rotation,
            random_bits=random_bits,
            accumulator=accumulator,
            fast_accum=fast_accum,
            simulate=simulate,
        )
        self._configure({"weight": keywords})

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
        steps = Steps(
            self.stride, self._reversed_padding_repeated_twice, self.dilation, self.groups
        )
        self._note_own_call()
        return self._convolve(input, self._own_weight(), self.bias, steps, self.padding_mode)


def _require_type(layer: torch.nn.Module, kind: type[torch.nn.Module]) -> None:
    if not isinstance(layer, kind):
        raise TypeError(
            f"from_float: layer is a {type(layer).__name__}; it must be a torch.nn.{kind.__name__}"
        )
