"""fewbits.optim.Quantized trains with its defaults, and its settings take effect."""

import copy
import pickle
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fewbits as fb
from fewbits.optim import Quantized
from reference import assert_same

ADAPTIVE = {
    "AdamW": lambda p: torch.optim.AdamW(p, 1e-3),
    "amsgrad": lambda p: torch.optim.Adam(p, 1e-3, amsgrad=True),
    "NAdam": lambda p: torch.optim.NAdam(p, 1e-3),
    "RAdam": lambda p: torch.optim.RAdam(p, 1e-3),
    "Adamax": lambda p: torch.optim.Adamax(p, 1e-3),
    "Adagrad": lambda p: torch.optim.Adagrad(p, 1e-3),
    "Adadelta": lambda p: torch.optim.Adadelta(p),
    "Adafactor": lambda p: torch.optim.Adafactor(p, 1e-3),
    "RMSprop": lambda p: torch.optim.RMSprop(p, 1e-3, momentum=0.5),
    "centred": lambda p: torch.optim.RMSprop(p, 1e-3, alpha=0.8, centered=True),
}


class Foreign(torch.optim.Optimizer):
    """Adam under other names. It may keep its own list of the parameters."""

    def __init__(self, parameters, keeps_list=False):
        super().__init__(parameters, {})
        self.own = list(self.param_groups[0]["params"]) if keeps_list else None

    @torch.no_grad()
    def step(self):
        for p in self.own or self.param_groups[0]["params"]:
            state = self.state[p]
            m = state["mu"] = 0.9 * state.get("mu", 0) + 0.1 * p.grad
            v = state["nu"] = 0.999 * state.get("nu", 0) + 0.001 * p.grad**2
            p -= 1e-3 * m / (v.sqrt() + 1e-8)


def moved(make, device="cpu", steps=12, **options):
    """How far each weight goes under gradients of far-apart sizes, which mostly stop."""
    p, generator = nn.Parameter(torch.zeros(8, 128, device=device)), torch.Generator()
    optimizer = Quantized(make([p]), **options) if options else make([p])
    sizes = torch.logspace(-6, 0, 128)
    for step in range(steps):
        gradient = sizes * (1 + 0.1 * torch.randn(8, 128, generator=generator.manual_seed(step)))
        gradient[:, :-1] *= step < 2
        p.grad = gradient.to(device)
        optimizer.step()
    return p.detach().abs(), optimizer.state[p]


@pytest.mark.parametrize("scheme", ["int4:128", "f16", "e4m3", "uint8:32", "nf4:mse"])
@pytest.mark.parametrize("name", [*ADAPTIVE, "foreign"])
def test_packed_state_makes_no_step_explode(name, scheme):
    make = ADAPTIVE.get(name, Foreign)
    assert moved(make, state=scheme)[0].max() < 3 * moved(make)[0].max()


@pytest.mark.parametrize("scheme", ["int4:128", "nvfp4", "mxfp4", "int4:32:zp", "nf4:mse"])
def test_a_second_moment_is_zero_only_where_it_was(scheme, device):
    p = nn.Parameter(torch.zeros(256, device=device))
    optimizer = Quantized(torch.optim.Adam([p]), state=scheme)
    p.grad = torch.logspace(-12, 0, 256, device=device) * (torch.arange(256, device=device) % 5)
    optimizer.step()
    assert torch.equal(optimizer.state[p]["exp_avg_sq"].dequantize() > 0, p.grad > 0)


def test_a_coarse_first_moment_is_held_to_a_fine_second():
    state = {"exp_avg": "int4:128", "exp_avg_sq": "bf16"}
    # No step of Adam's exceeds 7.3 times its rate, and 12 of them are taken.
    assert moved(ADAPTIVE["AdamW"], state=state)[0].max() < 12 * 7.3e-3 / 3


