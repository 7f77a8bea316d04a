"""Keeps a checkpoint's quantization of the KV cache and of outputs, which fewbits does not apply.

Other readers do apply it, so it must reach every checkpoint that is made from this one. Its scales
are plain tensors. Its part of the config travels beside them, as a tensor that holds JSON.
"""

import json
import re
from collections.abc import Mapping

import torch
from torch import nn

from ..._runtime import JsonObject, parse_object
from .names import name_without_wrappers, names_in_model

# This is the last part of the name of a layer's settings, and the whole name of the model's.
SETTINGS = "unapplied_config"
VERSION = 1
# This finds the names of the settings and of the scales.
PATTERN = re.compile(
    rf"(^|\.){SETTINGS}$|\.(q|k|v|kv|prob|prob_output|output)_(scale|zero_point|global_scale)$"
)
_ATTRIBUTE = "_fewbits_unapplied"


def is_settings(name: str) -> bool:
    return name.rpartition(".")[2] == SETTINGS


def settings_of(layout: str, config: JsonObject) -> torch.Tensor:
    """Returns a tensor that holds some keys of a layout's config."""
    text = json.dumps({"version": VERSION, "layout": layout, "config": config})
    return torch.tensor(list(text.encode()), dtype=torch.uint8, device="cpu")


def parse_settings(name: str, tensor: torch.Tensor) -> tuple[str, JsonObject]:
    """Returns the layout, and the keys of its config."""
    if tensor.dtype != torch.uint8 or tensor.dim() != 1:
        raise ValueError(f"{name!r} is not a row of bytes")
    match parse_object(bytes(tensor.tolist()), repr(name)):
        case {"version": version, "layout": str(layout), "config": dict(config)} if (
            version == VERSION
        ):
            return layout, config
    raise ValueError(f"{name!r} is damaged, or of a version after {VERSION}: upgrade fewbits")


def among(tensors: Mapping[str, torch.Tensor], model: nn.Module) -> dict[str, torch.Tensor]:
    """Reads those of a checkpoint's tensors that `model` is to keep, but has no place for."""
    names = [name for name in tensors if PATTERN.search(name)]
    if not names:
        return {}
    own_names = names_in_model(model, names)
    own = {name_without_wrappers(model, name) for name in model.state_dict()}
    return {name: tensors[name] for name in names if own_names.get(name) not in own}


def keep(model: nn.Module, tensors: Mapping[str, torch.Tensor]) -> None:
    """Leaves what `among` gave with the model's modules, in place of what they had.

    They are no buffers, so `to` does not round them and `state_dict` does not list them.
    """
    modules = {}
    for name, module in model.named_modules(remove_duplicate=False):
        vars(module).pop(_ATTRIBUTE, None)
        modules[name_without_wrappers(model, name)] = module
    own_names = names_in_model(model, tensors) if tensors else {}
    for name, tensor in tensors.items():
        owner, _, key = own_names[name].rpartition(".") if name in own_names else ("", "", name)
        vars(modules[owner]).setdefault(_ATTRIBUTE, {})[key] = tensor.detach().cpu().clone()


def kept_by(model: nn.Module) -> dict[str, torch.Tensor]:
    """Returns the tensors to save beside the model's state_dict."""
    return {
        f"{name}.{key}".removeprefix("."): tensor
        for name, module in model.named_modules()
        for key, tensor in vars(module).get(_ATTRIBUTE, {}).items()
    }
