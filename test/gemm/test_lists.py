"""Lists of products, whose entries have their own sizes and share launches on a GPU."""

import pytest
import torch

import fewbits as fb
from fewbits.gemm import Gemm
from gemm.products import assert_exact, exact, wide

BF16, F32, F64 = torch.bfloat16, torch.float32, torch.float64
SIZES = [(130, 64, 256), (72, 144, 768), (200, 48, 512), (9, 272, 256)]


def operands(a, b, sizes, device):
    xs = [exact(a, (m, k), device, seed) for seed, (m, _, k) in enumerate(sizes)]
    return xs, [exact(b, (n, k), device, 9 + seed).t() for seed, (_, n, k) in enumerate(sizes)]


def assert_products(results, xs, ws):
    assert type(results) is list
    for result, x, w in zip(results, xs, ws, strict=True):
        assert_exact(result, wide(x) @ wide(w))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("a", "b", "choices", "launches"),
    [
        (BF16, BF16, {}, 1),
        (BF16, BF16, {"arch": 80}, 1),
        ("int8:row", "int8:row", {"tile": (64, 64, 128)}, 1),
        (BF16, "nvfp4", {}, 1),
        (F32, F32, {}, 3),
        (F64, F64, {}, 1),
        (BF16, BF16, {"split_k": 2, "parallel_split_k": True}, 8),
    ],
    ids=str,
)
def test_entries_of_their_own_sizes_share_a_launch(gpu, a, b, choices, launches):
    plan = Gemm(a, b, F64 if a is F64 else F32, **choices)
    xs, ws = operands(a, b, SIZES, gpu)
    assert len(plan.kernel(xs, ws).launches) == launches
    for _ in range(2):
        assert_products(plan(xs, ws), xs, ws)


def test_odd_empty_and_deep_entries_take_kernels_of_their_own(gpu):
    sizes = [*SIZES[:2], (5, 7, 9), (0, 8, 8), (3, 8, 0), (1, 64, 64), (2, 16, 8192), (70, 33, 100)]
    xs, ws = operands(BF16, BF16, sizes, gpu)
    assert_products(Gemm(BF16, BF16, F32)(xs, ws), xs, ws)


def test_each_entry_has_its_own_epilogue_operands(gpu):
    xs, ws = operands(BF16, "int8:row", SIZES, gpu)
    cs = [exact(F32, (m, n), gpu) for m, n, _ in SIZES]
    biases = [exact(F32, (n,), gpu) for _, n, _ in SIZES]
    plan = Gemm("int8:row", "int8:row", "int8", epilogue=lambda y, s: y.relu() * s)
    keywords = {"in_scheme": "int8:row", "out_scale": 0.5, "inputs": (0.25,), "beta": 2}
    assert "for 4 of the list's entries" in str(plan.kernel(xs, ws, cs, bias=biases, **keywords))
    results = plan(xs, ws, cs, bias=biases, **keywords)
    for found, x, w, c, bias in zip(results, xs, ws, cs, biases, strict=True):
        assert torch.equal(wide(found), wide(plan(x, w, c, bias=bias, **keywords)))


def test_a_long_list_takes_several_launches(gpu):
    xs, ws = operands(BF16, BF16, [(16, 16 + 8 * (i % 3), 64) for i in range(90)], gpu)
    plan = Gemm(BF16, BF16, F32)
    assert len(plan.kernel(xs, ws).launches) == 2
    assert len(plan.kernel(xs[:64], ws[:64]).launches) == 1
    assert_products(plan(xs, ws), xs, ws)


def test_every_entry_reads_its_operands_as_they_were(gpu):
    xs, ws = operands(F32, F32, [(32, 32, 32)] * 3, gpu)
    before = [x.clone() for x in xs]
    assert_products(Gemm(F32, F32)(xs, ws, out=[xs[1], xs[2], xs[0]]), before, ws)


def test_the_choices_of_a_lists_candidates_name_them(gpu):
    xs, ws = operands(BF16, BF16, SIZES[:2], gpu)
    kernels = Gemm(BF16, BF16).candidates(xs, ws)
    assert len(kernels) > 5 and kernels[0].grid[1] == 2
    assert Gemm(BF16, BF16, **kernels[3].choices).kernel(xs, ws) == kernels[3]


def test_a_list_in_a_graph_and_tuned(cuda):
    xs, ws = operands(BF16, BF16, SIZES * 16, cuda)
    plan = Gemm(BF16, BF16, F32)
    with fb.gemm._gpu.records.set_aside():
        assert "tune() chose" in str(plan.tune(xs, ws, candidates=3))
        plan(xs, ws)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            results = plan(xs, ws)
    xs[5].neg_()
    graph.replay()
    assert_products(results, xs, ws)
