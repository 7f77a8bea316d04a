"""peft's adapters on converted models, beside the same adapters on the decoded floats."""

import copy
import gc
import warnings
import weakref

import peft
import pytest
import torch
import transformers
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import fewbits as fb
from fewbits._bench import adapters
from fewbits._bench.models.llama import Shape
from tiny_models import TOKENS, assert_close, decoded, logits, schemes_of, tiny

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

AUTO = transformers.AutoModelForCausalLM
ALL = {"target_modules": "all-linear"}
TIED = {"target_modules": ["embed_tokens", "lm_head"]}
EXPERTS = {"target_modules": [], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
DORA = {"use_dora": True}
CASES = {
    "lora": ("llama", ALL),
    "dora": ("llama", ALL | DORA),
    "dora with dropout": ("llama", ALL | DORA | {"lora_dropout": 0.2}),
    "conv1d": ("gpt2", ALL | {"lora_bias": True}),
    "conv1d dora": ("gpt2", ALL | DORA),
    "tied": ("llama", TIED),
    "embedding dora": ("llama", {"target_modules": ["embed_tokens"]} | DORA),
    "experts": ("mixtral", EXPERTS),
    "transposed experts": ("gpt_oss", EXPERTS),
    "a matrix as a parameter": ("llama", EXPERTS | {"target_parameters": ["q_proj.weight"]}),
}


def shake(model, size=0.03):
    """Stands for training."""
    generator = torch.Generator().manual_seed(1)
    for parameter in (p for p in model.parameters() if p.requires_grad):
        parameter.data += size * torch.randn(parameter.shape, generator=generator)
    return model


def adapt(model, options=ALL, size=0.03):
    torch.manual_seed(0)
    return shake(peft.get_peft_model(model, peft.LoraConfig(r=4, **options)), size).eval()


def converted(name="llama", scheme="nf4", *arguments, dtype=torch.float32, **options):
    model = tiny(name, dtype)
    fb.nn.convert(model, scheme, *arguments, **options)
    return model


def floats_like(model, name):
    """Returns a model that fewbits has never touched, with the values of this one."""
    floats = tiny(name, model.dtype)
    floats.load_state_dict(decoded(model).state_dict(), strict=False)
    return floats


def pair(case, scheme="nf4", size=0.03, dtype=torch.float32):
    name, options = CASES[case]
    model = converted(name, scheme, dtype=dtype)
    floats = floats_like(model, name)
    return adapt(model, options, size), adapt(floats, options, size)


def gradients(model):
    torch.manual_seed(0)
    model.train().zero_grad()
    model(TOKENS, labels=TOKENS, use_cache=False).loss.backward()
    model.eval()
    return {name: p.grad for name, p in model.named_parameters() if p.requires_grad}


def distance(found, expected):
    return float((found.float() - expected.float()).norm() / expected.float().norm())


def state(model):
    return copy.deepcopy(model.state_dict())


def assert_same(model, before):
    now = model.state_dict()
    assert schemes_of(now) == schemes_of(before)
    assert all(torch.equal(now[name], before[name]) for name in before)


@pytest.mark.parametrize("case", CASES)
def test_gradients_are_those_on_floats(case):
    model, floats = pair(case)
    before, expected = state(model), gradients(floats)
    assert all(each.any() for each in expected.values())
    for _ in range(2):
        assert_close(gradients(model), expected)
    assert_same(model, before)
    with model.disable_adapter(), floats.disable_adapter():
        assert_close(logits(model), logits(floats))


@pytest.mark.parametrize("case", ["lora", "dora", "conv1d dora", "experts"])
@pytest.mark.parametrize("is_prepared", [False, True])
def test_a_bfloat16_model_under_autocast(case, is_prepared):
    name, options = CASES[case]
    model = converted(name, "int4:32", dtype=torch.bfloat16)
    floats, schemes = floats_like(copy.deepcopy(model).float(), name), schemes_of(state(model))
    if is_prepared:
        model = peft.prepare_model_for_kbit_training(model)
        assert model.is_gradient_checkpointing and schemes_of(state(model)) == schemes
    model, floats = adapt(model, options), adapt(floats, options)
    floats.load_state_dict({k: p for k, p in model.named_parameters() if "lora" in k}, strict=False)
    with torch.autocast("cpu", torch.bfloat16):
        found = gradients(model)
    for key, expected in gradients(floats).items():
        assert distance(found[key], expected) < 0.15


@pytest.mark.parametrize("case", ["lora", "experts"])
@pytest.mark.parametrize("is_reentrant", [False, True])
def test_gradient_checkpointing(case, is_reentrant):
    model, floats = pair(case)
    model.gradient_checkpointing_enable({"use_reentrant": is_reentrant})
    model.enable_input_require_grads()
    assert_close(gradients(model), gradients(floats))


class Sizes(TorchDispatchMode):
    """Notes the shape of each plain float tensor that an operator makes."""

    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        for x in result if isinstance(result, list | tuple) else [result]:
            if type(x) is torch.Tensor and x.is_floating_point():
                self.seen.add(tuple(sorted(x.shape)))
        return result


@pytest.mark.parametrize("case", ["lora", "conv1d", "tied", "experts", "transposed experts"])
@pytest.mark.parametrize("has_autocast", [False, True])
def test_a_step_makes_no_whole_float_weight(case, has_autocast):
    model, floats = pair(case)
    packed = [p for p in model.parameters() if isinstance(p, fb.QuantizedTensor)]
    shapes = {tuple(sorted(p.shape)) for p in packed}
    for each, has_any in ((model, False), (floats, True)):
        with Sizes() as sizes, torch.autocast("cpu", enabled=has_autocast):
            gradients(each)
        assert bool(sizes.seen & shapes) == has_any


def test_dora_saves_no_whole_float_weight():
    model, saved = pair("dora with dropout")[0], []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        model.train()(TOKENS, labels=TOKENS)
    # peft multiplies by a square identity matrix, so this looks for the oblong weights.
    assert saved and not any(x.is_floating_point() and sorted(x.shape) == [64, 96] for x in saved)


@pytest.mark.parametrize("case", ["lora", "conv1d", "experts"])
def test_simulated_weights_and_calibrated_inputs_train_as_packed_ones(case):
    name, options = CASES[case]
    models = [converted(name, "int4:32", "int8", simulate=each) for each in (False, True)]
    for model in models:
        fb.nn.calibrate(model, [TOKENS])
    found, expected = (gradients(adapt(model, options)) for model in models)
    assert max(distance(found[key], expected[key]) for key in expected) < 0.05


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("safe_merge", [False, True])
def test_a_merge_is_that_on_floats_but_for_rounding(case, safe_merge):
    model, floats = pair(case, "int8:row")
    before, schemes = logits(model), schemes_of(state(converted(CASES[case][0], "int8:row")))
    with model.disable_adapter():
        assert distance(logits(model), before) > 0.03
    model, floats = (each.merge_and_unload(safe_merge=safe_merge) for each in (model, floats))
    assert schemes_of(state(model)) == schemes
    assert dict(model.named_parameters()).keys() == dict(floats.named_parameters()).keys()
    for name, expected in floats.named_parameters():
        assert distance(decoded(model).get_parameter(name), expected) < 0.012 or not expected.any()
    assert distance(logits(model), logits(floats)) < 0.03


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("simulate", [False, True])
def test_unmerging_gives_the_same_bits(case, simulate):
    name, options = CASES[case]
    model = converted(name, "nvfp4", "int8:row", dtype=torch.bfloat16, simulate=simulate)
    model = adapt(model, options)
    before, expected = state(model), logits(model)
    for _ in range(2):
        model.merge_adapter()
        assert not torch.equal(logits(model), expected)
        model.merge_adapter()
        model.unmerge_adapter()
        assert_same(model, before)
    assert torch.equal(logits(model), expected)


@pytest.mark.parametrize(
    "scheme", ["nf4", "int4:32:zp", "nvfp4", "mxfp4", "q4_k", "hif4", "e4m3", "int4:128:had128"]
)
def test_a_small_update_survives_a_merge(scheme):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(512, 512))
    fb.nn.convert(model, scheme)
    before = model[0].weight.dequantize()
    model = adapt(model, {"target_modules": ["0"]}, 0.003)
    update, twin = model.base_model.model[0].get_delta_weight("default"), copy.deepcopy(model)
    assert update.norm() < 0.02 * before.norm()
    with pytest.warns(UserWarning, match=r"exact merge call fewbits\.nn\.dequantize"):
        after = model.merge_and_unload()[0].weight.dequantize()
    assert 0.75 < ((after - before) * update).sum() / update.square().sum() < 1.1
    assert torch.equal(twin.merge_and_unload()[0].weight.dequantize(), after)


