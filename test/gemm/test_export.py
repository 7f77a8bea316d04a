"""Exported kernels give their plan's bits, at the size of the export and at others."""

import operator
import pickle
import shutil
import subprocess

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, strategies as st

import fewbits as fb
from fewbits._quant import ceil_div, round_up
from fewbits.conv import Conv, Conv2dProblemSize, Operator
from fewbits.gemm import Gemm
from fewbits.gemm._gpu.sizes import Size, greater, lesser, text_of, value_of
from gemm.exported import _FUNCTIONS, Exported, build_with_cmake
from gemm.products import random

BF16, F32, F64 = torch.bfloat16, torch.float32, torch.float64
ROW = "int8:row"


def buffers(name, x):
    """Names a tensor's buffers as a launcher does, which is as a saved file does."""
    if not isinstance(x, fb.QuantizedTensor):
        return {name: x}
    found = {f"{name}_{part}": each for part, each in x._buffers._asdict().items()}
    found[name] = found.pop(f"{name}_codes")
    return {name: each for name, each in found.items() if each is not None}


def assert_same_bits(exported, sizes, results, are_scales_given=False, **arguments):
    results = results if isinstance(results, tuple) else (results,)
    expected = {}
    for name, result in zip(("d", "d2", "d3"), results, strict=False):
        expected |= buffers(name, result)
    found = {
        name: x.clone() if are_scales_given and "_" in name else torch.full_like(x, 85)
        for name, x in expected.items()
    }
    given = {key: each for name, x in arguments.items() for key, each in buffers(name, x).items()}
    assert exported.refusal(*sizes) is None
    assert exported(sizes, **given, **found) == 0
    assert all(torch.equal(found[name], expected[name]) for name in found)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("a", "b", "choices", "sizes"),
    [
        ("e4m3:row", "e4m3:row", {}, [(130, 128, 256), (5, 264, 400)]),
        (BF16, BF16, {"split_k": 4, "tile": (64, 64, 64)}, [(64, 64, 512), (70, 72, 520)]),
        (BF16, BF16, {"stream_blocks": 3}, [(128, 128, 256), (200, 72, 520)]),
        (ROW, ROW, {"split_k": 2, "arch": 80}, [(40, 64, 512), (90, 80, 272)]),
        (BF16, "nvfp4", {}, [(40, 128, 512), (3, 192, 1024)]),
        (BF16, "q4_k", {}, [(2, 64, 512), (1, 96, 1024)]),
        (BF16, "int4:128:zp", {}, [(1, 64, 1024), (1, 80, 2048)]),
        (F32, F32, {"op_class": fb.OpClass.TensorOp}, [(40, 64, 128), (70, 32, 200)]),
        (F64, F64, {}, [(40, 32, 64), (35, 70, 50)]),
    ],
    ids=str,
)
def test_gemm(gpu, tmp_path, a, b, choices, sizes):
    types, exported = (a, b, F64 if a is F64 else BF16), None
    for m, n, k in sizes:
        x, w = random(a, (m, k), gpu), random(b, (n, k), gpu, 1).t()
        if exported is None:
            kernel = Gemm(*types, **choices).kernel(x, w)
            exported = Exported(kernel, tmp_path / "my_gemm", gpu)
        assert_same_bits(exported, (m, n, k), Gemm(*types, **kernel.choices)(x, w), a=x, b=w)


def test_an_epilogue_with_inputs_and_two_results(gpu, tmp_path):
    plan = Gemm(ROW, ROW, BF16, epilogue=lambda y, r, s: (F.gelu(y) * s + r, y), tile=(64, 64, 128))
    exported = None
    for m, n, k in [(40, 64, 256), (70, 72, 160)]:
        x, w = random(ROW, (m, k), gpu), random(ROW, (n, k), gpu, 1).t()
        c, r, bias = random(F32, (m, n), gpu), random(BF16, (m, n), gpu), random(F32, (n,), gpu)
        keywords = {"bias": bias, "alpha": 0.3, "beta": -2.5, "inputs": (r, 1.5)}
        exported = exported or Exported(plan.kernel(x, w, c, **keywords), tmp_path / "fused", gpu)
        rest = {"c": c, "bias": bias, "alpha": 0.3, "beta": -2.5, "input1": r, "input2": 1.5}
        assert_same_bits(exported, (m, n, k), plan(x, w, c, **keywords), a=x, b=w, **rest)


