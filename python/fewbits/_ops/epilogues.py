"""Puts a product's activation and its epilogue together, as one expression."""

import functools
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F

from .._expressions import ALONG_ROWS, graph_of, lowered, replay, traced
from .._native.gemm_call import MOST_ARGUMENTS, MOST_RESULTS
from .call import plain_values

ACTIVATIONS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "relu": F.relu,
    "relu6": F.relu6,
    "gelu": F.gelu,
    "gelu_tanh": functools.partial(F.gelu, approximate="tanh"),
    "silu": F.silu,
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
}


@functools.lru_cache(maxsize=1024)
def composed(activation: str | None, epilogue: str | None, products: int) -> str | None:
    """Returns the text of an epilogue whose first arguments, the products, are activated first."""
    if activation is None:
        return epilogue
    activate = ACTIVATIONS[activation]
    if epilogue is None:
        return traced(activate, 1)

    def both(*arguments: torch.Tensor) -> list[torch.Tensor]:
        return replay(epilogue, [*map(activate, arguments[:products]), *arguments[products:]])

    return traced(both, lowered(epilogue).argument_count)


def check_epilogue(function: str, text: str) -> None:
    program = lowered(text)
    if program.reads_rows:
        names = [each.name for each in graph_of(text).steps if each.name in ALONG_ROWS]
        raise ValueError(
            f"{function}: epilogue: {(names or ['shape'])[0]} works along the last axis, which "
            "only a prologue can, since no kernel has a whole row of a product"
        )
    if program.argument_count > MOST_ARGUMENTS or len(program.results) > MOST_RESULTS:
        raise ValueError(
            f"{function}: epilogue takes {program.argument_count} tensors and returns "
            f"{len(program.results)}, but the limits are {MOST_ARGUMENTS} and {MOST_RESULTS}"
        )


def as_argument(x: torch.Tensor | float, like: torch.Tensor) -> torch.Tensor:
    """Returns an input as `replay` takes it, beside a product that is `like`."""
    if not isinstance(x, torch.Tensor):
        return like.new_full((), x)
    return x if x.dtype is torch.bool else plain_values(x).to(like.dtype)


def evaluated(text: str, arguments: Sequence[torch.Tensor]) -> tuple[torch.Tensor, ...]:
    """Runs an expression by torch's operators. Each result is like the first argument."""
    like = arguments[0]
    return tuple(y.to(like.dtype).expand(like.shape) for y in replay(text, arguments))