def test_a_large_update_is_rounded_to_nearest_with_no_warning():
    model = nn.Sequential(nn.Linear(64, 64))
    fb.nn.convert(model, "int4:32")
    before = model[0].weight.dequantize()
    model = adapt(model, {"target_modules": ["0"]}, 0.3)
    expected = fb.quantize(
        before + model.base_model.model[0].get_delta_weight("default"), "int4:32"
    )
    with warnings.catch_warnings(action="error"):
        assert torch.equal(model.merge_and_unload()[0].weight, expected)


@pytest.mark.parametrize("options", [ALL, ALL | DORA])
def test_an_untrained_adapter_changes_no_code(options):
    expected = state(converted(scheme="q4_0"))
    assert_same(adapt(converted(scheme="q4_0"), options, 0).merge_and_unload(), expected)


@pytest.mark.parametrize("case", ["lora", "dora", "experts"])
def test_dequantizing_first_merges_exactly(case):
    model, _ = pair(case)
    expected, trained = logits(model), gradients(model).keys()
    assert gradients(fb.nn.dequantize(model)).keys() == trained
    assert_close(logits(model.merge_and_unload()), expected)


@pytest.mark.parametrize("case", ["lora", "dora", "experts"])
def test_several_adapters(case):
    model, floats = models = pair(case, "int8:row")
    for each in models:
        torch.manual_seed(1)
        each.add_adapter("other", peft.LoraConfig(r=2, **CASES[case][1]))
        each.base_model.set_adapter(["default", "other"])
        shake(each)
    assert_close(gradients(model), gradients(floats))
    before = state(model)
    for name in ("other", "default"):
        for each in models:
            each.merge_adapter([name])
        assert distance(logits(model), logits(floats)) < 0.04
    model.set_adapter("other")
    assert_same(model, before)


