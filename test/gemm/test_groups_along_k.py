"""Offsets divide K if there is one B, as in the gradient of stacked experts."""

import itertools

import pytest
import torch

import emulator
import fewbits as fb
from fewbits.gemm import Gemm, _portable
from fewbits.gemm._gpu import pieces
from gemm.products import assert_exact, assert_product, exact, planned, random, wide

BF16, F32, F64 = torch.bfloat16, torch.float32, torch.float64
M, N, K = 72, 80, 384
# The groups are empty, lie within a tile, span several, and stop before K does.
ENDS = [0, 3, 50, 50, 128, 301, 377]


def offsets_on(device, ends=ENDS):
    return torch.tensor(ends, dtype=torch.int32, device=device)


def expected(a, b, ends=ENDS):
    a, b = wide(a), wide(b)
    return torch.stack([a[:, i:j] @ b[i:j] for i, j in itertools.pairwise([0, *ends])])


def operands(kinds, device, along_k=True):
    if along_k:
        return exact(kinds[0], (M, K), device), exact(kinds[1], (N, K), device, 1).t()
    return exact(kinds[0], (K, M), device).t(), exact(kinds[1], (K, N), device, 1)


def plan_for(a, b, d=F32, **choices):
    return Gemm(*(getattr(x, "scheme", x.dtype) for x in (a, b)), d, **choices)


CASES = [
    ((BF16, BF16), False, {}, "wgmma"),
    (("e4m3:128", "e4m3:128"), True, {"split_k": 3}, "wgmma"),
    (("int8:row:zp", "int8:row"), True, {"arch": 80}, "widening mma.sync"),
    ((F64, "int4:32"), True, {}, "float64 mma.sync"),
    ((F64, "int4:32"), True, {"family": "general"}, "general"),
    *(
        pytest.param(*each, marks=pytest.mark.slow)
        for each in [
            ((BF16, BF16), True, {"tile": (128, 64, 32), "cluster": (2, 1)}, "wgmma"),
            ((BF16, BF16), False, {"arch": 80, "split_k": 2}, "mma.sync"),
            (("e4m3:tensor", "e5m2:tensor"), False, {}, "wgmma"),
            ((F32, F32), False, {}, "widening wgmma"),
            ((BF16, "nvfp4"), False, {}, "widening wgmma"),
        ]
    ),
]


@pytest.mark.parametrize(("kinds", "along_k", "choices", "kernel"), CASES, ids=str)
def test_a_gpus_kernels_add_up_each_groups_terms(kinds, along_k, choices, kernel, gpu):
    a, b = operands(kinds, gpu, along_k)
    plan, offsets = plan_for(a, b, **choices), offsets_on(gpu)
    assert plan.kernel(a, b, offsets=offsets).name == kernel
    assert_exact(plan(a, b, offsets=offsets), expected(a, b))


@pytest.mark.parametrize("along_k", [True, False])
@pytest.mark.parametrize(
    "kinds", [(F32, BF16), ("int8:row:zp", "int4:row"), ("e4m3:32", "int3:16"), (F64, F32)], ids=str
)
def test_the_cpus_kernels_do_too(kinds, along_k, backend):
    a, b = operands(kinds, backend, along_k)
    for ends in (ENDS, [64, 64, 320, K]):
        assert_exact(plan_for(a, b)(a, b, offsets=offsets_on(backend, ends)), expected(a, b, ends))


@pytest.mark.parametrize("kind", [BF16, "e4m3:128"])
def test_a_nan_stays_in_its_group(kind, gpu):
    a, b = (wide(x).float() for x in operands((F32, F32), gpu))
    a[:, 0], b[2], b[380] = torch.nan, torch.inf, 1
    a, b = (x.to(kind) if kind is BF16 else fb.quantize(x, kind) for x in (a, b.t().contiguous()))
    ends = [3, 3, 128 if kind != BF16 else 50, 301]
    y = plan_for(a, b.t())(a, b.t(), offsets=offsets_on(gpu, ends))
    assert y[0].isnan().all() and not y[1].any()
    assert_product(y[3], wide(a)[:, ends[2] : 301], wide(b).t()[ends[2] : 301], sum_error=2.0**-11)


@pytest.mark.slow
def test_pieces_along_k_carry_each_groups_sums(gpu, monkeypatch):
    monkeypatch.setattr(pieces, "SCRATCH_BYTES", 160 << 10)
    ends, a, b = [100, 700, 700, 2000], exact(F32, (M, 2048), gpu), exact(BF16, (2048, N), gpu)
    plan, offsets = plan_for(a, b), offsets_on(gpu, ends)
    assert planned(plan, a=a, b=b, offsets=offsets).family.carries
    assert_exact(plan(a, b, offsets=offsets), expected(a, b, ends))


