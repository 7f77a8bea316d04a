"""Folding keeps a model's function, and says what it left."""

import copy
import pickle
import warnings

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune

import fewbits as fb
from architectures import ARCHITECTURES, build, output
from tiny_models import assert_close


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def trained(model):
    """New batch norms do almost nothing, so a wrong fold would not show."""
    for module in model.modules():
        if getattr(module, "running_var", None) is not None:
            module.running_var.uniform_(0.5, 2)
            for x in (module.running_mean, module.weight, module.bias):
                if x is not None:
                    x.data.normal_()
    return model.eval()


def images(device="cpu"):
    return torch.randn(2, 4, 5, 5, device=device)


def folded(model, *inputs, example=None):
    """Folds in float64, and checks that each input gives what it gave before."""
    model, inputs = trained(model).double(), [x.double() for x in inputs]
    with torch.no_grad():
        expected = [model(x) for x in inputs]
        summary = fb.nn.fold(model, example if example is None else example.double())
        for x, y in zip(inputs, expected, strict=True):
            torch.testing.assert_close(model(x), y, rtol=1e-11, atol=1e-11)
    return summary


class Net(nn.Module):
    def __init__(self, conv=None, norm=None):
        super().__init__()
        self.conv, self.norm = conv or nn.Conv2d(4, 4, 1, bias=False), norm or nn.BatchNorm2d(4)
        self.other, self.second = nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4)

    def forward(self, x):
        return self.norm(self.conv(x))


def net(forward):
    return type("Net", (Net,), {"forward": forward})()


@pytest.mark.parametrize(
    ("layer", "norm", "shape"),
    [
        (lambda: nn.Linear(4, 6), nn.BatchNorm1d, (3, 4)),
        (lambda: nn.Conv1d(4, 6, 3, padding=1, padding_mode="reflect"), nn.BatchNorm1d, (2, 4, 5)),
        (lambda: nn.Conv2d(4, 6, 3, groups=2, bias=False), nn.SyncBatchNorm, (2, 4, 5, 5)),
        (
            lambda: nn.Conv3d(4, 6, 2),
            lambda n: nn.BatchNorm3d(n, 0.1, affine=False),
            (2, 4, 3, 3, 3),
        ),
        (lambda: nn.ConvTranspose1d(6, 6, 2, 2), nn.BatchNorm1d, (2, 6, 5)),
        (lambda: nn.ConvTranspose2d(4, 6, 2, groups=2, bias=False), nn.BatchNorm2d, (2, 4, 3, 3)),
    ],
)
def test_every_kind_of_layer(layer, norm, shape, device):
    model = nn.Sequential(nn.Sequential(layer(), nn.Identity()), norm(6), nn.ReLU(True)).to(device)
    summary = folded(model, torch.randn(shape, device=device))
    assert summary.folded == {"1": "batch norm"} and not summary.left
    assert not any("running" in name for name in model.state_dict())
    assert not fb.nn.fold(model).folded


class WithActivation(nn.BatchNorm2d):
    def __init__(self, channels):
        super().__init__(channels)
        self.drop, self.act = nn.Dropout(), nn.PReLU(channels)

    def forward(self, x):
        return F.leaky_relu(self.act(self.drop(super().forward(x))), 0.3)


class Frozen(nn.Module):
    def __init__(self, channels):
        super().__init__()
        for name in ("weight", "bias", "running_mean", "running_var"):
            self.register_buffer(name, torch.ones(channels))

    def forward(self, x):
        scale = self.weight * (self.running_var + 1e-3).rsqrt()
        return x * scale.view(-1, 1, 1) + (self.bias - self.running_mean * scale).view(-1, 1, 1)


class Residual(nn.BatchNorm2d):
    def forward(self, x):
        return super().forward(x) * x


class Padding(nn.Conv2d):
    def forward(self, x):
        return F.conv2d(F.pad(x, (0, x.shape[-1] % 2)), self.weight, self.bias)


class Standardizing(nn.Conv2d):
    def forward(self, x):
        return F.conv2d(x, self.weight / self.weight.std(), self.bias)


class WithoutBias(nn.Conv2d):
    def forward(self, x):
        return F.conv2d(x, self.weight)


def checks_its_input(self, x, mask=None):
    _, channels, _, _ = x.shape
    if channels != 4:
        raise ValueError(f"{x.shape} is wrong")
    y = self.conv(x)
    return self.norm(y).view(y.size(0), -1)


def reused(self, x):
    y = self.conv(x)
    return self.norm(y) + y


def on_one_branch(self, x):
    y = self.conv(x)
    return self.norm(y) if x.sum() > 0 else y


def on_request(self, x, features=False):
    y = self.conv(x)
    return (self.norm(y), y) if features else self.norm(y)


