"""Quantizing as part of a product: `in_scheme`, `out_scheme`, and a quantized `out`."""

import re

import pytest
import torch
import torch.nn.functional as F

import fewbits as fb
from conv.convolutions import channels_last
from fewbits.conv import Conv
from fewbits.gemm import Gemm
from gemm.products import exact, random

BF16, F32, ROW = torch.bfloat16, torch.float32, "int8:row"

INPUTS = [
    (ROW, {}),
    ("e4m3:row", {}),
    ("e4m3", {}),
    ("int8", {}),
    ("nvfp4", {}),
    ("nvfp4", {"global_scale": 0.002}),
    ("mxfp8", {}),
    ("int5:16:zp", {}),
    ("int8:row:mse", {}),
    ("uint8", {"scale": 0.03, "zero_point": 120}),
    ("uint8", {"scale": torch.tensor(0.03), "zero_point": 7.5}),
    ("int8:row", {"scale": 0.02}),
]


def prefixed(prefix, given):
    return {prefix + name: value for name, value in given.items()}


def same(a, b):
    return a.scheme == b.scheme and all(
        x is y or torch.equal(x, y) for x, y in zip(a._buffers, b._buffers, strict=True)
    )


@pytest.mark.parametrize(("scheme", "given"), INPUTS, ids=str)
def test_in_scheme_has_the_bits_of_quantizing_first(scheme, given, device):
    weight = random("e4m3:row" if "e4m3" in scheme else ROW, (24, 96), device)
    whole = random(BF16, (2, 33, 192), device)
    for x in (
        whole[..., :96].contiguous(),
        whole[..., ::2],
        whole[0, :, :96].t().contiguous().t(),
        whole[0, 0, 1:97],
        whole[0, :0, :96],
        whole[0, :, :96].double(),
    ):
        for factor in (1, 3):
            scaled = (
                x
                if factor == 1
                else torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=device).copy_(
                    3 * x
                )
            )
            found = fb.linear(scaled, weight, in_scheme=scheme, **prefixed("in_", given))
            assert torch.equal(found, fb.linear(fb.quantize(scaled, scheme, **given), weight))


@pytest.mark.parametrize("scheme", ["uint8:zp", "int8:axis0", "e4m3:tensor", "mxfp4:along1", ROW])
def test_in_scheme_on_convolutions(scheme, device):
    x, weight = random(BF16, (2, 32, 7, 6), device), random("int8:axis0", (8, 32, 3, 3), device)
    for each in (x, channels_last(x), x[0], x[..., ::2]):
        found = fb.conv2d(each, weight, padding=1, in_scheme=scheme)
        expected = fb.conv2d(fb.quantize(each, scheme), weight, padding=1)
        assert torch.equal(found, expected) and found.stride() == expected.stride()
    plan = Conv(scheme, "int8:axis0")
    assert torch.equal(plan(x, weight, in_scheme=scheme), plan(fb.quantize(x, scheme), weight))


def test_one_plan_serves_every_value_of_a_scale(device):
    x, weight = random(F32, (300, 32), device), random(ROW, (8, 32), device)
    wide = fb.linear(x, weight)
    for scale, zero_point in ((0.5, 3), (0.125, 15), (2.0, 0)):
        for scheme in ("uint8", "uint4:row", "uint4:4:f16"):
            given = {"scale": scale, "zero_point": zero_point}
            found = fb.linear(x, weight, out_scheme=scheme, **prefixed("out_", given))
            assert same(found, fb.quantize(wide, scheme, **given))
    with pytest.raises(ValueError, match=r"linear: out_zero_point is 256, but must be"):
        fb.linear(x, weight, out_scheme="uint8", out_scale=0.5, out_zero_point=256)
    with pytest.raises(ValueError, match=r"linear: out_scale is -?nan, but must be finite"):
        fb.linear(x, weight, out_scheme="uint8", out_scale=float("nan"), out_zero_point=0)


def test_a_result_has_its_own_scales(device):
    x, weight, scale = (
        random(F32, (4, 32), device),
        random(ROW, (8, 32), device),
        torch.ones(8, device=device),
    )
    first, second = (fb.linear(x, weight, out_scheme="int8:axis1", out_scale=scale) for _ in "12")
    first.scale.mul_(2)
    scale.mul_(4)
    assert first.scale.unique().tolist() == [2] and second.scale.unique().tolist() == [1]


def test_two_levels_of_given_scales(device):
    x, weight = exact(F32, (4, 32), device), exact(ROW, (32, 32), device)
    expected = fb.quantize(fb.linear(x, weight), "nvfp4")
    given = {"out_global_scale": expected.global_scale}
    for keywords in (given, given | {"out_scale": expected.scale}):
        assert same(fb.linear(x, weight, out_scheme="nvfp4", **keywords), expected)


