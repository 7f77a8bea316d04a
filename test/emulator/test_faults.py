"""The emulator notices the faults that it is there for. Each is put into a sound kernel."""

import pytest
import torch

import emulator
import fewbits as fb
from fewbits._cuda import compiler
from gemm.products import exact, wide

WARP = {"op_class": fb.OpClass.WmmaTensorOp, "tile": (16, 64, 64)}
HOPPER = {"tile": (16, 64, 64), "stages": 2}


@pytest.mark.parametrize(
    ("choices", "sound", "faulty", "message"),
    [
        (WARP, "lesser(first_line + line, end_line - 1)", "(first_line + line)", "a read outside"),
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
    header = compiler._header
    monkeypatch.setattr(compiler, "_header", lambda name: header(name).replace(sound, faulty))
    monkeypatch.setattr(emulator, "_program", emulator._program.__wrapped__)
    a, b = exact(torch.bfloat16, (5, 1024), "cpu"), exact(torch.bfloat16, (8, 1024), "cpu", 1).t()
    plan = fb.gemm.Gemm(a.dtype, b.dtype, torch.float32, split_k=1, **choices)
    with emulator.emulated(), pytest.raises(RuntimeError, match=message):
        if not torch.equal(wide(plan(a, b)), wide(a) @ wide(b)):
            raise RuntimeError("the result is wrong")
