"""Refs and views, and filling and comparing through them."""

import array
import copy
import gc
import math
import pickle

import ml_dtypes
import numpy as np
import pytest
import torch

import fewbits as fb
from fewbits.test import assert_within, equals, fill, fill_random, to_tensor

TYPES = [member for member in fb.dtype if member is not fb.dtype.invalid]
THREE_WIDE = fb.RowMajor(3)


def empty_view(element, kind, extent):
    layout = kind.packed(extent)
    memory = bytearray(-(-layout.capacity(extent) * element.bits // 8))
    return fb.get_tensor_ref(memory, element, layout).view(extent)


def view_of(matrix):
    return fb.get_tensor_ref(matrix, matrix.dtype, fb.RowMajor.packed(matrix.shape)).view(
        matrix.shape
    )


def test_the_named_classes():
    scalars = {
        "F16": fb.float16,
        "BF16": fb.bfloat16,
        "F32": fb.float32,
        "F64": fb.float64,
        "S8": fb.int8,
        "S32": fb.int32,
    }
    names = [
        (element, layout) for element in scalars for layout in ("RowMajor", "ColumnMajor", "NHWC")
    ]
    names += [
        ("S8", layout)
        for layout in ("RowMajorInterleaved32", "ColumnMajorInterleaved32", "NC32HW32", "C32RSK32")
    ]
    assert sum(name.startswith(("TensorRef", "TensorView")) for name in fb.__all__) == 2 * len(
        names
    )
    for element, suffix in names:
        is_matrix = "Major" in suffix
        extent = fb.MatrixCoord(2, 3) if is_matrix else fb.Tensor4DCoord(1, 2, 1, 3)
        layout = getattr(fb, suffix if is_matrix else "Tensor" + suffix).packed(extent)
        memory = torch.zeros(128, dtype=getattr(torch, scalars[element].__name__))
        ref = getattr(fb, f"TensorRef{element}{suffix}")(memory, layout)
        view = getattr(fb, f"TensorView{element}{suffix}")(ref, extent)
        assert (ref.data(), ref.layout()) == (memory.data_ptr(), layout)
        for sample in (scalars[element](0), scalars[element], memory.dtype, ref.dtype):
            twin = fb.get_tensor_ref(memory, sample, layout)
            assert type(twin) is type(ref) and twin == ref and hash(twin) == hash(ref)
        assert type(ref.view(extent)) is type(view) and ref.view(extent) == view


@pytest.mark.parametrize(
    ("buffer", "element"),
    [
        (torch.arange(6.0, requires_grad=True), fb.float32),
        (torch.nn.Parameter(torch.arange(6.0)), fb.tfloat32),
        (torch.arange(6.0).view(2, 3).t(), fb.float32),
        (torch.arange(-3.0, 6.0)[3:], fb.float32),
        (np.arange(6.0).reshape(2, 3).T, fb.float64),
        (np.arange(6).astype(ml_dtypes.bfloat16), fb.bfloat16),
        (array.array("i", range(6)), fb.int32),
        (bytes(range(6)), fb.int8),
        (torch.tensor([0x10, 0x32, 0x54], dtype=torch.uint8), fb.dtype.u4),
    ],
)
def test_buffers_are_read_in_memory_order(buffer, element):
    view = fb.get_tensor_ref(buffer, element, THREE_WIDE).view((2, 3))
    assert to_tensor(view).tolist() == [[0, 1, 2], [3, 4, 5]]


@pytest.mark.parametrize(
    ("buffer", "error", "message"),
    [
        (0x7F0000001000, TypeError, "bare address"),
        ([0.0] * 6, TypeError, "got list"),
        (
            torch.zeros(6, dtype=torch.int32),
            TypeError,
            "holds int32, but dtype.f32 is kept in float32",
        ),
        (np.zeros(6), TypeError, "holds float64"),
        (np.zeros(6, ">f4"), TypeError, "byte order"),
        (np.zeros(6, object), TypeError, "object"),
        (torch.zeros(6, device="meta"), TypeError, "plain tensor"),
        (torch.zeros(6).to_sparse(), TypeError, "plain tensor"),
        (torch.zeros(1).expand(6), ValueError, "gaps or overlaps"),
        (torch.zeros(12)[::2], ValueError, "gaps or overlaps"),
        (np.zeros(6, np.float32)[::-1], ValueError, "gaps or overlaps"),
        (torch.zeros(5), ValueError, "holds 20 bytes, but 24 are needed"),
        (torch.zeros(12)[:5], ValueError, "holds 20 bytes"),
        (b"", ValueError, "holds 0 bytes"),
    ],
)
def test_bad_buffers_are_refused(buffer, error, message):
    with pytest.raises(error, match=message):
        fb.TensorViewF32RowMajor(fb.TensorRefF32RowMajor(buffer, THREE_WIDE), (2, 3))


def test_mismatched_descriptors_are_refused():
    memory = torch.zeros(6)
    ref = fb.TensorRefF32RowMajor(memory, THREE_WIDE)
    with pytest.raises(TypeError, match="must be a ColumnMajor"):
        fb.TensorRefF32ColumnMajor(memory, THREE_WIDE)
    with pytest.raises(TypeError, match="must have strides"):
        fb.get_tensor_ref(memory, fb.float32, fb.RowMajor)
    with pytest.raises(TypeError, match="must be an element type"):
        fb.get_tensor_ref(memory, fb.dtype.invalid, THREE_WIDE)
    with pytest.raises(TypeError, match="must be a TensorRefF64RowMajor"):
        fb.TensorViewF64RowMajor(ref, (2, 3))
    for extent, message in [((1, 4), "overlap"), ((2**61, 3), "64 bits"), ((-1, 3), "negative")]:
        with pytest.raises(ValueError, match=message):
            ref.view(extent)


def test_a_ref_keeps_its_buffer():
    view = view_of(torch.full((300, 300), 7.0))
    gc.collect()
    torch.zeros(300, 300)
    assert (to_tensor(view) == 7).all()
    memory = bytearray(6)
    ref = fb.TensorRefS8RowMajor(memory, THREE_WIDE)
    with pytest.raises(BufferError):
        memory.clear()
    assert to_tensor(ref.view((2, 3))).count_nonzero() == 0


def test_a_view_follows_memory_that_moves_and_notices_if_it_shrinks():
    matrix = torch.zeros(2, 3)
    view = view_of(matrix)
    matrix.resize_(10**6)
    fill(view, 5)
    assert matrix[:6].tolist() == [5] * 6
    matrix.untyped_storage().resize_(8)
    with pytest.raises(ValueError, match="holds 8 bytes"):
        to_tensor(view)


def test_read_only_memory_is_not_written():
    with pytest.raises(ValueError, match="fill: view is read-only"):
        fill(fb.TensorRefS8RowMajor(bytes(6), THREE_WIDE).view((2, 3)), 1)


def test_host_functions_refuse_device_memory(cuda):
    with pytest.raises(ValueError, match="is on cuda:0; it must be in host memory"):
        to_tensor(view_of(torch.zeros(2, 3, device=cuda)))


@pytest.mark.parametrize("element", [fb.dtype.f32, fb.dtype.cs4])
def test_a_pickled_view_has_its_own_copy_of_the_memory(element):
    view = empty_view(element, fb.layout.ColumnMajor, (3, 5))
    fill_random(view)
    stored = pickle.dumps(view)
    twin = pickle.loads(stored)
    assert type(twin) is type(view) and twin != view and equals(twin, view)
    assert copy.copy(view) == view and b"fewbits._" not in stored


@pytest.mark.parametrize("element", [torch.float16, torch.bfloat16])
def test_every_16_bit_pattern_and_tie_agrees_with_torch(element):
    patterns = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(element).view(256, 256)
    assert_within(view_of(patterns), patterns)
    finite = patterns[patterns.isfinite()].double().unique()
    ties = ((finite[1:] + finite[:-1]) / 2).float()
    values = torch.stack([ties, ties.nextafter(ties * 2), ties.nextafter(ties * 0), ties * 2])
    rounded = torch.empty_like(values, dtype=element)
    fill(view_of(rounded), values)
    assert torch.equal(rounded.view(torch.int16), values.to(element).view(torch.int16))


@pytest.mark.parametrize("element", TYPES, ids=str)
def test_every_type_keeps_its_values_from_layout_to_layout(element):
    first = empty_view(element, fb.layout.RowMajor, (5, 7))
    fill_random(first, seed=3)
    assert len(np.unique(to_tensor(first).numpy())) > 1
    for kind in list(fb.layout)[:8]:
        for values in (first, to_tensor(first)):
            other = empty_view(element, kind, (5, 7))
            assert not equals(first, other)
            fill(other, values)
            assert equals(first, other)


def test_tensor_layouts_agree_with_permuting_in_torch():
    values = torch.arange(2 * 3 * 5 * 64, dtype=torch.int32).view(2, 3, 5, 64)
    grouped = values.view(2, 3, 5, 2, 32)
    in_memory = {
        fb.layout.TensorNHWC: values,
        fb.layout.TensorNCHW: values.permute(0, 3, 1, 2),
        fb.layout.TensorNC32HW32: grouped.permute(0, 3, 1, 2, 4),
        fb.layout.TensorC32RSK32: grouped.permute(3, 1, 2, 0, 4),
    }
    for kind, expected in in_memory.items():
        memory = torch.zeros(values.numel(), dtype=torch.int32)
        fill(
            fb.get_tensor_ref(memory, fb.int32, kind.packed(values.shape)).view(values.shape),
            values,
        )
        assert torch.equal(memory, expected.flatten())


def test_fill_rounds_saturates_and_leaves_padding_alone():
    memory = bytearray(b"\x77" * 4)
    fill(
        fb.get_tensor_ref(memory, fb.dtype.s4, fb.RowMajor(4)).view((2, 3)),
        [[0.5, 1.5, -1], [99, -math.inf, math.nan]],
    )
    assert memory == bytes([0x20, 0x7F, 0x87, 0x70])
    with pytest.raises(ValueError, match=r"shape \(2,\), which does not broadcast to \(2, 3\)"):
        fill(view_of(torch.zeros(2, 3)), [1, 2])
    with pytest.raises(TypeError, match="cannot hold complex"):
        fill(view_of(torch.zeros(2, 3)), 1j)


def test_fill_random_covers_its_range():
    matrix = torch.zeros(40, 40, dtype=torch.int8)
    fill_random(view_of(matrix), 1, -2.5, 3)
    assert matrix.unique().tolist() == [-2, -1, 0, 1, 2, 3]
    with pytest.raises(ValueError, match="no value from 200 to 300"):
        fill_random(view_of(matrix), 1, 200, 300)


def test_equals_compares_numbers():
    def pair(first, second):
        return view_of(torch.tensor(first)), view_of(torch.tensor(second))

    assert equals(*pair([[0.0]], [[-0.0]]))
    assert not equals(*pair([[math.nan]], [[math.nan]]))
    assert not equals(*pair([[2**62]], [[2**62 + 1]]))
    assert not equals(*pair([[1, 1]], [[1], [1]]))
    with pytest.raises(TypeError, match="s64 and f32"):
        equals(*pair([[1]], [[1.0]]))


def test_assert_within_holds_each_element_to_its_own_bound():
    expected = torch.tensor([1000, 1, math.inf, math.nan])
    bound = torch.tensor([1, 0.25, 0, 0])
    assert_within(torch.tensor([1001, 1.25, math.inf, math.nan]), expected, bound)
    for index, wrong in [(1, 1.5), (0, math.nan), (2, -math.inf), (3, 0)]:
        actual = expected.clone()
        actual[index] = wrong
        with pytest.raises(AssertionError, match=rf"1 of 4 elements .* at \({index},\)"):
            assert_within(actual, expected, bound)
    for first, second in [(2**62, 2**62 + 2), (-(2**63), 2**63 - 1), ([1], [[1]])]:
        with pytest.raises(AssertionError):
            assert_within(torch.tensor(first), torch.tensor(second), 1)


@pytest.mark.parametrize(
    ("actual", "expected"),
    [
        (-math.inf, math.inf),
        (1.0, math.inf),
        (math.inf, 1.0),
        (math.nan, math.inf),
        (complex(-math.inf, 0), complex(math.inf, 0)),
    ],
)
def test_no_bound_excuses_a_wrong_infinity(actual, expected):
    actual, expected = torch.tensor([actual]), torch.tensor([expected])
    assert_within(expected, expected, math.inf)
    with pytest.raises(AssertionError, match="1 of 1 elements"):
        assert_within(actual, expected, math.inf)


def test_assert_within_tells_a_large_integer_from_the_nearest_float():
    nearest = torch.tensor([2.0**62])
    assert_within(torch.tensor([2**62 + 1]), nearest, 1)
    with pytest.raises(AssertionError):
        assert_within(torch.tensor([2**62 + 1]), nearest)


@pytest.mark.parametrize(
    ("element", "values", "expected"),
    [
        (torch.uint64, 2**64 - 1, [2**64 - 1] * 2),
        (torch.uint64, [2**64 - 2, 1], [2**64 - 2, 1]),
        (torch.uint64, [2**63 + 1, -1], [2**63 + 1, 0]),
        (torch.int64, [2**64 - 1, 1 - 2**63], [2**63 - 1, 1 - 2**63]),
        (torch.int64, [2**62 + 1, 2.5], [2**62 + 1, 2]),
        (torch.int64, [-math.inf, math.nan], [-(2**63), 0]),
        (torch.int64, np.array([2**62 + 1, 3], np.longlong), [2**62 + 1, 3]),
        (torch.int8, 2**64 - 1, [127, 127]),
        # The first lies just past a tie, and rounding it to float64 would put it on the tie.
        (torch.float32, [-(2**62 + 2**38 + 1), 2**62 + 2**38], [-(2**62 + 2**39), 2**62]),
    ],
)
def test_fill_keeps_every_bit_of_a_64_bit_integer(element, values, expected):
    view = view_of(torch.zeros(1, 2, dtype=element))
    fill(view, values)
    assert to_tensor(view).tolist() == [expected]
