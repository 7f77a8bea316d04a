"""Hands a layer's packed weight to torch.compile as plain buffers.

Dynamo guards a tensor subclass in Python, and takes it apart again at every call. At one token that
takes longer than the kernels do.
"""

from typing import Any

import torch
from torch import nn

from ..._native.gemm_call import parts_getter
from ..._runtime import constant_when_traced
from ..._tensor import QuantizedTensor, from_parts

# Dynamo compiles under a lock, and takes each entry out before it lets go.
_answers: list[bool] = []


def parts_property(name: str) -> property:
    """A class has this as `_parts_of_NAME`. It reads the parameter anew, so it is never stale."""
    return property(parts_getter(name))


def packed_weight(layer: nn.Module, name: str = "weight") -> QuantizedTensor | None:
    """Returns the weight as the graph makes it from its buffers, or None if it must be read."""
    torch._dynamo.comptime.comptime(_ask_dynamo)
    parts: Any = getattr(layer, f"_parts_of_{name}") if _is_untouched() else None
    return None if parts is None else from_parts(parts)


def _ask_dynamo(context: Any) -> None:
    """Code that has met the weight may have replaced it, or written it, as functional_call does."""
    layer = context.get_local("layer")._i_will_not_complain_if_bc_breaks_VariableTracker()
    effects = context._i_will_not_complain_if_bc_breaks_InstructionTranslator().output.side_effects
    # An exported program must have the weight as a parameter.
    if torch.compiler.is_exporting() or layer.source is None:
        _answers.append(False)
        return
    parameters = layer.value._parameters
    is_changed = parameters in effects and effects.is_modified(effects[parameters])
    weight = parameters.get(context.get_local("name").as_python_constant())
    _answers.append(not is_changed and weight not in effects)


@constant_when_traced
def _is_untouched() -> bool:
    return _answers.pop()
