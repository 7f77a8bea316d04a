"""Simulated accumulators, against a scalar loop on gfloat with exact additions."""

import copy
import math
import pickle
from fractions import Fraction

import numpy as np
import pytest
import torch
from hypothesis import given, settings, strategies as st

import fewbits as fb
import reference
from emulator import emulated
from fewbits._runtime.compiler import compile_kernel, target_of
from fewbits.gemm import Gemm
from reference import ROUNDINGS, assert_same

HALF = fb.Accumulator("e5m10")


def exact_sum(x, y):
    """x + y, or if that is no double, a neighbour that is on no format's grid and no tie."""
    nearest = x + y
    if not math.isfinite(nearest) or (exact := Fraction(x) + Fraction(y)) == nearest:
        return nearest
    other = math.nextafter(nearest, math.inf if exact > nearest else -math.inf)
    return nearest if np.float64(nearest).view(np.int64) % 2 else other


def expected(x, w, accumulator):
    """x (M, K) by w (N, K). The loop runs along K; NumPy only keeps the elements side by side."""
    x, w, element = reference.as_array(x), reference.as_array(w), accumulator.format
    starts = range(0, x.shape[1], accumulator.chunk)
    shape = (len(x), len(w))
    bits = reference.random_bits(
        (*shape, -(-len(starts) // 8) * 8), (accumulator.seed or 0) % 2**64
    )
    total = np.zeros(shape)
    with np.errstate(all="ignore"):
        for turn, start in enumerate(starts):
            partial = np.full(shape, -0.0)
            for k in range(start, min(start + accumulator.chunk, x.shape[1])):
                partial += np.outer(x[:, k], w[:, k])
            total = np.vectorize(exact_sum)(total, partial)
            mode = accumulator.rounding
            if isinstance(element, fb.Float):
                overflow = accumulator.overflow
                total = reference.round_with_gfloat(element, total, mode, overflow, bits[..., turn])
            else:
                total = reference.round_element(element, total, mode, bits[..., turn])
                total += 0.0
    return total


def operands(m, n, k, grid=None, spread=0):
    generator = torch.Generator().manual_seed(m + n + k)
    pair = [torch.randn(rows, k, generator=generator) for rows in (m, n)]
    powers = [torch.randint(-spread, 1, each.shape, generator=generator) for each in pair]
    pair = [each * 2.0**power for each, power in zip(pair, powers, strict=True)]
    return [fb.fake_quantize(each, grid) for each in pair] if grid else pair


def check(x, w, accumulator, backends, **options):
    values = [
        t.dequantize(torch.float32) if isinstance(t, fb.QuantizedTensor) else t for t in (x, w)
    ]
    wanted = expected(*values, accumulator)
    for device in backends():
        y = fb.linear(x.to(device), w.to(device), accumulator=accumulator, **options)
        assert_same(y, wanted)


@pytest.mark.parametrize("rounding", ROUNDINGS)
@pytest.mark.parametrize("name", ["e5m10", "bf16", "e4m3", "f32", "hif8", "fixed12.6", "nf4"])
def test_every_kind_of_format_in_every_mode(name, rounding, backends):
    # Short operands make ties, and those of far-apart sizes make sums that no float holds.
    x, w = map(
        torch.cat, zip(operands(2, 4, 35, "e4m3"), operands(1, 5, 35, spread=30), strict=True)
    )
    for chunk in (1, 3):
        check(x, w, fb.Accumulator(name, rounding, chunk, seed=2**63 + 5), backends)


@pytest.mark.parametrize("rounding", ROUNDINGS[:6])
@pytest.mark.parametrize("name", ["e5m10", "e8m14", "e8m21", "e8m22"])
def test_a_sum_beside_a_tie_or_a_value_is_rounded_once(name, rounding, backends):
    step = 2.0 ** -fb.scheme(name).element.man
    # (1 + h)(1 - h) is 1 - 2^-40, and 2^-80 squared is too small for float32.
    h = 2.0**-20
    x = [[sign * first, sign * (1 + h)] for sign in (1, -1) for first in (1, 1 + step, 2**-24, 0)]
    w = [[1, size * hair] for size in (step / 2, -step / 2, step, 1) for hair in (1 - h, 1)]
    check(torch.tensor(x), torch.tensor(w), fb.Accumulator(name, rounding), backends)
    x = torch.tensor([[first, 2.0**-80] for first in (0, 1, -1)])
    check(
        x, torch.tensor([[1, 2.0**-80], [1, -(2.0**-80)]]), fb.Accumulator(name, rounding), backends
    )


@settings(max_examples=25)
@given(
    name=st.sampled_from(["e5m10", "e6m9", "e5m2fnuz", "e3m0", "tf32", "int16", "fixed32.20"]),
    rounding=st.sampled_from(ROUNDINGS),
    chunk=st.sampled_from([1, 1, 2, 5, 32, 33, 2**40]),
    size=st.tuples(st.integers(1, 3), st.integers(1, 19), st.integers(1, 70)),
    grid=st.sampled_from([None, "bf16", "e2m1"]),
)
def test_any_size_and_chunk(name, rounding, chunk, size, grid):
    accumulator = fb.Accumulator(name, rounding, chunk, seed=3)
    check(*operands(*size, grid), accumulator, lambda: ["cpu"], out_dtype=torch.float64)


@pytest.mark.parametrize("rounding", ["nearest_even", "stochastic"])
def test_blocks_batches_and_strides_change_no_bit(rounding, backends):
    accumulator = fb.Accumulator("e5m10", rounding, seed=1)
    x, w = operands(66, 131, 3)
    wanted = expected(x, w, accumulator)
    for device in backends():
        a, b = x.to(device), w.to(device)
        assert_same(fb.linear(a.t().contiguous().t(), b, accumulator=accumulator), wanted)
        batched = fb.matmul(a.view(2, 33, 3), b.t().repeat(2, 1, 1), accumulator=accumulator)
        assert_same(batched.flatten(0, 1), wanted)
        plan = Gemm(torch.float32, torch.float32, accumulator=accumulator)
        ends = torch.tensor([5, 66], dtype=torch.int32, device=device)
        assert_same(plan(a, b.t().expand(2, 3, 131), offsets=ends), wanted)


def test_a_convolution_takes_its_groups_taps_and_channels_in_order(device):
    accumulator = fb.Accumulator("e5m3", "stochastic", 2, seed=4)
    x, w = (each.view(-1, 3, 2, 2) for each in operands(8, 5, 12))
    y = fb.conv2d(
        x.view(4, 6, 2, 2).to(device),
        w.repeat(2, 1, 1, 1).to(device),
        groups=2,
        accumulator=accumulator,
    )
    patches = x.view(4, 2, 3, 2, 2).permute(1, 0, 3, 4, 2).reshape(8, 12)
    wanted = expected(patches, w.permute(0, 2, 3, 1).flatten(1), accumulator)
    assert_same(y.view(4, 2, 5).transpose(0, 1).flatten(0, 1), wanted)


def test_a_long_sum_stalls_unless_it_is_chunked_or_stochastic(device):
    ones = torch.ones(1, 4096, device=device)

    def total(*arguments, **keywords):
        accumulator = fb.Accumulator("e5m10", *arguments, **keywords)
        return fb.linear(ones, ones.expand(64, -1), accumulator=accumulator).mean().item()

    assert (total(), total(chunk=2)) == (2048, 4096)
    assert total("stochastic", seed=0) == pytest.approx(4096, abs=25)


@pytest.mark.parametrize("chunk", [1, 2])
@pytest.mark.parametrize("overflow", ["saturate", "special"])
@pytest.mark.parametrize("name", ["e5m10", "e4m3", "bf16"])
def test_overflow_and_nan(name, overflow, chunk, backends):
    x = torch.tensor([[300, 300, -300], [3e38, 3e38, 0], [math.inf, 1, 1], [1, math.nan, 1]])
    w = torch.tensor([[200.0, 200, 200], [0, -1, 1], [-3e38, 1, 1]])
    for rounding in ("nearest_even", "toward_zero"):
        check(x, w, fb.Accumulator(name, rounding, chunk, overflow=overflow), backends)


@pytest.mark.parametrize("name", ["e5m10", "e4m3", "e2m1"])
def test_by_default_a_sum_overflows_as_its_format_does(name, gpu):
    element = fb.scheme(name).element
    half_step = 2.0 ** (math.frexp(element.max)[1] - 2 - element.man)
    ends = [half_step * 0.99, half_step, half_step * 1.01, 3e38, math.inf, math.nan, -element.max]
    x = torch.tensor([[element.max, end, 0] for end in ends] + [[-1e-30, -1e-30, -0.0]])
    w = torch.tensor([[1.0, 1, 1], [-1, -1, 1]])
    y = fb.linear(x.to(gpu), w.to(gpu), accumulator=fb.Accumulator(name))
    assert_same(y, expected(x, w, fb.Accumulator(name, overflow="special")))
    assert_same(y[3, 0], {"e5m10": math.inf, "e4m3": math.nan, "e2m1": 6}[name])


@pytest.mark.parametrize(
    "schemes", [("int8:row", "int8:row"), ("uint8:zp", "nvfp4"), ("hif8", "nf4")]
)
def test_a_quantized_operand_counts_as_its_values(schemes, backends):
    check(*map(fb.quantize, operands(3, 9, 50), schemes), HALF, backends)


def test_wide_operands_keep_their_digits(backends):
    x, w = (each.double() / 3 for each in operands(2, 3, 9))
    check(x, w, fb.Accumulator("fixed32.26"), backends)


def test_a_plan_saturates_a_sum_of_integers(device):
    a = torch.tensor([[127, 127, 127, -127]], dtype=torch.int8, device=device)
    b = torch.full((4, 1), 127, dtype=torch.int8, device=device)
    plan = Gemm(torch.int8, torch.int8, accumulator=fb.Accumulator("int16"))
    assert plan(a, b).tolist() == [[32767 - 127 * 127]]
    assert pickle.loads(pickle.dumps(plan)).accumulator == plan.accumulator


def test_the_epilogue_follows_the_sum(device):
    x, w = (each.to(device) for each in operands(5, 7, 20))
    bias, plain = w[:, 0], fb.linear(x, w, accumulator=HALF)
    assert_same(fb.linear(x, w, bias, activation="relu", accumulator=HALF), (plain + bias).relu())
    q = fb.linear(x, w, out_scheme="int8", out_scale=0.1, accumulator=HALF)
    assert torch.equal(q.codes(), fb.quantize(plain, "int8", scale=0.1).codes())
    assert_same(fb.linear(x[:, :0], w[:, :0], bias, accumulator=HALF), bias.expand(5, 7))
    assert fb.linear(x[:0], w, accumulator=HALF).shape == (0, 7)


def test_gradients_pass_straight_through_with_the_same_random_bits(device):
    x, w = (each.to(device) for each in operands(40, 30, 20))
    accumulator = fb.Accumulator("e4m1", "stochastic")
    y = fb.linear(x.requires_grad_(), w, activation="relu", accumulator=accumulator)
    y.sum().backward()
    torch.testing.assert_close(x.grad, (y > 0).float() @ w)


def test_it_compiles_and_each_call_draws_new_bits(device):
    def twice(x, w):
        drawing = fb.Accumulator(fb.Float(5, 2), "stochastic", 2)
        fixed = fb.matmul(x, w.t(), accumulator=HALF)
        return fixed, fb.linear(x, w, accumulator=drawing), fb.linear(x, w, accumulator=drawing)

    x, w = (each.to(device) for each in operands(8, 8, 20))
    results = []
    for function in (twice, torch.compile(twice, fullgraph=True, backend="aot_eager")):
        torch.manual_seed(0)
        results.append(function(x, w))
    assert all(map(torch.equal, *results))
    assert not torch.equal(*results[1][1:])


def test_aligned_copies_keep_the_gaps_of_a_result():
    x, w = operands(4, 3, 6)
    x, whole = x[:, ::2], torch.full((4, 7), 9.0)
    plan, out = Gemm(torch.float32, torch.float32, accumulator=HALF), whole[:, 1::2]
    misaligned = torch.frombuffer(bytearray(4 * 24 + 1), dtype=torch.float32, offset=1)
    b = misaligned[: w[:, :3].numel()].view(w[:, :3].shape).copy_(w[:, :3]).t()
    assert "copied back" in fb.explain(plan, x, b, out=out)
    plan(x, b, out=out)
    assert_same(out, expected(x, w[:, :3], HALF))
    assert (whole[:, ::2] == 9).all()


def test_explain(device):
    x = torch.ones(4, 4, device=device)
    text = fb.explain(fb.linear, x, x, accumulator=fb.Accumulator("e5m10", chunk=2))
    assert "accumulator kernel" in text
    assert ("float64 accumulator kernel on the CPU" in text) == (device == "cpu")


@pytest.mark.slow
@pytest.mark.parametrize("arch", [80, 90, 100, 120])
def test_the_gpu_kernel_compiles(arch):
    accumulator = fb.Accumulator("fixed32.8", "up", 4) if arch == 80 else HALF
    tile = None if arch == 90 else (16, 16, 16)
    plan = Gemm(torch.float32, torch.float32, accumulator=accumulator, tile=tile, arch=arch)
    binary = compile_kernel(plan.source, target_of(arch))
    assert (binary.name, binary.spilled_bytes) == ("fewbits_gemm_accumulate", 0)


@pytest.mark.slow
@pytest.mark.parametrize("accumulator", [HALF, fb.Accumulator("e4m3", "stochastic", 3, seed=-9)])
def test_the_gpu_kernel_in_the_emulator(accumulator):
    x, w = operands(35, 33, 37, "e5m2", spread=20)
    # Beside a tie, on either side of it.
    x[:2], w[:2] = 0, 0
    x[:2, 0], x[:2, 1] = torch.tensor([1 + 2**-10, -1]), 1 + 2**-20
    w[:2, 0], w[:2, 1] = 1, torch.tensor([1 - 2**-20, -1]) * 2**-11
    plan = Gemm(torch.float32, torch.float32, accumulator=accumulator, tile=(32, 32, 16))
    with emulated():
        assert plan.kernel(x, w.t()).name == "accumulator"
        y = plan(x, w.t())
    assert_same(y, plan(x, w.t()))
    assert_same(y[:3], expected(x[:3], w, accumulator))


def test_it_is_a_value():
    accumulator = fb.Accumulator("HiF8", chunk=4, overflow="SPECIAL", seed=3)
    assert repr(accumulator) == "Accumulator('hif8', 'nearest_away', 4, overflow='special', seed=3)"
    assert pickle.loads(pickle.dumps(accumulator)) == copy.deepcopy(accumulator) == accumulator
    assert len({HALF, fb.Accumulator(torch.float16, "nearest_even"), accumulator}) == 2


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: fb.Accumulator("mxfp4"), "format must be an element format"),
        (lambda: fb.Accumulator(None), "format must be an element format"),
        (lambda: fb.Accumulator("e5m10", "round"), "rounding is 'round'"),
        (lambda: fb.Accumulator("e5m10", chunk=0), "chunk is 0"),
        (lambda: fb.Accumulator("e5m10", overflow="wrap"), "overflow is 'wrap'"),
        (lambda: fb.Accumulator("e5m10", seed=0.5), "seed must be an integer"),
        (lambda: fb.linear(*operands(1, 1, 1), accumulator="e5m10"), "linear: accumulator is"),
        (lambda: Gemm("int8", "int8", accumulator=HALF, split_k=2), "split_k must be 1"),
        (lambda: Gemm("int8", "int8", accumulator=HALF, op_class=fb.OpClass.TensorOp), "Simt"),
        (lambda: Gemm(fb.dtype.cf32, fb.dtype.cf32, accumulator=HALF).kernel(), "complex"),
        (lambda: fb.test.gemm.check(Gemm("int8", "int8", accumulator=HALF)), "accumulator"),
    ],
)
def test_refusals(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()
