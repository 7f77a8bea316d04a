"""Each form of each GPU kernel, on data whose sums are exact, at sizes that break pipelines."""

import pytest
import torch

import emulator
import fewbits as fb
from fewbits.gemm import Gemm, Mode
from gemm.products import assert_exact, assert_product, exact, random, wide

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32
INT8, FP8 = ("int8:row", "int8:row"), ("e4m3:row", "e5m2:row")
BLOCKS, ZEROS = ("e4m3:128", "e4m3:128x128"), ("uint8:row:zp", "int8:row:zp")
WARP, SIMT = {"op_class": fb.OpClass.WmmaTensorOp}, {"op_class": fb.OpClass.Simt}

FORMS = [
    (INT8, {"tile": (128, 256, 128), "cluster": (2, 1)}),
    (INT8, {"tile": (256, 128, 128), "cluster": (1, 2), "swizzle": fb.HorizontalSwizzle()}),
    (INT8, {"tile": (128, 128, 128), "cluster": (2, 2), "stages": 2}),
    (INT8, {"tile": (64, 48, 64), "swizzle": fb.IdentitySwizzle2()}),
    (INT8, {"tile": (16, 64, 128), "split_k": 3}),
    (INT8, {"tile": (96, 128, 128), "cluster": (1, 2)}),
    (INT8, {"tile": (128, 128, 128), "split_k": 11}),
    (FP8, {"tile": (128, 256, 128)}),
    (FP8, {"tile": (256, 128, 128), "cluster": (2, 1)}),
    (FP8, {"tile": (128, 192, 128), "fast_accum": True}),
    (FP8, {"tile": (128, 128, 128), "split_k": 4}),
    (FP8, {"tile": (32, 128, 128), "split_k": 8}),
    (FP8, {"tile": (32, 64, 128), "split_k": 2, "mode": Mode.GemmSplitKParallel}),
    (BLOCKS, {"tile": (256, 128, 128), "cluster": (1, 2)}),
    (BLOCKS, {"tile": (128, 192, 128)}),
    (BLOCKS, {"tile": (16, 64, 128), "split_k": 2}),
    (("e4m3:128:e8m0", "e4m3:128:bf16:global"), {"tile": (128, 128, 128)}),
    (("int8:row", "int8:64"), {"tile": (64, 64, 64)}),
    (ZEROS, {"tile": (128, 256, 128), "cluster": (2, 1)}),
    (ZEROS, {"tile": (16, 64, 128), "split_k": 2}),
    (("int8:zp", "int8:row"), {"tile": (128, 128, 64), "split_k": 9}),
    ((BF16, BF16), {"tile": (128, 256, 64), "cluster": (2, 1)}),
    ((F16, F16), {"tile": (16, 128, 32)}),
    (INT8, {**WARP, "tile": (128, 256, 128)}),
    (INT8, {**WARP, "tile": (16, 64, 64), "split_k": 3, "stages": 2}),
    (FP8, {**WARP, "tile": (128, 128, 128)}),
    (FP8, {"arch": 80, "tile": (64, 64, 128)}),
    (BLOCKS, {**WARP, "tile": (64, 128, 128), "stages": 4}),
    (ZEROS, {**WARP, "tile": (128, 128, 128), "split_k": 2}),
    ((BF16, BF16), {**WARP, "tile": (128, 128, 64)}),
    ((F16, F16), {**WARP, "tile": (32, 64, 32)}),
    (ZEROS, {**SIMT, "tile": (64, 64, 16), "split_k": 3}),
    (BLOCKS, {**SIMT, "tile": (128, 128, 8), "swizzle": fb.IdentitySwizzle4()}),
    (INT8, {"tile": (128, 64, 64), "split_k": 6}),
    # These stages cannot receive the other slices, so a workspace does.
    (INT8, {"tile": (128, 128, 64), "split_k": 3, "stages": 2}),
    (INT8, {**WARP, "tile": (128, 128, 64)}),
]
# These have one step of K, ragged edges, an odd count of tiles, and several tiles for each block.
SIZES = [(1, 8, 16), (131, 77, 1000), (300, 520, 1424), (2100, 4200, 272)]


def needs_hopper(choices):
    is_portable = "op_class" in choices or "arch" in choices
    if not is_portable and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("the form is Hopper's")


@pytest.mark.parametrize(("kinds", "choices"), FORMS, ids=str)
def test_every_form(kinds, choices, cuda):
    needs_hopper(choices)
    check_form(kinds, choices, SIZES, cuda)


