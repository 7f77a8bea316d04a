"""conv1d, conv2d and conv3d against torch in float64."""

import pytest
import torch
import torch.nn.functional as F

import fewbits as fb
from conv.convolutions import Sizes, channels_last, random_sizes, reference, reference_gradients
from fewbits._tensor.reordering import in_order
from gemm.products import ACTIVATIONS, assert_exact, exact, random, wide

BF16, F16, F32, F64 = torch.bfloat16, torch.float16, torch.float32, torch.float64
OURS = {1: fb.conv1d, 2: fb.conv2d, 3: fb.conv3d}
USUAL = Sizes((2, 32, 9, 7), (24, 32, 3, 3), 1, 1)
GROUPED = Sizes((2, 32, 9, 7), (24, 16, 3, 2), (2, 1), (1, 2), (1, 2), 2)
DEPTHWISE = Sizes((2, 40, 9, 7), (40, 1, 3, 3), 2, 1, 1, 40)
POINTWISE = Sizes((2, 32, 5, 3), (24, 32, 1, 1))


def convolve(sizes, x, weight, bias=None, **options):
    return OURS[sizes.rank](x, weight, bias, **sizes.keywords, **options)


def codes(scheme, shape, device, seed):
    """The whole range of a type, under a zero point from anywhere in it."""
    rng = torch.Generator().manual_seed(seed)
    low, high = (0, 256) if scheme.startswith("u") else (-128, 128)
    count = shape[int(scheme[scheme.index("axis") + 4])] if "axis" in scheme else 1
    zero_point = torch.randint(low, high, (count,), generator=rng).to(device)
    return fb.from_codes(
        torch.randint(low, high, shape, generator=rng).to(device),
        scheme,
        scale=1.0,
        zero_point=zero_point if "zp" in scheme else None,
    )


@pytest.mark.parametrize("seed", range(48))
def test_integer_sums_are_exact(seed, backends):
    sizes = random_sizes(seed)
    schemes = ("int8", "uint8:zp", "int8:zp", "uint8:axis0:zp")[seed % 4]
    schemes = schemes, ("int8:axis0", "uint8:axis0:zp", "int8")[seed % 3]
    expected = None
    for device in backends():
        x, weight = (codes(*each, device, seed) for each in zip(schemes, sizes, strict=False))
        expected = reference(sizes, x, weight) if expected is None else expected
        x = channels_last(x) if seed % 5 else x
        assert_exact(convolve(sizes, x, weight).cpu(), expected.float())


@pytest.mark.parametrize("seed", range(100, 124))
def test_all_three_operators_on_floats(seed, device):
    sizes, dtype = random_sizes(seed), (F32, BF16, F16, F64)[seed % 4]
    x, weight = (exact(dtype, shape, device, seed).requires_grad_() for shape in sizes[:2])
    y = convolve(sizes, x, weight)
    assert_exact(y.cpu(), reference(sizes, x, weight))
    gradient = exact(dtype, y.shape, device)
    found = torch.autograd.grad(y, (x, weight), gradient)
    for own, expected in zip(found, reference_gradients(sizes, x, weight, gradient), strict=True):
        assert_exact(own.cpu(), expected)


@pytest.mark.parametrize(
    "kinds",
    [
        ("uint8:axis0:zp", "int8:axis0:zp"),
        ("int8:axis1:zp", "int8"),
        ("int8", "int8:16:along1"),
        ("int8:row:along1", "int8:row"),
        ("uint4:zp", "int4:axis0"),
        ("int12:zp", "int16"),
        ("e4m3:tensor", "e5m2:axis0"),
        ("mxfp4:along1", "mxfp8:along1"),
        ("nvfp4", "e4m3:2x2"),
        ("hif8", "e3m2"),
        (F32, "int4:16:along1:zp"),
        (BF16, "int8:axis0"),
        ("uint8:zp", F16),
        (torch.float8_e4m3fnuz, torch.float8_e4m3fn),
    ],
    ids=str,
)
def test_any_mix_of_formats(kinds, device):
    for sizes in (USUAL, GROUPED, DEPTHWISE, POINTWISE):
        x, weight = (exact(*each, device) for each in zip(kinds, sizes, strict=False))
        expected = reference(sizes, x, weight)
        assert_exact(convolve(sizes, x, weight, out_dtype=F32).cpu(), expected)
        if "2x2" not in str(kinds):
            y = convolve(sizes, channels_last(x), channels_last(weight), out_dtype=F32)
            assert_exact(y.cpu(), expected)


