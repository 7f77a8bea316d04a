"""Operators are registered for tracing and gradients. Any other call skips torch's dispatcher,
which costs more than a small kernel takes to run."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch._C import (
    _are_functorch_transforms_active,
    _dispatch_tls_is_dispatch_key_included,
    _is_torch_function_mode_enabled,
    _is_tracing,
    _len_torch_dispatch_stack,
)
from torch._C._autograd import _profiler_enabled
from torch._C._functorch import TransformType, get_interpreter_stack
from torch.autograd import forward_ad

from .._native.gemm_call import arguments_key

Function = TypeVar("Function", bound=Callable[..., object])

library = torch.library.Library("fewbits", "DEF")
# `define` lists the full name of each of its operators here.
OPAQUE_OPERATORS: list[str] = []

_PRE_DISPATCH = torch._C.DispatchKey.PreDispatch
_PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)
# It is True only in code that Dynamo is reading, and not in the operators that it then calls.
is_compiling = torch.compiler.is_dynamo_compiling


def constant_when_traced(function: Function) -> Function:
    """Does what torch.compiler.assume_constant_result does, without its second of imports."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def is_intercepted() -> bool:
    """Says whether a tracer, a mode or a transform wants to see each operator."""
    return (
        is_compiling()
        or _len_torch_dispatch_stack() > 0
        or _are_functorch_transforms_active()
        or _is_tracing()
        or forward_ad._current_level >= 0
        or _dispatch_tls_is_dispatch_key_included(_PRE_DISPATCH)
    )


def records_whole_calls() -> bool:
    """Says whether a tracer is recording operators before any subclass is taken apart."""
    return is_compiling() or _dispatch_tls_is_dispatch_key_included(_PRE_DISPATCH)


def active_transforms() -> list[TransformType]:
    """Lists the transforms of torch.func that are running, the innermost last."""
    return [each.key() for each in get_interpreter_stack() or ()]


def takes_autograd_functions() -> bool:
    """Says whether an autograd.Function can run. If not, an operator must supply derivatives."""
    return not _is_tracing() and TransformType.Functionalize not in active_transforms()


def is_plain(tensor: torch.Tensor) -> bool:
    """Says whether kernels may use its memory as it is, with no gradient to record."""
    return (
        type(tensor) in _PLAIN_TYPES
        and not (tensor.requires_grad and torch.is_grad_enabled())
        and not tensor.is_meta
    )


def needs_dispatcher(*arguments: object) -> bool:
    if is_intercepted():
        return True
    for argument in arguments:
        if argument is not None and isinstance(argument, torch.Tensor) and not is_plain(argument):
            return True
    return False


def define(
    schema: str, real: Callable[..., object], fake: Callable[..., object], *tags: torch.Tag
) -> torch._ops.OpOverload:
    """Registers an operator on plain tensors, which compilers treat as one opaque step."""
    tags += torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides
    name = library.define(schema, tags=tags)
    library.impl(name, real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"fewbits::{name}", fake, lib=library)
    OPAQUE_OPERATORS.append(f"fewbits::{name}")
    return getattr(torch.ops.fewbits, name).default


def call_directly(operator: Any, run: Callable[..., object]) -> None:
    """Lets compiled code skip the dispatcher too, unless something wants to see the operator.

    `run` takes a key, which is equal for calls of the same kind, and then the arguments.
    """
    dispatched, count = operator._op, len(operator._schema.arguments)

    def call(*arguments: object, **keywords: object) -> object:
        is_watched = _profiler_enabled() or _is_torch_function_mode_enabled() or is_intercepted()
        if is_watched or len(arguments) != count or (key := arguments_key(arguments)) is None:
            return dispatched(*arguments, **keywords)
        return run(key, *arguments)

    operator._op = call


def define_composite(schema: str, function: Callable[..., object]) -> torch._ops.OpOverload:
    """Registers an operator that may take and return a QuantizedTensor, and calls opaque ones.

    Dynamo records it without reading its Python, which parses schemes and takes tensors apart.
    """
    name = library.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    library.impl(name, function, "CompositeImplicitAutograd")
    return getattr(torch.ops.fewbits, name).default