@pytest.mark.parametrize(
    ("keywords", "error", "words"),
    [
        ({"in_scale": 1.0}, ValueError, "need an in_scheme"),
        ({"in_scheme": "int88"}, ValueError, "in_scheme"),
        ({"in_scheme": ROW, "in_scale": torch.ones(3)}, ValueError, "in_scale has 3 entries"),
        ({"in_scheme": ROW, "in_scale": -1.0}, ValueError, "in_scale is -1"),
        ({"in_scheme": ROW, "in_scale": "1"}, TypeError, "in_scale must be"),
        (
            {"in_scheme": ROW, "input": fb.quantize(torch.ones(4, 8), ROW)},
            TypeError,
            "input is int8",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input(keywords, error, words):
    with pytest.raises(error, match=f"linear: .*{words}"):
        fb.linear(**{"input": torch.ones(4, 8), "weight": torch.ones(2, 8)} | keywords)


@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.parametrize("given", [{}, {"out_scale": 0.25}], ids=["derived", "given"])
def test_gradients_pass_straight_through_both_schemes(given, is_compiled, device):
    def ours(x, first, second):
        hidden = fb.linear(
            x, first, in_scheme="int4:row", activation="relu", out_scheme="int8", **given
        )
        return fb.matmul(hidden, second) + hidden.t().dequantize().sum(0)[:, None]

    def reference(x, first, second):
        hidden = F.linear(fb.fake_quantize(x, "int4:row"), first).relu()
        hidden = fb.fake_quantize(hidden, "int8", scale=given.get("out_scale"))
        return hidden @ second + hidden.sum(1, keepdim=True)

    torch.compiler.reset()
    ours = torch.compile(ours, fullgraph=True, backend="aot_eager") if is_compiled else ours
    inputs = [random(F32, shape, device).requires_grad_() for shape in ((5, 32), (16, 32), (16, 3))]
    found, expected = (
        torch.autograd.grad(f(*inputs).square().sum(), inputs) for f in (ours, reference)
    )
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-2)


def test_a_gradient_is_never_lost_at_the_edge_of_a_compiled_graph():
    x, w = exact(F32, (4, 32), "cpu"), exact(F32, (8, 32), "cpu").requires_grad_()
    torch.compiler.reset()
    run = torch.compile(
        lambda x: fb.linear(x, w, out_scheme=ROW), fullgraph=True, backend="aot_eager"
    )
    assert same(run(x), fb.quantize(F.linear(x, w), ROW))
    # torch.compile expects the gradient of a subclass to be of that class too.
    with pytest.raises(RuntimeError, match=r"(?s)QuantizedTensor|subclass"):
        run(x).dequantize().sum().backward()


@pytest.mark.parametrize("side", ["in_", "out_", "quantize"])
def test_a_given_scale_learns_as_in_torch(side):
    x, w = random(F32, (5, 32), "cpu"), exact(F32, (8, 32), "cpu")
    scale = torch.tensor([0.01 if side != "out_" else 0.1], requires_grad=True)

    def theirs(values):
        return torch._fake_quantize_learnable_per_tensor_affine(
            values, scale, torch.zeros(1), -128, 127
        )

    if side == "in_":
        pair = fb.linear(x, w, in_scheme="int8", in_scale=scale), F.linear(theirs(x), w)
    elif side == "out_":
        pair = (
            fb.linear(x, w, out_scheme="int8", out_scale=scale).dequantize(),
            theirs(F.linear(x, w)),
        )
    else:
        pair = fb.quantize(x, "int8", scale=scale).dequantize(), theirs(x)
    found, expected = (torch.autograd.grad(y.square().sum(), scale)[0] for y in pair)
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=0)


@pytest.mark.parametrize("scheme", [ROW, "nvfp4", "uint8:zp"])
def test_a_quantized_out_gets_new_scales(scheme, device):
    a, b = random(F32, (8, 32), device), random(F32, (32, 32), device)
    image, filters = random(F32, (2, 4, 5, 5), device), random(F32, (8, 4, 3, 3), device)
    for plan, x, y in ((Gemm(F32, F32, scheme), a, b), (Conv(F32, F32, scheme), image, filters)):
        out = plan(x, y)
        assert plan(100 * x, y, out=out) is out
        assert same(out, plan(100 * x, y))


def test_out_must_have_the_results_scheme():
    x = torch.ones(4, 4)
    out = fb.quantize(x, ROW)
    with pytest.raises(TypeError, match="out is int8:row, but the result is int8"):
        Gemm(F32, F32, "int8")(x, x, out=out)
    assert torch.equal(out.dequantize(), x)


def test_out_takes_part_in_autograd():
    plan, a = Gemm(F32, F32), exact(F32, (8, 8), "cpu")
    old, b = torch.ones(8, 8, requires_grad=True), torch.ones(8, 8, requires_grad=True)
    plan(a, b, out=old * 2).sum().backward()
    assert not old.grad.any() and torch.equal(b.grad, a.sum(0)[:, None].expand(8, 8))
    with pytest.raises(RuntimeError, match="leaf"):
        plan(a, a, out=old)
    saved = torch.ones(8, 8)
    for out in (saved, fb.get_tensor_ref(saved, F32, fb.RowMajor(8)).view((8, 8))):
        loss = (old * saved).sum()
        plan(a, a, out=out)
        with pytest.raises(RuntimeError, match="modified by an inplace"):
            loss.backward()


def test_an_out_that_overlaps_itself_is_refused():
    plan, a, memory = Gemm(F32, F32), torch.ones(8, 8), torch.zeros(64)
    for left in (a, torch.nn.Parameter(a.clone())):
        with pytest.raises(ValueError, match="share memory"):
            plan(left, a, out=memory[:15].unfold(0, 8, 1))
    with pytest.raises(ValueError, match="share memory"):
        plan([a, a], a, out=[memory.view(8, 8)] * 2)
    assert not memory.any()


def test_no_product_of_a_list_spoils_the_next(device):
    first, second, b = (exact(F32, (8, 8), device, seed) for seed in range(3))
    expected, whole = [first @ b, second @ b], torch.zeros(8, 16, device=device)
    Gemm(F32, F32)([first, second], b, out=[whole[:, ::2], whole[:, 1::2]])
    assert torch.equal(whole, torch.stack(expected, 2).flatten(1))
    found = Gemm(F32, F32)([first, second], b, out=[second, torch.empty_like(b)])
    assert all(map(torch.equal, found, expected))


def test_explain_lists_every_pass_by_size():
    plan = Gemm("nvfp4", "nvfp4", ROW, split_k=2, mode=fb.gemm.Mode.GemmSplitKParallel)
    steps = plan.kernel((16, 4096, 4096), in_scheme="nvfp4").launches
    assert [step.split(":")[0].removeprefix("fewbits_") for step in steps] == [
        *("measure", "convert_blocks", "gemm_staging", "gemm_wgmma", "gemm_reduce"),
        "convert_blocks",
    ]
    assert "a second pass quantizes the result to int8:row" in steps[-1]


@pytest.mark.parametrize(
    "keywords",
    [
        {},
        {"in_scheme": "int8"},
        {"in_scheme": "nvfp4", "out_scheme": ROW},
        {"in_scheme": ROW, "out_scheme": "uint8", "out_scale": 0.5, "out_zero_point": 3},
    ],
    ids=str,
)
def test_explain_lists_the_kernels_that_the_profiler_sees(keywords, cuda):
    x, w = random(BF16, (16, 8192), cuda), random("int4:128", (64, 8192), cuda)
    fb.linear(x, w, **keywords)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        fb.linear(x, w, **keywords)
        torch.cuda.synchronize()
    events = sorted(profile.events(), key=lambda event: event.time_range.start)
    seen = [event.name for event in events if event.name.startswith("fewbits_")]
    assert seen == re.findall(r"fewbits_\w+", fb.explain(fb.linear, x, w, **keywords))


def test_a_cuda_graph_replays_every_pass(cuda):
    x, w = random(BF16, (16, 256), cuda), random(ROW, (256, 256), cuda)

    def chain():
        given = {"out_scale": 0.25, "out_zero_point": 100}
        hidden = fb.linear(x, w, in_scheme="int8", out_scheme="uint8", **given)
        return fb.linear(hidden, w)

    chain()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = chain()
    for factor in (2, -3):
        x.mul_(factor)
        graph.replay()
        assert torch.equal(y, chain())


def test_the_scales_of_ready_made_codes_learn():
    codes = torch.arange(-10, 10, dtype=torch.int8).view(2, 10)
    scale, zero_point = (
        torch.arange(first, first + 6.0).view(2, 3).div(4).requires_grad_() for first in (1, 3)
    )
    q = fb.from_codes(codes, "int8:4:zp", scale=scale, zero_point=zero_point)
    s, z = (each.repeat_interleave(4, 1)[:, :10] for each in (scale, zero_point))
    x = exact(F32, (3, 10), "cpu")
    found, expected = (
        torch.autograd.grad(F.linear(x, w).square().sum(), (scale, zero_point))
        for w in (q, (codes - z) * s)
    )
    torch.testing.assert_close(found, expected)
