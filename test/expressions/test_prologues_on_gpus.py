"""The GPU's kernel for prologues has the CPU's bits, in the emulator and on a GPU."""

import contextlib
import math

import pytest
import torch

import emulator
import fewbits as fb
from expressions.prologues import (
    ADD_AND_NORM,
    F16,
    F32,
    LAYER_NORM,
    RMS_NORM,
    SOFTMAX,
    SWIGLU,
    arguments_for,
    assert_fused,
    values_of,
)
from fewbits._quant import record_kernels
from fewbits._runtime import compile_kernel
from reference import sample

QUANTIZE, FAKE = fb.quantize, fb.fake_quantize
STOCHASTIC = {"rounding": "stochastic", "seed": 3}


def slow(*case):
    return pytest.param(*case, marks=pytest.mark.slow)


def check(gpu, function, prologue, arguments, scheme, **options):
    values = values_of(prologue, *arguments)
    with emulator.emulated_prologues() if gpu == "cpu" else contextlib.nullcontext():
        assert_fused(function, prologue, arguments, scheme, gpu, values, **options)


@pytest.mark.parametrize(
    ("function", "prologue", "shape", "scheme", "options"),
    [
        (QUANTIZE, RMS_NORM, (4, 4096), "e4m3:row", {}),
        (QUANTIZE, SWIGLU, (4, 1184), "nvfp4", {"global_scale": 0.02}),
        (FAKE, ADD_AND_NORM, (5, 1536), "uint4:128:zp", {}),
        (QUANTIZE, LAYER_NORM, (9, 77), "int8:row", {}),
        (QUANTIZE, SOFTMAX, (3, 33008), "uint4:row:zp", {}),
        slow(QUANTIZE, SWIGLU, (4, 14336), "e4m3:row", {}),
        slow(QUANTIZE, RMS_NORM, (4, 14336), "mxfp4", {}),
        slow(QUANTIZE, RMS_NORM, (5, 4096), "int4:128", {}),
        slow(QUANTIZE, SWIGLU, (5, 2080), "int8:row", {}),
        slow(QUANTIZE, RMS_NORM, (37, 96), "mxfp8", {}),
        slow(QUANTIZE, LAYER_NORM, (70, 16), "int3:row:zp", {}),
        slow(QUANTIZE, LAYER_NORM, (5, 5120), "e5m2:512", {}),
        slow(QUANTIZE, ADD_AND_NORM, (4, 34816), "e4m3:128", {}),
        slow(QUANTIZE, SOFTMAX, (4, 50257), "int8:row", {}),
        slow(QUANTIZE, SWIGLU, (4, 2064), "e4m3", {"scale": 0.01}),
        slow(QUANTIZE, SWIGLU, (4, 2064), "e5m2", {"scale": 1e-4}),
        slow(QUANTIZE, SWIGLU, (4, 2064), "e2m1", {}),
        slow(QUANTIZE, SWIGLU, (4, 96), "int4:48", {"scale": torch.rand(8), "zero_point": 2}),
        slow(QUANTIZE, RMS_NORM, (4, 96), "uint4:row", {"zero_point": torch.rand(4)}),
        slow(QUANTIZE, RMS_NORM, (4, 96), "uint4:32:zp", {"scale": 0.3}),
        slow(QUANTIZE, SWIGLU, (64, 2048), "int4:row", STOCHASTIC),
        slow(FAKE, SWIGLU, (64, 2048), "mxfp4", STOCHASTIC | {"offset": 5}),
        slow(FAKE, RMS_NORM, (4, 1024), "nf4:64", {"out_dtype": F32}),
        slow(FAKE, RMS_NORM, (4, 1040), "e4m3:row", {"out_dtype": F16}),
        slow(QUANTIZE, RMS_NORM, (4, 1024), "nvfp4", {}),
    ],
)
def test_kernels_have_the_cpu_s_bits(function, prologue, shape, scheme, options, gpu):
    arguments = arguments_for(prologue, shape)
    if scheme != "nvfp4" or options:
        arguments[0][1, 5], arguments[0][2, 7], arguments[0][3:4] = math.nan, math.inf, 0
    check(gpu, function, prologue, arguments, scheme, **options)


@pytest.mark.parametrize(
    "name", ["e2m1", "int4", *map(slow, ("e4m3", "e5m2", "int8", "uint8", "uint4"))]
)
def test_encoders_at_and_beside_every_tie(name, gpu):
    steps = torch.arange(-32, 32) / 2 * 2.0 ** torch.arange(-18, 26)[:, None]
    steps = torch.cat([steps, torch.arange(-544, 544).view(-1, 64) / 2])
    beside = [torch.nextafter(steps, torch.tensor(end)) for end in (-math.inf, math.inf)]
    x = torch.cat([steps, *beside])
    check(gpu, QUANTIZE, torch.neg, [x * 3], name, scale=3.0)
    check(gpu, QUANTIZE, torch.neg, [x / 8], f"{name}:32:e8m0", scale=0.125)


def test_sigmoid_where_it_reaches_zero_and_one(gpu):
    # These are all the floats around the one whose sigmoid is 2^-126.
    edge = torch.tensor(-87.33655).view(torch.int32) + torch.arange(-64, 64, dtype=torch.int32)
    x = torch.cat([edge.view(F32), torch.linspace(-100, 100, 2**20 if gpu == "cuda" else 1024)])
    x[-3:] = torch.tensor([math.inf, -math.inf, math.nan])
    check(gpu, FAKE, torch.sigmoid, [x], "f32")


@pytest.mark.slow
def test_arguments_with_many_axes_and_strides(gpu):
    x = sample((2, 3, 5, 65))[..., 1:].half()
    inputs = [sample((64, 5), 1).t(), sample((2, 1, 1, 64), 2).double(), sample((3, 1, 1), 3)]

    def function(x, a, b, c):
        return fb.fake_quantize(x * a, "e4m3") + b / c.sum(-1, True), x, c.amax(-1, True)

    check(gpu, QUANTIZE, function, [x, *inputs], "mxfp4")


@pytest.mark.parametrize("prologue", [RMS_NORM, SWIGLU, ADD_AND_NORM])
@pytest.mark.parametrize("width", [4096, 14336])
def test_the_usual_schemes_take_one_kernel(prologue, width):
    x, *inputs = arguments_for(prologue, (2, width))
    given = [("nvfp4", {"global_scale": 1.0}), ("e4m3", {"scale": 1.0}), ("e4m3", {})]
    names = ("e4m3:row", "int8:row", "mxfp8", "mxfp4", "e4m3:128", "int4:128")
    for scheme, options in [*given, *((name, {}) for name in names)]:
        for function in (QUANTIZE, FAKE):
            with record_kernels() as sources:
                function(x, scheme, prologue=prologue, inputs=inputs, **options)
            assert len(sources) == 1 and "fewbits_convert_prologue" in sources[0]


@pytest.mark.parametrize("target", ["sm_80", slow("sm_90a"), slow("sm_120")])
def test_a_norm_compiles_for_other_chips_and_stays_in_registers(target):
    x, *inputs = arguments_for(RMS_NORM, (2, 4096))
    with record_kernels() as sources:
        fb.quantize(x, "e4m3:128", prologue=RMS_NORM, inputs=inputs)
    kernel = compile_kernel(sources[0], target)
    assert kernel.spilled_bytes == kernel.stack_bytes == 0
