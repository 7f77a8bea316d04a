"""Helps torch's tracers record our functions."""

from collections.abc import Callable
from typing import TypeVar

import torch
from torch.fx import Proxy

from .dispatch import is_compiling, records_whole_calls

_Result = TypeVar("_Result")


def record_call(
    function: Callable[..., _Result], x: Proxy, *arguments: object, **keywords: object
) -> _Result:
    """Returns a proxy for the call's result, as torch's own functions do when x is a proxy."""
    return torch.overrides.handle_torch_function(function, (x,), x, *arguments, **keywords)


def is_followed(tensor: torch.Tensor) -> bool:
    """Says whether a tracer that records whole calls, such as torch.export's, knows this tensor.

    It then may not know the tensors inside it, so only an operator can take it apart.
    """
    if is_compiling() or not records_whole_calls():
        return is_compiling()
    # This module takes long to import, and a tracer that is running has imported it.
    from torch.fx.experimental.proxy_tensor import get_proxy_mode, has_proxy_slot

    mode = get_proxy_mode()
    return mode is not None and has_proxy_slot(tensor, mode.tracer)


def unseen_by_jit(function: Callable[[], _Result]) -> _Result:
    """Hides a piece of work from torch.jit.trace, under which sizes would be tensors."""
    if (state := torch._C._get_tracing_state()) is None:
        return function()
    set_state = torch._C._set_tracing_state  # type: ignore[attr-defined]
    set_state(None)
    try:
        return function()
    finally:
        set_state(state)
