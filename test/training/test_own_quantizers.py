"""A user's own quantizer, in the place of a scheme."""

import copy
import functools
import pickle

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import fewbits as fb
from tiny_models import TOKENS, tiny
from training.passes import passes

ROLES = ("weights", "activations", "gradients")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def signs(x):
    """Keeps each row's mean magnitude. It writes its argument, as it may."""
    size = x.abs().mean(1, keepdim=True)
    return x.sign_().mul_(size)


def packed(x):
    return fb.quantize(x, "int4:row")


def dithered(x):
    return (4 * x + torch.rand_like(x)).floor() / 4


@pytest.mark.parametrize("gradients", [None, signs])
def test_a_function_sees_each_operand_with_its_sum_along_the_rows(gradients, device):
    layer = fb.nn.Linear(7, 5, False, device, weights=signs, activations=signs, gradients=gradients)
    x = torch.randn(9, 7, device=device)
    w = layer.weight.detach().double()
    found = passes(layer, layer, x)
    x, g = x.double(), torch.linspace(-1, 2, 45, device=device).view(9, 5).sin().double()

    def q(t):
        return t.sign() * t.abs().mean(1, keepdim=True)

    backward = (q(g) @ q(w.T).T, q(g.T) @ q(x.T).T) if gradients else (g @ q(w), g.T @ q(x))
    torch.testing.assert_close(found, tuple(t.float() for t in (q(x) @ q(w).T, *backward)))
    assert torch.equal(layer.weight.double(), w) and "weights=signs" in repr(layer)


@pytest.mark.parametrize("simulate", [False, True])
@pytest.mark.parametrize("is_convolution", [False, True])
def test_a_quantized_result_has_the_bits_of_its_scheme(is_convolution, simulate, device):
    layer = (nn.Conv2d(6, 4, 2) if is_convolution else nn.Linear(6, 4)).to(device)
    function = functools.partial(fb.quantize, scheme="int4:axis0")
    twin, x = copy.deepcopy(layer), torch.randn(3, 6, 5, 6, device=device)
    fb.nn.convert(layer, **dict.fromkeys(ROLES, function), simulate=simulate)
    fb.nn.convert(twin, **dict.fromkeys(ROLES, "int4:row"), simulate=simulate)
    for each in (layer, copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        torch.testing.assert_close(passes(each, each, x), passes(twin, twin, x))


def test_a_function_that_rotates_mixes_no_experts(device):
    def rotated(x):
        return fb.quantize(x, "f32:had16")

    model, gradients, tokens = tiny("mixtral").to(device), [], TOKENS.to(device)
    for _ in range(2):
        loss = model(tokens, labels=tokens).loss
        gradients.append(torch.autograd.grad(loss, list(model.parameters())))
        summary = fb.nn.convert(model, {"experts": rotated}, rotated, gradients=rotated)
    assert set(summary.gradients.values()) == {"rotated"} and len(summary.gradients) == 2
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("use_reentrant", [False, True])
@pytest.mark.parametrize("gradients", [None, dithered])
def test_a_random_function_is_recomputed_alike(gradients, use_reentrant, device):
    model = nn.Sequential(nn.Linear(8, 8), nn.Dropout(), nn.Linear(8, 8)).to(device)
    fb.nn.convert(model, dithered, dithered, gradients=gradients)
    x, results = torch.randn(6, 8, device=device), []
    for function in (model, lambda x: checkpoint(model, x, use_reentrant=use_reentrant)):
        torch.manual_seed(1)
        results.append(passes(function, model, x))
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_a_quantizer_takes_functions(device):
    x = torch.tensor([[0.5, -1.5]], device=device, requires_grad=True)
    y = fb.nn.Quantizer(signs, packed)(x).mul_(1)
    y.backward(torch.tensor([[7, 2.2]], device=device))
    assert (y.tolist(), x.grad.tolist()) == ([[1, -1]], [[7, 2]])


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("fewbits", marks=pytest.mark.slow)])
def test_compiled_code_follows_a_function_and_what_it_reads(backend, device):
    grid = torch.tensor(4.0, device=device)

    def on_grid(x):
        return (x * grid).round() / grid

    model = nn.Sequential(
        fb.nn.Linear(8, 6, weights=packed, activations="int8:row", gradients=on_grid),
        fb.nn.Quantizer(on_grid, packed),
        fb.nn.Linear(6, 4, weights="int4:row", activations=on_grid, gradients=packed),
        fb.nn.Linear(4, 4, weights=packed, activations=packed),
    ).to(device)
    torch.compiler.reset()
    compiled, x = (
        torch.compile(model, fullgraph=True, backend=backend),
        torch.randn(5, 8).to(device),
    )
    for value in (4, 16):
        grid.fill_(value)
        torch.testing.assert_close(passes(compiled, model, x), passes(model, model, x))


def test_a_module_can_be_assigned_as_a_function():
    layer, x = fb.nn.Linear(4, 2, bias=False), torch.randn(3, 4)
    layer.activations = nn.Hardtanh(-0.1, 0.1)
    torch.testing.assert_close(layer(x), x.clamp(-0.1, 0.1) @ layer.weight.T)


def test_a_function_of_the_input_outlasts_packing():
    layer, x = nn.Linear(8, 4), torch.randn(3, 8)
    fb.nn.convert(layer, "int4:row", signs)
    before = layer(x)
    fb.nn.convert(layer, "int4:row")
    assert isinstance(layer.weight, fb.QuantizedTensor)
    torch.testing.assert_close(layer(x), before)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weights": lambda x: None}, "given as weights returned NoneType"),
        ({"activations": lambda x: x.int()}, "activations returned a tensor of torch.int32"),
        ({"gradients": lambda x: x[0]}, r"gradients returned the shape \(\d,\)"),
        ({"weights": signs, "weight_rounding": "up"}, "but weights is a function"),
        ({"gradients": signs, "gradient_overflow": "special"}, "but gradients is a function"),
        ({"gradients": signs, "weight_gradient_rotation": 4}, "but gradients is a function"),
        ({"weights": nn.PReLU()}, "PReLU with trainable parameters"),
        ({"weights": nn.Linear}, "weights must be a scheme"),
    ],
)
def test_refusals(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fb.nn.Linear(4, 2, **options)(torch.ones(3, 4)).sum().backward()
