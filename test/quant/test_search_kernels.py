"""The GPU's kernels for the mse rule choose the CPU's scales, in the emulator and on a GPU."""

import contextlib

import pytest
import torch

import emulator
import fewbits as fb
from fewbits._quant.native import record_kernels
from fewbits._runtime.compiler import TARGETS, compile_kernel
from reference import assert_same, assert_same_bytes, sample

TUNED = ["nvfp4", "mxfp4", "int4:128", "int4:128:zp", "int8:row"]
# Each scheme comes with the length of its blocks.
QUICK = [("nvfp4", 16), ("int4:128:zp", 128)]
SLOW = [
    ("mxfp4", 32),
    ("mxint8", 32),
    ("int2:8", 8),
    ("uint4:24", 24),
    ("int4:128", 128),
    ("int4:64:f16", 64),
    ("int4:32:e8m0:zp", 32),
    ("int8:32:e4m3:global", 32),
    ("uint8:256:zpafter", 256),
    ("e2m3:32:bf16", 32),
    ("e4m3:128", 128),
    ("e5m2:16", 16),
    ("int8:row", 200),
    ("int3:row:zp", 2048),
    ("int8:row", 8520),
]
SCHEMES = [*QUICK, *(pytest.param(*each, marks=pytest.mark.slow) for each in SLOW)]


def kernels_of(x, scheme):
    with record_kernels() as sources:
        fb.quantize(x, scheme)
    return sources


def is_searched_in_registers(x, scheme):
    return any("fewbits_search_scales" in source for source in kernels_of(x, scheme))


def kernels_on(gpu):
    return emulator.emulated_schemes() if gpu == "cpu" else contextlib.nullcontext()


def assert_bytes_of_the_cpu(x, scheme, gpu, **options):
    expected = fb.quantize(x, scheme, **options)
    with kernels_on(gpu):
        assert_same_bytes(fb.quantize(x.to(gpu), scheme, **options).cpu(), expected)


def close_calls(scheme, shape):
    """Returns pairs of blocks that differ by roundings, but have different best candidates."""
    generator = torch.Generator().manual_seed(0)
    even = torch.rand(shape, generator=generator, dtype=torch.float64) * 1.8 - 0.9
    peaked = even.flip(1) ** 5 / 8
    # All blocks between those two have the same ends, and so the same candidates.
    for x in (even, peaked):
        x[:, 0], x[:, 1] = 1, -0.9
    size = 1 + torch.rand(shape[0], 1, generator=generator)

    def scales(x):
        return fb.quantize((x * size).float(), scheme).scale.float().view(-1, 1)

    first = scales(even)
    for _ in range(30):
        middle = (even + peaked) / 2
        is_same = scales(middle) == first
        even, peaked = middle.where(is_same, even), peaked.where(is_same, middle)
    assert (scales(peaked) != first).any()
    return torch.cat([even * size, peaked * size]).float()