@pytest.mark.parametrize("options", [{}, DORA])
@pytest.mark.parametrize("axes", [1, 2, 3])
def test_convolutions(axes, options):
    floats = nn.Sequential(*(getattr(nn, f"Conv{axes}d")(32, 32, 3, padding=1) for _ in range(2)))
    model, x = copy.deepcopy(floats), torch.randn(2, 32, *[4] * axes)
    fb.nn.convert(model, "int8:row")
    floats.load_state_dict(decoded(model).state_dict())
    models = [adapt(each, {"target_modules": ["0", "1"]} | options) for each in (model, floats)]
    for each in models:
        each(x).square().mean().backward()
    assert_close(*([p.grad for p in each.parameters() if p.requires_grad] for each in models))
    model, before = models[0], state(models[0])
    model.merge_adapter()
    assert distance(model(x), models[1](x)) < 0.02
    model.unmerge_adapter()
    assert_same(model, before)


@pytest.mark.parametrize("config", [peft.IA3Config, peft.LoHaConfig, peft.VeraConfig])
def test_other_methods_merge_too(config):
    model = converted(scheme="int8:row")
    options = {"feedforward_modules": []} if config is peft.IA3Config else {}
    model = peft.get_peft_model(model, config(target_modules=["v_proj"], **options))
    before, expected = state(shake(model, 0.1)), logits(model)
    model.merge_adapter()
    assert distance(logits(model), expected) < 0.02
    model.unmerge_adapter()
    assert_same(model, before)


