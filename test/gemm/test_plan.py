import pickle

import pytest
import torch

import fewbits as fb
from fewbits.gemm import Gemm, GemmCoord, Mode
from gemm.products import assert_exact, exact, generator, wide

BF16, F32, F64 = torch.bfloat16, torch.float32, torch.float64
ROW = "int8:row"
LARGE = (8192, 4096, 4096)


def test_the_designs_example(device):
    plan = Gemm(
        a="e4m3:row",
        b="e4m3:row",
        d=BF16,
        tile=GemmCoord(128, 128, 128),
        stages=4,
        swizzle=fb.IdentitySwizzle8(),
    )
    a, b = exact("e4m3:row", (33, 160), device), exact("e4m3:row", (24, 160), device, 1)
    assert_exact(plan(a, b.t()), wide(a) @ wide(b).t())
    kernel = plan.kernel(LARGE)
    assert (kernel.tile, kernel.stages) == (GemmCoord(128, 128, 128), 4)
    assert fb.IdentitySwizzle8().tag() in kernel.source


def test_alpha_beta_and_c(device):
    a, b, c = (exact(F32, shape, device) for shape in [(9, 20), (20, 11), (9, 11)])
    plan = Gemm(F32, F32, activation="relu")
    assert_exact(plan(a, b, c, alpha=-3, beta=0.5), (-3 * a @ b + 0.5 * c).relu())
    assert_exact(plan(a, b, c * torch.nan, beta=0), (a @ b).relu())
    expected = (a @ b + c).relu()
    assert plan(a, b, c, alpha=fb.float32(1), out=c) is c
    assert_exact(c, expected)


def test_integer_results_saturate_and_round_to_even(device):
    a = torch.tensor([[1], [3], [5], [127], [-128]], dtype=torch.int8, device=device)
    b = torch.tensor([[1, 127]], dtype=torch.int8, device=device)
    halves = Gemm(torch.int8, torch.int8, torch.int8)(a, b, alpha=0.5)
    assert halves.tolist() == [[0, 64], [2, 127], [2, 127], [64, 127], [-64, -128]]
    big = torch.full((1, 3), 2**30 + 1, dtype=torch.int32, device=device)
    assert Gemm(torch.int32, torch.int32)(big, big.t()).item() == 3 * (2**30 + 1) ** 2


@pytest.mark.parametrize("dtype", [torch.complex64, torch.complex128], ids=str)
def test_complex_operands(dtype, device):
    a, b, c = (
        torch.view_as_complex(exact(F32, (*shape, 2), device)).to(dtype)
        for shape in [(5, 19), (19, 7), (5, 7)]
    )
    plan = Gemm(dtype, dtype, transform_a=fb.complex_transform.conj)
    assert torch.equal(plan(a, b, c, alpha=2j, beta=1 - 1j), 2j * a.conj() @ b + (1 - 1j) * c)
    assert torch.equal(plan(a.conj(), b), a @ b)


