import copy
import gc
import pickle
import re
import weakref

import peft
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fewbits as fb
from gemm.products import fp8_error
from tiny_models import TOKENS, assert_close, decoded, logits, schemes_of, tiny


def network():
    torch.manual_seed(0)
    inner = nn.Sequential(nn.Linear(48, 40), nn.ReLU(), nn.Linear(40, 32, bias=False))
    return nn.Sequential(nn.Linear(64, 48), nn.LayerNorm(48), inner)


@pytest.mark.parametrize("scheme", ["nvfp4", "int4:32:zp", "mxfp4:mse", "e4m3:16x32", "hif8"])
def test_layers_get_the_bits_of_quantize(scheme, device):
    model, x = network().to(device), torch.randn(5, 64, device=device)
    floats = copy.deepcopy(model.state_dict())
    summary = fb.nn.convert(model, weights=scheme)
    assert summary.converted == dict.fromkeys(["0", "2.0", "2.2"], scheme)
    for name, weight in model.state_dict().items():
        expected = fb.quantize(floats[name], scheme) if weight.dim() == 2 else floats[name]
        assert torch.equal(weight, expected)
        assert weight.nbytes == expected.nbytes
    assert summary.bytes_before == sum(t.nbytes for t in floats.values())
    assert summary.bytes_after == sum(t.nbytes for t in model.state_dict().values())
    assert isinstance(model[0], nn.Linear) and f"weights={scheme}" in repr(model[0])
    assert_close(model(x), decoded(model)(x))


@pytest.mark.parametrize(
    ("skip", "left"),
    [
        ("0", ["0"]),
        (["2"], ["2.0", "2.2"]),
        (["*.2"], ["2.2"]),
        (["2.?"], ["2.0", "2.2"]),
        (["0.weight", "2.2"], ["0", "2.2"]),
        ([re.compile(r"0$")], ["0", "2.0"]),
        (nn.Linear, ["0", "2.0", "2.2"]),
        (None, []),
    ],
)
def test_patterns(skip, left):
    assert fb.nn.convert(network(), "int8", skip=skip).left == dict.fromkeys(left, "skipped")


def test_the_first_pattern_decides_and_a_typo_is_told():
    model, weights = tiny("llama"), {"down_proj": None, "mlp": "nvfp4", "[qk]_proj": "int8:row"}
    with pytest.raises(ValueError, match="'proj', which matches no layer"):
        fb.nn.convert(model, weights | {"proj": "f16"})
    summary = fb.nn.convert(model, weights)
    short = {name.split(".")[-1]: scheme for name, scheme in summary.converted.items()}
    assert short == {
        **dict.fromkeys(["q_proj", "k_proj"], "int8:row"),
        **dict.fromkeys(["gate_proj", "up_proj"], "nvfp4"),
    }
    assert "left (given no scheme): model.embed_tokens, lm_head" in str(summary)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({}, TypeError, "give weights"),
        ({"weights": {"0": "int8", "2": "int99"}}, ValueError, "convert: weights"),
        ({"weights": {"0": "int8", "2": "int8:axis2"}}, ValueError, "axis 2"),
        ({"weights": "int8", "activations": "e4m3:sideways"}, ValueError, "activations"),
        ({"weights": "int8", "skip": [3]}, TypeError, "pattern"),
        ({"weights": "int8", "simulate": "yes"}, TypeError, "simulate"),
    ],
)
def test_a_bad_argument_changes_nothing(options, error, message):
    model = network()
    with pytest.raises(error, match=message):
        fb.nn.convert(model, **options)
    assert not schemes_of(model.state_dict())


def test_ties_stay_and_are_skipped_together():
    model = tiny("llama")
    summary = fb.nn.convert(model, "int8:row", skip="lm_head")
    assert summary.left == {
        "model.embed_tokens": "skipped with lm_head",
        "lm_head": "skipped with lm_head",
    }
    summary = fb.nn.convert(model, {"lm_head": "nvfp4", "*": "mxfp4"})
    assert summary.converted == {"model.embed_tokens": "nvfp4", "lm_head": "nvfp4"}
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert model.to(torch.bfloat16).lm_head.weight is model.model.embed_tokens.weight
    assert logits(model).dtype == torch.bfloat16


