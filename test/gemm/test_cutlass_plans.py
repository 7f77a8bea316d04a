"""Plans with the types, op classes, tiles and stages that users of CUTLASS are used to."""

import pytest
import torch
import torch.nn.functional as F

import fewbits as fb
from fewbits.conv import Conv, Operator
from fewbits.gemm import Gemm
from gemm.products import assert_exact, exact, generator, wide

F16, F32, F64, TF32 = torch.float16, torch.float32, torch.float64, fb.dtype.tf32
TENSOR_OP, SIMT = fb.OpClass.TensorOp, fb.OpClass.Simt
PLANS = [
    (TF32, TENSOR_OP, (128, 128, 32), 3, 90, "wgmma"),
    (TF32, TENSOR_OP, (128, 128, 16), 3, 90, "wgmma"),
    (TF32, TENSOR_OP, (64, 64, 8), 4, 90, "wgmma"),
    (TF32, TENSOR_OP, (128, 128, 16), 3, 80, "mma.sync"),
    (F32, TENSOR_OP, (128, 128, 32), 3, 90, "widening wgmma"),
    (F32, TENSOR_OP, (64, 64, 16), 3, 80, "widening mma.sync"),
    (F16, TENSOR_OP, (128, 64, 16), 4, 90, "wgmma"),
    (torch.int8, TENSOR_OP, (64, 64, 32), 3, 90, "wgmma"),
    (F64, TENSOR_OP, (32, 32, 16), 4, 90, "float64 mma.sync"),
    (F64, TENSOR_OP, (64, 64, 16), 4, 80, "float64 mma.sync"),
    (F64, TENSOR_OP, (128, 64, 8), 1, 90, "float64 mma.sync"),
    (F32, SIMT, (128, 128, 8), 4, 90, "general"),
    (F64, SIMT, (48, 64, 16), 2, 80, "general"),
    (F16, SIMT, (64, 64, 16), 3, 90, "general"),
]


def operand(kind, shape, device, seed):
    return exact(F32 if kind is TF32 else kind, shape, device, seed)


@pytest.mark.slow
@pytest.mark.parametrize("is_k_major", [True, False])
@pytest.mark.parametrize(("kind", "op_class", "tile", "stages", "arch", "name"), PLANS, ids=str)
def test_gemm(gpu, kind, op_class, tile, stages, arch, name, is_k_major):
    d = F64 if kind is F64 else F32
    plan = Gemm(kind, kind, d, op_class=op_class, tile=tile, stages=stages, arch=arch)
    m, n, k = 72, 40, 208
    a = operand(kind, (m, k), gpu, 0) if is_k_major else operand(kind, (k, m), gpu, 0).t()
    b = operand(kind, (n, k), gpu, 1).t() if is_k_major else operand(kind, (k, n), gpu, 1)
    kernel = plan.kernel(a, b)
    assert (kernel.name, tuple(kernel.tile), kernel.stages) == (name, tile, stages)
    c = exact(d, (m, n), gpu, 2)
    assert_exact(plan(a, b, c, alpha=2, beta=-1), 2 * wide(a) @ wide(b) - c)


@pytest.mark.parametrize(("kind", "op_class", "tile", "stages", "arch", "name"), PLANS, ids=str)
def test_gemm_at_awkward_sizes(cuda, kind, op_class, tile, stages, arch, name):
    plan = Gemm(kind, kind, op_class=op_class, tile=tile, stages=stages, arch=arch)
    assert fb.test.gemm.check(plan, cuda) >= 10


@pytest.mark.slow
@pytest.mark.parametrize("operator", Operator, ids=str)
@pytest.mark.parametrize(
    ("kind", "op_class", "tile", "stages"),
    [
        (TF32, TENSOR_OP, (64, 64, 16), 3),
        (F32, TENSOR_OP, (64, 64, 16), 3),
        (F16, TENSOR_OP, (64, 64, 16), 3),
        (F32, SIMT, (128, 128, 8), 4),
    ],
    ids=str,
)
def test_convolution(gpu, operator, kind, op_class, tile, stages):
    plan = Conv(kind, kind, F32, operator=operator, op_class=op_class, tile=tile, stages=stages)
    x, w, g = (
        operand(kind, shape, gpu, seed).contiguous(memory_format=torch.channels_last)
        for seed, shape in enumerate([(2, 16, 5, 6), (24, 16, 3, 3), (2, 24, 5, 6)])
    )
    exact_x, exact_w = wide(x).requires_grad_(), wide(w).requires_grad_()
    y = F.conv2d(exact_x, exact_w, padding=1)
    dx, dw = torch.autograd.grad(y, (exact_x, exact_w), wide(g))
    a, b, expected = {"fprop": (x, w, y), "dgrad": (g, w, dx), "wgrad": (g, x, dw)}[operator.name]
    keywords = {"padding": 1, "shape": expected.shape}
    assert (plan.kernel(a, b, **keywords).name == "general") == (op_class is SIMT)
    assert_exact(plan(a, b, **keywords), expected.detach())


@pytest.mark.parametrize("arch", [80, 90])
def test_tf32_ignores_the_low_bits_of_every_number(gpu, arch):
    bits = torch.randint(-(2**31), 2**31, (64, 32), generator=generator(0), dtype=torch.int32)
    bits[:, 1:] = 0
    bits[:3, 0] = torch.tensor([0x00012345, 0x7F800000, 0x7F7FFFFF])
    ones = torch.ones(16, 32, device=gpu)
    found = Gemm(TF32, TF32, arch=arch)(bits.view(F32).to(gpu), ones.t())
    assert_exact(found.cpu(), (bits & ~0x1FFF).view(F32)[:, :1].expand(64, 16))


def test_float64_keeps_all_its_bits_on_tensor_cores(gpu):
    a = torch.randint(-(2**22), 2**22, (40, 100), generator=generator(1))
    b = torch.randint(-(2**22), 2**22, (100, 70), generator=generator(2))
    x, y = a.to(gpu, F64), b.to(gpu, F64)
    assert fb.explain(fb.matmul, x, y).startswith("float64 mma.sync")
    for plan in (fb.matmul, Gemm(F64, F64, split_k=3)):
        assert torch.equal(plan(x, y).cpu().long(), a @ b)


def test_float32_in_short_tiles_keeps_its_accuracy(gpu):
    a, b = (torch.randn(64, 320, generator=generator(seed)).to(gpu) for seed in (0, 1))
    found = Gemm(F32, F32, tile=(64, 64, 16), op_class=TENSOR_OP)(a, b.t())
    assert ((found - wide(a) @ wide(b).t()).abs() <= 2.0**-21 * a.abs() @ b.abs().t()).all()
