"""Whole models, optimizers and checkpoints under schemes with levels or a rotation."""

import copy

import pytest
import torch
import transformers
from torch import nn

import fewbits as fb
from tiny_models import TOKENS, assert_close, decoded, logits, schemes_of, tiny

SCHEMES = ["hif4", "q4_k", "nvfp4:fouroversix", "nvfp4:had16", "int4:8:uint4:32:e4m3:global"]


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("name", ["llama", "gpt2", "gpt_oss"])
def test_a_converted_model_runs_and_reloads(name, scheme, device, tmp_path):
    model = tiny(name).to(device)
    simulated = copy.deepcopy(model)
    assert fb.nn.convert(model, scheme).converted
    fb.nn.convert(simulated, scheme, simulate=True)
    assert_close(logits(model), logits(decoded(model)))
    assert_close(logits(model), logits(simulated))
    model.save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path).to(device)
    assert schemes_of(loaded.state_dict()) == schemes_of(model.state_dict())
    assert torch.equal(logits(loaded), logits(model))


@pytest.mark.parametrize("scheme", ["hif4", "q4_1", "int8:row:had16", "e4m3:tensor:had16"])
def test_inputs_and_filters_follow_the_channels(scheme, device):
    torch.manual_seed(0)
    layer, x = nn.Conv2d(64, 8, 3).to(device), torch.randn(2, 64, 5, 5, device=device)
    expected = layer(x)
    assert fb.nn.convert(layer, scheme, scheme).converted
    assert layer.weight.scheme.along == 1
    summary = fb.nn.calibrate(layer, [x])
    assert "always dynamic" in summary.left["weight"]
    assert (layer(x) - expected).norm() < 0.15 * expected.norm()


def test_a_global_scale_over_levels_can_be_static():
    layer, x = nn.Linear(64, 8), torch.randn(4, 64)
    fb.nn.convert(layer, "hif4", SCHEMES[-1])
    dynamic = layer(x)
    fb.nn.calibrate(layer, [x])
    assert list(layer.input_quantizer.static) == ["global_scale"]
    assert torch.equal(layer(x), dynamic)


@pytest.mark.parametrize(
    "scheme", ["hif4", "q4_k", "q4_0", "int4:32:had32", "uint4:16:uint5:64:f16:zp:had16"]
)
@pytest.mark.parametrize("is_convolution", [False, True])
def test_gptq_beats_rounding_to_nearest(scheme, is_convolution, device):
    torch.manual_seed(0)
    layer = nn.Conv1d(64, 32, 2) if is_convolution else nn.Linear(64, 32)
    mixing = torch.randn(64, 64) * torch.logspace(0, -2, 64)[:, None]
    x = torch.randn(512, 8, 64) @ mixing
    layer, x = layer.to(device), (x.mT if is_convolution else x).to(device)
    expected = layer(x)
    fb.nn.convert(layer, scheme, simulate=True)
    nearest = (layer(x) - expected).norm()
    fb.nn.calibrate(layer, [x], "gptq")
    assert isinstance(layer.weight, fb.QuantizedTensor)
    assert (layer(x) - expected).norm() < 0.7 * nearest


@pytest.mark.parametrize(
    "scheme", ["q4_0", "q4_1", "int4:16:uint6:32:f16", "int4:32:had32", "e4m3:32x32:had32"]
)
@pytest.mark.parametrize("to", ["compressed-tensors", "fp8"])
def test_other_layouts_refuse_what_their_readers_would_misread(scheme, to, tmp_path):
    model = tiny("llama")
    fb.nn.convert(model, {"mlp": scheme})
    with pytest.raises(ValueError, match="it takes"):
        fb.nn.write_checkpoint(model, tmp_path, to)


def test_four_over_six_is_stored_as_ordinary_nvfp4(tmp_path):
    model = tiny("llama")
    fb.nn.convert(model, {"mlp": "nvfp4:fouroversix"})
    fb.nn.write_checkpoint(model, tmp_path, "compressed-tensors")
    assert_close(logits(fb.nn.from_pretrained(tmp_path)), logits(model))


@pytest.mark.parametrize("state", ["hif4", "q8_0", "iq4_xs", "int8:32:had32"])
@pytest.mark.parametrize("size", [1, 1e-5])
def test_packed_adam_state(state, size, device):
    def loss_after(wrap):
        torch.manual_seed(0)
        layer, x = nn.Linear(64, 8).to(device), torch.randn(128, 64, device=device)
        optimizer = wrap(torch.optim.Adam(layer.parameters(), 0.01))
        for _ in range(30):
            optimizer.zero_grad()
            loss = (layer(x) - x[:, :8]).square().mean()
            (size * loss).backward()
            optimizer.step()
        return loss.item()

    packed = loss_after(lambda inner: fb.optim.Quantized(inner, state=state))
    assert packed < 1.5 * loss_after(lambda inner: inner)


@pytest.mark.parametrize("scheme", ["int4:32:uint6", "int4:32:e2m1", "int4:32:uint6:256:uint8"])
def test_scales_that_cannot_be_small_would_wipe_a_layer(scheme):
    layer = nn.Linear(512, 8)
    with pytest.raises(ValueError, match="scales on top, so it would change the weight"):
        fb.nn.convert(layer, scheme)
    with pytest.raises(ValueError, match="too narrow a range for a layer's input"):
        fb.nn.convert(layer, "int8", scheme)
    assert type(layer.weight) is nn.Parameter


def test_state_takes_no_biases():
    with pytest.raises(ValueError, match="use a zero point"):
        fb.optim.Quantized(torch.optim.Adam(nn.Linear(2, 2).parameters()), state="q4_k")


@pytest.mark.parametrize("scheme", ["hif4", "nvfp4:had16", "int8:tensor:had16"])
def test_training_layers_match_their_simulation(scheme, device):
    found = []
    for simulate in (False, True):
        torch.manual_seed(0)
        roles = dict.fromkeys(("weights", "activations", "gradients"), scheme)
        layer = fb.nn.Linear(64, 32, **roles, simulate=simulate, device=device)
        x = torch.randn(48, 64, device=device, requires_grad=True)
        y = layer(x)
        y.backward(torch.randn_like(y))
        found.append((y, x.grad, layer.weight.grad))
    assert_close(*found)


def test_generation(device):
    model = tiny("llama").to(device)
    fb.nn.convert(model, "q4_k:had32", "hif4:had32")
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    assert torch.equal(logits(compiled), logits(model))
    assert model.generate(TOKENS.to(device), max_new_tokens=2).shape[1] == TOKENS.shape[1] + 2
