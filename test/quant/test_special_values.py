"""Infinity and NaN in casts and under given scales, and finite values near a dtype's end."""

import math

import pytest
import torch
import torch.nn.functional as F

import fewbits as fb
import reference
from fewbits._quant.codecs import PROPAGATE
from quant.checks import both_ways
from reference import assert_same

INF, NAN = math.inf, math.nan
DTYPES = [torch.float32, torch.bfloat16, torch.float16, torch.float64]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(
    ("name", "ends"),
    [
        *((name, [INF, -INF]) for name in ("e5m2", "f16", "bf16", "e3m0", "hif8", "e8m3b140")),
        ("table[-1,0,2,inf,-inf]", [INF, -INF]),
        ("ue5m2", [INF, 0]),
        ("e4m3", [448, -448]),
        ("int8:none", [127, -128]),
    ],
)
def test_infinity_stays_where_the_format_has_it(name, ends, dtype, everywhere):
    element = fb.scheme(name).element
    finite = torch.tensor([element.max, element.min] * 2, dtype=torch.float64)
    for device in everywhere():
        x = torch.tensor([INF, -INF, 3.4e38, -3.4e38], dtype=dtype, device=device).repeat(20)
        wanted = torch.cat([torch.tensor(ends), finite[2:]]).repeat(20)
        for y in both_ways(x, name):
            assert_same(y, wanted)
        for y in both_ways(x, name, overflow="saturate"):
            assert_same(y, finite.repeat(20))
        # Under this scale the quotients of the finite values are infinite too.
        for y in both_ways(x, name, scale=0.5):
            assert_same(y, wanted / 2)


@pytest.mark.parametrize(
    ("scheme", "given"),
    [
        ("int8", {"scale": 0.01}),
        ("int8:row", {"scale": 0.01}),
        ("int4:axis0", {"scale": 1e-38}),
        ("uint8:row", {"scale": 0.01, "zero_point": 100}),
        ("uint8:row:zpafter", {"scale": 0.01}),
        ("e2m1:row:e8m0", {"scale": 0.25}),
        ("nf4:3", {"scale": 2.0}),
        ("e4m3", {"scale": 0.001}),
        ("ue5m2", {"scale": 0.001}),
        ("nvfp4", {"global_scale": 0.001}),
        *((cast, {}) for cast in ("e2m1", "e3m0", "e4m3", "e5m2", "hif8", "fixed8.6")),
    ],
    ids=str,
)
def test_a_layers_input_hides_neither_nan_nor_infinity(scheme, given, everywhere):
    generator = torch.Generator().manual_seed(0)
    for shape, dtype in [((6, 64), torch.bfloat16), ((6, 37), torch.float32)]:
        clean = torch.randn(shape, generator=generator).to(dtype)
        clean[0, :2] = torch.tensor([3e38, -3e38])
        for device in everywhere():
            x = clean.to(device)
            usual = fb.fake_quantize(x, scheme, **given, out_dtype=torch.float32)
            for y in both_ways(x, scheme, **given, overflow=PROPAGATE):
                assert_same(y, usual)
            for special in (NAN, INF, -INF):
                x = clean.to(device, copy=True)
                x[4, -1] = special
                for y in both_ways(x, scheme, **given, overflow=PROPAGATE):
                    assert not y[4, -1].isfinite()
                    if fb.scheme(scheme).block not in (None, "tensor"):
                        assert_same(y[:4], usual[:4])


@pytest.mark.parametrize("scheme", ["int8", "int8:row", "e4m3", "e2m1"])
def test_they_reach_a_compiled_product(scheme, device):
    def layer(x, weight, scale):
        return fb.linear(fb.quantize(x, scheme, scale=scale, overflow=PROPAGATE), weight)

    torch.compiler.reset()
    weight = fb.quantize(torch.randn(16, 64, device=device), scheme, scale=0.1)
    scale = torch.tensor(0.05, device=device)
    for function in (layer, torch.compile(layer, fullgraph=True, backend="aot_eager")):
        for special in (NAN, INF):
            x = torch.randn(3, 64, device=device)
            assert function(x, weight, scale).isfinite().all()
            x[1, 5] = special
            assert function(x, weight, scale)[1].isnan().all()


