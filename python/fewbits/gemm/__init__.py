"""Matrix products, configured as in CUTLASS."""

from .._native.gemm import GemmCoord, Mode
from .._ops import Kernel
from . import host
from ._plan import Gemm

__all__ = ["Gemm", "GemmCoord", "Kernel", "Mode", "host"]
