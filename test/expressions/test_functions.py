"""Every function that an expression may call, against torch in float64."""

import math
import operator

import pytest
import torch
import torch.nn.functional as F

import emulator
import fewbits as fb
from fewbits._expressions.definitions import DEFINITIONS

# Each has the largest error that it may have, in units of 2^-24 of the result.
UNARY = {
    "exp": 3, "exp2": 3, "expm1": 4, "log": 3, "log2": 4, "log10": 5, "log1p": 4, "sqrt": 1,
    "rsqrt": 2, "reciprocal": 1, "sigmoid": 5, "tanh": 5, "erf": 8, "atan": 5, "asin": 8,
    "acos": 8, "atanh": 8, "sinh": 10, "cosh": 10, "square": 1, "abs": 0, "neg": 0, "round": 0,
    "floor": 0, "ceil": 0, "trunc": 0, "frac": 0, "sign": 0, "relu": 0, "isnan": 0, "isinf": 0,
    "isfinite": 0, "logical_not": 0,
}  # fmt: skip
ACTIVATIONS = [
    *(F.relu6, F.hardtanh, F.leaky_relu, F.elu, F.selu, F.celu, F.silu, F.gelu, F.mish),
    *(F.hardswish, F.hardsigmoid, F.softplus, F.softsign, F.logsigmoid, F.hardshrink),
    *(F.softshrink, F.tanhshrink, torch.special.ndtr, torch.erfc),
    lambda x: F.gelu(x, approximate="tanh"),
    lambda x: F.softplus(x, beta=2.0, threshold=5.0),
    lambda x: F.threshold(x, 0.5, -3.0),
    torch.nn.LeakyReLU(0.2, inplace=True),
]
BINARY = [
    lambda x, y: (x + y, x - y, x * y, x / y, 2 - x, 3 / y, torch.add(x, y, alpha=-1)),
    lambda x, y: (x < y, x <= y, x > y, x >= y, x == y, x != y, (x > 0) + (y > 0)),
    lambda x, y: ((x > 0) & (y > 0), (x > 0) | ~(y > 0), (x > 0) ^ (y > 0), x.logical_and(y)),
    lambda x, y: (torch.maximum(x, y), x.min(y), x.clamp(min=y), x.clamp(-1, 2), x.clamp_max(y)),
    lambda x, y: (torch.where(x > y, x, 1.5), x.where(y > 0, y), x.masked_fill(y > 0, -math.inf)),
    lambda x, y: (x**2, x**-1, x**0, x.div(y, rounding_mode="trunc"), torch.nan_to_num(x / y)),
    lambda x, y: (x.bfloat16(), x.to(torch.float16), (x > 0).float() * y, torch.ones_like(x) + y),
]
SPECIAL = [0.0, -0.0, 1.0, -1.0, 0.5, -2.5, 3.0, math.inf, -math.inf, math.nan, 1e-45, 1e-39, 3e38]


def through_kernel(function, *arguments):
    """Gives the function its arguments as the inputs of a product of zeros."""
    a, w = (arguments[0].new_zeros(rows, 16) for rows in (1, len(arguments[0])))
    found = fb.linear(a, w, epilogue=lambda _, *inputs: function(*inputs), inputs=arguments)
    return tuple(x[0] for x in found) if isinstance(found, tuple) else found[0]


def sample(count=20000):
    rng = torch.Generator().manual_seed(0)
    anything = torch.randint(-(2**31), 2**31, (count,), generator=rng).int().view(torch.float32)
    normal = torch.randn(3, count, generator=rng) * torch.tensor([[0.5], [4], [40]])
    return torch.cat([torch.tensor(SPECIAL), anything, normal.flatten()])


def assert_near(found, expected, units, absolute=2.0**-126):
    narrow = expected.float()
    is_same = (found.cpu() == narrow) | (found.cpu().isnan() & narrow.isnan())
    error = (found.cpu().double() - expected.double()).abs()
    is_near = error <= units * 2.0**-24 * expected.double().abs() + absolute
    wrong = (~(is_same | (is_near & narrow.isfinite()))).nonzero().flatten()[:3]
    assert not len(wrong), (
        f"at {wrong.tolist()}: {found[wrong].tolist()}, {expected[wrong].tolist()}"
    )


