import contextlib
import os
import tempfile

import hypothesis
import pytest
import torch

import emulator
from fewbits import _native

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")

# References in float32 must be in float32.
torch.backends.cudnn.allow_tf32 = False

CUDA = pytest.param(
    "cuda",
    marks=[pytest.mark.cuda, pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")],
)


def pytest_configure(config):
    # Compiled kernels go to a folder of this run's own, which its workers share.
    if "FEWBITS_CACHE_DIR" not in os.environ:
        folder = tempfile.TemporaryDirectory(prefix="fewbits-test-")
        config.add_cleanup(folder.cleanup)
        os.environ["FEWBITS_CACHE_DIR"] = folder.name


@pytest.fixture(params=["cpu", CUDA])
def device(request):
    return request.param


@pytest.fixture(params=[CUDA])
def cuda(request):
    return request.param


@pytest.fixture(params=["emulator", CUDA])
def gpu(request, monkeypatch):
    """The device on which the GPU's GEMM kernels run."""
    monkeypatch.setattr("fewbits._ops.cache.plans", {})
    if request.param == "cuda":
        yield "cuda"
        return
    with emulator.emulated():
        yield "cpu"


@contextlib.contextmanager
def forced(isa):
    usual = _native.runtime.active_isa()
    _native.runtime.force_isa(isa)
    try:
        yield
    finally:
        _native.runtime.force_isa(usual)


@pytest.fixture(params=[*_native.runtime.supported_isas(), CUDA])
def backend(request):
    """Each instruction set of this CPU, forced, and CUDA. Its value is the device."""
    if request.param == "cuda":
        yield "cuda"
        return
    with forced(request.param):
        yield "cpu"


@pytest.fixture
def backends(device):
    """The same as a loop, `for device in backends()`, for a test whose reference is slow."""

    def each():
        for isa in _native.runtime.supported_isas()[: 1 if device == "cuda" else None]:
            with forced(isa):
                yield device

    return each
