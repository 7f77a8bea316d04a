"""transformers' stacked experts run as two grouped products, whose inputs may be quantized."""

import collections
import copy
import gc
import pickle
import weakref

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from transformers.integrations import moe

import fewbits as fb
from fewbits import _cli
from fewbits._ops import planned
from fewbits.nn._layers.experts import forward, halves, routing
from tiny_models import TOKENS, assert_close, decoded, logits, tiny

COUNT, WIDTH, INNER = 5, 64, 32
BF16 = torch.bfloat16
# Releases that have no "auto" take these two for their default.
CHOICES = ["eager", *["batched_mm", "grouped_mm"] * ("auto" in moe.ALL_EXPERTS_FUNCTIONS)]


def clamped(self, y):
    gate, up = y[..., ::2].clamp(max=self.limit), y[..., 1::2]
    return (up + 1) * gate * torch.sigmoid(1.7 * gate)


def normalized(self, y):
    """No epilogue can work along a row."""
    gate, up = y.chunk(2, dim=-1)
    return gate.softmax(-1) * up


def by_expert(self, y, experts):
    return F.rms_norm(y, y.shape[-1:], eps=1e-3) + experts[:, None]


def kind_of(members=None, **flags):
    """Returns a class of experts, of which the interface gives every way to run."""

    def __init__(self, config):
        nn.Module.__init__(self)
        self.num_experts, self.act_fn, self.limit = COUNT, nn.SiLU(), 0.5
        gated = flags.get("has_gate", True)
        first = ("gate_up_proj", 2 * INNER) if gated else ("up_proj", INNER)
        for name, outputs, inputs in ((*first, WIDTH), ("down_proj", WIDTH, INNER)):
            weight = torch.randn(COUNT, outputs, inputs) / inputs**0.5
            weight = weight.mT.contiguous() if flags.get("is_transposed") else weight
            setattr(self, name, nn.Parameter(weight))
            if flags.get("has_bias"):
                setattr(self, f"{name}_bias", nn.Parameter(torch.randn(COUNT, outputs) / 4))
        vars(self)["has_post_expert_norm"] = "_apply_post_expert_norm" in (members or {})

    base = type("Mixture", (nn.Module,), {"__init__": __init__, **(members or {})})
    return moe.use_experts_implementation(base, **flags)


KINDS = {
    "plain": kind_of(),
    "biased": kind_of(has_bias=True, is_transposed=True),
    "interleaved": kind_of({"_apply_gate": clamped}, has_bias=True, is_transposed=True),
    "no gate": kind_of(has_gate=False),
    "untraceable": kind_of({"_apply_gate": normalized}),
    "norm": kind_of({"_apply_post_expert_norm": by_expert}),
}
every_kind = pytest.mark.parametrize("kind", KINDS)


def experts(kind="plain", device="cpu", dtype=torch.float32):
    torch.manual_seed(0)
    layer = KINDS[kind](transformers.PreTrainedConfig()).to(device, dtype)
    layer.has_post_expert_norm = kind == "norm"
    return layer


def routed(tokens, device="cpu", dtype=torch.float32, ids=COUNT, slots=3):
    """Returns a layer's arguments. An id of COUNT is the sentinel of expert parallelism."""
    seeded = torch.Generator().manual_seed(tokens)
    x = torch.randn(tokens, WIDTH, generator=seeded)
    weights, index = torch.rand(tokens, ids, generator=seeded).topk(slots)
    return x.to(device, dtype), index.to(device), weights.to(device, dtype)


