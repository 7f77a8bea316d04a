"""conv.Conv, and test.conv.check."""

import pickle

import pytest
import torch
import torch.nn.functional as F

import fewbits as fb
from conv.convolutions import channels_last, random_sizes, reference, reference_gradients
from fewbits.conv import Conv, Conv2dProblemSize, Mode, Operator, SplitKMode, StrideSupport
from gemm.products import assert_exact, exact

S8, S32, F32 = torch.int8, torch.int32, torch.float32
PROBLEM = Conv2dProblemSize((2, 7, 6, 40), (12, 3, 2, 20), (1, 2), (2, 1), (1, 2), groups=2)


def integers(shape, device, seed):
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(-128, 128, shape, dtype=S8, generator=generator).to(device)


@pytest.mark.parametrize("seed", range(200, 240))
def test_all_three_operators_are_exact_in_integers(seed, device):
    sizes, is_mirrored = random_sizes(seed), seed % 3 == 0
    x, weight = (integers(shape, device, seed) for shape in sizes[:2])
    y = reference(sizes, x, weight)
    gradient = integers(y.shape, device, seed + 1)
    x_gradient, weight_gradient = reference_gradients(sizes, x, weight, gradient)
    keywords = sizes.keywords
    if is_mirrored:
        spatial = list(range(2, x.dim()))
        keywords["mode"] = Mode.convolution
        weight, weight_gradient = weight.flip(spatial), weight_gradient.flip(spatial)
    op_class = fb.OpClass.Simt if seed % 4 == 0 else None
    for operator, operands, expected in (
        (Operator.fprop, (x, weight), y),
        (Operator.dgrad, (gradient, weight), x_gradient),
        (Operator.wgrad, (gradient, x), weight_gradient),
    ):
        plan = Conv(S8, S8, operator=operator, op_class=op_class)
        found = plan(*operands, **keywords, shape=expected.shape)
        assert found.dtype == S32
        assert torch.equal(found.cpu().double(), expected)


def test_a_sum_may_pass_int32(device):
    x = torch.full((1, 2**14, 3, 3), -128, dtype=S8, device=device)
    y = Conv(S8, S8, torch.int64)(x, x, padding=1)
    assert y[0, 0].tolist() == [
        [taps * 2**28 for taps in row] for row in ((4, 6, 4), (6, 9, 6), (4, 6, 4))
    ]


@pytest.mark.parametrize(
    "plan",
    [
        Conv("uint8:zp", "int8:axis0", "int8:axis1", activation="relu"),
        Conv("uint8:zp", "int8:axis1", torch.bfloat16, operator=Operator.dgrad),
        Conv("int8:zp", "uint8:zp", operator=Operator.wgrad),
        Conv("e5m2:tensor", "mxfp4:along1", "e4m3", activation="silu", op_class=fb.OpClass.Simt),
        Conv(fb.dtype.s4, fb.dtype.u4, fb.dtype.s16, operator=Operator.dgrad),
        Conv(fb.dtype.tf32, fb.dtype.tf32, operator=Operator.wgrad, split_k=2),
    ],
    ids=lambda plan: f"{plan.operator.name}-{plan.a}",
)
def test_check_passes(plan, device):
    assert fb.test.conv.check(plan, device) >= 40


@pytest.mark.parametrize("kinds", [(S8, S8), ("int8", "int8:axis0"), (F32, F32)], ids=str)
def test_check_finds_a_wrong_tap(kinds, monkeypatch):
    axes_of = fb.conv._analysis.gather_axes

    def shifted(*arguments):
        *outer, last = axes_of(*arguments)
        return [*outer, last._replace(origin=last.origin + 1)]

    monkeypatch.setattr(fb.conv._analysis, "gather_axes", shifted)
    with pytest.raises(AssertionError, match="is wrong for input"):
        fb.test.conv.check(Conv(*kinds), "cpu", problems=[PROBLEM])


def test_check_refuses_what_it_cannot_check():
    unity = Conv(S8, S8, stride_support=StrideSupport.unity)
    with pytest.raises(ValueError, match=r"refuses .*StrideSupport.strided works"):
        fb.test.conv.check(unity, "cpu", problems=[PROBLEM])
    with pytest.raises(ValueError, match="empty"):
        fb.test.conv.check(unity, "cpu", problems=[])
    with pytest.raises(TypeError, match="plan is"):
        fb.test.conv.check(fb.gemm.Gemm(S8, S8))


