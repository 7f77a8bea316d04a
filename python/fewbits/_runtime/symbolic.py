"""Helps torch.fx's tracers record our functions."""

from collections.abc import Callable
from typing import TypeVar

import torch
from torch.fx import Proxy

_Result = TypeVar("_Result")


def record_call(
    function: Callable[..., _Result], x: Proxy, *arguments: object, **keywords: object
) -> _Result:
    """Returns a proxy for the call's result, as torch's own functions do when x is a proxy."""
    return torch.overrides.handle_torch_function(function, (x,), x, *arguments, **keywords)


def is_exported_whole(wrapper: torch.Tensor, inner: torch.Tensor) -> bool:
    """Returns whether torch.export follows a tensor subclass, but not the tensor inside it.

    That is so for the result of an operator. Reading `inner` would put a fake constant in the
    graph, so `wrapper` must go to an operator too.
    """
    if not torch.compiler.is_exporting():
        return False
    from torch.fx.experimental.proxy_tensor import get_proxy_mode, has_proxy_slot

    mode = get_proxy_mode()
    if mode is None:
        return False
    return has_proxy_slot(wrapper, mode.tracer) and not has_proxy_slot(inner, mode.tracer)