def looped(layer, x, index, weights, rounded=lambda name, rows: rows, values=None):
    """Computes a layer in float64, one expert at a time. `values` stand in for its parameters."""
    values = values or {
        name: (p.dequantize(torch.float64) if isinstance(p, fb.QuantizedTensor) else p.double())
        for name, p in layer.named_parameters()
    }

    def product(name, rows, expert):
        weight, bias = values[name][expert], values.get(f"{name}_bias")
        y = rounded(name, rows) @ (weight if layer.is_transposed else weight.T)
        return y if bias is None else y + bias[expert]

    total = torch.zeros_like(x, dtype=torch.float64)
    for expert in range(len(values["down_proj"])):
        if layer.has_gate:
            hidden = layer._apply_gate(product("gate_up_proj", x.double(), expert))
        else:
            hidden = layer.act_fn(product("up_proj", x.double(), expert))
        y = product("down_proj", hidden, expert)
        if getattr(layer, "has_post_expert_norm", False):
            y = layer._apply_post_expert_norm(y, torch.full_like(index[:, 0], expert))
        total = total + y * (weights.double() * (index == expert)).sum(1, keepdim=True)
    return total


def to_rows(name, rows):
    """Rounds to int4:row. With so few values, no last bit of a sum moves these tests' codes."""
    return rows + (fb.fake_quantize(rows.detach().float(), "int4:row") - rows).detach()


def assert_near(found, expected):
    torch.testing.assert_close(found.double(), expected, rtol=2e-5, atol=2e-5)


@pytest.fixture
def requests(monkeypatch):
    """Lists the products that the experts ask for."""
    found, multiply = [], forward.multiply
    monkeypatch.setattr(forward, "multiply", lambda *x: found.append(x) or multiply(*x))
    return found


@pytest.fixture
def in_pairs(monkeypatch):
    """Makes every device take the gate and the up projection as a pair, as a GPU does."""
    monkeypatch.setattr(forward, "takes_pairs", lambda x: True)


@every_kind
@pytest.mark.parametrize("activations", [None, "int4:row"])
def test_values(kind, activations, device, requests):
    layer = experts(kind, device)
    fb.nn.convert(layer, "mxfp4", activations)
    for tokens, ids in ((0, COUNT), (1, COUNT), (1, COUNT + 1), (7, COUNT), (9, COUNT + 1)):
        given = routed(tokens, device, ids=ids, slots=ids if tokens == 1 else 3)
        expected = looped(layer, *given, *[to_rows] * bool(activations))
        requests.clear()
        with torch.no_grad():
            assert_near(found := layer(*given), expected)
            assert len(requests) == 2 and torch.equal(layer(*given), found)
        given[0].requires_grad_()
        assert_near(layer(*given), expected)


@pytest.mark.parametrize(
    ("kind", "scheme", "is_paired"),
    [
        ("plain", "nvfp4", True),
        ("plain", "int4:32:zp", True),
        ("biased", "int8:row", True),
        ("plain", "e4m3:16x32", True),
        # A scale spans both halves in these two, and each half would rotate the rows in the last.
        ("plain", "e4m3:64x64", False),
        ("plain", "int8:tensor", False),
        ("plain", "int4:32:had32", False),
    ],
)
def test_halves_are_views_that_follow_the_weight(
    kind, scheme, is_paired, device, in_pairs, requests
):
    layer, other, given = experts(kind, device), experts(kind, device), routed(9, device, ids=6)
    other.gate_up_proj.data.neg_()
    fb.nn.convert(layer, scheme), fb.nn.convert(other, scheme)
    changes = (
        lambda: None,
        lambda: layer.load_state_dict(other.state_dict()),
        lambda: setattr(layer.gate_up_proj, "data", 2 * other.gate_up_proj.dequantize()),
    )
    for change in changes:
        change()
        requests.clear()
        with torch.no_grad():
            assert_near(layer(*given), looped(layer, *given))
        call = requests[0][1]
        assert bool(call.more_b) == is_paired
        assert call.b._codes.data_ptr() == layer.gate_up_proj._codes.data_ptr()


