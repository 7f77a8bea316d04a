import json
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.utils.prune as prune
import transformers
from hypothesis import given, settings, strategies as st
from safetensors.torch import load_file
from torch import nn

import fewbits as fb
from fewbits.nn._layers import inputs
from tiny_models import TOKENS, assert_close, logits, schemes_of, tiny


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.norm = nn.Embedding(96, 64), nn.BatchNorm1d(12)
        self.hidden, self.head = nn.Linear(64, 64), nn.Linear(64, 96, bias=False)
        self.head.weight = self.embedding.weight

    def forward(self, tokens):
        return self.head(self.hidden(self.norm(self.embedding(tokens))))


@pytest.fixture
def calibrated():
    model = Tied().eval()
    fb.nn.convert(model, "nvfp4", "uint8:zp")
    fb.nn.calibrate(model, [TOKENS[:1]])
    return model.requires_grad_(False)


def test_a_state_dict_carries_schemes_and_static_scales(calibrated, tmp_path):
    fb.save(calibrated.state_dict(), tmp_path / "a.safetensors")
    torch.save(calibrated.state_dict(), tmp_path / "a.pt")
    for state in (fb.load(tmp_path / "a.safetensors"), torch.load(tmp_path / "a.pt")):
        for place in ("cpu", "meta"):
            with torch.device(place):
                fresh = Tied().eval().requires_grad_(False)
                fb.nn.convert(fresh, "nvfp4", "uint8:zp")
            fresh.load_state_dict(state, assign=place == "meta")
            assert torch.equal(fresh(TOKENS), calibrated(TOKENS))


@pytest.mark.parametrize("name", ["one.safetensors", "folder"])
def test_an_empty_model_loads_with_its_ties(calibrated, name, tmp_path, device):
    fb.nn.write_checkpoint(calibrated, tmp_path / name, shard_bytes=3000)
    assert name != "folder" or len(list((tmp_path / name).iterdir())) > 2
    with torch.device("meta"):
        fresh = Tied().eval()
    fb.nn.load_checkpoint(fresh, tmp_path / name, device)
    assert fresh.head.weight is fresh.embedding.weight
    assert [p.requires_grad for p in fresh.hidden.parameters()] == [False, True]
    with torch.no_grad():
        assert torch.equal(fresh(TOKENS.to(device)), calibrated.to(device)(TOKENS.to(device)))


def test_a_checkpoint_that_does_not_fit_changes_nothing(calibrated):
    state, fresh = calibrated.state_dict(), Tied()
    for wrong, message in (
        ({k: v for k, v in state.items() if k != "hidden.bias"}, "checkpoint lacks 'hidden.bias'"),
        (state | {"extra": torch.ones(1)}, "model lacks 'extra'"),
        (state | {"hidden.bias": torch.ones(1)}, r"'hidden.bias' has the shape \[1\]"),
        (state | {"head.input_quantizer._extra_state": torch.ones(2).byte()}, "not JSON"),
    ):
        with pytest.raises(ValueError, match=message):
            fb.nn.load_checkpoint(fresh, wrong)
    assert not schemes_of(fresh.state_dict()) and type(fresh.hidden) is nn.Linear


@settings(max_examples=40)
@given(
    st.dictionaries(
        st.sampled_from(["version", "scheme", "scale", "zero_point"]),
        st.sampled_from([1, 2, -1, 0.1, "int8", "x", None, [], float("nan"), 10**400]),
    )
)
def test_an_input_state_is_refused_or_kept(fields):
    fields = {"version": 1, "scheme": "int8"} | fields
    try:
        parsed = inputs.parse_state(torch.tensor(list(json.dumps(fields).encode())).byte())
    except ValueError:
        assert fields != {"version": 1, "scheme": "int8", "scale": 0.1}
    else:
        assert json.loads(bytes(inputs.state_of(*parsed).tolist())) == fields


