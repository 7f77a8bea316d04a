"""Each place where a GPU kernel runs an epilogue, on data whose sums are exact."""

import pytest
import torch
import torch.nn.functional as F

import emulator
import fewbits as fb
from fewbits._expressions import traced
from fewbits._ops import Call, Constraints, multiply
from fewbits._runtime.compiler import compile_kernel, target_of
from fewbits.gemm import Gemm, Mode
from fewbits.gemm._gpu.family import Finish
from fewbits.gemm._gpu.tensor_cores.main_loop import MainLoop
from fewbits.gemm._matmul import LINEAR
from gemm.products import assert_exact, exact, planned, wide
from reference import assert_same_bytes

BF16, F32 = torch.bfloat16, torch.float32
INT8, FP8, INT4 = ("int8:row",) * 2, ("e4m3:row",) * 2, (BF16, "int4:128")
WARP = {"op_class": fb.OpClass.WmmaTensorOp}
FRAGMENTS, ROWS, OVERLAPPED = Finish

FORMS = [
    (FP8, {"tile": (128, 128, 128), "cluster": (2, 1)}, OVERLAPPED),
    (INT4, {"tile": (16, 128, 128), "split_k": 1}, ROWS),
    (INT8, {**WARP, "tile": (64, 128, 128), "split_k": 1}, ROWS),
    (INT8, {"tile": (64, 64, 128), "split_k": 2, "mode": Mode.GemmSplitKParallel}, FRAGMENTS),
    (FP8, {"tile": (128, 192, 128), "cluster": (1, 2)}, OVERLAPPED),
    (("e4m3:128", "e4m3:128x128"), {"tile": (128, 128, 128)}, OVERLAPPED),
    (("uint8:row:zp", "int8:row:zp"), {"tile": (64, 128, 128)}, OVERLAPPED),
    (INT4, {"tile": (96, 128, 128)}, OVERLAPPED),
    ((BF16, "nvfp4"), {"tile": (8, 64, 256), "split_k": 1}, ROWS),
    ((BF16, BF16), {"tile": (128, 96, 64), "split_k": 1}, ROWS),
    (INT8, {"tile": (32, 128, 128), "split_k": 3}, ROWS),
    (INT4, {"arch": 80, "tile": (32, 64, 128), "split_k": 1}, ROWS),
]
# The quick tests take the first four forms.
every_form = pytest.mark.parametrize(
    ("kinds", "choices", "finish"),
    [pytest.param(*form, marks=[pytest.mark.slow] * (i > 3)) for i, form in enumerate(FORMS)],
    ids=str,
)


@pytest.fixture
def sizes(gpu, finish, monkeypatch):
    """Forces the place of the epilogue. These have ragged edges, and several tiles for a block."""
    if gpu == "cuda" and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("the forms are Hopper's")
    monkeypatch.setattr(MainLoop, "finishes", lambda x: (finish, *[FRAGMENTS] * x.problem.combines))
    return [(131, 384, 384)] + [(1, 128, 384), (2100, 4224, 512)] * (gpu == "cuda")


@pytest.mark.slow
@every_form
def test_inputs_and_several_results(kinds, choices, sizes, gpu):
    def function(y, row, column, whole, packed, number):
        return (y * row + column).clamp(min=number), torch.where(whole > 0, y, packed)

    plan = Gemm(*kinds, BF16, epilogue=function, **choices)
    for m, n, k in [*sizes, (37, 77, 384)]:
        a, b = exact(kinds[0], (m, k), gpu), exact(kinds[1], (n, k), gpu, 1)
        given = [(F32, (m, 1)), (BF16, (n,)), (BF16, (m, n)), ("uint4:16:zp", (m, n))]
        inputs = [exact(*each, gpu, 2) for each in given]
        bias, c = exact(F32, (n,), gpu), exact(F32, (m, n), gpu, 3)
        y = 0.5 * wide(a) @ wide(b).t() + bias - 2 * c
        alpha = torch.tensor(0.5, device=gpu)
        found = plan(a, b.t(), c, bias=bias, alpha=alpha, beta=-2, inputs=(*inputs, -9))
        for ours, theirs in zip(found, function(y, *map(wide, inputs), -9), strict=True):
            assert_exact(ours, theirs)


