"""The paths that a convolution opens in the CPU's kernels, on each instruction set."""

import math
import random

import pytest
import torch

import fewbits as fb
from conv.convolutions import Sizes, channels_last, reference, reference_gradients
from fewbits._bench import conv as bench, harness

pytestmark = pytest.mark.every_isa


@pytest.fixture
def device():
    return "cpu"


def operands(sizes, signs="us"):
    torch.manual_seed(0)
    found = []
    for shape, sign in zip(sizes, signs, strict=False):
        codes = channels_last(torch.randint(0, 256, shape) - 128 * (sign == "s"))
        found.append(
            fb.from_codes(codes, "uint8" if sign == "u" else "int8", scale=1.0, zero_point=100)
        )
    return found


@pytest.mark.parametrize(
    "sizes",
    [
        Sizes((1, 130, 7, 7), (200, 130, 3, 3), 1, 1),  # a 49th pixel, and two chunks of K
        Sizes((1, 70, 2, 3), (33, 70, 3, 3), 1, 1),  # few enough pixels for the GEMV kernel
        Sizes((2, 37, 13, 12), (300, 37, 3, 3), 1, 1),
        Sizes((1, 260, 10, 20), (270, 260, 2, 2), (1, 1), (1, 0)),  # two chunks of K
        Sizes((1, 3, 61, 75), (64, 3, 7, 7), 2, 3),
        Sizes((2, 600, 9, 8), (600, 1, 5, 5), 1, 2, 1, 600),
        # These take the sliding loop, with each count of vectors and with parts of lines.
        *(
            Sizes((2, channels, 6, width), (channels, 1, 3, 3), stride, padding, 1, channels)
            for channels, width, stride, padding in [
                *((5, 3, 1, 0), (32, 300, 1, 1), (107, 9, 2, 1), (144, 150, 2, 0), (64, 1, 1, 4)),
                (88, 12, (2, 1), (0, 2)),
            ]
        ),
    ],
    ids=lambda sizes: str(sizes.weight),
)
def test_threads_and_instruction_sets_change_no_bit(sizes, backends, set_threads):
    for signs, threads in (("us", 1), ("su", 3)):
        x, weight = operands(sizes, signs)
        expected = reference(sizes, x, weight).float()
        set_threads(threads)
        for _ in backends():
            assert torch.equal(fb.conv2d(x, weight, **sizes.keywords), expected)


def grouped_sizes(seed):
    draw = random.Random(seed)
    rank = draw.choice((1, 2, 2, 2, 3))
    groups = draw.choice((2, 3, 7, 16, 33, 70))
    channels = draw.choice((1, 1, 1, 2, 3, 4, 6, 8, 24, 32) if groups < 16 else (1, 1, 2, 4))
    filters = draw.choice((1, 1, 2, 3, 4, 8, 16, 24, 32) if groups < 33 else (1, 1, 2, 4))
    taps, dilation, stride, padding = (
        tuple(draw.choice(choices) for _ in range(rank))
        for choices in (
            (1, 2, 3, 3, 7 - rank),
            (1, 1, 1, 2, 3, 150 if rank == 1 else 1),
            (1, 1, 2, 3),
            (0, 1, 1, 4),
        )
    )
    pixels = [
        max(gap * (count - 1) + 1 - 2 * pad, 1) + draw.randrange((400, 30, 6)[rank - 1])
        for count, gap, pad in zip(taps, dilation, padding, strict=True)
    ]
    input = (draw.choice((1, 2)), groups * channels, *pixels)
    return Sizes(input, (groups * filters, channels, *taps), stride, padding, dilation, groups)


@pytest.mark.parametrize("seed", range(100))
def test_the_direct_kernel_on_random_groups(seed, backends, set_threads):
    sizes = grouped_sizes(seed)
    convolve = (fb.conv1d, fb.conv2d, fb.conv3d)[sizes.rank - 1]
    x, weight = operands(sizes, ("us", "ss", "su", "us")[seed % 4])
    if seed % 4 < 2:
        scale = 2.0 ** (torch.arange(len(weight)) % 3)
        weight = fb.from_codes(channels_last(weight.codes()), "int8:axis0", scale=scale)
    # These are small whole numbers, so that every float sum is exact.
    dtype = (torch.float32, torch.bfloat16, torch.float16)[seed % 3]
    floats = [channels_last(each.codes() % 5).to(dtype).requires_grad_() for each in (x, weight)]
    expected = reference(sizes, x, weight).float(), reference(sizes, *floats).float()
    gradient = torch.randint(-1, 2, expected[0].shape).float()
    expected_gradient = reference_gradients(sizes, *floats, gradient)[0].to(dtype)
    set_threads(1 + seed % 3)
    for _ in backends():
        assert "direct" in fb.explain(convolve, x, weight, **sizes.keywords) or is_pointwise(sizes)
        assert torch.equal(convolve(x, weight, **sizes.keywords), expected[0])
        y = convolve(floats[0], floats[1].detach(), **sizes.keywords, out_dtype=torch.float32)
        assert torch.equal(y, expected[1])
        assert torch.equal(torch.autograd.grad(y, floats[0], gradient)[0], expected_gradient)


