"""QuantizedTensor, and what torch can do with one."""

from . import operations, pickling, writes  # noqa: F401 (they register themselves)
from .tensor import QuantizedTensor

__all__ = ["QuantizedTensor"]