@pytest.mark.slow
@every_form
def test_combined_products_with_derived_scales(kinds, choices, sizes, gpu):
    tile_n = 128 if "mode" in choices else choices["tile"][1]
    scheme = "e4m3:128" if tile_n % 128 == 0 else "mxfp4" if tile_n % 64 == 0 else "nvfp4"
    given = {"global_scale": 0.75} if scheme == "nvfp4" else {}
    keywords = {f"out_{name}": x for name, x in given.items()}
    plan = Gemm(*kinds, scheme, epilogue=lambda g, u, r: g.relu() * u + r, **choices)
    for m, n, k in sizes:
        a, r = exact(kinds[0], (m, k), gpu), exact(F32, (m, n), gpu)
        r[0, 40], r[-1, 3] = torch.nan, torch.inf
        gate, up = (exact(kinds[1], (n, k), gpu, seed) for seed in (1, 2))
        expected = ((wide(a) @ wide(gate).t()).relu() * (wide(a) @ wide(up).t())).float() + r
        arguments = a, (gate.t(), up.t())
        if choices.get("split_k") != 3:
            launches = plan.kernel(*arguments, inputs=(r,), **keywords).launches
            assert len(launches) == 1 + ("mode" in choices)
        found = plan(*arguments, inputs=(r,), **keywords)
        assert_same_bytes(found, fb.quantize(expected, scheme, **given).to(found.dtype))


@pytest.mark.parametrize(
    ("kinds", "choices", "d"),
    [
        (INT4, {"tile": (8, 64, 128), "split_k": 2}, BF16),
        (FP8, {"tile": (128, 128, 128), "cluster": (1, 2)}, BF16),
        ((BF16, "nvfp4"), {}, "nvfp4"),
        (INT8, {**WARP, "split_k": 2}, F32),
    ],
    ids=str,
)
def test_siblings_side_by_side(kinds, choices, d, gpu):
    a, plan = exact(kinds[0], (7, 384), gpu), Gemm(*kinds, d, activation="relu", **choices)
    weights = [exact(kinds[1], (n, 384), gpu, n) for n in (272, 48, 144)]
    biases = tuple(exact(F32, (len(w),), gpu) for w in weights)
    given = {"out_global_scale": 0.75} if d == "nvfp4" else {}
    arguments = a, tuple(w.t() for w in weights)
    assert "3 weights share the launch" in plan.kernel(*arguments, bias=biases, **given).notes
    for y, w, bias in zip(plan(*arguments, bias=biases, **given), weights, biases, strict=True):
        expected = (wide(a) @ wide(w).t() + bias).relu()
        if given:
            assert_same_bytes(y, fb.quantize(expected.float(), d, global_scale=0.75).to(y.dtype))
        else:
            assert_exact(y, expected)


def test_groups_of_experts(gpu):
    a, offsets = exact("int8:row", (150, 128), gpu), torch.tensor([5, 5, 140], device=gpu).int()
    gate, up = (exact("int8:row", (3, 64, 128), gpu, seed) for seed in (1, 2))
    plan, weights = Gemm(*INT8, "mxfp8", epilogue=torch.mul), (gate.mT, up.mT)
    products = [
        torch.cat([wide(a)[:5] @ wide(w)[0].t(), wide(a)[5:] @ wide(w)[2].t()]) for w in (gate, up)
    ]
    expected = (products[0] * products[1]).float()
    expected[140:] = 0
    assert "2 weights share the launch" in plan.kernel(a, weights, offsets=offsets).notes
    assert_exact(
        plan(a, weights, offsets=offsets).dequantize(), fb.fake_quantize(expected, "mxfp8")
    )


