"""Tensors, arrays and buffers going in and out, adapters, and errors."""

import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch

import fewbits as fb
from fewbits.webgpu import _devices
from reference import assert_same, assert_same_bytes, sample
from webgpu_checks import check_against_cpu

X = sample((6, 32))


def test_buffers_stay_on_the_adapter_between_calls(webgpu):
    x, expected = webgpu.upload(X), fb.quantize(X, "nvfp4")
    q = webgpu.quantize(x, "nvfp4")
    assert (q.shape, q.dtype, q.scheme, q.nbytes) == (
        X.shape,
        X.dtype,
        expected.scheme,
        expected.nbytes,
    )
    assert_same_bytes(q.download(), expected)
    for y in (webgpu.dequantize(q), webgpu.fake_quantize(x, "nvfp4")):
        assert isinstance(y, webgpu.Buffer) and y.adapter == x.adapter
        assert_same(y.download(), expected.dequantize())
    assert webgpu.min_max(x) == tuple(X.aminmax())
    transposed = webgpu.upload(expected.t())
    assert_same(webgpu.dequantize(transposed).download(), expected.dequantize().t())


def test_what_is_quantized_here_loads_anywhere(webgpu, tmp_path):
    torch.save(webgpu.quantize(X, "nvfp4"), tmp_path / "weight.pt")
    assert_same_bytes(torch.load(tmp_path / "weight.pt"), fb.quantize(X, "nvfp4"))


def test_arrays(webgpu):
    frozen = X.numpy().copy()
    frozen.flags.writeable = False
    for x in (
        X.numpy(),
        X.numpy()[::-1],
        X.numpy().T,
        X.numpy().astype(">f4"),
        frozen,
        np.float32(3),
    ):
        y = webgpu.fake_quantize(x, "e4m3")
        assert isinstance(y, np.ndarray) and y.dtype == np.float32
        assert_same(y, fb.fake_quantize(torch.tensor(x.tolist()), "e4m3"))
    assert_same_bytes(webgpu.quantize(X.numpy(), "nvfp4"), fb.quantize(X, "nvfp4"))
    assert webgpu.min_max(frozen) == (frozen.min(), frozen.max())


def test_out(webgpu):
    expected = fb.quantize(X, "nvfp4")
    for place in (torch.clone, lambda x: x.numpy().copy(), webgpu.upload):
        x, other = place(X), place(X * 100)
        q = webgpu.quantize(other, "nvfp4")
        assert webgpu.quantize(x, "nvfp4", out=q) is q
        assert webgpu.dequantize(q, out=other) is other
        assert webgpu.fake_quantize(x, "nvfp4", out=x) is x
        for y in (x, other):
            assert_same(y.download() if isinstance(y, webgpu.Buffer) else y, expected.dequantize())


def test_an_overwritten_buffer_keeps_no_old_bits(webgpu):
    x = sample((5, 7))
    q = webgpu.quantize(webgpu.upload(-x * 9), "int3:3:zp")
    webgpu.quantize(webgpu.upload(x), "int3:3:zp", out=q)
    assert_same_bytes(q.download(), fb.quantize(x, "int3:3:zp"))


def test_a_scale_may_be_a_buffer(webgpu):
    scale = X[:, 0].abs()
    q = webgpu.quantize(X, "int8:row", scale=webgpu.upload(scale))
    assert_same_bytes(q, fb.quantize(X, "int8:row", scale=scale))


@pytest.mark.parametrize("shape", [(0, 64), (3, 0), ()])
@pytest.mark.parametrize("scheme", ["int8", "int8:row"])
def test_empty_tensors_and_single_numbers(webgpu, shape, scheme):
    check_against_cpu(sample(shape), scheme)


def test_a_view_is_read_no_further_than_its_end(webgpu):
    x = torch.tensor([7.0] * 64 + [0.875, 1e30, 1e30])[:65]
    q = webgpu.quantize(x, "int4[-7,7]:64")
    assert q.scale.tolist() == [1, 0.125]
    assert_same(webgpu.dequantize(q), x)
    check_against_cpu(sample((3, 4, 6))[:, ::2], "int8")


def test_a_seed_is_drawn_from_torch(webgpu):
    def drawn(library):
        torch.manual_seed(4)
        return [library.fake_quantize(X, "e2m1", rounding="stochastic") for _ in range(2)]

    first, second = drawn(webgpu)
    assert not torch.equal(first, second)
    assert_same(second, drawn(fb)[1])


