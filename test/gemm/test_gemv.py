"""The GPU's GEMV kernels, on a GPU and in the emulator."""

import pytest
import torch

import fewbits as fb
from fewbits.gemm import Gemm
from gemm.products import assert_exact, assert_product, exact, planned, random, wide

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32
PAIRS = [
    (BF16, "int4:128:zp"),
    (BF16, "nvfp4"),
    (F16, "uint8:row:zp"),
    (BF16, "int8:64"),
    (F16, "e4m3:128x128"),
    (BF16, fb.Scheme(fb.Float(4, 3, "none"), "row")),
    ("nvfp4", "mxfp4"),
    ("hif8:row", "e5m2:row"),
    ("uint7:row:zp", "int8:row:zp"),
    ("int8:row", "int4:128"),
]


@pytest.mark.parametrize(
    "kinds",
    [pytest.param(x, marks=pytest.mark.slow if i else ()) for i, x in enumerate(PAIRS)],
    ids=str,
)
def test_weights_of_4_and_8_bits_reach_tensor_cores(kinds, gpu):
    # The first K ends inside a chunk. The second takes several steps, and N several tiles a block.
    for m, n, k in [
        (1, 21, 352),
        (4 if "8" in str(kinds[0]) else 7, 300, 2336),
        *[(1, 14336, 4096)] * (gpu == "cuda"),
    ]:
        a, b = exact(kinds[0], (m, k), gpu), exact(kinds[1], (n, k), gpu, 1)
        plan, bias = Gemm(*kinds, F32), exact(F32, (n,), gpu)
        assert plan.kernel(a, b.t(), bias=bias).name == "decoding gemv"
        assert_exact(plan(a, b.t(), bias=bias), wide(a) @ wide(b).t() + bias)


@pytest.mark.slow
def test_the_largest_integers_are_summed_exactly(gpu):
    a = fb.from_codes(torch.full((2, 4096), 127, device=gpu), "uint7:none")
    b = fb.from_codes(torch.full((16, 4096), 255, device=gpu), "uint8:none")
    plan = Gemm(a.scheme, b.scheme, torch.int64)
    assert plan.kernel(a, b.t()).name == "decoding gemv"
    assert (plan(a, b.t()) == 127 * 255 * 4096).all()


@pytest.mark.slow
@pytest.mark.parametrize("scheme", ["int4:32:zp", "q4_k", "nf4"])
def test_short_blocks_are_rounded_only_for_a_16_bit_result(scheme, gpu):
    x, w = random(BF16, (3, 512), gpu), random(scheme, (24, 512), gpu, 1)
    assert fb.explain(fb.linear, x, w).startswith("decoding gemv")
    assert "rounded with its scales" in fb.explain(fb.linear, x, w)
    # A scale, a table's value and their product are each rounded once.
    assert_product(fb.linear(x, w), x, w.t(), sum_error=3 * 2.0**-9)
    assert "rounded" not in fb.explain(fb.linear, x, w, out_dtype=F32)
    assert_product(fb.linear(x, w, out_dtype=F32), x, w.t(), sum_error=512 * 2.0**-24)


@pytest.mark.slow
def test_an_infinity_at_the_end_of_k_stays_infinite(gpu):
    x, w = torch.ones(1, 48, dtype=BF16, device=gpu), torch.ones(16, 48, device=gpu)
    w[2, -1] = torch.inf
    assert_exact(fb.linear(x, w.to(torch.float8_e5m2)), w.double().sum(1)[None])
    x[0, -1] = torch.inf
    assert (fb.linear(x, fb.quantize(torch.ones_like(w), "int8:row")) == torch.inf).all()


