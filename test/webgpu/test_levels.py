"""Levels and rotations on an adapter, against the CPU's kernels."""

import pytest
import torch

import fewbits as fb
import strategies
from reference import assert_same, sample
from webgpu_checks import check_against_cpu

_ALL = [*strategies.NAMED_WITH_LEVELS, *strategies.UNNAMED_WITH_LEVELS, "q4_k:had32"]
_QUICK = ("hif4", "mx6", "q4_k", "int4:4x8:uint4:8x16:hif8:tensor:f16")
SCHEMES = [x if x in _QUICK else pytest.param(x, marks=pytest.mark.slow) for x in _ALL]


def check_decoding(webgpu, w):
    assert_same(webgpu.dequantize(w), w.dequantize())
    x = sample((3, w.shape[1]))
    expected = x.double() @ w.dequantize().double().t()
    # The norms bound the sum of the products' magnitudes in any basis.
    bound = 2.0**-24 * w.shape[1] * x.norm(dim=1)[:, None] * w.dequantize().norm(dim=1)
    assert ((webgpu.linear(x, webgpu.upload(w)) - expected).abs() <= bound).all()


@pytest.mark.parametrize("scheme", SCHEMES)
def test_decoding_and_multiplying(webgpu, scheme):
    w = fb.quantize(sample((16, 512 if scheme in _ALL[::2] else 300)), scheme)
    check_decoding(webgpu, w)
    assert torch.equal(webgpu.upload(w[8:]).download().dequantize(), w.dequantize()[8:])


@pytest.mark.parametrize("scheme", ["q4_k", "int4:32:had32", "int8:row:had4:along0"])
def test_tensors_beyond_one_binding(webgpu, cramped, scheme):
    check_decoding(webgpu, fb.quantize(sample((40, 256)), scheme))


@pytest.mark.parametrize("scheme", ["e2m1:16:ue5m3fn:global", "int4:8:e5m2", "int4:32:had32:seed5"])
def test_quantizing(webgpu, scheme):
    check_against_cpu(sample((5, 75)).bfloat16(), scheme)


def test_it_does_not_choose_levels(webgpu):
    with pytest.raises(ValueError, match="does not choose its scales"):
        webgpu.quantize(torch.ones(64), "hif4")
