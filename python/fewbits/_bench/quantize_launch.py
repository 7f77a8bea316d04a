"""Measures the host's time for quantizing a tensor so small that the kernel takes almost none."""

from collections.abc import Callable, Iterator

import torch

from .._runtime.timing import Side, time_sides
from .._tensor import fake_quantize
from ..compat.qtorch.quant import fixed_point_quantize, float_quantize
from .harness import Result, require

_ELEMENTS = 100


def fake_quantize_host_time() -> Iterator[Result]:
    """Times stochastic rounding on the CPU, directly and through the QPyTorch drop-in."""
    # Each of the formats has only 1 and 1.25 within a step of this number.
    x = torch.full((_ELEMENTS,), 1.125, dtype=torch.float32, device="cpu")
    calls: dict[str, Callable[[int], torch.Tensor]] = {
        "fake_quantize": lambda _: fake_quantize(x, "e5m2", rounding="stochastic"),
        "qtorch's float_quantize": lambda _: float_quantize(x, 5, 2, "stochastic"),
        "qtorch's fixed_point_quantize": lambda _: fixed_point_quantize(x, 8, 2),
    }
    for name, call in calls.items():
        work = f"host time of {name}, {_ELEMENTS} elements on the CPU, stochastic"
        first, second = call(0), call(0)
        require(first.unique().tolist() == [1, 1.25] and not torch.equal(first, second), work)
        (seconds,) = time_sides([Side(name, call)], "cpu")
        yield Result(work, seconds=seconds)
