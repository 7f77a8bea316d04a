"""The shaders give the bits of the shared vectors, and the bytes of the CPU's kernels."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings, strategies as st

import fewbits as fb
import reference
import strategies
from reference import ROUNDINGS, assert_same, assert_same_bytes, sample
from webgpu_checks import EXAMPLES, check_against_cpu

DTYPES = [torch.float32, torch.bfloat16, torch.float16, torch.float64]


@pytest.mark.parametrize("case", reference.load_cases("schemes.npz"), ids=lambda case: case["name"])
def test_vectors(webgpu, case):
    x = case["x"].bfloat16() if case["name"].endswith("_bf16") else case["x"]
    q = webgpu.quantize(x, case["scheme"], **case["kwargs"])
    assert_same(q.codes(), case["codes"], x)
    for part in {"scale", "zero_point", "global_scale"} & set(case):
        assert_same(getattr(q, part).float().flatten(), case[part].flatten())
    assert_same_bytes(q, fb.quantize(x, case["scheme"], **case["kwargs"]))
    assert_same(webgpu.dequantize(q, torch.float32), case["y"], x)
    fake = webgpu.fake_quantize(x, case["scheme"], **case["kwargs"], out_dtype=torch.float32)
    assert_same(fake, case["y"], x)


def telling_inputs(element, dtype):
    """Every bfloat16, the format's values and their midpoints, and the neighbours of those."""
    every = reference.every_value(torch.bfloat16).double()
    spread = sample(4096).double() * max(element.max, -element.min) / 8
    grid = fb.fake_quantize(torch.cat([every, spread]), fb.Scheme(element)).unique()
    borders = torch.cat([grid, (grid[1:] + grid[:-1]) / 2, spread]).to(dtype)
    sides = [borders.nextafter(torch.tensor(end, dtype=dtype)) for end in (-np.inf, np.inf)]
    x = torch.cat([every.to(dtype), borders, *sides])
    return torch.cat([x, x[: -len(x) % 8]])


@given(st.data())
@settings(max_examples=EXAMPLES)
def test_any_cast(webgpu, data):
    element = data.draw(strategies.formats())
    x = telling_inputs(element, data.draw(st.sampled_from(DTYPES[::3])))
    rounding = data.draw(st.sampled_from(ROUNDINGS))
    overflow = data.draw(st.sampled_from([None, "saturate", "special"]))
    options = {"rounding": rounding, "overflow": overflow, "seed": 5, "offset": 2**35 - 11}
    check_against_cpu(x, fb.Scheme(element), torch.float64, **options)


@pytest.mark.parametrize(
    ("element", "rounding", "overflow", "dtype"),
    [
        ("hif8", "nearest_even", "special", torch.float32),
        ("e8m0", "nearest_even", "special", torch.float32),
        ("e5m2", "up", "special", torch.float16),
        ("e4m3fnuz", "nearest_up", "special", torch.bfloat16),
        ("e2m1", "stochastic", "saturate", torch.float32),
        ("fixed32.20", "down", "saturate", torch.float64),
        ("nf4", "stochastic", "saturate", torch.float32),
        ("hif8", "odd", "special", torch.float32),
        ("e8m0", "odd", "special", torch.float32),
        ("binary8p3ue", "odd", "special", torch.float32),
        ("binary8p4se", "nearest_even", "special", torch.float32),
        ("int8", "nearest_even", "wrap", torch.float32),
        ("uint5", "odd", "wrap", torch.float32),
        ("fixed32.20", "stochastic", "wrap", torch.float64),
        ("fixed8.-119", "up", "wrap", torch.float32),
    ],
)
def test_each_kind_of_format_and_rounding(webgpu, element, rounding, overflow, dtype):
    scheme = fb.Scheme(element)
    options = {"rounding": rounding, "overflow": overflow, "seed": -3, "offset": 2**32 - 5}
    check_against_cpu(telling_inputs(scheme.element, dtype), scheme, **options)


def test_wrapping_under_a_given_scale(webgpu):
    check_against_cpu(500 * sample((8, 64)), "uint8:zp", scale=0.5, zero_point=3, overflow="wrap")