@pytest.mark.parametrize("scheme", ["nf4:tensor", "e8m0", "int8:zp", "fixed32.20"])
def test_padding_is_the_real_zero(scheme, device):
    """No code stands for zero in these, or not code 0."""
    given = {"scale": 0.5, "zero_point": 0.25} if "zp" in scheme else {}
    x = fb.quantize(torch.full((1, 2, 1, 1), 2.0, dtype=F64, device=device), scheme, **given)
    y = fb.conv2d(x, torch.ones(1, 2, 1, 1, device=device), padding=1)
    expected = torch.zeros(1, 1, 3, 3)
    expected[0, 0, 1, 1] = x.dequantize().sum()
    assert_exact(y.cpu(), expected)


@pytest.mark.parametrize("sizes", [USUAL, GROUPED, DEPTHWISE, POINTWISE], ids=lambda each: each[1])
def test_the_epilogue(sizes, device):
    x, weight = exact("uint8:zp", sizes.input, device), exact("int8:axis0", sizes.weight, device)
    bias = exact(F32, sizes.weight[:1], device)
    plain = reference(sizes, x, weight, bias).to(device)
    n, k, p, q = plain.shape
    residuals = [
        *(
            exact(F32, shape, device)
            for shape in (plain.shape, (k, 1, 1), (n, k, 1, 1), (p, 1), ())
        ),
        *(exact(kind, plain.shape, device) for kind in ("int8:zp", "mxfp4", "int4:axis1")),
        exact("int8", (k, p, q), device),
        channels_last(exact("int8", plain.shape, device)),
    ]
    for residual in residuals:
        y = convolve(sizes, x, weight, bias, residual=residual, activation="relu6")
        assert_exact(y, ACTIVATIONS["relu6"](plain + wide(residual)))
    for scheme, given in (
        ("int8", {"scale": 0.7}),
        ("uint8", {"scale": torch.tensor(0.9), "zero_point": 100}),
        ("int4:axis1", {"scale": torch.linspace(1, 9, k, device=device)}),
        ("int8:axis0", {"scale": torch.linspace(1, 2, n, device=device)}),
        ("e4m3", {}),
        ("int8:zp", {}),
        ("mxfp4:along1", {}),
        ("e4m3:2x2", {}),
    ):
        keywords = {f"out_{name}": value for name, value in given.items()}
        expected = fb.quantize(plain.float(), scheme, **given)
        for each in (x, channels_last(x)):
            y = convolve(sizes, each, weight, bias, out_scheme=scheme, **keywords)
            assert y.scheme == expected.scheme
            assert torch.equal(y.dequantize(), expected.dequantize())


def test_results_do_not_share_a_scale():
    x, weight = exact("int8", USUAL.input, "cpu"), exact("int8", USUAL.weight, "cpu")
    convolve(USUAL, x, weight, out_scheme="int8", out_scale=0.5).scale.fill_(7)
    assert convolve(USUAL, x, weight, out_scheme="int8", out_scale=0.5).scale.item() == 0.5


