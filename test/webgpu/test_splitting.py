"""Tensors past a binding, a buffer or an axis of workgroups."""

import pytest
import torch

import fewbits as fb
from reference import assert_same_bytes, sample
from webgpu_checks import check_against_cpu


@pytest.mark.parametrize(
    ("scheme", "shape"),
    [
        ("int8", (20_001,)),
        ("int8:row", (3, 8200)),
        ("int8:axis1", (3, 5003)),
        ("int8:axis1", (5, 7, 611)),
        ("int8:16x24", (2, 45, 200)),
        ("nvfp4", (70, 320)),
        ("int3:3:zp", (2001, 11)),
    ],
)
def test_under_low_limits(webgpu, cramped, scheme, shape):
    check_against_cpu(sample(shape), scheme)


@pytest.mark.parametrize(
    ("block", "shape"), [("tensor", (9001,)), ("axis1", (4500, 3)), ("5x30", (33, 301))]
)
def test_the_search_sums_in_one_order(webgpu, cramped, block, shape):
    x, scheme = sample(shape), f"int4:{block}:zp:mse"
    assert_same_bytes(webgpu.quantize(x, scheme), fb.quantize(x, scheme))


def test_given_scales_and_random_bits_follow_their_elements(webgpu, cramped):
    scale, zero_point = sample(6000).abs(), sample(6000, seed=1)
    options = {"scale": scale, "zero_point": zero_point, "rounding": "stochastic", "seed": 9}
    check_against_cpu(sample((3000, 5)).bfloat16(), "uint5:3", **options)


def test_linear_under_low_limits(webgpu, cramped):
    x, weight, bias = sample((21, 128)), fb.quantize(sample((500, 128)), "int4:32:zp"), sample(500)
    expected = x.double() @ weight.dequantize().double().T + bias
    torch.testing.assert_close(webgpu.linear(x, weight, bias).double(), expected, atol=1e-3, rtol=0)


def test_past_the_usual_limits(webgpu):
    """Over 128 MiB, and with an odd length over 65,535 workgroups."""
    x = sample(4099).repeat(8195)
    x[-1] = 1000
    assert_same_bytes(webgpu.quantize(x, "int8"), fb.quantize(x, "int8"))


def test_more_elements_than_a_shader_can_count(webgpu):
    with pytest.raises(ValueError, match="takes up to 4293918720 elements"):
        webgpu.fake_quantize(torch.zeros(1).expand(2**16, 2**16), "mxfp4")
