"""What holds for every CPU kernel: the epilogue, the same bits each time, and explain."""

import concurrent.futures
from random import Random

import pytest
import torch

import fewbits as fb
from gemm.products import ACTIVATIONS, assert_product, exact, random

pytestmark = pytest.mark.every_isa

# The GEMV kernel, and panels of A and of B.
SIZES = [(3, 530, 64), (70, 133, 200), (133, 70, 40)]


@pytest.mark.parametrize("kind", ["int8:row:zp", "e4m3:32"])
@pytest.mark.parametrize("activation", [None, "relu", "gelu"])
@pytest.mark.parametrize(
    ("d", "given"),
    [
        *((d, {}) for d in (torch.float32, torch.bfloat16, torch.float16, torch.int8, "e4m3")),
        ("int8", {"out_scale": 0.3}),
        ("uint8:zp", {"out_scale": 0.3, "out_zero_point": 9}),
        ("int8:zpafter", {"out_scale": 2, "out_zero_point": 3}),
        ("int3", {"out_scale": 7}),
        ("int16", {"out_scale": 0.01}),
    ],
)
def test_the_vector_epilogue_has_the_general_kernels_bits(kind, activation, d, given, backends):
    tuned, general = (
        fb.gemm.Gemm(kind, kind, d, activation=activation, op_class=op_class)
        for op_class in (None, fb.OpClass.Simt)
    )
    for (m, n, k), c_kind in zip(SIZES, (torch.bfloat16, "int8:row:zp", None), strict=True):
        a, b = exact(kind, (m, k), "cpu"), exact(kind, (n, k), "cpu", 1).t()
        c = c_kind and random(c_kind, (m, n), "cpu")
        bias = None if m == 70 else random(torch.float32, (n,), "cpu")
        keywords = {"bias": bias, "alpha": 0.7, "beta": -1.5, **given}
        expected = general(a, b, c, **keywords)
        for _ in backends():
            result = tuned(a, b, c, **keywords)
            if isinstance(d, str):
                assert torch.equal(result.codes(), expected.codes())
            assert torch.equal(result.float(), expected.float())


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_a_strided_result_leaves_its_neighbours(activation, backends):
    plan = fb.gemm.Gemm("int8:row", "int8:row", torch.bfloat16, activation=activation)
    for m, n, k in SIZES:
        a, b = random("int8:row", (m, k), "cpu"), random("int8:row", (n, k), "cpu", 1).t()
        for view in (lambda x: x[1:-1, 1:-1], lambda x: x.view(x.shape[::-1]).t()[1:-1, 1:-1]):
            room, expected = (torch.full((m + 2, n + 2), 7, dtype=torch.bfloat16) for _ in range(2))
            view(expected).copy_(plan(a, b))
            for _ in backends():
                plan(a, b, out=view(room))
                assert torch.equal(room, expected)
                view(room).zero_()


KINDS = [(torch.float32, "nf4"), ("int8:32:zp", "int4:128"), ("e4m3:row", "e4m3:row")]


@pytest.mark.parametrize(("a_kind", "b_kind"), KINDS)
def test_batch_invariance_holds_across_the_choice_of_panels(a_kind, b_kind, backends):
    x, w = random(torch.float32, (300, 1100), "cpu"), random(b_kind, (90, 1100), "cpu", 1)
    inputs = [
        x[:m] if a_kind is torch.float32 else fb.quantize(x[:m], a_kind) for m in (300, 1, 4, 40)
    ]
    for _ in backends():
        whole, *parts = (fb.linear(each, w, batch_invariant=True) for each in inputs)
        assert all(torch.equal(part, whole[: len(part)]) for part in parts)


@pytest.mark.parametrize(("a_kind", "b_kind"), KINDS)
@pytest.mark.parametrize("out_scheme", [None, "e3m2"])
def test_threads_change_no_bit(a_kind, b_kind, out_scheme, set_threads):
    for m in (1, 5, 140):
        a, b = random(a_kind, (m, 1104), "cpu"), random(b_kind, (203, 1104), "cpu", 1)
        results = []
        for threads in (1, 2, 5):
            set_threads(threads)
            results.append(fb.linear(a, b, out_scheme=out_scheme).float())
        assert all(torch.equal(result, results[0]) for result in results)


def test_calls_from_several_threads_share_no_scratch(set_threads):
    set_threads(1)
    w = random("int4:32", (200, 512), "cpu")
    inputs = [random(torch.float32, (m, 512), "cpu") for m in (1, 3, 30, 300) * 8]
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda x: fb.linear(x, w), inputs))
    assert all(torch.equal(y, fb.linear(x, w)) for x, y in zip(inputs, results, strict=True))


@pytest.mark.parametrize(
    ("a_kind", "b_kind", "m", "keywords", "name", "reason"),
    [
        ("int8:row", "int8:row", 1, {"batch_invariant": True}, "int8 GEMV", None),
        ("uint8:zp", "int4:row", 64, {}, "int8 panels", None),
        (torch.bfloat16, "nvfp4", 4, {}, "float32 GEMV", None),
        (torch.float32, "e5m2", 9, {}, "float32 panels", None),
        (torch.float32, "nf4", 1, {"batch_invariant": True}, "float32 panels", "batch_invariant"),
        (torch.float32, "int4:20", 1, {}, "float32 GEMV", None),
        ("int8:32", "int4:8", 1, {}, "block-scaled int8 GEMV", None),
        ("uint8:32:zp", "int4:32", 1, {}, "float32 GEMV", "no zero point"),
        ("int8:8", "int8:8", 64, {}, "float32 panels", "16 or more"),
        ("int12:row", "int8:row", 64, {}, "int16 to int64 panels", None),
        ("int17:row", "int8:row", 64, {}, "general", "up to 16 bits"),
        (torch.float64, "int8:row", 64, {}, "general", "float64"),
    ],
)
def test_explain(a_kind, b_kind, m, keywords, name, reason):
    a, b = random(a_kind, (m, 160), "cpu"), random(b_kind, (8, 160), "cpu")
    head, *notes, _, step = fb.explain(fb.linear, a, b, **keywords).splitlines()
    assert step.endswith(f"{name} kernel multiplies")
    assert head.endswith(f"{name} kernel on the CPU")
    assert [reason in note for note in notes] == ([True] if reason else [])


UP_TO_16_BITS = [
    *(torch.bfloat16, torch.float16, "int8:row", "uint8:tensor:zp", "int4:tensor", "int2:32"),
    *("int3:20:zp", "int12:row", "int16:tensor", "int10:32", "fixed12.8", "e5m6", "e4m3:128x128"),
    *("hif8:row", "nf4", "nvfp4", "mxfp6", "mxint8", "q4_k", "q6_k", "hif4", "mx6", "int8:32"),
]


@pytest.mark.parametrize("seed", range(60))
def test_no_pair_of_up_to_16_bits_gets_the_general_kernel(seed, backends):
    draw = Random(seed)
    m, n, k = draw.choice([1, 2, 5, 17, 100]), draw.randrange(1, 300), draw.randrange(1, 700)

    def operand(rows, columns):
        kind = draw.choice(UP_TO_16_BITS)
        is_turned = draw.random() < 0.5
        x = random(kind, (columns, rows) if is_turned else (rows, columns), "cpu", seed)
        return x.t() if is_turned else x

    a, b = operand(m, k), operand(k, n)
    for _ in backends():
        assert "general" not in fb.explain(fb.matmul, a, b, out_dtype=torch.float32)
        assert_product(fb.matmul(a, b, out_dtype=torch.float32), a, b)
