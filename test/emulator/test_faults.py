"""The emulator notices the faults that it is there for. Each is put into a sound kernel."""

import pytest
import torch

import emulator
import fewbits as fb
from fewbits._runtime import compiler
from gemm.products import exact, wide

WARP = {"op_class": fb.OpClass.WmmaTensorOp, "tile": (16, 64, 64)}
HOPPER = {"tile": (16, 64, 64), "stages": 2}


def plant(sound, faulty, monkeypatch):
    header = compiler._header
    monkeypatch.setattr(compiler, "_header", lambda name: header(name).replace(sound, faulty))
    monkeypatch.setattr(emulator, "_program", emulator._program.__wrapped__)


@pytest.mark.parametrize(
    ("choices", "sound", "faulty", "message"),
    [
        (
            WARP,
            "rows_left_ = from.end_row - row;",
            "rows_left_ = from.end_row - row + 1;",
            "a read outside",
        ),
        (WARP, "wait_for_copies<kStages - 2>", "wait_for_copies<kStages - 1>", "wrong"),
        (
            HOPPER,
            "* sizeof stage.b",
            "* sizeof stage.b + 16",
            "hangs",
        ),
        (HOPPER, "ptx::wgmma_wait<1>();", "ptx::wgmma_wait<2>();", "changed under wgmma"),
    ],
    ids=["bounds", "wait", "hang", "release"],
)
def test_a_fault_is_found(choices, sound, faulty, message, monkeypatch):
    plant(sound, faulty, monkeypatch)
    a, b = exact(torch.bfloat16, (5, 1024), "cpu"), exact(torch.bfloat16, (8, 1024), "cpu", 1).t()
    plan = fb.gemm.Gemm(a.dtype, b.dtype, torch.float32, split_k=1, **choices)
    with emulator.emulated(), pytest.raises(RuntimeError, match=message):
        if not torch.equal(wide(plan(a, b)), wide(a) @ wide(b)):
            raise RuntimeError("the result is wrong")


def product_of(*kinds):
    def run():
        # A late fence shows only in some orders of the warps, so there must be many steps.
        a, b = exact(kinds[0], (5, 8192), "cpu"), exact(kinds[1], (8, 8192), "cpu", 1).t()
        fb.gemm.Gemm(*kinds, torch.float32, split_k=1, tile=(16, 64, 128), stages=2)(a, b)

    return run


def gathered_convolution():
    fb.conv2d(exact("int8", (1, 3, 8, 8), "cpu"), exact("int8", (8, 3, 3, 3), "cpu"))


FENCE, MEETING = "ptx::fence_async_proxy();\n", "    __syncwarp();\n"
RELEASE = "    release();\n"
ZERO_POINTS = product_of("int8:row:zp", "int8:row")


@pytest.mark.parametrize(
    ("run", "sound", "faulty", "message"),
    [
        (ZERO_POINTS, FENCE + MEETING + RELEASE, MEETING + RELEASE, "TMA overwrites"),
        (ZERO_POINTS, FENCE + MEETING + RELEASE, MEETING + RELEASE + FENCE, "TMA overwrites"),
        (ZERO_POINTS, FENCE + MEETING + RELEASE, FENCE + RELEASE, "TMA overwrites"),
        (
            product_of(torch.bfloat16, "int4:128"),
            f"{FENCE}      if (--left",
            "if (--left",
            "TMA overwrites",
        ),
        (ZERO_POINTS, f"{FENCE}      __syncwarp();", "__syncwarp();", "reads a store.*cp.async"),
        (
            gathered_convolution,
            f"kHasGatherWarps) {FENCE}",
            "kHasGatherWarps) {}",
            "reads a store.*wgmma",
        ),
    ],
    ids=["row sums", "late fence", "early arrive", "decoding", "epilogue", "gather warps"],
)
def test_a_missing_proxy_fence_is_found(run, sound, faulty, message, monkeypatch):
    plant(sound, faulty, monkeypatch)
    with emulator.emulated(), pytest.raises(RuntimeError, match=message):
        run()
