import pytest

from quant.checks import without_kernels


@pytest.fixture
def everywhere(backends, device):
    """A loop over each instruction set or the GPU, and then the portable path."""

    def each():
        yield from backends()
        with without_kernels():
            yield device

    return each
