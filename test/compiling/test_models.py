"""Whole models give their eager results under the back end, with Inductor behind it."""

import pytest
import torch
import transformers

import fewbits as fb
from architectures import ARCHITECTURES, build, output
from tiny_models import TOKENS, assert_close, tiny

QUICK = ("llama",)


def check(name, device, weights, activations, is_static):
    model = build(name).to(device)
    fb.nn.convert(model, weights, activations)
    if is_static:
        fb.nn.calibrate(model, [ARCHITECTURES[name].inputs])
    expected = output(model, name, device)
    fast = torch.compile(model, backend="fewbits", fullgraph=True)
    # BiT standardizes its filters at each call, so it convolves with floats.
    line = "a whole weight is decoded" if name == "bit" else "  fused: "
    assert line in fb.explain(output, fast, name, device)
    for _ in range(2):
        assert_close(output(fast, name, device), expected)


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=() if x in QUICK else pytest.mark.slow) for x in ARCHITECTURES]
)
def test_calibrated_models(name, device):
    check(name, device, "int8:row", "uint4:zp", is_static=True)


@pytest.mark.slow
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_packed_weights(name, graphs, device):
    check(name, device, "nvfp4", None, is_static=False)


@pytest.mark.slow
def test_generate_takes_the_back_end_in_a_compile_config(device):
    model, tokens = tiny("llama").to(device), TOKENS.to(device)
    fb.nn.convert(model, "int4:32", "int4:row")
    config = transformers.CompileConfig(backend="fewbits", fullgraph=True)
    # transformers compiles on a CPU only under this flag.
    config._compile_all_devices = True
    eager = {"max_new_tokens": 6, "do_sample": False}
    options = {**eager, "cache_implementation": "static", "compile_config": config}
    assert "8 products in 5 calls" in fb.explain(model.generate, tokens, **options)
    for _ in range(2):
        assert torch.equal(model.generate(tokens, **options), model.generate(tokens, **eager))