@pytest.mark.parametrize("rows", [1, pytest.param(3, marks=pytest.mark.slow)])
@pytest.mark.parametrize("is_turned", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_any_other_operand_is_read_as_it_is(rows, is_turned, gpu):
    x = exact(F32, (rows, 2100), gpu)
    for w in (exact("int3:8:zp", (77, 2100), gpu, 1).t(), exact("int4:32", (2100, 77), gpu, 1)):
        a, b = (w.t(), x.t()) if is_turned else (x, w)
        assert fb.explain(fb.matmul, a, b).startswith("gemv")
        assert "staging" not in fb.explain(fb.matmul, a, b)
        assert_exact(fb.matmul(a, b), wide(a) @ wide(b))


@pytest.mark.parametrize(
    ("scheme", "weights", "dtype"),
    [
        ("int8:row", "int4:128", BF16),
        pytest.param("int8:row", "int4:row", F32, marks=pytest.mark.slow),
        pytest.param("e5m2:row:e8m0", "nvfp4", F16, marks=pytest.mark.slow),
        pytest.param("hif8:row", "int8:row", BF16, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_the_gemv_quantizes_its_input_as_quantize_does(scheme, weights, dtype, gpu):
    w, x = random(weights, (40, 1312), gpu), random(dtype, (8, 1312), gpu, 1)
    x[1], x[2, -1], x[3, 5], x[4, 700] = 0, torch.nan, torch.inf, torch.finfo(dtype).max
    x[5] *= 2.0**-22
    for rows in (x[:4], x[7:], x[4:7, None], x[1::2]):
        steps = fb.explain(fb.linear, rows, w, in_scheme=scheme, out_dtype=F32)
        assert f"fewbits_gemm_gemv: quantizes a to {fb.scheme(scheme)}" in steps
        assert "first pass" not in steps
        found = fb.linear(rows, w, in_scheme=scheme, out_dtype=F32)
        assert_exact(found, fb.linear(fb.quantize(rows, scheme), w, out_dtype=F32).double())


@pytest.mark.parametrize(
    ("weights", "in_scheme", "count"),
    [
        ("int4:128", None, 2),
        pytest.param("nvfp4", None, 3, marks=pytest.mark.slow),
        pytest.param("int4:row", "int8:row", 2, marks=pytest.mark.slow),
    ],
)
def test_an_expression_combines_the_products_of_a_gemv(weights, in_scheme, count, gpu):
    def combine(first, *others):
        return first - sum(x * (index + 2) for index, x in enumerate(others))

    for m, n, k in [(3, 21, 384), *[(3, 2200, 256), (1, 14336, 4096)] * (gpu == "cuda")]:
        x, more = exact(BF16, (m, k), gpu), exact(F32, (m, n), gpu)
        ws = [exact(weights, (n, k), gpu, 1 + index) for index in range(count)]
        biases = [exact(F32, (n,), gpu, index) for index in range(count)]
        options = {"in_scheme": in_scheme, "out_dtype": F32}
        fused = {"epilogue": combine, "inputs": (more,), **options}
        steps = fb.explain(fb.linear, x, ws, biases, **fused)
        assert steps.startswith("decoding gemv") and f"{count} weights share the launch" in steps
        apart = [fb.linear(x, w, bias, **options) for w, bias in zip(ws, biases, strict=True)]
        expected = combine(*map(wide, (*apart, more)))
        bound = 2**-21 * sum(y.abs().max().item() for y in apart)
        found = wide(fb.linear(x, ws, biases, **fused))
        torch.testing.assert_close(found, expected, rtol=0, atol=bound)


def test_rows_that_shared_memory_cannot_hold_take_another_kernel():
    plan = Gemm(BF16, "int4:128", BF16, arch=86)
    assert plan.kernel((1, 4096, 28672)).name == "decoding gemv"
    assert plan.kernel((8, 4096, 28672)).name == "decoding mma.sync"


def test_a_few_chosen_experts_still_fill_the_gpu():
    rows, stack = exact(BF16, (8, 2048), "cpu"), torch.empty(128, 1536, 2048, device="meta")
    found = planned(
        Gemm(BF16, "mxfp4", BF16),
        a=rows,
        b=fb.quantize(stack, "mxfp4").mT,
        offsets=torch.zeros(128, dtype=torch.int32),
    )
    assert 120 <= found.launches()[-1].blocks <= 132
