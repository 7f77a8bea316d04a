"""Times ResNet-50's convolutions, beside oneDNN on the CPU and cuDNN on a GPU."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple, cast

import torch
import torch.nn.functional as F

from .._runtime.timing import Side
from .._tensor import QuantizedTensor
from .._tensor.from_codes import from_codes
from .._tensor.quantize import quantize
from ..conv import Conv, Operator
from ..conv._functional import conv2d
from . import transposed
from .harness import Result, cold_copies, compare, geometric_mean, in_turn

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
        kind = f"to {self.filters}" + f" in {self.groups} groups" * (self.groups > 1)
        step = f"/{self.stride}" if self.stride > 1 else ""
        return f"{self.side}x{self.side}x{self.channels} {kind}, {self.taps}x{self.taps}{step}"

    @property
    def steps(self) -> tuple[list[int], list[int], list[int], int]:
        """Returns the stride, the padding, the dilation and the groups."""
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
# These are layers of MobileNetV2.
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
# These are a layer of ConvNeXt-T, and one with two filters for each channel.
OTHER_DEPTHWISE = (Layer(56, 96, 96, 7, 1, 96), Layer(56, 64, 128, 3, 1, 64))
# These are layers of ResNeXt-50.
GROUPED = (
    *(Layer(56 >> i, 128 << i, 128 << i, 3, 1, 32) for i in range(4)),
    Layer(56, 256, 256, 3, 2, 32),
)

# These are all the distinct layers with groups of three networks.
WITH_GROUPS = {
    "ResNeXt-50": (*GROUPED, Layer(28, 512, 512, 3, 2, 32), Layer(14, 1024, 1024, 3, 2, 32)),
    "MobileNetV2": (
        *DEPTHWISE,
        *(Layer(side, c, c, 3, 1, c) for side, c in ((28, 192), (14, 576))),
        *(Layer(side, c, c, 3, 2, c) for side, c in ((56, 144), (28, 192), (14, 576))),
    ),
    "ConvNeXt-T": tuple(Layer(56 >> i, 96 << i, 96 << i, 7, 1, 96 << i) for i in range(4)),
}


def run(device: str) -> Iterator[Result]:
    with torch.backends.cudnn.flags(enabled=True, benchmark=True):
        yield from transposed.run(device)
    if device == "cpu":
        if not torch.backends.mkldnn.is_available():
            return
        tables = {"int8": RESNET50, "int8 depthwise": DEPTHWISE, "int8 grouped": GROUPED}
        for name, layers in tables.items():
            for batch in (1, 16):
                yield from _table(f"{name}, batch {batch}", layers, partial(cpu_row, batch=batch))
        yield from (cpu_row(layer, 1) for layer in OTHER_DEPTHWISE)
        return
    with torch.backends.cudnn.flags(enabled=True, benchmark=True):
        for element in ("int8", "e4m3"):
            row = partial(forward_row, batch=128, element=element)
            yield from _table(f"{element}, batch 128", RESNET50, row)
        for operator in (Operator.dgrad, Operator.wgrad):
            row = partial(gradient_row, batch=128, operator=operator)
            yield from _table(f"bfloat16 {operator.name}, batch 128", RESNET50, row)
        yield from _table("int8 wgrad, batch 128", RESNET50, partial(int8_wgrad_row, batch=128))
        for name, layers in WITH_GROUPS.items():
            row = partial(forward_row, batch=128, element="int8")
            yield from _table(f"int8 groups of {name}, batch 128", layers, row)


def _table(name: str, layers: Sequence[Layer], row: Callable[[Layer], Result]) -> Iterator[Result]:
    results = []
    for layer in layers:
        results.append(row(layer))
        yield results[-1]
    yield geometric_mean(name, results)


def cpu_row(layer: Layer, batch: int) -> Result:
    """Times a layer with uint8 in and out, a scale for each filter, a bias and ReLU."""
    input_shape, weight_shape = layer.shapes(batch)
    codes = torch.randint(0, 256, input_shape, dtype=torch.uint8).contiguous(memory_format=_LAST)
    filters = torch.randint(-128, 128, weight_shape, dtype=torch.int8)
    scale, bias = (torch.rand(layer.filters) + 0.5) / 128, torch.randn(layer.filters)
    out_scale = filters[0].numel() ** 0.5 / 64
    count = cold_copies(codes.nbytes + filters.nbytes)
    inputs = [codes.clone() for _ in range(count)]
    x = from_codes(codes, "uint8", scale=1 / 64, zero_point=0)
    weight = from_codes(filters.contiguous(memory_format=_LAST), "int8:axis0", scale=scale)
    pairs = [(x.clone(), weight.clone()) for _ in range(count)]
    convolve = partial(
        conv2d, activation="relu", out_scheme="uint8", out_scale=out_scale, out_zero_point=0
    )

    def ours(index: int) -> torch.Tensor:
        return convolve(pairs[index][0], pairs[index][1], bias, *layer.steps)

    def check() -> bool:
        sums = F.conv2d(codes[-1:].double(), filters.double(), None, *layer.steps).float()
        y = (sums * (scale / 64)[:, None, None] + bias[:, None, None]).relu()
        found, expected = ours(0), (y / out_scale).round().clamp(max=255).byte()
        return isinstance(found, QuantizedTensor) and torch.equal(found.codes()[-1:], expected)

    onednn, zeros = torch.ops.onednn, torch.zeros(layer.filters, dtype=torch.int64)
    packed = [
        onednn.qconv_prepack(filters, scale, 1 / 64, 0, *layer.steps, input_shape) for _ in inputs
    ]
    rest = (scale, zeros, bias, *layer.steps, out_scale, 0, None, "relu", list[float](), "")

    def pointwise(index: int) -> torch.Tensor:
        return onednn.qconv_pointwise(inputs[index], 1 / 64, 0, packed[index], *rest)

    peers = [Side("oneDNN qconv", in_turn(pointwise, range(count)))]
    if layer.groups > 1:
        peers.append(_torchs_quantized(layer, inputs, filters, scale, bias, out_scale))
    side = Side("fewbits", in_turn(ours, range(count)))
    return compare(f"{batch} x {layer}", side, peers, device="cpu", check=check)


def _torchs_quantized(
    layer: Layer,
    inputs: Sequence[torch.Tensor],
    filters: torch.Tensor,
    scale: torch.Tensor,
    bias: torch.Tensor,
    out_scale: float,
) -> Side:
    """Returns the side of torch's quantized modules, which take FBGEMM for some layers."""
    quantized, zeros = torch.ops.quantized, torch.zeros(layer.filters, dtype=torch.int64)
    with warnings.catch_warnings():
        # torch has deprecated its quantized tensors.
        warnings.simplefilter("ignore")
        weight = torch._make_per_channel_quantized_tensor(filters, scale.double(), zeros, 0)
        pairs = [
            (
                torch._make_per_tensor_quantized_tensor(codes, 1 / 64, 0),
                quantized.conv2d_prepack(weight, bias, *layer.steps),
            )
            for codes in inputs
        ]
    return Side("torch's", in_turn(lambda pair: quantized.conv2d_relu(*pair, out_scale, 0), pairs))


