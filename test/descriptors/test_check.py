"""fewbits.test.gemm.check and fewbits selftest: they pass right kernels and catch wrong ones."""

import itertools
import pickle
import re
import warnings

import pytest
import torch

import fewbits as fb
from fewbits import _cli
from fewbits.gemm import Gemm, Mode
from fewbits.test import _selftest
from fewbits.test.conv._calls import ConvCases
from fewbits.test.conv._cases import awkward_cases
from fewbits.test.gemm import check
from fewbits.test.gemm._subject import Subject

MATRIX_LAYOUTS = list(fb.layout)[:8]
RAGGED = [(35, 67, 70)]


@pytest.mark.parametrize(
    "index", range(int(fb.dtype.invalid)), ids=lambda index: fb.dtype(index).name
)
def test_every_type_as_operand_and_result(device, index):
    element = fb.dtype(index)
    a, b, d = (MATRIX_LAYOUTS[index * step % 8] for step in (1, 3, 5))
    plan = Gemm(
        element,
        element,
        element,
        layout_a=a,
        layout_b=b,
        layout_d=d,
        transform_b=fb.complex_transform.conj,
    )
    assert check(plan, device, sizes=RAGGED) == 2


@pytest.mark.parametrize("element", [fb.dtype.s8, fb.dtype.cu2], ids=str)
def test_every_pair_of_layouts(element):
    for index, (a, b) in enumerate(itertools.product(MATRIX_LAYOUTS, repeat=2)):
        plan = Gemm(element, element, layout_a=a, layout_b=b, layout_d=MATRIX_LAYOUTS[index % 7])
        assert check(plan, "cpu", sizes=RAGGED) == 2


@pytest.mark.parametrize(
    ("plan", "problems"),
    [
        (Gemm(torch.int8, torch.uint8), 13),
        (Gemm(fb.dtype.cs32, fb.dtype.s16, transform_a=fb.complex_transform.conj), 11),
        (Gemm(torch.bfloat16, "int4:32:zp", activation="silu", mode=Mode.Batched), 12),
        (Gemm("e4m3:128", "e4m3:128x128", "nvfp4", mode=Mode.Array), 11),
        (Gemm("int8:row", "int8:row", torch.float8_e5m2, tile=(64, 64, 128), split_k=2), 12),
    ],
    ids=repr,
)
def test_the_usual_sizes(plan, problems):
    assert check(plan, "cpu") >= problems


def test_an_unsigned_64_bit_result_stops_at_zero_and_keeps_its_top_bit(device):
    a = torch.tensor([[2**32 - 1]], dtype=torch.uint32, device=device)
    plan = Gemm(torch.uint32, torch.uint32, torch.uint64)
    assert plan(a, a).item() == (2**32 - 1) ** 2
    one = torch.tensor([[1]], dtype=torch.uint32, device=device)
    assert plan(a, one, alpha=-1).item() == 0


def test_a_float64_sum_is_rounded_once(device):
    # In float32 each of these would be a tie.
    a = torch.tensor(
        [[1 + 2**-11 + 2**-40], [-1 - 3 * 2**-11 + 2**-40]], dtype=torch.float64, device=device
    )
    d = Gemm(torch.float64, torch.float64, torch.float16)(a, a.new_ones(1, 1))
    assert d.flatten().tolist() == [1 + 2**-10, -1 - 2**-10]


def spoilt(spoil, *arguments, **keywords):
    """A plan whose calls go through `spoil`, which is given the right one."""

    class Spoilt(Gemm):
        def __call__(self, a, b, **rest):
            return spoil(super().__call__, a, b, **rest)

    return Spoilt(*arguments, **keywords)


def last_element_off_by(change):
    def spoil(run, a, b, **rest):
        d = run(a, b, **rest)
        d.view(-1)[-1:] = change(d.view(-1)[-1:])
        return d

    return spoil


def drop_the_last_of_a_long_k(run, a, b, **rest):
    return run(a[..., :-1], b[..., :-1, :], **rest) if a.shape[-1] > 2000 else run(a, b, **rest)


def round_a_to(element):
    return lambda run, a, b, **rest: run(a.to(element).to(a.dtype), b, **rest)


def without(name):
    return lambda run, a, b, **rest: run(a, b, **rest | {name: None})


def roll_b_scales(run, a, b, **rest):
    b = b.clone()
    b._scales.view(b.scale.dtype).copy_(b._scales.roll(b.scale.itemsize).view(b.scale.dtype))
    return run(a, b, **rest)


def unsteady():
    turns = itertools.count()
    return last_element_off_by(lambda x: x.nextafter(x * 2) if next(turns) % 2 else x)


