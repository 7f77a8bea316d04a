"""Each rewrite of the back end happens where it should, and keeps the eager results."""

import copy
import math
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fewbits as fb
from tiny_models import assert_close

RESIDUALS = {"fewbits.quantized_residuals": True}


class Model(nn.Module):
    """Runs a function of itself and its inputs, and has these layers."""

    def __init__(self, function, **layers):
        super().__init__()
        self.function = function
        for name, layer in layers.items():
            setattr(self, name, layer)
        self.eval()

    def forward(self, *inputs):
        return self.function(self, *inputs)


def linears(names, inputs=32, outputs=32, **options):
    return {name: nn.Linear(inputs, outputs, **options) for name in names.split()}


def batch_norm(channels, axes=2):
    """Some of its factors are negative."""
    norm = getattr(nn, f"BatchNorm{axes}d")(channels)
    for each in (norm.weight, norm.bias, norm.running_mean):
        each.data.normal_()
    norm.running_var.uniform_(0.5, 2)
    return norm


def prepared(model, inputs, weights, activations=None, is_static=False):
    fb.nn.convert(model, weights, activations)
    if is_static:
        fb.nn.calibrate(model, [inputs])
    return model


def fused(model, *inputs, close=assert_close, **options):
    """Checks the compiled model against the eager one, and returns it with its report."""
    fast = torch.compile(model, backend="fewbits", fullgraph=True, **options)
    with torch.no_grad():
        text = fb.explain(fast, *inputs)
        found, expected = fast(*inputs), model(*inputs)
    close(found, expected)
    for ours, theirs in zip(*map(torch.utils._pytree.tree_leaves, (found, expected)), strict=True):
        assert ours.dtype == theirs.dtype and ours.dim_order() == theirs.dim_order()
    return fast, text


def nearly(found, expected, share=0.01):
    """An ulp before a rounding to 8 bits can move a few codes by one."""
    assert (found - expected).float().norm() <= share * expected.float().norm()


def steps_of(graph):
    """Names the steps that a graph has left, apart from those that move no data."""
    names = [getattr(node.target, "__name__", "").partition(".")[0] for node in graph.nodes]
    return [x for x in names if x not in ("", "getitem", "view", "reshape", "sym_size")]


def block(m, x):
    h = F.rms_norm(x, (32,), m.gain, 1e-5)
    x = x + m.down(F.silu(m.gate(h)) * m.up(h))
    h = F.layer_norm(x, (32,), m.gain, m.gain)
    return m.q(h), m.k(h), m.v(h)


def transformer_block():
    layers = linears("gate up down q") | linears("k v", outputs=16, bias=False)
    return Model(block, gain=nn.Parameter(torch.randn(32)), **layers)


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_block_leaves_inductor_nothing(dynamic, graphs, device):
    model, x = transformer_block().to(device), torch.randn(2, 5, 32, device=device)
    fast, text = fused(prepared(model, x, "int4:32", "int3:row"), x, dynamic=dynamic)
    # A GPU quantizes the gate's result in a pass of its own, and that pass then applies the gate.
    gate = ["_prologue"] * (device == "cuda")
    steps = ["_prologue", "_product", *gate, "_product", "_prologue", "_product"]
    assert steps_of(graphs[0]) == steps and "6 products in 3 calls" in text
    assert f"the {'prologue' if gate else 'epilogue'} has silu, mul" in text
    with torch.no_grad():
        assert_close(fast(longer := torch.randn(3, 7, 32, device=device)), model(longer))
    assert len(graphs) == (1 if dynamic else 2)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_fusing_saves_roundings(dtype, graphs, device):
    model = Model(lambda m, x: F.silu(m.gate(x)) * m.up(x), **linears("gate up"))
    prepared(model.to(device, dtype), None, "int8:row", "int8:row")
    x = torch.randn(64, 32, device=device).to(dtype)
    fast, _ = fused(model, x, close=nearly)
    with torch.no_grad():
        exact = copy.deepcopy(model).float()(x.float())
        assert (fast(x) - exact).norm() < 0.7 * (model(x) - exact).norm()