def test_other_state_is_rounded_without_bias():
    p = nn.Parameter(torch.zeros(2**14))
    optimizer = Quantized(torch.optim.SGD([p], 1, momentum=0.9), state="fixed8.4")
    p.grad = torch.full_like(p, 0.01)
    optimizer.step()
    momentum = optimizer.state[p]["momentum_buffer"]
    assert str(momentum.scheme) == "fixed8.4"
    assert momentum.dequantize().mean().item() == pytest.approx(0.01, rel=0.1)


def final_loss(loss_scale=1, **options):
    torch.manual_seed(0)
    x, teacher = torch.randn(256, 32) * torch.logspace(-3, 0, 32), torch.randn(32, 8)
    labels = (x / x.std(0) @ teacher).argmax(1)
    model = nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 8))
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2, eps=1e-12)
    optimizer = Quantized(optimizer, **options) if options else optimizer
    for _ in range(60):
        optimizer.zero_grad()
        loss = F.cross_entropy(model(x), labels)
        (loss * loss_scale).backward()
        optimizer.step()
    return loss.item()


@pytest.mark.parametrize(
    "options",
    [
        *({"state": each} for each in ("int8:128", "e4m3:128", "mxfp8", "f16", "e4m3", torch.int8)),
        {"state": "int8:32:f16"},
        *({"weights": each} for each in ("bf16", "mxfp8", torch.int8, "uint8:row")),
    ],
    ids=str,
)
def test_it_keeps_up_with_plain_adamw(options):
    assert final_loss(1e-4, **options) < 1.1 * final_loss(1e-4) < 1


@pytest.mark.parametrize("scheme", ["mxfp8", "int8:32:bf16"])
def test_a_blocks_largest_weight_can_grow(scheme):
    p = nn.Parameter(torch.ones(64, 32))
    optimizer = Quantized(torch.optim.SGD([p], 1e-3), weights=scheme)
    for _ in range(1000 if scheme == "mxfp8" else 200):
        p.grad = -torch.ones_like(p)
        optimizer.step()
    assert p.mean().item() == pytest.approx(2 if scheme == "mxfp8" else 1.2, abs=0.03)


@pytest.mark.parametrize("weights", ["bf16", "f16", "e4m3:row", None])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bit_parameters_keep_small_updates(dtype, weights, device):
    p = nn.Parameter(torch.ones(256, 32, dtype=dtype, device=device))
    optimizer = Quantized(torch.optim.AdamW([p], 1e-4, weight_decay=0), weights=weights)
    for _ in range(50):
        p.grad = torch.full_like(p, 1e-4)
        optimizer.step()
    assert p.dtype == dtype and optimizer.param_groups[0]["params"][0] is p
    assert (1 - p.float()).mean().item() == pytest.approx(5e-3, rel=0.15)
    wanted = torch.bfloat16 if dtype == torch.bfloat16 else torch.float32
    assert optimizer.state[p]["exp_avg_sq"].dtype == wanted and len(optimizer.state) == 1


@pytest.mark.parametrize("keeps_list", [False, True])
def test_another_librarys_optimizer_moves_16_bit_parameters(keeps_list):
    p = nn.Parameter(torch.zeros(64, dtype=torch.bfloat16))
    p.grad = torch.ones_like(p)
    Quantized(Foreign([p], keeps_list), weights="bf16").step()
    assert p.float().mean().item() == pytest.approx(-3.16e-3, rel=0.02)