def test_the_views_do_not_keep_a_weight_alive():
    fb.nn.convert(layer := experts(), "mxfp4")
    view = weakref.ref(halves.of_weight(layer.gate_up_proj, False)[0])
    assert view() is not None
    layer.gate_up_proj = copy.deepcopy(layer.gate_up_proj)
    gc.collect()
    assert view() is None


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "weights", "activations"),
    [("plain", "mxfp4", None), ("biased", "int8:row", "int8:row")],
)
def test_the_gpus_kernels(kind, weights, activations, gpu, in_pairs, requests):
    layer, given = experts(kind, gpu, BF16), routed(6, gpu, BF16, ids=COUNT + 1)
    fb.nn.convert(layer, weights, activations)

    def rounded(name, rows):
        rows = rows.to(BF16).float()
        return (fb.fake_quantize(rows, activations) if activations else rows).double()

    with torch.no_grad():
        found, expected = layer(*given), looped(layer, *given, rounded)
    # Each of three terms is rounded to bfloat16, and so is their sum.
    assert (found - expected).abs().max() <= 4 * 2**-9 * expected.abs().max()
    first, second = (planned(each)[0].kernel() for each in requests)
    assert "2 weights share the launch" in first.notes
    for kernel in (first, second):
        assert len(kernel.launches) <= 2 + bool(activations) and kernel.name != "general"


@pytest.mark.parametrize(
    ("scheme", "is_early"),
    [
        *((each, True) for each in ("e4m3:row", "mxfp8", "nvfp4", "int8:tensor", "e4m3")),
        *((each, False) for each in ("int8:16x16", "int4:tensor:mse", "int8:32:along0")),
    ],
)
def test_many_tokens_are_quantized_before_they_are_gathered(
    scheme, is_early, device, requests, monkeypatch
):
    layer, given = experts(device=device), routed(routing.MANY_TOKENS, device)
    fb.nn.convert(layer, "int8:row", scheme)
    for _ in range(2):
        requests.clear()
        with torch.no_grad(), monkeypatch.context() as patch:
            found = layer(*given)
            assert isinstance(requests[0][1].a, fb.QuantizedTensor) == is_early
            for module in (forward, routing):
                patch.setattr(module, "MANY_TOKENS", 10**6)
            assert torch.equal(layer(*given), found)
        fb.nn.calibrate(layer, [routed(3, device)])


def test_a_call_has_few_operators_and_none_that_waits_or_adds_in_any_order(in_pairs, monkeypatch):
    fb.nn.convert(layer := experts(), "mxfp4")
    calls = collections.Counter()

    class Counting(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            calls[func.__name__] += 1
            return func(*args, **(kwargs or {}))

    def product(*request, multiply=forward.multiply):
        calls["product"] += 1
        with torch._C.DisableTorchFunction():
            return multiply(*request)

    with torch.no_grad():
        layer(*(given := routed(1)))
        monkeypatch.setattr(forward, "multiply", product)
        with Counting():
            layer(*given)
    views = ("__get__", "dim", "reshape", "expand", "unsqueeze", "split_with_sizes")
    made = {name: count for name, count in calls.items() if name not in views}
    assert made == dict.fromkeys(("sort", "searchsorted", "contiguous", "take", "sum"), 1) | {
        "product": 2
    }


def test_the_gate_follows_its_layer():
    layer, given, seen = experts("interleaved"), routed(4), []
    fb.nn.convert(layer, "mxfp4")
    plain = experts()
    fb.nn.convert(plain, "mxfp4")
    with torch.no_grad():
        layer(*given), plain(*given)
        layer.limit, plain.act_fn = 0.1, nn.Tanh()
        for each in (layer, plain):
            assert_near(each(*given), looped(each, *given))
        plain.act_fn.register_forward_hook(lambda _, args, y: seen.append(y.shape))
        plain(*given)
        assert seen == [(12, INNER)]
        plain.act_fn = nn.PReLU()
        assert_near(plain(*given), looped(copy.deepcopy(plain).double(), *given))


@every_kind
@pytest.mark.parametrize("simulate", [False, True])
def test_gradients(kind, simulate, device):
    layer, packed = experts(kind, device), experts(kind, device)
    fb.nn.convert(layer, "int4:32", "int4:row", simulate=simulate)
    fb.nn.convert(packed, "int4:32")
    x, index, weights = routed(9, device, ids=COUNT + 1)
    values = {
        k: p.double().detach().requires_grad_() for k, p in decoded(packed).named_parameters()
    }
    trained = {name: p for name, p in layer.named_parameters() if p.requires_grad}
    assert ("down_proj" in trained) == simulate
    given, towards = (x.requires_grad_(), index, weights.requires_grad_()), torch.randn_like(x)
    y, expected = layer(*given), looped(layer, *given, to_rows, values)
    assert_near(y, expected)
    with torch.no_grad():
        assert_near(layer(*given), expected)
    ours = torch.autograd.grad(y, [x, weights, *trained.values()], towards)
    theirs = torch.autograd.grad(
        expected, [x, weights, *map(values.get, trained)], towards.double()
    )
    for found, wanted in zip(ours, theirs, strict=True):
        assert_near(found, wanted.double())


@pytest.mark.parametrize("needs_gradient", [False, True])
def test_products_follow_autocast_and_the_result_follows_the_input(needs_gradient, device):
    layer, given = experts("interleaved", device), routed(5, device)
    fb.nn.convert(layer, "mxfp4")
    with torch.set_grad_enabled(needs_gradient), torch.autocast(device, BF16):
        found = layer(*given)
    expected = looped(layer, *given)
    assert found.dtype == torch.float32
    assert 2**-12 < (found - expected).norm() / expected.norm() < 2**-7


@pytest.mark.parametrize(
    ("kind", "simulate"),
    [("interleaved", False), pytest.param("plain", True, marks=pytest.mark.slow)],
)
def test_one_graph_serves_every_count_of_tokens(kind, simulate, device):
    backend = "inductor" if device == "cuda" else "aot_eager"
    layer = experts(kind, device)
    fb.nn.convert(layer, "mxfp4", "int4:tensor", simulate=simulate)
    fb.nn.calibrate(layer, [routed(20, device)])
    torch.compiler.reset()
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend=backend)
    with torch.set_grad_enabled(simulate), torch._dynamo.config.patch(recompile_limit=1):
        for tokens in (7, 12, routing.MANY_TOKENS + 1):
            given = routed(tokens, device, ids=COUNT + 1)
            found, expected = compiled(*given), layer(*given)
            assert_close(found, expected)
    if simulate:
        assert_close(*(torch.autograd.grad(y.sum(), layer.gate_up_proj) for y in (found, expected)))


