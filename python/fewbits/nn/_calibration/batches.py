"""Calls a model on a sample input."""

import contextlib
import inspect
from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import nn

# A batch is a model's only argument, its arguments or its keywords. The model decides their types.
Batch = torch.Tensor | Sequence[object] | Mapping[str, object]


def device_of(model: nn.Module) -> torch.device | None:
    """Returns the model's device. An offloaded model has none, and moves its inputs itself."""
    return next((p.device for p in model.parameters() if not p.is_meta), None)


def arguments_of(
    model: nn.Module, batch: Batch, device: torch.device | None
) -> tuple[list[object], dict[str, object], Mapping[str, object]]:
    """Returns the arguments and the keywords of the call, and then both by name."""

    def moved(value: object) -> object:
        return value.to(device) if isinstance(value, torch.Tensor) else value

    if isinstance(batch, Mapping):
        return [], {name: moved(value) for name, value in batch.items()}, batch
    arguments: list[object] = list(batch) if isinstance(batch, tuple | list) else [batch]
    # torch.compile's wrapper takes any arguments.
    signature = inspect.signature(getattr(model, "_orig_mod", model).forward)
    try:
        by_name = signature.bind(*arguments).arguments
    except TypeError:
        # These are a DataLoader's inputs and labels.
        arguments, by_name = arguments[:1], {}
    return list(map(moved, arguments)), {}, by_name


@contextlib.contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Keeps dropout from skewing the inputs, and batch norms from learning from them."""
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        with torch.no_grad(), torch.compiler.set_stance("force_eager"):
            yield
    finally:
        for module, is_training in modes.items():
            module.training = is_training
