"""Prologues against torch in float64, and against the ordinary quantization of their values."""

import math

import hypothesis
import hypothesis.strategies as st
import pytest
import torch
import torch.nn.functional as F

import fewbits as fb
from expressions.prologues import (
    ADD_AND_NORM,
    BF16,
    F16,
    F32,
    F64,
    LAYER_NORM,
    RMS_NORM,
    SOFTMAX,
    SWIGLU,
    arguments_for,
    assert_fused,
    moved,
    values_of,
)
from fewbits._quant import eager
from reference import assert_same, assert_same_bytes, sample

BOTH = pytest.mark.parametrize("function", [fb.quantize, fb.fake_quantize])
ALONG = {"dim": -1, "keepdim": True}
ROW_FUNCTIONS = [
    lambda x, y: x / x.abs().sum(-1, True),
    lambda x, y: x - torch.mean(y, **ALONG),
    lambda x, y: x.amax(**ALONG) - torch.amin(y, (-1,), True),
    lambda x, y: x.max(**ALONG).values * torch.min(y, -1, True)[0] + x,
    lambda x, y: x.var(**ALONG) + y.std(correction=0, **ALONG),
    lambda x, y: x * x.shape[-1] ** -0.5 + y / y.size(-1),
    lambda x, y: F.rms_norm(x, (x.shape[-1],), y),
    lambda x, y: F.layer_norm(x, x.shape[-1:], y, y, 0.1),
    lambda x, y: torch.softmax(x, -1) + F.log_softmax(y, dim=-1),
    lambda x, y: x / torch.ones_like(x).sum(**ALONG) + (y**0).mean(**ALONG),
    lambda x, y: x.sum(**ALONG).sum(**ALONG) / 16 + (y > 0).sum(**ALONG),
]


@pytest.mark.parametrize("function", ROW_FUNCTIONS)
def test_functions_along_rows_agree_with_torch(function, backends):
    x, y = sample((3, 2, 333)), sample((333,), 1)
    expected = function(x.double(), y.double()).expand(x.shape).float()
    for device in backends():
        (found,) = values_of(function, x.to(device), y.to(device))
        torch.testing.assert_close(found.cpu(), expected, rtol=2e-6, atol=1e-5)


@pytest.mark.parametrize("length", [1, 7, 64, 65, 1000, 4096, 14336, 2**18 + 5])
def test_a_sum_is_pairwise(length, backends):
    x = sample((2, length))
    x[1] = -0.0
    sums = F.pad(x, (0, 2 ** math.ceil(math.log2(length)) - length), value=-0.0)
    while sums.shape[-1] > 1:
        sums = sums[:, ::2] + sums[:, 1::2]
    for device in backends():
        assert_same(values_of(lambda x: x.sum(**ALONG), x.to(device))[0], sums.expand(x.shape))


# Each step has a function, and a bound on how far errors in x and y move its result.
STEPS = [
    (torch.add, lambda x, y, dx, dy: dx + dy),
    (torch.mul, lambda x, y, dx, dy: dx * y.abs() + dy * x.abs()),
    (torch.maximum, lambda x, y, dx, dy: dx + dy),
    (lambda x, y: F.silu(x) - torch.tanh(y), lambda x, y, dx, dy: 1.2 * dx + dy),
    (
        lambda x, y: x - y.mean(**ALONG),
        lambda x, y, dx, dy: dx + (dy + 2**-20 * y.abs()).mean(**ALONG),
    ),
    (lambda x, y: x + y.amax(**ALONG), lambda x, y, dx, dy: dx + dy.amax(**ALONG)),
    (lambda x, y: y.amin(**ALONG), lambda x, y, dx, dy: dy.amax(**ALONG)),
    (lambda x, y: x.softmax(-1), lambda x, y, dx, dy: 2 * dx.amax(**ALONG)),
    (
        lambda x, y: x * (1 + y.square().mean(**ALONG)).rsqrt(),
        lambda x, y, dx, dy: dx + x.abs() * dy.amax(**ALONG),
    ),
]
PROGRAMS = st.lists(
    st.tuples(*[st.integers(0, n) for n in (len(STEPS) - 1, 99, 99)]), min_size=1, max_size=7
)


def run_steps(program, values, errors=None):
    """With `errors`, it also bounds each value's error: what it inherits, and 16 roundings."""
    values = list(values)
    for step, *picks in program:
        (function, inherited), picks = STEPS[step], [~each % len(values) for each in picks]
        x, y = (values[each] for each in picks)
        values.append(function(x, y))
        if errors is not None:
            moves = inherited(x, y, *(errors[each] for each in picks))
            errors.append(1.01 * moves + 2.0**-20 * (values[-1].abs() + 1))
    return values[-1]


