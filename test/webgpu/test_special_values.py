"""The shaders' random bits, infinities and largest results are the CPU's."""

import math

import pytest
import torch

from quant.checks import SEED, close_calls
from webgpu_checks import check_against_cpu


@pytest.mark.parametrize(
    ("scheme", "step", "dtype", "random_bits", "count"),
    [
        ("e4m3", 2**-9, torch.float32, 32, 4096),
        ("fixed8.0", 1, torch.float64, 32, 1001),
        ("table[-2,0,2,7]", 2, torch.float32, 32, 4096),
        ("fixed8.0", 1, torch.float32, 20, 4096),
        ("hif8", 2**-22, torch.float32, 3, 1001),
    ],
)
def test_close_calls_of_stochastic_rounding(webgpu, scheme, step, dtype, random_bits, count):
    x = close_calls(count, dtype, random_bits, 3)[0] * step * (1 - 2 * (torch.arange(count) % 2))
    options = {"rounding": "stochastic", "seed": SEED, "offset": 3, "random_bits": random_bits}
    check_against_cpu(x, scheme, **options)


@pytest.mark.parametrize(("scheme", "options"), [("hif8", {}), ("ue5m2", {"scale": 0.5})])
def test_infinity_stays(webgpu, scheme, options):
    x = torch.tensor([math.inf, -math.inf, 3e38, -3e38, math.nan, 1, 0, -0.0])
    check_against_cpu(x, scheme, **options)


@pytest.mark.parametrize(
    ("scheme", "dtype"),
    [("uint4:8:zp", torch.float16), ("mxint8", torch.bfloat16), ("nf4:f16:global", torch.float32)],
)
def test_a_finite_code_stays_finite(webgpu, scheme, dtype):
    x = (torch.tensor([[-1, 0.5, 0, 0], [0.95, -0.95, 0, 0]]) * torch.finfo(dtype).max).to(dtype)
    check_against_cpu(x.repeat(1, 2), scheme)
    assert webgpu.fake_quantize(x, scheme).isfinite().all()
