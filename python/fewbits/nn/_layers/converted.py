"""Converted layers. Each is the same object as before, with a subclass of its old class.

A layer keeps a policy for each weight that needs one, and never changes anything during a call.
Reading the weight gives a tensor that carries the policy, so code that reaches around the layer
gets the same products. The forwards here are shorter ways to those products.
"""

import functools
from collections.abc import Callable, Sequence
from types import FunctionType, MethodType
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import nn

from ..._ops import Call, multiply
from ..._runtime import is_compiling, whole_or_eager
from ..._tensor import QuantizedTensor, is_dtensor, is_packed, simulated
from ...conv._geometry import is_channels_last
from ...gemm._matmul import LINEAR
from .._training.layers import TrainingLayer
from .._training.parallel import on_shards
from . import inputs, rowwise  # noqa: F401 (rowwise registers itself)
from .attributes import stored, weight_property
from .compiled import packed_weight, parts_property
from .experts import interface, layer as experts
from .interception import LayerCall
from .policy import Policy
from .products import Window
from .weight_tensor import WeightTensor, give_policy, policy_of, stand_in, unwrapped

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
_TRANSPOSED_CONVOLUTIONS = (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)


class ConvertedLayer(nn.Module):
    """Holds what every converted layer adds to its old class."""

    # These are the old class, and the names of the weights that have policies.
    _blueprint: ClassVar[tuple[type[nn.Module], tuple[str, ...]]]
    _policies: dict[str, Policy] = {}  # noqa: RUF012 (it is replaced, and never changed)
    _parts_of_weight = parts_property("weight")

    def _shown(self, attribute: str) -> torch.Tensor | None:
        """Returns the weight with its policy. That is the parameter itself, wherever it can be."""
        weight, policy = stored(self, attribute), self._policies.get(attribute)
        # FSDP needs its own parameter. A sharded weight is rounded only in the layer's forward.
        if weight is None or policy is None or not policy.is_active or is_dtensor(weight):
            return weight
        if attribute in self._parameters:
            if not is_compiling() and _has_lost_its_policy(weight):
                # accelerate writes to `_parameters` directly.
                give_policy(weight, policy)
            carried = policy_of(weight)
            if carried is not None and carried.simulation is policy.simulation:
                return weight
        return stand_in(unwrapped(weight), policy)

    def _operand(self, policy: Policy) -> torch.Tensor:
        weight = stored(self, "weight")
        assert weight is not None
        return weight if isinstance(weight, QuantizedTensor) else policy.operand(unwrapped(weight))

    def _packed_product(self, x: torch.Tensor, w: Any, bias: torch.Tensor | None) -> torch.Tensor:
        if (policy := self._policies.get("weight")) is None:
            return multiply(LINEAR, Call(x, w, None, bias))
        return policy.multiply(LINEAR, x, w, bias, None)

    def _hand_out_policies(self) -> None:
        """Brings the policies and the parameters up to date with each other."""
        for attribute, policy in self._policies.items():
            policy.inputs = inputs.quantizer_of(self, attribute)
            weight = self._parameters.get(attribute)
            if weight is None:
                continue
            policy.measure(weight)
            if policy.inputs is not None:
                policy.inputs.follow(weight.device)
            # Of the layers that share a weight, its policy is that of the first with an input.
            carried = policy_of(weight)
            is_taken = carried is not None and carried is not policy and carried.sees_inputs
            if policy.is_active and not is_taken:
                give_policy(weight, policy)
            elif carried is policy:
                give_policy(weight, None)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("weights", "activations") and not hasattr(self, name):
            raise AttributeError(
                f"a converted layer has no setting {name!r}: call fewbits.nn.convert(layer, "
                f"{name}=...)"
            )
        super().__setattr__(name, value)
        if name.endswith(inputs.CHILD) or name in self._policies:
            self._hand_out_policies()

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        old = self._parameters.get(name)
        if isinstance(old, QuantizedTensor) and is_dtensor(param):
            if not is_packed(param):
                raise ValueError(
                    f"sharding would unpack {old!r}, as it does if it cuts a block{old._advice}"
                )
            # The parallel styles of torch 2.9 make every parameter trainable.
            param.requires_grad_(old.requires_grad)
        super().register_parameter(name, param)

    def __delattr__(self, name: str) -> None:
        super().__delattr__(name)
        if name.endswith(inputs.CHILD):
            self._hand_out_policies()

    def _apply(
        self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True
    ) -> "ConvertedLayer":
        super()._apply(fn, recurse)
        policy, weight = self._policies.get("weight"), self._parameters.get("weight")
        if policy is not None and weight is not None and weight.dim() > 3:
            # What `fn` would do to the float filter's memory format shows on a small one.
            probe = torch.empty((2,) * weight.dim(), device="cpu")
            probe = probe.movedim(-1, 1) if policy.channels_last else probe
            policy.channels_last = is_channels_last(fn(probe).stride())
        self._hand_out_policies()
        return self

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for attribute, parameter in self._parameters.items():
            if isinstance(parameter, WeightTensor) and not keep_vars:
                destination[prefix + attribute] = unwrapped(destination[prefix + attribute])
        if hasattr(destination, "_metadata"):
            schemes = self._simulated_schemes()
            simulated.record(destination, {prefix + key: each for key, each in schemes.items()})

    def _simulated_schemes(self) -> dict[str, str]:
        """Returns the scheme of each simulated weight, by its key in this layer's state."""
        schemes = {}
        for attribute, policy in self._policies.items():
            # Pruning keeps the floats under a longer name.
            key = attribute if attribute in self._parameters else f"{attribute}_orig"
            weight = self._parameters.get(key)
            if policy.simulation and weight is not None and not isinstance(weight, QuantizedTensor):
                schemes[key] = str(policy.simulation.asked)
        return schemes

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _blank_layer, self._blueprint, self.__getstate__()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._hand_out_policies()

    def extra_repr(self) -> str:
        weights: list[torch.Tensor | None] = list(self._parameters.values())
        packed = [w.scheme for w in weights if isinstance(w, QuantizedTensor)]
        rounded = self._simulated_schemes()
        schemes = dict.fromkeys([*map(str, packed), *rounded.values()])
        parts = [super().extra_repr(), *(f"weights={scheme}" for scheme in schemes)]
        return ", ".join(filter(None, [*parts, "simulate=True" * bool(rounded)]))


