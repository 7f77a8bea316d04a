"""Plain casts against gfloat, ml_dtypes and en_dtypes."""

import functools

import en_dtypes
import gfloat
import ml_dtypes
import numpy as np
import pytest
import torch
from hypothesis import assume, given, strategies as st

import fewbits as fb
import reference
import strategies
from reference import ROUNDINGS, assert_same, every_value

FLOATS = ["e4m3", "e5m2", "e3m2", "e2m3", "e2m1", "e4m3fnuz", "e3m0", "f16", "bf16", "tf32", "f32"]
FLOATS += ["binary8p2se"]
OTHERS = ["hif8", "nf4:none", "int8:none", "uint4:none", "int24:none", "fixed8.4", "fixed32.16"]
ML_DTYPES = [
    *("float8_e3m4", "float8_e4m3", "float8_e4m3fn", "float8_e4m3fnuz", "float8_e4m3b11fnuz"),
    *("float8_e5m2", "float8_e5m2fnuz", "float6_e2m3fn", "float6_e3m2fn", "float4_e2m1fn"),
    "bfloat16",
]
SEED = 0x1234_5678_9ABC_DEF0


def all_codes(element):
    """Every code, or for a wide format a seeded sample."""
    is_signed = isinstance(element, fb.Fixed) or (isinstance(element, fb.Int) and element.signed)
    count = len(element.values) if isinstance(element, fb.Table) else 2**element.bits
    if count <= 2**16:
        codes = torch.arange(count)
    else:
        codes = torch.randint(count - 1, (4096,), generator=torch.Generator().manual_seed(1))
        codes = torch.cat([codes, codes + 1])
    codes = codes - is_signed * count // 2
    if isinstance(element, fb.Int):
        return torch.cat([codes, torch.tensor(element.range)]).clamp(*element.range)
    return codes


@np.errstate(all="ignore")
def ties_and_neighbours(element, dtype):
    q = fb.from_codes(all_codes(element), fb.Scheme(element))
    values = np.unique(q.dequantize(torch.float64).numpy())
    values = values[np.isfinite(values)]
    values = np.r_[2 * values[0] - values[1], values, 2 * values[-1] - values[-2]]
    points = np.r_[values, (values[1:] + values[:-1]) / 2].astype(dtype)
    return np.r_[points, np.nextafter(points, dtype(np.inf)), np.nextafter(points, dtype(-np.inf))]


def random_floats(count):
    generator = np.random.default_rng(0)
    patterns = generator.integers(0, 2**32, count, dtype=np.uint32).view(np.float32)
    near = generator.standard_normal(count) * 2.0 ** generator.integers(-20, 18, count)
    specials = [0.0, -0.0, np.inf, -np.inf, np.nan, 2.0**-149, -(2.0**-149), 3.4e38, -3.4e38]
    return np.r_[patterns, near.astype(np.float32), np.float32(specials)]


@functools.cache
def inputs(name):
    element = fb.scheme(name).element
    single = np.r_[ties_and_neighbours(element, np.float32), random_floats(10_000)]
    double = ties_and_neighbours(element, np.float64)[::5]
    halves = every_value(torch.bfloat16), every_value(torch.float16)
    return *halves, torch.from_numpy(single), torch.from_numpy(double)


def expected_values(element, x, rounding, overflow):
    x = reference.as_array(x)
    if overflow is None:
        return reference.with_infinities(
            element, expected_values(element, x, rounding, "saturate"), x
        )
    bits = reference.random_bits(x.shape, SEED) if rounding == "stochastic" else None
    if isinstance(element, fb.Float):
        return reference.round_with_gfloat(element, x, rounding, overflow, bits)
    if isinstance(element, fb.HiFloat8) and overflow == "special":
        # The infinities stand where +-49152 would.
        values = np.nan_to_num(reference.hif8_values(), nan=np.nan, posinf=49152, neginf=-49152)
        y = reference.round_among(values, x, rounding, bits)
        inward = {"toward_zero": True, "odd": True, "up": x < 0, "down": x > 0}.get(rounding, False)
        beyond = np.copysign(np.where(inward & np.isfinite(x), 32768, np.inf), x)
        return np.where(np.abs(y) == 49152, beyond, y)
    return reference.round_element(element, x, rounding, bits)