def test_packed_bits_in_interleaved_views(device):
    m, n, k = 37, 6, 70
    a = torch.randint(-8, 8, (m, k), generator=generator(1))
    b = torch.randint(0, 2, (k, n), generator=generator(2))

    def view(values, dtype, layout):
        strided = layout.packed(values.shape)
        stream = 0
        for (i, j), value in zip(
            torch.ones_like(values).nonzero().tolist(), values.flatten().tolist(), strict=True
        ):
            stream |= (value % 2**dtype.bits) << strided.offset((i, j)) * dtype.bits
        memory = list(
            stream.to_bytes(-(-strided.capacity(values.shape) * dtype.bits // 8), "little")
        )
        memory = torch.tensor(memory, dtype=torch.uint8, device=device)
        return fb.get_tensor_ref(memory, dtype, strided).view(values.shape)

    layout_d = fb.layout.ColumnMajorInterleaved2
    plan = Gemm(fb.dtype.s4, fb.dtype.b1, fb.dtype.s4, layout_d=layout_d)
    d = plan(
        view(a, fb.dtype.s4, fb.layout.RowMajorInterleaved32),
        view(b, fb.dtype.b1, fb.layout.ColumnMajor),
    )
    expected = view((a @ b).clamp(-8, 7), fb.dtype.s4, layout_d)
    assert torch.equal(d.ref()._memory.tensor, expected.ref()._memory.tensor)


def test_array_mode(device):
    plan = Gemm(ROW, ROW, mode=Mode.Array)
    a = [exact(ROW, (5, 32), device, seed) for seed in range(3)]
    b = [exact(ROW, (8, 32), device, seed).t() for seed in range(3)]
    results = plan(a, b)
    assert len(results) == 3
    for x, y, result in zip(a, b, results, strict=True):
        assert_exact(result, wide(x) @ wide(y))


def test_a_quantized_result(device):
    a, b = exact(ROW, (5, 32), device), exact(ROW, (16, 32), device).t()
    y, plan = (wide(a) @ wide(b)).float(), Gemm(ROW, ROW, "int8")
    given = plan(a, b, out_scale=0.7)
    assert torch.equal(wide(given), wide(fb.quantize(y, "int8", scale=0.7)))
    assert torch.equal(wide(plan(a, b)), wide(fb.quantize(y, "int8")))
    plan(a, b, alpha=2, out=given, out_scale=given.scale)
    assert torch.equal(wide(given), wide(fb.quantize(2 * y, "int8", scale=0.7)))


def test_the_cost_model():
    plan = Gemm(ROW, ROW, BF16)
    small, large = plan.kernel((16, 4096, 4096)), plan.kernel(LARGE)
    assert small.tile.m() == 16 and "64-row side" in str(small)
    assert large.tile.m() * large.tile.n() >= 128 * 256 and large.split_k == 1
    assert plan.kernel((64, 64, 65536)).split_k >= 8
    assert Gemm(BF16, BF16, batch_invariant=True).kernel((64, 64, 65536)).split_k == 1
    assert "int64" in str(plan.kernel((8192, 8192, 131072)))
    assert "int64" not in str(plan.kernel((8192, 8192, 131056)))
    assert Gemm(ROW, ROW, arch=120).shared_bytes <= 99 * 1024


@pytest.mark.parametrize(
    ("kinds", "choices", "reason"),
    [
        ((ROW, ROW), {"tile": (256, 256, 128)}, "256 registers a thread"),
        ((ROW, ROW), {"tile": (128, 128, 16)}, "k must be 32, 64 or 128"),
        ((ROW, ROW), {"tile": (100, 100, 128)}, "must be 64, 128 or 256"),
        ((ROW, ROW), {"tile": (128, 256, 128), "stages": 5}, "bytes of shared memory"),
        ((ROW, ROW), {"stages": 1}, "2 stages"),
        ((ROW, ROW), {"cluster": (4, 4)}, "4 blocks at most"),
        ((ROW, ROW), {"cluster": (2, 1), "arch": 80}, "no clusters"),
        ((ROW, "int8:64"), {"tile": (128, 128, 128)}, "must divide the length"),
        ((F64, F64), {"tile": (256, 256, 16)}, "registers"),
        ((F32, F32), {"tile": (256, 128, 8), "op_class": fb.OpClass.TensorOp}, "k must be"),
        ((torch.cdouble, F64), {"op_class": fb.OpClass.TensorOp}, "real floats"),
        ((torch.int32, torch.int8), {"op_class": fb.OpClass.TensorOp}, "over 24 bits"),
    ],
    ids=str,
)
def test_a_refusal_has_the_reason_and_a_choice_that_works(kinds, choices, reason):
    verdict = Gemm(*kinds, **choices).can_implement(LARGE)
    assert not verdict and reason in verdict.reason
    advice = verdict.reason.rpartition("; ")[2].partition(" works")[0]
    mended = choices | eval(f"dict({advice})", {"GemmCoord": GemmCoord, "OpClass": fb.OpClass})
    assert Gemm(*kinds, **mended).can_implement(LARGE)


X = torch.ones(4, 4)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: Gemm(F32, F32, op_class=fb.OpClass.SparseTensorOp), ValueError, "SparseTensorOp"),
        (lambda: Gemm(F32, F32, mode=Mode.Invalid), ValueError, "Mode.Invalid"),
        (lambda: Gemm(F32, F32, mode="Gemm"), TypeError, "mode is 'Gemm'"),
        (lambda: Gemm(fb.dtype.invalid, F32), TypeError, "Gemm: a"),
        (lambda: Gemm(F32, F32, layout_a=fb.TensorNHWC), ValueError, "matrix layout"),
        (lambda: Gemm(F32, F32, tile=(0, 1, 1)), ValueError, "tile"),
        (lambda: Gemm(F32, F32, split_k=0), ValueError, "split_k"),
        (lambda: Gemm(F32, F32, cluster=2), ValueError, "cluster"),
        (lambda: Gemm(F32, F32, swizzle=8), TypeError, "swizzle"),
        (lambda: Gemm(F32, F32, arch=75), ValueError, "arch"),
        (
            lambda: Gemm(F64, F64, tile=(7, 7, 7))(X.double(), X.double()),
            ValueError,
            "multiples of 32",
        ),
        (lambda: Gemm(ROW, F32)(X, X), TypeError, "a is f32, but the plan is for int8:row"),
        (lambda: Gemm(F32, F32, layout_b=fb.ColumnMajor)(X, X), ValueError, "b is RowMajor"),
        (lambda: Gemm(F32, F32)(X, X, out=X), ValueError, "out overlaps a"),
        (lambda: Gemm(F32, F32)(X, X, (c := X + 1).t(), out=c), ValueError, "out overlaps c"),
        (lambda: Gemm(F32, F32)(X, X, out=torch.ones(3, 4)), ValueError, "out has shape"),
        (lambda: Gemm(F32, F32)(X, X, out=torch.ones(4).expand(4, 4)), ValueError, "share memory"),
        (lambda: Gemm(F32, F32)(X, X, out=X.half()), TypeError, "d is f16"),
        (lambda: Gemm(F32, F32)(X, X, alpha=1j), TypeError, "alpha is complex"),
        (lambda: Gemm(F32, F32)(X, X, X.cfloat()), TypeError, "an operand is complex"),
        (lambda: Gemm(F32, F32)(X, X, out_scale=1.0), ValueError, "need a scheme"),
        (lambda: Gemm(F32, F32, mode=Mode.Gemm)(X[None], X), ValueError, "Mode.Batched"),
        (lambda: Gemm(F32, F32)([X, X], [X]), ValueError, "b must be one too"),
        (lambda: Gemm(F32, F32)(X, X[None], offsets=torch.tensor([4])), ValueError, "int32"),
        (lambda: Gemm(F32, F32)(X, X[0], offsets=torch.tensor([4]).int()), ValueError, "groups"),
        (lambda: Gemm(F32, F32)(X, X[None], offsets=torch.tensor([5]).int()), ValueError, "rise"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_buffers_that_are_too_short_are_refused(device):
    q = exact(ROW, (8, 32), device)
    fb.linear(q, q)
    q._scales = q._scales[:-4]
    with pytest.raises(ValueError, match="scale holds 28 bytes, but 32 are needed"):
        fb.linear(q, q)


def test_a_plan_pickles():
    plan = Gemm(ROW, "e4m3", torch.float8_e5m2, tile=(16, 64, 32), swizzle=fb.IdentitySwizzle2)
    assert pickle.loads(pickle.dumps(plan)).source == plan.source


def test_a_plan_prints_only_what_was_chosen():
    for plan in (Gemm("int8", "int8", stages=3), fb.conv.Conv(a="int8", b="int8", stages=3)):
        assert "stages=3" in repr(plan) and "None" not in repr(plan)


@pytest.mark.parametrize("learns", [False, True])
def test_an_error_in_a_list_names_its_entry(learns, device):
    plan = fb.gemm.Gemm(torch.float32, torch.float32)
    x = torch.ones(4, 4, device=device, requires_grad=learns)
    for bad, cause in [(x[:3], "b has 3 rows"), (x.half(), "is for dtype.f32"), (7, "int")]:
        with pytest.raises((TypeError, ValueError), match=rf"{cause}.* \(in entry 2 of the list\)"):
            plan([x, x, x], [x, x, bad])
