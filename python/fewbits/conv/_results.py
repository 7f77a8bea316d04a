"""A quantized result whose codes the kernel writes."""

import functools
from typing import Any

import torch

from .._dispatch import is_intercepted
from .._quant.packing import Buffers, Packing, packing_of
from .._schemes import Scheme
from ..gemm._results import new_codes, quantized_result
from ._geometry import Task, channels_last

_CPU = torch.device("cpu")


def quantized_target(
    function: str, task: Task, scheme: Scheme, scale: Any, zero_point: Any, device: torch.device
) -> tuple[Packing, Buffers] | None:
    """None unless the scales are given, and are the tensor's or its channels'."""
    if device != _CPU or is_intercepted():
        return _new_target(function, task, scheme, scale, zero_point, device)
    scale, zero_point = _as_number(scale), _as_number(zero_point)
    if not {type(scale), type(zero_point)} <= {int, float, type(None)}:
        return _new_target(function, task, scheme, scale, zero_point, device)
    found = _stored_scales(function, task, scheme, scale, zero_point)
    if found is None:
        return None
    packing, scales, zero_points = found
    copies = (None if each is None else each.clone() for each in (scales, zero_points))
    return packing, Buffers(new_codes(packing, device), *copies)


def _as_number(value: Any) -> Any:
    is_one = type(value) is torch.Tensor and value.is_cpu and value.numel() == 1
    return value.item() if is_one else value


# Storing a scale takes as long as a small layer does.
@functools.lru_cache(maxsize=1024, typed=True)
def _stored_scales(*arguments: Any) -> tuple[Any, ...] | None:
    target = _new_target(*arguments, _CPU)
    return target and (target[0], *target[1][1:])


def _new_target(*arguments: Any) -> tuple[Packing, Buffers] | None:
    function, task, scheme, scale, zero_point, device = arguments
    order, channels = channels_last(len(task.shape)), int(task.operator != "wgrad")
    extents = packing_of(scheme, task.shape, order).extents
    if any(extent not in (None, int(axis == channels)) for axis, extent in enumerate(extents)):
        return None
    return quantized_result(function, scheme, scale, zero_point, task.shape, device, order)
