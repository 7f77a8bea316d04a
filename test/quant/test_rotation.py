"""The seeded Hadamard rotation of a scheme."""

import pytest
import scipy.linalg
import torch

import fewbits as fb
from quant.checks import assert_kernels_match_the_portable_path
from reference import sample

ROTATED = [
    *("int4:128:had128", "nvfp4:had16", "hif4:had64:seed7", "uint4:32:zp:had32"),
    *("int4:64:mse:had1024", "e4m3:8x8:had8:along0", "q4_k:had256", "int8:had2"),
]


def matrix_of(scheme, size):
    """Reads R from the codes of a scheme that rounds nothing."""
    codes = fb.quantize(torch.eye(size), scheme, scale=1.0).codes()
    return codes.to(torch.int32).view(torch.float32)


def test_a_plain_cast_can_be_rotated(device):
    x = torch.randn(4, 32, device=device)
    expected = fb.fake_quantize(x, "e4m3:tensor:had16", scale=1.0)
    assert torch.equal(fb.fake_quantize(x, "e4m3:had16"), expected)
    assert torch.equal(fb.quantize(x, "e4m3:had16").dequantize(), expected)


def test_it_is_signs_and_then_sylvesters_matrix(everywhere):
    for _ in everywhere():
        found = matrix_of("f32:had64", 64)
        signs = found[:, :1].sign()
        assert torch.equal(found, signs * torch.from_numpy(scipy.linalg.hadamard(64)).float() / 8)
    # SplitMix64 from the state 0 gives e220..., 6e78..., 06c4..., f88b... and 1b39....
    assert signs[:5].flatten().tolist() == [-1, 1, 1, -1, 1]
    assert not torch.equal(matrix_of("f32:had64:seed1", 64)[:, :1].sign(), signs)


def test_what_is_left_of_a_row_is_cut_into_powers_of_two():
    parts = [matrix_of(f"f32:had{run}", run) for run in (16, 16, 8, 2)]
    expected = torch.block_diag(*parts, parts[0][:1, :1].sign())
    assert torch.equal(matrix_of("f32:had16", 43), expected)


@pytest.mark.parametrize("scheme", ROTATED)
def test_every_back_end_gives_the_same_bytes(scheme, backends):
    inputs = [sample((8, 2048)), sample((7, 333)).bfloat16(), sample((2, 128, 9)).half().mT]
    assert_kernels_match_the_portable_path(inputs, scheme, backends)


def test_values_come_back_in_their_own_basis(device):
    x = sample((5, 300)).to(device)
    torch.testing.assert_close(fb.fake_quantize(x, "f32:had128", scale=1.0), x)


def test_it_helps_with_outliers():
    torch.manual_seed(0)
    x = torch.distributions.StudentT(3).sample((256, 1024))
    assert fb.snr("int4:128:mse:had128", x) > fb.snr("int4:128:mse", x) + 5


def test_clip_grad_is_refused():
    with pytest.raises(ValueError, match="clamps rotated values"):
        fb.fake_quantize(torch.ones(8, requires_grad=True), "int4:had8", clip_grad=True)
