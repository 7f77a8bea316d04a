"""The GPU's kernels gather patches correctly. The data has exact sums, so results are equal."""

import ast
import re

import pytest
import torch
import torch.nn.functional as F

import fewbits as fb
from conv.convolutions import Sizes, random_sizes, reference, reference_gradients
from fewbits._runtime.compiler import compile_kernel, target_of
from fewbits.gemm._gpu import choice
from gemm.products import assert_exact, exact

BF16, F32 = torch.bfloat16, torch.float32
CONVOLUTIONS = {1: fb.conv1d, 2: fb.conv2d, 3: fb.conv3d}
ZEROS = ("uint8:zp", "int8:axis0")
PLAIN = Sizes((2, 48, 11, 13), (40, 48, 3, 3), (2, 1), 1, (1, 2))
FIRST_LAYER = Sizes((2, 3, 19, 17), (24, 3, 7, 7), 2, 3)


@pytest.fixture(params=["wgmma", "mma.sync"])
def family(request, gpu, monkeypatch):
    if request.param == "mma.sync":
        others = tuple(each for each in choice.FAMILIES if "wgmma" not in each.name)
        monkeypatch.setattr(choice, "FAMILIES", others)
    else:
        skip_unless_hopper(gpu)
    return request.param


@pytest.fixture
def hopper(gpu):
    skip_unless_hopper(gpu)
    return gpu


def skip_unless_hopper(device):
    if device == "cuda" and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("the kernel is Hopper's")


def check_forward(kinds, sizes, device):
    """Returns what explain() says."""
    x, weight = exact(kinds[0], sizes.input, device), exact(kinds[1], sizes.weight, device, 1)
    bias = exact(F32, sizes.weight[:1], device)
    convolve, keywords = CONVOLUTIONS[sizes.rank], {**sizes.keywords, "out_dtype": F32}
    assert_exact(convolve(x, weight, bias, **keywords).cpu(), reference(sizes, x, weight, bias))
    notes = fb.explain(convolve, x, weight, bias, **keywords)
    assert "copy every patch" not in notes
    return notes


def check_gradients(sizes, device):
    x, weight = (exact(BF16, shape, device, 2).requires_grad_() for shape in sizes[:2])
    y = CONVOLUTIONS[sizes.rank](x, weight, **sizes.keywords)
    gradient = exact(BF16, y.shape, device, 3)
    found = torch.autograd.grad(y, (x, weight), gradient)
    for ours, theirs in zip(found, reference_gradients(sizes, x, weight, gradient), strict=True):
        assert_exact(ours.cpu(), theirs)


@pytest.mark.parametrize(
    ("kinds", "sizes"),
    [
        (ZEROS, PLAIN),
        (ZEROS, FIRST_LAYER),
        ((BF16, "int4:axis0"), Sizes((1, 32, 4, 5, 6), (24, 16, 2, 3, 1), padding=1, groups=2)),
        pytest.param(("f16:tensor", "f16:axis0"), PLAIN, marks=pytest.mark.slow),
    ],
    ids=["vectors", "elements", "decoded", "scaled float16"],
)
def test_forward_on_tensor_cores(kinds, sizes, family, gpu):
    assert f"{family} kernel" in check_forward(kinds, sizes, gpu).splitlines()[0]


@pytest.mark.parametrize(
    ("kinds", "sizes"),
    [
        (("int8", "int8:axis0"), Sizes((3, 256, 9, 7), (40, 256, 3, 2), (2, 3), (1, 2), (1, 2))),
        (("int8", "uint8:axis0:zp"), Sizes((2, 128, 70), (24, 128, 3), 1, 16, 15)),
        ((BF16, BF16), Sizes((2, 64, 4, 5, 6), (24, 64, 2, 3, 1), (1, 2, 1), (0, 1, 2))),
        ((BF16, "int4:axis0"), Sizes((2, 64, 5, 6), (24, 64, 3, 1), padding=1)),
    ],
    ids=["strided", "widest", "volume", "decoded"],
)
def test_tma_gathers(kinds, sizes, hopper):
    assert "TMA gathers" in check_forward(kinds, sizes, hopper)


@pytest.mark.parametrize(
    ("kind", "steps"),
    [("uint8:zp", (1, 1, 1)), ("int8", (9, 1, 1)), ("int8", (1, 17, 1)), ("int8", (1, 16, 16))],
    ids=["zero point", "stride", "padding", "dilation"],
)
def test_gather_warps_take_what_tma_cannot(kind, steps, hopper):
    notes = check_forward((kind, "int8"), Sizes((1, 128, 40), (16, 128, 3), *steps), hopper)
    assert notes.startswith("wgmma") and "TMA gathers" not in notes


def test_tma_gathers_for_both_gradients(hopper):
    check_gradients(Sizes((3, 64, 6, 7), (64, 64, 3, 2), 1, (1, 0), (1, 2)), hopper)


@pytest.mark.parametrize("cluster", [(2, 1), (1, 2)], ids=str)
def test_a_cluster_shares_patches(cluster, hopper):
    sizes = Sizes((3, 64, 6, 7), (80, 64, 2, 2), 1, 1)
    x, weight = exact(BF16, sizes.input, hopper), exact(BF16, sizes.weight, hopper, 1)
    plan = fb.conv.Conv(BF16, BF16, F32, tile=(128, 64, 64), cluster=cluster)
    assert_exact(plan(x, weight, padding=1).cpu(), reference(sizes, x, weight))


