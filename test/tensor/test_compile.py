"""The operators under opcheck and torch.compile."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

import fewbits as fb
from reference import assert_same

ops = torch.ops.fewbits


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def compiled(function, backend="aot_eager", **options):
    return torch.compile(function, fullgraph=True, backend=backend, **options)


def test_opcheck(device):
    x, one = torch.randn(6, 40, device=device), torch.ones((), device=device)
    leaf, q = x.t().clone().requires_grad_(), fb.quantize(x, "int4:16:zp")
    recipe, given = (
        ("int4:16:zp", "stochastic", "saturate", False),
        (None, None, None, one.long(), 3),
    )
    calls = [
        (ops._fake_quantize, (leaf, *recipe, *given, torch.float32, True, True)),
        (
            ops._fake_quantize,
            (leaf, "e4m3", "up", "special", False, *given, torch.float64, False, False),
        ),
        (ops._quantize, (x, *recipe, *given, [0, 1])),
        (ops._dequantize, (q._buffers.present(), "int4:16:zp", [6, 40], [0, 1], torch.float16)),
        (ops._store_scales, (q._codes, one, one.long(), None, "int4:16:zp", [6, 40], [0, 1])),
        (ops._min_max, (x,)),
        (ops.fake_quantize, (leaf, "nvfp4")),
        (ops.quantize, (x, "nvfp4")),
        (ops.dequantize, (q,)),
        (ops.from_codes, (q.codes(), "int4:16", [one], [], None, None)),
        (ops._codes, (q,)),
        (ops._level, (q, 0)),
        (ops._zero_point, (q,)),
    ]
    for operator, arguments in calls:
        # The opcheck of torch 2.9 copies a subclass to a plain tensor.
        if arguments[0] is q and torch.__version__ < "2.10":
            continue
        torch.library.opcheck(operator.default, arguments)


@pytest.mark.parametrize(
    "scheme",
    [
        "nvfp4",
        fb.Float(3, 2),
        fb.Table([-1, 0, 2]),
        fb.Scheme("int4", 16, zero_point=True),
        torch.float8_e5m2,
    ],
    ids=str,
)
def test_every_kind_of_scheme_argument(scheme, device):
    def function(x):
        q = fb.quantize(x, scheme)
        return (
            fb.fake_quantize(x, scheme),
            q.dequantize(),
            q.codes(),
            q.t()[:16].dequantize(),
            *fb.min_max(x),
        )

    x = torch.randn(8, 64, device=device)
    for actual, expected in zip(compiled(function)(x), function(x), strict=True):
        assert_same(actual, expected)


def test_a_change_of_scheme_is_noticed():
    function, x = compiled(lambda x, scheme: fb.fake_quantize(x, scheme)), torch.randn(64)
    for scheme in (
        fb.Float(3, 2),
        fb.Float(2, 1),
        fb.Scheme("int4", 8),
        fb.Scheme("int3", 8),
        "e4m3",
    ):
        assert_same(function(x, scheme), fb.fake_quantize(x, scheme))


def test_a_format_made_inside_the_function():
    def function(x):
        return fb.fake_quantize(x, fb.Float(3, 2, "ieee")), fb.fake_quantize(
            x, fb.Scheme(fb.Int(4), 8)
        )

    x = torch.randn(64)
    assert_same(torch.stack(compiled(function)(x)), torch.stack(function(x)))


@pytest.mark.parametrize("dynamic", [False, True])
def test_quantized_inputs_and_outputs(dynamic, device):
    def function(q, x, indices):
        wrapped = fb.from_codes(q.codes(), "int4:16", scale=q.scale * 2, zero_point=q.zero_point)
        return fb.quantize(q.dequantize() + x, "mxfp4"), F.embedding(indices, wrapped)

    fast = compiled(function, dynamic=dynamic)
    for rows in (8, 24):
        x, indices = torch.randn(rows, 64, device=device), torch.tensor([3, 1], device=device)
        q = fb.quantize(x, "int4:16:zp")
        (ours, looked_up), (theirs, expected) = fast(q, x, indices), function(q, x, indices)
        assert_same(ours.dequantize(), theirs.dequantize())
        assert_same(looked_up, expected)


def test_given_scales_out_and_gradients(device):
    def function(x, out):
        fb.fake_quantize(x.detach(), "e4m3", out=out)
        return fb.fake_quantize(x, "int4", scale=0.25, zero_point=1, clip_grad=True)

    x, out = torch.randn(99, device=device, requires_grad=True), torch.empty(99, device=device)
    ours, theirs = compiled(function)(x, out), function(x, torch.empty_like(out))
    assert_same(ours, theirs)
    assert_same(out, fb.fake_quantize(x, "e4m3"))
    assert_same(*(torch.autograd.grad(y.sum(), x)[0] for y in (ours, theirs)))


def stochastic(x, seed=None):
    return fb.fake_quantize(x, "bf16", rounding="stochastic", seed=seed)


def assert_a_quarter_go_up(y):
    assert y.unique().tolist() == [1, 1 + 2.0**-7]
    assert abs((y > 1).float().mean().item() - 0.25) < 0.003


def test_inductor_keeps_the_rounding_and_draws_new_bits(device):
    def function(x):
        return fb.fake_quantize(x * 1, "bf16") * 1, stochastic(x), stochastic(x), stochastic(x, 5)

    x = torch.full((2**20,), 1 + 2.0**-9, device=device)
    fast = compiled(function, "inductor")
    nearest, first, second, seeded = fast(x)
    assert (nearest == 1).all()
    assert_a_quarter_go_up(first)
    assert not torch.equal(first, second)
    assert not torch.equal(first, fast(x)[1])
    assert torch.equal(seeded, stochastic(x, 5))


def test_a_dtensor(device):
    from torch.distributed.tensor import DeviceMesh, Shard, distribute_tensor

    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        whole = torch.full((2**20,), 1 + 2.0**-9, device=device)
        x = distribute_tensor(whole, DeviceMesh(device, [0]), [Shard(0)])
        for function in (stochastic, compiled(stochastic)):
            y = function(x)
            assert y.placements == x.placements
            assert_a_quarter_go_up(y.to_local())
            assert not torch.equal(y.to_local(), function(x).to_local())
            assert torch.equal(function(x, 5).to_local(), stochastic(whole, 5))
    finally:
        dist.destroy_process_group()
