"""Transposed convolutions, uneven padding and int32 biases, against float64 torch."""

import random

import pytest
import torch
import torch.nn.functional as F

import fewbits as fb
from gemm.products import assert_exact, exact, wide

F32, F64 = torch.float32, torch.float64


def both(rank):
    return (getattr(each, f"conv_transpose{rank}d") for each in (fb, F))


def random_case(seed):
    rng = random.Random(seed)
    rank, groups = 1 + seed % 3, rng.choice([1, 1, 2])

    def each(*values):
        return tuple(rng.choice(values) for _ in range(rank))

    stride, dilation = each(1, 2, 2, 3), each(1, 1, 2, 3)
    extra = tuple(rng.randrange(max(pair)) for pair in zip(stride, dilation, strict=True))
    x = (rng.choice([1, 2]), groups * rng.choice([1, 3, 16]), *each(3, 4, 5))
    w = (x[1], rng.choice([1, 5, 8]), *each(1, 2, 3, 4))
    return x, w, (stride, each(0, 1), extra, groups, dilation)


@pytest.mark.parametrize("seed", range(24))
def test_any_geometry(device, seed):
    x_shape, w_shape, steps = random_case(seed)
    kinds = [("uint8:zp", "int8:axis1"), (F32, "int4:axis1"), ("e4m3:tensor", "e4m3:axis1")]
    x_kind, w_kind = kinds[seed // 3 % 3]
    x, w = exact(x_kind, x_shape, device), exact(w_kind, w_shape, device, 1)
    bias = exact(F32, (w_shape[1] * steps[3],), device)
    ours, torchs = both(len(x_shape) - 2)
    expected = torchs(wide(x), wide(w), wide(bias), *steps)
    assert_exact(ours(x, w, bias, *steps, activation="relu"), expected.relu())
    assert_exact(torchs(x, w, bias, *steps), expected)
    assert_exact(ours(x[0], w, bias, *steps), expected[0])


@pytest.mark.parametrize("seed", range(9))
def test_gradients_of_the_first_two_orders(device, seed):
    x_shape, w_shape, steps = random_case(seed)
    shapes = (x_shape, w_shape, (w_shape[1] * steps[3],))
    found = []
    for function in both(len(x_shape) - 2):
        leaves = [exact(F64, shape, device).requires_grad_() for shape in shapes]
        y = function(*leaves, *steps)
        first = torch.autograd.grad(y.square().sum(), leaves, create_graph=True)
        found.append([*first, *torch.autograd.grad(sum(x.square().sum() for x in first), leaves)])
    torch.testing.assert_close(*found, rtol=1e-12, atol=0)


def test_a_compiled_one_takes_new_sizes_and_keeps_the_memory_format(device):
    w = exact("int8:axis1", (8, 4, 3, 3), device)

    def upsample(x):
        return F.conv_transpose2d(x, w, stride=2, padding=1, output_padding=1)

    compiled = torch.compile(upsample, fullgraph=True, backend="aot_eager", dynamic=True)
    for side, layout in ((5, torch.contiguous_format), (7, torch.channels_last)):
        x = exact(F32, (2, 8, side, side), device).contiguous(memory_format=layout)
        assert_exact(y := compiled(x), F.conv_transpose2d(wide(x), wide(w), None, 2, 1, 1))
        assert y.is_contiguous(memory_format=layout)


@pytest.mark.parametrize("padding", [((0, 1), (2, 0)), [[1, 0], 2], ((3, 1),)], ids=str)
def test_uneven_padding(device, padding):
    x, w = (
        exact(F32, (2, 8, 6, 7), device).requires_grad_(),
        exact("int8:axis0", (4, 8, 3, 3), device),
    )
    pairs = [(each, each) if isinstance(each, int) else each for each in padding] * 2
    sides = (*pairs[1], *pairs[0])
    y, expected = (
        fb.conv2d(x, w, None, 2, padding),
        F.conv2d(F.pad(x.double(), sides), wide(w), None, 2),
    )
    assert_exact(y, expected)
    assert_exact(*(torch.autograd.grad(each.square().sum(), x)[0] for each in (y, expected)))
    whole = F.conv_transpose2d(expected, wide(w), stride=2)
    found = fb.conv_transpose2d(y, w, stride=2, padding=padding)
    assert_exact(found, F.pad(whole, [-side for side in sides]))


def test_an_int32_bias_counts_in_the_units_of_the_sums(device):
    x, bias = exact("uint8:zp", (2, 8, 5, 5), device), exact(torch.int32, (4,), device) * 1001
    w = exact("int8:axis0", (4, 8, 3, 3), device, 1)
    expected = F.conv2d(wide(x), wide(w), (bias * x.scale.item() * w.scale.flatten()).double())
    assert_exact(fb.conv2d(x, w, bias), expected)
    given = {"in_scheme": "uint8:zp", "in_scale": x.scale, "in_zero_point": x.zero_point}
    assert_exact(fb.conv2d(x.dequantize(), w, bias, **given), expected)
    w = exact("int8:axis1", (8, 2, 3, 3), device, 1)
    units = (x.scale.item() * w.scale.flatten()).repeat(2)
    expected = F.conv_transpose2d(wide(x), wide(w), (bias * units).double(), groups=2)
    assert_exact(fb.conv_transpose2d(x, w, bias, groups=2), expected)


X, W = torch.ones(1, 4, 3, 3), torch.ones(4, 2, 1, 1)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: fb.conv_transpose2d(X, W[:3]), ValueError, "input has 4 channels"),
        (lambda: fb.conv_transpose2d(X, W, groups=3), ValueError, "multiple of groups"),
        (lambda: fb.conv_transpose2d(X, W, padding=2), ValueError, "the output is empty"),
        (lambda: fb.conv_transpose2d(X, W, padding="same"), TypeError, "padding"),
        (lambda: fb.conv_transpose2d(X, W, None, 2, 0, 2), ValueError, "output_padding is"),
        (lambda: fb.conv_transpose2d(X, W, torch.ones(4)), ValueError, "bias has the shape"),
        (lambda: fb.conv_transpose2d(X, W, torch.ones(2).int()), TypeError, "bias is int32"),
        (lambda: fb.conv2d(X, X, torch.ones(1).long()), TypeError, r"torch.int64.*bias.int\(\)"),
        (lambda: fb.conv2d(X, X, padding=((1, 2, 3), 0)), ValueError, "before, after"),
        (lambda: fb.conv2d(X, X, padding=(1, 1, 0, 0)), ValueError, "pair"),
        (lambda: fb.conv2d(X, X, padding=((0, -1), 0)), ValueError, "padding"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_a_depthwise_one_takes_an_int32_bias_with_the_scales_of_its_input_channels(device):
    x, w = exact("int8", (2, 4, 5), device), exact("int8:axis0", (4, 2, 3), device)
    bias = torch.arange(8, dtype=torch.int32, device=device)
    floats = bias.double() * x.scale.item() * w.scale.flatten().repeat_interleave(2)
    expected = F.conv_transpose1d(wide(x), wide(w), floats, groups=4)
    assert_exact(fb.conv_transpose1d(x, w, bias, groups=4), expected)


def test_a_grouped_weight_that_lies_as_the_kernels_want_is_not_said_to_be_copied():
    x = fb.quantize(torch.randn(2, 5, 5, 8).movedim(-1, 1), "int8")
    w = torch.randn(8, 4, 3, 3)
    for weight, is_copied in ((w, True), (w.movedim(0, -1).contiguous().movedim(-1, 0), False)):
        for each in (weight, fb.quantize(weight, "int8")):
            found = fb.explain(fb.conv_transpose2d, x, each, groups=2)
            assert ("weight is copied" in str(found)) == is_copied
