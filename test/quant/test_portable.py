"""The portable path gives the native bytes, with no float64 and no 8-bit float dtype."""

from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given, strategies as st
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import fewbits as fb
import reference
import strategies
from fewbits._quant import by_way_of_cpu, eager, portable
from fewbits._quant.portable.arithmetic import is_exact
from fewbits._quant.recipe import Given, recipe_of
from quant.checks import without_kernels
from reference import ROUNDINGS, assert_same


def results(x, scheme, **options):
    q = fb.quantize(x, scheme, **options)
    is_plain = q.scheme.block is None
    dtype = torch.float64 if is_plain and q.scheme.element.bits > 25 else torch.float32
    dtype = torch.float64 if x.dtype == torch.float64 or isinstance(scheme, fb.Fixed) else dtype
    leaf = x.clone().requires_grad_()
    y = fb.fake_quantize(leaf, scheme, **options, out_dtype=dtype, clip_grad=True)
    (unclamped,) = torch.autograd.grad(y, leaf, torch.ones_like(y))
    stored = [buffer for buffer in q._buffers if buffer is not None]
    return [y, q.dequantize(dtype), unclamped, *stored]


def check(x, scheme, **options):
    native = results(x, scheme, **options)
    with without_kernels():
        for actual, expected in zip(results(x, scheme, **options), native, strict=True):
            assert_same(actual, expected, x if actual.shape == x.shape else None)


@pytest.mark.parametrize("case", reference.load_cases("schemes.npz"), ids=lambda case: case["name"])
def test_vectors(case, device):
    x = case["x"].to(device)
    with without_kernels():
        q = fb.quantize(x, case["scheme"], **case["kwargs"])
        assert_same(q.codes(), case["codes"])
        assert_same(q.dequantize(), case["y"])
    check(x, case["scheme"], **case["kwargs"])


@given(
    strategies.formats(),
    st.sampled_from(ROUNDINGS),
    st.sampled_from([None, "saturate", "special"]),
    st.booleans(),
)
@strategies.examples(200)
def test_any_cast(device, element, rounding, overflow, is_double):
    patterns = np.random.default_rng(0).integers(0, 2**32, 500, dtype=np.uint32).view(np.float32)
    x = torch.cat([reference.every_value(torch.bfloat16)[::8].float(), torch.from_numpy(patterns)])
    scheme = fb.Scheme(element) if isinstance(element, fb.Int) else element
    x = x.to(device, torch.float64 if is_double else torch.float32)
    check(x, scheme, rounding=rounding, overflow=overflow, seed=2**64 - 9, offset=5)


@given(st.data())
@strategies.examples(200)
def test_any_scheme(device, data):
    shape = data.draw(st.lists(st.sampled_from([1, 2, 5, 16, 33]), min_size=1, max_size=3))
    scheme = data.draw(strategies.schemes(len(shape), searches=True))
    x = torch.randn(shape, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    x = (x * data.draw(st.sampled_from([1, 1, 1e-39, 1e37]))).permute(
        data.draw(st.permutations(range(len(shape))))
    )
    x[(0,) * x.dim()] = data.draw(st.sampled_from([1.0, 1.0, 0.0, np.inf, np.nan]))
    options = {"rounding": data.draw(st.sampled_from([None, *ROUNDINGS])), "seed": 1}
    if data.draw(st.booleans()):
        options["scale"] = data.draw(st.sampled_from([0.0, 0.03, 1e-40]))
        options["global_scale"] = 0.7 if scheme.global_scale else None
    if scheme.zero_point:
        options["zero_point"] = data.draw(st.sampled_from([None, None, 0, 1.3]))
    dtype = data.draw(st.sampled_from([torch.float32, torch.bfloat16, torch.float64]))
    check(x.to(device, dtype), scheme, **options)


def test_a_given_zero_point_may_lie_outside_a_narrowed_range(device):
    x = torch.tensor([[30.0, 31.5], [29.0, 35.0]], device=device)
    check(x, "uint8[50,80]:row:zp", scale=0.5, zero_point=0)
    with without_kernels():
        assert torch.equal(
            fb.quantize(x, "uint8[50,80]:row:zp", scale=0.5, zero_point=0).dequantize(), x
        )


@pytest.mark.parametrize("scheme", ["int4:mse", "int4:70x70:mse", "nvfp4:mse"])
def test_mse_sums_in_the_native_order(scheme, device):
    check(torch.randn(100, 130, generator=torch.Generator().manual_seed(1)).to(device), scheme)


@pytest.mark.parametrize(
    "scheme", ["hif8", "e8m0", "nvfp4:mse", "mxfp8", "nf4", "int4:32:zp", "fixed8.4"]
)
def test_it_uses_only_dtypes_that_every_device_has(scheme):
    seen = set()

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            seen.update(t.dtype for t in tree_leaves(result) if isinstance(t, torch.Tensor))
            return result

    x, recipe = torch.randn(4, 64), recipe_of(fb.scheme(scheme), "stochastic", is_portable=True)
    packing = eager.packing_for(x, recipe, Given())
    buffers = packing.allocate(x.device)
    with Watch():
        portable.quantize(recipe, packing, x, buffers, Given())
        portable.dequantize(recipe, packing, buffers, torch.empty_like(x))
        portable.fake_quantize(recipe, packing, x, torch.empty_like(x), None, Given())
    assert torch.float32 in seen
    assert seen <= {torch.float32, torch.bool, torch.uint8, torch.int32, torch.int64}


class Sloppy(TorchDispatchMode):
    """A device that divides by a reciprocal, or that flushes subnormal results."""

    def __init__(self, fault):
        super().__init__()
        self.fault = fault

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if self.fault == "division" and func is torch.ops.aten.div.Tensor:
            return args[0] * args[1].reciprocal()
        result = func(*args, **(kwargs or {}))
        is_flushed = self.fault == "subnormal" and func is torch.ops.aten.mul.Tensor
        return result * (result.abs() >= 2.0**-126) if is_flushed else result


@pytest.mark.parametrize("fault", ["division", "subnormal"])
def test_a_device_with_other_arithmetic_is_found_out_once(fault):
    x = torch.ones(1)
    is_exact.cache_clear()
    assert eager.backend_for(x, is_portable=True) is portable
    is_exact.cache_clear()
    try:
        with Sloppy(fault), pytest.warns(UserWarning, match=fault):
            eager.backend_for(x, is_portable=True)
        assert eager.backend_for(x, is_portable=True) is by_way_of_cpu
    finally:
        is_exact.cache_clear()


@pytest.mark.parametrize("scheme", ["hif8", "nvfp4", "int4:8:zp"])
def test_such_a_device_gets_the_same_bits_by_way_of_the_cpu(scheme, device):
    x = torch.randn(24, 40, generator=torch.Generator().manual_seed(0)).to(device).t()
    seed, scale = torch.tensor(5, device=device), torch.tensor(0.1, device=device)
    for options in ({}, {"rounding": "stochastic", "seed": seed, "global_scale": scale}):
        native = [*results(x, scheme, **options), *fb.min_max(x)]
        with mock.patch.object(eager, "backend_for", return_value=by_way_of_cpu):
            found = [*results(x, scheme, **options), *fb.min_max(x)]
        for pair in zip(found, native, strict=True):
            assert_same(*pair)