@pytest.mark.parametrize("activations", [None, "e4m3:row"])
@pytest.mark.parametrize("kind", ["plain", "interleaved"])
@pytest.mark.parametrize("tokens", [1, 9, routing.MANY_TOKENS])
def test_the_host_never_waits_and_a_graph_replays(kind, activations, tokens, cuda):
    layer, given = experts(kind, cuda, BF16), routed(tokens, cuda, BF16)
    fb.nn.convert(layer, "mxfp4", activations)
    with torch.no_grad():
        layer(*given)
        torch.cuda.set_sync_debug_mode("error")
        try:
            first = layer(*given)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            replayed = layer(*given)
        given[1].copy_((given[1] + 1) % (COUNT + 1))
        graph.replay()
        assert torch.equal(replayed, layer(*given)) and not torch.equal(replayed, first)


def test_arguments_that_do_not_fit_are_refused():
    fb.nn.convert(layer := experts(), "mxfp4")
    x, index, weights = routed(4)
    for given in ((x[:3], index, weights), (x, index, weights[:, :2]), (x[None], index, weights)):
        with pytest.raises(ValueError, match=r"must be \(tokens, features\)"):
            layer(*given)


@pytest.mark.parametrize("simulate", [False, True])
@pytest.mark.parametrize("choice", CHOICES)
@pytest.mark.parametrize("name", ["mixtral", "gpt_oss"])
def test_another_implementation_is_run_with_quantized_inputs(name, choice, simulate, requests):
    # The gate's weights are square, so only their strides show which axis has the inputs.
    model, given = tiny(name, intermediate_size=32), routed(6, ids=3, slots=2)
    model.set_experts_implementation(choice)
    layer = model.model.layers[0].mlp.experts
    fb.nn.convert(packed := copy.deepcopy(layer), "int4:32")
    fb.nn.convert(layer, "int4:32", "int4:row", simulate=simulate)
    with torch.no_grad():
        assert_near(layer(*given), looped(packed, *given, to_rows))
    assert not requests


