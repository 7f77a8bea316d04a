"""Other libraries' layouts, against the compressed-tensors package and transformers."""

import json

import compressed_tensors.quantization as ct
import pytest
import torch
import transformers
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from hypothesis import given, settings, strategies as st
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors
from transformers.quantizers.quantizers_utils import should_convert_module

import fewbits as fb
from fewbits import _cli
from fewbits.nn._checkpoints.layouts.compressed_tensors.words import from_words, to_words
from tiny_models import TOKENS, assert_close, decoded, logits, schemes_of, tiny

GROUPS = {"strategy": "group", "group_size": 32}
TILES = {"strategy": "block", "block_structure": [16, 32]}


def integers(bits, **options):
    return {"weights": ct.QuantizationArgs(num_bits=bits, type="int", **options)}


def preset(name):
    found = ct.preset_name_to_scheme(name, ["Linear"])
    return {"weights": found.weights, "input_activations": found.input_activations}


def compressed_by_them(folder, group):
    """Saves a model that the package has quantized, and gives the values that it stands for."""
    model = tiny("llama")
    scheme = ct.QuantizationScheme(targets=["Linear"], **group)
    ct.apply_quantization_config(
        model, ct.QuantizationConfig(config_groups={"all": scheme}, ignore=["lm_head"])
    )
    values, arguments = {}, scheme.weights
    for name, layer in model.model.named_modules(prefix="model"):
        if not hasattr(layer, "weight_scale"):
            continue
        rows, columns = layer.weight_scale.shape if layer.weight_scale.dim() == 2 else (1, 1)
        blocks = layer.weight.detach().unflatten(1, (columns, -1)).unflatten(0, (rows, -1))
        ends = [
            end.view_as(layer.weight_scale) for end in (blocks.amin((1, 3)), blocks.amax((1, 3)))
        ]
        divisor = None
        if hasattr(layer, "weight_global_scale"):
            # As llm-compressor does, layers that vLLM joins get the same one.
            parent = model.get_submodule(name.rpartition(".")[0])
            every = torch.cat(
                [
                    each.weight.detach().flatten()
                    for each in parent.children()
                    if hasattr(each, "weight")
                ]
            )
            divisor = layer.weight_global_scale.data = generate_gparam(*every.aminmax())
        scale, zero_point = calculate_qparams(*ends, arguments, divisor)
        layer.weight_scale.data, layer.weight_zero_point.data = scale, zero_point
        for part, value in (("scale", 0.03), ("zero_point", 0), ("global_scale", 333.3)):
            if hasattr(layer, f"input_{part}"):
                getattr(layer, f"input_{part}").data.fill_(value)
        values[f"{name}.weight"] = ct.fake_quantize(
            layer.weight.detach(), scale, zero_point, arguments, global_scale=divisor
        )
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder, max_shard_size="20KB")
    compressor.update_config(folder)
    return values


def entries_of(folder):
    return {k: v for file in folder.glob("*.safetensors") for k, v in load_file(file).items()}


def assert_same_entries(found, expected):
    assert found.keys() == expected.keys()
    for name, entry in expected.items():
        assert (found[name].dtype, found[name].shape) == (entry.dtype, entry.shape), name
        assert found[name].view(torch.uint8).equal(entry.view(torch.uint8)), name


