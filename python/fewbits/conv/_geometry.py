"""How a filter moves over its input, and the shapes that follow. Axes are in torch's order."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple, cast

from .._ops import LARGEST_EXTENT, Shape
from .._runtime import integer

Sizes = int | Sequence[int]
# An axis may have a pair: the padding at its start, and that at its end.
Padding = int | Sequence[int | Sequence[int]]


class Geometry(NamedTuple):
    stride: Shape
    before: Shape  # This is the padding at the start of each axis.
    after: Shape
    dilation: Shape
    groups: int
    mirrored: bool = False


class Task(NamedTuple):
    """Describes one operator of a convolution, without its operands."""

    operator: str  # It is fprop, dgrad or wgrad.
    geometry: Geometry
    shape: Shape  # This is the result's.


def geometry_of(
    function: str,
    weight: Sequence[int],
    stride: Sizes,
    padding: Padding | str,
    dilation: Sizes,
    groups: int,
    mirrored: bool = False,
    output_padding: Sizes = 0,
) -> Geometry:
    """Spreads torch's arguments over the axes of a filter of the shape `weight`.

    A transposed convolution's output padding counts as that much less padding at the end.
    """
    rank = len(weight) - 2
    strides = per_axis(stride, f"{function}: stride", rank, 1)
    dilations = per_axis(dilation, f"{function}: dilation", rank, 1)
    if not isinstance(padding, str):
        entries = padding_of(padding, f"{function}: padding")
        ends = [each if isinstance(each, tuple) else (each, each) for each in entries]
        if len(ends) not in (1, rank):
            raise ValueError(
                f"{function}: padding is {padding!r}, but must be one integer or {rank}, or have a "
                f"pair (before, after) in the place of any, as in {((2, 0),) * rank}"
            )
        before, after = zip(*ends * (rank // len(ends)), strict=True)
    elif padding == "valid":
        before = after = (0,) * rank
    elif set(strides) != {1}:
        raise ValueError(f"{function}: padding is 'same', which needs a stride of 1, not {strides}")
    else:
        totals = [gap * (int(taps) - 1) for gap, taps in zip(dilations, weight[2:], strict=True)]
        before = tuple(total // 2 for total in totals)
        after = tuple(total - total // 2 for total in totals)
    extras = per_axis(output_padding, f"{function}: output_padding", rank, 0)
    if any(extra >= max(pair) for extra, *pair in zip(extras, strides, dilations, strict=True)):
        raise ValueError(
            f"{function}: output_padding is {extras}, but on each axis it must be less than the "
            f"stride, {strides}, or than the dilation, {dilations}"
        )
    after = tuple(end - extra for end, extra in zip(after, extras, strict=True))
    return Geometry(strides, before, after, dilations, groups, mirrored)


def sizes_of(value: Sizes, name: str, least: int) -> Shape:
    """Returns one integer or several as a tuple."""
    # An array with no axes is a number, though it looks iterable.
    entries = (
        value if isinstance(value, Iterable) and getattr(value, "ndim", None) != 0 else [value]
    )
    return tuple(integer(entry, name, least, LARGEST_EXTENT) for entry in entries)


def padding_of(value: Padding, name: str) -> tuple[int | tuple[int, int], ...]:
    """Returns an integer or a pair for each entry."""
    if not (isinstance(value, tuple | list) and any(isinstance(x, tuple | list) for x in value)):
        return sizes_of(cast(Sizes, value), name, 0)
    entries = [sizes_of(each, name, 0) for each in value]
    if any(len(each) not in (1, 2) for each in entries):
        raise ValueError(f"{name} is {value!r}, but an axis takes an integer or (before, after)")
    return tuple((each[0], each[-1]) for each in entries)


def per_axis(value: Sizes, name: str, rank: int, least: int) -> Shape:
    numbers = sizes_of(value, name, least)
    if len(numbers) not in (1, rank):
        raise ValueError(f"{name} is {value!r}, but must be one integer or {rank}")
    return numbers * (rank // len(numbers))


def least_input(geometry: Geometry, output: Shape, weight: Shape, shortest: int = 1) -> Shape:
    """Returns the shape of the smallest input that gives this output."""
    steps = zip(geometry.stride, geometry.before, geometry.after, geometry.dilation, strict=True)
    sizes = [
        max((positions - 1) * stride + gap * (taps - 1) + 1 - before - after, shortest)
        for positions, taps, (stride, before, after, gap) in zip(
            output[2:], weight[2:], steps, strict=True
        )
    ]
    return (output[0], weight[1] * geometry.groups, *sizes)


def transposed_shape(function: str, geometry: Geometry, input: Shape, weight: Shape) -> Shape:
    """Returns the result's shape, and refuses a transposed convolution that cannot be."""
    if input[1] != weight[0]:
        raise ValueError(
            f"{function}: input has {input[1]} channels, but the weight has the shape {weight}, "
            "and a transposed one must be (channels, outputs / groups, ...)"
        )
    if input[1] % geometry.groups:
        raise ValueError(
            f"{function}: input has {input[1]} channels, but they must be a multiple of groups, "
            f"{geometry.groups}"
        )
    for name, shape in (("input", input), ("weight", weight)):
        if any(size < 1 for size in shape[2:]):
            raise ValueError(f"{function}: {name} has the shape {shape}, with no pixels")
    result = least_input(geometry, input, weight, shortest=0)
    if any(size < 1 for size in result[2:]):
        raise ValueError(
            f"{function}: the output is empty: a padding of {geometry.before} leaves nothing of an "
            f"input of {input} and a weight of {weight}"
        )
    return result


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
    """Returns the order in memory of a channels-last tensor with that many axes."""
    return (0, *range(2, rank), 1)


def kernel_order_of(operator: str, role: str, rank: int) -> Shape:
    """Returns the order in which kernels read a tensor. dgrad sums over the filters of b."""
    return (*range(1, rank), 0) if (operator, role) == ("dgrad", "b") else channels_last(rank)


def is_channels_last(strides: Sequence[int]) -> bool:
    """Returns False where the strides fit torch's default order too."""
    return strides[1] == 1 and any(stride != 1 for stride in strides[2:])
