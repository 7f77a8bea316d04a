"""Operands that an adapter cannot read, or whose gradient it would lose, are refused."""

import pytest
import torch

import fewbits as fb
from without_memory import each_maker, refused


@each_maker
def test_a_tensor_without_memory_is_refused(webgpu, make):
    x, weight = torch.ones(24), fb.quantize(torch.ones(24, 24), "int8")
    for use in (
        webgpu.upload,
        webgpu.min_max,
        lambda bad: webgpu.quantize(bad, "int8"),
        lambda bad: webgpu.fake_quantize(x, "int8", out=bad),
        lambda bad: webgpu.fake_quantize(x.view(24, 1), "int8:row", scale=bad),
        lambda bad: webgpu.linear(bad, weight),
        lambda bad: webgpu.linear(x, weight, bad),
    ):
        with refused():
            use(make())


def test_freed_codes_are_refused(webgpu):
    x = torch.ones(4, 8)
    q = fb.quantize(x, "int8:row")
    q._codes.untyped_storage().resize_(0)
    for use in (
        webgpu.upload,
        webgpu.dequantize,
        lambda bad: webgpu.linear(x, bad),
        lambda bad: webgpu.quantize(x, "int8:row", out=bad),
    ):
        with refused():
            use(q)


def test_a_scale_does_not_lose_its_gradient_silently(webgpu):
    x, scale = torch.ones(4), torch.tensor(0.5, requires_grad=True)
    with pytest.raises(ValueError, match="scale requires a gradient"):
        webgpu.fake_quantize(x, "int8", scale=scale)
    with torch.no_grad():
        assert torch.equal(webgpu.fake_quantize(x, "int8", scale=scale), x)