@pytest.mark.parametrize(
    ("group", "scheme"),
    [
        (integers(4, **GROUPS), "int4:32"),
        (integers(4, symmetric=False, **GROUPS), "int4:32:zp"),
        (integers(3, symmetric=False, strategy="channel"), "int3:row:zp"),
        (integers(8, symmetric=False, strategy="tensor"), "int8:zp"),
        (preset("W8A8"), "int8:row"),
        (preset("FP8"), "e4m3:tensor"),
        (
            preset("FP8_DYNAMIC") | {"weights": ct.QuantizationArgs(type="float", **TILES)},
            "e4m3:16x32",
        ),
        (preset("NVFP4"), "nvfp4"),
        (preset("MXFP4A16"), "mxfp4"),
        (preset("MXFP8"), "mxfp8"),
        ({"weights": ct.QuantizationArgs(type="float", strategy="channel")}, "e4m3:row"),
    ],
)
def test_reads_what_the_package_wrote_and_writes_the_same_bytes(group, scheme, tmp_path):
    values = compressed_by_them(tmp_path / "theirs", group)
    tensors = fb.nn.read_checkpoint(tmp_path / "theirs")
    assert schemes_of(tensors) == dict.fromkeys(values, scheme)
    for name, expected in values.items():
        bound = 2**-21 * (scheme == "nvfp4")
        torch.testing.assert_close(tensors[name].dequantize(), expected, rtol=bound, atol=0)
    model = fb.nn.from_pretrained(tmp_path / "theirs")
    has_inputs = hasattr(model.model.layers[0].mlp.up_proj, "input_quantizer")
    assert has_inputs == bool(group.get("input_activations"))
    for name, source in (("tensors", tensors), ("model", model)):
        fb.nn.write_checkpoint(source, tmp_path / name, "compressed-tensors")
        assert_same_entries(entries_of(tmp_path / name), entries_of(tmp_path / "theirs"))


@pytest.mark.parametrize(
    ("weights", "activations"),
    [
        ({"mlp": "int4:32:zp:bf16", "q_proj": "uint5:row:zp:bf16", "*": "mxfp4:even"}, None),
        ({"mlp": "e4m3:row:bf16", "*": "int8:row:bf16"}, {"self_attn": "int8:row"}),
        ("nvfp4", "nvfp4"),
    ],
)
def test_transformers_reads_what_we_wrote(weights, activations, tmp_path):
    model = tiny("llama", torch.bfloat16)
    fb.nn.convert(model, weights, activations, skip="lm_head")
    if activations:
        fb.nn.calibrate(model, [TOKENS])
    fb.nn.write_checkpoint(model, tmp_path, "compressed-tensors")
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    logits(theirs)  # It decompresses at its first call.
    for name, ours in decoded(model).named_parameters():
        # The package rounds the product of NVFP4's scales to bfloat16.
        bound = 2**-6 * (weights == "nvfp4")
        torch.testing.assert_close(theirs.get_parameter(name), ours, rtol=bound, atol=0)
    assert torch.equal(logits(fb.nn.from_pretrained(tmp_path)), logits(model))


@settings(max_examples=40)
@given(st.integers(1, 8), st.integers(1, 70), st.integers(0, 99))
def test_words_are_the_packages(bits, length, seed):
    generator, half = torch.Generator().manual_seed(seed), 1 << (bits - 1)
    codes = torch.randint(-half, half, (3, length), generator=generator, dtype=torch.int8)
    stream, words = fb.from_codes(codes, f"int{bits}").view(torch.uint8), pack_to_int32(codes, bits)
    assert torch.equal(to_words(stream, length, bits), words)
    assert torch.equal(from_words(words, length, bits), stream)


def test_a_global_divisor_survives_that_its_reciprocal_would_lose(tmp_path):
    fb.nn.write_checkpoint(
        {"a.weight": fb.quantize(torch.ones(2, 16), "nvfp4")}, tmp_path / "a", "compressed-tensors"
    )
    divisors = torch.linspace(1900, 2000, 99)
    lost = divisors[1 / (1 / divisors) != divisors][:1]
    save_file(
        entries_of(tmp_path / "a") | {"a.weight_global_scale": lost},
        tmp_path / "a/model.safetensors",
    )
    layer = torch.nn.ModuleDict({"a": torch.nn.Linear(16, 2, bias=False)})
    fb.nn.load_checkpoint(layer, tmp_path / "a")
    fb.nn.write_checkpoint(layer.bfloat16(), tmp_path / "b", "compressed-tensors")
    assert entries_of(tmp_path / "b")["a.weight_global_scale"].equal(lost)


