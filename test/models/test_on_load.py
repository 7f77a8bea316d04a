"""Quantizing while transformers loads gives the model that loading and then converting does."""

import copy
import json
import pickle
import re
import subprocess
import sys

import pytest
import safetensors.torch
import torch
from torch import nn

import fewbits as fb

transformers = pytest.importorskip("transformers")

from architectures import ARCHITECTURES, build, output  # noqa: E402
from tiny_models import TOKENS, logits, schemes_of, tiny  # noqa: E402

AUTO = transformers.AutoModelForCausalLM
ENDS = [nn.Embedding, "lm_head"]
OF_TRANSFORMERS = [name for name in ARCHITECTURES if name not in ("unet", "transformer")]
QUICK = ("gpt2", "mixtral", "flan-t5", "whisper", "llava")


def saved(model, folder):
    """Each matrix gets a shard of its own, so siblings never share one."""
    model.save_pretrained(folder, max_shard_size=2000)
    return folder


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return saved(tiny("llama"), tmp_path_factory.mktemp("tied"))


@pytest.fixture(scope="module")
def untied(tmp_path_factory):
    return saved(tiny("llama", tie_word_embeddings=False), tmp_path_factory.mktemp("untied"))


def described(model):
    """Everything that conversion decides: the bits, the classes, the ties and the input schemes."""
    first = {}
    parameters = {
        name: (first.setdefault(id(p), name), p.requires_grad, p.dtype, p.stride())
        for name, p in model.named_parameters(remove_duplicate=False)
    }
    values = {}
    for name, x in model.state_dict().items():
        parts = x._own_buffers if isinstance(x, fb.QuantizedTensor) else [x]
        values[name] = [
            part.contiguous().reshape(-1).view(torch.uint8).numpy().tobytes()
            for part in parts
            if part is not None
        ]
    modules = [(name, type(m), m.training) for name, m in model.named_modules()]
    return schemes_of(model.state_dict()), parameters, modules, values


def assert_as_converted(kind, folder, weights, activations=None, skip=(), **options):
    torch.manual_seed(1)
    expected = kind.from_pretrained(folder, **options)
    fb.nn.convert(expected, weights, activations, skip)
    torch.manual_seed(1)
    config = fb.nn.FewbitsConfig(weights, activations, skip)
    found = kind.from_pretrained(folder, quantization_config=config, **options)
    assert described(found) == described(expected)
    return found, expected


def floats_of(model):
    matrices = {k: v for k, v in model.state_dict().items() if v.dim() > 1}
    return {k.removesuffix(".weight") for k in matrices.keys() - schemes_of(matrices).keys()}


@pytest.mark.parametrize(
    "name",
    [n if n in QUICK else pytest.param(n, marks=pytest.mark.slow) for n in OF_TRANSFORMERS],
)
def test_an_architecture_loads_as_it_converts(name, tmp_path):
    model = build(name)
    found, expected = assert_as_converted(type(model), saved(model, tmp_path), "nvfp4", "int8:row")
    assert torch.equal(output(found, name), output(expected, name))


def test_patterns_are_those_of_convert(llama):
    weights = {re.compile(r"k_PROJ", re.IGNORECASE): "int4:32", "up_proj": None, nn.Linear: "nvfp4"}
    found, _ = assert_as_converted(AUTO, llama, weights, {"mlp": "e4m3:row"}, ["o_proj"])
    attention = found.model.layers[0].self_attn
    assert attention.q_proj.weight.global_scale == attention.v_proj.weight.global_scale
    assert found.lm_head.weight is found.model.embed_tokens.weight
    assert_as_converted(AUTO, llama, None, "int8:row")


def test_a_tie_that_the_checkpoint_breaks_does_not_skip_both(tmp_path):
    model = build("flan-t5")
    found, _ = assert_as_converted(type(model), saved(model, tmp_path), "int8", skip=["lm_head"])
    assert floats_of(found) == {"lm_head"}


@pytest.mark.parametrize(
    ("weights", "left"),
    [
        ("int8:row", {"model.embed_tokens", "lm_head"}),
        ({nn.Linear: "int8:row"}, {"model.embed_tokens", "lm_head"}),
        ({"layers": "nvfp4", "*": "int8:row"}, {"model.embed_tokens", "lm_head"}),
        ({"*": "nvfp4", "lm_head": None}, {"model.embed_tokens", "lm_head"}),
        ({"lm_head": "int8:row", "*": "nvfp4"}, {"model.embed_tokens"}),
        ({nn.Embedding: "int8:row", "*": "nvfp4"}, {"lm_head"}),
    ],
)
def test_the_ends_stay_floats_unless_a_pattern_asks_for_them(untied, weights, left):
    model = AUTO.from_pretrained(untied, quantization_config=fb.nn.FewbitsConfig(weights))
    assert floats_of(model) == left


