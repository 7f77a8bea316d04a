"""Converted models in onnxruntime, against the same models in fewbits."""

import copy
import subprocess
import sys

import pytest
import torch
import transformers
from torch import nn
from torch.testing import assert_close

import fewbits as fb
from tiny_models import TOKENS, tiny

FREE = torch.export.Dim.DYNAMIC
# Without this, onnxruntime's integer kernels add roundings of their own.
EXACT = [("session.disable_quant_qdq", "1")]


def decibels(found, expected):
    signal = expected.detach().double()
    return float(10 * torch.log10(signal.square().sum() / (found - signal).square().sum()))


def mlp(*arguments, **options):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(80, 48), nn.ReLU(), nn.Linear(48, 8))
    fb.nn.convert(model, *arguments, **options)
    return model


class Logits(nn.Module):
    def __init__(self, model, **options):
        super().__init__()
        self.model, self.options = model, options

    def forward(self, x):
        return self.model(x, **self.options).logits


def test_an_int8_resnet(export):
    sizes = {"embedding_size": 16, "hidden_sizes": [32, 64], "depths": [1, 1], "num_labels": 10}
    model = Logits(transformers.ResNetForImageClassification(transformers.ResNetConfig(**sizes)))
    layers = len(fb.nn.convert(model.eval(), "int8:row", "int8").converted)
    images = torch.randn(5, 3, 32, 32)
    fb.nn.calibrate(model, [images])
    exported = export(model, images)
    codes = [name for name in exported.tensors if name.endswith(".codes")]
    assert [*map(exported.type_of, codes)] == ["INT8"] * layers
    assert exported.operators["QuantizeLinear"] > 0 == exported.operators["ReduceMax"]
    for options in ({}, {"optimized": True}, {"optimized": True, "settings": EXACT}):
        assert decibels(exported.run(images, **options)[0], model(images)) > 30


def test_a_4_bit_distilbert(export):
    sizes = {"vocab_size": 96, "dim": 64, "hidden_dim": 96, "n_layers": 1, "n_heads": 2}
    model = Logits(transformers.DistilBertForMaskedLM(transformers.DistilBertConfig(**sizes)))
    summary = fb.nn.convert(model.eval(), "uint4:32:zp")
    exported = export(model, TOKENS, dynamic_shapes=({0: FREE, 1: FREE},))
    assert exported.nbytes < 1.05 * summary.bytes_after
    tokens = torch.randint(96, (3, 7))
    assert decibels(exported.run(tokens)[0], model(tokens)) > 100
    assert decibels(exported.run(tokens, optimized=True, settings=EXACT)[0], model(tokens)) > 100
    assert decibels(exported.run(tokens, optimized=True)[0], model(tokens)) > 30


def test_a_simulated_model_is_stored_packed_and_stays_as_it_was(export):
    model, x = mlp("int4:32", "int8", simulate=True), torch.randn(2, 5, 80)
    fb.nn.calibrate(model, [x])
    weight, state, expected = model[0].weight, copy.deepcopy(model.state_dict()), model(x)
    exported = export(model, x)
    assert exported.type_of("0.weight.codes") == "INT4" and "0.weight" not in exported.tensors
    assert exported.operators["QuantizeLinear"] == 2 and exported.opset == 21
    for optimized in (False, True):
        assert_close(exported.run(x, optimized=optimized)[0], expected)
    assert model[0].weight is weight and torch.equal(model(x), expected)
    assert_close(model.state_dict(), state, rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize("scheme", ["int16", "int4", "e4m3:tensor"])
def test_the_runtimes_rewrites_keep_other_widths_right(scheme, export):
    model = nn.Sequential(nn.Conv2d(8, 8, 3), nn.ReLU(), nn.Conv2d(8, 4, 1))
    x = torch.randn(2, 8, 6, 6)
    fb.nn.convert(model, scheme, scheme)
    fb.nn.calibrate(model, [x])
    assert decibels(export(model, x).run(x, optimized=True)[0], model(x)) > 80


@pytest.mark.slow
@pytest.mark.parametrize("simulate", [False, True])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_16_bit_models(dtype, simulate, export):
    layer, x = nn.Linear(80, 48).to(dtype), torch.randn(4, 80)
    fb.nn.convert(layer, "int4:32", "int8:row", simulate=simulate)

    class Model(nn.Sequential):
        def forward(self, x):
            return self[0](x.to(dtype)).float()

    exported = export(model := Model(layer), x)
    run = exported.run_reference if simulate and dtype is torch.bfloat16 else exported.run
    step = torch.finfo(dtype).eps
    assert_close(run(x)[0], model(x), rtol=step, atol=step)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "scheme", "simulate"),
    [("llama", "int4:32", False), ("llama", "nvfp4", True), ("gpt2", "int8:row", False)],
)
def test_language_models_store_each_weight_once(name, scheme, simulate, export):
    model = Logits(tiny(name), use_cache=False)
    packed_bytes = fb.nn.convert(copy.deepcopy(model), scheme).bytes_after
    fb.nn.convert(model, scheme, simulate=simulate)
    exported = export(model, TOKENS)
    assert exported.nbytes < 1.2 * packed_bytes
    run = exported.run_reference if scheme == "nvfp4" else exported.run
    assert decibels(run(TOKENS)[0], model(TOKENS)) > 100