@pytest.mark.parametrize("simulate", [False, True])
def test_an_eager_forward_that_casts_an_expert_quantizes_its_input(simulate):
    def widened(self, x, *_):
        return x.double() @ self.gate_up_proj[1].double().T

    layer, given = kind_of({"forward": widened})(transformers.PreTrainedConfig()), routed(3)
    layer.config._experts_implementation = "eager"
    values = fb.fake_quantize(layer.gate_up_proj[1].detach(), "int4:32").double()
    fb.nn.convert(layer, "int4:32", "int4:row", simulate=simulate)
    assert_near(layer(*given), to_rows("", given[0].double()) @ values.T)


def test_an_unknown_implementation_is_refused_only_with_quantized_inputs(monkeypatch):
    monkeypatch.setitem(moe.ExpertsInterface._global_mapping, "mine", lambda _, x, *rest: -x)
    layer, given = experts(), routed(2)
    layer.config._experts_implementation = "mine"
    fb.nn.convert(layer, "mxfp4")
    assert torch.equal(layer(*given), -given[0])
    fb.nn.convert(layer, activations={"down_proj": "int8:row"})
    with pytest.raises(ValueError, match=r"'mine' would not quantize.*set_experts_implementation"):
        layer(*given)
    del layer.down_proj_input_quantizer
    assert torch.equal(layer(*given), -given[0])


def test_a_subclass_with_its_own_forward_says_that_its_inputs_stay_floats():
    class OwnExperts(KINDS["plain"]):
        def forward(self, x):
            return x @ self.gate_up_proj[0].T

    summary = fb.nn.convert(OwnExperts(transformers.PreTrainedConfig()), "mxfp4", "int8:row")
    assert not summary.activations and "only its input" in summary.left["gate_up_proj"]


def test_one_weight_may_stay_floats():
    layer, given = experts(), routed(5)
    summary = fb.nn.convert(layer, "mxfp4", "int4:row", skip=["down_proj"])
    assert summary.activations == {"gate_up_proj": "int4:row"}
    expected = looped(layer, *given, lambda k, x: x if k == "down_proj" else to_rows(k, x))
    with torch.no_grad():
        assert_near(layer(*given), expected)


@pytest.mark.parametrize("slots", [1, 3])
def test_calibration_sees_each_products_rows_without_the_padding(slots, device):
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.experts = experts(device=device)

        def forward(self, x, index, weights, attention_mask):
            return self.experts(x, index, weights)

    block, (x, index, weights) = Block(), routed(8, device, slots=slots)
    fb.nn.convert(block, "int8:row", "int8:tensor")
    mask = torch.tensor([[1, 1, 1, 0], [1, 1, 0, 0]], device=device)
    x[mask.flatten() == 0] *= 100
    batch = {"x": x, "index": index, "weights": weights, "attention_mask": mask}
    summary = fb.nn.calibrate(block, [batch])
    assert list(summary.activations) == ["experts.gate_up_proj", "experts.down_proj"]
    kept, layer = mask.flatten() == 1, block.experts
    rows = torch.einsum("tk,tsnk->tsn", x[kept], layer.gate_up_proj.dequantize()[index[kept]])
    for name, seen in (("gate_up_proj", x[kept]), ("down_proj", layer._apply_gate(rows))):
        scale = getattr(layer, f"{name}_input_quantizer").static["scale"]
        assert scale == pytest.approx(fb.quantize(seen, "int8:tensor").scale.item(), rel=1e-5)


def test_gptq_rounds_experts_to_nearest_and_calibrates_them():
    layer, packed = experts(), experts()
    fb.nn.convert(layer, "int4:32", "int8:tensor", simulate=True)
    fb.nn.convert(packed, "int4:32")
    summary = fb.nn.calibrate(layer, [routed(9)], method="gptq")
    assert len(summary.activations) == 2 and "GPTQ does not apply" in summary.left["down_proj"]
    assert torch.equal(layer.down_proj.codes(), packed.down_proj.codes())