def is_pointwise(sizes):
    return set(sizes.weight[2:]) == {1} and set(sizes.padding) == {0}


@pytest.mark.parametrize("activation", [None, "relu"])
@pytest.mark.parametrize(
    ("scheme", "zero_point"),
    [
        ("int8:axis1", None),
        ("uint8:axis1", 7),
        ("int8[-100,90]:axis1", -120),
        ("int8[-9,9]:axis1", 20),
    ],
)
def test_requantizing_gives_the_codes_of_quantize(scheme, zero_point, activation, backends):
    sizes = Sizes((1, 4, 6, 6), (64, 4, 1, 1))
    x, weight = operands(sizes)
    # Powers of two make ties.
    scale, bias = 2.0 ** (torch.arange(64) % 12), torch.randn(64).round() * 64
    scale[:2], bias[2:5] = torch.tensor([0, 0.3]), torch.tensor([math.nan, math.inf, -math.inf])
    for residual in (None, torch.randn(1, 64, 6, 6) * 300):
        options = {"residual": residual, "activation": activation}
        wide = fb.conv2d(x, weight, bias, **options)
        expected = fb.quantize(wide, scheme, scale=scale, zero_point=zero_point).codes()
        options |= {"out_scheme": scheme, "out_scale": scale, "out_zero_point": zero_point}
        for _ in backends():
            assert torch.equal(fb.conv2d(x, weight, bias, **options).codes(), expected)


@pytest.mark.parametrize("side", [1, 4])
@pytest.mark.parametrize(("scheme", "zero_point"), [("int8:axis1", None), ("uint8:axis1", 0)])
def test_requantizing_divides_correctly_beside_every_tie(side, scheme, zero_point, backends):
    """Kernels multiply by a reciprocal and correct that. The sums are zero, so each result is its
    bias: a tie times a scale, or the float next to that."""
    torch.manual_seed(0)
    filters = 64 * 900 + 47
    x = fb.from_codes(torch.zeros(1, 4, side, side, dtype=torch.uint8), "uint8", scale=2.0**-100)
    weight = fb.from_codes(torch.ones(filters, 4, 1, 1, dtype=torch.int8), "int8", scale=1.0)
    scale = (torch.rand(filters) + 1) * 2.0 ** torch.linspace(-70, 70, filters).round()
    ties = (torch.randint(-130, 258, (filters,)) + 0.5) * scale
    bias = (ties.view(torch.int32) + torch.randint(-1, 2, (filters,)).int()).view(torch.float32)
    wide = fb.conv2d(x, weight, bias)
    expected = fb.quantize(wide, scheme, scale=scale, zero_point=zero_point).codes()
    options = {"out_scheme": scheme, "out_scale": scale, "out_zero_point": zero_point}
    for _ in backends():
        assert torch.equal(fb.conv2d(x, weight, bias, **options).codes(), expected)


@pytest.mark.parametrize("zero_point", [0, 128])
@pytest.mark.parametrize("signs", ["us", "uu"])
def test_a_zero_point_that_needs_no_correction(zero_point, signs, backends):
    """It is 0 as it is, or once the codes have been flipped to the other sign."""
    for sizes in (
        Sizes((1, 21, 7, 7), (200, 21, 3, 3), 1, 1),
        Sizes((1, 5, 20, 9), (70, 5, 3, 3), 1, 1),
    ):
        x, weight = operands(sizes, signs)
        x = fb.from_codes(x.codes(), "uint8", scale=1.0, zero_point=zero_point)
        expected = reference(sizes, x, weight).float()
        for _ in backends():
            assert torch.equal(fb.conv2d(x, weight, **sizes.keywords), expected)


def test_every_row_of_the_benchmark_checks_out(monkeypatch):
    """A row raises if our result is wrong. Those for a GPU run on the CPU here."""
    monkeypatch.setattr(harness, "COLD_BYTES", 1)
    monkeypatch.setattr(
        harness, "time_sides", lambda sides, *_: [side.call(0).dim() for side in sides]
    )
    layer = bench.Layer(9, 16, 8, 3, 2)
    rows = [bench.forward_row(layer, 2, element, "cpu") for element in ("int8", "e4m3")]
    rows += [bench.gradient_row(layer, 2, each, "cpu") for each in list(fb.conv.Operator)[1:]]
    if torch.backends.mkldnn.is_available():
        rows += [bench.cpu_row(each, 2) for each in (layer, layer._replace(groups=4))]
    assert {row.ratio for row in rows} == {1}
    assert len(set(bench.RESNET50)) == 23
