"""The GPU kernels that decode weights in registers, on a GPU and in the emulator."""

from random import Random

import hypothesis
import pytest
import torch
from hypothesis import strategies as st

import fewbits as fb
import strategies
from fewbits.gemm import Gemm, Mode
from gemm.products import assert_exact, assert_product, exact, fp8_error, random, wide

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32
WARP = {"arch": 80}
TABLE = fb.Table([0, 1, -2, 2, -1, 3, 5])

FORMS = [
    (BF16, "int4:128", {"tile": (16, 64, 256), "split_k": 3}),
    (BF16, "nvfp4", {"tile": (256, 128, 64), "cluster": (1, 2)}),
    (F16, "uint4:32:zp", {"tile": (48, 128, 128), "split_k": 2, "mode": Mode.GemmSplitKParallel}),
    (BF16, "uint8:row:zp", {"tile": (128, 64, 64)}),
    (F32, "int7:16:bf16", {"tile": (32, 64, 128)}),
    ("nvfp4", fb.Scheme(TABLE, 48), {"tile": (128, 128, 128)}),
    ("uint8:row", "int4:64:zp", {"tile": (16, 64, 128)}),
    ("e5m2:row", "mxfp4", {"tile": (64, 128, 256)}),
    (BF16, "mxfp6", {**WARP, "tile": (32, 64, 128), "split_k": 2}),
    ("hif8:row", "hif8:128x128", {**WARP, "tile": (64, 128, 128)}),
    ("e4m3:row", "int4:32", {**WARP, "tile": (16, 64, 128)}),
]


def skip_unless_it_can_run(gpu, choices):
    if gpu == "cuda" and "arch" not in choices and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("the form is Hopper's")


def decoded(plan, a, b, **arguments):
    assert "decoding" in fb.explain(plan, a, b, **arguments).splitlines()[0]
    return plan(a, b, **arguments)


@pytest.mark.slow
@pytest.mark.parametrize(("a_kind", "b_kind", "choices"), FORMS, ids=str)
def test_every_form(a_kind, b_kind, choices, gpu):
    skip_unless_it_can_run(gpu, choices)
    plan = Gemm(a_kind, b_kind, F32, **choices)
    # The first size is ragged and needs a padded copy. The second has scales that load as vectors.
    for m, n, k in [(37, 136, 1100), (5, 72, 1536), *[(2100, 4200, 768)] * (gpu == "cuda")]:
        a, b = exact(a_kind, (m, k), gpu), exact(b_kind, (n, k), gpu, 1)
        bias = exact(F32, (n,), gpu)
        assert_exact(decoded(plan, a, b.t(), bias=bias), wide(a) @ wide(b).t() + bias)


@pytest.mark.parametrize(
    ("a_kind", "element"),
    [
        (BF16, "int8"),
        (F16, "uint8"),
        (F16, "e2m3"),
        (BF16, "e5m2"),
        (F16, "hif8"),
        (BF16, "int2"),
        (BF16, "fixed5.2"),
    ],
    ids=str,
)
def test_every_code_in_every_place(a_kind, element, gpu):
    element = fb.scheme(element).element
    count, (rows, columns) = (
        2**element.bits,
        torch.meshgrid(torch.arange(256), torch.arange(32), indexing="ij"),
    )
    codes = (rows + 37 * columns) % count
    if not fb.from_codes(codes % 1, fb.Scheme(element)).codes().dtype.is_signed:
        codes = codes.to(torch.uint8)
    else:
        codes = codes - count // 2
    w = fb.from_codes(codes.to(gpu), fb.Scheme(element))
    eye = torch.eye(32, dtype=a_kind, device=gpu)
    assert "decoding" in fb.explain(fb.linear, eye, w, out_dtype=F32)
    # A NaN or an infinity spreads along its row, here as there.
    assert_exact(fb.linear(eye, w, out_dtype=F32), (wide(eye)[:, None] * wide(w)).sum(-1))


@pytest.mark.parametrize("choices", [{}, WARP], ids=str)
def test_groups(choices, gpu):
    counts, n, k = [0, 3, 70, 0, 17], 72, 256
    ends = torch.tensor(counts).cumsum(0)
    a, b = exact("mxfp4", (99, k), gpu), exact("int4:32:zp", (5, n, k), gpu, 1)
    expected = torch.zeros(99, n, dtype=torch.float64, device=gpu)
    for group, (count, end) in enumerate(zip(counts, ends, strict=True)):
        expected[end - count : end] = wide(a)[end - count : end] @ wide(b)[group].t()
    plan = Gemm("mxfp4", "int4:32:zp", F32, **choices)
    assert_exact(decoded(plan, a, b.transpose(1, 2), offsets=ends.int().to(gpu)), expected)