def view(kind, layout, extent, seed=None):
    strided = layout.packed(extent)
    memory = torch.zeros(
        strided.capacity(extent), dtype=S32 if kind is fb.dtype.s32 else torch.uint8
    )
    memory = memory.view(S8) if kind is fb.dtype.s8 else memory
    found = fb.get_tensor_ref(memory, kind, strided).view(extent)
    if seed is not None:
        fb.test.fill_random(found, seed, -7, 7)
    return found


@pytest.mark.parametrize("operator", Operator)
@pytest.mark.parametrize(
    "layouts",
    [
        ("NHWC", "NCHW", "NC32HW32"),
        ("NC32HW32", "C32RSK32", "NCHW"),
        ("NC64HW64", "C64RSK64", "NHWC"),
    ],
    ids=str,
)
def test_views_in_any_layout_agree_with_the_host(operator, layouts):
    kind = fb.dtype.s4 if "64" in layouts[0] else fb.dtype.s8
    extents = [
        getattr(fb.conv, f"implicit_gemm_tensor_{name}_extent")(operator, PROBLEM) for name in "abc"
    ]
    first, second, third = (fb.layout[f"Tensor{name}"] for name in layouts)
    a, b = view(kind, first, extents[0], 1), view(kind, second, extents[1], 2)
    c, expected = view(fb.dtype.s32, third, extents[2], 3), view(fb.dtype.s32, third, extents[2])
    fb.test.conv.host.conv2d(operator, PROBLEM, a, b, c, expected, 2, -3)
    plan = Conv(kind, kind, operator=operator)
    assert plan(a, b, c, problem=PROBLEM, alpha=2, beta=-3, out=c) is c
    assert fb.test.conv.host.equals(c, expected)


def test_views_with_five_axes():
    plan, s8 = Conv(S8, S8), fb.dtype.s8
    x, weight = (
        view(s8, fb.layout.TensorNDHWC, each, 1) for each in ((2, 3, 4, 5, 6), (7, 2, 2, 2, 6))
    )
    values = [fb.test.to_tensor(each).movedim(-1, 1) for each in (x, weight)]
    assert torch.equal(plan(x, weight).long(), F.conv3d(*values))
    x, weight = (
        view(s8, fb.layout.TensorNGHWC, (2, 3, 4, 5, 6), 2),
        integers((9, 6, 2, 2), "cpu", 0),
    )
    values = fb.test.to_tensor(x).movedim(-1, 2).flatten(1, 2)
    assert torch.equal(plan(x, weight, groups=3).long(), F.conv2d(values, weight.long(), groups=3))


def test_out(device):
    x, weight = exact(F32, (2, 8, 5, 5), device), exact(F32, (8, 8, 3, 3), device)
    sums, plan = F.conv2d(x.double(), weight.double(), padding=1), Conv(F32, F32)
    for out in (x.clone(), channels_last(x), x.repeat(1, 1, 1, 2)[..., ::2]):
        expected = 2 * sums - out
        assert plan(x, weight, out, padding=1, alpha=2, beta=-1, out=out) is out
        assert_exact(out, expected)
    for scheme in ("int8:zp", "int4:axis1", "mxfp8", "nvfp4:along1"):
        expected = fb.quantize(sums.float(), scheme)
        for out in (expected.clone(), expected.clone(memory_format=torch.channels_last)):
            out.view(torch.uint8).zero_()
            Conv(F32, F32, scheme)(x, weight, padding=1, out=out)
            assert torch.equal(out.dequantize(), expected.dequantize())
    x = channels_last(x)
    with pytest.raises(ValueError, match="out overlaps a"):
        plan(x, weight, padding=1, out=x)


def test_dgrad_is_a_transposed_convolution(device):
    x, weight, bias = (exact(F32, shape, device) for shape in ((2, 6, 4, 5), (6, 2, 3, 4), (4,)))
    found = Conv(F32, F32, operator=Operator.dgrad)(
        x, weight, stride=(2, 3), padding=1, groups=2, bias=bias
    )
    assert_exact(
        found, F.conv_transpose2d(x.double(), weight.double(), bias.double(), (2, 3), 1, groups=2)
    )


