"""Gradients of given scales, and forward derivatives."""

import pytest
import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx

import fewbits as fb
from reference import assert_same, vmap_can_view_bits


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
    torch.compiler.reset()


def leaves(*tensors):
    return [x.clone().requires_grad_() for x in tensors]


def gradients(function, *inputs):
    inputs = leaves(*inputs)
    y = function(*inputs)
    weights = torch.linspace(-1, 2, y.numel(), device=y.device).view(y.shape)
    return y, *torch.autograd.grad(y, inputs, weights.to(y.dtype))


def learnable(scheme):
    return lambda x, s, z: fb.fake_quantize(x, scheme, scale=s, zero_point=z, clip_grad=True)


def compiled(function):
    return torch.compile(function, fullgraph=True, backend="aot_eager")


EAGER_AND_COMPILED = pytest.mark.parametrize("how", [lambda f: f, compiled], ids=["eager", "aot"])


@EAGER_AND_COMPILED
@pytest.mark.parametrize(("scheme", "ends"), [("int4", (-8, 7)), ("uint4:zpafter", (0, 15))])
def test_one_scale_learns_as_in_torch(scheme, ends, how, device):
    inputs = [x.to(device) for x in (torch.randn(9, 40), torch.tensor([0.11]), torch.tensor([3.0]))]
    theirs = gradients(
        lambda *all: torch._fake_quantize_learnable_per_tensor_affine(*all, *ends), *inputs
    )
    torch.testing.assert_close(
        gradients(how(learnable(scheme)), *inputs), theirs, atol=1e-4, rtol=1e-5
    )


@EAGER_AND_COMPILED
@pytest.mark.parametrize("axis", [0, 1, 2])
def test_channels_learn_as_in_torch(axis, how, device):
    x = torch.randn(7, 6, 5, device=device).permute(2, 0, 1)
    count = x.shape[axis]
    inputs = x, torch.rand(count).to(x) / 4 + 0.05, torch.randint(-3, 3, (count,)).to(x)
    theirs = gradients(
        lambda *all: torch._fake_quantize_learnable_per_channel_affine(*all, axis, -8, 7), *inputs
    )
    ours = gradients(how(learnable(f"int4:axis{axis}")), *inputs)
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-5)


def by_formula(x, scale, zero_point, global_scale, block):
    """The same rule by autograd, for int4 on a matrix."""

    def spread(values):
        values = values.repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)
        return values[: x.shape[0], : x.shape[1]]

    step, zero_point = spread(scale) * global_scale, spread(zero_point)
    t = x / step + zero_point
    rounded = t.round().detach() + (t - t.detach())
    is_inside = (rounded >= -8) & (rounded <= 7)
    return (torch.where(is_inside, rounded, rounded.detach().clamp(-8, 7)) - zero_point) * step


@pytest.mark.parametrize(
    ("blocking", "block", "grid"),
    [("16", (1, 16), (10, 3)), ("4:along0", (4, 1), (3, 37)), ("4x8", (4, 8), (3, 5))],
)
def test_any_blocking_in_both_modes(blocking, block, grid, device):
    def ours(x, scale, zero_point, global_scale):
        given = {"scale": scale, "zero_point": zero_point, "global_scale": global_scale}
        return fb.fake_quantize(x, f"int4:{blocking}", **given, clip_grad=True)

    def theirs(*inputs):
        return by_formula(*inputs, block)

    inputs = (torch.randn(37, 10).t(), torch.rand(grid) + 0.2, torch.randn(grid), torch.tensor(0.3))
    inputs = tuple(x.to(device) for x in inputs)
    close = {"atol": 1e-4, "rtol": 1e-5}
    torch.testing.assert_close(gradients(ours, *inputs), gradients(theirs, *inputs), **close)
    tangents = tuple(map(torch.randn_like, inputs))
    found, expected = (torch.func.jvp(f, inputs, tangents) for f in (ours, theirs))
    torch.testing.assert_close(found, expected, **close)


def test_the_gradient_follows_the_stored_scale_and_the_bits_that_were_drawn():
    x, (scale,) = torch.randn(64).bfloat16(), leaves(torch.tensor(0.3))
    y = fb.fake_quantize(x, "int8:tensor:e8m0", scale=scale, rounding="stochastic")
    y.sum().backward()
    torch.testing.assert_close(
        scale.grad, ((y.double() - x.double()) / 0.25).sum().float().detach()
    )


