"""Lets transformers' own `save_pretrained` and `from_pretrained` handle our layout.

transformers loads the plain tensors, and a small stand-in for each packed weight. The weights then
take the stand-ins' places, by name.
"""

import contextlib
import functools
import re
from collections import ChainMap
from collections.abc import Callable, Hashable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn
from transformers.modeling_utils import PreTrainedModel
from transformers.quantizers import HfQuantizer, auto
from transformers.utils.quantization_config import QuantizationConfigMixin

from ..._quant import Buffers
from ..._tensor import INTERCEPTORS, OPERATORS, QuantizedTensor
from ..._torch.products import grouped_mm
from .._checkpoints import folded, names, pretrained, unapplied
from .._checkpoints.layouts import native
from .._checkpoints.load_config import FewbitsConfig
from .._checkpoints.reading import Checkpoint, grouped
from .._checkpoints.source import Source
from .._checkpoints.state import Settings, state_of
from .._conversion.weights import offloading_hook
from .._layers import inputs, products

_NOT_PARAMETERS = rf"(\.({'|'.join(Buffers._fields)})|[._]{re.escape(inputs.STATE_SUFFIX)})$"


class Config(QuantizationConfigMixin):
    """The `quantization_config` of a model in our layout."""

    def __init__(self, version: int = native.CONFIG_VERSION, **_: object) -> None:
        self.quant_method = native.Native.name  # type: ignore[assignment]
        self.version = version

    @classmethod
    def from_dict(cls, config_dict: Mapping[str, object], *args: Any, **kwargs: Any) -> Any:
        """Returns a `FewbitsConfig` for the dict of one, which has the same `quant_method`."""
        if config_dict.keys() & FewbitsConfig.__slots__:
            return FewbitsConfig.from_dict(config_dict, *args, **kwargs)
        return super().from_dict(config_dict, *args, **kwargs)


class _Stored(NamedTuple):
    """A weight that transformers cannot load itself."""

    outline: torch.Tensor
    read: Callable[[], torch.Tensor]
    tie: Hashable


