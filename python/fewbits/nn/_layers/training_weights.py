"""Makes a product with a training layer's weight the layer's own, in whatever forward it runs.

A subclass's forward runs under `OwnProducts`. A parent that reads `layer.weight` gets a stand-in.
The parameter itself keeps its class, since optimizers and FSDP would pay for any other.
"""

import sys
import traceback
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch._subclasses import FakeTensor
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack

from ..._runtime import is_compiling
from .._training.layers import Steps, TrainingLayer
from .._training.precision import MATRICES
from . import products
from .attributes import stored, weight_property
from .kinds import Kind
from .policy import Policy
from .products import Function, Product
from .weight_tensor import Arguments, Keywords, stand_in

_MATMULS = {*products.forms_of("matmul", "__matmul__", "mm", "mv")}
_ADDMMS = {*products.forms_of("addmm")}


def _as_layers_product(
    layer: TrainingLayer, func: Function, product: Product, args: Arguments, kwargs: Keywords
) -> Tensor | None:
    """Runs a call whose second operand is the weight, or returns None if the layer cannot."""
    count = len(product.arguments)
    x, w = args[count - 2 : count]
    if bool(product.window_axes) == (layer._kind_of_product == MATRICES):
        return None
    bias = args[2] if len(args) > 2 else kwargs.get("bias")
    if product.window_axes:
        return layer._convolve(x, w, bias, _steps_of(products.window_of(product, args, kwargs)))
    if w.dim() != 2:
        return None
    if func is F.linear:
        return layer._linear(x, w, bias)
    if func in _MATMULS and not kwargs:
        return layer._linear(x, w.t(), None)
    if func in _ADDMMS and not kwargs and args[0].shape == w.shape[1:]:
        return layer._linear(x, w.t(), args[0])
    return None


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
    """The policy of a stand-in. It has several layers if their weights were joined."""

    keeps_writes = False

    def __init__(self, layers: Sequence[TrainingLayer], weight: Tensor) -> None:
        super().__init__(_kind_of(layers[0]), weight)
        self.layers, self.weight = layers, weight
        self.measure(weight)

    def joined(self, policies: Sequence[Policy]) -> Policy | None:
        trained = [each for each in policies if isinstance(each, _Trained)]
        layers = [layer for each in trained for layer in each.layers]
        own, *others = (layer._settings["weight"].keywords for layer in layers)
        is_alike = len(trained) == len(policies) and all(each == own for each in others)
        return _Trained(layers, self.weight) if is_alike else None

    def take_over(
        self, func: Function, product: Product, args: Arguments, kwargs: Keywords, side: int
    ) -> Tensor | None:
        layer, y = self.layers[0], None
        if side == 1:
            y = _as_layers_product(layer, func, product, args, kwargs)
        elif func in _MATMULS and args[0].dim() == 2:
            w, x = args
            turned = x if x.dim() < 2 else x.transpose(-1, -2), w.t()
            y = _as_layers_product(layer, func, product, turned, kwargs)
            # Torch's own result is contiguous, and its caller may view it.
            y = y if y is None or y.dim() < 2 else y.transpose(-1, -2).contiguous()
        for other in self.layers[1:] if y is not None else ():
            other._note_call()
        return y


def _kind_of(layer: Any) -> Kind:
    if layer._kind_of_product == MATRICES:
        return Kind.LINEAR if isinstance(layer, nn.Linear) else Kind.TRANSPOSED
    return Kind.TRANSPOSED_CONVOLUTION if layer.transposed else Kind.CONVOLUTION


def _is_model_running() -> bool:
    """Says whether a forward is running, or a backward pass, which may repeat a part of one."""
    if is_compiling() or torch._C._current_graph_task_id() != -1:
        return True
    frames = traceback.walk_stack(sys._getframe())
    return any(frame.f_code.co_name == "forward" for frame, _ in frames)


def _shown(layer: TrainingLayer, attribute: str) -> Tensor | None:
    weight = stored(layer, attribute)
    # Any other tensor is packed, sharded or simulated, and knows what its products should do.
    is_plain = type(weight) in (nn.Parameter, Tensor, FakeTensor)
    if not (is_plain and attribute in layer._parameters and attribute in layer._settings):
        return weight
    modes = _get_current_function_mode_stack()
    if any(isinstance(x, OwnProducts) and x.layer is layer for x in modes):
        return weight
    assert weight is not None
    return stand_in(weight, _Trained([layer], weight)) if _is_model_running() else weight


TrainingLayer.weight = weight_property("weight", _shown)  # type: ignore[assignment]
