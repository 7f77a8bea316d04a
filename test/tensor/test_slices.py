"""Slices of quantized tensors: which are views, and what may be written to them."""

import copy
import pickle

import pytest
import torch

import fewbits as fb
from gemm.products import assert_product
from reference import assert_same_bytes, sample

OWN_SCALES = ["e4m3", "int8:row", "uint4:32:zp", "mxfp4", "hif4", "q4_k", "int4:32:had32"]


def shares_every_buffer(part, whole):
    pairs = zip(part._buffers.present(), whole._buffers.present(), strict=True)
    return all(a.untyped_storage().data_ptr() == b.untyped_storage().data_ptr() for a, b in pairs)


@pytest.mark.parametrize("scheme", OWN_SCALES)
@pytest.mark.parametrize("index", [1, slice(1, 3), (2, slice(2, 5)), (0, 3)])
def test_an_expert_or_a_run_of_rows_is_a_view(scheme, index, device):
    x = sample((3, 6, 256)).to(device)
    whole = fb.quantize(x, scheme)
    part = whole[index]
    assert shares_every_buffer(part, whole)
    assert_same_bytes(part, fb.quantize(x[index], scheme))

    x[index] = sample(x[index].shape, 1).to(device)
    fb.quantize(x[index], scheme, out=part)
    assert_same_bytes(whole, fb.quantize(x, scheme))
    whole[index] = fb.quantize(-x[index], scheme)
    x[index] *= -1
    assert_same_bytes(whole, fb.quantize(x, scheme))
    fb.quantize(2 * x, scheme, out=whole)
    assert torch.equal(part.dequantize(), fb.fake_quantize(2 * x[index], scheme))


def test_a_shared_scale_must_stay_as_it_is(device):
    x = sample((3, 4, 32)).to(device)
    whole = fb.quantize(x, "nvfp4")
    before, part = whole.dequantize(), whole[1]
    assert shares_every_buffer(part, whole)
    with pytest.raises(ValueError, match="quantize with global_scale="):
        fb.quantize(100 * x[1], "nvfp4", out=part)
    with pytest.raises(ValueError, match="must keep the scheme"):
        part.copy_(fb.quantize(x[1], "mxfp4"))
    with pytest.raises(ValueError, match="delete or clone the slice first"):
        whole.copy_(fb.quantize(x, "mxfp4"))
    assert torch.equal(whole.dequantize(), before)
    fb.quantize(x[0], "nvfp4", global_scale=part.global_scale, out=part)
    assert torch.equal(whole.dequantize(), before[[0, 0, 2]])


def test_rows_that_share_a_tile_cannot_change_its_scale():
    whole = fb.quantize(sample((8, 8)), "e4m3:4x4")
    with pytest.raises(ValueError, match="shares its scales"):
        whole[:2].copy_(fb.quantize(torch.ones(2, 8), "e4m3:4x4"))
    whole[4:].copy_(fb.quantize(torch.ones(4, 8), "e4m3:4x4"))
    assert torch.equal(whole.dequantize()[4:], torch.ones(4, 8))


@pytest.mark.parametrize("scheme", ["nvfp4", "uint4:32:zp", "q4_k"])
def test_a_slice_is_stored_and_multiplied_on_its_own(scheme, device, tmp_path):
    whole = fb.quantize(sample((9, 256)).to(device), scheme)
    part, expected = whole[1:4], whole.dequantize()[1:4]
    fb.save({"part": part}, tmp_path / "part")
    loaded = fb.load(tmp_path / "part", device)["part"]
    for twin in (loaded, part.clone(), copy.deepcopy(part), pickle.loads(pickle.dumps(part))):
        assert torch.equal(twin.dequantize(), expected)
        assert twin.nbytes == part.nbytes == fb.quantize(expected, scheme).nbytes
    x = sample((2, 256)).to(device)
    assert_product(fb.linear(x, part), x, expected.t())
    # A misaligned slice may get another kernel, so only sums of one term must have the same bits.
    each = torch.eye(256, device=device)
    assert torch.equal(fb.linear(each, part), fb.linear(each, loaded))


@pytest.mark.parametrize("scheme", ["hif4", "q4_k", "int4:32:had64"])
def test_levels_follow_every_rearrangement(scheme, device):
    q = fb.quantize(sample((4, 6, 512)).to(device), scheme)
    for change in (
        lambda x: x.permute(2, 0, 1),
        lambda x: x.mT.contiguous(),
        lambda x: x.view(24, 512),
        lambda x: x.view(4, 12, 256),
        lambda x: x[:, ::2],
        lambda x: x[..., 256:],
        lambda x: x.index_select(0, torch.tensor([3, 3, 0], device=device)),
        lambda x: torch.cat([x, x[:, :2]], 1),
        lambda x: torch.cat([x, x], -1),
        lambda x: torch.stack([x[0], x[3]]),
    ):
        found = change(q)
        assert isinstance(found, fb.QuantizedTensor)
        assert torch.equal(found.dequantize(), change(q.dequantize()))
    with pytest.raises((ValueError, TypeError, RuntimeError), match="does not respect the blocks"):
        q[..., 8:300]
