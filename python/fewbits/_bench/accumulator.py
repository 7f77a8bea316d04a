"""Times simulated accumulators beside a float32 product."""

from collections.abc import Iterator

import torch

from .._quant import Accumulator, TensorCore
from .._runtime.timing import Side, time_sides
from .._tensor import fake_quantize
from ..gemm._functional import linear
from .gemm import is_product
from .harness import Result, compare, require

DEVICES = ("cpu", "cuda")
_HALF = Accumulator("e5m10")
_OTHERS = (
    Accumulator("e5m10", "toward_zero"),
    Accumulator("e5m10", "stochastic", seed=0),
    Accumulator("e5m10", chunk=16),
    Accumulator("fixed24.12"),
)


def run(device: str) -> Iterator[Result]:
    # The operands may stay in cache, since each of their elements is in a thousand products.
    side = 1024 if device == "cpu" else 4096
    x, w = torch.randn(2, side, side, device=device)
    if device == "cpu":
        yield _row(x, w, _HALF)
        yield _row(x.half().float(), w.half().float(), _HALF, ", 16-bit values")
        yield from (_row(x, w, accumulator) for accumulator in _OTHERS)
    else:
        work = f"{_HALF}, {side}^3"
        require(_is_right(x, w, _HALF), work)
        (seconds,) = time_sides([Side("", lambda _: linear(x, w, accumulator=_HALF))], device)
        yield Result(work, seconds=seconds)
    yield _tensor_core_row(x.half(), w.half())


def _tensor_core_row(x: torch.Tensor, w: torch.Tensor) -> Result:
    def call(_: int) -> torch.Tensor:
        return linear(x, w, out_dtype=torch.float32, accumulator=TensorCore("h100"))

    work = f"TensorCore('h100'), float16, {len(x)}^3"
    require(is_product(call(0), x, w, 2.0**-16), work)
    (seconds,) = time_sides([Side("", call)], x.device.type)
    return Result(work, seconds=seconds)


def _row(x: torch.Tensor, w: torch.Tensor, accumulator: Accumulator, note: str = "") -> Result:
    columns = w.t().contiguous()
    return compare(
        f"{accumulator.format}, {accumulator.rounding}, chunk {accumulator.chunk}{note}",
        Side("fewbits", lambda _: linear(x, w, accumulator=accumulator)),
        [Side("matmul", lambda _: x @ w.t()), Side("matmul", lambda _: x @ columns)],
        device="cpu",
        check=lambda: _is_right(x, w, accumulator),
    )


def _is_right(x: torch.Tensor, w: torch.Tensor, accumulator: Accumulator) -> bool:
    """Checks eight rows against a loop in float64. A stochastic sum need only be near."""
    step = len(x) // 8 + 1
    y, rows, w = linear(x, w, accumulator=accumulator)[::step], x[::step].double(), w.double()
    if accumulator.rounding == "stochastic":
        return bool((y - rows @ w.t()).std() < 0.02 * y.std())
    total = torch.zeros_like(y, dtype=torch.float64)
    for a, b in zip(*(each.split(accumulator.chunk, 1) for each in (rows, w)), strict=True):
        total = fake_quantize(total + a @ b.t(), accumulator.format, rounding=accumulator.rounding)
    return torch.equal(y.double(), total)
