"""What the WebGPU tests share: the CPU's kernels are their reference."""

import os

import fewbits as fb
from reference import assert_same, assert_same_bytes

# Each example compiles shaders, which takes a software adapter about a second.
EXAMPLES = int(os.environ.get("FEWBITS_WEBGPU_EXAMPLES", "6"))


def check_against_cpu(x, scheme, dtype=None, **options):
    expected = fb.quantize(x, scheme, **options)
    assert_same_bytes(fb.webgpu.quantize(x, scheme, **options), expected)
    assert_same(fb.webgpu.dequantize(expected, dtype), expected.dequantize(dtype), x)
    options["out_dtype"] = dtype
    simulated = fb.webgpu.fake_quantize(x, scheme, **options)
    assert_same(simulated, fb.fake_quantize(x, scheme, **options), x)