def test_two_weights_with_a_result_whose_scales_are_derived(gpu, tmp_path):
    plan = Gemm(BF16, ROW, "nvfp4", epilogue=lambda g, u: F.silu(g) * u, split_k=1)
    exported, keywords = None, {"out_global_scale": 0.5}
    for m, k in [(40, 256), (20, 512)]:
        x, ws = random(BF16, (m, k), gpu), tuple(random(ROW, (64, k), gpu, i).t() for i in (1, 2))
        if exported is None:
            kernel = plan.kernel(x, ws, **keywords)
            exported = Exported(kernel, tmp_path / "swiglu", gpu)
        same = Gemm(BF16, ROW, "nvfp4", epilogue=plan.epilogue, **kernel.choices)
        assert_same_bits(
            exported, (m, k), same(x, ws, **keywords), a=x, b=ws[0], b2=ws[1], **keywords
        )


def test_groups(gpu, tmp_path):
    plan, exported = Gemm(BF16, BF16, tile=(64, 64, 64), split_k=1), None
    for m, n, k in [(40, 64, 128), (90, 72, 200)]:
        x, w = random(BF16, (m, k), gpu), random(BF16, (3, n, k), gpu).mT
        offsets = torch.tensor([7, 7, m - 2], dtype=torch.int32, device=gpu)
        exported = exported or Exported(plan.kernel(x, w, offsets=offsets), tmp_path / "moe", gpu)
        assert_same_bits(
            exported, (m, n, k), plan(x, w, offsets=offsets), a=x, b=w, offsets=offsets
        )


def last(kind, shape, device, seed=0):
    x = random(F32, shape, device, seed).contiguous(memory_format=torch.channels_last)
    return x.to(kind) if isinstance(kind, torch.dtype) else fb.quantize(x, kind)