@pytest.mark.parametrize("last", [(False, False), (True, False), (False, True)], ids=str)
def test_the_memory_format_is_torchs(last, device):
    plain = [random(F32, shape, device) for shape in USUAL[:2]]
    plain = [channels_last(x) if is_last else x for x, is_last in zip(plain, last, strict=True)]
    expected = F.conv2d(*plain).stride()
    assert fb.conv2d(*plain).stride() == expected
    quantized = [fb.quantize(each, "int8") for each in plain]
    assert fb.conv2d(*quantized, out_scheme="int8", out_scale=1.0).stride() == expected


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize(
    "sizes",
    [
        Sizes((2, 4, 9, 8), (3, 4, 4, 3), 1, "same", (3, 2)),
        Sizes((2, 4, 9), (3, 4, 2), [1], "valid"),
        Sizes((4, 5, 6, 7), (6, 2, 2, 2, 2), (1,), "same", 1, 2),
        Sizes((4, 5, 6), (3, 4, 1, 1), 2),
        Sizes((0, 4, 5, 6), (3, 4, 3, 3)),
        Sizes((2, 4, 1, 1), (3, 4, 1, 1), 3),
    ],
    ids=str,
)
def test_torchs_functions_reach_the_kernels(sizes, device):
    x, weight = exact("int8:zp", sizes.input, device), exact("int8:axis0", sizes.weight, device)
    bias = exact(F32, (2 * sizes.weight[0],), device)[::2]
    function, expected = getattr(F, f"conv{sizes.rank}d"), reference(sizes, x, weight, bias)
    assert_exact(function(x, weight, bias, **sizes.keywords).cpu(), expected)
    with torch.inference_mode():
        assert_exact(function(x.dequantize(), weight, bias, *sizes[2:]).cpu(), expected)


def test_views_and_empty_sums(device):
    whole, weight = exact(F32, (2, 8, 9, 12), device), exact(F32, (6, 4, 3, 6), device)[..., ::2]
    sizes = Sizes(None, weight.shape, 1, 1)
    for x in (
        whole[:, ::2, 1:, ::3],
        channels_last(whole)[:, 2:6, ::2, 1:],
        whole[:1, :4, :1].expand(3, 4, 5, 12),
        channels_last(whole)[:1, :4, :1].expand(3, 4, 5, 12),
    ):
        assert_exact(convolve(sizes, x, weight).cpu(), reference(sizes, x, weight))
    bias = exact(F32, (6,), device)
    y = fb.conv2d(whole[:, :0], weight[:, :0], bias)
    assert torch.equal(y, bias[:, None, None].expand(2, 6, 7, 10))
    weight = weight.clone().requires_grad_()
    fb.conv2d(whole[:0, :4], weight).sum().backward()
    assert torch.equal(weight.grad, torch.zeros_like(weight))


