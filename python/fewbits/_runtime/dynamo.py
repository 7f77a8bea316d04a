"""Keeps Dynamo from compiling the inside of a tensor subclass as if it were a user's function."""

from collections.abc import Callable
from typing import TypeVar

from torch._C._dynamo import eval_frame

Function = TypeVar("Function", bound=Callable[..., object])


def whole_or_eager(function: Function) -> Function:
    """Dynamo may inline the function in a caller's graph. Otherwise all of it runs eagerly.

    After a graph break, Dynamo would compile each function below it apart.
    """
    skip = eval_frame._FrameAction.SKIP
    eval_frame.set_code_exec_strategy(function.__code__, eval_frame._FrameExecStrategy(skip, skip))
    return function