class Quantizer(HfQuantizer):
    """Saves and loads converted models for transformers."""

    # With this, transformers does not ask it to quantize floats.
    requires_calibration = True
    is_trainable = True
    is_compileable = True
    # The caller of save_pretrained may have given this in place of the model's state dict.
    given_state: Mapping[str, torch.Tensor] | None = None

    def is_serializable(self, *_: object, **__: object) -> bool:
        return True

    def get_state_dict_and_metadata(
        self, model: PreTrainedModel, *_: object, **__: object
    ) -> tuple[dict[str, torch.Tensor], dict[str, str]]:
        tensors, simulated = state_of(model, self.given_state)
        layout, entries = native.Native(has_config=True), dict[str, torch.Tensor]()
        for (first, *others), get in grouped(tensors):
            tensor = get()
            if not isinstance(tensor, QuantizedTensor) and first not in simulated:
                entries |= dict.fromkeys((first, *others), tensor)
                continue
            entries |= layout.store(first, tensor)
            if first in simulated:
                layout.simulate(first, simulated[first])
            for name in others:
                layout.tie(name, first)
        return entries, layout.metadata()

    def _process_model_before_weight_loading(
        self, model: PreTrainedModel, **options: Any
    ) -> PreTrainedModel:
        files = [Path(file) for file in options["checkpoint_files"] or ()]
        config = {"quantization_config": self.quantization_config.to_dict()}
        self._checkpoint = checkpoint = Checkpoint(Source(files, files[0].parent, config, {}))
        self._settings = Settings.of(checkpoint)
        folded.fold_like(model, checkpoint, names.names_in_model(model, checkpoint))
        self._floats = dict(model.named_parameters(remove_duplicate=False))
        own_names = names.names_in_model(model, [*checkpoint, *self._settings.names])
        self._own_names = {k: own for k, own in own_names.items() if own in self._floats}
        self._stored = {
            own: _Stored(item.outline, functools.partial(checkpoint.__getitem__, name), item.tie)
            for name, item in checkpoint.unread.items()
            # The second kind is another name of a tensor, which only our metadata lists.
            if isinstance(item.outline, QuantizedTensor) or name not in item.entries
            if (own := self._own_names.get(name))
        }
        self._is_rearranged = self._finds_no_place(model)
        for own, stored in self._stored.items():
            if (shape := stored.outline.shape) != (wanted := self._floats[own].shape):
                raise ValueError(f"{own!r} has the shape {list(shape)}, not {list(wanted)}")
        vars(model)["initialize_weights"] = functools.partial(self._initialize_the_rest, model)
        ignored = model._keys_to_ignore_on_load_unexpected or ()
        # These are loaded, though the files have no entry of their names.
        absent = {rf"^{re.escape(own)}$" for own in self._stored}
        model._keys_to_ignore_on_load_missing = {
            *(model._keys_to_ignore_on_load_missing or ()),
            *absent,
        }
        ours = (_NOT_PARAMETERS, unapplied.PATTERN.pattern)
        model._keys_to_ignore_on_load_unexpected = {*ignored, *ours}
        return model

    def _initialize_the_rest(self, model: PreTrainedModel) -> None:
        """Hides the stand-ins while transformers fills in what no checkpoint holds.

        That code may work out values from a weight's shape, so it sees the empty floats again.
        """
        del model.initialize_weights
        with contextlib.ExitStack() as undo:
            for name, parameter in list(model.named_parameters(remove_duplicate=False)):
                if parameter.dtype == torch.uint8 and name in self._floats:
                    layer, _, attribute = name.rpartition(".")
                    held = model.get_submodule(layer)._parameters
                    undo.callback(held.__setitem__, attribute, parameter)
                    held[attribute] = self._floats[name]
                    vars(self._floats[name])["_is_hf_initialized"] = True
            model.initialize_weights()

    def _finds_no_place(self, model: PreTrainedModel) -> bool:
        """Says whether transformers will make some weights from others, as it stacks experts."""
        items = self._checkpoint.unread
        packed = [k for k, item in items.items() if isinstance(item.outline, QuantizedTensor)]
        tied = model.all_tied_weights_keys
        unfilled = self._floats.keys() - {*self._own_names.values(), *tied, *tied.values()}
        return bool(unfilled and {*packed, *self._settings.names} - self._own_names.keys())

    def param_needs_quantization(
        self, model: PreTrainedModel, param_name: str, **_: object
    ) -> bool:
        """Says whether it may be a stand-in, whose shape is then not checked."""
        return param_name in self._stored or self._is_rearranged

    def param_element_size(
        self, model: PreTrainedModel, param_name: str, param: torch.Tensor
    ) -> float:
        """Returns the bytes of one packed element, by which `device_map="auto"` plans."""
        stored = self._stored.get(param_name)
        if stored is None or not isinstance(stored.outline, QuantizedTensor):
            return param.element_size()
        return stored.outline.nbytes / max(param.numel(), 1)

    def _process_model_after_weight_loading(
        self, model: PreTrainedModel, **_: object
    ) -> PreTrainedModel:
        checkpoint, stored = self._checkpoint, self._stored
        settings = self._settings.renamed(self._own_names)
        if self._is_rearranged:
            # Only transformers knows how, so it builds a twin from the packed weights themselves.
            twin, report = pretrained.loaded(model, checkpoint)
            settings = pretrained.settings_for(twin, checkpoint, unused=report["unexpected_keys"])
            stored = stored | {
                name: _Stored(q, q.detach, id(q))
                for name, q in twin.named_parameters(remove_duplicate=False)
                if isinstance(q, QuantizedTensor)
            }
        self._install(model, stored)
        settings.apply(model)
        unapplied.keep(model, unapplied.among(checkpoint, model))
        mark_as_ours(model, self.quantization_config)
        return model

    def _install(self, model: PreTrainedModel, stored: Mapping[str, _Stored]) -> None:
        """Puts the weights in, tied as the checkpoint has them, since all stand-ins look alike."""
        loaded = dict(model.named_parameters(remove_duplicate=False))
        unread = self._checkpoint.unread
        ties = {own: unread[name].tie for name, own in self._own_names.items() if name in unread}
        by_parameter = {id(loaded[name]): each for name, each in stored.items()}
        own_dtype = model.config.dtype
        kept_wide = model._get_dtype_plan(own_dtype) if isinstance(own_dtype, torch.dtype) else {}
        made = {
            (ties[name], parameter.device, parameter.dtype): parameter
            for name, parameter in loaded.items()
            if ties.get(name) and name not in stored and not parameter.is_meta
        }
        for name, parameter in loaded.items():
            # A name that the checkpoint lacks follows the one that transformers tied it to.
            each = stored.get(name) or (None if name in ties else by_parameter.get(id(parameter)))
            if each is None:
                continue
            wide = (dtype for pattern, dtype in kept_wide.items() if re.search(pattern, name))
            dtype = next(wide, self._floats[name].dtype)
            layer, _, attribute = name.rpartition(".")
            hook = offloading_hook(model.get_submodule(layer))
            device = torch.device("meta") if hook else parameter.device
            if (key := (each.tie, device, dtype)) not in made:
                values = (each.outline if hook else each.read()).to(device, dtype)
                made[key] = nn.Parameter(values, not isinstance(values, QuantizedTensor))
            model.get_submodule(layer)._parameters[attribute] = made[key]
            if hook:
                offloaded = _Offloaded(attribute, each, dtype, _is_on_disk(model, name))
                hook.weights_map = ChainMap(offloaded, hook.weights_map)  # type: ignore[arg-type]
        now = dict(model.named_parameters(remove_duplicate=False))
        for name, source in list(model.all_tied_weights_keys.items()):
            if name in ties and source in ties and now[name] is not now[source]:
                del model.all_tied_weights_keys[name]


