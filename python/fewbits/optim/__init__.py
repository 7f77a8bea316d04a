"""Optimizers whose weights and state are kept in low precision."""

from ._quantized import Quantized

__all__ = ["Quantized"]