class _Linear(ConvertedLayer):
    def forward(self: Any, input: torch.Tensor) -> torch.Tensor:
        # Module.__getattr__ and F.linear's way to the kernel take as long as a small product.
        parameters, policy = self._parameters, self._policies.get("weight")
        weight = packed_weight(self) if is_compiling() else None
        weight = parameters.get("weight") if weight is None else weight
        bias = parameters["bias"] if "bias" in parameters else self.bias  # noqa: SIM401
        if type(weight) is not QuantizedTensor:
            if is_dtensor(weight) and is_packed(weight):
                return on_shards(self._packed_product, input, weight, bias)
            weight = self.weight if policy is None else self._operand(policy)
            if not isinstance(weight, QuantizedTensor):
                return F.linear(
                    input if policy is None else policy.input(input, None), weight, bias
                )
        if policy is None:
            return multiply(LINEAR, Call(input, weight, None, bias))
        return policy.multiply(LINEAR, input, weight, bias, None)


class _TransposedLinear(ConvertedLayer):
    """Serves transformers' Conv1D, whose own forward would show Dynamo the subclass."""

    _own_forward: ClassVar[Callable[..., torch.Tensor]]

    def forward(self: Any, x: torch.Tensor) -> torch.Tensor:
        weight = packed_weight(self) if is_compiling() else None
        if weight is None:
            return self._own_forward(x)
        return self._packed_product(x, weight.t(), self.bias)


