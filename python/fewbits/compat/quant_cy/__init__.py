"""The interface of HiFloat8's packages, quant_cy and quant_cy_npu."""

from . import base, layers, utils  # noqa: F401
from .base.QTensor import quant_dequant_float, quant_func, quant_slide_window
from .base.QType import QType
from .layers.QLinear import QLinear

__all__ = ["QLinear", "QType", "quant_dequant_float", "quant_func", "quant_slide_window", "utils"]
