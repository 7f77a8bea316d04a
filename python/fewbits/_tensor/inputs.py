"""Gives an expression's inputs the form that a traced operator takes."""

import numbers
from typing import Any

import torch
from torch.fx import Proxy

from .._runtime import is_compiling
from .tensor import QuantizedTensor, followed

NUMBERS: Any = (int, float, numbers.Real, torch.SymInt, torch.SymFloat)


def traced_input(value: Any, like: torch.Tensor) -> Any:
    """Makes a tensor of a number, on the device of `like`."""
    if isinstance(value, Proxy) or (isinstance(like, Proxy) and isinstance(value, NUMBERS)):
        return torch.overrides.handle_torch_function(traced_input, (value, like), value, like)
    if isinstance(value, QuantizedTensor) and not is_compiling():
        return followed(value)
    if not isinstance(value, NUMBERS):
        return value
    dtype = torch.float64 if like.dtype is torch.float64 else torch.float32
    # Dynamo lets a factor vary, but compiles again for each value that fills a tensor.
    return torch.ones((), dtype=dtype, device=like.device) * value
