"""Lets transformers' own `from_pretrained` take a `FewbitsConfig`.

transformers renames, merges and casts the floats as it always does, and hands over each result.
Its quantizers have no say in how files are read, and no step between tying and placing, so three of
its functions are wrapped. Without a `FewbitsConfig`, each wrapper does just what the function did.
"""

import functools
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch
from transformers import PreTrainedConfig, modeling_utils
from transformers.core_model_loading import ConversionOps
from transformers.integrations.accelerate import get_device
from transformers.modeling_utils import LoadStateDictConfig, PreTrainedModel
from transformers.quantizers import HfQuantizer

from .._checkpoints.arrivals import Arrivals
from .._checkpoints.load_config import FewbitsConfig, quantized_already
from .transformers_files import check_floats, unread_floats
from .transformers_plugin import Config, mark_as_ours

if TYPE_CHECKING:
    from transformers.utils.loading_report import LoadStateDictInfo

_get_quantizer = modeling_utils.get_hf_quantizer
_load = PreTrainedModel._load_pretrained_model
_finalize = PreTrainedModel._finalize_model_loading


class _Stop(BaseException):
    """Carries its cause past transformers, which would only log an `Exception` and go on."""


class _Pack(ConversionOps):
    """The last of the operations that transformers applies to a tensor."""

    def __init__(self, arrivals: Arrivals) -> None:
        self._arrivals = arrivals
        self.taken: set[str] = set()

    def convert(  # type: ignore[override]
        self, input_dict: Mapping[str, torch.Tensor | list[torch.Tensor]], **_: object
    ) -> dict[str, torch.Tensor]:
        tensors = {k: v[0] if isinstance(v, list) else v for k, v in input_dict.items()}
        try:
            self.taken |= {name for name, x in tensors.items() if self._arrivals.take(name, x)}
        except Exception as error:
            raise _Stop from error
        return {name: tensor for name, tensor in tensors.items() if name not in self.taken}


class _Packer(HfQuantizer):
    """Quantizes a checkpoint of floats, for the length of one load."""

    is_trainable = True

    def __init__(self, config: FewbitsConfig) -> None:
        super().__init__(Config(), pre_quantized=False)
        self._config = config
        # The adapters of peft are loaded afterwards, with the same quantizer.
        self.is_loading = True

    def is_serializable(self, *_: object, **__: object) -> bool:
        return True

    def validate_environment(self, *_: object, device_map: object = None, **__: object) -> None:
        if isinstance(device_map, Mapping) and "disk" in device_map.values():
            raise ValueError(
                "from_pretrained: device_map puts weights on the 'disk', where only their floats "
                "are: run `fewbits quantize IN OUT`, and load OUT with that device_map"
            )

    def _process_model_before_weight_loading(
        self, model: PreTrainedModel, **_: object
    ) -> PreTrainedModel:
        self._empty = dict(model.named_parameters(remove_duplicate=False))
        # transformers is building the model, with the meta device as the default.
        with torch.device("cpu"):
            self._arrivals = Arrivals(model, self._config)
        self._pack = _Pack(self._arrivals)
        return model

    def param_needs_quantization(
        self, model: PreTrainedModel, param_name: str, **_: object
    ) -> bool:
        """Asks to see every matrix, since one that is skipped may be split from one that is not.

        transformers would round a parameter that has a dtype of its own to the model's.
        """
        empty = self._empty.get(param_name)
        return empty is not None and empty.dim() > 1 and empty.dtype == model.config.dtype

    def param_element_size(
        self, model: PreTrainedModel, param_name: str, param: torch.Tensor
    ) -> float:
        """Returns the bytes of one packed element, by which `device_map="auto"` plans."""
        if self.is_loading and param_name in self._arrivals.sizes:
            return self._arrivals.sizes[param_name] / max(param.numel(), 1)
        return param.element_size()

    def get_quantize_ops(self) -> ConversionOps:
        return self._pack

    def report(self, model: PreTrainedModel, info: "LoadStateDictInfo") -> None:
        """Notes what was packed, and the wrong shapes, which transformers leaves to a quantizer."""
        info.missing_keys -= self._pack.taken
        for name in self._pack.taken:
            vars(model.get_parameter(name))["_is_hf_initialized"] = True
        for name, parameter in list(model.named_parameters(remove_duplicate=False)):
            if parameter.shape != (empty := self._empty.get(name, parameter)).shape:
                info.mismatched_keys.add((name, parameter.shape, empty.shape))  # type: ignore[arg-type]
                layer, _, attribute = name.rpartition(".")
                setattr(model.get_submodule(layer), attribute, empty)

    def finish(self, device_map: dict[str, object] | None) -> None:
        """Converts the model, which transformers has filled and tied but not yet placed."""
        self._empty, self.is_loading = {}, False
        self._arrivals.finish(functools.partial(get_device, device_map or {"": "cpu"}))

    def _process_model_after_weight_loading(
        self, model: PreTrainedModel, **_: object
    ) -> PreTrainedModel:
        mark_as_ours(model, self.quantization_config)
        return model


