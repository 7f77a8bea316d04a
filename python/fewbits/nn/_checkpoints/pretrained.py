"""Builds a model of transformers from a checkpoint in any layout."""

import contextlib
import copy
import os
import re
import warnings
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypedDict

import torch
from torch import nn

from ..._runtime import flag
from ..._tensor import QuantizedTensor
from ..._tensor.given_levels import without_shared_levels
from .._conversion.patterns import Patterns, Schemes
from .._extras import first_line, require
from .._layers import inputs
from . import folded, names, unapplied
from .layouts import Native
from .load_config import FewbitsConfig
from .reading import Checkpoint
from .source import CONFIG_FILE, INDEX_FILE, SINGLE_FILE, Source, locate, on_this_disk
from .state import Settings

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel

_ONE_EXPERT = re.compile(r"\.experts\.\d+\.")
# These keywords of transformers say where a model's config is, as well as its weights.
_FINDING_FILES = (
    *("cache_dir", "force_download", "local_files_only", "proxies"),
    *("revision", "subfolder", "token"),
)


class LoadingReport(TypedDict):
    """What transformers says of the weights that did not fit a model."""

    missing_keys: Collection[str]
    unexpected_keys: Collection[str]
    mismatched_keys: Collection[tuple[str, torch.Size, torch.Size]]


def from_pretrained(
    name: str | os.PathLike[str],
    *,
    weights: Schemes | None = None,
    activations: Schemes | bool | None = True,
    skip: Patterns | None = None,
    **options: Any,
) -> "PreTrainedModel":
    """Returns a model of transformers, with its weights packed as the checkpoint has them.

    Given schemes, it quantizes a checkpoint of floats while it loads it, as `FewbitsConfig` does.

    Args:
        name: a model's folder, or its name on the Hugging Face Hub, in any layout that
            `read_checkpoint` knows.
        weights: the schemes in which to pack a checkpoint of floats, as `convert` takes them.
        activations: the same, for the layers' inputs. True does what the checkpoint asks, and
            False leaves them as floats.
        skip: the patterns of layers that those schemes leave. None means the embeddings and the
            output head.
        options: keywords for the model class's own `from_pretrained`, such as `dtype`.

    Example:
        >>> import tempfile, transformers
        >>> config = transformers.GPT2Config(n_embd=32, n_layer=1, n_head=2, n_positions=8)
        >>> model = transformers.GPT2Model(config)
        >>> _ = fb.nn.convert(model.h, weights="int8:row")
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     fb.nn.write_checkpoint(model, folder)
        ...     loaded = fb.nn.from_pretrained(folder)
        >>> isinstance(loaded.h[0].mlp.c_fc.weight, fb.QuantizedTensor)
        True
    """
    if (config := _config_of(weights, activations, skip, options)) is not None:
        return _quantized_on_load(name, options | {"quantization_config": config})
    activations = flag(activations, "from_pretrained: activations")
    checkpoint = Checkpoint(locate(name))
    like = empty_like(checkpoint)
    needs_plugin = _may_use_the_disk(options.get("device_map")) or folded.is_folded(like)
    if needs_plugin and checkpoint.layout == Native.name:
        # Here transformers knows the packed sizes, offloaded weights stay in their files, and the
        # model is folded before it is filled.
        model, report = _load_with_report(type(like), checkpoint.source.folder, options)
        _check_whole(checkpoint.title, report)
        for path, module in () if activations else list(model.named_modules()):
            if isinstance(module, inputs.InputQuantizer):
                layer, _, child = path.rpartition(".")
                delattr(model.get_submodule(layer), child)
        return model
    if isinstance(places := options.get("device_map"), Mapping) and "disk" in places.values():
        raise ValueError(
            f"from_pretrained: device_map has 'disk', but the layout {checkpoint.layout} "
            "cannot stay there: rewrite it with `fewbits quantize IN OUT --layout fewbits`"
        )
    model = built(like, checkpoint, **options)
    settings_for(model, checkpoint, activations).apply(model)
    model.name_or_path = model.config.name_or_path = os.fspath(name)
    with contextlib.suppress(OSError):
        generation = require("transformers", "from_pretrained", "models").GenerationConfig
        model.generation_config = generation.from_pretrained(checkpoint.source.folder)
    return model


