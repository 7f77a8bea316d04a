"""What we write gives other readers our model, or is refused, or comes with a note."""

import json
import warnings

import pytest
import torch
import transformers
from compressed_tensors.utils.match import match_name, match_targets
from hypothesis import given, settings, strategies as st
from packaging.version import Version
from safetensors.torch import load_file, save_file
from torch import nn

import fewbits as fb
from fewbits import _cli
from fewbits.nn._checkpoints.layouts.compressed_tensors import targets
from tiny_models import TOKENS, assert_close, logits, tiny

LAYOUT = "compressed-tensors"
NAMES = st.lists(st.sampled_from(["a", "a+", "aa", "0", "1", "10"]), min_size=1, max_size=4).map(
    ".".join
)


def quantization_of(folder):
    return json.loads((folder / "config.json").read_text())["quantization_config"]


@settings(max_examples=150)
@given(st.dictionaries(NAMES, st.sampled_from([None, 0, 1]), max_size=12))
def test_each_layer_is_matched_by_one_target_of_its_own_group(group_of):
    found = targets.targets_for(group_of, {})
    for layer, group in group_of.items():
        matched = [n for n, each in found.items() for target in each if match_name(layer, target)]
        assert matched == ([] if group is None else [group])


@settings(max_examples=100)
@given(st.lists(NAMES | NAMES.map("re:{}".format) | NAMES.map("re:.*{}$".format)), NAMES)
def test_overlapping_targets_go_in_the_packages_order(listed, layer):
    expected = next(iter(match_targets(layer, nn.Linear(1, 1), listed)), None)
    assert targets.Matcher(listed, 1).by_name(layer) == expected


def test_a_slow_target_is_given_up(monkeypatch):
    monkeypatch.setattr(targets, "_SPARE_SECONDS", 0.05)
    with pytest.raises(ValueError, match="too long to match"):
        targets.Matcher(["re:(a|aa)+$"], 1).by_name("a" * 99 + "b")


def llava():
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1}
    vision = transformers.CLIPVisionConfig(
        num_attention_heads=2, image_size=8, patch_size=4, **sizes
    )
    config = transformers.LlavaConfig(
        vision_config=vision, text_config=tiny("llama").config, image_token_index=-1
    )
    return transformers.LlavaForConditionalGeneration(config), {"input_ids": TOKENS}


def vit():
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
    config = transformers.ViTConfig(num_attention_heads=2, image_size=8, patch_size=4, **sizes)
    return transformers.ViTForImageClassification(config), {"pixel_values": torch.randn(1, 3, 8, 8)}


@pytest.mark.parametrize(("build", "skip"), [(llava, "vision_tower"), (vit, "classifier")])
def test_targets_survive_renaming(build, skip, tmp_path):
    model, inputs = build()
    model.save_pretrained(tmp_path / "floats")
    options = ["--weights", "int4:32", "mlp=int8:row", "--skip", skip, "--layout", LAYOUT]
    assert not _cli.main(["quantize", str(tmp_path / "floats"), str(tmp_path / "a"), *options])
    ours = fb.nn.from_pretrained(tmp_path / "a")
    fb.nn.write_checkpoint(ours, tmp_path / "b", LAYOUT)
    for name in "ab":
        assert len(quantization_of(tmp_path / name)["config_groups"]) == 2
        for loader, part in ((type(ours), ours), (transformers.AutoModel, ours.base_model)):
            with torch.no_grad():
                assert_close(
                    loader.from_pretrained(tmp_path / name)(**inputs)[0], part(**inputs)[0]
                )


@pytest.mark.parametrize(
    ("dtype", "weights", "bound"),
    [
        # The package rounds the product of NVFP4's scales to bfloat16.
        (torch.float32, "nvfp4", 2**-7),
        (torch.float16, "mxfp4", 0),
        (torch.bfloat16, "int4:32:zp", 0),
        (torch.bfloat16, "e4m3:row", 0),
        (torch.float32, "int4:32:bf16", 0),
    ],
)
@pytest.mark.skipif(
    Version(transformers.__version__) < Version("5.23"), reason="it cannot decode while loading"
)
def test_transformers_gets_our_values_in_any_dtype(dtype, weights, bound, tmp_path):
    model = tiny("llama", dtype)
    fb.nn.convert(model, weights, skip="lm_head")
    fb.nn.write_checkpoint(model, tmp_path, LAYOUT)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert logits(theirs).dtype == dtype
    for name, ours in model.named_parameters():
        values = ours.dequantize() if isinstance(ours, fb.QuantizedTensor) else ours
        torch.testing.assert_close(theirs.get_parameter(name), values, rtol=bound, atol=0)


