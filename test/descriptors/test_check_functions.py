"""fewbits.test.gemm.check on functions: it passes right ones, and catches and shrinks faults."""

import itertools
import pickle
import re

import pytest
import torch
import torch.nn.functional as F

import fewbits as fb
from fewbits.test import Failure
from fewbits.test.gemm import Case, check
from test_programs import ROOT, code_of

E4M3, F16, BF16, F32 = torch.float8_e4m3fn, torch.float16, torch.bfloat16, torch.float32


def failure_of(function, device="cpu", **keywords):
    with pytest.raises(Failure) as caught:
        check(function, device, **keywords)
    return caught.value


@pytest.mark.parametrize("kind", [None, F16, BF16, F32, torch.float64, torch.complex64], ids=str)
def test_torch_is_right(kind, device):
    report = check(torch.matmul, device, a=kind, batched=True, deterministic=True)
    assert report == 22 and report.device.type == device and report.kernels[0].startswith("matmul")


@pytest.mark.parametrize("kind", [torch.int8, torch.int64, E4M3], ids=str)
def test_torch_is_right_where_its_result_overflows(kind):
    assert check(torch.matmul, "cpu", a=kind) == 21


def test_torchs_8_bit_products_are_right(cuda):
    one = torch.ones((), device=cuda)
    limits = {"multiple_of": 32, "layout_a": fb.RowMajor, "layout_b": fb.ColumnMajor}
    assert check(torch._int_mm, cuda, a=torch.int8, d=torch.int32, **limits) > 5
    for is_fast in (False, True):

        def scaled(a, b, is_fast=is_fast):
            return torch._scaled_mm(a, b, one, one, out_dtype=BF16, use_fast_accum=is_fast)

        assert check(scaled, cuda, a=E4M3, **limits) > 5


@pytest.mark.parametrize(
    ("a", "b"), [(None, None), (E4M3, E4M3), (BF16, "int4:128"), ("int8:row", "int8:row")], ids=str
)
def test_fewbits_is_right_and_its_kernels_are_named(a, b, device):
    report = check(fb.matmul, device, a=a, b=b)
    assert report == 21
    assert all(("kernel on the CPU" in each) == (device == "cpu") for each in report.kernels)


def test_the_operands_are_what_the_keywords_say(device):
    seen = []

    def spy(a, b):
        seen.append((a, b))
        return (a.float() @ b.dequantize().float()).half()

    layouts = {"layout_a": fb.ColumnMajor, "layout_b": fb.RowMajor}
    check(spy, device, a=E4M3, b="int8:row", d=F16, multiple_of=(2, 8, 48), **layouts)
    for a, b in seen:
        assert type(a) is torch.Tensor and a.dtype is E4M3 and a.t().is_contiguous()
        assert b.t().scheme == fb.scheme("int8:row") and b.dtype is F16 and b.is_contiguous()
        assert a.numel() and b.numel() and a.device.type == b.device.type == device
        assert (a.shape[0] % 2, b.shape[1] % 8, b.shape[0] % 48) == (0, 0, 0)


