"""Patches gathered by torch's operators, for an accumulator, which gathers no float64 itself."""

import functools

import torch

from ..gemm._problem import CONSTANT, Axis, Matrix, Problem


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


def unfold(problem: Problem, x: torch.Tensor) -> torch.Tensor:
    """As (group, pixel, patch element)."""
    gather = problem.gather
    assert gather is not None
    values = (problem.a if gather.is_a else problem.b).values
    bits, axes = values.element.bits, gather.axes
    sizes = (problem.parts, x.shape[0], *(axis.extent for axis in axes), gather.channels)
    strides = (values.axes[2].stride, gather.image_stride, *(axis.stride for axis in axes), bits)
    source = x.as_strided(sizes, [stride // bits for stride in strides])

    # Each has the axes (position on each axis, tap on each axis).
    indices, masks = [], []
    for number, axis in enumerate(axes):
        positions, taps = (torch.arange(count, device=x.device) for count in axis[:2])
        at = positions[:, None] * axis.step + taps * axis.tap_step + axis.origin
        shape = [1] * (2 * len(axes))
        shape[number :: len(axes)] = axis[:2]
        is_inside = (at >= 0) & (at < axis.extent * axis.divisor) & (at % axis.divisor == 0)
        indices.append((at // axis.divisor * is_inside).view(shape))
        masks.append(is_inside.view(*shape, 1))
    patches = source[(slice(None), slice(None), *indices)]
    return torch.where(functools.reduce(torch.logical_and, masks), patches, 0).contiguous()
