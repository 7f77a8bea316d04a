"""Any pair of operands that float32 holds reaches tensor cores or the GEMV, in bounded scratch."""

from random import Random

import pytest
import torch

import fewbits as fb
from fewbits.gemm import Gemm
from fewbits.gemm._gpu import pieces
from gemm.products import assert_exact, assert_product, exact, planned, random, wide

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32
KINDS = [
    *(BF16, F16, F32, torch.float8_e5m2, "int8:row", "uint8:row:zp", "int4:row", "uint4:32:zp"),
    *("int4:128", "int4:8", "int3:row", "int2:16:f16", "int12:row", "uint16:tensor:zp", "int8:64"),
    *("e4m3:row", "e4m3:128x128", "e5m2:32", "mxfp4", "mxfp6", "nvfp4", "nf4", "hif8", "hif4"),
    *("fixed12.8", "bf16:row", "e6m9", "q4_k", "q5_1", "mx6", "int4:axis1"),
]
LAYOUTS = ("rows", "columns", "strided")


def laid_out(make, kind, shape, layout, device, seed):
    """Returns a (rows, K) operand. A packed one has no strides of its own."""
    if layout == "columns":
        return make(kind, (*shape[:-2], *shape[:-3:-1]), device, seed).transpose(-1, -2)
    if layout == "strided" and isinstance(kind, torch.dtype):
        return make(kind, (*shape[:-1], 2 * shape[-1] + 1), device, seed)[..., 1::2]
    return make(kind, shape, device, seed)


def empty(kind, shape, device, seed):
    x = torch.empty(shape, device="meta")
    return x.to(kind) if isinstance(kind, torch.dtype) else fb.quantize(x, kind)


def plan_for(a, b, d, **choices):
    """A transposed tensor's scheme names another axis."""
    return Gemm(*(getattr(x, "scheme", x.dtype) for x in (a, b)), d, **choices)


def scratch_bytes(found):
    kernels = found.family.kernels(found.config)
    return kernels.workspace_bytes + sum(each.bytes for each in kernels.stagings)


def shrink_scratch(monkeypatch, size):
    monkeypatch.setattr(pieces, "SCRATCH_BYTES", size)


@pytest.mark.parametrize(
    ("scheme", "sizes", "family"),
    [
        ("hif8", (4096, 4096, 4096), "widening"),
        ("nvfp4", (4096, 4096, 4096), "decoding"),
        ("nvfp4", (16384, 4096, 4096), "widening"),
        # Pieces of both operands would be written over and over.
        ("hif8", (4096, 4096, 14336), "decoding"),
        ("nvfp4", (8192, 8192, 8192), "decoding"),
    ],
)
def test_b_is_widened_only_where_an_h100_gains(scheme, sizes, family):
    assert Gemm(scheme, scheme, torch.bfloat16).kernel(sizes).name == f"{family} wgmma"


@pytest.mark.parametrize(
    ("a", "b", "stagings"),
    [
        ("f16:tensor", "f16:row", 0),
        ("hif8:tensor", "f16:tensor", 1),
        ("f16:row", "e4m3:row", 0),
        # These scales cannot wait for the sums.
        ("f16:128", "f16:row", 2),
        ("bf16:row", "bf16:row", 2),
    ],
)
@pytest.mark.parametrize("arch", [None, pytest.param(80, marks=pytest.mark.slow)])
def test_float16_is_not_copied_for_scales_that_follow_the_sums(a, b, stagings, arch, gpu):
    a, b = random(a, (40, 256), gpu, 0), random(b, (72, 256), gpu, 1).t()
    plan = plan_for(a, b, F32, arch=arch)
    assert fb.explain(plan, a, b).count("fewbits_gemm_staging") == stagings
    assert_product(plan(a, b), a, b, sum_error=256 * 2.0**-24)


def test_no_pair_gets_the_general_kernel_or_too_much_scratch():
    draw, names = Random(0), set()
    sizes = [1, 3, 8, 9, 40, 77, 256, 1000, 4096, 14336, 50257]
    for _ in range(150):
        kinds, (m, n, k) = draw.choices(KINDS, k=2), draw.choices(sizes, k=3)
        batch = draw.choice([(), (), (5,)])
        a, b = (
            laid_out(empty, kind, (*batch, rows, k), draw.choice(LAYOUTS), "meta", 0)
            for kind, rows in zip(kinds, (m, n), strict=True)
        )
        choices = {"arch": draw.choice([80, 90, 120]), "batch_invariant": draw.random() < 0.2}
        b = b.transpose(-1, -2)
        found = planned(plan_for(a, b, draw.choice([BF16, F16, F32]), **choices), a=a, b=b)
        assert found.family.name != "general", (kinds, m, n, k, str(found.kernel()))
        assert scratch_bytes(found) < 64e6, (kinds, m, n, k, str(found.kernel()))
        names.add(found.family.name)
    assert {"gemv", "widening wgmma", "widening mma.sync", "decoding wgmma"} <= names