def drops_ragged_rows(a, b):
    d = a @ b
    if len(d) > 64:
        d[len(d) // 64 * 64 :] = 0
    return d


def drops_the_tail_of_k(a, b):
    k = max(len(b) // 32 * 32, 32)
    return a[:, :k] @ b[:k]


def never_writes_late_columns(a, b):
    d = a.new_empty(a.shape[0], b.shape[1])
    d[:, :200] = a @ b[:, :200]
    return d


def wrong_for_an_empty_sum(a, b):
    return a @ b + (len(b) == 0)


def ignores_the_strides_of_b(a, b):
    return a @ b.as_strided(b.shape, (b.shape[1], 1))


def assumes_packed_rows(a, b):
    return (a.as_strided(a.shape, (a.shape[1], 1)) if a.stride(1) == 1 else a) @ b


def assumes_a_unit_stride(a, b):
    return (a if 1 in a.stride() else a.as_strided(a.shape, (a.stride(0), 1))) @ b


def masks_only_b(a, b):
    """Reads one column too many of A where there is room, and counts on B's zeros."""
    if a.storage_offset() == 0:
        return a @ b
    return a.as_strided((len(a), len(b) + 1), a.stride()) @ F.pad(b, (0, 0, 0, 1))


def uses_the_first_of_a_batch(a, b):
    return a @ (b[:1] if b.dim() == 3 else b)


@pytest.mark.parametrize(
    ("function", "case"),
    [
        (drops_ragged_rows, Case(65, 1, 1)),
        (drops_the_tail_of_k, Case(1, 1, 33)),
        (never_writes_late_columns, Case(1, 201, 1)),
        (wrong_for_an_empty_sum, Case(1, 1, 0)),
        (ignores_the_strides_of_b, Case(1, 2, 2, form="b transposed")),
        (assumes_packed_rows, Case(2, 1, 1, form="sliced")),
        (assumes_a_unit_stride, Case(1, 1, 2, form="strided")),
        (masks_only_b, Case(1, 1, 1, form="sliced")),
        (uses_the_first_of_a_batch, Case(1, 1, 1, form="batched")),
    ],
    ids=lambda x: getattr(x, "__name__", ""),
)
def test_a_fault_is_caught_and_shrunk_to_its_least_case(function, case, device):
    keywords = {"batched": True} if case.form == "batched" else {}
    failure = failure_of(function, device, **keywords)
    assert failure.case == case
    assert f"on {failure.device} is wrong for (M, N, K) = {case[:3]}" in str(failure)
    assert function.__name__ in str(failure) and "tolerance" not in str(failure)
    keywords |= eval(f"dict({re.search(r'add (.*) to the check', str(failure))[1]})")
    again = failure_of(function, device, **keywords)
    assert all(torch.equal(again.operands[x], failure.operands[x]) for x in "ab")


def test_what_a_kernel_does_not_take_is_not_tried():
    assert check(drops_the_tail_of_k, "cpu", multiple_of=32) > 10
    assert check(ignores_the_strides_of_b, "cpu", contiguous=True) == 16
    assert check(ignores_the_strides_of_b, "cpu", layout_b=fb.RowMajor) == 19
    assert failure_of(drops_ragged_rows, multiple_of=(16, 8, 4)).case == Case(80, 8, 4)


def summing_in(kind, step):
    def matmul(a, b):
        d = a.new_zeros(len(a), b.shape[1], dtype=kind)
        for k in range(0, len(b), step):
            d = (d + a[:, k : k + step].float() @ b[k : k + step].float()).to(kind)
        return d.to(a.dtype)

    return matmul


def in_tf32(a, b):
    return torch.matmul(*((x.view(torch.int32) & -(2**13)).view(F32) for x in (a, b)))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("function", "kind", "tolerance"),
    [
        (summing_in(F16, 16), F16, 2**-8),
        (summing_in(F16, 128), F16, 2**-8),
        (summing_in(BF16, 16), BF16, 2**-5),
        (in_tf32, F32, 2**-9),
    ],
    ids=["float16", "float16 slices", "bfloat16", "tf32"],
)
def test_a_loose_sum_fails_until_it_is_stated(function, kind, tolerance, device):
    assert "pass a tolerance" in str(failure_of(function, device, a=kind))
    assert check(function, device, a=kind, tolerance=tolerance) == 21
    failure = failure_of(drops_the_tail_of_k, device, a=kind, tolerance=tolerance)
    assert failure.case.k < 64


def miscounting(at, times):
    """Returns a kernel that takes some steps of a long K that many times, and not once."""

    def matmul(a, b):
        counts = torch.ones(len(b))
        counts[at] = times if len(b) > 2048 else 1
        return ((a.float() * counts) @ b.dequantize().float()).to(a.dtype)

    return matmul


def swaps_two_steps_of_a(a, b):
    order = list(range(len(b)))
    if len(b) > 2048:
        order[1000:1002] = 1001, 1000
    return a[:, order] @ b


@pytest.mark.parametrize(
    ("function", "b", "tolerance"),
    [
        (miscounting(slice(-128, None), 0), "int4:128", None),
        (miscounting(slice(-1, None), 0), "uint4:32:zp", 2**-5),
        (miscounting(slice(1), 2), BF16, 2**-5),
        (swaps_two_steps_of_a, BF16, 2**-5),
    ],
    ids=["a last group", "a last step", "a first step twice", "two middle steps"],
)
def test_no_allowance_hides_a_fault_in_a_long_k(function, b, tolerance, monkeypatch):
    # Shrinking would take most of the time.
    monkeypatch.setattr("fewbits.test.gemm._search._PASSES", 0)
    failure = failure_of(function, a=BF16, b=b, tolerance=tolerance)
    assert failure.case.k > 2048 and "tolerance" not in str(failure)


def test_a_lost_stretch_of_a_given_size_is_not_put_down_to_rounding():
    drops = miscounting(slice(-32, None), 0)
    assert "tolerance" not in str(failure_of(drops, a=BF16, sizes=[Case(5, 48, 4176)]))
    failure_of(drops, a=BF16, sizes=[(5, 48, 4176)], tolerance=2**-5)


def test_a_kernel_may_round_a_scaled_zero_point():
    def in_one_fma(a, b):
        offset = (b.scale.float() * b.zero_point).repeat_interleave(128, 0)[: len(b)]
        return a @ (b.dequantize(F32) + offset - offset.to(BF16)).to(BF16)

    sizes = [Case(5, 272, 4176, form="sparse")]
    assert check(in_one_fma, "cpu", a=BF16, b="uint4:128:zp", sizes=sizes) == 1


@pytest.mark.parametrize(
    ("device", "error", "message"),
    [(F16, TypeError, "pass a=torch.float16"), ("int4:128", ValueError, "keywords a and b")],
)
def test_a_type_in_the_devices_place_is_explained(device, error, message):
    with pytest.raises(error, match=f"check: device is .*{message}"):
        check(torch.matmul, device)


def test_torchs_tf32_passes_with_the_manuals_tolerance(cuda, monkeypatch):
    monkeypatch.setattr(torch.backends.cuda.matmul, "allow_tf32", True)
    assert "pass a tolerance" in str(failure_of(torch.matmul, cuda, a=F32))
    assert check(torch.matmul, cuda, a=F32, tolerance=2**-9) == 21


def test_cublas_may_not_reduce_in_16_bits_only_while_the_function_runs():
    settings, seen = torch.backends.cuda.matmul, set()

    def state():
        return tuple(
            getattr(settings, f"allow_{x}_reduced_precision_reduction") for x in ("fp16", "bf16")
        )

    def spy(a, b):
        seen.add(state())
        raise RuntimeError

    failure_of(spy)
    assert seen == {(False, False)} and state() == (True, True)


@pytest.mark.parametrize(
    ("function", "keywords", "message"),
    [
        (lambda a, b: (a @ b).t(), {}, r"the shape is \(\d+, \d+\), not"),
        (lambda a, b: (a @ b).double(), {}, "is torch.float64, not torch.float32.* pass d="),
        (lambda a, b: a.float() @ b.float(), {"a": E4M3, "d": BF16}, "not torch.bfloat16"),
        (lambda a, b: (a.float() @ b.float()).int(), {"a": E4M3}, "not torch.float32"),
        (lambda a, b: None, {"a": torch.int8}, "it returned a NoneType, not a plain tensor"),
        (lambda a, b: (a @ b).to("meta"), {}, "the result is on meta, not on cpu"),
        (lambda a, b: a.long() @ b.long() | 1, {"a": torch.int32}, "elements are wrong"),
        (lambda a, b: a @ b.dequantize().roll(1, 1), {"a": BF16, "b": "nf4:64"}, "are wrong"),
    ],
)
def test_a_wrong_kind_of_result_is_caught(function, keywords, message):
    assert re.search(message, str(failure_of(function, **keywords)))


def test_a_changed_operand_is_caught_and_kept_as_it_was(device):
    def clears_b(a, b):
        d = a @ b
        b[8:] = 0
        return d

    failure = failure_of(clears_b, device)
    assert "it changed its operand b" in str(failure)
    assert failure.case == Case(0, 1, 9) and failure.operands["b"].all()


def test_an_exception_is_reported_with_its_case():
    def asserts(a, b):
        assert len(a) < 100, "too many rows"
        # A smaller case that fails in another way must not take the place of the first fault.
        if a.shape == (2, 656):
            raise KeyError("another fault")
        return a @ b

    failure = failure_of(asserts)
    assert failure.case == Case(100, 1, 1) and failure.operands["a"].shape == (100, 1)
    assert "it raised AssertionError: too many rows" in str(failure)
    assert "multiple_of" in str(failure) and "too many rows" in str(failure.__cause__)
    assert failure_of(asserts, sizes=[(129, 1, 656)]).case == Case(100, 1, 1)
    assert pickle.loads(pickle.dumps(failure)).case == failure.case


def test_a_sum_in_a_changing_order_fails_only_if_it_must_repeat():
    turns = itertools.count()

    def atomic(a, b):
        return a.flip(1) @ b.flip(0) if next(turns) % 2 else a @ b

    assert check(atomic, "cpu") == 21
    assert "another result the second time" in str(failure_of(atomic, deterministic=True))


def test_a_result_that_is_wrong_only_the_second_time_is_caught():
    workspaces = {}

    def never_clears_its_workspace(a, b):
        # The operand is kept, so that no other tensor gets its id.
        _, d = workspaces.setdefault(id(a), (a, a.new_zeros(len(a), b.shape[1])))
        return d.addmm_(a, b)

    assert "the second time, 1 of 1" in str(failure_of(never_clears_its_workspace))


@pytest.mark.parametrize(
    ("keywords", "error", "message"),
    [
        ({"a": fb.dtype.s4}, TypeError, "a is dtype.s4, but no torch tensor"),
        ({"b": torch.float4_e2m1fn_x2}, TypeError, "b is torch.float4"),
        ({"d": "nvfp4"}, TypeError, "d is 'nvfp4'; it must be a torch dtype"),
        ({"d": torch.int32}, TypeError, "such as torch.float32"),
        ({"multiple_of": 0}, ValueError, "multiple_of is 0"),
        ({"multiple_of": (16, 16)}, ValueError, r"multiple_of is \(16, 16\)"),
        ({"multiple_of": 2, "sizes": [(2, 2, 3)]}, ValueError, "not a positive multiple"),
        ({"contiguous": "yes"}, TypeError, "contiguous must be True or False"),
        ({"contiguous": True, "layout_b": fb.ColumnMajor}, ValueError, "layout_b is .*contiguous"),
        ({"layout_a": fb.TensorNHWC}, ValueError, "layout_a is .*must be RowMajor or"),
        ({"tolerance": "tf32"}, TypeError, "tolerance is 'tf32'"),
        ({"tolerance": float("nan")}, ValueError, "tolerance is nan"),
        ({"sizes": [Case(1, 1, 1, "scaled")]}, ValueError, r"its epilogue one of \[None\]"),
        ({"sizes": [Case(1, 1, 1, form="batched")]}, ValueError, "its form must be one of"),
        ({"sizes": []}, ValueError, "sizes is empty"),
    ],
)
def test_bad_arguments_are_refused(keywords, error, message):
    with pytest.raises(error, match=f"check: .*{message}"):
        check(torch.matmul, "cpu", **keywords)


def test_a_plan_refuses_a_functions_keywords():
    with pytest.raises(TypeError, match="tolerance describes a function"):
        check(fb.gemm.Gemm(F16, F16), tolerance=0.1)
    with pytest.raises(TypeError, match="plan is Conv"):
        check(fb.conv.Conv(F16, F16))


def test_the_code_in_the_manual_prints_what_it_shows(capsys):
    page = ROOT / "docs" / "testing.md"
    exec(code_of(page), {"__name__": "__main__"})
    shown = re.findall(r"```text\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)
    assert capsys.readouterr().out == "".join(shown)
