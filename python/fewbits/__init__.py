"""Low-precision kernels for PyTorch: any number format, the same bits on every device."""

from . import _descriptors, gemm, test
from ._descriptors import *  # noqa: F403
from ._native import CompileCache
from ._version import __version__

__all__ = ["CompileCache", "__version__", "gemm", "test"]
__all__ += [name for name in dir(_descriptors) if not name.startswith("_")]
