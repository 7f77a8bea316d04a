"""Grouped and depthwise convolutions of 8-bit integers have a tensor-core kernel of their own."""

import random

import pytest
import torch

import fewbits as fb
from conv.convolutions import Sizes, channels_last, reference
from conv.test_gpu_kernels import ZEROS, check_forward
from gemm.products import assert_exact, exact, wide

F32 = torch.float32
INT8 = ("int8", "int8:axis0")
DEPTHWISE = Sizes((2, 48, 9, 17), (48, 1, 3, 3), 1, 1, groups=48)


@pytest.mark.parametrize(
    ("kinds", "sizes"),
    [
        (ZEROS, DEPTHWISE),
        (INT8, Sizes((1, 16, 15, 12), (16, 1, 7, 7), 1, 3, groups=16)),
        (INT8, Sizes((1, 16, 11, 12), (32, 1, 3, 2), (2, 1), (0, 2), (1, 3), 16)),
        (ZEROS, Sizes((2, 32, 8, 9), (32, 4, 3, 3), 2, 1, groups=8)),
        (ZEROS, Sizes((1, 64, 5, 5), (64, 32, 3, 3), 1, 1, groups=2)),
        (INT8, Sizes((2, 32, 150), (32, 2, 5), 2, 2, groups=16)),
    ],
    ids=["depthwise", "7 x 7", "two filters", "groups of 4", "groups of 32", "a line"],
)
def test_forward(kinds, sizes, gpu):
    assert check_forward(kinds, sizes, gpu).startswith("grouped mma.sync")


@pytest.mark.parametrize(
    "result",
    [
        {"out_dtype": torch.bfloat16, "activation": "relu"},
        {"out_scheme": "int8", "out_scale": 0.5, "activation": "relu"},
        {"out_scheme": "uint8", "out_scale": 0.25, "out_zero_point": 9},
        {"out_scheme": "e4m3", "out_scale": 0.5},
        {"out_scheme": "int8"},
    ],
    ids=str,
)
def test_every_result_has_the_cpus_bits(result, gpu):
    x, weight = exact(ZEROS[0], DEPTHWISE.input, "cpu"), exact(ZEROS[1], DEPTHWISE.weight, "cpu", 1)
    operands = (channels_last(x), weight, exact(F32, (48,), "cpu"))
    expected = fb.conv2d(*operands, **DEPTHWISE.keywords, **result)
    moved = [each.to(gpu) for each in operands]
    assert fb.explain(fb.conv2d, *moved, **DEPTHWISE.keywords, **result).startswith("grouped")
    assert torch.equal(
        wide(fb.conv2d(*moved, **DEPTHWISE.keywords, **result)).cpu(), wide(expected)
    )


def test_a_data_gradient_runs_the_filter_backwards(gpu):
    x, weight = exact("int8", (1, 32, 6, 7), gpu), exact("int8", (32, 4, 3, 2), gpu, 1)
    keywords = {"padding": (1, 0), "dilation": (1, 2), "groups": 8}
    assert fb.explain(fb.conv_transpose2d, x, weight, **keywords).startswith("grouped")
    expected = torch.conv_transpose2d(wide(x).cpu(), wide(weight).cpu(), **keywords)
    assert_exact(fb.conv_transpose2d(x, weight, **keywords).cpu(), expected)


@pytest.mark.parametrize("stages", [1, 2])
def test_a_block_goes_from_tile_to_tile(stages, cuda):
    sizes = Sizes((40, 64, 57, 55), (64, 1, 3, 3), 1, 1, groups=64)
    x, weight = exact(ZEROS[0], sizes.input, cuda), exact(ZEROS[1], sizes.weight, cuda, 1)
    plan = fb.conv.Conv(*ZEROS, F32, family="grouped mma.sync", tile=(64, 32, 9), stages=stages)
    assert_exact(plan(x, weight, **sizes.keywords).cpu(), reference(sizes, x, weight))


@pytest.mark.parametrize("seed", range(24))
def test_random_sizes(seed, cuda):
    draw = random.Random(seed)
    rank, channels = draw.choice((1, 2, 2)), draw.choice((1, 1, 2, 4, 8, 16, 32))

    def each(*values):
        return tuple(draw.choice(values) for _ in range(rank))

    groups = 32 // channels * draw.choice((2, 3, 5, 9))
    input = (draw.choice((1, 3)), groups * channels, *each(9, 14, 31))
    weight = (groups * channels * draw.choice((1, 1, 2)), channels, *each(1, 2, 3, 3, 5))
    sizes = Sizes(input, weight, each(1, 1, 2, 3), each(0, 1, 2), each(1, 1, 2), groups)
    check_forward([ZEROS, INT8][seed % 2], sizes, cuda)
