"""Finds the flow of a whole model: from each module's code, and from an example if there is one."""

import functools
import itertools
from collections.abc import Callable, Collection
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from .._calibration.batches import Batch, arguments_of, device_of, evaluating
from .._conversion.reach import LISTS, within_reach
from .flow import ELSEWHERE, INPUT, OUTPUT, PRODUCT, Flow, Port, Recorder
from .snapshot import Snapshot
from .symbols import Tracer


def flow_of(
    model: nn.Module,
    layers: Collection[nn.Module],
    sealed: Collection[nn.Module],
    example: Batch | None,
) -> Flow:
    """Returns the model's flow in evaluation mode, and leaves the model as it was."""
    flow = Flow(layers, sealed)
    with evaluating(model), Snapshot(model.modules()):
        # Folding gives each layer a bias, so its product must be seen to add that.
        lacking = [layer for layer in layers if layer._parameters["bias"] is None]
        unfollowed = []
        # Code may also branch on the grad mode, or on whether a layer has a bias.
        for has_bias, has_grad in itertools.product(
            [False] * bool(lacking) + [True], (False, True)
        ):
            for layer in lacking if has_bias else ():
                layer._parameters["bias"] = zero_bias(layer)
            with Snapshot(model.modules()), torch.set_grad_enabled(has_grad):
                unfollowed += _follow_code(model, flow)
        if example is not None:
            _follow_example(model, flow, example)
    for module in dict.fromkeys(unfollowed) if example is None else ():
        whose = type(module).__name__
        unknown = Port(None, f"the code of {whose} cannot be followed without an example")
        flow.link(Port(module, PRODUCT), unknown)
        _tap([module, *within_reach(module)], flow, unknown)
    return flow


def zero_bias(layer: nn.Module) -> nn.Parameter:
    weight = layer.get_parameter("weight")
    is_transposed = getattr(layer, "transposed", False)
    outputs = weight.shape[1] * getattr(layer, "groups", 1) if is_transposed else len(weight)
    zeros = torch.zeros(outputs, dtype=weight.dtype, device=weight.device)
    return nn.Parameter(zeros, weight.requires_grad)


def _follow_code(model: nn.Module, flow: Flow) -> list[nn.Module]:
    """Follows each forward that matters, and returns the modules whose forward it could not."""
    # TorchScript calls nothing in Python, and takes no symbols.
    scripted = [each for each in model.modules() if isinstance(each, torch.jit.ScriptModule)]
    tracer = Tracer(flow)
    forwards = {each: each.forward for each in model.modules() if hasattr(each, "forward")}
    _tap([each for each in scripted if each not in flow.sealed], flow)
    _tap(_entries(model), flow)
    for module in forwards:
        for role, hooks in ((INPUT, module._forward_pre_hooks), (OUTPUT, module._forward_hooks)):
            if hooks:
                flow.tap(Port(module, role))
                # A forward hook is shown the input too.
                flow.link(Port(module, INPUT), ELSEWHERE)
                hooks.clear()
        vars(module)["forward"] = functools.partial(tracer.call, module, tracer.symbol)
    unfollowed, known = [], flow.layers | flow.sealed
    for module, forward in forwards.items():
        if module in scripted:
            continue
        if module in flow.sealed:
            # What is inside it is called by code that is not followed.
            _tap([each for each in module.modules() if each is not module], flow)
        elif not _matters(module, known):
            _tap([module], flow)
        elif type(module) not in LISTS and not tracer.follow(module, forward):
            unfollowed.append(module)
    return unfollowed


def _matters(module: nn.Module, known: set[nn.Module]) -> bool:
    """Says whether a module may pass its input on, or call a layer or a norm."""
    if type(module) is nn.Identity or not known.isdisjoint(module.modules()):
        return True
    # It may hold one that is not its child, in a list or in a function.
    own = [v for k, v in vars(module).items() if k != "forward" and k != "_modules"]
    return any(isinstance(x, nn.Module | FunctionType | MethodType) for x in tree_leaves(own))


def _entries(model: nn.Module) -> list[nn.Module]:
    """Returns the modules that a user calls. A list has no forward, so they call its members."""
    if type(model) not in LISTS:
        return [model]
    return [each for child in model.children() for each in _entries(child)]


def _tap(modules: Collection[nn.Module], flow: Flow, other: Port = ELSEWHERE) -> None:
    for module in modules:
        flow.tap(Port(module, INPUT), other)
        flow.tap(Port(module, OUTPUT), other)


def _follow_example(model: nn.Module, flow: Flow, example: Batch) -> None:
    recorder = Recorder(flow)
    args, kwargs, _ = arguments_of(model, example, device_of(model))

    def call(module: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if args and isinstance(args[0], torch.Tensor):
            flow.ranks[module].add(args[0].dim())
        return recorder.call(module, lambda: forward(*args, **kwargs), *args, **kwargs)

    for module in flow.sealed:
        vars(module)["forward"] = functools.partial(call, module, module.forward)
    with recorder:
        result = model(*args, **kwargs)
    # Whatever the result holds must still be alive here.
    recorder.finish()
    del result
