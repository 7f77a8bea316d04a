"""A planned call of a linear layer gives the bits of the general passes, however it is called."""

from unittest import mock

import pytest
import torch
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import fewbits as fb
from fewbits.nn._training import linear_plans
from training.passes import passes
from training.test_recipes import RECIPES

slow = pytest.mark.slow


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def _assert_as_general(run, is_planned=True):
    """The first call plans, the second is recorded and the third is replayed, each on new data."""
    real = linear_plans.LinearPlan.run
    for seed in range(3):
        torch.manual_seed(seed)
        with mock.patch.object(linear_plans.LinearPlan, "run", autospec=True) as spy:
            spy.side_effect = real
            found = run()
        assert spy.called == is_planned
        torch.manual_seed(seed)
        with mock.patch("fewbits.nn._training.passes.plan_for", return_value=None):
            torch.testing.assert_close(found, run(), rtol=0, atol=0, equal_nan=True)


def _passes_on_new_data(layer, function=None, tokens=21):
    with torch.no_grad():
        for parameter in layer.parameters():
            parameter.data.normal_()
    x = torch.randn(2, tokens, 64).to(next(layer.parameters()))
    return passes(function or layer, layer, x)


@pytest.mark.parametrize(
    "recipe", [x if x == "fp8-row" else pytest.param(x, marks=slow) for x in RECIPES]
)
def test_each_recipe(place, recipe):
    layer = fb.nn.Linear(64, 48, device=place, **RECIPES[recipe])
    _assert_as_general(lambda: _passes_on_new_data(layer))


@slow
def test_every_operand_may_round_stochastically(place):
    roundings = {f"{role}_rounding": "stochastic" for role in ("weight", "activation", "gradient")}
    layer = fb.nn.Linear(64, 48, device=place, **RECIPES["fp8-row"], **roundings)
    _assert_as_general(lambda: _passes_on_new_data(layer))


@slow
@pytest.mark.parametrize("learned", ["", "x", "w", "b", "xb", "wb"])
def test_only_some_tensors_learn(place, learned):
    layer = fb.nn.Linear(64, 48, device=place, **RECIPES["fp8-row"])
    layer.weight.requires_grad_("w" in learned), layer.bias.requires_grad_("b" in learned)

    def run():
        x = torch.randn(21, 64, device=place, requires_grad="x" in learned)
        y, sources = layer(x), [each for each in (x, *layer.parameters()) if each.requires_grad]
        return y, torch.autograd.grad(y, sources, torch.randn_like(y)) if sources else ()

    _assert_as_general(run)
    with torch.inference_mode():
        _assert_as_general(lambda: layer(torch.randn(5, 64, device=place)))


def _offloaded(layer, x):
    # What comes back has other strides and another alignment.
    def unpack(tensor):
        room = tensor.new_empty((*tensor.shape, 3), device=x.device)
        return room[..., 1].copy_(tensor)

    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: tensor.cpu(), unpack):
        return layer(x)


def _under_autocast(layer, x):
    with torch.autocast(x.device.type, torch.bfloat16):
        return layer(x)


@slow
@pytest.mark.parametrize(
    "function",
    [
        _offloaded,
        _under_autocast,
        lambda layer, x: checkpoint(layer, x, use_reentrant=False),
        lambda layer, x: layer(x[0].t().contiguous().t()),
        lambda layer, x: layer(x).relu_().sum(0),
        lambda layer, x: layer(x * torch.tensor([1, torch.inf] * 32).to(x)),
    ],
)
def test_with_the_rest_of_torch(place, function):
    layer = fb.nn.Linear(64, 48, device=place, **RECIPES["fp8-row"])
    _assert_as_general(lambda: _passes_on_new_data(layer, lambda x: function(layer, x)))
    layer.weight.data = layer.weight.data.t().contiguous().t()
    _assert_as_general(lambda: _passes_on_new_data(layer, lambda x: function(layer, x)))


@slow
def test_a_mode_may_see_only_the_backward_pass(place):
    layer = fb.nn.Linear(64, 48, device=place, **RECIPES["fp8-row"]).requires_grad_(False)

    def run():
        x = torch.randn(21, 64, device=place, requires_grad=True)
        y = layer(x)
        with FlopCounterMode(display=False):
            return torch.autograd.grad(y, x, torch.randn_like(y))

    _assert_as_general(run)


@slow
@pytest.mark.parametrize("recipe", ["fp8-row", "nvfp4"])
def test_a_plan_may_recompute_what_the_general_passes_began(place, recipe):
    layer = fb.nn.Linear(64, 48, device=place, **RECIPES[recipe])

    def counted(x):
        with fb.nn.statistics(layer):
            return checkpoint(lambda x: layer(x).sin(), x, use_reentrant=False)

    _assert_as_general(lambda: _passes_on_new_data(layer, counted))


@slow
def test_a_plan_follows_new_settings_and_sizes(place):
    layer = fb.nn.Linear(64, 48, device=place, **RECIPES["fp8-row"])
    _assert_as_general(lambda: _passes_on_new_data(layer))
    _assert_as_general(lambda: _passes_on_new_data(layer, tokens=64))
    _assert_as_general(lambda: _passes_on_new_data(layer, tokens=0), is_planned=False)
    layer.weights = "e4m3:tensor"
    _assert_as_general(lambda: _passes_on_new_data(layer))
    layer.accumulator = fb.Accumulator("e5m10")
    _assert_as_general(lambda: _passes_on_new_data(layer), is_planned=False)


def test_a_weight_that_changes_before_the_backward_pass_is_refused(place):
    layer = fb.nn.Linear(64, 48, device=place, **RECIPES["fp8-row"])
    y = layer(torch.randn(21, 64, device=place, requires_grad=True))
    with torch.no_grad():
        layer.weight.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_a_sparse_gradient_is_refused(place):
    y = fb.nn.Linear(64, 48, device=place, **RECIPES["fp8-row"])(torch.randn(21, 64, device=place))
    with pytest.raises(TypeError, match="sparse or nested"):
        y.backward(torch.ones_like(y).to_sparse())