def run(model, optimizer, steps):
    x = torch.linspace(-2, 2, 100).view(5, 20).sin().to(model.weight.dtype)

    def closure():
        optimizer.zero_grad()
        loss = (model(x).float() - 1).square().mean()
        loss.backward()
        return loss

    return [optimizer.step(closure).item() for _ in range(steps)]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    ("make", "state"),
    [
        (lambda p: torch.optim.NAdam(p, 0.02), {"exp_avg": "int8:row"}),
        (lambda p: torch.optim.LBFGS(p, 0.1, max_iter=2), None),
    ],
)
def test_a_run_on_16_bit_parameters_resumes_exactly(make, state, dtype):
    torch.manual_seed(0)
    model = nn.Linear(20, 6, dtype=dtype)
    optimizer = Quantized(make(model.parameters()), state=state)
    losses = run(model, optimizer, 4)
    assert losses == sorted(set(losses), reverse=True)
    twin = copy.deepcopy(model)
    resumed = Quantized(make(twin.parameters()), state=state)
    resumed.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    assert run(model, optimizer, 3) == run(twin, resumed, 3)
    assert_same(model.weight, twin.weight)


def test_a_subclass_of_parameter_is_rounded_as_its_floats():
    class Watched(nn.Parameter):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **(kwargs or {}))

    for dtype in (torch.float32, torch.bfloat16):
        pair = [kind(torch.ones(64, dtype=dtype)) for kind in (Watched, nn.Parameter)]
        for p in pair:
            p.grad = torch.full_like(p.detach(), 0.3)
            Quantized(torch.optim.SGD([p], 0.1), weights="e4m3").step()
        assert_same(*pair)


def test_every_assignment_takes_effect_or_raises():
    def stepped(optimizer):
        (p,) = optimizer.param_groups[0]["params"]
        p.data.zero_()
        p.grad = torch.linspace(0, 1, 512)
        optimizer.state.clear()
        optimizer.step()
        return torch.cat([p.detach(), optimizer.state[p]["momentum_buffer"].dequantize()])

    def made(**options):
        sgd = torch.optim.SGD([nn.Parameter(torch.zeros(512))], 1, momentum=0.5)
        return Quantized(sgd, **{"weights": "e4m3", "state": "e5m2"} | options)

    settings = {"weights": "e2m3", "weight_rounding": "up", "state_rounding": "down"}
    for name, value in (settings | {"seed": 4, "random_bits": 1}).items():
        optimizer = made()
        setattr(optimizer, name, value)
        optimizer = pickle.loads(pickle.dumps(optimizer))
        assert getattr(optimizer, name) == value
        found = stepped(optimizer)
        assert torch.equal(found, stepped(made(**{name: value})))
        assert not torch.equal(found, stepped(made()))
        with pytest.raises((TypeError, ValueError), match=name):
            setattr(optimizer, name, 0.5)
        assert getattr(optimizer, name) == value
    with pytest.raises(AttributeError, match=r"group\['state'\]"):
        optimizer.state = "e4m3"
    with pytest.raises(TypeError, match="optimizer is a list"):
        optimizer.optimizer = []
    with pytest.raises(TypeError):
        made(state_rounding={"momentum_buffer": "up"}).state_rounding["momentum_buffer"] = "down"


def test_what_would_be_ignored_or_wiped_is_refused():
    model = nn.Linear(20, 6)
    adam = torch.optim.Adam(model.parameters())
    with pytest.raises(ValueError, match="no negative values"):
        Quantized(adam, weights="ue4m3")
    with pytest.raises(ValueError, match="no rounding is 'stochastic'"):
        Quantized(adam, weight_rounding="up", state_rounding="up", random_bits=8)
    with pytest.warns(UserWarning, match="e2m1:row"):
        Quantized(adam, weights="e2m1")
    with pytest.raises(ValueError, match="exp_avg_sqr"):
        run(model, Quantized(adam, state={"exp_avg": "bf16", "exp_avg_sqr": "bf16"}), 1)
    with pytest.raises(ValueError, match=r"'exp_avg'.*no negative values"):
        run(model, Quantized(adam, state="ue8m7"), 1)
    run(model, Quantized(torch.optim.Adafactor(model.parameters()), state={"row_var": "bf16"}), 1)


