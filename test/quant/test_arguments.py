"""out=, gradients, and the errors that bad input gets."""

import numpy as np
import pytest
import torch

import fewbits as fb
from reference import assert_same

X = torch.linspace(-3, 3, 128).view(4, 32)


@pytest.mark.parametrize("scheme", ["e4m3", "int4:16:zp", "nvfp4", "int8:axis1", "int4:row:mse"])
def test_out_may_be_anything_of_the_right_shape(scheme, device):
    x = X.to(device)
    expected, q = fb.fake_quantize(x, scheme), fb.quantize(x, scheme)
    for out in (
        torch.empty_like(x),
        x.new_empty(32, 4).t(),
        x.new_empty(4, 64)[:, ::2],
        x.double(),
    ):
        assert fb.fake_quantize(x, scheme, out=out) is out
        assert_same(out, expected)
        assert q.dequantize(out=out.zero_()) is out
        assert_same(out, expected)
    same = x.clone()
    assert_same(fb.fake_quantize(same, scheme, out=same), expected)
    shifted = torch.cat([x, x])
    assert_same(fb.fake_quantize(shifted[:4], scheme, out=shifted[1:5]), expected)


@pytest.mark.parametrize("rounding", [None, "stochastic"])
def test_quantize_into_a_tensor_that_lies_in_another_order(rounding, device):
    x, options = X.to(device), {"rounding": rounding, "seed": 1}
    out = fb.quantize(x.new_ones(32, 4).t(), "int4:16:zp")
    assert fb.quantize(x, "int4:16:zp", out=out, **options) is out
    assert_same(out.dequantize(), fb.fake_quantize(x, "int4:16:zp", **options))


def test_requantizing_with_the_scales_of_out(device):
    q = fb.quantize(X.to(device), "uint8:row:zp")
    expected = fb.fake_quantize(2 * X, q.scheme, scale=q.scale.cpu(), zero_point=q.zero_point.cpu())
    fb.quantize(2 * X.to(device), q.scheme, scale=q.scale, zero_point=q.zero_point, out=q)
    assert_same(q.dequantize(), expected)


def test_autograd_notices_a_write_to_out():
    weight, saved = torch.ones(3, requires_grad=True), torch.ones(3)
    loss = (weight * saved).sum()
    fb.fake_quantize(torch.zeros(3), "e4m3", out=saved)
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        loss.backward()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64], ids=str)
def test_gradients(dtype, device):
    x = torch.tensor(
        [-9, -8.25, 0.3, 7.25, 7.5, np.inf], dtype=dtype, device=device
    ).requires_grad_()
    incoming = torch.arange(1.0, 7.0, device=device)
    for clip_grad, expected in ((False, [1, 2, 3, 4, 5, 6]), (True, [0, 2, 3, 4, 0, 0])):
        y = fb.fake_quantize(x, "int4", scale=1.0, clip_grad=clip_grad, out_dtype=torch.float32)
        assert torch.autograd.grad(y, x, incoming)[0].tolist() == expected
    assert not fb.quantize(x, "e4m3").requires_grad


def test_inference_mode_and_meta_tensors():
    with torch.inference_mode():
        y = X.clone()
        fb.fake_quantize(y, "mxfp4", out=y)
        assert_same(fb.quantize(X, "mxfp4").t().reshape(1, 32, 4).dequantize()[0].t(), y)
    q = fb.quantize(X.to("meta"), "nvfp4")
    assert (q.nbytes, q.dequantize().shape) == (fb.quantize(X, "nvfp4").nbytes, X.shape)


