"""Makes a product with a training layer's weight the layer's own, in whatever forward it runs.

A subclass's forward runs under `OwnProducts`. A weight that a parent reads carries a policy, as a
simulated one does. Any other stays a plain parameter, which optimizers and compilers take quicker.
"""

import weakref
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..._runtime import is_compiling
from .._training.layers import Steps, TrainingLayer
from .._training.precision import MATRICES
from . import products
from .attributes import stored, weight_property
from .kinds import Kind
from .policy import Policy
from .products import Function, Product
from .weight_tensor import (
    Arguments,
    Keywords,
    WeightTensor,
    give_policy,
    policy_of,
    stand_in,
    unwrapped,
)

_MATMULS = {*products.forms_of("matmul", "__matmul__", "mm", "mv")}
_ADDMMS = {*products.forms_of("addmm")}


def _as_layers_product(
    layer: TrainingLayer, func: Function, product: Product, args: Arguments, kwargs: Keywords
) -> Tensor | None:
    """Runs a call whose second operand is the weight, or returns None if the layer cannot."""
    count = len(product.arguments)
    x, w = args[count - 2], unwrapped(args[count - 1])
    if bool(product.window_axes) == (layer._kind_of_product == MATRICES) or x.is_sparse:
        return None
    bias = args[2] if len(args) > 2 else kwargs.get("bias")
    if product.window_axes:
        return layer._convolve(x, w, bias, _steps_of(products.window_of(product, args, kwargs)))
    if w.dim() != 2:
        return None
    if func in _ADDMMS and not kwargs:
        w, bias = w.t(), args[0]
    elif func in _MATMULS and not kwargs:
        w, bias = w.t(), None
    elif func is not F.linear:
        return None
    if bias is None or bias.shape == w.shape[:1]:
        return layer._linear(x, w, bias)
    y = layer._linear(x, w, None)
    return y + bias.to(y.dtype)


def _steps_of(window: products.Window) -> Steps:
    # Torch 2.9 cannot compile a union that is not in quotes.
    def spread(value: "int | Sequence[int]") -> list[int]:
        values = [value] if isinstance(value, int) else list(value)
        return values * (len(window.size) // len(values))

    dilation = spread(window.dilation)
    if window.padding == "same":
        totals = [gap * (taps - 1) for gap, taps in zip(dilation, window.size, strict=True)]
    else:
        totals = [2 * x for x in spread(0 if isinstance(window.padding, str) else window.padding)]
    sides = [side for total in totals[::-1] for side in (total // 2, total - total // 2)]
    extra = () if window.output_padding is None else spread(window.output_padding)
    return Steps(spread(window.stride), sides, dilation, window.groups, extra)


class OwnProducts(TorchFunctionMode):
    """One call of a layer's old forward.

    That may cast, mask or standardize the weight first, in steps that Dynamo does not all show to a
    mode. So the weight is known by its shape.
    """

    def __init__(self, layer: TrainingLayer) -> None:
        super().__init__()
        self.layer, self.weight, self.has_multiplied = layer, stored(layer, "weight"), False

    def __torch_function__(
        self,
        func: Function,
        types: Sequence[type],
        args: Arguments = (),
        kwargs: Keywords | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        found, y = products.as_product(func, args, kwargs), None
        if found is not None and self._is_weight(found[1][len(found[0].arguments) - 1]):
            y = _as_layers_product(self.layer, func, *found)
        if y is None:
            return func(*args, **kwargs)
        self.has_multiplied = True
        return y

    def _is_weight(self, w: object) -> bool:
        if not isinstance(w, Tensor) or isinstance(w, nn.Parameter) or self.weight is None:
            return w is self.weight
        shape = tuple(self.weight.shape)
        return tuple(w.shape) == shape or (len(shape) == 2 and tuple(w.shape) == shape[::-1])


class _Trained(Policy):
    """The policy of a training layer's weight. It has several layers if weights were joined."""

    is_trained = True

    def __init__(self, layers: "list[weakref.ref[TrainingLayer]]", kind: Kind, weight: Tensor):
        super().__init__(kind, weight)
        self.layers = layers

    def joined(self, policies: Sequence[Policy], weight: Tensor) -> Policy | None:
        trained = [each for each in policies if isinstance(each, _Trained)]
        layers = [layer for each in trained for layer in each.layers]
        own, *others = (_settings_of(each()) for each in layers)
        is_alike = len(trained) == len(policies) and all(each == own for each in others)
        if not is_alike:
            return None
        joined = _Trained(layers, self.kind, weight)
        joined.width, joined.inputs_are_innermost = self.width, self.inputs_are_innermost
        return joined

    def take_over(
        self, func: Function, product: Product, args: Arguments, kwargs: Keywords, side: int
    ) -> Tensor | None:
        (layer, *others), y = (each() for each in self.layers), None
        if layer is None:
            return None
        if side == 1:
            y = _as_layers_product(layer, func, product, args, kwargs)
        elif func in _MATMULS and args[0].dim() == 2:
            w, x = args
            turned = x if x.dim() < 2 else x.transpose(-1, -2), w.t()
            y = _as_layers_product(layer, func, product, turned, kwargs)
            # Torch's own result is contiguous, and its caller may view it.
            y = y if y is None or y.dim() < 2 else y.transpose(-1, -2).contiguous()
        # With gradients off, this may be the forward of a kernel that has its own backward pass.
        if y is not None and torch.is_grad_enabled():
            for each in (layer, *others):
                if each is not None:
                    each._note_call()
        return y


def _settings_of(layer: TrainingLayer | None) -> dict[str, object] | None:
    return None if layer is None else layer._settings["weight"].keywords


def _policy_for(layer: Any, weight: Tensor) -> Policy:
    if layer._kind_of_product == MATRICES:
        kind = Kind.LINEAR if isinstance(layer, nn.Linear) else Kind.TRANSPOSED
    else:
        kind = Kind.TRANSPOSED_CONVOLUTION if layer.transposed else Kind.CONVOLUTION
    # The weight must not keep its layer alive, or only the garbage collector could free them.
    policy = _Trained([weakref.ref(layer)], kind, weight)
    policy.measure(weight)
    return policy


def _shown(layer: TrainingLayer, attribute: str) -> Tensor | None:
    """Gives the weight its policy again, since copying, loading and sharding replace it."""
    weight = stored(layer, attribute)
    # Any other tensor is packed or sharded, and knows what its products should do.
    is_float = type(weight) in (nn.Parameter, WeightTensor, Tensor)
    is_wanted = layer._is_read and is_float and attribute in layer._parameters
    if weight is None or not is_wanted or policy_of(weight) is not None:
        return weight
    if is_compiling() or not isinstance(weight, nn.Parameter):
        return stand_in(unwrapped(weight), _policy_for(layer, weight))
    give_policy(weight, _policy_for(layer, weight))
    return weight


def follow_reads(layer: TrainingLayer) -> None:
    """Makes any code's products with the layer's weight the layer's own."""
    layer._is_read = True
    _shown(layer, "weight")


def stop_following(layer: TrainingLayer) -> None:
    """Readies a layer to leave training. Its weight is a plain parameter again, and unwatched."""
    layer._stop_watch()
    weight = layer._parameters.get("weight")
    if vars(layer).pop("_is_read", False) and isinstance(policy_of(weight), _Trained):
        assert weight is not None
        give_policy(weight, None)


TrainingLayer.weight = weight_property("weight", _shown)  # type: ignore[assignment]
