"""Times what lies between a network's layers in 8 bits, as a share of a copy's bandwidth."""

import functools
from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F

from .._expressions import Expression
from .._runtime.timing import Side
from .._tensor import QuantizedTensor
from .._tensor.quantize import quantize
from .harness import Result, cold_copies, compare, copy_sides, in_turn

DEVICES = ("cpu", "cuda")
LAST, FIRST = torch.channels_last, torch.contiguous_format
Work = Callable[..., torch.Tensor]


def run(device: str) -> Iterator[Result]:
    batch = 256 if device == "cuda" else 8
    stem, block, head = (batch, 64, 112, 112), (batch, 256, 56, 56), (8 * batch, 2048, 7, 7)
    by_channel = torch.linspace(0.02, 0.04, block[1], device=device)
    add_and_relu = Expression(lambda a, b: (a + b).relu())

    def add(scheme: str, scale: torch.Tensor | float) -> Work:
        return lambda a, b: quantize(a, scheme, scale=scale, prologue=add_and_relu, inputs=(b,))

    def requantize(scheme: str, scale: torch.Tensor | float, zero: int | None = None) -> Work:
        return lambda x: quantize(x, scheme, scale=scale, zero_point=zero)

    def max_pool(x: torch.Tensor) -> torch.Tensor:
        return F.max_pool2d(x, 3, 2, 1)

    def avg_pool(x: torch.Tensor) -> torch.Tensor:
        return F.avg_pool2d(x, 2)

    row = functools.partial(_row, device)
    yield row("max pool 3x3/2", max_pool, "uint8:zp", stem, LAST)
    yield row("max pool 3x3/2", max_pool, "e4m3:axis1", stem, LAST)
    yield row("max pool 3x3/2", max_pool, "uint8:zp", stem, FIRST)
    yield row("average pool 2x2", avg_pool, "uint8:zp", block, LAST)
    yield row("average pool 2x2", avg_pool, "uint8:zp", block, FIRST)
    yield row("global average", lambda x: F.adaptive_avg_pool2d(x, 1), "uint8:zp", head, LAST)
    yield row("relu", F.relu, "int8", block, LAST)
    yield row("requantize", requantize("uint8:zp", 0.03, 120), "int8", block, LAST)
    yield row("requantize", requantize("int8:axis1", by_channel), "int8:axis1", block, LAST)
    yield row("requantize", requantize("e4m3", 0.01), "e4m3:tensor", block, LAST)
    yield row("add, relu and requantize", add("uint8", 0.03), "int8", block, LAST, 2)
    yield row("add, relu and requantize", add("uint8", 0.03), "int8:axis1", block, LAST, 2)
    yield row("a + b to floats", torch.add, "int8", block, LAST, 2)


def _row(
    device: str,
    name: str,
    work: Work,
    scheme: str,
    shape: tuple[int, ...],
    layout: torch.memory_format,
    count: int = 1,
) -> Result:
    def new() -> QuantizedTensor:
        x = torch.empty(shape, dtype=torch.bfloat16, device=device, memory_format=layout)
        return quantize(x.normal_(), scheme).to(torch.float32)  # type: ignore[return-value]

    tensors = [new() for _ in range(count)]
    read, result = sum(q.nbytes for q in tensors), work(*tensors)
    copies = [[q.clone() for q in tensors] for _ in range(cold_copies(read))]
    # Both sides read cold memory, and write where they wrote before.
    sources = [each[0].view(torch.uint8) for each in copies]
    sources += [q.view(torch.uint8) for each in copies for q in each[1:]]
    target = torch.empty_like(sources[0])
    peers = [
        Side(side.name, in_turn(side.call, range(len(sources))), side.amount)
        for side in copy_sides(sources, [target] * len(sources), 2 * target.nbytes)
    ]

    def is_right() -> bool:
        expected = work(*(q[:2].dequantize() for q in tensors))
        return torch.allclose(result[:2], expected, rtol=0, atol=1e-6)

    return compare(
        f"{name}, {scheme}, {'channels-last' if layout is LAST else 'contiguous'}",
        Side("fewbits", in_turn(lambda own: work(*own), copies), read + result.nbytes),
        peers,
        device=device,
        check=is_right,
    )
