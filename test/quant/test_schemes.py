"""Scaled schemes against the shared vectors, torchao and a NumPy rendering of the procedure."""

import numpy as np
import pytest
import torch
from hypothesis import given, strategies as st

import fewbits as fb
import reference
import strategies
from reference import ROUNDINGS, assert_same, every_value

DTYPES = [torch.float32, torch.bfloat16, torch.float16]


def sample(shape, seed=0, dtype=torch.float32):
    """Normal data whose size varies from place to place."""
    generator = torch.Generator().manual_seed(seed)
    sizes = torch.randn(shape, generator=generator).exp()
    return (torch.randn(shape, generator=generator) * sizes).to(dtype)


def check(x, scheme, device, rounding=None, **options):
    wanted = reference.quantize(x.float().contiguous().numpy(), scheme, rounding, **options)
    x = torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=device).copy_(x)
    q = fb.quantize(x, scheme, rounding=rounding, **options)
    for part, expected in zip((q.scale, q.zero_point, q.global_scale), wanted[1:], strict=True):
        assert (part is None) == (expected is None)
        if part is not None:
            assert_same(part, expected)
    narrowed = torch.from_numpy(np.asarray(wanted[0])).to(x.dtype)
    assert_same(q.dequantize(torch.float32), wanted[0], x)
    assert_same(q.dequantize(), narrowed, x)
    assert_same(fb.fake_quantize(x, scheme, rounding=rounding, **options), narrowed, x)


@pytest.mark.parametrize("case", reference.load_cases("schemes.npz"), ids=lambda case: case["name"])
def test_vectors(case, backend):
    options = {
        name: torch.tensor(value, device=backend) if isinstance(value, list) else value
        for name, value in case["kwargs"].items()
    }
    for dtype in [torch.float32, torch.bfloat16][: 1 + case["name"].endswith("_bf16")]:
        x = case["x"].to(backend, dtype)
        q = fb.quantize(x, case["scheme"], **options)
        assert_same(q.codes(), case["codes"], x)
        for part in {"scale", "zero_point", "global_scale"} & set(case):
            assert_same(getattr(q, part).float().flatten(), case[part].flatten())
        assert_same(q.dequantize(torch.float32), case["y"], x)
        fake = fb.fake_quantize(x, case["scheme"], **options, out_dtype=torch.float32)
        assert_same(fake, case["y"], x)


@given(st.data())
@strategies.examples(150)
def test_any_scheme_shape_and_stride(backend, data):
    sizes = st.sampled_from([1, 2, 3, 5, 8, 16, 24, 33, 64])
    shape = data.draw(st.lists(sizes, min_size=1, max_size=4).filter(lambda s: np.prod(s) < 50_000))
    scheme = data.draw(strategies.schemes(len(shape)))
    order = data.draw(st.permutations(range(len(shape))))
    x = sample([shape[axis] for axis in order], data.draw(st.integers(0, 99)))
    x = (x * data.draw(st.sampled_from([1, 1, 1e-3, 1e-38, 1e36]))).permute(*np.argsort(order))
    x = x.to(data.draw(st.sampled_from(DTYPES)))
    if data.draw(st.booleans()):
        x[(0,) * x.dim()] = data.draw(
            st.sampled_from([0.0, -0.0, np.inf, np.nan, -np.nan, -np.inf])
        )
    rounding = data.draw(st.sampled_from([None, *ROUNDINGS]))
    check(
        x,
        scheme,
        backend,
        rounding,
        seed=2**63 + 5,
        offset=data.draw(st.sampled_from([0, 3, 2**40])),
    )


