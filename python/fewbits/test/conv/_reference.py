"""The three operators as sums over taps, in int64 or float64, with no code of the kernels."""

import itertools
from typing import Any

import torch
import torch.nn.functional as F

from ...conv._geometry import Task

_WHOLE: tuple[Any, ...] = (slice(None),)


def convolve(task: Task, a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    stride, before, after, dilation, groups, mirrored = task.geometry
    d = a.new_zeros(task.shape)
    x, f, y = {"fprop": (a, b, d), "dgrad": (d, b, a), "wgrad": (b, d, a)}[task.operator]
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
        window = images[(*_WHOLE * 3, *map(slice, starts, ends, stride))]
        weights = f[(*_WHOLE * 2, *tap)].unflatten(0, (groups, -1))
        if task.operator == "fprop":
            outputs += torch.einsum("ngc...,gkc->ngk...", window, weights)
        elif task.operator == "dgrad":
            window += torch.einsum("ngk...,gkc->ngc...", outputs, weights)
        else:
            weights += torch.einsum("ngkp,ngcp->gkc", outputs.flatten(3), window.flatten(3))
    if task.operator != "dgrad":
        return d
    inside = [slice(pad, pad + size) for pad, size in zip(before, x.shape[2:], strict=True)]
    return padded[(*_WHOLE * 2, *inside)].contiguous()
