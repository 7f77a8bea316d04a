"""GGUF's formats, against the gguf package and figures from llama.cpp."""

import gguf
import numpy as np
import pytest
import torch

import fewbits as fb
from quant.checks import both_ways
from reference import assert_same, sample

# These are from ggml_quantize_chunk of llama.cpp b9222, on the data of the test that uses them.
LLAMA_CPP_SNR = {
    **{"q2_k": 10.52, "q3_k": 16.42, "q4_k": 22.90, "q5_k": 28.84, "q6_k": 35.02},
    **{"iq4_nl": 22.37, "iq4_xs": 22.30},
}
ONE_LEVEL = ["q4_0", "q4_1", "q5_0", "q5_1", "q8_0"]


def kind_of(name):
    return gguf.GGMLQuantizationType[name.upper()]


def fields(data, bits, lane):
    """Unpacks a block's bytes in GGUF's order: each `lane` bytes give their lowest fields first."""
    shifts = np.arange(0, 8, bits)[:, None]
    found = data.reshape(len(data), -1, 1, lane).astype(np.int64) >> shifts & (1 << bits) - 1
    return found.reshape(len(data), -1)


def half(data):
    return data.copy().view(np.float16).astype(np.float32)


def six_bit_pairs(data):
    """Returns the eight scales and the eight minima that Q4_K and Q5_K keep in 12 bytes."""
    scales, minima, rest = np.split(data.astype(np.int64), 3, 1)
    return (
        np.hstack([scales & 63, rest & 15 | scales >> 6 << 4]),
        np.hstack([minima & 63, rest >> 4 | minima >> 6 << 4]),
    )


def parsed(name, blocks):
    """Returns the codes, the levels of scales and the levels of biases of GGUF's blocks."""

    def cut(*sizes):
        return np.split(blocks, np.cumsum(sizes), 1)

    if name == "q2_k":
        pairs, low, d, least = cut(16, 64, 2)
        return fields(low, 2, 32), (pairs & 15, half(d)), (pairs >> 4, -half(least))
    if name == "q3_k":
        high, low, scale_low, scale_high, d = cut(32, 64, 8, 4)
        scales = (fields(scale_low, 4, 8) | fields(scale_high, 2, 4) << 4) - 32
        return (fields(low, 2, 32) | fields(high, 1, 32) << 2) - 4, (scales, half(d)), ()
    if name in ("q4_k", "q5_k"):
        d, least, pairs, high, low = cut(2, 2, 12, 32 * (name == "q5_k"))
        codes = fields(low, 4, 32) | (fields(high, 1, 32) << 4 if high.size else 0)
        scales, minima = six_bit_pairs(pairs)
        return codes, (scales, half(d)), (minima, -half(least))
    if name == "q6_k":
        low, high, scales, d = cut(128, 64, 16)
        codes = (fields(low, 4, 64) | fields(high, 2, 32) << 4) - 32
        return codes, (scales.view(np.int8), half(d)), ()
    if name == "iq4_nl":
        d, low = cut(2)
        return fields(low, 4, 16), (half(d),), ()
    d, scale_high, scale_low, low = cut(2, 2, 4)
    scales = (fields(scale_low, 4, 1) | fields(scale_high, 2, 1) << 4) - 32
    return fields(low, 4, 16), (scales, half(d)), ()


@pytest.mark.parametrize("name", [*ONE_LEVEL, *LLAMA_CPP_SNR])
def test_sizes(name):
    length, size = gguf.GGML_QUANT_SIZES[kind_of(name)]
    assert fb.quantize(torch.ones(4, 512), name).nbytes == 4 * 512 // length * size


@pytest.mark.parametrize("name", ONE_LEVEL)
def test_quantizing_gives_the_values_of_gguf(name, everywhere):
    x = torch.cat([sample((32, 256)), sample((32, 256), 1).bfloat16().float()])
    x[0], x[1], x[2] = 0, x[1].abs(), (4 * x[2]).round()
    expected = gguf.dequantize(gguf.quantize(x.numpy(), kind_of(name)), kind_of(name))
    for device in everywhere():
        for found in both_ways(x.to(device), name):
            assert torch.equal(found.cpu(), torch.from_numpy(expected))


@pytest.mark.parametrize("name", LLAMA_CPP_SNR)
def test_any_blocks_decode_as_in_gguf(name, everywhere):
    # No byte has the five ones that would make a float16 infinite or NaN.
    size = gguf.GGML_QUANT_SIZES[kind_of(name)][1]
    blocks = np.random.default_rng(0).integers(0, 256, (64, size), np.uint8)
    blocks[blocks & 0x7C == 0x7C] ^= 0x40
    codes, *chains = parsed(name, blocks)
    for device in everywhere():
        scales, biases = (tuple(torch.tensor(x, device=device).float() for x in c) for c in chains)
        q = fb.from_codes(
            torch.tensor(codes, device=device), name, scale=scales, bias=biases or None
        )
        assert_same(q.dequantize() + 0.0, gguf.dequantize(blocks, kind_of(name)) + np.float32(0))


@pytest.mark.parametrize("name", LLAMA_CPP_SNR)
def test_the_search_is_as_good_as_that_of_llama_cpp(name):
    x = torch.randn(256, 1024, generator=torch.Generator().manual_seed(0))
    assert fb.snr(name, x) >= LLAMA_CPP_SNR[name]
