"""Rearranging a QuantizedTensor gives what rearranging its values gives."""

import copy
import io
import pickle

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, strategies as st

import fewbits as fb
import strategies
from reference import assert_same

SCHEMES = ["e3m2", "int8", "int4:row:zp", "int3:16:zp", "mxfp6", "nvfp4", "e4m3:4x32", "nf4:axis0"]


def quantized(scheme, device, shape=(8, 64), dtype=torch.float32):
    x = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    return fb.quantize(x.to(device, dtype), scheme)


def assert_equal(a, b):
    assert isinstance(a, fb.QuantizedTensor)
    assert (a.scheme, a.dtype) == (b.scheme, b.dtype)
    assert_same(a.codes(), b.codes())
    assert_same(a.dequantize(), b.dequantize())


@pytest.mark.parametrize(
    ("scheme", "bits"),
    [
        ("e3m2", 6),
        ("uint1:none", 1),
        ("mxfp6", 6.25),
        ("mxfp4", 4.25),
        ("int4:128:zp:f16", 4 + 20 / 128),
    ],
)
def test_codes_take_their_true_width(scheme, bits):
    assert quantized(scheme, "cpu", (64, 128)).nbytes == 64 * 128 * bits / 8


def test_the_bit_stream_is_little_endian_and_rows_are_padded(backend):
    q = fb.from_codes(torch.tensor([[1, 2, -1], [-4, 3, 0]], device=backend), "int3:none")
    assert q.view(torch.uint8).tolist() == [[0b11_010_001, 0b1], [0b00_011_100, 0]]


@pytest.mark.parametrize("bits", [*range(1, 18), 23, 24, 25, 31, 32])
def test_codes_of_any_width(bits, backend):
    codes = torch.randint(2**bits, (3, 1101), generator=torch.Generator().manual_seed(0))
    q = fb.from_codes((codes - 2 ** (bits - 1)).to(backend), fb.Fixed(bits, 0))
    assert torch.equal(q.codes().long().cpu(), codes - 2 ** (bits - 1))
    stream = sum((int(code) ^ 1 << (bits - 1)) << (bits * i) for i, code in enumerate(codes[2]))
    assert int.from_bytes(bytes(q.view(torch.uint8)[2].tolist()), "little") == stream


@pytest.mark.parametrize("scheme", SCHEMES)
def test_copies(scheme, device):
    q = quantized(scheme, device, dtype=torch.bfloat16).t()
    file = io.BytesIO()
    torch.save({"q": q}, file)
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=True, map_location="cpu")["q"]
    twins = [q.clone(), q.contiguous(), copy.deepcopy(q), pickle.loads(pickle.dumps(q)), loaded]
    twins += [q.to("cpu", copy=True).to(device), torch.empty_like(q).copy_(q)]
    for twin in twins:
        assert_equal(twin, q)
        assert twin.view(torch.uint8).data_ptr() != q.view(torch.uint8).data_ptr()
    assert_same(q.float().dequantize(), q.dequantize(torch.float32))
    assert torch.equal(q, q.clone())


CHANGES = {
    "t": lambda x: x.t(),
    "T twice": lambda x: x.T.T,
    "unsqueeze": lambda x: x[None, :, None].permute(2, 3, 0, 1).squeeze(),
    "split rows": lambda x: x.view(2, 4, 64),
    "rows": lambda x: x[4:],
    "a row": lambda x: x[-3],
    "an element": lambda x: x[5, 37],
    "nothing": lambda x: x[4:4],
    "columns": lambda x: x[:, 32:57],
    "columns of t": lambda x: x.t()[32:],
    "chunk": lambda x: x.chunk(2, 1)[1],
    "unbind": lambda x: x.unbind()[2],
    "index": lambda x: x[torch.tensor([7, 0, -2])],
    "index columns": lambda x: x.index_select(1, torch.tensor([63, 2, 40], device=x.device)),
    "cat rows": lambda x: torch.cat([x, x[:4].t().contiguous().t(), x]),
    "cat columns": lambda x: torch.cat([x[:, 32:], x[:, :19]], -1),
    "stack": lambda x: torch.stack([x, x]),
}


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("change", CHANGES)
def test_changes_that_respect_blocks(scheme, change, device):
    q = quantized(scheme, device)
    if (scheme, change) == ("e4m3:4x32", "unsqueeze"):
        with pytest.raises(ValueError, match="does not respect"):
            CHANGES[change](q)
        return
    changed = CHANGES[change](q)
    assert isinstance(changed, fb.QuantizedTensor)
    assert_same(changed.dequantize(), CHANGES[change](q.dequantize()))
    assert_same(changed.codes(), CHANGES[change](q.codes()))


