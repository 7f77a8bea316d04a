"""Float32 tensors of 24 elements that have no memory behind them."""

import pytest
import torch
from torch._subclasses import FakeTensorMode


def _fake():
    with FakeTensorMode():
        return torch.empty(30)[6:]


def _resized(left):
    tensor = torch.ones(30)[6:]
    tensor.untyped_storage().resize_(left)
    return tensor


_MAKERS = {
    "meta": lambda: torch.empty(24, device="meta"),
    "fake": _fake,
    "zero": lambda: torch._efficientzerotensor(24),
    "slice of zero": lambda: torch._efficientzerotensor(30)[6:],
    "freed": lambda: _resized(0),
    "shrunk": lambda: _resized(100),
}

each_maker = pytest.mark.parametrize("make", _MAKERS.values(), ids=_MAKERS)


def refused():
    return pytest.raises((TypeError, ValueError), match=r"plain tensor|freed or resized|on meta")