def version1_run(dtype):
    torch.manual_seed(0)
    model = nn.Linear(20, 6, dtype=dtype)
    state = {"exp_avg": "e4m3:16", "exp_avg_sq": "bf16"}
    groups = [{"params": [model.weight]}, {"params": [model.bias], "state": None}]
    return model, Quantized(torch.optim.AdamW(groups, 0.02), weights="bf16", state=state, seed=3)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_what_the_first_release_saved_goes_on(dtype):
    path = Path(__file__).parents[1] / "data" / "training_version1.pt"
    saved = torch.load(path, weights_only=False)[str(dtype)]
    model, optimizer = version1_run(dtype)
    model.load_state_dict(saved["pickled"][0].state_dict())
    optimizer.load_state_dict(copy.deepcopy(saved["state_dict"]))
    for p, values in zip(model.parameters(), saved["values"], strict=True):
        for name, x in optimizer.state[p].items():
            assert_same(
                x.dequantize(dtype) if isinstance(x, fb.QuantizedTensor) else x, values[name]
            )
    assert (saved["pickled"][1].weights, saved["pickled"][1].random_bits) == ("bf16", 32)
    losses = run(model, optimizer, 3)
    assert losses == run(*saved["pickled"], 3) and losses[-1] < saved["loss"]


@pytest.mark.parametrize(
    ("dtype", "state"), [(torch.float32, "f32"), (torch.bfloat16, None), (torch.float16, None)]
)
def test_a_fused_step_is_right_for_channels_last(dtype, state, device):
    gradient = torch.randn(8, 4, 3, 3).to(device, dtype, memory_format=torch.channels_last)
    p = torch.nn.Parameter(torch.zeros_like(gradient))
    optimizer = fb.optim.Quantized(torch.optim.Adam([p], 0.01, fused=True), state=state)
    for _ in range(5):
        p.grad = gradient.clone()
        optimizer.step()
    assert (p + 0.05 * gradient.sign()).abs().max() < 2e-3


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("scheme", ["int8:row", "int4:32", "e4m3:row", "nvfp4"])
def test_16_bit_weights_move_by_their_updates_alone(scheme, dtype):
    torch.manual_seed(0)
    p = torch.nn.Parameter((0.02 * torch.randn(64, 64)).to(dtype))
    optimizer, p.grad = fb.optim.Quantized(torch.optim.SGD([p], 1), weights=scheme), 0 * p.detach()
    for step in range(500):
        if step == 100:
            settled = p.detach().float()
        optimizer.step()
    assert (p - settled).norm() < 0.01 * settled.norm()
    p.grad -= 2.0**-17
    for _ in range(400):
        optimizer.step()
    assert (p - settled).mean().item() == pytest.approx(400 * 2.0**-17, rel=0.3)


def test_a_float16_weight_that_overflows_is_infinite():
    p = torch.nn.Parameter(torch.full((4,), 60000.0, dtype=torch.float16))
    p.grad = -p.detach()
    fb.optim.Quantized(torch.optim.SGD([p], 1)).step()
    assert p.isinf().all()


def test_complex_state_stays_plain():
    start = torch.randn(4, 32, dtype=torch.complex64)
    ours, theirs = (nn.Parameter(start.clone()) for _ in range(2))
    pair = fb.optim.Quantized(torch.optim.Adam([ours]), state="e4m3:32"), torch.optim.Adam([theirs])
    for _ in range(3):
        ours.grad = theirs.grad = torch.randn_like(start)
        for optimizer in pair:
            optimizer.step()
    assert torch.equal(ours, theirs)


def test_a_group_cannot_have_a_seed():
    def group():
        return {"params": [nn.Parameter(torch.ones(4))], "seed": 3}

    with pytest.raises(ValueError, match="a group has a seed"):
        fb.optim.Quantized(torch.optim.SGD([group()]))
    optimizer = fb.optim.Quantized(torch.optim.SGD(group()["params"]))
    with pytest.raises(ValueError, match="a group has a seed"):
        optimizer.add_param_group(group())
    assert len(optimizer.param_groups) == 1
