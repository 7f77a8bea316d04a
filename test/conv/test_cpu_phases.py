"""The CPU's kernels take a strided data gradient a phase at a time."""

import math
import random

import pytest
import torch
import torch.nn.functional as F

import fewbits as fb
from conv.convolutions import channels_last
from fewbits._bench import harness, transposed as bench
from fewbits._tensor import in_order
from fewbits.conv._geometry import kernel_order_of
from gemm.products import assert_exact, exact, wide

pytestmark = pytest.mark.every_isa
F32, BF16 = torch.float32, torch.bfloat16


@pytest.fixture
def device():
    return "cpu"


def functions(x):
    return (getattr(each, f"conv_transpose{x.dim() - 2}d") for each in (fb, F))


def operands(kinds, x_shape, w_shape):
    x, w = exact(kinds[0], x_shape, "cpu"), exact(kinds[1], w_shape, "cpu", 1)
    orders = (kernel_order_of("dgrad", role, len(x_shape)) for role in "ab")
    return tuple(map(in_order, (x, w), orders))


def random_case(seed):
    """Returns the shapes of the input and of the weight, and torch's five arguments."""
    draw = random.Random(seed)
    rank = 1 + seed % 3
    groups, channels, filters = draw.choice(
        [
            (1, draw.choice((1, 3, 16, 37, 130)), draw.choice((1, 7, 64, 70))),
            (1, draw.choice((2, 21, 64)), draw.choice((5, 33, 130))),
            (2, draw.choice((9, 66)), 40),
            (draw.choice((3, 9)), draw.choice((2, 3, 4, 8)), draw.choice((1, 4, 17))),
            (draw.choice((5, 70)), 1, draw.choice((1, 1, 2))),
        ]
    )

    def each(*values):
        return tuple(draw.choice(values) for _ in range(rank))

    stride = (*each(1, 2, 2, 3)[1:], draw.choice((2, 2, 3, 4, 20 if rank == 1 else 1)))
    dilation, taps = each(1, 1, 1, 2, 3), each(1, 2, 3, 4, 3 * (4 - rank))
    pixels = each(*range(1, (70, 12, 5)[rank - 1]))
    extra = tuple(draw.randrange(max(pair)) for pair in zip(stride, dilation, strict=True))
    padding = tuple(
        min(draw.choice((0, 1, 2, 5)), ((count - 1) * step + gap * (tap - 1)) // 2)
        for count, step, gap, tap in zip(pixels, stride, dilation, taps, strict=True)
    )
    x = (draw.choice((1, 2, 3)), groups * channels, *pixels)
    return x, (x[1], filters, *taps), (stride, padding, extra, groups, dilation)


KINDS = [
    ("uint8:zp", "int8:axis1"),
    ("int8:tensor", "uint8:axis1:zp"),
    ("uint8:axis0:zp", "int4:tensor"),
    (F32, F32),
    (BF16, BF16),
    (BF16, "int8:axis1"),
    (torch.float16, "int4:axis1:zp"),
]


@pytest.mark.parametrize("seed", range(84))
def test_any_geometry(seed, backends, set_threads):
    x_shape, w_shape, steps = random_case(seed)
    x, w = operands(KINDS[seed % len(KINDS)], x_shape, w_shape)
    bias = exact(F32, (w_shape[1] * steps[3],), "cpu")
    ours, torchs = functions(x)
    expected = torchs(wide(x), wide(w), wide(bias), *steps).float()
    set_threads(1 + seed % 4)
    for _ in backends():
        assert torch.equal(ours(x, w, bias, *steps, out_dtype=F32), expected)


@pytest.mark.parametrize(
    ("kinds", "x_shape", "w_shape", "kernel"),
    [
        (KINDS[0], (1, 700, 7, 7), (700, 150, 4, 4), "int8 panels"),  # chunks that cut a tap
        (KINDS[1], (1, 70, 2, 2), (70, 600, 4, 4), "int8 GEMV"),
        (KINDS[0], (1, 9000, 7), (9000, 5, 8), "int8 to int64"),
        (KINDS[5], (2, 201, 9, 5), (201, 20, 4, 4), "panels"),
        # The weight's scales change along K.
        (("int8:axis0", "int8:32:along0"), (2, 64, 5, 6), (64, 20, 4, 3), "block-scaled"),
        (("uint8:zp", "uint4:16:along0:zp"), (1, 608, 3, 3), (608, 70, 4, 4), "block-scaled"),
        (("int8:tensor", "int8:axis2"), (1, 48, 5, 6), (48, 20, 5, 4), "block-scaled"),
        ((F32, "mxfp4:along0"), (1, 64, 5, 6), (64, 20, 4, 3), "panels"),
    ],
)
def test_each_kind_of_sum(kinds, x_shape, w_shape, kernel, backends):
    x, w = operands(kinds, x_shape, w_shape)
    ours, torchs = functions(x)
    expected = torchs(wide(x), wide(w), None, 2, 1).float()
    for _ in backends():
        assert kernel in fb.explain(ours, x, w, None, 2, 1, out_dtype=F32)
        assert torch.equal(ours(x, w, None, 2, 1, out_dtype=F32), expected)


# One phase of each has no taps, and the last phases are narrower than the first.
LAYERS = {
    "panels": ((2, 24, 6, 11), (24, 64, 2, 4), 1),
    "direct": ((2, 32, 6, 11), (32, 1, 2, 4), 32),
    "one filter": ((2, 64, 40, 41), (64, 1, 2, 4), 1),
}


@pytest.mark.parametrize("layer", LAYERS)
def test_every_epilogue(layer, backends, set_threads):
    x_shape, w_shape, groups = LAYERS[layer]
    x, w = operands(("uint8:axis0:zp", "int8:tensor"), x_shape, w_shape)
    bias, steps = exact(F32, (w_shape[1] * groups,), "cpu"), (3, (0, 1), 0, groups)
    y = F.conv_transpose2d(wide(x), wide(w), wide(bias), *steps).float()
    plain = exact(F32, y.shape, "cpu")
    residuals = [
        *(channels_last(plain), plain[:1].bfloat16()),
        *(exact(kind, y.shape, "cpu") for kind in ("int8:axis0", "int4:axis1")),
    ]
    scale = 2.0 ** (torch.arange(len(bias)) % 3)
    results = [("uint8:axis1", scale, 9), ("int4", 4.0, None), ("e4m3", 2.0, None)]
    codes = [fb.quantize(y.relu(), s, scale=by, zero_point=z).codes() for s, by, z in results]
    set_threads(3)

    def ours(**options):
        return fb.conv_transpose2d(x, w, bias, *steps, **options)

    for _ in backends():
        for residual in residuals:
            assert torch.equal(ours(residual=residual), y + wide(residual).float())
        for (scheme, by, zero), expected in zip(results, codes, strict=True):
            found = ours(activation="relu", out_scheme=scheme, out_scale=by, out_zero_point=zero)
            assert torch.equal(found.codes(), expected)
        found = ours(epilogue=lambda y, r: (y * r, y - r), inputs=(residuals[0],))
        assert torch.equal(torch.stack(found), torch.stack((y * plain, y - plain)))
        assert torch.equal(ours(out_dtype=torch.float64), y.double())


def test_a_residual_that_runs_along_its_pixels(backends):
    x, w = operands(KINDS[0], (1, 8, 50), (8, 70, 5))
    y = F.conv_transpose1d(wide(x), wide(w), stride=3)
    for kind in (F32, "int8:8"):
        residual = exact(kind, y.shape, "cpu")
        for _ in backends():
            assert_exact(fb.conv_transpose1d(x, w, stride=3, residual=residual), y + wide(residual))


@pytest.mark.parametrize("dtype", [F32, BF16])
@pytest.mark.parametrize("groups", [1, 16])
def test_the_zeros_between_pixels_are_not_multiplied(dtype, groups, backends):
    """An infinite tap would turn them into NaN."""
    x, w = torch.ones(1, 16, 5, 5, dtype=dtype), torch.ones(16, 2, 2, 2, dtype=dtype)
    w[:, :, 0, 1] = math.inf
    expected = F.conv_transpose2d(x.double(), w.double(), stride=2, groups=groups)
    assert expected.isfinite().float().mean() == 0.75
    for _ in backends():
        assert_exact(fb.conv_transpose2d(x, w, stride=2, groups=groups), expected)


@pytest.mark.parametrize("dtype", [F32, BF16])
def test_threads_change_no_bit_of_a_float_sum(dtype, backends, set_threads):
    torch.manual_seed(0)
    x, w = torch.randn(2, 150, 12, 13, dtype=dtype), torch.randn(150, 70, 4, 3, dtype=dtype)
    for _ in backends():
        found = []
        for threads in (1, 3):
            set_threads(threads)
            found.append(fb.conv_transpose2d(x, w, stride=2, out_dtype=F32))
        assert torch.equal(*found)


def test_the_chunks_of_an_accumulator_count_the_zeros():
    torch.manual_seed(0)
    x, w, spread = torch.randn(2, 3, 9), torch.randn(3, 7, 6), torch.zeros(2, 3, 17)
    spread[..., ::2] = x
    narrow = fb.Accumulator("e5m4", chunk=5)
    expected = fb.conv_transpose1d(spread, w, accumulator=narrow)
    assert torch.equal(fb.conv_transpose1d(x, w, stride=2, accumulator=narrow), expected)


def test_every_row_of_the_benchmark_checks_out(monkeypatch):
    """A row raises if our result is wrong."""
    monkeypatch.setattr(harness, "COLD_BYTES", 1)
    monkeypatch.setattr(
        harness, "time_sides", lambda sides, *_: [side.call(0).dim() for side in sides]
    )
    for layer in (bench.Layer((5, 5), 16, 8, 3, 2, 1, 1), bench.Layer((9,), 16, 8, 10, 5)):
        assert bench.row(layer, 2, "cpu").ratio == 1
