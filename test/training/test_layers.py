"""The training layers, against float64 products of operands that NumPy quantized."""

import copy
import pickle

import pytest
import torch
from torch._functorch import config as functorch_config
from torch.utils.checkpoint import checkpoint

import fewbits as fb
import reference
from gemm.products import assert_product, fp8_error
from reference import assert_same
from training.passes import passes

FP8 = {"weights": "e4m3:row", "activations": "e4m3:row", "gradients": "e5m2:row"}
STOCHASTIC = {f"{role}_rounding": "stochastic" for role in ("weight", "activation", "gradient")}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def rounded(x, scheme):
    x = x.detach().cpu().float()
    values = x if scheme is None else reference.quantize(x.contiguous().numpy(), scheme)[0]
    return torch.as_tensor(values).double()


def assert_near(actual, expected):
    """float32 sums of a few dozen products."""
    atol = 1e-6 * float(expected.abs().max())
    torch.testing.assert_close(actual.detach().cpu().double(), expected, rtol=1e-6, atol=atol)


def assert_equal_passes(first, second):
    for pair in zip(first, second, strict=True):
        assert_same(*pair)


@pytest.mark.parametrize("simulate", [False, True])
@pytest.mark.parametrize(
    "schemes",
    [
        ("e4m3:row", "e4m3:row", "e5m2:row"),
        ("mxfp4", "mxfp4", "mxfp8"),
        ("hif8", "hif8", "hif8"),
        ("int8:row:zp", "e4m3:16x16", "int8"),
        (None, "nvfp4", "e4m3:8x16"),
        ("int8:row", None, "int8:row"),
    ],
    ids=str,
)
def test_each_product_rounds_along_its_own_sum(schemes, simulate, device):
    a, w, g = schemes
    layer = fb.nn.Linear(40, 35, activations=a, weights=w, gradients=g, simulate=simulate).to(
        device
    )
    x, gradient = torch.randn(37, 40, device=device), torch.randn(37, 35, device=device)
    y = layer(x.requires_grad_())
    y.backward(gradient)
    weight, bias = layer.weight, rounded(layer.bias, None)
    products = [
        (y, rounded(x, a), rounded(weight, w).t(), bias),
        (x.grad, rounded(gradient, g), rounded(weight.t(), w).t(), 0),
        (weight.grad, rounded(gradient.t(), g), rounded(x.t(), a).t(), 0),
    ]
    short_sums = device == "cuda" and not simulate and fp8_error(*schemes)
    for found, left, right, addend in products:
        if short_sums:
            assert_product(found.cpu(), left, right, torch.as_tensor(addend), sum_error=short_sums)
        else:
            assert_near(found, left @ right + addend)
    assert_near(layer.bias.grad, rounded(gradient, None).sum(0))


@pytest.mark.parametrize("simulate", [False, True])
def test_with_plain_gradients_it_trains_the_packed_layer(simulate, device):
    layer = fb.nn.Linear(64, 9, weights="int4:32:zp", activations="int8:row", simulate=simulate)
    x = torch.randn(2, 3, 64, device=device)
    y, of_x, of_w, _ = passes(layer.to(device), layer, x)
    qx, qw = fb.quantize(x, "int8:row"), fb.quantize(layer.weight, "int4:32:zp")
    (assert_near if simulate else assert_same)(y, rounded(fb.linear(qx, qw, layer.bias), None))
    gradient = torch.linspace(-1, 2, 54).sin().view(6, 9).double()
    assert_near(of_x.view(6, 64), gradient @ rounded(layer.weight, "int4:32:zp"))
    assert_near(of_w, gradient.t() @ rounded(x.view(6, 64), "int8:row"))


def rounded_along(x, scheme, axis):
    """For a sum over that axis and the pixels."""
    if scheme is not None:
        scheme = scheme.replace("row", f"axis{1 - axis}").replace(":4", f":4:along{axis}")
    return rounded(x, scheme)


