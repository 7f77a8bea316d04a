"""Convolution on ResNet-50's layers: beside oneDNN on the CPU, and beside cuDNN on a GPU."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from .. import _native
from .._tensor.from_codes import from_codes
from .._tensor.quantize import quantize
from ..conv import Conv, Operator
from ..conv._functional import conv2d
from .harness import Result, Side, cold_copies, compare, geometric_mean

DEVICES = ("cpu", "cuda")
_LAST = torch.channels_last


class Layer(NamedTuple):
    side: int
    channels: int
    filters: int
    taps: int
    stride: int = 1
    groups: int = 1

    def __str__(self) -> str:
        kind = "depthwise" if self.groups > 1 else f"to {self.filters}"
        step = f"/{self.stride}" if self.stride > 1 else ""
        return f"{self.side}x{self.side}x{self.channels} {kind}, {self.taps}x{self.taps}{step}"

    @property
    def steps(self) -> tuple[Any, Any, Any, Any]:
        """The stride, padding, dilation and groups."""
        return [self.stride] * 2, [self.taps // 2] * 2, [1, 1], self.groups

    def shapes(self, batch: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
        weight = (self.filters, self.channels // self.groups, self.taps, self.taps)
        return (batch, self.channels, self.side, self.side), weight


def _resnet50() -> Iterator[Layer]:
    yield Layer(224, 3, 64, 7, 2)
    yield from (Layer(56, 64, 64, 1), Layer(56, 64, 64, 3), Layer(56, 64, 256, 1))
    yield Layer(56, 256, 64, 1)
    for side, width in ((28, 128), (14, 256), (7, 512)):
        yield Layer(2 * side, 2 * width, width, 1)
        yield Layer(2 * side, width, width, 3, 2)
        yield Layer(side, width, 4 * width, 1)
        yield Layer(2 * side, 2 * width, 4 * width, 1, 2)
        yield Layer(side, 4 * width, width, 1)
        yield Layer(side, width, width, 3)


RESNET50 = tuple(_resnet50())
# Of MobileNetV2.
DEPTHWISE = tuple(
    Layer(side, channels, channels, 3, stride, channels)
    for side, channels, stride in (
        (112, 32, 1),
        (112, 96, 2),
        (56, 144, 1),
        (14, 384, 1),
        (7, 960, 1),
    )
)


def run(device: str) -> Iterator[Result]:
    if device == "cpu":
        if not torch.backends.mkldnn.is_available():
            return
        # Without a byte dot product oneDNN lets its pair sums saturate, which we may not.
        target = 0.9 if _native.runtime.active_isa() in ("avx512", "neon") else 0.7
        for batch in (1, 16):
            yield from _table(f"int8, batch {batch}", RESNET50, target, cpu_row, batch)
        yield from _table("int8 depthwise, batch 1", DEPTHWISE, None, cpu_row, 1)
        return
    with torch.backends.cudnn.flags(enabled=True, benchmark=True):
        for element in ("int8", "e4m3"):
            yield from _table(f"{element}, batch 128", RESNET50, 1.5, forward_row, 128, element)
        for operator in (Operator.dgrad, Operator.wgrad):
            name = f"bfloat16 {operator.name}, batch 128"
            yield from _table(name, RESNET50, 0.7, gradient_row, 128, operator)


def _table(
    name: str, layers: tuple[Layer, ...], target: float | None, row: Any, *arguments: Any
) -> Iterator[Result]:
    results = []
    for layer in layers:
        results.append(row(layer, *arguments))
        yield results[-1]
    yield geometric_mean(name, results, target)


def cpu_row(layer: Layer, batch: int) -> Result:
    """uint8 in and out, with a scale for each filter, a bias and ReLU."""
    input_shape, weight_shape = layer.shapes(batch)
    codes = torch.randint(0, 256, input_shape, dtype=torch.uint8).contiguous(memory_format=_LAST)
    filters = torch.randint(-128, 128, weight_shape, dtype=torch.int8)
    scale, bias = (torch.rand(layer.filters) + 0.5) / 128, torch.randn(layer.filters)
    out_scale = filters[0].numel() ** 0.5 / 64
    count = cold_copies(codes.nbytes + filters.nbytes)
    inputs = [codes.clone() for _ in range(count)]
    x = from_codes(codes, "uint8", scale=1 / 64, zero_point=0)
    weight = from_codes(filters.contiguous(memory_format=_LAST), "int8:axis0", scale=scale)
    pairs: list[tuple[Any, Any]] = [(x.clone(), weight.clone()) for _ in range(count)]
    result: dict[str, Any] = {"out_scheme": "uint8", "out_scale": out_scale, "out_zero_point": 0}

    def ours(index: int) -> Any:
        return conv2d(*pairs[index], bias, *layer.steps, activation="relu", **result)

    def check() -> bool:
        sums = F.conv2d(codes[-1:].double(), filters.double(), None, *layer.steps).float()
        y = (sums * (scale / 64)[:, None, None] + bias[:, None, None]).relu()
        return torch.equal(ours(0).codes()[-1:], (y / out_scale).round().clamp(max=255).byte())

    onednn, zeros = torch.ops.onednn, torch.zeros(layer.filters, dtype=torch.int64)
    packed = [
        onednn.qconv_prepack(filters, scale, 1 / 64, 0, *layer.steps, input_shape) for _ in inputs
    ]
    rest: tuple[Any, ...] = (scale, zeros, bias, *layer.steps, out_scale, 0, None, "relu", [], "")

    def pointwise(index: int) -> Any:
        return onednn.qconv_pointwise(inputs[index], 1 / 64, 0, packed[index], *rest)

    sides = [
        Side("fewbits", _in_turn(ours, count)),
        Side("oneDNN qconv", _in_turn(pointwise, count)),
    ]
    return compare(f"{batch} x {layer}", sides[0], sides[1:], device="cpu", check=check)


def _in_turn(call: Callable[[int], object], count: int) -> Callable[[int], object]:
    """Each call takes the next copy, as a whole turn through them would outlast a round."""
    indices = itertools.cycle(range(count))
    return lambda _: call(next(indices))


def _random(shape: tuple[int, ...], dtype: torch.dtype, device: str) -> torch.Tensor:
    return torch.randn(shape, dtype=dtype, device=device).contiguous(memory_format=_LAST)


def forward_row(layer: Layer, batch: int, element: str, device: str = "cuda") -> Result:
    """8 bits in and out, with a bias and ReLU, against cuDNN's float16 with neither."""
    plain = [_random(shape, torch.float16, device) for shape in layer.shapes(batch)]
    bias, out_scale = torch.randn(layer.filters, device=device), plain[1][0].numel() ** 0.5 / 24
    count = cold_copies(plain[0].numel() + plain[1].numel())
    halves = [(plain[0].clone(), plain[1].clone()) for _ in range(count)]
    pairs: list[tuple[Any, Any]] = [
        (quantize(x, f"{element}:tensor"), quantize(w, f"{element}:axis0")) for x, w in halves
    ]
    result: dict[str, Any] = {"out_scheme": element, "out_scale": out_scale}

    def ours(index: int) -> Any:
        return conv2d(*pairs[index], bias, *layer.steps, activation="relu", **result)

    def check() -> bool:
        x, weight = (each.dequantize(torch.float32) for each in pairs[0])
        ends = [0, -1]
        y = F.conv2d(x[ends].double(), weight.double(), bias.double(), *layer.steps).relu()
        y = y.clamp(max=out_scale * pairs[0][0].scheme.element.max)
        # Half a step of either format, and the error of an fp8 sum.
        bound = out_scale * 0.6 + (y / 16 if element == "e4m3" else 0)
        return bool(((ours(0).dequantize(torch.float32)[ends] - y).abs() <= bound).all())

    peer = Side("cuDNN float16", lambda index: F.conv2d(*halves[index], None, *layer.steps))
    work, side = f"{element}, {layer}", Side("fewbits", ours)
    return compare(work, side, [peer], device=device, check=check, copies=count)


