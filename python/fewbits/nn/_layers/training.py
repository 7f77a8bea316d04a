"""Turns a model's layers into training layers, each of which stays the same object.

Torch's Linear and Conv2d become ours. Any other class gets a subclass, which runs the old forward
and takes over its products with the weight.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any

from torch import nn

from ..._runtime import is_compiling, whole_or_eager, with_side_effects
from .._training.layers import Conv2d, Linear, TrainingLayer
from .._training.precision import GROUPS
from .converted import follow_class
from .experts import training as experts
from .training_weights import OwnProducts
from .weight_tensor import Arguments, Keywords

_OURS: dict[type, type[TrainingLayer]] = {nn.Linear: Linear, nn.Conv2d: Conv2d}


def make_trainable(
    layer: nn.Module, name: str, kind: str, keywords: Mapping[str, Mapping[str, object]]
) -> TrainingLayer:
    """Makes it a training layer with these keywords for each weight, and this kind of product."""
    if not isinstance(layer, TrainingLayer):
        base: Any = type(layer)
        layer.__class__ = _OURS.get(base) or _training_class(base, kind)
        follow_class(layer)
    assert isinstance(layer, TrainingLayer)
    layer._configure({name: each.keywords for name, each in layer._settings.items()} | {**keywords})
    layer._start_watch(name)
    return layer


@whole_or_eager
def _call(
    forward: Callable[..., Any], layer: TrainingLayer, args: Arguments, kwargs: Keywords
) -> Any:
    # Code that builds a new layer by `type(layer)(...)` gets a float one.
    if not layer._settings:
        return forward(layer, *args, **kwargs)
    layer._note_own_call()
    call = OwnProducts(layer)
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