def kept(self, x):
    self.features = self.conv(x)
    return self.norm(self.features)


def by_type(self, x):
    y = self.conv(x)
    return self.norm(y) + (y if isinstance(x.shape, tuple) else 0)


def twice(self, x):
    y = self.conv(x)
    first, second = self.norm(y), self.norm(y)
    return first.relu_() + second


def in_a_plain_list():
    model = net(lambda self, x: self.steps[1](self.steps[0](x)))
    model.steps = [model.conv, model.norm]
    return model


def tied():
    model = net(lambda self, x: self.norm(self.conv(x)) + self.other(x))
    model.other.weight = model.conv.weight
    return model


class Calling(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def in_a_closure():
    model = net(lambda self, x: self.norm(self.conv(x)) + self.side(x))
    model.side = Calling(lambda x: model.conv(x))
    return model


def hooked(name):
    model = Net()
    model.get_submodule(name).register_forward_hook(lambda _, args, y: y.abs())
    return model


FOLDED = {
    "an activation": lambda: Net(norm=WithActivation(4)),
    "frozen": lambda: Net(norm=Frozen(4)),
    "a layer that pads": lambda: Net(Padding(4, 4, 1, bias=False)),
    "a weight norm": lambda: Net(parametrizations.weight_norm(nn.Conv2d(4, 4, 1))),
    "a check": lambda: net(checks_its_input),
    "another layer": lambda: net(lambda self, x: self.norm(self.other(self.conv(x)))),
    "a shared pair": lambda: net(lambda self, x: self.norm(self.conv(self.norm(self.conv(x))))),
    "two layers": lambda: net(lambda self, x: self.norm(self.conv(x)) * self.norm(self.other(x))),
    "a plain list": in_a_plain_list,
}
NOT_STRAIGHT, ELSEWHERE = "does not come straight", "also used elsewhere"
LEFT = {
    "reused": (lambda: net(reused), ELSEWHERE),
    "one branch": (lambda: net(on_one_branch), ELSEWHERE),
    "on request": (lambda: net(on_request), ELSEWHERE),
    "kept": (lambda: net(kept), ELSEWHERE),
    "twice": (lambda: net(twice), ELSEWHERE),
    "by type": (lambda: net(by_type), "cannot be followed|" + ELSEWHERE),
    "two norms": (lambda: net(lambda s, x: s.norm(s.conv(x)) + s.second(s.conv(x))), ELSEWHERE),
    "norm first": (lambda: net(lambda s, x: s.conv(s.norm(x))), NOT_STRAIGHT),
    "in place": (lambda: net(lambda s, x: s.norm(s.conv(x).relu_())), NOT_STRAIGHT),
    "shared norm": (lambda: net(lambda s, x: s.norm(s.conv(x)) + s.norm(x)), NOT_STRAIGHT),
    "read": (lambda: net(lambda s, x: s.norm(s.conv(x)) * s.conv.weight.sum()), "other code"),
    "its dtype": (
        lambda: net(lambda s, x: s.norm(s.conv(x.to(s.norm.bias.dtype)))),
        "other code|cannot be followed",
    ),
    "standardized": (lambda: Net(Standardizing(4, 4, 1)), NOT_STRAIGHT),
    "no bias": (lambda: Net(WithoutBias(4, 4, 1, bias=False)), NOT_STRAIGHT),
    "not affine": (lambda: Net(norm=Residual(4)), "fixed scale and shift"),
    "no statistics": (lambda: Net(norm=nn.BatchNorm2d(4, track_running_stats=False)), "no running"),
    "pruned": (lambda: Net(prune.l1_unstructured(nn.Conv2d(4, 4, 1), "weight", 3)), "pruning"),
    "last axis": (lambda: Net(nn.Linear(5, 4)), "axes|another axis"),
    "a closure": (in_a_closure, ELSEWHERE),
    "tied": (tied, "tied"),
    "hooked layer": (lambda: hooked("conv"), "its layer has hooks"),
    "hooked norm": (lambda: hooked("norm"), "it has hooks"),
}


@pytest.mark.parametrize("has_example", [False, True])
@pytest.mark.parametrize("name", FOLDED)
def test_what_is_folded(name, has_example):
    x = images()
    summary = folded(FOLDED[name](), x, example=x if has_example else None)
    assert summary.folded["norm"] == "batch norm"
    assert summary.left == {"second": "the model was not seen to call it"}


@pytest.mark.parametrize("has_example", [False, True])
@pytest.mark.parametrize("name", LEFT)
def test_what_is_left_says_why(name, has_example):
    (make, reason), x = LEFT[name], images().abs()
    summary = folded(make(), x, -x, example=x if has_example else None)
    assert not summary.folded
    assert any(part in summary.left["norm"] for part in reason.split("|")), summary.left


class Looping(nn.Module):
    """No symbol can give `range` its count."""

    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4)
        self.called, self.opened = (
            nn.Sequential(nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4)) for _ in range(2)
        )

    def forward(self, x):
        for _ in range(len(x)):
            x = self.called(self.norm(self.conv(x)))
        return self.opened(x) + self._early(x)

    def _early(self, x):
        return self.opened[0](x)