@pytest.mark.parametrize(
    ("name", "shard"), [("llama", "1GB"), ("gpt2", "10KB"), ("mixtral", "1GB"), ("gpt_oss", "20KB")]
)
def test_save_pretrained_and_back(name, shard, tmp_path):
    model = tiny(name, torch.bfloat16)
    summary = fb.nn.convert(model, "nvfp4", "int8")
    fb.nn.calibrate(model, [TOKENS])
    model.save_pretrained(tmp_path / "first", max_shard_size=shard)
    files = list((tmp_path / "first").glob("*.safetensors"))
    stored = sum(t.nbytes for file in files for t in load_file(file).values())
    assert stored < 1.1 * summary.bytes_after + 1000
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "first")
    theirs.save_pretrained(tmp_path / "second")
    for loaded in (theirs, fb.nn.from_pretrained(tmp_path / "second")):
        assert schemes_of(loaded.state_dict()) == schemes_of(model.state_dict())
        assert fb.nn.convert(loaded, {"*": None}).bytes_after == summary.bytes_after
        assert torch.equal(logits(loaded), logits(model))
    assert logits(theirs.float()).dtype == torch.float32


def test_transformers_stops_without_fewbits_and_needs_only_its_import(tmp_path, monkeypatch):
    model = tiny("llama")
    fb.nn.convert(model, "int8:row")
    model.save_pretrained(tmp_path)
    monkeypatch.delitem(transformers.quantizers.auto.AUTO_QUANTIZATION_CONFIG_MAPPING, "fewbits")
    with pytest.raises(RuntimeError, match="mismatch"):
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    program = (
        "import sys, fewbits; fewbits.nn; assert 'transformers' not in sys.modules\n"
        "import transformers.quantizers\n"
        "model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1])\n"
        "print(model.lm_head.weight.scheme)"
    )
    done = subprocess.run([sys.executable, "-c", program, tmp_path], capture_output=True, text=True)
    assert (done.stdout, "Warning" in done.stderr) == ("int8:row\n", False), done.stderr


@pytest.mark.parametrize("name", ["packed", "simulated", "training"])
def test_a_whole_model_pickled_with_version_1_still_runs(name, tmp_path):
    def opened():
        path = Path(__file__).parents[1] / "data/version1_whole_models.pt"
        stored = torch.load(path, weights_only=False)
        return *stored[name], stored["x"]

    model, expected, x = opened()
    for _ in range(2):
        assert_close(model(x), expected)
    assert name == "training" or not any(m._forward_pre_hooks for m in model.modules())
    fb.nn.write_checkpoint(opened()[0], tmp_path / "out")
    stored = fb.nn.read_checkpoint(tmp_path / "out")
    assert len(stored.simulated) == (6 if name == "simulated" else 0)


def test_what_version_1_pickles_name_is_found_by_a_fresh_process():
    program = r"""
import pickle, sys, torch, fewbits
for name in "Config", "Quantizer":
    print(pickle.loads(f"cfewbits.nn._checkpoints.transformers_plugin\n{name}\n.".encode()).__name__)
print(type(torch.load(sys.argv[1], weights_only=False)["packed"][0]).__name__)"""
    path = Path(__file__).parents[1] / "data/version1_whole_models.pt"
    done = subprocess.run([sys.executable, "-c", program, path], capture_output=True, text=True)
    assert done.stdout.split() == ["Config", "Quantizer", "Sequential"], done.stderr
    assert "cannot load fewbits" not in done.stderr


def test_the_pickle_of_a_training_layer_names_no_private_module():
    assert b"fewbits.nn._" not in pickle.dumps(fb.nn.Linear(4, 4, weights="e4m3:row"))


