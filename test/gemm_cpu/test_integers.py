"""The CPU's integer kernels, against int64 sums."""

import pytest
import torch

import fewbits as fb
from gemm.products import assert_exact, assert_product, exact, generator, random, wide

pytestmark = pytest.mark.every_isa

# Either side of a GEMV kernel's tokens, a vector, a tile, a panel, a block and a chunk of K.
SIZES = [
    *((m, 50, 131) for m in (1, 2, 3, 4, 5, 8, 9, 16, 17, 33, 65)),
    *((m, n, 64) for m, n in ((1, 1), (1, 1100), (97, 7), (530, 601), (601, 70), (70, 601))),
    *((m, 102, k) for m in (3, 40) for k in (1, 2, 63, 1024, 1025, 2048, 2051, 4100)),
    (200, 20, 2180),
]


def integers(dtype, *shape):
    limits = torch.iinfo(dtype)
    return torch.randint(limits.min, limits.max + 1, shape, generator=generator(*shape)).to(dtype)


def sums_of(a, b):
    """Whole numbers of this size are exact in float64, which multiplies far faster."""
    return (a.double() @ b.double()).long()


@pytest.mark.parametrize("a_type", [torch.int8, torch.uint8])
@pytest.mark.parametrize("b_type", [torch.int8, torch.uint8])
def test_every_size(a_type, b_type, backends):
    plan = fb.gemm.Gemm(a_type, b_type, torch.int32)
    for m, n, k in SIZES:
        a, b = integers(a_type, m, k), integers(b_type, n, k).t()
        expected = sums_of(a, b)
        for _ in backends():
            assert torch.equal(plan(a, b).long(), expected), (m, n, k)


@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8])
def test_strassens_sums_hold_the_extremes(dtype, backends):
    """Without a byte dot product, blocks this large multiply sums of up to four codes."""
    limits = torch.iinfo(dtype)
    for m, n, k in [(300, 1000, 1300), (1000, 530, 260), (290, 300, 2048), (290, 300, 33100)]:
        a, b = (integers(dtype, rows, k) for rows in (m, n))
        a, b = (torch.where(x % 2 == 0, limits.min, limits.max).to(dtype) for x in (a, b))
        expected = sums_of(a, b.t())
        for _ in backends():
            assert torch.equal(fb.gemm.Gemm(dtype, dtype, torch.int64)(a, b.t()), expected)


@pytest.mark.parametrize("m", [1, 32])
@pytest.mark.parametrize(
    ("a_type", "a", "b"),
    [
        (torch.int8, 127, 127),
        (torch.uint8, 255, 127),
        (torch.uint8, 255, -128),
        (torch.int8, -128, -128),
    ],
)
def test_no_pair_of_products_saturates(m, a_type, a, b, backends):
    x, w = torch.full((m, 32), a, dtype=a_type), torch.full((32, 32), b, dtype=torch.int8)
    for _ in backends():
        assert (fb.gemm.Gemm(a_type, torch.int8)(x, w.t()) == 32 * a * b).all()


@pytest.mark.parametrize(("k", "is_wide"), [(33025, False), (33026, True), (70001, True)])
@pytest.mark.parametrize("m", [1, 20])
def test_the_largest_sums_with_zero_points(m, k, is_wide, backends):
    a, b = (
        fb.from_codes(
            torch.full((rows, k), -128, dtype=torch.int8), "int8", scale=1, zero_point=127
        )
        for rows in (m, 7)
    )
    for _ in backends():
        assert ("to int64" in fb.explain(fb.linear, a, b)) == is_wide
        assert_exact(fb.linear(a, b), torch.full((m, 7), float(k * 255 * 255)))


@pytest.mark.parametrize(
    ("a_scheme", "b_scheme"),
    [
        ("uint8:zp", "int8:row"),
        ("int8:row:zp", "uint8:row:zp"),
        ("int8:row", "int4:row:zp"),
        ("uint3:row:zp", "int7:row"),
    ],
)
def test_zero_points_and_scales_come_after_an_exact_sum(a_scheme, b_scheme, backends):
    for m, n, k in SIZES[::2]:
        a = fb.quantize(random(torch.float32, (m, k), "cpu") + 1, a_scheme)
        b = fb.quantize(random(torch.float32, (n, k), "cpu", 1) - 1, b_scheme)
        x, w = (q.codes().double() - (0 if q.zero_point is None else q.zero_point) for q in (a, b))
        expected = sums_of(x, w.t()).float() * (a.scale * b.scale.t())
        for _ in backends():
            assert torch.equal(fb.linear(a, b), expected), (m, n, k)