def test_a_zero_point_learns_beside_derived_scales():
    x, (zero_point,) = torch.tensor([[0.0, 15.0], [0.0, 30.0]]), leaves(torch.tensor([2.0, 2.0]))
    fb.fake_quantize(x, "uint4:row", zero_point=zero_point).sum().backward()
    assert zero_point.grad.tolist() == [-1, -2]


@pytest.mark.parametrize(("x", "value"), [(torch.ones(0, 3), 1.0), (torch.ones(3), 0.0)])
def test_no_elements_or_a_scale_of_zero_give_a_zero_gradient(x, value):
    (scale,) = leaves(torch.tensor(value))
    fb.fake_quantize(x, "int4", scale=scale).sum().backward()
    assert scale.grad == 0


def clipped(x):
    return fb.fake_quantize(x, "int4", scale=0.125, clip_grad=True)


def by_dual(function, x, tangent):
    with forward_ad.dual_level():
        return tuple(forward_ad.unpack_dual(function(forward_ad.make_dual(x, tangent))))


def by_jvp(function, x, tangent):
    return torch.func.jvp(function, (x,), (tangent,))


def by_graph(function, x, tangent):
    return by_jvp(make_fx(function)(x), x, tangent)


def by_compiled_jvp(function, x, tangent):
    return compiled(lambda x, tangent: by_jvp(function, x, tangent))(x, tangent)


def by_jvp_of_vmap(function, x, tangent):
    return by_jvp(torch.vmap(function), x, tangent)


FORWARD = pytest.mark.parametrize(
    "how", [by_dual, by_jvp, by_graph, by_compiled_jvp, by_jvp_of_vmap]
)


@FORWARD
def test_the_tangent_passes_straight_through(how, device):
    x, tangent = torch.randn(2, 3, 32, device=device)
    y, found = how(clipped, x, tangent)
    assert_same(y, clipped(x))
    assert_same(found, torch.where((x > -8.5 / 8) & (x < 7.5 / 8), tangent, 0))


@FORWARD
@pytest.mark.parametrize(
    "function",
    [
        lambda x: fb.quantize(x, "int8").dequantize(),
        lambda x: fb.quantize(x.detach(), "int8", scale=x.amax()).dequantize(),
        lambda x: fb.from_codes(x.detach().long(), "int8", scale=x.amax()).dequantize(),
        lambda x: fb.min_max(x)[0],
    ],
)
def test_a_tangent_is_never_dropped(function, how):
    with pytest.raises(
        RuntimeError, match="has a tangent" + "|view.dtype" * (not vmap_can_view_bits())
    ):
        how(function, *torch.rand(2, 3, 32))


def test_the_tangent_is_a_tensor_of_its_own():
    x, tangent = torch.randn(8), torch.ones(8)
    _, found = by_dual(lambda x: fb.fake_quantize(x, "e4m3").mul_(2), x, tangent)
    assert (found == 2).all()
    assert (tangent == 1).all()


@pytest.mark.parametrize("outer", [torch.func.jacfwd, torch.func.jacrev])
@pytest.mark.parametrize("inner", [torch.func.jacfwd, torch.func.jacrev])
def test_second_derivatives(outer, inner):
    x = torch.randn(4)
    found = outer(inner(lambda x: fb.fake_quantize(x * x, "e4m3").square().sum()))(x)
    torch.testing.assert_close(found, torch.diag(8 * x * x + 4 * fb.fake_quantize(x * x, "e4m3")))


def test_gradients_of_a_scale_for_each_sample():
    def loss(scale, x):
        return fb.fake_quantize(x, "int4:row", scale=scale).square().sum()

    scale, xs = torch.tensor([0.1, 0.2]), torch.randn(3, 2, 16)
    found = torch.vmap(torch.func.grad(loss), (None, 0))(scale, xs)
    (leaf,) = leaves(scale)
    expected = [torch.autograd.grad(loss(leaf, x), leaf)[0] for x in xs]
    torch.testing.assert_close(found, torch.stack(expected))
