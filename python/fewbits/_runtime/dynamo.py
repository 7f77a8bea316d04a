"""Keeps Dynamo from compiling our subclasses and backward passes as if they were a user's code."""

from collections.abc import Callable
from typing import TypeVar

import torch
from torch._C._dynamo import eval_frame

Result = TypeVar("Result")
Function = TypeVar("Function", bound=Callable[..., object])


def whole_or_eager(function: Function) -> Function:
    """Dynamo may inline the function in a caller's graph. Otherwise all of it runs eagerly.

    After a graph break, Dynamo would compile each function below it apart.
    """
    skip = eval_frame._FrameAction.SKIP
    eval_frame.set_code_exec_strategy(function.__code__, eval_frame._FrameExecStrategy(skip, skip))
    return function


def with_side_effects(function: Callable[..., Result], *arguments: object) -> Result:
    """Calls the function in code that Dynamo reads, which refuses side effects in a checkpoint."""
    unchecked = torch._dynamo.utils._disable_side_effect_safety_checks_for_current_subtracer
    return unchecked(function, *arguments)
