import contextlib
import gc
import os
import tempfile

import hypothesis
import pytest
import torch

import emulator
from instruction_sets import EVERY_ISA, WIDTHS, forced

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
    # The workers share the cores, where OpenMP's spinning threads make some tests 7 times slower.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    # Compiled kernels go to a folder of this run's own, which its workers share.
    if "FEWBITS_CACHE_DIR" not in os.environ:
        folder = tempfile.TemporaryDirectory(prefix="fewbits-test-")
        config.add_cleanup(folder.cleanup)
        os.environ["FEWBITS_CACHE_DIR"] = folder.name


def pytest_collection_finish():
    # Each full pass of the collector would otherwise spend a second on the modules and the tests.
    gc.freeze()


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


@pytest.fixture
def place(device):
    """The device on which the two-form kernel runs. The emulator runs it for the CPU's tensors."""
    with emulator.emulated_forms() if device == "cpu" else contextlib.nullcontext():
        yield device


@pytest.fixture(params=[*WIDTHS, CUDA])
def backend(request):
    """Each width of this CPU's vectors, forced, and CUDA. Its value is the device."""
    if request.param == "cuda":
        yield "cuda"
        return
    with forced(request.param):
        yield "cpu"


@pytest.fixture
def backends(device, request):
    """The same as a loop, `for device in backends()`, for a test whose reference is slow."""
    isas = EVERY_ISA if request.node.get_closest_marker("every_isa") else WIDTHS

    def each():
        for isa in isas[: 1 if device == "cuda" else None]:
            with forced(isa):
                yield device

    return each


@pytest.fixture
def set_threads():
    usual = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(usual)
