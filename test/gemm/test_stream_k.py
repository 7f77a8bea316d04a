"""Under stream-K the blocks share out steps, and add up their sums within the one kernel."""

import pytest
import torch

import fewbits as fb
from fewbits.gemm import Gemm
from gemm.products import assert_exact, assert_product, exact, planned, random, wide

BF16, F32 = torch.bfloat16, torch.float32
ZEROS, BLOCKS = ("uint8:row:zp", "int8:row:zp"), ("e4m3:128", "e4m3:128x128")
PARALLEL = {"mode": fb.gemm.Mode.GemmSplitKParallel}
FORMS = [
    (ZEROS, {"tile": (16, 64, 128)}),
    ((BF16, "int4:128:zp"), {"tile": (64, 64, 256)}),
    ((BF16, "nvfp4"), {"tile": (16, 64, 128), "arch": 80}),
    *(
        pytest.param(*form, marks=pytest.mark.slow)
        for form in [
            (BLOCKS, {"tile": (64, 64, 128), "cluster": (2, 1)}),
            ((BF16, "mxfp4"), {"tile": (128, 128, 64), "cluster": (1, 2)}),
            (ZEROS, {"tile": (64, 64, 128), "arch": 80}),
        ]
    ),
]


@pytest.mark.parametrize(("kinds", "choices"), FORMS, ids=str)
def test_every_share_of_the_tiles_gives_the_exact_product(kinds, choices, gpu):
    plan, (m, n, k) = Gemm(*kinds, F32, stream_k=True, **choices), choices["tile"]
    # There is one tile for all the blocks, fewer steps than blocks, and a wave or two and a bit.
    waves = (5, 11) if gpu == "cpu" else (77, 150, 300, 700)
    for tiles, steps in [(1, 9), (1, 1), *((each, 3) for each in waves)]:
        a = exact(kinds[0], (m - 3, steps * k), gpu)
        b = exact(kinds[1], (tiles * n - 8, steps * k), gpu, 1)
        bias = exact(F32, (len(b),), gpu)
        assert_exact(plan(a, b.t(), bias=bias), wide(a) @ wide(b).t() + bias)


def test_batches_and_tuples_are_streamed_too(gpu):
    plan = Gemm("int8:row", "int8:row", F32, stream_k=True, tile=(16, 64, 128))
    a, b = exact("int8:row", (3, 20, 400), gpu), exact("int8:row", (3, 40, 400), gpu, 1)
    assert_exact(plan(a, b.transpose(1, 2)), wide(a) @ wide(b).mT)
    weights = tuple(exact("int8:row", (n, 400), gpu, n).t() for n in (72, 16))
    assert plan.kernel(a[0], weights).stream_k
    for y, w in zip(plan(a[0], weights), weights, strict=True):
        assert_exact(y, wide(a[0]) @ wide(w))


@pytest.mark.parametrize("arch", [None, 80])
def test_a_used_workspace_raises_no_flag(arch, cuda):
    """Each call gets the memory of the one before, with other sums in it, and so does a replay."""
    plan = Gemm(BF16, "int4:128", F32, stream_k=True, arch=arch)
    xs, w = random(BF16, (2, 48, 4096), cuda), random("int4:128", (2000, 4096), cuda, 1).t()
    expected = [plan(x, w) for x in xs]
    assert_product(expected[1], xs[1], w)
    graph, streams = torch.cuda.CUDAGraph(), [torch.cuda.Stream() for _ in range(2)]
    with torch.cuda.graph(graph):
        replayed = [plan(xs[i % 2], w) for i in range(20)]
    for _ in range(20):
        graph.replay()
        beside = []
        for stream, x in zip(streams * 5, [*xs] * 5, strict=True):
            with torch.cuda.stream(stream):
                beside.append(plan(x, w))
        torch.cuda.synchronize()
        assert all(torch.equal(y, expected[i % 2]) for i, y in enumerate([*replayed, *beside]))


def test_it_is_chosen_where_whole_tiles_leave_sms_idle_and_needs_no_other_kernel():
    size, kinds = (256, 9216, 2304), (BF16, "int4:128", BF16)
    found = Gemm(*kinds).kernel(size)
    assert found.stream_k and "stream-K" in str(found) and len(found.launches) == 1
    for keywords in ({"stream_k": False}, {"split_k": 1}, {"batch_invariant": True}, PARALLEL):
        assert not Gemm(*kinds, **keywords).kernel(size).stream_k
    assert Gemm(*kinds, stream_k=True).kernel(size) == found
    chosen = planned(Gemm(*kinds), size)
    assert chosen.family.launch(chosen.config._replace(streams=0)).source == found.source
    assert Gemm(*kinds, stream_k=False).kernel((1, 4096, 4096)).name == "decoding gemv"


@pytest.mark.parametrize("size", [(512, 128, 100352), (256, 512, 100352), (512, 1024, 25088)])
def test_the_tiles_of_a_deep_product_stay_in_step_unless_it_is_asked_for(size):
    found = Gemm(BF16, BF16, BF16).kernel(size)
    assert not found.stream_k and found.split_k > 1
    assert Gemm(BF16, BF16, BF16, stream_k=True).kernel(size).stream_k


def test_what_cannot_be_streamed_is_refused():
    for keywords in ({"split_k": 2}, {"batch_invariant": True}, PARALLEL):
        with pytest.raises(ValueError, match=f"stream_k .*cannot go with {next(iter(keywords))}"):
            Gemm(BF16, BF16, stream_k=True, **keywords).kernel()
    with pytest.raises(TypeError, match="stream_k"):
        Gemm(BF16, BF16, stream_k="yes")
    for plan, k, cause in (
        (Gemm(F32, F32, stream_k=True), 512, "a is copied first"),
        (Gemm(BF16, BF16, stream_k=True), 515, "not aligned runs of 16 bytes"),
        (Gemm(BF16, BF16, stream_k=True), 2**24, "K is too long"),
        (Gemm(BF16, BF16, stream_k=True, op_class=fb.OpClass.Simt), 512, "only the wgmma and"),
    ):
        reason = plan.can_implement((512, 512, k)).reason
        assert cause in reason and reason.endswith("stream_k=False works")