def _random(shape: tuple[int, ...], dtype: torch.dtype, device: str) -> torch.Tensor:
    return torch.randn(shape, dtype=dtype, device=device).contiguous(memory_format=_LAST)


def forward_row(layer: Layer, batch: int, element: str, device: str = "cuda") -> Result:
    """Times 8 bits in and out with a bias and ReLU, against cuDNN's float16 with neither."""
    plain = [_random(shape, torch.float16, device) for shape in layer.shapes(batch)]
    bias, out_scale = torch.randn(layer.filters, device=device), plain[1][0].numel() ** 0.5 / 24
    count = cold_copies(plain[0].numel() + plain[1].numel())
    halves = [(plain[0].clone(), plain[1].clone()) for _ in range(count)]
    pairs = [(quantize(x, f"{element}:tensor"), quantize(w, f"{element}:axis0")) for x, w in halves]
    convolve = partial(conv2d, activation="relu", out_scheme=element, out_scale=out_scale)

    def ours(index: int) -> torch.Tensor:
        return convolve(pairs[index][0], pairs[index][1], bias, *layer.steps)

    def check() -> bool:
        x, weight = (each.dequantize(torch.float32) for each in pairs[0])
        ends = [0, -1]
        y = F.conv2d(x[ends].double(), weight.double(), bias.double(), *layer.steps).relu()
        y = y.clamp(max=out_scale * pairs[0][0].scheme.element.max)
        # This allows half a step of either format, and the error of an fp8 sum.
        bound = out_scale * 0.6 + (y / 16 if element == "e4m3" else 0)
        found = ours(0)
        assert isinstance(found, QuantizedTensor)
        return bool(((found.dequantize(torch.float32)[ends] - y).abs() <= bound).all())

    peer = Side(
        "cuDNN float16",
        lambda index: F.conv2d(halves[index][0], halves[index][1], None, *layer.steps),
    )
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

    def ours(index: int) -> torch.Tensor:
        operands, shape = (triples[index][0], triples[index][2 - which]), (x, weight)[which].shape
        return cast(torch.Tensor, plan(*operands, stride=stride, padding=padding, shape=shape))

    def torchs(*triple: torch.Tensor) -> torch.Tensor:
        rest = (None, stride, padding, dilation, False, [0, 0], groups)
        return torch.ops.aten.convolution_backward(*triple, *rest, [not which, which, False])[which]

    def check() -> bool:
        expected = torchs(*(each.float() for each in triples[0]))
        # This allows for rounding to bfloat16, and for each sum's error on a typical result.
        bound = (expected.abs() + expected.std()) * 2.0**-7
        return bool(((ours(0) - expected).abs() <= bound).all())

    peer = Side("cuDNN", lambda index: torchs(*triples[index]))
    work, own = f"{operator.name}, {layer}", Side("fewbits", ours)
    return compare(work, own, [peer], device=device, check=check, copies=count)


