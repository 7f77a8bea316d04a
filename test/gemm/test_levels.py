"""Products of operands that have levels, biases or a rotation."""

import pytest
import torch
import torch.nn.functional as F

import fewbits as fb
import strategies
from fewbits.gemm import Gemm
from gemm.products import assert_exact, assert_product, generator, random, wide

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32
WEIGHTS = [*strategies.NAMED_WITH_LEVELS, *strategies.UNNAMED_WITH_LEVELS]


def exact_weight(scheme, shape, device):
    """Small codes under levels that are small powers of two, so that every sum is exact."""
    rng, model = generator(*shape), fb.quantize(torch.ones(shape), scheme)
    values = torch.randint(-2, 3, shape, generator=rng).float()
    codes = fb.quantize(values, model.scheme.element, scale=1).codes()

    def levels(chain):
        return tuple(2.0 ** torch.randint(0, 2, x.shape, generator=rng) for x in chain) or None

    scales = levels(model.scales)
    if str(model.scheme).startswith("mx"):
        scales = (1 / scales[0], scales[1])
    return fb.from_codes(codes, scheme, scale=scales, bias=levels(model.biases)).to(device)


@pytest.mark.parametrize("scheme", WEIGHTS)
def test_weights(scheme, backend):
    sizes = [(1, 40, 512), (3, 17, 1024), (40, 48, 768), (2, 5, 75)]
    assert fb.test.gemm.check(Gemm(F32, scheme), backend, sizes=sizes) == 11


@pytest.mark.parametrize(
    "types",
    [
        (BF16, "q4_k", BF16),
        ("hif4", "hif4", F32),
        ("q4_1", "mx6", F16),
        ("int8:row", "q6_k", F32),
        (F32, F32, "hif4"),
        (BF16, "int4:32:had32", BF16),
        ("int8:row:had64", "int8:row:had64", F32),
        ("e4m3:row:had16", "hif4:had64", "int8:row:had8"),
    ],
    ids=str,
)
def test_awkward_sizes(types, device):
    assert fb.test.gemm.check(Gemm(*types), device) >= 11


@pytest.mark.parametrize(
    ("scheme", "choices"),
    [
        ("q4_k", {}),
        ("hif4", {"arch": 80}),
        *(
            pytest.param(scheme, choices, marks=pytest.mark.slow)
            for scheme in ("hif4", "mx6", "q4_0", "q5_1", "q2_k", "q3_k", "q6_k", "iq4_xs")
            for choices in ({}, {"arch": 80, "split_k": 2})
        ),
    ],
    ids=str,
)
def test_the_gpu_decodes_levels_in_registers(scheme, choices, gpu):
    if gpu == "cuda" and not choices and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("the form is Hopper's")
    a = torch.randint(-2, 3, (5, 1024), generator=generator(0)).to(gpu, F16)
    w, plan = exact_weight(scheme, (72, 1024), gpu), Gemm(F16, scheme, F16, **choices)
    a = a / 64
    assert "decoding" in fb.explain(plan, a, w.t()).splitlines()[0]
    assert_exact(plan(a, w.t()), a.double() @ wide(w).t())


@pytest.mark.parametrize(("scheme", "rows"), [("q4_k", 3), ("hif4", 300), ("mx9", 3)])
def test_the_gpu_keeps_float32_results_exact(scheme, rows, gpu):
    a = torch.randint(-2, 3, (rows, 256), generator=generator(0)).to(gpu, BF16)
    w = exact_weight(scheme, (24, 256), gpu)
    assert_exact(fb.linear(a, w, out_dtype=F32), a.double() @ wide(w).t())


def test_equal_rotations_cancel(device):
    x, w = (random("int8:row:had64", shape, device) for shape in ((5, 128), (7, 128)))
    plain = [fb.from_codes(q.codes(), "int8:row", scale=q.scale) for q in (x, w)]
    assert torch.equal(fb.linear(x, w), fb.linear(*plain))
    assert "input is rotated as weight is" in fb.explain(fb.linear, x.dequantize(), w)


def test_a_gpu_may_round_a_weight_that_is_rotated_across_the_sum(cuda):
    g, w = random(BF16, (40, 64), cuda), random("int4:32:had32", (64, 256), cuda)
    assert "rounded to bfloat16" in fb.explain(fb.matmul, g, w)
    assert_product(g @ w, g, w.dequantize(BF16), sum_error=64 * 2.0**-24)
    assert "rounded" not in fb.explain(fb.matmul, g, w, batch_invariant=True)


@pytest.mark.parametrize("scheme", ["hif4", "q4_k", "int4:32:had32", "int8:row:had16:along0"])
def test_gradients_and_compiled_calls(scheme, device):
    x, w = random(F32, (3, 256), device).requires_grad_(), random(scheme, (16, 256), device)
    expected = F.linear(x, w.dequantize())
    for function in (fb.linear, torch.compile(fb.linear, backend="aot_eager", fullgraph=True)):
        y = function(x, w)
        torch.testing.assert_close(y, expected, rtol=1e-4, atol=1e-4)
        (found,), (wanted,) = (
            torch.autograd.grad(z.sum(), x, retain_graph=True) for z in (y, expected)
        )
        torch.testing.assert_close(found, wanted, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("scheme", ["hif4", "q4_k", "int4:32:had32"])
def test_quantizing_the_input_and_the_result(scheme, device):
    x, w = random(F32, (5, 256), device), random(scheme, (64, 256), device)
    expected = fb.quantize(fb.linear(fb.quantize(x, scheme), w), scheme)
    found = fb.linear(x, w, in_scheme=scheme, out_scheme=scheme)
    assert torch.equal(found.dequantize(), expected.dequantize())


@pytest.mark.parametrize("scheme", ["hif4", "q4_1", "int4:32:had32"])
@pytest.mark.parametrize("groups", [1, 2])
def test_convolutions(scheme, groups, device):
    x = random(F32, (2, 64 * groups, 6, 5), device)
    w = random(f"{scheme}:along1", (8, 64, 3, 3), device)
    expected = F.conv2d(x.double(), wide(w), padding=1, groups=groups)
    found = fb.conv2d(x, w, padding=1, groups=groups)
    torch.testing.assert_close(found.double(), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("scheme", "k"),
    [
        ("hif4", 320),
        ("q4_k", 768),
        *(
            pytest.param(*each, marks=pytest.mark.slow)
            for each in [("q4_k", 1024), ("iq4_xs", 256), ("mx9", 336), ("q4_1", 96)]
        ),
    ],
)
def test_the_gemv_takes_levels_whose_rows_have_any_alignment(scheme, k, gpu):
    a = torch.randint(-2, 3, (2, k), generator=generator(0)).to(gpu, BF16)
    w = exact_weight(scheme, (21, k), gpu)
    assert fb.explain(fb.linear, a, w).startswith("decoding gemv")
    assert_exact(fb.linear(a, w), a.double() @ wide(w).t())
