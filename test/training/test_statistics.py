"""`statistics`, against counts that are made in float64 from `fake_quantize`."""

import copy
import json
import math
import pickle

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import fewbits as fb
from tiny_models import TOKENS, logits, tiny
from training.passes import passes

# The rule of these scales clips, and four bits flush.
MX = {"weights": "mxfp4", "activations": "mxfp8", "gradients": "mxfp4"}
BACKENDS = [None, pytest.param("aot_eager", marks=pytest.mark.slow)]


@pytest.fixture(autouse=True)
def fresh():
    torch.compiler.reset()
    torch.manual_seed(0)


def expected(x, scheme, **options):
    x = x.detach().float().contiguous().requires_grad_()
    y = fb.fake_quantize(x, scheme, clip_grad=True, **options)
    (kept,) = torch.autograd.grad(y.sum(), x)
    x, y = x.detach().double(), y.detach().double()
    numbers = {
        "elements": x.numel(),
        "clipped": (kept == 0).double().mean().item(),
        "flushed": ((y == 0) & (x != 0)).double().mean().item(),
        "snr": 10 * math.log10(x.square().sum() / (y - x).square().sum()),
    }
    return pytest.approx(numbers, rel=1e-5)


def are_equal(first, second):
    return all(torch.equal(a, b) for a, b in zip(first, second, strict=True))


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("simulate", [False, True])
def test_a_layer_counts_each_of_its_six_operands(simulate, backend, device):
    layer = fb.nn.Linear(64, 96, device=device, simulate=simulate, **MX)
    run = torch.compile(layer, backend=backend, fullgraph=True) if backend else layer
    x, g = torch.randn(32, 64, device=device, requires_grad=True), torch.randn(32, 96).to(device)

    def step():
        y = run(x)
        return y, *torch.autograd.grad(y, (x, layer.weight), g)

    with fb.nn.statistics(run) as seen:
        found = step()
    assert are_equal(found, step())
    operands = {"activations": x, "weights": layer.weight, "gradients": g}
    assert seen.by_quantizer() == {
        name + form: expected(each.t() if form else each, MX[name])
        for name, each in operands.items()
        for form in ("", ".T")
    }
    assert all(each["clipped"] for each in seen.by_quantizer().values())


def test_a_weight_that_is_rounded_again_in_the_same_way_counts_once(device):
    x = torch.randn(16, 32, device=device)
    for options in ({"weights": "e4m3:tensor", "gradients": "e5m2:tensor"}, {"weights": "mxfp4"}):
        layer = fb.nn.Linear(32, 16, device=device, **options)
        with fb.nn.statistics(layer) as seen:
            passes(layer, layer, x)
        assert list(seen.by_quantizer()) == list(options)
        assert seen.by_quantizer()["weights"] == expected(layer.weight, options["weights"])


@pytest.mark.parametrize("scheme", ["int4:32:zp", "q4_k", "nf4", "e2m1:none", "mxfp4:had32"])
def test_any_scheme_is_counted_from_its_codes(scheme, device):
    x = 3 * torch.randn(5, 256, device=device)
    model = nn.Sequential(fb.nn.Quantizer(lambda x: fb.quantize(x, scheme)))
    with fb.nn.statistics(model) as seen:
        model(x)
    if "had" in scheme:
        x, scheme = fb.quantize(x, "f32:had32")._codes.view(torch.float32), "mxfp4"
    assert seen.by_quantizer() == {"0/forward": expected(x, scheme)}


