"""Stochastic rounding's 1 to 32 random bits, where the first 16 cannot decide."""

import gfloat
import pytest
import torch

import fewbits as fb
import reference
from quant.checks import OFFSET, SEED, both_ways, close_calls
from reference import assert_same

# Each scheme with its least positive value, under the given scale if it has one.
STEPS = [
    ("fixed8.0", {}, 1),
    ("fixed32.0", {}, 1),
    ("e4m3", {}, 2**-9),
    ("e5m2", {"overflow": "special"}, 2**-16),
    ("e3m0", {}, 2**-2),
    ("hif8", {}, 2**-22),
    ("table[-3,-2,0,2,7]", {}, 2),
    ("int8:8", {"scale": 0.25}, 0.25),
    ("uint8:zpafter", {"scale": 4.0, "zero_point": 9}, 4),
]


@pytest.mark.parametrize(("scheme", "options", "step"), STEPS, ids=[each[0] for each in STEPS])
def test_every_count_of_bits_decides_exactly(scheme, options, step, everywhere):
    cases = [(32, torch.float32), (32, torch.float64), (16, torch.float32), (3, torch.float32)]
    for random_bits, dtype in [*cases, (20, torch.float32)]:
        for count, offset in ((4096, 64), (1001, OFFSET)):
            fraction, moves = close_calls(count, dtype, random_bits, offset)
            sign = 1 - 2 * (torch.arange(count) % 3 == 0)
            random = {"seed": SEED, "offset": offset, "random_bits": random_bits}
            for device in everywhere():
                x = (fraction * step * sign).to(device)
                for y in both_ways(
                    x, scheme, torch.float64, rounding="stochastic", **random, **options
                ):
                    assert_same(y + 0, moves * step * sign + 0, x)


@pytest.mark.parametrize("random_bits", [1, 8, 16, 17, 31, 32])
@pytest.mark.parametrize("name", ["e4m3", "f16", "bf16"])
def test_it_is_gfloats_rule(name, random_bits, backend):
    element = fb.scheme(name).element
    fraction, _ = close_calls(4096, torch.float32, random_bits)
    x = (1 + (torch.arange(4096) % 7 + fraction) * 2.0**-element.man) * -4
    bits = reference.random_bits(x.shape, SEED, OFFSET) >> (32 - random_bits)
    info, mode = reference.format_info(element), gfloat.RoundMode.StochasticFast
    wanted = gfloat.round_ndarray(info, x.double().numpy(), mode, True, bits, random_bits)
    options = {"seed": SEED, "offset": OFFSET, "random_bits": random_bits}
    x = x.to(backend)
    assert_same(fb.fake_quantize(x, name, rounding="stochastic", **options, out=x), wanted)


def test_tiny_updates_are_kept_on_average(device):
    tiny = torch.full((2**23,), 2.0**-18, dtype=torch.bfloat16, device=device)
    options = {"rounding": "stochastic", "seed": 0}
    assert 15 < fb.fake_quantize(tiny, "fixed8.0", **options).sum() < 50
    assert not fb.fake_quantize(tiny, "fixed8.0", **options, random_bits=16).any()


def test_sixteen_bits_give_the_results_of_the_first_release(device):
    x = torch.linspace(0, 3, 2**20, dtype=torch.float64).float().to(device)
    y = fb.fake_quantize(x, "fixed8.0", rounding="stochastic", seed=3, random_bits=16)
    assert int((y.double().cpu() * torch.arange(2**20)).sum()) == 1099365451211


def test_the_count_survives_compiling_and_gradients(device):
    def rounded(x):
        options = {"rounding": "stochastic", "seed": SEED, "offset": OFFSET, "random_bits": 2}
        return list(both_ways(x, "fixed8.0", **options))

    torch.compiler.reset()
    fraction, moves = close_calls(256, torch.float32, 2)
    for function in (rounded, torch.compile(rounded, fullgraph=True, backend="aot_eager")):
        for y in function(fraction.to(device).requires_grad_()):
            assert_same(y, moves)


@pytest.mark.parametrize("random_bits", [32, 16, 5])
def test_an_accumulator_has_them_too(random_bits, backends):
    """One product for each element, whose fraction lies beside that element's threshold."""
    x, w, moves = one_close_call_each(random_bits)
    accumulator = fb.Accumulator("fixed8.0", "stochastic", seed=SEED, random_bits=random_bits)
    for device in backends():
        assert_same(fb.linear(x.to(device), w.to(device), accumulator=accumulator), moves)


def test_the_gpus_accumulator_draws_the_second_bits(gpu):
    x, w, moves = one_close_call_each(32)
    accumulator = fb.Accumulator("fixed8.0", "stochastic", seed=SEED)
    assert_same(fb.linear(x.to(gpu), w.to(gpu), accumulator=accumulator), moves)


def one_close_call_each(random_bits):
    # Element i takes the bits of index 8 i, and its second rounding those of 8 i + 1.
    fraction, moves = (each[1:1600:8] for each in close_calls(3200, torch.float32, random_bits, 0))
    return torch.ones(1, 2), torch.stack([0 * fraction, fraction], 1), moves[None]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"rounding": "stochastic", "random_bits": 0}, ValueError, "random_bits is 0"),
        ({"rounding": "stochastic", "random_bits": 33}, ValueError, "from 1 to 32"),
        ({"rounding": "stochastic", "random_bits": 8.0}, TypeError, "must be an integer"),
        ({"random_bits": 8}, ValueError, "no rounding is 'stochastic'"),
    ],
)
def test_refusals(options, error, message):
    for function in (fb.quantize, fb.fake_quantize):
        with pytest.raises(error, match=message):
            function(torch.ones(3), "e4m3", **options)
    with pytest.raises(error, match=message):
        fb.Accumulator("e4m3", **options)