def mark_as_ours(model: PreTrainedModel, config: QuantizationConfigMixin) -> None:
    """Replaces what transformers notes on a model that a quantizer has loaded."""
    # With this set, transformers refuses .half() and .float(), which packed weights can do.
    vars(model)["is_quantized"] = False
    # With this, some layers take other steps than they do in a model that `convert` has packed.
    for module in model.modules():
        if isinstance(module, PreTrainedModel):
            vars(module.config).pop("_is_quantized", None)
    vars(model)["hf_quantizer"] = Quantizer(config)


class _Offloaded(Mapping[str, torch.Tensor]):
    """One weight, as accelerate's hook fetches it for each call of its layer."""

    def __init__(self, attribute: str, stored: _Stored, dtype: torch.dtype, on_disk: bool) -> None:
        self._attribute, self._stored, self._dtype = attribute, stored, dtype
        self._held = None if on_disk else stored.read().to(dtype)

    def __getitem__(self, attribute: str) -> torch.Tensor:
        if attribute != self._attribute:
            raise KeyError(attribute)
        return self._stored.read().to(self._dtype) if self._held is None else self._held

    def __iter__(self) -> Iterator[str]:
        return iter([self._attribute])

    def __len__(self) -> int:
        return 1


def _is_on_disk(model: PreTrainedModel, name: str) -> bool:
    places = getattr(model, "hf_device_map", {}).items()
    return any(at == "disk" and f"{name}.".startswith(part and f"{part}.") for part, at in places)


auto.AUTO_QUANTIZATION_CONFIG_MAPPING[native.Native.name] = Config
auto.AUTO_QUANTIZER_MAPPING[native.Native.name] = Quantizer
# Where torch has no grouped product for them, experts use this one.
if hasattr(torch.ops.transformers, "grouped_mm_fallback"):
    _fallback = torch.ops.transformers.grouped_mm_fallback
    OPERATORS[_fallback.default] = grouped_mm
    for _form in (_fallback, _fallback.default):
        products.PRODUCTS[_form] = products.Product(("input", "weight"))
        INTERCEPTORS[_form] = INTERCEPTORS[torch.mm]
