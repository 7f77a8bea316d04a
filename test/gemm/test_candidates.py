"""A plan's candidates, the choices that name each, and what a kernel shows of itself."""

import copy
import pickle
import random

import pytest
import torch

import fewbits as fb
from fewbits._native import runtime
from fewbits.conv import Conv, Conv2dProblemSize, Operator
from fewbits.gemm import Gemm, Mode
from gemm.products import assert_exact, exact, wide

BF16, F32, F64 = torch.bfloat16, torch.float32, torch.float64
ROW = "int8:row"
LARGE = (4096, 4096, 4096)
PAIRS = [
    *((BF16, each) for each in (BF16, "int4:128:zp", "nvfp4", "nf4", "mxfp6", "q4_k", ROW)),
    *((each, each) for each in (ROW, "e4m3:row", "mxfp8", F32, F64, "int12:row", fb.dtype.tf32)),
    ("e4m3:128", "e4m3:128x128"),
    (ROW, "int4:128"),
]
EXTRAS = [
    {},
    {},
    {"arch": 80},
    {"batch_invariant": True},
    {"fast_accum": True},
    {"activation": "gelu"},
    {"mode": Mode.GemmSplitKParallel},
    {"d": "mxfp8"},
]


def assert_choices_name_kernels(plan_of, keywords, size, rng):
    plan = plan_of(**keywords)
    kernels = plan.candidates(size)
    assert kernels[0] == plan.kernel(size)
    assert len({str(each.choices) for each in kernels}) == len(kernels)
    for kernel in [*{each.name: each for each in kernels[::-1]}.values(), rng.choice(kernels)]:
        again = plan_of(**keywords | kernel.choices).kernel(size)
        assert again == kernel and again.choices == kernel.choices, (keywords, size)


@pytest.mark.parametrize("seed", range(32))
def test_choices_give_a_plan_that_very_kernel(seed):
    rng = random.Random(seed)
    (a, b), extras = PAIRS[seed % len(PAIRS)], rng.choice(EXTRAS)
    size = (
        rng.choice([1, 3, 8, 40, 256, 3000]),
        rng.choice([32, 896, 4096]),
        rng.choice([256, 1024, 14336]),
    )
    assert_choices_name_kernels(Gemm, {"a": a, "b": b, "d": BF16} | extras, size, rng)


