"""The reference convolution, its problems and its store, and moving tensors between layouts."""

import itertools
import math
import pickle
import random
import zlib

import numpy as np
import pytest
import torch
from hypothesis import given, settings, strategies as st

import fewbits as fb
from fewbits import conv
from fewbits.conv import Conv2dProblemSize, Mode, Operator
from fewbits.conv.host import convert_layout, reorder_convK
from fewbits.test import fill, fill_random, to_tensor
from fewbits.test.conv import TestbedConv2dProblemSizes, host

NHWC, NDHWC, NGHWC = fb.layout.TensorNHWC, fb.layout.TensorNDHWC, fb.layout.TensorNGHWC
TENSOR_LAYOUTS = list(fb.layout)[8:]
each_operator = pytest.mark.parametrize("operator", Operator, ids=str)


def view_of(element, values, kind=NHWC, groups=1):
    """Of (N, H, W, C) values, in memory whose padding is not zero."""
    values = torch.as_tensor(values)
    if kind in (NDHWC, NGHWC):
        values = values.unflatten(3, (groups if kind is NGHWC else 1, -1)).movedim(3, 1)
    layout = kind.packed(values.shape)
    memory = bytearray(b"\x55" * (layout.capacity(values.shape) * 16))
    view = fb.get_tensor_ref(memory, element, layout).view(values.shape)
    fill(view, values)
    return view


def values_of(view):
    values = to_tensor(view)
    return values.movedim(1, 3).flatten(3) if values.ndim == 5 else values


def random_operands(operator, problem):
    generator = torch.Generator().manual_seed(0)
    extents = (getattr(conv, f"implicit_gemm_tensor_{x}_extent")(operator, problem) for x in "abc")
    return [torch.randint(-128, 128, tuple(each), generator=generator) for each in extents]


def by_torch(operator, problem, a, b, c):
    a, b, c = (each.double().permute(0, 3, 1, 2) for each in (a, b, c))
    c.requires_grad_()
    x, f = {Operator.fprop: (a, b), Operator.dgrad: (c, b), Operator.wgrad: (b, c)}[operator]
    y = torch.nn.functional.conv2d(
        x,
        f.flip(2, 3) if problem.mode is Mode.convolution else f,
        stride=(problem.stride_h, problem.stride_w),
        padding=(problem.pad_h, problem.pad_w),
        dilation=(problem.dilation_h, problem.dilation_w),
        groups=problem.groups,
    )
    result = y if operator is Operator.fprop else torch.autograd.grad(y, c, a)[0]
    return result.permute(0, 2, 3, 1)


def check(operator, problem, element=fb.int8, out=fb.int32, kinds=(NHWC,) * 4):
    a, b, c = random_operands(operator, problem)
    filters = "CD" if operator is Operator.wgrad else "B"
    views = [
        view_of(
            element if letter in "AB" else out,
            values,
            kind,
            1 if letter in filters else problem.groups,
        )
        for letter, values, kind in zip("ABCD", (a, b, c, 0 * c), kinds, strict=True)
    ]
    host.conv2d(operator, problem, *(view.ref() for view in views), fb.int32(3), -2)
    expected = 3 * by_torch(operator, problem, a, b, c) - 2 * c
    assert torch.equal(values_of(views[3]).double(), expected), (problem, kinds)


@each_operator
def test_the_testbed(operator):
    for problem in TestbedConv2dProblemSizes(1).conv2d_default_sizes:
        check(operator, problem)


@each_operator
@pytest.mark.parametrize("mode", Mode, ids=str)
def test_random_problems_in_integers_and_floats(operator, mode):
    pick = random.Random(int(operator)).randint
    types = [
        (fb.int8, fb.int32),
        (fb.float16, fb.float32),
        (fb.bfloat16, fb.float64),
        (fb.float64,) * 2,
    ]
    for element, out in types * 10:
        groups, channels = pick(1, 3), pick(1, 3)
        taps, stride, dilation, pad = ((pick(low, 3), pick(low, 3)) for low in (1, 1, 1, 0))
        size = [
            max(1, d * (t - 1) + 1 - 2 * p) + pick(0, 6)
            for t, d, p in zip(taps, dilation, pad, strict=True)
        ]
        extents = (pick(1, 2), *size, groups * channels), (groups * pick(1, 3), *taps, channels)
        problem = Conv2dProblemSize(*extents, pad, stride, dilation, mode, pick(1, 3), groups)
        check(operator, problem, element, out)


@each_operator
def test_each_operand_in_each_layout(operator):
    problem = Conv2dProblemSize((2, 4, 3, 70), (66, 2, 2, 35), (1, 0), (2, 1), groups=2)
    for first in range(8):
        check(operator, problem, kinds=[TENSOR_LAYOUTS[(first + 3 * i) % 8] for i in range(4)])