def test_a_float32_model_with_fp4_inputs_runs_in_transformers_and_stays_ours(tmp_path):
    model = tiny("llama")
    fb.nn.convert(model, "mxfp4", "mxfp4:even", skip="lm_head")
    with pytest.warns(match="only in bfloat16"):
        fb.nn.write_checkpoint(model, tmp_path / "a", LAYOUT)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "a")
    assert logits(theirs).dtype == torch.bfloat16
    weight = model.model.layers[0].mlp.up_proj.weight.dequantize()
    assert torch.equal(theirs.model.layers[0].mlp.up_proj.weight.float(), weight)
    fb.nn.write_checkpoint(fb.nn.read_checkpoint(tmp_path / "a"), tmp_path / "b")
    for name in "ab":
        assert torch.equal(logits(fb.nn.from_pretrained(tmp_path / name)), logits(model))


def one_layer(weights=None, activations=None):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 32))
    if weights:
        fb.nn.convert(model, weights, activations)
    return model


@pytest.mark.filterwarnings("ignore:.*vLLM")
@pytest.mark.parametrize("is_calibrated", [False, True])
@pytest.mark.parametrize(
    ("layout", "weights", "activations", "fitting"),
    [
        (LAYOUT, "mxfp4", "mxfp4", "mxfp4:even"),
        (LAYOUT, "mxfp8", "mxfp8", "mxfp8:rceil"),
        (LAYOUT, "int8:row", "int8:row:bf16", "int8:row"),
        (LAYOUT, "int8:row", "int8:32:mse", "int8:32"),
        (LAYOUT, "int8:row", "uint8:tensor:zpafter", "uint8:zp"),
        (LAYOUT, "e4m3:row", "int8:row", "e4m3:row"),
        ("fp8", "e4m3:32x32", None, "e4m3:32"),
        ("fp8", "e4m3:32x32", "e4m3:32:rceil", "e4m3:32"),
        ("fp8", "e4m3:32x32", "mxfp8:rceil", "e4m3:32"),
        ("fp8", "e4m3:32x32:e8m0", "mxfp8", "mxfp8:rceil"),
    ],
)
def test_a_refusal_names_activations_that_give_back_the_same_model(
    layout, weights, activations, fitting, is_calibrated, tmp_path
):
    with pytest.raises(ValueError, match=f"activations='{fitting}'"):
        fb.nn.write_checkpoint(one_layer(weights, activations), tmp_path, layout)
    model, fresh, x = one_layer(weights, fitting), one_layer(), torch.randn(2000, 64)
    if is_calibrated:
        fb.nn.calibrate(model, [x])
    fb.nn.write_checkpoint(model, tmp_path, layout)
    fb.nn.load_checkpoint(fresh, tmp_path)
    with torch.no_grad():
        assert torch.equal(fresh(x), model(x))


def pair(first, second, names=("a.q_proj", "a.k_proj")):
    weights = (torch.ones(32, 64), torch.full((32, 64), 3.0))
    return {
        f"{name}.weight": fb.quantize(weight, scheme) if scheme else weight
        for name, weight, scheme in zip(names, weights, (first, second), strict=True)
    }


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        (pair("nvfp4", "nvfp4"), "one weight_global_scale"),
        (pair("nvfp4", "nvfp4", ("experts.3.w1", "experts.3.w3")), "one weight_global_scale"),
        (pair("int4:32:zp", "int4:32"), "give them one scheme"),
        (pair("e4m3:row", None, ("experts.0.w2", "experts.1.w2")), "give them one scheme"),
    ],
)
def test_what_vllm_would_misread_is_never_written(tensors, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        fb.nn.write_checkpoint(tensors, tmp_path, LAYOUT)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("tensors", "note"),
    [
        (pair("int4:32", "int8:32"), "unless they have one scheme"),
        (pair("int4:32", None), "all or none"),
        (pair("e4m3:32", "e4m3:32"), "no kernel for e4m3:32"),
        (pair("int8", "int8"), "no kernel for int8"),
        (pair("int4:32:zp", "int4:32:zp", ("experts.0.w2", "experts.1.w2")), "transformers fails"),
        (pair("int4:32", "int4:32"), None),
        (pair("nvfp4", "nvfp4", ("a.encoder_attn.q_proj", "a.encoder_attn.k_proj")), None),
    ],
)
def test_what_another_reader_refuses_is_written_with_a_note(tensors, note, tmp_path):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        fb.nn.write_checkpoint(tensors, tmp_path, LAYOUT)
    assert [note in str(each.message) for each in caught] == [True] * bool(note)
    assert list(fb.nn.read_checkpoint(tmp_path)) == sorted(tensors)


def test_a_change_of_layout_refuses_a_layer_of_another_kind(tmp_path):
    model = tiny("gpt2")
    fb.nn.convert(model, "int8", skip="lm_head")
    fb.nn.write_checkpoint(model, tmp_path / "a")
    with pytest.raises(ValueError, match=r"\(inputs, outputs\)"):
        fb.nn.write_checkpoint(fb.nn.read_checkpoint(tmp_path / "a"), tmp_path / "b", LAYOUT)


