"""What rounding to odd is for, and wrap-around against Python's integers."""

import contextlib
import math
from fractions import Fraction

import numpy as np
import pytest
import torch
from hypothesis import given, strategies as st

import fewbits as fb
import reference
import strategies
from quant.checks import without_kernels
from reference import ROUNDINGS, assert_same


@pytest.mark.parametrize(("wide", "narrow"), [("e5m4", "e5m2"), ("fixed12.6", "fixed8.4")])
def test_two_spare_bits_make_a_second_rounding_harmless(wide, narrow, backend):
    x = torch.randn(20_000, generator=torch.Generator().manual_seed(0)).to(backend)
    x = torch.cat([x, x * 2.0**-16])
    for rounding in ROUNDINGS[:-1]:
        twice = fb.fake_quantize(
            fb.fake_quantize(x, wide, rounding="odd"), narrow, rounding=rounding
        )
        assert_same(twice, fb.fake_quantize(x, narrow, rounding=rounding), x)
    assert not torch.equal(
        fb.fake_quantize(fb.fake_quantize(x, wide), narrow), fb.fake_quantize(x, narrow)
    )


def wrapped(element, steps):
    """Returns the value of the low bits of a Python integer."""
    step = Fraction(2) ** -getattr(element, "frac", 0)
    lowest = int(Fraction(element.min) / step)
    return float(((steps - lowest) % 2**element.bits + lowest) * step)


def wrapping_case(element, rounding, dtype):
    """Returns inputs from one step to the dtype's largest number, and what they wrap to."""
    generator, frac = np.random.default_rng(0), getattr(element, "frac", 0)
    quarters = generator.integers(-(2**12), 2**12, 400) / 4 + element.max * 2.0**frac * (
        generator.integers(-3, 4, 400)
    )
    spread = generator.standard_normal(600) * 2.0 ** generator.integers(-2, 70, 600)
    largest = np.finfo(np.float32).max
    x = np.clip(np.r_[quarters, spread, 0.0] * 2.0**-frac, -largest, largest)
    x = np.r_[x, largest, -largest].astype(dtype)
    bits = reference.random_bits(x.shape, 7)
    steps = reference.round_to_whole(x.astype(np.float64) * 2.0**frac, rounding, bits)
    expected = [wrapped(element, int(each)) for each in steps]
    return torch.from_numpy(np.r_[x, dtype([np.inf, -np.inf])]), [
        *expected,
        element.max,
        element.min,
    ]


@given(
    strategies.wrappable(), st.sampled_from(ROUNDINGS), st.sampled_from([np.float32, np.float64])
)
@strategies.examples(120)
def test_wrapping_keeps_the_low_bits(device, element, rounding, dtype):
    x, expected = wrapping_case(element, rounding, dtype)
    options = {"rounding": rounding, "overflow": "wrap", "seed": 7}
    x, cast = x.to(device), fb.Scheme(element)
    for path in (contextlib.nullcontext(), without_kernels()):
        with path:
            assert_same(fb.fake_quantize(x, cast, **options, out_dtype=torch.float64), expected, x)
            assert_same(fb.quantize(x, cast, **options).dequantize(torch.float64), expected, x)


@pytest.mark.parametrize("scheme", ["uint8:zp", "uint8:zpafter"])
def test_wrapping_under_a_given_scale(scheme, backend):
    x = torch.arange(-640.0, 640, device=backend).bfloat16()
    options = {"scale": 0.5, "zero_point": 3, "overflow": "wrap"}
    codes = (2 * x.long() + 3) % 256
    assert torch.equal(fb.quantize(x, scheme, **options).codes().long(), codes)
    assert torch.equal(fb.fake_quantize(x, scheme, **options).float(), (codes - 3) / 2)
    assert fb.fake_quantize(x[:1] * math.nan, scheme, **options).isnan().all()


def test_what_wraps_gets_no_gradient_under_clip_grad():
    x = torch.tensor([7.0, 8.0, -9.0], requires_grad=True)
    fb.fake_quantize(x, "int4:none", overflow="wrap", clip_grad=True).sum().backward()
    assert x.grad.tolist() == [1, 0, 0]


def test_wrapping_is_refused_where_it_means_nothing():
    x = torch.ones(4)
    for name in ("e4m3", "nf4:none", "fixed8.4narrow", "int8[-127,127]:none"):
        with pytest.raises(ValueError, match=r"overflow.* 'wrap', which needs an integer"):
            fb.quantize(x, name, overflow="wrap")
    with pytest.raises(ValueError, match="Accumulator: overflow is 'wrap', which needs"):
        fb.Accumulator("f16", overflow="wrap")
    with pytest.raises(ValueError, match="give a scale, or cast with 'int8:none'"):
        fb.fake_quantize(x, "int8", overflow="wrap")
    # -1 becomes 4095, which has more digits than bfloat16.
    with pytest.raises(ValueError, match="bfloat16 cannot hold every result"):
        fb.fake_quantize(x.bfloat16(), "uint12:none", overflow="wrap")


def check_a_wrapping_sum(device):
    generator = torch.Generator().manual_seed(0)
    x, w = (torch.randint(-(2**14), 2**14, (rows, 70), generator=generator) for rows in (9, 20))
    for chunk in (1, 16):
        accumulator = fb.Accumulator("int16", chunk=chunk, overflow="wrap")
        y = fb.linear(x.float().to(device), w.float().to(device), accumulator=accumulator)
        assert torch.equal(y.cpu(), (x @ w.t()).to(torch.int16).float())


def test_an_accumulator_wraps(backend):
    check_a_wrapping_sum(backend)


def test_the_gpus_accumulator_wraps(gpu):
    check_a_wrapping_sum(gpu)
