"""Derivatives through prologues, and their life under tracers and in CUDA graphs."""

import io

import pytest
import torch
import torch.nn.functional as F
from torch.fx.experimental.proxy_tensor import make_fx

import fewbits as fb
from expressions.prologues import ADD_AND_NORM, BF16, F32, RMS_NORM, SWIGLU, arguments_for
from reference import sample


def leaves(prologue, device="cpu", shape=(6, 64)):
    return [x.to(device).requires_grad_() for x in arguments_for(prologue, shape, F32)]


def assert_same_gradients(ours, theirs, given):
    weights = [sample(y.shape, 7 + i).to(y.device) for i, y in enumerate(ours)]
    found, expected = (torch.autograd.grad(ys, given, weights) for ys in (ours, theirs))
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("scheme", "options"),
    [("mxfp4", {}), ("hif4", {}), ("int4", {"scale": 0.1, "clip_grad": True})],
)
def test_gradients_pass_straight_through_to_x_and_the_inputs(scheme, options, device):
    x, *inputs = given = leaves(ADD_AND_NORM, device)
    ours = fb.fake_quantize(x, scheme, prologue=ADD_AND_NORM, inputs=inputs, **options)
    with torch.no_grad():
        plain = fb.fake_quantize(x, scheme, prologue=ADD_AND_NORM, inputs=inputs, **options)
    assert all(map(torch.equal, ours, plain))
    normed, total = ADD_AND_NORM(*given)
    assert_same_gradients(ours, (fb.fake_quantize(normed, scheme, **options), total), given)


def test_a_packed_result_hands_on_the_gradient_of_a_product(device):
    x, gain = given = leaves(RMS_NORM, device)
    w = sample((8, 64), 5).to(device)
    ours = fb.linear(fb.quantize(x, "int8:row", prologue=RMS_NORM, inputs=(gain,)), w)
    assert_same_gradients([ours], [RMS_NORM(x, gain) @ w.t()], given)


@pytest.mark.parametrize("function", [fb.quantize, fb.fake_quantize])
def test_a_given_scale_is_learned(function, device):
    scale = torch.full((6,), 0.3, device=device, requires_grad=True)
    x, up = given = leaves(SWIGLU, device)
    ours = function(x, "int4:row", scale=scale, prologue=SWIGLU, inputs=(up,))
    ours = ours.dequantize() if function is fb.quantize else ours
    theirs = fb.fake_quantize(SWIGLU(x, up), "int4:row", scale=scale)
    assert_same_gradients([ours], [theirs], [*given, scale])


def test_inputs_are_broadcast_before_they_are_reduced():
    x, column = sample((3, 8)).to(BF16).requires_grad_(), sample((3, 1), 1).requires_grad_()

    def function(x, column, mask, number):
        return F.rms_norm(x, (8,), column, 0.1).masked_fill(mask, 0) + (column * number).sum(
            -1, True
        )

    mask = torch.arange(8) > 0
    y = fb.fake_quantize(x, "e4m3:row", prologue=function, inputs=(column, mask | True, 2))
    y.sum().backward()
    assert column.grad.tolist() == [[8 * 8 * 2]] * 3 and x.grad.dtype == BF16


def test_transforms_and_second_derivatives():
    x, gain = arguments_for(RMS_NORM, (2, 3, 16), F32)

    def ours(x):
        return fb.fake_quantize(x, "f32", prologue=RMS_NORM, inputs=(gain,))

    def theirs(x):
        return RMS_NORM(x, gain)

    for transform in (
        torch.vmap,
        torch.func.jacrev,
        torch.func.jacfwd,
        lambda f: torch.func.hessian(lambda x: f(x).sin().sum()),
        lambda f: lambda x: torch.func.jvp(f, (x,), (x.flip(0),))[1],
        lambda f: torch.func.grad(lambda x: torch.func.grad(lambda x: f(x).sin().sum())(x).sum()),
    ):
        torch.testing.assert_close(transform(ours)(x), transform(theirs)(x), rtol=1e-4, atol=1e-4)
    with torch.autograd.forward_ad.dual_level():
        dual = torch.autograd.forward_ad.make_dual(x, x.flip(0))
        found, expected = (
            torch.autograd.forward_ad.unpack_dual(f(dual))[1] for f in (ours, theirs)
        )
        torch.testing.assert_close(found, expected)
        with pytest.raises(NotImplementedError, match="tangent"):
            fb.quantize(dual, "int8:row", prologue=RMS_NORM, inputs=(gain,))


