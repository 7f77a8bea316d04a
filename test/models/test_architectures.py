"""A converted model stays the same model when it is called again, compiled, saved and loaded."""

import copy

import pytest
import torch
import transformers

import fewbits as fb
from architectures import ARCHITECTURES, build, output
from tiny_models import assert_close, decoded

# Four bits move the outputs far more than any tolerance here, so a layer that is missed shows.
WEIGHTS = "nvfp4"
QUICK = ("llama", "mixtral", "resnet", "transformer")
every_architecture = pytest.mark.parametrize(
    "name", [pytest.param(x, marks=() if x in QUICK else pytest.mark.slow) for x in ARCHITECTURES]
)
packed_or_simulated = pytest.mark.parametrize(
    "simulate", [False, True], ids=["packed", "simulated"]
)


@pytest.fixture(autouse=True)
def without_checks_of_values(monkeypatch):
    """transformers' Llava counts its image tokens in a way that torch 2.11 cannot compile."""
    monkeypatch.setenv("TRANSFORMERS_DISABLE_TORCH_CHECK", "1")


def moved(a, b):
    return ((a - b).norm() / b.norm()).item()


def compiled(model, backend="aot_eager"):
    torch.compiler.reset()
    return torch.compile(model, fullgraph=True, backend=backend)


def reloaded(model, name, folder, device):
    """The model after each way of saving, by each way of loading."""
    fb.nn.write_checkpoint(model, folder / "ours", shard_bytes=20_000)
    torch.save(model.state_dict(), folder / "state.pt")
    # Once a Llava has run, it has hooks of transformers' own that cannot be pickled.
    if name != "llava":
        torch.save(model, folder / "whole.pt")
        yield "a pickle", torch.load(folder / "whole.pt", weights_only=False)
    for source in (folder / "ours", torch.load(folder / "state.pt")):
        fresh = ARCHITECTURES[name].build().eval()
        fb.nn.load_checkpoint(fresh, source, device)
        yield f"load_checkpoint of a {type(source).__name__}", fresh.to(device)
    if isinstance(model, transformers.PreTrainedModel):
        model.save_pretrained(folder / "theirs")
        for path in (folder / "ours", folder / "theirs"):
            yield f"our loader on {path.name}", fb.nn.from_pretrained(path, device_map=device)
            yield (
                f"their loader on {path.name}",
                type(model).from_pretrained(path, device_map=device),
            )


@every_architecture
@packed_or_simulated
def test_weights_give_the_same_outputs_at_every_step(name, simulate, tmp_path, device):
    floats = build(name).to(device)
    model, packed = copy.deepcopy(floats), copy.deepcopy(floats)
    fb.nn.convert(packed, WEIGHTS)
    expected = output(decoded(packed), name, device)
    assert moved(output(floats, name, device), expected) > 0.01

    fb.nn.convert(model, WEIGHTS, simulate=simulate)
    keys, first = list(model.state_dict()), output(model, name, device)
    assert keys == list(floats.state_dict())
    assert_close(first, expected)
    assert torch.equal(output(model, name, device), first)
    assert_close(output(compiled(model), name, device), expected)
    assert torch.equal(output(model, name, device), first) and list(model.state_dict()) == keys
    for way, twin in reloaded(model, name, tmp_path, device):
        assert torch.equal(output(twin, name, device), first), way
        is_packed = any(isinstance(p, fb.QuantizedTensor) for p in twin.parameters())
        assert is_packed != simulate, way


@every_architecture
@packed_or_simulated
def test_calibrated_inputs_are_kept_at_every_step(name, simulate, tmp_path, device):
    model = build(name).to(device)
    fb.nn.convert(model, "int8:row", simulate=simulate)
    weights_only = output(model, name, device)
    asked = fb.nn.convert(model, activations="uint4:zp").activations
    summary = fb.nn.calibrate(model, [ARCHITECTURES[name].inputs])
    assert summary.activations == asked and not summary.left
    first = output(model, name, device)
    assert moved(first, weights_only) > 0.01
    for way, twin in reloaded(model, name, tmp_path, device):
        assert torch.equal(output(twin, name, device), first), way


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "simulate"), [("gpt2", False), ("mamba", False), ("mamba", True), ("bit", False)]
)
def test_quantized_inputs_compile_where_a_model_has_products_of_its_own(name, simulate, device):
    model = build(name).to(device)
    fb.nn.convert(model, "int8:row", "int3:row", simulate=simulate)
    assert_close(output(compiled(model), name, device), output(model, name, device))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("llama", {"weights": "int4:16", "activations": "int3:row"}),
        ("llama", {"weights": WEIGHTS, "simulate": True}),
        ("resnet", {"weights": "int8:row", "activations": "uint3:zp"}),
    ],
    ids=str,
)
def test_inductor(name, options, device):
    model = build(name).to(device)
    fb.nn.convert(model, **options)
    if "activations" in options:
        fb.nn.calibrate(model, [ARCHITECTURES[name].inputs])
    expected, fast = output(model, name, device), compiled(model, "inductor")
    for run in (fast, fast, model):
        assert_close(output(run, name, device), expected)