class _Convolution(ConvertedLayer):
    def forward(self: Any, input: torch.Tensor) -> torch.Tensor:
        x, padding = input, self.padding
        if self.padding_mode != "zeros":
            x, padding = F.pad(x, self._reversed_padding_repeated_twice, self.padding_mode), 0
        window = Window(self.kernel_size, self.stride, padding, self.dilation, self.groups)
        return _convolve(self, x, window)


class _TransposedConvolution(ConvertedLayer):
    def forward(
        self: Any, input: torch.Tensor, output_size: list[int] | None = None
    ) -> torch.Tensor:
        if self.padding_mode != "zeros":
            raise ValueError(
                f"padding_mode is {self.padding_mode!r}, but a transposed convolution takes 'zeros'"
            )
        size, stride, padding, dilation = self.kernel_size, self.stride, self.padding, self.dilation
        extra = self._output_padding(input, output_size, stride, padding, size, len(size), dilation)
        window = Window(size, stride, padding, dilation, self.groups, tuple(extra))
        return _convolve(self, input, window)


def _convolve(layer: Any, x: torch.Tensor, window: Window) -> torch.Tensor:
    policy, parameters, axes = layer._policies["weight"], layer._parameters, len(window.size)
    weight = packed_weight(layer) if is_compiling() else None
    weight = parameters.get("weight") if weight is None else weight
    weight = weight if type(weight) is QuantizedTensor else layer._operand(policy)
    bias = parameters["bias"] if "bias" in parameters else layer.bias  # noqa: SIM401
    if not isinstance(weight, QuantizedTensor):
        return policy.formatted(window.convolve(policy.input(x, window), weight, bias), x, axes)
    # The result has the memory format that the float layer gave.
    follows = None if policy.channels_last else ("a",) if axes > 1 else ()
    fields = {**window.steps(), "format_follows": follows}
    return policy.multiply(inputs.product_of(window), x, weight, bias, window, fields)


class _Training(ConvertedLayer):
    """A training layer that keeps its class, because torch's could not do what it does."""

    def _multiply(
        self: Any, x: torch.Tensor, w: torch.Tensor, bias: torch.Tensor | None, steps: list[int]
    ) -> torch.Tensor:
        policy = self._policies["weight"]
        window = (
            Window(self.kernel_size, steps[:2], steps[2:4], steps[4:6], steps[6]) if steps else None
        )
        # Under tensor parallelism, w is this rank's shard.
        w = w if is_dtensor(self._parameters.get("weight")) else self._operand(policy)
        x = policy.input(x, window)
        return self._blueprint[0]._multiply(self, x, w, bias, steps)


class PackedLinear(_Linear, nn.Linear):
    """A torch.nn.Linear becomes one of these when `convert` packs its weight.

    >>> layer = torch.nn.Linear(64, 8)
    >>> _ = fb.nn.convert(layer, "int4:32")
    >>> isinstance(layer, fb.nn.PackedLinear), str(layer.weight.scheme)
    (True, 'int4:32')
    """

    __module__ = "fewbits.nn"


def adopt(layer: nn.Module, policies: dict[str, Policy]) -> None:
    """Gives a layer these policies, and the class that they and its weights call for."""
    base: Any = layer._blueprint[0] if isinstance(layer, ConvertedLayer) else type(layer)
    if can_change_class(layer):
        if base is nn.Linear and is_packed(layer._parameters.get("weight")):
            layer.__class__ = PackedLinear
        else:
            is_ours = policies or experts.is_packed_experts(layer, base)
            layer.__class__ = _converted_class(base, tuple(sorted(policies))) if is_ours else base
    vars(layer).pop("_policies", None)
    if isinstance(layer, ConvertedLayer):
        layer._policies = policies
        layer._hand_out_policies()
    follow_class(layer)


