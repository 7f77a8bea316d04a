"""Checks an `accumulator` that is given as a dtype, as CUTLASS takes it.

That simulates nothing. It asks for sums at least as exact as that type's, as most kernels' are.
"""

import torch

from .._layout.scalars import float32
from .._layout.values import TORCH_DTYPES
from .._native import dtype, element
from .problem import Problem, Sum
from .refusal import Refusal

_MET_BY = {
    Sum.Float32: (dtype.f32,),
    Sum.Float64: (dtype.f64, dtype.f32),
    Sum.Integer: (dtype.s32, dtype.s64, dtype.f64, dtype.f32),
}


def names_float32(accumulator: object) -> bool:
    """Says whether it asks for float32, which every kernel meets whatever the operands are."""
    return accumulator is torch.float32 or accumulator is dtype.f32 or accumulator is float32


def sum_type_of(given: object, function: str) -> dtype:
    found = next(
        (ours for ours, theirs in TORCH_DTYPES.items() if theirs is given),
        getattr(given, "dtype", given),
    )
    if not isinstance(found, dtype) or element.part_of(found) not in _MET_BY[Sum.Integer]:
        raise ValueError(
            f"{function}: accumulator is {given}, and no kernel sums in that: pass dtype.f32, "
            "dtype.f64, dtype.s32 or dtype.s64, or simulate a narrower sum with an Accumulator"
        )
    return found


def require_sum_type(wanted: dtype | None, problem: Problem, function: str) -> None:
    met = _MET_BY[problem.sum]
    if wanted is not None and element.part_of(wanted) not in met:
        raise Refusal(
            f"{function}: accumulator is {wanted}, but these operands are summed in {met[0].name}",
            accumulator=met[0],
        )
