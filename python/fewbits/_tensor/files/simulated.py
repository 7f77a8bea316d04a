"""The schemes of simulated weights, which travel in the metadata of a state dict.

The keys of a simulated model are those of the float model, and `torch.save` keeps the metadata.
"""

from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

import torch

_KEY = "fewbits_simulated"


def schemes_in(state: Mapping[str, torch.Tensor]) -> dict[str, str]:
    """Returns the scheme of each simulated weight, by its key."""
    found = {
        f"{layer}.{attribute}".removeprefix("."): scheme
        for layer, metadata in getattr(state, "_metadata", {}).items()
        for attribute, scheme in of_layer(metadata).items()
    }
    return {key: scheme for key, scheme in found.items() if key in state}


def of_layer(metadata: Mapping[str, Any]) -> dict[str, str]:
    """Returns the schemes in one layer's metadata, by the names of its weights."""
    return metadata.get(_KEY, {})


def record(state: "OrderedDict[str, torch.Tensor]", schemes: Mapping[str, str]) -> None:
    for key, scheme in schemes.items():
        layer, _, attribute = key.rpartition(".")
        metadata = vars(state).setdefault("_metadata", OrderedDict())
        metadata.setdefault(layer, {}).setdefault(_KEY, {})[attribute] = scheme
