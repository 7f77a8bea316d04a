"""WGSL's floats may be inexact and flush subnormals, which the adapters at hand would not show."""

import re

import pytest
import torch
from hypothesis import given, settings, strategies as st

import fewbits as fb
import strategies
from fewbits._quant.recipe import recipe_of
from fewbits.webgpu import _pruning, _shaders
from reference import ROUNDINGS, assert_same, assert_same_bytes, sample

FLOATS = re.compile(r"\b(f32|f16|vec\d[fh]|\d+\.\d*f?|\d+f)\b")
SLOPPY = """
fn flushed(bits: u32) -> f32 { return bitcast<f32>(select(bits, 0u, (bits & 0x7f800000u) == 0u)); }
fn off_by(x: f32, places: i32) -> f32 {
  let bits = bitcast<u32>(flushed(bitcast<u32>(x)));
  return flushed(select(bitcast<u32>(bitcast<i32>(bits) + places), 0u, bits == 0u));
}
"""


@given(
    strategies.schemes(2, searches=True),
    st.sampled_from(ROUNDINGS),
    st.sampled_from([torch.float32, torch.bfloat16, torch.float16, torch.float64]),
)
@settings(max_examples=25)
def test_only_the_shortcut_uses_floats(scheme, rounding, dtype):
    variant = _shaders.Variant(recipe_of(scheme, rounding), dtype, dtype, span=8)
    passes = ("measure", "measure_global", "choose_global", "search", "fold", "choose")
    source = _shaders.source_of(variant, *passes, "quantize", "dequantize", "fake_quantize")
    declarations = _pruning._declarations(_pruning._COMMENT.sub("", source))
    with_floats = {name for name, text in declarations if FLOATS.search(text)}
    shortcut = _shaders._TEMPLATES.get_template("shortcut.wgsl").render()
    assert with_floats <= dict(_pruning._declarations(shortcut)).keys()
    assert bool(with_floats) == variant.has_shortcut


def make_sloppy(gpu, monkeypatch, direction, *more):
    """The shortcut's reciprocal is then off by 3 ULP, and its product and sum by 1."""
    compile_as_given = gpu.pipeline
    edits = [
        ("1.0f / scale", f"off_by(1.0f / scale, {3 * direction})"),
        (
            "bitcast<f32>(select(0u, x, is_in_reach)) * guesser.reciprocal",
            f"off_by(flushed(select(0u, x, is_in_reach)) * guesser.reciprocal, {direction})",
        ),
        ("quotient + guesser.zero", f"off_by(quotient + guesser.zero, {direction})"),
        *more,
    ]

    def compile_sloppily(source, entry_point):
        for old, new in edits if entry_point.endswith("quantize") else ():
            assert source.count(old) == 1
            source = source.replace(old, new)
        return compile_as_given(source + SLOPPY * entry_point.endswith("quantize"), entry_point)

    monkeypatch.setattr(gpu, "pipeline", compile_sloppily)


def near_ties():
    """Quotients within 24 ULP of every tie, and subnormals, under scales of every size."""
    generator = torch.Generator().manual_seed(0)
    scale = 2 ** (torch.rand(1024, 1, generator=generator) * 270 - 148)
    x = (torch.arange(-260, 260) + 0.5) * scale
    x = x.view(torch.int32) + torch.randint(-24, 25, x.shape, generator=generator).int()
    subnormals = (sample((1024, 8)) * 1e-39).view(torch.int32)
    return torch.cat([x, subnormals], 1).view(torch.float32), scale


@pytest.mark.parametrize("direction", [-1, 1])
@pytest.mark.parametrize("scheme", ["int8:row", "uint8:row:zp"])
def test_the_shortcut_is_exact_on_the_worst_adapter(webgpu, gpu, monkeypatch, scheme, direction):
    make_sloppy(gpu, monkeypatch, direction)
    x, scale = near_ties()
    options = {"scale": scale, "zero_point": torch.arange(1024) % 256 if "zp" in scheme else None}
    assert_same(
        webgpu.fake_quantize(x, scheme, **options), fb.fake_quantize(x, scheme, **options), x
    )
    assert_same_bytes(webgpu.quantize(x, scheme, **options), fb.quantize(x, scheme, **options))


def test_it_would_not_be_without_its_margin(webgpu, gpu, monkeypatch):
    make_sloppy(gpu, monkeypatch, 1, ("DOUBT = 0x1p-20f", "DOUBT = 0x1p-22f"))
    x, scale = near_ties()
    codes = [library.quantize(x, "int8:row", scale=scale).codes() for library in (webgpu, fb)]
    assert not torch.equal(*codes)