@pytest.mark.parametrize("clip_grad", [False, True])
def test_gradients(webgpu, clip_grad):
    def gradient(library):
        x = X.t().clone().requires_grad_()
        y = library.fake_quantize(x, "int4", scale=0.2, clip_grad=clip_grad)
        return torch.autograd.grad(y.mul_(2), x, torch.ones_like(y))[0]

    assert_same(gradient(webgpu), gradient(fb))
    assert (gradient(webgpu) == 0).any() == clip_grad


def test_pipelines_serve_every_shape(webgpu, gpu):
    assert isinstance(gpu.pipelines, fb.CompileCache)
    webgpu.fake_quantize(X, "int8:row")
    count = gpu.pipelines.size()
    webgpu.fake_quantize(sample((11, 200)), "int8:row")
    assert 0 < count == gpu.pipelines.size()


def test_choosing_an_adapter(webgpu, monkeypatch):
    last = webgpu.adapters()[-1]
    for choice in (last, last.index, str(last).upper()):
        assert str(webgpu.upload(X, adapter=choice).adapter) == str(last)
    monkeypatch.setenv("FEWBITS_WEBGPU_ADAPTER", str(last.index))
    assert webgpu.upload(X).adapter == last
    monkeypatch.setenv("FEWBITS_WEBGPU_ADAPTER", "abacus")
    with pytest.raises(ValueError, match="FEWBITS_WEBGPU_ADAPTER is 'abacus', but there are only"):
        webgpu.quantize(X, "int8")
    with pytest.raises(ValueError, match="quantize: adapter is 99"):
        webgpu.quantize(X, "int8", adapter=99)


def test_bad_arguments(webgpu):
    x, q = webgpu.upload(X), fb.quantize(X, "int8")
    fake, quantize, dequantize = webgpu.fake_quantize, webgpu.quantize, webgpu.dequantize
    for error, message, call in [
        (TypeError, "a tensor, an array or a Buffer, not list", lambda: fake([1.0], "int8")),
        (TypeError, "x is int64", lambda: fake(np.arange(3), "int8")),
        (TypeError, "x is torch.int64", lambda: webgpu.upload(torch.arange(3))),
        (TypeError, "quantized already", lambda: quantize(webgpu.upload(q), "int8")),
        (TypeError, "q must be a QuantizedTensor", lambda: dequantize(x)),
        (TypeError, "NumPy lacks", lambda: fake(X.numpy(), "int8", out_dtype=torch.bfloat16)),
        (TypeError, "out must be a Buffer exactly when", lambda: fake(x, "int8", out=X)),
        (TypeError, "out must be a Buffer exactly when", lambda: dequantize(q, out=x)),
        (TypeError, "out must be a QuantizedBuffer", lambda: quantize(x, "int8", out=q)),
        (TypeError, r"call .download\(\) first", lambda: pickle.dumps(x)),
        (ValueError, "is on meta", lambda: fake(X.to("meta"), "int8")),
        (ValueError, "out has the shape", lambda: fake(x, "int8", out=webgpu.upload(X[0]))),
        (ValueError, "the result is int4", lambda: quantize(X, "int4", out=q)),
        (ValueError, "scale has 32 entries", lambda: quantize(x, "int8:row", scale=X[0].abs())),
        (ValueError, "out_dtype=torch.float32", lambda: fake(X.bfloat16(), "fixed16.8")),
        (ValueError, "no gradient", lambda: fake(X, "int8", out=X.clone().requires_grad_())),
        (ValueError, "no elements", lambda: webgpu.min_max(X[:0])),
    ]:
        with pytest.raises(error, match=message):
            call()


def test_without_an_adapter(monkeypatch):
    monkeypatch.setattr(_devices, "_found", dict)
    assert fb.webgpu.adapters() == []
    with pytest.raises(RuntimeError, match="apt install mesa-vulkan-drivers libvulkan1"):
        fb.webgpu.quantize(X, "int8")


@pytest.mark.slow
def test_without_wgpu():
    program = """
import sys
sys.modules["wgpu"] = None
import fewbits, fewbits._cli, torch
fewbits._cli.main(["wgsl", "int8"])
fewbits.webgpu.quantize(torch.ones(2), "int8")
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "fn fake_quantize" in result.stdout
    assert "fewbits[webgpu]: pip install wgpu" in result.stderr