@pytest.mark.parametrize("simulate", [False, True])
@pytest.mark.parametrize(
    ("schemes", "geometry"),
    [
        (("int8:row", "int8:row", "int8:row"), {"stride": 2, "padding": (1, 2)}),
        (("e2m1:4:e8m0", "e2m1:4:e8m0", "e5m2:4"), {"dilation": 2, "groups": 2}),
        (("hif8", None, "e5m2:tensor"), {"padding": "same"}),
        (("uint8:zp", "int4:row", None), {"padding": 1, "padding_mode": "reflect"}),
        (("e4m3:row", "e4m3:row", "e5m2:row"), {"groups": 6}),
    ],
    ids=str,
)
@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_the_three_products_of_a_convolution(schemes, geometry, simulate, device, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    a, w, g = schemes
    plain = torch.nn.Conv2d(6, 12, (3, 2), device=device, **geometry)
    layer = fb.nn.Conv2d.from_float(plain, activations=a, weights=w, gradients=g, simulate=simulate)
    x = torch.randn(5, 6, 7, 8, device=device, requires_grad=True)
    y = layer(x)
    y.backward(gradient := torch.randn_like(y))
    exact = copy.deepcopy(plain).to("cpu", torch.float64)

    def in_float64(x_axis, w_axis, g_axis):
        operands = rounded_along(x, a, x_axis), rounded_along(layer.weight, w, w_axis)
        y, pull_back = torch.func.vjp(lambda *p: exact._conv_forward(*p, exact.bias), *operands)
        return [each.detach() for each in (y, *pull_back(rounded_along(gradient, g, g_axis)))]

    turned = 1 if g is None else 0
    assert y.is_contiguous()
    assert_near(y, in_float64(1, 1, 1)[0])
    assert_near(x.grad, in_float64(1, turned, 1)[1])
    assert_near(layer.weight.grad, in_float64(turned, 1, 0)[2])
    assert_near(layer.bias.grad, rounded(gradient, None).sum((0, 2, 3)))


def test_a_convolution_is_the_packed_one_in_any_layout(device):
    layer = fb.nn.Conv2d(4, 8, 3, weights="int8:row", activations="int8", device=device)
    x = torch.randn(1, 4, 6, 6, device=device).contiguous(memory_format=torch.channels_last)
    packed = fb.conv2d(fb.quantize(x, "int8"), fb.quantize(layer.weight, "int8:axis0"), layer.bias)
    assert_same(layer(x), packed)
    assert_same(layer(x[0]), packed[0])
    assert layer(x).is_contiguous(memory_format=torch.channels_last)
    assert passes(layer, layer, x[:0])[0].shape == (0, 8, 4, 4)


@pytest.mark.parametrize("groups", [1, 2])
def test_an_accumulator_serves_a_convolution(groups, device):
    accumulator = fb.Accumulator("e5m2")
    layer = fb.nn.Conv2d(
        2, 2, 3, groups=groups, bias=False, activations="hif8", accumulator=accumulator
    )
    torch.nn.init.ones_(layer.to(device).weight)
    x = torch.ones(1, 2, 6, 6, device=device, requires_grad=True)
    y = layer(x)
    y.sum().backward()
    assert [each.max().item() for each in (y, x.grad, layer.weight.grad)] == [8] * 3


def test_simulation_does_not_narrow_scaled_values_and_draws_the_same_bits(device):
    plain = torch.nn.Linear(64, 32, device=device, dtype=torch.bfloat16)
    x, results = torch.randn(16, 64, device=device, dtype=torch.bfloat16), []
    for simulate in (False, True):
        options = FP8 | STOCHASTIC | {"accumulator": fb.Accumulator("e5m10", "stochastic")}
        layer = fb.nn.Linear.from_float(plain, simulate=simulate, **options)
        torch.manual_seed(1)
        results.append(passes(layer, layer, x))
    assert_equal_passes(*results)


def test_an_accumulator_serves_all_three_products(device):
    layer = fb.nn.Linear(300, 300, False, device, accumulator=fb.Accumulator("bf16"))
    torch.nn.init.ones_(layer.weight)
    x = torch.ones(300, 300, device=device, requires_grad=True)
    y = layer(x)
    y.sum().backward()
    assert [each.unique().item() for each in (y, x.grad, layer.weight.grad)] == [256] * 3


def test_only_codes_of_the_input_are_kept():
    layer, sizes = fb.nn.Linear(64, 64, **FP8), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.nbytes), print):
        layer(torch.randn(512, 64))
    assert sum(sizes) - layer.weight.nbytes == 512 * 64 + 4 * 64


