"""Weight-only and mixed products on the CPU, against float64 on the dequantized operands."""

import hypothesis
import hypothesis.strategies as st
import pytest
import torch

import fewbits as fb
import strategies
from gemm.products import as_multiplied, assert_exact, assert_product, generator, random, wide

FLOATS = [torch.float32, torch.bfloat16, torch.float16]
ELEMENTS = [
    *("e4m3", "e5m2", "e4m3fnuz", "e3m4", "e8m0", "hif8", "e3m2", "e2m3", "e2m1", "e2m2", "e3m3"),
    *("fixed8.6", "fixed5.2", "fixed8.90", "uint8", *(f"int{bits}" for bits in range(2, 9))),
    *(fb.Table(torch.randn(2**bits, generator=generator()).tolist()) for bits in range(1, 9)),
]


@pytest.mark.parametrize(
    "element",
    ELEMENTS,
    ids=lambda each: f"table{each.bits}" if isinstance(each, fb.Table) else each,
)
def test_every_code_in_every_lane(element, backends):
    """An identity matrix reads the weights back. NaN and infinity get rows of their own."""
    scheme = fb.Scheme(element)
    size, k = 2**scheme.element.bits, 136
    is_signed = isinstance(scheme.element, fb.Int | fb.Fixed) and scheme.element.min < 0
    codes = torch.arange(size) - (size // 2 if is_signed else 0)
    values = fb.from_codes(codes, scheme).dequantize(torch.float32)
    finite = codes[values.isfinite()]
    mixed = finite[(torch.arange(len(finite))[:, None] + 7 * torch.arange(k)) % len(finite)]
    weight, picks = fb.from_codes(mixed, scheme), torch.eye(k)
    alike = fb.from_codes(codes[:, None].repeat(1, 8), scheme)
    for _ in backends():
        for m in (1, 2, 8, k):
            result = torch.cat([fb.linear(rows, weight) for rows in picks.split(m)])
            assert_exact(result, wide(weight).t())
            narrow = fb.linear(picks[-m:].bfloat16(), weight, out_dtype=torch.float32)
            assert_exact(narrow, wide(weight).t()[-m:])
            specials = fb.linear(torch.full((m, 8), 0.125), alike)[0]
            assert_exact(specials[~values.isfinite()], values[~values.isfinite()])


@pytest.mark.parametrize(
    "element",
    ["int9", "uint11", "int16", "uint16", "fixed12.8", "e5m6", "e4m5fnuz", "e8m4", "e6m9"],
)
def test_every_code_of_a_wide_format(element, backends):
    scheme = fb.Scheme(element)
    size = 2**scheme.element.bits
    is_signed = isinstance(scheme.element, fb.Int | fb.Fixed) and scheme.element.min < 0
    codes = torch.arange(size) - (size // 2 if is_signed else 0)
    finite = codes[fb.from_codes(codes, scheme).dequantize(torch.float32).isfinite()]
    weight = fb.from_codes(
        finite[torch.arange(size // 37 * 37 + 37) % len(finite)].view(-1, 37), scheme
    )
    alike = fb.from_codes(
        codes[size // 2 - 600 if size > 4096 else 0 :][:4096, None].repeat(1, 2), scheme
    )
    turned = fb.from_codes(weight.codes().t().contiguous(), scheme)
    for _ in backends():
        for m in (1, 37):
            picks = torch.eye(37)[-m:]
            assert "general" not in fb.explain(fb.linear, picks, weight)
            assert_exact(fb.linear(picks, weight), wide(weight).t()[-m:])
            assert_exact(fb.matmul(picks, turned), wide(weight).t()[-m:])
        assert_exact(fb.linear(torch.full((1, 2), 0.5), alike)[0], wide(alike)[:, 0])


ONE_PASS = [
    *("int2:16", "int3:48:zp", "uint4:32:zp", "int4:8", "nf4", "nvfp4", "int5:32", "uint7:64:zp"),
    *(
        "int8:32",
        "int12:16",
        "uint16:row:zp",
        "q4_k",
        "q6_k",
        "q4_1",
        "hif4",
        "int4:20",
        "int4:row",
    ),
]


@pytest.mark.parametrize("scheme", ONE_PASS)
def test_a_kernel_multiplies_the_very_values_of_dequantize(scheme, backends):
    """They are read along K and across it, over several chunks and with a ragged end."""
    w = fb.quantize(random(torch.float32, (21, 1100), "cpu") + 0.3, scheme)
    values = wide(w)
    for _ in backends():
        assert_exact(fb.linear(torch.eye(1100), w), values.t())
        for m in (1, 2, 7, 21):
            assert_exact(fb.matmul(torch.eye(21)[-m:], w), values[-m:])


@pytest.mark.parametrize("scheme", [torch.bfloat16, "int3:32:zp", "nvfp4", "q4_k", "e4m3:128x128"])
def test_strips_have_the_bits_of_panels(scheme, backends, set_threads):
    g, w = random(torch.float32, (130, 203), "cpu"), random(scheme, (203, 1100), "cpu", 1)
    for _ in backends():
        assert "panels" in fb.explain(fb.matmul, g, w)
        whole = fb.matmul(g, w, out_dtype=torch.float32)
        assert_product(whole, g, w)
        for m, threads in ((1, 1), (2, 3), (5, 2), (96, 5)):
            set_threads(threads)
            assert "strips" in fb.explain(fb.matmul, g[:m], w)
            assert torch.equal(fb.matmul(g[:m], w, out_dtype=torch.float32), whole[:m])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_backward_pass_rotates_its_result_and_decodes_no_weight(dtype):
    w = random("int4:128:had128", (70, 300), "cpu", 1)
    x = random(dtype, (2, 3, 300), "cpu").requires_grad_()
    g = random(dtype, (2, 3, 70), "cpu", 2)
    text = fb.explain(fb.matmul, g, w)
    assert "rotated back" in text
    assert "decoded" not in text
    expected = wide(g) @ wide(w)
    bound = expected.abs() * torch.finfo(dtype).eps + expected.std() * 2.0**-18
    for found in (fb.matmul(g, w), torch.autograd.grad(fb.linear(x, w), x, g)[0]):
        assert found.dtype == dtype
        assert ((found - expected).abs() <= bound).all()


narrow_formats = strategies.formats().filter(
    lambda element: element.bits <= 8 and 2.0**-126 <= element.max < 2.0**127
)


@pytest.mark.every_isa
@hypothesis.given(
    weight_scheme=strategies.schemes(2, narrow_formats | st.sampled_from(ELEMENTS)),
    input_kind=st.sampled_from(FLOATS) | strategies.schemes(2),
    m=st.sampled_from([1, 1, 2, 3, 7, 9, 70]),
    n=st.integers(1, 110),
    k=st.integers(1, 140).map(lambda k: 8 * k) | st.integers(1, 600),
    is_transposed=st.booleans(),
)
@hypothesis.settings(max_examples=200)
def test_random_formats_schemes_and_sizes(
    weight_scheme, input_kind, m, n, k, is_transposed, backends
):
    x = random(input_kind, (m, k), "cpu")
    w = (
        random(weight_scheme, (k, n), "cpu", 1)
        if is_transposed
        else random(weight_scheme, (n, k), "cpu", 1).t()
    )
    sizes = (wide(x).abs() @ wide(w).abs()).flatten()
    hypothesis.assume(bool(((sizes == 0) | ((sizes > 1e-25) & (sizes < 1e30))).all()))
    for _ in backends():
        assert_product(fb.matmul(x, w, out_dtype=torch.float32), x, w)


@pytest.mark.every_isa
@pytest.mark.parametrize("kind", [*FLOATS, "int4:128:zp", "nvfp4", "mxfp6", "e4m3:128x128"])
def test_long_rows_and_many_tasks(kind, backends):
    for m, n, k in [(1, 1100, 2056), (6, 300, 1032), (530, 100, 520), (100, 530, 520)]:
        x, w = random(torch.float32, (m, k), "cpu"), random(kind, (n, k), "cpu", 1)
        for _ in backends():
            assert_product(fb.linear(x, w), x, w.t())
            token = x[:1].bfloat16()
            assert_product(fb.linear(token, w, out_dtype=torch.float32), token, w.t())


@pytest.mark.parametrize("scheme", ["int4:32:zp", "uint4:40:zp", "int4[-6,7]:256:zp"])
def test_one_token_by_nibbles_with_zero_points(scheme, backends):
    """AVX-512 reads the zero points as they are packed, if each row's start on a byte."""
    for n, k in [(1100, 576), (3, 64), (70, 1512), (70, 96)]:
        x = random(torch.float32, (1, k), "cpu")
        shifts = 2 * random(torch.float32, (n, k // 8), "cpu", 2).repeat_interleave(8, 1)
        w = fb.quantize(random(torch.float32, (n, k), "cpu", 1) + shifts, scheme)
        for _ in backends():
            assert_product(fb.linear(x, w), x, w.t())


@pytest.mark.every_isa
@pytest.mark.parametrize("scheme", ["int4:32", "mxfp4", "e5m2:row", "hif8:row", "int8:row:zp"])
@pytest.mark.parametrize("exponent", [-125, -100, 100])
@pytest.mark.parametrize("m", [1, 2, 5, 20])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_extreme_scales_neither_overflow_nor_vanish(scheme, exponent, m, dtype, backends):
    x = random(dtype, (m, 256), "cpu") * 2.0**-exponent
    w = fb.quantize(random(torch.float32, (24, 256), "cpu", 1) * 2.0**exponent, scheme)
    for _ in backends():
        a, b = as_multiplied(fb.linear, x, w)
        assert_product(fb.linear(x, w), a, b.t())


@pytest.mark.every_isa
@pytest.mark.parametrize("m", [1, 20])
def test_the_callers_flush_to_zero_is_ignored(m, backends):
    x, w = torch.full((m, 32), 2.0**-140), fb.quantize(torch.full((8, 32), 2.0**100), "mxfp4")
    torch.set_flush_denormal(True)
    try:
        results = [fb.linear(x, w) for _ in backends()]
    finally:
        torch.set_flush_denormal(False)
    assert all((result == 2.0**-35).all() for result in results)


def test_padding_is_not_decoded(backends):
    """A step is longer than these rows, and this table's code 0 is not a number."""
    scheme = fb.Scheme(fb.Table([float("nan"), 1, 2, 3]))
    w = fb.from_codes(torch.full((3, 8), 2), scheme)
    for _ in backends():
        assert (fb.linear(torch.ones(1, 8), w) == 16).all()