def check_random_case(seed, gpu):
    draw = Random(seed)
    kinds, arch = draw.choices(KINDS, k=2), draw.choice([None, 80])
    m, n = draw.choice([1, 3, 8, 20, 70]), draw.choice([2, 64, draw.randint(9, 140)])
    k = draw.choice([draw.randint(2, 700), 512])
    a, b = (
        laid_out(random, kind, (rows, k), draw.choice(LAYOUTS), gpu, index)
        for index, (kind, rows) in enumerate(zip(kinds, (m, n), strict=True))
    )
    plan, b = plan_for(a, b.t(), F32, arch=arch), b.t()
    explained = fb.explain(plan, a, b)
    assert not explained.startswith("general")
    # Tensor cores cut their sums short, and keep 14 bits of those of fp8.
    is_fp8 = ".e4m3" in (source := plan.kernel(a, b).source) or ".e5m2" in source
    assert_product(plan(a, b), a, b, sum_error=k * 2.0**-24 + is_fp8 * 2.0**-11)


@pytest.mark.parametrize(
    "seed", [pytest.param(x, marks=() if x < 3 else pytest.mark.slow) for x in range(24)]
)
def test_random_pairs_layouts_and_sizes(seed, gpu):
    check_random_case(seed, gpu)


@pytest.mark.parametrize("seed", range(24, 120))
def test_more_random_pairs(seed, cuda):
    check_random_case(seed, cuda)


PIECES = [
    # They are cut along M and N; along K too; in the batch; into digits; and as codes.
    ((BF16, "int4:32"), ("rows", "columns"), (1, 150, 600, 200), 100_000, {}),
    ((F32, F32), ("columns", "rows"), (1, 140, 150, 700), 600_000, {}),
    ((F32, "mxfp4"), ("rows", "rows"), (5, 20, 40, 300), 100_000, {}),
    (("int12:row", "uint8:row:zp"), ("rows", "rows"), (1, 140, 140, 600), 250_000, {}),
    (("int8:64", "int8:64x64"), ("strided", "columns"), (1, 70, 300, 1000), 60_000, {}),
    (("fixed12.8", F16), ("rows", "columns"), (2, 70, 140, 600), 300_000, {"arch": 80}),
    ((F32, "int3:128"), ("rows", "rows"), (1, 70, 72, 1100), 150_000, {"arch": 80}),
    (
        ("uint4:row:zp", "int12:tensor"),
        ("rows", "columns"),
        (1, 40, 72, 2100),
        150_000,
        {"split_k": 3},
    ),
]


@pytest.mark.parametrize(
    ("kinds", "layouts", "size", "room", "choices"),
    [pytest.param(*x, marks=() if i == 1 else pytest.mark.slow) for i, x in enumerate(PIECES)],
    ids=str,
)
def test_pieces_add_up_to_the_product(kinds, layouts, size, room, choices, gpu, monkeypatch):
    shrink_scratch(monkeypatch, room)
    parts, m, n, k = size
    a = laid_out(exact, kinds[0], (parts, m, k), layouts[0], gpu, 0)
    b = laid_out(exact, kinds[1], (parts, n, k), layouts[1], gpu, 1).transpose(1, 2)
    c, bias = exact(F32, (parts, m, n), gpu, 2), exact(F32, (n,), gpu)
    expected = (wide(a) @ wide(b) + c + bias).relu()
    plan = plan_for(a, b, F32, activation="relu", **choices)
    assert "scratch memory holds pieces" in fb.explain(plan, a, b, c, bias=bias, out=c)
    # A piece that wrote outside its bounds would spoil the next one's C.
    assert_exact(plan(a, b, c, bias=bias, out=c), expected)


@pytest.mark.slow
@pytest.mark.parametrize("choices", [{}, {"arch": 80}], ids=str)
@pytest.mark.parametrize("counts", [[0, 150, 0, 0, 17, 1, 140], [0, 2, 0, 0, 1, 0, 5]], ids=sum)
def test_groups_in_pieces(counts, choices, gpu, monkeypatch):
    shrink_scratch(monkeypatch, 200_000)
    ends, n, k = torch.tensor(counts).cumsum(0), 72, 192
    m = int(ends[-1]) + 9
    a, b = exact(F32, (m, k), gpu), exact("int4:8", (7, k, n), gpu, 1)
    expected = torch.zeros(m, n, dtype=torch.float64, device=gpu)
    for group, (count, end) in enumerate(zip(counts, ends, strict=True)):
        expected[end - count : end] = wide(a)[end - count : end] @ wide(b)[group]
    assert_exact(plan_for(a, b, F32, **choices)(a, b, offsets=ends.int().to(gpu)), expected)


