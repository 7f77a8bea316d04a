"""Weights that stay float, and are rounded at each call.

While its layer runs, the rounded weight hides the parameter. So names, ties and optimizers are
those of the float model.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from ..._quantize import fake_quantize
from ..._schemes import Scheme
from .weights import Site, weights_of


def simulated_scheme(site: Site) -> Scheme | None:
    """As it was asked for."""
    return _schemes(site.caller).get(site.path, (None,))[0]


def simulated_schemes(tensors: nn.Module | Mapping[str, torch.Tensor]) -> dict[str, str]:
    """Returns the scheme of each simulated weight, by its key in the state dict."""
    weights = weights_of(tensors) if isinstance(tensors, nn.Module) else []
    sites = (site for weight in weights for site in weight.sites)
    return {site.label.name: str(scheme) for site in sites if (scheme := simulated_scheme(site))}


def start(site: Site, asked: Scheme, turned: Scheme) -> None:
    """`turned` is the scheme on this site's own axes."""
    caller = site.caller
    if not _schemes(caller):
        caller.register_forward_pre_hook(_round_weights)
        caller.register_forward_hook(_restore_weights, always_call=True)
    vars(caller)["_simulated"] = _schemes(caller) | {site.path: (asked, turned)}


def stop(site: Site) -> None:
    caller = site.caller
    if _schemes(caller).pop(site.path, None) is None or _schemes(caller):
        return
    del vars(caller)["_simulated"]
    for hooks in (caller._forward_pre_hooks, caller._forward_hooks):
        for key, hook in list(hooks.items()):
            if hook in (_round_weights, _restore_weights):
                del hooks[key]
                caller._forward_hooks_always_called.pop(key, None)


def _schemes(module: nn.Module) -> dict[str, tuple[Scheme, Scheme]]:
    return vars(module).get("_simulated", {})


def _holder(module: nn.Module, path: str) -> tuple[Any, str]:
    child, _, attribute = path.rpartition(".")
    return getattr(module, child) if child else module, attribute


def _round_weights(module: Any, _: object) -> None:
    for path, (_, scheme) in module._simulated.items():
        holder, attribute = _holder(module, path)
        holder.__dict__[attribute] = fake_quantize(holder._parameters[attribute], scheme)


def _restore_weights(module: Any, *_: object) -> None:
    for path in module._simulated:
        holder, attribute = _holder(module, path)
        # Module's own method would delete the parameter, and torch 2.11 traces no other way.
        if attribute in holder.__dict__:
            super(nn.Module, holder).__delattr__(attribute)
