import itertools

import hypothesis
import hypothesis.strategies as st
import pytest
import torch

import fewbits as fb
from gemm.products import (
    ACTIVATIONS,
    as_multiplied,
    assert_exact,
    assert_product,
    exact,
    fp8_error,
    generator,
    random,
    wide,
)

BF16, F16, F32, F64 = torch.bfloat16, torch.float16, torch.float32, torch.float64

PAIRS = [
    ("int8:row", "int8:row"),
    ("int8", "int8"),
    ("uint8:row:zp", "int8:row:zp"),
    ("e4m3:row", "e4m3:row"),
    ("e5m2:tensor", "e4m3"),
    ("e4m3:128", "e4m3:128x128"),
    (torch.float8_e4m3fn, torch.float8_e5m2),
    (BF16, BF16),
    (F16, F16),
    (F32, F32),
    (F64, "int8:row"),
    (BF16, "nvfp4"),
    (F16, "int4:32:zp"),
    (F32, "nf4"),
    ("hif8", "mxfp6"),
    ("int3:axis1", "fixed12.7"),
    ("bf16:row", "e3m2:8x16:f16"),
]


@pytest.mark.parametrize(("a", "b"), PAIRS, ids=str)
def test_any_pair_of_formats(a, b, device):
    for m, n, k in [(1, 40, 272), (70, 136, 144), (5, 7, 19)]:
        x, w = random(a, (m, k), device), random(b, (n, k), device, 1)
        bias = random(F32, (n,), device)
        assert_product(fb.linear(x, w, bias), x, w.t(), bias, sum_error=fp8_error(a, b))


def test_integer_sums_are_exact(backend):
    for value_a, value_b, scheme in [(127, 127, "int8"), (255, 127, "uint8"), (-128, -128, "int8")]:
        a = fb.from_codes(torch.full((32, 32), value_a, device=backend), scheme, scale=1.0)
        b = fb.from_codes(torch.full((32, 32), value_b, device=backend), "int8", scale=1.0)
        assert fb.linear(a, b).unique().tolist() == [32 * value_a * value_b]


def test_few_rows_need_no_padding(device):
    ones = fb.quantize(torch.ones(1024, 1024, device=device), "int8", scale=1.0)
    assert fb.linear(ones[:1], ones).tolist() == [[1024.0] * 1024]


@pytest.mark.parametrize("scheme", ["int8", "uint8:zp"])
def test_a_sum_past_int32_is_widened(scheme, device):
    k, value = 140_000, -128 if scheme == "int8" else 255
    given = {"zero_point": 1} if scheme != "int8" else {}
    q = fb.from_codes(torch.full((3, k), value, device=device), scheme, scale=1.0, **given)
    assert_exact(fb.linear(q, q), (wide(q) @ wide(q).t()).float())


def test_scales_come_before_narrowing(device):
    codes = torch.full((8, 64), 7, device=device)
    w = fb.from_codes(codes, "nvfp4", scale=448.0, global_scale=2.0**-12)
    assert fb.linear(torch.full((1, 64), 64, dtype=F16, device=device), w).tolist() == [[2688] * 8]


@pytest.mark.parametrize("scheme", ["int8:row", "e4m3:row"])
def test_a_huge_scale_and_a_tiny_one_cancel(scheme, device):
    a = fb.quantize(random(F32, (8, 256), device) * 1e36, scheme)
    b = fb.quantize(random(F32, (16, 256), device) * 1e-34, scheme)
    assert_product(fb.linear(a, b), a, b.t(), sum_error=fp8_error(scheme))


@pytest.mark.parametrize("scheme", ["int8:row", "e4m3", "mxfp4"])
def test_nan_stays_in_its_row(scheme, device):
    x = random(F32, (4, 64), device)
    x[2, 5] = torch.nan
    y = fb.linear(fb.quantize(x, scheme), random(scheme, (8, 64), device), activation="relu")
    assert y.isnan().sum(1).tolist() == [0, 0, 8, 0]


