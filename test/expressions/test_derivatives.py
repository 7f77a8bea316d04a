"""Derivatives of fused products, and their life under tracers and in CUDA graphs."""

import io

import pytest
import torch
import torch.nn.functional as F

import fewbits as fb
from fewbits._ops.epilogues import composed
from fewbits.gemm import Gemm
from gemm.products import assert_opcheck, random

F32, F64 = torch.float32, torch.float64
SWIGLU = fb.Expression(lambda gate, up: F.silu(gate) * up)


def leaves(device, *shapes, dtype=F64):
    return [random(dtype, shape, device, i).requires_grad_() for i, shape in enumerate(shapes)]


def gated(g, u, row, column, number):
    return F.silu(g) * u * row + number, torch.tanh(u + column)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, g, u, bias, row, column: fb.linear(
            x, (g, u), (None, bias), epilogue=gated, inputs=(row, column, 0.5)
        ),
        lambda x, g, u, bias, row, column: fb.linear(
            x, (g, u[:2]), (bias, bias[:2]), activation="gelu", residual=row
        ),
        lambda x, g, u, bias, row, column: fb.linear(x, (g, u))[1],
        lambda x, g, u, bias, row, column: fb.conv1d(
            x.t()[None], g[..., None], bias, epilogue=torch.mul, inputs=(column[:, None],)
        ),
    ],
)
def test_both_modes_agree_with_finite_differences(function, device):
    given = leaves(device, (3, 5), (4, 5), (4, 5), (4,), (3, 1), (4,))
    assert torch.autograd.gradcheck(function, given, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(function, given, fast_mode=True)


def assert_same_gradients(ours, theirs, given):
    torch.testing.assert_close(ours, theirs)
    weights = torch.randn_like(ours)
    pairs = (torch.autograd.grad(y, given, weights) for y in (ours, theirs))
    torch.testing.assert_close(*pairs, rtol=1e-4, atol=1e-4)


def test_alpha_gets_a_gradient(device):
    a, b, c, alpha = given = leaves(device, (3, 5), (5, 4), (3, 4), (1,), dtype=F32)
    ours = Gemm(F32, F32, activation="tanh")(a, b, c, alpha=alpha)
    assert_same_gradients(ours, torch.tanh(alpha * (a @ b) + c), given)


def test_a_learned_scale_within_an_epilogue(device):
    x, w = leaves(device, (6, 5), (4, 5), dtype=F32)
    scale = torch.full((6, 1), 0.3, device=device, requires_grad=True)

    def function(y, scale):
        return fb.fake_quantize(y, "int4:row", scale=scale, clip_grad=True)

    ours = fb.linear(x, w, epilogue=function, inputs=(scale,))
    assert_same_gradients(ours, function(fb.linear(x, w), scale), (x, w, scale))


def test_gradients_pass_packed_weights_and_quantized_results(device):
    (x,) = leaves(device, (6, 32), dtype=F32)
    gate, up = (random("int4:32", (32, 32), device, seed) for seed in (1, 2))
    ours = fb.linear(x, (gate, up), epilogue=SWIGLU, out_scheme="mxfp8").dequantize()
    theirs = fb.fake_quantize(SWIGLU(x @ gate.dequantize().t(), x @ up.dequantize().t()), "mxfp8")
    assert_same_gradients(ours, theirs, [x])


def test_rows_after_the_last_group_give_an_input_no_gradient():
    a, r = leaves("cpu", (6, 4), (4,), dtype=F32)
    offsets = torch.tensor([2, 4], dtype=torch.int32)
    Gemm(F32, F32, epilogue=torch.add)(
        a, torch.ones(2, 4, 4), offsets=offsets, inputs=(r,)
    ).sum().backward()
    assert r.grad.tolist() == [4] * 4


class Mlp(torch.nn.Module):
    def __init__(self, device):
        super().__init__()
        self.cap, self.act = 30.0, torch.nn.GELU()
        for seed, name in enumerate(("gate", "up", "down")):
            self.register_buffer(name, random("int8:row", (32, 32), device, seed))

    def forward(self, x):
        h = fb.linear(x, (self.gate, self.up), epilogue=SWIGLU, out_scheme="mxfp8")
        y, z = fb.linear(
            h,
            self.down,
            epilogue=lambda y, r, s: (self.cap * torch.tanh(y / self.cap) + r, self.act(y) * s),
            inputs=(x, 0.25),
        )
        q, k = fb.linear(y + z, (self.gate, self.up))
        return fb.linear(
            q * k, self.down, epilogue=lambda y: fb.fake_quantize(y, "int16", scale=64.0)
        )


@pytest.mark.parametrize(
    "backend", ["eager", "aot_eager", pytest.param("inductor", marks=pytest.mark.slow)]
)
def test_a_compiled_model_follows_its_function_s_numbers(backend, device):
    torch.compiler.reset()
    model = Mlp(device)
    compiled = torch.compile(model, backend=backend, fullgraph=True)
    for rows, model.cap in [(4, 30.0), (7, 2.0), (9, 5.0)]:
        (x,) = leaves(device, (rows, 32), dtype=F32)
        ours, theirs = compiled(x), model(x)
        assert torch.equal(ours, theirs)
        torch.testing.assert_close(
            *(torch.autograd.grad(y.sum(), x) for y in (ours, theirs)), rtol=1e-4, atol=1
        )


@pytest.mark.parametrize(
    ("function", "message"),
    [(lambda y: y.cumsum(-1), "cumsum cannot be fused"), (lambda y: y / y.shape[-1], "last axis")],
)
def test_a_compiled_call_refuses_what_an_eager_one_does(function, message):
    torch.compiler.reset()
    with pytest.raises((ValueError, RuntimeError), match=message):
        torch.compile(lambda x: fb.linear(x, x, epilogue=function), backend="eager")(
            torch.ones(4, 4)
        )


def test_an_activation_is_traced_where_torch_functions_are_off():
    """A compiled backward pass through a quantized result may be the first to need it."""
    composed.cache_clear()
    with torch._C.DisableTorchFunction():
        text = composed("gelu", None, 1)
    assert "gelu" in text


def test_export_and_fx_keep_the_expression():
    model, x = Mlp("cpu"), random(F32, (4, 32), "cpu")
    torch.export.save(torch.export.export(model, (x,)), file := io.BytesIO())
    assert torch.equal(torch.export.load(file).module()(x), model(x))
    # The outer tracer would take a module that the epilogue calls for one of its own.
    del model.act
    model.act = F.gelu
    assert torch.equal(torch.fx.symbolic_trace(model)(x), model(x))


def test_vmap_and_the_operators(monkeypatch):
    x, w = random(F32, (3, 4, 8), "cpu"), random(F32, (8, 8), "cpu")

    def function(x):
        return fb.linear(x, (w, w), epilogue=lambda g, u, r: g * u + r, inputs=(x,))

    torch.testing.assert_close(torch.vmap(function)(x), function(x))
    assert_opcheck(monkeypatch, lambda: function(x.requires_grad_()))


def test_a_cuda_graph_reads_new_inputs_and_a_new_alpha(cuda):
    model, x = Mlp(cuda), random(F32, (4, 32), cuda)
    plan, alpha = Gemm(F32, F32, epilogue=torch.add), torch.tensor(2.0, device=cuda)

    def function():
        return plan(model(x), x.t(), alpha=alpha, inputs=(x[:, :4],))

    function()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = function()
    x.neg_(), alpha.fill_(3)
    graph.replay()
    assert torch.equal(y, function())
