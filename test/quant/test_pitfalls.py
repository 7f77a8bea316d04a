"""Faults that users of other low-precision libraries have met."""

import os
import subprocess
import sys
import threading

import numpy as np
import pytest
import torch

import fewbits as fb
from reference import ROUNDINGS, assert_same

NAN, INF = float("nan"), float("inf")
SCALED = [
    "int8",
    "e4m3:row",
    "int4:32:zp",
    "mxfp8",
    "mxfp4",
    "nvfp4",
    "nf4",
    "e4m3:2x16",
    "int4:mse",
]


def both(values, scheme, device, **options):
    """The fake-quantized values, once they are known to equal the packed ones but for NaN."""
    x = torch.as_tensor(values, device=device)
    fake, packed = fb.fake_quantize(x, scheme, **options), fb.quantize(x, scheme, **options)
    assert_same(packed.dequantize()[~x.isnan()], fake[~x.isnan()])
    return fake


def test_ties(backend):
    x = [1 + 2.0**-11, 1 + 3 * 2.0**-11]
    assert_same(both(x, "e5m10", backend), [1, 1 + 2.0**-9])
    assert_same(both(x, "e5m10", backend, rounding="nearest_away"), [1 + 2.0**-10, 1 + 2.0**-9])


def test_one_rounding(backend):
    assert_same(both([2.500004, 2.5, NAN], "e2m1", backend), [3, 2, NAN])
    assert_same(both(np.array([2.5 + 2.0**-50]), "e2m1", backend), [3])


@pytest.mark.parametrize("rounding", ROUNDINGS)
def test_no_bits_to_drop(rounding, backend):
    x = [3.0, -(2.0**-149), 1 + 2.0**-23]
    assert_same(both(x, fb.Float(8, 23), backend, rounding=rounding, seed=0), x)


def test_infinity_to_integer(backend):
    x = torch.tensor([INF, -INF, 1e30], device=backend)
    assert fb.quantize(x, "int8", scale=1, zero_point=0).codes().tolist() == [127, -128, 127]


def test_overflow_rules(backend):
    x = [448.0, 464, 465, 1000, -1000]
    assert_same(both(x, "e4m3", backend), [448, 448, 448, 448, -448])
    assert_same(both(x, "e4m3", backend, overflow="special"), [448, 448, NAN, NAN, NAN])


@pytest.mark.parametrize(("scheme", "scale", "value"), [("mxfp8", 2, 896), ("mxfp8:rceil", 4, 960)])
def test_mx_scale_rules(scheme, scale, value, backend):
    q = fb.quantize(torch.tensor([957.0] + [1.0] * 31, device=backend), scheme)
    assert (q.scale.float().item(), q.dequantize()[0].item()) == (scale, value)


def test_subnormal_results(backend):
    x = [1e-6, 2.0**-25, 3 * 2.0**-25]
    assert_same(both(x, "e5m10", backend), [17 * 2.0**-24, 0, 2.0**-23])


def test_ends_of_the_e8m0_scale(backend):
    ones = torch.ones(2, 32, device=backend).to(torch.float8_e4m3fn)
    q = fb.from_codes(
        ones, "mxfp8", scale=torch.tensor([0, 255], dtype=torch.uint8, device=backend)
    )
    assert_same(q.dequantize()[:, 0], [2.0**-127, NAN])


@pytest.mark.parametrize("scheme", SCALED)
def test_all_zero_blocks(scheme, backend):
    x = torch.tensor([[0.0] * 32, [1.0] * 32], device=backend)
    for data in (x, 0 * x):
        assert fb.quantize(data, scheme).scale.float().isfinite().all()
        assert_same(both(data, scheme, backend)[0], data[0])
    assert_same(both(x, "e4m3:row", backend), x)


def test_scale_underflow_with_half_input(backend):
    x = torch.tensor([0, 0, 0.1, 0.1], dtype=torch.float16, device=backend)
    q = fb.quantize(x, "e5m2:row")
    assert q.view(torch.float8_e5m2).float().tolist() == [0, 0, 57344, 57344]
    assert torch.equal(q.dequantize(), x)


