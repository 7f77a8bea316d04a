"""Every write to a QuantizedTensor, or to what is taken from one, takes effect or raises."""

import copy
import pickle

import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from torch import nn

import fewbits as fb


def weight(scheme="int4:32", shape=(8, 64), seed=0, device="cpu"):
    values = torch.randn(shape, generator=torch.Generator().manual_seed(seed))
    return fb.quantize(values.to(device), scheme)


def parameter(*arguments, **keywords):
    return nn.Parameter(weight(*arguments, **keywords), requires_grad=False)


@pytest.mark.parametrize("scheme", ["int4:32:zp", "nvfp4:mse", "e4m3:4x32", "hif8"])
def test_assigning_floats_to_data_quantizes_them(scheme, device):
    p = parameter(scheme, device=device)
    for floats in (torch.randn(8, 64), torch.randn(64, 12).t().bfloat16()):
        p.data = floats.to(device)
        assert isinstance(p, nn.Parameter) and str(p.scheme) == scheme
        assert (p.shape, p.dtype, p.stride()) == (floats.shape, floats.dtype, (64, 1))
        assert torch.equal(p.dequantize(), fb.fake_quantize(floats.to(device), scheme))


def test_assigning_codes_to_data_shares_them(device):
    p, new = parameter(), weight("uint8:row:zp", (16, 32), 1, device)
    p.data = new
    x = torch.randn(2, 32, device=device)
    assert p.device == new.device and torch.equal(F.linear(x, p), fb.linear(x, new))
    new.copy_(weight("nf4", (16, 32), 2))
    assert torch.equal(p, new) and p.scheme == new.scheme
    with pytest.raises(TypeError, match="must be float32"):
        p.data = torch.ones(16, 32, dtype=torch.int8)
    with pytest.raises(TypeError, match="replace the whole tensor"):
        nn.Parameter(torch.ones(16, 32)).data = new


@pytest.mark.parametrize("scheme", ["int4:32", "uint8:16:zp", "e4m3"])
@pytest.mark.parametrize("through", [lambda q: q, lambda q: q.data, lambda q: q.t()])
def test_every_view_follows_a_copy(through, scheme):
    p, new = parameter(), weight(scheme, seed=1)
    changes = [
        torch.t,
        torch.detach,
        lambda q: q.view(2, 4, 64).permute(2, 0, 1),
        lambda q: q[None],
    ]
    views = [change(p) for change in changes]
    through(p).copy_(through(new))
    for change, view in zip([lambda q: q, *changes], [p, *views], strict=True):
        assert torch.equal(view.dequantize(), change(new.dequantize()))


def test_a_view_that_cannot_follow_stops_the_copy():
    q = weight()
    view, before = q.view(16, 32), q.dequantize()
    with pytest.raises(ValueError, match="delete the view"):
        q.copy_(weight("int4:4x64"))
    assert torch.equal(q, before) and torch.equal(view, before.view(16, 32))
    del view
    assert str(q.copy_(weight("int4:4x64")).scheme) == "int4:4x64"


def test_a_deep_copy_keeps_its_views_together():
    q = weight()
    twin, transposed = copy.deepcopy((q, q.t()))
    twin.copy_(weight("nf4", seed=1))
    assert torch.equal(transposed, twin.t()) and torch.equal(q, weight())


WRITES = {
    "copy": lambda q: q.copy_(weight("int8:row", seed=1)),
    "copy of another scheme": lambda q: q.copy_(weight(seed=1)),
    "copy to a view": lambda q: q.view(2, 4, 64).copy_(weight("int8:row", (2, 4, 64), 1)),
    "out": lambda q: fb.quantize(torch.ones(8, 64), "int8:row", out=q),
    "scale": lambda q: q.scale.mul_(2),
    "codes": lambda q: q.codes().zero_(),
    "bytes": lambda q: q.view(torch.uint8).zero_(),
}


