"""A quantized result whose codes the kernel writes."""

from typing import Any

import torch

from .._quant.packing import Buffers, Packing, packing_of
from .._schemes import Scheme
from ..gemm._results import quantized_result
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
