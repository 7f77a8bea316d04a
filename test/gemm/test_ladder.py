"""A few kernels cover a pair of schemes at every size, and compile ahead of their calls."""

import collections
import subprocess
import sys
import threading

import pytest
import torch

import fewbits as fb
from fewbits._runtime import background, compiler
from fewbits.gemm import Gemm, _ahead
from gemm.products import planned, random

BF16 = torch.bfloat16
LLAMA = [(1024, 4096), (4096, 4096), (14336, 4096), (4096, 14336)]
ROWS = [1, 5, 11, 30, 47, 90, 130, 333, 777, 1461, 5000]


@pytest.mark.parametrize(
    "kinds",
    [(BF16, "int4:128"), ("e4m3:row", "e4m3:row"), ("int8:row", "int4:128")],
    ids=str,
)
def test_the_kernels_that_compile_ahead_cover_every_size(kinds):
    plan = Gemm(*kinds, BF16)
    first = planned(plan, (20, *LLAMA[0]))
    load = _ahead.Load(id, -1)
    layer = _ahead.Layer(first.problem, first.family.chip, first.family.constraints, load)
    listed = {*layer.plan_usual_ranges()}
    assert {x.source for m in ROWS for x in planned(plan, (m, *LLAMA[0])).launches()} <= listed
    used = {x.source for m in ROWS for n, k in LLAMA for x in planned(plan, (m, n, k)).launches()}
    assert len(used | listed) <= 9


def test_a_kernel_is_compiled_once_however_many_threads_want_it(monkeypatch, tmp_path):
    monkeypatch.setenv("FEWBITS_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    sources = [f'extern "C" __global__ void kernel_{i}() {{}}' for i in range(4)]
    before = fb.kernel_store_counts().compiles
    background.compile_in_background([*sources, "not a kernel"], "sm_80")
    assert compiler.compile_kernel(sources[0], "sm_80").name == "kernel_0"
    for thread in threading.enumerate():
        if thread.name == "fewbits-compile":
            thread.join()
    assert fb.kernel_store_counts().compiles == before + 4
    assert compiler.compile_kernel(sources[3], "sm_80").name == "kernel_3"
    assert fb.kernel_store_counts().compiles == before + 4


@pytest.mark.slow
def test_a_process_does_not_wait_for_kernels_that_it_never_used(tmp_path, monkeypatch):
    monkeypatch.setenv("FEWBITS_CACHE_DIR", str(tmp_path))
    script = """
import torch
from fewbits._runtime import compile_in_background
torch.set_num_threads(2)
compile_in_background([f'extern "C" __global__ void k{i}() {{}}' for i in range(5000)], "sm_80")"""
    subprocess.run([sys.executable, "-c", script], check=True)
    assert len(list(tmp_path.iterdir())) < 100


def test_new_lengths_compile_nothing_after_a_layers_first_call(cuda, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 5)
    w, x = random("int4:64:bf16", (1024, 1024), cuda), random(BF16, (ROWS[-1], 1024), cuda)
    fb.linear(x[:20], w)
    for thread in threading.enumerate():
        if thread.name == "fewbits-compile":
            thread.join()
    before = fb.kernel_store_counts().compiles
    for m in ROWS:
        fb.linear(x[:m], w)
    assert fb.kernel_store_counts().compiles == before


def test_a_layer_is_planned_ahead_once_and_only_for_a_few_shapes(monkeypatch):
    batches = []
    monkeypatch.setattr(_ahead, "planned_ahead", collections.defaultdict(dict))
    monkeypatch.setattr(_ahead, "compile_in_background", lambda sources, _: batches.append(sources))
    monkeypatch.setattr(_ahead, "_MOST_SHAPES", 2)
    plan = Gemm("int8:row", "int4:128", BF16, activation="silu")

    def layer(*size):
        found = planned(plan, size, in_scheme="int8:row")
        load = _ahead.Load(id, 0)
        return _ahead.layer_of(found.problem, found.family.chip, plan._product.constraints, load)

    assert layer(1, 1024, 1024) is layer(77, 1024, 1024)
    layer(5, 64, 64), layer(5, 1024, 2048), layer(5, 1024, 3072)
    assert len(batches) == 2