@pytest.mark.parametrize(
    ("plan", "message"),
    [
        (spoilt(last_element_off_by(lambda x: x + 1), torch.int32, torch.int32), "1 of 1 elements"),
        (spoilt(last_element_off_by(lambda x: x * 1.01), torch.bfloat16, torch.bfloat16), "1 of"),
        (spoilt(last_element_off_by(lambda x: x * torch.nan), "nf4", "nf4"), "is nan"),
        (spoilt(drop_the_last_of_a_long_k, torch.float16, torch.float16), r"\(5, 48, 2128\)"),
        (spoilt(drop_the_last_of_a_long_k, torch.int8, torch.int8, torch.int8), "2128"),
        (spoilt(drop_the_last_of_a_long_k, torch.float16, torch.float16, "e4m3:row"), "2128"),
        (spoilt(round_a_to(torch.float16), torch.float32, torch.float32), "are wrong"),
        (spoilt(round_a_to(torch.float32), torch.float64, torch.float64), "are wrong"),
        (spoilt(without("bias"), "int8", "int8", "uint4:zp"), "a bias"),
        (spoilt(without("c"), fb.dtype.cs4, fb.dtype.cs4), "a bias"),
        (spoilt(roll_b_scales, torch.bfloat16, "mxfp4"), "are wrong"),
        (spoilt(roll_b_scales, "e4m3:128", "e4m3:128x128"), "are wrong"),
        (spoilt(lambda run, a, b, **rest: run(a, b, **rest)[:1], "int8", "int8"), "the shape is"),
        (spoilt(unsteady(), torch.float32, torch.float32), "the second time"),
    ],
)
def test_a_wrong_kernel_is_caught(plan, message):
    with pytest.raises(AssertionError, match=message):
        check(plan, "cpu")


def failure_of(run, *arguments, **keywords):
    with pytest.raises(fb.test.Failure) as caught:
        run(*arguments, **keywords)
    return caught.value


def rerun_keywords(failure):
    """Returns the keywords that the message tells a user to add."""
    return eval(f"dict({re.search(r'add (.*) to the check', str(failure))[1]})")


def test_a_plans_failure_is_shrunk_and_runs_again_alone(device):
    plan = spoilt(drop_the_last_of_a_long_k, torch.int8, torch.int8)
    failure = failure_of(check, plan, device, seed=5)
    assert failure.case == fb.test.gemm.Case(1, 1, 2001)
    a, b = failure.operands["a"], failure.operands["b"]
    assert a.device == failure.device and a.device.type == device
    assert failure.kernel == str(plan.kernel(a, b)).splitlines()[0]
    found, expected = ((a[:, :k].cpu().long() @ b[:k].cpu().long()).item() for k in (2000, 2001))
    for part in (f"on {a.device}", failure.kernel, f"is {found} where {expected}", "(1, 1, 2001)"):
        assert part in str(failure)
    again = failure_of(check, plan, device, **rerun_keywords(failure))
    assert str(again).splitlines()[0] == str(failure).splitlines()[0]


def test_only_a_kernel_that_says_so_may_round_its_weights(gpu):
    types, sizes = (torch.bfloat16, "int4:128", torch.bfloat16), [fb.test.gemm.Case(33, 16, 272)]
    assert "rounded" in str(Gemm(*types).kernel((33, 16, 272)))
    assert check(Gemm(*types), gpu, sizes=sizes) == 1

    def rounds(run, a, b, **rest):
        return (a.float() @ b.dequantize(a.dtype).float()).to(a.dtype)

    with pytest.raises(fb.test.Failure, match="elements are wrong"):
        check(spoilt(rounds, *types, batch_invariant=True), gpu, sizes=sizes)


@pytest.mark.parametrize("scheme", ["q4_1", "q6_k"])
def test_a_kernel_that_rounds_scales_and_values_is_right_on_short_sums(scheme, gpu):
    plan = Gemm(torch.bfloat16, scheme, torch.bfloat16)
    assert check(plan, gpu, sizes=[fb.test.gemm.Case(33, 32, 512, form="sparse")]) == 1


def test_shrinking_keeps_the_feature_that_a_fault_needs():
    failure = failure_of(check, spoilt(without("bias"), "int8", "int8"), "cpu")
    assert failure.case[:2] == (1, 1) and failure.case.epilogue and "bias" in failure.operands


def test_a_convolutions_failure_is_shrunk_and_runs_again_alone():
    class DropsLateChannels(fb.conv.Conv):
        def __call__(self, a, b, **rest):
            b = b.clone()
            b[:, 40:, 1:] = 0
            return super().__call__(a, b, **rest)

    plan = DropsLateChannels(torch.int8, torch.int8)
    failure = failure_of(fb.test.conv.check, plan, "cpu")
    assert failure.case.weight == (1, 41, 2, 1) and failure.case.input[:2] == (1, 41)
    assert failure.operands["a"].numel() <= 3 * 41 and "kernel on the CPU" in str(failure)
    again = failure_of(fb.test.conv.check, plan, "cpu", **rerun_keywords(failure))
    assert str(again).splitlines()[0] == str(failure).splitlines()[0]


