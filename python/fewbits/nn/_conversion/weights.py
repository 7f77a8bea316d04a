"""Finds a model's weights: where each is held, of what kind it is, and which are tied."""

import collections
import dataclasses
import re
from collections.abc import Hashable, Iterator
from typing import TYPE_CHECKING, TypeGuard

import torch
from torch import nn

from ..._runtime import FLOAT_DTYPES
from ..._tensor import QuantizedTensor, is_dtensor
from .._layers.converted import ConvertedLayer
from .._layers.experts import interface
from .._layers.inputs import InputQuantizer, quantizer_of
from .._layers.kinds import Kind
from .._layers.weight_tensor import WeightTensor
from .._training.gathered import GatheredWeight
from .._training.layers import TrainingLayer
from .._training.settings import Settings
from .patterns import Label, layer_name
from .weight_norms import WeightNorm, weight_norms_of

if TYPE_CHECKING:
    from accelerate.hooks import AlignDevicesHook
    from transformers import PreTrainedModel

_OWN_TYPES = (torch.Tensor, nn.Parameter, QuantizedTensor, WeightTensor)
_ADAPTER = re.compile(r"(^|[._])lora([._]|$)", re.IGNORECASE)
_IS_ADAPTER = "an adapter, which stays trainable"
IS_SHARDED = (
    "sharded: convert the model before you shard it, or load its full state dict into a new one"
)
CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
TRANSPOSED_CONVOLUTIONS = (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
_ATTENTION_WEIGHTS = ("in_proj_weight", "q_proj_weight", "k_proj_weight", "v_proj_weight")
# These classes stack their experts as (experts, inputs, outputs), and do not say so.
_TRANSPOSED_EXPERTS = ("Llama4TextExperts", "GptOssExperts", "Qwen3VLMoeTextExperts")


@dataclasses.dataclass
class Site:
    """One place where a model holds a parameter. A tied parameter has several."""

    label: Label
    holder: nn.Module
    attribute: str
    # MultiheadAttention multiplies by its weights, and by that of its out_proj, in one function.
    is_in_attention: bool
    kind: Kind | None
    obstacle: str | None
    # This computes the weight, until it is folded. The other says why it cannot be.
    norm: WeightNorm | None = None
    norm_obstacle: str | None = None

    @property
    def name(self) -> str:
        return layer_name(self.label.name)

    @property
    def tensor(self) -> torch.Tensor:
        """Returns the parameter. Under a weight norm that is the direction, of the same shape."""
        if self.norm is not None and self.attribute not in self.holder._parameters:
            return self.norm.direction
        parameter = self.holder._parameters[self.attribute]
        assert parameter is not None
        return parameter

    @property
    def shows_its_input(self) -> bool:
        """Says whether what the weight multiplies can be quantized and calibrated."""
        if self.kind is not None and self.kind.is_stacked:
            return _is_of_the_interface(self.holder, self.attribute)
        return not self.is_in_attention and self.kind is not None and self.kind.takes_an_input

    @property
    def training_settings(self) -> Settings | None:
        layer = self.holder
        return layer._settings.get(self.attribute) if isinstance(layer, TrainingLayer) else None

    @property
    def quantizer(self) -> InputQuantizer | None:
        """Returns what quantizes the weight's input, if anything does."""
        return quantizer_of(self.holder, self.attribute) if self.shows_its_input else None


@dataclasses.dataclass
class Weight:
    """One piece of memory, under all its names."""

    sites: list[Site]

    @property
    def name(self) -> str:
        return self.sites[0].name

    @property
    def tensor(self) -> torch.Tensor:
        return self.sites[0].tensor

    @property
    def kind(self) -> Kind | None:
        return self.sites[0].kind

    @property
    def obstacle(self) -> str | None:
        """Returns why the weight cannot be converted, or None if it can."""
        for site in self.sites:
            if site.obstacle:
                is_first = site is self.sites[0]
                return site.obstacle if is_first else f"tied to {site.name}: {site.obstacle}"
        return None

    def lies_like_the_first(self, site: Site) -> bool:
        """Says whether a site holds the tensor as the first one does, and not its transpose."""
        return _sizes_and_strides(site.tensor) == _sizes_and_strides(self.tensor)

    def replace(self, tensor: torch.Tensor, requires_grad: bool = False) -> None:
        """Puts a new parameter in every site, so that they stay tied."""
        new = nn.Parameter(tensor, requires_grad)
        are_alike = [self.lies_like_the_first(site) for site in self.sites]
        for site, is_alike in zip(self.sites, are_alike, strict=True):
            own = new if is_alike else nn.Parameter(new.detach().t(), requires_grad)
            site.holder._parameters[site.attribute] = own


def weights_of(model: nn.Module, through_norms: bool = False) -> list[Weight]:
    """Returns every parameter once, in the model's order.

    Args:
        through_norms: gives the weight that each weight norm computes, in place of its two parts.
    """
    found: dict[Hashable, Weight] = {}
    sites = list(_sites(model, "", (), False, None, through_norms))
    for site in _without_parts(sites) if through_norms else sites:
        found.setdefault(memory_of(site.tensor), Weight([])).sites.append(site)
    return list(found.values())


def is_of_transformers(module: nn.Module) -> "TypeGuard[PreTrainedModel]":
    """Says whether it is a model of transformers, without the slow import of that package."""
    return any(base.__name__ == "PreTrainedModel" for base in type(module).__mro__)


def memory_of(tensor: torch.Tensor) -> Hashable:
    """Returns a key that is equal for tied tensors, and for a matrix and its transpose."""
    is_plain = type(tensor) in _OWN_TYPES
    if not is_plain or tensor.layout != torch.strided or not tensor.data_ptr():
        return id(tensor)
    steps = sorted(_sizes_and_strides(tensor)) if tensor.dim() == 2 else _sizes_and_strides(tensor)
    return tensor.device, tensor.data_ptr(), tensor.dtype, *steps


def bytes_of(model: nn.Module) -> int:
    """Returns the size of the model's parameters and buffers. Tied ones count once."""
    tensors = (*model.parameters(), *model.buffers())
    dense = (t for t in tensors if not nn.parameter.is_lazy(t) and t.layout == torch.strided)
    return sum({memory_of(tensor): tensor.nbytes for tensor in dense}.values())


def _without_parts(sites: list[Site]) -> list[Site]:
    """Leaves out the parts of weight norms, and notes the norms that share a part with others."""
    parts = {
        site.label.name.removesuffix(site.attribute) + part: site
        for site in sites
        if site.norm is not None
        for part in site.norm.parts
    }
    holders = collections.defaultdict(set)
    for site in (site for site in sites if site.norm is None):
        holders[memory_of(site.tensor)].add((site.holder, site.attribute))
    for site in sites:
        if (normed := parts.get(site.label.name)) and len(holders[memory_of(site.tensor)]) > 1:
            normed.obstacle = normed.norm_obstacle = "its weight norm is tied to another weight"
    return [site for site in sites if site.label.name not in parts]


def _sizes_and_strides(tensor: torch.Tensor) -> list[tuple[int, int]]:
    return list(zip(tensor.shape, tensor.stride(), strict=True))


def _sites(
    module: nn.Module,
    prefix: str,
    outer: tuple[type, ...],
    is_in_attention: bool,
    inherited_obstacle: str | None,
    with_norms: bool,
) -> Iterator[Site]:
    classes = (*outer, type(module))
    is_attention = isinstance(module, nn.MultiheadAttention)
    norms = {norm.attribute: norm for norm in weight_norms_of(module)} if with_norms else {}
    computed = {attribute: norm.direction for attribute, norm in norms.items()}
    for attribute, parameter in (*computed.items(), *module._parameters.items()):
        if parameter is None:
            continue
        kind = None if nn.parameter.is_lazy(parameter) else _kind(module, attribute, parameter)
        label, obstacle = Label(prefix + attribute, classes), _obstacle(module, parameter, kind)
        if parameter.requires_grad and _ADAPTER.search(label.name):
            obstacle = _IS_ADAPTER
        norm, norm_obstacle = norms.get(attribute), None
        if parameter.is_meta and any(map(offloading_hook, module.modules() if norm else [module])):
            obstacle = norm_obstacle = "offloaded: convert the model before accelerate places it"
        elif type(parameter) is not nn.Parameter and norm is not None:
            obstacle = norm_obstacle = f"its weight norm holds a {type(parameter).__name__}"
        is_fused, obstacle = is_attention or is_in_attention, inherited_obstacle or obstacle
        yield Site(label, module, attribute, is_fused, kind, obstacle, norm, norm_obstacle)
    for name, child in module._modules.items():
        if child is not None:
            # peft lists the children that hold its adapters, and its trainable copies of layers.
            is_adapter = name in getattr(type(module), "adapter_layer_names", ())
            obstacle = _IS_ADAPTER if is_adapter else inherited_obstacle
            is_read = is_attention and name == "out_proj"
            yield from _sites(child, f"{prefix}{name}.", classes, is_read, obstacle, with_norms)


def offloading_hook(module: nn.Module) -> "AlignDevicesHook | None":
    """Returns accelerate's hook that brings the module's weights in for each call, or None."""
    hook = vars(module).get("_hf_hook")
    return next((h for h in getattr(hook, "hooks", [hook]) if getattr(h, "offload", False)), None)


def _is_of_the_interface(module: nn.Module, attribute: str) -> bool:
    """Says whether it is one of the two weights of transformers' interface for experts."""
    base = module._blueprint[0] if isinstance(module, ConvertedLayer) else type(module)
    base = getattr(base, "_float_class", None) or base
    return attribute in interface.WEIGHTS and interface.is_followed_by(base)


def _kind(module: nn.Module, attribute: str, parameter: torch.Tensor) -> Kind | None:
    names = [base.__name__ for base in type(module).__mro__]
    if isinstance(module, nn.MultiheadAttention):
        return Kind.LINEAR if attribute in _ATTENTION_WEIGHTS else None
    has_experts = any("Experts" in name for name in names) or _is_of_the_interface(
        module, attribute
    )
    if parameter.dim() == 3 and has_experts:
        is_transposed = getattr(module, "is_transposed", names[0] in _TRANSPOSED_EXPERTS)
        return Kind.TRANSPOSED_EXPERTS if is_transposed else Kind.EXPERTS
    if attribute != "weight":
        return None
    if isinstance(module, CONVOLUTIONS):
        return Kind.CONVOLUTION
    if isinstance(module, TRANSPOSED_CONVOLUTIONS):
        return Kind.TRANSPOSED_CONVOLUTION
    if parameter.dim() != 2:
        return None
    if "Conv1D" in names and hasattr(module, "nf"):
        return Kind.TRANSPOSED
    if isinstance(module, nn.Embedding):
        return Kind.EMBEDDING
    return Kind.LINEAR if isinstance(module, nn.Linear) else None


def _obstacle(module: nn.Module, parameter: torch.Tensor, kind: Kind | None) -> str | None:
    if nn.parameter.is_lazy(parameter):
        return "not initialized yet"
    if isinstance(module, nn.utils.parametrize.ParametrizationList):
        return "a parametrization computes the weight"
    if kind is None and "weight_mask" in module._buffers:
        return "pruned: call torch.nn.utils.prune.remove first"
    if kind is None:
        return f"no kernel for this weight of a {type(module).__name__}"
    if is_dtensor(parameter):
        return IS_SHARDED
    if isinstance(parameter, GatheredWeight):
        return "gathered packed: call reshard() on its FSDP module first"
    if type(parameter) not in _OWN_TYPES:
        return f"its weight is a {type(parameter).__name__}"
    if parameter.dtype not in FLOAT_DTYPES or parameter.layout != torch.strided:
        return "its weight is not dense floats"
    if getattr(module, "max_norm", None) is not None:
        return "max_norm rewrites the weight"
    return None