@pytest.mark.parametrize(
    ("scheme", "inputs"), [("e4m3:32x32", "e4m3:32"), ("e4m3:32x32:e8m0:rceil", "mxfp8:rceil")]
)
def test_block_fp8_against_transformers(scheme, inputs, tmp_path):
    model = tiny("llama")
    fb.nn.convert(model, scheme, skip="lm_head")
    with pytest.raises(ValueError, match=f"activations='{inputs}'"):
        fb.nn.write_checkpoint(model, tmp_path, "fp8")
    fb.nn.convert(model, {"*": None}, inputs)
    fb.nn.write_checkpoint(model, tmp_path, "fp8")
    theirs = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path, quantization_config=transformers.FineGrainedFP8Config(dequantize=True)
    )
    for name, ours in decoded(model).named_parameters():
        assert torch.equal(theirs.get_parameter(name), ours)
    assert_close(logits(fb.nn.from_pretrained(tmp_path, activations=False)), logits(theirs))
    fb.nn.write_checkpoint(fb.nn.read_checkpoint(tmp_path), tmp_path / "again", "fp8")
    assert torch.equal(logits(fb.nn.from_pretrained(tmp_path / "again")), logits(model))


def test_block_fp8_names_its_plain_layers_and_keeps_static_inputs(tmp_path):
    model = tiny("llama")
    fb.nn.convert(model, "e4m3:32x32", "e4m3:16", skip=["lm_head", "o_proj"])
    with pytest.raises(ValueError, match="as wide as a tile"):
        fb.nn.write_checkpoint(model, tmp_path, "fp8")
    fb.nn.convert(model, {"*": None}, "e4m3:tensor")
    fb.nn.calibrate(model, [TOKENS])
    place = tmp_path.stat().st_ino
    with pytest.warns(match="vLLM refuses static"):
        fb.nn.write_checkpoint(model, tmp_path, "fp8")
    assert tmp_path.stat().st_ino == place and not list(tmp_path.glob(".*"))
    config = json.loads((tmp_path / "config.json").read_text())["quantization_config"]
    assert config["activation_scheme"] == "static"
    for loader in (model, model.model):
        for name, layer in loader.named_modules():
            if isinstance(layer, torch.nn.Linear):
                is_packed = isinstance(layer.weight, fb.QuantizedTensor)
                assert should_convert_module(name, config["modules_to_not_convert"]) == is_packed
    assert torch.equal(logits(fb.nn.from_pretrained(tmp_path)), logits(model))


def write_by_hand(folder, entries, config):
    save_file(entries, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps({"quantization_config": config}))


def test_block_fp8_takes_its_tile_from_the_config(tmp_path):
    codes = torch.randn(130, 200).to(torch.float8_e4m3fn)
    scales = torch.tensor([[126, 127], [128, 129]], dtype=torch.uint8)
    config = {"quant_method": "fp8", "weight_block_size": [128, 128], "scale_fmt": "ue8m0"}
    write_by_hand(tmp_path, {"a.weight": codes, "a.weight_scale_inv": scales}, config)
    spread = torch.kron(2.0 ** (scales.float() - 127), torch.ones(128, 128))[:130, :200]
    assert torch.equal(fb.nn.read_checkpoint(tmp_path)["a.weight"], codes.float() * spread)


@pytest.mark.parametrize(
    ("weight_scale", "input_scale"),
    [("weight_scale_inv", "activation_scale"), ("weight_scale", "input_scale")],
)
def test_fp8_by_tensor_under_both_namings(weight_scale, input_scale, tmp_path):
    codes, x = torch.randn(8, 16).to(torch.float8_e4m3fn), torch.randn(2, 16)
    entries = {"weight": codes, weight_scale: torch.tensor(0.3), input_scale: torch.tensor([0.25])}
    config = {"quant_method": "fp8", "activation_scheme": "static"}
    write_by_hand(tmp_path, {f"0.{k}": v for k, v in entries.items()}, config)
    fb.nn.load_checkpoint(model := torch.nn.Sequential(torch.nn.Linear(16, 8, False)), tmp_path)
    rounded = (x / 0.25).to(torch.float8_e4m3fn).float() * 0.25
    assert_close(model(x), rounded @ (codes.float() * 0.3).T)


