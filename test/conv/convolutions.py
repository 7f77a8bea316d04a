"""Random problems, and references that torch works out in float64."""

import random
from typing import NamedTuple

import torch
import torch.nn.functional as F

from gemm.products import wide

TORCHS = {1: F.conv1d, 2: F.conv2d, 3: F.conv3d}


class Sizes(NamedTuple):
    input: tuple
    weight: tuple
    stride: object = 1
    padding: object = 0
    dilation: object = 1
    groups: int = 1

    @property
    def rank(self):
        return len(self.weight) - 2

    @property
    def keywords(self):
        return dict(zip(self._fields[2:], self[2:], strict=True))


def random_sizes(seed):
    draw = random.Random(seed)
    rank = draw.choice((1, 2, 2, 2, 3))
    groups, channels, filters = draw.choice(
        [
            (1, draw.choice((1, 3, 8, 17, 64)), draw.choice((1, 7, 16, 40))),
            (1, draw.choice((3, 32, 130)), draw.choice((5, 33))),
            (draw.choice((2, 3)), draw.choice((1, 4, 19)), draw.choice((1, 2, 17))),
            (draw.choice((5, 16, 43)), 1, draw.choice((1, 1, 2))),
        ]
    )

    def each_axis(*choices):
        return tuple(draw.choice(choices) for _ in range(rank))

    taps, dilation = each_axis(1, 2, 3, 3, 7 - rank), each_axis(1, 1, 2, 3)
    stride, padding = each_axis(1, 1, 2, 3), each_axis(0, 0, 1, 2, 3)
    if draw.random() < 0.1:
        taps, stride, padding = each_axis(1), each_axis(1), each_axis(0)
    pixels = [
        max(gap * (count - 1) + 1 - 2 * pad, 1) + draw.randrange((40, 12, 5)[rank - 1])
        for count, gap, pad in zip(taps, dilation, padding, strict=True)
    ]
    input = (draw.choice((1, 2, 3)), groups * channels, *pixels)
    return Sizes(input, (groups * filters, channels, *taps), stride, padding, dilation, groups)


def channels_last(x):
    return x.movedim(1, -1).contiguous().movedim(-1, 1)


def reference(sizes, x, weight, bias=None):
    bias = None if bias is None else wide(bias).cpu()
    return TORCHS[sizes.rank](wide(x).cpu(), wide(weight).cpu(), bias, **sizes.keywords)


def reference_gradients(sizes, x, weight, gradient):
    leaves = [wide(each).cpu().detach().requires_grad_() for each in (x, weight)]
    return torch.autograd.grad(reference(sizes, *leaves), leaves, wide(gradient).cpu())
