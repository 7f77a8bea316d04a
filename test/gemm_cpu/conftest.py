import pytest


@pytest.fixture
def device():
    """These tests are of the CPU's kernels, so `backends` loops over its instruction sets."""
    return "cpu"
