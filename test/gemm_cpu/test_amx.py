"""AMX's bfloat16 kernel, on the model of its instructions, and on the chip if it is here."""

import pytest
import torch
import torch.nn.functional as F

import fewbits as fb
from gemm.products import assert_exact, assert_product, random, wide
from instruction_sets import EVERY_ISA, forced

BF16, F32 = torch.bfloat16, torch.float32


@pytest.fixture(autouse=True, params=[isa for isa in EVERY_ISA if isa.startswith("amx")])
def tiles(request):
    with forced(request.param):
        yield


def rounded(x):
    return wide(x).float().bfloat16()


# Either side of a tile, a pair of tiles, a block and a chunk of K, with panels of A and of B.
@pytest.mark.parametrize(
    ("m", "n", "k"),
    [(5, 1, 1), (16, 64, 512), (17, 33, 31), (49, 270, 1025), (270, 47, 544), (530, 550, 40)],
)
def test_every_size_and_layout(m, n, k):
    for a in (random(BF16, (m, k), "cpu"), random(BF16, (k, m), "cpu").t()):
        for b in (random(BF16, (n, k), "cpu", 1).t(), random(BF16, (k, n), "cpu", 1)):
            text = fb.explain(fb.matmul, a, b, out_dtype=F32)
            assert "bfloat16 panels" in text or "strips" in text
            assert "rounded" not in text
            assert_product(fb.matmul(a, b, out_dtype=F32), a, b)


@pytest.mark.parametrize(
    "scheme",
    [
        *("int4:128", "int4:32:zp", "int3:48", "int2:64", "int4:16", "nf4", "q4_k", "q4_1", "hif4"),
        *("e4m3:128", "int8:32", "int12:row"),
    ],
)
def test_a_weight_is_rounded_as_dequantize_rounds_it(scheme):
    w = fb.quantize(random(F32, (37, 1100), "cpu") + 0.3, scheme)
    picks, x = torch.eye(1100, dtype=BF16)[300:], random(BF16, (20, 1100), "cpu")
    assert "rounded" in fb.explain(fb.linear, x, w)
    assert_exact(fb.linear(picks, w), rounded(w).t()[300:])
    assert_product(fb.linear(x, w), x, rounded(w).t())
    g = random(BF16, (40, 37), "cpu")
    assert_product(fb.matmul(g, w), g, rounded(w))


@pytest.mark.parametrize(
    ("a_kind", "b_kind"),
    [
        *(
            (BF16, each)
            for each in ("nvfp4", "mxfp4", "mxfp6", "mxint8", "e5m6", "hif8:row", "uint8:row:zp")
        ),
        *((each, each) for each in ("e4m3:row", "e5m2:tensor", "nvfp4", "mxfp8")),
    ],
)
def test_what_bfloat16_can_hold_is_not_rounded(a_kind, b_kind):
    for m, n, k in [(20, 600, 300), (600, 40, 70)]:
        x, w = random(a_kind, (m, k), "cpu"), random(b_kind, (n, k), "cpu", 1)
        bias = random(F32, (n,), "cpu")
        for dtype in (F32, BF16):
            text = fb.explain(fb.linear, x, w, out_dtype=dtype)
            assert "bfloat16 panels" in text
            assert "rounded" not in text
            y = fb.linear(x, w, bias, activation="gelu", out_dtype=dtype)
            assert_product(y, x, w.t(), bias, "gelu")


@pytest.mark.parametrize("scheme", ["int8:row", "e5m2:tensor", "nvfp4"])
def test_a_sum_that_lacks_its_scales_does_not_overflow(scheme):
    x = random(BF16, (20, 256), "cpu") * 1e36
    w = fb.quantize(random(F32, (40, 256), "cpu", 1) * 1e-3, scheme)
    assert_product(fb.linear(x, w), x, w.t())


@pytest.mark.parametrize(
    "keywords",
    [
        {"out_dtype": F32},
        {"out_dtype": torch.float16},
        {"out_scheme": "e4m3:32"},
        {"batch_invariant": True},
    ],
)
def test_nothing_is_rounded_unless_the_result_is_bfloat16(keywords):
    x, w = random(BF16, (20, 256), "cpu"), random("nf4", (40, 256), "cpu", 1)
    found = fb.linear(x, w, **keywords | {"batch_invariant": True})
    assert "rounded" not in fb.explain(fb.linear, x, w, **keywords)
    assert torch.equal(fb.linear(x, w, **keywords).float(), found.float())


def test_a_plain_operand_is_never_rounded():
    x, w = random(F32, (20, 256), "cpu"), random("nf4", (40, 256), "cpu", 1)
    assert_product(fb.linear(x, w, out_dtype=BF16), x, w.t())


@pytest.mark.parametrize("shape", [(40, 300), (300, 40)])
def test_tiny_numbers_are_not_flushed_and_change_no_other_sum(shape, set_threads):
    """One row is subnormal. In another, only the first chunk's products are, and the rest are 0."""
    a, b = (random(BF16, (rows, 1200), "cpu", seed) for seed, rows in enumerate(shape))
    usual = fb.linear(a, b, out_dtype=F32)
    a[3] *= 2.0**-128
    b[17] *= 2.0**100
    a[21], b[5] = F.pad(a[21, :100] * 2.0**-70, (0, 1100)), b[5] * 2.0**-66
    results = []
    for threads in (1, 3):
        set_threads(threads)
        results.append(fb.linear(a, b, out_dtype=F32))
    found, exact = results[0], wide(a) @ wide(b).t()
    assert torch.equal(found, results[1])
    assert 0 < exact[21, 5].abs() < 2.0**-126
    bound = (wide(a).abs() @ wide(b).abs().t() * 2.0**-24 + 2.0**-149) * 1200
    assert ((found - exact).abs() <= bound).all()
    assert torch.equal(found[22:, 18:], usual[22:, 18:])


def test_nan_and_infinity_stay_in_their_own_sums():
    a, b = random(BF16, (20, 70), "cpu"), random(BF16, (33, 70), "cpu", 1)
    a[2, 69], b[32, 0] = torch.nan, torch.inf
    found, exact = fb.linear(a, b, out_dtype=F32), wide(a) @ wide(b).t()
    assert torch.equal(found.isnan(), exact.isnan())
    assert torch.equal(found.isinf(), exact.isinf())


def test_batch_invariance():
    x, w = random(BF16, (300, 1100), "cpu"), random("e4m3:row", (90, 1100), "cpu", 1)
    whole = fb.linear(x, w, out_dtype=F32, batch_invariant=True)
    for m in (1, 4, 40):
        assert torch.equal(fb.linear(x[:m], w, out_dtype=F32, batch_invariant=True), whole[:m])


def test_a_convolution():
    x, w = random(BF16, (2, 70, 9, 11), "cpu"), random("int8:axis0", (40, 70, 3, 3), "cpu", 1)
    assert "bfloat16 panels" in fb.explain(fb.conv2d, x, w, padding=1)
    exact, sizes = (F.conv2d(f(wide(x)), f(wide(w)), padding=1) for f in (torch.clone, torch.abs))
    bound = exact.abs() * 2.0**-8 + sizes * 630 * 2.0**-24
    assert ((fb.conv2d(x, w, padding=1) - exact).abs() <= bound).all()