def _asked_for(quantization_config: object) -> FewbitsConfig | None:
    found = quantization_config
    if isinstance(found, dict) and found.get("quant_method") == FewbitsConfig.quant_method:
        found = Config.from_dict(found)
    return found if isinstance(found, FewbitsConfig) else None


@functools.wraps(_get_quantizer)
def _get_packer(
    config: PreTrainedConfig, quantization_config: object, device_map: object, *args: Any, **kw: Any
) -> tuple[HfQuantizer | None, PreTrainedConfig, object]:
    """Refuses a quantized checkpoint, even of a method that transformers would pass over."""
    stored = getattr(config, "quantization_config", None) or getattr(
        config.get_text_config(decoder=True), "quantization_config", None
    )
    if quantization_config is None and (asked := _asked_for(stored)):
        stored = None
    elif (asked := _asked_for(quantization_config)) is None:
        return _get_quantizer(config, quantization_config, device_map, *args, **kw)
    if kw.get("gguf_file") is not None:
        raise quantized_already(repr(kw["gguf_file"]), "it is a gguf_file")
    if stored is not None:
        method = (stored if isinstance(stored, dict) else stored.to_dict()).get("quant_method")
        title = repr(config.name_or_path) if config.name_or_path else "the checkpoint"
        raise quantized_already(title, f"its config has the quant_method {method!r}")
    packer = _Packer(asked)
    packer.validate_environment(device_map=device_map)
    return packer, config, device_map


def _packer_of(load_config: LoadStateDictConfig) -> _Packer | None:
    found = load_config.hf_quantizer
    return found if isinstance(found, _Packer) and found.is_loading else None


@functools.wraps(_load)
def _load_and_pack(
    model: PreTrainedModel,
    state_dict: dict[str, Any] | None,
    checkpoint_files: list[str] | None,
    load_config: LoadStateDictConfig,
    *args: Any,
    **kwargs: Any,
) -> tuple["LoadStateDictInfo", dict[str, object]]:
    """Reads one tensor at a time."""
    if (packer := _packer_of(load_config)) is None:
        return _load(model, state_dict, checkpoint_files, load_config, *args, **kwargs)
    if load_config.device_mesh is not None:
        raise ValueError(
            "from_pretrained: a FewbitsConfig cannot pack weights that distributed_config or "
            "tp_plan shards: load the model whole, and then shard it"
        )
    if state_dict is not None:
        check_floats(state_dict, "state_dict")
    elif checkpoint_files:
        state_dict = unread_floats(checkpoint_files, load_config.weights_only)
    try:
        info, offloaded = _load(model, state_dict, checkpoint_files, load_config, *args, **kwargs)
    except _Stop as stop:
        assert stop.__cause__ is not None
        raise stop.__cause__ from None
    packer.report(model, info)
    return info, offloaded


@functools.wraps(_finalize)
def _finalize_and_convert(
    model: PreTrainedModel, load_config: LoadStateDictConfig, *args: Any, **kwargs: Any
) -> "LoadStateDictInfo":
    """Converts the model before accelerate places it."""
    info = _finalize(model, load_config, *args, **kwargs)
    if (packer := _packer_of(load_config)) is not None:
        packer.finish(load_config.device_map)
    return info


modeling_utils.get_hf_quantizer = _get_packer
PreTrainedModel._load_pretrained_model = staticmethod(_load_and_pack)  # type: ignore[method-assign]
PreTrainedModel._finalize_model_loading = staticmethod(_finalize_and_convert)  # type: ignore[method-assign]
