"""Checks and calls a user's own quantizer, which stands in the place of a scheme."""

import contextlib
from collections.abc import Callable
from typing import TypeGuard, cast

import torch

from ..._formats import SchemeLike, scheme as parse
from ..._quant.scheme_arguments import scheme_text
from ..._tensor import QuantizedTensor

QuantizerFunction = Callable[[torch.Tensor], torch.Tensor]
SchemeOrFunction = SchemeLike | QuantizerFunction


def is_function(given: object) -> TypeGuard[QuantizerFunction]:
    """Says whether it is a user's quantizer. Scalar types can be called too, but are schemes."""
    if not callable(given) or isinstance(given, type):
        return False
    try:
        parse(cast(SchemeLike, given))
    except TypeError:
        return True
    return False


def text_or_function(given: object, name: str) -> str | QuantizerFunction | None:
    """Checks a setting, and returns a scheme as its text. An error calls the setting `name`."""
    if not is_function(given):
        return scheme_text(given, name)
    if isinstance(given, torch.nn.Module) and any(p.requires_grad for p in given.parameters()):
        raise ValueError(
            f"{name} is a {type(given).__name__} with trainable parameters, which would get no "
            "gradient, since gradients pass straight through a quantizer: freeze them"
        )
    return given


def description(given: object) -> str:
    """Returns a scheme's text, or a function's name."""
    return getattr(given, "__name__", type(given).__name__) if is_function(given) else str(given)


def called(function: QuantizerFunction, x: torch.Tensor, name: str) -> torch.Tensor:
    """Returns the function's checked result. An error calls the function `name`."""
    # With a copy, the function may take views and write in place. Backward passes have no
    # autocast, so the function gets none in a forward pass either.
    with without_autocast(x.device.type):
        y = function(x.detach().clone(memory_format=torch.contiguous_format))
    if not isinstance(y, torch.Tensor) or not y.is_floating_point():
        found = f"a tensor of {y.dtype}" if isinstance(y, torch.Tensor) else type(y).__name__
        raise TypeError(f"{name} returned {found}, but must return floats or a QuantizedTensor")
    if y.shape != x.shape or y.device != x.device:
        raise ValueError(
            f"{name} returned the shape {tuple(y.shape)} on {y.device}, but must keep its "
            f"argument's, {tuple(x.shape)} on {x.device}"
        )
    # Torch has hardly any arithmetic for its own 8-bit floats.
    return y if isinstance(y, QuantizedTensor) or y.dtype.itemsize > 1 else y.to(x.dtype)


def autocast_dtype(device_type: str) -> torch.dtype | None:
    """Returns the dtype that autocast gives to products, or None if it is off."""
    is_on = device_type != "meta" and torch.is_autocast_enabled(device_type)
    return torch.get_autocast_dtype(device_type) if is_on else None


def without_autocast(device_type: str) -> contextlib.AbstractContextManager[object]:
    if autocast_dtype(device_type) is None:
        return contextlib.nullcontext()
    return torch.autocast(device_type, enabled=False)
