"""What the tests of quantization share."""

import contextlib
from unittest import mock

import numpy as np
import torch

import fewbits as fb
import reference
from fewbits._quant import eager, portable

SEED, OFFSET = 2**63 + 11, 2**35 - 5


@contextlib.contextmanager
def without_kernels():
    with mock.patch.object(eager, "backend_for", return_value=portable):
        yield


def both_ways(x, scheme, dtype=torch.float32, **options):
    yield fb.fake_quantize(x, scheme, **options, out_dtype=dtype)
    yield fb.quantize(x, scheme, **options).dequantize(dtype)


def assert_kernels_match_the_portable_path(inputs, scheme, backends):
    with without_kernels():
        expected = [fb.quantize(x, scheme) for x in inputs]
        values = [q.dequantize() for q in expected]
    for device in backends():
        for x, q, y in zip(inputs, expected, values, strict=True):
            reference.assert_same_bytes(fb.quantize(x.to(device), scheme), q)
            for found in both_ways(x.to(device), scheme, x.dtype):
                reference.assert_same(found, y, x)


def close_calls(count, dtype, random_bits=32, offset=OFFSET):
    """Fractions at and around each element's threshold, and whether they reach it."""
    r = reference.random_bits((count,), SEED, offset) >> (32 - random_bits)
    threshold = 1 - (r + 0.5) / 2**random_bits
    generator = np.random.default_rng(0)
    distance = generator.choice([0, 2**-33, 2**-25, 2**-20, 2**-17, 2**-16, 2**-15, 0.3], count)
    fraction = torch.from_numpy(threshold + distance * generator.choice([-1, 1], count))
    # Long runs have no close call, so that they take the quick way.
    fraction[count // 2 :] = torch.from_numpy(generator.random(count - count // 2))
    fraction = fraction.clamp(0, 1).to(dtype)
    return fraction, fraction.double() >= torch.from_numpy(threshold)
