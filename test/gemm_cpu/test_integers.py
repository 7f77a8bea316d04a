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
    (16, 200, 768),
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
def test_large_blocks_of_extremes(dtype, backends):
    limits = torch.iinfo(dtype)
    for m, n, k in [(300, 600, 1300), (600, 530, 260), (40, 50, 33100)]:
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
            # AMX takes the operands that bfloat16 holds.
            text = fb.explain(fb.linear, a, b)
            assert m <= 4 or "block-scaled int8" in text or "bfloat16 panels" in text
            assert_exact(fb.linear(*small), wide(small[0]) @ wide(small[1]).t())
            assert_product(fb.linear(a, b), a, b.t())


WHOLE_WEIGHTS = [
    *("q4_0", "q4_k", "q5_0", "q6_k", "q8_0", "iq4_xs", "mxfp4", "nvfp4", "mxint8", "int2:16"),
    *("int3:24:zp", "uint4:128:zp", "uint8:4:zp", "int7:row", "int4:32x32"),
]


@pytest.mark.parametrize("scheme", WHOLE_WEIGHTS)
def test_few_tokens_of_block_scaled_bytes(scheme, backends):
    for m, n, k in [(1, 1100, 1056), (2, 7, 40), (3, 70, 296), (4, 33, 4104)]:
        a, b = random("int8:32", (m, k), "cpu"), random(scheme, (n, k), "cpu", 1)
        for _ in backends():
            text = fb.explain(fb.linear, a, b)
            assert "block-scaled int8 GEMV" in text or "baseline" in text
            assert_product(fb.linear(a, b), a, b.t())
    a = random("int8:32", (15, k), "cpu")
    for _ in backends():
        assert_product(fb.linear(a, b), a, b.t())


@pytest.mark.parametrize("token", [-128, 127])
@pytest.mark.parametrize("element", ["uint4", "int4", "uint6", "uint8", "int8", "iq4_nl"])
def test_packed_codes_do_not_saturate(element, token, backends):
    """Each weight's row is one code throughout, and there is a row for every code."""
    kind = fb.scheme(element).element
    codes = torch.arange(2**kind.bits) + (int(kind.min) if isinstance(kind, fb.Int) else 0)
    scale = torch.ones(len(codes), 8)
    b = fb.from_codes(codes[:, None].repeat(1, 256), fb.Scheme(kind, 32), scale=scale)
    a = fb.from_codes(torch.full((1, 256), token), "int8:32", scale=scale[:1])
    for _ in backends():
        assert_exact(fb.linear(a, b), wide(a) @ wide(b).t())


@pytest.mark.parametrize(
    ("a_scheme", "b_scheme"),
    [
        ("int12:row", "int8:row"),
        ("int4:row", "int16:row"),
        ("int13:tensor", "int13:tensor"),
        ("int16:tensor", "int16:tensor"),
        ("uint16:tensor:zp", "uint16:tensor:zp"),
        ("int16:row:zp", "uint9:row"),
    ],
)
def test_integers_of_up_to_16_bits_have_exact_sums(a_scheme, b_scheme, backends):
    def extremes(scheme, rows, k, seed):
        kind = fb.scheme(scheme)
        low, high = int(kind.element.min), int(kind.element.max)
        codes = torch.randint(low, high + 1, (rows, k), generator=generator(rows, k, seed))
        codes[0], codes[-1, ::2] = high, high
        codes[rows // 2] = low
        zero = {"zero_point": low if seed else high} if kind.zero_point else {}
        grid = fb.quantize(codes.float(), scheme).scale
        given = {name: torch.full_like(grid, x, dtype=torch.long) for name, x in zero.items()}
        centred = codes - zero.get("zero_point", 0)
        return fb.from_codes(codes, scheme, scale=torch.ones_like(grid), **given), centred

    for m, n, k in [(1, 50, 1131), (70, 20, 2100), (20, 130, 33)]:
        (a, x), (b, w) = extremes(a_scheme, m, k, 0), extremes(b_scheme, n, k, 1)
        expected = x @ w.t()
        for _ in backends():
            assert "int16 to int64" in fb.explain(fb.linear, a, b)
            assert torch.equal(fb.linear(a, b), expected.float())
            assert torch.equal(fb.linear(a, b, out_dtype=torch.float64), expected.double())
            if "tensor" in b_scheme:
                turned = fb.from_codes(
                    b.codes().t().contiguous(), b_scheme, scale=b.scale, zero_point=b.zero_point
                )
                assert torch.equal(fb.matmul(a, turned, out_dtype=torch.float64), expected.double())


@pytest.mark.parametrize("scheme", ["int4:tensor", "uint3:tensor:zp", "int12:tensor"])
@pytest.mark.parametrize("m", [1, 40, 300])
def test_packed_integers_whose_memory_runs_along_n(scheme, m, backends):
    a, b = random("int8:row", (m, 1030), "cpu"), random(scheme, (1030, 203), "cpu", 1)
    centred = b.codes().long() - (0 if b.zero_point is None else b.zero_point)
    expected = sums_of(a.codes(), centred).float() * (a.scale * b.scale)
    for _ in backends():
        assert torch.equal(fb.matmul(a, b), expected)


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