@pytest.mark.parametrize("activation", [name for name in ACTIVATIONS if name])
def test_activations(activation, device):
    ramp = torch.cat([torch.linspace(-12, 12, 4001), torch.tensor([1e-20, -1e-6, 200, -200, 1e15])])
    ramp, one = ramp.to(device)[:, None], torch.ones(1, 1, device=device)
    expected = ACTIVATIONS[activation](ramp.double())
    # Far in gelu's tail, rounding the exponent x^2 / 2 alone costs a part in 10^5.
    result = fb.linear(ramp, one, activation=activation)
    torch.testing.assert_close(result.double(), expected, rtol=2e-5, atol=1e-14)
    torch.testing.assert_close(fb.linear(ramp.double(), one, activation=activation), expected)


@pytest.mark.parametrize("residual", [BF16, F32, "int8", "mxfp4"], ids=str)
def test_the_residual_comes_before_the_activation(residual, device):
    x, w = random("int8:row", (2, 37, 96), device), random("int8:row", (72, 96), device)
    bias, c = random(BF16, (72,), device), random(residual, (2, 37, 72), device)
    y = fb.linear(x, w, bias, residual=c, activation="gelu", out_dtype=BF16)
    assert_product(y, x, w.t(), wide(c) + wide(bias), "gelu")


@pytest.mark.parametrize("shape", [(), (1,), (6,), (1, 6), (4, 6), (4, 1)])
def test_a_bias_broadcasts_as_in_torch(shape, device):
    x, w, bias = exact(F32, (4, 5), device), exact(F32, (6, 5), device), exact(F32, shape, device)
    assert_exact(fb.linear(x, w, bias), x @ w.t() + bias)
    assert_exact(fb.linear(x, w, fb.quantize(bias, "int8", scale=0.5)), x @ w.t() + bias)
    assert_exact(fb.linear(x, w, bias, residual=x[:, :1]), x @ w.t() + bias + x[:, :1])


@pytest.mark.parametrize(
    ("scheme", "given"),
    [
        ("int8", {"scale": 0.37}),
        ("uint8", {"scale": 0.37, "zero_point": 101}),
        ("int8:zpafter", {"scale": 2.0, "zero_point": -3}),
        ("int8:axis1", {"scale": torch.linspace(0.1, 1, 48)}),
        ("int3", {"scale": 3.0}),
        ("nf4", {"scale": 20.0}),
        ("e4m3", {}),
        ("hif8", {}),
        ("fixed32.20", {}),
        ("int8:row", {}),
        ("nvfp4", {}),
    ],
    ids=str,
)
def test_a_quantized_result_has_the_bits_of_quantize(scheme, given, device):
    given = {name: torch.as_tensor(value, device=device) for name, value in given.items()}
    x, w = exact("int8:row", (21, 64), device), exact("int8:row", (48, 64), device)
    expected = fb.quantize((wide(x) @ wide(w).t()).float(), scheme, **given)
    keywords = {f"out_{name}": value for name, value in given.items()}
    y = fb.linear(x, w, out_scheme=scheme, out_dtype=BF16, **keywords)
    assert (y.scheme, y.dtype) == (expected.scheme, BF16)
    assert torch.equal(y.view(torch.uint8), expected.view(torch.uint8))
    assert torch.equal(y.dequantize(F64), expected.dequantize(F64))


MATMUL_SHAPES = [
    ((24,), (24,)),
    ((24,), (3, 24, 8)),
    ((2, 5, 24), (24,)),
    ((2, 3, 5, 32), (32, 8)),
    ((5, 32), (3, 32, 16)),
    ((2, 1, 5, 32), (3, 32, 16)),
    ((2, 1, 4, 5, 32), (1, 3, 1, 32, 8)),
    ((0, 8), (8, 3)),
    ((0, 4, 8), (8, 3)),
    ((4, 0), (0, 3)),
    ((4, 1), (1, 3)),
]


@pytest.mark.parametrize("kind", [BF16, "int8", "int4:4"], ids=str)
def test_matmul_has_torchs_shapes(kind, device):
    for a_shape, b_shape in MATMUL_SHAPES:
        a, b = exact(kind, a_shape, device), exact(kind, b_shape, device, 1)
        assert_exact(fb.matmul(a, b, out_dtype=F32), wide(a) @ wide(b))


@pytest.mark.parametrize("scheme", ["int8:axis0", "int8:axis1", "e4m3:2x8", "int8:2:along0"])
def test_blocks_along_batch_axes(scheme, device):
    x, w = exact(scheme, (3, 5, 32), device), exact("int8:row", (8, 32), device)
    assert_exact(fb.linear(x, w), wide(x) @ wide(w).t())


