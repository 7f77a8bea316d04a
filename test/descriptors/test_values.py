"""Enums, coordinates and scalars."""

import copy
import math
import pickle
import struct
from fractions import Fraction

import gfloat
import numpy as np
import pytest
from gfloat.formats import format_info_bfloat16, format_info_binary16, format_info_binary32
from hypothesis import given, settings, strategies as st

import fewbits as fb
from fewbits.gemm import GemmCoord

DISTINCT_VALUES = [
    fb.dtype.u2,
    fb.layout.RowMajor,
    fb.complex_transform.conj,
    fb.OpClass.TensorOp,
    fb.gemm.Mode.GemmSplitKParallel,
    fb.MatrixCoord(1, 2),
    fb.MatrixCoord(2, 1),
    fb.Tensor3DCoord(1, 2, 3),
    fb.Tensor4DCoord(1, 2, 3, 2**40),
    GemmCoord(1, 2, 3),
    fb.dim3(1, 2, 3),
    fb.int8(1),
    fb.int32(1),
    fb.float16(1),
    fb.bfloat16(1),
    fb.tfloat32(1),
    fb.float32(1),
    fb.float64(0.1),
    fb.float16(math.nan),
    fb.RowMajor(8),
    fb.RowMajor(9),
    fb.ColumnMajor(8),
    fb.layout.RowMajorInterleaved2(8),
    fb.TensorNHWC.packed((1, 2, 3, 4)),
    fb.layout.TensorNDHWC.packed((1, 2, 3, 4, 5)),
    fb.IdentitySwizzle1(),
    fb.IdentitySwizzle8(),
    fb.HorizontalSwizzle(),
    fb.BatchedIdentitySwizzle(),
]


@pytest.mark.parametrize("value", DISTINCT_VALUES, ids=repr)
def test_descriptors_are_values(value):
    assert [other for other in DISTINCT_VALUES if other == value] == [value]
    assert value != 1
    names = {**vars(fb), **vars(fb.gemm), "nan": math.nan}
    pickles = [pickle.dumps(value, protocol) for protocol in (0, 2, 5)]
    for twin in (*map(pickle.loads, pickles), copy.deepcopy(value), eval(repr(value), names)):
        assert type(twin) is type(value) and twin == value and hash(twin) == hash(value)
    assert not any(b"fewbits._" in stored for stored in pickles)


def test_enums_are_complete_and_keep_their_numbers():
    widths = (2, 4, 8, 16, 32, 64)
    signed, unsigned = [f"s{bits}" for bits in widths], [f"u{bits}" for bits in widths]
    floats = ["f16", "bf16", "f32", "tf32", "f64"]
    pairs = ["c" + name for name in floats + signed + unsigned]
    members = {
        fb.dtype: " ".join(["b1", *unsigned, *signed, *floats, *pairs, "invalid"]),
        fb.layout: """ColumnMajor RowMajor ColumnMajorInterleaved2 RowMajorInterleaved2
            ColumnMajorInterleaved32 RowMajorInterleaved32 ColumnMajorInterleaved64
            RowMajorInterleaved64 TensorNHWC TensorNDHWC TensorNCHW TensorNGHWC TensorNC32HW32
            TensorNC64HW64 TensorC32RSK32 TensorC64RSK64""",
        fb.complex_transform: "none conj",
        fb.OpClass: "Simt TensorOp WmmaTensorOp SparseTensorOp",
        fb.gemm.Mode: "Gemm GemmSplitKParallel Batched Array Invalid",
    }
    for enum, names in members.items():
        assert [(int(member), member.name) for member in enum] == list(enumerate(names.split()))
        with pytest.raises(ValueError):
            enum(99)


def test_a_type_is_as_wide_as_its_name_says():
    for member in list(fb.dtype)[:-1]:
        parts = 2 if member.name.startswith("c") else 1
        assert member.bits == parts * int(member.name.lstrip("cbfstu"))


def test_a_dtype_is_a_plain_cast():
    for element, name in [("s8", "int8:none"), ("u4", "uint4:none"), ("bf16", "bf16")]:
        assert fb.scheme(fb.dtype[element]) == fb.scheme(name)


