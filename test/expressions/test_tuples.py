"""Tuples of weights."""

import pytest
import torch
import torch.nn.functional as F

import fewbits as fb
from fewbits.gemm import Gemm
from gemm.products import assert_exact, exact, random, wide
from reference import assert_same_bytes

BF16, F32 = torch.bfloat16, torch.float32
SWIGLU = fb.Expression(lambda gate, up: F.silu(gate) * up)


@pytest.mark.parametrize(
    "kinds",
    [["int4:128"] * 3, ["nvfp4"] * 3, [BF16] * 3, ["int8", "int4:32:had32", BF16]],
    ids=str,
)
@pytest.mark.parametrize("m", [0, 1, 70])
def test_each_result_is_that_of_its_own_call(kinds, m, device):
    x = exact(BF16, (m, 256), device)
    pairs = zip(kinds, (200, 64, 72), strict=True)
    weights = [(random if "had" in str(k) else exact)(k, (n, 256), device, n) for k, n in pairs]
    for biases in (None, [exact(F32, (len(w),), device) for w in weights], (None, x[:, :1], None)):
        found = fb.linear(x, weights, biases, activation="relu")
        assert type(found) is tuple and len(found) == 3
        for y, w, bias in zip(found, weights, biases or [None] * 3, strict=True):
            assert torch.equal(y, fb.linear(x, w, bias, activation="relu"))


@pytest.mark.parametrize("scheme", ["int8:row", "int8"])
def test_an_epilogue_combines_the_products(scheme, device):
    x = random(BF16, (3, 50, 128), device)
    gate, up = (fb.quantize(random(F32, (256, 128), device, i) * i, scheme) for i in (1, 3))
    keywords = {"in_scheme": "int8:row", "out_dtype": F32}
    products = fb.linear(x, (gate, up), **keywords)
    expected = fb.linear(x, gate, epilogue=SWIGLU, inputs=products[1:], **keywords)
    torch.testing.assert_close(expected, SWIGLU(*map(wide, products)).float())
    assert torch.equal(fb.linear(x, (gate, up), epilogue=SWIGLU, **keywords), expected)
    found = fb.linear(x, (gate, up), epilogue=SWIGLU, in_scheme="int8:row", out_scheme="e4m3:128")
    assert_same_bytes(found, fb.quantize(expected, "e4m3:128").to(BF16))
    steps = fb.explain(fb.linear, x, (gate, up), epilogue=SWIGLU, **keywords)
    assert steps.count("quantizes input") == 1
    assert ("2 weights share the launch" in steps) == (device == "cuda")


def test_each_result_may_have_its_own_scheme(device):
    x, w = random("int8:row", (9, 64), device), random("int8:row", (128, 64), device)
    for schemes in (("mxfp4", None), ("e4m3:row", "mxfp8")):
        first, second = fb.linear(x, (w, w[:64]), out_scheme=schemes)
        assert_same_bytes(first, fb.quantize(fb.linear(x, w), schemes[0]))
        assert getattr(second, "scheme", None) == (schemes[1] and fb.scheme(schemes[1]))


def test_a_tuple_of_one_gives_a_tuple():
    x = torch.ones(2, 2)
    (y,) = fb.linear(x, (x,))
    assert torch.equal(y, x @ x)


def test_other_products(device):
    a, b, c = (exact(F32, (2, 24, 24), device, seed) for seed in range(3))
    assert_exact(fb.matmul(a, (b, c), epilogue=torch.mul), (a @ b) * (a @ c))
    assert_exact(Gemm(F32, F32, epilogue=torch.sub)(a, (b, c), alpha=2), 2 * (a @ b - a @ c))
    filters = [exact(F32, (8, 24, 3), device, seed) for seed in range(2)]
    expected = [F.conv1d(a, each) for each in filters]
    assert_exact(fb.conv1d(a, filters, epilogue=torch.mul), expected[0] * expected[1])
    assert_exact(fb.conv1d(a, filters)[1], expected[1])


@pytest.mark.parametrize(
    ("weights", "keywords", "message"),
    [
        ((), {}, "weight has 0 entries"),
        ((torch.ones(4, 4), None), {}, r"weight\[1\] is a NoneType"),
        ((torch.ones(4, 4),) * 2, {"bias": torch.ones(4)}, "so bias must be one too"),
        ((torch.ones(4, 4), torch.ones(4, 5)), {}, "4 columns but weight has 5"),
        ((torch.ones(4, 4), torch.ones(1, 4)), {"epilogue": SWIGLU}, "products of one shape"),
    ],
)
def test_refusals(weights, keywords, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fb.linear(torch.ones(4, 4), weights, **keywords)
