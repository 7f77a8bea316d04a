"""Saves and loads tensors as safetensors files. docs/files.md describes the layout."""

import os
from collections import OrderedDict
from collections.abc import Mapping
from pathlib import Path

import torch

from ..._runtime import atomic, flag
from . import manifest, simulated
from .shards import Shard, write_shard


def save(tensors: Mapping[str, torch.Tensor], path: str | os.PathLike[str]) -> None:
    """Writes plain and quantized tensors to one safetensors file, whole or not at all.

    Tied tensors, and transposes of one, are stored once and come back tied.

    Args:
        tensors: the tensors by name, such as a model's `state_dict()`.
        path: the file to write. If it exists, it is replaced and keeps its permissions.

    Example:
        >>> import tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     fb.save({"w": fb.quantize(torch.randn(4, 32), "mxfp4")}, f"{folder}/w.safetensors")
        ...     print(fb.load(f"{folder}/w.safetensors")["w"].scheme)
        mxfp4
    """
    if not isinstance(tensors, Mapping):
        raise TypeError(
            f"save: tensors must be a dict of tensors, such as a state_dict(), not "
            f"{type(tensors).__name__}"
        )
    # Ties are found by address, so the dict keeps the tensors of a lazy mapping alive.
    schemes, tensors = simulated.schemes_in(tensors), dict(tensors)
    for name, tensor in tensors.items():
        manifest.check_saveable("save", name, tensor)
    builder = manifest.Builder(reserved={"__metadata__", *tensors})
    described = {name: builder.add_tensor(name, tensor) for name, tensor in tensors.items()}
    for name, scheme in schemes.items():
        described[name] = described[name] | {manifest.SIMULATE: scheme}
    with atomic.replacing(path_of(path, "save")) as draft:
        write_shard(draft, builder.stored, manifest.as_metadata(described))


def load(
    path: str | os.PathLike[str], device: str | int | torch.device = "cpu", *, mmap: bool = False
) -> dict[str, torch.Tensor]:
    """Returns the tensors of a file that `save` wrote, or of any safetensors file.

    Args:
        path: the file to read.
        device: where the tensors go. With "meta", only their descriptions are read.
        mmap: maps the file instead of reading it, so that pages are read when first used. A write
            to a tensor never reaches the file, but the file must not be overwritten in place while
            the tensors are in use.

    Example:
        >>> import tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     fb.save({"bias": torch.ones(3)}, f"{folder}/bias.safetensors")
        ...     fb.load(f"{folder}/bias.safetensors")
        {'bias': tensor([1., 1., 1.])}
    """
    device, mmap = torch.device(device), flag(mmap, "load: mmap")
    try:
        shard = Shard(path_of(path, "load"))
        described = manifest.from_metadata(shard.metadata)
        # This finds a damaged description before any data is read.
        outlines = manifest.tensors_of(described, shard.outlines)
        if device.type == "meta":
            return outlines
        entries = {name: shard.read(name, mmap).to(device) for name in shard.outlines}
    except ValueError as error:
        raise ValueError(f"load: {os.fspath(path)!r} cannot be read: {error}") from error
    tensors = OrderedDict(manifest.tensors_of(described, entries))
    fields = {name: each.get(manifest.SIMULATE) for name, each in described.items()}
    simulated.record(tensors, {name: str(scheme) for name, scheme in fields.items() if scheme})
    return tensors if simulated.schemes_in(tensors) else dict(tensors)


def path_of(path: str | os.PathLike[str], function: str) -> Path:
    """Checks the `path` argument of `function`, and expands a leading tilde."""
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"{function}: path must be a string or a Path, not {type(path).__name__}")
    if not os.fspath(path):
        raise ValueError(f"{function}: path is empty")
    return Path(os.path.expanduser(path))