@pytest.mark.parametrize(
    "scheme", ["mxfp8", "e2m1:16x16:e4m3:global", "int3:24", "uint4:row:zp", "int8:axis1", "e5m2"]
)
def test_odd_sizes_narrow_types_and_any_strides_are_counted(scheme, backends):
    wide = 3e-22 * torch.randn(263, 301) * torch.randn(263, 1).exp()
    for x in (wide, (wide * 1e25).t().bfloat16(), (wide * 1e21).half()[:5, ::3]):
        wanted = expected(x, scheme)
        for device in backends():
            model = nn.Sequential(fb.nn.Quantizer(lambda x: fb.quantize(x, scheme)))
            layer = fb.nn.Linear(x.shape[1], 1, device=device, activations=scheme, simulate=True)
            with fb.nn.statistics(model.append(layer.to(x.dtype))) as seen, torch.no_grad():
                for each in model:
                    each(x.to(device))
            assert seen.by_quantizer() == {"0/forward": wanted, "1/activations": wanted}


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_quantizer_counts_in_both_directions(backend, device):
    model = nn.Sequential(
        fb.nn.Quantizer("e2m1", "fixed4.2", clip_grad=True), fb.nn.Quantizer(torch.round)
    )
    run = torch.compile(model, backend=backend, fullgraph=True) if backend else model
    x, g = (4 * torch.randn(2, 7, 9, device=device)).unbind()
    x.requires_grad_()

    def step():
        y = run(x)
        return y, *torch.autograd.grad(y, x, g)

    with fb.nn.statistics(model) as seen:
        found = step()
    assert are_equal(found, step())
    numbers = seen.by_quantizer()
    assert numbers["0/forward"] == expected(x, "e2m1")
    assert numbers["0/backward"] == expected(g * (x.abs() < 7), "fixed4.2")
    assert math.isnan(numbers["1/forward"]["clipped"]) and "unknown" in str(seen)


@pytest.mark.parametrize("simulate", [False, True])
@pytest.mark.parametrize("backend", BACKENDS)
def test_a_calibrated_input_shows_what_its_static_scale_clips(simulate, backend, device):
    model = nn.Sequential(nn.Conv2d(8, 8, 3), nn.Flatten(), nn.Linear(32, 8)).to(device)
    fb.nn.convert(model, "int8:row", "int8:tensor", simulate=simulate)
    x = torch.randn(4, 8, 4, 4, device=device)
    fb.nn.calibrate(model, [x / 2])
    run = torch.compile(model, backend=backend, fullgraph=True) if backend else model
    with fb.nn.statistics(model) as seen:
        found = passes(run, nn.Identity(), x)
    torch.testing.assert_close(found, passes(model, nn.Identity(), x))
    numbers, scale = seen.by_quantizer(), model[0].input_quantizer.static["scale"]
    assert list(numbers) == ["0/activations", "2/activations"]
    assert numbers["0/activations"] == expected(x, "int8:tensor", scale=scale)
    assert numbers["0/activations"]["clipped"] > 0.01


@pytest.mark.parametrize("gradients", [None, "int8:row"])
def test_experts_are_counted_by_weight(gradients, device):
    model = tiny("mixtral").to(device)
    fb.nn.convert(model, "int8:row", "int8:row", gradients=gradients)
    with torch.inference_mode(), fb.nn.statistics(model) as seen:
        found = logits(model)
    assert torch.equal(found, logits(model))
    rows = 2 * TOKENS.numel()
    numbers = seen.by_quantizer()
    assert numbers["model.layers.0.mlp.experts.down_proj/activations"]["elements"] == rows * 96
    assert "model.layers.0.mlp.experts.gate_up_proj/activations" in numbers


@pytest.mark.parametrize("backend", BACKENDS)
def test_the_zeros_that_pad_each_experts_rows_are_not_counted(backend, device):
    experts = tiny("mixtral").model.layers[0].mlp.experts.to(device)
    fb.nn.convert(experts, "e2m1:32", "e2m1:32", gradients="e2m1:32")
    run = torch.compile(experts, backend=backend, fullgraph=True) if backend else experts
    for tokens in (13, 21):
        x = torch.randn(tokens, experts.gate_up_proj.shape[2], device=device, requires_grad=True)
        chosen = torch.rand(tokens, len(experts.gate_up_proj), device=device).topk(2)
        with fb.nn.statistics(experts) as seen:
            run(x, chosen.indices, chosen.values).sum().backward()
        numbers = seen.by_quantizer()
        assert numbers["gate_up_proj/activations"] == expected(x.repeat(2, 1), "e2m1:32")
        assert numbers["gate_up_proj/weights"] == expected(experts.gate_up_proj, "e2m1:32")
        for name in ("gate_up_proj/activations.T", "down_proj/gradients", "down_proj/gradients.T"):
            assert numbers[name]["elements"] == 2 * x.numel()


