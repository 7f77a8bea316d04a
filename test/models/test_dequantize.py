"""`dequantize` returns a converted model to floats."""

import copy
import json
import pickle
import subprocess
import sys

import pytest
import torch
import transformers
from torch import nn

import fewbits as fb
from tiny_models import TOKENS, assert_close, decoded, logits, tiny

AUTO = transformers.AutoModelForCausalLM


def classes(model):
    return {name: type(module) for name, module in model.named_modules()}


def assert_is_like(model, floats):
    assert classes(model) == classes(floats)
    assert model.state_dict().keys() == floats.state_dict().keys()
    assert dict(model.named_parameters()).keys() == dict(floats.named_parameters()).keys()
    assert all(type(p) is nn.Parameter and p.requires_grad for p in model.parameters())
    assert b"fewbits" not in pickle.dumps(model)


@pytest.mark.parametrize("name", ["llama", "gpt2", "mixtral", "gpt_oss"])
def test_a_packed_model_gets_its_classes_ties_and_values(name):
    model, twin = tiny(name), tiny(name)
    fb.nn.convert(model, "int4:32", "int8")
    fb.nn.calibrate(model, [TOKENS])
    fb.nn.convert(twin, "int4:32")
    assert fb.nn.dequantize(fb.nn.dequantize(model)) is model
    assert_is_like(model, tiny(name))
    assert_close(logits(model), logits(decoded(twin)))
    model(TOKENS, labels=TOKENS).loss.backward()
    assert all(p.grad is not None for p in model.parameters())
    fb.nn.convert(model, "int4:32")
    assert_close(logits(model), logits(twin))


def test_a_simulated_weight_stays_the_parameter_that_it_was():
    model = tiny("mixtral")
    before = list(model.parameters())
    fb.nn.convert(model, "nvfp4", "int8:row", simulate=True)
    model.dequantize()
    assert_is_like(model, tiny("mixtral"))
    assert all(p is old for p, old in zip(model.parameters(), before, strict=True))
    assert torch.equal(logits(model), logits(tiny("mixtral")))


@pytest.mark.parametrize("way", ["convert", "config", "saved", "compressed-tensors"])
@pytest.mark.parametrize("name", ["llama", "mixtral"])
def test_it_saves_as_the_float_model_did(name, way, tmp_path):
    model = tiny(name)
    model.save_pretrained(tmp_path / "floats")
    if way == "config":
        config = fb.nn.FewbitsConfig("int8:row", "int8:row")
        model = AUTO.from_pretrained(tmp_path / "floats", quantization_config=config)
    else:
        fb.nn.convert(model, {"self_attn" if way == "compressed-tensors" else "*": "int8:row"})
    if way == "saved":
        model.save_pretrained(tmp_path / "packed")
        model = AUTO.from_pretrained(tmp_path / "packed")
    elif way == "compressed-tensors":
        fb.nn.write_checkpoint(model, tmp_path / "packed", layout=way)
        model = fb.nn.from_pretrained(tmp_path / "packed")
    assert model.dequantize() is model
    assert_is_like(model, tiny(name))
    model.save_pretrained(tmp_path / "again")
    files = [fb.load(tmp_path / each / "model.safetensors") for each in ("floats", "again")]
    # transformers keeps the names of the file that it has read, and ours has stacked experts.
    assert files[0].keys() == files[1].keys() or (name, way) == ("mixtral", "compressed-tensors")
    assert "quantization_config" not in json.loads((tmp_path / "again/config.json").read_text())
    assert_close(logits(AUTO.from_pretrained(tmp_path / "again")), logits(model))
    with pytest.raises(ValueError, match="first quantize"):
        model.dequantize()


