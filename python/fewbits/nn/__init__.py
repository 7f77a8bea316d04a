"""Layers and whole models in low precision."""

from ._training.layers import Linear
from ._training.quantizer import Quantizer

__all__ = ["Linear", "Quantizer"]
