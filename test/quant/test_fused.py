"""The portable path under torch.compile, which must fuse it and keep its bits."""

import math

import pytest
import torch
from functorch.compile import aot_function, make_boxed_func
from torch._dynamo.backends.common import aot_autograd
from torch._inductor.utils import run_and_get_code

import fewbits as fb
from fewbits._quant.portable import strict
from fewbits.compat.quant_cy import QType, quant_dequant_float
from quant.checks import without_kernels
from reference import assert_same, sample

SCHEMES = ["e4m3", "nvfp4", "uint4:32:zp", "e4m3:4x32", "hif4", "q5_1", "int4:32:had32"]


def inputs(device):
    x = sample((8, 128))
    x[0], x[1], x[2, ::2] = x[1] * 1e-40, x[2].clamp(-3, 3) * 1e38, -0.0
    x[3], x[4, 0], x[5] = (8 * x[3]).round() / 8, math.inf, 0
    return x.to(device)


@pytest.fixture
def compiled():
    """Compiles for a device with no kernels, by a compiler that may fuse products into sums."""

    def run(function, *arguments):
        torch._dynamo.reset()
        options = {"cpp.enable_floating_point_contract_flag": "fast", "force_disable_caches": True}
        with without_kernels(), torch._inductor.config.patch(options):
            result, sources = run_and_get_code(torch.compile(function, fullgraph=True), *arguments)
        assert "ops.fewbits" not in "".join(sources)
        return result

    return run


@pytest.mark.parametrize(
    "scheme", ["hif8", *(pytest.param(x, marks=pytest.mark.slow) for x in SCHEMES)]
)
def test_the_graph_has_only_torchs_operators_and_the_same_bits(scheme, device):
    def function(x):
        q = fb.quantize(x, scheme)
        return q.dequantize(), q.codes()

    def backend(graph, _):
        assert not any("fewbits" in str(node.target) for node in graph.graph.nodes)
        # Triton negates by subtracting from 0, which loses the sign of a zero.
        negated = graph.graph.find_nodes(op="call_function", target=torch.ops.aten.neg.default)
        assert not any(node.meta["val"].is_floating_point() for node in negated)
        return make_boxed_func(graph)

    x = inputs(device).nan_to_num() if scheme == "nvfp4" else inputs(device)
    torch._dynamo.reset()
    with without_kernels():
        found = torch.compile(function, backend=aot_autograd(fw_compiler=backend), fullgraph=True)(
            x
        )
    for each, expected in zip(found, function(x), strict=True):
        assert_same(each, expected)


@pytest.mark.slow
@pytest.mark.parametrize("scheme", ["hif4", "q5_1", "int4:32:had8"])
def test_inductor_keeps_the_bits(scheme, compiled, device):
    def function(x):
        return fb.fake_quantize(x, scheme)

    assert_same(compiled(function, inputs(device)), function(inputs(device)))


@pytest.mark.slow
@pytest.mark.skipif(torch.__version__ < "2.10", reason="Inductor's C++ back end fails on it")
def test_16_bit_tensors_are_rounded_on_their_way_in_and_out(compiled, device):
    def function(x):
        return fb.fake_quantize((x * 1.1).bfloat16(), "int8:row").float() * 3

    x = sample((8, 256)).to(device)
    assert_same(compiled(function, x), function(x))


@pytest.mark.slow
def test_the_drop_in_becomes_one_kernel(device):
    def function(x):
        return quant_dequant_float(x, QType("hif8"), force_py=True)

    x = inputs(device)
    torch._inductor.metrics.reset()
    with torch._inductor.config.patch(force_disable_caches=True):
        found, (source,) = run_and_get_code(torch.compile(function, fullgraph=True), x)
    assert "ops.fewbits" not in source and torch._inductor.metrics.generated_kernel_count == 1
    assert_same(found, function(x))


@pytest.mark.slow
@pytest.mark.parametrize("scheme", ["hif8", "nvfp4:mse"])
def test_gradients_and_other_sizes(scheme):
    def function(x, scale):
        options = {"scale": scale} if scheme == "hif8" else {}
        return fb.fake_quantize(x, scheme, clip_grad=True, **options)

    torch._dynamo.reset()
    traced = torch.compile(function, backend="aot_eager", fullgraph=True)
    for shape in ((4, 64), (7, 50)):
        leaves = sample(shape).requires_grad_(), torch.tensor(2.0**-13, requires_grad=True)
        with without_kernels():
            found = traced(*leaves)
        expected = function(*leaves)
        assert_same(found, expected)
        gradients = (
            torch.autograd.grad(y.sum(), leaves, allow_unused=True) for y in (found, expected)
        )
        torch.testing.assert_close(*gradients)


def test_a_quotient_is_exact_even_if_the_compilers_division_is_not():
    def sloppy(graph, _):
        for node in graph.graph.find_nodes(op="call_function", target=torch.ops.aten.div.Tensor):
            node.target = lambda a, b: a * b.reciprocal() * (1 + 2.0**-22)
            replaced.append(node)
        return torch.fx.Interpreter(graph).run

    replaced, rng = [], torch.Generator().manual_seed(0)
    a, b = torch.randint(-(2**31), 2**31, (2, 1 << 18), generator=rng).int().view(torch.float32)
    ends = torch.tensor([0.0, -0.0, 1e-45, 3e-45, 1.0, -2.0, 3.0, 3.4e38, -math.inf, math.nan])
    a, b = (
        torch.cat([x, y]) for x, y in zip((a, b), torch.cartesian_prod(ends, ends).t(), strict=True)
    )
    assert_same(aot_function(strict.quotient, sloppy)(a, b), a / b)
    assert replaced
