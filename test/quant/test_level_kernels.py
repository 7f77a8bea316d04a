"""The GPU's kernels for levels and rotations, in the emulator and through NVRTC."""

import contextlib

import pytest
import torch

import emulator
import fewbits as fb
import strategies
from fewbits._quant.native import record_kernels
from fewbits._runtime.compiler import TARGETS, compile_kernel
from reference import assert_same, assert_same_bytes, sample

QUICK = [("hif4", (3, 128)), ("int4:32:had32", (3, 64)), ("q4_1", (3, 37))]
_ALL = [*strategies.NAMED_WITH_LEVELS, *strategies.UNNAMED_WITH_LEVELS]
_ALL += ["nvfp4:had16", "uint4:16:uint4:64:f16:zp:had64", "int8:row:had512"]
SLOW = [
    pytest.param(scheme, shape, marks=pytest.mark.slow)
    for index, scheme in enumerate(_ALL)
    # The first shape has whole blocks, and the second has short ones and padded rows.
    for shape in [(4, 512), (5, 75)]
    if index % 2 == (shape[0] == 5)
]


@pytest.mark.parametrize(("scheme", "shape"), [*QUICK, *SLOW])
def test_emulated_kernels_give_the_bytes_of_the_cpu(scheme, shape):
    x = sample(shape).bfloat16()
    expected = fb.quantize(x, scheme)
    values = expected.dequantize()
    with emulator.emulated_levels():
        assert_same_bytes(fb.quantize(x, scheme), expected)
        assert_same(expected.dequantize(), values, x)
        assert_same(fb.fake_quantize(x, scheme), values, x)


@pytest.mark.parametrize(
    ("scheme", "dtype"),
    [
        ("q4_1", torch.float64),
        *(
            pytest.param(scheme, dtype, marks=pytest.mark.slow)
            for scheme in ("hif4", "q4_0", "nvfp4:had16", "table[-1,1]:row:f16:mean")
            for dtype in (torch.float16, torch.float64)
        ),
    ],
    ids=str,
)
def test_every_dtype_gives_the_bytes_of_the_cpu(scheme, dtype, gpu):
    x = (sample((3, 128)).double() * (1 + 2.0**-30)).to(dtype)
    expected = fb.quantize(x, scheme)
    values = expected.dequantize()
    with emulator.emulated_levels() if gpu == "cpu" else contextlib.nullcontext():
        found = fb.quantize(x.to(gpu), scheme)
        decoded, rounded = found.dequantize(), fb.fake_quantize(x.to(gpu), scheme)
    assert_same_bytes(found.cpu(), expected)
    assert_same(decoded.cpu(), values, x)
    assert_same(rounded.cpu(), values, x)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("scheme", ["hif4", "mx6", "mx9", "int4:128:had128"])
def test_the_quick_ways_give_the_bytes_of_the_cpu(scheme, dtype, gpu):
    """Each row is one warp's. An extreme scale sends a whole warp the general way."""
    x = torch.randn(8, 1024, generator=torch.Generator().manual_seed(0))
    x[0] = (x[0] * 8).round() / 8
    x[1, :128], x[1, 128:256], x[1, 300:320] = 0.0, -0.0, -1e-30
    x[2:6] *= torch.tensor([[1e-38], [1e-20], [1e20], [1e37]])
    x[6, 5], x[6, 700] = torch.nan, torch.inf
    expected = fb.quantize(x.to(dtype), scheme)
    with emulator.emulated_levels() if gpu == "cpu" else contextlib.nullcontext():
        assert_same_bytes(fb.quantize(x.to(gpu, dtype), scheme).cpu(), expected)


@pytest.mark.slow
@pytest.mark.parametrize("target", TARGETS)
def test_one_kernel_quantizes_short_runs_in_registers(target):
    with record_kernels() as sources:
        for scheme in ("hif4", "mx6", "int4:128:had128"):
            fb.quantize(torch.empty(128, 16384, dtype=torch.bfloat16), scheme)
    found = [compile_kernel(source, target) for source in sources]
    assert [(each.name, each.spilled_bytes, each.stack_bytes) for each in found] == [
        (f"fewbits_convert_{name}", 0, 0) for name in ("micro", "micro", "runs")
    ]
