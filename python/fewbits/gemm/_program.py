"""Describes everything that one native call runs. cpp/bindings/gemm_call.cpp reads it."""

from collections.abc import Sequence
from typing import NamedTuple

from .._native.gemm_call import CpuPolicy
from .._ops.problem import Problem
from .._ops.quantizing import Quantization
from ._gpu.family import Launch, Staging


class Program(NamedTuple):
    problem: Problem
    input: Quantization | None = None  # This quantizes A first.
    result: Quantization | None = None  # This stores D's given scales first.
    policy: CpuPolicy = CpuPolicy.Fastest
    # The remaining fields are for a GPU.
    cuda_index: int = -1
    stagings: Sequence[Staging] = ()
    launches: Sequence[Launch] = ()
    workspace_bytes: int = 0
