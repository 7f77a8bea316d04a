"""Rotates runs of elements by a seeded Hadamard transform, with plain torch operations.

docs/schemes.md defines it, and cpp/quant/rotation.h does the same in kernels.
"""

import functools
import math

import numpy as np
import torch

from .. import _native

_WORD = 2**64 - 1


@functools.lru_cache(maxsize=256)
def negated(length: int, seed: int) -> tuple[bool, ...]:
    """Says which elements of a run change sign, by the top bits of SplitMix64's outputs."""

    def output(index: int) -> int:
        z = (seed + (index + 1) * 0x9E3779B97F4A7C15) & _WORD
        z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 & _WORD
        return (z ^ z >> 27) * 0x94D049BB133111EB & _WORD

    return tuple(output(index) >> 63 == 1 for index in range(length))


@functools.lru_cache(maxsize=256)
def native_rotation(length: int | None, seed: int) -> _native.quant.Rotation:
    return _native.quant.Rotation(negated(length or 0, seed))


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
    runs = runs if is_inverse else runs * factors
    for step in range(run.bit_length() - 1):
        a, b = runs.reshape(-1, 2, 1 << step).unbind(1)
        runs = torch.stack([a + b, a - b], 1).reshape(-1, run)
    return (runs * factors if is_inverse else runs).reshape(x.shape)
