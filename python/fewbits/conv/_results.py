"""A quantized result whose codes the kernel writes."""

from typing import Any

import torch

from .._formats.schemes import Scheme
from .._ops.results import quantized_result
from .._quant.packing import Buffers, Packing, packing_of
from ._geometry import Task, channels_last


def quantized_target(
    function: str, task: Task, scheme: Scheme, scale: Any, zero_point: Any, device: torch.device
) -> tuple[Packing, Buffers] | None:
    """None unless the scales are given, and are the tensor's or its channels'."""
    order, channels = channels_last(len(task.shape)), int(task.operator != "wgrad")
    extents = packing_of(scheme, task.shape, order).extents
    if any(extent not in (None, int(axis == channels)) for axis, extent in enumerate(extents)):
        return None
    return quantized_result(function, scheme, scale, zero_point, task.shape, device, order)


def inline_terms(
    function: str, task: Task, scheme: Scheme, scale: Any, zero_point: Any
) -> tuple[int, int] | None:
    """The bits of a result's only scale and zero point, given as numbers, if they fill bytes."""
    target = quantized_target(function, task, scheme, scale, zero_point, torch.device("cpu"))
    if target is None or any(target[0].extents) or 0 in task.shape:
        return None
    packing, (_, scales, zero_points) = target
    if packing.scheme.global_scale or packing.scheme.element.bits % 8:
        return None
    if packing.scheme.scale_format.bits not in (8, 16, 32):
        return None
    return _first_word(scales), _first_word(zero_points)


def _first_word(buffer: torch.Tensor | None) -> int:
    data = [] if buffer is None else buffer.flatten().view(torch.uint8)[:4].tolist()
    return int.from_bytes(bytes(data), "little")
