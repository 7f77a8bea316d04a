"""Other threads, forked workers, and settings that someone else has changed."""

import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import fewbits as fb
from fewbits._quant import native
from fewbits._quant.packing import packing_of
from fewbits._quant.recipe import Given, recipe_of
from processes import in_child
from reference import assert_same

TINY = torch.tensor([0, 1e-45, -1e-45, 3e-40, -5e-39, 1e-38, 0.01, 0.3] * 4)
TINY_SCALE = torch.tensor(1e-40, dtype=torch.float64)


@pytest.mark.parametrize(
    ("scheme", "options"),
    [
        ("table[-1,1,77]", {}),
        ("table[0,0.5,77]", {"rounding": "up"}),
        ("table[0,1e-40,-5e-39,77]", {}),
        ("table[0,1e-40,-5e-39,77]", {"overflow": "special"}),
        ("e8m3", {}),
        ("fixed8.140", {}),
        ("e3m1:2:e8m0:rceil", {}),
        ("int8", {"scale": 1e-40}),
        ("int8", {"scale": [1e-40]}),
        ("int8", {"scale": TINY_SCALE}),
        ("nvfp4", {"global_scale": 1e-40}),
    ],
    ids=str,
)
def test_a_format_first_used_under_flush_to_zero(scheme, options):
    def cast(flushes):
        torch.set_flush_denormal(flushes)
        q = fb.quantize(TINY, scheme, **options)
        values = [q.dequantize(), fb.fake_quantize(TINY, scheme, **options), *fb.min_max(TINY[:5])]
        assert bool(TINY[3] * 1 == 0) == flushes
        return str(q.scheme), [value.numpy().tobytes() for value in values]

    assert in_child(cast, True) == in_child(cast, False)


def test_the_default_dtype_and_device_change_nothing():
    x, scale = torch.randn(2, 8), [0.1, 1e-9]
    expected = fb.fake_quantize(x, "int8:row", scale=torch.tensor(scale))
    torch.set_default_dtype(torch.float16)
    try:
        with torch.device("meta"):
            for given in (scale, np.array(scale[::-1])[::-1]):
                assert_same(fb.quantize(x, "int8:row", scale=given).dequantize(), expected)
    finally:
        torch.set_default_dtype(torch.float32)


def test_kernels_release_the_gil():
    x, ticks, done = torch.randn(1 << 21), [], threading.Event()
    recipe = recipe_of(fb.scheme("int4:32:mse"))
    call = (recipe, packing_of(recipe.scheme, x.shape, (0,)), x, x, None, Given())

    def tick():
        while not done.is_set():
            ticks.append(time.sleep(1e-4))

    def ticks_during_a_call():
        before = len(ticks)
        native.fake_quantize(*call)
        return len(ticks) - before

    # With this interval a thread gets the GIL only when another gives it up.
    interval, thread = sys.getswitchinterval(), threading.Thread(target=tick)
    sys.setswitchinterval(100)
    thread.start()
    try:
        assert any(ticks_during_a_call() > 5 for _ in range(20))
    finally:
        done.set()
        sys.setswitchinterval(interval)
        thread.join()


def test_threads_that_all_meet_new_schemes_at_once(device):
    x = torch.randn(40, 1000, device=device)
    schemes = [f"int{bits}:{block}:zp" for bits in (3, 6) for block in (24, 56)] * 8

    def work(scheme):
        w = fb.quantize(x, scheme, rounding="stochastic", seed=3)
        return torch.cat([w.dequantize(), fb.linear(x, w)], 1)

    with ThreadPoolExecutor(16) as pool:
        found = list(pool.map(work, schemes))
    expected = {scheme: work(scheme) for scheme in set(schemes)}
    assert all(torch.equal(y, expected[scheme]) for scheme, y in zip(schemes, found, strict=True))


@pytest.mark.filterwarnings("ignore:.*fork", "ignore:This DataLoader")
def test_forked_workers_of_a_data_loader():
    def work(x):
        # Workers start with one thread. With more, the parent's OpenMP team is what would hang.
        torch.set_num_threads(2)
        w = fb.quantize(x, "nvfp4")
        y = fb.linear(x[:2], w)
        torch.set_num_threads(1)
        return w, y

    data, threads = list(torch.randn(4, 128, 1024)), torch.get_num_threads()
    expected = [work(x) for x in data]
    torch.set_num_threads(threads)
    loader = torch.utils.data.DataLoader(
        data, None, num_workers=2, collate_fn=work, multiprocessing_context="fork", timeout=60
    )
    for (w, y), (own_w, own_y) in zip(loader, expected, strict=True):
        assert_same(w.dequantize(), own_w.dequantize())
        assert_same(y, own_y)
