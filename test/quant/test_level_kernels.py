"""The GPU's kernels for levels and rotations, in the emulator and through NVRTC."""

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


@pytest.mark.parametrize("target", TARGETS)
def test_one_kernel_quantizes_short_runs_in_registers(target):
    with record_kernels() as sources:
        for scheme in ("hif4", "mx6", "int4:128:had128"):
            fb.quantize(torch.empty(128, 16384, dtype=torch.bfloat16), scheme)
    found = [compile_kernel(source, target) for source in sources]
    assert [(each.name, each.spilled_bytes, each.stack_bytes) for each in found] == [
        ("fewbits_convert_runs", 0, 0)
    ] * 3
