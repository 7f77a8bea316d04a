"""Quantization: from a scheme and a shape to the kernels that do it."""