@pytest.mark.parametrize(
    ("kinds", "choices"),
    [
        pytest.param(*form, marks=() if index in (2, 4, 13, 18, 26, 28) else pytest.mark.slow)
        for index, form in enumerate(FORMS)
    ],
    ids=str,
)
def test_every_form_in_the_emulator(kinds, choices):
    with emulator.emulated():
        check_form(kinds, choices, [(131, 77, 1000)], "cpu")


def test_a_row_that_ends_its_memory_is_not_read_past(gpu):
    """Its pitch is a multiple of 16 bytes, but K is not."""
    a, b = (exact(BF16, (4 * 24 + 19,), gpu, seed).as_strided((5, 19), (24, 1)) for seed in (0, 1))
    assert_exact(Gemm(BF16, BF16, F32, **WARP)(a, b.t()), wide(a) @ wide(b).t())


@pytest.mark.parametrize("scheme", ["int8", "uint8:zp", "e4m3:tensor"])
@pytest.mark.parametrize("activation", [None, "relu"])
def test_requantizing_gives_the_bits_of_quantize(scheme, activation, gpu):
    """The bias is the result: ties, their neighbours, and the ends of float32."""
    steps = torch.arange(-600, 600) / 2
    a, b = (fb.quantize(torch.zeros(rows, 16, device=gpu), "int8") for rows in (1, 3616))
    given = {"zero_point": 101} if "zp" in scheme else {}
    for scale in (0.3, 2.0**-140, 2.0**-149, 3e-20, 7e35, 3e38, 0.0):
        y = steps * scale
        ends = torch.tensor([0, 1e-45, 1e-30, 1, 1e30, 3e38, torch.inf, torch.nan])
        bias = torch.cat([y, y.nextafter(2 * y), y.nextafter(0 * y), ends, -ends]) + 0
        keywords = {f"out_{name}": x for name, x in {**given, "scale": scale}.items()}
        result = fb.linear(a, b, bias.to(gpu), activation=activation, out_scheme=scheme, **keywords)
        expected = fb.quantize(bias.relu() if activation else bias, scheme, scale=scale, **given)
        assert torch.equal(result.codes()[0].cpu(), expected.codes()), scale


def test_codes_that_lie_across_k_are_transposed_by_a_kernel(gpu):
    a, b = (fb.quantize(random(F32, shape, gpu), "int8") for shape in [(2, 139, 272), (139, 48)])
    expected = (a.codes().double().mT @ b.codes().double()) * (a.scale * b.scale).double()
    assert_exact(fb.matmul(a.transpose(1, 2), b), expected.float())


def check_form(kinds, choices, sizes, device):
    plan = Gemm(*kinds, BF16, **choices)
    for m, n, k in sizes:
        a, b = exact(kinds[0], (m, k), device), exact(kinds[1], (n, k), device, 1)
        bias = exact(F32, (n,), device)
        # The result lies inside a larger tensor, whose border must stay as it is.
        border = torch.full((m + 2, n + 16), torch.nan, dtype=BF16, device=device)
        plan(a, b.t(), bias=bias, out=border[1:-1, 8:-8])
        assert_exact(border[1:-1, 8:-8], wide(a) @ wide(b).t() + bias)
        assert border.isnan().sum() == border.numel() - m * n


@pytest.mark.parametrize("op_class", [None, *list(fb.OpClass)[:3:2]], ids=str)
@pytest.mark.parametrize("kinds", [ZEROS, BLOCKS, (BF16, BF16)], ids=str)
def test_groups(kinds, op_class, device):
    plan = Gemm(*kinds, F32, op_class=op_class)
    for counts in ([0, 3, 0, 0, 17, 1], [130, 0, 261, 5, 0, 64]):
        ends = torch.tensor(counts).cumsum(0)
        m, n, k = int(ends[-1]) + 9, 136, 384
        a, b = exact(kinds[0], (m, k), device), exact(kinds[1], (6, n, k), device, 1)
        bias = exact(F32, (6, n), device)
        expected = torch.zeros(m, n, dtype=torch.float64, device=device)
        for group, (count, end) in enumerate(zip(counts, ends, strict=True)):
            rows = slice(end - count, end)
            expected[rows] = wide(a)[rows] @ wide(b)[group].t() + bias[group]
        offsets = ends.int().to(device)
        assert_exact(plan(a, b.transpose(1, 2), bias=bias, offsets=offsets), expected)


