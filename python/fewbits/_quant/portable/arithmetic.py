"""Tests whether a device's float32 arithmetic follows IEEE 754, as the portable path needs."""

import functools
import warnings
from collections.abc import Callable

import numpy as np
import torch

from ..._native.runtime import DefaultFloats

_SAMPLES = 4096


@functools.cache
def is_exact(device: torch.device) -> bool:
    """Tries the device once, and warns if it fails."""
    fault = _fault(device)
    if fault is not None:
        warnings.warn(
            f"fewbits: {device} {fault}, so its tensors are quantized and dequantized by way of "
            "the CPU. The results are the same, but slower",
            stacklevel=2,
        )
    return fault is None


def _fault(device: torch.device) -> str | None:
    generator = np.random.default_rng(0)
    a, b = generator.uniform(1, 2, (2, _SAMPLES)).astype(np.float32)
    with DefaultFloats():
        tiny = a * np.float32(2.0**-130)
        cases: list[tuple[str, Callable[..., torch.Tensor], np.ndarray, np.ndarray, np.ndarray]] = [
            ("does not round its float32 division correctly", torch.div, a, b, a / b),
            ("flushes subnormal numbers to zero", torch.div, tiny, b, tiny / b),
            ("flushes subnormal numbers to zero", torch.mul, tiny, b, tiny * b),
            ("flushes subnormal numbers to zero", torch.add, tiny, tiny, tiny + tiny),
        ]
    for fault, operation, left, right, expected in cases:
        found = operation(torch.from_numpy(left).to(device), torch.from_numpy(right).to(device))
        if found.cpu().numpy().tobytes() != expected.tobytes():
            return fault
    return None
