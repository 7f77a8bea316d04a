"""QuantizedTensor, and the functions that make and store one."""

from .tensor import QuantizedTensor

__all__ = ["QuantizedTensor"]