@hypothesis.settings(max_examples=12 if torch.cuda.is_available() else 60)
@hypothesis.given(
    program=PROGRAMS,
    shape=st.sampled_from([(1, 32), (5, 77), (70, 256), (3, 4112)]),
    dtype=st.sampled_from([F32, BF16, F16]),
    scheme=st.sampled_from(["e4m3:row", "mxfp4", "uint4:32:zp", "int8:tensor"]),
)
def test_random_expressions_agree_with_torch(program, shape, dtype, scheme, device):
    arguments = [sample(shape).to(dtype), sample(shape[-1:], 1), sample((shape[0], 1), 2)]

    def function(*values):
        return run_steps(program, values)

    wide = [x.double().expand(shape) for x in arguments]
    errors = [torch.zeros(shape)] * 3
    expected, values = run_steps(program, wide, errors), values_of(function, *arguments)
    assert ((values[0] - expected).abs() <= errors[-1]).all()
    assert_fused(fb.quantize, function, arguments, scheme, device, values)


SCHEMES = [
    *((name, {}) for name in ("e4m3:row", "int8:row", "e4m3:128", "int4:128", "mxfp8", "mxfp4")),
    *((name, {}) for name in ("nvfp4", "uint4:32:zp", "int3:row:zp", "nf4:64", "int8:tensor")),
    *((name, {}) for name in ("e4m3:16x16", "int4:32:mse", "hif4", "int4:32:had32", "e5m2")),
    (fb.Scheme(fb.Int(8), block=4, along=0), {}),
    ("nvfp4", {"global_scale": 0.01}),
    ("e4m3", {"scale": 0.01, "overflow": "special"}),
    ("uint8", {"scale": torch.tensor(0.05), "zero_point": 100}),
    ("uint4:row", {"scale": torch.rand(72), "zero_point": torch.rand(72)}),
    ("uint4:row", {"zero_point": 8}),
    ("uint4:row:zp", {"scale": 0.5}),
    ("mxfp4", {"rounding": "stochastic", "seed": 5, "offset": 3}),
    ("int4:row", {"rounding": "up"}),
]


@BOTH
@pytest.mark.parametrize(
    ("scheme", "options"),
    SCHEMES,
    ids=lambda x: " ".join(map(str, x)) if isinstance(x, dict) else str(x),
)
def test_every_scheme_has_the_bits_of_the_ordinary_call(function, scheme, options, device):
    for prologue, width in [(ADD_AND_NORM, 512), (SWIGLU, 1280), (LAYER_NORM, 333)]:
        if width == 333 and "had" in str(scheme):
            continue
        arguments = arguments_for(prologue, (72, width))
        arguments[0][1, 5], arguments[0][2, 7], arguments[0][3] = math.nan, math.inf, 0
        values = values_of(prologue, *arguments)
        assert_fused(function, prologue, arguments, scheme, device, values, **options)


@pytest.mark.parametrize("dtype", [BF16, F16, F32, F64])
def test_values_are_not_rounded_to_the_dtype_of_x(dtype, device):
    x, y = sample((4, 64)).to(dtype), sample((4, 64), 1).to(dtype)
    values = (x.float() * y.float(), (x.float() + y.float()).to(dtype))
    for function in (fb.quantize, fb.fake_quantize):
        assert_fused(function, lambda x, y: (x * y, x + y), (x, y), "int16:row", device, values)


@pytest.mark.parametrize(
    "make",
    [
        lambda: (sample((48, 6)).t(), sample((48, 6), 1).t()),
        lambda: (sample((6, 96))[:, :48], sample((6, 96), 1)[:, 48:]),
        lambda: (sample((6, 49))[:, 1:], sample((6, 96), 1)[:, ::2]),
        lambda: (sample((1, 48)).expand(5, 48), sample((5, 1), 1)),
        lambda: (sample((2, 3, 4, 5, 16)), sample((3, 1, 5, 1), 1)),
        lambda: (sample((2, 3, 2, 3, 2, 3, 16)), sample((3, 1, 3, 1, 3, 16), 1)),
        lambda: (sample((6, 48))._neg_view(), (sample((48,), 1) * 9).int()),
        lambda: (sample((6, 48)), sample((6, 48), 1) > 0),
        lambda: (sample((6, 48)), fb.quantize(sample((6, 48), 1), "mxfp4")),
        lambda: (sample((6, 48)), sample((), 1).double()),
        lambda: (sample((40000,)), 3),
        lambda: (sample((20000, 3)), sample((3,), 1)),
        lambda: (sample((0, 48)), sample((48,), 1)),
        lambda: (sample((4, 0)), 2.0),
        lambda: (sample(()), 2.0),
    ],
)
def test_any_strides_and_any_kind_of_input(make, device):
    x, y = make()
    plain = y.dequantize() if isinstance(y, fb.QuantizedTensor) else torch.as_tensor(y).float()
    product = (x * plain).contiguous()
    assert_fused(fb.quantize, torch.mul, (x, y), "int4:row", device, [product])
    shifted = product - product.amax(**ALONG) if x.numel() else product
    assert_fused(
        fb.fake_quantize,
        lambda x, y: x * y - (x * y).amax(**ALONG),
        (x, y),
        "mxfp4",
        device,
        [shifted],
    )


