import itertools
import math

import pytest

import fewbits as fb

MATRIX, TENSOR, VOLUME = (
    ((128, 192), (69, 135)),
    ((2, 3, 5, 128), (1, 1, 3, 70)),
    ((2, 4, 3, 5, 128), (1, 2, 1, 3, 70)),
)

# From the formulas in docs/descriptors.md: (extent, coordinate), strides, offset.
EXAMPLES = {
    "RowMajor": (MATRIX, 192, 13383),
    "ColumnMajor": (MATRIX, 128, 17349),
    "RowMajorInterleaved2": (MATRIX, 384, 13327),
    "RowMajorInterleaved32": (MATRIX, 6144, 16613),
    "RowMajorInterleaved64": (MATRIX, 12288, 20933),
    "ColumnMajorInterleaved2": (MATRIX, 256, 17291),
    "ColumnMajorInterleaved32": (MATRIX, 4096, 18599),
    "ColumnMajorInterleaved64": (MATRIX, 8192, 20807),
    "TensorNHWC": (TENSOR, fb.Tensor3DCoord(128, 640, 1920), 3014),
    "TensorNCHW": (TENSOR, fb.Tensor3DCoord(5, 15, 1920), 2978),
    "TensorNC32HW32": (TENSOR, fb.Tensor3DCoord(160, 480, 1920), 3142),
    "TensorNC64HW64": (TENSOR, fb.Tensor3DCoord(320, 960, 1920), 3398),
    "TensorC32RSK32": (TENSOR, fb.Tensor3DCoord(64, 320, 960), 2470),
    "TensorC64RSK64": (TENSOR, fb.Tensor3DCoord(128, 640, 1920), 3014),
    "TensorNDHWC": (VOLUME, fb.Tensor4DCoord(128, 640, 1920, 7680), 12614),
    "TensorNGHWC": (VOLUME, fb.Tensor4DCoord(128, 640, 1920, 7680), 12614),
}


@pytest.mark.parametrize("kind", fb.layout, ids=str)
def test_strides_offset_and_capacity(kind):
    (extent, coord), stride, offset = EXAMPLES[kind.name]
    layout = kind.packed(extent)
    assert (layout.kind, layout.stride(), layout.offset(coord)) == (kind, stride, offset)
    assert layout.capacity(extent) == math.prod(extent)
    assert layout == kind(stride)
    if named := getattr(fb, kind.name, None):
        assert type(layout) is named and named.packed(extent) == named(stride) == layout


@pytest.mark.parametrize("kind", fb.layout, ids=str)
def test_ragged_extents_neither_overlap_nor_overrun(kind):
    extent = {2: (67, 35), 4: (2, 3, 2, 67), 5: (2, 2, 3, 2, 5)}[len(EXAMPLES[kind.name][0][0])]
    layout = kind.packed(extent)
    offsets = {layout.offset(coord) for coord in itertools.product(*map(range, extent))}
    assert len(offsets) == math.prod(extent)
    assert max(offsets) < layout.capacity(extent)


def test_padded_strides():
    assert fb.ColumnMajor(10).offset(fb.MatrixCoord(2, 3)) == 32
    assert fb.ColumnMajor(10).capacity((7, 4)) == 40
    assert fb.TensorNHWC((4, 16, 64)).offset(fb.Tensor4DCoord(1, 1, 1, 1)) == 85


def test_sizes_past_32_bits():
    extent = (2**11, 2**10, 2**10, 64)
    layout = fb.TensorNC32HW32.packed(extent)
    assert layout.offset([size - 1 for size in extent]) + 1 == layout.capacity(extent) == 2**37


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: fb.RowMajor(-1), ValueError, "negative"),
        (lambda: fb.RowMajor(2.0), TypeError, "stride.*float"),
        (lambda: fb.TensorNHWC(8), ValueError, "3 entries"),
        (lambda: fb.RowMajor.packed((1, 2, 3, 4)), ValueError, "2 entries"),
        (lambda: fb.RowMajor.packed(range(10**12)), ValueError, "at most 5"),
        (lambda: fb.RowMajor.packed((-1, 2)), ValueError, "negative"),
        (lambda: fb.RowMajor(4).capacity((3, 5)), ValueError, "overlap; it must be at least 5"),
        (lambda: fb.RowMajor(4).offset((-1, 0)), IndexError, "negative"),
        (lambda: fb.RowMajor(2**62).offset((2, 0)), ValueError, "64 bits"),
        (lambda: fb.RowMajor(2**62).offset((1, 2**62)), ValueError, "64 bits"),
        (lambda: fb.RowMajorInterleaved32.packed((1, 2**62)), ValueError, "64 bits"),
    ],
)
def test_bad_layouts_are_refused(call, error, message):
    with pytest.raises(error, match=message):
        call()
