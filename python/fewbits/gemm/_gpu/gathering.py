"""What the tensor-core kernels need of a convolution: the copy engine's limits, and those of
cpp/gemm/cuda/gatherer.cuh."""

import math

from ..._ops.problem import A_BUFFER, B_BUFFER, CONSTANT, GatherAxis, Operand, Problem
from .family import TensorMap, Tile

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
        return "fewbits puts the weight gradient on tensor cores only for 16-bit types, on Hopper"
    if (zeros := operand.zero_points) and not zeros.row == zeros.column == CONSTANT:
        return "padding needs one zero point for all pixels and channels"
    if sum(axis.taps for axis in gather.axes) > _MOST_TAPS:
        return f"the filter's three sides add up to more than {_MOST_TAPS}"
    span = _images(problem) * gather.image_stride + 16 * gather.channels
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


def can_walk(problem: Problem) -> bool:
    """Whether the copy engine can find the patches. It pads with zero bytes, and skips no tap."""
    gather, operand = problem.gather, operand_of(problem)
    if gather is None or operand is None or not has_vectors(problem):
        return False
    if operand.zero_points or problem.parts > 1:
        return False
    if _images(problem) > 1 and gather.image_stride == 0:
        return False
    return all(
        axis.divisor == 1
        and (axis.stride > 0 or axis.extent == 1)
        and axis.step <= 8
        and (axis.taps - 1) * abs(axis.tap_step) < 32
        and all(-16 <= corner < 16 for corner in _walk(axis)[:2])
        for axis in gather.axes
    )


def tensor_map(problem: Problem, box: list[int]) -> TensorMap:
    """`box` is channels by pixels."""
    gather, operand = problem.gather, operand_of(problem)
    assert gather is not None and operand is not None
    size, axes = operand.values.element.bits // 8, gather.axes[::-1]
    outer = [(axis.extent, axis.stride // 8) for axis in axes]
    outer.append((_images(problem), gather.image_stride // 8))
    # An axis of one entry may have any stride, but the driver wants a proper one.
    span = max(
        [gather.channels * size, *(extent * stride for extent, stride in outer if extent > 1)]
    )
    return TensorMap(
        A_BUFFER if gather.is_a else B_BUFFER,
        size,
        [gather.channels, *(extent for extent, _ in outer)],
        [stride if extent > 1 else span for extent, stride in outer],
        [*box, 1, 1, 1],
        box[0] * size,
        [_walk(axis) for axis in axes],
    )


def _walk(axis: GatherAxis) -> tuple[int, int, int]:
    first = axis.origin + min((axis.taps - 1) * axis.tap_step, 0)
    return first, first + (axis.positions - 1) * axis.step - (axis.extent - 1), axis.step


def _images(problem: Problem) -> int:
    assert problem.gather is not None
    pixels = problem.m if problem.gather.is_a else problem.k
    return pixels // math.prod(axis.positions for axis in problem.gather.axes)


def step_cycles(problem: Problem, tile: Tile) -> float:
    """Of Hopper's gatherers, fitted to an H100."""
    gather, operand = problem.gather, operand_of(problem)
    assert gather is not None and operand is not None
    lines = tile[not gather.is_a] * tile[2] * operand.values.element.bits / 1024
    if has_vectors(problem):
        return 270 + 2.6 * lines if gather.is_a else 680 + 3.1 * lines
    is_unrolled = gather.is_a and tile[0] == _GATHERERS and problem.k <= _LONGEST_UNROLLED
    return (24 if is_unrolled else 57) * lines