@functools.lru_cache(maxsize=2)
def expected(name, rounding, overflow):
    return [expected_values(fb.scheme(name).element, x, rounding, overflow) for x in inputs(name)]


def check(x, element, wanted, device, **options):
    scheme = fb.Scheme(element)
    dtype = torch.float64 if x.dtype == torch.float64 or element.bits > 25 else torch.float32
    dtype = dtype if 2**-100 < element.max < 2**128 and element.min > -(2**128) else torch.float64
    assert_same(fb.fake_quantize(x.to(device), scheme, **options, out_dtype=dtype), wanted, x)
    packed = fb.quantize(x.to(device), scheme, **options).dequantize(dtype).cpu()
    numbers = ~x.isnan()
    assert_same(packed[numbers], wanted[numbers.numpy()], x[numbers])


@pytest.mark.parametrize("name", FLOATS + OTHERS)
@pytest.mark.parametrize("rounding", ROUNDINGS)
def test_every_half_every_tie_and_a_sample(name, rounding, backends):
    element = fb.scheme(name).element
    has_specials = name == "hif8" or getattr(element, "specials", "none") != "none"
    for overflow in [None, "special"][: 1 + has_specials]:
        for device in backends():
            for x, wanted in zip(inputs(name), expected(name, rounding, overflow), strict=True):
                check(x, element, wanted, device, rounding=rounding, overflow=overflow, seed=SEED)


@pytest.mark.parametrize("name", [*ML_DTYPES, "hifloat8"])
def test_values_and_codes_equal_numpy_dtypes(name, backend):
    numpy_dtype = getattr(en_dtypes if name == "hifloat8" else ml_dtypes, name)
    storage = np.uint16 if name == "bfloat16" else np.uint8
    for x in inputs(name)[:3]:
        x = x[~x.isnan()]
        with np.errstate(all="ignore"):
            theirs = x.float().numpy().astype(numpy_dtype)
        y = fb.fake_quantize(x.to(backend), name, overflow="special", out_dtype=torch.float32)
        assert_same(y, theirs.astype(np.float32), x)
        codes = fb.quantize(x.to(backend), name, overflow="special").codes().cpu()
        numbers = ~y.isnan().cpu()
        assert_same(codes[numbers], theirs.view(storage)[numbers.numpy()], x[numbers])
    codes = all_codes(fb.scheme(name).element)
    decoded = fb.from_codes(codes.to(backend), name).dequantize()
    assert_same(decoded, codes.numpy().astype(storage).view(numpy_dtype).astype(np.float32))


def test_e8m0(backend):
    codes = torch.arange(256)
    values = codes.numpy().astype(np.uint8).view(ml_dtypes.float8_e8m0fnu).astype(np.float32)
    assert_same(fb.from_codes(codes.to(backend), "e8m0").dequantize(), values)
    x = inputs("e8m0")[2]
    for rounding in ROUNDINGS[:-1]:
        wanted = reference.round_among(values, reference.as_array(x), rounding)
        check(x, fb.scheme("e8m0").element, wanted, backend, rounding=rounding)
    x = torch.tensor([0.0, -1.0, 2.0**-140, 3e38, 3.0, 6.0], device=backend)
    nan = float("nan")
    assert_same(fb.fake_quantize(x, "e8m0", overflow="special"), [nan, nan, 2.0**-127, nan, 2, 8])


