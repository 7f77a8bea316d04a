"""fewbits.optim.Quantized, against torch's optimizers with NumPy's rounding between steps."""

import copy
import io

import pytest
import torch

import fewbits as fb
import reference
from fewbits.optim import Quantized, _quantized
from reference import assert_same

OPTIMIZERS = {
    "SGD": lambda parameters: torch.optim.SGD(parameters, 0.1, momentum=0.9),
    "AdamW": lambda parameters: torch.optim.AdamW(parameters, 0.05),
    "fused": lambda parameters: torch.optim.Adam(parameters, 0.05, amsgrad=True, fused=True),
    "Adagrad": lambda parameters: torch.optim.Adagrad(parameters, 0.1),
    "Adafactor": lambda parameters: torch.optim.Adafactor(parameters, 0.1),
    "LBFGS": lambda parameters: torch.optim.LBFGS(parameters, 0.1, max_iter=2),
}
NEAREST = {"weight_rounding": "nearest_even", "state_rounding": "nearest_even"}


def model_on(device):
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(20, 6), torch.nn.Linear(6, 3)).to(device)


def train(model, optimizer, steps):
    x = torch.linspace(-2, 2, 100, device=model[0].weight.device).view(5, 20).sin()

    def closure():
        optimizer.zero_grad()
        loss = (model(x) - 1).square().mean()
        loss.backward()
        return loss

    return [optimizer.step(closure).item() for _ in range(steps)]


def assert_same_weights(first, second):
    for pair in zip(first.parameters(), second.parameters(), strict=True):
        assert_same(*pair)


def round_in_place(x, scheme):
    values = reference.quantize(x.detach().cpu().numpy(), scheme)[0]
    x.data.copy_(torch.from_numpy(values))


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_it_is_the_optimizer_and_then_a_rounding(name, device, monkeypatch):
    monkeypatch.setattr(_quantized, "_ELEMENTS_AT_ONCE", 10)
    model, twin = model_on(device), model_on(device)
    formats = {"weights": "e5m7", "state": "e5m2:16", **NEAREST}
    optimizer = Quantized(OPTIMIZERS[name](model.parameters()), **formats)
    plain = OPTIMIZERS[name](twin.parameters())
    for _ in range(3):
        assert train(model, optimizer, 1) == train(twin, plain, 1)
        for p in twin.parameters():
            round_in_place(p, "e5m7")
            for x in plain.state.get(p, {}).values():
                if isinstance(x, torch.Tensor) and x.dim():
                    round_in_place(x, "e5m2:16")
        assert_same_weights(model, twin)
    state = optimizer.state[model[0].weight].values()
    kinds = {type(x) for x in state if isinstance(x, torch.Tensor) and x.dim()}
    assert kinds == {fb.QuantizedTensor}


def test_a_run_resumes_exactly(device):
    def start(**options):
        model = model_on(device)
        optimizer = Quantized(OPTIMIZERS["AdamW"](model.parameters()), **options)
        return model, optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)

    def run(model, optimizer, scheduler):
        for _ in range(3):
            train(model, optimizer, 1)
            scheduler.step()

    state = {"exp_avg": "nvfp4", "exp_avg_sq": "bf16"}
    formats = {"weights": "int6:4x4", "state": state}
    first, file = start(seed=7, **formats), io.BytesIO()
    run(*first)
    torch.save([each.state_dict() for each in first], file)
    twins = copy.deepcopy(first[:2])
    second = start(**formats)
    saved = torch.load(io.BytesIO(file.getvalue()), "cpu", weights_only=True)
    for each, entries in zip(second, saved, strict=True):
        each.load_state_dict(entries)
    for model, optimizer in (first[:2], second[:2], twins):
        train(model, optimizer, 1)
        assert_same_weights(model, first[0])
    run(*first), run(*second)
    assert_same_weights(first[0], second[0])
    assert second[1].optimizer.param_groups[0]["lr"] == pytest.approx(0.05 * 0.9**6)


def test_it_takes_over_from_a_plain_optimizer():
    model = model_on("cpu")
    plain = OPTIMIZERS["SGD"](model.parameters())
    train(model, plain, 1)
    optimizer = Quantized(OPTIMIZERS["SGD"](model.parameters()), state="e4m3")
    optimizer.load_state_dict(plain.state_dict())
    train(model, optimizer, 1)
    assert optimizer.state[model[0].weight]["momentum_buffer"].nbytes == 120
    optimizer = Quantized(optimizer.optimizer, state="e2m1")
    train(model, optimizer, 1)
    assert optimizer.state[model[0].weight]["momentum_buffer"].nbytes == 60


def test_small_updates_vanish_unless_rounding_is_stochastic(device):
    nearest, first, second, frozen = (
        torch.nn.Parameter(torch.zeros(4096, device=device)) for _ in range(4)
    )
    frozen.data.fill_(0.01)
    optimizer = Quantized(torch.optim.SGD([nearest, frozen], 0.01), weights="fixed8.4", **NEAREST)
    optimizer.add_param_group({"params": [first, second], "weight_rounding": "stochastic"})
    for _ in range(50):
        for p in (nearest, first, second):
            p.grad = torch.ones_like(p)
        optimizer.step()
    assert not nearest.any() and (frozen == 0.01).all() and not torch.equal(first, second)
    # 50 independent draws, each moving 1/16 with the chance 0.16.
    assert first.mean().item() == pytest.approx(-0.5, abs=0.01)
    assert first.std().item() == pytest.approx((50 * 0.16 * 0.84) ** 0.5 / 16, rel=0.05)


@pytest.mark.filterwarnings("ignore:Quantized. weights is e2m1")
def test_a_scaler_skips_a_step_that_overflowed():
    model, scaler = model_on("cpu"), torch.amp.GradScaler("cpu")
    optimizer = Quantized(OPTIMIZERS["SGD"](model.parameters()), weights="e2m1")
    for factor, is_rounded in ((float("inf"), False), (1, True)):
        optimizer.zero_grad()
        scaler.scale(model(torch.ones(20)).sum() * factor).backward()
        scaler.step(optimizer), scaler.update()
        assert bool((model[0].weight % 0.5 == 0).all()) == is_rounded


def test_refusals():
    model = model_on("cpu")
    plain = OPTIMIZERS["AdamW"](model.parameters())
    with pytest.raises(TypeError, match="optimizer is a generator"):
        Quantized(model.parameters())
    with pytest.raises(ValueError, match=r"state\['exp_avg'\] must be a scheme"):
        Quantized(plain, state={"exp_avg": "fp9"})
    with pytest.raises(ValueError, match=r"names are \['step', 'exp_avg', 'exp_avg_sq'\]"):
        train(model, Quantized(plain, state={"momentum": "e4m3"}), 1)
