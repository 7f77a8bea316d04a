"""Contexts, captures and forks: on a fake driver with no GPU, and on a real one."""

import functools
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import fewbits as fb
from fewbits import _native
from gemm.products import assert_exact, exact, wide
from processes import in_child

BF16, F32 = torch.bfloat16, torch.float32
FOLDER = Path(__file__).parent


@pytest.fixture(scope="module")
def scenes(tmp_path_factory):
    if torch.cuda.is_available():
        pytest.skip("the real driver is loaded in place of the fake one")
    library = tmp_path_factory.mktemp("driver") / "libcuda.so.1"
    flags = ["-std=c++17", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-o", library]
    sources = ["-I", FOLDER.parents[1] / "cpp", FOLDER / "fake_driver.cpp"]
    subprocess.run([os.environ.get("CXX", "c++"), *flags, *sources], check=True)
    path = os.pathsep.join(filter(None, [str(FOLDER.parent), os.environ.get("PYTHONPATH")]))
    command = [sys.executable, FOLDER / "on_fake_driver.py", library]
    return json.loads(subprocess.check_output(command, env=os.environ | {"PYTHONPATH": path}))


def test_a_launch_takes_the_context_of_torchs_stream(scenes):
    seen = scenes["contexts"]
    calls = ("primary", "green", "green cast", "another gpu", "green stream")
    assert [seen[call]["context"] for call in calls] == [132, 16, 16, 132, 16]


def test_a_product_is_planned_for_the_contexts_multiprocessors(scenes):
    seen = scenes["contexts"]
    assert seen["green"]["blocks"] <= 2 * 16 < seen["primary"]["blocks"]
    assert seen["another gpu"] == seen["primary"] and seen["green stream"] == seen["green"]
    assert "green context has 2 blocks at most; cluster=" in seen["large cluster"]


@pytest.mark.parametrize(("version", "overlaps"), [(12020, [1, 0]), (12030, [1, 1])])
def test_an_old_driver_captures_no_dependent_launch(version, overlaps, scenes):
    assert [launch["overlapping"] for launch in scenes[f"capture {version}"]] == overlaps


@pytest.mark.parametrize("scene", ["fork after ours", "fork after torch's"])
def test_a_forked_child_is_told_to_spawn(scene, scenes):
    assert ["'spawn'" in str(message) for message in scenes[scene]] == [True, True]


def test_a_forked_child_of_a_real_gpu_is_told_to_spawn_and_keeps_the_cpu(cuda):
    x, out = torch.ones(16, 16, device=cuda), torch.ones(16, 16, device=cuda)
    plan = fb.gemm.Gemm(F32, F32)
    plan(x, x, out=out)

    def child():
        with pytest.raises(RuntimeError, match="spawn"):
            plan(x, x, out=out)
        with pytest.raises(RuntimeError, match="spawn"):
            fb.fake_quantize(x, "e5m2", out=out)
        return fb.linear(torch.ones(1, 4), torch.ones(1, 4)).item()

    assert in_child(child) == 4


def test_a_first_call_can_be_captured(cuda):
    x, w = exact(BF16, (16, 256), cuda), exact("int4:128", (64, 256), cuda)
    _native.runtime.kernel_cache().clear()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = fb.linear(x, w, out_dtype=F32)
    x.neg_()
    graph.replay()
    assert_exact(y, wide(x) @ wide(w).t())


@functools.cache
def green_context():
    """It is kept, because torch's allocator goes on using its streams."""
    module = pytest.importorskip("torch.cuda.green_contexts")
    torch.ones(1, device="cuda")
    return module.GreenContext.create(num_sms=16, device_id=0)


def products_after_slow_writes(device):
    """Each input is written behind a long wait, so a launch on any other stream reads it stale."""
    w = exact("int4:128", (256, 8192), device)
    plans = [fb.gemm.Gemm(BF16, "int4:128", F32, split_k=count) for count in (None, 1, 8)]
    for seed, plan in enumerate(plans * 2):
        fresh = exact(BF16, (16, 8192), device, seed)
        x = torch.zeros_like(fresh)
        torch.cuda._sleep(20_000_000)
        x.copy_(fresh)
        rounded, y = fb.fake_quantize(x, "e5m2"), plan(x, w.t())
        assert_exact(rounded, fresh)
        assert_exact(y, wide(fresh) @ wide(w).t())
    return _native.runtime.current_gpu(0).multiprocessors


def test_a_green_context(cuda):
    green, whole = green_context(), products_after_slow_writes(cuda)
    green.set_context()
    try:
        assert products_after_slow_writes(cuda) == 16
    finally:
        green.pop_context()
    assert products_after_slow_writes(cuda) == whole > 16


def test_a_stream_of_a_green_context(cuda):
    if not hasattr(green := green_context(), "Stream"):
        pytest.skip("this torch's green contexts have no streams")
    with torch.cuda.stream(green.Stream()):
        assert products_after_slow_writes(cuda) == 16
