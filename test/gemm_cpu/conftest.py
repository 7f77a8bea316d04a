import pytest
import torch


@pytest.fixture
def device():
    """These tests are of the CPU's kernels, so `backends` loops over its instruction sets."""
    return "cpu"


@pytest.fixture
def set_threads():
    usual = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(usual)