@pytest.mark.parametrize("name", ["llama", "gpt2"])
@pytest.mark.parametrize("method", ["pissa", "olora"])
def test_initializations_that_change_the_weight(name, method, tmp_path):
    model = converted(name, "int8:row")
    expected, schemes = logits(model), schemes_of(state(model))
    with pytest.warns(UserWarning, match="add the adapter to the float model"):
        model = adapt(model, ALL | {"init_lora_weights": method}, 0)
    assert distance(logits(model), expected) < 0.05
    shake(model).save_pretrained(tmp_path)
    again = peft.PeftModel.from_pretrained(converted(name, "int8:row"), tmp_path)
    assert torch.equal(logits(again), expected := logits(model))
    model = model.merge_and_unload()
    assert schemes_of(state(model)) == schemes and distance(logits(model), expected) < 0.05


@pytest.mark.parametrize("safe_merge", [False, True])
def test_a_broken_adapter_is_not_merged(safe_merge):
    model = adapt(converted(), {"target_modules": ["q_proj"]})
    layer = model.get_base_model().model.layers[0].self_attn.q_proj
    layer.lora_B["default"].weight.data[0, 0] = torch.nan
    before = layer.weight.clone()
    with pytest.raises(ValueError, match="NaN"):
        model.merge_adapter(safe_merge=safe_merge)
    assert not layer.merged and torch.equal(layer.weight, before)


@pytest.mark.parametrize("step", ["convert", "dequantize", "load"])
def test_an_unmerge_that_cannot_be_exact_says_so(step):
    model = adapt(tiny("llama") if step == "convert" else converted(scheme="int8:row"))
    expected, other = logits(model), state(model)
    model.merge_adapter()
    if step == "convert":
        fb.nn.convert(model, "int8:row")
    elif step == "dequantize":
        fb.nn.dequantize(model)
    else:
        model.load_state_dict(other)
    with pytest.warns(UserWarning, match="can only subtract"):
        model.unmerge_adapter()
    assert (distance(logits(model), expected) < 0.04) == (step != "load")


def test_backups_follow_a_copy_and_go_with_the_adapter():
    model = adapt(converted(), TIED)
    before = state(model)
    model.merge_adapter()
    twin = copy.deepcopy(model).double()
    twin.unmerge_adapter()
    assert_same(twin.float(), before)
    backup = weakref.ref(model.get_base_model().lm_head._fewbits_backups["weight"])
    model.unload()
    gc.collect(0)
    assert backup() is None


@pytest.mark.parametrize(
    "options",
    [ALL | DORA, TIED, ALL | {"modules_to_save": ["lm_head"]}, {"trainable_token_indices": [3, 5]}],
    ids=["dora", "embeddings", "modules_to_save", "tokens"],
)
def test_an_adapter_loads_on_packed_weights_and_on_floats(options, tmp_path):
    model = adapt(converted(), options)
    floats = floats_like(converted(), "llama")
    assert_close(gradients(model), gradients(adapt(copy.deepcopy(floats), options)))
    model.save_pretrained(tmp_path)
    again = peft.PeftModel.from_pretrained(converted(), tmp_path)
    assert_same(again, state(model))
    assert_close(logits(peft.PeftModel.from_pretrained(floats, tmp_path)), logits(model))
    # transformers does not load DoRA's magnitudes, even into floats.
    if "use_dora" not in options:
        (through_transformers := converted()).load_adapter(tmp_path)
        assert_close(logits(through_transformers), logits(model))
    model.merge_adapter()
    model.unmerge_adapter()
    assert_same(model, state(again))


