"""Networks that stay in 8 bits between their layers, in onnxruntime."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import fewbits as fb

FREE = torch.export.Dim.DYNAMIC
EXACT = [("session.disable_quant_qdq", "1")]


def plain(y):
    return y.dequantize() if isinstance(y, fb.QuantizedTensor) else y


def relu_in_place(q):
    q = F.max_pool2d(q, 2)
    before, view = q.dequantize(), q.transpose(2, 3)
    F.relu(q, inplace=True)
    return torch.cat([plain(y).flatten(1) for y in (before, view, q)], 1)


EXACT_CALLS = {
    "relu": F.relu,
    "relu in place": relu_in_place,
    "relu6": F.relu6,
    "hardtanh": lambda q: F.hardtanh(q, -0.3, 0.7),
    "add": lambda q: q + F.relu(q),
    "add with alpha": lambda q: torch.add(q, F.relu(q), alpha=3),
    "max": lambda q: F.max_pool2d(q, 3, 2, 1),
    "max, dilated": lambda q: F.max_pool2d(q, (2, 3), 2, dilation=2, ceil_mode=True),
    "max of a line": lambda q: F.max_pool1d(q.flatten(2), 3),
    "adaptive max": lambda q: F.adaptive_max_pool2d(q, (2, 3)),
    "zeros": lambda q: F.pad(q, (1, 2, 0, -1)),
    "constant": lambda q: F.pad(q, (1, 0), value=0.123),
    "reflect": lambda q: F.pad(q, (1, 2, 2, 0), "reflect"),
    "replicate": lambda q: F.pad(q, (1, 2, 2, 0), "replicate"),
    "circular": lambda q: F.pad(q, (1, 2, 2, 0), "circular"),
    "nearest": lambda q: F.interpolate(q, scale_factor=2),
    "nearest to a size": lambda q: F.interpolate(q, (11, 9)),
    "nearest-exact": lambda q: F.interpolate(q, (12, 10), mode="nearest-exact"),
    "cat": lambda q: torch.cat([q, F.relu(q)], 1),
    "requantize": lambda q: fb.quantize(q, "int8", scale=0.05),
    "requantize a sum": lambda q: fb.quantize(
        q, "uint8", scale=0.04, prologue=lambda a, b: (a + b).relu(), inputs=(F.relu(q),)
    ),
}
AVERAGES = {
    "average": lambda q: F.avg_pool2d(q, 3, 2, 1),
    "without padding": lambda q: F.avg_pool2d(q, 3, 2, 1, True, False),
    "past the end": lambda q: F.avg_pool2d(q, 3, 2, 1, True),
    "divisor": lambda q: F.avg_pool2d(q, 3, 2, 1, divisor_override=5),
    "divisor past the end": lambda q: F.avg_pool2d(q, 3, 2, 1, True, False, 5),
    "of a volume": lambda q: F.avg_pool3d(q.unsqueeze(1), 2),
    "global": lambda q: F.adaptive_avg_pool2d(q, 1),
    "adaptive": lambda q: F.adaptive_avg_pool2d(q, (3, 4)),
    "bilinear": lambda q: F.interpolate(q, scale_factor=2, mode="bilinear"),
}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("scheme", "given"),
    [("uint8:zp", {"scale": 0.03, "zero_point": 120}), ("e4m3:axis1", {})],
)
def test_functions_give_our_values(scheme, given, export):
    calls = EXACT_CALLS | AVERAGES
    if not given:
        calls = {name: call for name, call in calls.items() if name not in ("cat", "of a volume")}

    def function(x):
        q = fb.quantize(x, scheme, **given)
        return [plain(call(q)) for call in calls.values()]

    exported = export(function, torch.randn(2, 4, 8, 6), dynamic_shapes=({0: FREE},))
    x = torch.randn(3, 4, 8, 6)
    for options in ({}, {"optimized": True, "settings": EXACT}):
        results = zip(calls, exported.run(x, **options), function(x), strict=True)
        # An average adds at most 48 values under 4, in the runtime's own order.
        wrong = [
            name
            for name, found, y in results
            if found.shape != y.shape or (found - y).abs().max() > 1e-6 * (name in AVERAGES)
        ]
        assert wrong == []


def test_a_sum_in_16_bits_is_rounded_once(export):
    def function(x):
        return fb.quantize(x, "int8", scale=0.0301) + fb.quantize(x, "int8", scale=0.0477)

    x = torch.randn(4, 64).half()
    assert torch.equal(export(function, x).run(x)[0], function(x))


def test_a_stored_activation_cannot_be_written(export):
    class Model(nn.Module):
        def forward(self, x):
            return x + self.q.relu_().dequantize()

    model = Model()
    model.register_buffer("q", fb.quantize(torch.randn(8), "int8"))
    with pytest.raises(NotImplementedError, match="writes in place"):
        export(model, torch.randn(8))


class ResNet(nn.Module):
    """Has the calls of examples/resnet_int8.py. Scales that are powers of two make sums exact."""

    def __init__(self):
        super().__init__()
        self.stem, self.shortcut = nn.Conv2d(3, 16, 7, 2, 3), nn.Conv2d(16, 32, 1, 2)
        self.first, self.second = nn.Conv2d(16, 16, 3, 2, 1), nn.Conv2d(16, 32, 1)
        for conv in self.children():
            weight = fb.quantize(conv.weight.data, "int8:axis0:e8m0")
            conv.weight = nn.Parameter(weight, requires_grad=False)
            conv.bias.data = (conv.bias.data * 256).round() / 256
        self.pool = nn.MaxPool2d(3, 2, 1)
        self.head = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 10))

    def convolve(self, conv, x, relu=True, residual=None):
        return fb.conv2d(
            *(x, conv.weight, conv.bias, conv.stride, conv.padding),
            residual=residual,
            activation="relu" if relu else None,
            out_scheme="uint8" if relu else "int8",
            out_scale=2**-6,
        )

    def forward(self, images):
        x = self.pool(self.convolve(self.stem, fb.quantize(images, "int8", scale=2**-5)))
        residual = self.convolve(self.shortcut, x, False)
        return self.head(self.convolve(self.second, self.convolve(self.first, x), True, residual))


@pytest.mark.slow
@torch.no_grad()
def test_a_resnet_in_8_bits(export):
    model = ResNet().to(memory_format=torch.channels_last)
    exported = export(model, torch.randn(2, 3, 32, 32), dynamic_shapes=({0: FREE},))
    assert (exported.operators["QuantizeLinear"], exported.operators["MaxPool"]) == (5, 1)
    x = torch.randn(3, 3, 32, 32)
    for options in ({}, {"optimized": True, "settings": EXACT}):
        assert_close(exported.run(x, **options)[0], model(x))


@pytest.mark.slow
def test_int32_biases_count_in_the_units_of_the_sums(export):
    w, turned = (fb.quantize(torch.randn(8, 4, 3, 3), f"int8:axis{axis}") for axis in (0, 1))
    bias = torch.randint(-9999, 9999, (8,), dtype=torch.int32)

    rows = fb.quantize(torch.randn(8, 6), "int8:row")

    def function(x):
        q = fb.quantize(x, "uint8:zp", scale=0.03, zero_point=120)
        y = fb.conv2d(q, w, bias, groups=2, out_scheme="int8", out_scale=0.2)
        summed = fb.quantize(q, "int8", scale=0.07, prologue=torch.add, inputs=(q,))
        return [
            fb.conv2d(x, w, bias, groups=2, in_scheme="int8", in_scale=0.05),
            fb.conv2d(F.max_pool2d(F.relu(q), 2), w, bias, groups=2),
            fb.conv2d(y, w, bias, padding=((0, 1), (2, 0)), groups=2),
            fb.conv2d(summed, w, bias, groups=2),
            fb.conv2d(fb.quantize(x, "e4m3:none"), w, bias, groups=2),
            fb.conv_transpose2d(q, turned, bias, 2, groups=2),
            fb.linear(q, rows, bias),
            *fb.linear(q, (rows, rows), (None, bias)),
        ]

    x = torch.randn(2, 8, 7, 6)
    assert_close(export(function, x).run(x), function(x), rtol=1e-5, atol=1e-4)


def test_an_int32_bias_needs_a_given_scale(export):
    w, bias = fb.quantize(torch.randn(8, 4, 1, 1), "int8"), torch.ones(8, dtype=torch.int32)
    with pytest.raises(NotImplementedError, match="int32 bias needs an input whose float32 scale"):
        export(lambda x: fb.conv2d(fb.quantize(x, "int8"), w, bias), torch.randn(2, 4, 3, 3))
