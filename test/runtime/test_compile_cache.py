"""CompileCache, and the disk store behind the library's own."""

import gc
import os
import subprocess
import sys
import weakref
from unittest import mock

import pytest
import torch

import fewbits as fb
from fewbits import _native
from fewbits._cuda import compiler, nvrtc, store

SOURCE = '#include "numeric/prelude.h"\nextern "C" __global__ void one(int* x) { *x = 1; }\n'


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("FEWBITS_CACHE_DIR", str(tmp_path / "store"))
    return tmp_path / "store"


def compiles(source=SOURCE, target="sm_90a"):
    before = compiler.counts["compiles"]
    assert compiler.compile_kernel(source, target).image.startswith(b"\x7fELF")
    return compiler.counts["compiles"] - before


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


def test_the_key_is_the_content(folder):
    assert [compiles(), compiles()] == [1, 0]
    assert folder.stat().st_mode & 0o777 == 0o700
    assert compiles(SOURCE.replace("= 1", "= 2")) == compiles(target="sm_80") == 1
    edited = compiler._header("numeric/prelude.h") + "// changed\n"
    with mock.patch.object(compiler, "_header", return_value=edited):
        assert compiles() == 1
    with mock.patch.object(nvrtc.nvrtc(), "identity", "another compiler"):
        assert compiles() == 1
    script = f"""from fewbits._cuda.compiler import compile_kernel, counts
compile_kernel({SOURCE!r}, "sm_90a")
print(dict(counts))"""
    assert run(script).stdout == "{'disk hits': 1}\n"


@pytest.mark.parametrize(
    "damage", [lambda b: b"", lambda b: b[:-1], lambda b: b[:200] + b"?" + b[201:]]
)
def test_a_damaged_entry_is_replaced(folder, damage):
    compiles()
    (entry,) = folder.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert [compiles(), compiles()] == [1, 0]
    assert list(folder.iterdir()) == [entry]


def test_a_failed_compile_raises_with_the_log_and_stores_nothing(folder):
    with pytest.raises(RuntimeError, match='"nonsense" is undefined'):
        compiles(SOURCE.replace("= 1", "= nonsense"))
    assert not folder.exists()


def test_a_store_that_cannot_be_written_or_trusted(folder):
    full = OSError(28, "No space left on device")
    with (
        mock.patch("pathlib.Path.replace", side_effect=full),
        pytest.warns(match="No space") as seen,
    ):
        assert [compiles(), compiles()] == [1, 1]
    assert (len(seen), list(folder.iterdir())) == (1, [])
    compiles()
    folder.chmod(0o777)
    with pytest.warns(match="others can write"):
        assert compiles() == 1
    with mock.patch.dict(os.environ, FEWBITS_CACHE_SHARED="1"):
        assert compiles() == 0


def test_where_the_store_is(monkeypatch, tmp_path):
    monkeypatch.setenv("FEWBITS_CACHE_DIR", "OFF")
    assert (store.directory(), compiles(), compiles()) == (None, 1, 1)
    monkeypatch.delenv("FEWBITS_CACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert store.directory() == tmp_path / "fewbits"
    monkeypatch.setenv("XDG_CACHE_HOME", "relative")
    monkeypatch.setenv("HOME", str(tmp_path))
    assert store.directory() == tmp_path / ".cache" / "fewbits"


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
torch.Tensor.__dlpack_c_exchange_api__ = None
x = torch.tensor([[1.1, 3.0]], device="{device}")
print(fb.quantize(x.t(), "e5m2").dequantize().tolist())"""
    assert run(script).stdout == "[[1.0], [3.0]]\n"


def test_launches_find_their_kernels_in_the_cache(cuda, folder):
    cache, x = _native.runtime.kernel_cache(), torch.full((8,), 1.1, device=cuda)
    cache.clear()
    before = compiler.counts.copy()
    for _ in range(2):
        assert [fb.fake_quantize(x, "e5m2")[0].item() for _ in range(3)] == [1, 1, 1]
        assert cache.size() == 1
        cache.clear()
    assert compiler.counts - before == {"compiles": 1, "disk hits": 1}
