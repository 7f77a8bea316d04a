"""Puts wrappers around peft's methods and functions."""

import functools
import sys
from collections.abc import Callable
from typing import Any

# peft's layers share an interface, but no class that declares all of it.
Tuner = Any
# A wrapper takes the function that it wraps, and then that function's arguments.
Function = Callable[..., Any]


def wrap_method(owner: type, name: str, wrapper: Function) -> None:
    """Wraps a method, if the class itself defines one of that name."""
    if callable(vars(owner).get(name)):
        setattr(owner, name, _wrapped(vars(owner)[name], wrapper))


def wrap_function(function: Function, wrapper: Function) -> None:
    """Wraps a function in each of peft's modules that has imported it."""
    wrapped = _wrapped(function, wrapper)
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] == "peft" and vars(module).get(function.__name__) is function:
            setattr(module, function.__name__, wrapped)


def _wrapped(function: Function, wrapper: Function) -> Function:
    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        return wrapper(function, *args, **kwargs)

    return call
