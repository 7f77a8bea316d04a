import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import architectures
import fewbits as fb
from fewbits.nn._calibration import calibrate as calibration, gptq
from fewbits.nn._layers.products import Window
from tiny_models import TOKENS, assert_close, logits, schemes_of, tiny


def correlated(*shape):
    """With channels on axis 1 that mostly vary together, as real activations do."""
    torch.manual_seed(0)
    mixing = torch.randn(shape[1], shape[1]) * torch.logspace(0, -2, shape[1])[:, None]
    return (torch.randn(shape).movedim(1, -1) @ mixing).movedim(-1, 1)


@pytest.mark.parametrize("scheme", ["int8", "uint8:zp", "e4m3:tensor", "nvfp4"])
def test_static_scales_are_those_of_all_the_batches_together(scheme, device):
    layer, data = nn.Linear(32, 8).to(device), torch.randn(12, 32) + 1
    fb.nn.convert(layer, "int8:row", scheme)
    fb.nn.calibrate(layer, [data / 100])
    labelled = torch.utils.data.TensorDataset(data, torch.zeros(12))
    summary = fb.nn.calibrate(layer, iter(torch.utils.data.DataLoader(labelled, 5)))
    assert summary.activations == {"weight": scheme}
    whole = fb.quantize(data.to(device), scheme)
    given = {"scale": whole.scale, "zero_point": whole.zero_point}
    given = {"global_scale": whole.global_scale} if scheme == "nvfp4" else given
    x = 3 * torch.randn(4, 32, device=device)
    expected = fb.linear(fb.quantize(x, scheme, **given), layer.weight, layer.bias)
    assert torch.equal(layer(x), expected)
    static = layer.input_quantizer.static
    assert layer.bfloat16().input_quantizer.static == static


def test_calibration_leaves_modes_and_statistics_alone():
    model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Dropout().eval())
    fb.nn.convert(model, "int8", "int8")
    fb.nn.calibrate(model, torch.randn(4, 8))
    assert [m.training for m in model] == [True, True, False]
    assert model[1].num_batches_tracked == 0


def test_refusals_change_nothing():
    model, x = nn.Sequential(nn.Linear(8, 8)), torch.randn(4, 8)
    with pytest.raises(ValueError, match="activations="):
        fb.nn.calibrate(model, [x])
    fb.nn.convert(model, "int4", "int8", simulate=True)
    before = model(x)
    for method in ("minmax", "GPTQ"):
        with pytest.raises(ValueError, match="empty"):
            fb.nn.calibrate(model, [], method)
        with pytest.raises(ValueError, match="give 0 an input with NaN"):
            fb.nn.calibrate(model, [x, x / 0], method)
    with pytest.raises(ValueError, match="minmax, gptq"):
        fb.nn.calibrate(model, [x], "awq")
    assert torch.equal(model(x), before)
    fb.nn.convert(model, "int4")
    with pytest.raises(ValueError, match="simulate=True"):
        fb.nn.calibrate(model, [x], "gptq")


def errors(layer, scheme, x):
    """Of the output on unseen inputs: rounded to nearest, and by GPTQ."""
    nearest, compensated = copy.deepcopy(layer), copy.deepcopy(layer)
    fb.nn.convert(nearest, scheme)
    fb.nn.convert(compensated, scheme, simulate=True)
    seen, unseen = x.chunk(2)
    fb.nn.calibrate(compensated, seen.chunk(2), method="gptq")
    assert compensated.weight._packing == nearest.weight._packing
    return [(m(unseen) - layer(unseen)).square().mean() for m in (nearest, compensated)]


@pytest.mark.parametrize(
    "scheme",
    ["int4:32:zp", "int3:row:zpafter", "nvfp4", "mxfp4", "nf4", "e3m2:16x48", "hif8", "int4:mse"],
)
def test_gptq_serves_any_scheme(scheme, device):
    x = correlated(800, 136).to(device)
    nearest, compensated = errors(nn.Linear(136, 24).to(device), scheme, x)
    assert compensated < 0.5 * nearest


def test_gptq_is_the_textbook_procedure():
    x, layer = correlated(400, 136), nn.Linear(136, 16)
    weight, scale = layer.weight.detach().double(), fb.quantize(layer.weight, "int4:row").scale
    moments = x.double().T @ x.double()
    inverse = torch.linalg.inv(moments + 136 / 400 * moments.diag().mean() * torch.eye(136))
    codes = torch.zeros(16, 136)
    for at in moments.diag().argsort(descending=True):
        codes[:, at] = (weight[:, at] / scale[:, 0]).round().clamp(-8, 7)
        error = weight[:, at] - codes[:, at] * scale[:, 0]
        weight -= error[:, None] * inverse[at] / inverse[at, at]
        inverse -= inverse[:, at, None] * inverse[at] / inverse[at, at]
    fb.nn.convert(layer, "int4:row:rceil", simulate=True)
    fb.nn.calibrate(layer, [x], "gptq")
    assert torch.equal(layer.weight.codes().float(), codes)


