"""Gradients, and linear and matmul as torch operators."""

import pytest
import torch

import fewbits as fb
from gemm.products import ACTIVATIONS, assert_exact, assert_opcheck, exact, random, wide

BF16, F32, F64 = torch.bfloat16, torch.float32, torch.float64


def leaves(dtype, device, *shapes, make=random):
    return [make(dtype, shape, device, seed).requires_grad_() for seed, shape in enumerate(shapes)]


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_gradients_of_linear(activation):
    def layer(x, w, bias, residual):
        return fb.linear(x, w, bias, residual=residual, activation=activation)

    inputs = leaves(F64, "cpu", (2, 3, 4), (5, 4), (5,), (3, 1))
    assert torch.autograd.gradcheck(layer, inputs)
    assert torch.autograd.gradgradcheck(layer, inputs, fast_mode=True)


@pytest.mark.parametrize(
    "shapes",
    [
        ((4,), (4,)),
        ((4,), (2, 4, 3)),
        ((2, 3, 4), (4,)),
        ((2, 1, 3, 4), (2, 4, 2)),
        ((3, 4), (4, 2)),
    ],
    ids=str,
)
def test_gradients_of_matmul(shapes):
    assert torch.autograd.gradcheck(fb.matmul, leaves(F64, "cpu", *shapes))


def test_bfloat16_gradients(device):
    x, w = leaves(BF16, device, (2, 40, 64), (48, 64), make=exact)
    gradient = exact(BF16, (2, 40, 48), device)
    fb.linear(x, w).backward(gradient)
    assert_exact(x.grad, wide(gradient) @ wide(w))
    assert_exact(w.grad, wide(gradient).flatten(0, 1).t() @ wide(x).flatten(0, 1))


def test_gradients_pass_a_quantized_operand(device):
    q, gradient = exact("int4:8", (2, 6, 32), device), exact(F32, (2, 6, 6), device)
    (x,) = leaves(F32, device, (6, 32), make=exact)
    assert_exact(
        *torch.autograd.grad(fb.linear(x, q[0]), x, gradient[0]),
        wide(gradient @ wide(q).float()[0])[0],
    )
    expected = (wide(gradient).mT @ wide(q)).sum(0)
    assert_exact(*torch.autograd.grad(fb.linear(q, x), x, gradient), expected)


def test_opcheck(device, monkeypatch):
    x, w, bias = leaves(F32, device, (3, 32), (8, 32), (8,))
    q = random("int4:16:zp", (8, 32), device)
    assert_opcheck(monkeypatch, lambda: fb.linear(x, w, bias, activation="gelu"))
    assert_opcheck(monkeypatch, lambda: fb.linear(x, q, bias, in_scheme="int8", in_scale=0.05))
    assert_opcheck(monkeypatch, lambda: fb.matmul(x, w.detach().t(), activation="relu"))


def test_under_torch_compile(device):
    def network(x, first, second, bias):
        hidden = fb.linear(fb.quantize(x, "int8:row"), first, out_scheme="int8", out_scale=0.25)
        wider = fb.matmul(hidden, second, activation="relu", out_scheme="e4m3:row")
        return fb.linear(wider, second, bias) + torch.nn.functional.linear(x, first)

    first, second = random("int8:row", (16, 32), device), random("nvfp4", (16, 48), device)
    compiled = torch.compile(network, fullgraph=True, backend="aot_eager")
    for rows in (5, 9):
        x, bias = leaves(F32, device, (rows, 32), (16,))
        results = [function(x, first, second, bias) for function in (compiled, network)]
        assert torch.equal(*results)
        gradients = [torch.autograd.grad(y.square().sum(), (x, bias)) for y in results]
        torch.testing.assert_close(*gradients)


def test_meta_tensors():
    y = fb.linear(torch.empty(2, 3, 8, device="meta", dtype=BF16), torch.empty(5, 8, device="meta"))
    assert (y.shape, y.dtype, y.device.type) == ((2, 3, 5), BF16, "meta")