@pytest.mark.parametrize(
    ("scheme", "shape"),
    [
        ("int8", (700_001,)),
        ("int4:32:zp", (300_003,)),
        ("int3:3:zp", (30_001, 9)),
        ("int5:row", (3, 70_001)),
        ("int8:row", (20, 16384)),
        ("int8:row", (5, 32768)),
        ("int8:row", (3, 65544)),
        ("e4m3:row", (40, 4104)),
        ("e4m3:row", (300, 576)),
        ("uint8:axis1:zp", (9, 5, 64, 96)),
        ("int4:axis-1", (40_000, 6)),
        ("int4:128:zp", (200, 1280)),
        ("e4m3:128", (200, 1288)),
        ("e4m3:128x128", (2, 300, 520)),
        ("e4m3:128x128", (384, 512)),
        ("int6:24x40", (100, 1000)),
        ("mxfp4:along0", (1000, 200)),
        ("mxfp8", (130, 2048)),
        ("int8:row", (6, 8192)),
        ("uint2:64:zp", (37, 192)),
        ("int3:32:zp", (37, 192)),
        ("mxfp6", (130, 2056)),
        ("nvfp4", (130, 2048)),
        ("hif8:row", (70, 2048)),
        ("nf4", (70, 2048)),
    ],
    ids=str,
)
@pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)
def test_tensors_that_span_many_tasks(scheme, shape, dtype, device):
    for rounding in (None, "stochastic"):
        check(sample(shape, dtype=dtype), scheme, device, rounding, seed=3)


