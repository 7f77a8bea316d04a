"""from_pretrained: a model of transformers from a checkpoint in any layout."""

import contextlib
import copy
import os
import re
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import nn

from ..._arguments import flag
from ..._quant.operators import with_scales
from ..._quant.packing import packing_of
from ..._quant.recipe import Given
from ..._schemes import changed
from ..._tensor import QuantizedTensor
from .._conversion import inputs
from .._conversion.weights import weights_of
from .._extras import first_line, require
from .loading import attach_input, settle
from .reading import Checkpoint
from .source import CONFIG_FILE, Source, locate

_ONE_EXPERT = re.compile(r"\.experts\.\d+\.")


def from_pretrained(
    name: str | os.PathLike[str], *, activations: bool = True, **options: Any
) -> Any:
    """A model of transformers, with its weights packed as the checkpoint has them.

    Args:
        name: a model's folder, or its name on the Hugging Face Hub, in any layout that
            `read_checkpoint` knows.
        activations: False leaves the layers' inputs as floats, whatever the checkpoint asks.
        options: for the class's own `from_pretrained`, such as `dtype`.
    """
    activations = flag(activations, "from_pretrained: activations")
    checkpoint = Checkpoint(locate(name))
    model = built(empty_model(checkpoint.source), checkpoint, activations, **options)
    model.name_or_path = model.config.name_or_path = os.fspath(name)
    with contextlib.suppress(OSError):
        generation = require("transformers", "from_pretrained", "models").GenerationConfig
        model.generation_config = generation.from_pretrained(checkpoint.source.folder)
    return model


def empty_model(source: Source) -> Any:
    """On the meta device. Its class comes with transformers: no code of a checkpoint's is run."""
    if source.folder is None or not source.config:
        where = str(source.folder or source.files[0])
        raise ValueError(f"{where!r} has no {CONFIG_FILE} to say what model it is")
    transformers = require("transformers", "running a model", "models")
    try:
        config = transformers.AutoConfig.from_pretrained(source.folder, trust_remote_code=False)
        for name in config.architectures or ():
            found = getattr(transformers, str(name), None)
            if isinstance(found, type) and issubclass(found, transformers.PreTrainedModel):
                with torch.device("meta"):
                    return found(_without_quantization(config))
    except Exception as error:
        raise ValueError(
            f"transformers cannot build a model from the {CONFIG_FILE} in {str(source.folder)!r}: "
            f"{type(error).__name__}: {first_line(error)}"
        ) from error
    raise ValueError(
        f"{str(source.folder)!r} names the architectures {config.architectures}, and transformers "
        "has none of them"
    )


def _without_quantization(config: Any) -> Any:
    config = copy.deepcopy(config)
    for part in (config, config.get_text_config()):
        vars(part).pop("quantization_config", None)
    return config


def built(like: Any, checkpoint: Checkpoint, activations: bool, **options: Any) -> Any:
    """A model with the class and config of `like`. transformers renames, stacks and ties the
    tensors, as it would floats."""
    tensors = {name: _stackable(name, checkpoint[name]) for name in checkpoint}
    states = {name: tensors.pop(name) for name in checkpoint if name.endswith(inputs.STATE_SUFFIX)}
    model, report = type(like).from_pretrained(
        None,
        config=_without_quantization(like.config),
        state_dict=dict(tensors),
        output_loading_info=True,
        # Its own error would point to a log.
        **options | {"ignore_mismatched_sizes": True},
    )
    for name, found, wanted in sorted(report["mismatched_keys"]):
        raise ValueError(
            f"{name!r} has the shape {list(found)} in {checkpoint.title}, but its config needs "
            f"{list(wanted)}"
        )
    if missing := sorted(report["missing_keys"]):
        raise ValueError(f"{checkpoint.title} lacks {len(missing)} weights, such as {missing[0]!r}")
    if activations:
        attach_inputs(model, states, tensors)
    settle(model)
    return model


def own_names(model: Any, names: Iterable[str]) -> dict[str, str]:
    """The model's name for each of a checkpoint's that differs by the base's prefix at most."""
    own = {name for name, _ in model.named_parameters(remove_duplicate=False)}
    prefix = f"{model.base_model_prefix}."
    return {
        name: found
        for name in names
        for found in (name.removeprefix(prefix), prefix + name, name)
        if found in own
    }


def attach_inputs(
    model: nn.Module, states: Mapping[str, torch.Tensor], tensors: Mapping[str, torch.Tensor]
) -> None:
    states = {name.removesuffix(inputs.STATE_SUFFIX) + "weight": s for name, s in states.items()}
    sites = [site for weight in weights_of(model) for site in weight.sites]
    by_name = {site.label.name: site for site in sites}
    by_address = {site.tensor.data_ptr(): site for site in sites}
    names, lost = own_names(model, states), []
    for name, state in states.items():
        site = by_name.get(names.get(name, ""))
        if site is None and name in tensors:
            site = by_address.get(tensors[name].data_ptr())
        if site is not None and site.shows_its_input:
            attach_input(site.holder, state)
        else:
            lost.append(name)
    if lost:
        warnings.warn(
            f"the inputs of {len(lost)} layers, such as {lost[0]!r}, stay floats: transformers "
            "stacks or fuses those layers",
            stacklevel=4,
        )


def _stackable(name: str, q: torch.Tensor) -> torch.Tensor:
    """An expert that transformers will stack cannot keep a scale that spans it, so that is worked
    into the scales of its rows or blocks. No value changes."""
    if not isinstance(q, QuantizedTensor) or q.scale is None or not _ONE_EXPERT.search(name):
        return q
    scheme, scale, zero_point = q.scheme, q.scale, q.zero_point
    if q.global_scale is not None:
        scale = scale.float() * q.global_scale
        scheme = changed(scheme, scale_format="f32", global_scale=False, rule=None)
    if scheme.block == "tensor":
        scheme = changed(scheme, block="row")
    if scheme == q.scheme:
        return q
    packing = packing_of(scheme, q.shape, q._packing.order, q._packing.float_zero_points)
    return QuantizedTensor(
        packing, with_scales(packing, q._codes, Given(scale, zero_point)), q.dtype
    )