def test_a_new_classifier_stays_floats(llama):
    config = fb.nn.FewbitsConfig("int8:row")
    for kind, head in (("AutoModelForSequenceClassification", {"score"}), ("AutoModel", set())):
        model = getattr(transformers, kind).from_pretrained(llama, quantization_config=config)
        assert {name.rpartition(".")[2] for name in floats_of(model)} == {"embed_tokens", *head}


def test_dtypes_are_cast_before_packing(tmp_path):
    model = build("t5")
    found, _ = assert_as_converted(type(model), saved(model, tmp_path), "nvfp4", dtype=torch.half)
    dense = found.encoder.block[0].layer[1].DenseReluDense
    assert (dense.wi_0.weight.dtype, dense.wo.weight.dtype) == (torch.half, torch.float32)


def test_weight_norms_and_transposed_convolutions(tmp_path):
    sizes = {"hidden_size": 16, "num_filters": 8, "upsampling_ratios": [2], "codebook_size": 16}
    model = transformers.EncodecModel(transformers.EncodecConfig(**sizes, num_lstm_layers=1))
    found, _ = assert_as_converted(type(model), saved(model, tmp_path), "int8:row", "int8")
    transposed = [m for m in found.modules() if isinstance(m, nn.ConvTranspose1d)]
    assert [type(layer.weight) for layer in transposed] == [fb.QuantizedTensor]


def edited(folder, edit):
    tiny("llama").save_pretrained(folder)
    state = safetensors.torch.load_file(folder / "model.safetensors")
    safetensors.torch.save_file(edit(state), folder / "edited", {"format": "pt"})
    (folder / "edited").replace(folder / "model.safetensors")
    return folder


def test_keys_that_are_renamed_or_missing(tmp_path):
    edited(
        tmp_path,
        lambda state: {k.replace("mlp", "ffn"): v for k, v in state.items() if "k_proj" not in k},
    )
    options = {"key_mapping": {"ffn": "mlp"}}
    assert_as_converted(AUTO, tmp_path, "nvfp4", **options)
    config = fb.nn.FewbitsConfig("nvfp4")
    _, report = AUTO.from_pretrained(
        tmp_path, quantization_config=config, output_loading_info=True, **options
    )
    assert set(report["missing_keys"]) == {"model.layers.0.self_attn.k_proj.weight"}
    with pytest.raises(ValueError, match=r"lacks 1 weights, such as .*k_proj"):
        fb.nn.from_pretrained(tmp_path, weights="nvfp4", **options)


def test_a_wrong_shape_is_an_error_unless_it_is_ignored(llama):
    config = fb.nn.FewbitsConfig("nvfp4")
    with pytest.raises(RuntimeError, match="ignore_mismatched_sizes"):
        AUTO.from_pretrained(llama, quantization_config=config, intermediate_size=32)
    assert_as_converted(AUTO, llama, "nvfp4", intermediate_size=32, ignore_mismatched_sizes=True)


def as_pickles(folder):
    """Rewrites the shards as `torch.save` does."""
    index = (folder / "model.safetensors.index.json").read_text()
    (folder / "model.safetensors.index.json").unlink()
    (folder / "pytorch_model.bin.index.json").write_text(index.replace(".safetensors", ".bin"))
    for file in list(folder.glob("*.safetensors")):
        torch.save(safetensors.torch.load_file(file), file.with_suffix(".bin"))
        file.unlink()
    return folder


def test_files_of_torch_save(tmp_path):
    as_pickles(saved(tiny("llama"), tmp_path))
    _, expected = assert_as_converted(AUTO, tmp_path, "nvfp4", skip=ENDS)
    assert described(fb.nn.from_pretrained(tmp_path, weights="nvfp4")) == described(expected)


def test_a_state_dict_in_place_of_files(llama):
    floats, config = tiny("llama"), fb.nn.FewbitsConfig("nvfp4")
    options = {"config": floats.config, "quantization_config": config}
    found = type(floats).from_pretrained(None, state_dict=floats.state_dict(), **options)
    assert described(found) == described(fb.nn.from_pretrained(llama, weights="nvfp4"))
    with pytest.raises(ValueError, match="state_dict is quantized already"):
        type(floats).from_pretrained(None, state_dict=found.state_dict(), **options)