def test_mxfp4_experts_against_transformers(tmp_path):
    model = tiny("gpt_oss", torch.bfloat16)
    fb.nn.convert(model, {"experts": "mxfp4"})
    fb.nn.write_checkpoint(model, tmp_path, "mxfp4")
    entries, name = entries_of(tmp_path), "model.layers.0.mlp.experts.gate_up_proj"
    assert entries[f"{name}_blocks"].shape == (3, 192, 2, 16)
    theirs = convert_moe_packed_tensors(entries[f"{name}_blocks"], entries[f"{name}_scales"])
    assert torch.equal(theirs, model.get_parameter(name).dequantize())
    assert torch.equal(logits(fb.nn.from_pretrained(tmp_path)), logits(model))


@pytest.mark.parametrize(
    ("scheme", "to"),
    [
        ("nvfp4", "compressed-tensors"),
        *(
            (x, "fewbits")
            for x in (
                "int8",
                "q4_k",
                "int4:8:int5:mse:32:e4m3:global",
                "int4:16:signed:global:had16",
            )
        ),
    ],
)
def test_experts_that_are_stored_apart_are_stacked_with_no_change(scheme, to, tmp_path):
    tiny("mixtral").save_pretrained(tmp_path / "floats")
    folders = [str(tmp_path / name) for name in ("floats", "packed")]
    assert _cli.main(["quantize", *folders, "--weights", scheme, "--layout", to]) == 0
    stored = fb.nn.read_checkpoint(folders[1])[
        "model.layers.0.block_sparse_moe.experts.2.w2.weight"
    ]
    load = transformers.AutoModelForCausalLM if to == "fewbits" else fb.nn
    model = load.from_pretrained(folders[1])
    assert torch.equal(model.model.layers[0].mlp.experts.down_proj[2], stored)
    assert_close(logits(model), logits(decoded(model)))


def changed_config(**changes):
    weights = {"num_bits": 4, "type": "int", **GROUPS} | changes.pop("weights", {})
    groups = {"all": {"targets": ["re:a"], "weights": weights}}
    return {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "config_groups": groups,
    } | changes


@pytest.mark.parametrize(
    ("config", "entries", "named"),
    [
        ({"quant_method": "awq"}, {}, "'awq'"),
        ({"quant_method": "fp8", "expert_dtype": "fp4"}, {}, "expert_dtype is 'fp4'"),
        ({"quant_method": "fp8"}, {}, "weight_block_size"),
        ({"quant_method": "fewbits", "version": 2}, {}, "upgrade"),
        (changed_config(format="marlin-24"), {}, "'marlin-24'"),
        (changed_config(format="float-quantized"), {}, "does not hold int4:32"),
        (changed_config(sparsity_config={"format": "sparse-24"}), {}, "sparsity_config"),
        (changed_config(transform_config={"config_groups": {}}), {}, "transform_config"),
        (changed_config(weights={"actorder": "group"}), {}, "actorder is 'group'"),
        (changed_config(weights={"group_size": 16}), {}, "'a.weight_scale' is float32"),
        (
            changed_config(weights={"symmetric": False}),
            {},
            "lacks the tensor 'a.weight_zero_point'",
        ),
        (changed_config(), {"a.weight_shape": torch.tensor([2, 10**12])}, "'a.weight_packed'"),
        (changed_config(), {"a.weight_zero_point": torch.ones(2, 2).char()}, "not all zeros"),
        (changed_config(), {"a.weight_zero_point": torch.zeros(1, 2).int()}, "not all zeros"),
        (changed_config(), {"a.weight_global_scale": torch.ones(1)}, "has no use"),
        (changed_config(), {"a.input_scale": torch.ones(1)}, "has no use"),
        (changed_config(), {"a.weight": torch.ones(2, 64)}, "holds 'a.weight'"),
        (changed_config(), {"b.weight": torch.ones(2, 64).char()}, "has no scale"),
        (changed_config(weights={"symmetric": "false"}), {}, "true or false"),
        (changed_config(weights={"group_size": 48}), {}, "does not divide"),
        (changed_config(ignore=["re:.*a"]), {}, "ignores"),
        (changed_config(ignore=["re:a{99999999999}"]), {}, "too large"),
        (changed_config(ignore=["re:a{0,99999999999999999999}"]), {}, "no regular expression"),
        (changed_config(ignore=["re:" + "(" * 5000 + ")" * 5000]), {}, "no regular expression"),
        (changed_config(ignore=["re:" + "(" * 40 + "ab" + ")+" * 40]), {}, "too large"),
        (changed_config(), {"a.weight_g_idx": torch.zeros(1)}, "weight_g_idx"),
        (None, {"a.weight_scale_2": torch.zeros(1)}, "ModelOpt"),
        (None, {}, "no quantization_config describes"),
    ],
)
def test_an_unknown_layout_is_refused_by_name(config, entries, named, tmp_path):
    usual = {
        "a.weight_packed": torch.zeros(2, 8, dtype=torch.int32),
        "a.weight_scale": torch.ones(2, 2),
        "a.weight_shape": torch.tensor([2, 64]),
    }
    write_by_hand(tmp_path, usual | entries, config)
    with pytest.raises(ValueError, match=named):
        fb.nn.read_checkpoint(tmp_path)


