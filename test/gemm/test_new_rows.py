"""A call that differs from an earlier one only in its rows reuses that one's plan."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, strategies as st

import fewbits as fb
from fewbits._ops import LARGEST_EXTENT, cache
from fewbits.gemm import Gemm
from fewbits.gemm._gpu import pieces
from fewbits.gemm._gpu.ranges import end_of_range
from gemm.products import assert_exact, exact, random, wide

BF16, F32, N, K = torch.bfloat16, torch.float32, 64, 128
SWIGLU = fb.Expression(lambda gate, up: F.silu(gate) * up)
SCALED = fb.Expression(lambda y, rows, columns: y * rows + columns)


@pytest.fixture
def full_plans(monkeypatch):
    """Lists the shapes of A that were planned in full."""
    seen, plan = [], cache.plan
    monkeypatch.setattr(cache, "plans", {})
    monkeypatch.setattr(cache, "plan", lambda *x: seen.append(tuple(x[1].a.shape)) or plan(*x))
    return seen


def weight(scheme, device, seed=0):
    return random(scheme, (N, K), device, seed)


# Each takes a function that makes a tensor with the call's leading axes, and the device.
CALLS = {
    "weights only": lambda new, on: fb.linear(new(BF16, K), weight("int4:32", on)),
    "a bias and a residual": lambda new, on: fb.linear(
        new(BF16, K), weight("nvfp4", on), random(BF16, (N,), on), residual=new(BF16, N)
    ),
    "rows with gaps": lambda new, on: fb.linear(new(BF16, 2 * K)[..., :K], weight("int4:32", on)),
    "a quantized input": lambda new, on: fb.linear(new("int8:row:zp", K), weight("int8:row", on)),
    "two levels": lambda new, on: fb.linear(new("nvfp4", K), weight("nvfp4", on)),
    **{
        f"in_scheme {scheme}": lambda new, on, scheme=scheme: fb.linear(
            new(BF16, K), weight("e4m3:row", on), in_scheme=scheme
        )
        for scheme in ("e4m3:row", "e4m3:tensor", "mxfp8", "hif4", "int8:48", "int3:row:zp")
    },
    "given scales": lambda new, on: fb.linear(
        *(new(BF16, K), weight("int8:row", on)),
        **{"in_scheme": "int8", "in_scale": 0.03, "out_scheme": "int8", "out_scale": 0.5},
    ),
    "a second pass": lambda new, on: fb.linear(
        new(BF16, K), weight("int4:32", on), out_scheme="int8:row"
    ),
    "an epilogue": lambda new, on: fb.linear(
        new(BF16, K),
        weight("int4:32", on),
        epilogue=SCALED,
        inputs=(new(F32, 1), random(F32, (N,), on)),
    ),
    "a rotated weight": lambda new, on: fb.linear(new(BF16, K), weight("int4:32:had32", on)),
    "a transposed weight": lambda new, on: fb.matmul(new(F32, N), weight("nf4", on)),
}


def maker(leading, device):
    return lambda kind, width: random(kind, (*leading, width), device)


def same(x, y):
    return x.shape == y.shape and x.stride() == y.stride() and torch.equal(wide(x), wide(y))


def assert_reused(call, device, full_plans, every_leading):
    found = [call(maker(each, device), device) for each in every_leading]
    assert len(full_plans) == 1
    for leading, y in zip(every_leading, found, strict=True):
        cache.plans.clear()
        assert same(y, call(maker(leading, device), device))


@pytest.mark.parametrize("name", CALLS)
def test_new_rows_give_the_bits_of_a_plan_of_their_own(name, device, full_plans):
    assert_reused(CALLS[name], device, full_plans, [(1, 5), (3, 1), (2, 35), (1, 2), (7, 43)])


@pytest.mark.parametrize("name", ["a bias and a residual", "a transposed weight"])
def test_a_gpus_kernels_take_fewer_rows_than_were_planned(name, gpu, full_plans):
    assert_reused(CALLS[name], gpu, full_plans, [(40,), (33,), (64,), (3,)])


def test_weights_that_share_a_launch_take_new_rows(gpu, full_plans):
    def call(new, on):
        weights = weight("e4m3:row", on), weight("e4m3:row", on, seed=1)
        return fb.linear(new("e4m3:row", K), weights, epilogue=SWIGLU, out_scheme="mxfp8")

    assert_reused(call, gpu, full_plans, [(40,), (33,), (61,)])


def test_pieces_past_the_last_row_are_left_out(gpu, monkeypatch):
    monkeypatch.setattr(pieces, "SCRATCH_BYTES", 64 << 10)
    w = exact("int4:32", (K, N), gpu)
    for m in (640, 513):
        x = exact("int4:32", (m, K), gpu)
        assert "holds pieces" in fb.explain(fb.matmul, x, w)
        assert_exact(fb.matmul(x, w), wide(x) @ wide(w))


def test_groups_take_new_rows(gpu, full_plans):
    plan, stack = Gemm(BF16, "int4:32", BF16), exact("int4:32", (3, N, K), gpu).transpose(1, 2)
    for m in (40, 37, 60):
        x, offsets = exact(BF16, (m, K), gpu), torch.tensor([9, 9, m - 2], dtype=torch.int32)
        parts = wide(x[:9]) @ wide(stack)[0], wide(x[9:-2]) @ wide(stack)[2], wide(x[-2:, :N]) * 0
        assert_exact(plan(x, stack, offsets=offsets.to(gpu)), torch.cat(parts))
    assert len(full_plans) == 1


def test_what_depends_on_the_rows_is_planned_again(device, full_plans):
    w = exact("int8:row", (N, K), device)
    inputs = [
        lambda m: exact(F32, (K, m), device).t(),
        lambda m: exact(F32, (2, m + 1, K), device)[:, :m],
        lambda m: exact("int8:16x16", (m, K), device),
    ]
    for make in inputs:
        for m in (8, 40, 1):
            assert_exact(fb.linear(make(m), w), wide(make(m)) @ wide(w).t())
    # One row of a transposed matrix, or of each of two, is an ordinary input.
    assert len(full_plans) == 9


def test_new_rows_are_checked_against_the_other_tensors(device):
    w, new = weight("int8:row", device), maker((4,), device)
    scales = {"in_scheme": "int8:row", "in_scale": new(F32, 1).abs()}
    for keywords in ({"residual": new(F32, N)}, scales):
        fb.linear(new(F32, K), w, **keywords)
        with pytest.raises(ValueError, match=r"residual|in_scale"):
            fb.linear(random(F32, (5, K), device), w, **keywords)
    assert fb.linear(torch.empty(0, K, device=device), w).shape == (0, N)


@given(st.integers(1, 9000) | st.integers(1, LARGEST_EXTENT))
def test_a_range_ends_close_to_its_members(m):
    end = end_of_range(m)
    assert m <= end <= min(max(2 * m - 1, 1) if m <= 1024 else 1.125 * m, LARGEST_EXTENT)
    assert end_of_range(end) == end == end_of_range((m + end) // 2)


def test_scales_of_columns_take_new_rows(device, full_plans):
    def call(new, on):
        return fb.linear(new(BF16, K), weight("int8:row", on), in_scheme="int8:axis1")

    assert_reused(call, device, full_plans, [(5,), (2,), (70,)])
