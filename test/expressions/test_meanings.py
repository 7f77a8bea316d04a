"""A fused function means what it means in torch, or else it is refused."""

import math
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fewbits as fb

X = torch.tensor([[-2.0, 0.5, 3.0, 7.0]])
COUNTS = torch.arange(4)


def as_epilogue(function, x, *inputs):
    return fb.linear(x, torch.eye(4), epilogue=function, inputs=inputs)


def as_prologue(function, x, *inputs):
    return fb.fake_quantize(x, "f32", prologue=function, inputs=inputs)


@pytest.fixture(params=[as_epilogue, as_prologue])
def fused(request):
    torch._dynamo.reset()
    return request.param


def compiled(function):
    return torch.compile(function, backend="aot_eager", fullgraph=True)


def augmented(y):
    old = y
    y += 1
    y **= 2
    return old


def through_a_result(y):
    z = F.leaky_relu(y, 0.25, True)
    z *= 2
    return y


def after_a_cast(y):
    y = y.float()
    y -= 3
    return y


@pytest.mark.parametrize("function", [augmented, through_a_result, after_a_cast, nn.ELU(2.0)])
def test_writes_and_modules(function, fused):
    expected = function(X.clone())
    torch.testing.assert_close(fused(function, X), expected)
    torch.testing.assert_close(compiled(lambda x: fused(function, x))(X), expected)


def through_a_cast(y):
    y.float().mul_(2)
    return y


def assigning(y):
    y[y < 0] = 0
    return y


@pytest.mark.parametrize(
    ("function", "inputs", "message"),
    [
        (through_a_cast, (), "after writing in place to a cast"),
        (assigning, (), "assigns to elements"),
        (lambda y, s: y * math.sqrt(s), (2.0,), "as a Python number"),
        (lambda y, i: y * (i & 1), (COUNTS,), "and works only on truth values"),
        (lambda y, i: y * ~i, (COUNTS,), "invert works only on truth values"),
        (lambda y, a, b: y * (a + b), (COUNTS > 0, COUNTS > 1), "add cannot take"),
        (lambda y, i: y.type_as(i), (COUNTS,), "dtype of an input"),
        (lambda y, a: y.to(a.dtype), (COUNTS > 0,), "dtype of an input"),
        (lambda y, g: F.rms_norm(y, g.shape, g), (X[0],), r"write x.shape\[-1:\]"),
        (nn.GELU, (), "is the class GELU"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_refusals(function, inputs, message, fused):
    for x in (X, X.clone().requires_grad_()):
        with pytest.raises((TypeError, ValueError), match=message):
            fused(function, x, *inputs)


def test_masks_and_integers(fused):
    def function(y, a, b, i):
        return y * (a & ~b) + (a.float() + b) + (i > 1) * i

    inputs = COUNTS > 0, COUNTS > 1, COUNTS
    assert torch.equal(fused(function, X, *inputs), function(X, *inputs))


def test_an_expression_keeps_its_numbers_however_it_is_called(fused):
    gain = 2.0
    once = fb.Expression(lambda y: F.relu(y) * gain)
    gain = 3.0
    nested = compiled(lambda x: fused(lambda y: once(y) + 0, x))
    for function in (once, compiled(once), pickle.loads(pickle.dumps(once)), nested):
        assert torch.equal(function(X), 2 * X.relu())


def test_a_number_in_inputs_may_vary_in_a_compiled_call(fused):
    function = compiled(lambda x, gain: fused(torch.mul, x, gain))
    with torch._dynamo.config.patch(recompile_limit=3):
        for gain in (1.5, 2.5, 3.5, 4.5, 5.5):
            assert torch.equal(function(X, gain), gain * X)


def test_a_size_may_be_an_input(fused):
    class Mean(nn.Module):
        def forward(self, x):
            return fused(torch.div, x, x.shape[0])

    shapes = ({0: torch.export.Dim.DYNAMIC},)
    exported = torch.export.export(Mean(), (X.repeat(3, 1),), dynamic_shapes=shapes, strict=False)
    for model in (exported.module(), torch.fx.symbolic_trace(Mean())):
        assert torch.equal(model(X.repeat(4, 1)), X.repeat(4, 1) / 4)


def test_torch_func_reaches_an_input_beside_a_packed_weight():
    w = fb.quantize(torch.eye(4), "e4m3")

    def scaled(gain):
        return fb.linear(X, w, epilogue=torch.mul, inputs=(gain,))[0]

    assert torch.equal(torch.func.grad(lambda gain: scaled(gain).sum())(torch.ones(4)), X[0])
    for jacobian in (torch.func.jacrev, torch.func.jacfwd):
        assert torch.equal(jacobian(scaled)(torch.ones(4)), X[0].diag())


def test_a_plan_s_kernel_needs_no_inputs():
    plan = fb.gemm.Gemm("bf16", "bf16", epilogue=lambda y, r: y + r)
    assert plan.can_implement((64, 64, 64)) and "Expression" in plan.source