def test_the_query_of_cross_attention_has_a_global_scale_of_its_own():
    def attention():
        layers = {name: nn.Linear(16, 16) for name in ("q_proj", "k_proj", "v_proj")}
        for largest, layer in enumerate(layers.values(), 1):
            nn.init.constant_(layer.weight, largest)
        return nn.ModuleDict(layers)

    model = nn.ModuleDict({"self_attn": attention(), "encoder_attn": attention()})
    fb.nn.convert(model, "nvfp4")
    largest = [
        [round(layer.weight.global_scale.item() * 6 * 448) for layer in each.values()]
        for each in model.values()
    ]
    assert largest == [[3, 3, 3], [1, 3, 3]]


@pytest.mark.parametrize("simulate", [False, True])
def test_loading_floats_keeps_the_parameters_and_shares_nothing(simulate, tmp_path):
    source, model = Tied().eval(), Tied().eval()
    for each in (source, model) if simulate else ():
        fb.nn.convert(each, "int4:32", simulate=True)
    before = list(model.parameters())
    fb.nn.write_checkpoint(source, tmp_path / "out")
    for checkpoint in (
        tmp_path / "out",
        source.state_dict(),
        dict(source.state_dict(keep_vars=True)),
    ):
        nn.init.zeros_(model.hidden.weight)
        fb.nn.load_checkpoint(model, checkpoint)
        assert all(a is b for a, b in zip(before, model.parameters(), strict=True))
        assert torch.equal(model(TOKENS), source(TOKENS))


def test_a_model_that_was_loaded_from_a_dict_is_apart_from_it(calibrated):
    expected = calibrated(TOKENS)
    with torch.device("meta"):
        fresh = Tied().eval()
    fb.nn.load_checkpoint(fresh, calibrated.state_dict())
    fresh.hidden.weight.scale.view(torch.uint8).zero_()
    nn.init.zeros_(fresh.hidden.bias)
    fresh.norm.running_mean += 1
    assert torch.equal(calibrated(TOKENS), expected)


@pytest.mark.parametrize("scheme", [None, "int8:row"])
def test_ties_follow_the_model_unless_the_values_differ(scheme, tmp_path):
    tied, apart = Tied().eval(), Tied().eval()
    apart.head.weight = nn.Parameter(torch.randn(96, 64))
    for name, source in (("tied", tied), ("apart", apart)):
        if scheme:
            fb.nn.convert(source, scheme)
        fb.nn.write_checkpoint(source, tmp_path / name)
    fresh = Tied().eval()
    for name, source in (("apart", apart), ("tied", tied)):
        fb.nn.load_checkpoint(fresh, tmp_path / name)
        assert fresh.head.weight.data_ptr() != fresh.embedding.weight.data_ptr()
        assert torch.equal(fresh(TOKENS), source(TOKENS))


def test_wrappers_do_not_change_what_is_saved_or_loaded(calibrated, tmp_path):
    fb.nn.write_checkpoint(torch.compile(calibrated, backend="eager"), tmp_path / "out")
    with_wrappers_names = torch.compile(calibrated, backend="eager").state_dict()
    for checkpoint in (tmp_path / "out", with_wrappers_names):
        for wrap in (lambda m: m, lambda m: torch.compile(m, backend="eager"), nn.DataParallel):
            fresh = Tied().eval()
            fb.nn.load_checkpoint(wrap(fresh), checkpoint, "cpu")
            assert torch.equal(fresh.cpu()(TOKENS), calibrated(TOKENS))


def test_a_pruned_simulated_model_loads_into_its_like(tmp_path):
    def pruned():
        model = nn.Sequential(nn.Linear(32, 8))
        fb.nn.convert(model, "int3:16", "int8", simulate=True)
        prune.random_unstructured(model[0], "weight", 0.5)
        return model

    source, fresh, x = pruned(), pruned(), torch.randn(4, 32)
    fb.nn.calibrate(source, [x / 2])
    fb.nn.write_checkpoint(source, tmp_path / "out")
    fb.nn.load_checkpoint(fresh, tmp_path / "out")
    assert torch.equal(fresh(x), source(x))