@pytest.mark.slow
def test_it_opens_with_no_fewbits_and_peft_may_be_imported_first(tmp_path):
    model = tiny("llama")
    fb.nn.convert(model, "nf4", "int8:row")
    fb.nn.dequantize(model).save_pretrained(tmp_path)
    torch.save((model, TOKENS, logits(model)), tmp_path / "whole.pt")
    code = """
import sys, peft, torch, transformers
whole, tokens, expected = torch.load("whole.pt", weights_only=False)
for model in whole, transformers.AutoModelForCausalLM.from_pretrained("."):
    torch.testing.assert_close(model(tokens).logits, expected)
assert "fewbits" not in sys.modules
import fewbits as fb
fb.nn.convert(model, "nf4")
peft.get_peft_model(model, peft.LoraConfig(init_lora_weights=False)).merge_and_unload()
"""
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_convolutions_keep_their_memory_format(memory_format):
    floats = nn.Sequential(nn.Conv2d(32, 32, 3), nn.ConvTranspose2d(32, 8, 3))
    model = copy.deepcopy(floats.to(memory_format=memory_format))
    x = torch.randn(2, 32, 6, 6)
    fb.nn.convert(model, "int8:row")
    expected = model(x)
    assert_is_like(fb.nn.dequantize(model), floats)
    assert [p.stride() for p in model.parameters()] == [p.stride() for p in floats.parameters()]
    assert_close(model(x), expected)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("norm", [nn.utils.parametrizations.weight_norm, nn.utils.weight_norm])
@pytest.mark.parametrize("is_loaded", [False, True])
def test_a_weight_norm_comes_back(norm, is_loaded):
    model, fresh, x = norm(nn.Conv1d(32, 8, 3)), norm(nn.Conv1d(32, 8, 3)), torch.randn(2, 32, 6)
    fb.nn.convert(model, "int8:row")
    expected = model(x)
    if is_loaded:
        state, model = model.state_dict(), norm(nn.Conv1d(32, 8, 3))
        fb.nn.load_checkpoint(model, state)
    fresh.load_state_dict(fb.nn.dequantize(model).state_dict())
    assert_close(fresh(x), expected)
    assert_close(model(x), expected)


def test_attention_and_training_layers():
    def build(linear, **options):
        return nn.Sequential(nn.TransformerEncoderLayer(32, 2, 32), linear(32, 32, **options))

    noise = {"gradient_rounding": "stochastic", "random_bits": 4}
    model = build(fb.nn.Linear, weights="e4m3:row", gradients="e5m2:row", **noise)
    fb.nn.convert(model, {"0": "int8:row"})
    fb.nn.dequantize(model)
    assert_is_like(model, build(nn.Linear))


def test_a_transposed_tie_stays():
    first, second = nn.Linear(64, 32), nn.Linear(32, 64)
    second.weight = nn.Parameter(first.weight.detach().t())
    model = nn.Sequential(first, second)
    fb.nn.convert(model, "int8:row")
    fb.nn.dequantize(model)
    assert second.weight.data_ptr() == first.weight.data_ptr()
    assert torch.equal(second.weight, first.weight.t())


@pytest.mark.parametrize("scheme", ["int8:row", "lns8"])
def test_dtypes_and_modes(scheme):
    model = tiny("llama", torch.bfloat16).requires_grad_(False)
    fb.nn.convert(model, scheme)
    values, wide = model.lm_head.weight.dequantize(torch.float64), copy.deepcopy(model)
    with torch.inference_mode():
        fb.nn.dequantize(model)
    assert torch.equal(model.lm_head.weight, values.bfloat16())
    assert not any(p.requires_grad or p.is_inference() for p in model.parameters())
    wide.dequantize(torch.float32)
    assert torch.equal(wide.lm_head.weight, values.float())
    assert logits(wide).dtype == torch.float32


def test_refusals_change_nothing():
    accelerate = pytest.importorskip("accelerate")
    model = nn.Sequential(nn.Linear(32, 32), nn.Linear(32, 32))
    fb.nn.convert(model, "int8:row")
    with pytest.raises(TypeError, match=r"dequantize: model must be a torch\.nn\.Module"):
        fb.nn.dequantize(model[0].weight)
    with pytest.raises((TypeError, ValueError), match="dequantize: dtype"):
        fb.nn.dequantize(model, torch.int8)
    accelerate.cpu_offload(model[1], "cpu")
    with pytest.raises(ValueError, match="'1' of model is offloaded"):
        fb.nn.dequantize(model)
    assert isinstance(model[0].weight, fb.QuantizedTensor)