def test_what_changes_no_value_is_read(tmp_path):
    codes = torch.arange(128).view(2, 64).remainder(16).sub(8).char()
    entries = {
        "a.weight": codes,
        "a.weight_scale": torch.ones(2, 2),
        "a.weight_zero_point": torch.zeros(2, 2).char(),
    }
    config = changed_config(
        format="naive-quantized", sparsity_config={"format": "dense"}, weights={"type": "INT"}
    )
    write_by_hand(tmp_path, entries, config)
    assert torch.equal(fb.nn.read_checkpoint(tmp_path)["a.weight"].dequantize(), codes.float())
    write_by_hand(tmp_path, entries | {"a.weight": codes + 1}, config)
    with pytest.raises(ValueError, match="do not fit the 4 bits"):
        fb.nn.read_checkpoint(tmp_path)["a.weight"]


@settings(max_examples=40)
@given(st.data())
def test_any_config_is_read_or_refused(tmp_path_factory, data):
    folder = tmp_path_factory.mktemp("config")
    fb.nn.write_checkpoint(
        {"a.weight": fb.quantize(torch.ones(2, 32), "int4:32")}, folder, "compressed-tensors"
    )
    config = json.loads((folder / "config.json").read_text())
    group = config["quantization_config"]["config_groups"]["group_0"]
    part = data.draw(
        st.sampled_from([config, config["quantization_config"], group, group["weights"]])
    )
    junk = st.sampled_from([None, 0, -1, True, 1.5, "x", ["re:("], [1], {"a": 1}, [[]], 10**30])
    part[data.draw(st.sampled_from(sorted(part)))] = data.draw(junk)
    (folder / "config.json").write_text(json.dumps(config))
    try:
        values = fb.nn.read_checkpoint(folder)["a.weight"].dequantize()
    except ValueError as error:
        assert "cannot be read" in str(error)
    else:
        assert values.equal(torch.ones(2, 32))


@pytest.mark.parametrize(
    ("scheme", "to", "message"),
    [
        ("nf4", "compressed-tensors", "as nf4"),
        ("int4:48", "compressed-tensors", "whole blocks"),
        ("int8:row:along0", "compressed-tensors", "along0"),
        ("e4m3:row", "fp8", "in tiles"),
        ("mxfp4", "mxfp4", "experts"),
    ],
)
def test_what_a_layout_cannot_hold_is_refused_and_nothing_is_left(scheme, to, message, tmp_path):
    tensors = {"first": torch.ones(3), "a.weight": fb.quantize(torch.ones(32, 64), scheme)}
    with pytest.raises(ValueError, match=message):
        fb.nn.write_checkpoint(tensors, tmp_path / "out", to, shard_bytes=1)
    assert not list(tmp_path.iterdir())
