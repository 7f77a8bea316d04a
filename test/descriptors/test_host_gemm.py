import itertools
import math

import numpy as np
import pytest
import torch

import fewbits as fb
from fewbits.test import assert_within, fill, fill_random, to_tensor
from fewbits.test.gemm.host import gemm, gemm_saturate

MATRIX_LAYOUTS = list(fb.layout)[:8]


def matrix(element, values=0, extent=None, kind=fb.layout.RowMajor):
    extent = extent or np.shape(values)
    layout = kind.packed(extent)
    view = fb.get_tensor_ref(bytearray(layout.capacity(extent) * 16), element, layout).view(extent)
    fill(view, values)
    return view


def random_matrix(element, extent, seed, kind=fb.layout.RowMajor):
    view = matrix(element, extent=extent, kind=kind)
    fill_random(view, seed)
    return view


def dot(element, a, b, out, *, run=gemm, alpha=1, **options):
    d = matrix(out, [[0]])
    run(
        (1, 1, len(a)),
        alpha,
        matrix(element, [a]),
        matrix(element, [[x] for x in b]),
        0,
        None,
        d,
        **options,
    )
    return to_tensor(d).item()


def test_any_mix_of_layouts():
    size = fb.gemm.GemmCoord(5, 35, 67)
    for index, kinds in enumerate(itertools.product(MATRIX_LAYOUTS, repeat=2)):
        a, b = (
            random_matrix(fb.int8, size.mk(), 1, kinds[0]),
            random_matrix(fb.int8, size.kn(), 2, kinds[1]),
        )
        c = random_matrix(fb.int8, size.mn(), 3, MATRIX_LAYOUTS[index % 7])
        d = matrix(fb.int32, extent=size.mn(), kind=MATRIX_LAYOUTS[-index % 8])
        gemm(size, fb.int32(3), a.ref(), b.ref(), fb.int32(-2), c.ref(), d.ref(), fb.int32(10))
        assert torch.equal(to_tensor(d), 3 * (10 + to_tensor(a) @ to_tensor(b)) - 2 * to_tensor(c))


@pytest.mark.parametrize("element", list(fb.dtype)[:-1], ids=str)
def test_every_type(element):
    a, b = random_matrix(element, (4, 9), 1), random_matrix(element, (9, 3), 2)
    is_complex = element.name.startswith("c")
    d = matrix(fb.dtype.cf64 if is_complex else fb.float64, extent=(4, 3))
    gemm(
        (4, 3, 9),
        1,
        a,
        b,
        0,
        None,
        d,
        accumulator=fb.float64,
        transform_a=fb.complex_transform.conj,
    )
    x, y = to_tensor(a), to_tensor(b)
    if not x.is_complex():
        x, y = (
            torch.view_as_complex(each.double()) if is_complex else each.double() for each in (x, y)
        )
    assert_within(d, x.conj() @ y, 2**-48 * (x.abs() @ y.abs()))


def test_complex_integers_and_scalars_are_exact():
    a, b = matrix(fb.dtype.cs8, [[1 + 2j, 3 - 4j]]), matrix(fb.dtype.cs4, [[5 + 6j], [-7 + 1j]])
    d = matrix(fb.dtype.cs32, [[2 - 1j]])
    gemm((1, 1, 2), 2j, a, b, 1 + 1j, d, d, transform_b=fb.complex_transform.conj)
    expected = 2j * ((1 + 2j) * (5 - 6j) + (3 - 4j) * (-7 - 1j)) + (1 + 1j) * (2 - 1j)
    assert to_tensor(d).tolist() == [[[expected.real, expected.imag]]]


@pytest.mark.parametrize(
    ("accumulator", "numpy_type"), [(fb.float16, np.float16), (fb.float32, np.float32)]
)
def test_products_are_added_in_rising_k_in_the_accumulator(accumulator, numpy_type):
    a, b = random_matrix(accumulator, (6, 50), 1), random_matrix(accumulator, (50, 7), 2)
    x, y = (to_tensor(each).numpy().astype(numpy_type) for each in (a, b))
    expected = sum(np.outer(x[:, k], y[k]) for k in range(50))
    for options in ({"accumulator": accumulator}, {"initial_accum": accumulator(0)}):
        d = matrix(fb.float64, extent=(6, 7))
        gemm((6, 7, 50), 1, a, b, 0, None, d, **options)
        assert_within(d, torch.from_numpy(expected))