def gradient_row(layer: Layer, batch: int, operator: Operator, device: str = "cuda") -> Result:
    x, weight = (_random(shape, torch.bfloat16, device) for shape in layer.shapes(batch))
    side = -(-layer.side // layer.stride)
    gradient = _random((batch, layer.filters, side, side), torch.bfloat16, device)
    which = int(operator is Operator.wgrad)
    count = cold_copies(gradient.nbytes + (weight, x)[which].nbytes)
    triples = [[each.clone() for each in (gradient, x, weight)] for _ in range(count)]
    plan = Conv(torch.bfloat16, torch.bfloat16, operator=operator)
    stride, padding, dilation, groups = layer.steps

    def ours(index: int) -> Any:
        operands, shape = (triples[index][0], triples[index][2 - which]), (x, weight)[which].shape
        return plan(*operands, stride=stride, padding=padding, shape=shape)

    def torchs(*triple: torch.Tensor) -> Any:
        rest = (None, stride, padding, dilation, False, [0, 0], groups)
        return torch.ops.aten.convolution_backward(*triple, *rest, [not which, which, False])[which]

    def check() -> bool:
        expected = torchs(*(each.float() for each in triples[0]))
        # Rounding to bfloat16, and the error of either sum as a share of a typical result.
        bound = (expected.abs() + expected.std()) * 2.0**-7
        return bool(((ours(0) - expected).abs() <= bound).all())

    peer = Side("cuDNN", lambda index: torchs(*triples[index]))
    work, own = f"{operator.name}, {layer}", Side("fewbits", ours)
    return compare(work, own, [peer], device=device, check=check, copies=count)
