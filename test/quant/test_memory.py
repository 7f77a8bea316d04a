"""Tensors that share memory, lie at odd addresses, or have lost their storage."""

import pytest
import torch

import fewbits as fb
from processes import in_child
from reference import assert_same

# Several tasks long, so that a write comes before a later read.
SHAPE = (64, 2048)


def positive(device):
    return torch.rand(SHAPE, device=device) + 1


@pytest.mark.parametrize(
    ("scheme", "argument", "view"),
    [
        ("e4m3:row", "scale", lambda out: out[0, :64]),
        ("int8:row", "zero_point", lambda out: out[0, :64]),
        ("nvfp4", "global_scale", lambda out: out[0, 0]),
        ("e4m3", "seed", lambda out: out.view(torch.int64)[0, 0]),
    ],
)
@pytest.mark.parametrize("is_in_place", [False, True])
def test_what_is_given_may_lie_in_out(scheme, argument, view, is_in_place, device):
    x, options = positive(device), {"rounding": "stochastic", "seed": 1}
    out = x if is_in_place else positive(device)
    expected = fb.fake_quantize(x, scheme, **options | {argument: view(out).clone()})
    assert_same(fb.fake_quantize(x, scheme, **options | {argument: view(out)}, out=out), expected)


def test_out_may_be_another_view_of_x(device):
    for view in (torch.t, lambda x: x.view(torch.float16)):
        x = torch.randn(256, 256, dtype=torch.bfloat16, device=device)
        expected = fb.fake_quantize(x, "e4m3:32", out_dtype=view(x).dtype)
        assert_same(fb.fake_quantize(x, "e4m3:32", out=view(x)), expected)


def test_a_quantized_tensors_own_buffers_as_x_and_as_out(device):
    q = fb.quantize(positive(device), "int8:1")
    expected = fb.fake_quantize(q.scale, "int8:1")
    assert_same(fb.quantize(q.scale, "int8:1", out=q).dequantize(), expected)
    upper_half = q.scale.view(torch.bfloat16).view(2, *SHAPE)[1]
    assert_same(q.dequantize(out=upper_half), expected.bfloat16())


def test_an_out_whose_elements_overlap_is_refused(device):
    x, room = torch.randn(5, 8, device=device), torch.zeros(12, device=device)
    for out in (room[:8].expand(5, 8), room.unfold(0, 8, 1)):
        with pytest.raises(ValueError, match="fake_quantize: the elements of out overlap"):
            fb.fake_quantize(x, "e4m3", out=out)
        with pytest.raises(ValueError, match="dequantize: the elements of out overlap"):
            fb.quantize(x, "e4m3").dequantize(out=out)
    assert not room.any()


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64], ids=str)
def test_elements_that_start_at_an_odd_byte(dtype):
    def misaligned(x):
        memory = bytearray(x.nbytes + 1)
        return torch.frombuffer(memory, dtype=x.dtype, offset=1).view(x.shape).copy_(x)

    x, scale = torch.randn(8, 64, dtype=dtype), torch.rand(8)
    expected = fb.fake_quantize(x, "int8:row", scale=scale)
    odd = {"x": misaligned(x), "scheme": "int8:row", "scale": misaligned(scale)}
    assert_same(fb.fake_quantize(**odd, out=misaligned(x)), expected)
    assert_same(fb.quantize(**odd).dequantize(out=misaligned(x)), expected)
    assert fb.min_max(misaligned(x)) == (x.min(), x.max())
    for product, y in [(fb.linear, x), (fb.conv1d, x.view(8, 1, 64))]:
        # A view that is aligned to its elements alone must not stand in for the odd one.
        shifted = torch.cat([y.new_zeros(1), y.flatten()])[1:].view(y.shape)
        expected = product(shifted, shifted)
        assert torch.equal(product(misaligned(y), misaligned(y)), expected)


def packed(x, scheme):
    return fb.from_codes(x.view(torch.int8), scheme, scale=1.0)


LOSING = {
    "x": lambda x, lose: (lose(), fb.quantize(x, "mxfp4")),
    "out": lambda x, lose: (lose(), fb.fake_quantize(torch.ones(SHAPE), "e4m3", out=x)),
    "codes": lambda x, lose: (packed(x, "int8"), lose())[0].dequantize(),
    "input": lambda x, lose: (fb.linear(x, x), lose(), fb.linear(x, torch.ones(SHAPE))),
    "weight": lambda x, lose: (fb.linear(x, x), lose(), fb.linear(torch.ones(SHAPE), x)),
}


@pytest.mark.parametrize("role", LOSING)
@pytest.mark.parametrize("bytes_left", [0, 8 * SHAPE[0] * SHAPE[1] - 1])
def test_a_storage_that_was_freed_or_shrunk_is_not_read(role, bytes_left):
    def call():
        torch.set_num_threads(1)
        x = torch.ones(2, *SHAPE)[1]
        # The second is torch's own refusal, where it has no exchange API.
        refusals = f"holds {bytes_left}: it was freed or resized|storage of size {bytes_left}"
        refusals += "|has no memory behind it" * (bytes_left == 0)
        with pytest.raises((ValueError, RuntimeError), match=refusals):
            LOSING[role](x, lambda: x.untyped_storage().resize_(bytes_left))

    assert in_child(call) is None


def test_a_result_large_enough_for_huge_pages():
    x = torch.tensor([1.1, -3.0]).repeat(2**22 + 5)
    assert torch.equal(fb.fake_quantize(x, "e5m2"), x.round())


def test_the_limit_on_axes():
    x = torch.randn([1] * 62 + [2, 32])
    assert_same(
        fb.quantize(x, "mxfp4").dequantize().flatten(), fb.fake_quantize(x.flatten(), "mxfp4")
    )
    for function in (fb.quantize, fb.fake_quantize):
        with pytest.raises(ValueError, match="65 axes, and the limit is 64"):
            function(x[None], "mxfp4")