KV_SCHEME = {"num_bits": 8, "type": "float", "strategy": "tensor", "symmetric": True}
ATTENTION = {"targets": ["LlamaAttention"], "input_activations": KV_SCHEME, "format": "dense"}


@pytest.fixture(params=["llama", "llava"])
def with_unapplied(request, tmp_path):
    """A checkpoint with scales for its KV cache and one layer's output, and those scales."""
    (llava()[0] if request.param == "llava" else tiny("llama")).save_pretrained(tmp_path / "floats")
    folder, options = tmp_path / "in", ["--weights", "down_proj=e4m3:32x32", "--layout", LAYOUT]
    options += ["--activations", "e4m3:32"]
    assert not _cli.main(["quantize", str(tmp_path / "floats"), str(folder), *options])
    entries, config = (
        load_file(folder / "model.safetensors"),
        json.loads((folder / "config.json").read_text()),
    )
    (layer,) = (
        name.removesuffix(".mlp.down_proj.weight")
        for name in entries
        if name.endswith("down_proj.weight")
    )
    scales = {"self_attn.k_scale": 0.1, "self_attn.v_scale": 0.2, "mlp.down_proj.output_scale": 0.3}
    scales = {name: torch.tensor([value]) for name, value in scales.items()}
    save_file(
        entries | {f"{layer}.{k}": v for k, v in scales.items()}, folder / "model.safetensors"
    )
    quantization = config["quantization_config"]
    quantization["kv_cache_scheme"] = KV_SCHEME
    quantization["config_groups"]["group_0"]["output_activations"] = KV_SCHEME
    quantization["config_groups"]["attention"] = ATTENTION
    (folder / "config.json").write_text(json.dumps(config))
    return folder, scales


def assert_keeps_unapplied(tensors, scales, folder):
    fb.nn.write_checkpoint(tensors, folder, LAYOUT)
    quantization, entries = quantization_of(folder), load_file(folder / "model.safetensors")
    layers, attention = quantization["config_groups"].values()
    assert quantization["kv_cache_scheme"] == layers["output_activations"] == KV_SCHEME
    assert attention == ATTENTION
    (layer,) = (
        k.removesuffix(".mlp.down_proj.weight") for k in entries if k.endswith("down_proj.weight")
    )
    assert all(entries[f"{layer}.{name}"].equal(scale) for name, scale in scales.items())
    assert not any("unapplied" in name for name in entries)


def test_kv_and_output_schemes_survive_rewriting(with_unapplied, tmp_path):
    folder, scales = with_unapplied
    ours = tmp_path / "ours.safetensors"
    assert not _cli.main(["quantize", str(folder), str(ours), "--layout", "fewbits"])
    for number, tensors in enumerate((fb.nn.read_checkpoint(folder), fb.load(ours))):
        assert_keeps_unapplied(tensors, scales, tmp_path / str(number))
    with pytest.raises(ValueError, match="use the layout 'compressed-tensors'"):
        fb.nn.write_checkpoint(fb.nn.read_checkpoint(folder), tmp_path / "fp8", "fp8")


def test_kv_and_output_schemes_survive_a_model(with_unapplied, tmp_path):
    folder, scales = with_unapplied
    model = fb.nn.from_pretrained(folder)
    assert_keeps_unapplied(model.half().float(), scales, tmp_path / "a")
    fresh = type(model)(model.config)
    fb.nn.load_checkpoint(fresh, tmp_path / "a")
    assert_keeps_unapplied(torch.compile(fresh, backend="eager"), scales, tmp_path / "b")
    fresh.save_pretrained(tmp_path / "saved")
    loaded = type(model).from_pretrained(tmp_path / "saved")
    assert_keeps_unapplied(loaded, scales, tmp_path / "c")


@pytest.mark.parametrize("scheme", ["int8:row:zp", "int8:64:zp"])
def test_one_8_bit_zero_point_for_each_row(scheme, tmp_path):
    model = tiny("llama", intermediate_size=64)
    fb.nn.convert(model, scheme, skip="lm_head")
    fb.nn.write_checkpoint(model, tmp_path, "compressed-tensors")
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    torch.testing.assert_close(logits(theirs), logits(model), rtol=1e-4, atol=1e-4)


def test_partial_fp8_tiles_are_never_left_for_transformers_to_misread(tmp_path):
    def write(size):
        model = tiny("llama", intermediate_size=size)
        fb.nn.convert(model, "e4m3:32x32", "e4m3:32", skip="lm_head")
        fb.nn.write_checkpoint(model, tmp_path / str(size), "fp8")

    with pytest.raises(ValueError, match=r"misread the partial tiles of the shape \[48, 64\]"):
        write(48)
    with pytest.warns(UserWarning, match="partial tiles only in its GPU kernels"):
        write(80)
