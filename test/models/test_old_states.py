"""States of format version 1, whose transposed convolutions and weight norms stayed floats."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations

import fewbits as fb

pytestmark = pytest.mark.filterwarnings("ignore:.*weight_norm. is deprecated", "ignore:the state")
LEFT = ["up", "normed", "normed_up", "head"]
X = torch.randn(2, 8, 6, 6, generator=torch.Generator().manual_seed(0))
both_norms = pytest.mark.parametrize("norm", [nn.utils.weight_norm, parametrizations.weight_norm])
SETTINGS = {
    "packed": {"weights": "int8:row"},
    "inputs too": {"weights": "int8:row", "activations": "int8"},
    "inputs alone": {"activations": "int8"},
    "simulated": {"weights": "int8:row", "simulate": True},
    "simulated with inputs": {"weights": "int8:row", "activations": "int8", "simulate": True},
}


class UNet(nn.Module):
    def __init__(self, norm):
        super().__init__()
        self.down, self.up = nn.Conv2d(8, 16, 2, 2), nn.ConvTranspose2d(16, 8, 2, 2)
        self.normed = norm(nn.Conv2d(16, 8, 1))
        self.normed_up = norm(nn.ConvTranspose2d(8, 8, 2), dim=1)
        self.head = norm(nn.Linear(7, 3), dim=None)
        for parameter in self.parameters():
            parameter.data.normal_()

    def forward(self, x):
        return self.head(self.normed_up(self.normed(torch.cat([x, self.up(self.down(x))], 1))))


def converted(norm=nn.utils.weight_norm, **options):
    model = UNet(norm)
    fb.nn.convert(model, **(options or SETTINGS["packed"]))
    return model


def old_model(norm=nn.utils.weight_norm, **options):
    return converted(norm, skip=LEFT, **(options or SETTINGS["packed"]))


def trainable(model):
    return [name for name, parameter in model.named_parameters() if parameter.requires_grad]


@both_norms
@pytest.mark.parametrize("setting", SETTINGS)
@pytest.mark.parametrize("way", ["copy", "assign", "file", "checkpoint"])
def test_the_model_is_again_as_it_was_saved(way, setting, norm, tmp_path):
    model = converted(norm, **SETTINGS[setting])
    # The second round loads into layers that have gone back already.
    for name in ("first", "second"):
        old, path = old_model(norm, **SETTINGS[setting]), tmp_path / name
        if way == "checkpoint":
            fb.nn.write_checkpoint(old, path)
            fb.nn.load_checkpoint(model, path)
        elif way == "file":
            fb.save(old.state_dict(), path)
            model.load_state_dict(fb.load(path))
        else:
            model.load_state_dict(copy.deepcopy(old.state_dict()), assign=way == "assign")
        assert torch.equal(model(X), old(X))
        assert list(model.state_dict()) == list(old.state_dict())
        assert trainable(model) == trainable(old) and type(model.up) is nn.ConvTranspose2d


@pytest.mark.parametrize("setting", SETTINGS)
def test_todays_states_leave_the_layers_converted(setting, tmp_path):
    saved, model, other = (converted(**SETTINGS[setting]) for _ in range(3))
    model.load_state_dict(saved.state_dict())
    fb.nn.write_checkpoint(saved, tmp_path)
    fb.nn.load_checkpoint(other, tmp_path)
    assert repr(model) == repr(other) == repr(saved)
    assert torch.equal(model(X), saved(X)) and torch.equal(other(X), saved(X))


def test_ending_a_simulation_warns():
    model = converted(**SETTINGS["simulated"])
    weight = model.up.weight
    with pytest.warns(UserWarning, match="'up.weight' was simulated"):
        model.load_state_dict(dict(model.state_dict()))
    assert model.up.weight is weight and type(weight) is nn.Parameter


def test_floats_for_another_packed_layer_are_an_error():
    with pytest.raises(RuntimeError, match=r'"down\.weight".*never quantized unasked'):
        converted().load_state_dict(UNet(nn.utils.weight_norm).state_dict())


@both_norms
def test_copies_and_pickles_take_old_states_too(norm):
    model, old = converted(norm), old_model(norm)
    y = model(X)
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        twin.load_state_dict(old.state_dict())
        assert torch.equal(twin(X), old(X)) and torch.equal(model(X), y)


def test_the_model_can_then_be_pickled_and_converted():
    model, old = converted(), old_model()
    model.load_state_dict(old.state_dict())
    assert torch.equal(pickle.loads(pickle.dumps(model))(X), old(X))
    assert list(fb.nn.convert(model, "int8:row").converted) == LEFT
    fb.nn.convert(old, "int8:row")
    assert torch.equal(model(X), old(X))


def test_a_parametrization_takes_the_hooks_names():
    model, old = converted(parametrizations.weight_norm), old_model()
    model.load_state_dict(old.state_dict())
    assert torch.equal(model(X), old(X))


def test_a_model_on_the_meta_device_is_filled():
    old = old_model()
    with torch.device("meta"):
        model = converted()
    model.load_state_dict(old.state_dict(), assign=True)
    assert torch.equal(model(X), old(X))


def test_ties_and_the_memory_format_are_kept():
    def tied():
        model = nn.Sequential(nn.Conv2d(8, 16, 2), nn.ConvTranspose2d(16, 8, 2))
        model[1].weight = model[0].weight
        return model.to(memory_format=torch.channels_last)

    model, old = tied(), tied()
    assert len(fb.nn.convert(model, "int8:row").converted) == 2
    model.load_state_dict(old.state_dict())
    assert model[0].weight is model[1].weight and model[0].weight.stride() == old[0].weight.stride()
    assert torch.equal(model(X), old(X))


@pytest.mark.parametrize("setting", ["inputs too", "simulated with inputs"])
def test_a_checkpoint_that_does_not_fit_changes_nothing(setting):
    model, state = converted(**SETTINGS[setting]), old_model(**SETTINGS[setting]).state_dict()
    y = model(X)
    del state["head.bias"]
    with pytest.raises(ValueError, match=r"lacks 'head\.bias'"):
        fb.nn.load_checkpoint(model, state)
    assert torch.equal(model(X), y)