def test_our_loader_takes_the_same_arguments(llama):
    choices = {"weights": "nvfp4", "activations": {"mlp": "int8:row"}, "skip": ["o_proj"]}
    expected = fb.nn.from_pretrained(llama, dtype=torch.bfloat16)
    fb.nn.convert(expected, **choices)
    for given in (choices, {"quantization_config": fb.nn.FewbitsConfig(**choices)}):
        found = fb.nn.from_pretrained(llama, dtype=torch.bfloat16, **given)
        assert described(found) == described(expected)


def test_the_model_generates_saves_and_loads_back(llama, tmp_path):
    found, expected = assert_as_converted(AUTO, llama, "nvfp4", "int8:row", ENDS)
    tokens = [m.generate(TOKENS, max_new_tokens=3, do_sample=False) for m in (found, expected)]
    assert torch.equal(*tokens)
    found.save_pretrained(tmp_path / "theirs")
    fb.nn.write_checkpoint(found, tmp_path / "ours")
    for twin in (
        AUTO.from_pretrained(tmp_path / "theirs"),
        fb.nn.from_pretrained(tmp_path / "ours"),
        pickle.loads(
            pickle.dumps(fb.nn.from_pretrained(llama, weights="nvfp4", activations="int8:row"))
        ),
    ):
        assert torch.equal(logits(twin), logits(expected))
    assert torch.equal(logits(found.half()), logits(expected.half()))


@pytest.mark.slow
def test_the_model_compiles(llama):
    model = fb.nn.from_pretrained(llama, weights="nvfp4", activations="int8:row")
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    assert torch.equal(logits(compiled), logits(model))


@pytest.mark.slow
def test_an_adapter_loads_over_its_packed_base(llama, tmp_path):
    peft = pytest.importorskip("peft")
    lora = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
    peft.get_peft_model(AUTO.from_pretrained(llama), lora).save_pretrained(tmp_path)
    expected = fb.nn.from_pretrained(llama, weights="nvfp4")
    without = logits(expected)
    expected.load_adapter(tmp_path)
    found = AUTO.from_pretrained(tmp_path, quantization_config=fb.nn.FewbitsConfig("nvfp4"))
    assert torch.equal(logits(found), logits(expected)) and not torch.equal(logits(found), without)


def test_device_maps(untied, device):
    pytest.importorskip("accelerate")
    expected = logits(fb.nn.from_pretrained(untied, weights="nvfp4").to(device))
    # accelerate computes on the second place, and offloads to the first.
    for places in (device, {"model": "cpu", "lm_head": torch.device(device)}):
        model = fb.nn.from_pretrained(untied, weights="nvfp4", device_map=places)
        with torch.no_grad():
            assert torch.equal(model(TOKENS.to(device)).logits, expected)
    with pytest.raises(ValueError, match=r"device_map .* 'disk'.*fewbits quantize"):
        fb.nn.from_pretrained(
            untied, weights="nvfp4", device_map={"model": "cpu", "lm_head": "disk"}
        )


def test_an_automatic_device_map_counts_packed_bytes(untied):
    pytest.importorskip("accelerate")
    # The floats take 173 KB.
    options = {"device_map": "auto", "max_memory": {"cpu": 130_000}}
    assert fb.nn.from_pretrained(untied, weights="nvfp4", **options).device.type == "cpu"
    with pytest.raises(ValueError, match=r"device_map .* 'disk'"):
        fb.nn.from_pretrained(untied, weights="f32", **options)


def test_the_config_survives_json_and_pickle(llama, tmp_path):
    weights = {"v_proj": None, re.compile("MLP", re.IGNORECASE): torch.int8, nn.Linear: "nvfp4"}
    config = fb.nn.FewbitsConfig(weights, fb.scheme("e4m3:row"), iter(["o_proj", nn.Embedding]))
    config.to_json_file(tmp_path / "config.json")
    as_dict = json.loads(json.dumps(config.to_dict(), sort_keys=True))
    assert json.loads((tmp_path / "config.json").read_text()) == as_dict
    for twin in (
        fb.nn.FewbitsConfig.from_dict(as_dict),
        transformers.quantizers.AutoQuantizationConfig.from_dict(as_dict),
        pickle.loads(pickle.dumps(config)),
        copy.deepcopy(config),
    ):
        assert twin == config and list(twin.weights) == list(weights)
    assert fb.nn.FewbitsConfig("nvfp4") != fb.nn.FewbitsConfig("nvfp4", skip=[])
    expected = AUTO.from_pretrained(llama)
    fb.nn.convert(expected, weights, "e4m3:row", ["o_proj", nn.Embedding])
    assert described(AUTO.from_pretrained(llama, quantization_config=as_dict)) == described(
        expected
    )
    holder = transformers.AutoConfig.from_pretrained(llama)
    holder.quantization_config = config
    assert described(AUTO.from_pretrained(llama, config=holder)) == described(expected)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"weights": "nvfp4", "skips": []}, "has 'skips'"),
        ({"weights": ["nvfp4"]}, r"weights has 'nvfp4', not \[pattern, scheme\]"),
        ({"weights": "nvfp4", "skip": [3]}, "skip has 3"),
        ({"weights": "nvfp4", "skip": [{"regex": "(", "flags": 0}]}, r"skip has '\('"),
        ({"weights": "nvfp4", "skip": [{"module": "this", "class": "A"}]}, "skip has the class"),
    ],
)
def test_a_bad_dict_is_refused(fields, message):
    with pytest.raises(ValueError, match=message):
        fb.nn.FewbitsConfig.from_dict(fields)
    assert "this" not in sys.modules