def test_code_that_cannot_be_followed_needs_an_example():
    model, x = Looping(), images()
    summary = folded(model, x)
    assert list(summary.folded) == ["called.1"]
    assert summary.left["norm"] == "the code of Looping cannot be followed without an example"
    summary = folded(model, x, example=x)
    assert list(summary.folded) == ["norm"] and ELSEWHERE in summary.left["opened.1"]


def test_a_linear_layer_on_sequences_is_never_folded_silently():
    model, x = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)), torch.randn(2, 4, 4)
    assert "another axis" in folded(model, x, example=x).left["1"]
    fb.nn.fold(model)
    with pytest.raises(ValueError, match="folded for inputs with 2 axes, but this one has 3"):
        model(x.double())


def test_modes_conversions_and_overflows_leave_a_norm():
    model = trained(Net()).train()
    state = copy.deepcopy(model.state_dict())
    assert "call model.eval()" in fb.nn.fold(model, images()).left["norm"]
    assert model.norm.training
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    narrow = copy.deepcopy(model).eval().half()
    narrow.conv.weight.data.fill_(1000)
    narrow.norm.weight.data.fill_(1000)
    assert "overflow" in fb.nn.fold(narrow).left["norm"]
    fb.nn.convert(model.eval(), "int8:row")
    assert "fold before converting" in fb.nn.fold(model, images()).left["norm"]


@pytest.mark.filterwarnings("ignore:.*torch.jit.*deprecated")
def test_a_folded_model_still_trains_and_traces():
    model, x = trained(Net(parametrizations.weight_norm(nn.Conv2d(4, 4, 1)))), images()
    model.second = torch.jit.script(model.second)
    with torch.inference_mode():
        summary = fb.nn.fold(model)
    assert len(summary.folded) == 2 and "TorchScript" in summary.left["second"]
    (y := model(x.requires_grad_())).sum().backward()
    assert model.conv.weight.grad.any()
    for traced in (torch.jit.script(model), torch.fx.symbolic_trace(model)):
        assert torch.equal(traced(x), y)


def test_a_bad_example_changes_nothing():
    model = trained(Net(parametrizations.weight_norm(nn.Conv2d(4, 4, 1, bias=False))))
    keys, y = list(model.state_dict()), model(x := images())
    with pytest.raises(TypeError, match="fold: example must be a tensor"):
        fb.nn.fold(model, "cat.png")
    with pytest.raises(RuntimeError, match="channels"):
        fb.nn.fold(model, x[:, :3])
    assert list(model.state_dict()) == keys and torch.equal(model(x), y)


def hook_norm(layer, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)
        return nn.utils.weight_norm(layer, **options)


both_weight_norms = pytest.mark.parametrize("normed", [hook_norm, parametrizations.weight_norm])


def with_weight_norms(normed):
    layers = normed(nn.Conv2d(4, 8, 2)), normed(nn.ConvTranspose2d(8, 4, 2), dim=1)
    model = nn.Sequential(*layers, normed(nn.Linear(5, 3), dim=None))
    # This makes the weight that the old hook keeps stale.
    for parameter in model.parameters():
        parameter.data.normal_()
    return model


@both_weight_norms
def test_weight_norms_are_folded(normed, device):
    model, x = with_weight_norms(normed).to(device).double(), images(device).double()
    with torch.no_grad():
        state = copy.deepcopy(model.state_dict())
        twin = with_weight_norms(normed).to(device).double()
        twin.load_state_dict(state)
        assert fb.nn.fold(model).folded == dict.fromkeys("012", "weight norm")
    assert [type(each) for each in model] == [nn.Conv2d, nn.ConvTranspose2d, nn.Linear]
    assert all(each.weight.requires_grad for each in model)
    torch.testing.assert_close(pickle.loads(pickle.dumps(model))(x), twin(x))


@both_weight_norms
def test_a_shared_layer_is_folded_once_and_a_tied_part_is_left(normed):
    shared, first, second = (normed(nn.Linear(5, 5)) for _ in range(3))
    holder, _, name = next(k for k, v in second.named_parameters() if k[-1] in "v1").rpartition(".")
    setattr(second.get_submodule(holder), name, getattr(first.get_submodule(holder), name))
    summary = fb.nn.convert(nn.Sequential(shared, shared, first, second), "int8:row")
    assert list(summary.converted) == ["0", "1"]
    assert summary.left == dict.fromkeys("23", "its weight norm is tied to another weight")


