"""Schemes with several levels, biases or a fitting rule, on every back end."""

import math

import hypothesis
import pytest
import torch

import fewbits as fb
import strategies
from fewbits._quant import Given, native, packing_of, recipe_of
from fewbits.compat.quant_cy import QType, quant_dequant_float
from quant.checks import assert_kernels_match_the_portable_path, both_ways, without_kernels
from reference import assert_same, assert_same_bytes, load_cases, sample

SCHEMES = [*strategies.NAMED_WITH_LEVELS, *strategies.UNNAMED_WITH_LEVELS]


def normal(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def with_edges(x):
    """Puts rows of zeros, and of tiny, huge and equal values, among ordinary ones."""
    x = x.clone()
    x[0], x[1], x[2], x[3, ::2] = 0, x[1] * 1e-40, x[2].clamp(-3, 3) * 1e38, -0.0
    x[4], x[5] = 1.5, x[5].abs()
    return x


def by_formula(q):
    """(T[q] - z) S + B from what the tensor shows, with each product from the coarsest level on."""

    def product(levels, numbers):
        total = torch.ones(())
        for level, each in reversed(list(zip(levels, numbers, strict=True))):
            scheme = fb.Scheme("e4m3", level.block)
            if level.block == "row" or isinstance(level.block, int):
                scheme = fb.Scheme("e4m3", level.block, along=q.scheme.along)
            ones = torch.ones(q.shape, dtype=torch.float8_e4m3fn)
            sizes = fb.from_codes(ones, scheme, scale=each.float().abs()).dequantize()
            is_negative = fb.from_codes(ones, scheme, scale=each.float().signbit()).dequantize()
            total = total * sizes * (1 - 2 * is_negative)
        return total

    plain = fb.from_codes(q.codes(), fb.Scheme(q.scheme.element, "tensor"), scale=1).dequantize()
    if q.zero_point is not None:
        plain = plain - product(q.scheme.levels[:1], [q.zero_point])
    values = plain * product(q.scheme.levels, q.scales)
    return values + product(q.scheme.bias_levels, q.biases) if q.biases else values


@pytest.mark.parametrize("scheme", SCHEMES)
def test_every_back_end_gives_the_same_bytes(scheme, backends):
    inputs = [with_edges(sample((8, 512))), sample((7, 333)).bfloat16(), sample((2, 40, 9)).mT]
    assert_kernels_match_the_portable_path(inputs, scheme, backends)


@pytest.mark.parametrize(
    "scheme", ["hif4", "mx9", "mx6", "mx4", "e2m1:16:uint4:128:f16", "int6:32:had32"]
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_large_tensors_take_quicker_loops_to_the_same_bytes(scheme, dtype, backends):
    x = sample((37, 4160)).to(dtype)
    # One row has ties, one has zeros of both signs, and the last sends its slab the general way.
    x[0], x[1, ::3], x[1, 100:300], x[-1, 70] = (x[0] * 8).round() / 8, -0.0, 0, math.inf
    assert_kernels_match_the_portable_path([x], scheme, backends)


@hypothesis.given(strategies.nested_schemes())
@hypothesis.settings(max_examples=40)
def test_any_nesting(scheme):
    assert fb.scheme(str(scheme)) == scheme
    x = sample((5, 100))
    q = fb.quantize(x, scheme, rounding="stochastic", seed=3)
    with without_kernels():
        assert_same_bytes(fb.quantize(x, scheme, rounding="stochastic", seed=3), q)
    assert_same(fb.fake_quantize(x, scheme, rounding="stochastic", seed=3), q.dequantize(), x)
    again = fb.from_codes(q.codes(), scheme, scale=q.scales, bias=q.biases or None)
    assert_same_bytes(again, q)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_value_is_its_code_under_the_product_of_its_levels(scheme):
    q = fb.quantize(sample((16, 300)), scheme)
    assert torch.equal(q.dequantize(), by_formula(q))


@pytest.mark.parametrize(
    ("scheme", "bits"),
    [("hif4", 4.5), ("mx9", 9), ("mx6", 6), ("mx4", 4), ("e2m1:8:ue2m1:64:e4m3", 4.5)],
)
def test_levels_take_their_true_width(scheme, bits):
    assert 8 * fb.quantize(normal(8, 512), scheme).nbytes == bits * 8 * 512


def test_hif4_has_its_makers_bits(everywhere):
    cases = [case for case in load_cases("hif4.npz") if case["args"][0] == "hifx4"]
    assert len(cases) >= 7
    for device in everywhere():
        for case in cases:
            scheme = fb.scheme(f"hif4:along{case['args'][1]}")
            for found in both_ways(case["x"].to(device), scheme):
                # The makers' function turns an input of -0 into +0.
                assert_same(torch.where(case["x"] == 0, 0, found.cpu()), case["y"], case["x"])


@pytest.mark.parametrize(("scheme", "digits"), [("mx9", 7), ("mx6", 4), ("mx4", 2)])
def test_mx_with_shared_microexponents(scheme, digits, device):
    x = normal(64, 256)
    expected = quant_dequant_float(x, QType(f"e0m{digits}K7k1B8b2").dim(-1))
    assert torch.equal(fb.fake_quantize(x.to(device), scheme).cpu(), expected)


@pytest.mark.parametrize(
    "scheme", ["mxfp4", "nvfp4", "int8:row", "e4m3:4x8", "int4:32:f16:rceil", "mxfp8:even"]
)
def test_simple_schemes_are_cases_of_the_procedure_for_levels(scheme, device):
    x = with_edges(sample((8, 96))).to(device)
    recipe = recipe_of(fb.scheme(scheme))
    packing = packing_of(recipe.scheme, x.shape, (0, 1))
    buffers = packing.allocate(x.device)
    native.convert_levels(recipe, packing, x, buffers, None, None, Given())
    assert_same_bytes(fb.QuantizedTensor(packing, buffers, x.dtype), fb.quantize(x, scheme))


def test_four_over_six_takes_the_better_of_its_two_scales(device):
    x = sample((32, 256)).to(device)
    top = x.abs().max() / torch.tensor(6.0 * 256, device=device)
    q = fb.quantize(x, "nvfp4:fouroversix")
    assert q.global_scale == top
    six, four = (fb.fake_quantize(x, f"nvfp4:target{end}", global_scale=top) for end in (6, 4))
    errors = [(y - x).double().view(-1, 16).square().sum(1, keepdim=True) for y in (six, four)]
    better = torch.where(errors[1] < errors[0], four.view(-1, 16), six.view(-1, 16))
    assert 0.1 < (errors[1] < errors[0]).float().mean() < 0.9
    assert torch.equal(q.dequantize(), better.view_as(x))


def test_the_mean_magnitude_suits_one_bit(device):
    x = normal(16, 1000).to(device)
    q = fb.quantize(x, "table[-1,1]:row:mean")
    torch.testing.assert_close(q.scale, x.abs().mean(1, keepdim=True))
    assert torch.equal(q.dequantize(), x.sign() * q.scale)
    # That is the least error that one bit can have on normal data.
    assert fb.snr(q.scheme) == pytest.approx(-10 * math.log10(1 - 2 / math.pi), abs=0.05)


def test_a_signed_scale_puts_the_largest_value_at_the_longer_end():
    x = torch.tensor([[4.0, 1.0, -2.0], [-4.0, 1.0, 3.0]])
    q = fb.quantize(x, "int4:row:signed")
    assert q.scale.flatten().tolist() == [-0.5, 0.5]
    assert torch.equal(q.dequantize(), x)


@pytest.mark.parametrize("scheme", ["hif4", "mx6", "q4_1", "q4_k", "iq4_xs"])
def test_nan_reaches_only_its_outermost_block(scheme, everywhere):
    x, run = normal(2, 512), fb.scheme(scheme).levels[-1].block
    spoiled = x.clone()
    spoiled[1, 3] = math.nan
    expected = fb.fake_quantize(x, scheme)
    expected[1, :run] = math.nan
    for device in everywhere():
        for found in both_ways(spoiled.to(device), scheme):
            torch.testing.assert_close(found.cpu(), expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("scheme", ["hif4", "q4_k", "int4:32:had32"])
@pytest.mark.parametrize("shape", [(), (1,), (0, 64), (3, 0)])
def test_tensors_with_few_elements(scheme, shape, device):
    x = torch.full(shape, 0.75, device=device)
    for found in both_ways(x, scheme):
        torch.testing.assert_close(found, x, rtol=0.15, atol=0)


@pytest.mark.parametrize("scheme", ["hif4", "q4_k", "nvfp4:had16"])
def test_compiled_calls_and_gradients(scheme, device):
    def twice(x):
        return fb.fake_quantize(x, scheme) + fb.quantize(x.detach(), scheme).dequantize()

    x = sample((4, 256)).to(device).requires_grad_()
    y = torch.compile(twice, backend="aot_eager", fullgraph=True)(x)
    assert torch.equal(y, 2 * fb.fake_quantize(x, scheme))
    y.sum().backward()
    assert torch.equal(x.grad, torch.ones_like(x))


def test_the_text_of_levels():
    levels = [fb.Level(16, "uint6"), fb.Level(256, "f16")]
    assert str(fb.Scheme(fb.Int(4), levels=levels)) == "int4:16:uint6:256:f16"
    assert fb.scheme("int4:16:uint6:256:f16").levels == tuple(levels)
    assert fb.Scheme("e2m1", levels=[fb.Level(16, "e4m3"), fb.Level("tensor", "f32")]) == (
        fb.scheme("nvfp4")
    )
    assert [str(fb.scheme(name)) for name in SCHEMES[:16]] == SCHEMES[:16]
    assert str(fb.scheme("Q4_K:along0:had32")) == "q4_k:had32:along0"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("int4:16:uint6:40:f16", "whole blocks of the one before"),
        ("int4:2:uint2:4:uint2:8:uint2:16:f16", "the limit is 3"),
        ("uint4:16:f16:bias:32:f16", "finest bias has the block 32"),
        ("uint4:16:f16:zp:bias:16:f16", "zero point and biases"),
        ("uint4:16:f16:bias:16:uint8", "use a signed format"),
        ("int4:16:uint6:signed:256:f16", "rule, for uint6 scales"),
        ("int4:16:uint6:256:f16:floor", "rule of an upper level"),
        ("int4:32:had48", "power of two"),
        ("int4:32:seed3", "there is no rotation"),
    ],
)
def test_bad_schemes(text, message):
    with pytest.raises(ValueError, match=message):
        fb.scheme(text)


def test_scales_cannot_be_given_where_they_are_derived_together():
    with pytest.raises(ValueError, match="works out its own scales"):
        fb.quantize(normal(2, 64), "hif4", scale=1.0)
    codes = torch.zeros(2, 256, dtype=torch.int8)
    with pytest.raises(ValueError, match="needs scale as a tuple of 2 levels"):
        fb.from_codes(codes, "q6_k", scale=1.0)
    fine, coarse = torch.ones(2, 16), torch.ones(2, 1)
    assert fb.from_codes(codes, "q6_k", scale=[fine, coarse]).scale.equal(fine)
    with pytest.raises(ValueError, match=r"has the shape \(16, 2\)"):
        fb.from_codes(codes, "q6_k", scale=(fine.t(), coarse))
    with pytest.raises(ValueError, match="not a whole number"):
        fb.from_codes(codes, "q6_k", scale=(fine / 2, coarse))
    with pytest.raises(ValueError, match="outside -128 to 127"):
        fb.from_codes(codes, "q6_k", scale=(200.0, 1.0))
