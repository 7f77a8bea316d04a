"""The drop-in's block types: the original's outputs, and their definitions in exact arithmetic."""

import math
import random
from fractions import Fraction
from typing import NamedTuple

import numpy as np
import pytest
import torch
from hypothesis import given, settings, strategies as st

from fewbits.compat.quant_cy import QType, quant_dequant_float, quant_func, quant_slide_window
from reference import assert_same, load_cases, vmap_can_view_bits

INF, NAN, TWO, HALF = math.inf, math.nan, Fraction(2), Fraction(1, 2)
CASES = load_cases("hif4.npz")
KINDS = pytest.mark.parametrize("desc", ["hifx4", "e2m1K6k2B4b8C", "e0m3K6k2B4b8C"])


def rounded(x, desc, dim=-1):
    return quant_dequant_float(x, QType(desc).dim(dim))


def normal(*shape, device="cpu"):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(device)


def just_under(value):
    return float(np.nextafter(np.float32(value), np.float32(0)))


# The reference follows the definitions one value at a time, in fractions. Infinity stands in as
# a number that is larger than any type's range.

BEYOND = TWO**2000


def exact_size(value):
    return (
        Fraction(0) if math.isnan(value) else BEYOND if math.isinf(value) else abs(Fraction(value))
    )


def floor_log2(value):
    guess = value.numerator.bit_length() - value.denominator.bit_length()
    return guess - (TWO**guess > value)


def to_mantissa(value, bits=23):
    """Rounds with ties to even, by default as float32 does. No exponent is too large."""
    step = TWO ** (max(floor_log2(value), -126) - bits)
    return round(value / step) * step


def clamp(value, lowest, highest):
    return min(max(value, lowest), highest)


def signed(size, value):
    size = to_mantissa(size)
    return math.copysign(INF if size >= 2**128 else float(size), -1 if value < 0 else 1)


def hifx_block(values, bits):
    if any(map(math.isnan, values)):
        return [NAN] * 64
    sizes = [exact_size(value) for value in values]
    scale = to_mantissa(to_mantissa(max(sizes) * Fraction(0.142578125)), 7)
    scale = to_mantissa(clamp(scale, TWO**-48, Fraction(49152)), 2)
    inverse = to_mantissa(to_mantissa(1 / scale), 7)
    results = []
    for i, value in enumerate(values):
        u = 2 if to_mantissa(max(sizes[i - i % 8 :][:8]) * inverse) >= 4 else 1
        v = 2 if to_mantissa(max(sizes[i - i % 4 :][:4]) * inverse) / u >= 2 else 1
        steps = to_mantissa(sizes[i] / (u * v) * inverse) * 2 ** (bits - 2)
        steps = min(math.floor(steps + HALF), 2 ** (bits - 1) - 1)
        results.append(signed(steps * TWO ** (2 - bits) * u * v * scale, value))
    return results


class Fields(NamedTuple):
    E: int
    M: int
    K: int
    k: int
    B: int
    b: int
    carry: str = ""
    n: int | None = None

    def __str__(self):
        if (self.K, self.B, self.n) == (0, 1, None):
            return f"e{self.E}m{self.M}k{self.k}b{self.b}{self.carry}"
        off = "" if self.n is None else f"off{self.n}"
        return f"e{self.E}m{self.M}K{self.K}k{self.k}B{self.B}b{self.b}{self.carry}{off}"

    def constants(self):
        """Returns emax, h and o."""
        emax = self.M - 1 if self.E == 0 else 15 if self[:2] == (5, 2) else 2 ** (self.E - 1)
        h = 2 ** (self.K + self.k - 1) - 1
        return emax, h, emax if self.n is None else self.n - h - 1 + emax


def guarded(size):
    return to_mantissa(size + to_mantissa(Fraction(96, 10**8)))