@pytest.mark.parametrize(
    "choices", [{}, {"split_k": 2}, {"split_k": 2, **WARP}, {"cluster": (2, 1)}], ids=str
)
def test_batches(choices, cuda):
    needs_hopper(choices)
    a, b = exact("int8:row", (2, 3, 70, 272), cuda), exact("int8:row", (3, 40, 272), cuda, 1)
    c = exact(F16, (2, 1, 70, 40), cuda)
    result = Gemm(*INT8, F32, **choices)(a, b.transpose(1, 2), c, alpha=0.5, beta=-2)
    assert_exact(result, 0.5 * wide(a) @ wide(b).mT - 2 * wide(c))


@pytest.mark.parametrize("choices", [{}, {"tile": (128, 128, 64), "cluster": (2, 2)}], ids=str)
@pytest.mark.parametrize("a_order", ["row", "column"])
@pytest.mark.parametrize("b_order", ["row", "column"])
def test_hopper_reads_16_bit_operands_in_either_order(a_order, b_order, choices, cuda):
    needs_hopper(choices)
    plan = Gemm(BF16, BF16, F32, **choices)
    for m, n, k in [(8, 72, 200), (264, 520, 328)]:
        a = exact(BF16, (m, k), cuda) if a_order == "row" else exact(BF16, (k, m), cuda).t()
        b = exact(BF16, (k, n), cuda, 1) if b_order == "row" else exact(BF16, (n, k), cuda, 1).t()
        assert "copied" not in fb.explain(plan, a, b)
        assert_exact(plan(a, b), wide(a) @ wide(b))


@pytest.mark.parametrize("choices", [{}, {"tile": (32, 64, 128)}, WARP], ids=str)
@pytest.mark.parametrize(
    "d", [F16, F32, torch.float8_e4m3fn, torch.int32, torch.int8, torch.int64], ids=str
)
def test_every_way_that_results_leave(d, choices, cuda):
    needs_hopper(choices)
    for layout, n in [(fb.RowMajor, 208), (fb.RowMajor, 77), (fb.ColumnMajor, 77)]:
        a, b = exact(torch.int8, (150, 144), cuda), exact(torch.int8, (n, 144), cuda, 1).t()
        expected = wide(a) @ wide(b)
        result = Gemm(torch.int8, torch.int8, d, layout_d=layout, **choices)(a, b)
        assert_exact(result, expected.clamp(-128, 127) if d is torch.int8 else expected)


def test_the_widened_fp8_path_has_every_code(cuda):
    for name in ("e4m3", "e5m2"):
        codes = torch.zeros(256, 32, dtype=torch.uint8, device=cuda)
        codes[range(256), torch.arange(256) % 32] = torch.arange(256, device=cuda).byte()
        a, ones = fb.from_codes(codes, name), fb.quantize(torch.ones(8, 32, device=cuda), name)
        assert_exact(Gemm(name, name, arch=80)(a, ones.t()), wide(a).sum(1, True).expand(256, 8))


@pytest.mark.parametrize("choices", [{}, WARP], ids=str)
def test_fp8_sums_are_promoted(choices, cuda):
    """Positive terms are the worst case: left in the tensor cores, this sum is 7% short."""
    x, w = (fb.quantize(random(F32, (256, 4096), cuda, i).abs(), "e4m3:row") for i in (0, 1))
    result = Gemm("e4m3:row", "e4m3:row", **choices)(x, w.t())
    assert_product(result, x, w.t(), sum_error=2.0**-10)


@pytest.mark.parametrize("choices", [{"split_k": 4}, {"split_k": 16}], ids=str)
def test_split_k_gives_the_same_bits_every_time(choices, cuda):
    a, b = random(BF16, (64, 8192), cuda), random(BF16, (256, 8192), cuda, 1).t()
    plan = Gemm(BF16, BF16, F32, **choices)
    first = plan(a, b)
    assert_product(first, a, b)
    assert all(torch.equal(plan(a, b), first) for _ in range(20))


def test_more_than_2_to_the_31_elements(cuda):
    a = torch.zeros(2**19 + 8, 4096, dtype=torch.int8, device=cuda)
    a[-8:], b = exact(torch.int8, (8, 4096), cuda), exact(torch.int8, (16, 4096), cuda, 1).t()
    for choices in ({}, WARP, SIMT):
        assert_exact(Gemm(torch.int8, torch.int8, **choices)(a, b)[-8:], wide(a[-8:]) @ wide(b))
