"""Expression: a function that was traced once."""

import inspect
from collections.abc import Callable
from typing import Any

import torch

from .._runtime import is_compiling
from .graph import graph_of
from .replay import fusable_graph, replay
from .tracing import traced, traced_by_dynamo

Function = Callable[..., torch.Tensor | tuple[torch.Tensor, ...] | list[torch.Tensor]]


class Expression:
    """A torch function that is traced once, for use as an `epilogue` or a `prologue`.

    A bare function is traced at every eager call, which takes the host 0.1 ms or more. An
    Expression keeps the numbers that its function read when it was made, so what varies belongs in
    `inputs`. It can be called as its function can, and it can be pickled even if that cannot.

    Args:
        function: takes the float32 tensors that the call hands it, and returns a tensor or a tuple.

    Raises:
        ValueError: if the function does something that cannot be fused. The message names it.

    >>> swiglu = fb.Expression(lambda gate, up: torch.nn.functional.silu(gate) * up)
    >>> x, gate, up = torch.randn(4, 64), torch.randn(32, 64), torch.randn(32, 64)
    >>> fb.linear(x, (gate, up), epilogue=swiglu).shape
    torch.Size([4, 32])
    """

    __module__ = "fewbits"

    def __init__(self, function: Function) -> None:
        if not callable(function):
            raise TypeError(
                f"Expression: function is a {type(function).__name__}; it must be callable"
            )
        self._function: Function | None = function
        # It has the text of the function's graph for each count of arguments that was traced.
        self._texts: dict[int, str] = {}
        if isinstance(function, Expression):
            self._function, self._texts = function._function, dict(function._texts)
        elif not is_compiling() and (count := _required_arguments(function)):
            text_of(self, count, "Expression: function")

    def __call__(self, *arguments: torch.Tensor) -> Any:
        if self._function is not None and len(arguments) not in self._texts:
            return self._function(*arguments)
        text = text_of(self, len(arguments), "the Expression")
        results = replay(text, arguments)
        return tuple(results) if fusable_graph(text).returns_tuple else results[0]

    def __getstate__(self) -> dict[str, object]:
        # A function that has not been traced yet, such as F.gelu, must go along.
        return {"_function": None if self._texts else self._function, "_texts": self._texts}

    def __repr__(self) -> str:
        graphs = [str(graph_of(text)) for text in self._texts.values()]
        return f"Expression({graphs[0] if graphs else self._function})"


def argument_count(function: Function) -> int:
    """Returns the fewest tensors that the function is known to take."""
    if isinstance(function, Expression):
        return min(function._texts, default=1)
    return _required_arguments(function) or 1


def _required_arguments(function: Function) -> int:
    """Returns 0 where the signature does not say."""
    try:
        signature = inspect.signature(getattr(function, "forward", function))
    except ValueError:
        # Torch's built-in functions have none.
        return 0
    kinds = [x.kind for x in signature.parameters.values() if x.default is x.empty]
    if inspect.Parameter.VAR_POSITIONAL in kinds:
        return 0
    return sum(kind <= inspect.Parameter.POSITIONAL_OR_KEYWORD for kind in kinds)


def text_of(function: Function, count: int, name: str, row_length: int | None = None) -> str:
    """Returns the text of a function's graph, for `count` arguments. Messages call it `name`.

    A function that may work along the last axis needs that axis's `row_length`.
    """
    kept = None
    if isinstance(function, Expression):
        if count in function._texts:
            return function._texts[count]
        if function._function is None:
            raise ValueError(f"{name} takes {[*function._texts]} tensors, but gets {count}")
        kept, function = function._texts, function._function
    if not callable(function):
        raise TypeError(f"{name} is a {type(function).__name__}; it must be a function")
    if isinstance(function, type):
        raise TypeError(f"{name} is the class {function.__name__}; it must be an instance")
    try:
        if not is_compiling():
            text = traced(function, count)
            return text if kept is None else kept.setdefault(count, text)
        text = traced_by_dynamo(function, count, 2 if row_length is None else row_length)
        # Dynamo records a size as a number, so only a second trace shows that one was read.
        if row_length is None and text != traced_by_dynamo(function, count, 3):
            raise ValueError("it reads a tensor's shape")
        return text
    except ValueError as error:
        raise ValueError(f"{name}: {error}") from error
