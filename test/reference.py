"""Quantization in NumPy and gfloat: slow, plain, and sharing no arithmetic with the library."""

import json
from pathlib import Path

import gfloat
import numpy as np
import torch
from gfloat import Domain, RoundMode

import fewbits as fb

ROUNDINGS = (
    "nearest_even",
    "nearest_away",
    "nearest_up",
    "toward_zero",
    "up",
    "down",
    "odd",
    "stochastic",
)
f32 = np.float32
LARGEST = np.finfo(f32).max


def load_cases(name):
    """The cases of a file of vectors, each with its arrays as tensors."""
    with np.load(Path(__file__).parent / "data" / name) as file:
        cases = json.loads(str(file["cases"]))
        for case in cases:
            prefix = case["name"] + "."
            keys = [key for key in file.files if key.startswith(prefix)]
            case.update({key.removeprefix(prefix): torch.from_numpy(file[key]) for key in keys})
    return cases


def as_array(x):
    if isinstance(x, torch.Tensor):
        return x.detach().cpu().to(torch.float64).numpy()
    with np.errstate(invalid="ignore"):
        return np.asarray(x).astype(np.float64)


def assert_same(actual, expected, inputs=None):
    """Bit for bit, the sign of zero included. Any NaN equals any NaN."""
    actual, expected = as_array(actual), as_array(expected)
    assert actual.shape == expected.shape
    same = (actual == expected) & (np.signbit(actual) == np.signbit(expected))
    wrong = ~(same | (np.isnan(actual) & np.isnan(expected)))
    if wrong.any():
        where = "" if inputs is None else f" for {as_array(inputs)[wrong][:4].tolist()}"
        raise AssertionError(
            f"{wrong.sum()} of {wrong.size} differ, first at {np.argwhere(wrong)[0].tolist()}: "
            f"got {actual[wrong][:4].tolist()}, not {expected[wrong][:4].tolist()}{where}"
        )


def assert_same_bytes(actual, expected):
    assert (actual._packing, actual.dtype) == (expected._packing, expected.dtype)
    for name, wanted in expected._own_buffers._asdict().items():
        part = getattr(actual._own_buffers, name)
        assert (part is None) == (wanted is None), name
        assert part is None or torch.equal(part.cpu(), wanted.cpu()), name


def sample(shape, seed=0):
    """Normal data whose size varies from place to place."""
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(shape, generator=generator) * torch.randn(shape, generator=generator).exp()


def vmap_can_view_bits():
    """Older versions of torch have no batching rule for a view as another dtype."""
    try:
        torch.vmap(lambda x: x.view(torch.int32))(torch.ones(1, 1))
    except RuntimeError:
        return False
    return True


def every_value(dtype):
    return torch.arange(-(2**15), 2**15, dtype=torch.int32).to(torch.int16).view(dtype)


def philox(key, counter):
    """Philox4x32-10: four words for each row of four counter words."""
    a, b, c, d = (np.asarray(word, dtype=np.uint64) for word in counter)
    low, high = key
    for _ in range(10):
        first, second = a * np.uint64(0xD2511F53), c * np.uint64(0xCD9E8D57)
        mask, shift = np.uint64(0xFFFFFFFF), np.uint64(32)
        a, b = (second >> shift) ^ b ^ np.uint64(low), second & mask
        c, d = (first >> shift) ^ d ^ np.uint64(high), first & mask
        low, high = (low + 0x9E3779B9) % 2**32, (high + 0xBB67AE85) % 2**32
    return np.stack([a, b, c, d], axis=-1)


def random_bits(shape, seed, offset=0):
    """All 32 of each element."""
    return random_halves(shape, seed, offset, 0) << 16 | random_halves(shape, seed, offset, 1)