def test_float32_keeps_every_bit_and_its_special_values(gpu):
    """Each result is one product, with a power of two on either side."""
    limits = torch.finfo(F32)
    ends = [limits.max, -limits.tiny * (1 + limits.eps), 3e-45, 1.234e-40, torch.inf, torch.nan]
    x = random(F32, (40,), gpu) * 2.0 ** torch.linspace(-120, 120, 40, device=gpu)
    x[: len(ends)] = torch.tensor(ends)
    a, b = x.diag(), torch.eye(40, device=gpu)
    for a, b in ((a, b), (b, a)):  # noqa: B020
        assert fb.explain(fb.matmul, a, b).startswith("widening")
        assert_exact(fb.matmul(a, b), (wide(a)[:, :, None] * wide(b)).sum(1))


@pytest.mark.parametrize("kind", [F32, pytest.param(BF16, marks=pytest.mark.slow), "e5m2"], ids=str)
def test_an_infinity_times_a_number_of_several_parts_is_infinite(kind, gpu):
    x = random(F32, (20, 64), gpu).abs() + 0.1
    w = torch.ones(24, 64, device=gpu)
    w[3, 5], w[4, 60] = torch.inf, -torch.inf
    w = w.to(torch.float8_e5m2 if kind == "e5m2" else kind)
    y = fb.linear(x, w)
    assert (y[:, 3] == torch.inf).all() and (y[:, 4] == -torch.inf).all()
    assert y.isfinite().sum() == 22 * 20


@pytest.mark.parametrize("rows", [2, 20])
@pytest.mark.parametrize("kinds", [("int16", "uint16"), ("uint24", "int9")], ids=str)
@pytest.mark.slow
def test_wide_integers_are_summed_exactly(kinds, rows, gpu):
    def extreme(kind, count):
        element = fb.scheme(kind).element
        codes = torch.randint(int(element.min), int(element.max) + 1, (count, 200))
        codes[0], codes[1] = int(element.min), int(element.max)
        return fb.from_codes(codes.to(gpu), fb.Scheme(element)), codes

    (a, of_a), (b, of_b) = extreme(kinds[0], rows), extreme(kinds[1], 24)
    plan = Gemm(a.scheme, b.scheme, torch.int64)
    assert plan.kernel(a, b.t()).name.startswith("gemv" if rows == 2 else "widening")
    assert torch.equal(plan(a, b.t()).cpu(), of_a @ of_b.t())


@pytest.mark.parametrize("dtype", [BF16, pytest.param(F16, marks=pytest.mark.slow)], ids=str)
def test_the_backward_product_is_that_of_the_rounded_weight(dtype, gpu):
    g, w = random(dtype, (20, 72), gpu), fb.quantize(random(dtype, (72, 256), gpu, 1), "int4:128")
    assert "writes b, rounded" in fb.explain(fb.matmul, g, w)
    assert_product(fb.matmul(g, w), g, w.dequantize(F32).to(dtype), sum_error=72 * 2.0**-24)
    for keywords in ({"batch_invariant": True}, {"out_dtype": F32}, {"out_scheme": "int8:row"}):
        assert "rounded" not in fb.explain(fb.matmul, g, w, **keywords)


def test_float16_is_not_asked_to_hold_a_wider_tensor(gpu):
    x, w = random(F16, (40, 256), gpu) * 2.0**-12, random(F32, (24, 256), gpu, 1) * 2.0**20
    for w in (fb.quantize(w, "int4:128").t(), fb.quantize(w.t(), "int4:8")):  # noqa: B020
        assert_product(fb.matmul(x, w), x, w, sum_error=256 * 2.0**-24)


@pytest.mark.parametrize("dtype", [BF16, F16], ids=str)
@pytest.mark.parametrize("scheme", ["int4:128:zp", "nvfp4", "nf4", "q4_k", "int4:8"])
def test_four_bit_weights_are_batch_invariant(scheme, dtype, cuda):
    x, w = random(dtype, (2500, 4096), cuda), fb.quantize(random(dtype, (1536, 4096), cuda), scheme)
    whole = fb.linear(x, w, batch_invariant=True)
    assert_product(whole, x, w.t(), sum_error=4096 * 2.0**-24)
    for rows in (1, 7, 33, 300):
        assert torch.equal(fb.linear(x[:rows], w, batch_invariant=True), whole[:rows])


def test_float32_is_as_accurate_as_torchs(cuda):
    for prepare in (torch.clone, torch.abs):
        a, b = (prepare(random(F32, (3000, 4096), cuda, seed)) for seed in (0, 1))
        expected = wide(a) @ wide(b).t()
        ours, theirs = ((y - expected).norm() for y in (fb.linear(a, b), a @ b.t()))
        assert ours <= theirs


def test_scratch_memory_is_bounded(cuda):
    g, w = random(BF16, (512, 8192), cuda), random("int4:128", (8192, 14336), cuda)
    torch.cuda.reset_peak_memory_stats()
    y = fb.matmul(g, w)
    assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() < 64e6 + 2**21
    assert_product(y, g, w.dequantize(F32).bfloat16(), sum_error=8192 * 2.0**-24)
