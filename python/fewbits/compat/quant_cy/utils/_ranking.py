"""Reads the file that tells `replace_linear_mixfp` which layers need more precision."""

from pathlib import Path

import torch
from torch import nn


def most_sensitive_layers(model: nn.Module, desc: str, ratio: float) -> set[nn.Module]:
    """Returns the layers that the last `ratio` of the ranking for the type `desc` names."""
    path = Path.cwd() / "mix_fp" / f"mixfp_err_{desc}.pt"
    names = _read_names(path)
    # The start is counted from the front, because names[-0:] would be the whole list.
    chosen = names[len(names) - int(ratio * len(names)) :]
    layers = dict(model.named_modules(remove_duplicate=False))
    for name in chosen:
        if not isinstance(layers.get(name), nn.Linear):
            raise ValueError(
                f"replace_linear_mixfp: {path} names {name!r}, which is not an nn.Linear of module"
            )
    return {layers[name] for name in chosen}


def _read_names(path: Path) -> list[str]:
    expected = "a list of (layer name, error) entries from torch.save, with the largest error last"
    try:
        file = path.open("rb")
    except FileNotFoundError:
        raise FileNotFoundError(
            f"replace_linear_mixfp: a positive ratio needs the file {path}, which holds {expected}"
        ) from None
    problem = f"replace_linear_mixfp: {path} must hold {expected}"
    with file:
        try:
            entries = torch.load(file, map_location="cpu", weights_only=True)
        # A damaged file can make the unpickler raise nearly any type of exception.
        except Exception as error:
            raise ValueError(
                f"{problem}, but it is damaged or holds more than tensors and plain Python values"
            ) from error
    if not isinstance(entries, list | tuple):
        raise ValueError(f"{problem}, but it holds a {type(entries).__name__}")
    for index, entry in enumerate(entries):
        if not (isinstance(entry, list | tuple) and entry and isinstance(entry[0], str)):
            raise ValueError(f"{problem}, but entry {index} is {entry!r}")
    return [entry[0] for entry in entries]