@pytest.mark.parametrize("name", UNARY)
def test_elementary_functions(name, backends):
    x, function = sample(), getattr(torch, name)
    for device in backends():
        assert_near(through_kernel(function, x.to(device)), function(x.double()), UNARY[name])


@pytest.mark.parametrize("function", [torch.sin, torch.cos])
def test_sines(function, backends):
    x = sample()
    bound = 2.0**-22 + 2.0**-43 * x.double().abs().nan_to_num(0, 0)
    for device in backends():
        found = through_kernel(function, x.to(device))
        assert_near(found, function(x.double()), 0, bound)
        assert found.nan_to_num().abs().max() <= 1


@pytest.mark.parametrize("function", ACTIVATIONS)
def test_activations(function, backends):
    """Torch's own formulas cancel in the tails, so the bound is also of the argument's size."""
    x = sample()
    x = x[x.isnan() | (x.abs() < 1e9)]
    bound = UNARY["tanh"] * 2.0**-24 * x.double().abs().clamp(max=1).nan_to_num() + 2.0**-126
    for device in backends():
        assert_near(through_kernel(function, x.to(device)), function(x.double()), 12, bound)


def test_the_tail_of_gelu_keeps_its_relative_accuracy(device):
    x = torch.linspace(-12, 0, 1000)
    expected = x.double() * torch.erfc(x.double() * -(0.5**0.5)) / 2
    assert_near(through_kernel(F.gelu, x.to(device)), expected, 10 + x.double() ** 2 / 2)


def test_powers(backends):
    x, y = torch.cartesian_prod(*[torch.tensor([*SPECIAL, 2.0, 0.3, -7.0, 10.5])] * 2).unbind(1)
    for device in backends():
        assert_near(through_kernel(torch.pow, x.to(device), y.to(device)), x.double() ** y, 128)
        twos = torch.arange(-149.0, 128, device=device)
        assert torch.equal(through_kernel(lambda x: (2**x).log2(), twos), twos)


@pytest.mark.parametrize("function", BINARY)
def test_exact_operations_have_the_bits_of_torch(function, backends):
    x, y = torch.cartesian_prod(*[torch.cat([torch.tensor(SPECIAL), sample()[-20:]])] * 2).T
    for device in backends():
        found = through_kernel(function, x.to(device), y.to(device))
        for index, (ours, theirs) in enumerate(zip(found, function(x, y), strict=True)):
            # Torch divides a number by a tensor by way of the reciprocal.
            rounds_twice = function is BINARY[0] and index == 5
            assert_near(ours, theirs, 2 * rounds_twice, 2.0**-126 * rounds_twice)


@pytest.mark.parametrize(
    ("scheme", "options"),
    [
        ("e4m3", {}),
        ("e5m2", {"overflow": "special", "rounding": "toward_zero"}),
        ("hif8", {}),
        ("nf4", {"scale": 2.5}),
        ("int8", {"scale": 0.03}),
        ("uint4", {"scale": 0.3, "zero_point": 5}),
        ("e2m1:tensor:e8m0", {"scale": 0.3}),
    ],
    ids=str,
)
def test_fake_quantize_has_its_own_bits(scheme, options, backends):
    x = sample(2000)
    expected = fb.fake_quantize(x, scheme, **options)
    for device in backends():
        found = through_kernel(lambda x: fb.fake_quantize(x, scheme, **options), x.to(device))
        assert_near(found, expected, 0, 0)


@pytest.mark.slow
def test_every_device_gives_the_same_bits(gpu):
    x = sample(300)
    names = [name for name, units in UNARY.items() if units > 1] + ["sin", "cos", "erfc"]
    for first in range(0, len(names), 7):
        function = fb.Expression(
            lambda x, i=first: [getattr(torch, n)(x) for n in names[i : i + 7]]
        )
        with emulator.not_emulated():
            expected = through_kernel(function, x)
        for found, wanted in zip(through_kernel(function, x.to(gpu)), expected, strict=True):
            assert_near(found, wanted, 0, 0)


def test_every_definition_is_of_a_name_that_torch_has():
    owners = torch, torch.Tensor, F, torch.special, operator, fb
    assert [x for x in DEFINITIONS if not any(hasattr(each, x) for each in owners)] == ["getattr"]