@pytest.mark.parametrize("operator", Operator, ids=str)
@pytest.mark.parametrize(("taps", "groups"), [(1, 1), (3, 1), (3, 64)])
def test_choices_name_the_kernels_of_a_convolution(operator, taps, groups):
    size = Conv2dProblemSize((8, 14, 14, 64), (64, taps, taps, 64 // groups), groups=groups)
    keywords = {"a": BF16, "b": BF16, "operator": operator}
    assert_choices_name_kernels(Conv, keywords, size, random.Random(0))


def test_candidates_come_from_every_family_and_keep_to_the_plan():
    names = {each.name for each in Gemm(BF16, "int4:128", BF16).candidates((1, 4096, 4096))}
    assert names >= {"decoding gemv", "decoding wgmma", "decoding mma.sync", "gemv", "general"}
    fixed = Gemm(ROW, ROW, tile=(64, 128, 128), op_class=fb.OpClass.TensorOp).candidates(LARGE)
    assert len(fixed) > 4 and {tuple(each.tile) for each in fixed} == {(64, 128, 128)}
    x = torch.ones(4, 4)
    (kernel,) = Gemm(F32, F32).candidates(x, x)
    assert kernel.choices == {} and kernel.ptx is kernel.sass is kernel.occupancy is None


@pytest.mark.slow
def test_a_candidate_of_each_family_computes_the_product(gpu):
    a, b = exact(BF16, (5, 512), gpu), exact("int4:128", (96, 512), gpu, 1)
    kernels = Gemm(BF16, "int4:128", F32).candidates(a, b.t())
    for kernel in {each.name: each for each in kernels[::-1]}.values():
        plan = Gemm(BF16, "int4:128", F32, **kernel.choices)
        assert plan.kernel(a, b.t()) == kernel
        assert_exact(plan(a, b.t()), wide(a) @ wide(b).t())


@pytest.mark.parametrize(
    ("choices", "message"),
    [
        ({"family": "cublas"}, "family is 'cublas'"),
        ({"family": "decoding gemv"}, "a has many rows; family='wgmma' works"),
        ({"family": "general", "op_class": fb.OpClass.TensorOp}, "there is no kernel with"),
        ({"finish": "later"}, "finish is 'later'"),
        ({"finish": "overlapped"}, "finish must be 'fragments'"),
        ({"blocks_per_sm": 3}, "blocks_per_sm must be 1 or 2"),
        ({"stream_blocks": 1000}, "blocks, in whole clusters"),
        ({"stream_blocks": 4, "stream_k": False}, "cannot go with stream_k=False"),
        ({"stream_k": True, "parallel_split_k": True}, "cannot go with parallel_split_k"),
        ({"split_k": 16, "parallel_split_k": False}, "parallel_split_k=False forbids"),
        ({"parallel_split_k": False, "mode": Mode.GemmSplitKParallel}, "cannot go with mode"),
    ],
    ids=str,
)
def test_a_choice_takes_effect_or_is_refused(choices, message):
    with pytest.raises(ValueError, match=message):
        Gemm(ROW, ROW, BF16, **choices).kernel(LARGE)


def test_a_kernel_shows_its_code_and_its_resources():
    kernel = Gemm(ROW, ROW, BF16, tile=(128, 256, 128), cluster=(1, 1)).kernel((256, 512, 4096))
    assert "wgmma.mma_async" in kernel.ptx and ".target sm_90a" in kernel.ptx
    assert "IGMMA" in kernel.sass
    assert kernel.grid[0] >= 4 and kernel.grid[1:] == (1, 1)
    assert (kernel.threads, kernel.occupancy, kernel.spills) == (384, 1, 0)
    assert Gemm(ROW, ROW, BF16, tile=(64, 64, 128), blocks_per_sm=2).kernel(LARGE).occupancy == 2
    assert pickle.loads(pickle.dumps(kernel)) == kernel


def test_occupancy_is_what_the_driver_says(cuda):
    driver = pytest.importorskip("cuda.bindings.driver")
    torch.zeros(1, device=cuda)
    kernels = Gemm(BF16, "int4:128", BF16).candidates((4, 4096, 4096))
    for kernel in {each.name: each for each in kernels}.values():
        _, module = driver.cuModuleLoadData(kernel._binary.image)
        _, function = driver.cuModuleGetFunction(module, kernel._binary.name.encode())
        limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        driver.cuFuncSetAttribute(function, limit, kernel.shared_bytes)
        _, blocks = driver.cuOccupancyMaxActiveBlocksPerMultiprocessor(
            function, kernel.threads, kernel.shared_bytes
        )
        assert kernel.occupancy == blocks, kernel


def test_a_users_cache_holds_what_is_inspected(monkeypatch):
    monkeypatch.setenv("FEWBITS_CACHE_DIR", "off")
    cache, held = fb.CompileCache(), runtime.kernel_cache().size()
    plan = Gemm(F32, F32, op_class=fb.OpClass.Simt, tile=(16, 16, 16), cache=cache)
    assert plan.registers > 0 and cache.size() == 1
    compiles = fb.kernel_store_counts().compiles
    assert copy.deepcopy(plan).registers == plan.registers
    assert (fb.kernel_store_counts().compiles, runtime.kernel_cache().size()) == (compiles, held)
    assert {plan: 1}[pickle.loads(pickle.dumps(plan))]
    with pytest.raises(TypeError, match="cache is a dict"):
        Gemm(F32, F32, cache={})


@pytest.mark.parametrize("is_compiled", [False, True])
def test_a_users_cache_holds_what_runs(cuda, is_compiled):
    x, w = exact(BF16, (40, 256), cuda), exact(ROW, (64, 256), cuda, 1)
    expected = fb.linear(x, w, in_scheme=ROW)
    cache, held = fb.CompileCache(), runtime.kernel_cache().size()
    plan = Gemm(ROW, ROW, BF16, cache=cache)

    def product(x, b):
        return plan(x, b, in_scheme=ROW)

    run = torch.compile(product, fullgraph=True, backend="aot_eager") if is_compiled else product
    assert torch.equal(run(x, w.t()), expected)
    assert cache.size() == len(plan.kernel(x, w.t(), in_scheme=ROW).launches) == 2
    assert runtime.kernel_cache().size() == held


def test_no_kernel_is_listed_twice():
    kernels = fb.gemm.Gemm(torch.bfloat16, torch.bfloat16).candidates((1, 4096, 4096))
    assert len(set(kernels)) == len(kernels) > 32


def test_tensors_on_meta_stand_for_any_call():
    x, w = torch.empty(2, 64, 9, 9, 9, device="meta"), torch.empty(32, 64, 3, 3, 3, device="meta")
    plan = fb.conv.Conv("int8", "int8:axis0", arch=89)
    kernel = plan.kernel(fb.quantize(x, "int8"), fb.quantize(w, "int8:axis0"), padding=1)
    assert (kernel.name, kernel.arch) == ("mma.sync", 89)


@pytest.mark.parametrize("kind", [fb.gemm.Gemm, fb.conv.Conv])
def test_mistaken_arguments_are_named(kind):
    plan = kind(torch.bfloat16, torch.bfloat16)
    with pytest.raises(TypeError, match="takes no keyword 'stages'; it is a keyword of the plan"):
        plan.kernel(stages=3)
    with pytest.raises(TypeError, match="a size will not do"):
        plan.tune((64, 64, 64))