def random_halves(shape, seed, offset, draw):
    index = np.arange(int(np.prod(shape)), dtype=np.uint64) + np.uint64(offset)
    counter, place = index // np.uint64(8), (index % np.uint64(8)).astype(np.int64)
    halves = (counter & np.uint64(0xFFFFFFFF), counter >> np.uint64(32))
    words = philox(
        (seed % 2**32, seed >> 32), (*halves, 0 * counter + np.uint64(draw), 0 * counter)
    )
    word = words[np.arange(len(index)), place // 2].astype(np.int64)
    return (word >> (16 * (place % 2)) & 0xFFFF).reshape(shape)


def format_info(element):
    """gfloat's description of a Float that has subnormals."""
    high_nans = {"ieee": 2**element.man - 1, "fn": 1, "p3109": int(not element.signed)}
    high_nans = high_nans.get(element.specials, 0)
    return gfloat.FormatInfo(
        str(element),
        k=element.bits,
        precision=element.man + 1,
        bias=element.bias,
        is_signed=element.signed,
        domain=Domain.Extended if element.specials in ("ieee", "p3109") else Domain.Finite,
        has_nz=element.signed and element.specials not in ("fnuz", "p3109"),
        num_high_nans=high_nans,
        has_subnormals=True,
        is_twos_complement=False,
    )


def round_with_gfloat(element, x, rounding, overflow="saturate", bits=None):
    info = format_info(element)
    saturates = overflow == "saturate" or element.specials == "none"

    def rounded(mode):
        with np.errstate(all="ignore"):
            return gfloat.round_ndarray(info, x, mode, saturates, srbits=bits, srnumbits=32)

    if rounding == "nearest_up":
        # It is the nearest value to a number a hair higher; gfloat has no such mode.
        nudged = np.where((x < 0) & np.isfinite(x), np.nextafter(x, 0), x)
        return round_with_gfloat(element, nudged, "nearest_away", overflow)
    if rounding == "odd":
        # gfloat has no such mode either, but it has both neighbours and their codes.
        inner = rounded(RoundMode.TowardZero)
        with np.errstate(all="ignore"):
            up, down = (
                gfloat.round_ndarray(info, x, mode, True)
                for mode in (RoundMode.TowardPositive, RoundMode.TowardNegative)
            )
            is_even = gfloat.encode_ndarray(info, np.where(np.isfinite(inner), inner, 0)) % 2 == 0
        return np.where(is_even & np.isfinite(x), np.where(np.signbit(x), down, up), inner)
    modes = {
        "nearest_even": RoundMode.TiesToEven,
        "nearest_away": RoundMode.TiesToAway,
        "toward_zero": RoundMode.TowardZero,
        "up": RoundMode.TowardPositive,
        "down": RoundMode.TowardNegative,
        "stochastic": RoundMode.StochasticFast,
    }
    return rounded(modes[rounding])


def with_infinities(element, y, x):
    """The default overflow, from the results y of saturating x."""
    if isinstance(element, fb.Float):
        ends = [np.inf, -np.inf][: 1 + element.signed] * (element.specials in ("ieee", "p3109"))
    else:
        has_both = isinstance(element, fb.Table) and {np.inf, -np.inf} <= set(element.values)
        ends = [np.inf, -np.inf] * (has_both or isinstance(element, fb.HiFloat8))
    return np.where(np.isin(x, ends), x, y)


def narrowed(y, dtype):
    """Decoded float32 values, as a tensor of that dtype."""
    largest = min(torch.finfo(dtype).max, torch.finfo(torch.float32).max)
    return torch.from_numpy(np.asarray(y)).clamp(-largest, largest).to(dtype)


def goes_up(x, below, above, below_is_even, rounding, bits):
    """Whether x, from below to above, takes the upper neighbour."""
    low, high = x - below, above - x
    if rounding == "stochastic":
        outward = np.where(x < 0, high, low) / (above - below) + (bits + 0.5) / 2**32 >= 1
        return outward != (x < 0)
    if rounding == "odd":
        return (high == 0) | (below_is_even & (low > 0))
    if rounding in ("up", "down", "toward_zero"):
        is_up = {"up": True, "down": False, "toward_zero": np.abs(above) <= np.abs(below)}[rounding]
        return (high == 0) | (is_up & (low > 0))
    on_tie = {"nearest_even": ~below_is_even, "nearest_away": x >= 0, "nearest_up": True}[rounding]
    return (low > high) | ((low == high) & on_tie)


def round_to_whole(x, rounding, bits=None):
    with np.errstate(invalid="ignore"):
        # On the magnitude, whose distance from its lower neighbour is exact.
        size, below = np.abs(x), np.floor(np.abs(x))
        mirrored = {"up": "down", "down": "up"}.get(rounding, rounding)
        outward = goes_up(size, below, below + 1, below % 2 == 0, rounding, bits)
        if rounding == "nearest_up":
            outward &= (x > 0) | (size - below > 0.5)
        elif mirrored != rounding:
            outward = (size > below) & ((x > 0) == (rounding == "up"))
        return np.copysign(below + outward, x) + 0.0


def round_among(values_by_code, x, rounding, bits=None):
    """To the finite values of a list, saturating. Ties go to the even code."""
    values_by_code = np.asarray(values_by_code, dtype=np.float64)
    finite = np.flatnonzero(np.isfinite(values_by_code))
    values, first = np.unique(values_by_code[finite], return_index=True)
    codes, clamped = finite[first], np.clip(x, values[0], values[-1])
    rank = np.clip(np.searchsorted(values, clamped, "right") - 1, 0, len(values) - 2)
    lower, upper = codes[rank], codes[rank + 1]
    if_alike = values[rank + 1] >= -values[rank] if rounding == "odd" else lower < upper
    lower_is_even = np.where(lower % 2 == upper % 2, if_alike, lower % 2 == 0)
    with np.errstate(invalid="ignore"):
        up = goes_up(clamped, values[rank], values[rank + 1], lower_is_even, rounding, bits)
    return np.where(np.isnan(x), np.nan, values[rank + up])


def hif8_values():
    with np.load(Path(__file__).parent / "data" / "hif8.npz") as file:
        return file["values"].astype(np.float64)


def round_element(element, x, rounding=None, bits=None):
    """Saturating. x is float64."""
    is_hif8 = isinstance(element, fb.HiFloat8)
    rounding = rounding or ("nearest_away" if is_hif8 else "nearest_even")
    if isinstance(element, fb.Float):
        return round_with_gfloat(element, x, rounding, bits=bits)
    if isinstance(element, fb.Int | fb.Fixed):
        step = 2.0 ** -getattr(element, "frac", 0)
        return np.clip(round_to_whole(x / step, rounding, bits) * step, element.min, element.max)
    return round_among(hif8_values() if is_hif8 else element.values, x, rounding, bits)


def block_shape(scheme, shape):
    block, extents = scheme.block, [1] * len(shape)
    if block == "tensor" or str(block).startswith("axis"):
        extents = list(shape)
        if block != "tensor":
            extents[int(block[4:])] = 1
    elif isinstance(block, tuple):
        extents[-2:] = block
    else:
        extents[scheme.along] = shape[scheme.along] if block == "row" else block
    return extents


def per_block(ufunc, x, extents):
    for axis, extent in enumerate(extents):
        x = ufunc.reduceat(x, np.arange(0, x.shape[axis], extent), axis)
    return x


def per_element(x, extents, shape):
    for axis, extent in enumerate(extents):
        x = np.take(x, np.arange(shape[axis]) // extent, axis)
    return x


def _stored_scale(scheme, wanted, size, target):
    scale_format, rule = scheme.scale_format, scheme.rule
    if str(scale_format) != "e8m0":
        floor = {"f16": 2.0**-24, "e4m3": 2.0**-9}.get(str(scale_format), 2.0**-126)
        wanted = np.maximum(wanted.astype(np.float64), floor)
        return round_element(scale_format, wanted, "up" if rule == "rceil" else None).astype(f32)
    if rule == "rceil" or scheme.zero_point:
        exponent = np.ceil(np.log2(wanted.astype(np.float64)))
    else:
        size = size.astype(np.float64)
        if rule == "even":
            step = 2.0 ** (np.floor(np.log2(size)) - scheme.element.man)
            size = np.where(size == 0, 0, np.floor(size / step + 0.5) * step)
        exponent = (np.ceil if rule == "ceil" else np.floor)(np.log2(size))
        exponent -= np.floor(np.log2(target))
    return (2.0 ** np.clip(exponent, -127, 127)).astype(f32)


@np.errstate(all="ignore")
def quantize(x, scheme, rounding=None, seed=0, offset=0):
    """The values, scales, zero points and global scale of float32 x, with all of them derived."""
    scheme = fb.scheme(scheme)
    element, bits = scheme.element, random_bits(x.shape, seed, offset)
    if scheme.block is None:
        y = round_element(element, x.astype(np.float64), rounding, bits)
        return with_infinities(element, y, x), None, None, None
    extents = block_shape(scheme, x.shape)
    by_magnitude = isinstance(element, fb.Table) or element.max <= 0
    target = f32(max(-element.min, element.max) if by_magnitude else element.max)
    target = f32(15) if isinstance(element, fb.HiFloat8) else target
    target = target if scheme.target is None else f32(scheme.target)
    size = per_block(np.maximum, np.abs(x), extents)
    g = f32(1)
    if scheme.global_scale:
        room = f32({"e4m3": 448, "f16": 65504}.get(str(scheme.scale_format), 1))
        room /= f32(2 if scheme.zero_point and element.min == 0 else 1)
        g = np.clip(size.max() / (target * room), f32(2.0**-126), LARGEST)
        g = g if np.isfinite(size).all() else f32(np.nan)
    low = np.minimum(per_block(np.minimum, x, extents), 0)
    high = np.maximum(per_block(np.maximum, x, extents), 0)
    steps = f32(element.max - element.min)
    spread = np.where(np.isinf(high - low), high / steps - low / steps, (high - low) / steps)
    wanted = (spread if scheme.zero_point else size / target) / g
    scale = np.where(
        np.isfinite(size), _stored_scale(scheme, wanted, size / g, target), f32(np.nan)
    )

    def divided(a, b):
        return np.where(b == 0, a * f32(0), a / b)

    zero, with_global = np.zeros_like(scale), np.minimum(g * scale, LARGEST)
    if scheme.zero_point:
        zero = np.rint(f32(element.min) - divided(low, with_global))
        zero = np.nan_to_num(np.clip(zero, element.min, element.max)) + f32(0)
    full, z = (per_element(a, extents, x.shape) for a in (with_global, zero))
    t = divided(x, full)
    if scheme.zero_point == "after":
        t = round_to_whole(t.astype(np.float64), rounding or "nearest_even", bits).astype(f32)
    t = t + z if scheme.zero_point else t
    q = round_element(element, t.astype(np.float64), rounding, bits).astype(f32)
    y = np.clip((q - z if scheme.zero_point else q) * full, -LARGEST, LARGEST)
    return y, scale, zero if scheme.zero_point else None, g if scheme.global_scale else None