@pytest.mark.parametrize("rows", [1, 300])
def test_a_gpu_combines_products_only_for_few_rows(rows, graphs, cuda):
    model = Model(lambda m, x: F.silu(m.gate(x)) * m.up(x), **linears("gate up")).to(cuda)
    _, text = fused(prepared(model, None, "int4:32"), torch.randn(rows, 32, device=cuda))
    assert ("the epilogue has silu, mul" in text) == (rows == 1) != ("side by side" in text)


def test_emulate_precision_casts_keeps_each_rounding(graphs):
    model = prepared(transformer_block().bfloat16(), None, "int8:row", "int8:row")
    options = {"emulate_precision_casts": True}
    _, text = fused(model, torch.randn(4, 32).bfloat16(), options=options)
    assert "emulate_precision_casts keeps" in text and "epilogue has" not in text


def test_autocast_shares_one_cast_and_keeps_a_wide_residual(graphs):
    model = Model(lambda m, x: x + m.c(m.a(x) * m.b(x)), **linears("a b c"))
    with torch.autocast("cpu", torch.bfloat16):
        _, text = fused(prepared(model, None, "int8:row"), torch.randn(4, 32), close=nearly)
    assert "3 products in 2 calls" in text and "add has a wider type than the product" in text


EPILOGUES = {
    "gelu": (lambda y, r: F.gelu(y), "the epilogue has gelu"),
    "a residual": (lambda y, r: (r + y).relu_(), "the epilogue has a residual, relu"),
    "a scaled residual": (lambda y, r: torch.add(y, r, alpha=0.5), "the epilogue has add"),
    "a soft cap": (lambda y, r: 30 * torch.tanh(y / 30), "the epilogue has div, tanh, mul"),
    "a mask": (lambda y, r: y.masked_fill(r[:, :1] > 0, -math.inf), "the epilogue has where"),
    "a transposed residual": (lambda y, r: r.t().contiguous().t() * y, "the epilogue has mul"),
    "two readers": (lambda y, r: (y.exp(), y), "exp and other steps read the result"),
    "a detour": (lambda y, r: y - y.mean(0), "mean is not elementwise"),
    "a larger shape": (lambda y, r: y + r[:, None], "add has a larger shape"),
    "doubles": (lambda y, r: y * r.double(), "mul works in torch.float64"),
    "integers": (lambda y, r: y.long() + 1, "a cast works in torch.int64"),
    "no such step": (lambda y, r: torch.lgamma(y), "an expression has no lgamma"),
}


@pytest.mark.parametrize("name", EPILOGUES)
def test_epilogues(name, graphs, device):
    function, line = EPILOGUES[name]
    model = Model(lambda m, x, r: function(m.a(x), r), **linears("a")).to(device)
    _, text = fused(prepared(model, None, "nvfp4"), *torch.randn(2, 6, 32, device=device))
    assert line in text


def test_explicit_calls_are_fused_too(graphs, device):
    a, b = (fb.quantize(torch.randn(32, 32, device=device) / 6, "int8:row") for _ in range(2))

    def function(x, r):
        q = fb.quantize(x.tanh(), "int3:row")
        own = {"epilogue": lambda y, r: y * r, "inputs": (r,), "activation": "relu"}
        return fb.linear(q, a, **own).sigmoid() + r, fb.matmul(q, b.t())

    _, text = fused(function, *torch.randn(2, 6, 32, device=device))
    assert steps_of(graphs[0]).count("_product") == 2 and "_quantize" not in steps_of(graphs[0])
    assert "the epilogue has relu, mul, sigmoid, add" in text and "prologue has tanh" in text


def test_a_prologue_also_gives_the_floats_that_others_read(graphs, device):
    def function(m, x):
        h = F.layer_norm(x, (32,))
        return h.flip(0) + m.a(h)

    model, x = Model(function, **linears("a")).to(device), torch.randn(6, 32, device=device)
    fused(prepared(model, x, "int8:row", "uint4:zp", is_static=True), x)
    assert steps_of(graphs[0]) == ["_prologue", "rev", "_product"]