@pytest.mark.parametrize("shape", [(8,), (0, 8), (2, 0, 8), (2, 1, 3, 8)])
def test_any_batch_shape_and_an_inplace_successor(shape, device):
    layer = fb.nn.Linear(8, 5, device=device, **FP8)
    y, of_x, of_w, _ = passes(lambda x: layer(x).relu_(), layer, torch.randn(shape, device=device))
    assert (y.shape, of_x.shape) == ((*shape[:-1], 5), shape)
    assert bool(of_w.any()) == (0 not in shape)


def test_a_packed_weight_is_frozen_and_passes_the_gradient_on(device):
    layer = fb.nn.Linear(32, 8, bias=False, **FP8)
    q = fb.quantize(layer.weight.to(device), "nf4")
    layer.weight = torch.nn.Parameter(q, requires_grad=False)
    x = torch.randn(4, 32, device=device, requires_grad=True)
    layer(x).sum().backward()
    assert_near(x.grad, rounded(q.dequantize(), None).sum(0).expand(4, 32))


@pytest.mark.parametrize("simulate", [False, True])
def test_autocast_rounds_an_operand_once(simulate, device):
    layer = fb.nn.Linear(1, 1, False, device, activations="e2m1", simulate=simulate)
    torch.nn.init.constant_(layer.weight, 1 + 2**-10)
    with torch.autocast(device, torch.bfloat16):
        y, of_x, of_w = passes(layer, layer, torch.tensor([[2.500004]], device=device))
    assert (y.item(), y.dtype) == (3, torch.bfloat16)
    assert of_x.dtype == of_w.dtype == torch.float32


def network(device):
    return torch.nn.Sequential(
        fb.nn.Linear(32, 16, **FP8, **STOCHASTIC),
        fb.nn.Quantizer(
            "e3m2", "int4:8", forward_rounding="stochastic", backward_rounding="stochastic"
        ),
        fb.nn.Linear(16, 8, weights="mxfp4", accumulator=fb.Accumulator("e5m4", "stochastic", 4)),
    ).to(device)


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_a_recomputation_has_the_same_random_bits(use_reentrant, device):
    model, x, results = network(device), torch.randn(12, 32, device=device), []
    for function in (model, lambda x: checkpoint(model, x, use_reentrant=use_reentrant)):
        torch.manual_seed(1)
        results.append(passes(function, model, x))
    assert_equal_passes(*results)
    assert not torch.equal(model(x), results[0][0])


# On a GPU, torch would give a compiled checkpoint generators of its own, and so other bits.
@functorch_config.patch(graphsafe_rng_functionalization=False)
def test_compiled_whole_with_autocast_checkpoints_and_any_batch(device):
    model = network(device)
    # A compiler may put off the draw that only the backward pass needs, which reorders the others.
    model[1] = fb.nn.Quantizer("e3m2", "int4:8", forward_rounding="stochastic")
    model.insert(0, fb.nn.Conv2d(3, 2, 3, padding=1, device=device, **FP8, **STOCHASTIC))

    def function(x):
        with torch.autocast(device, torch.bfloat16):
            return checkpoint(model, x, use_reentrant=False)

    compiled = torch.compile(function, fullgraph=True, backend="aot_eager", dynamic=True)
    for count in (5, 7):
        x, results = torch.randn(count, 3, 4, 32, device=device), []
        for each in (function, compiled):
            torch.manual_seed(1)
            results.append(passes(each, model, x))
        assert_equal_passes(*results)