@given(st.data())
@settings(max_examples=EXAMPLES)
def test_any_scheme_shape_and_stride(webgpu, data):
    sizes = st.sampled_from([8, 64, 1, 2, 3, 5, 16, 24, 33])
    shape = data.draw(st.lists(sizes, min_size=1, max_size=4).filter(lambda s: np.prod(s) < 20_000))
    scheme = data.draw(strategies.schemes(len(shape), searches=True))
    order = data.draw(st.permutations(range(len(shape))))
    x = sample([shape[axis] for axis in order], data.draw(st.integers(0, 99))).double() / 3
    x = (x * data.draw(st.sampled_from([1, 1e-3, 1e-38, 1e-43, 1e37]))).permute(*np.argsort(order))
    x = x.to(data.draw(st.sampled_from(DTYPES)))
    x[(0,) * x.dim()] = data.draw(st.sampled_from([0.0, -0.0, 1.0, np.inf, np.nan, -np.inf]))
    options = {
        "rounding": data.draw(st.sampled_from([None, *ROUNDINGS])),
        "seed": 2**63 + 5,
        "offset": data.draw(st.sampled_from([0, 3, 2**40])),
    }
    if data.draw(st.booleans()):
        blocks = fb.quantize(x, scheme).scale.numel()
        choices = {
            "scale": [None, 0.0, 0.37, sample(blocks).abs()],
            "global_scale": [0.01, 3e-40] if scheme.global_scale else [None],
            "zero_point": [None, 0, 0.5, sample(blocks)] if scheme.zero_point else [None],
            "overflow": [None, "saturate", "special"],
        }
        options |= {name: data.draw(st.sampled_from(some)) for name, some in choices.items()}
    check_against_cpu(x, scheme, data.draw(st.sampled_from(DTYPES)), **options)


@pytest.mark.parametrize(
    ("scheme", "dtype"),
    [("int8:8", torch.float32), ("f32:8", torch.float32), ("int24:8:zpafter", torch.float64)],
)
def test_arithmetic_on_every_size_of_number(webgpu, scheme, dtype):
    """Random bit patterns: subnormal, huge and special operands and results, in every pairing."""
    patterns = np.random.default_rng(0).integers(0, 2**32, (3, 2**17, 8), dtype=np.uint32)
    x, scale, other = torch.from_numpy(patterns.view(np.float32))
    scale = scale[:, 0].abs().nan_to_num(0)
    x[::2] = sample((2**16, 8)) * 40 * scale[::2, None]
    x = x.double() + other.double() * 2.0**-40 if dtype == torch.float64 else x
    options = {"zero_point": sample(len(x)) * 1000} if "zp" in scheme else {}
    check_against_cpu(x, scheme, scale=scale, overflow="special", **options)


def test_the_largest_table(webgpu):
    check_against_cpu(sample((8, 64)), fb.Scheme(fb.Table(sample(256).tolist()), 32, rule="mse"))


def test_a_span_written_out_lane_by_lane_or_as_a_loop(webgpu, gpu, monkeypatch):
    monkeypatch.setattr(gpu, "unrolls", not gpu.unrolls)
    check_against_cpu(sample((9, 64)).half(), "mxfp6", rounding="stochastic", seed=1, offset=3)


@pytest.mark.parametrize("dtype", DTYPES)
def test_min_max(webgpu, dtype):
    x = (sample((300, 71)).double() / 3).to(dtype)
    for values in (x, x.t(), x.abs() + 1, -x.abs() - 1, 1 + x * 1e-12):
        assert_same(torch.stack(webgpu.min_max(values)), torch.stack(values.aminmax()))
    zeros = torch.tensor([0.0, -0.0, 0.0], dtype=dtype)
    assert_same(torch.stack(webgpu.min_max(zeros)), [-0.0, 0.0])
    assert_same(torch.stack(webgpu.min_max(1 / zeros)), [-np.inf, np.inf])
    for x[7, 7] in (np.nan, -np.nan):
        assert_same(torch.stack(webgpu.min_max(x)), [np.nan, np.nan])


def test_a_dynamic_scale_comes_from_the_whole_tensor(webgpu):
    x = torch.tensor([1.0] * 64 + [100.0] * 64 + [5.0] * 10)
    assert webgpu.quantize(x, "int8").codes()[::64].tolist() == [1, 127, 6]
    assert webgpu.min_max(x) == (1, 100)
