"""Other versions of NVRTC and of the host's compiler, and chips that NVRTC does not know."""

import ctypes
import shutil
import subprocess
from pathlib import Path

import pytest
import torch

import fewbits as fb
from fewbits import _native
from fewbits._runtime import compiler, nvrtc
from gemm.products import assert_exact, exact, wide

BF16, F32 = torch.bfloat16, torch.float32
SOURCE = 'extern "C" __global__ void fill(int* x) { *x = 1; }'


def forget_chips_after(last, monkeypatch):
    known = tuple(each for each in nvrtc.nvrtc().capabilities if each <= last)
    monkeypatch.setattr(nvrtc.nvrtc(), "capabilities", known)


@pytest.mark.parametrize("arch", [87, 103, 110, 121])
def test_a_plan_takes_any_chips_arch(arch):
    kernel = fb.gemm.Gemm("e4m3:row", "e4m3:row", BF16, arch=arch).kernel((64, 256, 256))
    assert (kernel.arch, kernel.name) == (arch, "mma.sync")
    assert ("widened" in str(kernel)) == (arch == 87)
    binary = compiler.compile_kernel(kernel.source, compiler.target_of(arch))
    assert binary.name == "fewbits_gemm_mma_sync"


@pytest.mark.parametrize(
    ("last", "chip", "generation"), [(90, 120, 90), (89, 100, 80), (90, 990, 90)]
)
def test_a_chip_newer_than_nvrtc_gets_ptx(last, chip, generation, monkeypatch):
    forget_chips_after(last, monkeypatch)
    for _ in ("compiled", "stored"):
        binary = compiler.compile_kernel(SOURCE, compiler.target_of(chip))
        assert binary.name == "fill" and f".target sm_{generation}\n".encode() in binary.image
    with pytest.raises(RuntimeError, match=r"^[^\n]*pip install[^\n]*$"):
        _ = binary.registers


def test_the_driver_compiles_that_ptx(cuda, monkeypatch, request):
    cache = _native.runtime.kernel_cache()
    cache.clear()
    request.addfinalizer(cache.clear)
    monkeypatch.setattr(nvrtc.nvrtc(), "capabilities", (80,))
    for kinds in [("e4m3:row", "e4m3:row"), (BF16, "nvfp4")]:
        a, b = exact(kinds[0], (70, 256), cuda), exact(kinds[1], (72, 256), cuda, 1).t()
        assert_exact(fb.gemm.Gemm(*kinds, F32, arch=80)(a, b), wide(a) @ wide(b))


def test_a_failed_compile_shows_no_source():
    with pytest.raises(RuntimeError, match="nonsense") as failure:
        compiler.compile_kernel(f"// a first line\n{SOURCE}\n" + "nonsense x;\n" * 999, "sm_80")
    assert "a first line" not in str(failure.value) and len(str(failure.value)) < 2100


def test_an_nvrtc_without_fp8_instructions_gets_one_line(monkeypatch):
    def report_12_1(self, name, major, minor):
        for place, number in ((major, 12), (minor, 1)):
            ctypes.cast(place, ctypes.POINTER(ctypes.c_int))[0] = number

    monkeypatch.setattr(nvrtc.Nvrtc, "_call", report_12_1)
    with pytest.raises(RuntimeError, match=r"^.*NVRTC 12\.1, and 12\.4 or later.*pip install.*$"):
        nvrtc.nvrtc.__wrapped__()


@pytest.mark.skipif(not (shutil.which("cmake") and shutil.which("g++")), reason="no CMake or GCC")
def test_cmake_says_which_compilers_work(tmp_path):
    as_gcc_9 = ["-DCMAKE_CXX_COMPILER=g++", "-DCMAKE_CXX_FLAGS=-w -U__GNUC__ -D__GNUC__=9"]
    command = ["cmake", "-S", Path(__file__).parents[2], "-B", tmp_path, *as_gcc_9]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode and "GCC 10 or later, or Clang 16" in " ".join(result.stderr.split())