def test_a_plan_is_inspected_without_a_gpu():
    plan = Conv("int8", "int8:axis0", "int8", tile=(128, 128, 128), stages=4)
    kernel = plan.kernel()
    assert (kernel.name, tuple(kernel.tile), kernel.stages) == ("wgmma", (128, 128, 128), 4)
    assert "M = 25088, N = 256 and K = 2304" in str(kernel)
    assert repr(pickle.loads(pickle.dumps(plan))) == repr(plan)
    sliced = Conv2dProblemSize((64, 8, 8, 64), (64, 3, 3, 64), split_k_slices=4)
    wgrad = Conv(
        torch.bfloat16, torch.bfloat16, operator=Operator.wgrad, split_k_mode=SplitKMode.Parallel
    )
    assert wgrad.kernel(sliced).split_k == 4
    assert "2. fewbits_gemm_reduce: adds the slices of K" in fb.explain(wgrad, sliced)
    assert (
        "split_k_slices is 4"
        in Conv(S8, S8, split_k_mode=SplitKMode.NoSplit).can_implement(sliced).reason
    )
    assert "works" in Conv(S8, S8, tile=(24, 24, 24)).can_implement(sliced).reason
    dgrad = Conv("mxfp4", "nf4", operator=Operator.dgrad, swizzle=fb.StridedDgradIdentitySwizzle4)
    assert isinstance(dgrad.kernel(PROBLEM).swizzle, fb.IdentitySwizzle4)


@pytest.mark.parametrize(
    ("choices", "change", "error", "words"),
    [
        ({"operator": "fprop"}, {}, TypeError, "operator is 'fprop'"),
        ({"a": torch.complex64}, {}, TypeError, "must be real"),
        ({"d": fb.dtype.s4}, {}, TypeError, "d is"),
        ({"stages": 0}, {}, ValueError, "stages is 0"),
        ({"split_k": 2, "split_k_mode": SplitKMode.NoSplit}, {}, ValueError, "NoSplit"),
        ({"swizzle": fb.StridedDgradHorizontalSwizzle()}, {}, ValueError, "only Operator.dgrad"),
        ({"a": "int8"}, {}, TypeError, "a is f32, but the plan is for int8"),
        ({"operator": Operator.wgrad}, {}, ValueError, "needs the filter's shape"),
        ({"operator": Operator.dgrad}, {"shape": (1, 4, 9, 9)}, ValueError, "a has the shape"),
        ({}, {"shape": (1, 4, 9, 9)}, ValueError, "the result has the shape"),
        ({}, {"a": torch.ones(4, 5, 5)}, ValueError, "3, 4 or 5 axes"),
        ({}, {"b": None}, TypeError, "b is a NoneType"),
        ({}, {"problem": PROBLEM}, ValueError, "the problem's is"),
        ({}, {"problem": PROBLEM, "stride": 1}, ValueError, "it or them"),
        ({}, {"mode": "convolution"}, TypeError, "mode is"),
        ({}, {"alpha": 1j}, TypeError, "alpha is"),
        ({}, {"stride": -2}, ValueError, "stride is -2"),
        ({}, {"out": torch.ones(1, 4, 3, 3).double()}, TypeError, "d is f64"),
        ({}, {"out": torch.ones(()).expand(1, 4, 3, 3)}, ValueError, "share memory"),
        ({}, {"out_scale": 1.0}, ValueError, "need a scheme"),
    ],
    ids=lambda value: ",".join(value) if isinstance(value, dict) else "",
)
def test_refusals(choices, change, error, words):
    arguments = {"a": torch.ones(1, 4, 5, 5), "b": torch.ones(4, 4, 3, 3)}
    with pytest.raises(error, match=f"Conv: .*{words}"):
        Conv(**{"a": F32, "b": F32} | choices)(**arguments | change)


@pytest.mark.parametrize(("operator", "axis"), [("fprop", 0), ("dgrad", 1)])
def test_weights_with_row_scales_are_told_of_channel_scales(operator, axis):
    options = {"operator": fb.conv.Operator[operator], "arch": 90}
    kernel = fb.conv.Conv("int8", "int8:row", **options).kernel()
    assert f"int8:axis{axis} has a scale for each output channel" in str(kernel)
    verdict = fb.conv.Conv("int8", "int8:row", family="wgmma", **options).can_implement()
    assert verdict.reason.endswith(f"b='int8:axis{axis}' works")