def test_a_vocabulary_fits_and_a_longer_row_is_refused(device):
    arguments = arguments_for(SOFTMAX, (2, 2**18))
    values = values_of(SOFTMAX, *arguments)
    torch.testing.assert_close(values[0], SOFTMAX(arguments[0].double(), *arguments[1:]).float())
    assert_fused(fb.quantize, SOFTMAX, arguments, "e4m3:row", device, values)
    with pytest.raises(ValueError, match="1099511627776 elements, but the limit is 1048576"):
        fb.quantize(torch.ones(1).expand(2**40), "int8:row", prologue=RMS_NORM, inputs=(1,))


def test_out_may_be_any_tensor_that_the_call_reads(device):
    x, r, gain = (each.to(device) for each in arguments_for(ADD_AND_NORM, (96, 512)))
    call = {"prologue": ADD_AND_NORM, "inputs": (r, gain)}
    q, total = fb.quantize(x, "e4m3:row", **call)
    for out in (fb.quantize(r, "e4m3:row"), fb.quantize(r.t().contiguous().t(), "e4m3:row")):
        found = fb.quantize(x, "e4m3:row", out=out, **call)
        assert found[0] is out and torch.equal(found[1], total)
        assert torch.equal(out.dequantize(), q.dequantize())

    expected = fb.quantize(x, "e4m3:row", prologue=torch.mul, inputs=(q.scale[:1],))
    assert_same_bytes(
        fb.quantize(x, "e4m3:row", prologue=torch.mul, inputs=(q.scale[:1],), out=q), expected
    )
    for pick in (lambda y: y, lambda y: y[0], lambda y: y[:, :1]):
        y = x.clone()
        expected = fb.fake_quantize(y, "mxfp8", prologue=RMS_NORM, inputs=(pick(y),))
        assert fb.fake_quantize(y, "mxfp8", prologue=RMS_NORM, inputs=(pick(y),), out=y) is y
        assert torch.equal(y, expected)
    out = torch.empty(512, 96, device=device).t()
    fb.fake_quantize(x, "e4m3:row", out=out, **call)
    assert torch.equal(out, fb.quantize(x, "e4m3:row", **call)[0].dequantize(F32))


def test_a_bare_function_is_never_stale_and_a_tuple_of_one_stays_one():
    x = torch.ones(2, 16)
    for factor in (2.0, 3.0):
        (y,) = fb.fake_quantize(x, "e4m3", prologue=lambda x: (x * factor,))  # noqa: B023
        assert (y == factor).all()


def test_a_device_with_no_kernels_replays_the_function(monkeypatch):
    x, *inputs = arguments_for(ADD_AND_NORM, (6, 64), F32)
    expected = fb.quantize(x, "int8:row", prologue=ADD_AND_NORM, inputs=inputs)
    monkeypatch.setattr(eager, "has_kernels", lambda _: False)
    monkeypatch.delattr("fewbits._native.quant.Prologue.evaluate")
    for x.requires_grad in (False, True):
        q, total = fb.quantize(x, "int8:row", prologue=ADD_AND_NORM, inputs=inputs)
        assert torch.equal(q.codes(), expected[0].codes()) and torch.equal(total, expected[1])
        assert q.requires_grad == x.requires_grad


@BOTH
@pytest.mark.parametrize(
    ("prologue", "inputs", "error", "message"),
    [
        (lambda x: x.cumsum(-1), (), ValueError, "prologue: cumsum cannot be fused"),
        (lambda x: x.sum(0, True), (), ValueError, "only dim=-1"),
        (lambda x: x.mean(-1), (), ValueError, "keepdim=True"),
        (lambda x: F.rms_norm(x, (8,)), (), ValueError, r"rows of 8, but x has the shape \(4, 16"),
        (lambda x: F.layer_norm(x, (4, 16)), (), ValueError, "the last axis alone"),
        (lambda x: (x,) * 9, (), ValueError, "returns 9, but the limits are 16 and 8"),
        (torch.add, (torch.ones(4),), ValueError, r"inputs\[0\] has the shape \(4,\)"),
        (torch.add, (torch.ones(2, 4, 16),), ValueError, "does not broadcast"),
        (torch.add, (torch.ones(16, device="meta"),), ValueError, r"inputs\[0\] is on meta"),
        (torch.add, (None,), TypeError, r"inputs\[0\] must be a real number or tensor"),
        (torch.add, (1j,), TypeError, r"inputs\[0\] must be a real number or tensor"),
        (torch.add, torch.ones(16), TypeError, "inputs is a Tensor; it must be a tuple"),
        (None, (1.0,), ValueError, "no prologue"),
        ("rms_norm", (), TypeError, "prologue is a str"),
    ],
)
def test_what_cannot_run_is_named(function, prologue, inputs, error, message):
    with pytest.raises(error, match=f"{function.__name__}: .*{message}"):
        function(torch.ones(4, 16), "int8:row", prologue=prologue, inputs=inputs)


def test_a_cast_must_fit_the_result_s_dtype():
    with pytest.raises(ValueError, match=r"pass out_dtype=torch\.float32"):
        fb.fake_quantize(torch.ones(4, dtype=BF16), "f16", prologue=torch.exp)


def test_a_number_on_the_cpu_serves_a_gpu(cuda):
    x = sample((4, 64))
    assert_same(values_of(torch.mul, moved(x, cuda), torch.tensor(3.0))[0], x * 3)
