"""Helps torch's tracers record our functions."""

from collections.abc import Callable
from typing import TypeVar

import torch
from torch.fx import Proxy
from torch.utils._python_dispatch import _disable_current_modes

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
    if is_compiling():
        return True
    refuse_input_of_jit(tensor)
    return records_whole_calls() and _has_proxy(tensor)


def _has_proxy(tensor: torch.Tensor) -> bool:
    # This module takes long to import, and a tracer that is running has imported it.
    from torch.fx.experimental.proxy_tensor import get_proxy_mode, has_proxy_slot

    mode = get_proxy_mode()
    return mode is not None and has_proxy_slot(tensor, mode.tracer)


def refuse_input_of_jit(q: torch.Tensor) -> None:
    """Refuses a quantized tensor that torch.jit.trace has from an input or a module's state.

    The trace would keep its present buffers for good, and torch would crash in saving it.
    """
    if is_compiling() or not torch._C._is_tracing():
        return
    node = torch._C._get_value_trace(q).node()  # type: ignore[attr-defined]
    while node.kind().startswith("aten::") and node.inputsSize():
        node = node.inputsAt(0).node()
    if node.kind() != "prim::Constant":
        raise NotImplementedError(
            "torch.jit.trace cannot take a QuantizedTensor as an input or as a module's weight: "
            "use torch.export, or dynamo=True in torch.onnx.export"
        )


def unseen_by_modes(function: Callable[[torch.Tensor], _Result], tensor: torch.Tensor) -> _Result:
    """Hides a call from dispatch modes, which refuse a subclass unless they are tracing it."""
    kind = type(tensor)
    is_known = (
        kind in (torch.Tensor, torch.nn.Parameter)
        or kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    )
    if is_known or _has_proxy(tensor):
        return function(tensor)
    with _disable_current_modes():
        return function(tensor)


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