def dot(element, a, b, out, kind=NHWC, **options):
    extent = (1, 1, 1, len(a))
    d = view_of(out, [[[[0]]]], kind)
    x, f = (view_of(element, [[[each]]]) for each in (a, b))
    host.conv2d(Operator.fprop, Conv2dProblemSize(extent, extent), x, f, None, d, **options)
    return to_tensor(d).item()


def test_accumulators_rounding_and_clamping():
    assert dot(fb.float16, [2048, 1], [1, 1], fb.float64) == 2049
    assert dot(fb.float16, [2048, 1], [1, 1], fb.float64, accumulator=fb.float16) == 2048
    assert dot(fb.int32, [2**30, 1], [2**30, 1], fb.dtype.s64, alpha=3) == 3 * (2**60 + 1)
    assert dot(fb.dtype.cf32, [1 + 2j], [3 - 1j], fb.dtype.cf32) == 5 + 5j
    assert [dot(fb.int8, [x], [1], fb.int8, alpha=0.5) for x in (1, 3, 5, -3)] == [0, 2, 2, -2]
    arguments, interleaved = (fb.int8, [100], [3], fb.int8), fb.layout.TensorNC32HW32
    assert dot(*arguments) == dot(*arguments, interleaved, saturate=False) == 44
    assert dot(*arguments, interleaved) == dot(*arguments, saturate=True) == 127


def test_c_is_not_read_where_beta_is_zero_and_operands_may_share_memory():
    problem = Conv2dProblemSize((1, 1, 3, 1), (1, 1, 3, 1), (0, 1))
    x, nans = (
        view_of(fb.float32, torch.tensor(v).view(1, 1, 3, 1)) for v in ([1, 2, 3], [math.nan] * 3)
    )
    host.conv2d(Operator.fprop, problem, x, x, nans, x)
    assert to_tensor(x).flatten().tolist() == [8, 14, 8]


@each_operator
def test_an_empty_batch(operator):
    check(operator, Conv2dProblemSize((0, 4, 4, 2), (3, 2, 2, 2)))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"operator": 0}, TypeError, "conv2d: operator is 0"),
        ({"problem": (1, 1, 1)}, TypeError, "conv2d: problem is"),
        ({"problem": Conv2dProblemSize((99, 1, 1, 1), (1, 1, 1, 1))}, ValueError, "A: the buffer"),
        ({"B": view_of(fb.float32, [[[[0, 0]]]])}, ValueError, r"B has extent \(1, 1, 1, 2\)"),
        ({"C": None}, TypeError, "C is None"),
        ({"A": fb.TensorRefF32RowMajor(bytes(4), fb.RowMajor(1))}, ValueError, "A: RowMajor"),
        ({"D": fb.TensorRefF32NHWC(bytes(4), fb.TensorNHWC((1, 1, 1)))}, ValueError, "read-only"),
        ({"alpha": "1"}, TypeError, "alpha is '1'"),
        ({"accumulator": fb.int32}, TypeError, "conv2d: accumulator is s32"),
    ],
)
def test_bad_arguments_are_refused(change, error, message):
    arguments = {"operator": Operator.fprop, "problem": Conv2dProblemSize(*[1] * 7), "beta": 1}
    arguments |= dict.fromkeys("ABCD", view_of(fb.float32, [[[[0]]]]).ref())
    with pytest.raises(error, match=message):
        host.conv2d(**arguments | change)


@pytest.mark.parametrize("element", [fb.dtype.s4, fb.dtype.f16, fb.dtype.cf64], ids=str)
def test_converting_between_any_two_layouts(element):
    values = torch.randint(-8, 8, (2, 3, 2, 66), generator=torch.Generator().manual_seed(0))
    for first, second in itertools.product(TENSOR_LAYOUTS, repeat=2):
        dest = view_of(element, 0 * values, second, groups=3)
        convert_layout(dest, view_of(element, values, first, groups=2))
        assert (values_of(dest) == values).all()


def test_converting_in_place_keeps_every_bit_and_folds_depth_into_the_batch():
    bits = (0x7F800001 + torch.arange(2 * 3 * 4 * 5 * 6, dtype=torch.int32)).view(2, 3, 4, 5, 6)
    memory = bits.clone().view(torch.float32)
    src, dest = (
        fb.get_tensor_ref(memory, fb.float32, kind.packed(extent)).view(extent)
        for kind, extent in ((NDHWC, bits.shape), (fb.layout.TensorNCHW, (6, 4, 5, 6)))
    )
    convert_layout(dest, src)
    assert torch.equal(memory.view(torch.int32).flatten(), bits.movedim(4, 2).flatten())
    with pytest.raises(ValueError, match=r"but src one of \(6, 4, 5, 6\)"):
        convert_layout(view_of(fb.float32, [[[[0]]]]), src)
    with pytest.raises(TypeError, match="must be of one type"):
        convert_layout(view_of(fb.int32, [[[[0]]]]), src)