@pytest.mark.parametrize(("scheme", "length"), SCHEMES)
def test_close_calls_go_as_on_the_cpu(scheme, length, gpu):
    """Only exact errors, summed in the CPU's order, tell these candidates apart."""
    scheme += ":mse"
    x = close_calls(scheme, (min(max(8192 // length, 8), 128), length))
    assert is_searched_in_registers(x, scheme)
    assert_bytes_of_the_cpu(x, scheme, gpu)


@pytest.mark.parametrize("scheme", ["e2m1:16:mse", "int4:16:mse"])
def test_errors_that_are_only_roundings_go_as_on_the_cpu(scheme, gpu):
    """The grids of several candidates pass through each block's one nonzero value."""
    # A warp's blocks have one value, so that no other block's tie makes it compute exact errors.
    x = (sample((8, 32 * 16)) > 0) * sample((8, 1), seed=1).abs()
    assert_bytes_of_the_cpu(x, scheme, gpu)


@pytest.mark.parametrize(("scheme", "length"), SCHEMES)
def test_special_blocks_go_as_on_the_cpu(scheme, length, gpu):
    scheme += ":mse"
    sizes = [1e-44, 1e-39, 1e-30, 1e-23, 1e-7, 1e-3, 1e3, 1e9, 1e23, 1e30, 1e37]
    x = sample((len(sizes) + 10, length))
    x[10:] = x[10:].clamp(-30, 30) * torch.tensor(sizes).view(-1, 1)
    x[0], x[1], x[2], x[3], x[4] = 0.0, -0.0, 3.0, x[3].abs(), -x[4].abs()
    # Several candidates decode these without any error.
    x[5] = x[5].sign() * (x[5].abs() > 1) * 6
    x[6] = x[6].round()
    x[7, 3], x[8, -1], x[9, 0] = torch.nan, torch.inf, -torch.inf
    has_global = fb.quantize(x, scheme).global_scale is not None
    for given in (1e-3, 1e-30, 1e30, 0.0) if has_global else (None,):
        assert_bytes_of_the_cpu(x, scheme, gpu, global_scale=given)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(
    ("scheme", "shape"),
    [
        ("nvfp4", (37, 136)),
        ("mxfp4", (37, 136)),
        ("mxfp8", (37, 136)),
        ("int4:128", (70, 256)),
        ("int4:128:zp", (21, 328)),
        ("int8:row", (3, 4096)),
        ("int4:row", (2, 32768)),
        ("int4", (30, 72)),
        ("int4:8x16:f16", (20, 56)),
        ("e4m3:128x128", (130, 152)),
        ("int4:4x40:zp", (2, 6, 96)),
    ],
)
def test_whole_and_short_blocks_go_as_on_the_cpu(scheme, shape, dtype, gpu):
    scheme += ":mse"
    x = sample(shape).to(dtype)
    assert is_searched_in_registers(x, scheme)
    assert_bytes_of_the_cpu(x, scheme, gpu)
    expected = fb.fake_quantize(x, scheme, rounding="toward_zero")
    with kernels_on(gpu):
        assert_same(fb.fake_quantize(x.to(gpu), scheme, rounding="toward_zero"), expected, x)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("scheme", "shape"),
    [("nf4", (3, 128)), ("int4:32:zp", (3, 75)), ("int12:32", (3, 64)), ("int4", (1, 32776))],
)
def test_other_searches_take_the_general_kernel(scheme, shape, gpu):
    x = sample(shape)
    assert not is_searched_in_registers(x, f"{scheme}:mse")
    assert_bytes_of_the_cpu(x, f"{scheme}:mse", gpu)


@pytest.mark.slow
@pytest.mark.parametrize("scheme", [*TUNED, "mxfp8", "int8:32", "e4m3:128x128"])
def test_a_large_tensor_goes_as_on_the_cpu(scheme, cuda):
    """It has enough blocks for close calls to arise by chance, under the GPU's own reciprocal."""
    x = torch.randn(2048, 8192, generator=torch.Generator().manual_seed(0)).bfloat16()
    assert_bytes_of_the_cpu(x, f"{scheme}:mse", cuda)


@pytest.mark.slow
@pytest.mark.parametrize("target", TARGETS)
def test_searches_stay_in_registers(target):
    x = torch.empty(2, 32768, dtype=torch.bfloat16)
    for scheme in TUNED:
        (source,) = (each for each in kernels_of(x, f"{scheme}:mse") if "search_scales" in each)
        binary = compile_kernel(source, target)
        assert (binary.spilled_bytes, binary.stack_bytes) == (0, 0), scheme


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(3, 4864), (2, 32768), (5, 1032), (1025, 528)], ids=str)
def test_few_long_rows_have_more_threads_and_the_same_bytes(shape, gpu):
    x = torch.randn(shape, generator=torch.Generator().manual_seed(0)).bfloat16()
    for scheme in ("e4m3:row", "int4:row:zp"):
        assert_bytes_of_the_cpu(x, scheme, gpu)
