"""Matrix products, configured as in CUTLASS."""

from .. import _native
from . import host
from ._plan import Gemm

GemmCoord = _native.gemm.GemmCoord
Mode = _native.gemm.Mode

__all__ = ["Gemm", "GemmCoord", "Mode", "host"]
