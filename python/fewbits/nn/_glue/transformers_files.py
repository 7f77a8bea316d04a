"""Gives transformers a checkpoint of floats whose tensors are read only when it asks for them.

By itself it maps every file, so each page that it has read stays in memory until the load ends.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from types import EllipsisType

import torch
from transformers.modeling_utils import load_state_dict

from ..._tensor import QuantizedTensor
from .._checkpoints.load_config import quantized_already
from .._checkpoints.reading import Checkpoint
from .._checkpoints.source import SUFFIX, Source
from .._layers import inputs


class Unread:
    """A tensor in a file. transformers reads it with `[...]`, as it does a slice of safetensors."""

    def __init__(self, read: Callable[[str], torch.Tensor], name: str) -> None:
        self._read, self._name = read, name

    def __getitem__(self, whole: EllipsisType) -> torch.Tensor:
        return self._read(self._name)[whole]


def unread_floats(files: Sequence[str], weights_only: bool) -> dict[str, Unread]:
    """Returns the tensors of these files, or raises if any is quantized."""
    if not files[0].endswith(SUFFIX):
        pickles = _Pickles(files, weights_only)
        return {name: Unread(pickles.read, name) for name in pickles.file_of}
    paths = [Path(file) for file in files]
    try:
        checkpoint = Checkpoint(Source(paths, paths[0].parent, {}, {}))
    except ValueError as error:
        raise ValueError(f"FewbitsConfig needs a checkpoint of floats, and {error}") from error
    check_floats({k: item.outline for k, item in checkpoint.unread.items()}, checkpoint.title)
    for name in checkpoint.simulated:
        raise quantized_already(checkpoint.title, f"it simulates {name!r}")
    return {name: Unread(checkpoint.__getitem__, name) for name in checkpoint}


def check_floats(tensors: Mapping[str, torch.Tensor], title: str) -> None:
    """Raises if the tensors are those of a converted model, though no config says so."""
    for name, tensor in tensors.items():
        if isinstance(tensor, QuantizedTensor) or name.endswith(inputs.STATE_SUFFIX):
            raise quantized_already(title, f"it holds {name!r}")


class _Pickles:
    """The files of `torch.save`, of which one is open at a time."""

    def __init__(self, files: Sequence[str], weights_only: bool) -> None:
        load = functools.partial(load_state_dict, weights_only=weights_only)
        self._tensors_in = functools.lru_cache(maxsize=1)(load)
        self.file_of: dict[str, str] = {}
        for file in files:
            check_floats(self._tensors_in(file), repr(file))
            self.file_of |= dict.fromkeys(self._tensors_in(file), file)

    def read(self, name: str) -> torch.Tensor:
        # A view would keep the whole file mapped.
        return self._tensors_in(self.file_of[name])[name].detach().clone()
