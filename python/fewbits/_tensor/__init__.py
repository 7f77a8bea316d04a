"""QuantizedTensor, and the functions that make and store one."""

from . import pickling  # noqa: F401 (it registers itself)
from .tensor import QuantizedTensor

__all__ = ["QuantizedTensor"]
