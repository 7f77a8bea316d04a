"""What the tensor-core kernels need of a convolution: cpp/gemm/cuda/gatherer.cuh."""

import math

from .._problem import CONSTANT, Operand, Problem
from .family import Tile

# A pixel has a bit for each in one word.
_MOST_TAPS = 31
# Offsets are signed 32-bit counts of bytes.
_MOST_BITS = 8 * 2**31
_VECTOR_BITS = 128
# A patch up to this long has code for each element, in a tile with a row for each gatherer.
_LONGEST_UNROLLED, _GATHERERS = 192, 128


def operand_of(problem: Problem) -> Operand | None:
    return problem.gather and (problem.a if problem.gather.is_a else problem.b)


def refusal(problem: Problem, reads_across_k: bool) -> str | None:
    gather, operand = problem.gather, operand_of(problem)
    if gather is None or operand is None:
        return None
    if not gather.is_a and not (reads_across_k and operand.values.element.bits == 16):
        return "the weight gradient is on tensor cores only for 16-bit types, on Hopper"
    if (zeros := operand.zero_points) and not zeros.row == zeros.column == CONSTANT:
        return "padding needs one zero point for all pixels and channels"
    if sum(axis.taps for axis in gather.axes) > _MOST_TAPS:
        return f"the filter's three sides add up to more than {_MOST_TAPS}"
    pixels = problem.m if gather.is_a else problem.k
    images = pixels // math.prod(axis.positions for axis in gather.axes)
    span = images * gather.image_stride + 16 * gather.channels
    for axis in gather.axes:
        reach = abs(axis.origin) + axis.positions * axis.step + axis.taps * abs(axis.tap_step)
        span += reach * axis.stride
    return "the images and their padding span 2 GiB or more" if span >= _MOST_BITS else None


def has_vectors(problem: Problem) -> bool:
    """Whether every pixel's channels are whole, aligned runs of 16 bytes."""
    gather, operand = problem.gather, operand_of(problem)
    if gather is None or operand is None:
        return False
    strides = [gather.channels * operand.values.element.bits, gather.image_stride]
    strides += [axis.stride for axis in operand.values.axes]
    strides += [axis.stride for axis in gather.axes if axis.extent > 1]
    return operand.is_aligned and not any(each % _VECTOR_BITS for each in strides)


def step_cycles(problem: Problem, tile: Tile) -> float:
    """Of Hopper's gatherers, fitted to an H100."""
    gather, operand = problem.gather, operand_of(problem)
    assert gather is not None and operand is not None
    lines = tile[not gather.is_a] * tile[2] * operand.values.element.bits / 1024
    if has_vectors(problem):
        return 270 + 2.6 * lines if gather.is_a else 680 + 3.1 * lines
    is_unrolled = gather.is_a and tile[0] == _GATHERERS and problem.k <= _LONGEST_UNROLLED
    return (24 if is_unrolled else 57) * lines
