"""How a filter moves over its input, and the shapes that follow. Axes are in torch's order."""

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

from .._ops.problem import LARGEST_EXTENT, Shape
from .._runtime.arguments import choice, integer


class Geometry(NamedTuple):
    stride: Shape
    before: Shape  # the padding at the start of each axis
    after: Shape
    dilation: Shape
    groups: int
    mirrored: bool = False


class Task(NamedTuple):
    """One operator of a convolution, without its operands."""

    operator: str  # fprop, dgrad or wgrad
    geometry: Geometry
    shape: Shape  # of the result


def geometry_of(
    function: str,
    weight: Sequence[int],
    stride: Any,
    padding: Any,
    dilation: Any,
    groups: Any,
    mirrored: bool = False,
) -> Geometry:
    """From torch's arguments. `weight` is the filter's shape."""
    rank = len(weight) - 2
    strides = per_axis(stride, f"{function}: stride", rank, 1)
    dilations = per_axis(dilation, f"{function}: dilation", rank, 1)
    if not isinstance(padding, str):
        before = after = per_axis(padding, f"{function}: padding", rank, 0)
    elif choice(padding, f"{function}: padding", ("same", "valid")) == "valid":
        before = after = (0,) * rank
    elif set(strides) != {1}:
        raise ValueError(f"{function}: padding is 'same', which needs a stride of 1, not {stride}")
    else:
        totals = [gap * (int(taps) - 1) for gap, taps in zip(dilations, weight[2:], strict=True)]
        before = tuple(total // 2 for total in totals)
        after = tuple(total - total // 2 for total in totals)
    count = integer(groups, f"{function}: groups", 1, LARGEST_EXTENT)
    return Geometry(strides, before, after, dilations, count, mirrored)


def per_axis(value: Any, name: str, rank: int, least: int) -> Shape:
    try:
        entries = (operator.index(value),) if not isinstance(value, bool) else (value,)
    except TypeError:
        entries = tuple(value) if hasattr(value, "__iter__") else (value,)
    if len(entries) not in (1, rank):
        raise ValueError(f"{name} is {value!r}, but must be one integer or {rank}")
    numbers = tuple(integer(entry, name, least, LARGEST_EXTENT) for entry in entries)
    return numbers * (rank // len(numbers))


def output_shape(
    function: str,
    geometry: Geometry,
    input: Sequence[int],
    weight: Sequence[int],
    names: tuple[str, str] = ("input", "weight"),
) -> Shape:
    """Refuses a convolution that cannot be. Sizes may be symbolic."""
    groups, (x, w) = geometry.groups, names
    for count, what in ((input[1], f"channels of {x}"), (weight[0], f"filters of {w}")):
        if count % groups:
            raise ValueError(
                f"{function}: groups is {groups}, which does not divide the {count} {what}"
            )
    if input[1] != weight[1] * groups:
        raise ValueError(
            f"{function}: {x} has {input[1]} channels, but {w} has the shape {tuple(weight)}, "
            f"which with groups={groups} takes {weight[1] * groups}"
        )
    sizes = []
    for axis, (stride, before, after, gap) in enumerate(zip(*geometry[:4], strict=True), 2):
        for name, shape in ((x, input), (w, weight)):
            if shape[axis] < 1:
                raise ValueError(f"{function}: {name} has the shape {tuple(shape)}, with no pixels")
        padded, span = input[axis] + before + after, gap * (weight[axis] - 1) + 1
        if span > padded:
            raise ValueError(
                f"{function}: the output is empty: on axis {axis}, {w} spans {span} with a "
                f"dilation of {gap}, but {x} is only {padded} long with its padding"
            )
        if padded + span > LARGEST_EXTENT:
            raise ValueError(
                f"{function}: on axis {axis}, {x} with its padding and the span of {w} add up to "
                f"{padded + span}, and the limit is {LARGEST_EXTENT}"
            )
        sizes.append((padded - span) // stride + 1)
    return (input[0], weight[0], *sizes)


def channels_last(rank: int) -> Shape:
    """The order in memory of a tensor with that many axes."""
    return (0, *range(2, rank), 1)


def is_channels_last(strides: Sequence[int]) -> bool:
    """False where the strides fit torch's default order too."""
    if strides[1] != 1:
        return False
    return any(stride != 1 for stride in strides[2:])