@pytest.mark.parametrize(("scheme", "zero_point"), [("int8", None), ("e4m3", None), ("uint8", 7)])
def test_a_given_scale_is_stored_with_the_result(scheme, zero_point, gpu):
    x, weight = exact("int8", PLAIN.input, gpu), exact("int8:axis0", PLAIN.weight, gpu, 1)
    given = {"out_scheme": scheme, "out_scale": 37.5, "out_zero_point": zero_point}
    y = fb.conv2d(x, weight, **PLAIN.keywords, **given)
    expected = reference(PLAIN, x, weight).float()
    expected = fb.quantize(expected, scheme, scale=37.5, zero_point=zero_point)
    assert y.scale.item() == 37.5
    assert zero_point is None or y.zero_point.item() == zero_point
    assert torch.equal(y.dequantize(F32).cpu(), expected.dequantize(F32))


@pytest.mark.parametrize("kind", ["int8", "uint8:zp", "uint4:zp"])
def test_a_tile_that_no_kernel_can_gather_is_refused(kind, hopper):
    x, weight = exact(kind, PLAIN.input, hopper), exact("int8", PLAIN.weight, hopper, 1)
    plan = fb.conv.Conv(kind, "int8", F32, tile=(128, 256, 128))
    reason = plan.can_implement(x, weight, **PLAIN.keywords).reason
    tile = re.fullmatch(r"Conv: .* cannot take tile=.*; tile=GemmCoord(.*) works", reason)[1]
    plan = fb.conv.Conv(kind, "int8", F32, tile=ast.literal_eval(tile))
    assert_exact(plan(x, weight, **PLAIN.keywords).cpu(), reference(PLAIN, x, weight))


def test_other_formats_reach_tensor_cores_through_bfloat16(gpu):
    notes = check_forward(("hif8:tensor", "hif8:axis0"), PLAIN, gpu)
    assert notes.startswith("decoding") and "converted to bfloat16" in notes


@pytest.mark.parametrize("format", [torch.contiguous_format, torch.channels_last], ids=str)
def test_a_calibrated_layer_with_a_zero_point_reaches_tensor_cores(format, gpu):
    layer, x = torch.nn.Conv2d(16, 8, 3, padding=1).to(gpu), torch.randn(3, 16, 5, 5, device=gpu)
    x = x.contiguous(memory_format=format)
    fb.nn.convert(layer.requires_grad_(False), "int8:row", "uint8:zp")
    fb.nn.calibrate(layer, [x + 1])
    static = layer.input_quantizer.static
    given = {"in_scheme": "uint8:axis0:zp", **{f"in_{name}": x for name, x in static.items()}}
    assert "general" not in fb.explain(fb.conv2d, x, layer.weight, padding=1, **given)
    rounded = fb.fake_quantize(x, "uint8:zp", **static)
    expected = F.conv2d(rounded, layer.weight.dequantize(), layer.bias, padding=1)
    x[0, 0, 0, 0], expected[0] = torch.nan, torch.nan
    torch.testing.assert_close(layer(x), expected, equal_nan=True)


def test_both_gradients(gpu):
    check_gradients(PLAIN._replace(stride=(2, 3)), gpu)


def test_depthwise(gpu):
    notes = check_forward(ZEROS, Sizes((2, 5, 9, 8), (10, 1, 3, 3), 2, 1, groups=5), gpu)
    assert notes.startswith("direct")


def test_the_general_kernel(gpu):
    assert check_forward((F32, F32), Sizes((2, 5, 21), (7, 5, 4), 3, 2), gpu).startswith("general")


@pytest.mark.parametrize(
    ("kinds", "sizes"),
    [
        (ZEROS, Sizes((1, 16, 50), (8, 16, 33), 2, 3)),
        (("uint4:zp", "int8"), Sizes((1, 6, 50), (8, 6, 33), 2, 3)),
        ((torch.float64, torch.float64), Sizes((1, 4, 3, 4, 5), (10, 2, 2, 2, 2), 1, 1, 1, 2)),
    ],
    ids=["long filter", "narrow codes", "float64 groups"],
)
def test_the_general_kernel_gathers_what_no_other_does(kinds, sizes, gpu):
    assert "fewbits_gemm_general" in check_forward(kinds, sizes, gpu)


@pytest.mark.parametrize(
    ("capability", "kind", "channels"),
    [
        (90, "int8", 256),
        (90, "e4m3:tensor", 256),
        (90, "int8", 3),
        (80, "int8", 64),
        (120, "e4m3:tensor", 64),
    ],
)
def test_the_tuned_kernels_stay_in_registers(capability, kind, channels):
    plan = fb.conv.Conv(kind, kind, kind, activation="relu", arch=capability)
    problem = fb.conv.Conv2dProblemSize((32, 28, 28, channels), (256, 3, 3, channels), (1, 1))
    kernel = plan.kernel(problem, bias=torch.ones(256), out_scale=0.5)
    assert "second pass" not in str(kernel)
    binaries = [compile_kernel(kernel.source, target_of(capability))]
    assert binaries[-1].name == (
        "fewbits_gemm_wgmma" if capability == 90 else "fewbits_gemm_mma_sync"
    )
    assert (binaries[-1].spilled_bytes, binaries[-1].stack_bytes, binaries[-1].slowdowns) == (
        0,
        0,
        [],
    )


@pytest.mark.parametrize("seed", range(16))
def test_a_random_sweep(seed, cuda):
    check_forward([ZEROS, ("e4m3", "e4m3:axis0")][seed % 2], random_sizes(seed), cuda)
    check_gradients(random_sizes(seed), cuda)
