"""The three operators as sums over taps, in int64 or float64. It shares no code with the plans."""

import itertools
from typing import NamedTuple

import torch
import torch.nn.functional as F

from ..gemm._operands import Shape

_ALL = slice(None)


class Geometry(NamedTuple):
    """How a filter moves over its input. `before` and `after` are the padding of each axis."""

    stride: Shape
    before: Shape
    after: Shape
    dilation: Shape
    groups: int
    mirrored: bool

    def output_shape(self, input: Shape, weight: Shape) -> Shape:
        axes = zip(
            input[2:], weight[2:], self.stride, self.before, self.after, self.dilation, strict=True
        )
        sizes = (
            (size + before + after - gap * (taps - 1) - 1) // step + 1
            for size, taps, step, before, after, gap in axes
        )
        return (input[0], weight[0], *sizes)


def convolve(
    operator: str, geometry: Geometry, shape: Shape, a: torch.Tensor, b: torch.Tensor
) -> torch.Tensor:
    """Returns fprop, dgrad or wgrad of `a` and `b`. The result has that `shape`."""
    stride, before, after, dilation, groups, mirrored = geometry
    d = a.new_zeros(shape)
    x, f, y = {"fprop": (a, b, d), "dgrad": (d, b, a), "wgrad": (b, d, a)}[operator]
    padded = F.pad(x, [pad for pair in zip(before, after, strict=True) for pad in pair[::-1]][::-1])
    images, outputs = padded.unflatten(1, (groups, -1)), y.unflatten(1, (groups, -1))
    for tap in itertools.product(*map(range, f.shape[2:])):
        starts = [
            gap * (count - 1 - at if mirrored else at)
            for at, count, gap in zip(tap, f.shape[2:], dilation, strict=True)
        ]
        ends = [
            first + step * size
            for first, step, size in zip(starts, stride, y.shape[2:], strict=True)
        ]
        index: list[slice] = [_ALL, _ALL, _ALL, *map(slice, starts, ends, stride)]
        window = images[tuple(index)]
        of_tap: tuple[slice | int, ...] = (_ALL, _ALL, *tap)
        weights = f[of_tap].unflatten(0, (groups, -1))
        if operator == "fprop":
            outputs += torch.einsum("ngc...,gkc->ngk...", window, weights)
        elif operator == "dgrad":
            window += torch.einsum("ngk...,gkc->ngc...", outputs, weights)
        else:
            weights += torch.einsum("ngkp,ngcp->gkc", outputs.flatten(3), window.flatten(3))
    if operator != "dgrad":
        return d
    inside = [slice(pad, pad + size) for pad, size in zip(before, x.shape[2:], strict=True)]
    return padded[(_ALL, _ALL, *inside)].contiguous()