def test_products_with_other_scales_do_not_share_codes(graphs):
    model, x = Model(lambda m, x: (m.a(x), m.b(x), m.c(x)), **linears("a b c")), torch.randn(6, 32)
    prepared(model, x, "int8:row", "int4", is_static=True)
    fb.nn.calibrate(model.b, [3 * x])
    _, text = fused(model, x)
    assert "3 products in 2 calls" in text and "a, c" in text


def test_a_bias_that_a_sibling_computes_keeps_them_apart(graphs):
    a, b = (fb.quantize(torch.randn(32, 32), "int8:row") for _ in range(2))
    _, text = fused(lambda x: fb.linear(x, b, fb.linear(x, a).sum(0)), torch.randn(6, 32))
    assert "2 products in 2 calls" in text


NORMED = {
    "linear": (lambda: nn.Linear(32, 16), (6, 32), 1),
    "conv1d": (lambda: nn.Conv1d(32, 16, 3), (2, 32, 9), 1),
    "grouped": (lambda: nn.Conv2d(32, 16, 3, groups=2, bias=False), (2, 32, 6, 6), 2),
    "transposed": (lambda: nn.ConvTranspose2d(32, 16, 3, 2), (2, 32, 4, 4), 2),
    "grouped and transposed": (lambda: nn.ConvTranspose2d(32, 16, 2, groups=2), (2, 32, 4, 4), 2),
}


@pytest.mark.parametrize(
    ("name", "weights", "is_in_scales"),
    [
        *((name, "int8:row", "and" not in name) for name in NORMED),
        ("linear", "e4m3:tensor", True),
        ("conv1d", "uint4:row:zp", True),
        ("grouped", "int4:16", False),
    ],
)
def test_a_batch_norm_is_folded_and_may_still_change(name, weights, is_in_scales, graphs, device):
    make, shape, axes = NORMED[name]
    model = nn.Sequential(make(), batch_norm(16, axes), nn.ReLU()).eval().to(device)
    x = torch.randn(shape, device=device)
    fast, text = fused(prepared(model, x, weights), x)
    assert ("go into its scale and bias" in text) == is_in_scales
    assert ("the epilogue has relu" if is_in_scales else "the epilogue has mul, add, relu") in text
    with torch.no_grad():
        model[1].running_mean.add_(1)
        assert_close(fast(x), model(x))


def residual_network(m, x, extra):
    x = F.max_pool2d(m.stem_norm(m.stem(x)).relu(), 3, 2, 1)
    x = (m.b(m.a_norm(m.a(x)).relu()) + m.shortcut(x)).relu()
    x = (m.d(F.hardswish(m.c(x) + extra)) + x).relu()
    return m.e(x)


def test_one_launch_folds_a_deep_networks_later_norms(graphs, device):
    layers = [x for _ in range(8) for x in (nn.Conv2d(8, 8, 1), batch_norm(8), nn.Tanh())]
    model, x = nn.Sequential(*layers).eval().to(device), torch.randn(2, 8, 3, 3, device=device)
    fast, _ = fused(prepared(model, x, "int8:row"), x)
    (together,) = graphs[0].find_nodes(
        op="call_function", target=torch.ops.aten._foreach_mul.Scalar
    )
    assert len(together.args[0]) == 6
    with torch.no_grad():
        model[-2].running_mean.data += 1
        assert_close(fast(x), model(x))


def calibrated_network(activations, device):
    layers = {name: nn.Conv2d(16, 16, 3, padding=1) for name in ("a", "b", "c", "d", "e")}
    layers |= {"stem": nn.Conv2d(3, 16, 3), "shortcut": nn.Conv2d(16, 16, 1)}
    model = Model(residual_network, stem_norm=batch_norm(16), a_norm=batch_norm(16), **layers)
    inputs = torch.randn(4, 3, 12, 12, device=device), torch.randn(4, 16, 5, 5, device=device)
    return prepared(model.to(device), inputs, "int8:row", activations, is_static=True), inputs