@pytest.mark.parametrize("write", WRITES)
def test_autograd_notices_a_write(write):
    q = weight("int8:row")
    y = F.linear(torch.randn(4, 64, requires_grad=True), q)
    WRITES[write](q)
    assert not torch.equal(q, weight("int8:row"))
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        y.sum().backward()


COPIES = {
    "packed zero points": lambda: weight("uint4:32:zp").zero_point,
    "a stepped slice's scale": lambda: weight()[::2].scale,
    "a stepped slice's global scale": lambda: weight("nvfp4")[::2].global_scale[None],
    "a stepped slice's zero points": lambda: weight("uint8:32:zp")[::2].zero_point,
    "a stepped slice's codes": lambda: weight("int8:32")[::2].codes(),
    "a stepped slice's bytes": lambda: weight()[::2].view(torch.uint8),
    "a weight's diagonal": lambda: parameter().diagonal(),
    "a weight cut inside a block": lambda: parameter()[:, 8:],
    "a weight reshaped across blocks": lambda: parameter("int4:4x32").data.view(-1, 8),
}


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("name", COPIES)
def test_a_copy_that_looks_like_a_view_refuses_writes(name, mode):
    with mode():
        part = COPIES[name]()
        before = part.clone()
        for write in (
            lambda: part.zero_(),
            lambda: part.__setitem__(0, 1),
            lambda: part.data[:1].fill_(1),
            lambda: setattr(part, "data", before),
            lambda: torch.add(before, before, out=part),
            lambda: torch._foreach_zero_([part.flatten()[:1] if part.is_contiguous() else part]),
        ):
            with pytest.raises(ValueError, match="would not reach"):
                write()
        assert torch.equal(part, before)
        before.zero_()
        part.double().zero_()


def test_read_only_zero_points_serve_as_any_tensor(tmp_path):
    q = weight("uint4:32:zp")
    z, plain = q.zero_point, q.zero_point.clone()
    assert (
        type(plain) is torch.Tensor and repr(z) == repr(plain) and f"{z[0, 0]}" == f"{plain[0, 0]}"
    )
    assert z.tolist() == z.numpy().tolist() == plain.tolist()
    assert not z.numpy().flags.writeable
    torch.save(z, tmp_path / "z.pt")
    fb.save({"z": z}, tmp_path / "z.safetensors")
    for twin in (
        torch.load(tmp_path / "z.pt"),
        fb.load(tmp_path / "z.safetensors")["z"],
        pickle.loads(pickle.dumps(z)),
        copy.deepcopy(z),
        safetensors.torch.load(safetensors.torch.save({"z": z}))["z"],
        torch.compile(lambda x: x + 0, fullgraph=True, backend="aot_eager")(z),
    ):
        assert type(twin) is torch.Tensor and torch.equal(twin, plain)
    assert torch.equal(fb.quantize(q.dequantize(), q.scheme, scale=q.scale, zero_point=z), q)


@pytest.mark.parametrize("make", [weight, parameter])
def test_packed_codes_refuse_to_be_trained(make):
    q = make()
    for unfreeze in (q.requires_grad_, lambda: setattr(q, "requires_grad", True)):
        with pytest.raises(RuntimeError, match="cannot be trained"):
            unfreeze()
    assert not q.requires_grad_(False).requires_grad and not nn.Parameter(q).requires_grad


def test_a_weight_is_decoded_for_any_read_that_cuts_its_blocks():
    p, other = parameter(), parameter("nvfp4")
    values, transposed = p.dequantize(), nn.Parameter(p.t(), requires_grad=False)
    assert torch.equal(p[:, 8::2], values[:, 8::2])
    assert torch.equal(p.reshape(64, 8), values.reshape(64, 8))
    assert torch.equal(transposed.view(-1), values.t().flatten())
    assert torch.equal(
        torch.cat([p, other, values]), torch.cat([values, other.dequantize(), values])
    )