@given(st.data())
@strategies.examples(300)
def test_any_change_is_right_or_refused(device, data):
    q = quantized(data.draw(strategies.schemes(3)), device, (4, 6, 16))
    values = q.dequantize()
    for _ in range(4):
        axis = data.draw(st.integers(0, q.dim() - 1))
        order = data.draw(st.permutations(range(q.dim())))
        start, step = data.draw(st.integers(0, q.shape[axis] - 1)), data.draw(st.integers(1, 2))
        width = data.draw(st.sampled_from([n for n in range(1, 99) if q.numel() % n == 0]))
        changes = [
            lambda x, order=order: x.permute(order),
            lambda x, width=width: x.reshape(-1, width),
            lambda x, axis=axis: x.unsqueeze(axis),
            lambda x, axis=axis: torch.cat([x, x], axis),
            lambda x, index=(slice(None),) * axis + (slice(start, None, step),): x[index],
        ]
        change = data.draw(st.sampled_from(changes))
        try:
            q = change(q)
        except ValueError as error:
            assert "dequantize" in str(error)
            continue
        values = change(values)
        assert_same(q.dequantize(), values)
        assert_same(pickle.loads(pickle.dumps(q)).dequantize(), values)


def test_schemes_follow_the_axes():
    assert str(quantized("int8:row", "cpu").t().scheme) == "int8:row:along0"
    assert str(quantized("int8:row", "cpu").t().t().scheme) == "int8:row"
    assert str(quantized("int8:row", "cpu").flatten().scheme) == "int8:64"
    assert str(quantized("int8:axis0", "cpu").view(8, 4, 4, 4).scheme) == "int8:axis0"
    assert str(quantized("e4m3:4x32", "cpu").t().scheme) == "e4m3:32x4"
    assert quantized("mxfp4", "cpu").t().scale.shape == (2, 8)


@pytest.mark.parametrize(
    "change",
    [
        lambda q: q[:, 8:],
        lambda q: q[:, ::2],
        lambda q: q.reshape(64, 8),
        lambda q: torch.cat([q[:, :20], q], 1),
        lambda q: torch.cat([q, fb.quantize(2 * q.dequantize(), "nvfp4")]),
        lambda q: torch.cat([q, q.dequantize()]),
        lambda q: q + 1,
        lambda q: q.sum(),
        lambda q: q.mul_(2),
        lambda q: q.int(),
        lambda q: q.numpy(),
        lambda q: q.tolist(),
    ],
)
def test_what_it_cannot_do_says_what_to_call(change):
    with pytest.raises((ValueError, TypeError, NotImplementedError), match="dequantize"):
        change(quantized("nvfp4", "cpu"))


def test_a_write_is_never_lost():
    q, other = quantized("int4:row", "cpu"), fb.quantize(torch.ones(8, 64), "int4:row")
    with pytest.raises(ValueError, match="would not reach"):
        q[::2].copy_(other[::2])
    with pytest.raises(TypeError, match=r"fewbits.quantize"):
        q.copy_(torch.ones(8, 64))
    part, before = q[::2], q.dequantize()[::2]
    q.t().copy_(other.t())
    assert_same(part.dequantize(), before)
    assert_equal(q, other)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_embedding(scheme, device):
    q = quantized(scheme, device, dtype=torch.float16)
    indices = torch.tensor([[7, 0, 3], [3, 3, 1]], device=device)
    assert_same(F.embedding(indices, q), F.embedding(indices, q.dequantize()))
    if device == "cpu":
        with pytest.raises(IndexError):
            F.embedding(indices + 1, q)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_from_codes_undoes_codes(scheme, device):
    q = quantized(scheme, device)
    parts = {"scale": q.scale, "zero_point": q.zero_point, "global_scale": q.global_scale}
    assert_equal(fb.from_codes(q.codes(), scheme, **parts), q)
    assert_equal(fb.from_codes(q.codes().t().contiguous().t().long(), scheme, **parts), q)