def test_each_replay_of_a_graph_has_new_bits(cuda):
    model, x = network(cuda)[:2], torch.randn(64, 32, device=cuda)
    optimizer = fb.optim.Quantized(
        torch.optim.SGD(model.parameters(), 0.0, 0.5), state="e3m2:16", state_rounding="stochastic"
    )

    def step():
        results = passes(model, model, x)
        optimizer.step()
        return results

    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step(), step()
    torch.cuda.current_stream().wait_stream(stream)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = step()
    replays = []
    for _ in range(2):
        graph.replay()
        momentum = optimizer.state[model[0].weight]["momentum_buffer"].dequantize()
        seed = optimizer.param_groups[0]["rounding_seed"]
        replays.append([each.clone() for each in (*results[:3], momentum, seed)])
    assert not any(map(torch.equal, *replays))


def test_a_quantizer_rounds_in_each_direction(device):
    x = torch.tensor([0.3, -1.7, 9.0], device=device, requires_grad=True)
    gradient = torch.tensor([0.26, 0.9, 0.5], device=device)

    def both_ways(*arguments, **keywords):
        y = fb.nn.Quantizer(*arguments, **keywords)(x * 1).mul_(1)
        return y.tolist(), torch.autograd.grad(y, x, gradient)[0].tolist()

    assert both_ways() == (x.tolist(), gradient.tolist())
    assert both_ways("e2m1") == ([0.5, -1.5, 6], gradient.tolist())
    assert both_ways(backward="fixed4.2") == (x.tolist(), [0.25, 1, 0.5])
    options = {"forward_rounding": "down", "backward_rounding": "UP", "clip_grad": True}
    assert both_ways("e2m1", "fixed4.2", **options) == ([0, -2, 6], [0.5, 1, 0])


@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_torch_func_takes_gradients_through_rounding(device):
    x = torch.tensor([[0.3, -1.7, 9.0], [2.4, 0.0, -7.5]], device=device)

    def loss(x):
        return fb.fake_quantize(x, "e2m1", clip_grad=True).square().sum()

    wanted = [[1, -3, 0], [4, 0, 0]]
    assert torch.func.grad(loss)(x).tolist() == wanted
    assert torch.func.vmap(torch.func.grad(loss))(x).tolist() == wanted
    quantizer = fb.nn.Quantizer("e2m1", "int2:none")
    assert torch.func.grad(lambda x: quantizer(x).square().sum())(x[0]).tolist() == [1, -2, 1]


def test_it_is_a_torch_layer():
    plain = torch.nn.Linear(8, 4).eval()
    layer = fb.nn.Linear.from_float(
        plain, weights=fb.Float(3, 2), accumulator=fb.Accumulator("f16")
    )
    assert layer.weight is plain.weight and not layer.training
    assert layer.state_dict().keys() == plain.state_dict().keys()
    assert "bias=True, weights='e3m2ieee', accumulator=Accumulator('f16'" in repr(layer)
    x = torch.randn(3, 8)
    for twin in (pickle.loads(pickle.dumps(layer)), copy.deepcopy(layer)):
        assert torch.equal(twin(x), layer(x))
    assert layer.to("meta")(x.to("meta")).shape == (3, 4)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: fb.nn.Linear(4, 4, gradients="fp9"), "Linear: gradients must be a scheme"),
        (lambda: fb.nn.Linear(4, 4, weight_rounding="near"), "Linear: weight_rounding is 'near'"),
        (lambda: fb.nn.Linear(4, 4, accumulator="f16"), "Linear: accumulator is 'f16'"),
        (lambda: fb.nn.Linear(4, 4)(torch.ones(2, 5)), r"shape \(2, 5\), but its last axis"),
        (lambda: fb.nn.Linear(4, 4)(torch.ones(4).long()), "Linear: input is torch.int64"),
        (lambda: fb.nn.Linear.from_float(torch.nn.ReLU()), "layer is a ReLU"),
        (lambda: fb.nn.Conv2d(4, 4, 1, weights="e4m3:4x4"), "tiles are for matrices"),
        (lambda: fb.nn.Conv2d(4, 4, 1)(torch.ones(4, 4)), "must have 3 or 4 axes"),
        (lambda: fb.nn.Conv2d(4, 4, 1)(torch.ones(3, 4, 4)), "Conv2d: input has 3 channels"),
        (lambda: fb.nn.Quantizer(backward=8), "Quantizer: backward must be a scheme"),
    ],
)
def test_refusals(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()