def test_copies_and_other_parametrizations_go_on_working():
    layer, x = parametrizations.weight_norm(nn.Linear(5, 3)), images()
    parametrize.register_parametrization(layer, "bias", nn.Tanh())
    twin = copy.deepcopy(layer)
    summary = fb.nn.fold(nn.Sequential(layer))
    assert list(summary.folded) == ["0"] and "not a weight norm" in summary.left["0"]
    assert torch.equal(layer(x), twin(x))


@both_weight_norms
def test_convert_folds_only_the_weight_norms_that_it_packs(normed, tmp_path, device):
    model, x = with_weight_norms(normed).to(device), images(device)
    keys, twin = list(model.state_dict()), with_weight_norms(normed).to(device)
    twin.load_state_dict(model.state_dict())
    assert "call fewbits.nn.fold" in fb.nn.convert(model, "int8:row", simulate=True).left["0"]
    with pytest.raises(ValueError, match="would change the weight of '2'"):
        fb.nn.convert(model, {"2": "fixed8.0", "*": "int8:row"})
    assert list(model.state_dict()) == keys

    summary = fb.nn.convert(model, "int4:row", "int8:row", skip=["2"])
    assert list(summary.folded) == list(summary.converted) == ["0", "1"]
    assert summary.left == {"2": "skipped"} and "2.weight" not in model.state_dict()
    twin(x)
    assert torch.equal(model[1].weight, fb.fake_quantize(twin[1].weight.data, "int4:axis1"))
    fb.nn.write_checkpoint(model, tmp_path)
    fb.nn.load_checkpoint(twin, tmp_path)
    assert torch.equal(twin(x), model(x))


def test_a_checkpoint_folds_the_model_that_loads_it(tmp_path, device):
    model, x = trained(Net(norm=WithActivation(4))).to(device), images(device)
    fb.nn.fold(model)
    fb.nn.write_checkpoint(model, tmp_path)
    with torch.device("meta"):
        fresh = Net(norm=WithActivation(4)).eval()
    fb.nn.load_checkpoint(fresh, tmp_path, device)
    assert torch.equal(fresh(x), model(x))
    assert torch.equal(pickle.loads(pickle.dumps(model))(x), model(x))

    other, state = trained(Net(norm=WithActivation(4))).to(device), model.state_dict()
    y = other(x)
    with pytest.raises(ValueError, match=r"lacks 'other\.bias'"):
        fb.nn.load_checkpoint(other, {k: v for k, v in state.items() if k != "other.bias"})
    with pytest.raises(ValueError, match="is not one byte"):
        fb.nn.load_checkpoint(other, state | {"norm.folded_rank": torch.ones(3)})
    assert torch.equal(other(x), y)


@pytest.mark.parametrize("weights", [None, "int8:row"])
def test_a_resnet_folds_whole_and_is_saved(weights, tmp_path, device):
    model = trained(build("resnet")).to(device)
    pixels = ARCHITECTURES["resnet"].inputs["pixel_values"].to(device)
    expected = copy.deepcopy(model).double()(pixels.double()).logits.float()
    summary = fb.nn.fold(model)
    assert len(summary.folded) == 9 and not summary.left
    assert_close(output(model, "resnet", device), expected)
    if weights:
        fb.nn.convert(model, weights)
    model.save_pretrained(tmp_path / "theirs")
    fb.nn.write_checkpoint(model, tmp_path / "ours")
    fb.nn.write_checkpoint(fb.nn.read_checkpoint(tmp_path / "ours"), tmp_path / "copied")
    for load in (fb.nn.from_pretrained, transformers.ResNetForImageClassification.from_pretrained):
        for folder in ("copied", "theirs"):
            twin = load(tmp_path / folder, device_map=device)
            assert torch.equal(output(twin, "resnet", device), output(model, "resnet", device))
    if not weights:
        with pytest.raises(ValueError, match="cannot hold a model with folded norms"):
            fb.nn.write_checkpoint(model, tmp_path / "other", layout="compressed-tensors")


@pytest.mark.parametrize(
    "is_taken",
    [lambda _: torch.is_grad_enabled(), lambda m: m.conv.bias is None],
    ids=["grad", "bias"],
)
def test_a_branch_on_what_folding_does_not_see_is_followed(is_taken):
    class Branching(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.norm = nn.Conv2d(4, 4, 1, bias=False), nn.BatchNorm2d(4)

        def forward(self, x):
            y = self.conv(x)
            return self.norm(y) + y if is_taken(self) else self.norm(y)

    assert fb.nn.fold(Branching().eval()).left == {
        "norm": "its layer's result is also used elsewhere"
    }
