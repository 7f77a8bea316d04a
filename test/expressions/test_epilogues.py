"""Epilogues on every kind of product, against torch in float64."""

import copy
import pickle

import hypothesis
import hypothesis.strategies as st
import pytest
import torch
import torch.nn.functional as F

import fewbits as fb
from fewbits.gemm import Gemm
from gemm.products import assert_exact, exact, random, wide
from reference import assert_same_bytes

BF16, F16, F32, F64 = torch.bfloat16, torch.float16, torch.float32, torch.float64


def affine(y, row, column, whole, number):
    return (y * row + column - whole).clamp(min=number)


def inputs_for(shape, device, kind=F32):
    row, column = exact(F32, (*shape[:-1], 1), device, 2), exact(BF16, shape[-1:], device, 3)
    return row, column, exact(kind, shape, device, 4), -7.0


def widened(inputs):
    return [wide(x) if isinstance(x, torch.Tensor) else x for x in inputs]


# Each step has a function, and a bound on its slope in each argument.
def _steps():
    def one(x, *_):
        return [torch.ones_like(x)] * 2

    return [
        (torch.add, one),
        (torch.sub, one),
        (torch.mul, lambda x, y: [y.abs(), x.abs()]),
        (lambda x, y: x / (1 + y * y), lambda x, y: [1, x.abs()]),
        (torch.maximum, one),
        (lambda x, y: x.clamp(-2, 3) * 0.7, one),
        (lambda x, y: torch.where(x > 0, x, 0.25 * x), one),
        (lambda x, y: F.gelu(x), lambda x, y: [1.2, 0]),
        (lambda x, y: F.silu(x), lambda x, y: [1.2, 0]),
        (lambda x, y: 5 * torch.tanh(x / 5), one),
        (lambda x, y: torch.sigmoid(x) - y, one),
        (lambda x, y: F.softplus(x), one),
        (lambda x, y: torch.exp(-x.abs()), one),
        (lambda x, y: torch.log1p(x * x), one),
        (lambda x, y: (1 + x**2).rsqrt(), one),
        (lambda x, y: torch.erf(x) + torch.sin(y), lambda x, y: [1.2, 1]),
    ]


STEPS = _steps()
PROGRAMS = st.lists(
    st.tuples(*[st.integers(0, n) for n in (len(STEPS) - 1, 99, 99)]), min_size=1, max_size=8
)


