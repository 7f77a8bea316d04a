"""Rotates runs of elements as cpp/quant/rotation.h does."""

import math

import numpy as np
import torch

from ..rotation import negated
from . import strict


def rotate_rows(x: torch.Tensor, length: int, seed: int, is_inverse: bool) -> torch.Tensor:
    """Rotates float32 values along their last axis."""
    size = x.shape[-1]
    # What is left after the whole runs is cut into powers of two, the longest first.
    short = [run for bit in reversed(range(length.bit_length() - 1)) if (run := size & 1 << bit)]
    parts = x.split([size - sum(short), *short], -1)
    signs = [-1.0 if each else 1.0 for each in negated(length, seed)]
    return torch.cat(
        [
            _rotate_runs(part, signs[:run], is_inverse)
            for part, run in zip(parts, (length, *short), strict=True)
        ],
        -1,
    )


def _rotate_runs(x: torch.Tensor, signs: list[float], is_inverse: bool) -> torch.Tensor:
    run, size = len(signs), float(np.float32(1 / math.sqrt(len(signs))))
    factors = x.new_tensor([sign * size for sign in signs])
    runs = x.reshape(-1, run)
    runs = runs if is_inverse else strict.product(runs, factors)
    for step in range(run.bit_length() - 1):
        a, b = runs.reshape(-1, 2, 1 << step).unbind(1)
        runs = torch.stack([a + b, a - b], 1).reshape(-1, run)
    return (strict.product(runs, factors) if is_inverse else runs).reshape(x.shape)
