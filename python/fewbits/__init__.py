"""Low-precision kernels for PyTorch: any number format, the same bits on every device."""

from ._native import CompileCache
from ._version import __version__

__all__ = ["CompileCache", "__version__"]