@pytest.mark.parametrize(
    ("scheme", "dtype"),
    [
        ("e4m3:row", torch.float8_e4m3fn),
        ("e5m2", torch.float8_e5m2),
        ("int8:row", torch.int8),
        ("uint8:32", torch.uint8),
        ("mxfp4", torch.float4_e2m1fn_x2),
        ("int4:row", torch.bits4x2),
    ],
    ids=str,
)
def test_torch_dtypes_without_a_copy(scheme, dtype, device):
    for q in (quantized(scheme, device), quantized(scheme, device).t()):
        native = q.view(dtype)
        back = fb.from_codes(native, q.scheme, scale=q.scale)
        assert (type(native), native.dtype) == (torch.Tensor, dtype)
        assert (
            back.view(torch.uint8).data_ptr() == native.data_ptr() == q.view(torch.uint8).data_ptr()
        )
        assert_equal(back, q)
        if scheme == "e5m2":
            assert_same(native.float(), q.dequantize())
            assert_same(q.to(dtype).float(), q.dequantize())


@pytest.mark.parametrize(
    ("codes", "scheme", "options", "message"),
    [
        (torch.tensor([8]), "int4", {}, "from 8 to 8.*-8 to 7"),
        (torch.tensor([-1], dtype=torch.int8), "e4m3", {}, "0 to 255"),
        (torch.tensor([3]), "table[0,1,2]", {}, "0 to 2"),
        (torch.ones(1), "e4m3", {}, "codes is torch.float32"),
        (torch.ones(1).to(torch.float8_e5m2), "e4m3", {}, "does not hold"),
        (torch.tensor([1]), "mxfp4", {}, "needs scale"),
        (torch.tensor([1]), "int4:zp", {"scale": 1}, "needs zero_point"),
        (torch.tensor([1]), "nvfp4", {"scale": 1}, "needs global_scale"),
        ([1], "int8", {}, "must be a torch.Tensor"),
    ],
)
def test_bad_codes(codes, scheme, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        fb.from_codes(codes, scheme, **options)


def layer_with(weight):
    layer = torch.nn.Linear(64, 8, device=weight.device)
    layer.weight = torch.nn.Parameter(weight, requires_grad=False)
    return layer


def test_as_a_parameter(device):
    layer = layer_with(quantized("nvfp4", "cpu")).to(device)
    assert layer.weight.scale.device.type == device
    assert isinstance(copy.deepcopy(layer).weight, torch.nn.Parameter)
    assert_equal(pickle.loads(pickle.dumps(layer)).weight, layer.weight)
    assert layer.bfloat16().weight.dequantize().dtype == torch.bfloat16
    state = layer.float().state_dict()
    for fresh in (layer_with(fb.quantize(torch.ones(8, 64), name)) for name in ("nvfp4", "int8")):
        fresh.to(device).load_state_dict(state)
        assert_equal(fresh.weight, layer.weight)
    plain = torch.nn.Linear(64, 8, device=device)
    plain.load_state_dict(state)
    assert_same(plain.weight, layer.weight.dequantize())
    plain.load_state_dict(state, assign=True)
    assert_equal(plain.weight, layer.weight)


def test_products_of_torch_reach_our_kernels(device):
    q, x = quantized("int4:32", device), torch.randn(3, 64, device=device)
    expected, bias = fb.linear(x, q), torch.ones(8, device=device)
    for product in (F.linear(x, q), torch.matmul(x, q.t()), x @ q.T, x.mm(q.t())):
        assert_same(product, expected)
    assert_same(torch.addmm(bias, x, q.t(), beta=2, alpha=0.5), expected / 2 + 2)
    assert_same(torch.dequantize(q), q.dequantize())


def test_a_pointwise_filter_takes_its_true_width(device):
    x = torch.randn(16, 64, 1, 1, device=device)
    q = fb.quantize(x, "int4:axis0")
    assert q.nbytes == 16 * 64 // 2 + 16 * 4
    assert torch.equal(q.dequantize(), fb.fake_quantize(x, "int4:axis0"))
    again = fb.from_codes(q.codes().contiguous(), q.scheme, scale=q.scale)
    assert torch.equal(again.dequantize(), q.dequantize())


@pytest.mark.parametrize(
    "scheme", ["int4:32:zp", "int4:64:zp", "uint3:8:zp", "int4:4x32:zp", "int8:row:zp"]
)
@pytest.mark.parametrize("indices", [[9, 0, 9, 4], []])
def test_an_embedding_with_packed_zero_points(scheme, indices, device):
    """Where each row's fill whole bytes, they are taken without being unpacked."""
    torch.manual_seed(0)
    table = fb.quantize((torch.randn(10, 192) + torch.randn(10, 1)).to(device), scheme)
    indices = torch.tensor(indices, dtype=torch.long, device=device)
    assert torch.equal(torch.nn.functional.embedding(indices, table), table.dequantize()[indices])
