"""Allocates a result in as little of the host's time as torch allows."""

import functools
from collections.abc import Callable

import torch
from torch._C._dynamo.guards import _empty_strided_cpu, _empty_strided_cuda  # type: ignore[attr-defined]

from .dispatch import is_intercepted


def allocator(
    shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype, device: torch.device
) -> Callable[[], torch.Tensor]:
    """Returns a function that makes a tensor and leaves its memory as it finds it."""
    anywhere = functools.partial(torch.empty_strided, shape, strides, dtype=dtype, device=device)
    if device.type not in ("cpu", "cuda") or is_intercepted():
        return anywhere
    # Inductor's own way skips the dispatcher, and serves only the current device.
    shape = tuple(shape)
    if device.type == "cpu":
        return functools.partial(_empty_strided_cpu, shape, strides, dtype)
    index, current = device.index, torch._C._cuda_getDevice
    return lambda: _empty_strided_cuda(shape, strides, dtype) if current() == index else anywhere()
