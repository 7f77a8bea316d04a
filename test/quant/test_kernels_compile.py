"""Every family of quantization kernel compiles for every chip, with no GPU."""

import pytest
import torch

import fewbits as fb
from fewbits._quant.codecs import PROPAGATE
from fewbits._quant.native import record_kernels
from fewbits._runtime.compiler import TARGETS, compile_kernel


def tuned(x):
    fb.fake_quantize(x, "hif8", rounding="stochastic", seed=0)
    fb.fake_quantize(x.float(), "e4m3")
    fb.fake_quantize(x, "e4m3:128x128")
    fb.quantize(x, "int4:128:zp").dequantize()
    fb.quantize(x, "nvfp4")
    fb.quantize(x, "int8:row")


def general(x):
    odd = x[:5, :37]
    fb.quantize(odd.half(), "nf4:3:f16:mse", rounding="stochastic", seed=0).dequantize()
    fb.quantize(odd.double(), "uint3:axis1", scale=1.0, zero_point=0.5)
    fb.fake_quantize(odd.float().requires_grad_(), "e8m0", overflow="special", clip_grad=True)
    fb.quantize(odd, "int4:row", scale=1.0, overflow=PROPAGATE)
    fb.fake_quantize(odd.double(), "e5m2", scale=0.5, rounding="stochastic", random_bits=5)
    fb.min_max(x)


def binaries(calls, target):
    with record_kernels() as sources:
        calls(torch.empty(128, 16384, dtype=torch.bfloat16))
    return [compile_kernel(source, target) for source in sources]


@pytest.mark.parametrize("target", TARGETS)
def test_tuned_kernels_stay_in_registers(target):
    found = binaries(tuned, target)
    assert len(found) == 8
    assert [(binary.spilled_bytes, binary.stack_bytes) for binary in found] == [(0, 0)] * 8


@pytest.mark.parametrize("target", TARGETS)
def test_general_kernels_compile(target):
    names = {binary.name.removeprefix("fewbits_") for binary in binaries(general, target)}
    assert names == {"measure", "choose_scales", "convert_elements", "finish_min_max"}


def test_a_recorded_kernel_loads_a_drawn_seed_as_a_gpu_would():
    with record_kernels() as sources:
        fb.fake_quantize(torch.ones(64), "e4m3", rounding="stochastic")
    assert "kLoadsSeed = bool(1)" in sources[0]