def _config_of(
    weights: Schemes | None,
    activations: Schemes | bool | None,
    skip: Patterns | None,
    options: Mapping[str, object],
) -> FewbitsConfig | None:
    """Returns the config that these arguments of `from_pretrained` stand for, if any."""
    schemes = None if isinstance(activations, bool) else activations
    given = options.get("quantization_config")
    if given is None:
        is_asked = any(each is not None for each in (weights, schemes, skip))
        return FewbitsConfig(weights, schemes, skip) if is_asked else None
    if weights is not None or activations is not True or skip is not None:
        raise TypeError(
            "from_pretrained: give quantization_config, or weights, activations and skip, not both"
        )
    if isinstance(given, Mapping):
        return FewbitsConfig.from_dict(given)
    if not isinstance(given, FewbitsConfig):
        raise TypeError(
            "from_pretrained: quantization_config must be a FewbitsConfig, not "
            f"{type(given).__name__}"
        )
    return given


def _quantized_on_load(name: str | os.PathLike[str], options: dict[str, Any]) -> "PreTrainedModel":
    """Leaves the files to transformers, which also finds those of `torch.save`."""
    path = on_this_disk(name)
    if path is not None and not path.is_dir():
        if path.name not in (SINGLE_FILE, INDEX_FILE):
            raise ValueError(f"from_pretrained: name is the file {str(path)!r}: name its folder")
        path = path.parent
    where = os.fspath(path or name)
    transformers = require("transformers", "from_pretrained", "models")
    if "config" in options:
        raise TypeError("from_pretrained: config comes from the checkpoint, and cannot be given")
    finding = {key: options[key] for key in _FINDING_FILES if key in options}
    config = transformers.AutoConfig.from_pretrained(where, trust_remote_code=False, **finding)
    if (found := _class_of(config)) is None:
        raise _no_class(config, where)
    model, report = _load_with_report(found, where, options | {"ignore_mismatched_sizes": True})
    _check_whole(repr(where), report)
    return model


def _may_use_the_disk(device_map: object) -> bool:
    if isinstance(device_map, Mapping):
        return "disk" in device_map.values()
    return device_map in ("auto", "balanced", "balanced_low_0", "sequential", "disk")


def empty_like(checkpoint: Checkpoint) -> "PreTrainedModel":
    """Returns the model of `empty_model`, without the norms that the checkpoint has folded."""
    model = empty_model(checkpoint.source)
    folded.fold_like(model, checkpoint, names.names_in_model(model, checkpoint))
    return model


def empty_model(source: Source) -> "PreTrainedModel":
    """Returns the checkpoint's model on the meta device.

    Its class must come with transformers, since no code from a checkpoint is ever run.
    """
    if source.folder is None or not source.config:
        where = str(source.folder or source.files[0])
        raise ValueError(f"{where!r} has no {CONFIG_FILE} to say what model it is")
    transformers = require("transformers", "running a model", "models")
    try:
        config = transformers.AutoConfig.from_pretrained(source.folder, trust_remote_code=False)
        # A config may give other readers another dtype than the model's.
        config.dtype = getattr(torch, str(source.config.get("dtype")), config.dtype)
        if (found := _class_of(config)) is not None:
            with torch.device("meta"):
                return found(_without_quantization(config))
    except Exception as error:
        raise ValueError(
            f"transformers cannot build a model from the {CONFIG_FILE} in {str(source.folder)!r}: "
            f"{type(error).__name__}: {first_line(error)}"
        ) from error
    raise _no_class(config, str(source.folder))


def _class_of(config: "PreTrainedConfig") -> "type[PreTrainedModel] | None":
    transformers = require("transformers", "running a model", "models")
    for name in config.architectures or ():
        found = getattr(transformers, str(name), None)
        if isinstance(found, type) and issubclass(found, transformers.PreTrainedModel):
            return found
    return None


