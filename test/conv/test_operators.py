"""Gradients, and the convolutions as torch operators."""

import pytest
import torch
import torch.nn.functional as F

import fewbits as fb
from conv.convolutions import Sizes, channels_last, reference_gradients
from gemm.products import assert_exact, assert_opcheck, exact, random

F32, F64 = torch.float32, torch.float64


def leaves(dtype, device, *shapes):
    return [random(dtype, each, device, seed).requires_grad_() for seed, each in enumerate(shapes)]


@pytest.mark.parametrize("activation", [None, "gelu"])
def test_gradients_of_gradients(activation):
    def layer(x, weight, bias, residual):
        return fb.conv2d(
            x, weight, bias, (2, 1), 1, (1, 2), 2, residual=residual, activation=activation
        )

    inputs = leaves(F64, "cpu", (2, 4, 4, 3), (4, 2, 3, 2), (4,), (4, 1, 3))
    assert torch.autograd.gradcheck(layer, inputs, fast_mode=True)
    assert torch.autograd.gradgradcheck(layer, inputs, fast_mode=True)


@pytest.mark.parametrize("scheme", ["uint8:zp", "int4:axis0", "mxfp8:along1"])
def test_gradients_pass_a_quantized_operand(scheme, device):
    sizes = Sizes((2, 8, 6, 5), (6, 4, 3, 3), 2, 1, 1, 2)
    gradient = exact(F32, (2, 6, 3, 3), device)
    for plain in (0, 1):
        kinds = (scheme, F32) if plain else (F32, scheme)
        pair = [exact(*each, device) for each in zip(kinds, sizes, strict=False)]
        pair[plain].requires_grad_()
        (found,) = torch.autograd.grad(fb.conv2d(*pair, **sizes.keywords), pair[plain], gradient)
        assert_exact(found.cpu(), reference_gradients(sizes, *pair, gradient)[plain])


def test_opcheck(device, monkeypatch):
    x, w, bias = leaves(F32, device, (2, 4, 5, 5), (6, 4, 3, 3), (6,))
    q = random("int8:axis0", w.shape, device)
    assert_opcheck(monkeypatch, lambda: fb.conv2d(x, w, bias, 2, 1, activation="relu"))
    assert_opcheck(monkeypatch, lambda: fb.conv2d(x, q, bias, padding="same"))


def test_under_torch_compile(device):
    def network(x, first, second, bias):
        hidden = fb.conv2d(
            fb.quantize(x, "uint8:zp"), first, None, 2, 1, out_scheme="int8", out_scale=0.25
        )
        y = fb.conv2d(hidden, second, bias, padding="same", groups=2, activation="relu")
        return y + F.conv2d(x, first, stride=(2, 2), padding=[1, 1])

    first, second = random("int8:axis0", (8, 3, 3, 3), device), random("int4", (8, 4, 2, 3), device)
    compiled = torch.compile(network, fullgraph=True, backend="aot_eager")
    for shape, arrange in (((2, 3, 7, 8), torch.clone), ((3, 3, 9, 6), channels_last)):
        x, bias = arrange(random(F32, shape, device)).requires_grad_(), *leaves(F32, device, (8,))
        results = [function(x, first, second, bias) for function in (compiled, network)]
        assert torch.equal(*results)
        assert results[0].stride() == results[1].stride()
        gradients = [torch.autograd.grad(y.square().sum(), (x, bias)) for y in results]
        torch.testing.assert_close(*gradients)


def test_meta_tensors():
    x = torch.empty(2, 3, 8, device="meta", dtype=torch.bfloat16)
    y = fb.conv1d(x, torch.empty(5, 3, 3, device="meta"), stride=2)
    assert (y.shape, y.dtype, y.device.type) == ((2, 5, 3), torch.bfloat16, "meta")