def test_coordinates():
    size = GemmCoord(m=2, n=3, k=5)
    assert (size.m(), size.n(), size.k()) == tuple(size) == (2, 3, 5)
    extents = [(each.row(), each.column()) for each in (size.mk(), size.kn(), size.mn())]
    assert extents == [(2, 5), (5, 3), (2, 3)]
    extent = fb.Tensor4DCoord(2**10, 2**11, np.int32(2**12), 3)
    assert [extent.at(dim) for dim in range(4)] == [2**10, 2**11, 2**12, 3]
    assert extent.size() == 3 * 2**33
    assert fb.Tensor4DCoord(2**40, 2**40, 0, 1).size() == 0
    grid = fb.dim3(1, 2, 3)
    grid.y = 2**32 - 1
    assert (grid.x, grid.y, grid.z) == (1, 2**32 - 1, 3)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: fb.Tensor4DCoord(1, 2, 3, 4).at(4), IndexError, "dim is 4"),
        (lambda: fb.Tensor3DCoord(1, 2, 3).at(-1), IndexError, "dim is -1"),
        (lambda: fb.Tensor4DCoord(2**32, 2**31, 1, 1).size(), ValueError, "64 bits"),
        (lambda: fb.MatrixCoord(2**63, 1), ValueError, "MatrixCoord.*64 bits"),
        (lambda: fb.MatrixCoord(1.5, 1), TypeError, "MatrixCoord.*float"),
        (lambda: GemmCoord(1, -2, 3), ValueError, "n is -2"),
        (lambda: GemmCoord((1, 2)), ValueError, "2 sizes"),
        (lambda: fb.dim3(1, 1, 2**32), ValueError, "z is 4294967296"),
        (lambda: setattr(fb.dim3(1, 1, 1), "x", -1), ValueError, "x is -1"),
        (lambda: fb.int8(300), ValueError, "int8: 300 does not fit"),
        (lambda: fb.int8(-129), ValueError, "does not fit"),
        (lambda: fb.int32(2**31), ValueError, "does not fit"),
        (lambda: fb.int32(math.nan), ValueError, "does not fit"),
        (lambda: fb.int32(math.inf), ValueError, "does not fit"),
        (lambda: fb.float16(65520), ValueError, "does not fit"),
        (lambda: fb.float32(1e39), ValueError, "does not fit"),
        (lambda: fb.float64(10**5000), ValueError, "does not fit"),
        (lambda: fb.bfloat16(10**5000), ValueError, "does not fit"),
        (lambda: fb.float32("1"), TypeError, "an int or a float"),
        (lambda: setattr(fb.int8(0), "storage", 128), ValueError, "does not fit"),
        (lambda: setattr(fb.float16(0), "storage", 1 << 16), ValueError, "16-bit pattern"),
    ],
)
def test_bad_values_are_refused(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize(
    ("scalar", "value", "storage"),
    [
        (fb.int8(-128.9), -128, -128),
        (fb.int32(np.int64(7)), 7, 7),
        (fb.float64(0.1), 0.1, 0.1),
        (fb.float32(3), 3.0, 3.0),
        (fb.float16(65519.9), 65504.0, 0x7BFF),
        (fb.float16(-math.inf), -math.inf, 0xFC00),
        (fb.float16(-0.0), -0.0, 0x8000),
        (fb.bfloat16(259), 260.0, 0x4382),
        (fb.bfloat16(259.0), 260.0, 0x4382),
        (fb.tfloat32(2049), 2050.0, 0x45002000),
        (fb.float32(fb.float16(0.5)), 0.5, 0.5),
        # Each of these would be a tie, and go down, if it passed through the next wider float.
        (fb.float16(1 + 2**-11 + 2**-40), 1 + 2**-10, 0x3C01),
        (fb.bfloat16(2**80 + 2**72 + 1), 2.0**80 + 2.0**73, 0x6781),
        (fb.float32(-(2**80) - 2**56 - 1), -(2.0**80) - 2.0**57, -(2.0**80) - 2.0**57),
    ],
    ids=repr,
)
def test_scalars_round_once_to_python_numbers(scalar, value, storage):
    assert repr((scalar.value(), scalar.storage)) == repr((value, storage))


@settings(max_examples=300)
@given(st.integers(-(2**26), 2**26), st.integers(-180, 110), st.sampled_from([0, 1, -1]))
def test_scalars_agree_with_gfloat(digits, exponent, nudge):
    formats = {
        fb.float16: format_info_binary16,
        fb.bfloat16: format_info_bfloat16,
        fb.float32: format_info_binary32,
    }
    for scalar, info in formats.items():
        number = math.ldexp(digits + nudge * 2**-20, exponent // (5 if scalar is fb.float16 else 1))
        expected = gfloat.round_float(info, number)
        if math.isinf(expected):
            with pytest.raises(ValueError):
                scalar(number)
        else:
            assert Fraction(scalar(number).value()) == Fraction(expected)


@given(st.floats(-(2.0**127), 2.0**127, width=32))
def test_tfloat32_sends_ties_away_from_zero(number):
    (bits,) = struct.unpack("I", struct.pack("f", number))
    assert fb.tfloat32(number).storage == (bits + 0x1000) & ~0x1FFF


def test_storage_is_writable():
    half, whole, tensor_float = fb.float16(0), fb.int8(0), fb.tfloat32(0)
    half.storage, whole.storage, tensor_float.storage = 0x0001, -5, 0x3F801FFF
    assert (half.value(), whole.value(), tensor_float.value()) == (2**-24, -5, 1.0)
    assert pickle.loads(pickle.dumps(tensor_float)).storage == 0x3F801FFF