def run_steps(program, values, errors=None):
    """With `errors`, it also bounds each value's error: what it inherits, and 16 roundings."""
    values = list(values)
    for step, *picks in program:
        (function, slopes), picks = STEPS[step], [each % len(values) for each in picks]
        x, y = (values[each] for each in picks)
        values.append(function(x, y))
        if errors is not None:
            inherited = sum(s * errors[i] for s, i in zip(slopes(x, y), picks, strict=True))
            errors.append(1.01 * inherited + 2.0**-20 * (values[-1].abs() + 1))
    return values[-1], values[len(values) // 2]


@hypothesis.settings(max_examples=25)
@hypothesis.given(
    program=PROGRAMS,
    m=st.sampled_from([1, 5, 70, 200]),
    n=st.sampled_from([8, 77, 136]),
    kind=st.sampled_from([F32, BF16, "int8:row", "e4m3:32", "uint4:16:zp", "nvfp4"]),
)
def test_random_expressions_agree_with_torch(program, m, n, kind, device):
    a, w = exact("int8:row", (m, 48), device), exact("int8:row", (n, 48), device, 1)
    inputs = [random(F32, shape, device) for shape in [(m, 1), (n,), ()]] + [
        random(kind, (m, n), device)
    ]
    found = fb.linear(a, w, epilogue=lambda y, *x: run_steps(program, [y / 16, *x]), inputs=inputs)
    values = torch.broadcast_tensors(wide(a) @ wide(w).t() / 16, *widened(inputs))
    errors = [0.0] * len(values)
    expected = run_steps(program, values, errors)
    for ours, theirs, bound in zip(
        found, expected, (errors[-1], errors[len(errors) // 2]), strict=True
    ):
        assert ((ours - theirs).abs() <= bound).all()


@pytest.mark.parametrize("kind", [F16, torch.int32, "int4:16", "e4m3:128x128", "hif4"], ids=str)
@pytest.mark.parametrize(
    "kinds", [("int8:row", "int8:row"), (F32, F32), (BF16, "int4:32")], ids=str
)
def test_inputs_of_any_shape_and_format(kinds, kind, backend):
    for lead, n in [((2,), 64), ((3, 37), 136), ((0,), 8)]:
        a, w = exact(kinds[0], (*lead, 64), backend), exact(kinds[1], (n, 64), backend, 1)
        inputs = inputs_for((*lead, n), backend, F32 if kind == "hif4" else kind)
        if kind == "hif4":
            inputs = (*inputs[:2], fb.quantize(inputs[2] * 3.5, kind), inputs[3])
        found = fb.linear(a, w, epilogue=affine, inputs=inputs, out_dtype=F32)
        assert_exact(found, affine(wide(a) @ wide(w).t(), *widened(inputs)))


def test_strided_inputs_masks_and_vectors(device):
    a, w = exact(BF16, (40, 32), device), exact(BF16, (24, 32), device, 1)
    r, mask = exact(F32, (48, 41), device).t()[1:, ::2], exact(F32, (24,), device) > 0
    function, y = lambda y, r, mask: torch.where(mask, y, r), wide(a) @ wide(w).t()
    assert_exact(fb.linear(a, w, epilogue=function, inputs=(r, mask)), function(y, r, mask))
    assert_exact(
        fb.linear(a[3], w, epilogue=function, inputs=[r[3], mask]), function(y, r, mask)[3]
    )
    assert_exact(fb.matmul(a, w[2], epilogue=torch.add, inputs=(r[:, 0],)), y[:, 2] + r[:, 0])
    assert_exact(fb.linear(a, w, epilogue=torch.mul, inputs=(torch.tensor(2),)), 2 * y)


def test_the_epilogue_follows_the_residual_the_bias_and_the_activation(device):
    a, w = exact(BF16, (20, 32), device), exact(BF16, (24, 32), device, 1)
    bias, r = exact(F32, (24,), device), exact(BF16, (20, 24), device)
    found = fb.linear(a, w, bias, residual=r, activation="relu", epilogue=lambda y: 1 - y)
    assert_exact(found, 1 - (wide(a) @ wide(w).t() + bias + r).relu())


@pytest.mark.parametrize("name", ["relu", "relu6", "gelu", "silu", "sigmoid", "tanh"])
def test_an_activation_is_an_epilogue(name, device):
    a, w = random("int8:row", (33, 64), device), random("int8:row", (40, 64), device, 1)
    function = getattr(F, name)
    assert torch.equal(fb.linear(a, w, activation=name), fb.linear(a, w, epilogue=function))


def test_a_float64_result_is_evaluated_in_float64(device):
    a, w = random(F64, (9, 16), device), random(F64, (7, 16), device, 1)
    found = fb.linear(a, w, epilogue=lambda y, s: torch.exp(y * s), inputs=(0.1,))
    torch.testing.assert_close(found, torch.exp(a @ w.t() * 0.1), rtol=1e-13, atol=0)


@pytest.mark.parametrize(
    ("scheme", "given"),
    [
        *((name, {}) for name in ("mxfp8", "mxfp4", "e4m3:128", "int4:32", "e4m3:row", "nvfp4")),
        ("nvfp4", {"global_scale": 0.01}),
        ("uint8", {"scale": 0.1, "zero_point": 7}),
    ],
    ids=str,
)
def test_each_result_has_the_bits_of_quantize(scheme, given, device):
    a, w = random("int8:row", (37, 64), device), random("int8:row", (256, 64), device, 1)
    both = fb.Expression(lambda y: (F.gelu(y), y))
    keywords = {f"out_{name}": x for name, x in given.items()}
    q, y = fb.linear(a, w, epilogue=both, out_scheme=(scheme, None), **keywords)
    floats = fb.linear(a, w, epilogue=both)
    assert_same_bytes(q, fb.quantize(floats[0], scheme, **given))
    assert torch.equal(y, floats[1])
    for found, wanted in zip(
        fb.linear(a, w, epilogue=both, out_scheme=scheme, **keywords), floats, strict=True
    ):
        assert_same_bytes(found, fb.quantize(wanted, scheme, **given))


@pytest.mark.parametrize("groups", [1, 2, 16])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_convolutions(groups, layout, device):
    x = exact(BF16, (2, 16, 9, 7), device).contiguous(memory_format=layout)
    w = exact(BF16, (16, 16 // groups, 3, 3), device, 1)
    shapes = [(16, 1, 1), (2, 1, 9, 7), (2, 16, 9, 7)]
    inputs = (*(exact(F32, shape, device, 2) for shape in shapes), -7)
    y = F.conv2d(wide(x), wide(w), padding=1, groups=groups)
    found = fb.conv2d(
        x, w, padding=1, groups=groups, epilogue=lambda *v: (affine(*v), -v[0]), inputs=inputs
    )
    assert_exact(found[0], affine(y, *widened(inputs)))
    assert_exact(found[1], -y)
    assert all(each.is_contiguous(memory_format=layout) for each in found)


def test_plans_take_groups_and_a_tensor_as_alpha(device):
    a, b = exact("int8:row", (150, 64), device), exact("int8:row", (3, 40, 64), device, 1)
    offsets, inputs = torch.tensor([5, 5, 140], device=device).int(), inputs_for((150, 40), device)
    plan, alpha = (
        Gemm("int8:row", "int8:row", F32, epilogue=affine),
        torch.tensor([0.5], device=device),
    )
    y = torch.cat([wide(a)[:5] @ wide(b)[0].t(), wide(a)[5:] @ wide(b)[2].t()])
    for factor in (0.5, -2):
        expected = affine(factor * y, *widened(inputs))
        expected[140:] = 0
        found = plan(a, b.mT, offsets=offsets, inputs=inputs, alpha=alpha.fill_(factor))
        assert_exact(found, expected)
        assert_exact(Gemm("int8:row", "int8:row")(a, b[2].t(), alpha=alpha)[5:], factor * y[5:])


def test_an_input_may_be_the_result_s_own_memory(device):
    a, b, r = (exact(F32, (70, 70), device, seed) for seed in range(3))
    expected, plan = wide(a) @ wide(b) * r, Gemm(F32, F32, epilogue=torch.mul)
    assert_exact(plan(a, b, inputs=(r,), out=r), expected)
    with pytest.raises(ValueError, match="out overlaps an input"):
        plan(a, b, inputs=(r.t(),), out=r)


def test_a_bare_function_is_never_stale_and_an_expression_is_traced_once():
    a, calls, gain = torch.ones(1, 1), [], 2.0

    def function(y):
        calls.append(y)
        return y * gain

    once, plan = fb.Expression(function), Gemm(F32, F32, epilogue=function)
    gain = 3.0
    assert [fb.linear(a, a, epilogue=once).item() for _ in range(2)] == [2, 2]
    assert len(calls) == 1
    assert fb.linear(a, a, epilogue=function).item() == plan(a, a).item() == 3


def test_expressions_and_their_plans_can_be_pickled():
    plan = Gemm(F32, F32, epilogue=lambda y, r: fb.fake_quantize(y, "int4", scale=0.5) + r)
    a, inputs = random(F32, (4, 4), "cpu"), (torch.ones(4),)
    for other in (pickle.loads(pickle.dumps(plan)), copy.deepcopy(plan)):
        assert other == plan != Gemm(F32, F32, epilogue=lambda y, r: y - r)
        assert torch.equal(other(a, a, inputs=inputs), plan(a, a, inputs=inputs))
        assert torch.equal(other.epilogue(a, a), plan.epilogue(a, a))


def test_writes_in_place_are_followed():
    def function(y, r):
        alias = y
        y.mul_(2).add_(r)
        return F.relu(alias, inplace=True) + y

    a, r = exact(F32, (5, 5), "cpu"), exact(F32, (5,), "cpu")
    assert_exact(fb.linear(a, a, epilogue=function, inputs=(r,)), function(a @ a.t(), r))


OUTSIDE = torch.ones(4)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"epilogue": lambda y: y.cumsum(-1)}, "linear: epilogue: cumsum cannot be fused"),
        ({"epilogue": lambda y: torch.lgamma(y)}, "lgamma cannot be fused"),
        ({"epilogue": lambda y: y @ y}, "matmul cannot be fused"),
        ({"epilogue": lambda y: F.dropout(y)}, "dropout cannot be fused"),
        ({"epilogue": lambda y: y[0]}, "getitem .* indexes a tensor"),
        ({"epilogue": lambda y: y.round(decimals=2)}, "round .* 'decimals'"),
        ({"epilogue": lambda y: y.int()}, "int cannot be fused"),
        ({"epilogue": lambda y: y.softmax(-1)}, "softmax works along the last axis"),
        ({"epilogue": lambda y: y - y.sum()}, "sum .* only dim=-1"),
        ({"epilogue": lambda y: y if y > 0 else -y}, "branches on a tensor's value"),
        ({"epilogue": lambda y: y * OUTSIDE}, "pass that tensor in `inputs`"),
        ({"epilogue": lambda y: 3}, "must return a tensor"),
        ({"epilogue": lambda y, r: y + r}, "with 1 tensors failed.* missing"),
        ({"epilogue": lambda y: fb.fake_quantize(y, "mxfp4")}, "would derive its scales"),
        ({"epilogue": lambda y: [y] * 9}, "the limits are 16 and 8"),
        ({"epilogue": lambda y: sum(y * i for i in range(200))}, "the limit is 256"),
        ({"epilogue": "relu"}, "epilogue is a str"),
        ({"inputs": (OUTSIDE,)}, "inputs needs an epilogue"),
        ({"epilogue": torch.add, "inputs": OUTSIDE}, "inputs is a Tensor; it must be a tuple"),
        ({"epilogue": torch.add, "inputs": (None,)}, r"inputs\[0\] is a NoneType"),
        ({"epilogue": torch.add, "inputs": (OUTSIDE[:3],)}, r"inputs\[0\] has shape \(3,\)"),
        ({"epilogue": torch.add, "inputs": (OUTSIDE * 1j,)}, r"inputs\[0\] is a complex"),
        ({"epilogue": torch.abs, "out_scheme": ("e4m3", None)}, "2 entries, for 1 results"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_refusals(keywords, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fb.linear(torch.ones(4, 4), torch.ones(4, 4), **keywords)
