"""Formats, schemes and their text."""

import copy
import pickle
import re

import pytest
import torch
from hypothesis import given, strategies as st

import fewbits as fb
import strategies


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("E4M3", fb.Scheme(fb.Float(4, 3, "fn"))),
        ("e5m2", fb.Scheme(fb.Float(5, 2, "ieee"))),
        ("e2m1", fb.Scheme(fb.Float(2, 1, "none"))),
        ("e3m4", fb.Scheme(fb.Float(3, 4, "ieee"))),
        ("float8_e4m3", fb.Scheme(fb.Float(4, 3, "ieee"))),
        ("float8_e4m3b11fnuz", fb.Scheme(fb.Float(4, 3, "fnuz", bias=11))),
        ("e8m0", fb.Scheme(fb.Float(8, 0, "fn", subnormals=False, signed=False))),
        (" int8 : Row ", fb.Scheme(fb.Int(8), "row")),
        ("int8", fb.Scheme(fb.Int(8), "tensor")),
        (fb.Int(8), fb.Scheme(fb.Int(8), "tensor")),
        ("int8[-127, 127]", fb.Scheme(fb.Int(8, narrow=True), "tensor")),
        ("uint4:zpafter:32", fb.Scheme(fb.Int(4, signed=False), 32, zero_point="after")),
        ("nf4", fb.Scheme("nf4", 64)),
        ("fixed8.-2", fb.Scheme(fb.Fixed(8, -2))),
        ("e4m3:128X64:along-1", fb.Scheme("e4m3", (128, 64))),
        ("mxfp4:even:along0", fb.Scheme("e2m1", 32, scale_format="e8m0", rule="even", along=0)),
        ("mxint8:floor", fb.Scheme(fb.Fixed(8, 6), 32, scale_format="e8m0")),
        ("nvfp4", fb.Scheme("e2m1", 16, scale_format="e4m3", global_scale=True)),
        ("table[-1, 0, .5]:8", fb.Scheme(fb.Table([-1, 0, 0.5]), 8)),
        (torch.int8, fb.Scheme(fb.Int(8))),
        (torch.float8_e5m2fnuz, fb.Scheme(fb.Float(5, 2, "fnuz"))),
        (torch.bfloat16, fb.Scheme(fb.Float(8, 7))),
        (fb.dtype.u4, fb.Scheme(fb.Int(4, signed=False))),
        (fb.dtype.tf32, fb.Scheme(fb.Float(8, 10))),
    ],
    ids=str,
)
def test_names(name, expected):
    assert fb.scheme(name) == expected
    assert vars(fb.scheme(name)) == vars(expected)


@pytest.mark.parametrize(
    "text", ["int4:128:zp", "nvfp4:rceil", "mxfp8_e5m2", "nf4", "e4m3", "int8:none"]
)
def test_text_leaves_defaults_out(text):
    assert str(fb.scheme(text.upper())) == text


@given(strategies.formats().map(fb.Scheme) | strategies.schemes(3, searches=True))
def test_text_and_pickles_come_back_equal(scheme):
    for twin in (fb.scheme(str(scheme).upper()), pickle.loads(pickle.dumps(scheme))):
        assert vars(twin) == vars(scheme)
        assert hash(twin) == hash(scheme)
    assert (
        copy.deepcopy(scheme.element)
        == pickle.loads(pickle.dumps(scheme.element))
        == scheme.element
    )


@given(st.lists(st.floats(width=32), min_size=2, max_size=256))
def test_any_table_survives_as_text(values):
    table = fb.Table([*values[2:], 0, 1])
    assert repr(fb.scheme(str(table)).element.values) == repr(table.values)


PIECES = [
    "e4m3",
    "int",
    "fixed",
    "table[",
    "]",
    ":",
    ":",
    "8",
    "-",
    "0",
    ".",
    ",",
    "x",
    "zp",
    "axis",
]


