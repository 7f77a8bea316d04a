"""QPyTorch's quantizer, optimizer and automatic lowering."""

import copy
import pickle

import pytest
import torch
from torch import nn

from fewbits.compat.qtorch import BlockFloatingPoint, FixedPoint, FloatingPoint
from fewbits.compat.qtorch.auto_low import lower, sequential_lower
from fewbits.compat.qtorch.optim import OptimLP
from fewbits.compat.qtorch.quant import Quantizer, quantizer

NEAREST = {"forward_rounding": "nearest", "backward_rounding": "nearest"}


def grid(fl):
    return quantizer(FixedPoint(16, fl), **NEAREST)


def on_grid(x, fl):
    return (x * 2**fl).round() / 2**fl


def through(function, x, incoming):
    x = x.clone().requires_grad_()
    y = function(x)
    return y.tolist(), torch.autograd.grad(y, x, x.new_tensor(incoming))[0].tolist()


def test_numbers():
    assert str(FixedPoint(8, 4)) == "FixedPoint (wl=8, fl=4)"
    assert str(FloatingPoint(5, 2)) == "FloatingPoint (exponent=5, mantissa=2)"
    assert str(BlockFloatingPoint(8)) == "BlockFloatingPoint (wl=8, dim=-1)"
    for make in (
        *(lambda: FixedPoint(0, 4), lambda: FloatingPoint(9, 2), lambda: FloatingPoint(5, 0)),
        *(lambda: BlockFloatingPoint(8, -2), lambda: quantizer(forward_rounding="up")),
    ):
        with pytest.raises(AssertionError, match="must be"):
            make()


def test_quantizer_pickles_compiles_and_takes_subclasses(device):
    class Whole(FixedPoint):
        pass

    x, incoming = torch.tensor([0.7, 9.0], device=device), [0.3, 1.1]
    module = Quantizer(FixedPoint(4, 0), FloatingPoint(5, 2), **NEAREST)
    for function in (
        module,
        pickle.loads(pickle.dumps(module)),
        torch.compile(module, fullgraph=True, backend="aot_eager"),
        quantizer(Whole(4, 0), FloatingPoint(5, 2), **NEAREST),
    ):
        assert through(function, x, incoming) == ([1, 7], [0.3125, 1])
    assert not module.state_dict()
    noisy = torch.compile(Quantizer(BlockFloatingPoint(3)), fullgraph=True, backend="aot_eager")
    assert noisy(torch.full((999,), 1.2, device=device)).unique().tolist() == [1, 1.5]


def test_an_operation_in_place_after_no_forward_number():
    function = quantizer(None, FixedPoint(8, 1), **NEAREST)
    x = torch.tensor([-1.0, 2.0])
    assert through(lambda x: function(x).relu_(), x, [1.0, 0.6]) == ([0, 2], [0, 0.5])


def test_hooks_then_rounding_then_the_mask(device):
    hooks = [lambda g: g + 1, lambda g: g * 2]
    function = quantizer(
        FixedPoint(4, 0), FixedPoint(8, 0), **NEAREST, clamping_grad_zero=True, backward_hooks=hooks
    )
    assert through(function, torch.tensor([1.0, 9.0], device=device), [0.4, 1]) == ([1, 7], [3, 0])
    with pytest.raises(ValueError, match="FixedPoint"):
        quantizer(FloatingPoint(5, 2), clamping_grad_zero=True)


def test_ignored_arguments_stay_ignored_with_a_warning():
    x, number, hooks = torch.tensor([9.0]), FixedPoint(4, 0), [lambda g: g * 2]
    with pytest.warns(UserWarning, match="without clamping_grad_zero"):
        assert through(quantizer(number, number, backward_hooks=hooks), x, [1.0])[1] == [1]
    with pytest.warns(UserWarning, match="without a backward_number"):
        unmasked = quantizer(number, clamping_grad_zero=True, backward_hooks=hooks)
    assert through(unmasked, x, [1.0])[1] == [1]
    weight = nn.Parameter(torch.zeros(1))
    with pytest.warns(UserWarning, match="without grad_quant"):
        optimizer = OptimLP(torch.optim.SGD([weight], lr=1), grad_scaling=8)
    weight.grad = torch.ones(1)
    optimizer.step()
    assert weight.item() == -1