@pytest.mark.parametrize("simulate", [False, True])
def test_a_transposed_tie(simulate):
    model, x = nn.Sequential(nn.Linear(64, 32, False), nn.Linear(32, 64, False)), torch.randn(3, 64)
    model[1].weight = nn.Parameter(model[0].weight.detach().t())
    values = fb.fake_quantize(model[0].weight, "int4:16")
    summary = fb.nn.convert(model, "int4:16", simulate=simulate)
    assert summary.bytes_after == model[0].weight.nbytes
    assert_close(model(x), x @ values.T @ values)


def test_each_float_weight_is_freed_before_the_next_is_packed(monkeypatch):
    model, alive = network(), []
    floats = [weakref.ref(p) for p in model.parameters() if p.dim() == 2]
    kinds = fb.nn._layers.kinds
    packed = kinds.packed

    def counting(*arguments, **keywords):
        alive.append(sum(r() is not None for r in floats))
        return packed(*arguments, **keywords)

    monkeypatch.setattr(kinds, "packed", counting)
    gc.disable()
    try:
        fb.nn.convert(model, "nvfp4")
        assert (alive, [r() for r in floats]) == ([3, 2, 1], [None] * 3)
    finally:
        gc.enable()


@pytest.mark.parametrize("scheme", ["int8:row", "int8:axis0", "int4:32:zp", "nvfp4", "e4m3:16x32"])
def test_blocks_follow_the_inputs_of_conv1d_and_experts(scheme):
    for name, path, is_transposed in (
        ("gpt2", "transformer.h.0.mlp.c_fc.weight", True),
        ("gpt_oss", "model.layers.0.mlp.experts.down_proj", True),
        ("mixtral", "model.layers.0.mlp.experts.down_proj", False),
    ):
        model = tiny(name)
        floats = model.get_parameter(path).detach()
        fb.nn.convert(model, scheme)
        found = model.get_parameter(path).dequantize()
        found, floats = (found.mT, floats.mT) if is_transposed else (found, floats)
        assert torch.equal(found.flatten(0, -2), fb.fake_quantize(floats.flatten(0, -2), scheme))


@pytest.mark.parametrize(
    ("name", "experts"),
    [("llama", None), ("gpt2", None), ("gpt_oss", "grouped_mm")]
    + [("mixtral", way) for way in ("eager", "batched_mm", "grouped_mm")],
)
def test_models_of_transformers_generate(name, experts, device):
    model = tiny(name).to(device)
    if experts:
        model.set_experts_implementation(experts)
    simulated = copy.deepcopy(model)
    summary = fb.nn.convert(model, "int4:32")
    assert summary.bytes_after < 0.2 * summary.bytes_before
    fb.nn.convert(simulated, "int4:32", simulate=True)
    twin = decoded(model)
    assert_close(logits(model), logits(twin))
    assert_close(logits(simulated), logits(twin))
    ours, theirs = (m.generate(TOKENS.to(device), max_new_tokens=3) for m in (model, twin))
    assert torch.equal(ours, theirs)


@pytest.mark.parametrize(
    ("name", "options"),
    [("gpt2", {"activations": "int8:row"}), ("mixtral", {}), ("llama", {"simulate": True})],
)
def test_compiles_whole(name, options, device):
    model = tiny(name).to(device)
    fb.nn.convert(model, "int8:row", **options)
    expected = logits(model)
    model.compile(fullgraph=True, backend="aot_eager")
    assert_close(logits(model), expected)


def test_a_cuda_graph_replays(cuda):
    model, x = network().to(cuda), torch.randn(4, 64, device=cuda)
    fb.nn.convert(model, "int8:row", "int8")
    fb.nn.calibrate(model, [x])
    graph = torch.cuda.CUDAGraph()
    with torch.no_grad():
        model(x)
        with torch.cuda.graph(graph):
            y = model(x)
        x.normal_()
        graph.replay()
        assert torch.equal(y, model(x))