@pytest.mark.parametrize("activations", ["int8", "uint8:zp", "e4m3:tensor"])
def test_a_calibrated_chain_stays_in_8_bits_and_hides_no_nan(activations, graphs, device):
    model, (x, extra) = calibrated_network(activations, device)
    dynamic = activations == "uint8:zp"
    fast, text = fused(model, x, extra, close=nearly, dynamic=dynamic)
    assert text.count("it writes") == 5 and text.count("and floats") == 1
    assert "the max pooling after it works on the codes" in text

    x[0, 1, 5, 5], x[1, 0, 0, 0], extra[2, 3] = math.nan, math.inf, math.inf
    with torch.no_grad():
        found, expected = fast(x, extra), model(x, extra)
        assert not expected[:3].flatten(1).isfinite().all(1).any()
        assert not found[~expected.isfinite()].isfinite().any()
        nearly(found[3], expected[3])
        other = torch.randn(3, 3, 17, 17, device=device), torch.randn(3, 16, 8, 8, device=device)
        nearly(fast(*other), model(*other))


def test_residuals_are_read_in_8_bits_only_on_request(graphs, device):
    model, inputs = calibrated_network("uint8:zp", device)

    def rounded_residual(m, x, extra):
        x = F.max_pool2d(m.stem_norm(m.stem(x)).relu(), 3, 2, 1)
        x = (m.b(m.a_norm(m.a(x)).relu()) + m.shortcut(x)).relu()
        residual = fb.fake_quantize(x, "uint8:zp", **m.c.input_quantizer.static)
        return m.e((m.d(F.hardswish(m.c(x) + extra)) + residual).relu())

    fast, text = fused(model, *inputs, close=lambda *pair: nearly(*pair, 0.03), options=RESIDUALS)
    assert "it reads its residual in uint8\n" in text and "and floats" not in text
    with torch.no_grad():
        found, expected = fast(*inputs), rounded_residual(model, *inputs)
        assert (found - expected).norm() < (found - model(*inputs)).norm() / 3


@pytest.mark.slow
def test_a_gpus_kernels_take_what_the_rewrites_make(graphs, gpu):
    model, inputs = calibrated_network("uint8:zp", gpu)
    fused(model, *inputs, close=nearly)
    model, x = transformer_block().to(gpu), torch.randn(2, 5, 32, device=gpu)
    _, text = fused(prepared(model, x, "mxfp4", "mxfp4"), x, dynamic=False)
    assert ("it writes mxfp4" in text) == (gpu == "cuda")


def test_a_step_that_can_make_nan_ends_a_chain(graphs):
    model, x = Model(lambda m, x: m.b(m.a(x).log()), **linears("a b")), torch.randn(6, 32)
    nn.init.constant_(model.a.bias, 4)
    fast, text = fused(prepared(model, x, "int8:row", "int4", is_static=True), x)
    assert "NaN or infinity in its result could go unseen" in text
    with torch.no_grad():
        model.a.bias[0] = -9
        assert fast(x).isnan().all()


def test_gradients_pass_through_a_fused_model(graphs, device):
    model = prepared(transformer_block().to(device), None, "nvfp4", "int3:row")
    fast, x = torch.compile(model, backend="fewbits"), torch.randn(6, 32, device=device)
    wanted = [x.requires_grad_(), model.gain, model.up.bias]

    def gradients(run):
        return torch.autograd.grad(sum(y.square().sum() for y in run(x)), wanted)

    assert_close(gradients(fast), gradients(model))
    assert "a backward graph with 6 products" in fb.explain(fast, x)


def test_the_report_names_weights_that_are_decoded_whole(graphs):
    def function(m, tokens):
        return m.a(m.embedding(tokens)) + m.b.weight.norm()

    model = Model(function, embedding=nn.Embedding(9, 32), **linears("a b"))
    _, text = fused(prepared(model, None, "int4:32"), torch.tensor([1, 2]))
    assert text.count("a whole weight is decoded at each call") == 1 and "embedding" not in text


def test_the_report_stars_only_the_numbers_that_differ(graphs):
    layers = nn.Sequential(*(nn.Sequential(nn.Linear(32, 32), nn.ReLU()) for _ in range(3)))
    model = prepared(Model(lambda m, x: m.blocks(x), blocks=layers), None, "int8:row")
    assert "blocks.*.0, 3 times" in fused(model, torch.randn(2, 32))[1]


