"""The error that a right kernel may have on random operands.

docs/gemm.md gives each error as a share of the sum of the products' magnitudes. With random signs,
no partial sum comes near that, so the same shares are taken of a much smaller size. A kernel that
drops one tile of a long K is then still caught.
"""

import math

import torch

from .._formats import Float, Scheme
from .._workloads.workload import Workload

# A sum of random signs passes this many standard deviations once in 10^15 times.
_DEVIATIONS = 8
# An fp8 instruction keeps 13 bits of 32 products, and 128 of K are added before float32 takes over.
_FP8_UNIT, _FP8_DEPTH, _FP8_PROMOTED_EVERY = 2.0**-13, 32, 128


def error_bound(
    workload: Workload,
    a: torch.Tensor,
    w: torch.Tensor,
    expected: torch.Tensor,
    may_accumulate_fast: bool,
) -> torch.Tensor:
    """Returns the bound of each element. The tensors hold the exact values, in float64."""
    k, limits = workload.depth, torch.finfo(workload.dtype)
    schemes = [each for each in (workload.input, workload.weights) if each is not None]
    share = (2 * k + 8) * 2.0**-24
    # Each stage of a rotation rounds once.
    share += sum(3 * (each.rotation or 0).bit_length() for each in schemes) * 2.0**-23
    if workload.dtype.itemsize == 2:
        # A kernel may round each quantized operand three times to the result's type.
        share += 3 * len(schemes) * limits.eps / 2
    if a.is_cuda and len(schemes) == 2 and all(map(_is_narrow_float, schemes)):
        depth = k if may_accumulate_fast else min(k, _FP8_PROMOTED_EVERY)
        share += (depth / _FP8_DEPTH + 8) * _FP8_UNIT
    typical = _DEVIATIONS * math.sqrt(k) * _root_mean_square(a) * _root_mean_square(w)
    size = typical + a.abs().max() * w.abs().max()
    return expected.abs().mul_(limits.eps).add_(share * size + limits.tiny)


def _root_mean_square(x: torch.Tensor) -> torch.Tensor:
    return x.square().mean().sqrt()


def _is_narrow_float(scheme: Scheme) -> bool:
    """Says whether it may reach the fp8 tensor cores, as 4-bit integers do beside an fp8 input."""
    return scheme.element.bits <= (8 if isinstance(scheme.element, Float) else 4)