LOADERS = {
    "ours": fb.nn.from_pretrained,
    "theirs": transformers.AutoModelForCausalLM.from_pretrained,
}


def placed(device, *offloaded):
    parts = ("model.embed_tokens", "model.layers", "model.norm", "model.rotary_emb", "lm_head")
    return dict.fromkeys(parts, device) | dict(offloaded)


@pytest.mark.parametrize("loader", LOADERS)
@pytest.mark.parametrize("simulate", [False, True])
@pytest.mark.parametrize("name", ["llama", "mixtral"])
def test_any_device_map(name, simulate, loader, tmp_path, device):
    model = tiny(name).to(device)
    fb.nn.convert(model, "nvfp4", "int8:row", simulate=simulate)
    model.save_pretrained(tmp_path / "first")
    expected = logits(model).cpu()
    for device_map in (
        *(["auto"] if device == "cuda" or not torch.cuda.is_available() else []),
        placed(device, ("model.layers", "cpu")),
        placed(device, ("model.layers", "disk")),
        placed(device, ("model.embed_tokens", "disk"), ("lm_head", "disk")),
    ):
        options = {"device_map": device_map, "offload_folder": tmp_path / "offloaded"}
        loaded = LOADERS[loader](tmp_path / "first", **options)
        with torch.no_grad():
            for _ in range(2):
                assert torch.equal(loaded(TOKENS.to(device)).logits.cpu(), expected), device_map
    loaded.save_pretrained(tmp_path / "second")
    assert torch.equal(
        logits(LOADERS[loader](tmp_path / "second", device_map=device)).cpu(), expected
    )


