"""Offsets of a grouped product that fall, or pass its rows, are refused on every device."""

import subprocess
import sys

import pytest
import torch

import emulator
import fewbits as fb
from gemm.products import assert_exact, exact, wide

BF16 = torch.bfloat16
BAD = [[-5, 10, 20], [30, 10, 40], [10, 20, 41], [*range(40), *[40] * 100, 39]]


def grouped(ends, **choices):
    a, b = exact(BF16, (40, 64), "cpu"), exact("int4:32", (len(ends), 16, 64), "cpu", 1).mT
    plan = fb.gemm.Gemm(BF16, "int4:32", torch.float32, **choices)
    return plan(a, b, offsets=torch.tensor(ends, dtype=torch.int32)), wide(a), wide(b)


@pytest.mark.parametrize("ends", BAD, ids=len)
def test_the_cpu_raises(ends):
    with pytest.raises(ValueError, match="must rise from 0 to at most 40"):
        grouped(ends)


def test_torchs_grouped_product_raises_too():
    a, b = exact(BF16, (40, 64), "cpu"), exact("int4:32", (3, 16, 64), "cpu", 1).mT
    with pytest.raises(ValueError, match="must rise from 0 to at most 40"):
        torch._grouped_mm(a, b, torch.tensor(BAD[1], dtype=torch.int32))


@pytest.mark.parametrize("arch", [80, 90])
def test_a_gpus_kernels_assert(arch):
    with emulator.emulated():
        y, a, b = grouped([0, 40, 40], arch=arch)
        assert_exact(y, a @ b[1])
        for ends in BAD:
            with pytest.raises(RuntimeError, match="a device-side assertion fails"):
                grouped(ends, arch=arch)


def test_a_real_gpu_says_what_was_wrong(cuda):
    """A failed assertion ends the use of CUDA in its process, so this has one of its own."""
    script = """
import torch, fewbits as fb
x = torch.ones(2, 64, 64, dtype=torch.bfloat16, device="cuda")
offsets = torch.tensor([30, 10], dtype=torch.int32, device="cuda")
print(fb.gemm.Gemm(x.dtype, x.dtype)(x[0], x, offsets=offsets).cpu())"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode and "device-side assert" in result.stderr
    assert "offsets of a grouped product must rise" in result.stdout + result.stderr


@pytest.mark.parametrize("scheme", ["e4m3", "int8:row:zp", "mxfp8", "int8:tensor", "hif4"])
@pytest.mark.parametrize("learns", [False, True])
def test_a_quantized_out_keeps_the_rows_after_the_last_group(scheme, learns, device):
    a, b = exact(BF16, (16, 32), device).requires_grad_(learns), exact(BF16, (2, 32, 64), device)
    plan, offsets = fb.gemm.Gemm(BF16, BF16, scheme), torch.tensor([3, 8], device=device).int()
    given = {"scale": 0.5} if scheme == "int8:tensor" else {}
    out = fb.quantize(7 * exact(BF16, (16, 64), device, 2), scheme, **given)
    before, given = wide(out), {f"out_{name}": x for name, x in given.items()}
    plan(a, b, offsets=offsets, out=out, **given)
    assert torch.equal(wide(out)[8:], before[8:])
    assert torch.equal(wide(out)[:8], wide(plan(a, b, offsets=offsets, **given))[:8])