def test_they_reach_a_product_in_a_cuda_graph(cuda):
    x, graph = torch.randn(512, 1024, device=cuda), torch.cuda.CUDAGraph()
    weight = fb.quantize(x, "int8:row")

    def layer():
        return fb.linear(fb.quantize(x, "int8:row", scale=0.05, overflow=PROPAGATE), weight)

    usual = layer()
    with torch.cuda.graph(graph):
        y = layer()
    kept, x[7, 9] = x[7, 9].clone(), INF
    graph.replay()
    assert y[7].isnan().all() and torch.equal(y[8:], usual[8:])
    x[7, 9] = kept
    graph.replay()
    assert torch.equal(y, usual)


def test_a_bare_cast_to_integers_is_as_in_onnx(device):
    x = torch.tensor([INF, -INF, NAN, 1], device=device)
    assert fb.quantize(x, "int8", scale=0.5).dequantize().tolist() == [63.5, -64, 0, 1]


@pytest.mark.parametrize("dtype", DTYPES[:3])
@pytest.mark.parametrize(
    "scheme",
    [
        *("mxint8", "uint4:32:zp", "int8:row", "int4:32:f16", "int8:32:bf16", "mxfp4:rceil"),
        *("mxfp8_e5m2:ceil", "nf4:16:f16:global", "fixed8.10:16:e8m0:global", "int3:axis1:zp"),
    ],
)
def test_a_finite_code_stops_at_the_end_of_the_dtype(scheme, dtype, everywhere):
    x = torch.tensor([[-1, 0.5, 0, 0.25], [0.95, -0.95, 0, 0], [1, 1, 1, 0]]).repeat(1, 16)
    x = (x.double() * torch.finfo(dtype).max).to(dtype)
    wanted = reference.narrowed(reference.quantize(x.float().numpy(), scheme)[0], dtype)
    assert wanted.isfinite().all()
    for device in everywhere():
        for y in both_ways(x.to(device), scheme, dtype):
            assert_same(y, wanted)
        rows = torch.tensor([2, 0], device=device)
        assert_same(F.embedding(rows, fb.quantize(x.to(device), scheme)), wanted[[2, 0]])


def test_an_infinite_code_does_not_stop_there(everywhere):
    for device in everywhere():
        x = torch.tensor([INF, -INF, 1e6, NAN], device=device).repeat(16)
        for y in both_ways(x, "e5m2", torch.float16, scale=4.0):
            assert_same(y, [INF, -INF, 65504, NAN] * 16)


def test_a_wider_result_is_not_stopped_early(device):
    q = fb.quantize(torch.tensor([62000.0, -62000.0], device=device).half(), "uint4:32:zp")
    assert q.dequantize().abs().max() == 65504 < q.dequantize(torch.float32).abs().max()


def check_quantized_result(scheme, options, device):
    x = torch.ones(16, 64, dtype=torch.bfloat16)
    bias = torch.tensor([INF, -INF, 3e38, -3e38]).repeat(4)
    end = fb.scheme(scheme).element.max * options.get("out_scale", 1)
    q = fb.linear(x.to(device), x.to(device), bias.to(device), out_scheme=scheme, **options)
    assert_same(q.dequantize(torch.float32), [[INF, -INF, end, -end] * 4] * 16)


@pytest.mark.parametrize("options", [{}, {"out_scale": 0.5}], ids=str)
@pytest.mark.parametrize("scheme", ["e5m2", "hif8", "f16"])
def test_a_quantized_result_keeps_infinity(scheme, options, backend):
    check_quantized_result(scheme, options, backend)


def test_a_gpus_quantized_result_keeps_infinity(gpu):
    check_quantized_result("e5m2", {"out_scale": 0.5}, gpu)
