"""Our functions in an exported model, against the same calls in fewbits."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import fewbits as fb

FREE = torch.export.Dim.DYNAMIC


def wide_ranging(*shape):
    """Has a row of zeros, and a row of ties whose largest value is a power of two."""
    x = torch.randn(shape) * torch.logspace(-6, 3, shape[-2])[:, None]
    x[0, 0], x[0, 1] = 0, (torch.arange(shape[-1]) % 33 - 16) / 4
    return x


def assert_same_bits(found, expected, names):
    pairs = zip(names, found, expected, strict=True)
    assert [name for name, ours, theirs in pairs if not torch.equal(ours, theirs)] == []


DERIVED = ["uint8:row:zp", "e4m3:16"]
MORE_DERIVED = [
    *("int8", "int4:16:f16", "e4m3:16x16", "e5m2", "mxfp8"),
    *("int8:axis1", "int8:row:along0", "int8:zpafter", "uint8:32:zp", "int4:row:zp", "int8:1"),
    *("uint4:16:zpafter:bf16", "int16:row", "uint16:zp", "int2:8", "int8:none", "int4:4:along1"),
    *("e4m3fnuz:row", "e5m2fnuz:32", "mxfp8:even", "mxfp8:ceil", "mxfp8_e5m2:rceil", "f16", "bf16"),
    *("int8:16:e4m3:global:rceil", "int4:16:e8m0:zp", "int4:32:target6"),
    fb.Scheme(fb.Int(8, narrow=True), 32, scale_format="e8m0"),
]


@pytest.mark.parametrize("schemes", [DERIVED, pytest.param(MORE_DERIVED, marks=pytest.mark.slow)])
def test_derived_scales_give_our_bits_at_any_size(schemes, export):
    def function(x):
        return [fb.fake_quantize(x, scheme) for scheme in schemes]

    exported = export(function, wide_ranging(2, 20, 40), dynamic_shapes=({0: FREE, 1: FREE},))
    assert exported.operators["QuantizeLinear"] == len({*schemes} - {"f16", "bf16"})
    for x in (wide_ranging(3, 35, 40), wide_ranging(1, 2, 40)):
        for optimized in (False, True):
            assert_same_bits(exported.run(x, optimized=optimized), function(x), schemes)


@pytest.mark.slow
def test_the_axis_of_the_blocks_may_have_any_size(export):
    schemes = ["int8:row", "int4:16:zp"]

    def function(x):
        return [fb.fake_quantize(x, scheme) for scheme in schemes]

    exported = export(function, wide_ranging(2, 3, 40), dynamic_shapes=({2: FREE},))
    for x in (wide_ranging(2, 3, 64), wide_ranging(2, 3, 7)):
        assert_same_bits(exported.run(x), function(x), schemes)


def test_given_scales_give_our_bits_on_ties_and_after_a_relu(export):
    cases = [
        ("int8", {"scale": 0.5}),
        ("uint8:zp", {"scale": 0.5, "zero_point": 7}),
        ("uint8:zpafter", {"scale": 0.5, "zero_point": 7}),
        ("int8:zpafter", {"scale": 0.01, "zero_point": -3}),
        ("int4:zpafter", {"scale": 0.25, "zero_point": 1}),
        ("e4m3", {"scale": 0.003}),
        ("int8:axis1:f16", {"scale": torch.tensor([0.1, 0.3, 7.0])}),
    ]

    def function(x):
        return [
            fb.fake_quantize((x + index).relu() if index > 2 else x, scheme, **given)
            for index, (scheme, given) in enumerate(cases)
        ]

    x = wide_ranging(2, 3, 40)
    expected, exported = function(x), export(function, x)
    assert not torch.equal(expected[1], expected[2])
    for optimized in (False, True):
        assert_same_bits(exported.run(x, optimized=optimized), expected, cases)


def test_weights_keep_their_types_and_their_values(export):
    types = {
        **{"int8:row": "INT8", "uint8:zp": "UINT8", "int4:16:f16": "INT4", "q4_0": "INT4"},
        **{"uint4:16:zp": "UINT4", "int4:axis1:zp": "INT4", "int4:4:along0:mse": "INT4"},
        **{"int16:row": "INT16", "uint16:32:zp": "UINT16", "int2:16": "INT2"},
        **{"e4m3:4x16": "FLOAT8E4M3FN", "mxfp8_e5m2": "FLOAT8E5M2", "e4m3fnuz": "FLOAT8E4M3FNUZ"},
        **{"e5m2fnuz:row": "FLOAT8E5M2FNUZ", "nvfp4": "FLOAT4E2M1", "mxfp4": "FLOAT4E2M1"},
    }
    packed = [fb.quantize(torch.randn(7, 45), scheme) for scheme in types]

    class Decoder(torch.nn.Module):
        def forward(self, x):
            return [x * q.dequantize() for q in self.buffers()]

    model, x = Decoder(), torch.ones(1)
    for index, q in enumerate(packed):
        model.register_buffer(f"w{index}", q)
    exported = export(model, x)
    assert [exported.type_of(f"w{i}.codes") for i in range(len(types))] == [*types.values()]
    assert_same_bits(exported.run_reference(x), model(x), types)


@pytest.mark.slow
def test_fp4_inputs_give_our_bits(export):
    def function(x):
        return fb.fake_quantize(x, "nvfp4"), fb.quantize(x, "mxfp4").dequantize()

    x = wide_ranging(2, 5, 40)
    exported = export(function, x)
    assert exported.opset == 23
    assert_same_bits(exported.run_reference(x), function(x), ["nvfp4", "mxfp4"])


@pytest.mark.slow
def test_products_take_their_options(export):
    w, v = (fb.quantize(torch.randn(24, 40), scheme) for scheme in ("int4:16", "int8:row"))
    bias, residual = torch.randn(24), torch.randn(3, 24)

    def function(x):
        normed = fb.quantize(x, "int8:row", prologue=lambda x: F.rms_norm(x, x.shape[-1:]))
        return [
            fb.linear(x, w, bias, in_scheme="uint8:row:zp", activation="relu", residual=residual),
            fb.linear(x, (w, v), epilogue=lambda g, u, r: F.silu(g) * u + r, inputs=(residual,)),
            *fb.linear(x, (w, v), (None, bias), activation="tanh"),
            fb.linear(normed, v, out_scheme="int8", out_scale=0.25).dequantize(),
            fb.matmul(fb.quantize(x, "e4m3:row"), v.t()),
            torch.addmm(bias, x, w.t(), alpha=0.5, beta=2),
        ]

    x = torch.randn(3, 40)
    assert_close(export(function, x).run(x), function(x), rtol=1e-5, atol=1e-4)


@pytest.mark.slow
def test_convolutions_take_their_options(export):
    w, bias = fb.quantize(torch.randn(8, 4, 3, 3), "int8:axis0"), torch.randn(8)
    turned = fb.quantize(torch.randn(8, 4, 3, 3), "int4:axis1")
    line = fb.quantize(torch.randn(8, 8, 4), "e4m3:axis1")

    def function(x):
        return [
            fb.conv2d(x, w, bias, 2, 1, groups=2, in_scheme="int8", in_scale=0.03),
            fb.conv2d(x, w, None, padding=((0, 2), 1), dilation=2, groups=2, activation="relu"),
            fb.conv_transpose2d(x, turned, bias, 2, 1, 1, groups=2, in_scheme="int8:axis0"),
            fb.conv_transpose2d(x, turned, bias[:4], 2, ((0, 2), 1)),
            F.conv_transpose1d(x[0, :, 0], line, bias, stride=3),
        ]

    shapes = ({0: FREE, 2: FREE},)
    exported = export(function, torch.randn(2, 8, 7, 6), dynamic_shapes=shapes)
    x = torch.randn(3, 8, 10, 6)
    assert (exported.operators["Conv"], exported.operators["ConvTranspose"]) == (2, 3)
    for optimized in (False, True):
        assert_close(exported.run(x, optimized=optimized), function(x), rtol=1e-5, atol=1e-4)


@pytest.mark.slow
def test_a_tensor_that_is_written_is_no_constant(export):
    def function(x):
        buffer = torch.ones(2, 8)
        buffer[0].copy_(x)
        return fb.fake_quantize(buffer, "int8:row")

    x = torch.randn(8)
    assert torch.equal(export(function, x).run(x)[0], function(x))


@pytest.mark.slow
@pytest.mark.parametrize("is_buffer", [False, True])
def test_a_weights_scales_can_be_read(is_buffer, export):
    class Model(torch.nn.Module):
        def forward(self, x):
            y = fb.fake_quantize(x, "int8:row", scale=self.q.scale)
            return y * fb.min_max(x)[1] + self.q.zero_point

    model, x = Model(), torch.randn(3, 16)
    q = fb.quantize(torch.randn(3, 16), "uint8:row:zp:f16")
    (model.register_buffer if is_buffer else model.__setattr__)("q", q)
    assert_close(export(model, x).run(x)[0], model(x))


W = fb.quantize(torch.ones(4, 32), "int8:row")
REFUSED = {
    "int8: it rounds to nearest even, and not by 'stochastic'": lambda x: fb.fake_quantize(
        x, "int8", rounding="stochastic", seed=1
    ),
    "int8:none: .* overflow is 'wrap'": lambda x: fb.fake_quantize(x, "int8:none", overflow="wrap"),
    "zero points are integers": lambda x: fb.fake_quantize(x, "uint8", scale=1, zero_point=0.5),
    "int4:16:mse: .* rule mse": lambda x: fb.fake_quantize(x, "int4:16:mse"),
    "int8:row:had16: .* rotations": lambda x: fb.linear(x, W, in_scheme="int8:row:had16"),
    "float64": lambda x: fb.fake_quantize(x.double(), "int8"),
    "linear with a simulated accumulator": lambda x: fb.linear(
        x, W, accumulator=fb.Accumulator("bf16")
    ),
    "an output of the model is a QuantizedTensor": lambda x: fb.quantize(x, "int8"),
    "_codes has no ONNX form": lambda x: fb.quantize(x, "int8").codes(),
    "as in an expression": lambda x: fb.linear(
        x, W, epilogue=lambda y: fb.fake_quantize(y, "e4m3")
    ),
}


@pytest.mark.parametrize(
    "message",
    [pytest.param(x, marks=pytest.mark.slow) if i > 1 else x for i, x in enumerate(REFUSED)],
)
def test_what_onnx_lacks_is_named(message, export):
    with pytest.raises(NotImplementedError, match=message):
        export(REFUSED[message], torch.randn(2, 32))
