import os

import pytest

import fewbits as fb
from fewbits.webgpu import _devices


@pytest.fixture(scope="session")
def gpu():
    """The default adapter's device. Without one a test is skipped, unless one is required."""
    try:
        return _devices.device_of(_devices.find_adapter(None, "the tests"))
    except (ImportError, RuntimeError) as error:
        stop = pytest.fail if os.environ.get("FEWBITS_REQUIRE_WEBGPU") == "1" else pytest.skip
        stop(str(error))


@pytest.fixture(scope="session")
def webgpu(gpu):
    return fb.webgpu


@pytest.fixture
def cramped(gpu, monkeypatch):
    """Limits so low that small tensors are split as the largest are."""
    monkeypatch.setattr(gpu, "page_bytes", 16384)
    monkeypatch.setattr(gpu, "binding_bytes", 6144)
    monkeypatch.setattr(gpu, "groups_per_axis", 2)