@pytest.mark.parametrize("has_kernels", [True, False])
def test_the_epilogue_is_a_batched_products(has_kernels, device, monkeypatch):
    monkeypatch.setattr("fewbits._ops.cache.plans", {})
    monkeypatch.setattr(_portable, "has_kernels", lambda _: has_kernels)
    a, b = operands((BF16, BF16), device, along_k=False)
    total, bias = exact(F32, (len(ENDS), M, N), device), exact(F32, (len(ENDS), N), device)
    wanted = (2 * expected(a, b) + total + bias[:, None]).relu()
    plan = plan_for(a, b, activation="relu")
    assert plan(a, b, total, bias=bias, alpha=2, offsets=offsets_on(device), out=total) is total
    assert_exact(total, wanted)


@pytest.mark.parametrize("along_k", [True, False])
def test_both_kinds_of_groups_give_both_operands_gradients(along_k, device):
    shapes = [(6, 9), (9, 5)] if along_k else [(9, 6), (4, 6, 5)]
    a, b = (random(F64, shape, device).requires_grad_() for shape in shapes)
    plan, offsets = Gemm(F64, F64, activation="tanh"), offsets_on(device, [2, 2, 5, 8])
    assert torch.autograd.gradcheck(
        lambda a, b: plan(a, b, offsets=offsets, alpha=0.5), (a, b), check_forward_ad=True
    )


def test_experts_learn_from_rows_that_the_call_quantizes(device):
    x, w = random(BF16, (K, M), device), random("e4m3:row", (len(ENDS), N, M), device)
    floats, offsets = w.dequantize(BF16).requires_grad_(), offsets_on(device)
    rows, gradient = fb.quantize(x, "e4m3:row"), random(BF16, (K, N), device)
    y = Gemm("e4m3:row", "e4m3:row", BF16)(x, w.mT, offsets=offsets, in_scheme="e4m3:row")
    assert torch.equal(y, torch._grouped_mm(rows, w.mT, offsets))
    Gemm("e4m3:row", BF16, BF16)(rows, floats.mT, offsets=offsets).backward(gradient)
    for found, (i, j) in zip(floats.grad, itertools.pairwise([0, *ENDS]), strict=True):
        assert_product(found, gradient[i:j].t(), wide(rows)[i:j], sum_error=2.0**-7)
    assert torch.equal(floats.grad, torch._grouped_mm(gradient.t(), rows, offsets))


def test_empty_products_and_bad_arguments(device):
    plan, a = Gemm(F32, F32), torch.ones(4, 8, device=device)
    assert plan(a, a.t(), offsets=offsets_on(device, [])).shape == (0, 4, 4)
    assert not plan(a[:, :0], a.t()[:0], offsets=offsets_on(device, [0, 0])).any()
    with pytest.raises(ValueError, match="the end of each group along K"):
        plan(a, a.t(), offsets=offsets_on(device).long())
    with pytest.raises(ValueError, match="no simulated accumulator"):
        Gemm(F32, F32, accumulator=fb.Accumulator("bf16"))(a, a.t(), offsets=offsets_on(device))


def test_offsets_past_k_are_refused():
    plan, a, offsets = Gemm(F64, F64), torch.ones(16, 8, dtype=F64), offsets_on("cpu", [4, 9])
    with pytest.raises(ValueError, match="must rise from 0 to at most 8"):
        plan(a, a.t(), offsets=offsets)
    with emulator.emulated(), pytest.raises(RuntimeError, match="a device-side assertion fails"):
        plan(a, a.t(), offsets=offsets)


@pytest.mark.parametrize(
    "shapes", [((48, 32), (3, 32, 16)), ((16, 48), (48, 32)), ((3, 16, 32), (32, 48))], ids=str
)
@pytest.mark.parametrize("quantized", [0, 1])
def test_torchs_grouped_product_takes_either_operand_quantized(shapes, quantized, device):
    ours = [exact(BF16, each, device).requires_grad_() for each in shapes]
    ours[quantized] = exact("int8:tensor", shapes[quantized], device).to(BF16)
    theirs = [wide(x).detach().bfloat16().cpu().requires_grad_() for x in ours]
    y = torch._grouped_mm(*ours, offsets_on(device, [16, 32, 48]))
    wanted = torch._grouped_mm(*theirs, offsets_on("cpu", [16, 32, 48]))
    for each in (y, wanted):
        each.backward(torch.ones_like(each, memory_format=torch.contiguous_format))
    assert torch.equal(y.cpu(), wanted)
    assert torch.equal(ours[1 - quantized].grad.cpu(), theirs[1 - quantized].grad)


@pytest.mark.parametrize("rotated", ["a", "b", "ab"])
def test_a_group_may_end_inside_a_rotated_run(rotated, device):
    a, b = torch.randn(M, K, device=device), torch.randn(N, K, device=device)
    a, b = (fb.quantize(x, "int8:16" + ":had16" * (n in rotated)) for n, x in (("a", a), ("b", b)))
    found = Gemm(a.scheme, b.scheme)(a, b.t(), offsets=offsets_on(device))
    torch.testing.assert_close(wide(found), expected(a, b.t()), rtol=1e-4, atol=1e-4)