@pytest.mark.slow
@pytest.mark.parametrize(("weights", "activations"), [("int8:row", None), (None, "int16:row")])
def test_torchs_transformer_layer(weights, activations, export):
    model = nn.TransformerEncoderLayer(32, 2, 48, batch_first=True).eval()
    fb.nn.convert(model, weights, activations)
    x = torch.randn(2, 5, 32)
    assert decibels(export(model, x).run(x)[0], model(x)) > 80


@pytest.mark.slow
def test_a_forward_without_gradients_is_packed_too(export):
    class Model(nn.Sequential):
        forward = torch.no_grad()(nn.Sequential.forward)

    model, x = Model(mlp("int4:16", simulate=True), nn.Linear(8, 8)), torch.randn(3, 80)
    fb.nn.convert(model[1], "int8:row")
    exported = export(model, x)
    assert [*map(exported.type_of, ["0.0.weight.codes", "1.weight.codes"])] == ["INT4", "INT8"]
    assert_close(exported.run(x)[0], model(x))


@pytest.mark.slow
@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_can_be_given_and_used_again(strict, export):
    model, x = mlp("int4:32", "uint8"), torch.randn(3, 80)
    fb.nn.calibrate(model, [x])
    program = torch.export.export(model, (x,), strict=strict)
    assert_close(export(program, optimize=False).run(x)[0], model(x))
    assert torch.equal(program.module()(x), model(x))


@pytest.mark.slow
def test_large_weights_go_to_external_data_as_they_are(export, tmp_path):
    layer, x = nn.Linear(1024, 2048, bias=False), torch.randn(2, 1024)
    fb.nn.convert(layer, "int4:128:f16")
    assert_close(export(layer, x).run(x)[0], layer(x))
    assert (tmp_path / "model.onnx.data").stat().st_size == layer.weight.nbytes


@pytest.mark.slow
def test_a_stated_opset_is_kept_or_refused(export):
    model, x = mlp("int8:row", "int8"), torch.randn(3, 80)
    exported = export(model, x, opset_version=18)
    assert exported.opset == 18
    assert_close(exported.run(x)[0], model(x))
    with pytest.raises(NotImplementedError, match=r"opset_version is 20, but .* int4:32 needs 21"):
        export(mlp("int4:32"), x, opset_version=20)


@pytest.mark.parametrize(
    ("scheme", "options"),
    [
        ("nf4", {"weights": {"2": "nf4"}}),
        ("q4_k", {"weights": {"2": "q4_k"}, "simulate": True}),
        ("hif8", {"weights": "int8", "activations": {"2": "hif8"}}),
    ],
)
def test_a_scheme_that_onnx_lacks_is_named_with_its_layer(scheme, options, export, tmp_path):
    with pytest.raises(NotImplementedError, match=f"in layer '2', ONNX lacks the scheme {scheme}"):
        export(mlp(**options), torch.randn(3, 80))
    assert not any(tmp_path.iterdir())


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("simulate", [False, True])
def test_the_legacy_exporter_says_what_to_change(simulate, export):
    with pytest.raises(NotImplementedError, match="dynamo=True"):
        export(mlp("int8:row", simulate=simulate), torch.randn(3, 80), dynamo=False)


def test_a_float_model_keeps_the_exporters_own_opset(export):
    model, x = nn.Linear(8, 4), torch.randn(3, 8)
    exported = export(model, x)
    assert exported.opset == torch.onnx._constants.ONNX_DEFAULT_OPSET
    assert_close(exported.run(x)[0], model(x))


@pytest.mark.slow
def test_fewbits_may_be_imported_after_the_exporter():
    script = """
import torch, torch.onnx._internal.exporter._compat, fewbits as fb
fb.nn.convert(layer := torch.nn.Linear(32, 8).eval(), "int4:16")
print(*torch.onnx.export(layer, (torch.ones(2, 32),)).model.graph.initializers)"""
    assert "weight.codes" in subprocess.check_output([sys.executable, "-c", script], text=True)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("simulate", [False, True])
@pytest.mark.parametrize("schemes", [("int8:row", "int8"), ("int4:16", None)])
def test_transposed_and_unevenly_padded_layers(schemes, simulate, export):
    class Model(nn.ModuleList):
        def forward(self, x):
            sized, line, *others = self
            return sized(x, output_size=(12, 10)), line(x[:, :, 0]), *(each(x) for each in others)

    model = Model(
        [
            nn.ConvTranspose2d(32, 4, 3, 2, 1),
            nn.ConvTranspose1d(32, 6, 4, 3, 1, 2, bias=False),
            nn.ConvTranspose2d(32, 6, (3, 2), 2, 1, (1, 0), 2, dilation=(1, 2)),
            # onnxruntime lacks an output padding as large as the stride, so we pad the result.
            nn.ConvTranspose2d(32, 6, 2, 1, 0, 0 if simulate else 1, dilation=2),
            nn.Conv2d(32, 4, (2, 4), padding="same"),
            nn.Conv2d(32, 4, 2, padding="same", padding_mode="reflect"),
        ]
    )
    x = torch.randn(3, 32, 6, 5)
    assert len(fb.nn.convert(model, *schemes, simulate=simulate).converted) == 6
    if schemes[1]:
        fb.nn.calibrate(model, [x])
    exported = export(model, x[:2], dynamic_shapes=({0: FREE},))
    assert {exported.type_of(f"{i}.weight.codes") for i in range(6)} == {schemes[0][:4].upper()}
    assert (exported.operators["ConvTranspose"], exported.operators["Conv"]) == (4, 2)
    for options in ({}, {"optimized": True, "settings": EXACT}):
        assert_close(exported.run(x, **options), model(x))
