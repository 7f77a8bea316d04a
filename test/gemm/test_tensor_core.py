"""The sums of five chips' tensor cores, against mmasim and a real H100."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from mmasim.amd import MFMA
from mmasim.nv_ptx import MMA, WGMMA, TCGen05MMA, TCGen05MMABlockScale

import fewbits as fb
from fewbits._runtime.compiler import TARGETS, compile_kernel
from gemm.products import assert_exact, generator, random

F16, BF16, F32 = torch.float16, torch.bfloat16, torch.float32
E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
E4M3_AMD, E5M2_AMD = torch.float8_e4m3fnuz, torch.float8_e5m2fnuz

# Each has a chip, the types of A, B and the sum, and mmasim's instruction.
INSTRUCTIONS = [
    ("v100", F16, F16, F32, MMA("Volta", "m8n8k4.f32.f16.f16.f32")),
    ("v100", F16, F16, F16, MMA("Volta", "m8n8k4.f16.f16.f16.f16")),
    ("a100", F16, F16, F32, MMA("Ampere", "m16n8k16.f32.f16.f16.f32")),
    ("a100", F16, F16, F16, MMA("Ampere", "m16n8k16.f16.f16.f16.f16")),
    ("a100", BF16, BF16, F32, MMA("Ampere", "m16n8k16.f32.bf16.bf16.f32")),
    ("a100", F32, F32, F32, MMA("Ampere", "m16n8k8.f32.tf32.tf32.f32")),
    ("h100", F16, F16, F32, WGMMA("Hopper", "m64n8k16.f32.f16.f16")),
    ("h100", BF16, BF16, F32, WGMMA("Hopper", "m64n8k16.f32.bf16.bf16")),
    ("h100", F32, F32, F32, WGMMA("Hopper", "m64n8k8.f32.tf32.tf32")),
    ("h100", E4M3, E4M3, F32, WGMMA("Hopper", "m64n8k32.f32.e4m3.e4m3")),
    ("h100", E5M2, E4M3, F16, WGMMA("Hopper", "m64n8k32.f16.e5m2.e4m3")),
    ("b200", F16, F16, F32, TCGen05MMA("Blackwell", "m64n8k16.kind::f16.f32.f16.f16")),
    ("b200", E4M3, E5M2, F32, TCGen05MMA("Blackwell", "m64n8k32.kind::f8f6f4.f32.e4m3.e5m2")),
    ("mi300", F16, F16, F32, MFMA("CDNA3", "f32_16x16x16_f16")),
    ("mi300", BF16, BF16, F32, MFMA("CDNA3", "f32_16x16x16_bf16")),
    ("mi300", F32, F32, F32, MFMA("CDNA3", "f32_16x16x8_xf32")),
    ("mi300", E4M3_AMD, E5M2_AMD, F32, MFMA("CDNA3", "f32_16x16x32_fp8_bf8")),
]
CASES = [pytest.param(*each, id="-".join(map(str, each[:4]))) for each in INSTRUCTIONS]


def operand(dtype, rows, depth, seed):
    """Its rows run from subnormal to huge, with zeros, and one has an infinity if it can."""
    rng, limits = generator(seed), torch.finfo(dtype)
    x = torch.randn(rows, depth, generator=rng) * torch.randn(rows, depth, generator=rng).exp()
    x[0] *= limits.tiny
    x[1] *= limits.max / 16
    x[2, ::3], x[3] = 0, 0
    x[4] *= limits.tiny**0.5
    x = x.clamp(-limits.max, limits.max)
    x[5, 9] = torch.inf if dtype.itemsize > 1 else 1
    return x.to(dtype)


def simulated(instruction, a, b, sum_type, *scales):
    def pairs(x, y):
        return x[:, None].expand(-1, len(y), -1), y[None].expand(len(x), -1, -1)

    sums = torch.zeros(len(a), len(b), dtype=sum_type)
    if not scales:
        return instruction.dpa(*pairs(a, b), sums).float()
    # With scales, mmasim takes one instruction at a time, of 32 bytes a row.
    for x, y, *each in zip(*(t.chunk(a.shape[1] // 32, 1) for t in (a, b, *scales)), strict=True):
        sums = instruction.dpa(*pairs(x, y), sums, *pairs(*each))
    return sums


def check(name, a_type, b_type, sum_type, instruction, device):
    a, b = operand(a_type, 19, 160, 0), operand(b_type, 70, 160, 1)
    # The last instruction is short, which is as if zeros followed.
    a.view(torch.uint8)[:, 150 * a_type.itemsize :] = 0
    core = fb.TensorCore(name, sum_type)
    x, w = a[:, :150].to(device), b[:, :150].to(device)
    found = fb.linear(x, w, out_dtype=F32, accumulator=core)
    assert_exact(found.cpu(), simulated(instruction, a, b, sum_type))


@pytest.mark.parametrize(("name", "a", "b", "sums", "instruction"), CASES)
def test_against_mmasim(name, a, b, sums, instruction, backend):
    check(name, a, b, sums, instruction, backend)


@pytest.mark.parametrize(
    "index", [9, *(pytest.param(i, marks=pytest.mark.slow) for i in (1, 14, 16))]
)
def test_the_gpus_kernel(index, gpu):
    check(*INSTRUCTIONS[index], gpu)


def check_blocks(scheme, kind, device):
    instruction = TCGen05MMABlockScale("Blackwell", kind)
    a, b = (fb.quantize(operand(F16, rows, 256, rows).nan_to_num(), scheme) for rows in (7, 20))
    codes = [q._codes if q.scheme.element.bits == 4 else q.codes().view(E4M3) for q in (a, b)]
    # mmasim has the first of two 4-bit codes in the upper half of a byte, which moves no sum.
    expected = simulated(instruction, *codes, F32, a.scale, b.scale)
    if a.global_scale is not None:
        expected = expected * (a.global_scale * b.global_scale)
    found = fb.linear(a.to(device), b.to(device), out_dtype=F32, accumulator=fb.TensorCore("b200"))
    assert_exact(found.cpu(), expected)


BLOCKS = {
    "mxfp8": "m128n8k32.kind::mxf8f6f4.block32.f32.e4m3.e4m3.ue8m0",
    "mxfp4": "m128n8k64.kind::mxf4nvf4.block32.f32.e2m1.e2m1.ue8m0",
    "nvfp4": "m128n8k64.kind::mxf4nvf4.block16.f32.e2m1.e2m1.ue4m3",
}


@pytest.mark.parametrize("scheme", BLOCKS)
def test_blackwell_applies_block_scales_itself(scheme, backend):
    check_blocks(scheme, BLOCKS[scheme], backend)


@pytest.mark.slow
def test_the_gpus_kernel_for_fp4(gpu):
    check_blocks("nvfp4", BLOCKS["nvfp4"], gpu)


def codes_of(q):
    return q.codes().view(E4M3)


def test_row_scales_follow_the_sum(device):
    a, b = (random("e4m3:row", (rows, 96), device) for rows in (5, 9))
    core, bias = fb.TensorCore("h100"), random(F32, (9,), device)
    sums = fb.linear(codes_of(a), codes_of(b), out_dtype=F32, accumulator=core)
    expected = sums * (a.scale * b.scale.t()) + bias
    assert torch.equal(fb.linear(a, b, bias, accumulator=core), expected)


def test_other_blocks_promote_their_sums(gpu):
    a, b = random("e4m3:128", (5, 300), gpu), random("e4m3:128x128", (9, 300), gpu)
    total = torch.zeros(5, 9, dtype=torch.float64)
    for index in range(3):
        x, w = (F.pad(q.codes().cpu(), (0, 84)).split(128, 1)[index].view(E4M3) for q in (a, b))
        factor = (a.scale[:, index, None] * b.scale[0, index]).cpu()
        total = (simulated(INSTRUCTIONS[9][-1], x, w, F32).double() * factor + total).float()
    for device in {gpu, "cpu"}:
        found = fb.linear(a.to(device), b.to(device), accumulator=fb.TensorCore("h100"))
        assert_exact(found.cpu(), total)


@pytest.mark.parametrize("scheme", ["int4:32:zp", "q4_k"])
def test_a_weight_is_decoded_to_the_type_of_a_float_input(scheme, device):
    x, w = random(BF16, (3, 256), device), random(scheme, (9, 256), device)
    options = {"out_dtype": F32, "accumulator": fb.TensorCore("a100")}
    assert torch.equal(fb.linear(x, w, **options), fb.linear(x, w.dequantize(BF16), **options))


def test_integers_stay_exact(device):
    a, b = (random("int8:row", (rows, 64), device) for rows in (5, 9))
    assert torch.equal(fb.linear(a, b, accumulator=fb.TensorCore("a100")), fb.linear(a, b))


@pytest.mark.parametrize("kind", [F16, "e4m3:tensor"])
def test_a_convolution_sums_with_its_channels_innermost(kind, device):
    x, w = random(kind, (2, 8, 5, 4), device), random(kind, (6, 8, 3, 3), device)
    options = {"out_dtype": F32, "accumulator": fb.TensorCore("h100")}

    def patches(x):
        rows = F.unfold(x.float(), 3, padding=1).view(2, 8, 9, -1).permute(0, 3, 2, 1)
        return rows.reshape(-1, 72).to(x.dtype)

    if kind == F16:
        a, b = patches(x), w.permute(0, 2, 3, 1).reshape(6, 72)
    else:
        a = fb.from_codes(patches(codes_of(x)), kind, scale=x.scale)
        b = fb.from_codes(codes_of(w).permute(0, 2, 3, 1).reshape(6, 72), kind, scale=w.scale)
    expected = fb.linear(a, b, **options).view(2, 5, 4, 6).permute(0, 3, 1, 2)
    assert torch.equal(fb.conv2d(x, w, padding=1, **options), expected)


def test_in_plans_layers_and_compiled_code(device):
    core, x = fb.TensorCore("H100"), random(BF16, (4, 64), device)
    assert pickle.loads(pickle.dumps(core)) == core and repr(core) == "TensorCore('h100')"
    layer = fb.nn.Linear(64, 8, False, accumulator=core, device=device, dtype=BF16)
    w = layer.weight.detach()
    expected = fb.linear(x, w, accumulator=core)
    assert torch.equal(copy.deepcopy(layer)(x), expected)
    assert torch.equal(fb.gemm.Gemm(BF16, BF16, accumulator=core)(x, w.t()), expected)

    @torch.compile(backend="aot_eager", fullgraph=True)
    def compiled(x):
        return fb.linear(x, w, accumulator=fb.TensorCore("h100"))

    assert torch.equal(compiled(x), expected)


@pytest.mark.parametrize(
    ("core", "a", "b", "message"),
    [
        (("v100",), BF16, BF16, "two operands of f16,"),
        (("a100",), "e4m3", "e4m3", "cannot multiply e4m3 by e4m3"),
        (("h100",), F16, BF16, "cannot multiply"),
        (("h100",), "hif4", "hif4", "cannot multiply hif4"),
        (("h100",), torch.float64, torch.float64, "cannot multiply"),
        (("h100",), "e4m3:16", "e4m3:16", "whole instructions of 32"),
        (("h100", "f16"), BF16, BF16, "sums bf16 only in f32"),
        (("mi300", "f16"), F16, F16, "mi300 sums in f32"),
        (("h200",), F16, F16, "name"),
    ],
)
def test_refusals(core, a, b, message):
    x, w = random(a, (2, 64), "cpu"), random(b, (3, 64), "cpu")
    with pytest.raises(ValueError, match=message):
        fb.linear(x, w, accumulator=fb.TensorCore(*core))


@pytest.mark.slow
@pytest.mark.parametrize("target", TARGETS)
def test_the_kernel_compiles_for_every_chip(target):
    arch = int(target.removeprefix("sm_").rstrip("af"))
    plan = fb.gemm.Gemm("nvfp4", "nvfp4", accumulator=fb.TensorCore("b200"), arch=arch)
    assert compile_kernel(plan.kernel((4096, 4096, 4096)).source, target).spilled_bytes == 0


@pytest.mark.parametrize("dtype", [F16, BF16, E4M3])
def test_a_real_h100_agrees(dtype, cuda):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("the GPU is no Hopper")
    a, b = (random(dtype, (rows, 1024), cuda) for rows in (128, 256))
    real = fb.gemm.Gemm(dtype, dtype, F32, fast_accum=True, split_k=1)(a, b.t())
    assert torch.equal(fb.linear(a, b, out_dtype=F32, accumulator=fb.TensorCore("h100")), real)
