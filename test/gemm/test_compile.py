"""Every family compiles for each chip that it serves, and the tuned ones without spills."""

import pytest
import torch

import fewbits as fb
from fewbits._runtime.compiler import compile_kernel, target_of
from fewbits._runtime.sass import disassembled
from fewbits.gemm import Gemm
from gemm.hazards import overwritten_fragments
from gemm.products import planned

BF16 = torch.bfloat16
ARCHS = (80, 89, 90, 100, 120)
SMALL, LARGE = (16, 4096, 4096), (8192, 4096, 4096)


def launches(plan, size=None, **arguments):
    found = planned(plan, size, **arguments)
    return found.family.kernels(found.config).launches


def assert_clean(launch, arch, name):
    binary = compile_kernel(launch.source, target_of(arch))
    assert binary.name == launch.name == name
    assert (binary.spilled_bytes, binary.stack_bytes, binary.slowdowns) == (0, 0, [])
    if "decoding_wgmma.cuh" in launch.source:
        assert overwritten_fragments(disassembled(binary.image)) == []


def test_a_write_before_the_wait_for_a_wgmma_is_found():
    def found(*lines):
        steps = (x if x.endswith(":") else f"  /*0000*/  {x} ;" for x in lines)
        return overwritten_fragments("\n".join(steps))

    load, wait = "LDS.128 R10, [R2]", "WARPGROUP.DEPBAR.LE gsb0, 0x1"
    first, second = (f"HGMMA.64x8x16.F32 R24, R{x}, gdesc[UR4], R24, gsb0" for x in (12, 16))
    assert found(".L_x_0:", load, wait, first, second, "@P0 BRA `(.L_x_0)") == [load]
    assert found(".L_x_0:", wait, load, first, second, "@P0 BRA `(.L_x_0)") == []


@pytest.mark.parametrize(
    ("a", "b", "size", "choices"),
    [
        ("int8:row", "int8:row", LARGE, {}),
        ("uint8:row:zp", "int8:row:zp", LARGE, {}),
        ("e4m3:row", "e4m3:row", LARGE, {}),
        ("e4m3:row", "e5m2", (128, 4096, 4096), {"tile": (128, 128, 128), "split_k": 4}),
        ("e4m3:row", "e4m3:row", SMALL, {"fast_accum": True}),
        ("e4m3:128", "e4m3:128x128", LARGE, {}),
        ("e4m3:128", "e4m3:128x128", SMALL, {}),
        (BF16, BF16, LARGE, {"layout_b": fb.RowMajor}),
    ],
    ids=str,
)
def test_wgmma(a, b, size, choices):
    (launch,) = launches(Gemm(a, b, BF16, **choices), size)
    assert_clean(launch, 90, "fewbits_gemm_wgmma")


def test_the_general_epilogue_does_not_serialise_wgmma():
    (launch,) = launches(Gemm(torch.int8, torch.int8, torch.int8), (150, 208, 144))
    assert_clean(launch, 90, "fewbits_gemm_wgmma")


@pytest.mark.parametrize("arch", [90, 120])
def test_groups_with_a_long_epilogue(arch):
    a, b = (fb.quantize(torch.ones(shape), "int8:row") for shape in [(2048, 128), (2, 2048, 128)])
    plan = Gemm("int8:row", "int8:row", "e4m3:tensor", activation="gelu", arch=arch)
    offsets, c = torch.zeros(2, dtype=torch.int32), torch.ones(2048, 2048, dtype=BF16)
    check, launch = launches(plan, a=a, b=b.mT, c=c, bias=c[0], offsets=offsets, out_scale=0.5)
    assert_clean(check, arch, "fewbits_gemm_list_groups")
    assert_clean(launch, arch, "fewbits_gemm_wgmma" if arch == 90 else "fewbits_gemm_mma_sync")


@pytest.mark.parametrize("arch", ARCHS)
@pytest.mark.parametrize("kind", ["int8:row:zp", "e4m3:128", BF16], ids=str)
def test_mma_sync(kind, arch):
    (launch,) = launches(Gemm(kind, kind, BF16, arch=arch, op_class=fb.OpClass.WmmaTensorOp), LARGE)
    assert_clean(launch, arch, "fewbits_gemm_mma_sync")


@pytest.mark.parametrize(
    ("arch", "a", "b", "size"),
    [
        (90, BF16, "int4:128:zp", SMALL),
        (90, BF16, "nf4", LARGE),
        (90, torch.float16, "int8:row", (100352, 128, 512)),
        (90, "nvfp4", "nvfp4", (1024, 4096, 4096)),
        (90, "e4m3:row", "mxfp4", (1024, 4096, 4096)),
        (80, BF16, "nvfp4", (1024, 4096, 4096)),
        (100, torch.float32, "mxfp6", SMALL),
        (120, "int8:row", "int4:128", (1024, 4096, 4096)),
    ],
    ids=str,
)
def test_decoding(arch, a, b, size):
    launch = launches(Gemm(a, b, BF16, arch=arch), size)[0]
    assert "decoding" in launch.source
    assert_clean(launch, arch, "fewbits_gemm_wgmma" if arch == 90 else "fewbits_gemm_mma_sync")


@pytest.mark.parametrize(
    ("arch", "a", "b", "m"),
    [
        (90, BF16, "int4:128:zp", 1),
        (80, BF16, "nvfp4", 8),
        (120, torch.float32, "int4:8", 1),
        (100, "fixed12.8", "hif4", 4096),
    ],
    ids=str,
)
def test_the_gemv_and_the_floor(arch, a, b, m):
    for launch in planned(Gemm(a, b, BF16, arch=arch), (m, 4096, 4096)).launches():
        assert_clean(launch, arch, launch.name)


@pytest.mark.parametrize(
    ("arch", "a", "b", "d"),
    [
        (80, BF16, "nvfp4", "int4"),
        (90, "nf4", "hif8", BF16),
        (100, fb.dtype.cs4, fb.dtype.b1, fb.dtype.cs32),
        (120, fb.dtype.cf64, fb.dtype.tf32, fb.dtype.cbf16),
    ],
    ids=str,
)
def test_the_general_kernel_and_the_reduction(arch, a, b, d):
    plan = Gemm(a, b, d, arch=arch, split_k=2, op_class=fb.OpClass.Simt)
    found = launches(plan, SMALL)
    names = [compile_kernel(launch.source, target_of(arch)).name for launch in found]
    assert names == [launch.name for launch in found]
    assert names == ["fewbits_gemm_general", "fewbits_gemm_reduce"]


def test_a_plan_reports_its_kernel():
    plan = Gemm("int8:row", "int8:row", BF16, tile=(64, 64, 128), stages=3)
    assert "wgmma.mma_async.sync.aligned.m64n64k32.s32.s8.s8" in plan.source
    assert 32 < plan.registers <= 128
    assert 3 * 128 * 128 < plan.shared_bytes < 4 * 128 * 128
