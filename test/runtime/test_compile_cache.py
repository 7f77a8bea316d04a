"""CompileCache, NVRTC, and the choice of an instruction set."""

import gc
import os
import subprocess
import sys
import weakref

import pytest
import torch

import fewbits as fb
from fewbits import _native
from fewbits._runtime import compiler, nvrtc


def run(script, **environment):
    command = [sys.executable, "-c", f"import torch, fewbits as fb\n{script}"]
    return subprocess.run(
        command, env=os.environ | environment, capture_output=True, text=True, check=False
    )


def test_the_map():
    cache, first = fb.CompileCache(), object()
    assert (cache.at("k"), cache.size()) == (None, 0)
    assert [cache.insert("k", first), cache.insert("k", object())] == [True, False]
    assert (cache.at("k") is first, cache.size(), fb.CompileCache().size()) == (True, 1, 0)
    with pytest.raises(ValueError, match="None"):
        cache.insert("other", None)
    cache.clear()
    assert cache.size() == 0


def test_a_cycle_through_a_cache_is_collected():
    class Holder:
        pass

    holder = Holder()
    holder.cache = fb.CompileCache()
    holder.cache.insert("k", holder)
    alive = weakref.ref(holder)
    del holder
    gc.collect()
    assert alive() is None


def test_spills_are_noticed():
    """So that the tests which forbid them can fail."""
    source = """extern "C" __global__ void __launch_bounds__(1024, 2) spills(volatile float* x) {
      float held[80];
      _Pragma("unroll") for (int i = 0; i < 80; ++i) held[i] = x[i];
      _Pragma("unroll") for (int i = 0; i < 80; ++i) x[i] = held[79 - i];
    }"""
    assert compiler.compile_kernel(source, "sm_90a").spilled_bytes > 0


def test_what_is_missing_is_named_with_its_cure(monkeypatch):
    monkeypatch.setenv("FEWBITS_NVRTC", "/no/such/libnvrtc.so")
    with pytest.raises(RuntimeError, match=r"NVRTC.*/no/such.*pip install nvidia-cuda-nvrtc"):
        nvrtc.nvrtc.__wrapped__()
    with pytest.raises(RuntimeError, match=r"7\.5.*8\.0"):
        compiler.target_of(75)
    if not os.path.exists("/proc/driver/nvidia") and not torch.cuda.is_available():
        with pytest.raises(RuntimeError, match="NVIDIA driver"):
            _native.runtime.gpu(0)


def test_an_instruction_set_can_be_forced():
    script = "print(fb._native.runtime.active_isa())"
    assert run(script, FEWBITS_CPU_ISA="Baseline").stdout == "baseline\n"
    assert (
        "FEWBITS_CPU_ISA is 'mmx', but this CPU runs only"
        in run(script, FEWBITS_CPU_ISA="mmx").stderr
    )


def test_tensors_cross_without_the_exchange_api_of_newer_torch(device):
    script = f"""
def as_in_torch_2_9(tensor, to_dlpack=torch.utils.dlpack.to_dlpack):
    assert "float8" not in str(tensor.dtype)
    return to_dlpack(tensor)

torch.Tensor.__dlpack_c_exchange_api__, torch.utils.dlpack.to_dlpack = None, as_in_torch_2_9
x = torch.tensor([[1.1, 3.0]], device="{device}")
print(fb.quantize(x.t(), "e5m2").dequantize().tolist())
for dtype in (torch.float8_e4m3fn, torch.float8_e5m2):
    print(fb.linear(x.to(dtype), x.to(dtype)).item())"""
    assert run(script).stdout == "[[1.0], [3.0]]\n10.265625\n10.0\n"


def test_launches_find_their_kernels_in_the_cache(cuda, tmp_path, monkeypatch):
    monkeypatch.setenv("FEWBITS_CACHE_DIR", str(tmp_path))
    cache, x = _native.runtime.kernel_cache(), torch.full((8,), 1.1, device=cuda)
    cache.clear()
    before = compiler.counts.copy()
    for _ in range(2):
        assert [fb.fake_quantize(x, "e5m2")[0].item() for _ in range(3)] == [1, 1, 1]
        # These are the kernel's binary, and the launch that was made from it.
        assert cache.size() == 2
        cache.clear()
    assert compiler.counts - before == {"misses": 1, "compiles": 1, "hits": 1}