@pytest.mark.parametrize("dtype", [BF16, F32], ids=str)
def test_any_strides(dtype, device):
    base = exact(dtype, (160, 160), device)
    views = [base[:64, :64], base[:64, :64].t(), base[:128:2, 1:65], base[:1, :64].expand(64, 64)]
    for a, b in itertools.product(views, [*views[:2], base[3:67, :128:2]]):
        assert_exact(fb.matmul(a, b, out_dtype=F32), wide(a) @ wide(b))


@pytest.mark.parametrize("scheme", ["int8:row", "e4m3", "e2m3:16"])
def test_quantized_operands_in_either_order(scheme, device):
    a, b = exact(scheme, (48, 48), device), exact(scheme, (48, 48), device, 1)
    for x, y in itertools.product((a, a.t()), (b, b.t())):
        assert_exact(fb.matmul(x, y), wide(x) @ wide(y))


ELEMENTS = ["int8", "uint8", "int5", "uint2", "e4m3", "e5m2", "e2m1", "e3m2", "hif8", "nf4", "f16"]
BLOCKS = ["tensor", "row", "axis1", "3", "32", "4x8", "16:e8m0", "16:e4m3:global", "8:along0"]
SCHEMES = st.builds("{}:{}".format, st.sampled_from(ELEMENTS), st.sampled_from(BLOCKS))
SIZES = st.integers(1, 70)


@hypothesis.settings(max_examples=60)
@hypothesis.given(SCHEMES | st.sampled_from([BF16, F32]), SCHEMES, SIZES, SIZES, SIZES)
def test_random_schemes_and_sizes(a, b, m, n, k):
    x, w = random(a, (m, k), "cpu"), random(b, (n, k), "cpu", 1)
    a, b = as_multiplied(fb.linear, x, w)
    assert_product(fb.linear(x, w), a, b.t())