@pytest.mark.parametrize(
    "layer",
    [
        nn.Conv1d(16, 8, 3, dilation=2, padding="same", padding_mode="circular", bias=False),
        nn.Conv1d(16, 8, 4, padding="same", bias=False),
        nn.Conv2d(16, 8, (3, 2), stride=(2, 1), padding=(1, 0), groups=2, bias=False),
    ],
)
def test_gptq_on_convolutions(layer):
    x = correlated(64, 16, *[7] * len(layer.stride))
    filters = layer.weight.flatten(1).unflatten(0, (layer.groups, -1))
    window = Window(layer.kernel_size, layer.stride, layer.padding, layer.dilation, layer.groups)
    by_rows = (gptq.input_rows(x, window) @ filters.mT).transpose(0, 1).flatten(1)
    zero_padded = [F.conv1d, F.conv2d][len(window.size) - 1](x, layer.weight, **window.steps())
    assert_close(by_rows, zero_padded.movedim(1, -1).flatten(0, -2))
    nearest, compensated = errors(layer, "int4:row", x)
    assert compensated < 0.7 * nearest


@pytest.mark.parametrize("scheme", ["int3:24:zp", "nvfp4", "int3:5x16"])
def test_gptq_searches_for_scales_that_spare_the_loud_inputs(scheme):
    torch.manual_seed(0)
    # No input varies with another, so there is no error to pass on.
    layer, x = nn.Linear(40, 64, bias=False), torch.diag(torch.rand(40) ** 4).repeat(200, 1)
    nn.init.normal_(layer.weight)
    nearest, searched = errors(layer, scheme, x)
    assert searched < 0.8 * nearest


def test_gptq_with_inputs_that_are_all_zero_rounds_to_nearest():
    layer = nn.Linear(16, 4).bfloat16()
    expected = fb.quantize(layer.weight, "int4:8:rceil")
    fb.nn.convert(layer, "int4:8:rceil", simulate=True)
    fb.nn.calibrate(layer, [torch.zeros(3, 16).bfloat16()], "gptq")
    assert torch.equal(layer.weight, expected) and layer.weight.dtype == torch.bfloat16


@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_gptq_on_a_model_in_several_passes(name, monkeypatch):
    monkeypatch.setattr(calibration, "_LEAST_BYTES_A_PASS", 1)
    model, nearest = tiny(name), tiny(name)
    exact, weights = logits(model), {"lm_head": "int8:row", "wpe": "f16", "*": "int3:32"}
    weights.pop("wpe" if name == "llama" else "", None)
    fb.nn.convert(nearest, weights)
    fb.nn.convert(model, weights, simulate=True)
    summary = fb.nn.calibrate(model, [{"input_ids": TOKENS}], "gptq")
    assert "nearest" in summary.left["lm_head"] and summary.bytes_after < summary.bytes_before / 2
    assert schemes_of(model.state_dict()) == schemes_of(nearest.state_dict())
    assert (logits(model) - exact).norm() < 0.6 * (logits(nearest) - exact).norm()


@pytest.mark.parametrize("method", ["minmax", "gptq"])
@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_padding_is_ignored(name, method):
    mask = (torch.arange(20) < 12).long().expand(2, -1)
    padded = {"input_ids": F.pad(TOKENS, (0, 8), value=95), "attention_mask": mask}
    found = []
    for batch in (TOKENS, padded, padded | {"input_ids": F.pad(TOKENS, (0, 8))}):
        model = tiny(name)
        fb.nn.convert(model, "int8:row", "uint8:zp", simulate=True)
        fb.nn.calibrate(model, [batch], method)
        scales = [
            m.input_quantizer.static for m in model.modules() if hasattr(m, "input_quantizer")
        ]
        found.append(([each["scale"] for each in scales], logits(model)))
    assert found[1][0] == found[2][0] and torch.equal(found[1][1], found[2][1])
    assert found[0][0] == pytest.approx(found[1][0], rel=0.02 if method == "gptq" else 1e-5)


