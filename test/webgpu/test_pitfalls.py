"""Faults that other low-precision libraries have had, with the right values written out."""

import math

import pytest
import torch

import fewbits as fb
from reference import assert_same, sample

TOO_LARGE = [448, 464, 465, 1000, -1000]


@pytest.mark.parametrize(
    ("x", "scheme", "options", "expected"),
    [
        ([1 + 2**-11, 1 + 3 * 2**-11], "f16", {}, [1, 1 + 2**-9]),
        ([1 + 2**-11], "f16", {"rounding": "nearest_away"}, [1 + 2**-10]),
        ([1e-6, 2**-25, 3 * 2**-25], "f16", {}, [17 * 2**-24, 0, 2**-23]),
        ([2.500004, 2.5], "e2m1", {}, [3, 2]),
        ([3.0], "f32", {"rounding": "up"}, [3]),
        ([math.inf, -math.inf, 1e30], "int8", {"scale": 1, "zero_point": 0}, [127, -128, 127]),
        (TOO_LARGE, "e4m3", {}, [448, 448, 448, 448, -448]),
        (TOO_LARGE, "e4m3", {"overflow": "special"}, [448, 448, math.nan, math.nan, math.nan]),
        ([957] * 32, "mxfp8", {}, [896] * 32),
        ([957] * 32, "mxfp8:rceil", {}, [960] * 32),
        ([[0] * 32, [1] * 32], "e4m3:row", {}, [[0] * 32, [1] * 32]),
    ],
)
def test_known_values(webgpu, x, scheme, options, expected):
    x = torch.tensor(x, dtype=torch.float32)
    assert_same(webgpu.fake_quantize(x, scheme, **options), expected)
    assert_same(webgpu.quantize(x, scheme, **options).dequantize(), expected)


def test_nan_stays_where_it_has_no_code(webgpu):
    assert webgpu.fake_quantize(torch.tensor([math.nan]), "e2m1").isnan()


def test_the_ends_of_an_e8m0_scale(webgpu):
    q = fb.quantize(torch.ones(2, 32), "mxfp8", scale=1.0)
    q.scale.view(torch.uint8).copy_(torch.tensor([[0], [255]]))
    assert_same(webgpu.dequantize(q)[:, 0], [2**-127, math.nan])


def test_a_scale_does_not_underflow_with_half_input(webgpu):
    x = torch.tensor([0, 0, 0.1, 0.1]).half()
    assert_same(webgpu.fake_quantize(x, "e5m2:row"), x)


def test_a_sum_is_scaled_before_it_is_narrowed(webgpu):
    weight = fb.quantize(torch.full((1, 64), 2688 / 4096), "nvfp4", global_scale=2**-12)
    assert webgpu.linear(torch.full((1, 64), 64.0).bfloat16(), weight, out_dtype=torch.half) == 2688


def test_more_than_2_to_the_31_elements(webgpu, gpu):
    if gpu.adapter.kind != "discrete":
        pytest.skip("needs 6 GiB on a real GPU")
    x = torch.zeros(2**15 + 1, 2**16, dtype=torch.bfloat16)
    x[-2:] = sample((2, 2**16))
    q, expected = webgpu.quantize(x, "mxfp4"), fb.quantize(x[-3:], "mxfp4")
    assert_same(q[-3:].dequantize(), expected.dequantize())