def _no_class(config: "PreTrainedConfig", where: str) -> ValueError:
    return ValueError(
        f"{where!r} names the architectures {config.architectures}, and transformers has none of "
        "them"
    )


def _without_quantization(config: "PreTrainedConfig") -> "PreTrainedConfig":
    config = copy.deepcopy(config)
    for part in (config, config.get_text_config()):
        vars(part).pop("quantization_config", None)
    return config


def loaded(
    like: "PreTrainedModel", checkpoint: Checkpoint, **options: Any
) -> tuple["PreTrainedModel", LoadingReport]:
    """Returns a model with the class and config of `like`, and transformers' report on it.

    transformers renames, stacks and ties the packed tensors as it would floats.
    """
    kept = unapplied.among(checkpoint, like)
    weights = [k for k in checkpoint if k not in kept and not k.endswith(inputs.STATE_SUFFIX)]
    given = {
        "config": _without_quantization(like.config),
        "state_dict": {name: _stackable(name, checkpoint[name]) for name in weights},
    }
    for name in sorted(given.keys() & options.keys()):
        raise TypeError(f"from_pretrained: {name} comes from the checkpoint, and cannot be given")
    # transformers' own error for a wrong shape would only point to a log.
    options = options | given | {"ignore_mismatched_sizes": True}
    model, report = _load_with_report(type(like), None, options)
    unapplied.keep(model, kept)
    return model, report


def _load_with_report(
    kind: "type[PreTrainedModel]", folder: Path | str | None, options: Mapping[str, object]
) -> tuple["PreTrainedModel", LoadingReport]:
    # transformers' annotation does not say that this keyword changes the result.
    load: Callable[..., Any] = kind.from_pretrained
    return load(folder, output_loading_info=True, **options)


def built(like: "PreTrainedModel", checkpoint: Checkpoint, **options: Any) -> "PreTrainedModel":
    """Returns the model of `loaded` once it is known to be whole. It has no settings yet."""
    model, report = loaded(like, checkpoint, **options)
    _check_whole(checkpoint.title, report)
    return model


def _check_whole(title: str, report: LoadingReport) -> None:
    for name, found, wanted in sorted(report["mismatched_keys"]):
        raise ValueError(
            f"{name!r} has the shape {list(found)} in {title}, but its config needs {list(wanted)}"
        )
    if missing := sorted(report["missing_keys"]):
        raise ValueError(f"{title} lacks {len(missing)} weights, such as {missing[0]!r}")


def settings_for(
    model: nn.Module, checkpoint: Checkpoint, activations: bool = True, unused: Collection[str] = ()
) -> Settings:
    """Returns the checkpoint's settings under the model's names, but for its `unused` weights."""
    stored = Settings.of(checkpoint)
    stored = stored.renamed({name: name for name in stored.names if name not in unused})
    stored = stored if activations else stored._replace(inputs={})
    own_names = names.names_in_model(model, stored.names)
    homeless = stored.renamed(own_names).without_a_place(model)
    own_names = {name: own for name, own in own_names.items() if own not in homeless}
    if lost := [name for name in stored.simulated if name not in own_names]:
        raise ValueError(
            f"{checkpoint.title} simulates {lost[0]!r}, which this model has in another form or "
            "not at all: load it with the class that saved it"
        )
    if lost := [name for name in stored.inputs if name not in own_names]:
        warnings.warn(
            f"the inputs of {len(lost)} layers, such as {lost[0]!r}, stay floats: transformers "
            "stacks or fuses those layers",
            stacklevel=3,
        )
    return stored.renamed(own_names)


def _stackable(name: str, q: torch.Tensor) -> torch.Tensor:
    """Returns a weight in a form that transformers can stack, with the same values.

    A stacked expert cannot keep one scale for its whole matrix, so that scale is folded into the
    scales of its rows or blocks.
    """
    is_expert = _ONE_EXPERT.search(name)
    return without_shared_levels(q) if is_expert and isinstance(q, QuantizedTensor) else q
