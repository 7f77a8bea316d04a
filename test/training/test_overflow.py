"""The training layers and Quantizer hide neither NaN nor an overflowing gradient."""

import math
from pathlib import Path

import pytest
import torch

import fewbits as fb
from fewbits.nn._training.operands import Operands
from fewbits.nn._training.precision import GRADIENTS, MATRICES
from fewbits.nn._training.settings import Settings
from reference import assert_same

INF, NAN = math.inf, math.nan
FLOATS = ["e5m2", "e4m3", "hif8", "f16", "e2m1", "e3m0", "nf4:none"]


def gradients(module, x, gradient):
    x = x.detach().requires_grad_()
    return torch.autograd.grad(module(x), [x, *list(module.parameters())[:1]], gradient)


def modules(scheme, device):
    torch.manual_seed(0)
    for simulate in (False, True):
        layer = fb.nn.Linear(16, 16, gradients=scheme, simulate=simulate)
        yield layer.to(device), (4, 16)
        yield fb.nn.Conv2d(16, 16, 1, gradients=scheme, simulate=simulate).to(device), (2, 16, 2, 2)
    yield fb.nn.Quantizer(backward=scheme), (4, 16)


@pytest.mark.parametrize(
    ("scheme", "values"),
    [
        *((scheme, (INF, -INF, NAN, 1e6, -1e6)) for scheme in FLOATS),
        *((scheme, (INF, -INF, NAN)) for scheme in ("fixed8.4", "int8:row", "mxfp4", "nvfp4")),
        ("int8:16:e4m3", (INF, 1e6)),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_a_loss_scaler_sees_a_gradient_overflow(scheme, values, device):
    for module, shape in modules(scheme, device):
        x, gradient = torch.randn(2, *shape, device=device).clamp(-0.9, 0.9)
        assert all(each.isfinite().all() for each in gradients(module, x, gradient))
        for gradient.view(-1)[5] in values:
            assert not any(each.isfinite().all() for each in gradients(module, x, gradient))


def test_a_scaler_backs_off_under_autocast():
    layer = fb.nn.Linear(64, 8, gradients="e5m2")
    optimizer, scaler = torch.optim.SGD(layer.parameters(), 0), torch.amp.GradScaler("cpu", 2.0**20)
    for _ in range(8):
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.float16):
            y = layer(torch.full((1, 64), 2.0**-4))
        scaler.scale(y.float().sum()).backward()
        scaler.step(optimizer), scaler.update()
    assert scaler.get_scale() == 2**15


def test_finite_gradients_saturate_in_fixed_point_or_on_request():
    x, gradient = torch.ones(3), torch.tensor([1e6, -1e6, INF])

    def rounded(scheme, overflow):
        quantizer = fb.nn.Quantizer(backward=scheme, backward_overflow=overflow)
        return gradients(quantizer, x, gradient)[0].tolist()

    assert rounded("fixed8.0", None) == [127, -128, INF]
    assert rounded("fixed8.0", "special") == [INF, -INF, INF]
    assert rounded("e5m2", "saturate") == [57344, -57344, 57344]


def test_a_saturating_accumulator_hides_no_infinite_gradient(device):
    layer = fb.nn.Linear(8, 8, accumulator=fb.Accumulator("fixed24.12")).to(device)
    x, gradient = torch.rand(2, 4, 8, device=device)
    assert all(each.isfinite().all() for each in gradients(layer, x, gradient))
    gradient[1, 1] = INF
    assert not any(each.isfinite().all() for each in gradients(layer, x, gradient))


@pytest.mark.parametrize("simulate", [False, True])
@pytest.mark.parametrize("scheme", ["e2m1", "fixed8.4", "e4m3", "hif8", "int8:row"])
def test_the_forward_pass_hides_nothing(scheme, simulate, device):
    for special in (NAN, INF):
        layer = fb.nn.Linear(16, 4, weights=scheme, activations=scheme, simulate=simulate)
        x = torch.full((3, 16), 1e6, device=device)
        assert layer.to(device)(x).isfinite().all()
        x[1, 2] = special
        assert not layer(x)[1].isfinite().any()
        layer.weight.data[3, 0] = special
        assert not layer(torch.ones_like(x))[:, 3].isfinite().any()


def test_it_holds_when_compiled():
    torch.compiler.reset()
    layer = fb.nn.Linear(16, 16, activations="e2m1", gradients="e2m1")
    model = torch.nn.Sequential(fb.nn.Quantizer(backward="e4m3"), layer)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    x, gradient = torch.randn(2, 4, 16)
    for gradient[0, 0] in (1, 100):
        for pair in zip(*(gradients(each, x, gradient) for each in (model, compiled)), strict=True):
            assert_same(*pair)
            assert pair[0].isfinite().all() == (gradient[0, 0] == 1)


def test_integers_get_the_scale_and_zero_point_that_they_need():
    torch.manual_seed(0)
    plain, x = torch.nn.Linear(64, 8), torch.randn(4, 64) / 10
    for scheme in (torch.int8, "uint8"):
        layer = fb.nn.Linear.from_float(plain, weights=scheme, activations=scheme, gradients=scheme)
        torch.testing.assert_close(layer(x), plain(x), atol=0.01, rtol=0)
    with pytest.raises(ValueError, match=r"gradients has ue5m2.*no negative"):
        fb.nn.Linear(4, 4, gradients="ue5m2")


def test_a_layers_options_carry_random_bits_and_overflow():
    given = {"gradients": "e4m3", "gradient_rounding": "stochastic"}
    settings = Settings("", MATRICES, given | {"random_bits": 2, "gradient_overflow": "saturate"})
    operands = Operands(settings.text, MATRICES, settings.functions, torch.arange(6))
    x = torch.linspace(0, 600, 512).view(2, -1)
    found = operands.forms(GRADIENTS, x, [1])[0].dequantize()
    assert_same(found, fb.fake_quantize(x, "e4m3", rounding="stochastic", seed=4, random_bits=2))


def test_every_assignment_to_a_quantizer_takes_effect_or_raises():
    def passes(quantizer):
        torch.manual_seed(0)
        x = torch.linspace(-9, 9, 256, requires_grad=True)
        y = quantizer(x)
        return torch.cat([y, *torch.autograd.grad(y, x, 3 * x.detach())]).detach().nan_to_num()

    base = {"forward": "e2m1", "backward": "e2m3", "forward_rounding": "stochastic"}
    settings = {"forward": "e3m0", "backward": None, "forward_rounding": "up", "clip_grad": True}
    settings |= {"backward_rounding": "up", "backward_overflow": "saturate", "random_bits": 1}
    for name, value in settings.items():
        quantizer = fb.nn.Quantizer(**base)
        before = passes(quantizer)
        setattr(quantizer, name, value)
        with pytest.raises((TypeError, ValueError), match=name):
            setattr(quantizer, name, 0.5)
        assert name == "forward" or getattr(quantizer, name) == value
        assert torch.equal(passes(quantizer), passes(fb.nn.Quantizer(**base | {name: value})))
        assert not torch.equal(passes(quantizer), before)
    quantizer.forward = torch.neg
    assert quantizer(torch.ones(1)) == -1


def test_modules_that_the_first_release_pickled():
    path = Path(__file__).parents[1] / "data" / "training_version1.pt"
    model, x, wanted = torch.load(path, weights_only=False)["modules"]
    for pair in zip([model(x), *gradients(model, x, x)], wanted, strict=True):
        assert_same(*pair)
    model[0].forward_rounding = "up"
    assert not torch.equal(model(x), wanted[0])


def test_an_accumulator_with_no_infinity_does_not_hide_an_infinite_input():
    layer, x = fb.nn.Linear(4, 2, accumulator=fb.Accumulator("fixed16.8")), torch.ones(1, 4)
    assert layer(x).isfinite().all()
    x[0, 0] = torch.inf
    assert layer(x).isnan().all()
