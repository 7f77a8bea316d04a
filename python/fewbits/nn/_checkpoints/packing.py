"""Packs a checkpoint's float weights on their way to a file or a model."""

import functools
from collections.abc import Mapping

import torch

from ..._formats import Scheme
from .._conversion.patterns import layer_name
from .._conversion.safe_schemes import check_suits_weight
from .._conversion.siblings import global_scales
from .._layers import kinds
from .reading import Tensors


def packed(tensors: Tensors, wanted: Mapping[str, tuple[kinds.Kind, Scheme]]) -> Tensors:
    """Returns `tensors`, changed so that each one in `wanted` is packed when it is read."""
    read_of = {names[0]: read for names, read in tensors}
    schemes = {name: scheme for name, (_, scheme) in wanted.items()}
    scale_of = global_scales(schemes, functools.cache(lambda name: kinds.ends_of(read_of[name]())))

    def make(name: str) -> torch.Tensor:
        (kind, scheme), scale = wanted[name], scale_of(name)
        weight = read_of[name]()
        # Decisions are made from outlines, so this is the first sight of the values.
        check_suits_weight(scheme, weight, layer_name(name))
        scale = None if scale is None else scale.to(weight.device)
        return kinds.packed(weight, kinds.packing_for(kind, weight, scheme), global_scale=scale)

    return [
        (names, functools.partial(make, names[0]) if names[0] in wanted else read)
        for names, read in tensors
    ]
