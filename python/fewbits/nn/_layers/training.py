"""Turns a model's layers into training layers, each of which stays the same object.

Torch's Linear and Conv2d become ours. Any other class gets a subclass, which runs the old forward
and takes over its products with the weight.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode

from ..._runtime import is_compiling, whole_or_eager, with_side_effects
from .._training.layers import Conv2d, Linear, Steps, TrainingLayer
from .._training.precision import GROUPS, MATRICES
from . import products
from .converted import follow_class
from .experts import training as experts
from .weight_tensor import Arguments, Keywords

_OURS: dict[type, type[TrainingLayer]] = {nn.Linear: Linear, nn.Conv2d: Conv2d}
_MATMULS = {*products.forms_of("matmul", "__matmul__", "mm")}
_ADDMMS = {*products.forms_of("addmm")}


def make_trainable(
    layer: nn.Module, name: str, kind: str, keywords: Mapping[str, Mapping[str, object]]
) -> None:
    """Makes it a training layer with these keywords for each weight, and this kind of product."""
    if not isinstance(layer, TrainingLayer):
        base: Any = type(layer)
        layer.__class__ = _OURS.get(base) or _training_class(base, kind)
        follow_class(layer)
    assert isinstance(layer, TrainingLayer)
    layer._configure({name: each.keywords for name, each in layer._settings.items()} | {**keywords})
    layer._start_watch(name)


class _OwnProducts(TorchFunctionMode):
    """One call of a layer's old forward.

    That may cast, mask or standardize the weight first, in steps that Dynamo does not all show to a
    mode. So the weight is known by its shape.
    """

    def __init__(self, layer: TrainingLayer) -> None:
        super().__init__()
        self.layer, self.weight, self.has_multiplied = layer, layer.weight, False

    def __torch_function__(
        self,
        func: products.Function,
        types: Sequence[type],
        args: Arguments = (),
        kwargs: Keywords | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        found = products.as_product(func, args, kwargs)
        y = None if found is None else self._product(func, *found)
        if y is None:
            return func(*args, **kwargs)
        self.has_multiplied = True
        return y

    def _product(
        self, func: products.Function, product: products.Product, args: Arguments, kwargs: Keywords
    ) -> torch.Tensor | None:
        """Returns None if the call is not the layer's product."""
        count, layer = len(product.arguments), self.layer
        x, w = args[count - 2 : count]
        if not self._is_weight(w) or bool(product.window_axes) == (
            layer._kind_of_product == MATRICES
        ):
            return None
        bias = args[2] if len(args) > 2 else kwargs.get("bias")
        if product.window_axes:
            window = products.window_of(product, args, kwargs)
            return layer._convolve(x, w, bias, _steps_of(window))
        if func is F.linear:
            return layer._linear(x, w, bias)
        if func in _MATMULS and not kwargs:
            return layer._linear(x, w.t(), None)
        if func in _ADDMMS and not kwargs and args[0].shape == w.shape[1:]:
            return layer._linear(x, w.t(), args[0])
        return None

    def _is_weight(self, w: object) -> bool:
        if not isinstance(w, torch.Tensor) or isinstance(w, nn.Parameter):
            return w is self.weight
        shape = tuple(self.weight.shape)
        return tuple(w.shape) == shape or (len(shape) == 2 and tuple(w.shape) == shape[::-1])


def _steps_of(window: products.Window) -> Steps:
    def spread(value: int | Sequence[int]) -> list[int]:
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


@whole_or_eager
def _call(
    forward: Callable[..., Any], layer: TrainingLayer, args: Arguments, kwargs: Keywords
) -> Any:
    # Code that builds a new layer by `type(layer)(...)` gets a float one.
    if not layer._settings:
        return forward(layer, *args, **kwargs)
    call = _OwnProducts(layer)
    with call:
        y = forward(layer, *args, **kwargs)
    if not call.has_multiplied:
        raise RuntimeError(
            f"a {type(layer).__name__} cannot train in low precision, since its forward does not "
            "multiply by its whole weight with linear, matmul, addmm or a convolution: pass that "
            "class to convert in skip"
        )
    return y


@functools.cache
def _training_class(base: Any, kind: str) -> type[TrainingLayer]:
    """The class keeps the old one's name and module, by which libraries know their layers."""

    @functools.wraps(base.forward)
    def forward(self: TrainingLayer, *args: Any, **kwargs: Any) -> Any:
        if not is_compiling():
            return _call(base.forward, self, args, kwargs)
        # In a checkpoint, Dynamo would take the mode for a side effect, though it ends here.
        return with_side_effects(_call, base.forward, self, args, kwargs)

    def reduced(self: TrainingLayer, protocol: int) -> tuple[object, ...]:
        return _blank_layer, (base, kind), self.__getstate__()

    members = {
        "forward": experts.forward if kind == GROUPS else forward,
        "__reduce_ex__": reduced,
        "__module__": base.__module__,
        "_float_class": base,
        "_kind_of_product": kind,
    }
    return type(base.__name__, (TrainingLayer, base), members)


def _blank_layer(base: Any, kind: str) -> TrainingLayer:
    """Pickles name this function."""
    made = _training_class(base, kind)
    return made.__new__(made)
