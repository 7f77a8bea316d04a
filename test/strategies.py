"""Hypothesis strategies for formats and schemes."""

import torch
from hypothesis import Phase, assume, settings, strategies as st

import fewbits as fb


@st.composite
def floats(draw, ordinary=False):
    exp, man = draw(st.integers(1, 8)), draw(st.integers(0, 4) | st.integers(0, 23))
    specials = draw(st.sampled_from(["ieee", "fn", "fnuz", "none", "p3109"]))
    bias = draw(st.none() | st.integers(-120, 145))
    subnormals, signed = (ordinary or draw(st.booleans()) for _ in range(2))
    try:
        return fb.Float(exp, man, specials, bias=bias, subnormals=subnormals, signed=signed)
    except ValueError:
        assume(False)


@st.composite
def ints(draw):
    bits, signed = draw(st.integers(1, 8) | st.integers(1, 24)), draw(st.booleans())
    full = fb.Int(bits, signed=signed)
    ends = st.lists(st.integers(*full.range), min_size=2, max_size=2, unique=True).map(sorted)
    return fb.Int(bits, signed=signed, range=draw(st.none() | ends))


def fixed():
    fractions = st.integers(-8, 40) | st.integers(-200, 200)
    return st.builds(fb.Fixed, st.integers(2, 32), fractions, narrow=st.booleans())


def wrappable():
    """These use every code, as wrap-around needs."""
    fractions = st.integers(-8, 40) | st.integers(-130, 160)
    integers = st.builds(fb.Int, st.integers(1, 24), signed=st.booleans())
    return integers | st.builds(fb.Fixed, st.integers(1, 32), fractions)


def tables():
    # Sixteenths, so that midpoints and distances are exact in the reference's float64.
    values = st.lists(st.integers(-300, 300), min_size=2, max_size=40)
    return values.filter(lambda v: len(set(v)) > 1).map(lambda v: fb.Table(n / 16 for n in v))


def formats():
    return floats() | ints() | fixed() | tables() | st.just(fb.HiFloat8())


@st.composite
def schemes(draw, rank, elements=None, searches=False):
    usual = ["e4m3", "e5m2", "e2m1", "e3m2", "e3m4", "hif8", "nf4", "fixed8.6", "fixed28.3", "f16"]
    if elements is None:
        elements = st.sampled_from(usual) | ints() | st.sampled_from(["int4", "uint8"])
    element = draw(elements)
    axis, length = st.integers(-rank, rank - 1), st.sampled_from([1, 2, 3, 8, 16, 20, 32, 128])
    blocks = st.sampled_from(["tensor", "row"]) | length | axis.map("axis{}".format)
    block = draw(blocks | st.tuples(length, length) if rank > 1 else blocks)
    fields = {
        "along": draw(st.just(-1) | axis) if block == "row" or isinstance(block, int) else -1,
        "scale_format": draw(st.sampled_from(["f32", "f16", "bf16", "e4m3", "e8m0"])),
        "global_scale": draw(st.booleans()),
    }
    if isinstance(fb.Scheme(element).element, fb.Int):
        fields["zero_point"] = draw(st.sampled_from([False, True, "after"]))
    rule = draw(st.sampled_from([None, "rceil", "ceil", "even", *["mse"] * searches]))
    if not fields.get("zero_point") and draw(st.integers(0, 3)) == 0:
        ends = fb.Scheme(element).element
        fields["target"] = max(ends.max, -ends.min) * draw(st.sampled_from([1, 0.75, 2 / 3, 0.1]))
    try:
        return fb.Scheme(element, block, **fields, rule=rule)
    except ValueError:
        return fb.Scheme(element, block, **fields)


NAMED_WITH_LEVELS = [
    *("hif4", "mx9", "mx6", "mx4", "q4_0", "q4_1", "q5_0", "q5_1", "q8_0"),
    *("q2_k", "q3_k", "q4_k", "q5_k", "q6_k", "iq4_nl", "iq4_xs"),
]
# Between them, these take every rule, kind of block and kind of level.
UNNAMED_WITH_LEVELS = [
    "nvfp4:fouroversix",
    "nvfp4:lstsq",
    "table[-1,1]:row:f16:mean",
    "int3:16:bf16:signed",
    "e2m1:8:ue2m1:64:e4m3:global",
    "int4:3:int5:12:e8m0:ceil:row:f16",
    "uint3:16:uint5:128:bf16:zp",
    "int4:4x8:uint4:8x16:hif8:tensor:f16",
    "nf4:24:f16:bias:24:int4:48:uint3:row:f16",
    "uint4:axis0:fixed12.8:bias:axis0:bf16",
    "e3m2:16:uint4:64:f32:along0",
    "int4:8:table[1,1.5,2,3,4,6]:32:hif_e6m2",
]


@st.composite
def nested_schemes(draw):
    """One to three levels of runs, with or without biases and a rotation."""

    def chain(finest, formats):
        levels = [fb.Level(finest, draw(st.sampled_from(formats)))]
        for _ in range(draw(st.integers(0, 2))):
            block = levels[-1].block * draw(st.integers(1, 4))
            levels.append(fb.Level(block, draw(st.sampled_from(_LEVEL_FORMATS))))
        return levels

    finest = draw(st.sampled_from([1, 2, 3, 4, 8, 16, 20]))
    return fb.Scheme(
        draw(st.sampled_from(["int4", "uint3", "e2m1", "nf4", "int8", "hif8"])),
        levels=chain(finest, _LEVEL_FORMATS),
        bias_levels=chain(finest, ["f16", "int5", "e4m3"]) if draw(st.booleans()) else (),
        rotation=draw(st.sampled_from([None, None, 2, 16])),
    )


_LEVEL_FORMATS = [
    "uint6",
    "int7",
    "ue5m3fn",
    "e8m0",
    "f16",
    "f32",
    "table[1,2,3]",
    "e5m2ftz",
    "hif_e6m2",
]


def examples(count):
    """Fewer, and not shrunk, where there is a GPU: each example compiles kernels of its own."""
    if torch.cuda.is_available():
        return settings(max_examples=count // 8, phases=[Phase.explicit, Phase.generate])
    return settings(max_examples=count)
