"""Lets transformers' own `save_pretrained` and `from_pretrained` handle our layout.

transformers loads the plain tensors, and each quantized weight's small stand-in. The weights then
take the stand-ins' places.
"""

import re
from pathlib import Path
from typing import Any

import torch
from transformers.quantizers import HfQuantizer, auto
from transformers.utils.quantization_config import QuantizationConfigMixin

from ..._quant.packing import Buffers
from ..._tensor import QuantizedTensor
from ..._tensor.operations import grouped_mm
from ..._tensor.tensor import OPERATORS
from .._conversion import inputs
from .._conversion.weights import weights_of
from . import pretrained
from .layouts import native
from .loading import settle
from .reading import Checkpoint
from .source import Source
from .writing import grouped

_NOT_PARAMETERS = rf"\.({'|'.join(Buffers._fields)}|{re.escape(inputs.STATE_SUFFIX)})$"


class Config(QuantizationConfigMixin):
    def __init__(self, version: int = native.CONFIG_VERSION, **_: object) -> None:
        self.quant_method = native.Native.name  # type: ignore[assignment]
        self.version = version


class Quantizer(HfQuantizer):
    # So that transformers does not ask it to quantize floats.
    requires_calibration = True
    is_trainable = True
    is_compileable = True

    def is_serializable(self, *_: object, **__: object) -> bool:
        return True

    def get_state_dict_and_metadata(self, model: Any, *_: object, **__: object) -> Any:
        model.config.quantization_config = self.quantization_config
        # Or it would cut the packed buffers up as the original checkpoint had its floats.
        model._weight_conversions = []
        layout, entries = native.Native(has_config=True), dict[str, torch.Tensor]()
        for (first, *others), get in grouped(model.state_dict()):
            if isinstance(tensor := get(), QuantizedTensor):
                entries |= layout.store(first, tensor)
                for name in others:
                    layout.tie(name, first)
            else:
                entries |= dict.fromkeys((first, *others), tensor)
        return entries, layout.metadata()

    def _process_model_before_weight_loading(self, model: Any, **options: Any) -> Any:
        if "disk" in (options.get("device_map") or {}).values():
            raise ValueError("fewbits cannot offload packed weights to the disk")
        files = [Path(file) for file in options["checkpoint_files"] or ()]
        config = {"quantization_config": self.quantization_config.to_dict()}
        self._checkpoint = Checkpoint(Source(files, files[0].parent, config, {}))
        self._outlines = {
            name: item.outline
            for name, item in self._checkpoint.unread.items()
            if isinstance(item.outline, QuantizedTensor)
        }
        self._names = pretrained.own_names(model, self._outlines)
        self._own_names = set(self._names.values())
        for name, own in self._names.items():
            if (shape := self._outlines[name].shape) != (wanted := model.get_parameter(own).shape):
                raise ValueError(f"{name!r} has the shape {list(shape)}, not {list(wanted)}")
            # Its parent might work out first values from the stand-in's shape.
            parent = model.get_submodule(own.rpartition(".")[0].rpartition(".")[0])
            if not parent._parameters and not parent._buffers:
                parent._is_hf_initialized = True
        self._dtypes = {k: p.dtype for k, p in model.named_parameters(remove_duplicate=False)}
        ignored = model._keys_to_ignore_on_load_unexpected or ()
        model._keys_to_ignore_on_load_unexpected = {*ignored, _NOT_PARAMETERS}
        return model

    def param_needs_quantization(self, model: Any, param_name: str, **_: object) -> bool:
        """Whether it may be a stand-in, whose shape is then not checked."""
        return param_name in self._own_names or len(self._names) < len(self._outlines)

    def _process_model_after_weight_loading(self, model: Any, **_: object) -> Any:
        checkpoint = self._checkpoint
        stand_ins = [w for w in weights_of(model) if w.tensor.dtype == torch.uint8]
        if all(any(s.label.name in self._own_names for s in w.sites) for w in stand_ins):
            packed = {own: checkpoint[name] for name, own in self._names.items()}
            states = {k: checkpoint[k] for k in checkpoint if k.endswith(inputs.STATE_SUFFIX)}
        else:
            # transformers renamed or stacked them, and only it knows how.
            packed = pretrained.built(model, checkpoint, True).state_dict()
            states = {k: v for k, v in packed.items() if k.endswith(inputs.STATE_SUFFIX)}
        for weight in stand_ins:
            name = next(site.label.name for site in weight.sites if site.label.name in packed)
            q, place = packed.pop(name), (weight.tensor.device, self._dtypes[name])
            weight.replace(q.to(*place))
        pretrained.attach_inputs(model, states, {})
        # With this set, transformers refuses .half() and .float(), which packed weights can do.
        model.is_quantized = False
        model.hf_quantizer = Quantizer(self.quantization_config)
        settle(model)
        return model


def adopt(model: Any) -> None:
    if getattr(model, "hf_quantizer", None) is None:
        model.hf_quantizer = Quantizer(Config())


auto.AUTO_QUANTIZATION_CONFIG_MAPPING[native.Native.name] = Config
auto.AUTO_QUANTIZER_MAPPING[native.Native.name] = Quantizer
# Where torch has no grouped product for them, experts use this one.
if hasattr(torch.ops.transformers, "grouped_mm_fallback"):
    OPERATORS[torch.ops.transformers.grouped_mm_fallback.default] = grouped_mm