def test_the_report_is_a_count_that_names_the_device_and_the_kernels(device):
    plan = Gemm("int8:row", "int8:row")
    report = check(plan, device, sizes=[(64, 64, 64), (0, 16, 16)])
    assert report == 4 and isinstance(report, int) and f"{report} {report!s} {report:d}" == "4 4 4"
    q = fb.quantize(torch.ones(64, 64, device=device), "int8:row")
    assert report.device == q.device and not report.notes
    assert str(plan.kernel(q, q.t())).splitlines()[0] in report.kernels
    assert all(("on the CPU" in kernel) == (device == "cpu") for kernel in report.kernels)
    assert f"4 problems are right on {q.device}, by:\n- {report.kernels[0]}" in repr(report)
    assert repr(pickle.loads(pickle.dumps(report))) == repr(report)


@pytest.mark.parametrize(
    ("run", "kind", "keywords"),
    [
        (check, Gemm, {"sizes": RAGGED}),
        (fb.test.conv.check, fb.conv.Conv, {"problems": [fb.test.conv.Case((1, 8, 9), (4, 8, 3))]}),
    ],
    ids=["gemm", "conv"],
)
def test_a_run_on_the_cpu_says_that_the_tile_was_not_checked(run, kind, keywords, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    tiled = kind(torch.int8, torch.int8, tile=(128, 128, 128), stages=3)
    with pytest.warns(UserWarning, match="no GPU.* did not check the plan's tile, stages") as seen:
        run(tiled, **keywords)
    assert seen[0].filename == __file__
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert "did not check the plan's tile, stages" in repr(run(tiled, "cpu", **keywords))
        assert not run(kind(torch.int8, torch.int8), **keywords).notes
    with pytest.raises(ValueError, match="device is cuda, but there is no GPU"):
        run(tiled, "cuda")


def test_every_type_can_be_sparse():
    case = fb.test.gemm.Case(3, 5, 70, form="sparse")
    for element in map(fb.dtype, range(int(fb.dtype.invalid))):
        assert check(Gemm(element, element, element), "cpu", sizes=[case]) == 1


@pytest.mark.parametrize("operator", list(fb.conv.Operator), ids=lambda each: each.name)
def test_a_convolutions_long_sum_shows_one_lost_product(operator):
    class LosesOne(fb.conv.Conv):
        def __call__(self, a, b, **rest):
            b = b.clone()
            b.select(int(operator is fb.conv.Operator.fprop), -1)[:, 1, 1] = 0
            return super().__call__(a, b, **rest)

    right, wrong = (x(*[torch.bfloat16] * 3, operator=operator) for x in (fb.conv.Conv, LosesOne))
    (case,) = (each for each in awkward_cases(right) if each.sparse)
    # This is more than a kernel that rounds both its quantized operands is allowed.
    trials = [
        ConvCases().run(Subject(plan, tolerance=2**-5), case, torch.device("cpu"), 0)
        for plan in (right, wrong)
    ]
    assert [each.fault and each.fault.kind for each in trials] == [None, "values"]


def test_refused_problems_are_counted_and_replaced():
    types = (torch.bfloat16, "int4:128", torch.bfloat16)
    report = check(Gemm(*types, **Gemm(*types, arch=90).kernel((1, 4096, 4096)).choices), "cpu")
    counts = re.search(r"refused (\d+) of the (\d+) usual problems, and (\d+)", repr(report))
    refused, listed, others = map(int, counts.groups())
    assert report == listed - refused + others >= 10 and "a has many rows" in repr(report)


def test_a_check_that_would_run_nothing_is_refused():
    with pytest.raises(ValueError, match=r"the plan refuses .* tensor cores"):
        check(Gemm(fb.dtype.cf64, fb.dtype.cf64, op_class=fb.OpClass.TensorOp), "cpu")
    with pytest.raises(ValueError, match="sizes is empty"):
        check(Gemm("int8", "int8"), "cpu", sizes=[])
    with pytest.raises(TypeError, match=r"must be a fewbits\.gemm\.Gemm"):
        check("int8")


def test_selftest_passes(device, capsys):
    assert _cli.main(["selftest", "--device", device]) == 0
    assert capsys.readouterr().out.endswith("all 15 tests passed\n")


def test_selftest_reports_each_failure_and_goes_on(monkeypatch, capsys):
    monkeypatch.setattr(_selftest, "fake_quantize", lambda x, *_, **__: x)
    assert _cli.main(["selftest", "--device", "cpu"]) == 1
    printed = capsys.readouterr().out
    assert printed.endswith("3 of 15 tests FAILED\n") and "elements are wrong" in printed