def test_stochastic_rounding_is_unbiased(backend):
    x = torch.tensor([6.0] + [2.25] * 15).repeat(65536, 1)
    y = both(x, "nvfp4", backend, global_scale=1.0, rounding="stochastic", seed=1)
    assert (y[:, 0] == 6).all()
    assert y[:, 1:].unique().tolist() == [2, 3]
    assert abs(y[:, 1:].mean().item() - 2.25) < 0.003


def test_a_slice_with_its_offset_gets_the_bits_of_the_whole(backend):
    x = torch.randn(40, 37, device=backend)
    whole = both(x, "int4:row", backend, rounding="stochastic", seed=9)
    seed = torch.tensor(9, device=backend)
    part = both(x[11:], "int4:row", backend, rounding="stochastic", seed=seed, offset=11 * 37)
    assert_same(part, whole[11:])


def test_no_seed_follows_the_generator_of_torch(device):
    x = torch.randn(999, device=device)
    draws = []
    for _ in range(2):
        torch.manual_seed(4)
        draws += [fb.fake_quantize(x, "e2m1", rounding="stochastic") for _ in range(2)]
    assert torch.equal(draws[0], draws[2])
    assert not torch.equal(draws[0], draws[1])


@pytest.mark.parametrize("scheme", ["hif8", *SCALED])
def test_any_strides(scheme, device):
    x = torch.randn(3, 4, 6, 33, device=device)
    views = [
        x[:, ::2],
        x.flatten()[1:].view(5, -1),
        x.contiguous(memory_format=torch.channels_last),
        x[0, 0].expand(4, 6, 33),
        x.flatten()[:200].unfold(0, 32, 3),
        torch.complex(x, x).conj().imag,
    ]
    for view in views:
        assert_same(
            both(view, scheme, device), both(view.resolve_neg().contiguous(), scheme, device)
        )
    assert fb.fake_quantize(views[2], "int8:axis1").stride() == views[2].stride()


@pytest.mark.parametrize("scheme", ["hif8", *SCALED])
@pytest.mark.parametrize("shape", [(0, 64), (3, 0), (0, 0)])
def test_empty_input(scheme, shape, device):
    x = torch.randn(32, 64, device=device)
    before = both(x, scheme, device)
    assert both(x.new_empty(shape), scheme, device).shape == shape
    assert fb.quantize(x.new_empty(shape), scheme).codes().shape == shape
    assert_same(both(x, scheme, device), before)


@pytest.mark.parametrize("scheme", ["e4m3", "int8", "int4:row:zp", "mxfp4", "nvfp4"])
def test_no_axes(scheme, device):
    x = torch.tensor(1.3, device=device)
    assert_same(both(x, scheme, device), both(x[None], scheme, device)[0])
    assert fb.quantize(x, scheme).codes().shape == ()


def test_partial_last_block(backend):
    x = torch.tensor([7.0] * 64 + [0.875] + [1e30] * 63, device=backend)[:65]
    assert fb.quantize(x, "int4[-7,7]:64").scale.tolist() == [1, 0.125]
    assert_same(both(x, "int4[-7,7]:64", backend), x)


@pytest.mark.parametrize("length", [1, 7, 65, 1031])
@pytest.mark.parametrize("scheme", ["e4m3", "int3:16", "mxfp4", "int8:zp"])
def test_nothing_is_written_past_the_end(scheme, length, backend):
    x, room = torch.randn(length, device=backend), torch.full((length + 65,), 99.0, device=backend)
    fb.fake_quantize(x, scheme, out=room[1:-64])
    fb.quantize(x, scheme).dequantize(out=room[1:-64])
    assert (room[0] == 99) and (room[-64:] == 99).all()


def test_more_than_two_to_the_31_elements(device):
    if device == "cpu" and os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") < 12 << 30:
        pytest.skip("needs 6 GB of memory")
    # Pages that were never written are all the same page of zeros.
    x = torch.from_numpy(np.zeros(2**31 + 65536, np.float16)) if device == "cpu" else None
    x = torch.zeros(2**31 + 65536, dtype=torch.float16, device=device) if x is None else x
    x[-64:] = torch.randn(64)
    for scheme in ("mxfp4", "int4"):
        whole, alone = fb.quantize(x, scheme), fb.quantize(x[-64:], scheme)
        assert torch.equal(whole.view(torch.uint8)[-32:], alone.view(torch.uint8))
        assert_same(whole[-64:].dequantize(), alone.dequantize())
        del whole