@pytest.mark.parametrize("kind", [F32, F64, "int8:zp"], ids=str)
def test_an_accumulator_takes_taps_and_then_channels(kind, device):
    accumulator = fb.Accumulator("e5m2")
    for sizes in (USUAL, DEPTHWISE):
        x, weight = random(kind, sizes.input, device), random(F32, sizes.weight, device)
        y = convolve(sizes, x, weight, accumulator=accumulator)
        columns = F.unfold(x.dequantize() if kind == "int8:zp" else x, 3, 1, 1, sizes.stride)
        columns = columns.unflatten(1, (sizes.groups, -1, 9)).permute(0, 1, 4, 3, 2).flatten(3)
        filters = (
            weight.unflatten(0, (sizes.groups, -1)).flatten(3).permute(0, 3, 2, 1).flatten(1, 2)
        )
        expected = fb.matmul(columns, filters, accumulator=accumulator)
        assert torch.equal(y, expected.mT.reshape(y.shape))
        assert not torch.equal(y, convolve(sizes, x, weight))


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        ({"stride": -1}, ValueError, "stride is -1"),
        ({"stride": (1, 0)}, ValueError, "stride is 0"),
        ({"stride": 1.0}, TypeError, "stride must be an integer"),
        ({"stride": (1, 1, 1)}, ValueError, "stride is .* one integer or 2"),
        ({"dilation": 0}, ValueError, "dilation is 0"),
        ({"dilation": 4}, ValueError, "output is empty: on axis 2"),
        ({"padding": -1}, ValueError, "padding is -1"),
        ({"padding": "full"}, ValueError, "padding is 'full'"),
        ({"padding": "same", "stride": 2}, ValueError, "needs a stride of 1"),
        ({"padding": 2**30}, ValueError, "limit"),
        ({"padding": 2**20}, ValueError, "limit"),
        ({"groups": 0}, ValueError, "groups is 0"),
        ({"groups": 3}, ValueError, "does not divide the 4 channels"),
        ({"groups": 4}, ValueError, "does not divide the 6 filters"),
        ({"groups": 2}, ValueError, "input has 4 channels"),
        ({"input": torch.ones(4, 5)}, ValueError, "3 or 4 axes"),
        ({"input": torch.ones(1, 4, 0, 5), "padding": 2}, ValueError, "no pixels"),
        ({"input": torch.ones(1, 4, 5, 5, dtype=torch.int8)}, TypeError, "input holds s8"),
        ({"input": torch.ones(1, 4, 5, 5).to_sparse()}, TypeError, "sparse"),
        ({"weight": [1]}, TypeError, "weight is a list"),
        ({"weight": torch.ones(6, 4, 3)}, ValueError, "weight has the shape"),
        ({"bias": torch.ones(5)}, ValueError, "bias has the shape"),
        ({"bias": 1.0}, TypeError, "bias is a float"),
        ({"residual": torch.ones(2, 6, 3, 3)}, ValueError, "residual has shape"),
        ({"activation": "swish"}, ValueError, "activation is 'swish'"),
        ({"out_scale": 1.0}, ValueError, "need an out_scheme"),
        ({"out_scheme": "int8", "out_scale": -1.0}, ValueError, "out_scale is -1, but must be"),
        ({"out_dtype": torch.int8}, TypeError, "out_dtype"),
    ],
    ids=lambda value: ",".join(value) if isinstance(value, dict) else "",
)
def test_what_cannot_be_is_refused_by_name(change, error, words):
    arguments = {"input": torch.ones(1, 4, 5, 5), "weight": torch.ones(6, 4, 3, 3)}
    fb.conv2d(**arguments, stride=1)
    with pytest.raises(error, match=f"conv2d: .*{words}"):
        fb.conv2d(**arguments | change)


def test_explain():
    x, weight = random("uint8:zp", USUAL.input, "cpu"), random("int8:axis0", USUAL.weight, "cpu")
    text = fb.explain(fb.conv2d, x, weight, padding=1, out_scheme="int8")
    assert "int8 panels" in text and "M = 126, N = 24 and K = 288" in text
    for words in ("input is copied", "weight is copied", "result is copied", "second pass"):
        assert words in text
    text = fb.explain(fb.conv2d, channels_last(x), channels_last(weight), None, 2)
    assert "copied" not in text
    text = fb.explain(fb.conv2d, x, weight, accumulator=fb.Accumulator("e5m2"))
    assert "input is converted to float32" in text
    x, weight = (random("int8", shape, "cpu") for shape in DEPTHWISE[:2])
    text = fb.explain(fb.conv2d, x, weight, groups=40)
    assert "direct" in text


@pytest.mark.parametrize("dtype", [torch.uint8, BF16, F32, F64], ids=str)
def test_changing_the_memory_format_keeps_every_element(dtype):
    shapes = [
        (2, 3, 20, 9),
        (3, 37, 3, 3),
        (1, 16, 5),
        (2, 70, 33, 65),
        (1, 300, 257),
        (40, 17, 1, 2),
    ]
    for shape in shapes:
        x = torch.randint(256, shape, generator=torch.Generator().manual_seed(0)).to(dtype)
        first, last = tuple(range(x.dim())), (0, *range(2, x.dim()), 1)
        for source in (x, channels_last(x), x[:, 1:], x[..., 1:], x[:1].expand(shape)):
            for order in (first, last, (*first[1:], 0)):
                copy = in_order(source, order)
                assert torch.equal(copy, source)
                assert copy.permute(order).is_contiguous()