def low_precision(weights, kind=torch.optim.SGD, **options):
    inner = kind(weights, lr=0.125, **options)
    return OptimLP(
        inner, grid(2), 2.0, grad_quant=grid(4), momentum_quant=grid(3), acc_quant=grid(8)
    )


def test_a_step_follows_the_stages():
    torch.manual_seed(0)
    weight, idle = nn.Parameter(torch.randn(50)), nn.Parameter(torch.tensor([0.3]))
    optimizer = low_precision([weight, idle], momentum=0.5)
    accumulator, momentum = weight.detach().clone(), torch.zeros(50)
    for _ in range(3):
        weight.grad = torch.randn(50)
        momentum = 0.5 * momentum + on_grid(2 * weight.grad, 4)
        accumulator = on_grid(accumulator - 0.125 * momentum, 8)
        momentum = on_grid(momentum, 3)
        optimizer.step()
        assert torch.equal(optimizer.weight_acc[weight], accumulator)
        assert torch.equal(weight, on_grid(accumulator, 2))
        assert torch.equal(optimizer.state[weight]["momentum_buffer"], momentum)
    assert idle.item() == 0.25


@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.AdamW])
def test_it_resumes_exactly_and_calls_the_closure(kind):
    def step(optimizer):
        (weight,) = optimizer.param_groups[0]["params"]

        def closure():
            optimizer.zero_grad()
            loss = ((weight - 30) ** 2).sum()
            loss.backward()
            return loss

        return optimizer.step(closure).item(), optimizer.weight_acc[weight].tolist()

    weight = nn.Parameter(torch.linspace(-1, 1, 9))
    first = low_precision([weight], kind)
    assert step(first)[0] > step(first)[0]
    assert all(
        torch.equal(first.state[weight][k], on_grid(first.state[weight][k], 3))
        for k in ("exp_avg", "exp_avg_sq")
    )
    second, third = low_precision([copy.deepcopy(weight)], kind), copy.deepcopy(first)
    second.load_state_dict(copy.deepcopy(first.state_dict()))
    assert step(first) == step(second) == step(third)
    second.param_groups[0]["lr"] = 0.5
    assert second.optim.param_groups[0]["lr"] == 0.5


def test_lower():
    class Subclass(nn.Linear):
        pass

    model, x = nn.Sequential(nn.Linear(4, 4), nn.GELU(), Subclass(4, 4)), torch.randn(8, 4)
    plain, keys = copy.deepcopy(model), list(model.state_dict())
    assert lower(model, ["linear", "activation"], FixedPoint(8, 1), **NEAREST) is None
    assert list(model.state_dict()) == keys
    assert torch.equal(model(x), plain[1:](on_grid(plain[0](x), 1)))
    assert torch.equal(model[0](input=x), model[0](x))
    twin = copy.deepcopy(model)
    nn.init.zeros_(twin[0].weight)
    assert torch.equal(twin[0](x), on_grid(twin[0].bias, 1).expand(8, 4))
    with pytest.raises(AssertionError, match="'lineer'"):
        lower(model, ["lineer"])


def test_sequential_lower_with_a_module_used_twice():
    activation, x = nn.Tanh(), torch.randn(8, 4)
    model = nn.Sequential(nn.Linear(4, 4), activation, activation, nn.Linear(4, 4))
    groups = ["conv", "linear", "dropout", "pool", "pad", "normalization", "activation", "loss"]
    lowered = sequential_lower(model, groups, FixedPoint(8, 3), **NEAREST)
    assert list(lowered.state_dict()) == ["0.0.weight", "0.0.bias", "3.0.weight", "3.0.bias"]
    expected = x
    for layer in model:
        expected = on_grid(layer(expected), 3)
    assert torch.equal(lowered(x), expected)