@pytest.mark.parametrize(
    ("a_kind", "b_kind", "k"), [("nvfp4", "nvfp4", 208), ("hif8:row", "mxfp6", 75)], ids=str
)
def test_large_operands_are_both_widened(a_kind, b_kind, k, gpu, monkeypatch):
    skip_unless_it_can_run(gpu, {})
    for name in ("_FEWEST_ROWS", "_FEWEST_ROWS_FOR_NIBBLES"):
        monkeypatch.setattr(f"fewbits.gemm._gpu.tensor_cores.widened.{name}", 70)
    a, b = exact(a_kind, (2, 70, k), gpu), exact(b_kind, (2, 40, k), gpu, 1).transpose(1, 2)
    plan = Gemm(a_kind, b_kind, F32)
    assert fb.explain(plan, a, b).startswith("widening")
    assert_exact(plan(a, b), wide(a) @ wide(b))


def test_batches_of_float32_activations_keep_all_their_digits(gpu):
    a = random(F32, (2, 1, 40, 96), gpu).mT[..., ::2, :]
    a[0, 0, :3, 0] = torch.tensor([torch.finfo(F32).max, torch.inf, torch.nan])
    b = fb.quantize(torch.eye(40, device=gpu).expand(3, 40, 40), "mxfp4")
    expected = (wide(a)[..., None, :] * wide(b)[:, None]).sum(-1)
    result = decoded(Gemm(F32, "mxfp4", F32), a, b.transpose(1, 2))
    assert_exact(result, expected)


@pytest.mark.parametrize(
    ("dtype", "scheme"),
    [(BF16, "mxfp4"), (F16, "mxfp4"), (F16, "int4:128"), (BF16, "nvfp4")],
    ids=str,
)
def test_extreme_scales_neither_overflow_nor_vanish(dtype, scheme, gpu):
    for exponent in (-110, 110):
        x = random(dtype, (3, 256), gpu) * (2.0**-exponent if dtype is BF16 else 1)
        w = fb.quantize(random(F32, (24, 256), gpu, 1) * 2.0**exponent, scheme)
        assert_product(
            decoded(Gemm(dtype, scheme, F32), x, w.t()), x, w.t(), sum_error=256 * 2.0**-24
        )


@pytest.mark.slow
@pytest.mark.parametrize(
    "wide",
    [
        "bf16:row",
        fb.Scheme(fb.Float(7, 0, bias=2), "row"),
        fb.Scheme(fb.Float(4, 3, bias=120), "row"),
    ],
    ids=str,
)
def test_the_codes_of_a_scaled_format_may_be_of_any_size(wide, gpu):
    for kinds in ((wide, "e5m2:row"), ("e5m2:row", wide), (wide, wide)):
        x, w = random(kinds[0], (3, 128), gpu), random(kinds[1], (24, 128), gpu, 1)
        assert_product(fb.linear(x, w), x, w.t())


def test_a_tile_that_only_the_general_kernel_takes_goes_to_it():
    kernel = Gemm(BF16, "int4:128", BF16, tile=(32, 32, 16)).kernel((64, 256, 256))
    assert kernel.name == "general" and "cannot take tile=GemmCoord(32, 32, 16)" in str(kernel)
    verdict = Gemm(BF16, "int4:128", BF16, tile=(32, 32, 24)).can_implement((64, 256, 256))
    assert "the decoding wgmma kernel cannot take" in verdict.reason


def test_weights_are_rounded_only_for_a_16_bit_result(gpu):
    x, w = random(BF16, (3, 256), gpu), random("nf4", (24, 256), gpu, 1)
    assert "decoded in registers, rounded" in fb.explain(fb.linear, x, w)
    assert_product(fb.linear(x, w), x, w.t(), sum_error=2.0**-8)
    for keywords in ({"out_dtype": F32}, {"batch_invariant": True}):
        assert "only a product with a result of that" in fb.explain(fb.linear, x, w, **keywords)


