"""Convolutions, configured as in CUTLASS."""

from .._layout import (
    Conv2dProblemSize,
    IteratorAlgorithm,
    Mode,
    Operator,
    SplitKMode,
    StrideSupport,
    implicit_gemm_problem_size,
    implicit_gemm_tensor_a_extent,
    implicit_gemm_tensor_a_size,
    implicit_gemm_tensor_b_extent,
    implicit_gemm_tensor_b_size,
    implicit_gemm_tensor_c_extent,
    implicit_gemm_tensor_c_size,
)
from . import host
from ._plan import Conv

__all__ = [
    "Conv",
    "Conv2dProblemSize",
    "IteratorAlgorithm",
    "Mode",
    "Operator",
    "SplitKMode",
    "StrideSupport",
    "host",
    "implicit_gemm_problem_size",
    "implicit_gemm_tensor_a_extent",
    "implicit_gemm_tensor_a_size",
    "implicit_gemm_tensor_b_extent",
    "implicit_gemm_tensor_b_size",
    "implicit_gemm_tensor_c_extent",
    "implicit_gemm_tensor_c_size",
]
