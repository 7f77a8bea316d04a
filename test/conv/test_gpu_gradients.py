"""On a GPU, strided data gradients skip their zeros, and weight gradients take tensor cores."""

import random

import pytest
import torch

import fewbits as fb
from conv.convolutions import Sizes, channels_last, reference, reference_gradients
from conv.test_gpu_kernels import family, hopper  # noqa: F401
from fewbits.gemm._gpu import pieces
from gemm.products import assert_exact, exact

BF16, F32 = torch.bfloat16, torch.float32


def check_gradient(operator, kinds, sizes, device, **choices):
    """Returns what the plan's kernel says of itself."""
    which = int(operator == "wgrad")
    leaves = [torch.zeros(shape) for shape in sizes[:2]]
    gradient = channels_last(exact(kinds[0], reference(sizes, *leaves).shape, device, 3))
    leaves[1 - which] = other = channels_last(exact(kinds[1], sizes[1 - which], device, 2))
    plan = fb.conv.Conv(*kinds, F32, operator=getattr(fb.conv.Operator, operator), **choices)
    keywords = {**sizes.keywords, "shape": sizes[which]}
    expected = reference_gradients(sizes, *leaves, gradient)[which]
    assert_exact(plan(gradient, other, **keywords).cpu(), expected)
    return plan.kernel(gradient, other, **keywords)


def is_phased(kernel):
    return "kPhased = true" in kernel.source


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kinds", "sizes"),
    [
        ((BF16, BF16), Sizes((2, 24, 9, 8), (64, 24, 3, 3), 2, 1)),
        ((BF16, BF16), Sizes((3, 16, 7, 6), (32, 16, 1, 1), 2)),
        (("int8", "int8:axis1"), Sizes((2, 16, 8, 11), (128, 16, 2, 4), (2, 3), (0, 1), (2, 1))),
        (("uint8:zp", "int8:axis1"), Sizes((2, 8, 41), (32, 8, 5), 4, 3, 2)),
        ((BF16, "int4:axis1"), Sizes((1, 16, 4, 5, 3), (512, 8, 2, 3, 1), (2, 2, 1), 1, 1, 2)),
    ],
    ids=["filter in place", "phases without taps", "dilated", "zero point", "decoded groups"],
)
def test_a_strided_data_gradient_goes_by_phases(kinds, sizes, family, gpu):  # noqa: F811
    kernel = check_gradient("dgrad", kinds, sizes, gpu)
    assert family in kernel.choices["family"]
    assert is_phased(kernel)


def test_a_tap_that_does_not_fill_a_step_is_not_phased(gpu):
    sizes = Sizes((2, 16, 9, 8), (24, 16, 3, 3), 2, 1)
    assert not is_phased(check_gradient("dgrad", (BF16, BF16), sizes, gpu))


def test_a_phased_result_is_requantized(family, gpu):  # noqa: F811
    x, w = exact("int8", (2, 64, 5, 7), gpu), exact("int8:axis1", (64, 48, 2, 2), gpu, 1)
    bias, given = exact(F32, (48,), gpu), {"out_scheme": "uint8", "out_scale": 2.0}
    y = fb.conv_transpose2d(x, w, bias, 2, activation="relu", **given)
    sums = torch.conv_transpose2d(*(t.dequantize(F32).cpu() for t in (x, w)), bias.cpu(), 2)
    assert torch.equal(y.codes().cpu(), (sums / 2).round().clamp(0, 255).byte())


@pytest.mark.parametrize(
    ("kinds", "sizes"),
    [
        (("int8", "int8"), Sizes((2, 32, 9, 8), (48, 32, 3, 3), (2, 1), 1)),
        (("int8:axis1", "uint8:zp"), Sizes((2, 16, 23), (16, 16, 3), 1, 2, 2)),
        (("e5m2:tensor", "e4m3:tensor"), Sizes((3, 80, 7, 7), (32, 80, 1, 1))),
        (("int8", "int8"), Sizes((2, 3, 12, 9), (16, 3, 5, 5), 2, 2)),
        ((BF16, BF16), Sizes((2, 48, 6, 7), (32, 24, 3, 2), 1, 1, 1, 2)),
    ],
    ids=["int8", "zero point", "fp8 pointwise", "first layer", "bfloat16 groups"],
)
def test_mma_sync_reads_a_weight_gradients_operands_where_they_lie(kinds, sizes, gpu):
    kernel = check_gradient("wgrad", kinds, sizes, gpu, family="mma.sync")
    assert "kAcrossK = true" in kernel.source
    assert "copied" not in str(kernel)


def test_an_8_bit_weight_gradient_takes_tensor_cores_by_default(gpu):
    sizes = Sizes((4, 16, 24, 24), (16, 16, 3, 3), 1, 1)
    assert check_gradient("wgrad", ("int8", "int8"), sizes, gpu).choices["family"] == "mma.sync"


@pytest.mark.parametrize("kind", ["int8", "e4m3:tensor"])
def test_wgmma_has_the_patches_of_8_bits_written_out(kind, hopper):  # noqa: F811
    sizes = Sizes((3, 32, 9, 8), (40, 16, 3, 2), (2, 1), 1, (1, 2), 2)
    assert "writes out the patches of b" in str(
        check_gradient("wgrad", (kind, kind), sizes, hopper)
    )


def test_patches_are_written_out_in_pieces(hopper, monkeypatch):  # noqa: F811
    monkeypatch.setattr(pieces, "SCRATCH_BYTES", 150_000)
    sizes = Sizes((5, 48, 13, 12), (32, 48, 3, 3), 1, 1)
    assert "holds pieces" in str(check_gradient("wgrad", ("int8", "int8"), sizes, hopper))


@pytest.mark.parametrize("seed", range(40))
def test_random_gradients(seed, cuda):
    draw = random.Random(seed)
    rank, groups = draw.choice((1, 2, 2, 3)), draw.choice((1, 1, 1, 2))

    def each(*values):
        return tuple(draw.choice(values) for _ in range(rank))

    channels, filters = draw.choice((3, 16, 40, 144)), draw.choice((32, 64, 96, 256))
    input = (draw.choice((1, 5)), groups * channels, *each(7, 8, 13 if rank > 1 else 500))
    weight = (groups * filters, channels, *each(1, 2, 3, 4))
    sizes = Sizes(input, weight, each(1, 2, 2, 3), each(0, 1, 2), each(1, 1, 2), groups)
    kinds = [(BF16, BF16), ("int8", "int8"), ("uint8:zp", "int8"), ("e4m3:tensor", "e4m3:tensor")]
    for operator in ("dgrad", "wgrad"):
        check_gradient(operator, kinds[seed % 4], sizes, cuda, arch=draw.choice((None, None, 89)))