@pytest.mark.parametrize("loader", LOADERS)
def test_placing_and_the_footprint_go_by_the_packed_size(loader, tmp_path):
    model = tiny("llama", num_hidden_layers=4)
    summary = fb.nn.convert(model, "int4:32")
    model.save_pretrained(tmp_path)
    room = {"cpu": summary.bytes_before // 2}
    loaded = LOADERS[loader](tmp_path, device_map="auto", max_memory=room)
    assert not any(parameter.is_meta for parameter in loaded.parameters())
    assert model.get_memory_footprint() == loaded.get_memory_footprint() == summary.bytes_after


@pytest.mark.parametrize(
    "loader", [fb.nn.from_pretrained, transformers.T5EncoderModel.from_pretrained]
)
def test_a_layer_that_transformers_keeps_in_float32_stays_so(loader, tmp_path):
    config = transformers.T5Config(vocab_size=96, d_model=32, d_ff=48, d_kv=16, num_layers=1)
    transformers.T5EncoderModel(config).save_pretrained(tmp_path / "floats")
    model = transformers.T5EncoderModel.from_pretrained(tmp_path / "floats", dtype=torch.float16)
    fb.nn.convert(model, "int8:row")
    model.save_pretrained(tmp_path / "packed")
    dtypes = [
        {k: v.dtype for k, v in m.state_dict().items()}
        for m in (model, loader(tmp_path / "packed"))
    ]
    assert dtypes[0] == dtypes[1] and set(dtypes[0].values()) == {torch.float16, torch.float32}


@pytest.mark.parametrize(
    "options",
    [{"weights": "int3:32"}, {"weights": "int3:32", "simulate": True}, {"activations": "int3:row"}],
    ids=str,
)
def test_save_pretrained_sees_a_part_that_was_converted_alone(options, tmp_path):
    model = tiny("llama")
    fb.nn.convert(model.model.layers[0].mlp, **options)
    model.save_pretrained(tmp_path)
    assert not hasattr(model.config, "quantization_config")
    assert torch.equal(logits(LOADERS["theirs"](tmp_path)), logits(model))
    base = transformers.AutoModel.from_pretrained(tmp_path)
    assert torch.equal(base(TOKENS)[0], model.model(TOKENS)[0])


@pytest.mark.parametrize("loader", LOADERS)
def test_buffers_that_no_checkpoint_holds_are_made_on_loading(loader, tmp_path):
    """Falcon-H1 fills them in from a module that holds a packed weight and nothing of its own."""
    sizes = {"mamba_d_ssm": 32, "mamba_n_heads": 2, "mamba_d_state": 4, "mamba_chunk_size": 4}
    model = tiny("falcon_h1", **sizes)
    fb.nn.convert(model, "int8:row")
    model.save_pretrained(tmp_path)
    assert torch.equal(logits(LOADERS[loader](tmp_path)), logits(model))


def test_save_pretrained_saves_the_state_that_it_is_given(tmp_path):
    model, other = tiny("llama"), tiny("llama", initializer_range=0.05)
    for each in (model, other):
        fb.nn.convert(each, "int8:row")
    model.save_pretrained(tmp_path, state_dict=other.state_dict())
    assert torch.equal(logits(LOADERS["theirs"](tmp_path)), logits(other))


@pytest.mark.parametrize("loader", LOADERS)
@pytest.mark.parametrize("skip", [(), "mlp"])
def test_a_tie_that_the_config_does_not_know_is_kept(loader, skip, tmp_path):
    model = tiny("llama")
    mlp = model.model.layers[0].mlp
    mlp.up_proj.weight = mlp.gate_proj.weight
    fb.nn.convert(model, "int8:row", skip=skip)
    fb.nn.write_checkpoint(model, tmp_path)
    assert torch.equal(logits(LOADERS[loader](tmp_path)), logits(model))


def test_an_old_transformers_is_refused_clearly(tmp_path, monkeypatch):
    model = tiny("llama")
    model.save_pretrained(tmp_path)
    monkeypatch.setattr(sys.modules["transformers"], "__version__", "4.57.6")
    for call in (lambda: fb.nn.convert(model, "int8"), lambda: fb.nn.from_pretrained(tmp_path)):
        with pytest.raises(ImportError, match=r"transformers 5\.9 or later, and this is 4\.57\.6"):
            call()


def test_a_model_whose_state_has_other_names_gets_its_packed_weights():
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    source, x = nn.Sequential(nn.Linear(32, 8)), torch.randn(4, 32)
    fb.nn.convert(source, "int4:16")
    fresh = nn.Sequential(checkpoint_wrapper(nn.Linear(32, 8, device="meta")))
    fb.nn.load_checkpoint(fresh, source.state_dict())
    assert torch.equal(fresh(x), source(x)) and isinstance(fresh[0].weight, fb.QuantizedTensor)


def test_a_simulated_state_dict_keeps_its_schemes_in_our_files(tmp_path):
    model = Tied().eval()
    fb.nn.convert(model, "int3:32", simulate=True)
    fb.save(model.state_dict(), path := tmp_path / "state.safetensors")
    for checkpoint in (path, fb.load(path)):
        fb.nn.load_checkpoint(fresh := Tied().eval(), checkpoint)
        assert torch.equal(fresh(TOKENS), model(TOKENS))


@pytest.mark.parametrize("simulate", [False, True])
def test_a_model_with_another_head_takes_the_rest(simulate, tmp_path):
    model = tiny("llama", tie_word_embeddings=False)
    fb.nn.convert(model, "int3:32", "int4:row", simulate=simulate)
    model.save_pretrained(tmp_path)
    other = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path)
    assert torch.equal(other.model(TOKENS)[0], model.model(TOKENS)[0])


def test_a_loaded_model_takes_the_same_steps_as_before(tmp_path):
    """FalconMamba has other code for a config that says it is quantized."""
    model = tiny("falcon_mamba", state_size=4)
    fb.nn.convert(model, "int8:row")
    model.save_pretrained(tmp_path)
    options = {"device_map": {"": "disk"}, "offload_folder": tmp_path / "offloaded"}
    assert torch.equal(LOADERS["theirs"](tmp_path, **options)(TOKENS).logits, logits(model))