@pytest.mark.parametrize(
    ("a_scheme", "b_scheme"),
    [
        ("int8:128", "int8:128x128"),
        ("uint8:32:zp", "int4:64:zp"),
        ("int8:row", "int4:24:bf16:global"),
        ("int8:4096", "uint8:16:e8m0"),
        ("mxint8", "mxint8"),
    ],
)
def test_block_scales(a_scheme, b_scheme, backends):
    for m, n, k in [(1, 130, 300), (5, 9, 4200), (70, 130, 300), (140, 20, 2200)]:
        small = exact(a_scheme, (m, k), "cpu"), exact(b_scheme, (n, k), "cpu", 1)
        a, b = random(a_scheme, (m, k), "cpu"), random(b_scheme, (n, k), "cpu", 1)
        for _ in backends():
            assert ("block-scaled int8" in fb.explain(fb.linear, a, b)) == (m > 4)
            assert_exact(fb.linear(*small), wide(small[0]) @ wide(small[1]).t())
            assert_product(fb.linear(a, b), a, b.t())


@pytest.mark.parametrize("m", [2, 37, 150])
def test_views_and_transposes(m, backends):
    plan = fb.gemm.Gemm(torch.int8, torch.int8, torch.int32)

    def forms(rows, k):
        room = integers(torch.int8, 2 * rows + 1, 2 * k + 3)
        return (
            room[1 : rows + 1, 1 : k + 1],
            room[1::2, : 2 * k : 2],
            room[:rows, :k].t().contiguous().t(),
        )

    for a in forms(m, 268):
        for b in forms(108, 268):
            for _ in backends():
                assert torch.equal(plan(a, b.t()).long(), sums_of(a, b.t()))


def test_an_operand_too_large_to_pack_at_once(backends):
    a, b = integers(torch.int8, 130, 70000), integers(torch.int8, 131, 70000).t()
    a, b = a.repeat(2, 1), b.t().repeat(2, 1).t()
    expected = sums_of(a[:130], b[:, :131]).repeat(2, 2)
    for _ in backends():
        assert torch.equal(fb.gemm.Gemm(torch.int8, torch.int8, torch.int64)(a, b), expected)


@pytest.mark.parametrize("threads", [1, 2, 5])
@pytest.mark.parametrize(
    ("m", "n", "k"),
    [
        (1000, 130, 200),  # each thread packs all the panels, and helps with others' rows
        (700, 200, 2100),  # the panels are too large for that, so they are shared
        (196, 640, 300),  # each thread has its own columns
        (49, 1000, 2100),  # the last row takes the GEMV kernel, a block at a time
    ],
)
def test_each_way_to_share_the_work(m, n, k, threads, set_threads, backends):
    a = fb.quantize(random(torch.float32, (m, k), "cpu"), "int8:row")
    b = fb.quantize(random(torch.float32, (n, k), "cpu", 1), "int8:row")
    bias = random(torch.float32, (n,), "cpu", 2)
    expected = (sums_of(a.codes(), b.codes().t()).float() * (a.scale * b.scale.t()) + bias).relu()
    set_threads(threads)
    for _ in backends():
        for dtype in (torch.float32, torch.bfloat16):
            y = fb.linear(a, b, bias, activation="relu", out_dtype=dtype)
            assert torch.equal(y, expected.to(dtype))


def test_groups_of_every_size(backends):
    ends = torch.tensor([0, 1, 4, 4, 13, 150, 152])
    a, b = integers(torch.int8, 160, 100), integers(torch.int8, 7, 70, 100).mT
    expected = torch.zeros(160, 70, dtype=torch.int64)
    for group, (first, end) in enumerate(zip([0, *ends], ends, strict=False)):
        expected[first:end] = sums_of(a[first:end], b[group])
    for _ in backends():
        result = fb.gemm.Gemm(torch.int8, torch.int8)(a, b, offsets=ends.int())
        assert torch.equal(result.long(), expected)