@given(
    st.text(max_size=30) | st.lists(st.sampled_from([*PIECES, "along", "e8m0", "mse"])).map("".join)
)
@strategies.examples(1000)
def test_any_text_parses_or_is_refused(text):
    try:
        scheme = fb.scheme(text)
    except ValueError as error:
        assert str(error)
    else:
        assert fb.scheme(str(scheme)) == scheme


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("int4_g128", "int4:128"),
        ("INT4-G64", "int4:64"),
        ("int4wo-32", "int4:32"),
        ("int4:group_size=128", "int4:128"),
        ("W4A16_ASYM", "int4:128:zp"),
        ("w4a16:64", "int4:64"),
        ("4bit", "int4:128"),
        ("int8_per_channel", "int8:row"),
        ("FP8_DYNAMIC", "e4m3:row"),
        ("FP8_BLOCK", "e4m3:128x128"),
        ("fp8_e5m2:row", "e5m2:row"),
        ("mxfp8_e4m3", "mxfp8"),
        ("NVFP4A16", "nvfp4"),
        ("itn4", "int4"),
        ("itn3", None),
        ("fp64", None),
    ],
)
def test_other_libraries_names_get_a_suggestion(theirs, ours):
    assert suggestion_for(theirs) == ours


def suggestion_for(text):
    with pytest.raises(ValueError) as refusal:
        fb.scheme(text)
    found = re.search(r"did you mean '(.*)'\?", str(refusal.value))
    return found and found[1]


WORDS = [
    "int4",
    "uint99",
    "w4",
    "a16",
    "fp8",
    "mxfp4",
    "nf4",
    "_",
    ":",
    "g128",
    "g0",
    "asym",
    "3x5",
]


@given(st.lists(st.sampled_from(WORDS), max_size=5).map("".join))
@strategies.examples(300)
def test_every_suggestion_is_a_scheme(text):
    if suggestion := suggestion_for(f"{text}?"):
        assert fb.scheme(suggestion).element.bits <= 8


@pytest.mark.parametrize("start", ["", "int8:", "int8:1", "int8:row:1", "table[", "int8["])
@pytest.mark.parametrize("filler", "1x :")
def test_the_longest_text_gets_a_short_error(start, filler):
    with pytest.raises(ValueError) as refusal:
        fb.scheme(start + filler * 16000 + "x]")
    assert len(str(refusal.value)) < 500


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: fb.Float(9, 2), "exp is 9"),
        (lambda: fb.Float(4, 24), "man is 24"),
        (lambda: fb.Float(4, 3, "ocp"), "specials.*fnuz"),
        (lambda: fb.Float(8, 3, "none"), "does not fit in float32"),
        (lambda: fb.Float(4, 3, bias=150), "does not fit in float32"),
        (lambda: fb.Float(1, 0), "one finite value"),
        (lambda: fb.Float(4.0, 3), "exp must be an integer"),
        (lambda: fb.Int(25), "bits is 25"),
        (lambda: fb.Int(4, range=(0, 8)), "range is 8"),
        (lambda: fb.Int(4, range=(3, 3)), "fewer than two"),
        (lambda: fb.Fixed(33, 0), "bits is 33"),
        (lambda: fb.Table(range(257)), "more than 256"),
        (lambda: fb.Table([1, 1]), "two different"),
        (lambda: fb.Table([0, 1e39]), "float32"),
        (lambda: fb.Table([[0, 1]]), "flat list"),
        (lambda: fb.Scheme("int8", 0), "block is 0"),
        (lambda: fb.Scheme("int8", 32, scale_format="table[-1,0]"), "scale_format"),
        (lambda: fb.Scheme("int8", 32, global_scale="f16"), "only float32"),
        (lambda: fb.scheme("int8:row:32"), "block twice"),
        (lambda: fb.scheme("int8:axis0:along1"), "along"),
        (lambda: fb.scheme("int8:32:floor"), "rule.*nearest"),
        (lambda: fb.scheme("int8:32:e8m0:even"), "rule"),
        (lambda: fb.scheme("int8:32:e8m0:zp:floor"), "rceil, mse"),
        (lambda: fb.scheme("int8:rows"), "unknown option 'rows'"),
        (lambda: fb.scheme(torch.complex32), "no element format"),
        (lambda: fb.scheme(fb.dtype.f64), "no element format"),
        (lambda: fb.scheme("e" * 10**6), "limit"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_impossible_formats(make, message):
    with pytest.raises((ValueError, TypeError), match=message):
        make()