def test_the_report_says_what_keeps_a_pooling_in_floats(graphs):
    def function(m, x):
        x = F.max_pool2d(m.a(x), 2)
        return m.b(x) + x

    model = Model(function, a=nn.Conv2d(16, 16, 1), b=nn.Conv2d(16, 16, 1))
    x = torch.randn(2, 16, 4, 4)
    _, text = fused(prepared(model, x, "int8:row", "int8", is_static=True), x, close=nearly)
    assert "other steps read the pooled floats (for a residual, see fewbits.quant" in text


def test_wrong_options_and_wrong_uses_of_explain_are_refused(graphs):
    model, x = prepared(nn.Sequential(nn.Linear(32, 8)), None, "int8:row"), torch.randn(2, 32)
    for options, message in [
        ({"fewbits.residuals": True}, "our only one is 'fewbits.quantized_residuals'"),
        ({"fewbits.quantized_residuals": "yes"}, "fewbits.quantized_residuals"),
        ({"no_such_option": 1}, "no_such_option"),
    ]:
        with pytest.raises(torch._dynamo.exc.BackendCompilerFailed, match=message):
            torch.compile(model, backend="fewbits", options=options)(x)
    for arguments in [(model, x), (torch.compile(model, backend="fewbits"),)]:
        with pytest.raises(TypeError, match="compiled with backend='fewbits' and come with"):
            fb.explain(*arguments)


STEPS = [
    lambda x, y, m: x + y,
    lambda x, y, m: x * y.sigmoid(),
    lambda x, y, m: torch.where(x > y, x, 0.1 * y),
    lambda x, y, m: x.relu(),
    lambda x, y, m: F.silu(x),
    lambda x, y, m: x - x.mean(-1, keepdim=True),
    lambda x, y, m: F.layer_norm(x, x.shape[-1:]),
    lambda x, y, m: x.flip(0),
    lambda x, y, m: x.flatten(0, 1).tanh().view(x.shape),
    lambda x, y, m: m.norm(x),
]


def random_model(seed):
    """Its layers and steps read any earlier values, so paths part and meet in every way."""
    draw, count = random.Random(seed), 12
    is_image = draw.random() < 0.5
    sources = [[max(i - int(draw.expovariate(0.7)), 0) for _ in "xy"] for i in range(count)]
    steps = [draw.choice(STEPS) if i and draw.random() < 0.55 else None for i in range(count)]
    read = {
        i
        for step, pair in zip(steps, sources, strict=True)
        for i in pair[: 1 + (step in STEPS[:3])]
    }
    results = [i for i in range(1, count + 1) if i not in read]

    def function(m, x):
        values = [x]
        for step, layer, (i, j) in zip(steps, m.layers, sources, strict=True):
            values.append(layer(values[i]) if step is None else step(values[i], values[j], m))
        return [values[i] for i in results]

    def layer():
        bias = draw.random() < 0.5
        return nn.Conv2d(16, 16, 3, padding=1, bias=bias) if is_image else nn.Linear(16, 16, bias)

    layers = nn.ModuleList([nn.Identity() if step else layer() for step in steps])
    model = Model(function, layers=layers, norm=batch_norm(16) if is_image else nn.RMSNorm(16))
    x = torch.randn((3, 16, 2, 3) if is_image else (3, 2, 16))
    if is_image and draw.random() < 0.5:
        model, x = (each.to(memory_format=torch.channels_last) for each in (model, x))
    activations = draw.choice([None, "int3:row", "int3", "uint3:zp", "int3", "e2m1:16:e8m0"])
    weights = draw.choice(["int8:row", "int8:row", "int4:16"])
    return prepared(model, x, weights, activations, activations in ("int3", "uint3:zp")), x


@pytest.mark.parametrize(
    "seed", [pytest.param(x, marks=[pytest.mark.slow] * (x > 5)) for x in range(16)]
)
def test_random_graphs(seed, graphs):
    model, x = random_model(seed)
    fast, _ = fused(model, x, dynamic=seed % 4 == 0)
    x[0, 1, 0] = math.nan
    with torch.no_grad():
        for found, expected in zip(fast(x), model(x), strict=True):
            assert found[expected.isnan()].isnan().all()
            assert_close(found[1], expected[1])