def test_the_tensor_picks_the_gpu(cuda):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    y = fb.fake_quantize(torch.tensor([1.0, 2, 3], device="cuda:1"), "e5m2")
    assert (y.tolist(), y.device.index, torch.cuda.current_device()) == ([1, 2, 3], 1, 0)


@pytest.mark.parametrize("scheme", ["mxfp4", "nvfp4", "int4:zp", "e2m1"])
def test_cuda_graphs(scheme, cuda):
    x, graph = torch.randn(64, 128, device=cuda), torch.cuda.CUDAGraph()
    # Not warmed up, so the kernels are compiled and loaded during the capture.
    with torch.cuda.graph(graph):
        y, ends = fb.quantize(x, scheme).dequantize(), fb.min_max(x)
        noisy = fb.fake_quantize(x, "int4", scale=0.5, rounding="stochastic")
    x.normal_()
    graph.replay()
    assert_same(y, fb.fake_quantize(x.cpu(), scheme))
    assert ends == (x.min(), x.max())
    first = noisy.clone()
    graph.replay()
    assert not torch.equal(first, noisy)


def test_kernels_follow_the_current_stream_and_never_wait(cuda):
    x, side = torch.zeros(2**20, device=cuda), torch.cuda.Stream()
    fb.quantize(x.fill_(0), "nvfp4").dequantize()
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        torch.cuda._sleep(10**9)
        y = fb.quantize(x.fill_(3), "nvfp4").dequantize()
        assert not side.query()
    side.synchronize()
    assert (y == 3).all()


def test_memory_beyond_input_and_output(cuda):
    x = torch.randn(4096, 4096, dtype=torch.bfloat16, device=cuda)
    for scheme in ("int8", "int8:row", "int4:128:zp", "e4m3:128x128", "mxfp4", "nvfp4"):
        q, y = fb.quantize(x, scheme), torch.empty_like(x)
        torch.cuda.reset_peak_memory_stats()
        fb.quantize(x, scheme, out=q).dequantize(out=y)
        fb.fake_quantize(x, scheme, out=y)
        assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() < x.nbytes / 100


def test_many_threads(device):
    x = torch.randn(64, 2048, device=device)
    expected, found = fb.fake_quantize(x.cpu(), "int5:64:zp"), []
    threads = [
        threading.Thread(target=lambda: found.append(fb.fake_quantize(x, "int5:64:zp").cpu()))
        for _ in range(8)
    ]
    [thread.start() for thread in threads]
    [thread.join() for thread in threads]
    assert [torch.equal(y, expected) for y in found] == [True] * 8


def test_any_count_of_threads_and_flush_to_zero():
    x = torch.randn(300, 1000) * 1e-39
    expected, threads = fb.fake_quantize(x, "nvfp4"), torch.get_num_threads()
    try:
        torch.set_flush_denormal(True)
        found = []
        for count in (1, 3):
            torch.set_num_threads(count)
            found.append(fb.fake_quantize(x, "nvfp4"))
    finally:
        torch.set_flush_denormal(False)
        torch.set_num_threads(threads)
    assert expected.any()
    assert all(torch.equal(y, expected) for y in found)


def test_it_needs_no_tools_and_works_in_a_forked_child():
    script = """
import os, torch, fewbits as fb
x = torch.full((1 << 20,), 1.1)
assert fb.fake_quantize(x, "e5m2")[0] == 1
assert open("/proc/self/maps").read().count("libcuda.so") == 0 or torch.version.cuda
if os.fork() == 0:
    os._exit(int(fb.fake_quantize(x, "e5m2")[-1] != 1))
assert os.wait()[1] == 0
"""
    subprocess.run(
        [sys.executable, "-c", script], env=os.environ | {"PATH": ""}, check=True, timeout=120
    )
