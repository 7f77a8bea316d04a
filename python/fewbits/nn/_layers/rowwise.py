"""Lets torch's RowwiseParallel shard a layer that has an input quantizer.

That style takes every module inside a linear layer for another one, and reads its weight.
"""

from collections.abc import Callable, Mapping, Sequence
from types import ModuleType

import wrapt

from .inputs import InputQuantizer


def _unless_quantizer(
    partition: Callable[..., None], _: object, args: Sequence[object], kwargs: Mapping[str, object]
) -> None:
    if not any(isinstance(each, InputQuantizer) for each in args):
        partition(*args, **kwargs)


@wrapt.when_imported("torch.distributed.tensor.parallel.style")
def _extend(style: ModuleType) -> None:
    if hasattr(style.RowwiseParallel, "_partition_linear_fn"):
        wrapt.wrap_function_wrapper(
            style.RowwiseParallel, "_partition_linear_fn", _unless_quantizer
        )