@pytest.mark.parametrize("function", [fb.quantize, fb.fake_quantize])
@pytest.mark.parametrize(
    ("x", "scheme", "options", "error", "message"),
    [
        (X.int(), "e4m3", {}, TypeError, r"x is torch.int32.*\.float\(\)"),
        (X.numpy(), "e4m3", {}, TypeError, "x must be a torch.Tensor"),
        (X.to_sparse(), "e4m3", {}, TypeError, "sparse"),
        (X, "e4m3x", {}, ValueError, "did you mean 'e4m3'"),
        (X, 8, {}, TypeError, "scheme must be"),
        (X, "int8:axis2", {}, ValueError, r"axis 2.*\(4, 32\)"),
        (X[0], "int8:2x2", {}, ValueError, "two axes"),
        (X, "e4m3", {"rounding": "nearest"}, ValueError, "rounding.*nearest_even"),
        (X, "e4m3", {"overflow": "clip"}, ValueError, "overflow.*saturate"),
        (X, "e4m3", {"offset": -1}, ValueError, "offset"),
        (X, "e4m3", {"rounding": "stochastic", "seed": 0.5}, TypeError, "seed"),
        (X, "e4m3", {"rounding": "stochastic", "seed": 2**64}, ValueError, "seed"),
        (X, "e4m3", {"rounding": "stochastic", "seed": torch.arange(2)}, TypeError, "seed"),
        (X, "int8:row", {"scale": torch.ones(3)}, ValueError, "scale has 3 entries.*1 or 4"),
        (X, "int8", {"scale": -1}, ValueError, "scale is -1"),
        (X, "int8", {"scale": np.nan}, ValueError, "scale is nan"),
        (X, "int8:row", {"scale": [1, 1, -1, 1]}, ValueError, "scale has an entry outside"),
        (X, "int8", {"scale": ["1"]}, TypeError, "scale must hold real numbers"),
        (X, "int8", {"scale": [1j]}, TypeError, "scale must hold real numbers"),
        (X, "int8", {"scale": "1"}, TypeError, "scale must be"),
        (X, "int8", {"scale": torch.ones(2, device="meta")}, ValueError, "scale is on meta"),
        (X, "int4", {"zero_point": 8}, ValueError, "zero_point is 8.*-8 to 7"),
        (X, "e4m3", {"zero_point": 1}, ValueError, "integer element"),
        (X, "nvfp4", {"scale": 1.0}, ValueError, "needs global_scale"),
        (X, "nvfp4", {"global_scale": torch.ones(1).half()}, TypeError, "must be float32"),
        (X, "nvfp4", {"global_scale": torch.ones(8)}, ValueError, "global_scale has 8"),
        (X, "e4m3", {"out": torch.empty(3)}, (TypeError, ValueError), "out "),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input(function, x, scheme, options, error, message):
    with pytest.raises(error, match=message):
        function(x, scheme, **options)


def test_other_bad_calls():
    with pytest.raises(ValueError, match=r"out_dtype=torch.float32"):
        fb.fake_quantize(X.bfloat16(), "fixed16.8")
    with pytest.raises(ValueError, match=r"dtype=torch.float64"):
        fb.quantize(X, "fixed32.16").dequantize()
    with pytest.raises(TypeError, match=r"out is torch.float32"):
        fb.fake_quantize(X, "e4m3", out=X.clone(), out_dtype=torch.float16)
    with pytest.raises(ValueError, match="gradient"):
        fb.fake_quantize(X.clone().requires_grad_(), "e4m3", out=X.clone())
    with pytest.raises(ValueError, match="out is QuantizedTensor"):
        fb.quantize(X, "mxfp4", out=fb.quantize(X, "nvfp4"))
    with pytest.raises(ValueError, match="no elements"):
        fb.min_max(X[:0])


def test_scales_given_as_lists_are_captured_in_a_cuda_graph(cuda):
    x, graph = torch.randn(300, 16, device=cuda), torch.cuda.CUDAGraph()
    given = {"scale": [0.01 + row / 7000 for row in range(300)], "zero_point": [3, -5, 0] * 100}

    def rounded():
        q = fb.quantize(x, "int8:row", **given)
        return q.dequantize(), fb.fake_quantize(x, "int8:row", scale=np.array(given["scale"]))

    rounded()
    with torch.cuda.graph(graph):
        captured = rounded()
    x.normal_()
    graph.replay()
    assert all(map(torch.equal, captured, rounded()))


def test_autograd_notices_a_write_to_a_quantized_out():
    weight = fb.quantize(torch.ones(4, 8), "int8:row")
    version = weight._version
    fb.quantize(torch.zeros(4, 8), "int8:row", out=weight)
    assert weight._version > version