@pytest.mark.parametrize("kind", ["e4m3:row", "e4m3:128", BF16, F32], ids=str)
def test_batch_invariance(kind, device):
    m, k = (300, 2048) if device == "cuda" else (40, 256)
    x, w = random(kind, (m, k), device), random(kind, (192, k), device, 1)
    whole = fb.linear(x, w, out_dtype=F32, batch_invariant=True)
    for rows in (1, 17, m // 3):
        assert torch.equal(
            fb.linear(x[:rows], w, out_dtype=F32, batch_invariant=True), whole[:rows]
        )


def test_torchs_functions_reach_the_kernels(device):
    x, w = exact(F32, (3, 32), device), exact("int4:8", (5, 32), device)
    assert_exact(torch.nn.functional.linear(x, w), wide(x) @ wide(w).t())
    assert_exact(x @ w.t(), wide(x) @ wide(w).t())


def test_an_overwritten_weight_is_read_afresh(backend):
    x, w = exact("uint8:row:zp", (40, 64), backend), exact("int8:row", (32, 64), backend)
    fb.linear(x, w)
    w.copy_(exact("int8:row", (32, 64), backend, 5))
    assert_exact(fb.linear(x, w), wide(x) @ wide(w).t())


def test_a_cuda_graph_replays_on_new_data(cuda):
    x, w = exact("uint8:row:zp", (16, 4096), cuda), exact("int8:row", (256, 4096), cuda)
    fb.linear(x, w)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = fb.linear(x, w)
    w.copy_(exact("int8:row", (256, 4096), cuda, 5))
    graph.replay()
    assert_exact(y, wide(x) @ wide(w).t())


def test_a_chain_waits_for_each_result(cuda):
    """Each kernel may start before the one ahead of it ends."""
    order = torch.randperm(2048, generator=generator(0)).to(cuda)
    shuffle = torch.eye(2048, dtype=BF16, device=cuda)[order]
    x = expected = random(BF16, (16, 2048), cuda)
    fb.linear(x, shuffle)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = x
        for _ in range(50):
            y = fb.linear(y, shuffle)
    graph.replay()
    for _ in range(50):
        expected = expected[:, order]
    assert torch.equal(y, expected)


def test_the_devices_agree_bit_for_bit_on_int8(cuda):
    x, w = random("int8:row:zp", (50, 200), "cpu"), random("int8:row", (72, 200), "cpu")
    bias = random(F32, (72,), "cpu")
    on_gpu = fb.linear(x.to(cuda), w.to(cuda), bias.to(cuda), activation="silu")
    assert torch.equal(on_gpu.cpu(), fb.linear(x, w, bias, activation="silu"))
    with pytest.raises(ValueError, match="input is on cpu but weight is on cuda"):
        fb.linear(x, w.to(cuda))


X, W = torch.ones(2, 8), torch.ones(3, 8)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: fb.linear(X, W[:, :7]), ValueError, "input has 8 columns but weight has 7"),
        (lambda: fb.matmul(X, W), ValueError, "matmul: input has 8 columns but other has 3 rows"),
        (lambda: fb.matmul(X.expand(2, 2, 8), W.t().expand(3, 8, 3)), ValueError, "broadcast"),
        (lambda: fb.linear(X[0, 0], W), ValueError, "input has no axes"),
        (lambda: fb.linear(X.int(), W), TypeError, "input holds s32.*from_codes"),
        (lambda: fb.linear(X, W.bool()), TypeError, "weight holds torch.bool"),
        (lambda: fb.linear(X, W.tolist()), TypeError, "weight is a list"),
        (lambda: fb.linear(X, W.to_sparse()), TypeError, "weight is sparse"),
        (lambda: fb.linear(X, W, X[0]), ValueError, r"bias has shape \(8,\)"),
        (lambda: fb.linear(X, W, 1.0), TypeError, "bias is a float"),
        (lambda: fb.linear(X, W, residual=X), ValueError, "residual has shape"),
        (lambda: fb.linear(X, W, activation="swish"), ValueError, "activation.*silu"),
        (lambda: fb.linear(X, W, out_dtype=torch.int8), TypeError, "out_dtype"),
        (lambda: fb.linear(X, W, out_scale=1.0), ValueError, "need an out_scheme"),
        (lambda: fb.linear(X[:1].expand(2**31, 8), W), ValueError, "pass a limit"),
        (lambda: fb.explain(torch.matmul, X, W), TypeError, "explain: function"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_explain_says_why_no_faster_kernel(gpu):
    x, w = random("int8:row", (16, 256), gpu), random("int8:row", (64, 256), gpu)
    assert "widening" not in fb.explain(fb.linear, x, w)
    assert "copied at each call" in fb.explain(fb.linear, x[:, :250], w[:, :250])
    text = fb.explain(fb.matmul, x, random("int8:row", (256, 64), gpu, 1), activation="relu")
    assert text.startswith("widening") and "change within 64 elements of K" in text


@pytest.mark.parametrize("scheme", ["int8", "int8:row", "int4:axis0:zp"])
def test_an_int32_bias_counts_in_the_units_of_the_sums(device, scheme):
    x = fb.quantize(torch.randn(2, 3, 32, device=device), "uint8:zp")
    w, other = (fb.quantize(torch.randn(n, 32, device=device), scheme) for n in (8, 4))
    steps = torch.randint(-9999, 9999, (8,), dtype=torch.int32, device=device)
    units = x.scale.item() * w.scale.double().flatten()
    expected = fb.linear(x, w, (steps * units).float())
    assert torch.equal(fb.linear(x, w, steps), expected)
    assert torch.equal(torch.nn.functional.linear(x, w, steps), expected)
    assert torch.equal(fb.linear(x, (other, w), (None, steps))[1], expected)
    given = {"in_scheme": "uint8:zp", "in_scale": x.scale, "in_zero_point": x.zero_point}
    assert torch.equal(fb.linear(x.dequantize(), w, steps, **given), expected)
    assert torch.equal(fb.linear(x, w, steps[:1]), fb.linear(x, w, (steps[0] * units).float()))


def test_an_integer_bias_that_has_no_units_is_refused():
    x, steps = torch.randn(8, 32), torch.ones(8, dtype=torch.int32)
    whole, rows, runs = (fb.quantize(x, scheme) for scheme in ("int8", "int8:row", "int8:16"))
    for a, b in ((x, rows), (rows, rows), (whole, x), (whole, runs)):
        with pytest.raises(TypeError, match="linear: bias is int32, which counts in units"):
            fb.linear(a, b, steps)
    with pytest.raises(TypeError, match=r"bias is torch.int64.*bias.int\(\)"):
        fb.linear(whole, rows, steps.long())
    with pytest.raises(ValueError, match=r"bias has the shape \(16,\)"):
        fb.linear(whole, rows, steps.repeat(2))