@given(strategies.floats(ordinary=True), st.data())
@strategies.examples(120)
def test_any_float_agrees_with_gfloat(device, element, data):
    # gfloat overstates the largest value of a format that has only subnormals.
    assume(element.max >= 2.0 ** (1 - element.bias))
    rounding = data.draw(st.sampled_from(ROUNDINGS))
    has_nan = element.specials in ("fn", "fnuz", "p3109") or (
        element.specials == "ieee" and element.man
    )
    overflow = data.draw(st.sampled_from([None, "saturate", "special"]))
    codes = all_codes(element)[:: 1 + 2**element.bits % 2**17 // 512]
    info = reference.format_info(element)
    with np.errstate(all="ignore"):
        values = gfloat.decode_ndarray(info, codes.numpy())
    assert_same(fb.from_codes(codes.to(device), element).dequantize(), values)
    x = torch.from_numpy(
        np.r_[ties_and_neighbours(element, np.float32)[-6000:], random_floats(500)]
    )
    wanted = expected_values(element, x, rounding, overflow)
    check(x, element, wanted, device, rounding=rounding, overflow=overflow, seed=SEED)
    stored_nan = fb.quantize(x.new_full((1,), np.nan).to(device), element).dequantize()
    assert_same(stored_nan, [np.nan if has_nan else 0])


@given(strategies.floats(), st.sampled_from(ROUNDINGS[1:-1]))
@strategies.examples(60)
def test_any_small_float_rounds_among_its_own_values(device, element, rounding):
    """gfloat has no format that flushes subnormals, and does not clamp an unsigned one at zero."""
    element = (
        fb.Float(3, 2, subnormals=False, signed=element.signed) if element.bits > 10 else element
    )
    values = fb.from_codes(all_codes(element), element).dequantize().numpy()
    if not element.subnormals and element.man:
        assert np.abs(values[values > 0]).min() == 2.0 ** (1 - element.bias)
    x = torch.from_numpy(ties_and_neighbours(element, np.float32))
    y = fb.quantize(x.to(device), element, rounding=rounding, overflow="saturate").dequantize()
    assert_same(y + 0, reference.round_among(values, reference.as_array(x), rounding) + 0, x)


@given(strategies.ints() | strategies.fixed() | strategies.tables(), st.sampled_from(ROUNDINGS))
@strategies.examples(150)
def test_any_integer_or_table(device, element, rounding):
    x = torch.from_numpy(
        np.r_[ties_and_neighbours(element, np.float32)[-6000:], random_floats(500)]
    )
    if isinstance(element, fb.Table):
        # Tiny numbers would lose their sign in the reference's distances.
        x = x[(x.abs() > 1e-6) | (x == 0)]
    wanted = expected_values(element, x, rounding, "saturate")
    check(x, element, wanted, device, rounding=rounding, seed=SEED)


def test_a_table_with_special_entries(backend):
    inf, nan = float("inf"), float("nan")
    table = fb.Table([0, 1, 2, nan, inf, -inf, -1])
    x = torch.tensor([nan, 2.4, 2.6, inf, -9, 0.5, 1.5], device=backend)
    assert fb.quantize(x, table).codes().tolist() == [3, 2, 2, 4, 6, 0, 2]
    assert fb.quantize(x, table, overflow="special").codes().tolist() == [3, 2, 4, 4, 5, 0, 2]
    assert_same(fb.fake_quantize(x, table, overflow="special"), [nan, 2, inf, inf, -inf, 0, 2])


def test_philox_reference_matches_the_published_vectors():
    """Random123's known answers, on which the stochastic tests rest."""
    ones = 0xFFFFFFFF
    zero = reference.philox((0, 0), [[0]] * 4)[0].tolist()
    assert zero == [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]
    full = reference.philox((ones, ones), [[ones]] * 4)[0].tolist()
    assert full == [0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    "name", [*FLOATS, *OTHERS, "fixed16.8", "fixed9.0", "e8m0", "e6m2", "e5m8"]
)
def test_a_cast_raises_exactly_when_its_dtype_cannot_hold_the_result(name, dtype):
    x = every_value(dtype)
    for rounding in ("nearest_even", "up"):
        for overflow in (None, "saturate", "special"):
            options = {"rounding": rounding, "overflow": overflow}
            exact = fb.fake_quantize(x, name, **options, out_dtype=torch.float64)
            if torch.equal(exact.to(dtype).double().nan_to_num(), exact.nan_to_num()):
                assert_same(fb.fake_quantize(x, name, **options), exact)
            else:
                with pytest.raises(ValueError, match="out_dtype"):
                    fb.fake_quantize(x, name, **options)
