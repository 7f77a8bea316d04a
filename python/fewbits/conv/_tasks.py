"""The task that a plan is given: by torch's keywords, or by a Conv2dProblemSize."""

from collections.abc import Sequence
from typing import Any

from .._ops.problem import LARGEST_EXTENT, Shape
from .._runtime.arguments import integer
from ._geometry import Geometry, Task, geometry_of, output_shape
from ._implicit_gemm import operand_extents
from ._problem import Conv2dProblemSize, Mode, Operator

# What messages call the forward convolution's input and filter.
_NAMES = {"fprop": ("a", "b"), "dgrad": ("the result", "b"), "wgrad": ("b", "the result")}


def shapes_of_problem(operator: Operator, problem: Conv2dProblemSize) -> list[Shape]:
    """Of a, b and the result, with torch's axes."""
    return [(n, c, h, w) for n, h, w, c in operand_extents("Conv", operator, problem)]


def task_of_problem(
    operator: Operator, problem: Conv2dProblemSize, a: Sequence[int], b: Sequence[int]
) -> Task:
    *expected, result = shapes_of_problem(operator, problem)
    for name, shape, wanted in zip("ab", (a, b), expected, strict=True):
        if tuple(shape) != wanted:
            raise ValueError(
                f"Conv: with its channels second, {name} has the shape {tuple(shape)}, but the "
                f"problem's is {wanted}"
            )
    steps = [
        (getattr(problem, f"{name}_h"), getattr(problem, f"{name}_w"))
        for name in ("stride", "pad", "dilation")
    ]
    return task_of_keywords(operator, a, b, result, *steps, problem.groups, problem.mode)


def task_of_keywords(
    operator: Operator, a: Sequence[int], b: Sequence[int], *keywords: Any
) -> Task:
    """The keywords are shape, stride, padding, dilation, groups and mode. Any may be None."""
    shape, stride, padding, dilation, groups, mode = keywords
    if len(a) != len(b) or not 3 <= len(a) <= 5:
        raise ValueError(
            f"Conv: a has the shape {tuple(a)} and b {tuple(b)}, but both must have 3, 4 or 5 axes"
        )
    if mode is not None and not isinstance(mode, Mode):
        raise TypeError(f"Conv: mode is {mode!r}; it must be a fewbits.conv.Mode")
    if shape is not None:
        if not isinstance(shape, Sequence) or len(shape) != len(a):
            raise ValueError(f"Conv: the result's shape is {shape!r}, but must have {len(a)} axes")
        shape = tuple(integer(size, "Conv: a size in shape", 0, LARGEST_EXTENT) for size in shape)
    elif operator is Operator.wgrad:
        raise ValueError(
            "Conv: Operator.wgrad needs the filter's shape: pass shape, out or problem"
        )

    weight = shape if operator is Operator.wgrad else b
    pairs = zip((stride, padding, dilation, groups), (1, 0, 1, 1), strict=True)
    stride, padding, dilation, groups = (
        usual if given is None else given for given, usual in pairs
    )
    geometry = geometry_of(
        "Conv", weight, stride, padding, dilation, groups, mode is Mode.convolution
    )
    if operator is Operator.dgrad and shape is None:
        shape = _least_input(geometry, a, b)
    input = a if operator is Operator.fprop else shape if operator is Operator.dgrad else b
    output = output_shape("Conv", geometry, input, weight, _NAMES[operator.name])
    name, given = ("the result", shape or output) if operator is Operator.fprop else ("a", tuple(a))
    if given != output:
        raise ValueError(
            f"Conv: {name} has the shape {given}, but an input of {tuple(input)} and a filter of "
            f"{tuple(weight)} give {output}"
        )
    return Task(operator.name, geometry, shape or output)


def _least_input(geometry: Geometry, output: Sequence[int], weight: Sequence[int]) -> Shape:
    sizes = [
        max((positions - 1) * stride + gap * (taps - 1) + 1 - before - after, 1)
        for positions, taps, stride, before, after, gap in zip(
            output[2:], weight[2:], *geometry[:4], strict=True
        )
    ]
    return (output[0], weight[1] * geometry.groups, *sizes)
