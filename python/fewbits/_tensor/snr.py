"""Measures how much of a signal a scheme keeps."""

import math

import torch

from .._formats import SchemeLike
from .._runtime import float_tensor
from .quantize import fake_quantize


def snr(scheme: SchemeLike, x: torch.Tensor | None = None) -> float:
    """Returns the signal-to-noise ratio of rounding to a format or a scheme, in decibels.

    Each extra bit of precision adds about 6 dB. The result is infinite if nothing is lost.

    Args:
        scheme: A string, a format, a Scheme or a dtype. A format with no scale rounds the data
            as it is.
        x: The data. By default it is a fixed sample of 256 x 512 standard normal numbers.

    >>> round(fb.snr("nvfp4"), 1), round(fb.snr("int4:32", torch.tensor([1.0, 0.4])))
    (20.5, 32)
    """
    x = normal_sample() if x is None else float_tensor(x, "snr: x").detach()
    if x.numel() == 0:
        raise ValueError(f"snr: x has the shape {tuple(x.shape)}, and so no elements")
    signal = x.double()
    noise = fake_quantize(x, scheme, out_dtype=torch.float64) - signal
    return decibels(float(signal.square().sum()), float(noise.square().sum()))


def normal_sample() -> torch.Tensor:
    generator = torch.Generator().manual_seed(0)
    return torch.randn(256, 512, dtype=torch.float64, generator=generator, device="cpu")


def decibels(signal: float, noise: float) -> float:
    """Returns the ratio of two energies in decibels."""
    if noise == 0:
        return math.inf
    ratio = signal / noise
    return 10 * math.log10(ratio) if ratio > 0 else math.nan
