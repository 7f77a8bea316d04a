"""What the WebGPU tests share: the CPU's kernels are their reference."""

import os

import torch

import fewbits as fb
from reference import assert_same

# Each example compiles shaders, which takes a software adapter about a second.
EXAMPLES = int(os.environ.get("FEWBITS_WEBGPU_EXAMPLES", "6"))


def sample(shape, seed=0):
    """Normal data whose size varies from place to place."""
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(shape, generator=generator) * torch.randn(shape, generator=generator).exp()


def assert_same_bytes(actual, expected):
    assert (actual._packing, actual.dtype) == (expected._packing, expected.dtype)
    for name, wanted in expected._buffers._asdict().items():
        part = getattr(actual._buffers, name)
        assert (part is None) == (wanted is None), name
        assert part is None or torch.equal(part, wanted), name


def check_against_cpu(x, scheme, dtype=None, **options):
    expected = fb.quantize(x, scheme, **options)
    assert_same_bytes(fb.webgpu.quantize(x, scheme, **options), expected)
    assert_same(fb.webgpu.dequantize(expected, dtype), expected.dequantize(dtype), x)
    options["out_dtype"] = dtype
    simulated = fb.webgpu.fake_quantize(x, scheme, **options)
    assert_same(simulated, fb.fake_quantize(x, scheme, **options), x)