@pytest.mark.parametrize(
    ("scheme", "on_filter", "on_input"),
    [
        ("int8:row", "int8:axis0", "int8:axis0"),
        ("mxfp4", "mxfp4:along1", "mxfp4:along1"),
        ("e4m3:tensor", "e4m3:tensor", "e4m3:tensor"),
    ],
)
@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.Conv1d(40, 6, 3, padding="same", padding_mode="reflect"),
        lambda: nn.Conv2d(64, 8, 1, groups=2),
        lambda: nn.Conv3d(32, 4, 2, stride=2),
    ],
)
def test_convolutions(make, scheme, on_filter, on_input, device):
    layer = make().to(device)
    twin, x = copy.deepcopy(layer), torch.randn(2, layer.in_channels, *[4] * len(layer.stride))
    twin.weight.data, x = fb.fake_quantize(twin.weight.data, on_filter), x.to(device)
    fb.nn.convert(layer, scheme, scheme)
    assert torch.equal(layer.weight, twin.weight)
    assert (
        layer.weight.view(torch.uint8).numel() * 8
        == layer.weight.numel() * layer.weight.scheme.element.bits
    )
    sizes = copy.deepcopy(twin)
    sizes.weight.data, sizes.bias = twin.weight.abs(), None
    sum_error = fp8_error(scheme) if device == "cuda" else 0
    for found, images in ((layer(x), x), (layer(x[0])[None], x[:1])):
        rounded = fb.fake_quantize(images, on_input)
        expected, slack = twin(rounded), sum_error * sizes(rounded.abs())
        assert_close(found - (found - expected).clamp(-slack, slack), expected)


def test_what_is_left_says_why():
    model = nn.ModuleDict(
        {
            "stem": nn.Conv2d(3, 8, 3),
            "up": nn.ConvTranspose2d(3, 8, 2),
            "bag": nn.EmbeddingBag(8, 32),
            "normed": nn.utils.parametrizations.spectral_norm(nn.Linear(8, 8)),
            "bounded": nn.Embedding(8, 32, max_norm=1),
            "lazy": nn.LazyLinear(4, bias=False),
            "empty": nn.Embedding(0, 32),
        }
    )
    summary = fb.nn.convert(model, "int4:32:zp")
    assert list(summary.converted) == ["empty"]
    for name, reason in {
        "stem": "too few input channels",
        "up": "too few input channels",
        "bag": "EmbeddingBag",
        "normed.parametrizations.weight.original": "parametrization",
        "bounded": "max_norm",
        "lazy": "not initialized",
    }.items():
        assert reason in summary.left[name]
    assert fb.nn.convert(model, "int8").left["empty"] == "quantized already"


@pytest.mark.parametrize("simulate", [False, True])
@pytest.mark.parametrize("scheme", ["int4:16", "e4m3:48x32"])
def test_torchs_own_attention(scheme, simulate):
    torch.manual_seed(0)
    model = nn.Transformer(32, 2, 1, 1, 48, batch_first=True).eval()
    twin, x, y = copy.deepcopy(model), torch.randn(2, 5, 32), torch.randn(2, 3, 32)
    summary = fb.nn.convert(model, scheme, simulate=simulate)
    assert len(summary.converted) == (10 if scheme == "int4:16" else 7)
    for name, weight in twin.named_parameters():
        if name.removesuffix(".weight") in summary.converted:
            weight.data = fb.fake_quantize(weight.data, scheme)
    with torch.no_grad():
        assert_close(model(x, y), twin(x, y))


@pytest.mark.parametrize("scheme", ["int8:row", "e4m3:tensor", "nvfp4"])
def test_activations_are_quantized_and_pass_gradients(scheme, device):
    def near_halves(*shape):
        """Rounding to fp8 removes the noise, and tensor cores then sum what is left exactly."""
        return torch.randint(-2, 3, shape) / 2 * (1 - 0.02 * torch.rand(shape))

    torch.manual_seed(0)
    layer, x = nn.Linear(64, 24), near_halves(2, 3, 64).to(device)
    layer.weight.data = near_halves(24, 64)
    layer.to(device)
    weight = fb.fake_quantize(layer.weight.detach(), scheme)
    assert fb.nn.convert(layer, scheme, scheme).activations == {"weight": scheme}
    expected = F.linear(fb.fake_quantize(x, scheme), weight, layer.bias)
    assert (F.linear(x, weight, layer.bias) - expected).abs().max() > 0.01
    assert_close(layer(x), expected)
    assert_close(layer(input=x), expected)
    layer(x.requires_grad_()).sum().backward()
    assert_close(x.grad[0, 0], weight.sum(0))


