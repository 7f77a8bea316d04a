"""Wraps the methods of transformers' models that would lose or miscount a converted layer.

transformers has no extension point for a model that is converted after it was loaded. For a model
with no converted layer, each wrapper does just what the method did.
"""

import contextlib
import functools
import inspect
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedConfig
from transformers.modeling_utils import PreTrainedModel

from ..._tensor import QuantizedTensor
from .._checkpoints.folded import is_folded
from .._conversion import installing, old_pickles, simulation
from .._conversion.convert import convert
from .._dequantize import dequantize, has_our_quantizer, is_quantized
from .._layers import inputs
from .._layers.training import make_trainable
from .._layers.training_weights import follow_reads
from .._training.layers import TrainingLayer
from .transformers_plugin import Config, Quantizer

_save_pretrained = PreTrainedModel.save_pretrained
_memory_footprint = PreTrainedModel.get_memory_footprint
_resize = PreTrainedModel.resize_token_embeddings
_dequantize = PreTrainedModel.dequantize


@functools.wraps(_save_pretrained)
def _save_converted(model: PreTrainedModel, *args: Any, **kwargs: Any) -> None:
    """Saves in our layout if any layer is converted or folded, however that was done."""
    old_pickles.migrate(model)
    quantizer = getattr(model, "hf_quantizer", None)
    is_ours = isinstance(quantizer, Quantizer) or any(map(installing.is_converted, model.modules()))
    is_ours = is_ours or is_folded(model)
    # With peft's adapters loaded, transformers saves only those.
    if not is_ours or getattr(model, "_hf_peft_config_loaded", False):
        return _save_pretrained(model, *args, **kwargs)
    if quantizer is not None and not isinstance(quantizer, Quantizer):
        raise ValueError(
            f"save_pretrained: the model has layers of fewbits and of {type(quantizer).__name__}, "
            "and no checkpoint can hold both"
        )
    quantizer = Quantizer(Config())
    given = inspect.signature(_save_pretrained).bind(model, *args, **kwargs).arguments
    quantizer.given_state = given.get("state_dict")
    # The last two would cut packed buffers up, and drop entries that our metadata lists.
    changes = {
        "hf_quantizer": quantizer,
        "_weight_conversions": [],
        "_keys_to_ignore_on_save": None,
    }
    with _changed(model, changes), _changed(model.config, {"quantization_config": Config()}):
        return _save_pretrained(model, *args, **kwargs)


@contextlib.contextmanager
def _changed(
    owner: PreTrainedModel | PreTrainedConfig, changes: Mapping[str, object]
) -> Iterator[None]:
    """Sets some attributes for the length of a `with` block."""
    before = {name: vars(owner)[name] for name in changes if name in vars(owner)}
    vars(owner).update(changes)
    try:
        yield
    finally:
        for name in changes:
            del vars(owner)[name]
        vars(owner).update(before)


@functools.wraps(_memory_footprint)
def _packed_footprint(model: PreTrainedModel, *args: Any, **kwargs: Any) -> int:
    """Counts each packed weight by the bytes that it really takes."""
    packed = [p for p in model.parameters() if isinstance(p, QuantizedTensor)]
    saved = sum(p.numel() * p.element_size() - p.nbytes for p in packed)
    return int(_memory_footprint(model, *args, **kwargs) - saved)


@functools.wraps(_resize)
def _resize_converted(model: PreTrainedModel, *args: Any, **kwargs: Any) -> nn.Embedding:
    """Converts the new float head that transformers makes, as the old head was converted."""
    old = model.get_output_embeddings()
    embeddings = _resize(model, *args, **kwargs)
    new = model.get_output_embeddings()
    if isinstance(old, TrainingLayer) and new is not old and old._settings:
        name = next(name for name, each in model.named_modules() if each is new)
        layer = make_trainable(
            new, name, old._kind_of_product, {"weight": old._settings["weight"].keywords}
        )
        if old._is_read:
            follow_reads(layer)
    if isinstance(old, nn.Module) and new is not old and installing.is_converted(old):
        if isinstance(old.weight, QuantizedTensor):
            convert(new, old.weight.scheme)
        elif scheme := simulation.simulated_schemes(old).get("weight"):
            convert(new, scheme, simulate=True)
        if (quantizer := inputs.quantizer_of(old)) is not None:
            new.add_module(inputs.CHILD, quantizer)
            installing.settle(new)
    return embeddings


@functools.wraps(_dequantize)
def _dequantize_converted(
    model: PreTrainedModel, dtype: torch.dtype | None = None
) -> PreTrainedModel:
    """Serves a model that `convert` has packed too, which has no quantizer of transformers."""
    old_pickles.migrate(model)
    if has_our_quantizer(model) or any(map(is_quantized, model.modules())):
        dequantize(model, dtype)
        if getattr(model, "hf_quantizer", None) is None:
            return model
    return _dequantize(model) if dtype is None else _dequantize(model, dtype)


PreTrainedModel.dequantize = _dequantize_converted  # type: ignore[method-assign]
PreTrainedModel.save_pretrained = _save_converted  # type: ignore[assignment]
PreTrainedModel.get_memory_footprint = _packed_footprint  # type: ignore[assignment]
PreTrainedModel.resize_token_embeddings = _resize_converted  # type: ignore[assignment]
