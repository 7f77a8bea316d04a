"""A compiled step may call `backward` on layers that Dynamo has left to run eagerly."""

import pytest
import torch
from torch import nn

import fewbits as fb

ROW = "int8:row"


def converted(layer, *schemes, **options):
    fb.nn.convert(layer, *schemes, **options)
    return layer


LAYERS = {
    "training": lambda: converted(nn.Linear(16, 16), ROW, ROW, gradients=ROW),
    "packed": lambda: converted(nn.Linear(16, 16), ROW, ROW),
    "simulated": lambda: converted(nn.Linear(16, 16), ROW, ROW, simulate=True),
    "convolution": lambda: converted(nn.Conv1d(4, 4, 3), ROW),
    "quantizer": lambda: fb.nn.Quantizer("e4m3", "mxfp8", clip_grad=True),
    "prologue": lambda: lambda x: fb.fake_quantize(x, ROW, prologue=torch.tanh),
}


@pytest.mark.parametrize("name", LAYERS)
def test_our_backward_pass_runs_eagerly(name):
    layer, x, graphs = LAYERS[name](), torch.randn(4, 16), []
    eagerly = torch.compiler.disable(lambda x: layer(x))

    def step(x):
        eagerly(x).sum().backward()
        return x.grad

    def backend(graph, _):
        graphs.append(graph)
        return graph

    torch.compiler.reset()
    found = torch.compile(step, backend=backend)(x.clone().requires_grad_())
    assert torch.equal(found, step(x.clone().requires_grad_()))
    assert len(graphs) == 1


@pytest.mark.slow
@pytest.mark.parametrize("name", LAYERS)
def test_compiled_autograd_may_follow_an_eager_forward_pass(name):
    layer, x = LAYERS[name](), torch.randn(4, 16, requires_grad=True)
    (expected,) = torch.autograd.grad(layer(x).sum(), x)
    loss = layer(x).sum()
    torch.compiler.reset()
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
        loss.backward()
    assert torch.equal(x.grad, expected)
