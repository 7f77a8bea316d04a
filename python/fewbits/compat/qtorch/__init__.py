"""QPyTorch 0.3.0's interface."""

from . import auto_low, number, optim, quant  # noqa: F401
from .number import BlockFloatingPoint, FixedPoint, FloatingPoint, Number  # noqa: F401

__all__ = ["BlockFloatingPoint", "FixedPoint", "FloatingPoint"]