_DEEPSEEK = {"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 0}
_SMALL = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("qwen2_moe", {**_SMALL, "shared_expert_intermediate_size": 32}),
        ("qwen3_moe", _SMALL),
        ("olmoe", _SMALL),
        ("deepseek_v3", {**_SMALL, **_DEEPSEEK, "num_key_value_heads": 2, "q_lora_rank": 32}),
        (
            "nemotron_h",
            {**_SMALL, **_DEEPSEEK, "layers_block_type": ["moe", "attention"], "use_cache": False},
        ),
    ],
)
def test_models_take_the_fused_path(name, options, device, requests):
    model = tiny(name, **options).to(device)
    fb.nn.convert(model, {"experts": "mxfp4"})
    found = logits(model)
    assert len(requests) == 2 and requests[1][2]["epilogue"]
    assert_close(found, logits(decoded(model)))


@pytest.mark.parametrize(
    ("name", "simulate"),
    [("gpt_oss", False), pytest.param("mixtral", True, marks=pytest.mark.slow)],
)
def test_input_scales_survive_saving(name, simulate, tmp_path, requests):
    model, prefix = tiny(name), "model.layers.0.mlp.experts"
    fb.nn.convert(model, {"experts": "mxfp4"}, simulate=simulate)
    weights_only = logits(model)
    asked = fb.nn.convert(model, activations={"experts": "uint4:zp"}).activations
    assert list(asked) == [f"{prefix}.gate_up_proj", f"{prefix}.down_proj"]
    uncalibrated = copy.deepcopy(model)
    assert fb.nn.calibrate(model, [TOKENS[:1, :4]]).activations == asked
    expected = logits(model)
    assert not torch.equal(logits(uncalibrated), expected)
    uncalibrated.load_state_dict(model.state_dict())
    model.save_pretrained(tmp_path / "theirs")
    fb.nn.write_checkpoint(model, tmp_path / "ours")
    fb.nn.load_checkpoint(fresh := tiny(name), tmp_path / "ours")
    twins = [uncalibrated, fresh, pickle.loads(pickle.dumps(model))]
    twins += [fb.nn.from_pretrained(tmp_path / "theirs")]
    twins += [type(model).from_pretrained(tmp_path / "ours")]
    for twin in twins:
        requests.clear()
        assert torch.equal(logits(twin), expected) and len(requests) == 2
    for options in ({}, {"device_map": "auto"}):
        twin = fb.nn.from_pretrained(tmp_path / "ours", activations=False, **options).cpu()
        assert torch.equal(logits(twin), weights_only)
    assert torch.equal(logits(pickle.loads(pickle.dumps(twin))), weights_only)


def test_the_command_quantizes_inputs_of_stacked_experts(tmp_path):
    (model := tiny("gpt_oss")).save_pretrained(tmp_path / "floats")
    words = ["quantize", str(tmp_path / "floats"), str(tmp_path / "packed")]
    assert _cli.main([*words, "--weights", "experts=mxfp4", "--activations", "int4:row"]) == 0
    fb.nn.convert(model, {"experts": "mxfp4"}, "int4:row")
    assert torch.equal(logits(fb.nn.from_pretrained(words[2])), logits(model))
    with pytest.raises(ValueError, match=r"mxfp4 cannot hold .*_proj's input"):
        fb.nn.write_checkpoint(model, tmp_path / "theirs", layout="mxfp4")


@pytest.mark.parametrize("load", [nn.Module.load_state_dict, fb.nn.load_checkpoint])
def test_a_state_from_before_experts_had_inputs_gives_its_outputs(load):
    old, new = tiny("mixtral"), tiny("mixtral")
    fb.nn.convert(old, "int8:row", {"experts": None, "*": "int4:row"})
    fb.nn.convert(new, "int8:row", "int4:row")
    assert not torch.equal(logits(new), logits(old))
    with pytest.warns(UserWarning, match="no input quantizers for experts"):
        load(new, old.state_dict())
    assert torch.equal(logits(new), logits(old))