def test_default_accumulators():
    assert dot(fb.float16, [2048, 1], [1, 1], fb.float64) == 2049
    assert dot(fb.float32, [2**24, 1], [1, 1], fb.float64) == 2**24
    assert dot(fb.float64, [2**24, 1], [1, 1], fb.float64) == 2**24 + 1
    assert dot(fb.int32, [2**30, 1], [2**30, 1], fb.dtype.s64, alpha=3) == 3 * (2**60 + 1)
    assert dot(fb.int32, [2**30], [3], fb.dtype.s64, accumulator=fb.int32) == -(2**30)


def test_results_round_to_even_then_wrap_or_clamp():
    assert [dot(fb.int8, [x], [1], fb.int8, alpha=0.5) for x in (1, 3, 5, -3)] == [0, 2, 2, -2]
    for alpha in (3, 3.001):
        assert dot(fb.int8, [100], [1], fb.int8, alpha=alpha) == 44
        assert dot(fb.int8, [-100], [1], fb.int8, alpha=alpha, run=gemm_saturate) == -128
    assert dot(fb.float16, [300], [300], fb.float16) == math.inf
    assert dot(fb.float16, [300], [300], fb.float16, run=gemm_saturate) == 65504
    assert dot(fb.float32, [math.inf], [2], fb.float32) == math.inf


def test_c_is_not_read_where_beta_is_zero_and_operands_may_share_memory():
    square = matrix(fb.float32, [[1, 2], [3, 4]])
    gemm((2, 2, 2), 1, square, square, 0, matrix(fb.float32, math.nan, (2, 2)), square)
    assert to_tensor(square).tolist() == [[7, 10], [15, 22]]


def test_empty_sizes():
    d = matrix(fb.float32, [[1, 2]])
    nothing = fb.TensorRefF32RowMajor(torch.empty(0), fb.RowMajor(0))
    gemm((1, 2, 0), 1, nothing, nothing, 3, d, d)
    gemm((2**40, 0, 0), 1, nothing, nothing, 3, nothing, nothing)
    assert to_tensor(d).tolist() == [[3, 6]]


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"problem_size": (2, 2, 3)}, ValueError, "gemm: A: .*overlap"),
        ({"problem_size": (9, 2, 2)}, ValueError, "gemm: A: the buffer holds 64 bytes"),
        ({"problem_size": 2}, TypeError, "problem_size is 2"),
        ({"B": matrix(fb.float32, extent=(2, 3))}, ValueError, r"B has extent \(2, 3\)"),
        ({"B": [[0, 0]] * 2}, TypeError, "must be a tensor, a tensor ref or a view"),
        ({"B": torch.zeros(2, 3)}, ValueError, r"B has shape \(2, 3\), but \(2, 2\) is needed"),
        ({"C": None}, TypeError, "C is None"),
        (
            {"D": fb.TensorRefF32NHWC(torch.zeros(9), fb.TensorNHWC((1, 1, 1)))},
            ValueError,
            "D: TensorNHWC",
        ),
        ({"D": fb.TensorRefF32RowMajor(bytes(16), fb.RowMajor(2))}, ValueError, "D is read-only"),
        ({"alpha": 1j}, TypeError, "result is complex"),
        ({"alpha": "1"}, TypeError, "alpha is '1'"),
        ({"beta": 2**60}, ValueError, "beta is an integer beyond"),
        ({"accumulator": fb.int32}, TypeError, "cannot add products of f32"),
    ],
)
def test_bad_arguments_are_refused(change, error, message):
    ref = matrix(fb.float32, extent=(2, 2)).ref()
    arguments = {"problem_size": (2, 2, 2), "alpha": 1, "beta": 1} | dict.fromkeys("ABCD", ref)
    with pytest.raises(error, match=message):
        gemm(**arguments | change)
