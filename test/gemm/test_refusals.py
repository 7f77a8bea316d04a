"""What a plan says when it cannot do a problem, or when it could be faster."""

import pickle
import re

import pytest
import torch
from hypothesis import assume, given, strategies as st

import fewbits as fb
import strategies
from fewbits.conv import Conv, Conv2dProblemSize, Operator, SplitKMode, StrideSupport
from fewbits.gemm import Gemm, GemmCoord, Mode
from gemm.products import assert_exact, exact, wide

BF16, F32, ROW = torch.bfloat16, torch.float32, "int8:row"
LARGE = (8192, 4096, 4096)
NAMES = {
    **{name: getattr(fb, name) for name in ("OpClass", "dtype", "layout")},
    **{"GemmCoord": GemmCoord, "Mode": Mode, "StrideSupport": StrideSupport, "torch": torch},
}
PAIRS = [
    *[(kind, kind) for kind in (F32, BF16, ROW, torch.int8, torch.float64, "nvfp4")],
    ("e4m3:128", "e4m3:128x128"),
    (BF16, "int4:128"),
    (BF16, "fixed12.7"),
]
CHOICES = {
    "op_class": [fb.OpClass.TensorOp, fb.OpClass.WmmaTensorOp, fb.OpClass.Simt],
    "tile": [(128, 128, 32), (128, 256, 128), (16, 64, 64), (256, 256, 64), (24, 24, 24)],
    "stages": [1, 2, 3, 4, 9, 40],
    "cluster": [(1, 1), (2, 1), (3, 1), (2, 2), (4, 4)],
    "split_k": [1, 2, 8, 100],
    "arch": [80, 89, 100, 121],
    "batch_invariant": [True],
    "accumulator": [fb.dtype.f32, fb.dtype.s32, torch.float64, fb.Accumulator("e5m10")],
}


def some_of(**choices):
    return st.fixed_dictionaries(
        {}, optional={name: st.sampled_from(values) for name, values in choices.items()}
    )


def check_advice(kind, keywords, *arguments, **call):
    try:
        plan = kind(**keywords)
    except ValueError:
        assume(False)
    if verdict := plan.can_implement(*arguments, **call):
        return
    cause, _, advice = verdict.reason.rpartition("; ")
    assert advice.endswith(" works") and "works" not in cause, verdict.reason
    changes = eval(f"dict({advice.removesuffix(' works')})", NAMES)
    assert kind(**keywords | changes).can_implement(*arguments, **call), verdict.reason
    assert changes.keys() <= keywords.keys()
    assert "tile" in keywords or "tile" not in verdict.reason


@given(
    st.sampled_from(PAIRS),
    some_of(**CHOICES, mode=[Mode.GemmSplitKParallel], layout_a=[fb.ColumnMajorInterleaved32]),
    st.sampled_from([LARGE, (1, 64, 64), (200, 333, 2**18)]),
)
@strategies.examples(150)
def test_every_suggestion_for_a_size_is_accepted(pair, choices, size):
    check_advice(Gemm, {"a": pair[0], "b": pair[1], **choices}, size)


@given(
    st.sampled_from(PAIRS[:3]),
    st.sampled_from(PAIRS[:3]),
    some_of(**CHOICES, mode=[Mode.Gemm], layout_a=[fb.ColumnMajor], layout_b=[fb.RowMajor]),
)
@strategies.examples(80)
def test_every_suggestion_for_tensors_is_accepted(planned, passed, choices):
    a, b = exact(passed[0], (2, 24, 64), "cpu"), exact(passed[1], (16, 64), "cpu").t()
    check_advice(Gemm, {"a": planned[0], "b": planned[1], "d": F32, **choices}, a, b)


@given(
    st.sampled_from(PAIRS[:4]),
    some_of(
        **CHOICES,
        operator=list(Operator),
        stride_support=[StrideSupport.unity],
        split_k_mode=[SplitKMode.Parallel],
    ),
)
@strategies.examples(60)
def test_every_suggestion_for_a_convolution_is_accepted(pair, choices):
    problem = Conv2dProblemSize((8, 14, 14, 64), (64, 3, 3, 64), (1, 1), (2, 2))
    check_advice(Conv, {"a": pair[0], "b": pair[1], **choices}, problem)


def test_a_refusal_names_only_what_was_given():
    reason = Gemm(BF16, BF16, stages=1).can_implement(LARGE).reason
    assert re.fullmatch(r"Gemm: the wgmma kernel cannot take stages=1: .*; stages=4 works", reason)
    plan = Gemm(
        torch.int32, torch.int32, op_class=fb.OpClass.TensorOp, tile=(64, 64, 32), split_k=2
    )
    assert plan.can_implement(LARGE).reason.endswith("; op_class=OpClass.Simt works")


def test_no_keyword_is_suggested_where_none_would_do():
    a, b = torch.ones(4, 4), torch.ones(5, 4)
    assert "works" not in Gemm(F32, F32, layout_a=fb.ColumnMajor).can_implement(a, b).reason


@pytest.mark.parametrize(("kind", "arch"), [("nvfp4", 100), ("mxfp8", 120), (fb.dtype.cf32, 80)])
def test_our_own_gaps_are_not_blamed_on_the_hardware(kind, arch):
    notes = Gemm(kind, kind, arch=arch).kernel(LARGE).notes
    reasons = [note for note in notes if note.startswith("no faster") and "wgmma" not in note]
    assert reasons and all("fewbits" in reason for reason in reasons), reasons


@pytest.mark.parametrize(
    ("kind", "accumulator"),
    [
        (BF16, fb.dtype.f32),
        ("e4m3:row", torch.float32),
        ("int8", fb.dtype.s32),
        (ROW, fb.dtype.f32),
        (torch.int8, torch.int32),
        (torch.float64, fb.dtype.f64),
    ],
    ids=str,
)
def test_the_kernels_own_accumulator_changes_nothing(kind, accumulator, device):
    plan = pickle.loads(pickle.dumps(Gemm(kind, kind, accumulator=accumulator, split_k=2)))
    assert plan.kernel(LARGE) == Gemm(kind, kind, split_k=2).kernel(LARGE)
    assert "accumulator=dtype." in repr(plan)
    a, b = exact(kind, (5, 32), device), exact(kind, (8, 32), device, 1).t()
    assert_exact(plan(a, b), wide(a) @ wide(b))
    assert Conv(kind, kind, accumulator=accumulator).kernel() == Conv(kind, kind).kernel()


@pytest.mark.parametrize("accumulator", [fb.dtype.f32, torch.float32], ids=str)
def test_functions_take_a_float32_accumulator(accumulator):
    x = exact(BF16, (4, 32), "cpu")
    linear = torch.compile(fb.linear, backend="eager", fullgraph=True)
    assert_exact(linear(x, x, accumulator=accumulator), wide(x) @ wide(x).t())
    assert_exact(fb.matmul(x, x.t(), accumulator=accumulator), wide(x) @ wide(x).t())
    assert fb.explain(fb.linear, x, x, accumulator=accumulator) == fb.explain(fb.linear, x, x)


def test_an_accumulator_that_no_kernel_has_is_refused():
    with pytest.raises(ValueError, match=r"dtype\.f16, and no kernel sums in that.*Accumulator"):
        Gemm(BF16, BF16, accumulator=fb.dtype.f16)
    x = torch.ones(2, 2, 2)
    for plan in (
        Gemm(F32, F32, accumulator=torch.float64),
        Conv(F32, F32, accumulator=torch.int32),
    ):
        with pytest.raises(ValueError, match=r"summed in f32; accumulator=dtype\.f32 works"):
            plan(x, x)
