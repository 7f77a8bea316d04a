"""Layers and whole models in low precision."""

from ._training.layers import Conv2d, Linear
from ._training.quantizer import Quantizer

__all__ = ["Conv2d", "Linear", "Quantizer"]
