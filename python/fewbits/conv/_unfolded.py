"""Patches gathered by torch's operators into a matrix in memory, for kernels that cannot gather."""

import functools
from typing import Any

import torch

from .._ops.operands import handle
from .._ops.problem import CONSTANT, Axis, Matrix, Operand, Problem, Storage
from .._tensor import QuantizedTensor

_WORDS = {8: torch.uint8, 16: torch.int16, 32: torch.int32, 64: torch.int64}


def can_unfold(operand: Operand) -> bool:
    """Whether its elements are words of torch's, one of which is known to stand for zero."""
    element, zero_points = operand.values.element, operand.zero_points
    if zero_points:
        return element.bits in _WORDS and zero_points.element.is_integer
    has_zero_code = element.storage is not Storage.Codes or element.name in ("e4m3", "e5m2")
    return element.bits in _WORDS and has_zero_code


def without_gather(problem: Problem) -> Problem:
    """The GEMM on what `unfold` gives."""
    assert problem.gather is not None
    is_a = problem.gather.is_a
    operand = problem.a if is_a else problem.b
    pixels, patch = operand.shape[-2:][:: 1 if is_a else -1]
    bits = operand.values.element.bits
    across = Axis(pixels * patch * bits) if problem.parts > 1 else CONSTANT
    lines = (Axis(patch * bits), Axis(bits))[:: 1 if is_a else -1]
    values = Matrix(operand.values.element, (CONSTANT, CONSTANT, across, *lines))
    dense = operand._replace(values=values)
    return problem._replace(gather=None, **{"a" if is_a else "b": dense})  # type: ignore[arg-type]


def unfold(problem: Problem, x: Any) -> torch.Tensor:
    """x's bits as (group, pixel, patch element)."""
    gather = problem.gather
    assert gather is not None
    values = (problem.a if gather.is_a else problem.b).values
    bits, axes = values.element.bits, gather.axes
    sizes = (problem.parts, x.shape[0], *(axis.extent for axis in axes), gather.channels)
    strides = (values.axes[2].stride, gather.image_stride, *(axis.stride for axis in axes), bits)
    memory = handle(x)[1][0].detach().view(_WORDS[bits])
    source = memory.as_strided(sizes, [stride // bits for stride in strides])

    # Each has the axes (position on each axis, tap on each axis).
    indices, masks = [], []
    for number, axis in enumerate(axes):
        positions, taps = (torch.arange(count, device=memory.device) for count in axis[:2])
        at = positions[:, None] * axis.step + taps * axis.tap_step + axis.origin
        shape = [1] * (2 * len(axes))
        shape[number :: len(axes)] = axis[:2]
        is_inside = (at >= 0) & (at < axis.extent * axis.divisor) & (at % axis.divisor == 0)
        indices.append((at // axis.divisor * is_inside).view(shape))
        masks.append(is_inside.view(*shape, 1))
    patches = source[(slice(None), slice(None), *indices)]
    zeros = _zero_codes(x, problem.parts).to(memory.dtype)
    return torch.where(functools.reduce(torch.logical_and, masks), patches, zeros).contiguous()


def _zero_codes(x: Any, groups: int) -> torch.Tensor:
    """In a shape that broadcasts to the patches."""
    if not isinstance(x, QuantizedTensor) or x.zero_point is None:
        return torch.zeros((), device=x.device)
    zeros = x.zero_point.flatten(1)
    for axis, block in enumerate(x._packing.block_shape[:2]):
        zeros = zeros.repeat_interleave(block, axis).narrow(axis, 0, x.shape[axis])
    return zeros.reshape(x.shape[0], groups, 1, 1, 1, 1, 1, 1, -1).transpose(0, 1)