def follow_class(layer: nn.Module) -> None:
    """Updates the wrappers that call the forward that the layer had when they were added."""
    forward = type(layer).forward.__get__(layer)
    # accelerate keeps it in an attribute, and transformers' tensor parallelism in a closure.
    if "_old_forward" in vars(layer):
        vars(layer)["_old_forward"] = forward
    wrapper = vars(layer).get("forward")
    if isinstance(wrapper, FunctionType) and wrapper.__module__.startswith("transformers."):
        for cell in wrapper.__closure__ or ():
            held = cell.cell_contents
            if (
                isinstance(held, MethodType)
                and held.__self__ is layer
                and held.__name__ == "forward"
            ):
                cell.cell_contents = forward


def can_change_class(layer: nn.Module) -> bool:
    """Parametrizations and FSDP put a class of their own on top of ours, which must stay."""
    return not isinstance(layer, ConvertedLayer) or "_blueprint" in vars(type(layer))


def _has_lost_its_policy(weight: torch.Tensor) -> bool:
    is_ours = isinstance(weight, WeightTensor | QuantizedTensor)
    return is_ours and policy_of(weight) is None and isinstance(weight, nn.Parameter)


def policies_of(layer: nn.Module) -> dict[str, Policy]:
    return layer._policies if isinstance(layer, ConvertedLayer) else {}


def _foreign_forward(base: type[nn.Module]) -> Callable[..., Any]:
    @functools.wraps(base.forward)
    def forward(self: ConvertedLayer, *args: Any, **kwargs: Any) -> Any:
        return _call_foreign(base.forward, self, args, kwargs)

    return forward


@whole_or_eager
def _call_foreign(
    forward: Callable[..., Any], layer: ConvertedLayer, args: Sequence[Any], kwargs: dict[str, Any]
) -> Any:
    call = LayerCall(layer._parameters.get("weight"), layer._policies.get("weight"))
    with call:
        y = forward(layer, *args, **kwargs)
    return call.result(y)


def _init_as(base: type[nn.Module]) -> Callable[..., None]:
    """peft makes a convolution's adapters with `type(layer)(...)`, which must give float layers."""

    @functools.wraps(base.__init__)
    def initialize(self: nn.Module, *args: Any, **kwargs: Any) -> None:
        object.__setattr__(self, "__class__", base)
        base.__init__(self, *args, **kwargs)

    return initialize


@functools.cache
def _converted_class(base: Any, attributes: tuple[str, ...]) -> type[ConvertedLayer]:
    """The class keeps the old one's name and module, by which libraries know their layers."""
    members: dict[str, Any] = {
        name: weight_property(name, ConvertedLayer._shown) for name in attributes
    }
    members |= {"_blueprint": (base, attributes), "__module__": base.__module__}
    members["__init__"] = _init_as(base)
    mixin: type[ConvertedLayer] = ConvertedLayer
    if base.forward is nn.Linear.forward:
        mixin = _Linear
    elif any(
        (base.forward, getattr(base, "_conv_forward", None)) == (kind.forward, kind._conv_forward)
        for kind in _CONVOLUTIONS
    ):
        mixin = _Convolution
    elif any(base.forward is kind.forward for kind in _TRANSPOSED_CONVOLUTIONS):
        mixin = _TransposedConvolution
    elif (base.__module__, base.__name__) == ("transformers.pytorch_utils", "Conv1D"):
        mixin, members["_own_forward"] = _TransposedLinear, _foreign_forward(base)
    elif issubclass(base, TrainingLayer):
        mixin = _Training
    elif interface.is_followed_by(base):
        members |= experts.members_of_class(_foreign_forward(base))
        return type(base.__name__, (experts.ExpertsLayer, mixin, base), members)
    else:
        members["forward"] = _foreign_forward(base)
    return type(base.__name__, (mixin, base), members)


def _blank_layer(base: Any, attributes: tuple[str, ...]) -> nn.Module:
    kind = (
        _converted_class(base, attributes) if attributes or base is not nn.Linear else PackedLinear
    )
    return kind.__new__(kind)


PackedLinear._blueprint = (nn.Linear, ())
PackedLinear.weight = weight_property("weight", ConvertedLayer._shown)  # type: ignore[assignment]