def test_simulation_trains_the_floats_and_then_packs_to_the_same_values():
    model, x = network(), torch.randn(16, 64)
    keys, weight = list(model.state_dict()), model[0].weight
    optimizer, before = torch.optim.SGD(model.parameters(), 0.1), weight.detach().clone()
    fb.nn.convert(model, "int4:16", simulate=True)
    model(x).square().mean().backward()
    optimizer.step()
    with pytest.raises(RuntimeError):
        model(x[:, :3])
    assert model[0].weight is weight and not torch.equal(weight, before)
    assert list(model.state_dict()) == keys
    expected = pickle.loads(pickle.dumps(model))(x)
    fb.nn.convert(model, "int4:16")
    assert isinstance(model[0].weight, fb.QuantizedTensor) and not model[0]._forward_pre_hooks
    assert_close(model(x), expected)


def test_a_training_layer_is_packed_to_the_values_that_it_used():
    schemes = {"weights": "int4:16", "activations": "int8:row"}
    layer, x = fb.nn.Linear(32, 8, **schemes), torch.randn(3, 32)
    expected = layer(x)
    fb.nn.convert(layer, **schemes)
    assert_close(layer(x), expected)


def test_a_repeated_call_skips_the_general_path_and_sees_every_change(monkeypatch, device):
    layer, x = nn.Linear(32, 32).to(device), torch.randn(32, 32, device=device)
    fb.nn.convert(layer.requires_grad_(False), "int4:16")
    first = layer(x)
    with monkeypatch.context() as patch:
        patch.setattr("fewbits._ops.front_end._settle", None)
        assert torch.equal(layer(x), first) and torch.equal(F.linear(x, *layer.parameters()), first)
    for scheme in ("int4:16", "uint4:16:zp", "nf4:16"):
        layer.weight.copy_(fb.quantize(x, scheme))
        for each in (x, x.t(), x[:1], x.half(), torch._neg_view(x)):
            assert torch.equal(layer(each), fb.linear(each, layer.weight, layer.bias))
    assert layer(x.requires_grad_()).requires_grad
    layer.weight = nn.Parameter(torch.eye(32, device=device))
    assert_close(layer(x), x + layer.bias)


class Positions(nn.Embedding):
    def forward(self, at):
        return self.weight[at] + self.weight[:2].t().mT * 2


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("converting_mode", [torch.no_grad, torch.inference_mode])
def test_a_model_may_read_its_weights_in_any_way_but_not_write_them(mode, converting_mode):
    layer, at = Positions(8, 32), torch.tensor([[1, 7], [0, 3]])
    with converting_mode():
        fb.nn.convert(layer, "nvfp4")
    with mode():
        values = layer.state_dict()["weight"].dequantize()
        assert torch.equal(layer(at), values[at] + values[:2] * 2)
        with pytest.raises(NotImplementedError, match="dequantize"):
            layer.weight.mul_(2)
    if mode is converting_mode is torch.no_grad:
        assert torch.equal(torch.compile(layer, fullgraph=True, backend="aot_eager")(at), layer(at))


@pytest.mark.parametrize(
    ("given", "meant"),
    [
        (torch.int8, "int8:row"),
        ("int6:none", "int6:row"),
        (torch.uint8, "uint8:row:zp"),
        ("uint4:32", "uint4:32:zp"),
        ("hif8", "hif8"),
        ("fixed16.12", "fixed16.12"),
    ],
    ids=str,
)
def test_integers_get_the_scale_and_zero_point_that_they_lack(given, meant):
    model, x = network(), torch.randn(5, 64)
    expected = model(x)
    summary = fb.nn.convert(model, given, given)
    assert {*summary.converted.values(), *summary.activations.values()} == {meant}
    assert (model(x) - expected).norm() < 0.2 * expected.norm()


