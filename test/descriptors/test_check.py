"""fewbits.test.gemm.check and fewbits selftest: they pass right kernels and catch wrong ones."""

import itertools

import pytest
import torch

import fewbits as fb
from fewbits import _cli
from fewbits.gemm import Gemm, Mode
from fewbits.test import _selftest
from fewbits.test.gemm import check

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
