"""test.gemm.check and test.conv.check, on plans that have an epilogue."""

import pytest
import torch
import torch.nn.functional as F

import fewbits as fb

SIZES = [(33, 48, 80)]
PROBLEMS = [fb.conv.Conv2dProblemSize((2, 6, 5, 16), (16, 3, 3, 16))]
FUNCTIONS = {
    "gelu": lambda y, residual, column: residual - column * F.gelu(y),
    "pole": lambda y, x: (x / y, y.log(), y.exp(), y.abs() ** x),
    "steps": lambda y, x, scale: fb.fake_quantize(y.tanh(), "int4", scale=scale / 8) + (y > x),
    "mask": lambda y, keep, other: torch.where(keep, y.round(), y.masked_fill(~other, 2).sin()),
    "builtin": F.silu,
}


@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.parametrize(
    "kinds", [("e4m3:row", "e4m3:row", "mxfp8"), (torch.int8, torch.int8, torch.float32)], ids=str
)
def test_right_plans_pass(name, kinds, device):
    gemm, conv = (x(*kinds, epilogue=FUNCTIONS[name]) for x in (fb.gemm.Gemm, fb.conv.Conv))
    assert fb.test.gemm.check(gemm, device, sizes=SIZES) == 2
    assert fb.test.conv.check(conv, device, problems=PROBLEMS) == 2


@pytest.mark.slow
@pytest.mark.parametrize("b", ["int4:128", torch.bfloat16], ids=str)
def test_awkward_sizes(b, device):
    plan = fb.gemm.Gemm(torch.bfloat16, b, epilogue=fb.Expression(FUNCTIONS["gelu"]))
    assert fb.test.gemm.check(plan, device) >= 11


@pytest.mark.parametrize(
    "wrong",
    [
        lambda y, residual, column: residual - column * F.gelu(y, approximate="tanh"),
        lambda y, residual, column: column - residual * F.gelu(y),
    ],
)
@pytest.mark.parametrize("kind", [fb.gemm.Gemm, fb.conv.Conv])
def test_another_function_fails(wrong, kind, monkeypatch):
    plan, other = (kind("int8:row", "int8:row", torch.float32, epilogue=x)
                   for x in (FUNCTIONS["gelu"], wrong))  # fmt: skip
    call = kind.__call__
    monkeypatch.setattr(kind, "__call__", lambda _, **keywords: call(other, **keywords))
    with pytest.raises(AssertionError, match="elements are wrong"):
        if kind is fb.gemm.Gemm:
            fb.test.gemm.check(plan, "cpu", sizes=SIZES)
        else:
            fb.test.conv.check(plan, "cpu", problems=PROBLEMS)