def shared_exponent_block(values, fields):
    E, M, _, k, B, b, carry, _ = fields
    emax, h, o = fields.constants()
    sizes, all_ones = [exact_size(value) for value in values], 2 - TWO**-M
    if E == 0 and max(sizes) >= all_ones * TWO ** (h - o + emax):
        return [NAN] * len(values)
    exponents = []
    for a in (max(sizes[group * b :][:b]) for group in range(B)):
        is_rounded = E > 0 and carry == "C"
        log = (floor_log2(guarded(a) ** 2) + 1) // 2 if is_rounded else floor_log2(guarded(a))
        s = clamp(log - emax, -h - o, h - o)
        exponents.append(s + (E == 0 and carry == "C" and a / TWO**s >= 2**M - HALF))
    results = []
    for i, value in enumerate(values):
        s = clamp(max(exponents[i // b], max(exponents) - (2**k - 1)), -h - o, h - o)
        t = sizes[i] / TWO**s
        if any(map(math.isnan, values[i - i % b :][:b])):
            results.append(NAN)
        elif E == 0:
            is_lost = sizes[i] < all_ones * TWO ** (1 - h - o)
            results.append(0.0 if is_lost else signed(min(round(t), 2**M - 1) * TWO**s, value))
        else:
            step = TWO ** (clamp(floor_log2(guarded(t)), 2 - 2 ** (E - 1), emax) - M)
            largest = 448 if (E, M) == (4, 3) else all_ones * 2**emax
            results.append(signed(min(math.floor(t / step + HALF) * step, largest) * TWO**s, value))
    return results


def awkward_block(generator, length, exponents, bits):
    """Returns float32 values with ties, their neighbours, zeros, and now and then a special."""
    top, spread = generator.choice(exponents), generator.choice([0, 2, 5, 30])
    values = []
    for _ in range(length):
        width = generator.choice([0, 1, 2, bits + 1, 23])
        significand = generator.choice([1 + generator.getrandbits(width) / 2**width] * 6 + [2**0.5])
        significand = generator.choice([significand] * 6 + [2 - 2.0**-width])
        exponent = clamp(top - generator.randint(0, spread), -150, 127)
        size = np.float32(min(significand, just_under(2)) * 2.0**exponent)
        size = np.nextafter(size, np.float32(generator.choice([size, size, 0, just_under(INF)])))
        values.append(generator.choice([-1, 1]) * generator.choice([float(size)] * 9 + [0.0]))
    if generator.random() < 0.12:
        values[generator.randrange(length)] = generator.choice([INF, -INF, NAN])
    return values


@st.composite
def any_fields(draw):
    E, M = draw(
        st.sampled_from([(4, 3), (5, 2)])
        | st.tuples(st.just(0), st.integers(1, 23))
        | st.tuples(st.integers(2, 8), st.integers(1, 23))
    )
    K = draw(st.sampled_from([0, 0, 1, 4, 6]))
    k = draw(st.integers(0 if K else 1, 10 - K))
    n = draw(st.none() | st.integers(0, 2 ** (K + k) + 125))
    B, b = draw(st.integers(1, 3)), draw(st.integers(1, 4))
    return Fields(E, M, K, k, B, b, draw(st.sampled_from(["", "c", "C", "C"])), n)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_vectors(case, device):
    y = rounded(case["x"].to(device), *case["args"])
    assert torch.equal(y.cpu().view(torch.int32), case["y"].view(torch.int32))


@pytest.mark.parametrize("bits", [2, 3, 4, 5])
def test_hifx_follows_its_definition(bits, device):
    generator, exponents = random.Random(bits), [-140, -49, -47, -45, -3, 0, 5, 17, 18, 19, 127]
    blocks = [awkward_block(generator, 64, exponents, bits) for _ in range(40)]
    blocks += [[special, *blocks[0][1:]] for special in (INF, -INF, NAN)]
    x = torch.tensor(blocks, device=device)
    assert_same(rounded(x, f"hifx{bits}"), [hifx_block(block, bits) for block in blocks], x)


def test_shared_exponents_follow_their_definition(device):
    @settings(max_examples=200)
    @given(any_fields(), st.integers(0, 2**32))
    def check(fields, seed):
        emax, h, o = fields.constants()
        ends = [-h - o, 1 - h - o, emax - h - o, h - o + emax, h - o + emax + 1]
        exponents, generator = [*ends, -140, -21, -19, 0, 4, 10, 127], random.Random(seed)
        blocks = [
            awkward_block(generator, fields.B * fields.b, exponents, fields.M) for _ in range(10)
        ]
        x, Q = torch.tensor(blocks, device=device), QType(str(fields))
        assert (Q.desc, Q.exp_offset) == (str(fields), o)
        expected = [shared_exponent_block(block, fields) for block in blocks]
        assert_same(quant_dequant_float(x, Q), expected, x)

    check()


@pytest.mark.parametrize(
    ("desc", "decibels"),
    [
        ("hifx2", 8.3),
        ("hifx3", 15.2),
        ("hifx4", 21.6),
        ("hifx5", 27.8),
        ("e0m7K7k1B8b2", 46.5),
        ("e0m4K7k1B8b2", 28.3),
        ("e0m2K7k1B8b2", 15.7),
    ],
)
def test_gaussian_snr(desc, decibels, device):
    x = normal(2**20, device=device)
    snr = 10 * torch.log10(x.square().sum() / (rounded(x, desc) - x).square().sum())
    assert round(snr.item(), 1) == decibels


@pytest.mark.parametrize(
    ("desc", "values", "expected"),
    [
        # The original's sum with 0.5 rounds these up.
        ("hifx4", [7, *[0] * 7, just_under(0.125), 0.125], [7, *[0] * 7, 0, 0.25]),
        ("mxfp4", [4, just_under(0.25), 0.25], [4, 0, 0.5]),
        # The original's logarithm doubles this scale, and gives 1024 and 0.
        ("mxfp4", [just_under(1024), 40], [768, 64]),
        # The sum with 9.6e-7 is a float32, which is 32 here.
        ("mxfp4", [just_under(32)], [32]),
        # These are the floats on either side of 1024 times the square root of two.
        ("e2m1k8b2C", [0xB504F3 / 2**13, 128, 0xB504F4 / 2**13, 128], [1536, 128, 1536, 256]),
        ("hifx4", [INF, -INF, -0.0, -1e-45], [344064, -344064, 0.0, -0.0]),
        ("hifx4", [NAN, *[7] * 64], [*[NAN] * 64, 7]),
        ("mxfp4", [-INF, -1, -0.0], [-6 * 2.0**125, -0.0, 0.0]),
        ("e2m1K6k2B2b2", [NAN, 1, 1, 3], [NAN, NAN, 1, 3]),
        ("e0m3K6k2B2b2", [INF, 1, 1, 3, 5], [*[NAN] * 4, 5]),
    ],
)
def test_edges(desc, values, expected, device):
    assert_same(rounded(torch.tensor(values, device=device), desc), expected)


@pytest.mark.parametrize(
    ("name", "vector"),
    [
        ("mxfp4", "e2m1k8b32_mixed"),
        ("MXFP4", "e2m1k8b32_mixed"),
        ("mxfp6e3m2", "e2m3k8b32_mixed"),
        ("mxfp8e4m3", "e4m3k8b32_mixed"),
        ("mxfp8e5m2", "e5m2k8b32_mixed"),
        ("e2m1K0k8B1b32c", "e2m1k8b32_mixed"),
        ("HiFx4", "hifx4_heavy"),
    ],
)
def test_other_names(name, vector):
    case = next(case for case in CASES if case["name"] == vector)
    assert QType(name).desc == name
    assert_same(rounded(case["x"], name), case["y"])


@pytest.mark.parametrize(
    ("desc", "cause"),
    [
        ("", "must be hif8, fp16"),
        ("mxfp6", "mxfp6e3m2"),
        ("hifx", "2, 3, 4 or 5"),
        ("hifx6", "2, 3, 4 or 5"),
        ("hifx44", "2, 3, 4 or 5"),
        ("e4m3", "the form"),
        ("E2M1k8b32", "that case"),
        ("e2m1k8b3\N{ARABIC-INDIC DIGIT TWO}", "the form"),
        ("e2m1K4k2b16", "K and B must be given together"),
        ("e2m1k2B4b16", "K and B must be given together"),
        ("e2m1k8b32off3", "off needs the form with K and B"),
        ("e1m2k8b32", "E must not be 1.*e0m3"),
        ("e9m2k8b32", "E is 9, but must be from 0 to 8"),
        ("e2m0k8b32", "M is 0, but must be from 1 to 23"),
        ("e2m24k8b32", "M is 24"),
        ("e2m1k0b32", r"K \+ k is 0"),
        ("e2m1K9k8B1b32", r"K \+ k is 17"),
        ("e2m1k8b0", "b is 0"),
        ("e2m1K4k2B0b8", "B is 0"),
        ("e2m1K4k2B4097b4096", "B is 4097, but must be from 1 to 4096"),
        ("e2m1K4k2B2b8off190", "off is 190, but must be from 0 to 189"),
    ],
)
def test_a_bad_name_is_told_its_cause(desc, cause):
    with pytest.raises(ValueError, match=cause) as refusal:
        QType(desc)
    assert repr(desc) in str(refusal.value)


@settings(max_examples=100)
@given(any_fields(), st.integers(0, 30), st.sampled_from([*"emkKbBx-_. \n", "CC", "off"]))
def test_stray_text_is_never_ignored(fields, place, stray):
    desc = str(fields)
    place %= len(desc) + 1
    with pytest.raises(ValueError, match="QType"):
        QType(desc[:place] + stray + desc[place:])


def test_arguments():
    assert repr(QType("hifx4").dim(np.int64(1))) == "QType: hifx4   Dim: 1  ExpOffset: 24"
    with pytest.raises(TypeError, match="must be a string"):
        QType(4)
    with pytest.raises(TypeError, match="dim must be an integer"):
        QType("hifx4").dim(1.0)
    with pytest.raises(AttributeError):
        QType("mxfp4").exp_offset = 3
    for dim in (-3, 2):
        with pytest.raises(ValueError, match=f"dim is {dim}, but must be from -2 to 1"):
            rounded(torch.ones(2, 2), "hifx4", dim)


@KINDS
@pytest.mark.parametrize("dim", [0, 1, 2, -1, -2, -3])
def test_strided_inputs_are_padded_along_any_axis(desc, dim, device):
    base = normal(70, 6, 1, device=device)
    x, before = base[1:, ::2].expand(-1, -1, 5).permute(1, 0, 2), base.clone()
    rows = x.movedim(dim, -1)
    padded = torch.zeros(*rows.shape[:-1], 128, device=device)
    padded[..., : rows.shape[-1]] = rows
    expected = rounded(padded.flatten(), desc).view_as(padded)[..., : rows.shape[-1]]
    assert_same(rounded(x, desc, dim), expected.movedim(-1, dim))
    assert torch.equal(base, before)


@KINDS
def test_empty_meta_and_scalar_tensors(desc, device):
    meta = torch.empty(3, 70, dtype=torch.bfloat16, device="meta")
    for x in (meta, torch.empty(0, 5, device=device), torch.empty(0, device=device)):
        for dim in (0, -1):
            y = rounded(x, desc, dim)
            assert (y.shape, y.dtype, y.device) == (x.shape, x.dtype, x.device)
    x = torch.tensor(1.1, device=device)
    assert_same(rounded(x, desc), rounded(x[None], desc)[0])


@KINDS
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64], ids=str)
def test_every_dtype_is_rounded_in_float32(desc, dtype, device):
    x = normal(32, 128, device=device).to(dtype) / 3
    y = rounded(x, desc)
    assert y.dtype == dtype
    assert_same(y, rounded(x.float(), desc).to(dtype))


@KINDS
def test_derivatives_pass_straight_through(desc, device):
    x, Q = normal(3, 70, device=device), QType(desc)
    x[0, 0], x[1, 0] = INF, NAN
    expected, incoming = rounded(x, desc), normal(70, 3, device=device).T
    y, tangent = torch.func.jvp(lambda x: quant_func(x, Q), (x,), (incoming,))
    assert_same(y, expected)
    assert_same(tangent, incoming)
    if vmap_can_view_bits():
        assert_same(torch.vmap(lambda row: quant_func(row, Q))(x), expected)
    y = quant_func(x.requires_grad_(), Q)
    assert_same(y, expected)
    assert_same(torch.autograd.grad(y.mul_(2), x, incoming)[0], incoming * 2)
    assert not quant_dequant_float(x, Q).requires_grad


def test_functionalizing_keeps_the_gradient(device):
    x = normal(3, 70, device=device).requires_grad_()
    y = torch.func.functionalize(lambda x: quant_func(x, QType("hifx4")))(x)
    assert_same(y, rounded(x, "hifx4"))
    assert_same(torch.autograd.grad(y, x, x.detach())[0], x)


def test_a_sliding_window_is_left_out_of_the_blocks(device):
    x = normal(10, 4, device=device)
    x[7:] *= 1000
    expected = torch.cat([rounded(x[:7], "hifx4", 0), x[7:]])
    assert_same(quant_slide_window(x, QType("hifx4").dim(0), win_size=3), expected)


def test_one_compiled_function_takes_several_types_and_axes(device):
    torch.compiler.reset()
    compiled = torch.compile(lambda x, Q: quant_func(x, Q), fullgraph=True, backend="aot_eager")
    for desc, dim in (("hifx4", -1), ("e0m3K6k2B4b8Coff20", 0)):
        x = normal(70, 40, device=device).T.bfloat16().requires_grad_()
        y = compiled(x, QType(desc).dim(dim))
        assert_same(y, rounded(x, desc, dim))
        assert_same(torch.autograd.grad(y, x, x.detach())[0], x)


def test_a_type_can_be_made_in_compiled_code(device):
    def function(x):
        return rounded(x, "e4m3k8b16C", 0)

    x = normal(20, 40, device=device)
    assert_same(torch.compile(function, fullgraph=True, backend="aot_eager")(x), function(x))
