"""Readies sharded weights for conversion, and packs them with the bits that the whole would get."""

import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from torch import nn

from ..._quant import Packing
from ..._tensor import NeedsValues, QuantizedTensor, is_dtensor, is_packed, unsharded
from .._layers import kinds
from .weights import IS_SHARDED, Weight

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor


def resharded(model: nn.Module) -> list[nn.Module]:
    """Gives FSDP's modules their shards again, and returns those modules.

    The root stays gathered after an evaluation, and a change to its gathered weights would be lost.
    """
    # Torch's package is slow to import, and nobody can have such a module without it.
    fsdp = sys.modules.get("torch.distributed.fsdp")
    owners = [each for each in model.modules() if fsdp and isinstance(each, fsdp.FSDPModule)]
    for owner in owners:
        owner.reshard()
    return owners


def admit(found: Sequence[Weight], is_training: bool) -> None:
    """Takes the obstacle from each sharded weight that can be converted as it lies."""
    for site in (site for weight in found for site in weight.sites if site.obstacle == IS_SHARDED):
        # FSDP holds on to its parameters, which only a training layer leaves as they are.
        is_free = not getattr(site.holder, "_is_fsdp_managed_module", False)
        if is_packed(site.tensor):
            site.obstacle = "quantized already"
        elif is_training or (is_free and site.kind in (kinds.Kind.LINEAR, kinds.Kind.EMBEDDING)):
            site.obstacle = None


def check_blocks(weight: torch.Tensor, packing: Packing) -> None:
    """Raises `Unsuitable` if the weight's shards cannot stay packed."""
    if is_dtensor(weight):
        try:
            _sharded_like(weight, kinds.empty(packing, weight.dtype, "meta"))
        except NeedsValues:
            raise kinds.Unsuitable("its shards would cut its blocks") from None


def packed(
    weight: torch.Tensor, packing: Packing, global_scale: torch.Tensor | None
) -> torch.Tensor:
    """Packs any weight. A sharded one is gathered for that, and each rank keeps its own part."""
    if not is_dtensor(weight):
        return kinds.packed(weight, packing, global_scale=global_scale)
    whole = kinds.packed(unsharded(weight), packing, global_scale=global_scale)
    whole._is_from_weight = True
    return _sharded_like(weight, whole)


def _sharded_like(weight: "DTensor", whole: QuantizedTensor) -> "DTensor":
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(whole, weight.device_mesh, weight.placements, src_data_rank=None)