@pytest.mark.parametrize(
    ("given", "error", "message"),
    [
        ({"weights": "int4:nonsense"}, ValueError, "weights: "),
        ({"weights": {3: "nvfp4"}}, TypeError, "weights has 3"),
        ({"weights": {"q_porj": "nvfp4"}}, ValueError, "FewbitsConfig: weights has 'q_porj'"),
        ({"weights": "nvfp4", "activations": "e2m1"}, ValueError, "activations has e2m1"),
        ({"weights": "nvfp4", "skip": ["head"]}, ValueError, "FewbitsConfig: skip has 'head'"),
        ({"weights": "nvfp4", "skip": "*"}, ValueError, "skip leave nothing to quantize: skipped"),
        ({"weights": {"lm_head": "int8"}, "skip": nn.Embedding}, ValueError, "skipped with"),
        ({"weights": "e2m1"}, ValueError, "would change the weight of 'model.layers.0"),
        ({"skip": ["lm_head"]}, TypeError, "give weights, activations or both"),
        ({"quantization_config": "nvfp4"}, TypeError, "quantization_config must be"),
        ({"weights": "nvfp4", "quantization_config": {"weights": "int8"}}, TypeError, "not both"),
    ],
)
def test_a_bad_argument_is_named(llama, given, error, message):
    with pytest.raises(error, match=message):
        fb.nn.from_pretrained(llama, **given)


@pytest.mark.parametrize("kind", ["fewbits", "compressed-tensors", "unknown", "no config"])
def test_a_quantized_checkpoint_is_refused(kind, tmp_path):
    model = tiny("llama")
    fb.nn.convert(model, "int8:row", skip=ENDS)
    fb.nn.write_checkpoint(model, tmp_path, kind if kind == "compressed-tensors" else "fewbits")
    config = json.loads((tmp_path / "config.json").read_text())
    if kind == "unknown":
        config["quantization_config"]["quant_method"] = kind
    elif kind == "no config":
        del config["quantization_config"]
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(ValueError, match=r"quantized already .* quantization_config"):
        AUTO.from_pretrained(tmp_path, quantization_config=fb.nn.FewbitsConfig("nvfp4"))
    with pytest.raises(ValueError, match=r"quantized already .* weights, activations"):
        fb.nn.from_pretrained(tmp_path, activations="int8:row")


@pytest.mark.slow
def test_a_config_needs_no_transformers():
    code = "import sys, fewbits as fb; fb.nn.FewbitsConfig('nvfp4').to_dict(); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "fewbits.nn" in loaded and "transformers" not in loaded


PEAK = """
import re, sys, fewbits as fb, transformers
def status(key):
    return 1024 * int(re.search(key + r":\\s+(\\d+)", open("/proc/self/status").read())[1])
def load(folder):
    config = fb.nn.FewbitsConfig("nvfp4")
    return transformers.AutoModelForCausalLM.from_pretrained(folder, quantization_config=config)
load(sys.argv[1])
before = status("VmRSS")
print(load(sys.argv[2]).get_memory_footprint(), status("VmHWM") - before)
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("form", [lambda folder: folder, as_pickles], ids=["safetensors", "bin"])
def test_the_peak_is_the_packed_model_and_a_shard(form, llama, tmp_path):
    shard, sizes = 30 * 10**6, {"hidden_size": 512, "intermediate_size": 1536}
    model = tiny("llama", num_hidden_layers=24, **sizes)
    model.save_pretrained(tmp_path, max_shard_size=shard)
    command = [sys.executable, "-c", PEAK, llama, form(tmp_path)]
    packed, peak = map(int, subprocess.check_output(command, text=True).split())
    # The second shard is room for the floats in hand.
    assert peak < packed + 2 * shard < model.get_memory_footprint() / 2