@pytest.mark.parametrize(("channels", "taps", "groups"), [(64, 3, 1), (16, 1, 1), (16, 3, 16)])
def test_a_convolution_from_8_bits_to_8_bits(gpu, tmp_path, channels, taps, groups):
    types, exported = ("int8:tensor", "int8:axis0", "int8"), None
    w, bias = last(types[1], (16, channels // groups, taps, taps), gpu), random(F32, (16,), gpu)
    keywords = {"padding": taps // 2, "stride": (1, taps // 2 + 1), "groups": groups}
    keywords |= {"bias": bias, "out_scale": 0.2}
    for batch, height, width in [(2, 6, 7), (3, 5, 10)]:
        x = last(types[0], (batch, channels, height, width), gpu, 1)
        if exported is None:
            kernel = Conv(*types, activation="relu").kernel(x, w, **keywords)
            exported = Exported(kernel, tmp_path / "my_conv", gpu)
        y = Conv(*types, activation="relu", **kernel.choices)(x, w, **keywords)
        assert_same_bits(exported, (batch, height, width), y, True, a=x, b=w, bias=bias)
    assert "a: [batch][height][width][" in exported.header


@pytest.mark.parametrize("which", [Operator.dgrad, Operator.wgrad], ids=str)
def test_a_convolutions_gradients(gpu, tmp_path, which):
    plan, exported = Conv(BF16, BF16, operator=which, tile=(64, 64, 64), split_k=1), None
    w = random(BF16, (64, 3, 3, 32), gpu).permute(3, 0, 1, 2)
    for batch, height, width in [(2, 6, 7), (3, 7, 4)]:
        x = last(BF16, (batch, 64, height, width), gpu)
        g = last(BF16, (batch, 32, (height + 1) // 2, (width + 1) // 2), gpu, 1)
        b, shape = (w, x.shape) if which is Operator.dgrad else (x, w.shape)
        keywords = {"stride": 2, "padding": 1, "shape": shape}
        exported = exported or Exported(plan.kernel(g, b, **keywords), tmp_path / "gradient", gpu)
        assert_same_bits(exported, (batch, height, width), plan(g, b, **keywords), a=g, b=b)


def test_the_launcher_refuses_what_its_kernel_cannot_do(tmp_path):
    exported = Exported(Gemm(ROW, ROW, BF16).kernel((256, 256, 256)), tmp_path / "bytes", "cpu")
    assert exported.refusal(0, 256, 256).startswith("m must be from 1 to")
    assert exported.refusal(256, 256, 260).startswith("k must be a multiple of 16")
    # Longer sums could overflow int32.
    assert exported.refusal(256, 256, 2**17).startswith("k must be")
    assert exported.refusal(2**30, 2**30, 256) == "the sizes are too large together"
    x, d = random(ROW, (256, 256), "cpu"), torch.empty(256 * 256 + 1, dtype=BF16)[1:]
    assert exported((256, 256, 256), **buffers("a", x), **buffers("b", x), d=d) == 1
    images = Conv2dProblemSize((8, 14, 14, 64), (64, 3, 3, 64))
    exported = Exported(Conv(BF16, BF16).kernel(images), tmp_path / "images", "cpu")
    assert exported.refusal(100, 200, 200) is None
    assert exported.refusal(1000, 200, 200) == "the sizes are too large together"


def test_what_cannot_be_exported_is_refused(tmp_path):
    kernel, x = Gemm(ROW, ROW).kernel((64, 64, 256)), torch.ones(4, 4)
    for other, message in [
        (Gemm(F32, F32).kernel(x, x), "runs on the CPU"),
        (Gemm(ROW, ROW).kernel((64, 64, 256), in_scheme=ROW), "in_scheme quantizes a"),
        (Gemm(ROW, ROW, ROW).kernel((64, 512, 256)), "a second pass quantizes"),
        (pickle.loads(pickle.dumps(kernel)), "ask the plan again"),
    ]:
        with pytest.raises(ValueError, match=message):
            other.export(tmp_path / "new")
    for name in ("2fast", "f(); int g", "new", 3):
        with pytest.raises(ValueError, match="name is"):
            kernel.export(tmp_path / "new", name)
    assert not list(tmp_path.iterdir())
    assert (kernel.export(tmp_path / "my kernel (1)") / "my_kernel_1.h").exists()
    assert (kernel.export(tmp_path / "export") / "kernel_export.h").exists()
    with pytest.raises(FileExistsError):
        kernel.export(tmp_path / "export")


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("nvcc"), reason="no nvcc")
@pytest.mark.parametrize(
    "plan",
    [
        Gemm(BF16, "nf4", activation="gelu"),
        Gemm(F32, "q4_k", "mxfp8", arch=80),
        Gemm(F64, F64, split_k=2),
        Gemm("hif8", "hif8", accumulator=fb.Accumulator("e5m10")),
        Conv("uint8:tensor:zp", "int8:axis0", BF16),
    ],
    ids=str,
)
def test_cmake_and_nvcc_build_it_and_c_can_include_its_header(tmp_path, plan):
    folder = plan.kernel().export(tmp_path / "built")
    assert build_with_cmake(folder).exists()
    subprocess.run(["cc", "-fsyntax-only", "-xc", folder / "built.h"], check=True)


OPERATIONS = st.sampled_from(
    [
        *(operator.add, operator.mul, ceil_div, round_up, lesser, greater),
        *(lambda a, b: a // b + 1, lambda a, b: a + b - 1, lambda a, b: 2 * a + b - a),
    ]
)


@given(
    st.lists(st.tuples(OPERATIONS, st.integers(0, 99), st.integers(0, 99)), max_size=6), st.data()
)
def test_a_traced_size_is_right_for_other_arguments(steps, data):
    def computed(m, n):
        values = [m, n, 1, 8, 24]
        for operation, i, j in steps:
            values.append(operation(values[i % len(values)], values[j % len(values)]))
        return values[-1]

    traced = computed(Size.named("m", 48, []), Size.named("n", 7, []))
    arguments = {name: data.draw(st.integers(1, 300)) for name in "mn"}
    assert traced == computed(48, 7)
    assert value_of(traced, arguments) == computed(**arguments)
    assert eval(text_of(traced), _FUNCTIONS | arguments) == computed(**arguments)


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("nvcc"), reason="no nvcc")
def test_tensors_on_meta_describe_groups_of_rows_without_a_gpu(tmp_path):
    x, w = (torch.empty(shape, dtype=BF16, device="meta") for shape in [(99, 256), (3, 64, 256)])
    offsets = torch.empty(3, dtype=torch.int32, device="meta")
    kernel = Gemm(BF16, "int4:128", arch=80).kernel(
        x, fb.quantize(w, "int4:128").mT, offsets=offsets
    )
    header = (kernel.export(tmp_path / "moe") / "moe.h").read_text()
    assert "d = a b, where" in header
    assert "The end along m of each of the 3 groups" in header
    assert "for each block of 128 of k by 1 of n" in header
    assert build_with_cmake(tmp_path / "moe").exists()


@pytest.mark.parametrize("name", ["cuda", "select", "stdint", "test"])
def test_a_name_that_is_taken_is_avoided(tmp_path, name):
    kernel = Gemm(BF16, BF16).kernel((64, 64, 64))
    assert (kernel.export(tmp_path / name) / f"kernel_{name}.h").exists()
    with pytest.raises(ValueError, match="leave free"):
        kernel.export(tmp_path / "other", name)
