"""Transposed convolutions in converted models."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fewbits as fb
from fewbits import _cli
from fewbits.nn._calibration import gptq
from fewbits.nn._layers.products import Window
from tiny_models import assert_close

packed_or_simulated = pytest.mark.parametrize("simulate", [False, True])
LAYERS = {
    "1d": lambda: nn.ConvTranspose1d(32, 6, 4, stride=3, padding=1, output_padding=2),
    "grouped": lambda: nn.ConvTranspose2d(64, 6, (3, 2), 2, 1, (1, 0), 2, dilation=(1, 2)),
    "3d": lambda: nn.ConvTranspose3d(32, 4, 2, stride=2, bias=False),
}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def input_of(layer, batch=2, size=4):
    return torch.randn(batch, layer.in_channels, *[size] * len(layer.stride))


def reference(layer, scheme):
    twin = copy.deepcopy(layer).double()
    twin.weight.data = fb.fake_quantize(layer.weight.data, scheme).double()
    return twin


@packed_or_simulated
@pytest.mark.parametrize(
    ("scheme", "on_filter", "on_input"),
    [("int8:row", "int8:axis1", "int8:axis0"), ("mxfp4", "mxfp4:along0", "mxfp4:along1")],
)
@pytest.mark.parametrize("name", LAYERS)
def test_schemes_follow_the_layers_own_axes(name, scheme, on_filter, on_input, simulate, device):
    layer = LAYERS[name]().to(device)
    twin, x = reference(layer, on_filter), input_of(layer).to(device)
    summary = fb.nn.convert(layer, scheme, scheme, simulate=simulate)
    assert summary.converted == summary.activations == {"weight": scheme}
    expected = twin(fb.fake_quantize(x, on_input).double()).float()
    assert_close(layer(x), expected)
    assert_close(layer(x[0]), expected[0])
    assert_close(pickle.loads(pickle.dumps(layer))(x), expected)


def test_kernels_read_the_packed_filter_as_it_lies():
    layer = nn.ConvTranspose2d(32, 16, 3)
    fb.nn.convert(layer, "int8:row")
    x = fb.quantize(input_of(layer).contiguous(memory_format=torch.channels_last), "int8")
    assert "weight is" not in str(fb.explain(fb.conv_transpose2d, x, layer.weight))


def test_each_depthwise_channel_has_its_own_scale(device):
    layer = nn.ConvTranspose2d(8, 8, 3, stride=2, groups=8).to(device)
    layer.weight.data[0] *= 100
    twin, x = reference(layer, "int8:axis0"), input_of(layer).to(device)
    fb.nn.convert(layer, "int8:row")
    assert_close(layer(x), twin(x.double()).float())


@packed_or_simulated
def test_output_size_gradients_and_compiling(simulate, device):
    layer = nn.ConvTranspose2d(8, 4, 3, stride=3).to(device)
    twin, x = reference(layer, "int4:axis1"), input_of(layer).to(device).requires_grad_()
    fb.nn.convert(layer, "int4:row", "int4:row", simulate=simulate)
    rounded = fb.fake_quantize(x.detach(), "int4:axis0").double().requires_grad_()
    found, expected = layer(x, output_size=(13, 14)), twin(rounded, output_size=(13, 14))
    assert_close(found, expected.float())
    found.square().sum().backward()
    expected.square().sum().backward()
    assert_close(x.grad, rounded.grad.float())
    if simulate:
        assert_close(layer.weight.grad, twin.weight.grad.float())
    torch.compiler.reset()
    with torch.no_grad():
        compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
        assert_close(compiled(x.detach(), [13, 14]), expected.float())
    with pytest.raises(ValueError, match="requested an output size"):
        layer(x, output_size=(20, 20))


@packed_or_simulated
@pytest.mark.parametrize("of_input", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("of_layer", [torch.contiguous_format, torch.channels_last])
def test_results_keep_their_memory_format(of_layer, of_input, simulate, device):
    for layer in (nn.ConvTranspose2d(8, 4, 2, stride=2), Cropping(8, 4, 2, stride=2)):
        layer.to(device, memory_format=of_layer)
        x = input_of(layer).to(device, memory_format=of_input)
        strides = layer(x).stride()
        fb.nn.convert(layer, "int8:row", simulate=simulate)
        assert layer(x).stride() == strides


class Cropping(nn.ConvTranspose2d):
    def forward(self, x):
        return F.conv_transpose2d(x, self.weight, self.bias, self.stride, 1, 1)


class Parent(nn.Module):
    def __init__(self):
        super().__init__()
        self.up = nn.ConvTranspose2d(8, 4, 2, stride=2)

    def forward(self, x):
        return F.conv_transpose2d(x, weight=self.up.weight, stride=2, output_padding=1)


@packed_or_simulated
@pytest.mark.parametrize("make", [lambda: Cropping(8, 4, 2, stride=2), Parent])
def test_code_that_calls_the_function_gets_the_layers_product(make, simulate, device):
    model, x = make().to(device), torch.randn(2, 8, 4, 4, device=device)
    twin = copy.deepcopy(model).double()
    weight = getattr(twin, "up", twin).weight
    weight.data = fb.fake_quantize(weight.data.float(), "int4:axis1").double()
    fb.nn.convert(model, "int4:row", "uint4:zp", simulate=simulate)
    assert fb.nn.calibrate(model, [x]).activations
    fixed = fb.quantize(x, "uint4:zp")
    rounded = fb.fake_quantize(2 * x, "uint4:zp", scale=fixed.scale, zero_point=fixed.zero_point)
    assert_close(model(2 * x), twin(rounded.double()).float())


def test_a_filter_that_is_run_the_other_way_leaves_its_input_alone():
    layer, x = nn.Conv2d(4, 8, 2), torch.randn(2, 8, 4, 4)
    fb.nn.convert(layer, "int8:row", "int2:row")
    expected = F.conv_transpose2d(x.double(), layer.weight.dequantize(torch.float64))
    assert_close(F.conv_transpose2d(x, layer.weight), expected.float())


@pytest.mark.parametrize("name", LAYERS)
def test_gptq_sees_the_rows_that_the_layer_multiplies(name):
    layer = LAYERS[name]().double()
    x, groups = input_of(layer), layer.groups
    steps = (layer.stride, layer.padding, layer.dilation, groups, layer.output_padding)
    rows = gptq.input_rows(x, Window(layer.kernel_size, *steps)).double()
    filters = layer.weight.unflatten(0, (groups, -1)).transpose(1, 2).flatten(2)
    layer.bias = None
    expected = layer(x.double()).movedim(1, -1).flatten(0, -2)
    torch.testing.assert_close((rows @ filters.mT).transpose(0, 1).flatten(1), expected)


@pytest.mark.parametrize(
    ("groups", "scheme"), [(1, "int3:row"), (2, "int3:16:zp"), (1, "int3:16:had16")]
)
def test_gptq_lowers_the_error(groups, scheme, device):
    layer = nn.ConvTranspose1d(32, 8, 4, stride=2, padding=1, groups=groups).to(device)
    mixing = torch.randn(32, 6)
    x, unseen = (mixing @ torch.randn(2, 32, 6, 32) + 0.1 * torch.randn(2, 32, 32, 32)).to(device)
    expected, nearest = copy.deepcopy(layer).double()(unseen.double()), copy.deepcopy(layer)
    fb.nn.convert(nearest, scheme)
    fb.nn.convert(layer, scheme, simulate=True)
    assert not fb.nn.calibrate(layer, [x], method="gptq").left
    assert (layer(unseen) - expected).norm() < 0.6 * (nearest(unseen) - expected).norm()


def test_gptq_says_when_a_rotation_mixes_groups():
    layer = nn.ConvTranspose1d(32, 8, 2, groups=4)
    fb.nn.convert(layer, "int4:16:had16", simulate=True)
    left = fb.nn.calibrate(layer, [input_of(layer)], method="gptq").left
    assert left == {"weight": "rounded to nearest: GPTQ does not apply"}


def test_a_bias_shows_the_command_that_a_filter_is_transposed(tmp_path):
    model = nn.Sequential(nn.Conv2d(4, 8, 2), nn.ConvTranspose2d(8, 4, 2))
    fb.save(model.state_dict(), floats := tmp_path / "floats.safetensors")
    assert _cli.main(["quantize", str(floats), str(tmp_path / "out"), "--weights", "int8:row"]) == 0
    fb.nn.convert(model, "int8:row")
    for name, found in fb.nn.read_checkpoint(tmp_path / "out").items():
        assert torch.equal(found, model.state_dict()[name]), name