@pytest.mark.parametrize("simulate", [False, True])
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weights": {"0": "int8", "2": "e2m1"}}, "change the weight of '2.0' by .*'e2m1:row'"),
        ({"weights": "fixed8.2"}, "has no scale"),
        ({"weights": fb.Table([-1, 0, 1])}, "has no scale"),
        ({"weights": "ue4m3:row"}, "no negative values"),
        ({"weights": "int8", "activations": "e8m0"}, "activations has e8m0"),
        ({"weights": "int8", "activations": "e2m1"}, "too narrow a range"),
        ({"weights": "int8", "skip": "typo"}, "skip has 'typo', which matches no layer"),
    ],
)
def test_what_would_wipe_a_model_is_refused_before_any_change(options, message, simulate):
    model, x = network(), torch.randn(5, 64)
    expected = model(x)
    with pytest.raises(ValueError, match=message):
        fb.nn.convert(model, **options, simulate=simulate)
    assert torch.equal(model(x), expected)


def test_a_table_of_the_weights_own_values_needs_no_scale():
    layer = nn.Linear(64, 64)
    centres = layer.weight.detach().quantile(torch.linspace(0.03, 0.97, 16))
    assert fb.nn.convert(layer, fb.Table(centres.tolist())).converted


@pytest.mark.parametrize("way", ["packed", "simulated and trained", "gptq"])
def test_siblings_share_a_global_scale(way):
    model = tiny("llama")
    attention = model.model.layers[0].self_attn
    siblings = [attention.q_proj, attention.k_proj, attention.v_proj]
    if way != "packed":
        fb.nn.convert(model, "nvfp4", simulate=True)
    siblings[1].weight.data *= 3
    together = fb.quantize(torch.cat([layer.weight.data for layer in siblings]), "nvfp4")
    before = logits(model)
    if way == "gptq":
        fb.nn.calibrate(model, [TOKENS], "gptq")
    else:
        fb.nn.convert(model, "nvfp4")
        assert torch.equal(torch.cat([layer.weight for layer in siblings]), together)
    assert all(layer.weight.global_scale == together.global_scale for layer in siblings)
    assert attention.o_proj.weight.global_scale != together.global_scale
    if way == "simulated and trained":
        assert_close(logits(model), before)


@pytest.mark.parametrize("simulate", [False, True])
def test_adapters_stay_trainable(simulate):
    config = peft.LoraConfig(target_modules="all-linear", modules_to_save=["lm_head"])
    model = peft.get_peft_model(tiny("llama", tie_word_embeddings=False), config)
    trainable = {name: p for name, p in model.named_parameters() if p.requires_grad}
    summary = fb.nn.convert(model, "nf4", "int8:row", simulate=simulate)
    assert len(summary.converted) == 9 and len(summary.left) == len(trainable)
    model(TOKENS, labels=TOKENS).loss.backward()
    assert all(
        model.get_parameter(name) is p and p.grad is not None for name, p in trainable.items()
    )


def test_pissa_leaves_the_model_as_it_was():
    model = tiny("llama")
    fb.nn.convert(model, "int8:row")
    expected = logits(model)
    adapted = peft.get_peft_model(model, peft.LoraConfig(init_lora_weights="pissa"))
    assert (logits(adapted) - expected).norm() < 0.02 * expected.norm()
    assert isinstance(model.model.layers[0].self_attn.q_proj.weight, fb.QuantizedTensor)


@pytest.mark.parametrize("simulate", [False, True])
@pytest.mark.parametrize("is_tied", [False, True])
def test_the_vocabulary_can_be_resized(simulate, is_tied):
    model = tiny("llama", tie_word_embeddings=is_tied)
    fb.nn.convert(model, "int4:32", "int4:row", simulate=simulate)
    expected = logits(model)
    model.resize_token_embeddings(100)
    assert_close(logits(model)[..., :96], expected)
    assert model(torch.tensor([[99]])).logits.shape == (1, 1, 100)


def test_a_refusal_inside_a_model_names_the_layer_and_the_cure():
    model = network()
    fb.nn.convert(model, "int8:row")
    for refused in (
        lambda: model.double()[2][0].weight.div_(2),
        lambda: model[2][0].weight.data[:2].copy_(torch.ones(2, 48)),
        lambda: copy.deepcopy(model[2]).requires_grad_(True),
    ):
        with pytest.raises((RuntimeError, TypeError), match=r"convert with skip=\['2.0'\]"):
            refused()


def test_a_summary_shows_control_characters_as_text():
    summary = fb.nn.convert(nn.ModuleDict({"a\x1b[2J\n": nn.Linear(8, 8)}), "int8")
    assert str(summary).splitlines()[0] == r"weights to int8: a\x1b[2J\n"