@pytest.mark.parametrize("in_place", [False, True])
def test_reorder_convK(in_place):
    problem = Conv2dProblemSize((1, 4, 4, 80), (64, 2, 3, 40), groups=2)
    before = random_operands(Operator.fprop, problem)[1]
    src = view_of(fb.int8, before, fb.layout.TensorC32RSK32)
    dest = src if in_place else view_of(fb.int8, 0 * before, fb.layout.TensorC32RSK32)
    reorder_convK(dest.ref(), src.ref(), Operator.fprop, problem)
    assert torch.equal(
        to_tensor(dest), before.view(2, 4, 4, -1, 240).transpose(1, 2).reshape(before.shape)
    )
    with pytest.raises(ValueError, match="operator is dgrad"):
        reorder_convK(dest, src, Operator.dgrad, problem)
    with pytest.raises(TypeError, match="src is s8 in TensorNHWC"):
        reorder_convK(dest, view_of(fb.int8, before), Operator.fprop, problem)
    problem.K = 40
    with pytest.raises(ValueError, match="K = 40; it must be a multiple of 32"):
        reorder_convK(dest.ref(), src.ref(), Operator.fprop, problem)


def test_the_testbed_keeps_the_problems_whose_channels_suit():
    every, some = (TestbedConv2dProblemSizes(size).conv2d_default_sizes for size in (1, 64))
    assert some == [each for each in every if each.C % 64 == 0]
    assert 20 < some.size() < every.size() == len(set(every))
    assert any(each.dilation_w > 1 and each.stride_w > 1 for each in some)
    assert any(each.groups == each.C for each in some)
    assert pickle.loads(pickle.dumps(some)).size() == len(some)
    with pytest.raises(ValueError, match="minimum_channel_size is 0"):
        TestbedConv2dProblemSizes(0)


def test_a_hash_is_zlibs_and_passes_over_padding():
    values = np.arange(24, dtype=np.float32).reshape(1, 2, 3, 4)
    padded = fb.TensorRefF32NHWC(torch.rand(99), fb.TensorNHWC((5, 20, 50))).view(values.shape)
    fill(padded, values)
    assert (
        host.TensorHash(padded)
        == host.TensorHash(view_of(fb.float32, values))
        == zlib.crc32(values)
    )
    assert host.TensorHash(padded, host.CRC32(), 7) == zlib.crc32(values, 7)
    assert host.TensorHash(view_of(fb.float32, values[:0]), crc=7) == 7


def test_a_key_depends_on_all_that_the_result_does():
    def key(operator=Operator.fprop, alpha=1, beta=1, element=fb.int8, seed=0, kind=NHWC, **fields):
        view = view_of(element, torch.zeros(2, 1, 1, 2), kind)
        fill_random(view, seed, 0, 100)
        problem = Conv2dProblemSize(2, 1, 1, 2, 2, 1, 1, **fields)
        return host.CreateCachedConv2dTestKey(operator, problem, alpha, beta, view, view, view)

    keys = [key(), key(Operator.wgrad), key(alpha=1 + 2**-52), key(beta=2), key(seed=1)]
    keys += [key(element=fb.dtype.u8), key(kind=fb.layout.TensorNCHW), key(mode=Mode.convolution)]
    assert len(set(keys)) == len(keys) and key() == keys[0] == pickle.loads(pickle.dumps(keys[0]))
    assert repr(Conv2dProblemSize(2, 1, 1, 2, 2, 1, 1)) in keys[0].problem


hashes = st.integers(0, 2**32 - 1)


@settings(max_examples=25, derandomize=True, deadline=None)
@given(
    st.dictionaries(
        st.builds(host.CachedTestKey, *[st.text()] * 3, *[hashes] * 3), hashes, max_size=4
    )
)
def test_a_listing_reads_back_what_it_wrote(tmp_path_factory, entries):
    path = tmp_path_factory.mktemp("listing") / "results.txt"
    listing = host.CachedTestResultListing(path)
    for key, value in entries.items():
        assert listing.find(key) == (False, host.CachedTestResult())
        listing.append(key, host.CachedTestResult(value))
        listing.append(key, host.CachedTestResult(value ^ 1))
    assert listing.write(path) and list(path.parent.iterdir()) == [path]
    again = host.CachedTestResultListing(str(path))
    assert all(again.find(key) == (True, host.CachedTestResult(d)) for key, d in entries.items())


def test_a_listing_keeps_a_zero_hash_and_refuses_other_files(tmp_path):
    path = tmp_path / "results.txt"
    listing = host.CachedTestResultListing(path)
    listing.append(host.CachedTestKey(), host.CachedTestResult(0))
    assert listing.write(path) and not listing.write(tmp_path / "missing" / "results.txt")
    assert host.CachedTestResultListing(path).find(host.CachedTestKey())[0]
    text = path.read_text()
    for damaged, message in ((text[:-4], "line 2"), (text.replace("1", "2"), "version 1")):
        path.write_text(damaged)
        with pytest.raises(ValueError, match=message):
            host.CachedTestResultListing(path)