def test_a_plot_tells_a_perfect_step_from_one_with_nan():
    model = nn.Sequential(fb.nn.Quantizer("e2m1"), fb.nn.Quantizer("e2m1"))
    with fb.nn.statistics(model) as seen:
        for value in (1.0, math.nan, 1.1):
            model[value == 1.1](torch.full((4,), value))
            seen.step()
    assert seen.plot().axes[0].images[1].get_array().tolist() == [[1, 0, None], [None] * 3]


def test_steps_end_with_the_optimizer_and_are_logged_and_plotted():
    model = nn.Sequential(nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 32))
    fb.nn.convert(model, **MX)
    optimizer = fb.optim.Quantized(torch.optim.AdamW(model.parameters()), state="e4m3:128")
    batches = torch.randn(3, 2, 16, 32)
    with fb.nn.statistics(model) as seen:
        assert str(seen) == "No quantizer has run." and seen.scalars() == {}
        for parts in batches:
            for part in parts:
                model(part).sum().backward()
            optimizer.step()
            model[0].fast_accum = True
        copies = copy.deepcopy(model), pickle.loads(pickle.dumps(model))
        for each in copies:
            each(batches[0, 0])
    model(batches[0, 0])
    assert seen.steps == 3
    assert seen.by_quantizer(1)["0/activations"] == expected(batches[1], "mxfp8")
    assert seen.by_quantizer()["0/activations"] == expected(batches, "mxfp8")
    scalars = json.loads(json.dumps(seen.scalars(-1)))
    assert scalars["2/weights.T/snr"] == seen.by_quantizer(2)["2/weights.T"]["snr"]
    image = seen.plot("flushed").axes[0].images[0].get_array()
    assert image.shape == (2, 3) and image[1, 2] == scalars["2/activations/flushed"]
    assert len(str(seen).splitlines()) == 1 + len(seen.by_quantizer())


def test_a_checkpoint_may_recompute_after_the_context():
    layer, x = fb.nn.Linear(32, 32, **MX), torch.randn(16, 32, requires_grad=True)
    with fb.nn.statistics(layer) as seen:
        y = checkpoint(layer, x, use_reentrant=False)
    y.sum().backward()
    assert list(seen.by_quantizer()) == ["activations", "activations.T", "weights"]


def test_nothing_waits_for_the_gpu(cuda):
    model = nn.Sequential(fb.nn.Linear(64, 64, **MX), fb.nn.Quantizer("e4m3", "e5m2")).to(cuda)
    inputs = [torch.randn(rows, 64, device=cuda) for rows in (32, 5)]
    with fb.nn.statistics(model) as seen:
        for mode in ("default", "error"):
            torch.cuda.set_sync_debug_mode(mode)
            try:
                for x in inputs:
                    passes(model, model, x)
                seen.step()
            finally:
                torch.cuda.set_sync_debug_mode("default")
    assert seen.by_quantizer(1)["0/activations"]["elements"] == 37 * 64


def test_each_call_is_counted_under_inductors_cuda_graphs(cuda):
    model = nn.Sequential(fb.nn.Linear(64, 64, **MX), nn.GELU(), fb.nn.Quantizer("e4m3")).to(cuda)
    run = torch.compile(model, mode="reduce-overhead", fullgraph=True)
    batches = torch.randn(4, 32, 64, device=cuda)
    with fb.nn.statistics(model) as seen:
        for x in batches:
            passes(run, model, x)
            seen.step()
    for step, x in enumerate(batches):
        numbers = seen.by_quantizer(step)
        assert numbers["0/activations"] == expected(x, "mxfp8")
        assert numbers["0/gradients"]["elements"] == numbers["2/forward"]["elements"] == x.numel()


def test_refusals():
    model = nn.Sequential(fb.nn.Quantizer("e4m3"))
    with pytest.raises(ValueError, match="no training layer"), fb.nn.statistics(nn.Linear(2, 2)):
        pass
    with pytest.raises(TypeError, match="must be a Module"), fb.nn.statistics([model]):
        pass
    with fb.nn.statistics(model) as seen:
        with pytest.raises(ValueError, match="another statistics"), fb.nn.statistics(model):
            pass
        with pytest.raises(ValueError, match="nothing has been counted"):
            seen.plot()
        model(torch.ones(3))
    with pytest.raises(ValueError, match="scalars: step"):
        seen.scalars(1)
    with pytest.raises(ValueError, match="plot: metric"):
        seen.plot("error")
    assert model[0].meter is None