@pytest.mark.parametrize("batch_first", [False, True])
def test_the_padding_of_torchs_own_layers_is_ignored(batch_first):
    padding, x, scales = torch.arange(3) >= torch.tensor([[3], [1], [2]]), torch.randn(3, 3, 16), []
    floats = nn.TransformerEncoderLayer(16, 2, 16, batch_first=batch_first, norm_first=True)
    for filler in torch.randn(2, 16) ** 5:
        model, batch = copy.deepcopy(floats), torch.where(padding[..., None], filler, x)
        fb.nn.convert(model, "int8", "int8")
        fb.nn.calibrate(model, [(batch if batch_first else batch.transpose(0, 1), None, padding)])
        scales.append([dict(m.input_quantizer.static) for m in (model.linear1, model.linear2)])
    assert scales[0] == scales[1]


@pytest.mark.parametrize("scheme", ["int8", "uint8:zp", "nvfp4"])
def test_zeros_fix_no_scale(scheme):
    model, x = nn.Sequential(nn.Linear(32, 8)), torch.randn(4, 32)
    fb.nn.convert(model, "int8:row", scheme)
    expected = model(x)
    fb.nn.calibrate(model, [x / 100])
    assert "all zero" in fb.nn.calibrate(model, [0 * x]).left["0"]
    assert torch.equal(model(x), expected)


class TimeFirst(nn.Conv1d):
    def forward(self, x):
        return super().forward(F.pad(3 * x.transpose(1, 2), (2, 0))).transpose(1, 2)


def test_calibration_learns_from_what_is_multiplied():
    layer, x = TimeFirst(16, 8, 3), correlated(128, 16, 16).transpose(1, 2)
    nearest, compensated = errors(layer, "int4:16", x)
    assert compensated < 0.5 * nearest
    fb.nn.convert(layer, "int8:row", "int8")
    fb.nn.calibrate(torch.compile(layer, backend="eager"), [x])
    assert layer.input_quantizer.static["scale"] == fb.quantize(3 * x, "int8").scale


def test_gptq_says_when_every_layer_was_left():
    model = nn.Sequential(nn.Conv2d(32, 32, 3, groups=32))
    fb.nn.convert(model, "int4:32", simulate=True)
    with pytest.raises(ValueError, match="convert left every layer"):
        fb.nn.calibrate(model, [torch.randn(2, 32, 8, 8)], "gptq")


@pytest.mark.parametrize("special", [torch.nan, torch.inf])
@pytest.mark.parametrize("simulate", [False, True])
@pytest.mark.parametrize("scheme", ["int8", "uint8:zp", "e4m3:tensor", "e4m3", "fixed8.4", "nvfp4"])
def test_a_fixed_scale_hides_no_special_value(scheme, simulate, special, device):
    for layer, shape in ((nn.Linear(32, 8), (3, 32)), (nn.Conv2d(32, 8, 2), (3, 32, 2, 2))):
        layer, x = layer.to(device), torch.randn(shape, device=device)
        fb.nn.convert(layer, "int8:row", scheme, simulate=simulate)
        fb.nn.calibrate(layer, [x / 2])
        with torch.no_grad():
            before = layer(x)
            x[1, 5] = special
            after = layer(x)
        assert before.isfinite().all() and not after[1].isfinite().any()
        assert torch.equal(after[::2], before[::2])


@pytest.mark.parametrize("name", ["t5", "bart"])
def test_a_sources_mask_is_not_laid_over_a_target_of_its_length(name):
    found = []
    for length, filler in ((8, 0), (8, 95), (9, 0)):
        source = F.pad(TOKENS[:, :2], (0, length - 2), value=filler)
        mask = (torch.arange(length) < 2).long().expand(2, -1)
        model = architectures.build(name)
        fb.nn.convert(model, activations="int8")
        batch = {"input_ids": source, "attention_mask": mask, "decoder_input_ids": TOKENS[:, :8]}
        names = fb.nn.calibrate(model, [batch]).activations
        found.append([model.get_submodule(each).input_quantizer.static["scale"] for each in names])
    assert found[0] == found[1] == pytest.approx(found[2], rel=1e-5)


def test_a_zero_point_of_0_costs_the_kernels_nothing_and_changes_no_bit(device):
    layer = torch.nn.Conv2d(8, 8, 3, padding=1).to(device)
    x = torch.randn(2, 8, 5, 5, device=device)
    fb.nn.convert(layer, "int8:row", "uint8:zp")
    fb.nn.calibrate(layer, [x.relu()])
    static = layer.input_quantizer.static
    assert static["zero_point"] == 0 and layer.input_quantizer.scales_for(x)[1] is None
    codes = fb.quantize(2 * x, "uint8:zp", **static)
    with torch.no_grad():
        assert torch.equal(layer(2 * x), fb.conv2d(codes, layer.weight, layer.bias, padding=1))
