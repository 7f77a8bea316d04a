"""Quantization through wgpu, on any vendor's GPU, with the same bits as on the CPU."""

from ._buffers import Buffer, QuantizedBuffer, upload
from ._devices import Adapter, adapters
from ._functions import dequantize, fake_quantize, min_max, quantize
from ._linear import linear

__all__ = [
    "Adapter",
    "Buffer",
    "QuantizedBuffer",
    "adapters",
    "dequantize",
    "fake_quantize",
    "linear",
    "min_max",
    "quantize",
    "upload",
]