@pytest.mark.parametrize(
    "choices", [{"tile": (128, 256, 128)}, {"op_class": fb.OpClass.Simt}], ids=str
)
def test_a_plan_with_no_room_for_a_stash_still_runs(choices, gpu):
    a, b = exact(INT8[0], (20, 128), gpu), exact(INT8[1], (128, 128), gpu, 1)
    plan = Gemm(
        *INT8,
        "mxfp8",
        epilogue=lambda g, u: F.silu(g) * u,
        stages=None if "op_class" in choices else 4,
        **choices,
    )
    with emulator.not_emulated():
        expected = plan(a.cpu(), (b.cpu().t(), b.cpu().t()))
    assert_same_bytes(plan(a, (b.t(), b.t())).cpu(), expected)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kinds", "arch", "m"),
    [(FP8, 90, 4096), (INT4, 90, 4096), (INT4, 90, 1), (INT8, 80, 4096)],
    ids=str,
)
def test_fused_kernels_stay_in_registers(kinds, arch, m):
    def meta(kind, *shape):
        x = torch.empty(shape, dtype=BF16, device="meta")
        return x if kind is BF16 else fb.quantize(x, kind)

    a, b = meta(kinds[0], m, 4096), meta(kinds[1], 14336, 4096).t()
    gelu = Gemm(*kinds, BF16, epilogue=lambda y, r: F.gelu(y) + r, arch=arch)
    swiglu = Gemm(*kinds, "e4m3:128", epilogue=lambda g, u: F.silu(g) * u, arch=arch)
    for found in (
        planned(gelu, a=a, b=b, inputs=(meta(BF16, m, 14336),)),
        planned(swiglu, a=a, b=(b, b)),
    ):
        assert found.config.finish == OVERLAPPED or kinds != FP8
        for launch in found.launches():
            binary = compile_kernel(launch.source, target_of(arch))
            assert (binary.spilled_bytes, binary.stack_bytes, binary.slowdowns) == (0, 0, [])


RESIDUAL_FORMS = [
    (INT8, {"tile": (128, 128, 128)}, torch.float16, ("uint8", None)),
    (INT8, {"tile": (64, 256, 64)}, "uint8:tensor:zp", ("int8", None)),
    (INT8, {"tile": (16, 128, 128)}, BF16, ("e4m3", None)),
    (INT8, {**WARP, "tile": (64, 128, 128)}, "int8:row", (None, None)),
    (INT4, {"tile": (8, 64, 256)}, BF16, (None, None)),
    (FP8, {"tile": (128, 48, 128)}, "e4m3:tensor", ("uint8", None)),
]


@pytest.mark.parametrize(
    ("kinds", "choices", "residual", "schemes"),
    [pytest.param(*x, marks=[pytest.mark.slow] * (i > 0)) for i, x in enumerate(RESIDUAL_FORMS)],
    ids=str,
)
def test_fragments_take_a_residual_and_give_two_results(kinds, choices, residual, schemes, gpu):
    """The end of a residual block writes both codes and floats."""
    fields = {
        "epilogue": traced(lambda y: (y.relu(), y / 2), 1),
        "choices": Constraints(finish="fragments", split_k=1, **choices),
        "out_scheme": schemes,
        "out_dtype": BF16,
    }
    scale = {"out_scale": 0.75} if schemes[0] else {}
    for m, n, k in [(75, 136, 256), *[(20011, 1032, 256)] * (gpu == "cuda")]:
        a, b = exact(kinds[0], (m, k), gpu), exact(kinds[1], (n, k), gpu, 1)
        bias, c = exact(F32, (n,), gpu), exact(residual, (m, n), gpu, 3)
        y = (wide(a) @ wide(b).t() + bias - 2 * wide(c)).float()
        first, second = multiply(LINEAR, Call(a, b, c, bias, beta=-2, **scale), fields)
        expected = y.relu().to(BF16)
        if scale:
            first = first.dequantize(F32)
            expected = fb.fake_quantize(y.relu(), schemes[0], scale=0.75)
        assert torch.equal(first, expected) and torch.equal(second, (y / 2).to(BF16))
