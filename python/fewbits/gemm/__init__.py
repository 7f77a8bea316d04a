"""Matrix products, configured as in CUTLASS."""

from .. import _native
from . import host

GemmCoord = _native.gemm.GemmCoord
Mode = _native.gemm.Mode

__all__ = ["GemmCoord", "Mode", "host"]