@pytest.mark.parametrize(
    "scheme",
    [
        *("mxfp8", "mxfp4:rceil", "mxint8", "e5m2:64", "e2m1:16:e8m0:global", "e2m1:48:bf16"),
        *("int8[-100,90]:32", "int4:16", "uint8:32:zp", "int4:64:f16:zp", "fixed4.-3:16"),
    ],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_the_usual_encodings_on_every_finite_half(scheme, dtype, backends):
    """The CPU has loops of their own for these. Each block spans about ten binades."""
    values = every_value(torch.float16 if dtype == torch.float16 else torch.bfloat16).to(dtype)
    values = values[values.isfinite()]
    noise = torch.rand(len(values), generator=torch.Generator().manual_seed(0))
    x = values[(values.abs().double().log2() + 10 * noise).argsort()].view(-1, 256)
    expected = torch.from_numpy(reference.quantize(x.float().numpy(), scheme)[0])
    for device in backends():
        assert_same(fb.quantize(x.to(device), scheme).dequantize(torch.float32), expected, x)


@pytest.mark.parametrize(
    "scheme", ["mxfp8", "mxfp8:rceil", "mxfp8_e5m2:even", "e3m4:32:e8m0:ceil", "e2m5:32:e8m0"]
)
def test_microscaling_every_bfloat16_under_a_largest_one(scheme, backends):
    """AVX-512 rounds these as 16-bit integers, until it meets a NaN or a tiny scale."""
    patterns = torch.arange(0x4080, dtype=torch.int16)
    values = torch.cat([patterns, patterns | -0x8000]).view(torch.bfloat16)
    values = torch.cat([values, values.new_zeros(-len(values) % 31 + 62)]).view(-1, 31)
    for top, exponent in (
        (3.98, 0),
        (3.0, -100),
        (2.0, -113),
        (2.0, -126),
        (3.5, 126),
        (torch.nan, 0),
    ):
        x = torch.cat([values.new_full((len(values), 1), top), values], 1)
        x = torch.where(x.abs() > top, top, x) * 2.0**exponent
        x[:100, 0], x[-2:] = x[:100, 0].nan_to_num(1), 0
        expected = torch.from_numpy(reference.quantize(x.float().numpy(), scheme)[0])
        for device in backends():
            assert_same(fb.quantize(x.to(device), scheme).dequantize(torch.float32), expected, x)


@pytest.mark.parametrize("scheme", ["mxfp8", "e4m3:128", "int4:128:zp"])
def test_codes_that_are_stored_past_the_cache(scheme, backends):
    """Those of a tensor this large are."""
    part = sample((8, 4096), dtype=torch.bfloat16)
    x, expected = part.repeat(400, 1), fb.quantize(part, scheme).codes().repeat(400, 1)
    for _ in backends():
        assert torch.equal(fb.quantize(x, scheme).codes(), expected)


def test_division_is_correctly_rounded_on_every_tie(device):
    """A reciprocal would move the quotients that lie on a tie, or next to one."""
    generator = torch.Generator().manual_seed(0)
    scale = torch.rand(20_000, 1, generator=generator) + 0.5
    scale *= 2.0 ** torch.randint(-60, 60, scale.shape, generator=generator)
    x = (torch.randint(-127, 127, (20_000, 16), generator=generator) + 0.5) * scale
    x = torch.cat([x, x.nextafter(x * 2), x.nextafter(x * 0)], dim=1)
    codes = fb.quantize(x.to(device), "int8:row", scale=scale.to(device)).codes()
    assert torch.equal(codes.cpu(), (x / scale).round().to(torch.int8))


def test_float64_divides_in_float64(device):
    x = torch.tensor([2.5 + 2.0**-40, 2.5, 127.0], dtype=torch.float64, device=device)
    assert fb.quantize(x, "int8").codes().tolist() == [3, 2, 127]
    assert fb.quantize(x.float(), "int8").codes().tolist() == [2, 2, 127]
    assert fb.fake_quantize(x, "int8", scale=1.0, zero_point=-2).tolist() == [3, 2, 127]


@pytest.mark.parametrize("name", ["mxfp8", "mxfp8_e5m2", "mxfp6", "mxfp6_e2m3", "mxfp4"])
@pytest.mark.parametrize("rule", ["floor", "ceil", "even", "rceil"])
def test_mx_equals_torchao(name, rule, device):
    mx = pytest.importorskip("torchao.prototype.mx_formats.mx_tensor")
    element = {
        "mxfp8": torch.float8_e4m3fn,
        "mxfp8_e5m2": torch.float8_e5m2,
        "mxfp6": "fp6_e3m2",
        "mxfp6_e2m3": "fp6_e2m3",
        "mxfp4": torch.float4_e2m1fn_x2,
    }[name]
    x = sample((64, 256), dtype=torch.bfloat16)
    scales, codes = mx.to_mx(x, element, 32, mx.ScaleCalculationMode[rule.upper()])
    q = fb.quantize(x.to(device), f"{name}:{rule}").cpu()
    assert torch.equal(q.scale.view(torch.uint8), scales.view(torch.uint8))
    assert torch.equal(
        q.view(torch.uint8) if name == "mxfp4" else q.codes(), codes.view(torch.uint8)
    )


def test_nvfp4_equals_torchao(device):
    nvfp4 = pytest.importorskip("torchao.prototype.mx_formats.nvfp4_tensor")
    x = torch.randn(64, 256, generator=torch.Generator().manual_seed(0)).bfloat16()
    global_scale = nvfp4.per_tensor_amax_to_scale(x.abs().max())
    scales, codes = nvfp4.nvfp4_quantize(x, 16, global_scale)
    q = fb.quantize(x.to(device), "nvfp4").cpu()
    assert q.global_scale == global_scale
    assert torch.equal(q.scale.view(torch.uint8), scales.view(torch.uint8))
    assert torch.equal(q.view(torch.uint8), codes.view(torch.uint8))


@pytest.mark.parametrize(
    "scheme",
    ["int4:32", "int3:row:zp", "mxfp4", "nvfp4", "nf4", "int4:8x16:f16", "int2", "int4:16:along0"],
)
def test_mse_finds_the_best_of_its_candidates(scheme, backend):
    x = sample((40, 200))
    usual, best = fb.quantize(x, scheme), fb.quantize(x.to(backend), f"{scheme}:mse").cpu()
    extents = reference.block_shape(usual.scheme, x.shape)

    def error(y):
        return reference.per_block(np.add, (y.double() - x.double()).numpy() ** 2, extents)

    errors = []
    for sixteenths in (*range(8, 19), *range(20, 29, 2)):
        scale = usual.scale.float() * (sixteenths / 16)
        rounded = f"{scheme}:rceil" if scheme == "mxfp4" else scheme
        tried = fb.fake_quantize(x, rounded, scale=scale, global_scale=usual.global_scale)
        errors.append(error(tried))
    # The library sums in float32, so it may take either of two that are this close.
    np.testing.assert_allclose(error(best.dequantize()), np.min(errors, axis=0), rtol=1e-5)
    assert error(best.dequantize()).sum() < error(usual.dequantize()).sum()
    assert_same(best.scale, fb.quantize(x, f"{scheme}:mse").scale)
    assert_same(fb.fake_quantize(x.to(backend), f"{scheme}:mse"), best.dequantize())


def test_mse_sums_in_one_order_whatever_the_strides():
    assert fb.quantize(sample((40, 64)).t(), "int4:mse").is_contiguous()


@pytest.mark.parametrize("dtype", [*DTYPES, torch.float64], ids=str)
def test_min_max(dtype, backend):
    x = sample((301, 1001), dtype=dtype).to(backend)
    for view in (x, x.t(), x[::2, 1:], x.abs() + 1, -x.abs() - 1, x[3, 4], x.flatten()[:4096]):
        low, high = fb.min_max(view)
        assert (low.dtype, low.shape, low.device) == (dtype, (), x.device)
        assert (low, high) == (view.min(), view.max())
    zeros = torch.tensor([0.0, -0.0] * 32, dtype=dtype, device=backend)
    assert_same(torch.stack(fb.min_max(zeros)), [-0.0, 0.0])
    assert_same(torch.stack(fb.min_max(zeros[:3])), [-0.0, 0.0])
    for nan in (np.nan, -np.nan):
        x[100, 7] = nan
        assert torch.stack(fb.min_max(x)).isnan().all()


def test_scales_share_one_allocation(device):
    q = fb.quantize(sample((5, 48)).to(device), "nvfp4")
    assert q.scale.untyped_storage().data_ptr() == q.global_scale.untyped_storage().data_ptr()
    assert q.global_scale.data_ptr() == q.scale.data_ptr() + 16
    assert (q.scale.dtype, q.global_scale.dtype) == (torch.float8_e4m3fn, torch.float32)


def test_given_scales(device):
    x = torch.tensor([[1.0, -2.0, np.inf, np.nan], [3.0, 0.5, -0.0, 10.0]], device=device)
    assert_same(
        fb.fake_quantize(x, "e4m3", scale=0.0), [[0, -0.0, np.nan, np.nan], [0, 0, -0.0, 0]]
    )
    special = fb.fake_quantize(x, "e5m2:row", scale=[1.0, 0.5], overflow="special")
    assert_same(special, x)
    q = fb.quantize(x, "uint8", scale=0.5, zero_point=10)
    assert (str(q.scheme), q.codes()[0].tolist()) == ("uint8:zp", [12, 6, 255, 10])
    # One of the two given, and the other derived.
    assert fb.quantize(x[:, :2], "uint8:zp", scale=0.5).zero_point.item() == 4
    assert fb.quantize(x[:, :2], "uint4", zero_point=3).scale.item() == np.float32(5) / np.float32(
        15
    )
    # Per-block values are in row-major order whatever the tensor's strides.
    scale = torch.tensor([[1.0, 2.0], [4.0, 8.0]], device=device)
    assert torch.equal(fb.quantize(x.t().contiguous().t(), "int8:2", scale=scale).scale, scale)


def test_transposed_scales_are_refused(device):
    x, scale = torch.randn(4, 64, device=device), torch.rand(4, 2, device=device) + 0.5
    for shape in [(8,), (4, 2, 1), (1, 8), (2, 2, 2)]:
        assert torch.equal(fb.quantize(x, "int8:32", scale=scale.view(shape)).scale, scale)
    codes, weight = torch.ones_like(x, dtype=torch.int8), fb.quantize(x, "int8:row")
    for call in [
        lambda: fb.fake_quantize(x, "int8:32", scale=scale.t()),
        lambda: fb.quantize(x, "int8:32", scale=scale, zero_point=scale.t()[:, None]),
        lambda: fb.from_codes(codes, "int8:32", scale=scale.t()),
        lambda: fb.linear(x, weight, in_scheme="int8:32", in_scale=scale.t()),
    ]:
        with pytest.raises(ValueError, match=r"the shape \(2, (1, )?4\).*the blocks \(4, 2\)"):
            call()


@pytest.mark.parametrize("scheme", ["uint8:32:e4m3:zp:global", "uint4:16:f16:zp:global"])
def test_a_global_scale_leaves_room_for_a_block_that_spans_both_signs(scheme, device):
    x = torch.linspace(-3, 3, 16, device=device).repeat(2, 4)
    step = 6 / fb.scheme(scheme).element.max
    assert (fb.fake_quantize(x, scheme) - x).abs().max() <= 0.51 * step


def test_a_bad_given_scale_on_a_gpu_makes_its_block_nan(cuda):
    x = torch.ones(3, 8, device=cuda)
    scale, zero_point = x.new_tensor([1, -1, 1]), x.new_tensor([0, 0, 99]).int()
    y = fb.fake_quantize(x, "int4:row", scale=scale, zero_point=zero_point)
    assert y.isnan().all(1).tolist() == [False, True, True]