def int8_wgrad_row(layer: Layer, batch: int, device: str = "cuda") -> Result:
    """Times a float16 gradient of int8 operands, against cuDNN's of float16 ones."""
    x, weight = (_random(shape, torch.float16, device) for shape in layer.shapes(batch))
    side = -(-layer.side // layer.stride)
    gradient = _random((batch, layer.filters, side, side), torch.float16, device)
    halves = [
        (gradient.clone(), x.clone()) for _ in range(cold_copies(gradient.numel() + x.numel()))
    ]
    pairs = [[quantize(each, "int8:tensor") for each in pair] for pair in halves]
    plan = Conv("int8:tensor", "int8:tensor", torch.float16, operator=Operator.wgrad)
    stride, padding, dilation, groups = layer.steps

    def ours(index: int) -> torch.Tensor:
        found = plan(*pairs[index], stride=stride, padding=padding, shape=weight.shape)
        return cast(torch.Tensor, found)

    def torchs(*triple: torch.Tensor) -> torch.Tensor:
        rest = (None, stride, padding, dilation, False, [0, 0], groups)
        return torch.ops.aten.convolution_backward(*triple, *rest, [False, True, False])[1]

    def check() -> bool:
        expected = torchs(*(each.dequantize(torch.float32) for each in pairs[0]), weight.float())
        # This allows for rounding to float16, and for the peer's tf32.
        return bool(((ours(0) - expected).abs() <= (expected.abs() + expected.std()) / 256).all())

    peer = Side("cuDNN float16", lambda index: torchs(*halves[index], weight))
    work, own = f"int8 wgrad, {layer}", Side("fewbits", ours)
    return compare(work, own, [peer], device=device, check=check, copies=len(pairs))
