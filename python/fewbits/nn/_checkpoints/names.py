"""Maps between a layer's names: inside a wrapper, in a file, and in each class that loads it."""

from collections.abc import Callable, Iterable, Iterator

from torch import nn

from .._conversion.patterns import layer_name
from .._conversion.weights import is_of_transformers


def unwrapped(model: nn.Module) -> nn.Module:
    """Returns the model inside the wrappers of torch.compile and of data parallelism."""
    while child := _wrapped_child(model):
        model = model.get_submodule(child)
    return model


def name_without_wrappers(model: nn.Module, name: str) -> str:
    """Returns the name that a tensor of `model` would have if no module in it were wrapped."""
    kept: list[str] = []
    module: nn.Module | None = model
    for part in name.split("."):
        if part != _wrapped_child(module):
            kept.append(part)
        module = None if module is None else module._modules.get(part)
    return ".".join(kept)


def _wrapped_child(module: nn.Module | None) -> str | None:
    if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return "module"
    return "_orig_mod" if module is not None and "_orig_mod" in module._modules else None


def names_in_model(model: nn.Module, names: Iterable[str]) -> dict[str, str]:
    """Returns the model's own name for each tensor of a file whose module the model has."""
    modules = {
        name_without_wrappers(model, name)
        for name, _ in model.named_modules(remove_duplicate=False)
    }
    model = unwrapped(model)
    rename, prefix = _renaming(model, False), _base_prefix(model)
    return {
        name: own
        for name in names
        for renamed in (name, rename(name))
        for own in (renamed.removeprefix(prefix), prefix + renamed, renamed)
        if own.rpartition(".")[0] in modules and ("." in own) == ("." in name)
    }


def aliases(model: nn.Module, names: Iterable[str]) -> dict[str, list[str]]:
    """Returns the other names of each layer that has a weight among a file's `names`.

    They are its names in the model, in the model without its head, and in the architecture's
    first checkpoints, which vLLM mostly follows.
    """
    names = [name for name in names if name.endswith(".weight")]
    own_names, model = names_in_model(model, names), unwrapped(model)
    original, prefix = _renaming(model, True), _base_prefix(model)

    def others(name: str) -> Iterator[str]:
        own = own_names.get(name, name)
        for other in dict.fromkeys((own, own.removeprefix(prefix), original(own))):
            if other != name and "." in other:
                yield layer_name(other)

    return {layer_name(name): list(others(name)) for name in names}


def _base_prefix(model: nn.Module) -> str:
    return f"{model.base_model_prefix}." if is_of_transformers(model) else ""


def _renaming(model: nn.Module, is_reversed: bool) -> Callable[[str], str]:
    """Returns what transformers does to a name as it loads the model, or as it saves it."""
    if not is_of_transformers(model):
        return lambda name: name
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightRenaming

    found = get_model_conversion_mapping(model, add_legacy=False)
    renamings = [rule for rule in found if isinstance(rule, WeightRenaming)]
    rules = [rule.reverse_transform() for rule in reversed(renamings)] if is_reversed else renamings

    def rename(name: str) -> str:
        for rule in rules:
            name, _ = rule.rename_source_key(name)
        return name

    return rename
