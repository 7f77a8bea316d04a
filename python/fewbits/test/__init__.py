"""Host references and checks, for testing kernels on your own hardware."""

from . import conv, gemm
from ._results import Failure, Report
from ._tensors import assert_within, equals, fill, fill_random, to_tensor

__all__ = [
    "Failure",
    "Report",
    "assert_within",
    "conv",
    "equals",
    "fill",
    "fill_random",
    "gemm",
    "to_tensor",
]