@st.composite
def weight_schemes(draw):
    narrow = strategies.formats().filter(
        lambda each: each.bits <= 8 and 2.0**-20 < each.max < 2.0**20
    )
    element = draw(
        narrow | st.integers(1, 8).map(fb.Int) | st.sampled_from(["e2m1", "e3m2", "e4m3"])
    )
    is_integer = isinstance(element, fb.Int)
    try:
        return fb.Scheme(
            element,
            draw(st.sampled_from(["tensor", "row", 16, 32, 80, 128, 256, (8, 64)])),
            scale_format=draw(st.sampled_from(["f32", "f16", "e4m3", "e8m0"])),
            zero_point=is_integer and draw(st.booleans()),
            global_scale=draw(st.booleans()),
        )
    except ValueError:
        hypothesis.assume(False)


@pytest.mark.slow
def test_random_formats_schemes_and_sizes(gpu):
    """Every case has the right values, whatever its kernel, and half at least are decoded."""
    kernels = []

    @hypothesis.given(scheme=weight_schemes())
    @hypothesis.settings(max_examples=20)
    def check(scheme):
        # Hypothesis varies few things at a time, and 20 of its cases can all have the same arch.
        draw = Random(str(scheme))
        a_kind = draw.choice([BF16, F16, F32, "int8:row", "e4m3:row", "nvfp4", "int4:32:zp"])
        arch, m, n = draw.choice([None, 80]), draw.choice([9, 20, 70]), draw.randint(1, 140)
        k = draw.choice([draw.randint(2, 700), draw.choice([512, 1024])])
        plan = Gemm(a_kind, scheme, F32, arch=arch)
        a, b = random(a_kind, (m, k), gpu), random(scheme, (n, k), gpu, 1).t()
        kernel = plan.kernel(a, b)
        kernels.append(kernel.name)
        error = 0
        if kernel.name != "general":
            # Tensor cores cut their sums short where a CPU rounds them.
            is_fp8 = "to e4m3" in str(kernel) or not kernel.name.startswith("decoding")
            error = k * 2.0**-24 + fp8_error(a_kind) * is_fp8
        assert_product(plan(a, b), a, b, sum_error=error)
        assert_product(plan(a[:1], b), a[:1], b, sum_error=error)

    check()
    assert sum(name.startswith("decoding") for name in kernels) >= len(kernels) / 2, kernels


@pytest.mark.parametrize(
    ("dtype", "scheme", "rows"),
    [
        (BF16, "int4:32:e8m0", 8),
        (BF16, "int4:128:zp", 16),
        *(
            pytest.param(*each, marks=pytest.mark.slow)
            for each in [
                (BF16, "int4:32:e8m0", 16),
                (BF16, "uint4:128:zp", 8),
                (F16, "int4:128:zp", 8),
            ]
        ),
    ],
    ids=str,
)
def test_every_nibble_is_exact_under_the_smallest_and_largest_scales(dtype, scheme, rows, gpu):
    """bfloat16 takes them as quarters, by way of its subnormal numbers."""
    scheme, lowest = fb.scheme(scheme), 0 if scheme.startswith("u") else -8
    values = (torch.arange(48)[:, None] + torch.arange(128)) % 16 + lowest
    grid = (48, 128 // scheme.block)
    given = {
        "scale": (2.0 ** torch.tensor([-127.0, 0, 123]).repeat_interleave(16))[:, None].expand(grid)
    }
    if scheme.zero_point:
        given["zero_point"] = (torch.arange(48)[:, None] * 7 % 16 + lowest).expand(grid)
    w = fb.from_codes(fb.quantize(values.float(), scheme.element, scale=1).codes(), scheme, **given)
    a = torch.eye(rows, 128, dtype=dtype, device=gpu)
    assert fb.explain(fb.linear, a, w.to(gpu), out_dtype=F32).startswith("decoding")
    assert_exact(fb.linear(a, w.to(gpu), out_dtype=F32).cpu(), wide(w).t()[:rows])


@pytest.mark.parametrize("scheme", ["int8:row", "e4m3:row", "int4:row", "int4:128", "nvfp4"])
@pytest.mark.parametrize("tile", [(256, 128, 64), (192, 128, 128)], ids=str)
def test_warps_that_drift_apart_between_tiles_keep_their_fragments(scheme, tile, cuda):
    """A block's first epilogue runs from a cold instruction cache, and its warps then drift."""
    x, w = exact(BF16, (100352, 256), cuda), exact(scheme, (512, 256), cuda, 1)
    plan = Gemm(BF16, scheme, BF16, family="decoding wgmma", tile=tile)
    expected = (x.float() @ w.dequantize(torch.float32).t()).to(BF16)
    for _ in range(10):
        assert torch.equal(plan(x, w.t()), expected)