@pytest.mark.parametrize("function", [fb.quantize, fb.fake_quantize])
def test_out_drops_no_gradient(function):
    x, gain = arguments_for(RMS_NORM, (2, 16))
    with pytest.raises(ValueError, match=r"out= records no gradient, but inputs\[0\] requires"):
        function(
            x, "mxfp8", prologue=RMS_NORM, inputs=(gain.requires_grad_(),), out=function(x, "mxfp8")
        )


class Block(torch.nn.Module):
    def __init__(self, device):
        super().__init__()
        self.eps, self.gain = 1e-5, torch.nn.Parameter(sample((32,)).to(device))
        self.register_buffer("weight", fb.quantize(sample((32, 32), 1).to(device), "int8:row"))
        self.register_buffer("table", fb.quantize(sample((1, 32), 2).to(device), "mxfp4"))

    def forward(self, x):
        def add_and_norm(x, r, gain):
            return F.rms_norm(x + r, x.shape[-1:], gain, self.eps), x + r

        q, x = fb.quantize(x, "int8:row", prologue=add_and_norm, inputs=(self.table, self.gain))
        y = fb.fake_quantize(fb.linear(q, self.weight), "mxfp8", prologue=SWIGLU, inputs=(x,))
        y = fb.fake_quantize(y, "int16", scale=0.01, prologue=torch.mul, inputs=(0.5,))
        return fb.fake_quantize(y, "e4m3:row", prologue=lambda y: y - y.mean(-1, keepdim=True))


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_a_compiled_model_has_the_same_bits(backend, device):
    torch.compiler.reset()
    model = Block(device)
    compiled = torch.compile(model, backend=backend, fullgraph=True)
    for rows, model.eps in [(4, 1e-5), (7, 0.5)]:
        x = sample((rows, 32)).to(device).requires_grad_()
        ours, theirs = compiled(x), model(x)
        assert torch.equal(ours, theirs)
        assert_same_gradients([ours], [theirs], [x, model.gain])


def test_a_compiled_call_writes_out_and_returns_a_packed_result():
    torch.compiler.reset()
    x, gain = arguments_for(RMS_NORM, (4, 32))

    def function(x, out):
        fb.fake_quantize(x, "mxfp4", prologue=RMS_NORM, inputs=(gain,), out=out)
        return fb.quantize(x, "mxfp4", prologue=RMS_NORM, inputs=(gain,))

    out = torch.empty_like(x)
    q = torch.compile(function, backend="aot_eager", fullgraph=True, dynamic=True)(x, out)
    assert torch.equal(q.dequantize(), out)
    assert torch.equal(out, function(x, torch.empty_like(x)).dequantize())


def test_a_compiled_norm_with_a_parameter_returns_a_packed_result():
    torch.compiler.reset()
    x, gain = leaves(RMS_NORM)

    def function(x):
        return fb.quantize(x, "int4:32", prologue=RMS_NORM, inputs=(gain,))

    q = torch.compile(function, backend="aot_eager", fullgraph=True)(x)
    assert torch.equal(q.codes(), function(x).codes())


def test_export_fx_and_meta_tensors():
    model, x = Block("cpu"), sample((4, 32))
    torch.export.save(torch.export.export(model, (x,)), file := io.BytesIO())
    assert torch.equal(torch.export.load(file).module()(x), model(x))
    assert torch.equal(torch.fx.symbolic_trace(model)(x), model(x))
    assert model.to("meta")(x.to("meta")).shape == x.shape


def test_a_traced_graph_keeps_the_derivatives_and_the_operator_is_sound():
    def function(x, *inputs):
        return fb.fake_quantize(x, "int4:row", prologue=ADD_AND_NORM, inputs=inputs, clip_grad=True)

    given = leaves(ADD_AND_NORM)
    graph = make_fx(function)(*(x.detach() for x in given))
    assert_same_gradients(graph(*given), function(*given), given)
    (node,) = graph.graph.find_nodes(op="call_function", target=torch.ops.fewbits._prologue.default)
    values = dict(zip(graph.graph.nodes, given, strict=False))
    results = torch.library.opcheck(
        node.target, tuple(torch.fx.node.map_arg(node.args, values.get))
    )
    assert set(results.values()) == {"SUCCESS"}


@torch.no_grad()
def test_a_cuda_graph_reads_new_inputs(cuda):
    model, x = Block(cuda), sample((4, 32)).to(cuda)
    model(x)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = model(x)
    x.neg_(), model.gain.add_(1)
    graph.replay()
    assert torch.equal(y, model(x))