def test_an_adapter_from_floats_brings_its_embeddings(tmp_path):
    adapt(tiny("llama"), TIED).save_pretrained(tmp_path)
    assert_same(
        peft.PeftModel.from_pretrained(converted(), tmp_path), state(adapt(converted(), TIED))
    )


@pytest.mark.parametrize("way", ["config", "saved"])
@pytest.mark.parametrize("case", ["lora", "experts"])
def test_a_loaded_model_merges_and_saves(way, case, tmp_path):
    name, options = CASES[case]
    if way == "config":
        tiny(name).save_pretrained(tmp_path / "base")
        config = fb.nn.FewbitsConfig("nvfp4", "int8")
        model = AUTO.from_pretrained(tmp_path / "base", quantization_config=config)
    else:
        converted(name, "nvfp4", "int8").save_pretrained(tmp_path / "base")
        model = AUTO.from_pretrained(tmp_path / "base")
    fb.nn.calibrate(model, [TOKENS])
    before, file = state(model), (tmp_path / "base/model.safetensors").read_bytes()
    model = adapt(model, options, 0.01).merge_and_unload()
    assert state(model).keys() == before.keys()
    changed = [key for key, x in state(model).items() if not torch.equal(x, before[key])]
    assert changed and set(changed) <= schemes_of(before).keys()
    attention = model.model.layers[0].self_attn
    assert attention.q_proj.weight.global_scale == attention.v_proj.weight.global_scale
    model.save_pretrained(tmp_path / "merged")
    fb.nn.write_checkpoint(model, tmp_path / "written")
    assert torch.equal(logits(AUTO.from_pretrained(tmp_path / "merged")), logits(model))
    assert torch.equal(logits(fb.nn.from_pretrained(tmp_path / "written")), logits(model))
    assert (tmp_path / "base/model.safetensors").read_bytes() == file


def test_a_merge_keeps_the_scales_that_gptq_chose():
    model = converted(scheme="int4:32:zp", simulate=True)
    fb.nn.calibrate(model, [TOKENS], method="gptq")
    weight = model.model.layers[0].mlp.up_proj.weight
    before = weight.clone()
    adapt(model, ALL, 0.003).merge_and_unload()
    assert torch.equal(weight.scale, before.scale) and not torch.equal(weight, before)


def test_a_compiled_model_follows_a_merge():
    model = nn.Sequential(nn.Linear(64, 8))
    fb.nn.convert(model, "int4:32")
    model, x = adapt(model, {"target_modules": ["0"]}, 0.3), torch.randn(2, 64)
    compiled = torch.compile(model, backend="eager")
    for step in (model.merge_adapter, model.unmerge_adapter) * 2:
        step()
        assert_close(compiled(x), model(x))


def test_attention_is_refused():
    model = nn.Sequential(nn.TransformerEncoderLayer(32, 2, 32))
    fb.nn.convert(model, "int8:row")
    with pytest.raises(ValueError, match=r"skip=\[torch.nn.MultiheadAttention\]"):
        adapt(model, {"target_modules": ["self_attn"]})(torch.randn(3, 2, 32))


def test_the_benchmark_runs_at_a_tiny_shape():
    with torch.no_grad():
        rows = list(adapters.run("cpu", Shape(32, 128, 128, 1, 2, 1), sequences=2, length=8))
    assert [row.work for row in rows] == [f"LoRA step, {s}, 16 tokens" for s in ("nf4", "int4:128")]
    assert all(row.ratio == pytest.approx(row.peer_seconds / row.seconds) for row in rows)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "backend"), [("lora", "fewbits"), ("dora", "aot_eager"), ("experts", "aot_eager")]
)
def test_compiled(case, backend):
    torch.compiler.reset()
    model, floats = pair(case, "int8:row")
    model.compile(backend=backend, fullgraph=True)
    assert_close(gradients(model), gradients(floats))
